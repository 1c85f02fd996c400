//! A ledger without the bodies of its private records, for hosts and for handshakes.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Ledger;
use crate::authority;
use crate::dag::Ix;
use crate::fold::Fold;
use crate::{Act, Hash, LedgerError, RawRecord, Record, Summary, Sweep, Team, TeamId, Tombstones};

/// A ledger whose private records may lack their bodies. It has members, images, hosts and CVMs,
/// which is enough to decide whether to admit a peer.
#[derive(Debug)]
pub struct RedactedLedger(pub(super) Ledger);

impl Ledger {
    /// A copy to which redacted records can be added, without changing this ledger.
    pub fn redacted(&self) -> RedactedLedger {
        let mut copy = RedactedLedger::new(self.dag.team(), self.tombstones.clone());
        copy.0.unsent.clone_from(&self.unsent);
        copy.0.chosen = self.chosen;
        RedactedLedger(copy.0.with_dag(self.dag.clone()))
    }
}

impl RedactedLedger {
    /// An empty redacted ledger of the team.
    pub fn new(team: TeamId, tombstones: Tombstones) -> Self {
        let fold = Fold::redacted();
        Self(Ledger { is_redacted: true, fold, tombstones, ..Ledger::new(team) })
    }

    /// Like [`Ledger::restore`].
    pub fn restore(&mut self, records: Vec<RawRecord>) -> Result<(), LedgerError> {
        self.0.restore(verify(records)?)
    }

    /// Like [`Ledger::extend`], and verifies the records.
    pub fn extend(&mut self, mut records: Vec<RawRecord>) -> Result<(), LedgerError> {
        if !RawRecord::offers_base(&records) {
            records.retain(|raw| self.0.get(&raw.hash()).is_none());
        }
        self.0.extend(verify(records)?)
    }

    /// Like [`Ledger::sweep`].
    pub fn sweep(&mut self, sweep: Sweep) {
        self.0.sweep(sweep);
    }

    /// The ledger, to read.
    pub fn ledger(&self) -> &Ledger {
        &self.0
    }

    /// A summary from which a peer works out which records this ledger lacks.
    pub fn summary(&self) -> Summary {
        self.0.summary()
    }

    /// The team, without its profiles and secrets.
    pub fn team(&self) -> Option<Arc<Team>> {
        self.0.team.clone()
    }

    /// Like [`Self::team`], but as if nobody had redeemed these invites.
    pub fn team_without_joins(&self, invites: &BTreeSet<Hash>) -> Option<Arc<Team>> {
        let dag = &self.0.dag;
        let is_ignored =
            |ix: &Ix| matches!(dag[*ix].act(), Act::Join(it) if invites.contains(&it.invite));
        if !dag.charter().any(|ix| is_ignored(&ix)) {
            return self.team();
        }
        let charter = Vec::from_iter(dag.charter().filter(|ix| !is_ignored(ix)));
        let membership = authority::settle(dag, &charter);
        let mut fold = Fold::redacted();
        fold.catch_up(dag, &membership);
        let team = fold.team(dag, &membership)?;
        Some(Arc::new(Team { parents: self.0.team.as_ref()?.parents.clone(), ..team }))
    }
}

fn verify(records: Vec<RawRecord>) -> Result<Vec<Arc<Record>>, LedgerError> {
    records.into_iter().map(|raw| Ok(Arc::new(Record::verify(raw)?))).collect()
}
