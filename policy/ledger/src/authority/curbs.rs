//! Finding the curbs in a roll that has been read.

use std::collections::BTreeMap;

use super::{Ballot, Curb, Effect, Motion, Need, Roll, View, Vote};
use crate::act::Role;
use crate::dag::{Dag, Ix};
use crate::{Act, Hash, MemberId};

impl Roll {
    pub(super) fn curbs(&self, dag: &Dag) -> Vec<Curb> {
        let roles = self.seats.iter().flat_map(|(member, seat)| {
            seat.roles.iter().map(|(record, role)| (*record, Effect::SetRole(*member, *role)))
        });
        let signed = self.passed.iter().copied().chain(roles).filter_map(|(record, effect)| {
            let motion = self.tally.0.get(&record)?;
            Some((motion.ballot.clone(), effect, motion.need == Need::Threshold))
        });
        // Each use of a ticket that was redeemed twice is held up by another.
        let rivals = self.uses.values().flat_map(|uses| {
            uses.iter().filter(|each| !self.stands(dag, **each, uses)).filter_map(|each| {
                let rival =
                    uses.iter().filter(|other| *other != each).min_by_key(|it| dag[**it].hash())?;
                Some((
                    Ballot::sole(*rival, self.devices.get(rival)?.member),
                    Effect::RemoveDevice(*each),
                    false,
                ))
            })
        });
        let mut curbs = Vec::new();
        for (ballot, effect, by_threshold) in signed.chain(rivals).chain(self.revoked_joins(dag)) {
            let weak =
                !by_threshold && self.target(effect).is_some_and(|member| self.was_admin(member));
            let ratification = weak.then(|| self.ratification(dag, &ballot)).flatten();
            let curb = Curb { ballot, effect, ratification };
            let heirs = self.heirs(dag, &curb).into_iter();
            curbs.extend(
                heirs.map(|heir| Curb { effect: Effect::RemoveDevice(heir), ..curb.clone() }),
            );
            curbs.push(curb);
        }
        curbs
    }

    /// A revocation removes whoever has joined without knowing of it. It is no way round the rules
    /// for removing an admin, which one admin cannot do under a threshold or once removed.
    fn revoked_joins(&self, dag: &Dag) -> Vec<(Ballot, Effect, bool)> {
        let mut curbs = Vec::new();
        for (invite, revocations) in &self.revocations {
            for Motion { ballot, .. } in revocations.iter().filter_map(|it| self.tally.0.get(it)) {
                let record = ballot.record;
                let is_by_admin = |vote: &Vote| {
                    let signer = self.signer(dag, &dag[vote.at].author(), vote.at, View::All);
                    signer.is_some_and(|it| it.role == Role::Admin)
                };
                let reaches_admins = ballot.passes_on(is_by_admin)
                    && self.threshold(dag, record).max(self.raised_since(dag, record, record)) == 1;
                for join in self.uses.get(invite).into_iter().flatten() {
                    let effect = Effect::RemoveDevice(*join);
                    if reaches_admins || !self.target(effect).is_some_and(|it| self.was_admin(it)) {
                        curbs.push((ballot.clone(), effect, true));
                    }
                }
            }
        }
        curbs
    }

    /// Whether a record that is new to this replica would add to the ratification of some curb.
    pub(crate) fn ratifies(&self, dag: &Dag, at: Ix) -> bool {
        self.assumed.iter().any(|curb| {
            curb.ratification
                .as_ref()
                .is_some_and(|so_far| self.ratifier(dag, &curb.ballot, so_far, at).is_some())
        })
    }

    /// The removals of admins' devices that too few admins have built on, each with those who have.
    pub(crate) fn unratified(&self, dag: &Dag) -> BTreeMap<Hash, Vec<MemberId>> {
        let ballots = self.assumed.iter().filter_map(|curb| curb.ratification.as_ref());
        let open = ballots
            .filter(|it| !it.passed() && matches!(dag[it.record].act(), Act::RemoveDevice(_)));
        open.map(|ballot| (dag[ballot.record].hash(), ballot.members())).collect()
    }

    /// Whether the device is held up only because its ticket was redeemed twice.
    pub(crate) fn is_waiting(&self, dag: &Dag, device: Ix) -> bool {
        let Act::Join(join) = dag[device].act() else { return false };
        let uses = dag.place(&join.invite).and_then(|invite| self.uses.get(&invite));
        uses.is_some_and(|uses| {
            uses.len() > 1 && !uses.iter().any(|each| self.stands(dag, *each, uses))
        })
    }

