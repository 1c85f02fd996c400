//! Replaying the charter: the records about members, devices, roles and the threshold.

use umbra_rules::Name;

use super::ballot::{Ballot, Vote};
use super::membership::{
    DeviceEntry, Effect, KeyRegistration, MemberEntry, Membership, Revocation, View,
};
use super::tally::{Candidate, Quorum, Signer};
use crate::act::{Flag, Join, Recover, Role};
use crate::dag::{Dag, Ix};
use crate::{Act, Denied, Hash, MemberId, PublicKey};

/// Whether `act` belongs to the charter. An approval or a rejection does if its proposal does.
pub(crate) fn affects_charter(dag: &Dag, act: &Act) -> bool {
    let subject = act.proposal().map_or(Some(act), |proposal| dag.act(proposal));
    subject.is_some_and(|act| act.has(Flag::Charter))
}

/// What a device gets by redeeming a ticket.
pub(crate) enum Redemption {
    /// Another device for this member.
    Device(MemberId),
    /// A new member.
    Member {
        name: Name,
        role: Role,
        /// Whether the role takes effect only after the admins approve the join. The invite's
        /// issuer has seen the ticket, and could otherwise redeem it to get a second vote.
        unconfirmed: bool,
    },
}

impl Membership {
    /// One round of [`settle`](super::settle): applies `records` in order, under `assumed`.
    pub(crate) fn replay(dag: &Dag, records: &[Ix], assumed: Vec<Revocation>) -> Self {
        let mut membership = Self { assumed, ..Self::default() };
        // These kinds also affect records that arrived before them, so index them first.
        for at in records.iter().copied() {
            match dag[at].act() {
                Act::Recover(_) => membership.recoveries.push(at),
                Act::SetRecoveryKey(_) => membership.key_records.push(at),
                Act::Witness(witness) => {
                    if let Some(join) = dag.index_before(&witness.join, at) {
                        membership.witnesses.entry(join).or_default().push(at);
                    }
                }
                _ => {}
            }
        }
        for at in records {
            // A denied record stays in the ledger, and changes nothing.
            let _ = membership.step(dag, *at);
        }
        membership
    }

    fn step(&mut self, dag: &Dag, at: Ix) -> Result<(), Denied> {
        let key = dag[at].author();
        match dag[at].act() {
            Act::CreateTeam(create) => {
                let founder = self.add_member(dag, at, &create.founder, Role::Admin, false);
                self.add_device(at, key, &create.device, founder);
            }
            Act::Recover(recover) => self.recover(dag, at, recover),
            Act::Witness(_) => {}
            _ if self.recovered_between(dag, at, at) => return Err(Denied::Closed),
            Act::Join(join) => self.join(dag, at, join)?,
            Act::Login(login) => self.log_in(dag, at, login)?,
            Act::Approve(approve) => {
                let (record, vote) =
                    self.approval(dag, &self.tally, at, &key, &approve.proposal)?;
                if self.tally.add_vote(record, vote) {
                    self.apply(dag, record);
                }
            }
            Act::Reject(reject) => {
                let record = self.rejection(dag, &self.tally, at, &key, &reject.proposal)?;
                self.tally.add_rejection(record, at);
            }
            act => {
                let author = self.proposer(dag, &key, at)?;
                let quorum = self.quorum(dag, at, &author, act)?;
                let candidate = self.propose(dag, at, act, author, quorum)?;
                let passed = candidate.ballot.passed();
                self.tally.0.insert(at, candidate);
                if passed {
                    self.apply(dag, at);
                }
            }
        }
        Ok(())
    }

