//! The CVMs of `run --copy-back`, whose disks are kept until their work has been collected.
//!
//! The ledger says that a disk is kept, so that hosts and other devices keep it too. The device that
//! sent the folder also has its baseline, which `cvm collect` needs.

use std::cmp::Reverse;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use umbra_device::Device;
use umbra_ledger::act::{Power, Retain, Retained, SetPower};
use umbra_ledger::{Cvm, Time};
use umbra_store::{files, now};
use umbra_transfer::{Baseline, Received};

use super::launch::check_quota;
use super::run::WORK;
use crate::context::Session;
use crate::copy::{self, IncludeArgs};
use crate::output::{self, clock, counted};
use crate::remote::Remote;
use crate::{exit, input};

/// How long a CVM that is past its time to live runs when it is started again.
const REVIVAL: Duration = Duration::from_secs(3600);
/// How many of a member's CVMs are kept for nothing but their ignored files.
const MAX_KEPT_FOR_IGNORED: usize = 5;

fn folder(device: &Device, cvm: &Cvm) -> PathBuf {
    device.folder().join("runs").join(cvm.id.to_string())
}

fn baseline_path(device: &Device, cvm: &Cvm) -> PathBuf {
    folder(device, cvm).join("baseline")
}

/// A command holds this lock while it uses the CVM, and deletes the file when it has stopped the CVM.
fn lock_path(device: &Device, cvm: &Cvm) -> PathBuf {
    folder(device, cvm).join("in-use")
}

/// Whether a command on this device is using the CVM. `Some(false)` means that it was killed.
fn is_in_use(device: &Device, cvm: &Cvm) -> Option<bool> {
    File::open(lock_path(device, cvm)).ok().map(|lock| lock.try_lock_shared().is_err())
}

/// Marks the CVM as in use, until the file is dropped.
fn claim(device: &Device, cvm: &Cvm) -> Result<File> {
    if is_in_use(device, cvm) == Some(true) {
        bail!("another command is using {}", cvm.name);
    }
    files::create_folder(&folder(device, cvm))?;
    Ok(files::lock(&lock_path(device, cvm))?)
}

/// Deletes what this device has kept for a CVM that is gone.
pub(super) fn forget(device: &Device, cvm: &Cvm) -> Result<()> {
    Ok(files::remove(&folder(device, cvm))?)
}

/// A CVM with work that no command is bringing back.
pub(super) struct Uncollected {
    pub(super) cvm: String,
    /// The folder that was sent, if this device sent it.
    pub(super) folder: Option<PathBuf>,
    pub(super) until: Time,
    pub(super) command: String,
}

impl Session<'_> {
    fn own_throwaways(&self) -> Vec<Cvm> {
        let me = self.device.member().ok().map(|me| me.id);
        let team = self.team();
        team.live_cvms()
            .filter(|cvm| Some(cvm.owner) == me && cvm.expires.is_some())
            .cloned()
            .collect()
    }

    pub(super) fn uncollected(&self) -> Vec<Uncollected> {
        let describe = |cvm: &Cvm| {
            let baseline = Baseline::load(&baseline_path(&self.device, cvm)).ok().flatten();
            let command = match baseline {
                Some(_) => format!("umbra cvm collect {}", cvm.name),
                None => format!("umbra cp {}:{WORK} DIR", cvm.name),
            };
            let folder = baseline.map(|it| it.folder().to_owned());
            Uncollected {
                cvm: cvm.name.to_string(),
                folder,
                until: cvm.deletion_time().unwrap_or(0),
                command,
            }
        };
        let is_waiting = |cvm: &&Cvm| {
            let is_elsewhere = || !folder(&self.device, cvm).exists() && cvm.is_due(now());
            cvm.retained == Some(Retained::Work)
                && !cvm.is_over(now())
                && !is_in_use(&self.device, cvm).unwrap_or_else(is_elsewhere)
        };
        self.own_throwaways().iter().filter(is_waiting).map(describe).collect()
    }

    /// Stops the CVMs that a killed `run` has left, and deletes those whose time has come.
    pub(super) async fn clear_away_runs(&mut self) -> Result<()> {
        let mut kept_for_ignored = 0;
        for cvm in self.own_throwaways().iter().sorted_by_key(|cvm| Reverse(cvm.expires)) {
            let in_use = is_in_use(&self.device, cvm);
            kept_for_ignored += usize::from(cvm.retained == Some(Retained::IgnoredFiles));
            let is_surplus = cvm.retained == Some(Retained::IgnoredFiles)
                && kept_for_ignored > MAX_KEPT_FOR_IGNORED;
            if in_use == Some(true) {
                continue;
            } else if cvm.is_over(now()) || (is_surplus && cvm.power == Power::Stopped) {
                self.terminate(cvm).await?;
            } else if cvm.power == Power::Running
                && (cvm.has_expired(now()) || in_use == Some(false))
            {
                self.stop_retained(cvm).await?;
            }
        }
        Ok(())
    }

    fn retain(&self, cvm: &Cvm, holds: Retained, expires: Time) -> Result<()> {
        self.sign(|_| Ok(Some(Retain { cvm: cvm.id, holds, expires }.into()))).map(drop)
    }

    async fn stop_retained(&mut self, cvm: &Cvm) -> Result<()> {
        self.power_off(cvm, Power::Stopped).await?;
        Ok(files::remove(&lock_path(&self.device, cvm))?)
    }

    /// Makes a retained CVM fit to be started: within its owner's quota, and with time to live.
    pub(super) fn prepare_revival(&self, cvm: &Cvm) -> Result<()> {
        let me = self.device.member()?;
        let Some(holds) = cvm.retained.filter(|_| cvm.owner == me.id) else { return Ok(()) };
        if !cvm.takes_quota() {
            check_quota(&self.team(), &me)?;
        }
        let expires = input::from_now(REVIVAL);
        if cvm.expires < Some(expires) { self.retain(cvm, holds, expires) } else { Ok(()) }
    }
}

