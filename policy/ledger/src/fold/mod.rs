//! The *fold*: applying the records outside the charter, one by one, to compute team state.
//!
//! Records are applied in order of arrival, but the result does not depend on that order. A value
//! replaces only the values in its causal past. Concurrent values are all kept, and `snapshot.rs`
//! picks the strictest, or else the one whose record has the lowest hash.

mod document;
mod live;
mod profiles;
mod register;
mod retention;
mod snapshot;
mod termination;
mod voided;

use std::collections::{BTreeMap, BTreeSet};

use document::EditSource;
use profiles::Profiles;
use register::Register;
pub use retention::Retention;
use retention::RetentionHistory;
use termination::Terminations;
use umbra_rules::{Id, Name};

use crate::act::{CvmRole, EditProfile, Power, Retained, Role, SandboxRecipe};
use crate::authority::{Candidate, Membership, Quorum, Signer, Tally, View, affects_charter};
use crate::dag::{Dag, Ix, NOW, Standing};
use crate::{
    Act, CvmId, Denied, Hash, Measurements, MemberId, Pccs, ProfileId, PublicKey, TcbPolicy, Time,
};

#[derive(Debug, Default)]
pub(crate) struct Fold {
    /// How many records have been folded.
    next: Ix,
    /// Whether to skip private records, whose bodies a redacted ledger may lack.
    is_redacted: bool,
    pub(crate) tally: Tally,
    /// The records in `tally` that have not passed.
    open: BTreeSet<Ix>,
    needs_upgrade: bool,
    staleness_limit: Register<Option<u64>>,
    idle_stop: Register<Option<u64>>,
    tcb: Register<TcbPolicy>,
    pccs: Register<Option<Pccs>>,
    sandbox: Register<SandboxRecipe>,
    /// For each `host.add` record, whether the host has been removed.
    hosts: BTreeMap<Hash, bool>,
    default_host: Register<Option<Hash>>,
    retention: RetentionHistory,
    log_budget: Register<u32>,
    /// Each member's `secret.accept` records.
    acceptances: BTreeMap<MemberId, Vec<Ix>>,
    /// For each `secret.set` record, the records that reseal it and the seal's position in each.
    reseals: BTreeMap<Hash, Vec<(Ix, usize)>>,
    images: BTreeMap<Name, Register<Option<Measurements>>>,
    quotas: BTreeMap<Option<MemberId>, Register<u32>>,
    profiles: Profiles,
    /// For each edit whose restrictions apply although it has not passed, the positions of those.
    narrowing: BTreeMap<Ix, BTreeSet<u32>>,
    /// Keyed by [`secret_scope`] and name. `false` is a removal.
    secrets: BTreeMap<(Hash, Id), Register<bool>>,
    cvms: BTreeMap<CvmId, CvmEntry>,
}

#[derive(Debug, Default)]
struct CvmEntry {
    launched: bool,
    terminations: Terminations,
    power: Register<Power>,
    updates: Register<()>,
    attendance: Register<()>,
    /// Why a throwaway CVM's disk is retained, and when the CVM expires.
    retention: Register<(Retained, Time)>,
    /// The records that seal the disk key to more key holders.
    disk_keys: Vec<Ix>,
    attached: BTreeMap<ProfileId, Register<bool>>,
    shared: BTreeMap<MemberId, Register<bool>>,
    allowances: BTreeMap<Id, Register<()>>,
    /// Each key that has used the boot ticket or announced addresses for the CVM.
    nodes: BTreeMap<PublicKey, NodeEntry>,
}

#[derive(Debug, Default)]
struct NodeEntry {
    enrolments: Register<()>,
    announcements: Register<()>,
}

impl Fold {
    pub(crate) fn redacted() -> Self {
        Self { is_redacted: true, ..Self::default() }
    }

    /// Folds the records that have arrived since the last call.
    pub(crate) fn catch_up(&mut self, dag: &Dag, membership: &Membership) {
        for at in std::mem::replace(&mut self.next, dag.len())..dag.len() {
            self.profiles.document.advance(dag, &self.tally, at);
            if dag.effect(at).counts() {
                self.retention.note_signature(dag, membership, at);
                // A denied record stays in the ledger, and changes nothing.
                let _ = self.step(dag, membership, at);
            }
        }
        self.profiles.refresh(dag, &self.tally);
    }

