//! Composing profiles into the policy of one sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::index::HostIndex;
use crate::profile::Variable;
use crate::provider::{ModelApi, ProviderAccess};
use crate::restriction::RestrictionIndex;
use crate::scan::Patterns;
use crate::{
    Endpoint, Host, HostPattern, Injection, Item, Layer, Name, PrivateHost, Rule, RuleRef, Scanner,
    Scheme,
};

/// What one sandbox may do. The default policy allows nothing.
#[derive(Debug, Default)]
pub struct Policy {
    pub(crate) profiles: Vec<Name>,
    /// The first profile with `egress_boundary`.
    pub(crate) boundary: Option<Name>,
    /// The sandbox's owner, for whom `{member}` stands.
    pub(crate) member: Option<Name>,
    pub(crate) allows: HostIndex<Arc<Allow>>,
    /// Rules with assertions. Where one matches, a rule without assertions cannot allow a request.
    pub(crate) guards: HostIndex<Sourced<Rule>>,
    pub(crate) restrictions: RestrictionIndex,
    /// Allows and injections with `model_api`. A request that matches one is always checked.
    pub(crate) model_rules: HostIndex<Sourced<Rule>>,
    pub(crate) blocks: HostIndex<Sourced<Rule>>,
    pub(crate) injections: HostIndex<Sourced<Injection>>,
    pub(crate) private_hosts: HostIndex<Sourced<PrivateHost>>,
    pub(crate) variables: BTreeMap<Variable, Vec<Sourced<String>>>,
    pub(crate) patterns: Arc<Patterns>,
}

/// An allow rule. After concurrent edits it has several versions, and a request must match all.
#[derive(Debug)]
pub(crate) struct Allow {
    pub(crate) rule: RuleRef,
    pub(crate) versions: SmallVec<[Rule; 1]>,
}

/// A value, and the profile that it is from.
#[derive(Debug)]
pub(crate) struct Sourced<T> {
    pub(crate) profile: Name,
    pub(crate) value: T,
    /// Whether a concurrent edit gave the same key another value.
    pub(crate) contested: bool,
}

