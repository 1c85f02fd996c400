//! Building a [`Team`] from the fold's registers. Of concurrent values, the strictest wins.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use umbra_rules::Name;

use super::termination::Terminated;
use super::{CvmEntry, Fold, NodeEntry};
use crate::act::{AddHost, CvmRole, Power, Role};
use crate::authority::{Candidate, Membership, Quorum, View};
use crate::dag::{Dag, Ix, NOW};
use crate::team::{DEFAULT_LOG_BUDGET, DEFAULT_QUOTA};
use crate::{
    Act, Checkpoints, Cvm, CvmId, Device, EnrolledNode, Hash, Host, Image, Invitation, InviteState,
    Member, MemberId, Place, ProfileId, Proposal, PublicKey, Seal, Secret, TcbPolicy, Team,
    TeamProfile,
};

impl Fold {
    /// The current team, or `None` while its first record is missing.
    pub(crate) fn team(&self, dag: &Dag, membership: &Membership) -> Option<Team> {
        let create = dag.create_team()?;
        let staleness_limit = self.staleness_limit.with_voided().flatten().min().copied();
        let default_host = self.default_host.lowest(dag).and_then(|(_, host)| *host);
        let members = self.members(dag, membership);
        let hosts = self.hosts(dag);
        let tcb = self.tcb.values().cloned().reduce(TcbPolicy::and).unwrap_or_default();
        Some(Team {
            id: dag.team(),
            name: create.name.clone(),
            attestation: create.attestation,
            recovery: membership.recovery_keys(dag)?,
            heads: dag.heads(),
            last_ended: None,
            parents: Vec::new(),
            checkpoints: Checkpoints::default(),
            threshold: membership.threshold(dag, NOW),
            needs_upgrade: self.needs_upgrade,
            staleness_limit: staleness_limit.map(Duration::from_secs),
            idle_stop: self.idle_stop.values().flatten().min().copied().map(Duration::from_secs),
            tcb: self.tcb.voided().cloned().fold(tcb, TcbPolicy::and),
            pccs: self.pccs.lowest(dag).and_then(|(_, pccs)| pccs.clone()),
            sandbox: self.sandbox.lowest(dag).map(|(_, recipe)| recipe.clone()).unwrap_or_default(),
            default_host: default_host.filter(|id| hosts.get(id).is_some_and(|it| !it.removed)),
            hosts,
            retention: self.retention.snapshot(dag, membership, &self.tally),
            log_budget: self.log_budget.values().copied().min().unwrap_or(DEFAULT_LOG_BUDGET),
            default_quota: self.quota(None).unwrap_or(DEFAULT_QUOTA),
            dispute: Some(membership.dispute.clone()).filter(|it| !it.voided.is_empty()),
            devices: devices(dag, membership),
            sign_on: membership.sign_on(dag, NOW),
            invitations: invitations(dag, membership),
            proposals: self.proposals(dag, membership),
            accepted: (self.acceptances.keys())
                .map(|it| (*it, self.accepted_since(dag, it, 0).collect()))
                .collect(),
            unratified: membership.unratified(dag),
            images: self.images(dag),
            profiles: self.profiles(),
            secrets: self.secrets(dag, &members),
            cvms: self.cvms(dag, membership, &members),
            members,
        })
    }

    fn quota(&self, member: Option<MemberId>) -> Option<u32> {
        self.quotas.get(&member)?.values().min().copied()
    }

    fn members(&self, dag: &Dag, membership: &Membership) -> BTreeMap<MemberId, Member> {
        let signers = membership.signers(dag, NOW, View::All);
        let roles: HashMap<MemberId, Role> =
            signers.map(|signer| (signer.member, signer.role)).collect();
        // No admin has approved the name of a member who logs in, so that member gets a suffix
        // whenever anyone else has the same name.
        let mut wanted = HashMap::<&Name, usize>::new();
        let present = membership.members.iter().filter(|(id, _)| roles.contains_key(id));
        present.for_each(|(_, entry)| *wanted.entry(&entry.name).or_default() += 1);
        let mut names = Names::default();
        let members = membership.members.iter().map(|(id, entry)| {
            let role = roles.get(id).copied();
            let name = match role {
                None => entry.name.clone(),
                Some(_) if !entry.logins.is_empty() && wanted[&entry.name] > 1 => {
                    suffixed(&entry.name, &id.record())
                }
                Some(_) => names.claim(None, &entry.name, &id.record()),
            };
            let quota = self.quota(Some(*id)).or(self.quota(None)).unwrap_or(DEFAULT_QUOTA);
            (*id, Member { id: *id, name, role, bot: entry.bot, quota })
        });
        members.collect()
    }

