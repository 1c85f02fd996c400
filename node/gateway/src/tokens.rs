//! The short-lived tokens that the gateway has obtained with secrets. They are only ever in memory.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use umbra_ledger::{Hash, Team, Time};
use umbra_rules::SecretValue;
use umbra_store::Clock;

use crate::failure::Failure;

/// A token is renewed when it has this long left, or half of its lifetime if that is shorter.
const MARGIN: Time = 300_000;
/// The least time between two requests for one secret's token, so that no sandbox can flood the endpoint.
const MIN_INTERVAL: Time = 1000;
const RETRY_INTERVAL: Time = 5000;
/// How long a token is still masked after its end, because the endpoint's clock may differ.
const MASK_AFTER_END: Time = 60_000;

/// The tokens of every secret, by the record that set it.
#[derive(Default)]
pub(crate) struct Tokens {
    entries: Mutex<HashMap<Hash, Arc<Entry>>>,
    /// Counts the tokens that have been obtained.
    count: watch::Sender<u64>,
}

#[derive(Default)]
struct Entry {
    /// Held while the endpoint is asked, so that concurrent requests share one answer.
    attempt: tokio::sync::Mutex<Attempt>,
    /// The newest comes last.
    tokens: Mutex<Vec<Token>>,
}

#[derive(Default)]
struct Attempt {
    /// When the endpoint is to be asked again.
    next: Time,
    failure: Option<Failure>,
}

struct Token {
    value: SecretValue,
    expires: Time,
}

impl Tokens {
    /// A valid token for the secret that `record` set. If one is due, `obtain` gives it, with its
    /// lifetime. If that fails, the earlier token is used for as long as it lasts.
    pub(crate) async fn get(
        &self,
        record: Hash,
        clock: &Clock,
        obtain: impl Future<Output = Result<(SecretValue, Time), Failure>>,
    ) -> Result<SecretValue, Failure> {
        let entry = self.entries.lock().entry(record).or_default().clone();
        let valid = || {
            let tokens = entry.tokens.lock();
            tokens.last().filter(|token| clock.now() < token.expires).map(|it| it.value.clone())
        };
        let mut attempt = match (entry.attempt.try_lock(), valid()) {
            (Ok(attempt), _) => attempt,
            (Err(_), Some(token)) => return Ok(token),
            (Err(_), None) => entry.attempt.lock().await,
        };
        let asked = clock.now();
        if asked >= attempt.next {
            // This holds if the request is cancelled meanwhile.
            let due = std::mem::replace(&mut attempt.next, asked + MIN_INTERVAL);
            *attempt = match obtain.await {
                Ok((value, lifetime)) => {
                    let mut tokens = entry.tokens.lock();
                    tokens.retain(|old| asked < old.expires + MASK_AFTER_END);
                    tokens.push(Token { value, expires: asked + lifetime });
                    self.count.send_modify(|count| *count += 1);
                    let usable = lifetime - MARGIN.min(lifetime / 2);
                    Attempt { next: asked + usable.max(MIN_INTERVAL), failure: None }
                }
                // This sandbox's own policy has refused it, which says nothing about another's.
                Err(refused @ Failure::Refused(_)) => {
                    attempt.next = due;
                    return valid().ok_or(refused);
                }
                Err(failure) => {
                    Attempt { next: clock.now() + RETRY_INTERVAL, failure: Some(failure) }
                }
            };
        }
        valid().ok_or_else(|| {
            let none = || Failure::unavailable("its secret has no valid token yet; try again");
            attempt.failure.clone().unwrap_or_else(none)
        })
    }

    /// The tokens to mask for the secret that `record` set.
    pub(crate) fn all(&self, record: &Hash) -> Vec<SecretValue> {
        let entry = self.entries.lock().get(record).cloned();
        entry.map_or_else(Vec::new, |it| {
            it.tokens.lock().iter().map(|it| it.value.clone()).collect()
        })
    }

    /// Changes whenever there is a new token.
    pub(crate) fn count(&self) -> u64 {
        *self.count.borrow()
    }

    /// Resolves once [`Self::count`] is no longer `known`.
    pub(crate) async fn changed_since(&self, known: u64) {
        let _ = self.count.subscribe().wait_for(|count| *count != known).await;
    }

    /// Forgets the tokens of secrets that have been removed or replaced.
    pub(crate) fn retain(&self, team: &Team) {
        self.entries.lock().retain(|record, _| team.secrets.iter().any(|it| it.record == *record));
    }
}
