//! The settings that `umbra provider configure gcp` stores.

use serde::Deserialize;

use crate::api::{Endpoint, Secret};

/// Where on Google Cloud machines are created, and with which credentials.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct GcpSettings {
    pub(super) project: ResourceName,
    pub(super) zone: ResourceName,
    pub(super) bucket: Option<ResourceName>,
    pub(super) machine_type: Option<ResourceName>,
    pub(super) network: Option<ResourceName>,
    pub(super) subnetwork: Option<ResourceName>,
    pub(super) token_command: Option<Secret>,
    pub(super) endpoint: Option<Endpoint>,
    pub(super) storage_endpoint: Option<Endpoint>,
}

impl GcpSettings {
    /// Each setting's key and help text.
    pub const KEYS: &[(&str, &str)] = &[
        ("project", "The project's id (required)"),
        ("zone", "Where new machines go: a zone with Intel TDX, such as us-central1-a (required)"),
        ("bucket", "A bucket through which to upload an image that the project lacks"),
        ("machine-type", "A type with Intel TDX [default: the smallest c3-standard that fits]"),
        ("network", "A VPC network of the project [default: default]"),
        ("subnetwork", "The subnetwork in the zone's region, if the network is in custom mode"),
        ("token-command", "Prints an access token [default: gcloud auth print-access-token]"),
        ("endpoint", "The URL of Compute Engine's API [default: https://compute.googleapis.com]"),
        (
            "storage-endpoint",
            "The URL of Cloud Storage's API [default: endpoint if set, or https://storage.googleapis.com]",
        ),
    ];

    /// Whether the API is not Google's, but a stand-in on this machine.
    pub fn is_stand_in(&self) -> bool {
        self.endpoint.as_ref().is_some_and(Endpoint::is_plain_http)
    }

    pub(super) fn network(&self) -> &str {
        self.network.as_ref().map_or("default", |it| &it.0)
    }
}

/// The name of a Google resource, checked to be safe as one segment of a URL's path.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct ResourceName(String);

impl TryFrom<String> for ResourceName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        // Old projects have a domain and a colon in their ids, and buckets may have dots.
        let fits = text.len() <= 222
            && text.starts_with(is_plain)
            && text.chars().all(|c| is_plain(c) || "-_.:".contains(c));
        fits.then_some(Self(text))
            .ok_or("expected a bare name in lower case, such as us-central1-a, and no path or URL")
    }
}

impl std::fmt::Display for ResourceName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
