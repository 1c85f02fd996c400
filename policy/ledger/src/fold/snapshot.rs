//! Turning the fold's registers into plain team state, by the stricter reading.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use umbra_rules::Name;

use super::termination::Terminated;
use super::{CvmEntry, Fold};
use crate::act::{AddHost, CvmRole, Power, Role};
use crate::authority::{Motion, Need, Roll, Standoff, View};
use crate::dag::{Dag, Ix, NOW};
use crate::team::{DEFAULT_LOG_BUDGET, DEFAULT_QUOTA};
use crate::{
    Act, Cvm, CvmId, Device, Dispute, Enrolled, Hash, Host, Image, Invitation, InviteState, Member,
    MemberId, Place, ProfileId, Proposal, Seal, Secret, TcbPolicy, Team, TeamProfile,
};

impl Fold {
    /// The team as it stands, or `None` while its first record is missing.
    pub(crate) fn team(&self, dag: &Dag, roll: &Roll, standoff: &Standoff) -> Option<Team> {
        let Act::Found(found) = dag[dag.place(&dag.team().record())?].act() else { return None };
        let hashes = |places: &BTreeSet<Ix>| places.iter().map(|ix| dag[*ix].hash()).collect();
        let members = self.members(dag, roll);
        let hosts = self.hosts(dag);
        let tcb = self.tcb.values().cloned().reduce(TcbPolicy::and).unwrap_or_default();
        Some(Team {
            id: dag.team(),
            name: found.name.clone(),
            attestation: found.attestation,
            recovery: roll.recovery_keys(dag)?,
            heads: dag.heads(),
            threshold: roll.threshold(dag, NOW),
            needs_upgrade: self.needs_upgrade,
            staleness_limit: self
                .staleness_limit
                .values()
                .chain(self.staleness_limit.voided())
                .flatten()
                .min()
                .copied()
                .map(Duration::from_secs),
            idle_stop: self.idle_stop.values().flatten().min().copied().map(Duration::from_secs),
            tcb: self.tcb.voided().cloned().fold(tcb, TcbPolicy::and),
            pccs: self.pccs.lowest(dag).and_then(|(_, url)| url.clone()),
            sandbox: self.sandbox.lowest(dag).map(|(_, recipe)| recipe.clone()).unwrap_or_default(),
            default_host: self
                .default_host
                .lowest(dag)
                .and_then(|(_, host)| *host)
                .filter(|id| hosts.get(id).is_some_and(|it| !it.removed)),
            hosts,
            retention: self.retention.snapshot(dag, roll, &self.tally),
            log_budget: self.log_budget.values().copied().min().unwrap_or(DEFAULT_LOG_BUDGET),
            default_quota: self.quota(None).unwrap_or(DEFAULT_QUOTA),
            dispute: (!standoff.voided.is_empty()).then(|| Dispute {
                kept: hashes(&standoff.kept),
                voided: hashes(&standoff.voided),
                signatures: hashes(&standoff.signatures),
            }),
            devices: devices(dag, roll),
            sign_on: roll.sign_on(dag, NOW),
            invitations: invitations(dag, roll),
            proposals: self.proposals(dag, roll),
            accepted: self
                .acceptances
                .keys()
                .map(|it| (*it, self.accepted_since(dag, it, 0).copied().collect()))
                .collect(),
            unratified: roll.unratified(dag),
            images: self.images(dag),
            profiles: self.profiles(),
            secrets: self.secrets(dag, &members),
            cvms: self.cvms(dag, roll, &members),
            members,
        })
    }

    fn quota(&self, member: Option<MemberId>) -> Option<u32> {
        self.quotas.get(&member)?.values().min().copied()
    }

