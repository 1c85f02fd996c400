//! Detecting that a sandbox has outgrown its folder's limit, or is filling the machine's disk.
//!
//! Measuring a folder is slow, but reading the machine's free space is fast. So the free space is
//! polled, and a folder is measured when enough has been consumed, and otherwise only rarely.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use tokio::time::{sleep, timeout};

use super::accounting::{Account, Kind, MARGIN, Overrun};
use super::registry::{Allocation, Registry};
use super::reserve::Reserve;
use super::usage::{self, MountedImage, Space};
use super::volume::Disk;
use crate::SandboxError;
use crate::failure::Context;
use crate::processes::Namespace;
use crate::spec::Spec;

/// Growth of less than a step is ignored. On a small disk, a step is a 64th of the disk.
const LARGEST_STEP: u64 = 32 << 20;
/// Free space is polled often enough to keep up with this many bytes a millisecond.
const FASTEST_WRITE: u64 = 2 << 20;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
/// Deletions by other programs can hide a folder's growth, so it is also measured periodically.
const MIN_PERIOD: Duration = Duration::from_secs(10);
/// The period is at least this many times as long as the last measurement took.
const PERIOD_FACTOR: u32 = 100;

#[derive(Debug, Clone)]
enum Meter {
    Folder { path: PathBuf, namespace: Namespace, bytes_per_inode: u64 },
    Image(MountedImage),
}

impl Meter {
    fn read(&self) -> u64 {
        match self {
            Self::Folder { path, namespace, bytes_per_inode } => {
                usage::of_folder(path, *bytes_per_inode) + namespace.deleted_bytes()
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
    /// The usage before any session could start. It is measured only if it was over the limit.
    at_start: Option<u64>,
    machine: Space,
    step: u64,
    reserve: Reserve,
    registry: Registry,
}

impl DiskWatch {
    pub(crate) fn new(spec: &Spec, init: Pid) -> Result<Self, SandboxError> {
        let action = "watch the sandbox's disk";
        let machine = Space::at(&spec.folder).context(action)?;
        let step = (machine.size / 64).min(LARGEST_STEP);
        let registry = Registry::of(spec)?;
        let disk = Disk::find(spec)?;
        let limit = disk.limit();
        let meter = match disk {
            Disk::Image(image) => Meter::Image(MountedImage::find(&image, init)),
            Disk::Folder { path, .. } => {
                let namespace = Namespace::of(init).context(action)?;
                Meter::Folder { path, namespace, bytes_per_inode: machine.bytes_per_inode }
            }
        };
        let was_over = limit.is_some_and(|limit| registry.own().used > limit);
        Ok(Self {
            folder: spec.folder.clone(),
            at_start: was_over.then(|| meter.read()),
            meter,
            limit,
            machine,
            step,
            reserve: Reserve::new(&spec.folder, step),
            registry,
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
        let mut next_periodic = Instant::now();
        let mut was_full = false;
        loop {
            self.poll(&mut space, &mut account);
            let is_due = matches!(kind, Kind::Image)
                || account.until_measuring(space.free()) == 0
                || (self.is_full(space) && !was_full)
                || Instant::now() >= next_periodic;
            if is_due {
                let started = Instant::now();
                let Some(used) = self.measure_while_polling(&mut space, &mut account).await else {
                    return Overrun::Machine;
                };
                next_periodic = Instant::now() + MIN_PERIOD.max(started.elapsed() * PERIOD_FACTOR);
                let overrun =
                    account.record_usage(used, space.free(), || self.registry.largest_usage());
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
                // Another program has filled the disk, and this node must still be able to log.
                self.reserve.release();
            }
            was_full = self.is_full(space);
            self.reserve.fill(space.free_bytes.saturating_sub(2 * MARGIN * self.step));
            let milliseconds = account.until_measuring(space.free()) / FASTEST_WRITE;
            sleep(Duration::from_millis(milliseconds).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL))
                .await;
        }
    }

    /// Frees reserved space if the disk is full. Kill the sandbox first, or it takes that space.
    pub fn make_room(&self) {
        if Space::at(&self.folder).is_ok_and(|space| self.is_full(space)) {
            self.reserve.release();
        }
    }

    fn is_full(&self, space: Space) -> bool {
        space.free_bytes < self.step / 4
    }

    /// The machine's free space, minus the sandbox's writes that have yet to reach the image.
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
        account.record_consumed(space.consumed_since(earlier));
    }

    fn errors(&self) -> u64 {
        if let Meter::Image(image) = &self.meter { image.errors() } else { 0 }
    }

    fn publish(&self, used: u64) {
        self.registry.publish(Allocation { used, limit: self.limit.unwrap_or(0) });
    }

    async fn measure(&self) -> u64 {
        match self.meter.clone() {
            Meter::Image(image) => image.usage(),
            folder => tokio::task::spawn_blocking(move || folder.read()).await.unwrap_or(0),
        }
    }

    /// Measures while polling the free space. Returns `None` if the sandbox must be stopped first.
    async fn measure_while_polling(&self, space: &mut Space, account: &mut Account) -> Option<u64> {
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
