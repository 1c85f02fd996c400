//! Reading the records about members, devices and the threshold into a roll.

use umbra_rules::Name;

use super::recovery_keys::Registration;
use super::roll::{Grant, Seat};
use super::{Ballot, Curb, Denied, Effect, Motion, Need, Roll, Signer, View, Vote};
use crate::act::{Join, Recover, Role};
use crate::dag::{Dag, Ix};
use crate::{Act, Hash, MemberId, PublicKey};

/// What redeeming a ticket gives.
pub(crate) enum Redemption {
    /// Another device for this member.
    Device(MemberId),
    /// A new member.
    Member {
        name: Name,
        role: Role,
        /// Whether the role waits for the admins to approve the device that redeemed the ticket.
        /// Its issuer has held the ticket, and must not get a second vote by using it.
        unconfirmed: bool,
    },
}

impl Roll {
    pub(super) fn read(dag: &Dag, records: &[Ix], assumed: Vec<Curb>) -> Self {
        let mut roll = Self { assumed, ..Self::default() };
        for at in records.iter().copied() {
            match dag[at].act() {
                Act::Recover(_) => roll.recoveries.push(at),
                Act::SetRecoveryKey(_) => roll.key_records.push(at),
                Act::Witness(witness) => {
                    if let Some(join) = dag.place_before(&witness.join, at) {
                        roll.witnesses.entry(join).or_default().push(at);
                    }
                }
                _ => {}
            }
        }
        for at in records {
            // A record that is denied stays in the ledger, and changes nothing.
            let _ = roll.step(dag, *at);
        }
        roll
    }

    fn step(&mut self, dag: &Dag, at: Ix) -> Result<(), Denied> {
        let key = dag[at].author();
        match dag[at].act() {
            Act::Found(found) => {
                self.seat(dag, at, &found.founder, Role::Admin, false);
                self.grant(at, key, &found.device, MemberId::of(dag[at].hash()), false);
            }
            Act::Recover(recover) => self.recover(dag, at, recover),
            Act::Witness(_) => {}
            _ if self.recovered_between(dag, at, at) => return Err(Denied::Closed),
            Act::Join(join) => self.join(dag, at, join)?,
            Act::Login(login) => self.log_in(dag, at, login)?,
            Act::Approve(approve) => {
                let (record, vote) =
                    self.tally.approval(dag, self, (at, &key), &approve.proposal)?;
                if self.tally.count(record, vote) {
                    self.enact(dag, record);
                }
            }
            Act::Reject(reject) => {
                let record = self.tally.rejection(dag, self, (at, &key), &reject.proposal)?;
                self.tally.close(record, at);
            }
            act => {
                let motion =
                    Motion::new(dag, self, (at, &key), act, |by| self.need(dag, at, by, act))?;
                let passed = motion.ballot.passed();
                self.tally.0.insert(at, motion);
                if passed {
                    self.enact(dag, at);
                }
            }
        }
        Ok(())
    }

