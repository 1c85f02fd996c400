//! Copying from a sandbox. Everything is downloaded and checked before any local file changes.

pub(crate) mod auto_run;
pub(crate) mod checkout;
mod download;
mod folder;
pub(crate) mod history;
mod leftovers;
mod links;
mod listing;
mod mode;
mod new_rules;
mod plan;
mod protected;
mod report;

use std::cell::Cell;
use std::fs::OpenOptions;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use checkout::Checkout;
use download::{Staged, stage};
use listing::Listing;
use mode::Mode;
pub use report::{Conflict, HistoryEvent, Received, Refusal};

use crate::content::Content;
use crate::disk::{Scratch, check_free_space, size_of_tree};
use crate::error::IoContext;
use crate::paths::{destination_name, from_path, resolved, to_path};
use crate::sandbox::{ProgressReader, Script, argument, expect_field};
use crate::undo::{FileChange, Journal};
use crate::{Baseline, Error, Result, Transfer};

const LIST: &str = include_str!("../../inside/list.sh");
const NOT_A_FOLDER: Error = Error::InvalidResponse("a file where a folder was expected");

/// The path that is being copied from the sandbox.
enum Source {
    Folder(Listing),
    File(Staged),
    /// A file that has been written straight to a device or a pipe.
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
                let mut baseline = self.store.load_baseline(&sandbox, &listing.folder, &root)?;
                let received =
                    folder::receive(self, Mode::Replace, listing, &mut baseline, &scratch)?;
                // The copy has succeeded, so failing to save the baseline for the next one is not an error.
                let _ = self.store.save_baseline(&sandbox, &baseline);
                Ok(received)
            }
        }
    }

    /// Applies the changes that the sandbox has made to a folder since it was sent.
    pub fn copy_back(&self, mut baseline: Baseline) -> Result<Received> {
        let scratch = self.store.scratch()?;
        match self.open(to_path(&baseline.remote), &scratch, None)? {
            Source::Folder(listing) => {
                folder::receive(self, Mode::Merge, listing, &mut baseline, &scratch)
            }
            _ => Err(NOT_A_FOLDER),
        }
    }

    /// Lists `from` if it is a folder, or downloads it if it is a file. Without `to`, it must be a folder.
    fn open(&self, from: &Path, scratch: &Scratch, to: Option<&Path>) -> Result<Source> {
        let from = argument(from);
        let is_folder = Cell::new(false);
        let read = |response: &mut dyn BufRead| {
            let header = expect_field(response)?;
            is_folder.set(header == "folder");
            match to {
                _ if is_folder.get() => Listing::read(response).map(Source::Folder),
                Some(to) => self.fetch_file(&header, response, to, scratch),
                None => Err(NOT_A_FOLDER),
            }
        };
        let args = &[from.as_os_str()];
        let open = |as_root| {
            Script { source: LIST, args, as_root }.run_with_input(self.sandbox, b"", read)
        };
        match open(false) {
            // Containers leave folders that only root can read, so try again under sudo.
            Err(first @ Error::Sandbox(_)) if is_folder.get() => open(true).map_err(|_| first),
            source => source,
        }
    }

    fn fetch_file(
        &self,
        header: &[u8],
        data: &mut dyn BufRead,
        to: &Path,
        scratch: &Scratch,
    ) -> Result<Source> {
        let number = |at, radix| {
            u64::from_str_radix(header.split_str(" ").nth(at)?.to_str().ok()?, radix).ok()
        };
        let invalid = || Error::InvalidResponse("an invalid file header");
        let mode = number(1, 8).ok_or_else(invalid)?;
        let size = number(2, 10).ok_or_else(invalid)?;
        self.progress.expect(size);
        let mut data = ProgressReader(data, self.progress);
        if to.metadata().is_ok_and(|found| !found.is_file()) {
            let mut device = OpenOptions::new().write(true).open(to).writing(to)?;
            return std::io::copy(&mut data, &mut device).writing(to).map(|_| Source::Streamed);
        }
        let folder = to.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        if !folder.is_dir() || to.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Error::destination(to, "is in a folder that does not exist"));
        }
        check_free_space(folder, size)?;
        check_free_space(scratch.path(), size)?;
        stage(data, mode as u32 & 0o777, scratch.new_folder()?.join("file")).map(Source::File)
    }

    fn place_file(&self, staged: Staged, to: &Path, scratch: &Scratch) -> Result<Received> {
        let to = resolved(to)?;
        let name = from_path(to.file_name().unwrap_or_default());
        let folder = to.parent().unwrap_or(&to);
        let mut report = Received { folder: folder.to_owned(), ..Received::default() };
        let _lock = self.store.lock()?;
        let before = Content::of(&to)?;
        let after = match &before {
            Some(same) if *same == staged.content => return Ok(report),
            Some(Content::File { mode, .. }) => {
                plan::with_mode_of(*mode, &staged.content, &staged.file)?
            }
            _ => staged.content,
        };
        if before.is_some() { &mut report.replaced } else { &mut report.added }.push(name);
        // Copying one file must work without git. The replaced file then counts as uncommitted.
        let checkout = Checkout::without_baseline(folder, scratch);
        let uncommitted = checkout.and_then(|checkout| checkout.uncommitted(&report.replaced));
        report.uncommitted = uncommitted.map_or_else(|_| report.replaced.clone(), Vec::from_iter);
        check_free_space(folder, size_of_tree(&staged.file))?;
        let mut change = FileChange::new(from_path(&to), before, Some(after));
        change.staged = Some(staged.file);
        let journal = Journal { files: vec![change], ..Journal::default() };
        self.store.add_copy(self.now, |copy| journal.commit(copy, &to))?;
        Ok(Received { is_undoable: true, ..report })
    }
}

/// The local path of a copy. Its name comes from what the user typed, never from the sandbox.
fn destination(from: &Path, typed: &Path) -> Result<PathBuf> {
    let name = destination_name(from);
    if !typed.is_dir() || name == "." {
        return Ok(typed.to_owned());
    }
    let to = typed.join(name);
    // An earlier copy from a sandbox may have planted the link.
    if to.is_symlink() {
        return Err(Error::destination(&to, "is a link; to follow it, name it as the destination"));
    }
    Ok(to)
}
