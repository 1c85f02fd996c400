//! A device's settings for providers. They may hold credentials, and never leave the device.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use umbra_store::{AtPath, files};

use crate::FleetError;

const VERSION: u32 = 1;

/// The contents of the settings file in a home.
#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    version: u32,
    /// Each provider's keys and values.
    pub providers: BTreeMap<String, BTreeMap<String, String>>,
    #[serde(skip)]
    path: PathBuf,
}

impl Settings {
    /// Reads the settings from `path`. A missing file gives empty settings.
    pub fn read(path: &Path) -> Result<Self, FleetError> {
        let empty = Self { version: VERSION, providers: BTreeMap::new(), path: path.to_owned() };
        let Some(bytes) = files::read(path)? else { return Ok(empty) };
        let read: Self =
            serde_json::from_str(&umbra_rules::decode_text(&bytes).at(path)?).at(path)?;
        let is_known =
            (read.version == VERSION).then_some(()).ok_or("a newer umbra has written this file");
        Ok(is_known.at(path).map(|()| Self { providers: read.providers, ..empty })?)
    }

    /// Writes the settings back to their file.
    pub fn write(&self) -> Result<(), FleetError> {
        Ok(files::write(&self.path, &serde_json::to_vec_pretty(self).at(&self.path)?)?)
    }

    /// Whether the value of `key` may hold a credential.
    pub fn is_credential(key: &str) -> bool {
        key.starts_with("token") || key.ends_with("-key")
    }

    /// Parses one provider's settings.
    pub fn of<T: DeserializeOwned>(&self, provider: &'static str) -> Result<T, FleetError> {
        let values = self.providers.get(provider).cloned().unwrap_or_default();
        T::deserialize(serde_json::json!(values))
            .map_err(|why| FleetError::Settings(provider, why.to_string()))
    }
}
