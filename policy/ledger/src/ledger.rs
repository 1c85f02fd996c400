//! One replica's records, and the team state that they come to.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use crate::act::Witness;
use crate::authority::{self, Denied, Motion, Roll, Standoff, bears_on_charter};
use crate::dag::{Dag, Ix, NOW};
use crate::fold::Fold;
use crate::{
    Act, Hash, PublicKey, RawRecord, Record, RecordError, SigningKey, Summary, Team, TeamId, Time,
};

/// Why a record was not taken into the ledger.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum LedgerError {
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error("the record belongs to another team")]
    OtherTeam,
    #[error("the record comes after record {0:?}, which is missing")]
    MissingParent(Hash),
    #[error("the record is signed by a key that the team has never known")]
    Stranger,
    #[error("the record's author has used up their budget of 250,000 records or 256 MiB")]
    OverBudget,
}

/// What has become of a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecordStatus {
    /// It has the signatures that it needs.
    Passed,
    /// It lacks signatures.
    Proposed,
    /// It has no effect, and will have none.
    Void,
}

/// The records of one team, folded.
#[derive(Debug)]
pub struct Ledger {
    dag: Dag,
    /// The places of the records that bear on who may sign.
    charter: Vec<Ix>,
    roll: Roll,
    standoff: Standoff,
    fold: Fold,
    team: Option<Arc<Team>>,
}

impl Ledger {
    /// An empty replica of the team.
    pub fn new(team: TeamId) -> Self {
        let (charter, roll, standoff, fold, state) = Default::default();
        Self { dag: Dag::new(team), charter, roll, standoff, fold, team: state }
    }

    /// The team's state, or `None` while the replica is empty.
    pub fn team(&self) -> Option<&Arc<Team>> {
        self.team.as_ref()
    }

    /// Takes in records, parents first. Those before a bad one are kept.
    pub fn extend(
        &mut self,
        records: impl IntoIterator<Item = Arc<Record>>,
    ) -> Result<(), LedgerError> {
        let first = self.dag.len();
        let outcome = records.into_iter().try_for_each(|record| match record.has_body() {
            true => self.dag.insert(record),
            false => Err(RecordError::Body.into()),
        });
        if self.dag.len() > first {
            self.refold(first);
        }
        outcome
    }

    fn refold(&mut self, first: Ix) {
        let dag = &self.dag;
        let known = self.charter.len();
        self.charter.extend((first..dag.len()).filter(|ix| bears_on_charter(dag, dag[*ix].act())));
        if self.charter.len() > known || (first..dag.len()).any(|ix| self.roll.ratifies(dag, ix)) {
            let (roll, standoff) = authority::settle(dag, &self.charter);
            if !roll.agrees_with(&self.roll) {
                self.fold = Fold::default();
            }
            (self.roll, self.standoff) = (roll, standoff);
        }
        self.fold.catch_up(dag, &self.roll);
        self.team = self.fold.team(dag, &self.roll, &self.standoff).map(Arc::new);
    }

    /// Signs `act` on top of everything here, unless it could have no effect. The record is not
    /// taken in.
    pub fn sign(&self, key: &SigningKey, now: Time, act: &Act) -> Result<Record, LedgerError> {
        self.check(&key.public(), act)?;
        Ok(Record::sign(key, Some(self.dag.team()), self.dag.next_parents(), now, act)?)
    }