    fn proposals(&self, dag: &Dag, membership: &Membership) -> Vec<Proposal> {
        let ours = self.open.iter().filter_map(|record| self.tally.0.get(record));
        let open = membership.tally.0.values().chain(ours).filter(|candidate| {
            !candidate.ballot.passed()
                && candidate.rejections.is_empty()
                && !membership.is_invite_revoked(dag, candidate.ballot.record, NOW)
                && !membership.recovered_between(dag, candidate.ballot.record, NOW)
                && membership.device_signer(dag, candidate.author.device, NOW, View::All).is_some()
        });
        let mut open: Vec<&Candidate> = open.collect();
        open.sort_by_key(|candidate| dag.rank(candidate.ballot.record));
        let is_admin = |member: &MemberId| membership.is_admin(dag, *member, NOW, View::All);
        let proposal = |candidate: &Candidate| Proposal {
            id: dag[candidate.ballot.record].hash(),
            author: candidate.author.member,
            approvals: candidate.ballot.members().into_iter().filter(is_admin).collect(),
            needed: membership.votes_required(dag, candidate, NOW),
            locks_out: matches!(candidate.quorum, Quorum::OtherAdmins(..)),
            sets_issuer: matches!(
                dag[candidate.ballot.record].act(),
                crate::Act::SetSignOn(set) if matches!(set.setting, crate::SignOnSetting::Issuer(Some(_)))
            ),
        };
        open.into_iter().map(proposal).collect()
    }

    fn images(&self, dag: &Dag) -> BTreeMap<Name, Image> {
        let images = self.images.iter().filter_map(|(id, register)| {
            let (at, first) = register.lowest(dag)?;
            let measurements =
                first.clone().filter(|_| register.values().all(|other| other == first));
            // Images in the team's first record have no ballot: the founder alone trusted them.
            let founder = vec![MemberId::of(dag.team().record())];
            let signers = self.tally.0.get(&at).map_or(founder, |it| it.ballot.members());
            let record = dag[at].hash();
            let by = dag[at].author();
            Some((id.clone(), Image { measurements, record, by, signers, time: dag[at].time() }))
        });
        images.collect()
    }

