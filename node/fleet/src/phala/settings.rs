//! The settings that `umbra provider configure phala` stores.

use serde::Deserialize;

use crate::api::{Endpoint, Secret};

/// Where on Phala Cloud machines are created, and with which key.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct PhalaSettings {
    pub(super) api_key: Secret,
    pub(super) os_image: String,
    pub(super) instance_type: Option<String>,
    pub(super) region: Option<String>,
    pub(super) endpoint: Option<Endpoint>,
}

impl PhalaSettings {
    /// Each setting's key and help text.
    pub const KEYS: &[(&str, &str)] = &[
        ("api-key", "An API key of the workspace (required)"),
        ("os-image", "Phala's name for dstack's OS image (required)"),
        ("instance-type", "Such as tdx.medium [default: the smallest that fits]"),
        ("region", "Where new machines go [default: Phala chooses]"),
        ("endpoint", "The URL of the API [default: https://cloud-api.phala.com/api/v1]"),
    ];
}
