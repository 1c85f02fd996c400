//! Tasks: a copy of a checkout in a sandbox, a command that works on it, and a branch that comes back.
//!
//! The device that starts a task keeps its record, in `tasks/NAME/` in the team's folder. What the command
//! is doing is known only to the sandbox, where `inside/task.sh` runs it.

mod command;
mod create;
mod status;
mod work;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;

pub use command::{Connection, resume_interrupted};
pub use create::{Place, Plan, create, fork, free_name};
use serde::{Deserialize, Serialize};
pub(crate) use status::refresh_over;
pub use status::{State, Status, refresh};
use umbra_ledger::{Cvm, CvmId, Time, cbor};
use umbra_rules::Name;
use umbra_store::files;
use umbra_transfer::TaskCheckout;

use crate::catalog::Agent;
use crate::sandbox::Sandbox;
use crate::{Client, Error, Result};

/// How the names of a task's session, and of a CVM of its own, begin.
pub const PREFIX: &str = "task-";
const SCRIPT: &str = "/run/umbra/task.sh";
const RECORD: &str = "task";
const HEADER: &[u8] = b"umbra-task-1\n";

/// A task, as this device has recorded it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    /// Its name, which is unique on this device.
    pub name: Name,
    /// The branch on which it works, without `refs/heads/`.
    pub branch: String,
    /// Whether its CVM exists only for this task.
    pub has_own_cvm: bool,
    /// The command with which it was last started. It is empty for a task that has never been.
    pub command: Vec<OsString>,
    /// When that was.
    pub started: Time,
    /// Its checkout.
    pub checkout: TaskCheckout,
    /// Whether its commands run in its checkout's dev container.
    #[serde(default)]
    pub has_devcontainer: bool,
    cvm: CvmId,
    /// The folder in the checkout in which the command starts.
    subfolder: OsString,
    /// Whether the user has stopped it, or has not started it yet. It is then not resumed by itself.
    is_stopped: bool,
}

fn folder(client: &Client, name: &Name) -> PathBuf {
    client.folder().join("tasks").join(name.as_str())
}

/// Keeps other processes from creating, changing or dropping the task `name`.
fn lock(client: &Client, name: &Name) -> Result<File> {
    let locks = client.folder().join("tasks/.locks");
    files::create_folder(&locks)?;
    Ok(files::lock(&locks.join(name.as_str()))?)
}

/// Whether `cvm` is the own CVM of one of this device's tasks.
pub fn owns(client: &Client, cvm: &Cvm) -> bool {
    let name = cvm.name.as_str().strip_prefix(PREFIX).and_then(|name| name.parse().ok());
    let task = name.and_then(|name| Task::load(client, &name).ok().flatten());
    task.is_some_and(|task| task.has_own_cvm && task.cvm == cvm.id)
}

impl Task {
    /// The task called `name`, unless there is none or its CVM has been deleted.
    pub fn load(client: &Client, name: &Name) -> Result<Option<Self>> {
        let path = folder(client, name).join(RECORD);
        let Some(bytes) = files::read(&path)? else { return Ok(None) };
        let task = bytes.strip_prefix(HEADER).and_then(|body| cbor::decode::<Self>(body).ok());
        let task = task.ok_or(Error::TaskRecord(path))?;
        let is_deleted = |cvm: &Cvm| {
            cvm.is_deletable(client.now())
                || (cvm.power == umbra_ledger::act::Power::Terminated && cvm.termination.is_none())
        };
        let team = client.team();
        let is_gone = match team.cvms.get(&task.cvm) {
            Some(cvm) => is_deleted(cvm),
            // Unless a checkpoint has dropped the CVM, its launch is only void, or yet to arrive.
            None => {
                team.checkpoints.time.is_some()
                    && client.ledger()?.get(&task.cvm.record()).is_none()
            }
        };
        Ok(Some(task).filter(|_| !is_gone))
    }

    /// Like [`Self::load`], with an error if there is none.
    pub fn find(client: &Client, name: &Name) -> Result<Self> {
        let known = || Self::all(client).into_iter().map(|task| task.name);
        Self::load(client, name)?.ok_or_else(|| Error::not_found("task", name.as_str(), known()))
    }

    /// Every task whose record can be read, sorted by name.
    pub fn all(client: &Client) -> Vec<Self> {
        let folders = fs::read_dir(client.folder().join("tasks")).into_iter().flatten().flatten();
        let names = folders.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut all = Vec::from_iter(names.filter_map(|name| Self::load(client, &name).ok()?));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    fn save(&self, client: &Client) -> Result<()> {
        let folder = folder(client, &self.name);
        files::create_folder(&folder)?;
        Ok(files::write(&folder.join(RECORD), &[HEADER, &cbor::encode(self)].concat())?)
    }

    /// Changes the record as it is now, which another process may have changed since it was loaded.
    fn change(&mut self, client: &Client, change: impl FnOnce(&mut Self)) -> Result<()> {
        let _lock = lock(client, &self.name)?;
        *self = Self::find(client, &self.name)?;
        change(self);
        self.save(client)
    }

    /// Chooses whether its later commands run in its checkout's dev container.
    pub fn use_devcontainer(&mut self, client: &Client, is_used: bool) -> Result<()> {
        self.change(client, |task| task.has_devcontainer = is_used)
    }

    /// The name of its session.
    pub fn session(&self) -> Result<Name> {
        Ok(format!("{PREFIX}{}", self.name).parse()?)
    }

    /// The agent that it runs, if it was started by an agent's own command.
    pub fn agent(&self) -> Option<&str> {
        Agent::in_command(&self.command)
    }

    /// Its CVM.
    pub fn cvm(&self, client: &Client) -> Result<Cvm> {
        client
            .team()
            .cvms
            .get(&self.cvm)
            .cloned()
            .ok_or_else(|| Error::TaskCvmGone(self.name.clone()))
    }

    /// Its sandbox, with commands starting in its checkout.
    pub fn sandbox(&self, client: &Client) -> Result<Sandbox> {
        let mut sandbox = Sandbox::new(client, self.cvm(client)?);
        sandbox.workspace = Some(self.checkout.remote().into());
        Ok(sandbox)
    }

    /// The command line that runs `verb` of the sandbox's script on this task.
    pub fn script(&self, verb: &str) -> Vec<OsString> {
        [SCRIPT, verb, self.name.as_str()].map(OsString::from).to_vec()
    }
}
