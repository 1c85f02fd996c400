//! Copying into a sandbox.

mod archive;
mod earlier;
mod export;
mod keys;
mod selection;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, Write};
use std::path::Path;

pub(crate) use archive::Archive;
use bstr::BString;
pub use earlier::Earlier;
use earlier::Seed;
pub(crate) use export::export;
use export::{Export, export_all};
pub use keys::{assigns_key, may_hold_key};
use selection::{Selection, select};
use umbra_rules::Scanner;

use crate::content::StatHash;
use crate::disk::{Scratch, size_of_tree};
use crate::error::IoContext;
use crate::paths::{destination_name, from_path, join, nul_terminated, to_path, under};
use crate::sandbox::{ListingBudget, Script, argument, expect_field, read_field};
use crate::{Baseline, Result, Transfer};

const PUT: &str = include_str!("../../inside/put.sh");

/// The report of sending a folder.
#[derive(Debug)]
pub struct Sent {
    /// The state that both sides now share.
    pub baseline: Baseline,
    /// Paths that were not sent because git ignores them. A folder ends with `/`.
    pub ignored: Vec<BString>,
    /// Paths that were not sent because they contain a key.
    pub withheld: Vec<BString>,
    /// The ref prefix under which the sandbox saved its own commits and edits, if the copy replaced any.
    pub replaced_work: Option<BString>,
}

impl Transfer<'_> {
    /// Copies a file or a folder to `to`, or into it if that is a folder. A single file is sent unchecked,
    /// and returns `None`. From a folder, untracked files in which `scanner` finds a key are withheld.
    pub fn send(&self, from: &Path, to: &Path, scanner: &Scanner) -> Result<Option<Sent>> {
        if from.metadata().reading(from)?.is_dir() {
            return self.send_folder(from, to, scanner, Earlier::Unknown).map(Some);
        }
        let args = [&argument(to), destination_name(from), "file".as_ref()];
        let script = Script { source: PUT, args: &args, as_root: false };
        self.send_file(&script, from, &self.store.scratch()?).map(|()| None)
    }

    /// Like [`send`](Self::send) for a folder, where `to` may hold an `earlier` copy of it.
    pub fn send_folder(
        &self,
        from: &Path,
        to: &Path,
        scanner: &Scanner,
        earlier: Earlier<'_>,
    ) -> Result<Sent> {
        let scratch = self.store.scratch()?;
        let root = from.canonicalize().reading(from)?;
        let selection = select(self, &root, scanner, &scratch)?;
        let seed = earlier.clear(self.sandbox, to, &root, &selection)?;
        let args = [&argument(to), destination_name(from), "folder".as_ref()];
        let script = Script { source: PUT, args: &args, as_root: false };
        let write =
            |to: &mut dyn Write| self.write_folder(to, &root, selection, seed, scanner, &scratch);
        let (mut sent, response) = script.run(self.sandbox, write, PutResponse::read)?;
        for (path, synced) in &mut sent.baseline.files {
            synced.remote = response.stats.get(path).copied();
        }
        sent.baseline.remote = response.folder;
        Ok(Sent { replaced_work: response.replaced_work, ..sent })
    }

    fn send_file(&self, script: &Script<'_>, from: &Path, scratch: &Scratch) -> Result<()> {
        let found = from.metadata().reading(from)?;
        // tar needs the size first, so spool a pipe or a file in /proc, whose size is unknown.
        let file = if found.is_file() && found.len() > 0 {
            from.canonicalize().reading(from)?
        } else {
            let spooled = scratch.path().join("file");
            let mut source = File::open(from).reading(from)?;
            let mut spool = File::create(&spooled).writing(&spooled)?;
            std::io::copy(&mut source, &mut spool).reading(from)?;
            fs::set_permissions(&spooled, found.permissions()).writing(&spooled)?;
            spooled
        };
        self.progress.expect(size_of_tree(&file));
        let write = |to: &mut dyn Write| {
            let mut archive = Archive::new(to, self.progress);
            archive.add("files".as_ref(), &file)?;
            archive.finish()
        };
        script.run(self.sandbox, write, |_| Ok(())).map(drop)
    }

    /// Writes the archive of the folder `root`. The result lacks the parts that only the sandbox knows.
    fn write_folder(
        &self,
        to: &mut dyn Write,
        root: &Path,
        selection: Selection,
        mut seed: Seed<'_>,
        scanner: &Scanner,
        scratch: &Scratch,
    ) -> Result<Sent> {
        let mut archive = Archive::new(to, self.progress);
        let mut baseline = Baseline {
            local: from_path(root),
            files: std::mem::take(&mut seed.unchanged),
            ..Baseline::default()
        };
        let exports = std::thread::scope(|scope| {
            // git packs the history while the files are being sent.
            let exports = scope.spawn(|| export_all(&selection, seed.baseline, scanner, scratch));
            self.add_files(&mut archive, &selection, &mut baseline)?;
            exports.join().expect("exporting does not panic")
        })?;
        self.add_repositories(&mut archive, exports, &mut baseline)?;
        archive.finish()?;
        baseline.include = self.include.patterns().to_vec();
        baseline.keys = selection.keys;
        baseline.ignore_rules = selection.ignore_rules;
        let ignored = Vec::from_iter(selection.ignored);
        let withheld = Vec::from_iter(selection.withheld);
        Ok(Sent { baseline, ignored, withheld, replaced_work: None })
    }

    fn add_files(
        &self,
        archive: &mut Archive<'_>,
        selection: &Selection,
        baseline: &mut Baseline,
    ) -> Result<()> {
        let new = Vec::from_iter(
            selection.entries.iter().filter(|(path, _)| !baseline.files.contains_key(*path)),
        );
        self.progress.expect(new.iter().map(|(_, entry)| entry.size).sum());
        archive.add("files".as_ref(), baseline.folder())?;
        for (path, selected) in new {
            let local = under(baseline.folder(), path);
            if let Some(mut synced) = archive.add(to_path(&join(b"files", path)), &local)? {
                synced.is_shared = !selected.is_included;
                baseline.files.insert(path.clone(), synced);
            }
        }
        Ok(())
    }

    pub(crate) fn add_repositories(
        &self,
        archive: &mut Archive<'_>,
        exports: Vec<Export>,
        baseline: &mut Baseline,
    ) -> Result<()> {
        let git_paths = nul_terminated(exports.iter().map(|export| &export.git_path));
        for (number, export) in exports.into_iter().enumerate() {
            let files = export.files.values().filter(|path| path.is_file());
            self.progress.expect(files.map(|file| size_of_tree(file)).sum());
            for (name, file) in export.files {
                archive.add(&Path::new(&format!("git/{number}")).join(name), &file)?;
            }
            baseline.repositories.insert(export.top, export.sent);
        }
        archive.add_bytes("repositories", &git_paths)
    }
}

/// What `inside/put.sh` prints after it has unpacked a folder.
struct PutResponse {
    folder: BString,
    replaced_work: Option<BString>,
    stats: HashMap<BString, StatHash>,
}

impl PutResponse {
    fn read(from: &mut dyn BufRead) -> Result<Self> {
        let folder = expect_field(from)?;
        let replaced_work = read_field(from, 0)?.filter(|refs| !refs.is_empty()).map(Into::into);
        let mut stats = HashMap::new();
        let mut budget = ListingBudget::default();
        while let Some(stat) = read_field(from, 0)? {
            let path = expect_field(from)?;
            budget.spend(path.len())?;
            stats.insert(path, StatHash::of_text(&stat));
        }
        Ok(Self { folder, replaced_work, stats })
    }
}
