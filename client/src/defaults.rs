//! The values that apply when the user names none. Each device has its own for each team.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};
use umbra_ledger::CvmId;
use umbra_rules::{Name, decode_text};
use umbra_store::files;

use crate::{Error, Result};

const FILE: &str = "defaults.json";
const VERSION: u32 = 1;

/// This device's defaults in one team.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Defaults {
    version: u32,
    /// The dev CVM to use when none is named.
    pub cvm: Option<String>,
    /// The profiles to attach to a new CVM when none are named.
    #[serde(default)]
    pub profiles: Vec<Name>,
    /// What a sandbox may do with the clipboard.
    #[serde(default)]
    pub clipboard: Clipboard,
    /// The CVMs to which the user has agreed to connect an editor.
    #[serde(default)]
    pub editor_cvms: BTreeSet<CvmId>,
    /// What the user has chosen for the tasks of each checkout, by its path.
    #[serde(default)]
    checkouts: BTreeMap<String, CheckoutDefaults>,
}

/// This device's defaults for the tasks of one checkout.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckoutDefaults {
    /// The profiles for package registries that the user has been asked about, and whether they agreed.
    pub registries: BTreeMap<Name, bool>,
    /// The snapshot from which a task's sandbox starts.
    pub snapshot: Option<crate::cvm::snapshot::Source>,
}

/// What a sandbox may do with this device's clipboard. It can never read it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clipboard {
    /// Nothing.
    #[default]
    Off,
    /// Copy text to it.
    Write,
}

impl Defaults {
    /// The defaults of the checkout at `path`.
    pub fn checkout(&mut self, path: &Path) -> &mut CheckoutDefaults {
        self.checkouts.entry(path.to_string_lossy().into_owned()).or_default()
    }

    /// Unsets each checkout's snapshot whose CVM `is_deleted`, and returns whether there was any.
    pub(crate) fn forget_snapshots(&mut self, is_deleted: impl Fn(&str) -> bool) -> bool {
        let all = self.checkouts.values_mut();
        all.filter_map(|it| it.snapshot.take_if(|source| is_deleted(&source.cvm))).count() > 0
    }

    pub(crate) fn load(team_folder: &Path) -> Result<Self> {
        let path = team_folder.join(FILE);
        let Some(bytes) = files::read(&path)? else { return Ok(Self::default()) };
        let invalid =
            |cause: &dyn Display| Error::Defaults { path: path.clone(), cause: cause.to_string() };
        let text = decode_text(&bytes).map_err(|cause| invalid(&cause))?;
        match serde_json::from_str(&text).map_err(|cause| invalid(&cause))? {
            defaults @ Self { version: VERSION, .. } => Ok(defaults),
            _ => Err(invalid(&"it is from a newer umbra")),
        }
    }

    pub(crate) fn save(self, team_folder: &Path) -> Result<()> {
        let text = serde_json::to_vec_pretty(&Self { version: VERSION, ..self });
        Ok(files::write(&team_folder.join(FILE), &text.expect("every key is a string"))?)
    }
}
