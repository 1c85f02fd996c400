//! Anti-entropy: after one exchange, both sides hold every record that either held, and the newer
//! of their collateral.
//!
//! ```text
//! asker                              server
//! summary                      ->
//!                              <-    records..., end
//! collateral, records..., end  ->
//!                              <-    collateral, stored
//! ```
//!
//! The asker sends second, when it has the server's heads, so it sends only what is missing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use umbra_attest::{Collateral, Document, Stamp};
use umbra_ledger::act::Role;
use umbra_ledger::{Hash, RawRecord, Summary};
use umbra_store::Replica;

use crate::link::patiently;
use crate::wire::{self, Declined, Request};
use crate::{Admitted, Link, MeshError, Stream, blocking};

/// How many bytes of records are gathered before they are folded and stored together.
const BATCH: usize = 8 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    Records(Vec<RawRecord>),
    End {
        heads: Vec<Hash>,
        /// How many milliseconds ago the sender had word from an admin's device.
        #[serde(default)]
        age: Option<u64>,
        /// The editions of its collateral.
        #[serde(default)]
        collateral: Vec<Stamp>,
    },
    Collateral(Vec<Document>),
    /// The records are on the server's disk, and it enforces them.
    Stored,
}

/// What an exchange moved.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Synced {
    /// How many records were new here.
    pub received: usize,
    /// How many were sent.
    pub sent: usize,
}

/// One side of an exchange.
struct Round<'a> {
    replica: &'a Replica,
    peer: &'a Admitted,
    started: Instant,
    asking: bool,
    gathered: Vec<RawRecord>,
    gathered_size: usize,
    synced: Synced,
    done: bool,
}

impl<'a> Round<'a> {
    fn new(replica: &'a Replica, peer: &'a Admitted, asking: bool) -> Self {
        Self {
            replica,
            peer,
            started: Instant::now(),
            asking,
            gathered: Vec::new(),
            gathered_size: 0,
            synced: Synced::default(),
            done: false,
        }
    }

    /// What someone who holds `held` lacks.
    fn offer(&mut self, held: &[Hash]) -> Result<Vec<Message>, MeshError> {
        // These are read first, so that every record which they speak of is among those sent.
        let age = self.replica.last_contact().age().map(|age| age.as_millis() as u64);
        let heads = self.replica.team().map_or_else(Vec::new, |team| team.heads.clone());
        let records = self.replica.beyond(held)?;
        self.synced.sent = records.len();
        let pages = wire::pages(records.iter().map(|record| record.raw().clone()));
        let collateral = self.replica.collateral().get().stamps();
        Ok(pages.map(Message::Records).chain([Message::End { heads, age, collateral }]).collect())
    }

    fn receive(&mut self, message: Message) -> Result<Vec<Message>, MeshError> {
        match message {
            Message::Records(records) => {
                self.gathered_size += records.iter().map(RawRecord::size).sum::<usize>();
                self.gathered.extend(records);
                if self.gathered_size >= BATCH {
                    self.store()?;
                }
                Ok(Vec::new())
            }
            Message::Collateral(documents) => {
                if let Some(team) = self.replica.team() {
                    let root = self.replica.verifier().root(team.attestation);
                    self.replica.collateral().keep(&Collateral::authenticate(root, documents)?)?;
                }
                Ok(Vec::new())
            }
            Message::End { heads, age, collateral } => {
                self.store()?;
                self.note_word(age);
                self.done = !self.asking;
                let newer = self.replica.collateral().get().beyond(&collateral);
                let rest = if self.asking { self.offer(&heads)? } else { vec![Message::Stored] };
                Ok((!newer.is_empty())
                    .then_some(Message::Collateral(newer))
                    .into_iter()
                    .chain(rest)
                    .collect())
            }
            Message::Stored => {
                self.done = true;
                Ok(Vec::new())
            }
        }
    }

    /// The whole exchange is added to the age, since a network can hold a message back.
    fn note_word(&self, age: Option<u64>) {
        let role = self.replica.team().and_then(|team| team.member_with(self.peer.key())?.role);
        let age =
            if self.peer.node().is_some() { age } else { (role == Some(Role::Admin)).then_some(0) };
        if let Some(age) = age {
            self.replica.last_contact().record(Duration::from_millis(age) + self.started.elapsed());
        }
    }

    fn store(&mut self) -> Result<(), MeshError> {
        self.gathered_size = 0;
        self.synced.received += self.replica.ingest(std::mem::take(&mut self.gathered))?;
        Ok(())
    }

    async fn run(
        mut self,
        stream: &mut Stream,
        mut outbox: Vec<Message>,
    ) -> Result<Synced, MeshError> {
        loop {
            for message in outbox {
                patiently(wire::answer(stream, Ok(message))).await?;
            }
            if self.done {
                return Ok(self.synced);
            }
            let message = stream.answer().await?;
            outbox = blocking(|| self.receive(message))?;
        }
    }
}

impl Link {
    /// Exchanges records with the peer. When this returns, the peer enforces all that was here.
    pub async fn sync(&self, replica: &Replica) -> Result<Synced, MeshError> {
        let exchange = Round::new(replica, self.peer(), true);
        let mut stream = self.open(&Request::Sync(replica.summary())).await?;
        exchange.run(&mut stream, Vec::new()).await
    }
}

pub(crate) async fn serve(
    replica: &Replica,
    peer: &Admitted,
    summary: Summary,
    mut stream: Stream,
) -> Result<(), MeshError> {
    let mut exchange = Round::new(replica, peer, false);
    let offer = blocking(|| exchange.offer(&summary.0))?;
    match exchange.run(&mut stream, offer).await {
        Err(MeshError::Store(error)) => {
            wire::answer::<()>(&mut stream, Err(Declined::Failed(error.to_string()))).await?;
            Err(error.into())
        }
        outcome => outcome.map(drop),
    }
}
