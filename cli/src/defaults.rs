//! What commands use when a flag is left out. Each device has its own for each team.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use umbra_device::Device;
use umbra_ledger::CvmId;
use umbra_rules::{Name, decode_text};
use umbra_store::files;

const VERSION: u32 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Defaults {
    version: u32,
    /// For `--cvm`.
    pub(crate) cvm: Option<String>,
    /// For `--profile`, in `run` and `cvm launch`.
    #[serde(default)]
    pub(crate) profiles: Vec<Name>,
    #[serde(default)]
    pub(crate) clipboard: Clipboard,
    /// The CVMs to which the user has agreed to connect an editor.
    #[serde(default)]
    pub(crate) editor_cvms: BTreeSet<CvmId>,
}

/// What a sandbox may do with this device's clipboard. It can never read it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Clipboard {
    #[default]
    Off,
    Write,
}

fn path(device: &Device) -> PathBuf {
    device.folder().join("defaults.json")
}

impl Defaults {
    pub(crate) fn of(device: &Device) -> Result<Self> {
        let Some(bytes) = files::read(&path(device))? else { return Ok(Self::default()) };
        let read = || {
            let defaults: Self = serde_json::from_str(&decode_text(&bytes)?)?;
            ensure!(defaults.version == VERSION, "it is from a newer umbra");
            Ok(defaults)
        };
        read().with_context(|| format!("cannot read {}; mend or delete it", path(device).display()))
    }

    pub(crate) fn keep(self, device: &Device) -> Result<()> {
        let text = serde_json::to_vec_pretty(&Self { version: VERSION, ..self })?;
        Ok(files::write(&path(device), &text)?)
    }

    /// The profiles that were `given`, if any were.
    pub(crate) fn profiles_unless(device: &Device, given: Vec<Name>) -> Result<Vec<Name>> {
        Ok(if given.is_empty() { Self::of(device)?.profiles } else { given })
    }
}
