//! Which of the host's user ids a sandbox's own stand for.

use std::fs;
use std::path::Path;

use umbra_store::{AtPath, files};

use crate::{Doing, SandboxError};

/// Which sandbox has each range, as links to their folders.
const CLAIMS: &str = "/var/lib/umbra/ids";
/// Far above the ids that people and `useradd` are given, and below those that systemd keeps.
const SLOTS: std::ops::Range<u32> = 0x1000..0x6ff0;

/// A range of the host's user and group ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct IdRange {
    pub(crate) first: u32,
}

impl IdRange {
    pub(crate) const COUNT: u32 = 1 << 16;
    /// What a node without root has: its user's subordinate ids, as its namespace numbers them.
    pub(crate) const SUBORDINATE: Self = Self { first: 1 };
    /// Any range will do to see whether one can be mapped.
    pub(crate) const PROBE: Self = Self { first: SLOTS.start * Self::COUNT };

    /// A range that no other sandbox on this machine has. It stays the same from one start to the
    /// next, unless the folder has been copied or has come from another machine.
    pub(crate) fn claim(folder: &Path) -> Result<Self, SandboxError> {
        let claims = Path::new(CLAIMS);
        let note = folder.join("ids");
        files::create_folder(claims)?;
        let _alone = files::lock(&claims.join("lock"))?;
        let slot_of = |folder: &Path| fs::read_to_string(folder.join("ids")).ok()?.parse().ok();
        let is_free = |slot: &u32| {
            let holder = fs::read_link(claims.join(slot.to_string()));
            !holder.is_ok_and(|holder| holder != folder && slot_of(&holder) == Some(*slot))
        };
        let mut slots =
            slot_of(folder).filter(|slot| SLOTS.contains(slot)).into_iter().chain(SLOTS);
        let slot = slots.find(is_free).ok_or("all are taken").doing("find free user ids")?;
        let link = claims.join(slot.to_string());
        files::remove(&link)?;
        std::os::unix::fs::symlink(folder, &link).at(&link)?;
        if slot_of(folder) != Some(slot) {
            files::write(&note, slot.to_string().as_bytes())?;
        }
        Ok(Self { first: slot * Self::COUNT })
    }

    /// Gives every file below `path` to this range, if another has it. `path` itself goes last, so
    /// that an interrupted run is made again.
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
