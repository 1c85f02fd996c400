//! Collecting the revocations that passed in one replay of the charter.

use std::collections::BTreeMap;

use super::ballot::{Ballot, Vote};
use super::membership::{Effect, Membership, Revocation, View};
use super::tally::{Candidate, Quorum};
use crate::act::Role;
use crate::dag::{Dag, Ix, Standing};
use crate::{Act, Hash, MemberId};

impl Membership {
    /// The revocations that passed, which the next round assumes.
    pub(crate) fn revocations(&self, dag: &Dag) -> Vec<Revocation> {
        let roles = self.members.iter().flat_map(|(member, entry)| {
            entry.roles.iter().map(|(record, role)| (*record, Effect::SetRole(*member, *role)))
        });
        let mut all = Vec::new();
        for (record, effect) in self.passed.iter().copied().chain(roles) {
            match self.tally.0.get(&record) {
                Some(Candidate { ballot, quorum: Quorum::Threshold, .. }) => {
                    all.push(Revocation { ballot: ballot.clone(), effect, ratification: None })
                }
                Some(Candidate { ballot, .. }) => {
                    all.extend(self.below_threshold(dag, ballot, effect))
                }
                None => {}
            }
        }
        // If a ticket was redeemed twice, each join that has not won is removed by a rival join.
        for joins in self.joins.values() {
            for join in joins.iter().filter(|join| !self.is_winning_join(dag, **join, joins)) {
                let rival = joins.iter().filter(|it| *it != join).min_by_key(|it| dag[**it].hash());
                if let Some((rival, device)) = rival.and_then(|it| self.devices.get_key_value(it)) {
                    let ballot = Ballot::single_signer(*rival, device.member);
                    all.extend(self.below_threshold(dag, &ballot, Effect::RemoveDevice(*join)));
                }
            }
        }
        all.extend(self.joins_of_revoked_invites(dag));
        all
    }

    /// The revocations from a record that passed without the threshold's signatures.
    fn below_threshold(&self, dag: &Dag, ballot: &Ballot, effect: Effect) -> Vec<Revocation> {
        let ratification =
            self.removes_admin(effect).then(|| self.ratification(dag, ballot)).flatten();
        let revocation = Revocation { ballot: ballot.clone(), effect, ratification };
        let invited = self.devices_invited_concurrently(dag, &revocation);
        let effects = invited.into_iter().map(Effect::RemoveDevice).chain([effect]);
        effects.map(|effect| Revocation { effect, ..revocation.clone() }).collect()
    }

    /// Revoking an invite removes a device that has joined with it concurrently. That must not be
    /// an easier way to remove an admin, so it applies to an admin only if the threshold is 1 and
    /// the revoker has not been removed or demoted concurrently.
    fn joins_of_revoked_invites(&self, dag: &Dag) -> Vec<Revocation> {
        let mut all = Vec::new();
        for (invite, records) in &self.revoked_invites {
            for Candidate { ballot, .. } in records.iter().filter_map(|it| self.tally.0.get(it)) {
                let is_by_admin =
                    |vote: &Vote| self.admin_author(dag, vote.at, View::All).is_some();
                let may_remove_admins = ballot.passes_on(is_by_admin)
                    && self.strictest_threshold(dag, ballot.record) == 1;
                for join in self.joins.get(invite).into_iter().flatten() {
                    let effect = Effect::RemoveDevice(*join);
                    if may_remove_admins || !self.removes_admin(effect) {
                        all.push(Revocation { ballot: ballot.clone(), effect, ratification: None });
                    }
                }
            }
        }
        all
    }

    /// Whether the newly arrived record at `at` adds a vote to some revocation's ratification.
    pub(crate) fn ratifies(&self, dag: &Dag, at: Ix) -> bool {
        self.assumed.iter().any(|Revocation { ballot, ratification, .. }| {
            ratification.as_ref().is_some_and(|it| self.ratifier(dag, ballot, it, at).is_some())
        })
    }

    /// The removals of admins' devices that are not ratified yet, each with its ratifiers so far.
    pub(crate) fn unratified(&self, dag: &Dag) -> BTreeMap<Hash, Vec<MemberId>> {
        let ballots = self.assumed.iter().filter_map(|it| it.ratification.as_ref());
        let open = ballots
            .filter(|it| !it.passed() && matches!(dag[it.record].act(), Act::RemoveDevice(_)));
        open.map(|ballot| (dag[ballot.record].hash(), ballot.members())).collect()
    }

