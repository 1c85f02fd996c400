//! The paths that a sandbox may not write, because they could make git run its code.
//!
//! They are everything in a git folder, hooks and configuration wherever they are kept, and any file that
//! would turn a folder into a repository. Umbra's own folders are protected too.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use crate::Result;
use crate::git::{Repository, fields};
use crate::paths::{file_name, folded, from_path, is_dot_git, normalized, to_path};

pub(super) struct ProtectedPaths {
    /// Hooks, configuration and Umbra's own folders, as `folded_path` normalizes them.
    named: BTreeSet<PathBuf>,
    /// A cache for `is_in_git_dir`.
    folders: HashMap<PathBuf, bool>,
}

impl ProtectedPaths {
    /// Fails if git cannot read the configuration of one of the repositories. `own_folders` are absolute.
    pub(super) fn of<'a>(
        repositories: impl Iterator<Item = &'a Repository>,
        own_folders: impl Iterator<Item = PathBuf>,
    ) -> Result<Self> {
        let mut named = BTreeSet::from_iter(own_folders.map(|folder| folded_path(&folder)));
        let mut folders = HashMap::new();
        for repository in repositories {
            let paths =
                hooks_and_config(repository)?.into_iter().flat_map(|path| link_expansions(&path));
            named.extend(paths.map(|path| folded_path(&path)));
            // A worktree may lie within a bare repository.
            folders.insert(repository.top.clone(), false);
        }
        Ok(Self { named, folders })
    }

    /// Whether the absolute `path` must not be written or deleted.
    pub(super) fn contains(&mut self, path: &Path, is_folder: bool) -> bool {
        let name = folded_path(path);
        let is_named =
            |named: &PathBuf| name.starts_with(named) || (!is_folder && named.starts_with(&name));
        is_dot_git(file_name(&from_path(path)))
            || self.named.iter().any(is_named)
            || self.is_in_git_dir(if is_folder { path } else { path.parent().unwrap_or(path) })
    }

    fn is_in_git_dir(&mut self, folder: &Path) -> bool {
        if let Some(known) = self.folders.get(folder) {
            return *known;
        }
        let has = |name: &str| folder.join(name).exists();
        let is_inside = is_dot_git(file_name(&from_path(folder)))
            || (has("HEAD") && (has("objects") || has("commondir")))
            || folder.parent().is_some_and(|above| self.is_in_git_dir(above));
        self.folders.insert(folder.to_owned(), is_inside);
        is_inside
    }
}

/// `path`, and what it becomes after each link in it is followed. The last target need not exist yet.
fn link_expansions(path: &Path) -> Vec<PathBuf> {
    /// Linux follows at most this many links in one path.
    const MAX_LINKS: usize = 40;
    let follow_first_link = |path: &PathBuf| {
        let link = path.ancestors().filter(|it| it.is_symlink()).last()?;
        let target = link.parent()?.join(link.read_link().ok()?);
        Some(target.join(path.strip_prefix(link).ok()?).components().collect())
    };
    let followed = std::iter::successors(Some(path.to_owned()), follow_first_link);
    followed.take(MAX_LINKS).map(|path| normalized(&path)).collect()
}

fn folded_path(path: &Path) -> PathBuf {
    path.iter().map(|name| folded(name.as_encoded_bytes())).collect()
}

/// Whether `path` would be a `HEAD` by which git recognizes a repository. `staged` is `None` for a link.
pub(super) fn is_head(path: &[u8], staged: Option<&Path>) -> bool {
    let looks_like_head = |file: &Path| {
        let mut start = Vec::new();
        let _ = File::open(file).map(|file| file.take(40).read_to_end(&mut start));
        start.starts_with(b"ref:") || (start.len() == 40 && start.iter().all(u8::is_ascii_hexdigit))
    };
    folded(file_name(path)) == "head" && staged.is_none_or(looks_like_head)
}

/// A repository's hooks and configuration files, including those behind an `includeIf` that is false now.
fn hooks_and_config(repository: &Repository) -> Result<Vec<PathBuf>> {
    let top = &repository.top;
    let origins = repository.config.iter().filter_map(|entry| entry.origin.strip_prefix(b"file:"));
    let mut unread =
        Vec::from_iter(BTreeSet::from_iter(origins.map(|file| top.join(to_path(file)))));
    let mut files = Vec::new();
    let mut read = BTreeSet::new();
    let mut hooks = vec![repository.common_dir.join("hooks")];
    while let Some(file) = unread.pop() {
        if file.canonicalize().is_ok_and(|real| real.is_file() && read.insert(real)) {
            let keys = r"^(include(if\..*)?\.path|core\.hookspath)$";
            let args = ["config", "--type=path", "-z", "--file"].map(Path::new);
            let args = [&args[..], &[&file, "--get-regexp".as_ref(), keys.as_ref()]].concat();
            for setting in fields(&repository.git.query(&args, b"")?.unwrap_or_default()) {
                match setting.split_once_str("\n").unwrap_or_default() {
                    (_, b"") => {}
                    (b"core.hookspath", folder) => hooks.push(top.join(to_path(folder))),
                    (_, included) => unread.push(file.with_file_name("").join(to_path(included))),
                }
            }
        }
        files.push(file);
    }
    let linked = hooks.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
    let linked = linked.filter(|hook| hook.file_type().is_ok_and(|kind| kind.is_symlink()));
    // husky's hooks, in `.husky/_`, run the scripts in `.husky`.
    let husky = hooks.iter().filter(|folder| folder.ends_with("_"));
    let husky = husky.filter_map(|folder| folder.parent().map(Path::to_owned));
    Ok(linked.map(|hook| hook.path()).chain(husky).chain(hooks.clone()).chain(files).collect())
}
