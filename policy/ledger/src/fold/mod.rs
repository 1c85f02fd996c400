//! The fold from records to team state, for everything but who may sign.
//!
//! Records are folded in the order of their arrival, and the result does not depend on it: which
//! value replaces which is read from the DAG, and ties go to the stricter value or the lowest hash.

mod document;
mod profiles;
mod register;
mod retention;
mod snapshot;
mod termination;
mod voided;

use std::collections::{BTreeMap, BTreeSet};

use profiles::Profiles;
use register::Register;
pub use retention::Retention;
use retention::RetentionHistory;
use termination::Terminations;
use umbra_rules::{Id, Name};

use crate::act::{CvmRole, EditProfile, Power, Retained, Role, SandboxRecipe};
use crate::authority::{Denied, Motion, Need, Roll, Signer, Tally, View, bears_on_charter};
use crate::dag::{Dag, Ix};
use crate::{Act, CvmId, Hash, Measurements, MemberId, ProfileId, PublicKey, TcbPolicy, Time};

#[derive(Debug, Default)]
pub(crate) struct Fold {
    /// How many records have been folded.
    next: Ix,
    /// Whether only what admits a peer is wanted, as when the other bodies are withheld.
    outline: bool,
    pub(crate) tally: Tally,
    /// Those in `tally` that have not passed.
    open: BTreeSet<Ix>,
    needs_upgrade: bool,
    staleness_limit: Register<Option<u64>>,
    idle_stop: Register<Option<u64>>,
    tcb: Register<TcbPolicy>,
    pccs: Register<Option<String>>,
    sandbox: Register<SandboxRecipe>,
    /// By the record that added each, whether it has been removed.
    hosts: BTreeMap<Hash, bool>,
    default_host: Register<Option<Hash>>,
    retention: RetentionHistory,
    log_budget: Register<u32>,
    /// By member, their acceptances of images.
    acceptances: BTreeMap<MemberId, Vec<Ix>>,
    /// By the record that set a secret, the records that pass it on, each with the seal's place in it.
    reseals: BTreeMap<Hash, Vec<(Ix, usize)>>,
    images: BTreeMap<Name, Register<Option<Measurements>>>,
    quotas: BTreeMap<Option<MemberId>, Register<u32>>,
    profiles: Profiles,
    /// By the member or profile that has them, and their name. `false` is a removal.
    secrets: BTreeMap<(Hash, Id), Register<bool>>,
    cvms: BTreeMap<CvmId, CvmEntry>,
}

#[derive(Debug, Default)]
struct CvmEntry {
    launched: bool,
    terminations: Terminations,
    power: Register<Power>,
    updates: Register<()>,
    /// Why its disk is kept, and the end of its time to live.
    retention: Register<(Retained, Time)>,
    /// The records that seal its disk key to more keepers.
    kept: Vec<Ix>,
    attached: BTreeMap<ProfileId, Register<bool>>,
    shared: BTreeMap<MemberId, Register<bool>>,
    allowances: BTreeMap<Id, Register<()>>,
    /// For each key that has used the boot ticket, its enrolments and its announcements.
    nodes: BTreeMap<PublicKey, (Register<()>, Register<()>)>,
}

impl Fold {
    pub(crate) fn outline() -> Self {
        Self { outline: true, ..Self::default() }
    }

    /// Folds the records that have arrived since the last call.
    pub(crate) fn catch_up(&mut self, dag: &Dag, roll: &Roll) {
        for at in std::mem::replace(&mut self.next, dag.len())..dag.len() {
            self.profiles.document.advance(dag, &self.tally, at);
            self.retention.note_signature(dag, roll, at);
            // A record that is denied stays in the ledger, and changes nothing.
            let _ = self.step(dag, roll, at);
        }
        self.profiles.refresh(dag, &self.tally);
    }

