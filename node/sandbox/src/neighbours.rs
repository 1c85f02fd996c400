//! What the sandboxes that share a file system use of it, and how much that leaves for a new one.
//!
//! Each node publishes its own sandbox's figures, so that none has to measure another's. They are
//! advice: without them, a sandbox is treated as the only one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use umbra_store::files;

use crate::rootfs::Stage;
use crate::{SandboxError, Spec};

const SMALLEST_DEFAULT: u64 = 64 << 20;
const LARGEST_DEFAULT: u64 = 256 << 30;

/// A sandbox's part of a file system, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Allotment {
    pub(crate) used: u64,
    pub(crate) limit: u64,
}

/// One sandbox's view of the list of this user's sandboxes.
#[derive(Debug, Clone)]
pub(crate) struct Neighbours {
    list: PathBuf,
    entry: PathBuf,
    folder: PathBuf,
}

impl Neighbours {
    pub(crate) fn of(spec: &Spec) -> Result<Self, SandboxError> {
        let stage = Stage::make().map_err(SandboxError::Mount)?;
        Ok(Self::listed_in(stage.disks(), &spec.id, &spec.folder))
    }

    fn listed_in(list: PathBuf, id: &str, folder: &Path) -> Self {
        Self { entry: list.join(id).with_extension("json"), list, folder: folder.to_owned() }
    }

    /// Keeps sandboxes that start together from being promised the same space.
    pub(crate) fn lock(&self) -> Option<fs::File> {
        files::create_folder(&self.list).ok()?;
        files::lock(&self.list.join("lock")).ok()
    }

    pub(crate) fn publish(&self, Allotment { used, limit }: Allotment) {
        let entry = json!({"folder": self.folder.to_str(), "used": used, "limit": limit});
        let draft = self.entry.with_extension("new");
        let _ = files::create_folder(&self.list);
        let _ = fs::write(&draft, entry.to_string()).and_then(|()| fs::rename(&draft, &self.entry));
    }

    /// What was last published for this sandbox.
    pub(crate) fn own(&self) -> Allotment {
        read(&self.entry).map(|(_, allotment)| allotment).unwrap_or_default()
    }

    /// The others on the same file system. Those that have been deleted are taken off the list.
    fn others(&self) -> Vec<Allotment> {
        let device = self.folder.metadata().map(|found| found.dev()).ok();
        let mut others = Vec::new();
        for path in fs::read_dir(&self.list).into_iter().flatten().flatten().map(|it| it.path()) {
            if path == self.entry || path.extension().is_none_or(|it| it != "json") {
                continue;
            }
            let Some((folder, allotment)) = read(&path) else { continue };
            match folder.metadata() {
                Ok(found) if Some(found.dev()) == device => others.push(allotment),
                Ok(_) => {}
                Err(_) => drop(fs::remove_file(&path)),
            }
        }
        others
    }

    /// The most that any of the others uses.
    pub(crate) fn largest_use(&self) -> u64 {
        self.others().iter().map(|other| other.used).max().unwrap_or(0)
    }

    /// Half of what the others' limits leave of `available` bytes. Most sandboxes use little of their
    /// limit, so however many there are, it is at least an eighth.
    pub(crate) fn default_size(&self, available: u64) -> u64 {
        let unused = self.others().into_iter().map(|other| other.limit.saturating_sub(other.used));
        let size = (unused.fold(available, u64::saturating_sub) / 2).max(available / 8);
        size.clamp(SMALLEST_DEFAULT, LARGEST_DEFAULT) >> 20 << 20
    }

    /// A default that was set when the machine had far less room is raised. The sandbox's own files
    /// count as available, so filling its disk and restarting gains it nothing.
    pub(crate) fn revised_default(&self, own: Allotment, free: u64) -> u64 {
        let size = self.default_size(free + own.used);
        if size / 2 >= own.limit { size } else { own.limit }
    }
}

fn read(path: &Path) -> Option<(PathBuf, Allotment)> {
    let entry: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    let allotment = Allotment { used: entry["used"].as_u64()?, limit: entry["limit"].as_u64()? };
    Some((entry["folder"].as_str()?.into(), allotment))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn sandbox(machine: &Path, id: &str) -> Neighbours {
        let folder = machine.join(id);
        fs::create_dir(&folder).unwrap();
        Neighbours::listed_in(machine.join("list"), id, &folder)
    }

    #[test]
    fn defaults_leave_room_for_the_others_limits_and_stay_useful_for_many() {
        let machine = tempfile::tempdir().unwrap();
        let start = |id: &str| {
            let sandbox = sandbox(machine.path(), id);
            let limit = sandbox.default_size(64 * GIB);
            sandbox.publish(Allotment { used: 0, limit });
            limit / GIB
        };
        assert_eq!(["a", "b", "c", "d", "e"].map(start), [32, 16, 8, 8, 8]);
        for id in ["a", "c", "d", "e"] {
            fs::remove_dir(machine.path().join(id)).unwrap();
        }
        assert_eq!(start("f"), 24);
    }

    #[test]
    fn a_default_from_a_full_machine_is_raised_and_that_of_a_full_sandbox_is_not() {
        let machine = tempfile::tempdir().unwrap();
        let sandbox = sandbox(machine.path(), "a");
        let small = Allotment { used: 0, limit: sandbox.default_size(1 << 20) };
        assert_eq!(small.limit, SMALLEST_DEFAULT);
        assert_eq!(sandbox.revised_default(small, 64 * GIB), 32 * GIB);
        let full = Allotment { used: 32 * GIB, limit: 32 * GIB };
        assert_eq!(sandbox.revised_default(full, 32 * GIB), 32 * GIB);
        assert_eq!(sandbox.revised_default(full, 0), 32 * GIB);
    }
}
