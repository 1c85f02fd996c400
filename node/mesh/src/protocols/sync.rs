//! Sync: after one exchange, both sides hold every record that either held, and the newer of their
//! collateral.
//!
//! ```text
//! requester                          server
//! summary                      ->
//!                              <-    records..., end
//! collateral, records..., end  ->
//!                              <-    collateral, stored
//! ```
//!
//! The requester sends its records second, when it knows the server's heads, so it sends only the
//! records that the server lacks.

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;
use tracing::Instrument;
use umbra_attest::Collateral;
use umbra_ledger::act::Role;
use umbra_ledger::{Hash, RawRecord, Summary};
use umbra_store::{Replica, StoreError};

use crate::link::with_timeout;
use crate::wire::{self, Declined, SyncMessage};
use crate::{Admitted, Link, MeshError, TypedStream, blocking};

/// Received records are folded and stored in batches of this many bytes.
const BATCH: usize = 8 << 20;
/// A base can be checked only with all the records that it keeps, so those are one batch.
const MAX_BASE: usize = 1 << 30;

type SyncStream = TypedStream<SyncMessage, SyncMessage>;

/// How many records a sync transferred.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Synced {
    /// The received records that were new to this side.
    pub received: usize,
    /// The records sent to the peer.
    pub sent: usize,
}

/// One side of an exchange.
struct SyncSide<'a> {
    replica: &'a Replica,
    peer: &'a Admitted,
    started: Instant,
    is_requester: bool,
    batch: Vec<RawRecord>,
    batch_size: usize,
    synced: Synced,
    done: bool,
}

impl<'a> SyncSide<'a> {
    fn new(replica: &'a Replica, peer: &'a Admitted, is_requester: bool) -> Self {
        Self {
            replica,
            peer,
            started: Instant::now(),
            is_requester,
            batch: Vec::new(),
            batch_size: 0,
            synced: Synced::default(),
            done: false,
        }
    }

    /// The messages that bring a peer that holds `held` up to date.
    fn messages_for(&mut self, held: &[Hash]) -> Result<Vec<SyncMessage>, MeshError> {
        // Read the age and the heads first, so that every record that they cover is among those
        // sent.
        let age = self.replica.last_contact().age().map(|age| age.as_millis() as u64);
        let Summary(heads) = self.replica.summary();
        let records = self.replica.beyond(held)?;
        self.synced.sent = records.len();
        records.iter().for_each(|it| tracing::debug!(record = ?it.hash(), "sending"));
        let pages = wire::pages(records.iter().map(|record| record.raw().clone()));
        let collateral = self.replica.collateral().get().stamps();
        Ok(pages
            .map(SyncMessage::Records)
            .chain([SyncMessage::End { heads, age, collateral }])
            .collect())
    }

    fn receive(&mut self, message: SyncMessage) -> Result<Vec<SyncMessage>, MeshError> {
        match message {
            SyncMessage::Records(records) => {
                self.batch_size += records.iter().map(RawRecord::size).sum::<usize>();
                self.batch.extend(records);
                if self.batch_size > MAX_BASE {
                    return Err(MeshError::Protocol("its ledger is over 1 GiB".into()));
                } else if self.batch_size >= BATCH && !RawRecord::offers_base(&self.batch) {
                    self.store()?;
                }
                Ok(Vec::new())
            }
            SyncMessage::Collateral(documents) => {
                if let Some(team) = self.replica.team() {
                    let root = self.replica.verifier().root(team.attestation);
                    self.replica.collateral().keep(&Collateral::authenticate(root, documents)?)?;
                }
                Ok(Vec::new())
            }
            SyncMessage::End { heads, age, collateral } => {
                self.store()?;
                self.note_last_contact(age);
                self.done = !self.is_requester;
                let newer = self.replica.collateral().get().beyond(&collateral);
                let rest = if self.is_requester {
                    self.messages_for(&heads)?
                } else {
                    vec![SyncMessage::Stored]
                };
                let newer = (!newer.is_empty()).then_some(SyncMessage::Collateral(newer));
                Ok(newer.into_iter().chain(rest).collect())
            }
            SyncMessage::Stored => {
                self.done = true;
                Ok(Vec::new())
            }
        }
    }

    /// Updates the time of the last contact with an admin's device. The duration of the whole
    /// exchange is added to the peer's `age`, because the network could have delayed the message.
    fn note_last_contact(&self, age: Option<u64>) {
        let role = self.replica.team().and_then(|team| team.member_with(self.peer.key())?.role);
        let age =
            if self.peer.node().is_some() { age } else { (role == Some(Role::Admin)).then_some(0) };
        if let Some(age) = age {
            self.replica.last_contact().record(Duration::from_millis(age) + self.started.elapsed());
        }
    }

    fn store(&mut self) -> Result<(), MeshError> {
        self.batch_size = 0;
        self.synced.received += ingest(self.replica, std::mem::take(&mut self.batch))?;
        Ok(())
    }

    async fn run(
        mut self,
        stream: &mut SyncStream,
        mut outgoing: Vec<SyncMessage>,
    ) -> Result<Synced, MeshError> {
        loop {
            for message in outgoing {
                with_timeout(stream.send(Ok(message))).await?;
            }
            if self.done {
                return Ok(self.synced);
            }
            let message = stream.receive().await?;
            outgoing = blocking(|| self.receive(message))?;
        }
    }
}

/// Stores records from a peer, and traces the new ones. The enclosing span names the peer.
pub(crate) fn ingest(replica: &Replica, records: Vec<RawRecord>) -> Result<usize, StoreError> {
    let mut new = Vec::new();
    if tracing::enabled!(tracing::Level::DEBUG) && !records.is_empty() {
        let ledger = replica.ledger()?;
        new.extend(records.iter().map(RawRecord::hash).filter(|it| ledger.get(it).is_none()));
    }
    new.iter().for_each(|record| tracing::debug!(?record, "received"));
    let count = replica.ingest(records)?;
    new.iter().for_each(|record| tracing::debug!(?record, "stored"));
    Ok(count)
}

impl Link {
    /// Exchanges records with the peer. On success, the peer enforces every record of `replica`.
    pub async fn sync(&self, replica: &Replica) -> Result<Synced, MeshError> {
        let exchange = SyncSide::new(replica, self.peer(), true);
        let mut stream = self.request_sync(replica.summary()).await?;
        let span = tracing::debug_span!(parent: &self.peer().span, "sync");
        exchange.run(&mut stream, Vec::new()).instrument(span).await
    }
}

pub(crate) async fn serve(
    replica: &Replica,
    peer: &Admitted,
    summary: Summary,
    mut stream: SyncStream,
) -> Result<(), MeshError> {
    let mut exchange = SyncSide::new(replica, peer, false);
    let records = blocking(|| exchange.messages_for(&summary.0))?;
    match exchange.run(&mut stream, records).await {
        Err(MeshError::Store(error)) => {
            stream.send(Err(Declined::failed(&error))).await?;
            Err(error.into())
        }
        outcome => outcome.map(drop),
    }
}
