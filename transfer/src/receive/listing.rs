//! Parsing and validating a sandbox's list of a folder's contents.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::BufRead;

use bstr::{BString, ByteSlice};

use crate::content::StatHash;
use crate::paths::{file_name, join, parent, parents};
use crate::sandbox::{ListingBudget, expect_field, read_field};
use crate::{Baseline, Error, Result};

const MAX_REPOSITORIES: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Kind {
    Folder,
    Link {
        target: BString,
    },
    File {
        size: u64,
        stat: StatHash,
    },
    /// A socket, a device or a FIFO.
    Special,
}

#[derive(Debug, Default)]
pub(super) struct Listing {
    /// The folder's absolute path in the sandbox.
    pub(super) folder: BString,
    /// No path has an empty, `.` or `..` component, and each path's parent is a listed folder.
    pub(super) entries: BTreeMap<BString, Kind>,
    /// Maps each repository's top-level folder to its git folder. For a bare repository they are equal.
    pub(super) repositories: BTreeMap<BString, BString>,
    /// The sandbox's name for each path that `fold_case` has renamed.
    pub(super) remote_names: HashMap<BString, BString>,
}

impl Listing {
    /// Reads what `inside/list.sh` prints after the word `folder`.
    pub(super) fn read(from: &mut dyn BufRead) -> Result<Self> {
        let mut listing = Self { folder: expect_field(from)?, ..Self::default() };
        let mut budget = ListingBudget::default();
        while let Some(kind) = read_field(from, 0)? {
            let stat = expect_field(from)?;
            let path = expect_field(from)?;
            let target = expect_field(from)?;
            budget.spend(path.len() + target.len())?;
            let size = stat.split_str(" ").nth(1).and_then(|size| size.to_str().ok()?.parse().ok());
            let kind = match (kind.first(), size) {
                (Some(b'd'), _) => Kind::Folder,
                (Some(b'l'), _) if !target.is_empty() => Kind::Link { target },
                (Some(b'f'), Some(size)) => Kind::File { size, stat: StatHash::of_text(&stat) },
                _ => Kind::Special,
            };
            listing.add(path, kind)?;
        }
        Ok(listing)
    }

    fn add(&mut self, path: BString, kind: Kind) -> Result<()> {
        let folder = parent(&path);
        let is_in_a_folder = match folder.is_empty() {
            true => !path.starts_with(b"/"),
            false => self.entries.get(folder) == Some(&Kind::Folder),
        };
        let is_name = !matches!(file_name(&path).as_bytes(), b"" | b"." | b"..");
        if !is_in_a_folder || !is_name || self.entries.contains_key(&path) {
            return Err(Error::InvalidResponse("a duplicate path, or one outside the folder"));
        }
        if file_name(&path) != ".git" {
            self.entries.insert(path, kind);
        } else if self.repositories.len() < MAX_REPOSITORIES {
            self.repositories.insert(folder.into(), path);
        } else {
            return Err(Error::InvalidResponse("more than 1,000 repositories"));
        }
        Ok(())
    }

    /// The total size that the sandbox claims for the files among `paths`.
    pub(super) fn size_of(&self, paths: &[&BString]) -> u64 {
        let size = |path: &&BString| match self.entries.get(*path) {
            Some(Kind::File { size, .. }) => *size,
            _ => 0,
        };
        paths.iter().map(size).fold(0, u64::saturating_add)
    }

    /// If `top` looks like a bare repository, lists it as one and drops the files inside it.
    pub(super) fn find_bare_repository(&mut self, top: &BString) {
        let has = |name: &str| self.entries.contains_key(&join(top, name.as_bytes()));
        if ["HEAD", "objects", "refs"].into_iter().all(has) && !self.repositories.contains_key(top)
        {
            let is_inside = |path: &BString| top.is_empty() || parents(path).any(|it| it == top);
            self.entries.retain(|path, _| !is_inside(path));
            self.repositories.retain(|path, _| !is_inside(path));
            self.repositories.insert(top.clone(), top.clone());
        }
    }

    /// Adapts the listing to a case-insensitive file system, and returns the files whose names collide. A
    /// file renamed from `Name` to `name` keeps its old name, since deleting `Name` would also delete
    /// `name`.
    pub(super) fn fold_case(&mut self, baseline: &Baseline) -> BTreeSet<BString> {
        let lowercase = |path: &BString| path.to_str_lossy().to_lowercase();
        let gone = baseline.files.keys().filter(|path| !self.entries.contains_key(*path));
        let mut gone: HashMap<_, _> = gone.map(|path| (lowercase(path), path)).collect();
        let mut taken = BTreeSet::from_iter(baseline.files.keys().map(lowercase));
        let mut case_collisions = BTreeSet::new();
        for (path, kind) in std::mem::take(&mut self.entries) {
            let lowercase = lowercase(&path);
            let is_new = !baseline.files.contains_key(&path);
            let name = gone.remove(&lowercase).filter(|_| is_new).unwrap_or(&path).clone();
            if name != path {
                self.remote_names.insert(name.clone(), path);
            } else if is_new && !taken.insert(lowercase) && kind != Kind::Folder {
                case_collisions.insert(path);
            }
            self.entries.insert(name, kind);
        }
        case_collisions
    }
}
