//! Reading a local repository: its folders, configuration, refs and index.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::{Git, fields};
use crate::Result;
use crate::paths::to_path;

/// The mode of a submodule's entry in a tree or an index.
pub(crate) const SUBMODULE: &str = "160000";

/// An object's id, in hex.
pub(crate) type Oid = String;

/// The state of `HEAD`. A detached `HEAD` has no branch, and an unborn branch has no commit.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Head {
    pub(crate) branch: Option<BString>,
    pub(crate) commit: Option<Oid>,
}

#[derive(Debug, Clone)]
pub(crate) struct Ref {
    pub(crate) oid: Oid,
    /// The target of a symbolic ref.
    pub(crate) target: Option<BString>,
    /// Whether any worktree has this branch checked out.
    pub(crate) is_checked_out: bool,
}

/// A path has one entry in the index, or one for each side of an unresolved conflict.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct IndexEntry {
    /// The mode, object id and stage, as `git ls-files --stage` prints them.
    pub(crate) fields: String,
    /// The skip-worktree bit, which a sparse checkout sets.
    pub(crate) is_skipped: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Repository {
    pub(crate) git: Git,
    /// The top of the working tree, or the folder of a bare repository.
    pub(crate) top: PathBuf,
    pub(crate) git_dir: PathBuf,
    /// The same as `git_dir`, except in a linked worktree.
    pub(crate) common_dir: PathBuf,
    pub(crate) object_format: String,
    pub(crate) is_bare: bool,
    /// The configuration of every scope, in git's order, so the last entry for a key wins.
    pub(crate) config: Vec<ConfigEntry>,
}

#[derive(Debug, Clone)]
pub(crate) struct ConfigEntry {
    /// Whether the entry is the repository's own, rather than global or system-wide.
    pub(crate) is_local: bool,
    /// Such as `file:.git/config`.
    pub(crate) origin: BString,
    pub(crate) key: BString,
    pub(crate) value: BString,
}

impl Repository {
    /// Opens the repository whose `.git` is directly in `top`, if there is one.
    pub(crate) fn checked_out_at(top: &Path) -> Result<Option<Self>> {
        let dot_git = top.join(".git");
        let named = fs::read(&dot_git).unwrap_or_default();
        let named =
            named.strip_prefix(b"gitdir: ").map(|it| top.join(to_path(it.trim_ascii_end())));
        let exists = named.as_ref().unwrap_or(&dot_git).join("HEAD").symlink_metadata().is_ok();
        exists.then(|| Self::open(top, &dot_git)).transpose()
    }

    /// Like `checked_out_at`, but also accepts a `top` that is itself a bare repository.
    pub(crate) fn at(top: &Path) -> Result<Option<Self>> {
        match Self::checked_out_at(top)? {
            None if is_git_dir(top) => Self::open(top, top).map(Some),
            found => Ok(found),
        }
    }

    fn open(top: &Path, git_dir: &Path) -> Result<Self> {
        // An explicit `GIT_DIR` skips git's `safe.directory` check of the owner. That is safe because `Git`
        // runs no program that the configuration names.
        let mut git = Git::at(top).env("GIT_DIR", git_dir);
        let options = [
            "--show-object-format",
            "--is-bare-repository",
            "--absolute-git-dir",
            "--git-common-dir",
        ];
        let output = git.run(&[&["rev-parse"], &options[..]].concat())?;
        let [object_format, is_bare, own, common] = Vec::from_iter(output.lines())[..] else {
            return Err(git.failure("the repository's path has a line break in it".into()));
        };
        let is_bare = is_bare == b"true" || top == git_dir;
        let config = read_config(&git)?;
        for entry in config.iter().filter(|entry| entry.key.starts_with(b"filter.")) {
            git = git.clear_config(to_path(&entry.key).as_os_str());
        }
        Ok(Self {
            git: if is_bare { git } else { git.env("GIT_WORK_TREE", top) },
            top: top.to_owned(),
            git_dir: to_path(own).to_owned(),
            common_dir: crate::paths::resolved(&top.join(to_path(common)))?,
            object_format: object_format.to_str_lossy().into_owned(),
            is_bare,
            config,
        })
    }

    pub(crate) fn value(&self, key: &str) -> Option<&BString> {
        self.config.iter().rfind(|entry| entry.key == key).map(|entry| &entry.value)
    }