    fn step(&mut self, dag: &Dag, roll: &Roll, at: Ix) -> Result<(), Denied> {
        let key = dag[at].author();
        match dag[at].act() {
            Act::Found(found) => {
                for (image, measurements) in found.images.clone() {
                    self.images.entry(image).or_default().set(
                        dag,
                        &self.tally,
                        at,
                        Some(measurements),
                    );
                }
            }
            act if bears_on_charter(dag, act) => {}
            _ if self.outline && !Act::is_public(dag[at].kind()) => {}
            Act::Enrol(enrol) => {
                let node = self.cvms.entry(enrol.cvm).or_default().nodes.entry(key).or_default();
                node.0.set(dag, &self.tally, at, ());
            }
            Act::Announce(announce) => {
                let entry = self.cvms.get_mut(&announce.cvm).ok_or(Denied::NoSuchThing)?;
                let node = entry.nodes.entry(key).or_default();
                node.1.set(dag, &self.tally, at, ());
            }
            Act::KeepKey(keep) => self.cvms.entry(keep.cvm).or_default().kept.push(at),
            Act::Idle(idle) => {
                let enrolment = dag.place_before(&idle.enrolment, at).map(|it| &dag[it]);
                match enrolment.filter(|it| it.author() == key).map(|it| it.act()) {
                    Some(Act::Enrol(enrol)) if is_dev(dag, &enrol.cvm) => {
                        let power = &mut self.cvms.entry(enrol.cvm).or_default().power;
                        power.set(dag, &self.tally, at, Power::Stopped);
                    }
                    _ => return Err(Denied::NotTheOwner),
                }
            }
            Act::Reseal(reseal) => {
                for (place, (secret, _)) in reseal.seals.iter().enumerate() {
                    self.reseals.entry(*secret).or_default().push((at, place));
                }
            }
            Act::Approve(approve) => {
                let (record, vote) =
                    self.tally.approval(dag, roll, (at, &key), &approve.proposal)?;
                if self.tally.count(record, vote) {
                    self.enact(dag, roll, record, at);
                }
                self.profiles.document.approved(dag, &self.tally, record, at);
            }
            Act::Reject(reject) => {
                let record = self.tally.rejection(dag, roll, (at, &key), &reject.proposal)?;
                self.tally.close(record, at);
            }
            Act::Opaque if !dag[at].is_critical_unknown() => {}
            act => {
                let need = |by: &Signer| self.need(dag, roll, at, by, act);
                let motion = match Motion::new(dag, roll, (at, &key), act, need) {
                    Ok(motion) => motion,
                    Err(denied) => {
                        let author = roll.signer(dag, &key, at, View::Past);
                        if author.is_some_and(
                            |by| matches!(need(&by), Ok(Need::Author(least)) if by.role >= least),
                        ) {
                            self.keep_what_narrows(dag, roll, at);
                        }
                        return Err(denied);
                    }
                };
                let passed = motion.ballot.passed();
                let voided = motion.author.role == Role::Admin
                    && (motion.need == Need::OneAdmin || roll.threshold(dag, at) == 1);
                self.tally.0.insert(at, motion);
                self.open.insert(at);
                if passed {
                    self.enact(dag, roll, at, at);
                } else if voided {
                    self.keep_what_narrows(dag, roll, at);
                }
            }
        }
        Ok(())
    }

    /// Whose signatures a record needs, if it is not about members, devices or the threshold.
    pub(crate) fn need(
        &self,
        dag: &Dag,
        roll: &Roll,
        at: Ix,
        by: &Signer,
        act: &Act,
    ) -> Result<Need, Denied> {
        const ALONE: Need = Need::Author(Role::Developer);
        let owns = |cvm: &CvmId| {
            let launch = self.tally.get(dag, &cvm.record(), at)?;
            match dag[launch.ballot.record].act() {
                Act::Launch(it) => Ok(it.role == CvmRole::Dev && launch.author.member == by.member),
                _ => Err(Denied::NoSuchThing),
            }
        };
        Ok(match act {
            // An older node closes only for a critical record that the threshold has signed.
            Act::EditProfile(_) if act.version() > 1 => Need::Threshold,
            Act::EditProfile(edit) if self.one_admin_suffices(dag, roll, at, by, edit) => {
                Need::OneAdmin
            }
            Act::DistrustImage(_) | Act::RemoveHost(_) => Need::OneAdmin,
            Act::SetSecret(set) if set.binding.profile.is_none() => ALONE,
            Act::Accept(_) => ALONE,
            Act::RemoveSecret(remove) => remove.profile.map_or(ALONE, |_| Need::OneAdmin),
            Act::Launch(launch) if launch.role == CvmRole::Dev => ALONE,
            Act::SetPower(set) if owns(&set.cvm)? => ALONE,
            Act::SetPower(_) if by.role != Role::Admin => return Err(Denied::NotTheOwner),
            Act::SetPower(set) if set.power != Power::Running => Need::OneAdmin,
            Act::Update(update) if owns(&update.cvm)? => ALONE,
            Act::Attach(attach) if owns(&attach.cvm)? => ALONE,
            Act::Share(share) if owns(&share.cvm)? => ALONE,
            Act::Retain(retain) if owns(&retain.cvm)? => ALONE,
            Act::Retain(_) => return Err(Denied::NotTheOwner),
            Act::Attach(_) | Act::Update(_) if by.role == Role::Admin => Need::Threshold,
            Act::Attach(_) | Act::Update(_) | Act::Share(_) => return Err(Denied::NotTheOwner),
            Act::AllowCvm(allow) => owns(&allow.cvm).map(|_| Need::Threshold)?,
            _ => Need::Threshold,
        })
    }