    fn hosts(&self, dag: &Dag) -> BTreeMap<Hash, Host> {
        let mut names = Names::default();
        let hosts = self.hosts.iter().filter_map(|(id, removed)| {
            let at = dag.index_of(id).filter(|at| self.tally.passed_before(dag, *at, NOW))?;
            let Act::AddHost(host) = dag[at].act() else { return None };
            let AddHost { name, address, key, sealing } = host.clone();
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
                is_withdrawn: !entry.withdrawals.is_empty(),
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
                images: (set.images.iter().copied())
                    .chain(self.accepted_since(dag, &setter, record))
                    .chain(self.default_places(dag, setter, record).map(|it| it.fingerprint()))
                    .collect(),
            })
        });
        secrets.collect()
    }

    /// The setter's seals, and those added by gateways that already hold the secret. Anyone can
    /// seal a value to a gateway, so a seal from another author could swap the credential.
    fn seals(&self, dag: &Dag, record: Ix, mut seals: Vec<Seal>) -> Vec<Seal> {
        let mut reseals = self.reseals.get(&dag[record].hash()).cloned().unwrap_or_default();
        reseals.sort_by_key(|(at, position)| (dag.rank(*at), *position));
        for (at, position) in reseals {
            if let Act::Reseal(reseal) = dag[at].act()
                && let (_, new) = &reseal.seals[position]
                && seals.iter().any(|seal| seal.node == dag[at].author())
                && !seals.iter().any(|seal| (seal.node, seal.to) == (new.node, new.to))
            {
                seals.push(new.clone());
            }
        }
        seals
    }

    /// The places that a member accepts by setting a secret at `at`: their own devices, and the
    /// hosts that the team had then and still has.
    fn default_places(&self, dag: &Dag, setter: MemberId, at: Ix) -> impl Iterator<Item = Place> {
        let is_known = move |host: &&Hash| {
            dag.index_of(host).is_some_and(|added| self.tally.passed_before(dag, added, at))
        };
        let hosts = self.hosts.iter().filter(|(_, removed)| !**removed).map(|(host, _)| host);
        hosts.filter(is_known).copied().map(Place::Host).chain([Place::Device(setter)])
    }

    /// The fingerprints that `member` has accepted in records after `at`.
    fn accepted_since(&self, dag: &Dag, member: &MemberId, at: Ix) -> impl Iterator<Item = Hash> {
        let records = self.acceptances.get(member).into_iter().flatten();
        let accepted = records.filter_map(move |later| match dag[*later].act() {
            Act::Accept(accept) if dag.precedes(at, *later) => Some(&accept.images),
            _ => None,
        });
        accepted.flatten().copied()
    }

    fn cvms(
        &self,
        dag: &Dag,
        membership: &Membership,
        members: &BTreeMap<MemberId, Member>,
    ) -> BTreeMap<CvmId, Cvm> {
        let launched = self.cvms.iter().filter(|(_, entry)| entry.launched);
        let mut cvms: BTreeMap<CvmId, Cvm> = launched
            .filter_map(|(id, entry)| Some((*id, self.cvm(dag, membership, id, entry)?)))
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
        // The owner's dates say which is the newest. By depth, a launch from a device that is behind
        // would count as old, and end a CVM that is at work.
        let age = |launch: Ix| (dag[launch].time(), dag.depth(launch), dag[launch].hash());
        live.sort_by_key(|cvm| dag.index_of(&cvm.id.record()).map(age));
        let mut counts: HashMap<MemberId, u32> = HashMap::new();
        for cvm in live.into_iter().filter(|cvm| cvm.role == CvmRole::Dev) {
            let count = counts.entry(cvm.owner).or_default();
            *count += u32::from(cvm.counts_toward_quota());
            let owner = members.get(&cvm.owner).filter(|owner| owner.role >= Some(Role::Developer));
            cvm.suspended =
                owner.is_none_or(|owner| cvm.counts_toward_quota() && *count > owner.quota);
        }
        cvms
    }

    /// The CVMs that were restored after a later CVM took their name. They never get the name back,
    /// or repeating a command could act on a different CVM the second time.
    fn superseded(&self, dag: &Dag, cvms: &BTreeMap<CvmId, Cvm>) -> BTreeSet<CvmId> {
        let is_restored = |cvm: &&Cvm| {
            cvm.power != Power::Terminated && !self.cvms[&cvm.id].terminations.is_empty()
        };
        let has_successor = |old: &&Cvm| {
            let mut namesakes =
                cvms.values().filter(|it| (it.owner, &it.name) == (old.owner, &old.name));
            namesakes.any(|new| {
                dag.index_of(&new.id.record())
                    .is_some_and(|at| dag.index_before(&old.id.record(), at).is_some())
            })
        };
        cvms.values().filter(is_restored).filter(has_successor).map(|cvm| cvm.id).collect()
    }

    fn cvm(&self, dag: &Dag, membership: &Membership, id: &CvmId, entry: &CvmEntry) -> Option<Cvm> {
        let record = dag.index_of(&id.record())?;
        let launch = dag.launch(id)?;
        let (power, termination) = match entry.terminations.state(dag, membership, &self.tally) {
            Some(Terminated::Permanently) => (Power::Terminated, None),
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
        let nodes = Vec::from_iter(entry.nodes.iter().filter_map(|(key, it)| node(dag, *key, it)));
        let mut additions = entry.disk_keys.clone();
        additions.sort_by_key(|at| dag.rank(*at));
        // Only the CVM's node may add key holders. Anyone else's seal would be useless, and would
        // keep the node from making a real one for that holder.
        let added = additions.into_iter().filter_map(|at| match (dag[at].act(), &nodes[..]) {
            (Act::AddKeyHolders(add), [node]) if node.key == dag[at].author() => {
                Some(&add.disk_keys)
            }
            _ => None,
        });
        let disk_keys = launch.disk_keys.iter().chain(added.flatten()).cloned().collect();
        let revision = &dag[entry.updates.lowest(dag).map_or(record, |(update, ())| update)];
        let (image, size) = match revision.act() {
            Act::Update(update) => (update.image.clone(), update.size),
            _ => (launch.image.clone(), launch.size),
        };
        // Of concurrent `cvm.retain` records, the latest expiry and the strongest reason win.
        let retentions = || entry.retention.with_voided().filter(|_| launch.expires.is_some());
        let shares = entry.shared.iter().filter(|(_, it)| it.holds());
        Some(Cvm {
            id: *id,
            name: launch.name.clone(),
            role: launch.role,
            owner: self.tally.0.get(&record)?.author.member,
            launched: dag[record].time(),
            image,
            provider: launch.provider.clone(),
            placement: launch.placement.clone(),
            size,
            ticket: launch.ticket,
            disk_keys,
            expires: retentions().map(|(_, expires)| *expires).max().or(launch.expires),
            retained: retentions().map(|(holds, _)| *holds).min(),
            is_attended: entry.attendance.records().next().is_some()
                && entry.power.values().next().is_none(),
            revision: revision.hash(),
            power,
            termination,
            suspended: false,
            profiles: attached.map(|(profile, it)| (*profile, it.holds())).collect(),
            shared_with: shares.map(|(member, _)| *member).collect(),
            allowances: allowances.collect(),
            nodes,
        })
    }
}

