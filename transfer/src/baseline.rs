//! Baselines: the common ancestor against which later changes on either side are detected.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bstr::{BStr, BString};
use serde::{Deserialize, Serialize};

use crate::content::{Content, StatHash};
use crate::git::{Head, IgnoreRules, Oid, Settings};
use crate::paths::{from_path, resolved, to_path};
use crate::{Result, state_file};

/// The state of a folder when it was last copied.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Baseline {
    /// The local folder. This must stay the first field, for `load_folder`.
    pub(crate) local: BString,
    /// The folder in the sandbox.
    pub(crate) remote: BString,
    pub(crate) include: Vec<String>,
    pub(crate) files: BTreeMap<BString, SyncedEntry>,
    /// The files with a key that git does not share. Those that `--include` sent are also in `files`.
    pub(crate) keys: BTreeSet<BString>,
    /// Keyed by each repository's top-level folder.
    pub(crate) repositories: BTreeMap<BString, SentRepository>,
    /// The local ignore rules as they were before the sandbox could change them.
    pub(crate) ignore_rules: Vec<IgnoreRules>,
}

/// A file, link or folder that was the same on both sides after a copy.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SyncedEntry {
    pub(crate) content: Content,
    pub(crate) local: Option<StatHash>,
    pub(crate) remote: Option<StatHash>,
    /// Whether the entry was sent because git would share it, rather than because of `--include`.
    pub(crate) is_shared: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SentRepository {
    pub(crate) is_bare: bool,
    /// Whether it is neither shallow nor partial.
    #[serde(default)]
    pub(crate) is_whole: bool,
    pub(crate) head: Head,
    pub(crate) refs: BTreeMap<BString, Oid>,
    /// The local git configuration that was sent.
    pub(crate) settings: Settings,
}

impl Baseline {
    /// Loads a saved baseline. Returns `None` if `path` does not exist.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        state_file::load(path)
    }

    /// Reads only the [`folder`](Self::folder) of a saved baseline, whose list of files can be large.
    pub fn load_folder(path: &Path) -> Result<Option<PathBuf>> {
        Ok(state_file::load_first_field(path)?.map(|local: BString| to_path(&local).to_owned()))
    }

    /// Saves the baseline atomically.
    pub fn save(&self, path: &Path) -> Result<()> {
        state_file::save(path, self)
    }

    /// Whether `path` was not sent because it contains a key.
    pub(crate) fn has_withheld(&self, path: &BStr) -> bool {
        self.keys.contains(path) && !self.files.contains_key(path)
    }

    /// Whether an untouched copy of what was sent can serve as [`Earlier::Seed`](crate::Earlier::Seed).
    pub fn can_seed(&self) -> bool {
        self.repositories.values().all(|repository| repository.is_whole && !repository.is_bare)
    }

    /// The local folder.
    pub fn folder(&self) -> &Path {
        to_path(&self.local)
    }

    /// Points the baseline at the new location of a folder that has been moved.
    pub fn moved_to(self, folder: &Path) -> Result<Self> {
        Ok(Self { local: from_path(resolved(folder)?), ..self })
    }

    /// The `--include` patterns with which the folder was sent.
    pub fn included(&self) -> &[String] {
        &self.include
    }
}
