//! The patterns of `--include`.

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::paths::to_path;
use crate::{Error, Result};

/// Patterns in `.gitignore` syntax, for paths that are copied even if they are ignored or contain a key.
#[derive(Debug, Clone)]
pub struct Include {
    patterns: Vec<String>,
    matcher: Gitignore,
}

impl Include {
    /// Compiles the patterns, which are relative to the copied folder.
    pub fn new(patterns: &[String]) -> Result<Self> {
        let invalid = |error: ignore::Error| Error::Pattern(error.to_string());
        let mut builder = GitignoreBuilder::new("");
        for pattern in patterns {
            // Shells complete a name as `./name`, which matches nothing in a `.gitignore`. Use `/name`.
            let pattern =
                pattern.strip_prefix('.').filter(|it| it.starts_with('/')).unwrap_or(pattern);
            builder.add_line(None, pattern).map_err(invalid)?;
        }
        Ok(Self { patterns: patterns.to_vec(), matcher: builder.build().map_err(invalid)? })
    }

    pub(crate) fn patterns(&self) -> &[String] {
        &self.patterns
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    pub(crate) fn matches(&self, path: &[u8], is_folder: bool) -> bool {
        self.matcher.matched_path_or_any_parents(to_path(path), is_folder).is_ignore()
    }
}

impl Default for Include {
    fn default() -> Self {
        Self { patterns: Vec::new(), matcher: Gitignore::empty() }
    }
}