    fn members(&self, dag: &Dag, roll: &Roll) -> BTreeMap<MemberId, Member> {
        let signers =
            roll.devices.keys().filter_map(|device| roll.through(dag, *device, NOW, View::All));
        let roles: HashMap<MemberId, Role> =
            signers.map(|signer| (signer.member, signer.role)).collect();
        // Nobody has approved the name of one who logs in, so they get it only if nobody else wants it.
        let mut wanted = HashMap::<&Name, usize>::new();
        let present = roll.seats.iter().filter(|(id, _)| roles.contains_key(id));
        present.for_each(|(_, seat)| *wanted.entry(&seat.name).or_default() += 1);
        let mut names = Names::default();
        let members = roll.seats.iter().map(|(id, seat)| {
            let role = roles.get(id).copied();
            let name = match role {
                None => seat.name.clone(),
                Some(_) if !seat.logins.is_empty() && wanted[&seat.name] > 1 => {
                    suffixed(&seat.name, &id.record())
                }
                Some(_) => names.claim(None, &seat.name, &id.record()),
            };
            let quota = self.quota(Some(*id)).or(self.quota(None)).unwrap_or(DEFAULT_QUOTA);
            (*id, Member { id: *id, name, role, bot: seat.bot, quota })
        });
        members.collect()
    }

    fn proposals(&self, dag: &Dag, roll: &Roll) -> Vec<Proposal> {
        let ours = self.open.iter().filter_map(|record| self.tally.0.get(record));
        let open = roll.tally.0.values().chain(ours).filter(|motion| {
            !motion.ballot.passed()
                && motion.rejections.is_empty()
                && !roll.is_revoked(dag, motion.ballot.record, NOW)
                && !roll.recovered_between(dag, motion.ballot.record, NOW)
                && roll.through(dag, motion.author.device, NOW, View::All).is_some()
        });
        let mut open: Vec<&Motion> = open.collect();
        open.sort_by_key(|motion| dag.rank(motion.ballot.record));
        let is_admin =
            |member: &MemberId| roll.role(dag, *member, NOW, View::All) == Some(Role::Admin);
        let proposal = |motion: &Motion| Proposal {
            id: dag[motion.ballot.record].hash(),
            author: motion.author.member,
            approvals: motion.ballot.members().into_iter().filter(is_admin).collect(),
            needed: motion.bar(dag, roll, NOW),
            locks_out: matches!(motion.need, Need::OtherAdmins(..)),
        };
        open.into_iter().map(proposal).collect()
    }

    fn images(&self, dag: &Dag) -> BTreeMap<Name, Image> {
        let images = self.images.iter().filter_map(|(id, register)| {
            let (at, first) = register.lowest(dag)?;
            let measurements =
                first.clone().filter(|_| register.values().all(|other| other == first));
            // The first record needs no ballot.
            let signers =
                self.tally.0.get(&at).map_or(vec![MemberId::of(dag.team().record())], |motion| {
                    motion.ballot.members().into_iter().collect()
                });
            let record = dag[at].hash();
            let by = dag[at].author();
            let time = dag[at].time();
            Some((id.clone(), Image { measurements, record, by, signers, time }))
        });
        images.collect()
    }

    fn hosts(&self, dag: &Dag) -> BTreeMap<Hash, Host> {
        let mut names = Names::default();
        let hosts = self.hosts.iter().filter_map(|(id, removed)| {
            let at = dag
                .place(id)
                .filter(|at| self.tally.0.get(at).is_some_and(|it| it.ballot.passed()))?;
            let Act::AddHost(AddHost { name, address, key, sealing }) = dag[at].act().clone()
            else {
                return None;
            };
            let name = if *removed { name } else { names.claim(None, &name, id) };
            Some((*id, Host { id: *id, name, address, key, sealing, removed: *removed }))
        });
        hosts.collect()
    }

    fn profiles(&self) -> BTreeMap<ProfileId, TeamProfile> {
        let mut names = Names::default();
        let live = self.profiles.entries.iter().filter(|(_, entry)| !entry.deleted);
        let profiles = live.filter_map(|(id, entry)| {
            let allowed = entry.access.iter().filter(|(_, access)| access.holds());
            let profile = TeamProfile {
                id: *id,
                name: names.claim(None, entry.name.as_ref()?, &id.record()),
                access: allowed.map(|(member, _)| *member).collect(),
                is_withdrawn: entry.is_withdrawn,
                places: entry.places.clone(),
            };
            Some((*id, profile))
        });
        profiles.collect()
    }

