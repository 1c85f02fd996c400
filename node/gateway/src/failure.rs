//! Telling a sandbox why its request did not go through, in words that an agent can act on.

use http::{HeaderValue, Response, StatusCode, header};
use umbra_rules::{Reason, Refusal, Scheme};

use crate::logbook::Subject;
use crate::{Body, whole};

/// A request that policy refused, or that could not be carried out.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{cause}")]
    Broken {
        status: StatusCode,
        /// An error type of RFC 9209.
        kind: &'static str,
        cause: String,
    },
}

impl Failure {
    pub(crate) fn bad_gateway(kind: &'static str, cause: impl Into<String>) -> Self {
        Self::Broken { status: StatusCode::BAD_GATEWAY, kind, cause: cause.into() }
    }

    pub(crate) fn origin(cause: impl Into<String>) -> Self {
        Self::bad_gateway("http_protocol_error", cause)
    }

    pub(crate) fn timeout(kind: &'static str, cause: impl Into<String>) -> Self {
        Self::Broken { status: StatusCode::GATEWAY_TIMEOUT, kind, cause: cause.into() }
    }

    pub(crate) fn unavailable(cause: impl Into<String>) -> Self {
        Self::Broken {
            status: StatusCode::SERVICE_UNAVAILABLE,
            kind: "proxy_internal_error",
            cause: cause.into(),
        }
    }

    pub(crate) fn client(cause: impl Into<String>) -> Self {
        Self::Broken {
            status: StatusCode::BAD_REQUEST,
            kind: "http_request_error",
            cause: cause.into(),
        }
    }

    pub(crate) fn status(&self) -> StatusCode {
        match self {
            Self::Refused(_) => StatusCode::FORBIDDEN,
            Self::Broken { status, .. } => *status,
        }
    }

    pub(crate) fn response(&self, subject: &Subject) -> Response<Body> {
        let (kind, text) = match self {
            Self::Refused(refusal) => ("http_request_denied", explain(refusal, subject)),
            Self::Broken { kind, cause, .. } => {
                (*kind, format!("Umbra could not complete {subject}: {cause}.\n"))
            }
        };
        let mut response = text_response(self.status(), text);
        let headers = response.headers_mut();
        if let Ok(status) = HeaderValue::try_from(format!("umbra; error={kind}")) {
            headers.insert("proxy-status", status);
        }
        if let Self::Refused(refusal) = self {
            headers.insert("x-umbra-blocked", HeaderValue::from_static("true"));
            headers
                .insert("x-umbra-block-reason", HeaderValue::from_static(refusal.reason.as_str()));
        }
        response
    }
}

pub(crate) fn text_response(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(whole(text));
    *response.status_mut() = status;
    let plain = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, plain);
    response
}

fn explain(refusal: &Refusal, subject: &Subject) -> String {
    let Refusal { reason, detail, .. } = refusal;
    let advice = advice(refusal, subject);
    format!(
        "Umbra refused {subject}: {detail}.\nReason: {reason}\nRetrying will not help. {advice}\n"
    )
}

pub(crate) fn advice(refusal: &Refusal, subject: &Subject) -> String {
    let Subject { cvm, profile, host, port, scheme, method, .. } = subject;
    let by_rule =
        refusal.rule.as_ref().and_then(|rule| Some((rule.profile.as_ref()?.as_str(), &rule.id)));
    let attached = profile.as_ref().map(|name| name.as_str());
    let name = by_rule.map(|(profile, _)| profile).or(attached).unwrap_or("work");
    let outside = |commands: &[String]| {
        format!("A person can allow it, outside the sandbox, with:\n  {}", commands.join("\n  "))
    };
    let edit = format!("umbra profile edit {name}");
    match (refusal.reason, by_rule) {
        (Reason::DestinationNotAllowed, _) => {
            let mut allow = format!("umbra profile allow {name} {host}");
            if *scheme != Scheme::Tcp {
                allow += &format!(" --method {method}");
            }
            if *scheme != Scheme::Https {
                allow += &format!(" --scheme {scheme}");
            }
            if scheme.default_port() != Some(*port) {
                allow += &format!(" --port {port}");
            }
            let create = format!("umbra profile create {name}");
            let attach = format!("umbra cvm attach {cvm} --profile {name}");
            let commands =
                if attached.is_some() { vec![allow] } else { vec![create, allow, attach] };
            let ask = "To ask its owner for that from in here:\n  umbra request METHOD URL 'why you need it'";
            format!("{}\n{ask}", outside(&commands))
        }
        (Reason::BlockedDestination, Some((_, id))) => {
            outside(&[format!("umbra profile remove-rule {name} {id}")])
        }
        (Reason::PrivateAddress, _) => {
            outside(&[format!("{edit}    # list {host} under private_hosts")])
        }
        (Reason::SecretDetected, _) => format!(
            "Take the secret out of the request. If it is in a conversation's history, every later turn \
             will be refused too: rewind to before it, or start a new conversation. If it is no secret:\n{}",
            outside(&[format!("{edit}    # change secret_patterns or builtin_secret_patterns")])
        ),
        (Reason::InjectionUnfulfilled, Some(_)) => {
            "The command above is for a person, outside the sandbox.".into()
        }
        (Reason::InjectionUnfulfilled, None) => "A new request is judged by the new secret.".into(),
        (Reason::InjectionConflict, _) => {
            outside(&[format!("umbra cvm detach {cvm} --profile {name}")])
        }
        (Reason::AmbiguousRequest, _) => {
            "No rule can allow it. Send it in a form that has one reading.".into()
        }
        (Reason::BodyUnscannable, _) => {
            "Send the body in UTF-8, plain or under gzip, deflate, br or zstd.".into()
        }
        (Reason::PolicyStale, _) => {
            "A person can see what is wrong, outside the sandbox, with:\n  umbra status".into()
        }
        (Reason::BodyAssertionFailed | Reason::BlockedDestination, _) => outside(&[edit]),
    }
}
