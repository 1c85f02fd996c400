//! A running `runc exec`, which is ended without leaving an orphan.
//!
//! If runc is killed first, its program passes to the machine's init. A sandbox cannot stop until all
//! its processes are reaped, and the init of a container often reaps nothing.

use std::io;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Pid;
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::processes::{self, Process};

/// How long the program has to exit by itself, and then runc to reap it.
const GRACE: Duration = Duration::from_secs(1);

/// A program that runs in a sandbox. It is killed soon after this is dropped.
pub(crate) struct Exec {
    pub(crate) stdin: Option<ChildStdin>,
    pub(crate) stdout: Option<ChildStdout>,
    pub(crate) stderr: Option<ChildStderr>,
    status: oneshot::Receiver<io::Result<ExitStatus>>,
}

impl Exec {
    /// Starts a `runc exec` command.
    pub(crate) fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut runc = command.spawn()?;
        let (mut sender, status) = oneshot::channel();
        let exec = Self {
            stdin: runc.stdin.take(),
            stdout: runc.stdout.take(),
            stderr: runc.stderr.take(),
            status,
        };
        tokio::spawn(async move {
            tokio::select! {
                status = runc.wait() => drop(sender.send(status)),
                () = sender.closed() => end(runc).await,
            }
        });
        Ok(exec)
    }

    /// Waits for the program to exit.
    pub(crate) async fn wait(self) -> io::Result<ExitStatus> {
        self.status.await.map_err(io::Error::other)?
    }
}

/// Kills the program. runc itself is killed only if it outlasts that, as it does while some other
/// process of the sandbox holds the program's output open.
async fn end(mut runc: Child) {
    let Some(pid) = runc.id().and_then(|id| Pid::from_raw(id as i32)) else { return };
    let is_child = |it: &Pid| processes::parent(*it) == Some(pid);
    while timeout(GRACE, runc.wait()).await.is_err() {
        let children = Vec::from_iter(processes::all().filter(is_child));
        if children.is_empty() {
            let _ = runc.start_kill();
        }
        // Check again with the pidfd open: the id may have been reused.
        let opened = children.into_iter().flat_map(Process::open);
        for child in opened.filter(|it| is_child(&it.pid)) {
            let _ = child.kill();
        }
    }
}
