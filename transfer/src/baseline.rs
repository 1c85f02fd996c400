//! What both sides held after a copy, by which later changes on either side are told apart.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bstr::{BStr, BString};
use serde::{Deserialize, Serialize};

use crate::content::{Content, StatHash};
use crate::git::{Head, IgnoreRules, Oid, Settings};
use crate::paths::{from_path, resolved, to_path};
use crate::{Result, state_file};

/// A record of a folder as it was copied.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Baseline {
    /// The folder on this machine.
    pub(crate) local: BString,
    /// The folder in the sandbox.
    pub(crate) remote: BString,
    pub(crate) include: Vec<String>,
    pub(crate) files: BTreeMap<BString, SyncedEntry>,
    /// The files that hold a key which git does not share. Only those that were included are in `files`.
    pub(crate) keys: BTreeSet<BString>,
    /// By their folders.
    pub(crate) repositories: BTreeMap<BString, SentRepository>,
    /// What git ignored here before the sandbox had any say.
    pub(crate) ignore_rules: Vec<IgnoreRules>,
}

/// A file, link or folder that was the same on both sides.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SyncedEntry {
    pub(crate) content: Content,
    pub(crate) local: Option<StatHash>,
    pub(crate) remote: Option<StatHash>,
    /// Whether it was sent because git would share it, and not because of `--include`.
    pub(crate) is_shared: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SentRepository {
    pub(crate) is_bare: bool,
    pub(crate) head: Head,
    pub(crate) refs: BTreeMap<BString, Oid>,
    /// The part of this machine's configuration that went in.
    pub(crate) settings: Settings,
}

impl Baseline {
    /// Reads one that was saved, if there is one at `path`.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        state_file::load(path)
    }

    /// Reads only the [`folder`](Self::folder) of a saved baseline, whose list of files can be large.
    pub fn load_folder(path: &Path) -> Result<Option<PathBuf>> {
        Ok(state_file::load_first_field(path)?.map(|local: BString| to_path(&local).to_owned()))
    }

    /// Saves it in one step.
    pub fn save(&self, path: &Path) -> Result<()> {
        state_file::save(path, self)
    }

    /// Whether `path` stayed on this machine because it holds a key.
    pub(crate) fn has_withheld(&self, path: &BStr) -> bool {
        self.keys.contains(path) && !self.files.contains_key(path)
    }

    /// The folder on this machine.
    pub fn folder(&self) -> &Path {
        to_path(&self.local)
    }

    /// The same baseline, for the folder's new place.
    pub fn moved_to(self, folder: &Path) -> Result<Self> {
        Ok(Self { local: from_path(resolved(folder)?), ..self })
    }

    /// The patterns that were included when the folder was sent.
    pub fn included(&self) -> &[String] {
        &self.include
    }
}