    fn step(&mut self, dag: &Dag, membership: &Membership, at: Ix) -> Result<(), Denied> {
        let key = dag[at].author();
        match dag[at].act() {
            Act::CreateTeam(create) => {
                for (image, measurements) in create.images.clone() {
                    let register = self.images.entry(image).or_default();
                    register.set(dag, &self.tally, at, Some(measurements));
                }
            }
            act if affects_charter(dag, act) => {}
            _ if self.is_redacted && !dag[at].is_public() => {}
            Act::Enrol(enrol) => {
                let node = self.cvms.entry(enrol.cvm).or_default().nodes.entry(key).or_default();
                node.enrolments.set(dag, &self.tally, at, ());
            }
            Act::Announce(announce) => {
                let entry = self.cvms.get_mut(&announce.cvm).ok_or(Denied::NoSuchThing)?;
                entry.nodes.entry(key).or_default().announcements.set(dag, &self.tally, at, ());
            }
            Act::AddKeyHolders(add) => self.cvms.entry(add.cvm).or_default().disk_keys.push(at),
            Act::Idle(idle) => {
                let enrolment = dag.index_before(&idle.enrolment, at).map(|it| &dag[it]);
                let enrolment = enrolment.filter(|it| it.author() == key).map(|it| it.act());
                let Some(Act::Enrol(enrol)) = enrolment else { return Err(Denied::NotTheOwner) };
                if dag.launch(&enrol.cvm).is_some_and(|it| it.role == CvmRole::Dev) {
                    let power = &mut self.cvms.entry(enrol.cvm).or_default().power;
                    power.set(dag, &self.tally, at, Power::Stopped);
                }
            }
            Act::Reseal(reseal) => {
                for (position, (secret, _)) in reseal.seals.iter().enumerate() {
                    self.reseals.entry(*secret).or_default().push((at, position));
                }
            }
            Act::Approve(approve) => {
                let (record, vote) =
                    membership.approval(dag, &self.tally, at, &key, &approve.proposal)?;
                if is_too_late(dag, at, dag[record].act(), &self.tally.0[&record]) {
                    return Err(Denied::Closed);
                } else if self.tally.add_vote(record, vote) {
                    self.apply(dag, membership, record, at);
                }
                self.profiles.document.approved(dag, &self.tally, record, at);
            }
            Act::Reject(reject) => {
                let record = membership.rejection(dag, &self.tally, at, &key, &reject.proposal)?;
                self.tally.add_rejection(record, at);
            }
            Act::Opaque if !dag[at].is_critical_unknown() => {}
            _ => self.propose(dag, membership, at)?,
        }
        Ok(())
    }

    /// Adds the record at `at` to the tally, and applies it if its author's signature is enough.
    /// If only a concurrent revocation keeps it from passing, its restrictions still apply.
    fn propose(&mut self, dag: &Dag, membership: &Membership, at: Ix) -> Result<(), Denied> {
        let act = dag[at].act();
        let author = membership.proposer(dag, &dag[at].author(), at)?;
        let quorum = self.quorum(dag, membership, at, &author, act)?;
        let candidate = membership.propose(dag, at, act, author, quorum);
        if candidate.is_err() && matches!(quorum, Quorum::Author(least) if author.role >= least) {
            self.keep_restrictions(dag, membership, at);
        }
        let mut candidate = candidate?;
        if is_too_late(dag, at, act, &candidate) {
            candidate.ballot.votes.clear();
        }
        let passed = candidate.ballot.passed();
        self.tally.0.insert(at, candidate);
        self.open.insert(at);
        if passed {
            self.apply(dag, membership, at, at);
        } else if author.role == Role::Admin
            && (quorum == Quorum::OneAdmin || membership.threshold(dag, at) == 1)
        {
            self.keep_restrictions(dag, membership, at);
        }
        Ok(())
    }