    fn secrets(&self, dag: &Dag, members: &BTreeMap<MemberId, Member>) -> Vec<Secret> {
        let set = self.secrets.values().filter(|register| register.holds());
        let secrets = set.filter_map(|register| {
            let (record, _) = register.lowest(dag)?;
            let Act::SetSecret(set) = dag[record].act() else { return None };
            let setter = self.tally.0.get(&record)?.author.member;
            let usable = match set.binding.profile {
                Some(profile) => self.profiles.entries.get(&profile).is_some_and(|it| !it.deleted),
                None => members.get(&setter)?.role >= Some(Role::Developer),
            };
            usable.then(|| Secret {
                record: dag[record].hash(),
                time: dag[record].time(),
                setter,
                binding: set.binding.clone(),
                seals: self.seals(dag, record, set.seals.clone()),
                images: set
                    .images
                    .iter()
                    .chain(self.accepted_since(dag, &setter, record))
                    .copied()
                    .chain(self.default_places(dag, setter, record).map(|it| it.fingerprint()))
                    .collect(),
            })
        });
        secrets.collect()
    }

    /// The setter's seals, and those that their holders have added. Anyone can seal a value of their
    /// own to a gateway, so a seal from anybody else would let them swap the credential.
    fn seals(&self, dag: &Dag, record: Ix, mut seals: Vec<Seal>) -> Vec<Seal> {
        let mut reseals = self.reseals.get(&dag[record].hash()).cloned().unwrap_or_default();
        reseals.sort_by_key(|(at, place)| (dag.rank(*at), *place));
        for (at, place) in reseals {
            if let Act::Reseal(reseal) = dag[at].act()
                && let (_, new) = &reseal.seals[place]
                && seals.iter().any(|seal| seal.node == dag[at].author())
                && !seals.iter().any(|seal| (seal.node, seal.to) == (new.node, new.to))
            {
                seals.push(new.clone());
            }
        }
        seals
    }

    /// The places that setting a secret accepts: the team's hosts at the time, and the setter's devices.
    fn default_places(
        &self,
        dag: &Dag,
        setter: MemberId,
        record: Ix,
    ) -> impl Iterator<Item = Place> {
        let is_known = move |host: &&Hash| {
            dag.place(host).is_some_and(|added| self.tally.passed_before(dag, added, record))
        };
        let hosts = self.hosts.iter().filter(|(_, removed)| !**removed).map(|(host, _)| host);
        hosts.filter(is_known).copied().map(Place::Host).chain([Place::Device(setter)])
    }

