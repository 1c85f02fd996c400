//! Selecting the files to send: those that git would share, and those that `--include` matches.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use bstr::{BStr, BString, ByteSlice};
use umbra_rules::Scanner;
use walkdir::WalkDir;

use super::keys::file_has_key;
use crate::disk::Scratch;
use crate::git::{
    Git, IgnoreRules, Repository, enclosing_repository, fields, is_git_dir, without_repository,
};
use crate::paths::{
    children, file_name, from_path, is_folder, join, lstat, parent, parents, relative_to, to_path,
    under, with_slash, without_slash,
};
use crate::store::FileList;
use crate::{Include, Result, Store, Transfer};

/// The filters of git-crypt and transcrypt, whose files are shared only in encrypted form.
const ENCRYPTING_FILTERS: &str = r"^filter\.(git-)?crypt(-[[:alnum:]_-]+)?\.clean$";

#[derive(Debug, Default)]
pub(super) struct Selection {
    /// The files, links and folders to send. A folder sorts before its contents.
    pub(super) entries: BTreeMap<BString, SelectedEntry>,
    pub(super) repositories: BTreeMap<BString, Repository>,
    pub(super) ignore_rules: Vec<IgnoreRules>,
    /// Paths left out because git ignores them. A folder ends with `/`.
    pub(super) ignored: BTreeSet<BString>,
    /// Paths left out because they contain a key.
    pub(super) withheld: BTreeSet<BString>,
    /// All files that contain a key, including those that `--include` sends.
    pub(super) keys: BTreeSet<BString>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct SelectedEntry {
    pub(super) size: u64,
    /// Whether the entry is sent only because of `--include`.
    pub(super) is_included: bool,
}

struct Selector<'a> {
    root: &'a Path,
    store: &'a Store,
    include: &'a Include,
    scanner: &'a Scanner,
    /// See `Store::own_folders_in`.
    own_folders: Vec<BString>,
    selection: Selection,
}

pub(super) fn select(
    transfer: &Transfer<'_>,
    root: &Path,
    scanner: &Scanner,
    scratch: &Scratch,
) -> Result<Selection> {
    let Transfer { store, include, .. } = transfer;
    let own_folders = store.own_folders_in(root);
    let selection = Selection::default();
    let mut selector = Selector { root, store, include, scanner, own_folders, selection };
    let base = BStr::new("");
    if !selector.add_repository(base)? {
        let repository = enclosing_repository(root)?;
        let rules = IgnoreRules::new(root, base, repository.as_ref())?;
        let is_ignored = rules.is_base_ignored(scratch)?;
        let git = match repository.filter(|_| !is_ignored) {
            Some(repository) => repository.git,
            None => without_repository(root, scratch)?,
        };
        selector.add_tree(&git.current_dir(root), (!is_ignored).then_some(rules), base)?;
    }
    Ok(selector.selection)
}

