//! Writing what a sandbox sends into one folder: nothing outside it, and never through a link.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::Sent;
use super::off_limits::{Kind, OffLimits};
use crate::output;

const MAX_ENTRIES: usize = 5_000_000;
/// The most that an entry's headers may take. The tar crate holds them in memory.
const MAX_HEADERS: u64 = 1 << 20;
/// How much of this machine's disk is left free.
const SPARE: u64 = 256 << 20;
const MAX_WARNINGS: usize = 20;

/// What a file or a link holds, and whether it can be run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint(Kind, bool, [u8; 32]);

impl Fingerprint {
    /// `None` unless there is a file or a link at `path`.
    pub(super) fn of(path: &Path) -> io::Result<Option<Self>> {
        let mut digest = Sha256::new();
        let (kind, runs) = match path.symlink_metadata() {
            Ok(found) if found.is_symlink() => {
                digest.update(fs::read_link(path)?.as_os_str().as_bytes());
                (Kind::Link, false)
            }
            Ok(found) if found.is_file() => {
                let (mut file, mut block) =
                    (File::open(path)?, vec![0; found.len().clamp(1, 1 << 16) as usize]);
                while let count @ 1.. = file.read(&mut block)? {
                    digest.update(&block[..count]);
                }
                (Kind::File, found.permissions().mode() & 0o100 != 0)
            }
            Err(error)
                if ![ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                return Err(error);
            }
            _ => return Ok(None),
        };
        Ok(Some(Self(kind, runs, digest.finalize().into())))
    }
}

/// A folder that is taking in a sandbox's files.
pub(super) struct Landing {
    root: PathBuf,
    off_limits: OffLimits,
    /// Those of the files that were sent which have not come back yet.
    sent: Option<Sent>,
    changed: usize,
    warnings: usize,
}

impl Landing {
    pub(super) fn at(root: &Path, sent: Option<Sent>) -> Result<Self> {
        let made = fs::create_dir_all(root).and_then(|()| root.canonicalize());
        let root = made.with_context(|| format!("cannot use {}", root.display()))?;
        Ok(Self { off_limits: OffLimits::under(&root), root, sent, changed: 0, warnings: 0 })
    }

    /// Writes one file where the user has said.
    pub(super) fn single(to: &Path, from: impl Read, mode: u32, size: u64) -> Result<Self> {
        let folder = to.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        let landing = Self { changed: 1, ..Self::at(folder, None)? };
        let placed = landing.draft(from, mode, size).and_then(|draft| Ok(draft.persist(to)?));
        placed.map(|()| landing).with_context(|| format!("cannot write {}", to.display()))
    }

    pub(super) fn unpack(mut self, from: impl Read) -> Result<Self> {
        let allowance = Cell::new(MAX_HEADERS);
        let mut archive = tar::Archive::new(Rationed(from, &allowance));
        for (count, entry) in archive.entries()?.enumerate() {
            ensure!(count < MAX_ENTRIES, "the sandbox has sent more than 5 million files");
            let mut entry = entry.context("what the sandbox sent is damaged")?;
            ensure!(
                entry.size() < self.room(),
                "what the sandbox sends would fill this machine's disk"
            );
            allowance.set(MAX_HEADERS + entry.size());
            let path: PathBuf =
                entry.path()?.components().filter(|it| *it != Component::CurDir).collect();
            if let Err(why) = self.take(&path, &mut entry) {
                self.warn(format_args!("{} is left out: {why}", path.display()));
            }
            io::copy(&mut entry, &mut io::sink())?;
            allowance.set(MAX_HEADERS);
        }
        // The rest is padding. Reading it lets the sender end in peace.
        let _ = io::copy(&mut archive.into_inner(), &mut io::sink());
        Ok(self)
    }