    fn accepted_since<'a>(
        &'a self,
        dag: &'a Dag,
        setter: &MemberId,
        record: Ix,
    ) -> impl Iterator<Item = &'a Hash> {
        let later = self
            .acceptances
            .get(setter)
            .into_iter()
            .flatten()
            .filter(move |at| dag.precedes(record, **at));
        later
            .filter_map(
                |at| if let Act::Accept(it) = dag[*at].act() { Some(&it.images) } else { None },
            )
            .flatten()
    }

    fn cvms(
        &self,
        dag: &Dag,
        roll: &Roll,
        members: &BTreeMap<MemberId, Member>,
    ) -> BTreeMap<CvmId, Cvm> {
        let launched = self.cvms.iter().filter(|(_, entry)| entry.launched);
        let mut cvms: BTreeMap<CvmId, Cvm> = launched
            .filter_map(|(id, entry)| Some((*id, self.cvm(dag, roll, id, entry)?)))
            .collect();
        let superseded = self.superseded(dag, &cvms);
        let mut names = Names::default();
        let mut live: Vec<&mut Cvm> =
            cvms.values_mut().filter(|cvm| cvm.power != Power::Terminated).collect();
        for cvm in &mut live {
            let scope = (cvm.role == CvmRole::Dev).then_some(cvm.owner);
            cvm.name = match superseded.contains(&cvm.id) {
                true => suffixed(&cvm.name, &cvm.id.record()),
                false => names.claim(scope, &cvm.name, &cvm.id.record()),
            };
        }
        live.sort_by_key(|cvm| dag.place(&cvm.id.record()).map(|launch| dag.rank(launch)));
        let mut counts: HashMap<MemberId, u32> = HashMap::new();
        for cvm in live.into_iter().filter(|cvm| cvm.role == CvmRole::Dev) {
            let count = counts.entry(cvm.owner).or_default();
            *count += u32::from(cvm.takes_quota());
            let owner = members.get(&cvm.owner).filter(|owner| owner.role >= Some(Role::Developer));
            cvm.suspended = owner.is_none_or(|owner| cvm.takes_quota() && *count > owner.quota);
        }
        cvms
    }

    /// The CVMs that have been brought back after a later one took their name. They never get it
    /// again, or a command that is repeated could hit another CVM than the first time.
    fn superseded(&self, dag: &Dag, cvms: &BTreeMap<CvmId, Cvm>) -> BTreeSet<CvmId> {
        let is_restored = |cvm: &&Cvm| {
            cvm.power != Power::Terminated && !self.cvms[&cvm.id].terminations.is_empty()
        };
        let has_successor = |old: &&Cvm| {
            let mut namesakes =
                cvms.values().filter(|it| (it.owner, &it.name) == (old.owner, &old.name));
            namesakes.any(|new| {
                dag.place(&new.id.record())
                    .is_some_and(|at| dag.place_before(&old.id.record(), at).is_some())
            })
        };
        cvms.values().filter(is_restored).filter(has_successor).map(|cvm| cvm.id).collect()
    }

    fn cvm(&self, dag: &Dag, roll: &Roll, id: &CvmId, entry: &CvmEntry) -> Option<Cvm> {
        let record = dag.place(&id.record())?;
        let Act::Launch(launch) = dag[record].act() else { return None };
        let (power, termination) = match entry.terminations.state(dag, roll, &self.tally) {
            Some(Terminated::ForGood) => (Power::Terminated, None),
            Some(Terminated::Reversibly(termination)) => (Power::Terminated, Some(termination)),
            None => (entry.power.values().min().copied().unwrap_or(Power::Running), None),
        };
        let attached =
            entry.attached.iter().filter(|(_, it)| it.values().any(|attached| *attached));
        let allowances =
            entry.allowances.values().filter_map(|it| match dag[it.lowest(dag)?.0].act() {
                Act::AllowCvm(allow) => Some(((*allow.rule).clone(), allow.until)),
                _ => None,
            });
        let nodes = entry.nodes.iter().filter_map(|(key, (enrolments, announcements))| {
            let enrolment = &dag[enrolments.lowest(dag)?.0];
            let Act::Enrol(enrol) = enrolment.act() else { return None };
            let addresses = match announcements.lowest(dag).map(|(record, ())| dag[record].act()) {
                Some(Act::Announce(announce)) => announce.addresses.clone(),
                _ => Vec::new(),
            };
            Some(Enrolled {
                key: *key,
                sealing: enrol.sealing,
                evidence: enrol.evidence.clone(),
                addresses,
            })
        });
        let nodes: Vec<Enrolled> = nodes.collect();
        let mut keeps = entry.kept.clone();
        keeps.sort_by_key(|at| dag.rank(*at));
        // A seal from anyone else would open to nothing, and keep the node from making a true one.
        let added = keeps.into_iter().filter_map(|at| match (dag[at].act(), &nodes[..]) {
            (Act::KeepKey(keep), [node]) if node.key == dag[at].author() => Some(&keep.kept),
            _ => None,
        });
        let kept = launch.kept.iter().chain(added.flatten()).cloned().collect();
        let revision = &dag[entry.updates.lowest(dag).map_or(record, |(update, ())| update)];
        let (image, size) = match revision.act() {
            Act::Update(update) => (update.image.clone(), update.size),
            _ => (launch.image.clone(), launch.size),
        };
        // Of concurrent records, the one that keeps the most holds.
        let retentions = || {
            entry
                .retention
                .values()
                .chain(entry.retention.voided())
                .filter(|_| launch.expires.is_some())
        };
        Some(Cvm {
            id: *id,
            name: launch.name.clone(),
            role: launch.role,
            owner: self.tally.0.get(&record)?.author.member,
            image,
            provider: launch.provider.clone(),
            placement: launch.placement.clone(),
            size,
            ticket: launch.ticket,
            kept,
            expires: retentions().map(|(_, expires)| *expires).max().or(launch.expires),
            retained: retentions().map(|(holds, _)| *holds).min(),
            revision: revision.hash(),
            power,
            termination,
            suspended: false,
            profiles: attached.map(|(profile, it)| (*profile, it.holds())).collect(),
            shared_with: entry
                .shared
                .iter()
                .filter(|(_, it)| it.holds())
                .map(|(m, _)| *m)
                .collect(),
            allowances: allowances.collect(),
            nodes,
        })
    }
}

