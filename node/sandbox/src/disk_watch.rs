//! Noticing that a sandbox has outgrown a disk that is a folder, or is filling the machine's.
//!
//! Measuring a folder is slow, and asking for the machine's free space is not. So the sandbox is
//! measured only when enough of that space has gone for it to matter.

use std::path::PathBuf;
use std::time::Duration;

use crate::disk::Disk;
use crate::processes::Namespace;
use crate::reserve::Reserve;
use crate::{Doing, Sandbox, SandboxError, Spec};

/// Growth of less than a step is let pass. On a small disk, a step is a 64th of it.
const LARGEST_STEP: u64 = 32 << 20;
/// With fewer steps than this free, the machine's disk is nearly full.
const MARGIN: u64 = 8;
/// Free space is read so often that a disk which takes this many bytes a millisecond is not missed.
const FASTEST_WRITE: u64 = 2 << 20;
const INTERVALS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];

/// Why a sandbox must be restarted, which ends the programs that are writing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Overrun {
    #[error("its files have outgrown its disk of {} MiB; delete some, or raise that with `cvm update --disk`", .0 >> 20)]
    Limit(u64),
    #[error("it was filling the machine's disk; delete some files")]
    Machine,
}

/// Watches the disk of one running sandbox.
#[derive(Debug)]
pub struct DiskWatch {
    folder: PathBuf,
    disk: Disk,
    namespace: Namespace,
    step: u64,
    reserve: Reserve,
}

impl DiskWatch {
    /// The watch for `sandbox`, which was started from `spec`. It may block on the disk.
    pub fn new(sandbox: &Sandbox, spec: &Spec) -> Result<Self, SandboxError> {
        let doing = "watch the sandbox's disk";
        let machine = rustix::fs::statvfs(&spec.folder).doing(doing)?;
        let step = (machine.f_blocks * machine.f_frsize / 64).min(LARGEST_STEP);
        Ok(Self {
            folder: spec.folder.clone(),
            disk: Disk::find(spec)?,
            namespace: Namespace::of(sandbox.pid()).doing(doing)?,
            step,
            reserve: Reserve::new(&spec.folder, step),
        })
    }

    /// Resolves when the sandbox must be restarted.
    pub async fn overrun(&self) -> Overrun {
        let mut free = self.free();
        let mut account = Account::new(self.step, self.disk.folder_limit(), self.measure().await);
        let mut was_full = false;
        loop {
            let before = std::mem::replace(&mut free, self.free());
            account.taken += before.saturating_sub(free);
            let becomes_full = !std::mem::replace(&mut was_full, self.is_full(free)) && was_full;
            if (becomes_full || account.until_measuring(free) == 0)
                && let Some(overrun) = account.settle(self.measure().await, free)
            {
                return overrun;
            }
            if becomes_full {
                // Something else has filled it, and this node must go on logging.
                self.reserve.release();
            }
            self.reserve.fill(free.saturating_sub(2 * MARGIN * self.step));
            let interval = Duration::from_millis(account.until_measuring(free) / FASTEST_WRITE);
            tokio::time::sleep(interval.clamp(INTERVALS[0], INTERVALS[1])).await;
        }
    }

    /// Makes room for the nodes on a full disk. The sandbox must have been ended, or it would take it.
    pub fn make_room(&self) {
        if self.is_full(self.free()) {
            self.reserve.release();
        }
    }

    fn is_full(&self, free: u64) -> bool {
        free < self.step / 4
    }

    fn free(&self) -> u64 {
        let machine = rustix::fs::statvfs(&self.folder);
        machine.map_or(u64::MAX, |machine| machine.f_bavail * machine.f_frsize)
    }

    async fn measure(&self) -> u64 {
        let disk = self.disk.clone();
        let namespace = self.namespace;
        let measure = move || match disk {
            Disk::Folder { .. } => disk.usage() + namespace.deleted_bytes(),
            Disk::Image(_) => disk.usage(),
        };
        tokio::task::spawn_blocking(measure).await.unwrap_or(0)
    }
}

/// What is known of a sandbox's share in the filling of the disk. No I/O.
struct Account {
    step: u64,
    limit: Option<u64>,
    /// Its least usage so far. One that starts over its limit may be entered, to delete files.
    least: u64,
    /// Its usage when it was last measured.
    used: u64,
    /// How much of the machine's free space has gone since then, to anybody.
    taken: u64,
}

impl Account {
    fn new(step: u64, limit: Option<u64>, used: u64) -> Self {
        Self { step, limit, least: used, used, taken: 0 }
    }

    fn allowed(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit.max(self.least).saturating_add(self.step))
    }

    /// How much more free space must go before the sandbox is measured. The stretches shrink as the
    /// disk fills, so that the last one tells who is filling it now.
    fn until_measuring(&self, free: u64) -> u64 {
        let spare = free.saturating_sub(MARGIN * self.step);
        let stretch = self.allowed().saturating_sub(self.used).min(spare).max(self.step);
        stretch.saturating_sub(self.taken)
    }

    fn settle(&mut self, used: u64, free: u64) -> Option<Overrun> {
        let grown = used.saturating_sub(std::mem::replace(&mut self.used, used));
        let taken = std::mem::take(&mut self.taken);
        self.least = self.least.min(used);
        let is_filling = grown >= (taken / 4).max(self.step / 4);
        match self.limit {
            Some(limit) if used > self.allowed() => Some(Overrun::Limit(limit)),
            _ => (is_filling && free < MARGIN * self.step).then_some(Overrun::Machine),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 32;

    /// Takes 10,000 free bytes a few at a time, of which the sandbox writes what `own` says of each
    /// 8. Gives the overrun with the space that was left, and how often the sandbox was measured.
    fn fill(
        limit: Option<u64>,
        mut used: u64,
        own: fn(u64) -> u64,
    ) -> (Option<(Overrun, u64)>, usize) {
        let mut account = Account::new(STEP, limit, used);
        let mut measurements = 0;
        for free in (0..1250).rev().map(|eighth| 8 * eighth) {
            used += own(free);
            account.taken += 8;
            if account.until_measuring(free) == 0 {
                measurements += 1;
                if let Some(overrun) = account.settle(used, free) {
                    return (Some((overrun, free)), measurements);
                }
            }
        }
        (None, measurements)
    }

    #[test]
    fn a_folder_is_stopped_just_past_its_limit_and_one_that_starts_past_it_may_write_a_little() {
        assert!(matches!(fill(Some(1000), 0, |_| 8).0, Some((Overrun::Limit(1000), 8900..9000))));
        assert!(matches!(fill(Some(1000), 5000, |_| 8).0, Some((Overrun::Limit(1000), 9900..))));
        assert_eq!(fill(Some(1000), 5000, |free| u64::from(free > 9900)).0, None);
    }

    #[test]
    fn only_the_sandbox_that_is_filling_the_machine_is_stopped_and_before_that_is_full() {
        assert!(matches!(fill(None, 0, |_| 8).0, Some((Overrun::Machine, 200..))));
        let wrote_much_earlier = |free| if free > 2000 { 8 } else { 0 };
        let (overrun, measurements) = fill(None, 0, wrote_much_earlier);
        assert!(overrun.is_none() && measurements < 20);
    }
}