    fn take(&mut self, path: &Path, entry: &mut tar::Entry<'_, impl Read>) -> Result<()> {
        ensure!(
            path.components().all(|it| matches!(it, Component::Normal(_))),
            "it is outside the folder"
        );
        let (was, header) =
            (self.sent.as_mut().map(|sent| sent.remove(path)), entry.header().clone());
        let (kind, draft) = match header.entry_type() {
            tar::EntryType::Directory if self.off_limits.forbids(path, Kind::Folder).is_some() => {
                return Ok(());
            }
            tar::EntryType::Directory => return self.make_folders(path),
            tar::EntryType::Regular => {
                let size = entry.size();
                (Kind::File, self.draft(&mut *entry, header.mode()?, size)?)
            }
            tar::EntryType::Symlink => {
                let target = entry.link_name()?.unwrap_or_default();
                let make = |at: &Path| symlink(&target, at);
                (Kind::Link, tempfile::Builder::new().make_in(&self.root, make)?.into_temp_path())
            }
            _ => anyhow::bail!("it is not a file, a folder or a symbolic link"),
        };
        let (new, mut to) = (Fingerprint::of(&draft)?, self.root.join(path));
        if was == Some(new) {
            return Ok(());
        }
        let here = if self.is_behind_link(path) { None } else { Fingerprint::of(&to)? };
        if here == new || (here.is_some() && self.off_limits.is_object(path)) {
            return Ok(());
        }
        self.off_limits.forbids(path, kind).map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))?;
        ensure!(
            kind != Kind::Link || stays_inside(path, &fs::read_link(&draft)?),
            "it is a link that leads out of the folder"
        );
        self.make_folders(path.parent().unwrap_or(path))?;
        if here.is_some() && was.is_some_and(|was| was != here) {
            to.as_mut_os_string().push(".sandbox");
            self.warn(format_args!(
                "{0} has changed here too; the sandbox's is {0}.sandbox",
                path.display()
            ));
        }
        draft.persist(to)?;
        self.changed += 1;
        Ok(())
    }

    /// A file beside the others that is not yet in its place. No mode bit but "can be run" is kept.
    fn draft(&self, from: impl Read, mode: u32, size: u64) -> Result<TempPath> {
        ensure!(size < self.room(), "it would fill this machine's disk");
        let mode = Permissions::from_mode(
            if mode & 0o100 != 0 { 0o777 } else { 0o666 } & (mode | 0o700) & !0o022,
        );
        let mut draft = tempfile::Builder::new().permissions(mode).tempfile_in(&self.root)?;
        ensure!(io::copy(&mut from.take(size), &mut draft)? == size, "it was cut short");
        Ok(draft.into_temp_path())
    }

    fn room(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.root);
        disk.map_or(u64::MAX / 2, |disk| (disk.f_bavail * disk.f_frsize).saturating_sub(SPARE))
    }

    fn is_behind_link(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|folder| self.root.join(folder).is_symlink())
    }

    fn make_folders(&self, path: &Path) -> Result<()> {
        let is_linked = self.is_behind_link(path) || self.root.join(path).is_symlink();
        ensure!(!is_linked, "there is a link in its way");
        Ok(fs::create_dir_all(self.root.join(path))?)
    }

    fn warn(&mut self, text: std::fmt::Arguments<'_>) {
        self.warnings += 1;
        if self.warnings <= MAX_WARNINGS {
            output::warn(text);
        }
    }

    /// Deletes what was sent and has not come back, and says how many files have changed in all.
    pub(super) fn finish(mut self) -> Result<usize> {
        for (path, was) in self.sent.take().unwrap_or_default() {
            let is_kept =
                self.off_limits.forbids(&path, was.0).is_some() || self.off_limits.is_object(&path);
            if !is_kept
                && !self.is_behind_link(&path)
                && Fingerprint::of(&self.root.join(&path))? == Some(was)
            {
                fs::remove_file(self.root.join(&path))?;
                self.changed += 1;
            }
        }
        if let Some(more @ 1..) = self.warnings.checked_sub(MAX_WARNINGS) {
            output::warn(format_args!("and {more} more like those"));
        }
        Ok(self.changed)
    }
}

/// Whether a link at `path` leads to somewhere in the folder, and not into git's. It may go up only
/// at its start, where the folders are known to be real ones.
fn stays_inside(path: &Path, target: &Path) -> bool {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    let is_plain =
        |part| matches!(part, Component::Normal(name) if !name.eq_ignore_ascii_case(".git"));
    ups < path.components().count() && parts().skip(ups).all(is_plain)
}

/// A reader that fails once it has given as much as it is allowed to.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a header is larger than 1 MiB"))?);
        Ok(count)
    }
}
