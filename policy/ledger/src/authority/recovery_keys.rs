//! Which recovery keys count, at any place in the DAG.

use std::collections::BTreeSet;

use super::{Roll, Signer, View};
use crate::act::Role;
use crate::dag::{Dag, Ix, NOW};
use crate::recovery::suffice;
use crate::{Act, Custody, MemberId, PublicKey, RecoveryKey, RecoveryKeys, Time};

/// A recovery key, from the record that made it or the recovery that used it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Registration {
    pub(super) record: Ix,
    pub(super) key: PublicKey,
    pub(super) by: Signer,
    pub(super) is_for_safe: bool,
}

impl Registration {
    fn takes_the_place_of(&self, other: &Self) -> bool {
        self.is_for_safe == other.is_for_safe
            && (self.is_for_safe || self.by.member == other.by.member)
    }
}

impl Roll {
    /// The keys as they stand, or `None` while the team's first record is missing.
    pub(crate) fn recovery_keys(&self, dag: &Dag) -> Option<RecoveryKeys> {
        let Act::Found(found) = dag[dag.place(&dag.team().record())?].act() else { return None };
        let founding = found.recovery;
        let mut current = self.registered_keys(dag, NOW);
        // Once it has gone, a higher threshold does not bring it back.
        let is_replaced = |at| {
            let threshold = self.threshold(dag, at).max(self.raised_since(dag, at, at));
            suffice(self.registered_keys(dag, at).iter(), threshold)
        };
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

    /// Whether `keys` could recover the team as this roll has it.
    pub(crate) fn may_recover(&self, dag: &Dag, keys: &BTreeSet<PublicKey>) -> bool {
        self.recovery_keys(dag).is_some_and(|all| all.suffice(keys, self.threshold(dag, NOW)))
    }

    /// The earliest date of a record that makes one, which version 1 could not.
    pub(crate) fn first_recovery_key_time(&self, dag: &Dag) -> Option<Time> {
        self.registrations.iter().map(|it| dag[it.record].time()).min()
    }

    fn registered_keys(&self, dag: &Dag, at: Ix) -> Vec<RecoveryKey> {
        let mut known = Vec::from_iter(&self.registrations);
        known.retain(|it| self.in_force(dag, it.record, at));
        known.sort_by_key(|it| dag.rank(it.record));
        let counts = |it: &&&Registration| {
            let is_replaced = known.iter().any(|later| {
                later.takes_the_place_of(it) && self.in_force(dag, it.record, later.record)
            });
            // A thief may have made it, on a device that has been removed since.
            let has_device = self.through(dag, it.by.device, at, View::Past).is_some();
            !is_replaced
                && has_device
                && self.has_stayed_admin(dag, it.by.member, it.record, at)
                && !self.is_used_up(dag, it, at)
        };
        let describe = |it: &&Registration| RecoveryKey {
            key: it.key,
            custody: match it.is_for_safe {
                true => Custody::Safe(self.count_signers(dag, it.record, at)),
                false => Custody::Admin(it.by.member),
            },
        };
        known.iter().filter(counts).map(describe).collect()
    }

    /// Whoever has recovered with a key has held it, so it no longer speaks for anybody else.
    fn is_used_up(&self, dag: &Dag, registration: &Registration, at: Ix) -> bool {
        self.recoveries_within(dag, registration.record, at).any(|it| match dag[it].act() {
            Act::Recover(recover) => recover.keys(dag[it].author()).contains(&registration.key),
            _ => false,
        })
    }

    fn count_signers(&self, dag: &Dag, record: Ix, at: Ix) -> usize {
        let votes = self.tally.0.get(&record).into_iter().flat_map(|motion| &motion.ballot.votes);
        let standing = votes.filter(|vote| {
            dag.precedes(vote.at, at) && self.has_stayed_admin(dag, vote.member, vote.at, at)
        });
        standing.map(|vote| vote.member).collect::<BTreeSet<_>>().len()
    }

    /// Whether `member` has been an admin all the way from `since` to `at`.
    fn has_stayed_admin(&self, dag: &Dag, member: MemberId, since: Ix, at: Ix) -> bool {
        let mut roles = self.seats.get(&member).into_iter().flat_map(|seat| &seat.roles);
        let was_demoted = roles.any(|(record, role)| {
            *role != Role::Admin
                && self.in_force(dag, *record, at)
                && !self.in_force(dag, *record, since)
        });
        let was_deposed = self.recoveries_within(dag, since, at).any(|recovery| {
            let is_kept =
                matches!(dag[recovery].act(), Act::Recover(it) if it.keep.contains(&member));
            !is_kept && self.tally.0.get(&recovery).is_none_or(|it| it.author.member != member)
        });
        !was_demoted && !was_deposed && self.role(dag, member, at, View::Past) == Some(Role::Admin)
    }

    fn recoveries_within(&self, dag: &Dag, since: Ix, at: Ix) -> impl Iterator<Item = Ix> {
        let is_within = move |it: &Ix| dag.precedes(since, *it) && dag.precedes(*it, at);
        self.recoveries.iter().copied().filter(is_within)
    }
}