/// A retained CVM that this command is using. It has to be stopped or deleted afterwards.
pub(super) struct Claim {
    _lock: File,
}

impl<'a> Remote<'a> {
    /// From now on, the CVM's disk outlasts its time to live and this command.
    pub(super) async fn retain_work(&mut self, baseline: &Baseline) -> Result<Claim> {
        let Self { session, cvm, .. } = self;
        let lock = claim(&session.device, cvm)?;
        baseline.save(&baseline_path(&session.device, cvm))?;
        session.retain(cvm, Retained::Work, cvm.expires.unwrap_or(0))?;
        session.send(None).await.map(|_| Claim { _lock: lock })
    }

    /// Starts a retained CVM, unless it is running.
    pub(super) async fn revive(session: Session<'a>, cvm: Cvm) -> Result<(Self, Claim)> {
        let lock = claim(&session.device, &cvm)?;
        let mut remote = Self { session, cvm, workspace: None };
        remote.resume().await.map(|()| (remote, Claim { _lock: lock }))
    }

    pub(super) async fn resume(&mut self) -> Result<()> {
        self.refresh();
        if self.cvm.power == Power::Running && self.cvm.has_expired(now()) {
            // Its node may be in the middle of ending.
            self.session.power_off(&self.cvm, Power::Stopped).await?;
            self.refresh();
        }
        let Self { session, cvm, .. } = self;
        session.check_startable(cvm)?;
        session.prepare_revival(cvm)?;
        let power = Power::Running;
        let record = session
            .sign(|_| Ok((cvm.power != power).then(|| SetPower { cvm: cvm.id, power }.into())))?;
        session.start(&cvm.id).await?;
        session.send(record).await?;
        self.refresh();
        Ok(())
    }

    fn refresh(&mut self) {
        self.cvm = self.session.team().cvms.get(&self.cvm.id).unwrap_or(&self.cvm).clone();
    }

    /// Stops the CVM, and keeps its disk.
    pub(super) async fn put_away(&mut self, claim: Claim) -> Result<()> {
        self.refresh();
        self.session.stop_retained(&self.cvm).await.inspect(|()| drop(claim))
    }

    /// The same, and says how to get its work.
    pub(super) async fn keep_uncollected(&mut self, claim: Claim) -> Result<()> {
        let stopped = self.put_away(claim).await;
        let name = &self.cvm.name;
        let until = clock(self.cvm.deletion_time().unwrap_or(0));
        output::note(format_args!(
            "{name} is stopped, and kept until {until}. `umbra cvm collect {name}` brings its work back, and `umbra cvm terminate {name}` gives that up."
        ));
        stopped
    }

    /// Says what has been `received`, and deletes the CVM unless it has more.
    pub(super) async fn conclude(&mut self, claim: Claim, received: &Received) -> Result<()> {
        let name = self.cvm.name.clone();
        let files = received.added.len()
            + received.replaced.len()
            + received.deleted.len()
            + received.conflicts.len();
        output::note(format_args!("Brought back changes to {}.", counted(files, "file")));
        let fetch = format!("For 7 days, `umbra cp {name}:{WORK}/PATH DIR` fetches them.");
        copy::tell_of_received(received, received.has_left_ignored_files.then_some(&fetch));
        if received.has_left_work {
            self.put_away(claim).await?;
            let why = format!(
                "not all of the work could be copied, so {name} is stopped and kept; `umbra cvm start {name}` lets you look"
            );
            Err(exit::with(exit::FAILED, why))
        } else if received.has_left_ignored_files {
            self.session.retain(&self.cvm, Retained::IgnoredFiles, now())?;
            self.put_away(claim).await
        } else {
            self.session.terminate(&self.cvm).await
        }
    }
}

/// `cvm collect`.
pub(super) async fn collect(
    session: Session<'_>,
    name: &str,
    folder: Option<PathBuf>,
    include: IncludeArgs,
) -> Result<()> {
    let cvm = session.dev_cvm(Some(name))?;
    let Some(baseline) = Baseline::load(&baseline_path(&session.device, &cvm))? else {
        bail!(
            "{name} is not from a `run --copy-back` on this device; `umbra cp {name}:PATH DIR` gets its files"
        );
    };
    let baseline = match folder {
        Some(folder) => baseline.moved_to(&folder)?,
        None => baseline,
    };
    ensure!(
        baseline.folder().is_dir(),
        "there is no folder {}; if it has moved, give its new place after the CVM's name",
        baseline.folder().display()
    );
    let include = include.after(baseline.included())?;
    let (mut remote, claim) = Remote::revive(session, cvm).await?;
    let received = match remote.copy_back(baseline, include).await {
        Ok(received) => received,
        Err(error) => return remote.keep_uncollected(claim).await.and(Err(error)),
    };
    remote.conclude(claim, &received).await?;
    if remote.session.context.json {
        output::json(&serde_json::Value::from_iter(copy::json_of_received(&received)));
    }
    Ok(())
}
