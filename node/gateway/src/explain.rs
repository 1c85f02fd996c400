//! Telling a sandbox why its request failed, in a form that its client will show.

use http::{HeaderValue, Response, StatusCode, header};
use serde_json::json;
use umbra_ledger::audit::Decision;
use umbra_rules::{Reason, Refusal};

use crate::advice::advice;
use crate::body::{Body, full};
use crate::canonical::tokens;
use crate::context::CvmContext;
use crate::failure::Failure;
use crate::request::{Dialect, SandboxRequest};

const GIT_RESULT: &str = "application/x-git-receive-pack-result";
const JSON: &str = "application/json";

/// The response to a failed request. `logged` is its log entry, in which secrets are redacted.
/// `request` is missing if it failed before it was parsed, or after it was forwarded.
pub(crate) fn response(
    failure: &Failure,
    logged: &Decision,
    context: Option<&CvmContext>,
    request: Option<&SandboxRequest>,
) -> Response<Body> {
    let line = request_line(logged);
    let (kind, mut response) = match failure {
        Failure::Refused(refusal @ Refusal { reason, detail, .. }) => {
            let advice = advice(refusal, logged, context);
            let retry =
                if *reason == Reason::NotApproved { "" } else { "Retrying will not help. " };
            let text =
                format!("Umbra refused {line}: {detail}.\nReason: {reason}\n{retry}{advice}\n");
            let translated = request.and_then(|request| translate(request, detail, &text));
            (
                "http_request_denied",
                translated.unwrap_or_else(|| text_response(failure.status(), text)),
            )
        }
        Failure::Error { kind, cause, .. } => (
            *kind,
            text_response(failure.status(), format!("Umbra could not complete {line}: {cause}.\n")),
        ),
        Failure::PushProbe => return typed_response(StatusCode::OK, GIT_RESULT, Vec::new()),
    };
    let headers = response.headers_mut();
    if let Ok(status) = HeaderValue::try_from(format!("umbra; error={kind}")) {
        headers.insert("proxy-status", status);
    }
    if let Failure::Refused(refusal) = failure {
        headers.insert("x-umbra-blocked", HeaderValue::from_static("true"));
        headers.insert("x-umbra-block-reason", HeaderValue::from_static(refusal.reason.as_str()));
    }
    response
}

/// A refusal for a client that would hide a plain one. git and MCP clients read only a success's
/// body, and `gh` only a JSON `message`.
fn translate(request: &SandboxRequest, detail: &str, text: &str) -> Option<Response<Body>> {
    let is_for_github = || {
        tokens(&request.head.headers, &header::ACCEPT)
            .any(|it| it.starts_with("application/vnd.github"))
    };
    Some(match &request.dialect {
        Dialect::Git(push) => {
            let report = push.rejection(&format!("Umbra refused the push: {detail}"))?;
            typed_response(StatusCode::OK, GIT_RESULT, report)
        }
        Dialect::JsonRpc(messages) => {
            typed_response(StatusCode::OK, JSON, messages.rejection(text.trim_end())?)
        }
        Dialect::Http if is_for_github() => {
            let body = json!({"message": text.trim_end()}).to_string();
            typed_response(StatusCode::FORBIDDEN, JSON, body.into())
        }
        Dialect::Http => return None,
    })
}

pub(crate) fn text_response(status: StatusCode, text: String) -> Response<Body> {
    typed_response(status, "text/plain; charset=utf-8", text.into())
}

fn typed_response(status: StatusCode, media_type: &'static str, body: Vec<u8>) -> Response<Body> {
    let mut response = Response::new(full(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

/// The method and URL of a logged request, such as `GET https://a.test/docs`.
pub(crate) fn request_line(request: &Decision) -> String {
    let Decision { method, scheme, host, port, path, .. } = request;
    match scheme.default_port() == Some(*port) {
        true => format!("{method} {scheme}://{host}{path}"),
        false => format!("{method} {scheme}://{host}:{port}{path}"),
    }
}