impl Selector<'_> {
    /// Adds the repository at `top` and its files. Returns false if there is none.
    fn add_repository(&mut self, top: &BStr) -> Result<bool> {
        let Some(repository) = Repository::at(&under(self.root, top))? else { return Ok(false) };
        let mut known = self.selection.repositories.values();
        // With `--separate-git-dir`, `top` may be the git folder of a repository that is already added.
        if known.any(|known| known.common_dir == repository.top) {
            return Ok(true);
        }
        self.add(top, SelectedEntry::default());
        self.selection.repositories.insert(top.into(), repository.clone());
        if repository.top != repository.git_dir {
            let rules = IgnoreRules::new(self.root, top, Some(&repository))?;
            let git = repository.git.env("GIT_WORK_TREE", &repository.top);
            self.add_tree(&git, Some(rules), top)?;
        }
        Ok(true)
    }

    /// Adds the files in `base` that git would share. If `rules` is `None`, nothing is ignored.
    fn add_tree(&mut self, git: &Git, mut rules: Option<IgnoreRules>, base: &BStr) -> Result<()> {
        let mut listed = list(git, base, rules.is_some())?;
        self.withhold_private(git, base, &mut listed)?;
        listed.retain(|path, _| !self.is_own_folder(path));
        let folders = self.add_folders(base, &listed)?;
        let mut unscanned = folders.clone();
        for (path, listed) in listed.iter().filter(|(path, _)| folders.contains(parent(path))) {
            let Some(found) = lstat(&under(self.root, path))? else { continue };
            if !found.is_dir() {
                self.add_file(path.as_ref(), &found, *listed)?;
            } else if !folders.contains(path) && !self.add_repository(path.as_ref())? {
                // A submodule that is not checked out.
                self.add(path.as_ref(), SelectedEntry::default());
                unscanned.insert(path.clone());
            }
        }
        let holds_listed = BTreeSet::from_iter(listed.keys().flat_map(|path| parents(path)));
        for folder in &unscanned {
            for path in self.children(folder.as_ref())? {
                let is_known = listed.contains_key(&path)
                    || (holds_listed.contains(path.as_bstr())
                        && is_folder(&under(self.root, &path)));
                if !is_known {
                    rules.iter_mut().try_for_each(|rules| rules.read_from(self.root, &path))?;
                    self.add_unlisted(path.as_ref())?;
                }
            }
            rules.iter_mut().try_for_each(|rules| rules.read_from(self.root, folder))?;
        }
        self.selection.ignore_rules.extend(rules);
        Ok(())
    }

    /// Leaves out the files that git would share only because of an earlier sandbox. See `FileList`.
    fn withhold_private(&self, git: &Git, base: &BStr, listed: &mut FileStatuses) -> Result<()> {
        let root = from_path(self.root);
        let exposed = self.store.files(FileList::Exposed)?;
        for path in exposed.iter().filter_map(|file| relative_to(file, &root)) {
            if listed.get(path) == Some(&FileStatus::Untracked) {
                listed.remove(path);
            }
        }
        let git = git.clone().env("GIT_OPTIONAL_LOCKS", "0").env("GIT_LITERAL_PATHSPECS", "1");
        let guarded = self.store.files(FileList::Guarded)?;
        for path in guarded.iter().filter_map(|file| relative_to(file, &root)) {
            let Some(kind) = listed.get_mut(path).filter(|kind| **kind != FileStatus::Untracked)
            else {
                continue;
            };
            let file = to_path(relative_to(path, base).unwrap_or(path));
            let args = ["status".as_ref(), "--porcelain".as_ref(), "--".as_ref(), file];
            if !git.run(&args)?.is_empty() {
                *kind = FileStatus::Private;
            }
        }
        Ok(())
    }

    /// Adds and returns the real folders that contain the `listed` paths. git also lists tracked files
    /// whose folder has become a link, and the files of a nested bare repository, and neither may be sent.
    fn add_folders(&mut self, base: &BStr, listed: &FileStatuses) -> Result<BTreeSet<BString>> {
        let mut folders = BTreeSet::from([BString::from(base)]);
        for folder in BTreeSet::from_iter(listed.keys().flat_map(|path| parents(path))) {
            let path = under(self.root, folder);
            if !folders.contains(parent(folder)) || !is_folder(&path) {
                continue;
            }
            if listed.get(&join(folder, b"HEAD")) == Some(&FileStatus::Untracked)
                && is_git_dir(&path)
            {
                self.add_repository(folder)?;
            } else {
                self.add(folder, SelectedEntry::default());
                folders.insert(folder.into());
            }
        }
        Ok(folders)
    }

    fn add_file(&mut self, path: &BStr, found: &fs::Metadata, listed: FileStatus) -> Result<()> {
        let has_key = match listed {
            FileStatus::Tracked => false,
            FileStatus::Private => true,
            FileStatus::Hidden | FileStatus::Untracked => {
                found.is_file() && file_has_key(self.scanner, &under(self.root, path))?
            }
        };
        self.selection.keys.extend(has_key.then(|| path.into()));
        if has_key && !self.include.matches(path, false) {
            self.selection.withheld.insert(path.into());
        } else {
            self.add(path, SelectedEntry { size: found.len(), is_included: has_key });
        }
        Ok(())
    }

    fn is_own_folder(&self, path: &[u8]) -> bool {
        self.own_folders.iter().any(|own| own == path || relative_to(path, own).is_some())
    }

    /// Handles a path that git did not list. Such a path is either a tree of empty folders or ignored.
    fn add_unlisted(&mut self, path: &BStr) -> Result<()> {
        let local = under(self.root, path);
        let mut inside = WalkDir::new(&local).follow_root_links(false).into_iter();
        let is_empty = inside.all(|entry| entry.is_ok_and(|it| it.file_type().is_dir()));
        let name = if is_folder(&local) { with_slash(path) } else { path.into() };
        if self.is_own_folder(path) {
            self.selection.withheld.insert(name);
        } else if (self.include.is_empty() && !is_empty) || !self.add_included(path, is_empty)? {
            self.selection.ignored.insert(name);
        }
        Ok(())
    }

    /// Adds the entries at or below `path` that `--include` matches, or all if `selects_all`. Returns
    /// whether every file was added.
    fn add_included(&mut self, path: &BStr, selects_all: bool) -> Result<bool> {
        let local = under(self.root, path);
        let Some(found) = lstat(&local)?.filter(|_| !self.is_own_folder(path)) else {
            return Ok(false);
        };
        let is_selected = selects_all || self.include.matches(path, found.is_dir());
        if is_selected {
            self.add(path, SelectedEntry { size: found.len(), is_included: !selects_all });
        }
        if !found.is_dir() || (is_selected && self.add_repository(path)?) {
            return Ok(is_selected);
        }
        let children = match self.children(path) {
            // An ignored folder, such as a database's, may be unreadable. That matters only if selected.
            Err(_) if !is_selected => return Ok(false),
            children => children?,
        };
        let mut is_complete = true;
        for child in children {
            is_complete &= self.add_included(child.as_ref(), selects_all)?;
        }
        Ok(is_complete)
    }

    fn add(&mut self, path: &BStr, selected: SelectedEntry) {
        let entries = &mut self.selection.entries;
        if !entries.contains_key(parent(path)) {
            for folder in parents(path) {
                entries.entry(folder.into()).or_default();
            }
        }
        if !path.is_empty() {
            entries.insert(path.into(), selected);
        }
    }

    fn children(&self, folder: &BStr) -> Result<Vec<BString>> {
        let mut children = children(self.root, folder)?;
        children.retain(|path| file_name(path) != ".git");
        Ok(children)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum FileStatus {
    Tracked,
    /// Tracked, but marked `assume-unchanged` or `skip-worktree`, so it may have a key that git hides.
    Hidden,
    /// Tracked, but the local content is not what git shares: it is decrypted, or a guarded file.
    Private,
    Untracked,
}

type FileStatuses = BTreeMap<BString, FileStatus>;

/// The files and nested repositories that git would share, relative to the copy's root.
fn list(git: &Git, base: &BStr, uses_rules: bool) -> Result<FileStatuses> {
    let mut args = vec!["ls-files", "-z", "-v", "--cached", "--others"];
    args.extend(uses_rules.then_some("--exclude-standard"));
    let mut listed = BTreeMap::new();
    for line in fields(&git.run(&args)?) {
        if let [tag, b' ', path @ ..] = line.as_bytes() {
            let kind = match tag {
                b'?' => FileStatus::Untracked,
                b'S' | b'a'..=b'z' => FileStatus::Hidden,
                _ => FileStatus::Tracked,
            };
            listed.insert(join(base, without_slash(path)), kind);
        }
    }
    let args = ["config", "--name-only", "--get-regexp", ENCRYPTING_FILTERS];
    for key in git.query(&args, b"")?.unwrap_or_default().lines() {
        let filter = key.split_str(".").nth(1).unwrap_or_default().as_bstr();
        let encrypted = git.run(&["ls-files", "-z", "--", &format!(":(attr:filter={filter})")])?;
        listed.extend(fields(&encrypted).map(|path| (join(base, path), FileStatus::Private)));
    }
    Ok(listed)
}
