//! One replica of a team's records, and the team state computed from them.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use crate::act::{Flag, Witness};
use crate::authority::{self, Membership, affects_charter};
use crate::dag::{Dag, Ix, NOW};
use crate::fold::Fold;
use crate::{
    Act, Denied, Hash, LedgerError, PublicKey, RawRecord, Record, RecordError, SigningKey, Summary,
    Team, TeamId, Time,
};

/// Whether a record has taken effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecordStatus {
    /// The record has the signatures that it needs.
    Passed,
    /// The record is a proposal that needs more approvals.
    Proposed,
    /// The record has no effect, and is not open to approvals.
    Void,
}

/// A replica: one copy of a team's records, with the team state kept up to date.
#[derive(Debug)]
pub struct Ledger {
    dag: Dag,
    /// The records that affect who may sign.
    charter: Vec<Ix>,
    membership: Membership,
    fold: Fold,
    team: Option<Arc<Team>>,
}

impl Ledger {
    /// An empty replica of the team.
    pub fn new(team: TeamId) -> Self {
        let (charter, membership, fold) = Default::default();
        Self { dag: Dag::new(team), charter, membership, fold, team: None }
    }

    /// The team's state, or `None` while the replica is empty.
    pub fn team(&self) -> Option<&Arc<Team>> {
        self.team.as_ref()
    }

    /// Adds records, which must come parents first, and updates the team. On an error, the records
    /// before the bad one stay.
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

    /// Updates the membership and the team for the new records, from index `first` on.
    fn refold(&mut self, first: Ix) {
        let dag = &self.dag;
        let known = self.charter.len();
        self.charter.extend((first..dag.len()).filter(|ix| affects_charter(dag, dag[*ix].act())));
        let ratifies = |ix| self.membership.ratifies(dag, ix);
        if self.charter.len() > known || (first..dag.len()).any(ratifies) {
            let membership = authority::settle(dag, &self.charter);
            if !membership.agrees_with(&self.membership) {
                self.fold = Fold::default();
            }
            self.membership = membership;
        }
        self.fold.catch_up(dag, &self.membership);
        self.team = self.fold.team(dag, &self.membership).map(Arc::new);
    }

    /// Signs `act` with the current heads as its parents, or fails if it could have no effect. The
    /// caller adds the record with [`Self::extend`].
    pub fn sign(&self, key: &SigningKey, now: Time, act: &Act) -> Result<Record, LedgerError> {
        self.check(&key.public(), act)?;
        Ok(Record::sign(key, Some(self.dag.team()), self.dag.next_parents(), now, act)?)
    }

    /// Fails if `act`, signed by `key` on top of every record here, could never take effect.
    fn check(&self, key: &PublicKey, act: &Act) -> Result<(), Denied> {
        let Self { dag, membership, fold, .. } = self;
        let is_charter = affects_charter(dag, act);
        let tally = if is_charter { &membership.tally } else { &fold.tally };
        match act {
            Act::Recover(recover) if membership.may_recover(dag, &recover.keys(*key)) => Ok(()),
            Act::Recover(_) => Err(Denied::RecoveryKeys),
            // An admin's own recovery key needs no approval. But version 1 does not know that kind
            // of record, and stops forwarding only once the threshold has signed it.
            Act::Approve(approve) if self.is_personal_recovery_key(&approve.proposal) => Ok(()),
            // An admin ratifies a removal by signing anything on top of it, such as an approval.
            Act::Approve(approve) if membership.unratified(dag).contains_key(&approve.proposal) => {
                Ok(())
            }
            act if act.has(Flag::ByNode) => Ok(()),
            Act::Join(join) => membership.redemption(dag, &join.invite, NOW).map(drop),
            Act::Approve(approve) => {
                let (record, _) = membership.approval(dag, tally, NOW, key, &approve.proposal)?;
                // Admins may have left since the proposal was made, so check for a lock-out again.
                let author = &tally.0[&record].author;
                let quorum =
                    is_charter.then(|| membership.quorum(dag, NOW, author, dag[record].act()));
                if quorum == Some(Err(Denied::LockOut)) { Err(Denied::LockOut) } else { Ok(()) }
            }
            Act::Reject(reject) => {
                membership.rejection(dag, tally, NOW, key, &reject.proposal).map(drop)
            }
            act => {
                let author = membership.proposer(dag, key, NOW)?;
                let quorum = match is_charter {
                    true => membership.quorum(dag, NOW, &author, act)?,
                    false => fold.quorum(dag, membership, NOW, &author, act)?,
                };
                membership.propose(dag, NOW, act, author, quorum).map(drop)
            }
        }
    }

    fn is_personal_recovery_key(&self, record: &Hash) -> bool {
        matches!(self.dag.act(record), Some(Act::SetRecoveryKey(set)) if !set.is_for_safe)
    }

    /// The witness that the gateway `node` should sign at `now`, if a join is waiting for one.
    pub fn pending_witness(&self, node: &PublicKey, now: Time) -> Option<Witness> {
        let Self { dag, membership, fold, .. } = self;
        let team = self.team.as_ref()?;
        let gateway = team.cvm_with(node).filter(|it| it.should_run())?;
        let sponsors = &fold.tally.get(dag, &gateway.id.record(), NOW).ok()?.ballot.votes;
        let mut in_time = membership.unwitnessed.iter().filter(|(_, invite)| {
            team.invitations.get(*invite).is_some_and(|it| it.can_be_redeemed(now))
        });
        in_time.find_map(|(join, _)| {
            let mut sponsors = sponsors.iter().map(|vote| dag[vote.at].hash());
            let sponsor = sponsors.find(|it| membership.may_witness(dag, NOW, node, it, *join))?;
            Some(Witness { join: dag[*join].hash(), sponsor })
        })
    }