    /// Whose signatures a charter record needs. `Fold::quorum` covers the other kinds.
    pub(crate) fn quorum(
        &self,
        dag: &Dag,
        at: Ix,
        by: &Signer,
        act: &Act,
    ) -> Result<Quorum, Denied> {
        let role_of = |member| self.role(dag, member, at, View::Past).ok_or(Denied::NoSuchThing);
        let is_admin = |member| {
            Ok(role_of(member)? == Role::Admin || self.is_promoted_concurrently(dag, member, at))
        };
        let others = |member| self.admins(dag, at).iter().filter(|it| **it != member).count();
        let unless_locked_out = |remaining: usize, threshold: usize| {
            (1..=remaining).contains(&threshold).then_some(Quorum::Threshold).ok_or(Denied::LockOut)
        };
        match act {
            Act::SetThreshold(set) => {
                unless_locked_out(self.admins(dag, at).len(), set.threshold.into())
            }
            Act::SetRole(set) if role_of(set.member)? == Role::Admin && set.role != Role::Admin => {
                unless_locked_out(others(set.member), self.threshold(dag, at))
            }
            Act::RemoveMember(remove) if is_admin(remove.member)? => {
                match (others(remove.member), self.threshold(dag, at)) {
                    (others, threshold) if others >= 2 && others + 1 == threshold => {
                        Ok(Quorum::OtherAdmins(others, remove.member))
                    }
                    (others, threshold) => unless_locked_out(others, threshold),
                }
            }
            Act::RemoveMember(_) => Ok(Quorum::OneAdmin),
            Act::InviteDevice(_) if self.members.get(&by.member).is_some_and(|it| it.bot) => {
                Err(Denied::NotTheOwner)
            }
            // An invited device never has to log in, so this would get round the login's expiry.
            Act::InviteDevice(_) if dag.claims(by.device).is_some() => {
                Err(Denied::LoginCannotInvite)
            }
            Act::InviteDevice(_) => Ok(Quorum::Author(Role::Auditor)),
            Act::RevokeInvite(revoke) => {
                let invite = self.tally.get(dag, &revoke.invite, at)?;
                let is_own = invite.author.member == by.member;
                match dag[invite.ballot.record].act() {
                    _ if self.is_used(dag, invite.ballot.record, at) => Err(Denied::Ticket),
                    Act::InviteDevice(_) if is_own => Ok(Quorum::Author(Role::Auditor)),
                    Act::InviteDevice(_) | Act::Invite(_) => Ok(Quorum::OneAdmin),
                    _ => Err(Denied::NoSuchThing),
                }
            }
            Act::SetRecoveryKey(_) if by.role != Role::Admin => Err(Denied::NotAnAdmin),
            Act::SetRecoveryKey(set) if !set.is_for_safe => Ok(Quorum::Author(Role::Admin)),
            Act::Choose(choose) => {
                let join = dag.index_before(&choose.join, at).ok_or(Denied::NoSuchThing)?;
                let Act::Join(join) = dag[join].act() else { return Err(Denied::NoSuchThing) };
                let invite = self.tally.get(dag, &join.invite, at)?;
                match (invite.author.member == by.member, invite.quorum) {
                    (true, Quorum::Author(_)) => Ok(Quorum::Author(Role::Auditor)),
                    (true, _) => Ok(Quorum::OneAdmin),
                    (false, _) => Err(Denied::NotTheOwner),
                }
            }
            Act::RemoveDevice(remove) => {
                let live = |device: Ix| self.device_signer(dag, device, at, View::Past);
                let target =
                    dag.index_of(&remove.device).and_then(live).ok_or(Denied::NoSuchThing)?;
                let mut devices = self.signers(dag, at, View::Past);
                if !devices.any(|other| other.member == target.member && other != target) {
                    return Err(Denied::LastDevice);
                }
                Ok(match target.member == by.member {
                    true => Quorum::Author(Role::Auditor),
                    false if is_admin(target.member)? => Quorum::Threshold,
                    false => Quorum::OneAdmin,
                })
            }
            _ => Ok(Quorum::Threshold),
        }
    }

    /// Applies `record`, which has just passed.
    fn apply(&mut self, dag: &Dag, record: Ix) {
        let mut set_role = |member, role| {
            self.members.entry(member).and_modify(|it| it.roles.push((record, role)));
        };
        match dag[record].act() {
            Act::SetRole(set) => set_role(set.member, set.role),
            Act::Join(_) => set_role(MemberId::of(dag[record].hash()), Role::Admin),
            Act::SetThreshold(set) => {
                self.passed.push((record, Effect::Threshold(set.threshold.into())))
            }
            Act::RemoveMember(remove) => {
                self.passed.push((record, Effect::RemoveMember(remove.member)))
            }
            Act::RemoveDevice(remove) => {
                let device = dag.index_of(&remove.device);
                self.passed.extend(device.map(|device| (record, Effect::RemoveDevice(device))));
            }
            Act::SetSignOn(_) => self.passed.push((record, Effect::SignOn)),
            Act::Choose(choose) => self.chosen_joins.extend(dag.index_of(&choose.join)),
            Act::RevokeInvite(revoke) => {
                if let Some(invite) = dag.index_of(&revoke.invite) {
                    self.revoked_invites.entry(invite).or_default().push(record);
                }
            }
            Act::SetRecoveryKey(set) => self.registrations.push(KeyRegistration {
                record,
                key: set.key,
                by: self.tally.0[&record].author,
                is_for_safe: set.is_for_safe,
            }),
            Act::AddBot(bot) => {
                let member = self.add_member(dag, record, &bot.name, Role::Developer, true);
                self.add_device(record, bot.device, &bot.name, member);
            }
            _ => {}
        }
    }

