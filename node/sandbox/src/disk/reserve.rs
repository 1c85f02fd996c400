//! A ballast file, which reserves space that the node can release when the machine's disk is full.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};

/// The reserve is released in steps, so that some is left if the disk fills again.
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

    /// Refills the reserve, if the missing part fits in `spare` bytes.
    pub(crate) fn fill(&self, spare: u64) {
        let size = STEPS * self.step;
        if (1..spare).contains(&size.saturating_sub(self.held())) {
            let file = File::options().create(true).append(true).open(&self.path);
            let _ = file.map(|it| fallocate(it, FallocateFlags::empty(), 0, size));
        }
    }

    /// Releases one step of the reserve.
    pub(crate) fn release(&self) {
        let rest = self.held().saturating_sub(self.step);
        let _ = File::options().write(true).open(&self.path).and_then(|it| it.set_len(rest));
    }

    fn held(&self) -> u64 {
        self.path.metadata().map_or(0, |found| found.len())
    }
}
