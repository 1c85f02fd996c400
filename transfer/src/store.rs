//! The device's records of its copies, and their retention.
//!
//! ```text
//! copies/TIME/        one copy from a sandbox: see `undo::Journal`
//! baselines/A/B       A is a digest of the sandbox's id and folder, B of the local folder
//! scratch/NAME/       temporary files of a copy in progress
//! exposed, guarded    see `FileList`
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bstr::BString;
use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};

use crate::disk::{self, Scratch, create_private_folder, size_of_tree};
use crate::paths::{from_path, resolved, to_path};
use crate::{Baseline, Result, state_file};

/// How long a copy can be undone. Undoing or redoing one may need unreachable objects, and by default git
/// keeps those for the same time.
pub const UNDO_RETENTION: Duration = Duration::from_secs(14 * 86_400);
/// Past this many bytes in total, the oldest copies are deleted. The newest is kept at any size.
const MAX_SIZE: u64 = 5 << 30;
const SIZE_FILE: &str = "size";

/// The folder in which copies are recorded. It is created by the first copy.
#[derive(Debug, Clone)]
pub struct Store {
    path: PathBuf,
    /// Umbra's own folders, such as the home, which holds the device's key.
    own_folders: Vec<PathBuf>,
}

/// Lists of private files that git would now share because of a sandbox's changes. They are still not sent.
#[derive(Debug, Clone, Copy)]
pub(crate) enum FileList {
    /// Files that git ignored until a copy changed the ignore rules. They count as ignored until tracked.
    Exposed,
    /// Files whose path a sandbox has committed. Once tracked, they are sent only while they match `HEAD`.
    Guarded,
}

impl Store {
    /// The store at `path`, which must be absolute and need not exist. If the store or one of `own_folders`
    /// lies inside a copied folder, copies neither read nor write it.
    pub fn at(path: PathBuf, own_folders: &[&Path]) -> Self {
        let own_folders = own_folders.iter().map(PathBuf::from).chain([path.clone()]).collect();
        Self { path, own_folders }
    }

    /// Those of Umbra's own folders that are below `root`, as relative paths.
    pub(crate) fn own_folders_in(&self, root: &Path) -> Vec<BString> {
        let within =
            |folder: &PathBuf| Some(from_path(resolved(folder).ok()?.strip_prefix(root).ok()?));
        self.own_folders.iter().filter_map(within).filter(|path| !path.is_empty()).collect()
    }

