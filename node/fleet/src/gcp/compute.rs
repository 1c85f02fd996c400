//! The rules of Compute Engine's API: resources, pages and operations.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::refusal::{Refusal, accepted, will_pass};
use super::settings::Word;
use super::token::Tokens;
use crate::api::{Api, Cause, Patience};

/// How long one operation, or one state between two others, may last.
pub(super) const SLOW: Duration = Duration::from_secs(15 * 60);
const MAX_PAGES: usize = 200;

/// One project. Paths are below it, and start with a scope: `global` or `zones/ZONE`.
pub(super) struct Compute {
    pub(super) api: Api,
    pub(super) tokens: Arc<Tokens>,
    pub(super) project: Word,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Operation {
    name: Word,
    status: String,
    error: Option<Refusal>,
    http_error_status_code: Option<u16>,
}

impl Compute {
    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Cause> {
        match self.tokens.send(self.request(Method::GET, path, &[]), will_pass).await? {
            answer if answer.status == 404 => Ok(None),
            answer => accepted(answer)?.json().map(Some),
        }
    }

    /// The resources of one kind, in every zone, whose names start with `prefix`.
    pub(super) async fn everywhere<T: DeserializeOwned>(
        &self,
        kind: &str,
        prefix: &str,
    ) -> Result<Vec<T>, Cause> {
        let path = format!("aggregated/{kind}");
        let filter = format!("name eq \"{prefix}.*\"");
        let request = |page: &[(&str, &str)]| {
            self.request(Method::GET, &path, &[&[("filter", filter.as_str())], page].concat())
        };
        let pages = pages(&self.tokens, request).await?;
        let zones = pages.iter().filter_map(Value::as_object).flat_map(|zones| zones.values());
        items(zones.map(|zone| &zone[kind]))
    }

    /// Makes a resource, unless another device has just made one of that name.
    pub(super) async fn insert(&self, scope: &str, kind: &str, body: &Value) -> Result<(), Cause> {
        self.change(Method::POST, scope, kind, Some(body), Some(409)).await
    }

    /// Deletes a resource, which need not exist.
    pub(super) async fn delete(&self, scope: &str, path: &str) -> Result<(), Cause> {
        self.change(Method::DELETE, scope, path, None, Some(404)).await
    }

    /// Calls one of a resource's methods.
    pub(super) async fn call(
        &self,
        scope: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(), Cause> {
        self.change(Method::POST, scope, path, body, None).await
    }

    /// Waits for whatever is under way on the resources whose names start with `prefix`. An interrupted
    /// call may have asked for one that cannot be seen yet, and would appear after a delete.
    pub(super) async fn settle(&self, scope: &str, prefix: &str) -> Result<(), Cause> {
        let path = format!("{scope}/operations");
        let filter = format!("targetLink eq \".*/{prefix}.*\"");
        let request = |page: &[(&str, &str)]| {
            self.request(Method::GET, &path, &[&[("filter", filter.as_str())], page].concat())
        };
        let pages = pages(&self.tokens, request).await?;
        for operation in items(pages.iter())? {
            self.follow(scope, operation).await?;
        }
        Ok(())
    }

    async fn change(
        &self,
        method: Method,
        scope: &str,
        path: &str,
        body: Option<&Value>,
        harmless: Option<u16>,
    ) -> Result<(), Cause> {
        // Every retry has the same id, and so gets the first one's operation.
        let request = self.request(method, &format!("{scope}/{path}"), &[("requestId", &uuid())]);
        let request = match body {
            Some(body) => request.json(body),
            // Google refuses a POST that has no length.
            None => request.header("content-length", 0),
        };
        let answer = self.tokens.send(request, will_pass).await?;
        if Some(answer.status) == harmless {
            return Ok(());
        }
        let done = self.follow(scope, accepted(answer)?.json()?).await?;
        let status = done.http_error_status_code.unwrap_or(500);
        match done.error {
            Some(refusal) if Some(status) != harmless => Err(refusal.cause(status)),
            _ => Ok(()),
        }
    }

    async fn follow(&self, scope: &str, mut operation: Operation) -> Result<Operation, Cause> {
        let mut patience = Patience::of(SLOW);
        // Its own link is not followed, since that ignores a private endpoint.
        let path = format!("{scope}/operations/{}", operation.name);
        while operation.status != "DONE" {
            patience.wait(&format!("{path} is not done")).await?;
            operation = self.get(&path).await?.unwrap_or(operation);
        }
        Ok(operation)
    }

    fn request(&self, method: Method, path: &str, query: &[(&str, &str)]) -> RequestBuilder {
        self.api.request(method, &format!("compute/v1/projects/{}/{path}", self.project), query)
    }
}

/// The `items` of every page of a list. A page may have none, and yet not be the last.
pub(super) async fn pages(
    tokens: &Tokens,
    request: impl Fn(&[(&str, &str)]) -> RequestBuilder,
) -> Result<Vec<Value>, Cause> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Page {
        #[serde(default)]
        items: Value,
        next_page_token: Option<String>,
    }
    let mut pages = Vec::new();
    let mut next = request(&[]);
    while pages.len() < MAX_PAGES {
        let page: Page = accepted(tokens.send(next, will_pass).await?)?.json()?;
        pages.push(page.items);
        match page.next_page_token.filter(|token| !token.is_empty()) {
            Some(token) => next = request(&[("pageToken", &token)]),
            None => return Ok(pages),
        }
    }
    Err(format!("a list has not ended after {MAX_PAGES} pages; check `endpoint`"))
}

/// What is in those of `lists` that are there.
pub(super) fn items<'a, T: DeserializeOwned>(
    lists: impl Iterator<Item = &'a Value>,
) -> Result<Vec<T>, Cause> {
    let items = lists.filter_map(Value::as_array).flatten().map(T::deserialize);
    items.collect::<Result<_, _>>().map_err(|_| "a list cannot be read; check `endpoint`".into())
}

fn uuid() -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(umbra_ledger::random()));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
