//! Space that a node sets aside on the machine's disk, to give up when that is full.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};

/// It is given up in steps, so that some is left if the disk is filled again.
const STEPS: u64 = 4;

#[derive(Debug)]
pub(crate) struct Reserve {
    path: PathBuf,
    step: u64,
}

impl Reserve {
    pub(crate) fn new(folder: &Path, step: u64) -> Self {
        Self { path: folder.join("reserve"), step }
    }

    /// Sets the space aside, if `spare` bytes are enough for what is missing of it.
    pub(crate) fn fill(&self, spare: u64) {
        let size = STEPS * self.step;
        if (1..spare).contains(&size.saturating_sub(self.held())) {
            let file = File::options().create(true).append(true).open(&self.path);
            let _ = file.map(|it| fallocate(it, FallocateFlags::empty(), 0, size));
        }
    }

    /// Gives up one step.
    pub(crate) fn release(&self) {
        let rest = self.held().saturating_sub(self.step);
        let _ = File::options().write(true).open(&self.path).and_then(|it| it.set_len(rest));
    }

    fn held(&self) -> u64 {
        self.path.metadata().map_or(0, |found| found.len())
    }
}