    /// Stops other processes from applying copies or changing the store, until the file is dropped.
    pub(crate) fn lock(&self) -> Result<File> {
        create_private_folder(&self.path)?;
        disk::lock(&self.path)
    }

    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let _lock = self.lock()?;
        Scratch::new_in(&self.path.join("scratch"))
    }

    /// The folders of the recorded copies, oldest first.
    pub(crate) fn copies(&self) -> Vec<PathBuf> {
        let mut copies = entries(&self.path.join("copies"));
        copies.sort();
        copies
    }

    /// Creates the folder of a new copy, has `fill` write to it, and then enforces the store's limits. The
    /// folder sorts last even if the clock has gone back. The caller must hold the lock.
    pub(crate) fn add_copy(
        &self,
        now: SystemTime,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let number = |copy: &PathBuf| copy.file_name()?.to_str()?.parse::<u64>().ok();
        let last = self.copies().iter().filter_map(number).max().unwrap_or(0);
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let folder = self.path.join(format!("copies/{:012}", now.max(last + 1)));
        create_private_folder(&folder)?;
        fill(&folder).map(|()| self.prune_to(MAX_SIZE))
    }

    /// Deletes copies and baselines that are past their limits, and whatever killed copies have left.
    ///
    /// Call this once, at the start of a command. A copy that adds to the store prunes it afterwards.
    pub fn prune(&self) -> Result<()> {
        if self.path.exists() {
            let _lock = self.lock()?;
            self.prune_to(MAX_SIZE);
        }
        Ok(())
    }

    pub(crate) fn prune_to(&self, limit: u64) {
        // A folder that cannot be deleted now is tried again next time.
        let delete = |folder: PathBuf| drop(fs::remove_dir_all(folder));
        // A copy that was killed before it changed anything has neither of these.
        let is_recorded =
            |copy: &PathBuf| copy.join("summary").exists() || copy.join("left").exists();
        let (recorded, killed): (Vec<_>, Vec<_>) = self.copies().into_iter().partition(is_recorded);
        killed.into_iter().for_each(delete);
        let mut total = 0;
        for (rank, copy) in recorded.into_iter().rev().enumerate() {
            total += size_of_copy(&copy);
            if has_expired(&copy) || (rank > 0 && total > limit) {
                delete(copy);
            }
        }
        let baselines = entries(&self.path.join("baselines"));
        baselines.into_iter().filter(|folder| has_expired(folder)).for_each(delete);
        let is_unlocked = |path: &PathBuf| File::open(path).is_ok_and(|it| it.try_lock().is_ok());
        entries(&self.path.join("scratch")).into_iter().filter(is_unlocked).for_each(delete);
    }

    /// Saves a baseline for later copies between the same two folders. `sandbox` is the sandbox's id.
    pub fn save_baseline(&self, sandbox: &str, baseline: &Baseline) -> Result<()> {
        let folder = self.baselines_of(sandbox, &baseline.remote);
        create_private_folder(&folder)?;
        baseline.save(&folder.join(digest(&baseline.local)))
    }

    /// The baseline between the sandbox's folder `remote` and `local`. If there is none, the result lists
    /// only the repositories that were sent to `remote` from other folders, so that their remotes are known.
    pub(crate) fn load_baseline(
        &self,
        sandbox: &str,
        remote: &[u8],
        local: &Path,
    ) -> Result<Baseline> {
        let folder = self.baselines_of(sandbox, remote);
        let local = from_path(local);
        if let Some(baseline) = Baseline::load(&folder.join(digest(&local)))? {
            return Ok(baseline);
        }
        let others = entries(&folder).into_iter().filter_map(|it| Baseline::load(&it).ok()?);
        let mut repositories = BTreeMap::from_iter(others.flat_map(|it| it.repositories));
        repositories.values_mut().for_each(|repository| repository.refs.clear());
        Ok(Baseline { local, remote: remote.into(), repositories, ..Baseline::default() })
    }

    fn baselines_of(&self, sandbox: &str, remote: &[u8]) -> PathBuf {
        self.path.join("baselines").join(digest(&[sandbox.as_bytes(), remote].join(&0)))
    }

    /// The absolute paths on a list.
    pub(crate) fn files(&self, list: FileList) -> Result<BTreeSet<BString>> {
        Ok(state_file::load(&self.path_of(list))?.unwrap_or_default())
    }

    /// Replaces a list with those of `files` that still exist.
    pub(crate) fn set_files(&self, list: FileList, mut files: BTreeSet<BString>) -> Result<()> {
        files.retain(|file| to_path(file).symlink_metadata().is_ok());
        state_file::save(&self.path_of(list), &files)
    }

    fn path_of(&self, list: FileList) -> PathBuf {
        match list {
            FileList::Exposed => self.path.join("exposed"),
            FileList::Guarded => self.path.join("guarded"),
        }
    }
}

fn has_expired(folder: &Path) -> bool {
    let modified = folder.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > UNDO_RETENTION))
}

/// The size is cached in the copy's folder, so that each copy is measured only once.
fn size_of_copy(copy: &Path) -> u64 {
    let cache = copy.join(SIZE_FILE);
    let cached = fs::read_to_string(&cache).unwrap_or_default();
    cached.strip_suffix('\n').and_then(|size| size.parse().ok()).unwrap_or_else(|| {
        let size = size_of_tree(copy);
        let _ = fs::write(cache, format!("{size}\n"));
        size
    })
}

/// Must be called before the contents of a copy's folder change.
pub(crate) fn clear_cached_size(copy: &Path) {
    let _ = fs::remove_file(copy.join(SIZE_FILE));
}

fn digest(bytes: &[u8]) -> String {
    HEXLOWER.encode(&Sha256::digest(bytes)[..16])
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
