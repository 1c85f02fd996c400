//! Google's errors: which are transient, and what to advise for the others.

use serde::Deserialize;

use crate::api::{Cause, Response, sanitize};

/// The error in a response or in a failed operation.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct GoogleError {
    message: String,
    errors: Vec<Detail>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Detail {
    /// A response says `quotaExceeded` where an operation says `QUOTA_EXCEEDED`.
    #[serde(alias = "code")]
    reason: String,
    message: String,
}

impl GoogleError {
    fn of(response: &Response) -> Self {
        #[derive(Deserialize)]
        struct Body {
            error: GoogleError,
        }
        let plain = |_| Self { message: response.body.clone(), errors: Vec::new() };
        response.json().map_or_else(plain, |Body { error }| error)
    }

    fn is(&self, reason: &str) -> bool {
        self.errors.iter().any(|it| it.reason.to_lowercase().replace('_', "").contains(reason))
    }

    pub(super) fn cause(&self, status: u16) -> Cause {
        let advice = match status {
            _ if self.is("quotaexceeded") => "ask Google for more quota, or launch a smaller CVM",
            _ if self.is("poolexhausted") => {
                "the zone has no room for the instance: try later, or terminate the CVM and set another `zone`"
            }
            _ if self.is("ratelimitexceeded") => "try again later",
            _ if self.is("accessnotconfigured") => "enable that API in the project",
            401 => "sign in again, or check `token-command`",
            403 => "grant the account that permission, and check that the project has billing",
            400 | 404 => "check the provider's settings",
            _ => "try again later",
        };
        let message = self.errors.first().map_or(&self.message, |it| &it.message);
        format!("{} (HTTP {status}); {advice}", sanitize(message))
    }
}

/// Whether a retry may succeed. Compute Engine reports its rate limits as 403.
pub(super) fn is_transient(response: &Response) -> bool {
    response.is_busy()
        || matches!(response.status, 400 | 403) && {
            let error = GoogleError::of(response);
            error.is("ratelimitexceeded") || error.is("resourcenotready")
        }
}

/// Turns an unsuccessful response into an error with advice.
pub(super) fn accepted(response: Response) -> Result<Response, Cause> {
    if response.is_success() {
        Ok(response)
    } else {
        Err(GoogleError::of(&response).cause(response.status))
    }
}