    fn check(&self, key: &PublicKey, act: &Act) -> Result<(), Denied> {
        let Self { dag, roll, fold, .. } = self;
        let of_charter = bears_on_charter(dag, act);
        let tally = if of_charter { &roll.tally } else { &fold.tally };
        match act {
            Act::Recover(recover) if roll.may_recover(dag, &recover.keys(*key)) => Ok(()),
            Act::Recover(_) => Err(Denied::RecoveryKeys),
            // It changes nothing here. Version 1 closes once it counts enough signatures on the key.
            Act::Approve(approve) if self.names_own_recovery_key(&approve.proposal) => Ok(()),
            // Any signature on top of such a removal ratifies it.
            Act::Approve(approve) if roll.unratified(dag).contains_key(&approve.proposal) => Ok(()),
            act if act.is_a_nodes() => Ok(()),
            Act::Join(join) => roll.redemption(dag, &join.invite, NOW).map(drop),
            Act::Approve(approve) => {
                let (record, _) = tally.approval(dag, roll, (NOW, key), &approve.proposal)?;
                // The team may have changed since it was proposed.
                match of_charter
                    .then(|| roll.need(dag, NOW, &tally.0[&record].author, dag[record].act()))
                {
                    Some(Err(Denied::LockOut)) => Err(Denied::LockOut),
                    _ => Ok(()),
                }
            }
            Act::Reject(reject) => {
                tally.rejection(dag, roll, (NOW, key), &reject.proposal).map(drop)
            }
            act => Motion::new(dag, roll, (NOW, key), act, |by| match of_charter {
                true => roll.need(dag, NOW, by, act),
                false => fold.need(dag, roll, NOW, by, act),
            })
            .map(drop),
        }
    }

    fn names_own_recovery_key(&self, record: &Hash) -> bool {
        let act = self.get(record).map(|it| it.act());
        matches!(act, Some(Act::SetRecoveryKey(set)) if !set.is_for_safe)
    }

    /// What the gateway with the key `node` should sign at `now`, if a join is waiting for that.
    pub fn due_witness(&self, node: &PublicKey, now: Time) -> Option<Witness> {
        let Self { dag, roll, fold, .. } = self;
        let team = self.team.as_ref()?;
        let gateway = team.cvm_with(node).filter(|it| it.should_run())?;
        let sponsors = &fold.tally.get(dag, &gateway.id.record(), NOW).ok()?.ballot.votes;
        let mut in_time = roll.unwitnessed.iter().filter(|(_, invite)| {
            team.invitations.get(*invite).is_some_and(|it| it.can_be_redeemed(now))
        });
        in_time.find_map(|(join, _)| {
            let mut sponsors = sponsors.iter().map(|vote| dag[vote.at].hash());
            let sponsor = sponsors.find(|it| roll.may_witness(dag, (NOW, node), it, *join))?;
            Some(Witness { join: dag[*join].hash(), sponsor })
        })
    }

    /// The heads from the last time at which `keys` could have recovered the team.
    pub fn last_recoverable(&self, keys: &BTreeSet<PublicKey>) -> Option<Vec<Hash>> {
        let Self { dag, charter, .. } = self;
        let count = (1..=charter.len()).rev().find(|count| {
            let (roll, _) = authority::settle(dag, &charter[..*count]);
            roll.may_recover(dag, keys)
        })?;
        Some(dag.heads_before(charter.get(count).copied().unwrap_or(dag.len())))
    }

    /// Every record, in an order of arrival under which a replica keeps the side of `chosen`.
    pub fn in_favour_of(&self, chosen: &BTreeSet<Hash>) -> Vec<Arc<Record>> {
        let upheld = chosen.iter().filter_map(|it| match self.get(it)?.act() {
            Act::Recover(recover) => Some(&recover.uphold),
            _ => None,
        });
        let upheld: BTreeSet<Hash> = upheld.flatten().copied().collect();
        let outside = |side: &BTreeSet<Hash>| {
            let signatures = self.records().filter(|record| match record.act() {
                Act::Approve(approve) if side.contains(&approve.proposal) => true,
                _ => side.contains(&record.hash()),
            });
            let signatures = Vec::from_iter(signatures.map(|it| it.hash()));
            HashSet::<Hash>::from_iter(self.beyond(&signatures).iter().map(|it| it.hash()))
        };
        let after_upheld = outside(&upheld);
        let after_chosen = outside(chosen);
        let mut records = Vec::from_iter(self.records().cloned());
        records.sort_by_key(|it| {
            (after_upheld.contains(&it.hash()), after_chosen.contains(&it.hash()))
        });
        records
    }

