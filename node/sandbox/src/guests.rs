//! Ending what a guest has started, once the CVM is no longer shared with them.
//!
//! A guest's sessions carry a mark: their hard limit on file locks, which Linux does not enforce.
//! Every descendant inherits it, through `setsid`, `sudo` and new namespaces, and not even the
//! sandbox's root can raise it again. It needs no cgroups, and outlives a restart of the node.
//!
//! A limit can be lowered, perhaps to another guest's mark. So the limit on resident memory, which
//! is not enforced either, holds the mark's complement: a lower mark needs a higher complement.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, Resource, Signal, pidfd_open, pidfd_send_signal};
use umbra_ledger::MemberId;
use umbra_store::files;

use crate::processes::{self, Namespace};
use crate::{Doing, Sandbox, SandboxError, control, sys};

/// Under `/run/umbra`: the marks of those who may enter, one on a line.
const CURRENT: &str = "guests";
/// In the sandbox's folder: the guests who could enter while version 1 ran it, which marked nothing.
const UNMARKED: &str = "unmarked-guests";
/// How long processes may take to die. A frozen one never does.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
const KILL_INTERVAL: Duration = Duration::from_millis(10);
/// What a mark and its complement add up to. `inside/runc.sh` has this too.
const SUM: u64 = 1 << 50;
const ENDING: &str = "end a former guest's processes";

/// The mark of a member with whom the CVM is shared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Guest(pub(crate) u64);

impl Guest {
    /// The mark of `member`. It is small enough to pass through JSON unrounded.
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
    /// Whether version 1 started it, and [`Self::note_unmarked`] has yet to be called.
    pub fn may_have_unmarked(&self) -> bool {
        !self.folder().join(UNMARKED).exists()
    }

    /// Notes everybody who may have started something in it under version 1.
    pub fn note_unmarked(&self, guests: &BTreeSet<Guest>) -> Result<(), SandboxError> {
        Ok(files::write(&self.folder().join(UNMARKED), list(guests).as_bytes())?)
    }

    /// Makes `guests` the only ones, ends what any other has started, and says who has left.
    /// If this fails, the caller is to end the whole sandbox.
    pub async fn set_guests(&self, guests: &BTreeSet<Guest>) -> Result<Vec<Guest>, SandboxError> {
        if !read(&self.folder().join(UNMARKED))?.is_subset(guests) {
            return Err(SandboxError::UnmarkedGuest);
        }
        let former = Vec::from_iter(self.guests()?.difference(guests).copied());
        if former.is_empty() {
            // Whoever cannot be listed, as on a full disk, gets no session.
            let _ = self.write_control(CURRENT, &list(guests));
            return Ok(former);
        }
        // First, so that a node that is killed here does it again. Then for what Docker has restarted
        // before it saw the new list.
        self.end_all_but(guests).await?;
        self.write_control(CURRENT, &list(guests))?;
        self.end_all_but(guests).await?;
        let _ = self.script("sessions.sh", ["forget-guests".into()]).await;
        Ok(former)
    }

    /// Those whose sessions are known to [`Self::set_guests`].
    pub(crate) fn guests(&self) -> Result<BTreeSet<Guest>, SandboxError> {
        read(&control::folder(self.folder()).join(CURRENT))
    }

    async fn end_all_but(&self, guests: &BTreeSet<Guest>) -> Result<(), SandboxError> {
        let namespace = Namespace::of(self.pid()).doing(ENDING)?;
        // A limit that is neither the sandbox's own nor a guest's may be a mark that was lowered.
        let own = Limits::of(self.pid()).and_then(|limits| limits.locks);
        let is_former = |pid: &Pid| {
            Limits::of(*pid).is_some_and(|limits| limits.locks != own && !limits.is_of(guests))
                && namespace.contains(*pid)
        };
        let started = Instant::now();
        loop {
            let mut is_any_left = false;
            for pid in processes::all().filter(is_former) {
                // The handle keeps a process that gets the same id later from being hit.
                let Ok(process) = pidfd_open(pid, PidfdFlags::empty()) else { continue };
                if is_former(&pid) && pidfd_send_signal(&process, Signal::KILL).is_ok() {
                    is_any_left |= !processes::is_zombie(pid);
                }
            }
            if !is_any_left {
                return Ok(());
            } else if started.elapsed() > KILL_TIMEOUT {
                return Err("some do not end").doing(ENDING);
            }
            tokio::time::sleep(KILL_INTERVAL).await;
        }
    }
}

/// Notes that the sandbox in `folder` starts with no processes, and so with none that lack a mark.
pub(crate) fn note_launch(folder: &Path) -> Result<(), SandboxError> {
    Ok(files::write(&folder.join(UNMARKED), b"")?)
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

    fn is_of(&self, guests: &BTreeSet<Guest>) -> bool {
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
        assert!(limits_after(low, "true").is_of(&staying));
        let lowered = limits_after(high, &format!("ulimit -x {}", low.0));
        assert!(lowered.locks == Some(low.0) && !lowered.is_of(&staying));
    }
}
