//! Temporary CVMs whose disks are kept until their work has been copied back.
//!
//! The ledger records that a disk is retained, so that hosts and other devices keep it too. The device
//! that sent the folder also stores a baseline: what it sent, against which changes are found.

use std::cmp::Reverse;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use itertools::Itertools;
use umbra_ledger::act::{Power, Retain, Retained};
use umbra_ledger::{Cvm, Time};
use umbra_store::files;
use umbra_transfer::{Baseline, Received};

use super::launch::check_quota;
use super::lifecycle::power_off;
use super::{discard, start};
use crate::sandbox::Sandbox;
use crate::{Client, Error, Result};

/// How long a CVM that is past its time to live runs when it is started again.
const EXTENSION: Duration = Duration::from_secs(3600);
/// How many of a member's CVMs are kept only for the files that git ignores.
const MAX_KEPT_FOR_IGNORED: usize = 5;
const BASELINE: &str = "baseline";

fn folder(client: &Client, cvm: &Cvm) -> PathBuf {
    client.folder().join("runs").join(cvm.id.to_string())
}

/// A process locks this file while it uses the CVM, and deletes it once it has stopped the CVM.
fn lock_path(client: &Client, cvm: &Cvm) -> PathBuf {
    folder(client, cvm).join("in-use")
}

/// Whether a process on this device is using the CVM. `Some(false)` means that one was, and was killed.
fn is_in_use(client: &Client, cvm: &Cvm) -> Option<bool> {
    File::open(lock_path(client, cvm)).ok().map(|lock| lock.try_lock_shared().is_err())
}

/// Deletes this device's files for a CVM that is gone.
pub(super) fn forget(client: &Client, cvm: &Cvm) -> Result<()> {
    Ok(files::remove(&folder(client, cvm))?)
}

/// What this device sent to `cvm`, if it was the one that sent a folder.
pub fn baseline(client: &Client, cvm: &Cvm) -> Result<Option<Baseline>> {
    Ok(Baseline::load(&folder(client, cvm).join(BASELINE))?)
}

/// The folder of that baseline. This is much quicker than loading all of it.
pub fn sent_folder(client: &Client, cvm: &Cvm) -> Option<PathBuf> {
    Baseline::load_folder(&folder(client, cvm).join(BASELINE)).ok().flatten()
}

fn own_temporary_cvms(client: &Client) -> Vec<Cvm> {
    let me = client.member().ok().map(|me| me.id);
    client
        .team()
        .live_cvms()
        .filter(|cvm| Some(cvm.owner) == me && cvm.expires.is_some())
        .cloned()
        .collect()
}

/// The member's CVMs that hold work which no process is copying back.
pub fn uncollected(client: &Client) -> Vec<Cvm> {
    let now = client.now();
    let is_waiting = |cvm: &Cvm| {
        let is_another_devices = || !folder(client, cvm).exists() && cvm.should_be_reachable(now);
        cvm.retained == Some(Retained::Work)
            && !cvm.is_deletable(now)
            && !is_in_use(client, cvm).unwrap_or_else(is_another_devices)
    };
    own_temporary_cvms(client).into_iter().filter(is_waiting).collect()
}

/// Stops the temporary CVMs that killed processes have left running, and deletes those whose time is up.
pub(super) async fn clean_up(client: &Client) -> Result<()> {
    let mut kept_for_ignored = 0;
    for cvm in own_temporary_cvms(client).iter().sorted_by_key(|cvm| Reverse(cvm.expires)) {
        let in_use = is_in_use(client, cvm);
        let has_only_ignored = cvm.retained == Some(Retained::IgnoredFiles);
        kept_for_ignored += usize::from(has_only_ignored);
        let is_surplus = has_only_ignored && kept_for_ignored > MAX_KEPT_FOR_IGNORED;
        if in_use == Some(true) {
            continue;
        } else if cvm.is_deletable(client.now()) || (is_surplus && cvm.power == Power::Stopped) {
            discard(client, cvm).await?;
        } else if cvm.power == Power::Running
            && (cvm.has_expired(client.now()) || in_use == Some(false))
        {
            stop(client, cvm).await?;
        }
    }
    Ok(())
}