fn node(dag: &Dag, key: PublicKey, entry: &NodeEntry) -> Option<EnrolledNode> {
    let Act::Enrol(enrol) = dag[entry.enrolments.lowest(dag)?.0].act() else { return None };
    let addresses = match entry.announcements.lowest(dag).map(|(record, ())| dag[record].act()) {
        Some(Act::Announce(announce)) => announce.addresses.clone(),
        _ => Vec::new(),
    };
    Some(EnrolledNode { key, sealing: enrol.sealing, evidence: enrol.evidence.clone(), addresses })
}

fn devices(dag: &Dag, membership: &Membership) -> Vec<Device> {
    let mut devices: Vec<Ix> = membership.devices.keys().copied().collect();
    devices.sort_by_key(|device| dag.rank(*device));
    let device = |at: Ix| {
        let entry = &membership.devices[&at];
        let signer = membership.signer(dag, &entry.key, NOW, View::All);
        Device {
            id: dag[at].hash(),
            key: entry.key,
            name: entry.name.clone(),
            member: entry.member,
            active: signer.is_some_and(|it| it.device == at),
            waiting: membership.is_waiting(dag, at),
            login: membership.longest_login(dag, at),
        }
    };
    devices.into_iter().map(device).collect()
}

fn invitations(dag: &Dag, membership: &Membership) -> BTreeMap<Hash, Invitation> {
    let invitations = membership.tally.0.iter().filter_map(|(at, candidate)| {
        let (ticket, expires, name) = match dag[*at].act() {
            Act::Invite(invite) => (invite.ticket, invite.expires, Some(invite.name.clone())),
            Act::InviteDevice(invite) => (invite.ticket, invite.expires, None),
            _ => return None,
        };
        let id = dag[*at].hash();
        let state = match membership.redemption(dag, &id, NOW) {
            Ok(_) => InviteState::Open,
            Err(_) if membership.is_invite_revoked(dag, *at, NOW) => InviteState::Revoked,
            Err(_) if membership.joins.contains_key(at) => InviteState::Used,
            Err(_) if !candidate.ballot.passed() && candidate.rejections.is_empty() => {
                InviteState::Proposed
            }
            Err(_) => InviteState::Void,
        };
        let invitation = Invitation {
            ticket,
            expires,
            name,
            issuer: candidate.author.member,
            state,
            needs_witness: membership.needs_witness(dag, *at),
            awaits_witness: membership.unwitnessed.values().any(|invite| *invite == id),
        };
        Some((id, invitation))
    });
    invitations.collect()
}

/// Makes names unique. Callers claim in order of id, and each later claimant gets a suffix.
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
