//! Which recovery keys are valid, as seen from any record in the DAG.

use std::collections::BTreeSet;

use super::membership::{KeyRegistration, Membership, View};
use crate::act::Role;
use crate::dag::{Dag, Ix, NOW};
use crate::recovery::suffice;
use crate::{Act, Custody, MemberId, PublicKey, RecoveryKey, RecoveryKeys, Time};

impl KeyRegistration {
    fn replaces(&self, other: &Self) -> bool {
        self.is_for_safe == other.is_for_safe
            && (self.is_for_safe || self.by.member == other.by.member)
    }
}

impl Membership {
    /// The current and the retired keys, or `None` while the team's first record is missing.
    pub(crate) fn recovery_keys(&self, dag: &Dag) -> Option<RecoveryKeys> {
        let founding = dag.create_team()?.recovery;
        let mut current = self.registered_keys(dag, NOW);
        // The founding key is retired once the registered keys have sufficed at any point. Raising
        // the threshold later does not bring it back.
        let is_replaced =
            |at| suffice(self.registered_keys(dag, at).iter(), self.strictest_threshold(dag, at));
        if self.registrations.is_empty()
            || !self.tally.0.keys().copied().chain([NOW]).any(is_replaced)
        {
            current.push(RecoveryKey { key: founding, custody: Custody::Legacy });
        }
        current.sort_by_key(|it| it.key);
        let all = self.registrations.iter().map(|it| it.key).chain([founding]);
        let retired = all.filter(|key| current.iter().all(|it| it.key != *key)).collect();
        Some(RecoveryKeys { founding, current, retired })
    }

    /// Whether `keys` are enough to recover the team now.
    pub(crate) fn may_recover(&self, dag: &Dag, keys: &BTreeSet<PublicKey>) -> bool {
        self.recovery_keys(dag).is_some_and(|all| all.suffice(keys, self.threshold(dag, NOW)))
    }

    /// The earliest date on a key's registration. Version 1 registered no keys, so the team had
    /// upgraded by then.
    pub(crate) fn first_recovery_key_time(&self, dag: &Dag) -> Option<Time> {
        self.registrations.iter().map(|it| dag[it.record].time()).min()
    }

    fn registered_keys(&self, dag: &Dag, at: Ix) -> Vec<RecoveryKey> {
        let mut known = Vec::from_iter(&self.registrations);
        known.retain(|it| self.passed_before(dag, it.record, at));
        known.sort_by_key(|it| dag.rank(it.record));
        let is_current = |it: &&&KeyRegistration| {
            let is_replaced = known.iter().any(|later| {
                later.replaces(it) && self.passed_before(dag, it.record, later.record)
            });
            // A key is retired with the device that registered it, since a thief may have done so.
            let has_device = self.device_signer(dag, it.by.device, at, View::Past).is_some();
            !is_replaced
                && has_device
                && self.has_stayed_admin(dag, it.by.member, it.record, at)
                && !self.was_used(dag, it, at)
        };
        let describe = |it: &&KeyRegistration| RecoveryKey {
            key: it.key,
            custody: match it.is_for_safe {
                true => Custody::Safe(self.count_signers(dag, it.record, at)),
                false => Custody::Admin(it.by.member),
            },
        };
        known.iter().filter(is_current).map(describe).collect()
    }

    /// Whether a recovery has used the key. The member who recovered has then seen it, so it no
    /// longer proves that its owner agrees.
    fn was_used(&self, dag: &Dag, registration: &KeyRegistration, at: Ix) -> bool {
        self.recoveries_within(dag, registration.record, at).any(|it| match dag[it].act() {
            Act::Recover(recover) => recover.keys(dag[it].author()).contains(&registration.key),
            _ => false,
        })
    }

    fn count_signers(&self, dag: &Dag, record: Ix, at: Ix) -> usize {
        let votes =
            self.tally.0.get(&record).into_iter().flat_map(|candidate| &candidate.ballot.votes);
        let valid = votes.filter(|vote| {
            dag.precedes(vote.at, at) && self.has_stayed_admin(dag, vote.member, vote.at, at)
        });
        valid.map(|vote| vote.member).collect::<BTreeSet<_>>().len()
    }

    /// Whether `member` has been an admin without interruption from `since` to `at`.
    fn has_stayed_admin(&self, dag: &Dag, member: MemberId, since: Ix, at: Ix) -> bool {
        let mut roles = self.members.get(&member).into_iter().flat_map(|entry| &entry.roles);
        let was_demoted = roles.any(|(record, role)| {
            *role != Role::Admin
                && self.passed_before(dag, *record, at)
                && !self.passed_before(dag, *record, since)
        });
        let was_demoted_by_recovery = self.recoveries_within(dag, since, at).any(|recovery| {
            let is_kept =
                matches!(dag[recovery].act(), Act::Recover(it) if it.keep.contains(&member));
            !is_kept && self.tally.0.get(&recovery).is_none_or(|it| it.author.member != member)
        });
        !was_demoted && !was_demoted_by_recovery && self.is_admin(dag, member, at, View::Past)
    }

    fn recoveries_within(&self, dag: &Dag, since: Ix, at: Ix) -> impl Iterator<Item = Ix> {
        let is_within = move |it: &Ix| dag.precedes(since, *it) && dag.precedes(*it, at);
        self.recoveries.iter().copied().filter(is_within)
    }
}
