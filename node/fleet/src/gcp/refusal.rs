//! Google's errors: which will pass, and what to do about the others.

use serde::Deserialize;

use crate::api::{Answer, Cause, tame};

/// The error of an answer or of an operation.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Refusal {
    message: String,
    errors: Vec<Detail>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Detail {
    /// An answer says `quotaExceeded` where an operation says `QUOTA_EXCEEDED`.
    #[serde(alias = "code")]
    reason: String,
    message: String,
}

impl Refusal {
    fn of(answer: &Answer) -> Self {
        #[derive(Deserialize)]
        struct Body {
            error: Refusal,
        }
        let plain = |_| Self { message: answer.body.clone(), errors: Vec::new() };
        answer.json().map_or_else(plain, |Body { error }| error)
    }

    fn is(&self, reason: &str) -> bool {
        self.errors.iter().any(|it| it.reason.to_lowercase().replace('_', "").contains(reason))
    }

    pub(super) fn cause(&self, status: u16) -> Cause {
        let advice = match status {
            _ if self.is("quotaexceeded") => "ask Google for more quota, or launch a smaller CVM",
            _ if self.is("poolexhausted") => {
                "the zone has no room: try later, or terminate the CVM and set another `zone`"
            }
            _ if self.is("ratelimitexceeded") => "try again later",
            _ if self.is("accessnotconfigured") => "enable that API in the project",
            401 => "sign in again, or check `token-command`",
            403 => "grant the account that permission, and check that the project has billing",
            400 | 404 => "check the provider's settings",
            _ => "try again later",
        };
        let said = self.errors.first().map_or(&self.message, |it| &it.message);
        format!("{} (HTTP {status}); {advice}", tame(said))
    }
}

/// Whether the same request may succeed in a moment. Compute Engine limits rates with 403.
pub(super) fn will_pass(answer: &Answer) -> bool {
    answer.is_busy()
        || matches!(answer.status, 400 | 403) && {
            let refusal = Refusal::of(answer);
            refusal.is("ratelimitexceeded") || refusal.is("resourcenotready")
        }
}

/// The answer, if it is a success.
pub(super) fn accepted(answer: Answer) -> Result<Answer, Cause> {
    if answer.is_success() { Ok(answer) } else { Err(Refusal::of(&answer).cause(answer.status)) }
}