    /// Whether this use of a ticket counts in spite of its other `uses`. The issuer chooses, unless
    /// several admins have made one use an admin. One of them must be older than the uses, or a
    /// use could vouch for itself through admins of its own making.
    fn stands(&self, dag: &Dag, join: Ix, uses: &[Ix]) -> bool {
        let is_elder = |vote: &Vote| {
            self.seats
                .get(&vote.member)
                .is_some_and(|seat| uses.iter().all(|each| seat.is_taken(dag, *each)))
        };
        let promoted = |join: &Ix| {
            let roles = self
                .seats
                .get(&MemberId::of(dag[*join].hash()))
                .into_iter()
                .flat_map(|seat| &seat.roles);
            let mut ballots = roles
                .filter(|(_, role)| *role == Role::Admin)
                .filter_map(|(at, _)| self.tally.0.get(at));
            ballots.any(|it| {
                it.ballot.votes.iter().all(|vote| vote.bar > 1)
                    && it.ballot.votes.iter().any(is_elder)
            })
        };
        match uses.iter().any(promoted) {
            true => promoted(&join),
            false => uses.iter().all(|each| self.chosen.contains(each) == (*each == join)),
        }
    }

    fn target(&self, effect: Effect) -> Option<MemberId> {
        match effect {
            Effect::RemoveMember(member) => Some(member),
            Effect::RemoveDevice(device) => Some(self.devices.get(&device)?.member),
            Effect::SetRole(..) | Effect::Threshold(_) | Effect::SignOn => None,
        }
    }

    fn was_admin(&self, member: MemberId) -> bool {
        let roles = self
            .seats
            .get(&member)
            .into_iter()
            .flat_map(|seat| seat.roles.iter().chain([&seat.first]));
        roles.into_iter().any(|(_, role)| *role == Role::Admin)
    }

    /// The admins who signed `ballot` or built on it, or `None` if one admin is enough anyway.
    fn ratification(&self, dag: &Dag, ballot: &Ballot) -> Option<Ballot> {
        let record = ballot.record;
        let bar = self.threshold(dag, record).max(self.raised_since(dag, record, record));
        let vote = |at, member| Vote { at, member, bar, lapsed: Default::default() };
        let by_admins = ballot
            .votes
            .iter()
            .filter(|it| self.role(dag, it.member, it.at, View::Past) == Some(Role::Admin));
        let mut ratification =
            Ballot { record, votes: by_admins.map(|it| vote(it.at, it.member)).collect() };
        for at in (record..dag.len()).take_while(|_| bar > 1) {
            ratification.votes.extend(
                self.ratifier(dag, ballot, &ratification, at).map(|member| vote(at, member)),
            );
        }
        (bar > 1).then_some(ratification)
    }

    /// The admin for whom the record at `at` is a first that builds on `ballot`.
    fn ratifier(&self, dag: &Dag, ballot: &Ballot, so_far: &Ballot, at: Ix) -> Option<MemberId> {
        let signer = ballot
            .passed_before(dag, at)
            .then(|| self.signer(dag, &dag[at].author(), at, View::All))??;
        let counted = |vote: &Vote| vote.member == signer.member && dag.precedes(vote.at, at);
        (signer.role == Role::Admin && !so_far.votes.iter().any(counted)).then_some(signer.member)
    }

    /// The devices that a removed one added without its remover's knowledge. While the removal is
    /// not ratified their joins are not void, so they are removed with it.
    fn heirs(&self, dag: &Dag, curb: &Curb) -> Vec<Ix> {
        let (Effect::RemoveDevice(removed), Some(_)) = (curb.effect, &curb.ratification) else {
            return Vec::new();
        };
        let mut line = vec![removed];
        for device in self.devices.keys() {
            if let Act::Join(join) = dag[*device].act()
                && let Ok(invite) = self.tally.get(dag, &join.invite, *device)
                && matches!(invite.need, Need::Author(_))
                && line.contains(&invite.author.device)
                && curb.ballot.passed_unaware_of(dag, *device)
            {
                line.push(*device);
            }
        }
        line.split_off(1)
    }
}
