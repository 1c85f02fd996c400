//! git's view of a copy's local destination: which paths are tracked, ignored and uncommitted.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::LazyLock;

use bstr::{BStr, BString, ByteSlice};

use crate::disk::Scratch;
use crate::git::{
    Git, IgnoreRules, Repository, SUBMODULE, enclosing_repository, fields, without_repository,
};
use crate::paths::{
    RealFolders, from_path, is_folder, join, parent, parents, relative_to, under, with_slash,
    without_slash,
};
use crate::{Baseline, Result};

/// The new text of each `.gitignore` that a copy changes, by its folder. `None` means that it is deleted.
pub(super) type NewRules = BTreeMap<BString, Option<BString>>;

/// A part of the destination with its own ignore rules: the root, or a nested repository.
struct Scope {
    repository: Option<Repository>,
    /// Runs in the scope's folder. `None` if that folder does not exist yet.
    git: Option<Git>,
    rules: IgnoreRules,
    /// Whether incoming `.gitignore` files apply too. For example, they do not in a new folder.
    uses_new_rules: bool,
}

pub(crate) struct Checkout<'a> {
    pub(super) root: &'a Path,
    baseline: &'a Baseline,
    scratch: &'a Scratch,
    private_files: BTreeSet<BString>,
    scopes: BTreeMap<BString, Scope>,
    tracked: HashSet<BString>,
    /// Tracked files that are marked `assume-unchanged` or `skip-worktree`.
    assumed_unchanged: HashSet<BString>,
    /// The paths of the submodules in the index.
    pub(super) submodules: BTreeSet<BString>,
    /// The folders that have been checked for a `.gitignore` and a `.git`.
    discovered: HashSet<BString>,
    /// Whether git ignores the root itself. See `IgnoreRules::is_base_ignored`.
    is_root_ignored: bool,
}

impl<'a> Checkout<'a> {
    /// `private_files` is `FileList::Exposed`. `was_sent` means that `root` was sent to the sandbox.
    pub(crate) fn open(
        root: &'a Path,
        baseline: &'a Baseline,
        private_files: BTreeSet<BString>,
        scratch: &'a Scratch,
        was_sent: bool,
    ) -> Result<Self> {
        let repository = enclosing_repository(root)?;
        let rules = IgnoreRules::new(root, b"", repository.as_ref())?;
        let is_root_ignored = rules.is_base_ignored(scratch)?;
        let mut checkout = Self {
            root,
            baseline,
            scratch,
            private_files,
            scopes: BTreeMap::new(),
            tracked: HashSet::new(),
            assumed_unchanged: HashSet::new(),
            submodules: BTreeSet::new(),
            discovered: HashSet::from([BString::default()]),
            is_root_ignored,
        };
        let uses_new_rules =
            !is_root_ignored && is_folder(root) && (was_sent || repository.is_some());
        let rules = if is_root_ignored { IgnoreRules::default() } else { rules };
        checkout.add_scope(rules, repository, uses_new_rules)?;
        Ok(checkout)
    }

    /// Opens a folder by its current state alone.
    pub(super) fn without_baseline(root: &'a Path, scratch: &'a Scratch) -> Result<Self> {
        static EMPTY: LazyLock<Baseline> = LazyLock::new(Baseline::default);
        Self::open(root, &EMPTY, BTreeSet::new(), scratch, false)
    }

    fn add_scope(
        &mut self,
        rules: IgnoreRules,
        repository: Option<Repository>,
        uses_new_rules: bool,
    ) -> Result<()> {
        let folder = under(self.root, &rules.base);
        let git = match &repository {
            _ if !is_folder(&folder) => None,
            Some(repository) => Some(repository.git.clone().current_dir(&folder)),
            None => Some(without_repository(&folder, self.scratch)?),
        };
        if let Some(git) = git.as_ref().filter(|_| repository.is_some()) {
            let index = git.run(&["ls-files", "-z", "-v", "--stage"])?;
            for (header, path) in fields(&index).filter_map(|line| line.split_once_str("\t")) {
                let path = join(&rules.base, path);
                if matches!(header, [b'S' | b'a'..=b'z', ..]) {
                    self.assumed_unchanged.insert(path.clone());
                }
                if header.contains_str(format!(" {SUBMODULE} ")) {
                    self.submodules.insert(path.clone());
                }
                self.tracked.insert(path);
            }
        }
        self.scopes.insert(rules.base.clone(), Scope { repository, git, rules, uses_new_rules });
        Ok(())
    }

