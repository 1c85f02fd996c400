//! Copying from a sandbox. All of a copy is fetched and judged before anything here changes.

mod auto_run;
mod checkout;
mod download;
mod folder;
mod history;
mod leftovers;
mod links;
mod listing;
mod new_rules;
mod off_limits;
mod plan;
mod report;

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use checkout::Checkout;
use download::{Staged, stage};
use listing::Listing;
pub(crate) use listing::ListingBudget;
pub use report::{HistoryEvent, Received, Refusal};

use crate::content::Content;
use crate::error::IoContext;
use crate::paths::{from_path, name_in_folder, resolved, to_path};
use crate::sandbox::{Counted, Script, argument, cut_short, read_field};
use crate::store::{Scratch, check_room, size_of_tree};
use crate::undo::{FileChange, Journal};
use crate::{Baseline, Error, Result, Transfer};

const LIST: &str = include_str!("../../inside/list.sh");
const NO_FOLDER: Error = Error::Unacceptable("a file in place of the folder");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// As cp does: the sandbox's files take the place of this machine's, and none is deleted.
    Replace,
    /// Only what the sandbox has changed is applied, deletions included, and a conflict keeps both sides.
    Merge,
}

/// What a path in the sandbox has turned out to be.
enum Source {
    Folder(Listing),
    File(Staged),
    /// A file that has gone straight to a device or a pipe.
    Streamed,
}

impl Transfer<'_> {
    /// Copies a file or a folder to `to`, or into it if that is a folder.
    pub fn receive(&self, from: &Path, to: &Path) -> Result<Received> {
        let to = destination(from, to)?;
        let scratch = self.store.scratch()?;
        match self.open(from, &scratch, Some(&to))? {
            Source::Streamed => Ok(Received::default()),
            Source::File(staged) => self.place_file(staged, &to, &scratch),
            Source::Folder(listing) => {
                let root = resolved(&to)?;
                let sandbox = self.sandbox.id();
                let mut baseline = self.store.recall(&sandbox, &listing.folder, &root)?;
                let received =
                    folder::receive(self, Mode::Replace, listing, &mut baseline, &scratch)?;
                // It only spares the next copy some work, and this one has been made.
                let _ = self.store.remember(&sandbox, &baseline);
                Ok(received)
            }
        }
    }

    /// Applies what has changed in the sandbox since a folder was sent.
    pub fn copy_back(&self, mut baseline: Baseline) -> Result<Received> {
        let scratch = self.store.scratch()?;
        match self.open(to_path(&baseline.remote), &scratch, None)? {
            Source::Folder(listing) => {
                folder::receive(self, Mode::Merge, listing, &mut baseline, &scratch)
            }
            _ => Err(NO_FOLDER),
        }
    }

    /// Lists a folder, or fetches a file that is to go to `to`.
    fn open(&self, from: &Path, scratch: &Scratch, to: Option<&Path>) -> Result<Source> {
        let from = argument(from);
        let mut is_folder = false;
        let mut open = |as_root| {
            let script = Script { source: LIST, arguments: &[&from], as_root };
            let source = script.ask(self.sandbox, b"", |answer| {
                let heading = read_field(answer, 0)?.ok_or_else(cut_short)?;
                is_folder = heading == b"folder";
                match to {
                    _ if is_folder => Listing::read(answer).map(Source::Folder),
                    Some(to) => self.fetch_file(&heading, answer, to, scratch),
                    None => Err(NO_FOLDER),
                }
            });
            (source, is_folder)
        };
        match open(false) {
            // Containers leave folders that only root can read.
            (Err(first @ Error::Sandbox(_)), true) => open(true).0.map_err(|_| first),
            (source, _) => source,
        }
    }

    fn fetch_file(
        &self,
        heading: &[u8],
        data: &mut dyn BufRead,
        to: &Path,
        scratch: &Scratch,
    ) -> Result<Source> {
        let number = |at, radix| {
            u64::from_str_radix(heading.split_str(" ").nth(at)?.to_str().ok()?, radix).ok()
        };
        let (mode, size) =
            number(1, 8).zip(number(2, 10)).ok_or(Error::Unacceptable("no file and no folder"))?;
        self.progress.expect(size);
        let mut data = Counted(data, self.progress);
        if to.metadata().is_ok_and(|found| !found.is_file()) {
            let mut device = OpenOptions::new().write(true).open(to).writing(to)?;
            return std::io::copy(&mut data, &mut device).writing(to).map(|_| Source::Streamed);
        }
        let folder = to.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        if !folder.is_dir() || to.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Error::Destination {
                path: to.to_owned(),
                why: "is in a folder that does not exist",
            });
        }
        check_room(folder, size)?;
        check_room(scratch.path(), size)?;
        stage(data, mode as u32 & 0o777, scratch.folder()?.join("file")).map(Source::File)
    }

    fn place_file(&self, staged: Staged, to: &Path, scratch: &Scratch) -> Result<Received> {
        let to = resolved(to)?;
        let name = from_path(to.file_name().unwrap_or_default());
        let folder = to.parent().unwrap_or(&to);
        let mut report = Received { folder: folder.to_owned(), ..Received::default() };
        let _alone = self.store.lock()?;
        let before = Content::of(&to)?;
        let after = match &before {
            Some(same) if *same == staged.content => return Ok(report),
            Some(Content::File { mode, .. }) => {
                plan::with_mode_of(*mode, &staged.content, &staged.file)?
            }
            _ => staged.content,
        };
        if before.is_some() { &mut report.replaced } else { &mut report.added }.push(name);
        // Copying one file must work without git, which then has none of its content.
        let no_baseline = Baseline::default();
        let checkout = Checkout::open(folder, &no_baseline, BTreeSet::new(), scratch, false);
        let uncommitted = checkout.and_then(|checkout| checkout.uncommitted(&report.replaced));
        report.uncommitted = uncommitted.map_or_else(|_| report.replaced.clone(), Vec::from_iter);
        check_room(folder, size_of_tree(&staged.file))?;
        let change = FileChange {
            staged: Some(staged.file),
            ..FileChange::new(from_path(&to), before, Some(after))
        };
        Journal { files: vec![change], ..Journal::default() }
            .commit(&self.store.new_copy()?, &to)?;
        Ok(Received { is_undoable: true, ..report })
    }
}

/// Where a copy goes. Its name is the one that the user typed, never one that the sandbox gives.
fn destination(from: &Path, typed: &Path) -> Result<PathBuf> {
    let name = name_in_folder(from);
    if !typed.is_dir() || name == "." {
        return Ok(typed.to_owned());
    }
    let to = typed.join(name);
    // An earlier copy may have put the link there.
    if to.is_symlink() {
        return Err(Error::Destination {
            path: to,
            why: "is a link; name it as the destination if it is meant",
        });
    }
    Ok(to)
}