    /// What has become of a record. An approval or a rejection stands as its proposal does.
    pub fn standing(&self, record: &Hash) -> RecordStatus {
        let Some(at) = self.dag.place(record) else { return RecordStatus::Void };
        let open = self.team.iter().flat_map(|team| &team.proposals).any(|open| open.id == *record);
        let motion = self.roll.tally.0.get(&at).or_else(|| self.fold.tally.0.get(&at));
        let passed = match self.dag[at].act() {
            Act::Approve(approve) => return self.standing(&approve.proposal),
            Act::Found(_) | Act::Reject(_) => true,
            act if act.is_a_nodes() => true,
            Act::Join(_) => self.roll.devices.contains_key(&at),
            Act::Login(_) => self.roll.logins.values().flatten().any(|login| *login == at),
            _ => motion.is_some_and(|motion| motion.ballot.passed()),
        };
        match (open, passed) {
            (true, _) => RecordStatus::Proposed,
            (_, true) => RecordStatus::Passed,
            _ => RecordStatus::Void,
        }
    }

    /// The record with this hash.
    pub fn get(&self, hash: &Hash) -> Option<&Arc<Record>> {
        self.dag.place(hash).map(|ix| &self.dag[ix])
    }

    /// Every record, in the order of arrival, which puts parents first.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &Arc<Record>> + DoubleEndedIterator {
        (0..self.dag.len()).map(|ix| &self.dag[ix])
    }

    /// What to tell a peer, so that it can send what is missing here.
    pub fn summary(&self) -> Summary {
        self.dag.summary()
    }

    /// The records that someone who holds `held` may lack, parents first.
    pub fn beyond(&self, held: &[Hash]) -> Vec<Arc<Record>> {
        self.dag.beyond(held)
    }

    /// The team as it was to the author of a record that had these parents.
    pub fn team_at(&self, parents: &[Hash]) -> Option<Arc<Team>> {
        let later: HashSet<Hash> = self.beyond(parents).iter().map(|r| r.hash()).collect();
        let mut past = Self::new(self.dag.team());
        past.extend(self.records().filter(|record| !later.contains(&record.hash())).cloned())
            .ok()?;
        past.team
    }

    /// A scratch copy, to which records without their private bodies can be added.
    pub fn redacted(&self) -> RedactedLedger {
        RedactedLedger(self.dag.clone())
    }
}

/// A ledger of which only headers and the charter need be known: enough to judge a peer by.
#[derive(Debug)]
pub struct RedactedLedger(Dag);

impl RedactedLedger {
    /// An empty one.
    pub fn new(team: TeamId) -> Self {
        Self(Dag::new(team))
    }

    /// Every record, parents first.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &Arc<Record>> {
        (0..self.0.len()).map(|ix| &self.0[ix])
    }

    /// What to tell a peer, so that it can send what is missing here.
    pub fn summary(&self) -> Summary {
        self.0.summary()
    }

    /// Checks and adds one record.
    pub fn insert(&mut self, raw: RawRecord) -> Result<(), LedgerError> {
        match self.0.place(&raw.hash()) {
            Some(_) => Ok(()),
            None => self.0.insert(Arc::new(Record::verify(raw)?)),
        }
    }

    /// The same, for an outline that is stored. It would never be sent a body that it took as withheld.
    pub fn insert_whole(&mut self, raw: RawRecord) -> Result<(), LedgerError> {
        let record = Record::verify(raw)?;
        match record.is_public() && !record.has_body() {
            true => Err(RecordError::Body.into()),
            false => self.0.insert(Arc::new(record)),
        }
    }

    /// The team, without its profiles and secrets.
    pub fn team(&self) -> Option<Team> {
        self.team_without_joins(&BTreeSet::new())
    }

    /// The same, as if nobody had redeemed these invites.
    pub fn team_without_joins(&self, invites: &BTreeSet<Hash>) -> Option<Team> {
        let dag = &self.0;
        let counts = |ix: &Ix| match dag[*ix].act() {
            Act::Join(join) => !invites.contains(&join.invite),
            act => bears_on_charter(dag, act),
        };
        let charter: Vec<Ix> = (0..dag.len()).filter(counts).collect();
        let (roll, standoff) = authority::settle(dag, &charter);
        let mut fold = Fold::outline();
        fold.catch_up(dag, &roll);
        fold.team(dag, &roll, &standoff)
    }
}
