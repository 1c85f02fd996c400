//! The supervisor: a process beside a local node, which starts the node again if it crashes.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::time::{Instant, sleep};
use umbra_ledger::Ticket;
use umbra_store::{AtPath, files};

use crate::event::Event;
use crate::{FleetError, Local};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A crash after this much running starts again from the shortest backoff.
const BACKOFF_RESET: Duration = Duration::from_secs(120);

impl Local {
    /// The supervisor locks this file, and writes its process id there.
    fn supervisor_file(&self) -> PathBuf {
        self.home().join("supervisor")
    }

    fn crash_file(&self) -> PathBuf {
        self.home().join("last-crash")
    }

    /// The process id of the CVM's supervisor, if it has one.
    pub fn supervisor(&self) -> Option<u32> {
        let path = self.supervisor_file();
        let is_locked = std::fs::File::open(&path).ok()?.try_lock_shared().is_err();
        std::fs::read_to_string(path).ok()?.parse().ok().filter(|_| is_locked)
    }

    /// When the supervisor last found that the node had crashed.
    pub fn last_crash(&self) -> Option<SystemTime> {
        self.crash_file().metadata().ok()?.modified().ok()
    }

    pub(crate) fn spawn_supervisor(&self, program: &Path, cache: &Path) -> Result<(), FleetError> {
        if self.supervisor().is_none() {
            let mut command = Command::new(program);
            command
                .args(["node", "supervise"])
                .env("UMBRA_HOME", self.home())
                .env("UMBRA_CACHE", cache);
            command.env_remove("UMBRA_TOKEN").current_dir("/");
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            command.spawn().at(program)?;
        }
        Ok(())
    }

    pub(crate) fn end_supervisor(&self) {
        if let Some(pid) = self.supervisor().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// Runs until the node has ended without crashing, or at once if it has a supervisor already.
    pub async fn supervise(&self, program: &Path, cache: &Path) -> Result<(), FleetError> {
        let path = self.supervisor_file();
        let mut lock = files::open(&path)?;
        // `Self::supervisor` takes the lock for a moment to test it.
        while lock.try_lock().is_err() {
            if self.supervisor().is_some() {
                return Ok(());
            }
            sleep(crate::event::POLL_INTERVAL).await;
        }
        lock.set_len(0).and_then(|()| write!(lock, "{}", std::process::id())).at(&path)?;
        let mut backoff = FIRST_BACKOFF;
        loop {
            let started = Instant::now();
            while let Some(pid) = self.running().and_then(|it| Pid::from_raw(it.pid as i32)) {
                Event::exit_of(pid).wait().await;
            }
            if !self.has_crashed() {
                return Ok(());
            }
            let _ = files::write(&self.crash_file(), b"");
            backoff = if started.elapsed() > BACKOFF_RESET { FIRST_BACKOFF } else { backoff };
            sleep(backoff).await;
            backoff = (2 * backoff).min(MAX_BACKOFF);
            if self.has_crashed() {
                let text = std::fs::read_to_string(self.ticket_file()).at(self.home())?;
                let ticket: Ticket = text.parse().at(self.home())?;
                // The node's log has the reason for a failure.
                let _ = self.start(Self::node_command(program, cache), &ticket).await;
            }
        }
    }
}
