//! Keeping a sandbox whose disk is a folder from filling the machine's: the node sets some space aside,
//! and gives it up when that disk is full.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use umbra_store::{AtPath, files};

use crate::SandboxError;

const RESERVE: u64 = 4 * STEP;
/// How much is given up each time, so that some is left if the disk is filled again.
const STEP: u64 = 32 << 20;
/// With less than this free, the machine's disk counts as full.
const NEARLY_NOTHING: u64 = 8 << 20;
const WATCH: Duration = Duration::from_millis(250);

/// Space that is set aside on the machine's disk.
#[derive(Debug)]
pub struct Reserve(PathBuf);

impl Reserve {
    /// The reserve of the sandbox in `folder`.
    pub fn of(folder: &Path) -> Self {
        Self(folder.join("reserve"))
    }

    /// Sets the space aside whenever there is room, and resolves when the disk has become full.
    pub async fn needed(&self) {
        let mut had_room = false;
        loop {
            let folder = self.0.parent().unwrap_or(&self.0);
            let free = statvfs(folder).map_or(STEP, |disk| disk.f_bavail * disk.f_frsize);
            let held = self.held();
            if free < NEARLY_NOTHING && (held > 0 || had_room) {
                return;
            } else if held < RESERVE && free > RESERVE - held + 2 * STEP {
                let file = File::options().create(true).append(true).open(&self.0);
                let _ = file.map(|it| fallocate(it, FallocateFlags::empty(), 0, RESERVE));
            }
            had_room = free >= NEARLY_NOTHING;
            tokio::time::sleep(WATCH).await;
        }
    }

    /// Gives some of the space up. The sandbox's processes must have been ended, or they would take it.
    pub fn release(&self) -> Result<(), SandboxError> {
        match self.held().checked_sub(STEP) {
            Some(rest) => Ok(File::options()
                .write(true)
                .open(&self.0)
                .and_then(|it| it.set_len(rest))
                .at(&self.0)?),
            None => Ok(files::remove(&self.0)?),
        }
    }

    fn held(&self) -> u64 {
        self.0.metadata().map_or(0, |found| found.len())
    }
}