    pub(crate) fn is_enabled(&self, key: &str) -> bool {
        let is_true = |value: &BString| {
            ["true", "yes", "on", "1"].iter().any(|it| value.eq_ignore_ascii_case(it.as_bytes()))
        };
        self.value(key).is_some_and(is_true)
    }

    /// Whether this is a partial clone, which lacks some objects on purpose.
    pub(crate) fn is_partial(&self) -> bool {
        let is_marker = |entry: &ConfigEntry| {
            entry.key == "extensions.partialclone"
                || (entry.key.ends_with(b".promisor") && self.is_enabled(&entry.key.to_str_lossy()))
        };
        self.config.iter().any(is_marker)
    }

    /// The option of `git rev-list` that tolerates missing objects only in a partial clone.
    pub(crate) fn missing_option(&self) -> &'static str {
        if self.is_partial() { "--missing=allow-any" } else { "--missing=error" }
    }

    /// The all-zero id, which git reads as "does not exist".
    pub(crate) fn null_oid(&self) -> Oid {
        "0".repeat(if self.object_format == "sha1" { 40 } else { 64 })
    }

    /// The commits whose parents a shallow clone lacks.
    pub(crate) fn shallow_commits(&self) -> Vec<Oid> {
        let listed = fs::read_to_string(self.common_dir.join("shallow")).unwrap_or_default();
        listed.lines().map(Into::into).collect()
    }

    pub(crate) fn lfs_dir(&self) -> PathBuf {
        let storage = self.value("lfs.storage").map_or(Path::new("lfs"), |it| to_path(it));
        self.common_dir.join(storage).join("objects")
    }

    pub(crate) fn head(&self) -> Result<Head> {
        let branch = self.git.query(&["symbolic-ref", "--quiet", "HEAD"], b"")?;
        let commit = self.git.query(&["rev-parse", "--quiet", "--verify", "HEAD"], b"")?;
        Ok(Head {
            branch: branch.map(|name| name.trim_end_with(|c| c == '\n').into()),
            commit: commit.map(|oid| oid.trim_ascii().to_str_lossy().into_owned()),
        })
    }

    pub(crate) fn refs(&self) -> Result<BTreeMap<BString, Ref>> {
        let format =
            "--format=%(refname) %(objectname) %(symref) %(if)%(worktreepath)%(then)*%(end)";
        let listed = self.git.run(&["for-each-ref", format])?;
        let parse = |line: &[u8]| {
            let [name, oid, target, mark] = Vec::from_iter(line.split_str(" "))[..] else {
                return None;
            };
            let target = (!target.is_empty()).then(|| target.into());
            let oid = oid.to_str_lossy().into_owned();
            Some((name.into(), Ref { oid, target, is_checked_out: !mark.is_empty() }))
        };
        Ok(listed.lines().filter_map(parse).collect())
    }

    pub(crate) fn index(&self) -> Result<BTreeMap<BString, Vec<IndexEntry>>> {
        let mut index = BTreeMap::<_, Vec<_>>::new();
        if self.is_bare {
            return Ok(index);
        }
        for line in fields(&self.git.run(&["ls-files", "-z", "--stage", "-t"])?) {
            if let Some(([tag, b' ', fields @ ..], path)) = line.split_once_str("\t") {
                let fields = fields.to_str_lossy().into_owned();
                let entry = IndexEntry { fields, is_skipped: *tag == b'S' };
                index.entry(path.into()).or_default().push(entry);
            }
        }
        Ok(index)
    }
}

fn read_config(git: &Git) -> Result<Vec<ConfigEntry>> {
    let listed = git.run(&["config", "--list", "-z", "--show-scope", "--show-origin"])?;
    let listed = Vec::from_iter(listed.split_str("\0"));
    let entry = |[scope, origin, setting]: &[&[u8]; 3]| {
        // A key with no value is true.
        let (key, value) = setting.split_once_str("\n").unwrap_or((setting, b"true"));
        let is_local = *scope == b"local" || *scope == b"worktree";
        ConfigEntry { is_local, origin: (*origin).into(), key: key.into(), value: value.into() }
    };
    Ok(listed.as_chunks().0.iter().map(entry).collect())
}

/// Whether git would treat `folder` as a bare repository or a `.git`.
pub(crate) fn is_git_dir(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir() && folder.join("refs").is_dir()
}

/// Whether `text` is a SHA-1 or a SHA-256 in hex.
pub(crate) fn is_oid(text: &[u8]) -> bool {
    matches!(text.len(), 40 | 64) && text.iter().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
}
