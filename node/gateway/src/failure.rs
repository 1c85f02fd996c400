//! The ways in which a request can fail.

use http::StatusCode;
use umbra_rules::Refusal;

/// A request that policy refused, or that could not be carried out.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{cause}")]
    Error {
        status: StatusCode,
        /// The error type for the `Proxy-Status` header (RFC 9209).
        kind: &'static str,
        cause: String,
    },
    /// Before a large push, git sends an empty one to test its credentials. Where pushes are held, the
    /// gateway answers that itself, so that a person is asked once.
    #[error("it is git's probe before a push, which the gateway answers itself")]
    PushProbe,
}

impl Failure {
    fn error(status: StatusCode, kind: &'static str, cause: impl Into<String>) -> Self {
        Self::Error { status, kind, cause: cause.into() }
    }

    pub(crate) fn bad_gateway(kind: &'static str, cause: impl Into<String>) -> Self {
        Self::error(StatusCode::BAD_GATEWAY, kind, cause)
    }

    pub(crate) fn origin(cause: impl Into<String>) -> Self {
        Self::bad_gateway("http_protocol_error", cause)
    }

    pub(crate) fn timeout(kind: &'static str, cause: impl Into<String>) -> Self {
        Self::error(StatusCode::GATEWAY_TIMEOUT, kind, cause)
    }

    pub(crate) fn unavailable(cause: impl Into<String>) -> Self {
        Self::error(StatusCode::SERVICE_UNAVAILABLE, "proxy_internal_error", cause)
    }

    pub(crate) fn client(cause: impl Into<String>) -> Self {
        Self::error(StatusCode::BAD_REQUEST, "http_request_error", cause)
    }

    pub(crate) fn status(&self) -> StatusCode {
        match self {
            Self::Refused(_) => StatusCode::FORBIDDEN,
            Self::Error { status, .. } => *status,
            Self::PushProbe => StatusCode::OK,
        }
    }

    /// The kind of failure, for tracing. Unlike the message, it quotes nothing from the request.
    pub(crate) fn code(&self) -> &'static str {
        match self {
            Self::Refused(refusal) => refusal.reason.as_str(),
            Self::Error { kind, .. } => kind,
            Self::PushProbe => "push_probe",
        }
    }
}