    /// Whose signatures a record about members, devices or the threshold needs.
    pub(crate) fn need(&self, dag: &Dag, at: Ix, by: &Signer, act: &Act) -> Result<Need, Denied> {
        let role_of = |member| self.role(dag, member, at, View::Past).ok_or(Denied::NoSuchThing);
        let is_admin = |member| {
            Ok(role_of(member)? == Role::Admin || self.promoted_unaware_of(dag, member, at))
        };
        let others = |member| self.admins(dag, at).iter().filter(|admin| **admin != member).count();
        let unless_locked_out = |remaining: usize, threshold: usize| {
            (1..=remaining).contains(&threshold).then_some(Need::Threshold).ok_or(Denied::LockOut)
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
                        Ok(Need::OtherAdmins(others, remove.member))
                    }
                    (others, threshold) => unless_locked_out(others, threshold),
                }
            }
            Act::RemoveMember(_) => Ok(Need::OneAdmin),
            Act::InviteDevice(_) if self.seats.get(&by.member).is_some_and(|seat| seat.bot) => {
                Err(Denied::NotTheOwner)
            }
            // A device that was invited would never have to log in again.
            Act::InviteDevice(_) if dag.claims(by.device).is_some() => Err(Denied::SignedOn),
            Act::InviteDevice(_) => Ok(Need::Author(Role::Auditor)),
            Act::RevokeInvite(revoke) => {
                let invite = self.tally.get(dag, &revoke.invite, at)?;
                let is_own = invite.author.member == by.member;
                match dag[invite.ballot.record].act() {
                    _ if self.is_used(dag, invite.ballot.record, at) => Err(Denied::Ticket),
                    Act::InviteDevice(_) if is_own => Ok(Need::Author(Role::Auditor)),
                    Act::InviteDevice(_) | Act::Invite(_) => Ok(Need::OneAdmin),
                    _ => Err(Denied::NoSuchThing),
                }
            }
            Act::SetRecoveryKey(_) if by.role != Role::Admin => Err(Denied::NotAnAdmin),
            Act::SetRecoveryKey(set) if !set.is_for_safe => Ok(Need::Author(Role::Admin)),
            Act::Choose(choose) => {
                let join = dag.place_before(&choose.join, at).ok_or(Denied::NoSuchThing)?;
                let Act::Join(join) = dag[join].act() else { return Err(Denied::NoSuchThing) };
                let invite = self.tally.get(dag, &join.invite, at)?;
                match (invite.author.member == by.member, invite.need) {
                    (true, Need::Author(_)) => Ok(Need::Author(Role::Auditor)),
                    (true, _) => Ok(Need::OneAdmin),
                    (false, _) => Err(Denied::NotTheOwner),
                }
            }
            Act::RemoveDevice(remove) => {
                let live = |device: Ix| self.through(dag, device, at, View::Past);
                let target = dag.place(&remove.device).and_then(live).ok_or(Denied::NoSuchThing)?;
                let mut devices = self.devices.keys().filter_map(|device| live(*device));
                if !devices.any(|other| other.member == target.member && other != target) {
                    return Err(Denied::LastDevice);
                }
                Ok(match target.member == by.member {
                    true => Need::Author(Role::Auditor),
                    false if is_admin(target.member)? => Need::Threshold,
                    false => Need::OneAdmin,
                })
            }
            _ => Ok(Need::Threshold),
        }
    }

    fn enact(&mut self, dag: &Dag, record: Ix) {
        let mut set_role = |member, role| {
            self.seats.entry(member).and_modify(|seat| seat.roles.push((record, role)));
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
                self.passed
                    .extend(dag.place(&remove.device).map(|d| (record, Effect::RemoveDevice(d))));
            }
            Act::SetSignOn(_) => self.passed.push((record, Effect::SignOn)),
            Act::Choose(choose) => self.chosen.extend(dag.place(&choose.join)),
            Act::RevokeInvite(revoke) => {
                if let Some(invite) = dag.place(&revoke.invite) {
                    self.revocations.entry(invite).or_default().push(record);
                }
            }
            Act::SetRecoveryKey(set) => self.registrations.push(Registration {
                record,
                key: set.key,
                by: self.tally.0[&record].author,
                is_for_safe: set.is_for_safe,
            }),
            Act::AddBot(bot) => {
                self.seat(dag, record, &bot.name, Role::Developer, true);
                self.grant(record, bot.device, &bot.name, MemberId::of(dag[record].hash()), true);
            }
            _ => {}
        }
    }

    /// What a ticket would give at `at`. Its invite is judged again as if it were signed there,
    /// so that a removal or a higher threshold also reaches tickets that are still out.
    pub(crate) fn redemption(
        &self,
        dag: &Dag,
        invite: &Hash,
        at: Ix,
    ) -> Result<Redemption, Denied> {
        let Motion { author, ballot, .. } =
            self.tally.get(dag, invite, at).map_err(|_| Denied::Ticket)?;
        let is_closed = self.is_used(dag, ballot.record, at)
            || self.is_revoked(dag, ballot.record, at)
            || self.recovered_between(dag, ballot.record, at);
        // Any admin can backdate the removal of a developer, which must not undo what admins approved.
        let is_proposed = matches!(dag[ballot.record].act(), Act::Invite(_))
            && self.role(dag, author.member, at, View::Past) != Some(Role::Admin);
        let view = if is_proposed { View::Past } else { View::All };
        let issuer = self.through(dag, author.device, at, view).filter(|_| !is_closed);
        let raised = self.raised_since(dag, ballot.record, at);
        let standing = ballot.votes.iter().filter(|vote| {
            dag.precedes(vote.at, at)
                && self.role(dag, vote.member, at, View::All) == Some(Role::Admin)
        });
        let votes =
            standing.map(|vote| Vote { bar: vote.bar.max(raised), ..vote.clone() }).collect();
        let afresh = Ballot { record: ballot.record, votes };
        match (dag[ballot.record].act(), issuer) {
            (Act::InviteDevice(_), Some(issuer)) => Ok(Redemption::Device(issuer.member)),
            (Act::Invite(invite), Some(_)) if afresh.passed() => Ok(Redemption::Member {
                name: invite.name.clone(),
                role: invite.role,
                unconfirmed: invite.role == Role::Admin && !afresh.passes_on(|vote| vote.bar == 1),
            }),
            _ => Err(Denied::Ticket),
        }
    }

    fn is_used(&self, dag: &Dag, invite: Ix, at: Ix) -> bool {
        self.uses.get(&invite).into_iter().flatten().any(|join| dag.precedes(*join, at))
    }

    fn join(&mut self, dag: &Dag, at: Ix, join: &Join) -> Result<(), Denied> {
        let redemption = self.redemption(dag, &join.invite, at)?;
        let invite = dag.place(&join.invite).ok_or(Denied::Ticket)?;
        if self.needs_witness(dag, invite) && !self.is_witnessed(dag, at) {
            self.unwitnessed.insert(at, join.invite);
            return Err(Denied::Ticket);
        }
        let member = match redemption {
            Redemption::Device(member) => member,
            Redemption::Member { name, role, unconfirmed } => {
                let member = dag[at].hash();
                let role = if unconfirmed { Role::Developer } else { role };
                self.seat(dag, at, &name, role, false);
                if unconfirmed {
                    let ballot = Ballot { record: at, votes: Vec::new() };
                    self.put_forward(
                        Signer { member: MemberId::of(member), role, device: at },
                        ballot,
                    );
                }
                MemberId::of(member)
            }
        };
        self.grant(at, dag[at].author(), &join.device, member, false);
        self.uses.entry(invite).or_default().push(at);
        Ok(())
    }

    fn recover(&mut self, dag: &Dag, at: Ix, recover: &Recover) {
        let existing = self.signer(dag, &recover.device, at, View::Past);
        let (member, device) =
            match existing.filter(|signer| !recover.remove.contains(&signer.member)) {
                Some(signer) => {
                    // One of the member's other devices may be why the team needs recovering.
                    let others = self.devices.iter().filter(|(added, grant)| {
                        grant.member == signer.member
                            && **added != signer.device
                            && dag.precedes(**added, at)
                    });
                    self.passed.extend(others.map(|(added, _)| (at, Effect::RemoveDevice(*added))));
                    (signer.member, signer.device)
                }
                None => {
                    self.seat(dag, at, &recover.name, Role::Admin, false);
                    self.grant(
                        at,
                        recover.device,
                        &recover.device_name,
                        MemberId::of(dag[at].hash()),
                        false,
                    );
                    (MemberId::of(dag[at].hash()), at)
                }
            };
        // A key that has recovered the team alone goes on as the new admin's, if it was theirs. In a
        // team of one it is taken to be, since a new device is a new member.
        let is_alone = self.admins(dag, at).len() <= 1;
        let used = self.registrations.iter().filter(|it| {
            it.key == dag[at].author()
                && recover.cosignatures.is_empty()
                && (is_alone || it.by.member == member)
                && self.in_force(dag, it.record, at)
        });
        let by = Signer { member, role: Role::Admin, device };
        let kept = used.max_by_key(|it| dag.rank(it.record));
        self.registrations.extend(kept.map(|it| Registration { record: at, by, ..*it }));
        self.put_forward(
            Signer { member, role: Role::Admin, device: at },
            Ballot::sole(at, member),
        );
        self.seats.entry(member).and_modify(|seat| seat.roles.push((at, Role::Admin)));
        self.passed.push((at, Effect::Threshold(1)));
        self.passed.extend(recover.remove.iter().map(|gone| (at, Effect::RemoveMember(*gone))));
    }

    fn put_forward(&mut self, author: Signer, ballot: Ballot) {
        let motion = Motion {
            author,
            need: Need::Threshold,
            narrows: false,
            ballot,
            rejections: Vec::new(),
        };
        self.tally.0.insert(motion.ballot.record, motion);
    }

    fn seat(&mut self, dag: &Dag, at: Ix, name: &Name, role: Role, bot: bool) {
        self.seats.insert(MemberId::of(dag[at].hash()), Seat::new(at, name, role, bot));
    }

    pub(super) fn grant(
        &mut self,
        at: Ix,
        key: PublicKey,
        name: &Name,
        member: MemberId,
        voted: bool,
    ) {
        self.devices.insert(at, Grant { key, name: name.clone(), member, voted });
        self.by_key.entry(key).or_default().push(at);
    }
}