fn devices(dag: &Dag, roll: &Roll) -> Vec<Device> {
    let mut devices: Vec<Ix> = roll.devices.keys().copied().collect();
    devices.sort_by_key(|device| dag.rank(*device));
    let device = |at: Ix| {
        let grant = &roll.devices[&at];
        Device {
            id: dag[at].hash(),
            key: grant.key,
            name: grant.name.clone(),
            member: grant.member,
            active: roll.signer(dag, &grant.key, NOW, View::All).is_some_and(|s| s.device == at),
            waiting: roll.is_waiting(dag, at),
            login: roll.best_login(dag, at),
        }
    };
    devices.into_iter().map(device).collect()
}

fn invitations(dag: &Dag, roll: &Roll) -> BTreeMap<Hash, Invitation> {
    let invitations = roll.tally.0.iter().filter_map(|(at, motion)| {
        let (ticket, expires, name) = match dag[*at].act() {
            Act::Invite(invite) => (invite.ticket, invite.expires, Some(invite.name.clone())),
            Act::InviteDevice(invite) => (invite.ticket, invite.expires, None),
            _ => return None,
        };
        let id = dag[*at].hash();
        let state = match roll.redemption(dag, &id, NOW) {
            Ok(_) => InviteState::Open,
            Err(_) if roll.is_revoked(dag, *at, NOW) => InviteState::Revoked,
            Err(_) if roll.uses.contains_key(at) => InviteState::Used,
            Err(_) if !motion.ballot.passed() && motion.rejections.is_empty() => {
                InviteState::Proposed
            }
            Err(_) => InviteState::Void,
        };
        let invitation = Invitation {
            ticket,
            expires,
            name,
            issuer: motion.author.member,
            state,
            needs_witness: roll.needs_witness(dag, *at),
            awaits_witness: roll.unwitnessed.values().any(|invite| *invite == id),
        };
        Some((id, invitation))
    });
    invitations.collect()
}

/// Hands out names in the order of the claimants' hashes. A later claimant gets a suffix.
#[derive(Default)]
struct Names(HashSet<(Option<MemberId>, Name)>);

impl Names {
    fn claim(&mut self, scope: Option<MemberId>, name: &Name, claimant: &Hash) -> Name {
        if self.0.insert((scope, name.clone())) { name.clone() } else { suffixed(name, claimant) }
    }
}

fn suffixed(name: &Name, claimant: &Hash) -> Name {
    let stem: String = name.as_str().chars().take(50).collect();
    format!("{stem}-{}", claimant.short()).parse().unwrap_or_else(|_| name.clone())
}
