//! Starting, finding and removing the container, through runc.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Pid;
use umbra_store::files;

use crate::cgroup::Cgroups;
use crate::delegation::Delegated;
use crate::disk::Disk;
use crate::ids::IdRange;
use crate::rootfs::Stage;
use crate::{Doing, SandboxError, Spec, control, guests, oci, one_line, userns};

/// runc, with its state in a sandbox's folder.
#[derive(Debug, Clone)]
pub(crate) struct Runc {
    program: PathBuf,
    pub(crate) folder: PathBuf,
}

impl Runc {
    pub(crate) fn at(folder: &Path) -> Result<Self, SandboxError> {
        Ok(Self { program: crate::program("runc", "runc")?, folder: folder.to_owned() })
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--root").arg(self.folder.join("runc"));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // Under systemd, runc would hand the node's notification socket to the container.
        command.env_remove("NOTIFY_SOCKET").env_remove("LISTEN_FDS");
        command
    }

    /// The first process of the container, if it is running.
    pub(crate) fn running(&self) -> Option<Pid> {
        let container = containers(&self.folder).pop()?;
        let output =
            self.command().args(["state", &container]).stdout(Stdio::piped()).output().ok()?;
        let state: serde_json::Value = serde_json::from_slice(&output.stdout).ok()?;
        Pid::from_raw(
            state["pid"].as_i64().filter(|_| state["status"] == "running")?.try_into().ok()?,
        )
    }

    /// It changes the calling thread for good.
    pub(crate) fn launch(&self, container: &str, spec: &Spec) -> Result<Pid, SandboxError> {
        remove(&self.folder)?;
        let is_rootless = userns::is_rootless();
        let log = self.folder.join("runc.log");
        let ids = if is_rootless { IdRange::SUBORDINATE } else { IdRange::claim(&self.folder)? };
        let stage = Stage::make().map_err(SandboxError::Mount)?;
        let disk = Disk::prepare(spec)?;
        let delegated = is_rootless.then(Delegated::prepare).flatten();
        let cgroups = match &delegated {
            _ if !is_rootless => oci::Cgroups::All,
            Some(delegated) => oci::Cgroups::Within(delegated),
            None => oci::Cgroups::None,
        };
        let config = oci::config(spec, ids, &stage, cgroups, disk.folder_limit()).to_string();
        files::write(&self.folder.join("config.json"), config.as_bytes())?;
        files::remove(&log)?;
        guests::note_launch(&self.folder)?;
        stage.assemble(&spec.image, &disk, &control::folder(&self.folder), ids)?;
        // The container inherits runc's output, so runc is told to write its errors elsewhere.
        let mut run = self.command();
        run.arg("--log").arg(&log).args(["run", "--detach", "--no-new-keyring", "--bundle"]);
        let started =
            run.arg(&self.folder).arg(container).status().doing("start the sandbox")?.success();
        let pid = self.running().filter(|_| started).ok_or_else(|| {
            let mut said = Vec::new();
            let _ = File::open(&log).and_then(|log| log.take(2000).read_to_end(&mut said));
            if started { "its first process ended at once".into() } else { one_line(&said) }
        });
        let pid = pid.doing("start the sandbox")?;
        if !is_rootless || delegated.is_some() {
            self.cgroups(container).delegate(ids).doing("give the sandbox its cgroups")?;
        }
        Ok(pid)
    }

    fn cgroups(&self, container: &str) -> Cgroups {
        Cgroups::of(&self.folder.join("runc").join(container).join("state.json"))
    }

    fn delete(&self, container: &str) -> Result<(), SandboxError> {
        // Once it is killed, nothing is left that could freeze them again.
        let _ = self.command().args(["kill", container, "KILL"]).status();
        self.cgroups(container).thaw();
        let mut delete = self.command();
        let output = delete.args(["delete", "--force", container]).stderr(Stdio::piped()).output();
        let output = output.doing("stop the sandbox")?;
        output
            .status
            .success()
            .then_some(())
            .ok_or_else(|| one_line(&output.stderr))
            .doing("stop the sandbox")
    }
}

/// Ends every process of the sandbox in `folder`, and removes its cgroups. Its disk stays.
pub fn remove(folder: &Path) -> Result<(), SandboxError> {
    containers(folder).iter().try_for_each(|container| Runc::at(folder)?.delete(container))
}

fn containers(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder.join("runc")).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}