    /// Loads the nested repositories and the `.gitignore` files in the ancestors of each of `paths`.
    pub(super) fn discover<'b>(&mut self, paths: impl Iterator<Item = &'b BString>) -> Result<()> {
        let mut real = RealFolders::default();
        for folder in paths.flat_map(|path| parents(path)) {
            if self.discovered.contains(folder) {
                continue;
            }
            self.discovered.insert(folder.into());
            let local = under(self.root, folder);
            if !real.contains(&local) {
                continue;
            }
            if let Some(repository) = Repository::checked_out_at(&local)?.filter(|it| !it.is_bare) {
                let rules = IgnoreRules::new(self.root, folder, Some(&repository))?;
                self.add_scope(rules, Some(repository), true)?;
                continue;
            }
            let base = base_of(folder, |base| self.scopes.contains_key(base)).to_owned();
            let has_rules = !self.is_root_ignored || !base.is_empty();
            if let Some(scope) = self.scopes.get_mut(&base).filter(|_| has_rules) {
                scope.rules.read_from(self.root, folder)?;
            }
        }
        Ok(())
    }

    pub(super) fn repositories(&self) -> impl Iterator<Item = &Repository> {
        self.scopes.values().filter_map(|scope| scope.repository.as_ref())
    }

    /// The repository whose top-level folder is `top`, if it has been discovered.
    pub(super) fn repository_at(&self, top: &BStr) -> Option<&Repository> {
        let repository = self.scopes.get(top)?.repository.as_ref()?;
        (repository.top == under(self.root, top)).then_some(repository)
    }

    pub(super) fn ignores_case(&self) -> bool {
        let repository = self.repositories().next();
        repository.map_or(cfg!(target_os = "macos"), |it| it.is_enabled("core.ignorecase"))
    }

    pub(super) fn rules(&self) -> Vec<IgnoreRules> {
        self.scopes.values().map(|scope| scope.rules.clone()).collect()
    }

    /// Ignore rules do not apply to a path that is tracked, or that git shared when the folder was sent.
    fn is_exempt(&self, path: &BStr) -> bool {
        let name = without_slash(path);
        self.tracked.contains(name)
            || self.baseline.files.get(name).is_some_and(|copied| copied.is_shared)
    }

    /// Filters `paths` to those ignored now or when the folder was sent. Folders end with `/`.
    pub(super) fn ignored(&mut self, paths: &BTreeSet<BString>) -> Result<HashSet<BString>> {
        self.discover(paths.iter())?;
        let mut ignored = self.ignored_by(&self.rules(), paths)?;
        ignored.extend(self.ignored_by(&self.baseline.ignore_rules, paths)?);
        let is_private =
            |path: &&BString| self.private_files.contains(&from_path(under(self.root, path)));
        let private = paths.iter().filter(|_| !self.private_files.is_empty()).filter(is_private);
        ignored.extend(private.filter(|path| !self.is_exempt(path.as_ref())).cloned());
        Ok(ignored)
    }

    /// Filters `paths` to those that git will ignore once the `new` rules are in place.
    pub(super) fn ignored_afterwards(
        &self,
        new: &NewRules,
        paths: &BTreeSet<BString>,
    ) -> Result<HashSet<BString>> {
        if new.is_empty() {
            return Ok(HashSet::new());
        }
        let rules = Vec::from_iter(self.scopes.values().map(|scope| self.rules_after(scope, new)));
        self.ignored_by(&rules, paths)
    }

    /// The ignored local files that the `new` rules or `new_repositories` might expose. An ignored
    /// repository is listed as one entry that ends with `/`.
    pub(super) fn at_risk(
        &self,
        new: &NewRules,
        new_repositories: &[BString],
    ) -> Result<BTreeSet<BString>> {
        let is_in_new =
            |path: &BString| new_repositories.iter().any(|top| relative_to(path, top).is_some());
        let mut ignored = BTreeSet::new();
        for scope in self.scopes.values() {
            let has_new_rules = self.rules_after(scope, new) != scope.rules;
            let is_affected = has_new_rules || !new_repositories.is_empty();
            let Some(git) = scope.git.as_ref().filter(|_| is_affected) else { continue };
            let listed =
                git.run(&["ls-files", "-z", "--others", "--ignored", "--exclude-standard"])?;
            let listed = fields(&listed).map(|path| join(&scope.rules.base, path));
            ignored.extend(listed.filter(|path| has_new_rules || is_in_new(path)));
        }
        Ok(ignored)
    }

    fn rules_after(&self, scope: &Scope, new: &NewRules) -> IgnoreRules {
        let mut rules = scope.rules.clone();
        for (folder, text) in new.iter().filter(|_| scope.uses_new_rules) {
            let file = join(folder, b".gitignore");
            if base_of(file.as_ref(), |base| self.scopes.contains_key(base)) == rules.base {
                rules.set(folder, text.clone());
            }
        }
        rules
    }

    /// Checks each path against its innermost rules. Everything in an ignored repository is ignored.
    fn ignored_by(
        &self,
        all: &[IgnoreRules],
        paths: &BTreeSet<BString>,
    ) -> Result<HashSet<BString>> {
        let all: BTreeMap<&BStr, _> =
            all.iter().map(|rules| (rules.base.as_ref(), rules)).collect();
        let bases = Vec::from_iter(all.keys().filter(|it| !it.is_empty()).map(|it| with_slash(it)));
        let mut candidates = BTreeMap::<&BStr, Vec<&BString>>::new();
        for path in paths.iter().chain(&bases).filter(|path| !self.is_exempt(path.as_ref())) {
            let base = base_of(without_slash(path), |base| all.contains_key(base));
            candidates.entry(base).or_default().push(path);
        }
        let mut ignored = HashSet::new();
        for (base, paths) in candidates {
            let is_in_ignored = parents(&with_slash(base))
                .any(|it| ignored.contains(&with_slash(it)) && all.contains_key(it));
            if is_in_ignored {
                ignored.extend(paths.into_iter().cloned());
            } else if let Some(rules) = all.get(base) {
                ignored.extend(rules.ignored(paths.into_iter(), self.scratch)?);
            }
        }
        ignored.retain(|path| paths.contains(path));
        Ok(ignored)
    }

    /// Filters the existing `paths` to those whose current content is not committed.
    pub(super) fn uncommitted(&self, paths: &[BString]) -> Result<BTreeSet<BString>> {
        let mut edited = HashSet::new();
        for repository in self.repositories().filter(|_| !paths.is_empty() && is_folder(self.root))
        {
            let git = repository.git.clone().env("GIT_OPTIONAL_LOCKS", "0");
            let git = if repository.top.starts_with(self.root) {
                git
            } else {
                git.current_dir(self.root)
            };
            let args =
                ["status", "--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules", "."];
            // `git status` can fail in a partial clone. Only a warning depends on it, so carry on.
            for line in fields(&git.run(&args).unwrap_or_default()) {
                let file = under(&repository.top, line.get(3..).unwrap_or_default());
                edited.extend(file.strip_prefix(self.root).ok().map(from_path));
            }
        }
        let is_uncommitted = |path: &&BString| {
            !self.tracked.contains(*path)
                || self.assumed_unchanged.contains(*path)
                || edited.contains(*path)
        };
        Ok(paths.iter().filter(is_uncommitted).cloned().collect())
    }

    pub(super) fn tracked(&self) -> impl Iterator<Item = &BString> {
        self.tracked.iter()
    }
}

/// The innermost ancestor of `path` for which `is_base` is true, or else the root.
fn base_of(path: &BStr, is_base: impl Fn(&BStr) -> bool) -> &BStr {
    let mut folder = parent(path);
    while !folder.is_empty() && !is_base(folder) {
        folder = parent(folder);
    }
    folder
}
