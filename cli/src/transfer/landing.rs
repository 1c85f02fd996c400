//! Writing what a sandbox sends into one folder: nothing outside it, and never through a link.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use tempfile::TempPath;

use super::off_limits::{OffLimits, folded, is_head};
use super::survey::{Fingerprint, Sent};
use crate::output::{self, counted};

const MAX_ENTRIES: usize = 5_000_000;
const MAX_REPOSITORIES: usize = 1000;
/// The most that an entry's headers may take. The tar crate holds them in memory.
const MAX_HEADERS: u64 = 1 << 20;
/// No system takes a longer one, and checking a path costs the square of its length.
const MAX_PATH: usize = 4096;
/// How much of this machine's disk is left free.
const SPARE: u64 = 256 << 20;
const MAX_WARNINGS: usize = 20;
const MAX_LINK_DEPTH: usize = 8;

/// Why something is left out on purpose. Any other error fails the copy.
#[derive(Debug)]
struct Refused(&'static str);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

const GITS: Refused = Refused("it could change git's hooks or configuration");

/// A folder that is taking in a sandbox's files.
pub(super) struct Landing {
    root: PathBuf,
    off_limits: OffLimits,
    /// Those of the files that were sent which have not come back yet.
    sent: Option<Sent>,
    /// Files that take the place of a folder, once that has been emptied.
    waiting: Vec<(PathBuf, TempPath)>,
    /// The folders that are repositories in the sandbox.
    repositories: Vec<PathBuf>,
    changed: usize,
    warnings: usize,
    failures: usize,
}

impl Landing {
    pub(super) fn at(root: &Path, sent: Option<Sent>) -> Result<Self> {
        let made = fs::create_dir_all(root).and_then(|()| root.canonicalize());
        let root = made.with_context(|| format!("cannot use {}", root.display()))?;
        let (waiting, repositories) = Default::default();
        Ok(Self {
            off_limits: OffLimits::under(&root)?,
            root,
            sent,
            waiting,
            repositories,
            changed: 0,
            warnings: 0,
            failures: 0,
        })
    }

    pub(super) fn unpack(mut self, from: impl Read) -> Result<Self> {
        let allowance = Cell::new(MAX_HEADERS);
        let mut archive = tar::Archive::new(Rationed(from, &allowance));
        for (count, entry) in archive.entries()?.enumerate() {
            ensure!(count < MAX_ENTRIES, "the sandbox has sent more than 5 million files");
            let mut entry = entry.context("what the sandbox sent is damaged")?;
            ensure!(
                entry.size() < room(&self.root),
                "what the sandbox sends would fill this machine's disk"
            );
            allowance.set(MAX_HEADERS + entry.size());
            ensure!(entry.path_bytes().len() <= MAX_PATH, "a path is longer than 4096 bytes");
            let path: PathBuf =
                entry.path()?.components().filter(|it| *it != Component::CurDir).collect();
            if let Err(why) = self.take(&path, &mut entry) {
                self.failures += usize::from(!why.is::<Refused>());
                self.warn(format_args!("{} is left out: {}", path.display(), why.root_cause()));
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
            Refused("it is outside the folder")
        );
        if let Some(top) = path.parent().filter(|_| path.ends_with(".git")) {
            ensure!(!self.off_limits.forbids(top, true) && !self.is_behind_link(path), GITS);
            ensure!(
                self.repositories.len() < MAX_REPOSITORIES,
                "there are more than 1,000 repositories"
            );
            self.repositories.push(top.to_owned());
            return Ok(());
        }
        let (was, to) = (self.sent.as_mut().map(|sent| sent.remove(path)), self.root.join(path));
        let draft = match (entry.header().entry_type(), entry.header().mode()?) {
            (tar::EntryType::Directory, _) if self.off_limits.forbids(path, true) => return Ok(()),
            (tar::EntryType::Directory, _) => None,
            (tar::EntryType::Regular, mode) => Some(draft(&self.root, &mut *entry, mode)?),
            (tar::EntryType::Symlink, _) => {
                let target = entry.link_name()?.unwrap_or_default();
                Some(
                    tempfile::Builder::new()
                        .make_in(&self.root, |at| symlink(&target, at))?
                        .into_temp_path(),
                )
            }
            _ => bail!(Refused("it is not a file, a folder or a symbolic link")),
        };
        let new = draft.as_deref().map_or(Ok(Some(Fingerprint::Folder)), Fingerprint::of)?;
        if was.as_ref() == Some(&new) {
            return Ok(());
        }
        ensure!(!self.is_behind_link(path), Refused("there is a link in its way"));
        let here = Fingerprint::of(&to)?;
        let is_untouched = was.as_ref().map(|was| *was == here);
        match draft {
            _ if here == new => Ok(()),
            _ if self.off_limits.forbids(path, false) && (draft.is_some() || here.is_some()) => {
                bail!(GITS)
            }
            None => {
                if here.is_some() && is_untouched == Some(true) {
                    fs::remove_file(&to)?;
                }
                ensure!(!to.is_symlink(), Refused("there is a link in its way"));
                Ok(fs::create_dir_all(to)?)
            }
            Some(draft) => {
                ensure!(!is_head(path, &draft), GITS);
                fs::create_dir_all(to.parent().unwrap_or(&to))?;
                let leads_out = fs::read_link(&draft)
                    .is_ok_and(|target| !self.stays_inside(&to, &target, MAX_LINK_DEPTH));
                ensure!(!leads_out, Refused("it is a link that leads out of the folder"));
                if here == Some(Fingerprint::Folder) && was.is_some() {
                    self.waiting.push((path.to_owned(), draft));
                    return Ok(());
                }
                self.place(path, draft, here.is_some() && is_untouched == Some(false))
            }
        }
    }

    fn place(&mut self, path: &Path, draft: TempPath, is_taken: bool) -> Result<()> {
        let mut to = self.root.join(path);
        if is_taken {
            to.as_mut_os_string().push(".sandbox");
            self.warn(format_args!(
                "{0} has changed here too; the sandbox's is {0}.sandbox",
                path.display()
            ));
        }
        draft.persist(to).map_err(|failed| failed.error)?;
        self.changed += 1;
        Ok(())
    }

    fn is_behind_link(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|folder| self.root.join(folder).is_symlink())
    }

    /// Whether a link at `link` leads to somewhere in the folder, and not into git's, as do the links
    /// on its way. It may go up only at its start, where the folders are known to be real ones.
    fn stays_inside(&self, link: &Path, target: &Path, depth: usize) -> bool {
        let Some(Ok(mut at)) = link.parent().map(Path::canonicalize).filter(|_| depth > 0) else {
            return false;
        };
        let mut parts = target.components().filter(|part| *part != Component::CurDir).peekable();
        while parts.next_if_eq(&Component::ParentDir).is_some() {
            at.pop();
        }
        at.starts_with(&self.root)
            && parts.all(|part| {
                at.push(part);
                matches!(part, Component::Normal(name) if folded(name) != ".git")
                    && fs::read_link(&at)
                        .ok()
                        .is_none_or(|next| self.stays_inside(&at, &next, depth - 1))
            })
    }

    fn warn(&mut self, text: std::fmt::Arguments<'_>) {
        self.warnings += 1;
        if self.warnings <= MAX_WARNINGS {
            output::warn(text);
        }
    }

    /// Deletes what was sent and has not come back. Gives the number of files that have changed in
    /// all, and the repositories, whose commits are yet to be fetched.
    pub(super) fn finish(mut self) -> Result<(usize, Vec<PathBuf>)> {
        ensure!(self.failures == 0, "{} could not be written", counted(self.failures, "file"));
        for (path, was) in self.sent.take().unwrap_or_default().into_iter().rev() {
            let to = self.root.join(&path);
            if self.off_limits.forbids(&path, false) || self.is_behind_link(&path) {
                continue;
            } else if was == Fingerprint::Folder {
                // It stays if something new is in it.
                let _ = fs::remove_dir(to);
            } else if Fingerprint::of(&to)? == Some(was) {
                fs::remove_file(to)?;
                self.changed += 1;
            }
        }
        for (path, draft) in std::mem::take(&mut self.waiting) {
            ensure!(
                !self.is_behind_link(&path),
                "there is a link in the way of {}",
                path.display()
            );
            self.place(&path, draft, fs::remove_dir(self.root.join(&path)).is_err())?;
        }
        if let Some(more @ 1..) = self.warnings.checked_sub(MAX_WARNINGS) {
            output::warn(format_args!("and {more} more like those"));
        }
        let repositories = self
            .repositories
            .iter()
            .filter(|top| !self.is_behind_link(&top.join(".git")) && self.root.join(top).is_dir());
        Ok((self.changed, repositories.cloned().collect()))
    }
}

/// A file in `folder` that is not yet in its place. No mode bit but "can be run" is kept.
pub(super) fn draft(folder: &Path, from: impl Read, mode: u32) -> Result<TempPath> {
    let mode =
        Permissions::from_mode(if mode & 0o100 != 0 { 0o755 } else { 0o644 } & (mode | 0o700));
    let (mut draft, room) =
        (tempfile::Builder::new().permissions(mode).tempfile_in(folder)?, room(folder));
    let file: &mut File = draft.as_file_mut();
    ensure!(io::copy(&mut from.take(room), file)? < room, "it would fill this machine's disk");
    Ok(draft.into_temp_path())
}

fn room(folder: &Path) -> u64 {
    let disk = rustix::fs::statvfs(folder);
    disk.map_or(u64::MAX / 2, |disk| (disk.f_bavail * disk.f_frsize).saturating_sub(SPARE))
}

/// A reader that fails once it has given as much as it is allowed to, and at an early end.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if count == 0 && self.1.get() > MAX_HEADERS {
            return Err(io::Error::other("what the sandbox sent is cut short"));
        }
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a header is larger than 1 MiB"))?);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[ignore = "takes minutes"]
    #[test]
    fn a_copy_has_up_to_five_million_files() {
        let (root, mut header) = (tempfile::tempdir().unwrap(), tar::Header::new_ustar());
        header.set_entry_type(tar::EntryType::Directory);
        header.set_path("folder").unwrap();
        header.set_mode(0o755);
        header.set_size(0);
        header.set_cksum();
        let thousand = &header.as_bytes().repeat(1000);
        let unpack = |thousands: usize| {
            let (reader, mut writer) = io::pipe().unwrap();
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    (0..thousands).try_for_each(|_| writer.write_all(thousand))?;
                    writer.write_all(&[0; 1024])
                });
                Landing::at(root.path(), None)?.unpack(reader)?.finish()
            })
        };
        unpack(5000).unwrap();
        assert!(unpack(usize::MAX).unwrap_err().to_string().contains("5 million files"));
    }
}