    /// The heads as of the last moment at which `keys` could have recovered the team.
    pub fn last_recoverable_heads(&self, keys: &BTreeSet<PublicKey>) -> Option<Vec<Hash>> {
        let Self { dag, charter, .. } = self;
        let count = (1..=charter.len())
            .rev()
            .find(|count| authority::settle(dag, &charter[..*count]).may_recover(dag, keys))?;
        Some(dag.heads_before(charter.get(count).copied().unwrap_or(dag.len())))
    }

    /// Every record, ordered so that a replica which receives them in this order keeps the `chosen`
    /// side of a dispute.
    pub fn records_favouring(&self, chosen: &BTreeSet<Hash>) -> Vec<Arc<Record>> {
        let upheld = chosen.iter().filter_map(|it| match self.dag.act(it)? {
            Act::Recover(recover) => Some(&recover.uphold),
            _ => None,
        });
        let upheld: BTreeSet<Hash> = upheld.flatten().copied().collect();
        // The records outside the causal past of a side's records and their approvals.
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

    /// Whether a record has taken effect. An approval has the status of its proposal.
    pub fn status(&self, record: &Hash) -> RecordStatus {
        // A member can sign a long chain of approvals of approvals, so this must not recurse.
        let mut record = record;
        while let Some(Act::Approve(approve)) = self.dag.act(record) {
            record = &approve.proposal;
        }
        let Some(at) = self.dag.index_of(record) else { return RecordStatus::Void };
        let open = self.team.iter().flat_map(|team| &team.proposals).any(|open| open.id == *record);
        let candidate = self.membership.tally.0.get(&at).or_else(|| self.fold.tally.0.get(&at));
        let passed = match self.dag[at].act() {
            Act::CreateTeam(_) | Act::Reject(_) => true,
            act if act.has(Flag::ByNode) => true,
            Act::Join(_) => self.membership.devices.contains_key(&at),
            Act::Login(_) => self.membership.logins.values().flatten().any(|login| *login == at),
            _ => candidate.is_some_and(|candidate| candidate.ballot.passed()),
        };
        match (open, passed) {
            (true, _) => RecordStatus::Proposed,
            (_, true) => RecordStatus::Passed,
            _ => RecordStatus::Void,
        }
    }

    /// The record with this hash.
    pub fn get(&self, hash: &Hash) -> Option<&Arc<Record>> {
        self.dag.index_of(hash).map(|ix| &self.dag[ix])
    }

    /// Every record, in the order of arrival, which puts parents first.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &Arc<Record>> + DoubleEndedIterator {
        self.dag.records()
    }

    /// A summary from which a peer works out which records this replica lacks.
    pub fn summary(&self) -> Summary {
        self.dag.summary()
    }

    /// The records that are neither in `held` nor in its past, parents first.
    pub fn beyond(&self, held: &[Hash]) -> Vec<Arc<Record>> {
        self.dag.beyond(held)
    }

    /// The team as seen by the author of a record with these parents.
    pub fn team_at(&self, parents: &[Hash]) -> Option<Arc<Team>> {
        let later: HashSet<Hash> = self.beyond(parents).iter().map(|r| r.hash()).collect();
        let mut past = Self::new(self.dag.team());
        past.extend(self.records().filter(|record| !later.contains(&record.hash())).cloned())
            .ok()?;
        past.team
    }

    /// A copy to which redacted records can be added, without changing this ledger.
    pub fn redacted(&self) -> RedactedLedger {
        RedactedLedger(self.dag.clone())
    }
}

/// A ledger whose private records may lack their bodies. It has members, images, hosts and CVMs,
/// which is enough to decide whether to admit a peer.
#[derive(Debug)]
pub struct RedactedLedger(pub(crate) Dag);

impl RedactedLedger {
    /// An empty redacted ledger of the team.
    pub fn new(team: TeamId) -> Self {
        Self(Dag::new(team))
    }

    /// Every record, parents first.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &Arc<Record>> {
        self.0.records()
    }

    /// A summary from which a peer works out which records this ledger lacks.
    pub fn summary(&self) -> Summary {
        self.0.summary()
    }

    /// Verifies and adds one record.
    pub fn insert(&mut self, raw: RawRecord) -> Result<(), LedgerError> {
        match self.0.index_of(&raw.hash()) {
            Some(_) => Ok(()),
            None => self.0.insert(Arc::new(Record::verify(raw)?)),
        }
    }

    /// Like [`Self::insert`], but refuses a public record without its body, as version 1 may send.
    /// Use this for a ledger that is stored, because a record that it holds is never sent again.
    pub fn insert_with_public_body(&mut self, raw: RawRecord) -> Result<(), LedgerError> {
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

    /// Like [`Self::team`], but as if nobody had redeemed these invites.
    pub fn team_without_joins(&self, invites: &BTreeSet<Hash>) -> Option<Team> {
        let dag = &self.0;
        let counts = |ix: &Ix| match dag[*ix].act() {
            Act::Join(join) => !invites.contains(&join.invite),
            act => affects_charter(dag, act),
        };
        let charter: Vec<Ix> = (0..dag.len()).filter(counts).collect();
        let membership = authority::settle(dag, &charter);
        let mut fold = Fold::redacted();
        fold.catch_up(dag, &membership);
        fold.team(dag, &membership)
    }
}
