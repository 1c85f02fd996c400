//! The small types that appear in the bodies of records.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use umbra_rules::{Item, Key};

/// Declares an enum of keywords that records store and people type.
macro_rules! keywords {
    ($($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident $text:literal,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name { $($(#[$each])* #[serde(rename = $text)] $variant,)+ }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = umbra_rules::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().replace(['-', '_'], "") {
                    $(text if text.eq_ignore_ascii_case($text) => Ok(Self::$variant),)+
                    _ => Err(umbra_rules::Invalid(format!("use {}", [$($text),+].join(" or ")))),
                }
            }
        }
    )+};
}

pub(crate) use keywords;

keywords! {
    /// Whose quotes a team accepts.
    Attestation {
        /// Quotes from Intel TDX hardware.
        Tdx "tdx",
        /// Quotes from the emulator, which prove nothing about hardware.
        Emulated "emulated",
    }
    /// A member's role, ordered from the least privileged.
    Role {
        /// Reads everything, and runs nothing.
        Auditor "auditor",
        /// Runs their own dev CVMs.
        Developer "developer",
        /// Also counts toward the threshold.
        Admin "admin",
    }
    /// What a CVM is for.
    CvmRole {
        /// Holds one sandbox.
        Dev "dev",
        /// Enforces policy on egress.
        Gateway "gateway",
    }
    /// A CVM's desired state, ordered from the strictest.
    Power {
        /// Shut down, with its disk to be deleted.
        Terminated "terminated",
        /// Off, with its disk kept.
        Stopped "stopped",
        /// On.
        Running "running",
    }
}

/// The image from which a team's sandboxes are built.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SandboxRecipe {
    /// The default image, and these packages of its distribution.
    Packages(BTreeSet<String>),
    /// An OCI image, as a skopeo image reference.
    Oci(String),
}

impl Default for SandboxRecipe {
    fn default() -> Self {
        Self::Packages(BTreeSet::new())
    }
}

/// A CVM's size. `None` means the provider's default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Size {
    /// Virtual CPUs.
    pub cpus: Option<u32>,
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// Bytes of disk.
    pub disk: Option<u64>,
}

/// One change to a profile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    /// Sets a rule or setting, replacing any with the same key.
    Put(Box<Item>),
    /// Removes the rule or setting with this key.
    Remove(Key),
}

impl Edit {
    /// The edit that puts `item`.
    pub fn put(item: Item) -> Self {
        Self::Put(Box::new(item))
    }

    /// The key of the rule or setting that the edit changes.
    pub fn key(&self) -> Key {
        match self {
            Self::Put(item) => item.key(),
            Self::Remove(key) => key.clone(),
        }
    }

    /// The new value, or `None` for a removal.
    pub fn item(&self) -> Option<&Item> {
        match self {
            Self::Put(item) => Some(item),
            Self::Remove(_) => None,
        }
    }
}

/// Why a throwaway CVM's disk is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Retained {
    /// The disk may hold work that has not been collected.
    Work,
    /// The work has been collected, except for files that git ignores.
    IgnoredFiles,
}