    /// Whose signatures a record outside the charter needs. See also `Membership::quorum`.
    pub(crate) fn quorum(
        &self,
        dag: &Dag,
        membership: &Membership,
        at: Ix,
        by: &Signer,
        act: &Act,
    ) -> Result<Quorum, Denied> {
        const AUTHOR: Quorum = Quorum::Author(Role::Developer);
        let owns = |cvm: &CvmId| {
            let launch = self.tally.get(dag, &cvm.record(), at)?;
            match dag[launch.ballot.record].act() {
                Act::Launch(it) => Ok(it.role == CvmRole::Dev && launch.author.member == by.member),
                _ => Err(Denied::NoSuchThing),
            }
        };
        Ok(match act {
            // Version 1 cannot read this edit, and stops forwarding only if the threshold signs.
            Act::EditProfile(_) if act.version() > 1 => Quorum::Threshold,
            Act::EditProfile(edit) if self.one_admin_suffices(dag, membership, at, by, edit) => {
                Quorum::OneAdmin
            }
            Act::DistrustImage(_) | Act::RemoveHost(_) => Quorum::OneAdmin,
            Act::SetSecret(set) if set.binding.profile.is_none() => AUTHOR,
            Act::Accept(_) => AUTHOR,
            Act::RemoveSecret(remove) => remove.profile.map_or(AUTHOR, |_| Quorum::OneAdmin),
            Act::Launch(launch) if launch.role == CvmRole::Dev => AUTHOR,
            Act::SetPower(set) if owns(&set.cvm)? => AUTHOR,
            Act::SetPower(_) if by.role != Role::Admin => return Err(Denied::NotTheOwner),
            Act::SetPower(set) if set.power != Power::Running => Quorum::OneAdmin,
            Act::Update(update) if owns(&update.cvm)? => AUTHOR,
            Act::Attach(attach) if owns(&attach.cvm)? => AUTHOR,
            Act::Share(share) if owns(&share.cvm)? => AUTHOR,
            Act::Retain(retain) if owns(&retain.cvm)? => AUTHOR,
            Act::Attend(attend) if owns(&attend.cvm)? => AUTHOR,
            Act::Retain(_) | Act::Attend(_) => return Err(Denied::NotTheOwner),
            Act::Attach(_) | Act::Update(_) if by.role == Role::Admin => Quorum::Threshold,
            Act::Attach(_) | Act::Update(_) | Act::Share(_) => return Err(Denied::NotTheOwner),
            Act::AllowCvm(allow) => owns(&allow.cvm).map(|_| Quorum::Threshold)?,
            _ => Quorum::Threshold,
        })
    }

    fn one_admin_suffices(
        &self,
        dag: &Dag,
        membership: &Membership,
        at: Ix,
        by: &Signer,
        edit: &EditProfile,
    ) -> bool {
        let standing = (at != NOW).then(|| dag.standing(at));
        if let Some(Standing::Kept(effect)) = standing {
            return effect.only_narrows;
        }
        // Reading the document's past is slow. Skip it if this admin alone meets the threshold.
        let passes_anyway = by.role == Role::Admin
            && standing != Some(&Standing::Late)
            && membership.strictest_threshold(dag, at) == 1
            && membership.signer(dag, &membership.devices[&by.device].key, at, View::All)
                == Some(*by);
        let narrows = |it| self.profiles.narrows(dag, &self.tally, at, edit.profile, it);
        !passes_anyway && edit.edits.iter().all(narrows)
    }

