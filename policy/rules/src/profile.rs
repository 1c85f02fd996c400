//! A profile in the layout of its file.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::scan::Pattern;
use crate::{Injection, Invalid, Item, PrivateHost, Rule, text_type};

/// A profile's rules and settings. It serialises to the format that `--policy-file` reads.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub(crate) version: u32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) required: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) egress_boundary: bool,
    #[serde(skip_serializing_if = "Clone::clone")]
    pub(crate) builtin_secret_patterns: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) sandbox_env: BTreeMap<Variable, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) allowed_destinations: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) blocked_destinations: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) secret_patterns: Vec<Pattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) secret_injections: Vec<Injection>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) private_hosts: Vec<PrivateHost>,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            version: 1,
            required: false,
            egress_boundary: false,
            builtin_secret_patterns: true,
            sandbox_env: BTreeMap::new(),
            allowed_destinations: Vec::new(),
            blocked_destinations: Vec::new(),
            secret_patterns: Vec::new(),
            secret_injections: Vec::new(),
            private_hosts: Vec::new(),
        }
    }
}

impl FromIterator<Item> for Profile {
    fn from_iter<I: IntoIterator<Item = Item>>(items: I) -> Self {
        let mut profile = Self::default();
        for item in items {
            match item {
                Item::Allow(rule) => profile.allowed_destinations.push(rule),
                Item::Block(rule) => profile.blocked_destinations.push(rule),
                Item::Pattern(pattern) => profile.secret_patterns.push(pattern),
                Item::Injection(injection) => profile.secret_injections.push(injection),
                Item::PrivateHost(host) => profile.private_hosts.push(host),
                Item::Variable(name, value) => drop(profile.sandbox_env.insert(name, value)),
                Item::NoBuiltinPatterns => profile.builtin_secret_patterns = false,
                Item::Boundary => profile.egress_boundary = true,
                Item::Required => profile.required = true,
            }
        }
        profile
    }
}

/// The name of an environment variable.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Variable(String);
text_type!(Variable);

impl FromStr for Variable {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.trim();
        let fits = name.len() <= 128
            && name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let advice = "use up to 128 letters, digits and '_'";
        let invalid = || Invalid(format!("{text:?} is not a variable's name: {advice}"));
        fits.then(|| Self(name.to_owned())).ok_or_else(invalid)
    }
}
