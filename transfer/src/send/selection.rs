//! Which of a folder's files go into a sandbox: those that git would share, and those that are included.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use bstr::{BStr, BString, ByteSlice};
use umbra_rules::Scanner;
use walkdir::WalkDir;

use super::keys::holds_key;
use crate::error::IoContext;
use crate::git::{Git, IgnoreRules, Repository, enclosing, fields, is_git_dir, without_repository};
use crate::paths::{
    file_name, from_path, is_folder, join, lstat, marked, parent, parents, relative_to, to_path,
    under, unmarked,
};
use crate::store::Scratch;
use crate::{Include, Result};

/// The filters of git-crypt and transcrypt, whose files are shared only in encrypted form.
const ENCRYPTING_FILTERS: &str = r"^filter\.(git-)?crypt(-[[:alnum:]_-]+)?\.clean$";

#[derive(Debug, Default)]
pub(super) struct Selection {
    /// The files, links and folders that go. A folder comes before what is in it.
    pub(super) entries: BTreeMap<BString, Selected>,
    pub(super) repositories: BTreeMap<BString, Repository>,
    pub(super) ignore_rules: Vec<IgnoreRules>,
    /// What stays because git ignores it. A folder ends with `/`.
    pub(super) ignored: BTreeSet<BString>,
    /// What stays because it holds a key.
    pub(super) withheld: BTreeSet<BString>,
    /// What holds a key, also if it goes because it is included.
    pub(super) keys: BTreeSet<BString>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Selected {
    pub(super) size: u64,
    /// Whether it goes only because of `--include`.
    pub(super) is_included: bool,
}

pub(super) struct Selector<'a> {
    pub(super) root: &'a Path,
    pub(super) include: &'a Include,
    pub(super) scanner: &'a Scanner,
    /// See `FileList`.
    pub(super) exposed: BTreeSet<BString>,
    pub(super) guarded: BTreeSet<BString>,
    /// See `Store::own_folders_in`.
    pub(super) own_folders: Vec<BString>,
    pub(super) scratch: &'a Scratch,
    pub(super) selection: Selection,
}

