//! A small file system, which can really be filled.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

/// A tmpfs, which is unmounted when this value is dropped.
pub(crate) struct SmallDisk(PathBuf);

impl SmallDisk {
    /// Mounts a disk with room for an hour of a gateway's log, or for a dev node's reserve.
    pub(crate) fn at(folder: PathBuf) -> Self {
        std::fs::create_dir(&folder).unwrap();
        mount("chaos", &folder, "tmpfs", MountFlags::empty(), c"size=512m,mode=700").unwrap();
        Self(folder)
    }

    /// Uses up all the free space.
    pub(crate) fn fill(&self) {
        let mut ballast = File::options().create(true).append(true).open(self.ballast()).unwrap();
        let block = vec![0; 1 << 16];
        let refusal = std::iter::repeat_with(|| ballast.write_all(&block)).find_map(Result::err);
        assert_eq!(refusal.unwrap().kind(), ErrorKind::StorageFull);
    }

    pub(crate) fn free(&self) {
        std::fs::remove_file(self.ballast()).unwrap();
    }

    fn ballast(&self) -> PathBuf {
        self.0.join("ballast")
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        if let Err(error) = unmount(&self.0, UnmountFlags::DETACH) {
            eprintln!("cannot unmount {}: {error}", self.0.display());
        }
    }
}
