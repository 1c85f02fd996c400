//! Copying into a sandbox.

mod archive;
mod export;
mod keys;
mod selection;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{BufRead, Write};
use std::path::Path;

use archive::Archive;
use bstr::BString;
use export::{Export, export};
use selection::{Selection, Selector};
use umbra_rules::Scanner;
use walkdir::WalkDir;

use crate::content::Stamp;
use crate::error::IoContext;
use crate::git::{Repository, Settings};
use crate::paths::{from_path, join, name_in_folder, relative_to, to_path, under};
use crate::sandbox::{Script, argument, cut_short, read_field};
use crate::store::{FileList, Scratch, size_of_tree};
use crate::{Baseline, Result, Transfer};

const PUT: &str = include_str!("../../inside/put.sh");

/// What came of sending a folder.
#[derive(Debug)]
pub struct Sent {
    /// What both sides now hold.
    pub baseline: Baseline,
    /// What stayed because git ignores it. A folder ends with `/`.
    pub ignored: Vec<BString>,
    /// What stayed because it holds a key.
    pub withheld: Vec<BString>,
    /// The refs under which the sandbox keeps its own commits and edits, if the copy has replaced any.
    pub replaced_work: Option<BString>,
}

impl Transfer<'_> {
    /// Copies a file or a folder to `to`, or into it if that is a folder. A file goes as it is, and
    /// gives `None`. Of a folder, the untracked files in which `scanner` finds a key stay.
    pub fn send(&self, from: &Path, to: &Path, scanner: &Scanner) -> Result<Option<Sent>> {
        let is_folder = from.metadata().reading(from)?.is_dir();
        let to = argument(to);
        let kind = if is_folder { "folder" } else { "file" };
        let arguments = [&to, name_in_folder(from), kind.as_ref()];
        let script = Script { source: PUT, arguments: &arguments, as_root: false };
        let scratch = self.store.scratch()?;
        if is_folder {
            self.send_folder(&script, &from.canonicalize().reading(from)?, scanner, &scratch)
                .map(Some)
        } else {
            self.send_file(&script, from, &scratch).map(|()| None)
        }
    }

    fn send_file(&self, script: &Script<'_>, from: &Path, scratch: &Scratch) -> Result<()> {
        let found = from.metadata().reading(from)?;
        // An archive gives a file's size first, and that of a pipe or of a file in /proc is unknown.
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

    fn send_folder(
        &self,
        script: &Script<'_>,
        root: &Path,
        scanner: &Scanner,
        scratch: &Scratch,
    ) -> Result<Sent> {
        let write = |to: &mut dyn Write| {
            let selector = Selector {
                root,
                include: self.include,
                scanner,
                exposed: self.store.files(FileList::Exposed)?,
                guarded: self.store.files(FileList::Guarded)?,
                own_folders: self.store.own_folders_in(root),
                scratch,
                selection: Selection::default(),
            };
            let selection = selector.select()?;
            let mut archive = Archive::new(to, self.progress);
            let mut baseline = Baseline::default();
            let exports = std::thread::scope(|scope| {
                // git packs the history while the files are on their way.
                let exports = scope.spawn(|| export_all(&selection, scanner, scratch));
                self.add_files(&mut archive, root, &selection, &mut baseline)?;
                exports.join().expect("exporting does not panic")
            })?;
            self.add_repositories(&mut archive, &selection, exports, &mut baseline)?;
            archive.finish()?;
            Ok((selection, baseline))
        };
        let ((selection, mut baseline), Placed { folder, replaced_work, stamps }) =
            script.run(self.sandbox, write, read_placed)?;
        for (path, copied) in &mut baseline.files {
            copied.remote = stamps.get(path).copied();
        }
        baseline.local = from_path(root);
        baseline.remote = folder;
        baseline.include = self.include.patterns().to_vec();
        baseline.keys = selection.keys;
        baseline.ignore_rules = selection.ignore_rules;
        let ignored = Vec::from_iter(selection.ignored);
        Ok(Sent { baseline, ignored, withheld: Vec::from_iter(selection.withheld), replaced_work })
    }

    fn add_files(
        &self,
        archive: &mut Archive<'_>,
        root: &Path,
        selection: &Selection,
        baseline: &mut Baseline,
    ) -> Result<()> {
        self.progress.expect(selection.entries.values().map(|entry| entry.size).sum());
        archive.add("files".as_ref(), root)?;
        for (path, selected) in &selection.entries {
            if let Some(mut copied) =
                archive.add(to_path(&join(b"files", path)), &under(root, path))?
            {
                copied.is_shared = !selected.is_included;
                baseline.files.insert(path.clone(), copied);
            }
        }
        Ok(())
    }

    fn add_repositories(
        &self,
        archive: &mut Archive<'_>,
        selection: &Selection,
        exports: Vec<Export>,
        baseline: &mut Baseline,
    ) -> Result<()> {
        let mut places = Vec::new();
        for (number, ((top, repository), export)) in
            selection.repositories.iter().zip(exports).enumerate()
        {
            let mut files = BTreeMap::new();
            for entry in WalkDir::new(&export.git_dir) {
                let path = entry.reading(&export.git_dir)?.into_path();
                files.insert(
                    path.strip_prefix(&export.git_dir).unwrap_or(&path).to_owned(),
                    path.clone(),
                );
            }
            files.extend(export.lfs_objects.into_iter().map(|(name, file)| (name.into(), file)));
            let sizes = files.values().filter(|it| it.is_file()).map(|file| size_of_tree(file));
            self.progress.expect(sizes.sum());
            for (name, file) in files {
                archive.add(&Path::new(&format!("git/{number}")).join(name), &file)?;
            }
            let is_own_git_dir = repository.top == repository.git_dir;
            places.extend(if is_own_git_dir { top.clone() } else { join(top, b".git") }.iter());
            places.push(0);
            baseline.repositories.insert(top.clone(), export.copied);
        }
        archive.add_bytes("repositories", &places)
    }
}

fn export_all(selection: &Selection, scanner: &Scanner, scratch: &Scratch) -> Result<Vec<Export>> {
    let export_one = |(top, repository): (&BString, &Repository)| {
        let settings = Settings::shareable(repository, |text| keys::is_secret(scanner, text));
        let mut absent = Vec::from_iter(
            selection.withheld.iter().filter_map(|path| relative_to(path, top)).map(BString::from),
        );
        if !absent.is_empty() {
            let index = repository.index()?;
            absent.retain(|path| index.contains_key(path));
        }
        export(repository, settings, &absent, scratch.folder()?)
    };
    selection.repositories.iter().map(export_one).collect()
}

/// What `inside/put.sh` says of a folder that it has put in its place.
struct Placed {
    folder: BString,
    replaced_work: Option<BString>,
    stamps: HashMap<BString, Stamp>,
}

fn read_placed(from: &mut dyn BufRead) -> Result<Placed> {
    let folder = read_field(from, 0)?.ok_or_else(cut_short)?.into();
    let replaced_work = read_field(from, 0)?.filter(|refs| !refs.is_empty()).map(Into::into);
    let mut stamps = HashMap::new();
    let mut budget = crate::receive::ListingBudget::default();
    while let Some(stamp) = read_field(from, 0)? {
        let path = read_field(from, 0)?.ok_or_else(cut_short)?;
        budget.spend(path.len())?;
        stamps.insert(path.into(), Stamp::of_text(&stamp));
    }
    Ok(Placed { folder, replaced_work, stamps })
}
