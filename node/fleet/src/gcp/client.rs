//! An authenticated client for one of Google's services, with retries and pagination.

use std::sync::Arc;

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{accepted, is_transient};
use super::token::Tokens;
use crate::api::{self, Api, Cause, Response};

const MAX_PAGES: usize = 200;

pub(super) struct Client {
    pub(super) api: Api,
    pub(super) tokens: Arc<Tokens>,
}

impl Client {
    /// Sends an idempotent request, and sends it again with a new token if the token has expired.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response, Cause> {
        if let Some(token) = self.tokens.cached() {
            let response = api::send(&request, Some(&token), is_transient).await?;
            if response.status != 401 {
                return Ok(response);
            }
        }
        api::send(&request, Some(&self.tokens.refresh().await?), is_transient).await
    }

    /// The `items` of each page of a list. A page may have no items and still not be the last.
    pub(super) async fn pages(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<Vec<Value>, Cause> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            #[serde(default)]
            items: Value,
            next_page_token: Option<String>,
        }
        let mut pages = Vec::new();
        let mut next = self.api.request(Method::GET, path, query);
        while pages.len() < MAX_PAGES {
            let page: Page = accepted(self.send(next).await?)?.json()?;
            pages.push(page.items);
            let Some(token) = page.next_page_token.filter(|token| !token.is_empty()) else {
                return Ok(pages);
            };
            next = self.api.request(Method::GET, path, &[query, &[("pageToken", &token)]].concat());
        }
        Err(format!("a list has not ended after {MAX_PAGES} pages; check `endpoint`"))
    }
}

/// Parses the items of all `lists`. A list that is missing counts as empty.
pub(super) fn items<'a, T: DeserializeOwned>(
    lists: impl Iterator<Item = &'a Value>,
) -> Result<Vec<T>, Cause> {
    let items = lists.filter_map(Value::as_array).flatten().map(T::deserialize);
    items.collect::<Result<_, _>>().map_err(|_| "a list cannot be read; check `endpoint`".into())
}
