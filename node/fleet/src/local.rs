//! The `local` provider: a CVM is a process on this machine, with a home of its own.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::time::{Instant, sleep};
use umbra_ledger::Ticket;
use umbra_store::{AtPath, NodeFolder, Running, files};

use crate::FleetError;

const POLL: Duration = Duration::from_millis(5);
const START: Duration = Duration::from_secs(60);
const STOP: Duration = Duration::from_secs(15);
/// A log that is larger than this when its node starts is set aside.
const MAX_LOG: u64 = 8 << 20;

/// One local CVM.
#[derive(Debug, Clone)]
pub struct Local {
    home: PathBuf,
    node: NodeFolder,
}

impl Local {
    /// The CVM whose home is `home`.
    pub fn at(home: PathBuf) -> Self {
        Self { node: NodeFolder::in_home(&home), home }
    }

    /// Its node, if that is running.
    pub fn running(&self) -> Option<Running> {
        self.node.running()
    }

    /// Whether its node has ended without being stopped.
    pub fn has_crashed(&self) -> bool {
        self.node.has_crashed()
    }

    /// The file to which its node logs.
    pub fn log(&self) -> PathBuf {
        self.home.join("node.log")
    }

    /// Starts its node with these options of `node run`, unless it is running, and waits until it listens.
    pub async fn start(
        &self,
        ticket: &Ticket,
        cache: &Path,
        options: &[&str],
    ) -> Result<Running, FleetError> {
        let _alone = self.lock()?;
        let mut child = match self.running() {
            Some(_) => None,
            None => Some(self.spawn(ticket, cache, options)?),
        };
        let deadline = Instant::now() + START;
        while Instant::now() < deadline {
            if let Some(status) = child.as_mut().and_then(|child| child.try_wait().transpose()) {
                let log = String::from_utf8_lossy(&files::read(&self.log())?.unwrap_or_default())
                    .into_owned();
                let said = log.lines().rev().find_map(|line| line.strip_prefix("error: "));
                let status = status.at(&self.home)?;
                return Err(FleetError::Start(
                    said.map_or(format!("it ended with {status}"), Into::into),
                ));
            }
            let is_ours = |running: &Running| {
                child.as_ref().is_none_or(|child| child.id() == Some(running.pid))
            };
            match self.running().filter(|running| is_ours(running) && !running.addresses.is_empty())
            {
                Some(running) => return Ok(running),
                None => sleep(POLL).await,
            }
        }
        Err(FleetError::Start(format!(
            "it is not listening after a minute; see {}",
            self.log().display()
        )))
    }

    fn lock(&self) -> Result<std::fs::File, FleetError> {
        files::create_folder(self.node.path())?;
        Ok(files::lock(&self.node.path().join("provider.lock"))?)
    }

    fn spawn(
        &self,
        ticket: &Ticket,
        cache: &Path,
        options: &[&str],
    ) -> Result<tokio::process::Child, FleetError> {
        let (ticket_file, log) = (self.home.join("ticket"), self.log());
        files::write(&ticket_file, ticket.encode().as_bytes())?;
        if log.metadata().is_ok_and(|log| log.len() > MAX_LOG) {
            std::fs::rename(&log, log.with_extension("log.old")).at(&log)?;
        }
        let program = std::env::current_exe().at(Path::new("umbra"))?;
        let mut command = Command::new(&program);
        command
            .args(["node", "run", "--detach", "--ticket-file"])
            .arg(&ticket_file)
            .args(options)
            .env("UMBRA_HOME", &self.home)
            .env("UMBRA_CACHE", cache)
            .env_remove("UMBRA_TOKEN")
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(files::open(&log)?);
        Ok(command.spawn().at(&program)?)
    }

    /// Ends its node and its sandbox, also one that a crashed node left behind. Its disk stays.
    pub async fn stop(&self) -> Result<(), FleetError> {
        let _alone = self.lock()?;
        for signal in [Signal::TERM, Signal::KILL] {
            // The lock shows that the process is still the node, and not a later one with its id.
            let Some(pid) = self.running().and_then(|running| Pid::from_raw(running.pid as i32))
            else {
                break;
            };
            let deadline = Instant::now() + STOP;
            if kill_process(pid, signal) == Err(rustix::io::Errno::PERM) {
                return Err(umbra_sandbox::SandboxError::NotOurs.into());
            }
            while (self.running().is_some() || is_alive(pid)) && Instant::now() < deadline {
                sleep(POLL).await;
            }
        }
        if let Some(running) = self.running() {
            return Err(FleetError::Stuck(running.pid));
        }
        umbra_sandbox::remove(&self.node.sandbox())?;
        Ok(self.node.note_stopped()?)
    }

    /// Gives the system a moment to take ended processes off its list. Not every init does so.
    pub async fn await_reaping(pids: &[u32]) {
        let deadline = Instant::now() + Duration::from_secs(2);
        while pids.iter().any(|pid| Path::new(&format!("/proc/{pid}")).exists())
            && Instant::now() < deadline
        {
            sleep(POLL).await;
        }
    }

    /// Stops it, and deletes its sandbox's disk.
    pub async fn erase(&self) -> Result<(), FleetError> {
        self.stop().await?;
        Ok(umbra_sandbox::erase(&self.node.sandbox())?)
    }

    /// Stops it, and deletes its keys and its disk.
    pub async fn delete(&self) -> Result<(), FleetError> {
        self.erase().await?;
        Ok(files::remove(&self.home)?)
    }
}

/// Whether a process is still running, and not only waiting for its parent to notice its end.
fn is_alive(pid: Pid) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero()));
    status.is_ok_and(|status| !status.contains("\nState:\tZ"))
}
