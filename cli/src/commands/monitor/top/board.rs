//! All that `top` knows, as plain data.

use std::collections::{BTreeMap, VecDeque};

use umbra_client::Client;
use umbra_client::logs;
use umbra_client::sandbox::Session;
use umbra_ledger::CvmId;
use umbra_store::Logged;

use super::inbox::Inbox;

const ROWS: usize = 200;
const SECONDS: usize = 600;

pub(super) struct Board {
    pub(super) nodes: BTreeMap<CvmId, Node>,
    /// The newest requests, oldest first.
    pub(super) traffic: VecDeque<Logged>,
    /// How many there were in each second of the Unix epoch.
    pub(super) rate: BTreeMap<u64, u64>,
    pub(super) inbox: Inbox,
    /// The result of the last key press, or the last warning.
    pub(super) notice: String,
}

/// The last known state of a node.
#[derive(Debug, Clone, Default)]
pub(super) struct Node {
    pub(super) state: &'static str,
    pub(super) attestation: String,
    /// How many of this device's records it lacks.
    pub(super) behind: Option<usize>,
    pub(super) sessions: Vec<Session>,
}

impl Board {
    pub(super) fn new(client: &Client) -> Self {
        let (nodes, traffic, rate, notice) = Default::default();
        Self { nodes, traffic, rate, inbox: Inbox::new(client), notice }
    }

    pub(super) fn add(&mut self, rows: Vec<Logged>) {
        for (_, traffic) in rows.iter().filter_map(logs::request) {
            *self.rate.entry(traffic.decision.time / 1000).or_default() += 1;
        }
        while self.rate.len() > SECONDS {
            self.rate.pop_first();
        }
        self.inbox.add(&rows);
        self.traffic.extend(rows);
        self.traffic.drain(..self.traffic.len().saturating_sub(ROWS));
    }
}
