//! Telling a device what waits for its member at a gateway, and carrying the member's verdicts back.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::time::{Instant, sleep, timeout_at};
use umbra_ledger::{CvmId, Verdict};

use crate::wire::{Inbox, LONG_POLL};
use crate::{Link, MeshError, Responder};

/// The least time between two updates, so that a sandbox cannot flood its owner's devices.
const UPDATE_PAUSE: Duration = Duration::from_millis(100);

impl Responder<Inbox> {
    /// Sends the inbox, and again whenever `changes` yields and it differs. It returns an error once
    /// the device has gone.
    pub async fn send_updates(
        mut self,
        read_inbox: impl Fn() -> Inbox,
        changes: impl Stream<Item = ()>,
    ) -> Result<(), MeshError> {
        let mut changes = pin!(changes);
        loop {
            let sent = read_inbox();
            self.send(Ok(sent.clone())).await?;
            let deadline = Instant::now() + LONG_POLL;
            loop {
                sleep(UPDATE_PAUSE).await;
                let has_changed = timeout_at(deadline, changes.next()).await == Ok(Some(()));
                if !has_changed || Instant::now() > deadline || read_inbox() != sent {
                    break;
                }
            }
        }
    }
}

impl Link {
    /// What waits for this device's member at the gateway.
    pub async fn inbox(&self) -> Result<Inbox, MeshError> {
        self.request_inbox().await?.receive().await
    }

    /// Passes the inbox to `on_update` now and at each change, until the connection fails.
    pub async fn watch_inbox(&self, on_update: impl Fn(Inbox)) -> Result<Infallible, MeshError> {
        let mut updates = self.request_inbox().await?;
        loop {
            on_update(updates.receive().await?);
        }
    }

    /// Answers a request of `cvm` that the gateway holds.
    pub async fn answer_held(&self, cvm: CvmId, verdict: Verdict) -> Result<(), MeshError> {
        self.request_answer(cvm, verdict).await?.receive().await
    }

    /// Denies an access request of `cvm`.
    pub async fn deny_filed(&self, cvm: CvmId, verdict: Verdict) -> Result<(), MeshError> {
        self.request_denial(cvm, verdict).await?.receive().await
    }
}