    /// Applies `record`, which has just passed. `at` is the record itself or its deciding approval.
    fn apply(&mut self, dag: &Dag, membership: &Membership, record: Ix, at: Ix) {
        self.open.remove(&record);
        let Self { tally, images, quotas, profiles, secrets, cvms, .. } = self;
        let id = dag[record].hash();
        let author = tally.0[&record].author.member;
        match dag[record].act() {
            Act::TrustImage(trust) => {
                let image = images.entry(trust.image.clone()).or_default();
                image.set(dag, tally, record, Some(trust.measurements.clone()));
            }
            Act::DistrustImage(it) => {
                images.entry(it.image.clone()).or_default().set(dag, tally, record, None)
            }
            Act::SetQuota(set) => {
                quotas.entry(set.member).or_default().set(dag, tally, record, set.cvms)
            }
            Act::CreateProfile(create) => {
                let profile = ProfileId::of(id);
                profiles.entry(profile).name = Some(create.name.clone());
                let source = EditSource { profile, record, passed_at: at };
                profiles.edit(dag, tally, source, create.edits.iter().enumerate());
            }
            Act::EditProfile(edit) => {
                let source = EditSource { profile: edit.profile, record, passed_at: at };
                profiles.edit(dag, tally, source, edit.edits.iter().enumerate());
            }
            Act::DeleteProfile(delete) => profiles.entry(delete.profile).deleted = true,
            Act::SetAccess(set) => {
                let access = profiles.entry(set.profile).access.entry(set.member).or_default();
                access.set(dag, tally, record, set.allowed);
            }
            Act::SetSecret(set) => {
                let slot = (secret_scope(set.binding.profile, author), set.binding.name.clone());
                secrets.entry(slot).or_default().renew(dag, tally, record);
            }
            Act::RemoveSecret(remove) => {
                let slot = (secret_scope(remove.profile, author), remove.name.clone());
                secrets.entry(slot).or_default().set(dag, tally, record, false);
            }
            Act::Launch(launch) => {
                let cvm = cvms.entry(CvmId::of(id)).or_default();
                cvm.launched = true;
                for profile in &launch.profiles {
                    cvm.attached.entry(*profile).or_default().set(dag, tally, record, true);
                }
            }
            Act::SetPower(set) => {
                let cvm = cvms.entry(set.cvm).or_default();
                match set.power {
                    Power::Terminated => {
                        cvm.terminations.add(dag, membership, tally, record, &set.cvm)
                    }
                    Power::Running => cvm.terminations.add_start(record),
                    Power::Stopped => {}
                }
                cvm.power.set(dag, tally, record, set.power.max(Power::Stopped));
            }
            Act::Attach(attach) => {
                let cvm = cvms.entry(attach.cvm).or_default();
                for profile in &attach.profiles {
                    let attached = cvm.attached.entry(*profile).or_default();
                    attached.set(dag, tally, record, attach.attached);
                }
            }
            Act::Share(share) => {
                let cvm = cvms.entry(share.cvm).or_default();
                cvm.shared.entry(share.member).or_default().set(dag, tally, record, share.shared);
            }
            Act::AllowCvm(allow) => {
                let cvm = cvms.entry(allow.cvm).or_default();
                let allowance = cvm.allowances.entry(allow.rule.id.clone()).or_default();
                allowance.set(dag, tally, record, ());
            }
            Act::SetStalenessLimit(set) => self.staleness_limit.set(dag, tally, record, set.limit),
            Act::SetIdleStop(set) => self.idle_stop.set(dag, tally, record, set.after),
            Act::SetTcbPolicy(set) => self.tcb.set(dag, tally, record, set.policy.clone()),
            Act::SetPccs(set) => {
                let pccs = set.url.clone().map(|url| Pccs { url, ca: set.ca.clone() });
                self.pccs.set(dag, tally, record, pccs)
            }
            Act::SetSandbox(set) => self.sandbox.set(dag, tally, record, set.recipe.clone()),
            Act::Update(update) => {
                cvms.entry(update.cvm).or_default().updates.set(dag, tally, record, ())
            }
            Act::Retain(retain) => {
                let cvm = cvms.entry(retain.cvm).or_default();
                cvm.retention.set(dag, tally, record, (retain.holds, retain.expires));
            }
            Act::Attend(it) => {
                cvms.entry(it.cvm).or_default().attendance.set(dag, tally, record, ())
            }
            Act::SetRetention(set) => self.retention.set(dag, tally, record, set.seconds),
            Act::ShortenRetention(set) => self.retention.set(dag, tally, record, set.seconds),
            Act::AddHost(_) => drop(self.hosts.entry(id).or_default()),
            Act::RemoveHost(remove) => drop(self.hosts.insert(remove.host, true)),
            Act::SetDefaultHost(set) => self.default_host.set(dag, tally, record, set.host),
            Act::SetLogBudget(set) => self.log_budget.set(dag, tally, record, set.hourly),
            Act::Accept(_) => self.acceptances.entry(author).or_default().push(record),
            Act::Opaque => self.needs_upgrade = true,
            _ => {}
        }
    }
}

/// Whether the signature at `at` must not count for `act`, because it is late and would widen. The
/// checkpoint may have dropped a removal that its author had not seen, and that it would undo.
fn is_too_late(dag: &Dag, at: Ix, act: &Act, candidate: &Candidate) -> bool {
    let is_new = matches!(act, Act::CreateProfile(_) | Act::Launch(_) | Act::AddHost(_));
    let widens = candidate.quorum == Quorum::Threshold && !candidate.narrows;
    let is_own = at == candidate.ballot.record;
    dag.effect(at).is_late && widens && !(is_new && is_own)
}

/// The owner under which a secret is stored: its profile, or else its member. A profile's id is
/// hashed again, so that a record cannot reach a member's personal secrets by giving the member's
/// id as a profile's.
fn secret_scope(profile: Option<ProfileId>, member: MemberId) -> Hash {
    profile.map_or(member.record(), |profile| Hash::of(crate::Domain::Body, &profile.0))
}