impl Selector<'_> {
    pub(super) fn select(mut self) -> Result<Selection> {
        let root = BStr::new("");
        if !self.add_repository(root)? {
            let repository = enclosing(self.root)?;
            let rules = IgnoreRules::new(self.root, root, repository.as_ref())?;
            let is_whole = rules.ignore_base(self.scratch)?;
            let git = match repository.filter(|_| !is_whole) {
                Some(repository) => repository.git,
                None => without_repository(self.root, self.scratch)?,
            };
            self.add_tree(&git.in_folder(self.root), (!is_whole).then_some(rules), root)?;
        }
        Ok(self.selection)
    }

    /// Adds the repository at `top`, and says whether there is one.
    fn add_repository(&mut self, top: &BStr) -> Result<bool> {
        let Some(repository) = Repository::at(&under(self.root, top))? else { return Ok(false) };
        let mut known = self.selection.repositories.values();
        // With `--separate-git-dir`, a repository's own folder may lie in its working tree.
        if known.any(|known| known.common_dir == repository.top) {
            return Ok(true);
        }
        self.add(top, Selected::default());
        self.selection.repositories.insert(top.into(), repository.clone());
        if repository.top != repository.git_dir {
            let rules = IgnoreRules::new(self.root, top, Some(&repository))?;
            self.add_tree(
                &repository.git.with("GIT_WORK_TREE", &repository.top),
                Some(rules),
                top,
            )?;
        }
        Ok(true)
    }

    /// Adds what `git` would share of the folder `base`. Without `rules`, nothing is ignored.
    fn add_tree(&mut self, git: &Git, mut rules: Option<IgnoreRules>, base: &BStr) -> Result<()> {
        let mut listed = list(git, base, rules.is_some())?;
        self.hide_private(git, base, &mut listed)?;
        listed.retain(|path, _| !self.is_own(path));
        let folders = self.add_folders(base, &listed)?;
        let mut unexplored = folders.clone();
        for (path, listed) in listed.iter().filter(|(path, _)| folders.contains(parent(path))) {
            let Some(found) = lstat(&under(self.root, path))? else { continue };
            if !found.is_dir() {
                self.add_file(path.as_ref(), &found, *listed)?;
            } else if !folders.contains(path) && !self.add_repository(path.as_ref())? {
                // It is a submodule that is not checked out.
                self.add(path.as_ref(), Selected::default());
                unexplored.insert(path.clone());
            }
        }
        let holds_listed = BTreeSet::from_iter(listed.keys().flat_map(|path| parents(path)));
        for folder in &unexplored {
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

    /// Keeps back the files that git would share only because of what an earlier sandbox did.
    fn hide_private(
        &self,
        git: &Git,
        base: &BStr,
        listed: &mut BTreeMap<BString, Listed>,
    ) -> Result<()> {
        let root = from_path(self.root);
        for path in self.exposed.iter().filter_map(|file| relative_to(file, &root)) {
            if listed.get(path) == Some(&Listed::Untracked) {
                listed.remove(path);
            }
        }
        for path in self.guarded.iter().filter_map(|file| relative_to(file, &root)) {
            let Some(kind) = listed.get_mut(path).filter(|kind| **kind != Listed::Untracked) else {
                continue;
            };
            let words = ["status", "--porcelain", "--"].map(Path::new);
            let words = [&words[..], &[to_path(relative_to(path, base).unwrap_or(path))]].concat();
            let git =
                git.clone().with("GIT_OPTIONAL_LOCKS", "0").with("GIT_LITERAL_PATHSPECS", "1");
            if !git.run(&words)?.is_empty() {
                *kind = Listed::Private;
            }
        }
        Ok(())
    }

    /// Adds and gives the ordinary folders that hold `listed`. git also lists tracked files whose
    /// folder has become a link, and the insides of a bare repository.
    fn add_folders(
        &mut self,
        base: &BStr,
        listed: &BTreeMap<BString, Listed>,
    ) -> Result<BTreeSet<BString>> {
        let mut folders = BTreeSet::from([BString::from(base)]);
        for folder in BTreeSet::from_iter(listed.keys().flat_map(|path| parents(path))) {
            let path = under(self.root, folder);
            if !folders.contains(parent(folder)) || !is_folder(&path) {
                continue;
            }
            if listed.get(&join(folder, b"HEAD")) == Some(&Listed::Untracked) && is_git_dir(&path) {
                self.add_repository(folder)?;
            } else {
                self.add(folder, Selected::default());
                folders.insert(folder.into());
            }
        }
        Ok(folders)
    }

    fn add_file(&mut self, path: &BStr, found: &fs::Metadata, listed: Listed) -> Result<()> {
        let has_key = match listed {
            Listed::Tracked => false,
            Listed::Private => true,
            Listed::Hidden | Listed::Untracked => {
                found.is_file() && holds_key(self.scanner, &under(self.root, path))?
            }
        };
        self.selection.keys.extend(has_key.then(|| path.into()));
        if has_key && !self.include.matches(path, false) {
            self.selection.withheld.insert(path.into());
        } else {
            self.add(path, Selected { size: found.len(), is_included: has_key });
        }
        Ok(())
    }

    fn is_own(&self, path: &[u8]) -> bool {
        self.own_folders.iter().any(|own| own == path || relative_to(path, own).is_some())
    }

    /// git lists no empty folder. Whatever else it has not listed is ignored.
    fn add_unlisted(&mut self, path: &BStr) -> Result<()> {
        let local = under(self.root, path);
        let mut inside = WalkDir::new(&local).follow_root_links(false).into_iter();
        let is_empty = inside.all(|entry| entry.is_ok_and(|it| it.file_type().is_dir()));
        let name = marked(path, is_folder(&local));
        if self.is_own(path) {
            self.selection.withheld.insert(name);
        } else if (self.include.is_empty() && !is_empty) || !self.add_wanted(path, is_empty)? {
            self.selection.ignored.insert(name);
        }
        Ok(())
    }

    /// Adds what is included at or below `path`, or with `is_all` everything. Says whether no file stays.
    fn add_wanted(&mut self, path: &BStr, is_all: bool) -> Result<bool> {
        let local = under(self.root, path);
        let Some(found) = lstat(&local)?.filter(|_| !self.is_own(path)) else { return Ok(false) };
        let is_wanted = is_all || self.include.matches(path, found.is_dir());
        if is_wanted {
            self.add(path, Selected { size: found.len(), is_included: !is_all });
        }
        if !found.is_dir() || (is_wanted && self.add_repository(path)?) {
            return Ok(is_wanted);
        }
        let children = match self.children(path) {
            // A database's folder, say, may be closed to this user, and nothing in it was asked for.
            Err(_) if !is_wanted => return Ok(false),
            children => children?,
        };
        let mut is_whole = true;
        for child in children {
            is_whole &= self.add_wanted(child.as_ref(), is_all)?;
        }
        Ok(is_whole)
    }

    fn add(&mut self, path: &BStr, selected: Selected) {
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
        let local = under(self.root, folder);
        let mut children = Vec::new();
        for entry in fs::read_dir(&local).reading(&local)? {
            children.push(join(folder, &from_path(entry.reading(&local)?.file_name())));
        }
        children.retain(|path| file_name(path) != ".git");
        Ok(children)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Listed {
    Tracked,
    /// It is tracked, and git has been told to overlook its changes.
    Hidden,
    /// It is tracked, but what git shares of it is not what it holds.
    Private,
    Untracked,
}

/// The files and the nested repositories that git would share, as paths of the copy.
fn list(git: &Git, base: &BStr, obeys_rules: bool) -> Result<BTreeMap<BString, Listed>> {
    let mut words = vec!["ls-files", "-z", "-v", "--cached", "--others"];
    words.extend(obeys_rules.then_some("--exclude-standard"));
    let mut listed = BTreeMap::new();
    for line in fields(&git.run(&words)?) {
        if let [tag, b' ', path @ ..] = line.as_bytes() {
            let kind = match tag {
                b'?' => Listed::Untracked,
                b'S' | b'a'..=b'z' => Listed::Hidden,
                _ => Listed::Tracked,
            };
            listed.insert(join(base, unmarked(path)), kind);
        }
    }
    let words = ["config", "--name-only", "--get-regexp", ENCRYPTING_FILTERS];
    for key in git.ask(&words, b"")?.unwrap_or_default().lines() {
        let filter = key.split_str(".").nth(1).unwrap_or_default().as_bstr();
        let encrypted = git.run(&["ls-files", "-z", "--", &format!(":(attr:filter={filter})")])?;
        listed.extend(fields(&encrypted).map(|path| (join(base, path), Listed::Private)));
    }
    Ok(listed)
}
