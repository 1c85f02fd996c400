//! Killing the processes of a guest, a member with whom the CVM is shared, when their access ends.
//!
//! Each guest's sessions carry a *mark*: a number stored as the hard `RLIMIT_LOCKS`, which Linux
//! does not enforce. Every descendant inherits it, through `setsid`, `sudo` and new namespaces, and
//! even the sandbox's root cannot raise it. It needs no cgroups, and survives a node's restart.
//!
//! A process can lower a hard limit, perhaps to another guest's mark. So the hard `RLIMIT_RSS`,
//! which is not enforced either, holds `SUM - mark`. A lower mark would need that limit raised.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Resource};
use tokio::time::timeout;
use umbra_ledger::MemberId;
use umbra_store::files;

use crate::container::Sandbox;
use crate::failure::Context;
use crate::launch::UNMARKED;
use crate::processes::{self, Namespace, Process};
use crate::{SandboxError, control, sys};

/// The control file that lists the current guests' marks, one on each line.
const GUEST_LIST: &str = "guests";
/// How long killed processes may take to exit. A frozen process never does.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// The sum of a mark's two limits. `inside/runc.sh` repeats it.
const SUM: u64 = 1 << 50;
const ACTION: &str = "end a former guest's processes";

/// The mark of a member with whom the CVM is shared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Guest(pub(crate) u64);

impl Guest {
    /// The mark of `member`. It is below 2^53, so jq handles it without rounding.
    pub fn of(member: &MemberId) -> Self {
        let [a, b, c, d, e, f, ..] = member.0;
        Self(u64::from_be_bytes([0, 1, a, b, c, d, e, f]))
    }

    /// Makes `command` start with this mark.
    pub(crate) fn mark(self, command: &mut Command) {
        sys::with_limit(command, Resource::Locks, self.0);
        sys::with_limit(command, Resource::Rss, SUM - self.0);
    }
}

impl Sandbox {
    /// Whether version 1 of Umbra, which marked no processes, started this sandbox, and
    /// [`Self::note_unmarked`] has not been called yet.
    pub fn may_have_unmarked(&self) -> bool {
        !self.spec.folder.join(UNMARKED).exists()
    }

    /// Records every guest who may have started unmarked processes under version 1.
    pub fn note_unmarked(&self, guests: &BTreeSet<Guest>) -> Result<(), SandboxError> {
        Ok(files::write(&self.spec.folder.join(UNMARKED), list(guests).as_bytes())?)
    }

    /// Replaces the set of guests, kills the processes of all former guests, and returns those
    /// guests. If this fails, the caller must stop the whole sandbox.
    pub async fn set_guests(&self, guests: &BTreeSet<Guest>) -> Result<Vec<Guest>, SandboxError> {
        if !read(&self.spec.folder.join(UNMARKED))?.is_subset(guests) {
            return Err(SandboxError::UnmarkedGuest);
        }
        let former = Vec::from_iter(self.guests()?.difference(guests).copied());
        if former.is_empty() {
            // A failure, as on a full disk, is safe: an unlisted guest gets no session.
            let _ = control::write(&self.spec.folder, GUEST_LIST, &list(guests));
            return Ok(former);
        }
        // Kill before writing the list, so that a node that crashes here repeats the work. Kill
        // again afterwards, because Docker may have restarted a container under the old list.
        self.kill_former_guests(guests).await?;
        control::write(&self.spec.folder, GUEST_LIST, &list(guests))?;
        self.kill_former_guests(guests).await?;
        let _ = self.script("sessions.sh", ["forget-guests".into()]).await;
        Ok(former)
    }

    /// The guests that [`Self::set_guests`] has recorded.
    pub(crate) fn guests(&self) -> Result<BTreeSet<Guest>, SandboxError> {
        read(&control::folder(&self.spec.folder).join(GUEST_LIST))
    }

    async fn kill_former_guests(&self, guests: &BTreeSet<Guest>) -> Result<(), SandboxError> {
        let namespace = Namespace::of(self.init.pid).context(ACTION)?;
        // A former guest may have lowered their mark. So kill every process that has neither the
        // owner's limit nor the mark of a current guest.
        let own = Limits::of(self.init.pid).and_then(|limits| limits.locks);
        let is_former = |pid: &Pid| {
            Limits::of(*pid).is_some_and(|limits| limits.locks != own && !limits.match_any(guests))
                && namespace.contains(*pid)
        };
        let kill_all = async {
            // A process may fork before it is killed, so repeat until a pass finds none alive.
            loop {
                let mut last_alive = None;
                for pid in processes::all().filter(is_former) {
                    let process = Process::open(pid);
                    // Check again with the pidfd open: the process may be gone, or its id reused.
                    if is_former(&pid) {
                        let process = process.context(ACTION)?;
                        if process.kill().is_ok() && !processes::is_zombie(pid) {
                            last_alive = Some(process);
                        }
                    }
                }
                let Some(process) = last_alive else { return Ok(()) };
                process.exited().await;
            }
        };
        timeout(KILL_TIMEOUT, kill_all).await.map_err(|_| "some do not end").context(ACTION)?
    }
}

/// The hard limits of a process that make up a mark. `None` is unlimited.
struct Limits {
    locks: Option<u64>,
    resident: Option<u64>,
}

impl Limits {
    fn of(pid: Pid) -> Option<Self> {
        let limits = fs::read_to_string(processes::path(pid).join("limits")).ok()?;
        let hard = |name: &str| {
            let values = limits.lines().find_map(|line| line.strip_prefix(name))?;
            Some(values.split_whitespace().nth(1)?.parse().ok())
        };
        Some(Self { locks: hard("Max file locks")?, resident: hard("Max resident set")? })
    }

    fn match_any(&self, guests: &BTreeSet<Guest>) -> bool {
        self.locks.is_some_and(|mark| {
            guests.contains(&Guest(mark)) && self.resident == SUM.checked_sub(mark)
        })
    }
}

fn list(guests: &BTreeSet<Guest>) -> String {
    guests.iter().map(|Guest(mark)| format!("{mark}\n")).collect()
}

fn read(path: &Path) -> Result<BTreeSet<Guest>, SandboxError> {
    let list = files::read(path)?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&list).lines().filter_map(|it| it.parse().ok()).map(Guest).collect())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::Stdio;

    use super::*;

    /// The limits of a shell of `guest` that has run `script`.
    fn limits_after(guest: Guest, script: &str) -> Limits {
        let mut shell = Command::new("bash");
        shell.args(["-c", &format!("{script}; echo; read")]);
        guest.mark(shell.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut child = shell.spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let limits = Limits::of(Pid::from_child(&child)).unwrap();
        child.wait().unwrap();
        limits
    }

    #[test]
    fn a_guest_cannot_pass_for_another_by_lowering_their_mark() {
        let low = Guest(1 << 48);
        let high = Guest(low.0 + 4096);
        let staying = BTreeSet::from([low]);
        assert!(limits_after(low, "true").match_any(&staying));
        let lowered = limits_after(high, &format!("ulimit -x {}", low.0));
        assert!(lowered.locks == Some(low.0) && !lowered.match_any(&staying));
    }
}
