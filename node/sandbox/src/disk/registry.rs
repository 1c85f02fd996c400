//! A registry of the disk usage and limits of this user's sandboxes, from which defaults follow.
//!
//! Each node publishes the figures of its own sandbox, so no node measures another's. The figures
//! are advisory: if they are missing, a sandbox is treated as the only one on its file system.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use umbra_store::files;

use crate::SandboxError;
use crate::spec::Spec;
use crate::staging::Staging;

const SMALLEST_DEFAULT: u64 = 64 << 20;
const LARGEST_DEFAULT: u64 = 256 << 30;

/// A sandbox's part of a file system, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Allocation {
    pub(crate) used: u64,
    pub(crate) limit: u64,
}

/// One sandbox's handle on the registry, which is a folder with a JSON file for each sandbox.
#[derive(Debug, Clone)]
pub(crate) struct Registry {
    directory: PathBuf,
    entry: PathBuf,
    folder: PathBuf,
}

impl Registry {
    pub(crate) fn of(spec: &Spec) -> Result<Self, SandboxError> {
        let staging = Staging::create().map_err(SandboxError::Mount)?;
        Ok(Self::in_directory(staging.disks(), &spec.id, &spec.folder))
    }

    fn in_directory(directory: PathBuf, id: &str, folder: &Path) -> Self {
        Self {
            entry: directory.join(id).with_extension("json"),
            directory,
            folder: folder.to_owned(),
        }
    }

    /// Locks the registry, so that sandboxes that start together are not given the same space.
    pub(crate) fn lock(&self) -> Option<fs::File> {
        files::create_folder(&self.directory).ok()?;
        files::lock(&self.directory.join("lock")).ok()
    }

    pub(crate) fn publish(&self, Allocation { used, limit }: Allocation) {
        let entry = json!({"folder": self.folder.to_str(), "used": used, "limit": limit});
        let draft = self.entry.with_extension("new");
        let _ = files::create_folder(&self.directory);
        let _ = fs::write(&draft, entry.to_string()).and_then(|()| fs::rename(&draft, &self.entry));
    }

    /// The figures that were last published for this sandbox.
    pub(crate) fn own(&self) -> Allocation {
        read(&self.entry).map(|(_, allocation)| allocation).unwrap_or_default()
    }

    /// The other sandboxes on the same file system. Entries of deleted sandboxes are removed.
    fn others(&self) -> Vec<Allocation> {
        let device = self.folder.metadata().map(|found| found.dev()).ok();
        let mut others = Vec::new();
        for path in
            fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|it| it.path())
        {
            if path == self.entry || path.extension().is_none_or(|it| it != "json") {
                continue;
            }
            let Some((folder, allocation)) = read(&path) else { continue };
            match folder.metadata() {
                Ok(found) if Some(found.dev()) == device => others.push(allocation),
                Ok(_) => {}
                Err(_) => drop(fs::remove_file(&path)),
            }
        }
        others
    }

    /// The highest usage among the other sandboxes.
    pub(crate) fn largest_usage(&self) -> u64 {
        self.others().iter().map(|other| other.used).max().unwrap_or(0)
    }

    /// The default limit: half of the `available` bytes that the other sandboxes' limits leave.
    /// Most sandboxes use little of their limit, so the default is never below an eighth of
    /// `available`. With 64 GiB free, five empty sandboxes get 32, 16, 8, 8 and 8 GiB.
    pub(crate) fn default_size(&self, available: u64) -> u64 {
        let unused = self.others().into_iter().map(|other| other.limit.saturating_sub(other.used));
        let size = (unused.fold(available, u64::saturating_sub) / 2).max(available / 8);
        size.clamp(SMALLEST_DEFAULT, LARGEST_DEFAULT) >> 20 << 20
    }

    /// Raises a default limit if a new sandbox would now get twice as much. The sandbox's own files
    /// count as available, so it gains nothing by filling its disk and restarting.
    pub(crate) fn revised_default(&self, own: Allocation, free: u64) -> u64 {
        let size = self.default_size(free + own.used);
        if size / 2 >= own.limit { size } else { own.limit }
    }
}

fn read(path: &Path) -> Option<(PathBuf, Allocation)> {
    let entry: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    let allocation = Allocation { used: entry["used"].as_u64()?, limit: entry["limit"].as_u64()? };
    Some((entry["folder"].as_str()?.into(), allocation))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn sandbox(machine: &Path, id: &str) -> Registry {
        let folder = machine.join(id);
        fs::create_dir(&folder).unwrap();
        Registry::in_directory(machine.join("list"), id, &folder)
    }

    #[test]
    fn defaults_leave_room_for_the_others_limits_and_stay_useful_for_many() {
        let machine = tempfile::tempdir().unwrap();
        let start = |id: &str| {
            let sandbox = sandbox(machine.path(), id);
            let limit = sandbox.default_size(64 * GIB);
            sandbox.publish(Allocation { used: 0, limit });
            limit / GIB
        };
        assert_eq!(["a", "b", "c", "d", "e"].map(start), [32, 16, 8, 8, 8]);
        for id in ["a", "c", "d", "e"] {
            fs::remove_dir(machine.path().join(id)).unwrap();
        }
        assert_eq!(start("f"), 24);
    }

    #[test]
    fn a_default_is_raised_when_the_machine_has_more_space_but_not_when_the_sandbox_is_full() {
        let machine = tempfile::tempdir().unwrap();
        let sandbox = sandbox(machine.path(), "a");
        let small = Allocation { used: 0, limit: sandbox.default_size(1 << 20) };
        assert_eq!(small.limit, SMALLEST_DEFAULT);
        assert_eq!(sandbox.revised_default(small, 64 * GIB), 32 * GIB);
        let full = Allocation { used: 32 * GIB, limit: 32 * GIB };
        assert_eq!(sandbox.revised_default(full, 32 * GIB), 32 * GIB);
        assert_eq!(sandbox.revised_default(full, 0), 32 * GIB);
    }
}
