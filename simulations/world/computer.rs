//! A simulated clock and disk, as the stores see them during one boot.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use umbra_ledger::{TeamId, Time};
use umbra_store::{File, Machine, Replica, ReplicaOwner, StoreError};

use crate::disk::{Disk, Inode};
use crate::{promises, trace};

/// The time at which every run starts, in January 2027.
pub(crate) const START: Time = 1_800_000_000_000;

/// The state that survives a reboot.
#[derive(Debug, Default)]
pub(crate) struct Computer {
    pub(crate) disk: Disk,
    /// How many milliseconds the clock is ahead.
    pub(crate) skew: i64,
    pub(crate) full_until: Option<Instant>,
    /// How many more changes to the disk succeed before the computer crashes.
    pub(crate) writes_left: Option<u64>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Boot {
    pub(crate) computer: Arc<Mutex<Computer>>,
    /// Once this is cancelled, nothing from this boot reaches the disk or the network.
    pub(crate) ended: CancellationToken,
}

impl Boot {
    pub(crate) fn replica(
        &self,
        team: TeamId,
        holder: ReplicaOwner,
    ) -> Result<Arc<Replica>, StoreError> {
        Replica::open_on(Arc::new(self.clone()), team, holder).map(Arc::new)
    }

    /// Counts one change to the disk, and fails once the boot has ended.
    fn may_change(&self) -> io::Result<()> {
        match &mut self.computer.lock().writes_left {
            _ if self.ended.is_cancelled() => {}
            Some(0) => {
                trace::count("crashes in the middle of a write");
                self.ended.cancel();
            }
            Some(left) => *left -= 1,
            None => {}
        }
        if self.ended.is_cancelled() { Err(io::Error::other("the boot is over")) } else { Ok(()) }
    }
}

impl Machine for Boot {
    fn now(&self) -> Time {
        (START + trace::elapsed().as_millis() as Time)
            .saturating_add_signed(self.computer.lock().skew)
    }

    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    fn exists(&self, name: &str) -> bool {
        self.computer.lock().disk.0.contains_key(name)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        if self.ended.is_cancelled() || !self.exists(name) {
            self.may_change()?;
        }
        let inode = self.computer.lock().disk.0.entry(name.into()).or_default().clone();
        Ok(Box::new(OpenFile { boot: self.clone(), inode }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.may_change()?;
        let Disk(files) = &mut self.computer.lock().disk;
        let inode = files.remove(from).ok_or(io::ErrorKind::NotFound)?;
        files.insert(to.into(), inode);
        Ok(())
    }

    fn lock(&self, _: &str) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(()))
    }
}

#[derive(Debug)]
struct OpenFile {
    boot: Boot,
    inode: Arc<Mutex<Inode>>,
}

impl File for OpenFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.inode.lock().now.size)
    }

    fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()> {
        if self.boot.ended.is_cancelled() {
            self.boot.may_change()?;
        }
        self.inode.lock().now.read(at, bytes)
    }

    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.boot.may_change()?;
        promises::no_secret_in(bytes);
        let content = &mut self.inode.lock().now;
        let is_full = self.boot.computer.lock().full_until.is_some_and(|it| Instant::now() < it);
        if is_full && content.needs_room(at, bytes.len()) {
            trace::count("writes refused by a full disk");
            return Err(io::ErrorKind::StorageFull.into());
        }
        content.write(at, bytes);
        Ok(())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.boot.may_change().map(|()| self.inode.lock().now.resize(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.boot.may_change().map(|()| self.inode.lock().sync())
    }
}
