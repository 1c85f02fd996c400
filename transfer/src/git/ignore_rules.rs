//! Snapshots of a folder's ignore rules, which can be queried later and about files that do not exist.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use bstr::{BStr, BString};
use serde::{Deserialize, Serialize};

use super::{Git, Repository, fields};
use crate::Result;
use crate::disk::{Scratch, write};
use crate::error::IoContext;
use crate::paths::{from_path, join, nul_terminated, parents, relative_to, to_path, under};

const CHECK_IGNORE: [&str; 4] = ["check-ignore", "--no-index", "--stdin", "-z"];

/// The rules of one repository, or of a folder outside any repository.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct IgnoreRules {
    /// The folder to which the rules apply, relative to the copy's root.
    pub(crate) base: BString,
    /// The same folder, relative to the top of its repository.
    prefix: BString,
    /// The text of each `.gitignore`, keyed by its folder relative to the top of the repository.
    files: BTreeMap<BString, BString>,
    /// The user's global patterns, followed by those of `.git/info/exclude`.
    excludes: BString,
    ignore_case: bool,
}

/// The innermost repository whose working tree contains `folder`, or is `folder`.
pub(crate) fn enclosing_repository(folder: &Path) -> Result<Option<Repository>> {
    let found = folder.ancestors().find_map(|above| Repository::checked_out_at(above).transpose());
    Ok(found.transpose()?.filter(|repository| !repository.is_bare))
}

/// Runs git in a `folder` outside any repository, where only the folder's own `.gitignore` files apply.
pub(crate) fn without_repository(folder: &Path, scratch: &Scratch) -> Result<Git> {
    let git = Git::create(&scratch.new_folder()?, b"")?.env("GIT_WORK_TREE", folder);
    Ok(git.current_dir(folder).config("core.excludesFile=/dev/null"))
}

impl IgnoreRules {
    /// Reads the rules that `root/base` inherits from its repository, and its own `.gitignore`.
    pub(crate) fn new(root: &Path, base: &[u8], repository: Option<&Repository>) -> Result<Self> {
        let mut rules = Self { base: base.into(), ..Self::default() };
        if let Some(repository) = repository {
            let folder = under(root, base);
            rules.prefix = from_path(folder.strip_prefix(&repository.top).unwrap_or(Path::new("")));
            rules.ignore_case = repository.is_enabled("core.ignorecase");
            let own = repository.common_dir.join("info/exclude");
            for file in user_excludes_file(repository)?.into_iter().chain([own]) {
                let text =
                    if file.is_file() { fs::read(&file).reading(&file)? } else { Vec::new() };
                // git skips a byte-order mark only at the start of a file.
                rules.excludes.extend(text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text));
                rules.excludes.push(b'\n');
            }
            for above in [BStr::new("")].into_iter().chain(parents(&rules.prefix)) {
                let text = read_gitignore(&under(&repository.top, above))?;
                rules.files.extend(text.map(|text| (above.into(), text)));
            }
        }
        rules.read_from(root, base)?;
        Ok(rules)
    }

    /// Adds the `.gitignore` in `root/folder`, if there is one.
    pub(crate) fn read_from(&mut self, root: &Path, folder: &[u8]) -> Result<()> {
        self.set(folder, read_gitignore(&under(root, folder))?);
        Ok(())
    }

    /// Replaces or removes the `.gitignore` of `folder`, which is relative to the copy's root.
    pub(crate) fn set(&mut self, folder: &[u8], text: Option<BString>) {
        let folder = join(&self.prefix, relative_to(folder, &self.base).unwrap_or_default());
        match text {
            Some(text) => self.files.insert(folder, text),
            None => self.files.remove(&folder),
        };
    }

    /// Whether git ignores the base folder itself, as in `umbra cp node_modules dev:`. The user has named
    /// such a folder explicitly, so no ignore rule applies inside it.
    pub(crate) fn is_base_ignored(&self, scratch: &Scratch) -> Result<bool> {
        if self.prefix.is_empty() {
            return Ok(false);
        }
        let input = nul_terminated([join(b".", &self.prefix)]);
        Ok(self.materialize(scratch)?.query(&CHECK_IGNORE, &input)?.is_some())
    }

    /// Filters `paths` to the ignored ones. Each must be inside the base. Folders end with `/`.
    pub(crate) fn ignored<'a>(
        &self,
        paths: impl Iterator<Item = &'a BString>,
        scratch: &Scratch,
    ) -> Result<HashSet<BString>> {
        // The `./` stops git from reading a leading colon as pathspec magic.
        let start = join(b".", &self.prefix);
        let paths = paths.filter_map(|path| relative_to(path, &self.base));
        let input = nul_terminated(paths.map(|path| join(&start, path)));
        let has_no_rules = self.files.is_empty() && self.excludes.iter().all(|it| *it == b'\n');
        if input.is_empty() || has_no_rules {
            return Ok(HashSet::new());
        }
        let ignored = self.materialize(scratch)?.query(&CHECK_IGNORE, &input)?.unwrap_or_default();
        let in_copy = |path: &BStr| Some(join(&self.base, relative_to(path, &start)?));
        Ok(fields(&ignored).filter_map(in_copy).collect())
    }

    /// Writes the rules into an empty scratch repository, for `git check-ignore` to evaluate.
    fn materialize(&self, scratch: &Scratch) -> Result<Git> {
        let tree = scratch.new_folder()?;
        let excludes = scratch.new_folder()?.join("excludes");
        write(&excludes, &self.excludes)?;
        fs::create_dir_all(under(&tree, &self.prefix)).writing(&tree)?;
        for (folder, text) in &self.files {
            write(&under(&tree, folder).join(".gitignore"), text)?;
        }
        let git = without_repository(&tree, scratch)?;
        let git = git.config(to_path(&[b"core.excludesFile=", &from_path(excludes)[..]].concat()));
        Ok(git.config(format!("core.ignoreCase={}", self.ignore_case)))
    }
}

fn user_excludes_file(repository: &Repository) -> Result<Option<PathBuf>> {
    let args = ["config", "--type=path", "-z", "--get", "core.excludesFile"];
    if let Some(output) = repository.git.query(&args, b"")? {
        return Ok(fields(&output).next().map(|file| repository.top.join(to_path(file))));
    }
    let configs = env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    let configs = configs.or_else(|| Some(env::home_dir()?.join(".config")));
    Ok(configs.map(|folder| folder.join("git/ignore")))
}

/// Like git, skips a `.gitignore` that is a link or is in an unreadable folder.
fn read_gitignore(folder: &Path) -> Result<Option<BString>> {
    let path = folder.join(".gitignore");
    let is_file = path.symlink_metadata().is_ok_and(|found| found.is_file());
    is_file.then(|| fs::read(&path).map(Into::into).reading(&path)).transpose()
}
