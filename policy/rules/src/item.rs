//! Items: the units in which a profile is edited, merged and composed.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::profile::Variable;
use crate::scan::Pattern;
use crate::{HostPattern, Id, Injection, Name, PrivateHost, Rule};

/// One rule or setting. A setting that has its default value has no item.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    /// An entry of `allowed_destinations`.
    Allow(Rule),
    /// An entry of `blocked_destinations`.
    Block(Rule),
    /// An entry of `secret_patterns`.
    Pattern(Pattern),
    /// An entry of `secret_injections`.
    Injection(Injection),
    /// An entry of `private_hosts`.
    PrivateHost(PrivateHost),
    /// An entry of `sandbox_env`.
    Variable(Variable, String),
    /// `builtin_secret_patterns = false`.
    NoBuiltinPatterns,
    /// `egress_boundary = true`.
    Boundary,
    /// `required = true`.
    Required,
}

/// Identifies an item within its profile. An allow and a block with the same id share a key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant is the key of the `Item` of the same name")]
pub enum Key {
    Rule(Id),
    Pattern(Id),
    Injection(Id),
    PrivateHost(HostPattern),
    Variable(Variable),
    NoBuiltinPatterns,
    Boundary,
    Required,
}

impl Item {
    /// The item's key.
    pub fn key(&self) -> Key {
        match self {
            Self::Allow(rule) | Self::Block(rule) => Key::Rule(rule.id.clone()),
            Self::Pattern(pattern) => Key::Pattern(pattern.id.clone()),
            Self::Injection(injection) => Key::Injection(injection.id.clone()),
            Self::PrivateHost(private) => Key::PrivateHost(private.host.clone()),
            Self::Variable(name, _) => Key::Variable(name.clone()),
            Self::NoBuiltinPatterns => Key::NoBuiltinPatterns,
            Self::Boundary => Key::Boundary,
            Self::Required => Key::Required,
        }
    }

    /// The oldest format version that has every field in use.
    pub fn version(&self) -> u8 {
        match self {
            Self::Allow(rule) | Self::Block(rule) => rule.version(),
            Self::Injection(injection) => injection.version(),
            _ => 1,
        }
    }

    /// Whether the item's presence can only ever stop requests.
    pub fn only_restricts(&self) -> bool {
        matches!(self, Self::Block(_)) || matches!(self, Self::Pattern(pattern) if pattern.blocks())
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allow(rule) => write!(f, "allow {rule} [{}]", rule.id),
            Self::Block(rule) => write!(f, "block {rule} [{}]", rule.id),
            Self::Pattern(pattern) => write!(f, "{pattern} [{}]", pattern.id),
            Self::Injection(injection) => write!(f, "inject {injection} [{}]", injection.id),
            Self::PrivateHost(private) => write!(f, "private host {private}"),
            Self::Variable(name, value) => write!(f, "variable {name}={value:?}"),
            Self::NoBuiltinPatterns => f.write_str("builtin_secret_patterns = false"),
            Self::Boundary => f.write_str("egress_boundary = true"),
            Self::Required => f.write_str("required = true"),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(id) => write!(f, "rule {id}"),
            Self::Pattern(id) => write!(f, "pattern {id}"),
            Self::Injection(id) => write!(f, "injection {id}"),
            Self::PrivateHost(host) => write!(f, "private host {host}"),
            Self::Variable(name) => write!(f, "variable {name}"),
            Self::NoBuiltinPatterns => f.write_str("builtin_secret_patterns"),
            Self::Boundary => f.write_str("egress_boundary"),
            Self::Required => f.write_str("required"),
        }
    }
}

/// One profile as an input to [`Policy::compose`](crate::Policy::compose).
#[derive(Debug, Clone)]
pub struct Layer<'a> {
    /// The profile's name.
    pub name: Name,
    /// The values for each key: one, or several after concurrent edits. `None` is a removal.
    pub places: Vec<Vec<Option<&'a Item>>>,
    /// Whether only the profile's restrictions apply, as when its attachment is disputed.
    pub restrictions_only: bool,
}

impl<'a> Layer<'a> {
    /// A profile without conflicts.
    pub fn new(name: Name, items: &'a BTreeMap<Key, Item>) -> Self {
        let places = items.values().map(|item| vec![Some(item)]).collect();
        Self { name, places, restrictions_only: false }
    }

    /// One CVM's temporary allow rules. This layer has no effect on the built-in patterns.
    pub fn allowances(items: &'a BTreeMap<Key, Item>) -> Self {
        Self::new(Name::of_allowances(), items)
    }

    /// Whether any concurrent value is `setting`.
    pub(crate) fn may_have(&self, setting: &Item) -> bool {
        self.places.iter().any(|values| values.contains(&Some(setting)))
    }

    /// Whether every concurrent value is `setting`.
    pub(crate) fn surely_has(&self, setting: &Item) -> bool {
        let is_setting = |value: &Option<&Item>| *value == Some(setting);
        self.places.iter().any(|values| !values.is_empty() && values.iter().all(is_setting))
    }
}