    /// Whether the device's ticket was redeemed twice, and neither join has won yet.
    pub(crate) fn is_waiting(&self, dag: &Dag, device: Ix) -> bool {
        let Act::Join(join) = dag[device].act() else { return false };
        let joins = dag.index_of(&join.invite).and_then(|invite| self.joins.get(&invite));
        joins.is_some_and(|joins| {
            joins.len() > 1 && !joins.iter().any(|join| self.is_winning_join(dag, *join, joins))
        })
    }

    /// Whether `join` wins among all the `joins` with one ticket. The invite's issuer chooses the
    /// winner, unless several admins have promoted one of the new members to admin. One of those
    /// admins must predate all the joins, or a thief could win through admins that they created.
    fn is_winning_join(&self, dag: &Dag, join: Ix, joins: &[Ix]) -> bool {
        let predates_joins = |vote: &Vote| {
            let voter = self.members.get(&vote.member);
            voter.is_some_and(|it| joins.iter().all(|join| it.has_joined_before(dag, *join)))
        };
        let is_promoted = |join: &Ix| {
            let entry = self.members.get(&MemberId::of(dag[*join].hash()));
            let promotions =
                entry.into_iter().flat_map(|it| &it.roles).filter(|(_, role)| *role == Role::Admin);
            promotions.filter_map(|(at, _)| self.tally.0.get(at)).any(|it| {
                it.ballot.votes.iter().all(|vote| vote.required > 1)
                    && it.ballot.votes.iter().any(predates_joins)
            })
        };
        match joins.iter().any(is_promoted) {
            true => is_promoted(&join),
            false => joins.iter().all(|each| self.chosen_joins.contains(each) == (*each == join)),
        }
    }

    /// Whether `effect` removes someone who has ever been an admin, or one of their devices.
    fn removes_admin(&self, effect: Effect) -> bool {
        let member = match effect {
            Effect::RemoveMember(member) => Some(member),
            Effect::RemoveDevice(device) => self.devices.get(&device).map(|it| it.member),
            Effect::SetRole(..) | Effect::Threshold(_) | Effect::SignOn => None,
        };
        let entry = member.and_then(|it| self.members.get(&it));
        entry.is_some_and(|it| {
            it.roles.iter().chain([&it.first]).any(|(_, role)| *role == Role::Admin)
        })
    }

    /// The admins who signed `ballot` or anything on top of it, or `None` if the threshold is 1.
    fn ratification(&self, dag: &Dag, ballot: &Ballot) -> Option<Ballot> {
        let record = ballot.record;
        let required = Some(self.strictest_threshold(dag, record)).filter(|it| *it > 1)?;
        let admins =
            ballot.votes.iter().filter(|it| self.is_admin(dag, it.member, it.at, View::Past));
        let votes = admins.map(|it| Vote::new(it.at, it.member, required)).collect();
        let mut ratification = Ballot { record, votes };
        for at in record..dag.len() {
            let ratifier = self.ratifier(dag, ballot, &ratification, at);
            ratification.votes.extend(ratifier.map(|member| Vote::new(at, member, required)));
        }
        Some(ratification)
    }

    /// The author of `at`, if they are an admin and `at` is their first record on top of `ballot`.
    fn ratifier(&self, dag: &Dag, ballot: &Ballot, so_far: &Ballot, at: Ix) -> Option<MemberId> {
        // A lease will be dropped, so its records cannot ratify.
        let counts = dag.lease_at(at).is_none() && *dag.standing(at) != Standing::Obsolete;
        let admin = (counts && ballot.passed_before(dag, at))
            .then(|| self.admin_author(dag, at, View::All))??;
        let is_earlier = |vote: &Vote| vote.member == admin && dag.precedes(vote.at, at);
        (!so_far.votes.iter().any(is_earlier)).then_some(admin)
    }

    /// The devices that a removed device invited, directly or not, and that its remover had not
    /// seen. Until the removal is ratified their joins are valid, so they are removed with it.
    fn devices_invited_concurrently(&self, dag: &Dag, removal: &Revocation) -> Vec<Ix> {
        let (Effect::RemoveDevice(removed), Some(_)) = (removal.effect, &removal.ratification)
        else {
            return Vec::new();
        };
        let mut devices = vec![removed];
        for device in self.devices.keys() {
            if let Act::Join(join) = dag[*device].act()
                && let Ok(invite) = self.tally.get(dag, &join.invite, *device)
                && matches!(invite.quorum, Quorum::Author(_))
                && devices.contains(&invite.author.device)
                && removal.ballot.passed_unaware_of(dag, *device)
            {
                devices.push(*device);
            }
        }
        devices.split_off(1)
    }
}
