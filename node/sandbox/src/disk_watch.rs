//! Noticing that a sandbox has outgrown a disk that is a folder, or is filling the machine's.
//!
//! Measuring a folder is slow, and asking for the machine's free space is not. So a folder is
//! measured when enough of that space has gone for it to matter, and otherwise only now and then.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use crate::disk::Disk;
use crate::disk_account::{Account, Kind, MARGIN, Overrun};
use crate::disk_usage::{self, MountedImage, Space};
use crate::neighbours::{Allotment, Neighbours};
use crate::processes::Namespace;
use crate::reserve::Reserve;
use crate::{Doing, Sandbox, SandboxError, Spec};

/// Growth of less than a step is let pass. On a small disk, a step is a 64th of it.
const LARGEST_STEP: u64 = 32 << 20;
/// Free space is read so often that a disk which takes this many bytes a millisecond is not missed.
const FASTEST_WRITE: u64 = 2 << 20;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
/// Others' deletions can hide a folder's growth, so it is also measured this often.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(10);
/// Or after this many times as long as measuring it took, if that is later.
const ROUTINE_FACTOR: u32 = 100;

#[derive(Debug, Clone)]
enum Meter {
    Folder { path: PathBuf, namespace: Namespace, bytes_per_inode: u64 },
    Image(MountedImage),
}

impl Meter {
    fn read(&self) -> u64 {
        match self {
            Self::Folder { path, namespace, bytes_per_inode } => {
                disk_usage::of_folder(path, *bytes_per_inode) + namespace.deleted_bytes()
            }
            Self::Image(image) => image.usage(),
        }
    }
}

/// Watches the disk of one running sandbox.
#[derive(Debug)]
pub struct DiskWatch {
    folder: PathBuf,
    meter: Meter,
    limit: Option<u64>,
    /// Its usage before anybody could enter, if it was over its limit.
    at_start: Option<u64>,
    machine: Space,
    step: u64,
    reserve: Reserve,
    neighbours: Neighbours,
}

impl DiskWatch {
    /// The watch for `sandbox`, which was started from `spec`. It may block on the disk.
    pub fn new(sandbox: &Sandbox, spec: &Spec) -> Result<Self, SandboxError> {
        let doing = "watch the sandbox's disk";
        let machine = Space::at(&spec.folder).doing(doing)?;
        let step = (machine.size / 64).min(LARGEST_STEP);
        let neighbours = Neighbours::of(spec)?;
        let disk = Disk::find(spec)?;
        let limit = disk.limit();
        let meter = match disk {
            Disk::Image(image) => Meter::Image(MountedImage::find(&image, sandbox.pid())),
            Disk::Folder { path, .. } => {
                let namespace = Namespace::of(sandbox.pid()).doing(doing)?;
                Meter::Folder { path, namespace, bytes_per_inode: machine.bytes_per_inode }
            }
        };
        let was_over = limit.is_some_and(|limit| neighbours.own().used > limit);
        Ok(Self {
            folder: spec.folder.clone(),
            at_start: was_over.then(|| meter.read()),
            meter,
            limit,
            machine,
            step,
            reserve: Reserve::new(&spec.folder, step),
            neighbours,
        })
    }

    /// Resolves when the sandbox must be restarted.
    pub async fn overrun(&self) -> Overrun {
        let kind = match self.meter {
            Meter::Folder { .. } => Kind::Folder(self.limit),
            Meter::Image(_) => Kind::Image,
        };
        let earlier_errors = self.errors();
        let mut space = self.space();
        let mut published = match self.at_start {
            Some(used) => used,
            None => self.measure().await,
        };
        self.publish(published);
        let mut account = Account::new(self.step, kind, published);
        let mut routine = Instant::now();
        let mut was_full = false;
        loop {
            self.poll(&mut space, &mut account);
            let is_due = matches!(kind, Kind::Image)
                || account.until_measuring(space.free()) == 0
                || (self.is_full(space) && !was_full)
                || Instant::now() >= routine;
            if is_due {
                let started = Instant::now();
                let Some(used) = self.measure_in_time(&mut space, &mut account).await else {
                    return Overrun::Machine;
                };
                routine = Instant::now() + ROUTINE_INTERVAL.max(started.elapsed() * ROUTINE_FACTOR);
                let overrun = account.settle(used, space.free(), || self.neighbours.largest_use());
                if overrun.is_some() || used.abs_diff(published) >= self.step {
                    self.publish(used);
                    published = used;
                }
                if let Some(overrun) = overrun {
                    return overrun;
                }
            }
            if self.errors() > earlier_errors {
                return Overrun::Failed;
            }
            if self.is_full(space) && !was_full {
                // Something else has filled it, and this node must go on logging.
                self.reserve.release();
            }
            was_full = self.is_full(space);
            self.reserve.fill(space.free_bytes.saturating_sub(2 * MARGIN * self.step));
            let milliseconds = account.until_measuring(space.free()) / FASTEST_WRITE;
            sleep(Duration::from_millis(milliseconds).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL))
                .await;
        }
    }

    /// Makes room for the nodes on a full disk. The sandbox must have been ended, or it would take it.
    pub fn make_room(&self) {
        if Space::at(&self.folder).is_ok_and(|space| self.is_full(space)) {
            self.reserve.release();
        }
    }

    fn is_full(&self, space: Space) -> bool {
        space.free_bytes < self.step / 4
    }

    /// The machine's free space, less what is on its way to the image.
    fn space(&self) -> Space {
        let mut space = Space::at(&self.folder).unwrap_or(self.machine);
        if let Meter::Image(image) = &self.meter {
            space.free_bytes = space.free_bytes.saturating_sub(image.unwritten());
            space.free_inodes = u64::MAX;
        }
        space
    }

    fn poll(&self, space: &mut Space, account: &mut Account) {
        let earlier = std::mem::replace(space, self.space());
        account.note_taken(space.taken_since(earlier));
    }

    fn errors(&self) -> u64 {
        if let Meter::Image(image) = &self.meter { image.errors() } else { 0 }
    }

    fn publish(&self, used: u64) {
        self.neighbours.publish(Allotment { used, limit: self.limit.unwrap_or(0) });
    }

    async fn measure(&self) -> u64 {
        match self.meter.clone() {
            Meter::Image(image) => image.usage(),
            folder => tokio::task::spawn_blocking(move || folder.read()).await.unwrap_or(0),
        }
    }

    /// Follows the free space meanwhile, and gives up if the sandbox must be stopped first.
    async fn measure_in_time(&self, space: &mut Space, account: &mut Account) -> Option<u64> {
        account.start_measuring();
        let mut measuring = std::pin::pin!(self.measure());
        loop {
            if let Ok(used) = timeout(SHORTEST_INTERVAL, &mut measuring).await {
                return Some(used);
            }
            self.poll(space, account);
            if account.cannot_wait(space.free()) {
                return None;
            }
        }
    }
}