    /// What redeeming `invite` at `at` would give. The invite's votes are counted again as of `at`,
    /// so that removing an admin or raising the threshold also voids unused tickets.
    pub(crate) fn redemption(
        &self,
        dag: &Dag,
        invite: &Hash,
        at: Ix,
    ) -> Result<Redemption, Denied> {
        let Candidate { author, ballot, .. } =
            self.tally.get(dag, invite, at).map_err(|_| Denied::Ticket)?;
        let is_spent = self.is_used(dag, ballot.record, at)
            || self.is_invite_revoked(dag, ballot.record, at)
            || self.recovered_between(dag, ballot.record, at);
        // A developer may have proposed the invite. Any one admin can backdate that developer's
        // removal, which must not void an invite that the admins approved.
        let is_proposed = matches!(dag[ballot.record].act(), Act::Invite(_))
            && !self.is_admin(dag, author.member, at, View::Past);
        let view = if is_proposed { View::Past } else { View::All };
        let issuer = self.device_signer(dag, author.device, at, view).filter(|_| !is_spent);
        let raised = self.threshold_between(dag, ballot.record, at);
        let valid = ballot.votes.iter().filter(|vote| {
            dag.precedes(vote.at, at) && self.is_admin(dag, vote.member, at, View::All)
        });
        let votes = valid.map(|vote| Vote { required: vote.required.max(raised), ..vote.clone() });
        let recounted = Ballot { record: ballot.record, votes: votes.collect() };
        match (dag[ballot.record].act(), issuer) {
            (Act::InviteDevice(_), Some(issuer)) => Ok(Redemption::Device(issuer.member)),
            (Act::Invite(invite), Some(_)) if recounted.passed() => Ok(Redemption::Member {
                name: invite.name.clone(),
                role: invite.role,
                unconfirmed: invite.role == Role::Admin
                    && !recounted.passes_on(|vote| vote.required == 1),
            }),
            _ => Err(Denied::Ticket),
        }
    }

    fn is_used(&self, dag: &Dag, invite: Ix, at: Ix) -> bool {
        self.joins.get(&invite).into_iter().flatten().any(|join| dag.precedes(*join, at))
    }

    fn join(&mut self, dag: &Dag, at: Ix, join: &Join) -> Result<(), Denied> {
        let redemption = self.redemption(dag, &join.invite, at)?;
        let invite = dag.index_of(&join.invite).ok_or(Denied::Ticket)?;
        if self.needs_witness(dag, invite) && !self.is_witnessed(dag, at) {
            self.unwitnessed.insert(at, join.invite);
            return Err(Denied::Ticket);
        }
        let member = match redemption {
            Redemption::Device(member) => member,
            Redemption::Member { name, role, unconfirmed } => {
                let role = if unconfirmed { Role::Developer } else { role };
                let member = self.add_member(dag, at, &name, role, false);
                if unconfirmed {
                    // The join itself becomes the proposal to make the new member an admin.
                    let author = Signer { member, role, device: at };
                    self.tally.0.insert(at, Candidate::new(at, author, Quorum::Threshold));
                }
                member
            }
        };
        self.add_device(at, dag[at].author(), &join.device, member);
        self.joins.entry(invite).or_default().push(at);
        Ok(())
    }

    fn recover(&mut self, dag: &Dag, at: Ix, recover: &Recover) {
        let existing = self.signer(dag, &recover.device, at, View::Past);
        let existing = existing.filter(|signer| !recover.remove.contains(&signer.member));
        let by = if let Some(signer) = existing {
            // Remove the member's other devices: one of them may be why the team needs recovery.
            let others = self.devices.iter().filter(|(added, it)| {
                it.member == signer.member && **added != signer.device && dag.precedes(**added, at)
            });
            self.passed.extend(others.map(|(added, _)| (at, Effect::RemoveDevice(*added))));
            Signer { role: Role::Admin, ..signer }
        } else {
            let member = self.add_member(dag, at, &recover.name, Role::Admin, false);
            self.add_device(at, recover.device, &recover.device_name, member);
            Signer { member, role: Role::Admin, device: at }
        };
        let member = by.member;
        // A key that recovered the team alone stays valid if it belonged to the new admin. With
        // only one admin it is assumed to, because their new device counts as a new member.
        let is_alone = self.admins(dag, at).len() <= 1;
        let used = self.registrations.iter().filter(|it| {
            it.key == dag[at].author()
                && recover.cosignatures.is_empty()
                && (is_alone || it.by.member == member)
                && self.passed_before(dag, it.record, at)
        });
        let carried_over = used.max_by_key(|it| dag.rank(it.record));
        self.registrations.extend(carried_over.map(|it| KeyRegistration { record: at, by, ..*it }));
        let mut candidate = Candidate::new(at, Signer { device: at, ..by }, Quorum::Threshold);
        candidate.ballot = Ballot::single_signer(at, member);
        self.tally.0.insert(at, candidate);
        self.members.entry(member).and_modify(|it| it.roles.push((at, Role::Admin)));
        self.passed.push((at, Effect::Threshold(1)));
        self.passed.extend(recover.remove.iter().map(|gone| (at, Effect::RemoveMember(*gone))));
    }

    fn add_member(&mut self, dag: &Dag, at: Ix, name: &Name, role: Role, bot: bool) -> MemberId {
        let id = MemberId::of(dag[at].hash());
        self.members.insert(id, MemberEntry::new(at, name, role, bot));
        id
    }

    pub(super) fn add_device(&mut self, at: Ix, key: PublicKey, name: &Name, member: MemberId) {
        self.devices.insert(at, DeviceEntry { key, name: name.clone(), member });
        self.devices_by_key.entry(key).or_default().push(at);
    }
}
