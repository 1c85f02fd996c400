//! The paths that a sandbox may not write, because git would run what they say.
//!
//! Those are all of a repository's own folder, its hooks and configuration wherever they are kept,
//! and whatever would make a folder into a repository that was not one.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use walkdir::WalkDir;

use super::git::Git;

/// The rules for one folder on this machine.
pub(super) struct OffLimits {
    root: PathBuf,
    /// Hooks and configuration, which may be kept among the ordinary files.
    named: BTreeSet<PathBuf>,
}

impl OffLimits {
    /// `root` must be canonical. It fails if git cannot say what a repository there would run.
    pub(super) fn under(root: &Path) -> Result<Self> {
        let outside_git =
            |entry: &walkdir::DirEntry| entry.file_type().is_dir() && entry.file_name() != ".git";
        let below = WalkDir::new(root).min_depth(1).into_iter().filter_entry(outside_git).flatten();
        let folders =
            root.ancestors().map(Path::to_owned).chain(below.map(walkdir::DirEntry::into_path));
        let mut named = Vec::new();
        for top in folders
            .filter(|folder| folder.join(".git/HEAD").exists() || folder.join(".git").is_file())
        {
            named.extend(run_by_git(&top)?);
        }
        let named = named
            .iter()
            .flat_map(|path| [path.canonicalize().ok(), Some(resolved(path))])
            .flatten();
        Ok(Self {
            root: root.to_owned(),
            named: named.map(|path| path.iter().map(folded).collect()).collect(),
        })
    }

    /// Whether `path`, which is below the root, may not be written or deleted.
    pub(super) fn forbids(&self, path: &Path, is_folder: bool) -> bool {
        let whole = self.root.join(path);
        let name: PathBuf = whole.iter().map(folded).collect();
        let is_repository = |folder: &Path| {
            folder.join("HEAD").exists()
                && (folder.join("objects").exists() || folder.join("commondir").exists())
        };
        name.iter().any(|part| part == ".git" || part == "git~1")
            || whole.ancestors().any(is_repository)
            || self
                .named
                .iter()
                .any(|named| name.starts_with(named) || (!is_folder && named.starts_with(&name)))
    }
}

/// Whether the file or link `draft`, put at `path`, would be the `HEAD` by which git knows a repository.
pub(super) fn is_head(path: &Path, draft: &Path) -> bool {
    let reads_as_one = || {
        let mut start = Vec::new();
        let _ = std::fs::File::open(draft)
            .map(|file| std::io::Read::read_to_end(&mut std::io::Read::take(file, 40), &mut start));
        start.starts_with(b"ref:") || (start.len() == 40 && start.iter().all(u8::is_ascii_hexdigit))
    };
    path.file_name().is_some_and(|name| folded(name) == "head")
        && (draft.is_symlink() || reads_as_one())
}

/// The hooks and the configuration of the repository at `top`, also what only some branches include.
fn run_by_git(top: &Path) -> Result<Vec<PathBuf>> {
    let git = Git(top);
    let own = |name| {
        git.ask(&["rev-parse", "--git-path", name]).map(|said| top.join(said.join(OsStr::new(""))))
    };
    let origins = git.ask(&["config", "--list", "--show-origin", "--name-only", "-z"])?;
    let origins = origins.iter().filter_map(|origin| origin.as_bytes().strip_prefix(b"file:"));
    let mut unread: Vec<PathBuf> = origins.map(|file| top.join(OsStr::from_bytes(file))).collect();
    let (mut files, mut read, mut hooks) = (Vec::new(), BTreeSet::new(), vec![own("hooks")?]);
    while let Some(file) = unread.pop() {
        if file.canonicalize().is_ok_and(|real| real.is_file() && read.insert(real)) {
            let keys = r"^(include(if\..*)?\.path|core\.hookspath)$";
            let words = ["config", "--type=path", "-z", "--file"].map(OsStr::new);
            for setting in git.ask(
                &[&words[..], &[file.as_ref(), "--get-regexp".as_ref(), keys.as_ref()]].concat(),
            )? {
                let mut parts = setting.as_bytes().splitn(2, |byte| *byte == b'\n');
                match (parts.next(), OsStr::from_bytes(parts.next().unwrap_or_default())) {
                    (Some(b"core.hookspath"), folder) => hooks.push(top.join(folder)),
                    (_, included) => unread.push(file.with_file_name("").join(included)),
                }
            }
        }
        files.push(file);
    }
    let linked = hooks.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
    // husky's hooks, in `.husky/_`, run the files beside that folder.
    let husky = hooks
        .iter()
        .filter(|it| it.ends_with("_"))
        .filter_map(|it| it.parent().map(Path::to_owned));
    Ok(linked.map(|hook| hook.path()).chain(husky).chain(hooks.clone()).chain(files).collect())
}

/// A name as the most lenient file systems compare it: without case, invisible characters or
/// trailing dots and spaces.
pub(super) fn folded(name: &OsStr) -> String {
    let is_invisible = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String =
        name.to_string_lossy().to_lowercase().chars().filter(|c| !is_invisible(c)).collect();
    name.trim_end_matches(['.', ' ']).to_owned()
}

/// `path` without its `..` parts, for one that may not exist yet.
fn resolved(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut so_far, part| {
        if part == Component::ParentDir {
            so_far.pop();
        } else {
            so_far.push(part);
        }
        so_far
    })
}