    fn one_admin_suffices(
        &self,
        dag: &Dag,
        roll: &Roll,
        at: Ix,
        by: &Signer,
        edit: &EditProfile,
    ) -> bool {
        // Reading the document's past is slow, and makes no difference to a lone admin.
        let moot = by.role == Role::Admin
            && roll.threshold(dag, at).max(roll.raised_since(dag, at, at)) == 1
            && roll.signer(dag, &roll.devices[&by.device].key, at, View::All) == Some(*by);
        !moot
            && edit
                .edits
                .iter()
                .all(|e| self.profiles.narrows(dag, &self.tally, at, edit.profile, e))
    }

    /// Gives effect to `record`, which has passed with the arrival of `at`.
    fn enact(&mut self, dag: &Dag, roll: &Roll, record: Ix, at: Ix) {
        self.open.remove(&record);
        let Self { tally, images, quotas, profiles, secrets, cvms, .. } = self;
        let id = dag[record].hash();
        let author = tally.0[&record].author.member;
        match dag[record].act() {
            Act::TrustImage(trust) => {
                let measurements = Some(trust.measurements.clone());
                images.entry(trust.image.clone()).or_default().set(
                    dag,
                    tally,
                    record,
                    measurements,
                );
            }
            Act::DistrustImage(it) => {
                images.entry(it.image.clone()).or_default().set(dag, tally, record, None)
            }
            Act::SetQuota(set) => {
                quotas.entry(set.member).or_default().set(dag, tally, record, set.cvms)
            }
            Act::CreateProfile(create) => {
                profiles.entry(ProfileId::of(id)).name = Some(create.name.clone());
                profiles.edit(
                    dag,
                    tally,
                    (record, at),
                    ProfileId::of(id),
                    create.edits.iter().enumerate(),
                );
            }
            Act::EditProfile(edit) => {
                profiles.edit(
                    dag,
                    tally,
                    (record, at),
                    edit.profile,
                    edit.edits.iter().enumerate(),
                );
            }
            Act::DeleteProfile(delete) => profiles.entry(delete.profile).deleted = true,
            Act::SetAccess(set) => {
                let access = profiles.entry(set.profile).access.entry(set.member).or_default();
                access.set(dag, tally, record, set.allowed);
            }
            Act::SetSecret(set) => {
                let slot = (holder(set.binding.profile, author), set.binding.name.clone());
                secrets.entry(slot).or_default().set(dag, tally, record, true);
            }
            Act::RemoveSecret(remove) => {
                let slot = (holder(remove.profile, author), remove.name.clone());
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
                    Power::Terminated => cvm.terminations.add(dag, roll, tally, record, &set.cvm),
                    Power::Running => cvm.terminations.add_start(record),
                    Power::Stopped => {}
                }
                cvm.power.set(dag, tally, record, set.power.max(Power::Stopped));
            }
            Act::Attach(attach) => {
                let cvm = cvms.entry(attach.cvm).or_default();
                for profile in &attach.profiles {
                    cvm.attached.entry(*profile).or_default().set(
                        dag,
                        tally,
                        record,
                        attach.attached,
                    );
                }
            }
            Act::Share(share) => {
                let shared =
                    cvms.entry(share.cvm).or_default().shared.entry(share.member).or_default();
                shared.set(dag, tally, record, share.shared);
            }
            Act::AllowCvm(allow) => {
                let cvm = cvms.entry(allow.cvm).or_default();
                cvm.allowances.entry(allow.rule.id.clone()).or_default().set(
                    dag,
                    tally,
                    record,
                    (),
                );
            }
            Act::SetStalenessLimit(set) => self.staleness_limit.set(dag, tally, record, set.limit),
            Act::SetIdleStop(set) => self.idle_stop.set(dag, tally, record, set.after),
            Act::SetTcbPolicy(set) => self.tcb.set(dag, tally, record, set.policy.clone()),
            Act::SetPccs(set) => self.pccs.set(dag, tally, record, set.url.clone()),
            Act::SetSandbox(set) => self.sandbox.set(dag, tally, record, set.recipe.clone()),
            Act::Update(update) => {
                cvms.entry(update.cvm).or_default().updates.set(dag, tally, record, ())
            }
            Act::Retain(retain) => {
                let cvm = cvms.entry(retain.cvm).or_default();
                cvm.retention.set(dag, tally, record, (retain.holds, retain.expires));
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

fn is_dev(dag: &Dag, cvm: &CvmId) -> bool {
    matches!(dag.place(&cvm.record()).map(|at| dag[at].act()), Some(Act::Launch(it)) if it.role == CvmRole::Dev)
}

/// Under what a secret is filed. A profile's id is hashed again, so that no record can reach a
/// member's own secrets by naming the member as if they were a profile.
pub(crate) fn holder(profile: Option<ProfileId>, member: MemberId) -> Hash {
    profile.map_or(member.record(), |profile| Hash::of(crate::Domain::Body, &profile.0))
}