fn retain(client: &Client, cvm: &Cvm, holds: Retained, expires: Time) -> Result<()> {
    client.sign(Retain { cvm: cvm.id, holds, expires }).map(drop)
}

async fn stop(client: &Client, cvm: &Cvm) -> Result<()> {
    power_off(client, cvm, Power::Stopped).await?;
    Ok(files::remove(&lock_path(client, cvm))?)
}

/// Before the member starts a throwaway CVM of theirs, checks their quota. A retained one gets an hour
/// to live.
pub(super) fn extend(client: &Client, cvm: &Cvm) -> Result<()> {
    let me = client.member()?;
    if cvm.owner != me.id || cvm.expires.is_none() {
        return Ok(());
    } else if !cvm.counts_toward_quota() {
        check_quota(&client.team(), &me)?;
    }
    let Some(holds) = cvm.retained else { return Ok(()) };
    let expires = client.time_in(EXTENSION);
    if cvm.expires < Some(expires) { retain(client, cvm, holds, expires) } else { Ok(()) }
}

/// This process's exclusive use of a retained CVM. End it with [`Claim::stop`] or [`Claim::finish`].
pub struct Claim {
    sandbox: Sandbox,
    _lock: File,
}

impl Claim {
    fn new(sandbox: &Sandbox) -> Result<Self> {
        let client = sandbox.client();
        let cvm = &sandbox.cvm();
        if is_in_use(client, cvm) == Some(true) {
            return Err(Error::InUse(cvm.name.clone()));
        }
        files::create_folder(&folder(client, cvm))?;
        Ok(Self { sandbox: sandbox.clone(), _lock: files::lock(&lock_path(client, cvm))? })
    }

    /// Retains a running CVM: from now on, its disk outlasts both its time to live and this process.
    pub async fn retain(sandbox: &Sandbox, baseline: &Baseline) -> Result<Self> {
        let claim = Self::new(sandbox)?;
        let client = sandbox.client();
        let cvm = &sandbox.cvm();
        baseline.save(&folder(client, cvm).join(BASELINE))?;
        retain(client, cvm, Retained::Work, cvm.expires.unwrap_or(0))?;
        client.send(None).await.map(|_| claim)
    }

    /// Claims a CVM that was retained earlier, and starts it unless it is running.
    pub async fn revive(sandbox: &Sandbox) -> Result<Self> {
        let claim = Self::new(sandbox)?;
        claim.resume().await.map(|()| claim)
    }

    /// Makes sure that the CVM is running, with an hour to live.
    pub async fn resume(&self) -> Result<()> {
        let client = self.sandbox.client();
        let cvm = self.sandbox.cvm();
        if cvm.power == Power::Running && cvm.has_expired(client.now()) {
            // Its node may be in the middle of shutting down.
            power_off(client, &cvm, Power::Stopped).await?;
        }
        start(client, &self.sandbox.cvm(), &[]).await.map(drop)
    }

    /// Stops the CVM, and keeps its disk.
    pub async fn stop(self) -> Result<()> {
        stop(self.sandbox.client(), &self.sandbox.cvm()).await
    }

    /// After a copy back, leaves the CVM running until its time to live is over.
    pub async fn release(self) -> Result<()> {
        let client = self.sandbox.client();
        let cvm = &self.sandbox.cvm();
        retain(client, cvm, Retained::IgnoredFiles, cvm.expires.unwrap_or(0))?;
        files::remove(&lock_path(client, cvm))?;
        client.send(None).await.map(drop)
    }

    /// After a copy back, deletes the CVM, or only stops it if some files were left there.
    pub async fn finish(self, received: &Received) -> Result<()> {
        let client = self.sandbox.client();
        let cvm = &self.sandbox.cvm();
        if received.has_uncopied_work {
            self.stop().await
        } else if received.has_uncopied_ignored {
            retain(client, cvm, Retained::IgnoredFiles, client.now())?;
            self.stop().await
        } else {
            discard(client, cvm).await
        }
    }
}
