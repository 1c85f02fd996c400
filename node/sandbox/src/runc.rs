//! Starting, finding and removing a container through runc.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use umbra_store::files;

use crate::cgroup::Cgroups;
use crate::failure::{Context, check_exit, one_line};
use crate::ids::IdRange;
use crate::{SandboxError, fuse, processes};

/// The folder, in a sandbox's, that has a folder for each of its rescue containers.
pub(crate) const RESCUES: &str = "rescue";
const PID_FILE: &str = "init.pid";
const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// runc, with its state in a sandbox's folder.
#[derive(Debug)]
pub(crate) struct Runc {
    program: PathBuf,
    folder: PathBuf,
}

impl Runc {
    pub(crate) fn at(folder: &Path) -> Result<Self, SandboxError> {
        Ok(Self { program: crate::program("runc", "runc")?, folder: folder.to_owned() })
    }

    pub(crate) fn command(&self) -> Command {
        self.configured(Command::new(&self.program))
    }

    /// runc, with the command's standard input and output moved to descriptors 3 and 4.
    pub(crate) fn command_with_fds_3_and_4(&self) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 </dev/null >/dev/null"#]).arg(&self.program);
        self.configured(shell)
    }

    fn configured(&self, mut command: Command) -> Command {
        command.arg("--root").arg(self.folder.join("runc"));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // Under systemd, runc would hand the node's notification socket to the container.
        command.env_remove("NOTIFY_SOCKET").env_remove("LISTEN_FDS");
        command
    }

    /// The first process of the container, if it is running.
    pub(crate) fn init_pid(&self) -> Option<Pid> {
        let container = containers(&self.folder).pop()?;
        let output =
            self.command().args(["state", &container]).stdout(Stdio::piped()).output().ok()?;
        let state: serde_json::Value = serde_json::from_slice(&output.stdout).ok()?;
        let pid = state["pid"]
            .as_i64()
            .filter(|_| state["status"] == "running" || state["status"] == "paused")?;
        Pid::from_raw(pid.try_into().ok()?)
    }

    /// The id that the container's first process had when it started. It may since have been reused.
    fn recorded_pid(&self) -> Option<Pid> {
        Pid::from_raw(fs::read_to_string(self.folder.join(PID_FILE)).ok()?.trim().parse().ok()?)
    }

    /// Starts the container that `config.json` describes, and returns its first process.
    pub(crate) fn run(&self, container: &str) -> Result<Pid, SandboxError> {
        let log = self.folder.join("runc.log");
        files::remove(&log)?;
        // The container inherits runc's standard error, so runc logs its own errors to a file.
        let mut run = self.command();
        run.arg("--log").arg(&log).args(["run", "--detach", "--no-new-keyring"]);
        run.arg("--pid-file").arg(self.folder.join(PID_FILE)).arg("--bundle");
        let started =
            run.arg(&self.folder).arg(container).status().context("start the sandbox")?.success();
        let pid = self
            .recorded_pid()
            .filter(|pid| started && !processes::is_zombie(*pid))
            .ok_or_else(|| {
                let mut message = Vec::new();
                let _ = File::open(&log).and_then(|log| log.take(2000).read_to_end(&mut message));
                if started { "its first process ended at once".into() } else { one_line(&message) }
            });
        pid.context("start the sandbox")
    }

    /// Runs a command such as `pause` on the container, and returns whether it succeeded.
    pub(crate) fn apply(&self, command: &str, container: &str) -> bool {
        self.command().args([command, container]).status().is_ok_and(|status| status.success())
    }

    pub(crate) fn cgroups(&self, container: &str) -> Cgroups {
        Cgroups::of(&self.folder.join("runc").join(container).join("state.json"))
    }

    fn delete(&self, container: &str) -> Result<(), SandboxError> {
        let init = self.recorded_pid().and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        // Kill before thawing, so that no process can freeze the cgroups again.
        let _ = self.command().args(["kill", container, "KILL"]).status();
        self.cgroups(container).thaw();
        // If the first process is still there, `runc delete` sleeps for a tenth of a second.
        if let Some(init) = init {
            let _ = poll(&mut [PollFd::new(&init, PollFlags::IN)], Some(&EXIT_TIMEOUT));
        }
        let delete = || {
            let mut delete = self.command();
            delete.args(["delete", "--force", container]).stderr(Stdio::piped());
            delete.output().and_then(check_exit).context("stop the sandbox")
        };
        // A user's rootless sandboxes share their ids, so aborting is the last resort.
        delete().or_else(|_| {
            fuse::abort_connections(IdRange::of(self.sandbox_folder())?);
            delete()
        })
    }

    /// A rescue container's folder is inside its sandbox's.
    fn sandbox_folder(&self) -> &Path {
        let rescues = self.folder.parent().filter(|it| it.ends_with(RESCUES));
        rescues.and_then(Path::parent).unwrap_or(&self.folder)
    }
}

/// Kills every process of the sandbox in `folder`, and removes its cgroups. The disk is kept.
pub fn remove(folder: &Path) -> Result<(), SandboxError> {
    let rescues = fs::read_dir(folder.join(RESCUES)).into_iter().flatten().flatten();
    rescues.map(|entry| entry.path()).try_for_each(|rescue| remove(&rescue))?;
    containers(folder).iter().try_for_each(|container| Runc::at(folder)?.delete(container))
}

fn containers(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder.join("runc")).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}
