//! The values that apply when the user names none. Each device has its own for each team.

use std::collections::BTreeSet;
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
