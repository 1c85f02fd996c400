//! The range of the machine's user and group ids to which a sandbox's ids are mapped.

use std::fs;
use std::path::Path;

use umbra_store::{AtPath, files};

use crate::SandboxError;
use crate::failure::Context;

/// Holds a symlink for each claimed range, which points to the folder of the range's sandbox.
const CLAIMS: &str = "/var/lib/umbra/ids";
/// Slot `n` starts at id `n * 65536`: far above `useradd`'s ids, and below those systemd reserves.
const SLOTS: std::ops::Range<u32> = 0x1000..0x6ff0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct IdRange {
    pub(crate) first: u32,
}

impl IdRange {
    pub(crate) const COUNT: u32 = 1 << 16;
    /// A rootless node's range: the user's subordinate ids, as the node's namespace numbers them.
    pub(crate) const SUBORDINATE: Self = Self { first: 1 };
    /// An arbitrary range, for testing whether ids can be mapped at all.
    pub(crate) const PROBE: Self = Self { first: SLOTS.start * Self::COUNT };

    /// The range of the sandbox in `folder`.
    pub(crate) fn of(folder: &Path) -> Result<Self, SandboxError> {
        if crate::userns::is_rootless() { Ok(Self::SUBORDINATE) } else { Self::claim(folder) }
    }

    /// The sandbox's own number for one of the machine's ids. An id outside the range is `nobody`.
    pub(crate) fn inside(self, id: u32) -> u16 {
        id.checked_sub(self.first).and_then(|id| id.try_into().ok()).unwrap_or(65534)
    }

    pub(crate) fn contains(self, id: u32) -> bool {
        (self.first..self.first + Self::COUNT).contains(&id)
    }

    pub(crate) fn outside(self, id: u16) -> u32 {
        self.first + u32::from(id)
    }

    /// Claims a range that no other sandbox on this machine has. A sandbox keeps its range across
    /// starts, unless its folder was copied or moved here and the range is taken.
    fn claim(folder: &Path) -> Result<Self, SandboxError> {
        let claims = Path::new(CLAIMS);
        let slot_file = folder.join("ids");
        files::create_folder(claims)?;
        let _lock = files::lock(&claims.join("lock"))?;
        let slot_of = |folder: &Path| fs::read_to_string(folder.join("ids")).ok()?.parse().ok();
        let is_free = |slot: &u32| {
            let holder = fs::read_link(claims.join(slot.to_string()));
            !holder.is_ok_and(|holder| holder != folder && slot_of(&holder) == Some(*slot))
        };
        let mut slots =
            slot_of(folder).filter(|slot| SLOTS.contains(slot)).into_iter().chain(SLOTS);
        let slot =
            slots.find(is_free).ok_or("all ranges are taken").context("find free user ids")?;
        let link = claims.join(slot.to_string());
        files::remove(&link)?;
        std::os::unix::fs::symlink(folder, &link).at(&link)?;
        if slot_of(folder) != Some(slot) {
            files::write(&slot_file, slot.to_string().as_bytes())?;
        }
        Ok(Self { first: slot * Self::COUNT })
    }

    /// Moves the owners of all files below `path` into this range, if `path` belongs to another.
    /// `path` itself is changed last, so an interrupted run is repeated.
    pub(crate) fn adopt(self, path: &Path) -> std::io::Result<()> {
        use std::os::unix::fs::{MetadataExt, lchown};
        let is_ours = |id: u32| id.wrapping_sub(self.first) < Self::COUNT;
        if is_ours(path.symlink_metadata()?.uid()) {
            return Ok(());
        }
        for entry in walkdir::WalkDir::new(path).contents_first(true) {
            let entry = entry?;
            let own = |id| Some(self.first + id % Self::COUNT);
            let found = entry.metadata()?;
            lchown(entry.path(), own(found.uid()), own(found.gid()))?;
            if found.is_file() {
                // Changing the owner has cleared the setuid bit.
                fs::set_permissions(entry.path(), found.permissions())?;
            }
        }
        Ok(())
    }
}
