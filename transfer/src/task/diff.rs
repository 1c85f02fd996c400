//! Showing a task's changes. The local git computes them from the objects that a pull would bring, so a
//! sandbox cannot show one thing and deliver another.

use bstr::ByteSlice;

use super::Work;
use super::work::RepositoryWork;
use crate::Result;
use crate::paths::{to_path, with_slash};

/// Of any further branches, tags, stashes and worktrees of a repository, only the names are shown.
const MAX_OTHERS: usize = 100;

impl Work {
    /// A patch, or with `is_stat` a summary as `git diff --stat` prints it. The text is not sanitized.
    pub fn diff(&self, is_stat: bool) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        for work in &self.repositories {
            let changes = match &work.tip {
                Some(tip) if *tip != work.base => work.changes(&work.base, tip, is_stat)?,
                _ => Vec::new(),
            };
            if is_stat && !work.top.is_empty() && !changes.is_empty() {
                all.extend([b"In ", &work.top[..], b"/:\n"].concat());
            }
            all.extend(changes);
            for (number, (name, other)) in work.others.iter().enumerate() {
                all.extend([b"Besides its branch, the task has ", &name[..], b":\n"].concat());
                if number < MAX_OTHERS {
                    all.extend(work.changes(&work.fork_point(other)?, other, is_stat)?);
                }
            }
        }
        Ok(all)
    }
}

impl RepositoryWork {
    fn fork_point(&self, other: &str) -> Result<String> {
        let common = match &self.tip {
            Some(tip) => self.repository.git.query(&["merge-base", tip, other], b"")?,
            None => None,
        };
        Ok(common.map_or_else(|| self.base.clone(), |oid| oid.trim_ascii().to_str_lossy().into()))
    }

    fn changes(&self, from: &str, to: &str, is_stat: bool) -> Result<Vec<u8>> {
        let folder = if self.top.is_empty() { self.top.clone() } else { with_slash(&self.top) };
        let prefixes =
            [b"--src-prefix=a/", b"--dst-prefix=b/"].map(|it| [&it[..], &folder].concat());
        let format: &[&str] = if is_stat { &["--stat", "--summary"] } else { &["--patch"] };
        let command =
            ["diff-tree", "-r", "-M", "--no-ext-diff", "--no-textconv", "--ignore-submodules=none"];
        let args = command.iter().chain(format).map(|it| it.as_bytes());
        let args =
            args.chain(prefixes.iter().map(Vec::as_slice)).chain([from, to].map(str::as_bytes));
        self.repository.git.run(&Vec::from_iter(args.map(to_path)))
    }
}
