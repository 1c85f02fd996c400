//! What this machine keeps of its copies, and for how long.
//!
//! ```text
//! copies/TIME/        one copy that came back: see `undo::Journal`
//! baselines/A/B       by the digests of the sandbox's folder and of this machine's
//! scratch/NAME/       the files of a copy that is under way
//! exposed, guarded    see `FileList`
//! ```

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bstr::BString;
use data_encoding::HEXLOWER;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempDir};
use walkdir::WalkDir;

use crate::error::IoContext;
use crate::paths::{from_path, resolved, to_path};
use crate::{Baseline, Error, Result};

/// How long a copy can be undone. git keeps unreachable objects for as long by default, and undoing
/// or redoing a copy may need some.
pub const KEPT_FOR: Duration = Duration::from_secs(14 * 86_400);
/// Past this many bytes, the oldest copies are forgotten. The newest one never is.
const MAX_KEPT: u64 = 5 << 30;
/// How much of a disk a copy leaves free.
const SPARE: u64 = 256 << 20;
const SIZE: &str = "size";
/// The first line of each file that is stored here, before its CBOR.
const HEADER: &[u8] = b"umbra-copy-1\n";

/// The folder in which copies are recorded. Nothing is written to it until there is one.
#[derive(Debug, Clone)]
pub struct Store {
    path: PathBuf,
    /// The program's own folders, such as the one that has the device's key.
    own_folders: Vec<PathBuf>,
}

/// Lists of private files that git would now share because of what a sandbox did. They stay out of sandboxes.
#[derive(Debug, Clone, Copy)]
pub(crate) enum FileList {
    /// git ignored them until a copy changed its rules. They count as ignored until they are tracked.
    Exposed,
    /// A sandbox's commit has their path. They stay, even if tracked, while they differ from `HEAD`'s.
    Guarded,
}

impl FileList {
    fn name(self) -> &'static str {
        match self {
            Self::Exposed => "exposed",
            Self::Guarded => "guarded",
        }
    }
}

/// A private folder that is deleted when it is dropped, or by a later copy if this process is killed.
pub(crate) struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Makes a new, empty folder in it.
    pub(crate) fn folder(&self) -> Result<PathBuf> {
        Ok(TempDir::new_in(self.path()).writing(self.path())?.keep())
    }
}

impl Store {
    /// The store at `path`, which must be absolute and need not exist. If it or one of `own_folders` lies
    /// within a folder that is copied, nothing is taken from it or written to it.
    pub fn at(path: PathBuf, own_folders: &[&Path]) -> Self {
        let own_folders =
            own_folders.iter().copied().chain([path.as_path()]).map(Into::into).collect();
        Self { path, own_folders }
    }

    /// Those of the program's own folders that are below `root`, relative to it.
    pub(crate) fn own_folders_in(&self, root: &Path) -> Vec<BString> {
        let within =
            |folder: &PathBuf| Some(from_path(resolved(folder).ok()?.strip_prefix(root).ok()?));
        self.own_folders.iter().filter_map(within).filter(|path| !path.is_empty()).collect()
    }