impl Policy {
    /// Takes the union of the allows and of the blocks. Of concurrent edits, the stricter wins.
    pub fn compose(layers: &[Layer<'_>]) -> Self {
        let boundaries: Vec<&Name> =
            layers.iter().filter(|l| l.may_have(&Item::Boundary)).map(|l| &l.name).collect();
        let mut policy = Self { boundary: boundaries.first().copied().cloned(), ..Self::default() };
        let mut patterns = Vec::new();
        for layer in layers {
            let inside = layer.surely_has(&Item::Boundary)
                || boundaries.iter().all(|name| **name == layer.name);
            policy.profiles.push(layer.name.clone());
            for values in &layer.places {
                if inside && !layer.restrictions_only {
                    policy.add_allow(&layer.name, values);
                }
                let contested = values.iter().any(|value| *value != values[0]);
                for item in values.iter().flatten() {
                    match item {
                        Item::Pattern(pattern) => patterns.push((&layer.name, pattern)),
                        item => policy.add(layer, item, contested),
                    }
                }
            }
        }
        let profiles = || layers.iter().filter(|layer| layer.name != Name::of_allowances());
        let builtin = profiles().next().is_none()
            || profiles().any(|l| l.restrictions_only || !l.surely_has(&Item::NoBuiltinPatterns));
        policy.patterns = Arc::new(Patterns::compile(builtin, patterns));
        policy
    }

    /// Names the sandbox's owner. Until then, `{member}` in `push_branches` matches anybody.
    pub fn owned_by(self, member: Name) -> Self {
        Self { member: Some(member), ..self }
    }

    fn add_allow(&mut self, profile: &Name, values: &[Option<&Item>]) {
        let versions = values.iter().map(|value| match value {
            Some(Item::Allow(rule)) => Some(rule.clone()),
            _ => None,
        });
        if let Some(versions) = versions.collect::<Option<SmallVec<[Rule; 1]>>>()
            && let Some(first) = versions.first()
        {
            let allow = Arc::new(Allow { rule: RuleRef::new(profile, &first.id), versions });
            self.allows.insert_for(&allow.versions[0], allow.clone());
        }
    }

    fn add(&mut self, layer: &Layer<'_>, item: &Item, contested: bool) {
        fn from<T: Clone>(layer: &Layer<'_>, value: &T, contested: bool) -> Sourced<T> {
            Sourced { profile: layer.name.clone(), value: value.clone(), contested }
        }
        if let Item::Injection(Injection { id, requests, .. }) = item
            && requests.model_api.is_some()
        {
            let rule = Rule { id: id.clone(), ..requests.clone() };
            self.model_rules.insert_for(&rule, from(layer, &rule, contested));
        }
        match item {
            Item::Block(rule) => self.blocks.insert_for(rule, from(layer, rule, contested)),
            Item::Allow(rule) => {
                if rule.has_assertions() {
                    self.guards.insert_for(rule, from(layer, rule, contested));
                }
                if rule.is_restriction() {
                    self.restrictions.insert(&layer.name, rule);
                }
                if rule.model_api.is_some() {
                    self.model_rules.insert_for(rule, from(layer, rule, contested));
                }
            }
            _ if layer.restrictions_only => {}
            Item::Injection(injection) => {
                self.injections.insert_for(&injection.requests, from(layer, injection, contested));
            }
            Item::PrivateHost(private) => {
                self.private_hosts.insert(&private.host, from(layer, private, contested));
            }
            Item::Variable(name, value) => {
                self.variables.entry(name.clone()).or_default().push(from(layer, value, contested));
            }
            _ => {}
        }
    }

    /// The profiles that the policy was composed from.
    pub fn profiles(&self) -> &[Name] {
        &self.profiles
    }

    /// A profile with an egress boundary. If there is one, only the allows of such profiles count.
    pub fn boundary(&self) -> Option<&Name> {
        self.boundary.as_ref()
    }

    /// The sandbox's environment. A variable with conflicting values is left out.
    pub fn environment(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables.iter().filter_map(|(name, values)| {
            let first = values.first()?;
            let agreed = values.iter().all(|other| !other.contested && other.value == first.value);
            agreed.then_some((name.as_str(), first.value.as_str()))
        })
    }

    /// Whether some allow lets OpenAI open live pages.
    pub fn allows_live_search(&self) -> bool {
        let allows = |rule: &Rule| {
            rule.model_api == Some(ModelApi::OpenAi)
                && rule.provider_access.contains(&ProviderAccess::WebFetch)
        };
        self.allows.groups().flatten().any(|allow| allow.versions.iter().all(allows))
    }

    /// Every injection, and the profile that it is from.
    pub fn injections(&self) -> impl Iterator<Item = (&Name, &Injection)> {
        self.injections.groups().flatten().map(|sourced| (&sourced.profile, &sourced.value))
    }

    /// The injections for any request to `host`, on any port.
    pub fn injections_at(&self, host: &Host) -> impl Iterator<Item = &Injection> {
        self.injections.get(host).map(|sourced| &sourced.value)
    }

    /// Whether some allow rule covers this endpoint. This is only a hint, and permits nothing.
    pub fn expects(&self, scheme: Scheme, host: &Host, port: u16) -> bool {
        let endpoint = Endpoint { scheme, host: host.clone(), port };
        let covers =
            |allow: &Arc<Allow>| allow.versions.iter().all(|r| r.covers_endpoint(&endpoint));
        self.allows.get(host).any(covers)
    }

    /// The IP addresses that allow rules name directly. A sandbox reaches them without DNS.
    pub fn literal_addresses(&self) -> BTreeSet<IpAddr> {
        let rules = self.allows.groups().filter_map(|group| group.first()?.versions.first());
        let address = |rule: &Rule| match &rule.host {
            HostPattern::Exact(host) => host.ip(),
            _ => None,
        };
        rules.filter_map(address).collect()
    }

    /// A scanner with the secret patterns that apply to requests for `host`.
    pub fn scanner(&self, host: &Host) -> Scanner {
        Scanner::new(self.patterns.clone(), Some(host.clone()))
    }

    /// A scanner for keys in files. It always has the built-in patterns, plus the profiles' own.
    pub fn file_scanner(&self) -> Scanner {
        Scanner::new(Arc::new(self.patterns.with_builtin()), None)
    }

    /// Whether `text` matches any pattern, and so must not be logged or repeated.
    pub fn is_sensitive(&self, text: &str) -> bool {
        Scanner::new(self.patterns.clone(), None).matches_anything(text.as_bytes())
    }
}
