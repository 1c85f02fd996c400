//! Signing a new record: whether it could take effect, its parents and its date.

use std::sync::Arc;

use super::Ledger;
use crate::act::{Checkpoint, Flag, Role, Witness};
use crate::authority::affects_charter;
use crate::dag::NOW;
use crate::{Act, Denied, Hash, LedgerError, MemberId, PublicKey, Record, SigningKey, Time};

/// How far a key's own record may be ahead of every other clock, for its next to be dated after it.
const MAX_LEAD: Time = 86_400_000;

impl Ledger {
    /// Signs `act` on top of the records here, or fails if it could have no effect. The caller adds
    /// the record with [`Self::extend`].
    pub fn sign(&self, key: &SigningKey, now: Time, act: &Act) -> Result<Arc<Record>, LedgerError> {
        let author = key.public();
        self.check(&author, act)?;
        let open = self.open_checkpoints();
        let parents = match affects_charter(&self.dag, act) {
            true => {
                let target = self.target_of(act);
                self.dag.charter_parents_for(&open, |it| self.member_with(&it.author()) == target)
            }
            false => self.dag.parents_for(&author, act, &open),
        };
        let time = self.next_time(&author, now);
        let sign =
            |act: &Act| Ok(Record::sign(key, Some(self.dag.team()), parents.clone(), time, act)?);
        match act {
            Act::Checkpoint(_) => self.make_checkpoint(&parents, time, sign),
            act => sign(act).map(Arc::new),
        }
    }

    /// The act to sign for a checkpoint. [`Self::sign`] fills it in.
    pub fn checkpoint() -> Act {
        Checkpoint { kept: Vec::new(), covered: Default::default() }.into()
    }

    fn member_with(&self, key: &PublicKey) -> Option<MemberId> {
        Some(self.team.as_ref()?.member_with(key)?.id)
    }

    /// The member from whom `act`, or the proposal that it approves, may take authority.
    fn target_of(&self, act: &Act) -> Option<MemberId> {
        match act.proposal().map_or(Some(act), |proposal| self.dag.act(proposal))? {
            Act::RemoveMember(remove) => Some(remove.member),
            Act::SetRole(set) => Some(set.member),
            Act::RemoveDevice(remove) => {
                Some(self.membership.devices.get(&self.dag.index_of(&remove.device)?)?.member)
            }
            _ => None,
        }
    }

    /// A checkpoint tells a key's late records from its dropped ones by their dates. So those
    /// increase, also when the clock goes back, unless one lies far ahead of everybody's clock.
    fn next_time(&self, key: &PublicKey, now: Time) -> Time {
        let others = self.records().filter(|it| it.author() != *key).map(|it| it.time());
        let plausible = others.fold(now, Time::max).saturating_add(MAX_LEAD);
        let own = self.records().filter(|it| it.author() == *key).map(|it| it.time());
        let covered = self.bases().into_iter().filter_map(|base| match base.act() {
            Act::Checkpoint(checkpoint) => checkpoint.covered.get(key).copied(),
            _ => None,
        });
        let latest = own.filter(|time| *time <= plausible).chain(covered).max();
        latest.map_or(now, |latest| now.max(latest.saturating_add(1)))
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
            Act::Checkpoint(_) if membership.proposer(dag, key, NOW)?.role != Role::Admin => {
                Err(Denied::NotAnAdmin)
            }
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
}
