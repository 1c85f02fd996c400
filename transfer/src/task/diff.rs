//! Showing a task's changes. The local git computes them from the objects that a pull would bring, so a
//! sandbox cannot show one thing and deliver another.

use super::Work;
use crate::Result;
use crate::paths::{to_path, with_slash};

impl Work {
    /// A patch, or with `is_stat` a summary as `git diff --stat` prints it. The text is not sanitized.
    pub fn diff(&self, is_stat: bool) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        for work in &self.repositories {
            let Some(tip) = work.tip.as_ref().filter(|tip| **tip != work.base) else { continue };
            let folder = if work.top.is_empty() { work.top.clone() } else { with_slash(&work.top) };
            let prefixes =
                [b"--src-prefix=a/", b"--dst-prefix=b/"].map(|it| [&it[..], &folder].concat());
            let format: &[&str] = if is_stat { &["--stat", "--summary"] } else { &["--patch"] };
            let command = [
                "diff-tree",
                "-r",
                "-M",
                "--no-ext-diff",
                "--no-textconv",
                "--ignore-submodules=none",
            ];
            let args = command.iter().chain(format).map(|it| it.as_bytes());
            let args = args
                .chain(prefixes.iter().map(Vec::as_slice))
                .chain([work.base.as_bytes(), tip.as_bytes()]);
            let changes = work.repository.git.run(&Vec::from_iter(args.map(to_path)))?;
            if is_stat && !folder.is_empty() && !changes.is_empty() {
                all.extend([b"In ", &folder[..], b":\n"].concat());
            }
            all.extend(changes);
        }
        Ok(all)
    }
}
