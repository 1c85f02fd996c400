//! A request from a sandbox, and what the gateway has learnt of it.

use http::Request;
use http::request::Parts;
use umbra_rules::{Actions, Endpoint, McpMessages, Push, Target};

use crate::upload::Upload;

/// A request from a sandbox, with its target in canonical form.
pub(crate) struct SandboxRequest {
    pub(crate) target: Target,
    pub(crate) head: Parts,
    pub(crate) upload: Upload,
    /// What it would do, as far as its review has found.
    pub(crate) actions: Actions,
    pub(crate) dialect: Dialect,
}

/// The protocol in which a client must be refused for it to show the reason.
#[derive(Default)]
pub(crate) enum Dialect {
    #[default]
    Http,
    Git(Push),
    JsonRpc(McpMessages),
}

impl SandboxRequest {
    pub(crate) fn new(target: Target, head: Parts, upload: Upload) -> Self {
        Self { target, head, upload, actions: Actions::default(), dialect: Dialect::Http }
    }

    /// A TCP tunnel is evaluated as a request that has no headers and no body.
    pub(crate) fn tunnel(endpoint: Endpoint) -> Self {
        let (head, ()) = Request::new(()).into_parts();
        Self::new(Target { endpoint, request: None }, head, Upload::default())
    }

    /// The method, and the URL with its query.
    pub(crate) fn line(&self) -> String {
        let query = self.head.uri.query().map_or_else(String::new, |query| format!("?{query}"));
        format!("{}{query}", self.target)
    }
}