    /// Keeps other processes from changing a folder or this store, until the file is dropped.
    pub(crate) fn lock(&self) -> Result<File> {
        create_private(&self.path)?;
        let lock = File::open(&self.path).reading(&self.path)?;
        lock.lock().doing("lock", &self.path)?;
        Ok(lock)
    }

    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let _alone = self.lock()?;
        let all = self.path.join("scratch");
        create_private(&all)?;
        let folder = TempDir::new_in(&all).writing(&all)?;
        let lock = File::open(&folder).reading(folder.path())?;
        lock.lock().doing("lock", folder.path())?;
        Ok(Scratch { folder, _lock: lock })
    }

    /// The folders of the copies that came back, oldest first.
    pub(crate) fn copies(&self) -> Vec<PathBuf> {
        let mut copies = entries(&self.path.join("copies"));
        copies.sort();
        copies
    }

    /// Makes the folder of a copy that is newer than all others, whatever the clock says.
    pub(crate) fn new_copy(&self) -> Result<PathBuf> {
        let number = |copy: &PathBuf| copy.file_name()?.to_str()?.parse::<u64>().ok();
        let last = self.copies().iter().filter_map(number).max().unwrap_or(0);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let folder = self.path.join(format!("copies/{:012}", now.max(last + 1)));
        create_private(&folder).map(|()| folder)
    }

    /// Deletes what is past its limit of age or size, and what killed copies have left.
    pub fn prune(&self) -> Result<()> {
        if !self.path.exists() {
            return Ok(());
        }
        let _alone = self.lock()?;
        self.prune_to(MAX_KEPT);
        Ok(())
    }

    pub(crate) fn prune_to(&self, limit: u64) {
        let is_old = |path: &PathBuf| {
            let age =
                path.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
            age.is_some_and(|age| age > KEPT_FOR)
        };
        let is_abandoned = |path: &PathBuf| File::open(path).is_ok_and(|it| it.try_lock().is_ok());
        let mut total = 0;
        // A copy that was killed before it had changed anything has neither of these.
        let is_finished =
            |copy: &PathBuf| copy.join("summary").exists() || copy.join("left").exists();
        let (finished, unfinished): (Vec<_>, Vec<_>) =
            self.copies().into_iter().partition(is_finished);
        let copies = finished.into_iter().rev().enumerate().filter(|(rank, copy)| {
            total += size_of_copy(copy);
            is_old(copy) || (*rank > 0 && total > limit)
        });
        let baselines = entries(&self.path.join("baselines")).into_iter().filter(is_old);
        let scratch = entries(&self.path.join("scratch")).into_iter().filter(is_abandoned);
        for folder in copies.map(|(_, copy)| copy).chain(unfinished).chain(baselines).chain(scratch)
        {
            // What cannot be deleted now is tried again by the next copy.
            let _ = fs::remove_dir_all(folder);
        }
    }

    /// Records a baseline for later copies between the same two folders.
    pub fn remember(&self, sandbox: &str, baseline: &Baseline) -> Result<()> {
        let folder = self.baselines_of(sandbox, &baseline.remote);
        create_private(&folder)?;
        baseline.save(&folder.join(digest(&baseline.local)))
    }

    /// The baseline between a sandbox's folder and `local`. If there is none, the result has only
    /// the repositories that were sent to the sandbox's folder from somewhere else.
    pub(crate) fn recall(&self, sandbox: &str, remote: &[u8], local: &Path) -> Result<Baseline> {
        let folder = self.baselines_of(sandbox, remote);
        let local = from_path(local);
        if let Some(baseline) = Baseline::load(&folder.join(digest(&local)))? {
            return Ok(baseline);
        }
        let others = entries(&folder).into_iter().filter_map(|it| Baseline::load(&it).ok()?);
        let mut repositories =
            std::collections::BTreeMap::from_iter(others.flat_map(|it| it.repositories));
        repositories.values_mut().for_each(|repository| repository.refs.clear());
        Ok(Baseline { local, remote: remote.into(), repositories, ..Baseline::default() })
    }

    fn baselines_of(&self, sandbox: &str, remote: &[u8]) -> PathBuf {
        self.path.join("baselines").join(digest(&[sandbox.as_bytes(), remote].join(&0)))
    }

    /// The absolute paths on one of the lists.
    pub(crate) fn files(&self, list: FileList) -> Result<BTreeSet<BString>> {
        Ok(load(&self.path.join(list.name()))?.unwrap_or_default())
    }

    /// Replaces a list with `files`, but for any that no longer exist.
    pub(crate) fn set_files(
        &self,
        list: FileList,
        files: impl Iterator<Item = BString>,
    ) -> Result<()> {
        let existing = files.filter(|file| to_path(file).symlink_metadata().is_ok());
        save(&self.path.join(list.name()), &BTreeSet::from_iter(existing))
    }
}

/// It is noted in the copy's folder, so that each copy is measured once and not by every later one.
fn size_of_copy(copy: &Path) -> u64 {
    let note = copy.join(SIZE);
    let noted =
        fs::read_to_string(&note).ok().and_then(|text| text.strip_suffix('\n')?.parse().ok());
    noted.unwrap_or_else(|| {
        let size = size_of_tree(copy);
        let _ = fs::write(note, format!("{size}\n"));
        size
    })
}

/// To be called before what a copy's folder holds is changed.
pub(crate) fn forget_size(copy: &Path) {
    let _ = fs::remove_file(copy.join(SIZE));
}

fn digest(bytes: &[u8]) -> String {
    HEXLOWER.encode(&Sha256::digest(bytes)[..16])
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub(crate) fn size_of_tree(folder: &Path) -> u64 {
    let files = WalkDir::new(folder).into_iter().flatten();
    files.filter_map(|entry| entry.metadata().ok()).map(|found| found.len()).sum()
}

pub(crate) fn create_private(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).writing(folder)
}

/// How many bytes may still be written to the disk of `path`, which need not exist.
pub(crate) fn room(path: &Path) -> u64 {
    let disk = path.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    // Some network file systems report no size at all.
    let disk = disk.filter(|disk| disk.f_blocks > 0);
    disk.map_or(u64::MAX / 2, |disk| (disk.f_bavail * disk.f_frsize).saturating_sub(SPARE))
}

pub(crate) fn check_room(path: &Path, bytes: u64) -> Result<()> {
    if bytes <= room(path) { Ok(()) } else { Err(Error::DiskFull(path.to_owned())) }
}

pub(crate) fn save(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        let mut draft = BufWriter::new(NamedTempFile::new_in(folder)?);
        draft.write_all(HEADER)?;
        ciborium::into_writer(value, &mut draft).map_err(io::Error::other)?;
        let draft = draft.into_inner()?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().writing(path)
}

pub(crate) fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || -> io::Result<T> {
        let mut file = BufReader::new(File::open(path)?);
        if !file.fill_buf()?.starts_with(HEADER) {
            return Err(io::Error::other("it is damaged, or from a newer umbra"));
        }
        file.consume(HEADER.len());
        ciborium::from_reader(file).map_err(|_| io::Error::other("it is damaged"))
    };
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).reading(path),
    }
}
