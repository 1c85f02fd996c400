//! A client for Compute Engine's API: its resources, and the operations that change them.

use std::time::Duration;

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::client::{Client, items};
use super::error::{GoogleError, accepted};
use super::settings::ResourceName;
use crate::api::{Cause, Poller};

/// How long an operation, or a transitional state such as `STAGING`, may last.
pub(super) const OPERATION_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Compute Engine in one project. Paths are relative to the project, and start with a scope:
/// `global` or `zones/ZONE`.
pub(super) struct Compute {
    pub(super) client: Client,
    pub(super) project: ResourceName,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Operation {
    name: ResourceName,
    status: String,
    error: Option<GoogleError>,
    http_error_status_code: Option<u16>,
}

impl Compute {
    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Cause> {
        match self.client.send(self.request(Method::GET, path, &[])).await? {
            response if response.status == 404 => Ok(None),
            response => accepted(response)?.json().map(Some),
        }
    }

    /// The resources of one kind, in every zone, whose names start with `prefix`.
    pub(super) async fn in_all_zones<T: DeserializeOwned>(
        &self,
        kind: &str,
        prefix: &str,
    ) -> Result<Vec<T>, Cause> {
        let pages =
            self.list(&format!("aggregated/{kind}"), &format!("name eq \"{prefix}.*\"")).await?;
        let zones = pages.iter().filter_map(Value::as_object).flat_map(|zones| zones.values());
        items(zones.map(|zone| &zone[kind]))
    }

    /// Creates a resource. It is no error if another device has just created one with that name.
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

    /// Waits for all operations on resources whose names start with `prefix`. An interrupted launch
    /// may have requested a resource that is not visible yet, and that would appear after a delete.
    pub(super) async fn wait_for_operations(&self, scope: &str, prefix: &str) -> Result<(), Cause> {
        let filter = format!("targetLink eq \".*/{prefix}.*\"");
        let pages = self.list(&format!("{scope}/operations"), &filter).await?;
        for operation in items(pages.iter())? {
            self.wait_for(scope, operation).await?;
        }
        Ok(())
    }

    /// Starts an operation and waits for it. Failing with the HTTP status `harmless` is a success.
    async fn change(
        &self,
        method: Method,
        scope: &str,
        path: &str,
        body: Option<&Value>,
        harmless: Option<u16>,
    ) -> Result<(), Cause> {
        // Retries carry the same request id, so Google returns the first attempt's operation.
        let request = self.request(method, &format!("{scope}/{path}"), &[("requestId", &uuid())]);
        let request = match body {
            Some(body) => request.json(body),
            // Google refuses a POST that has no length.
            None => request.header("content-length", 0),
        };
        let response = self.client.send(request).await?;
        if Some(response.status) == harmless {
            return Ok(());
        }
        let done = self.wait_for(scope, accepted(response)?.json()?).await?;
        let status = done.http_error_status_code.unwrap_or(500);
        match done.error {
            Some(error) if Some(status) != harmless => Err(error.cause(status)),
            _ => Ok(()),
        }
    }

    async fn wait_for(&self, scope: &str, mut operation: Operation) -> Result<Operation, Cause> {
        let mut poller = Poller::with_timeout(OPERATION_TIMEOUT);
        // The operation's `selfLink` is not used, because it would bypass a private endpoint.
        let path = format!("{scope}/operations/{}", operation.name);
        while operation.status != "DONE" {
            poller.wait(&format!("{path} is not done")).await?;
            operation = self.get(&path).await?.unwrap_or(operation);
        }
        Ok(operation)
    }

    async fn list(&self, path: &str, filter: &str) -> Result<Vec<Value>, Cause> {
        self.client.pages(&self.full_path(path), &[("filter", filter)]).await
    }

    fn request(&self, method: Method, path: &str, query: &[(&str, &str)]) -> RequestBuilder {
        self.client.api.request(method, &self.full_path(path), query)
    }

    fn full_path(&self, path: &str) -> String {
        format!("compute/v1/projects/{}/{path}", self.project)
    }
}

fn uuid() -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(umbra_ledger::random()));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
