//! A destination rule, and the requests that it matches.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::assertion::{BodyAssertion, LogAttribute, Pointer};
use crate::keywords::keywords;
use crate::message::MessageAssertion;
use crate::path::Reading;
use crate::provider::{ModelApi, ProviderAccess};
use crate::wildcard::ToolPattern;
use crate::{
    BranchPattern, Endpoint, HostPattern, Id, Invalid, PathPattern, RequestPath, Target, text_type,
};

const MAX_LOG_ATTRIBUTES: usize = 4;
/// The most patterns in `push_branches` or `mcp_tools`.
const MAX_NAME_PATTERNS: usize = 1000;
const ALLOW_ONLY: &str = "assertions, log attributes, path_endings, provider_access, \
    pass_credentials, push_branches, mcp_tools or ask";

/// An entry of `allowed_destinations` or `blocked_destinations`, or an injection's `match`. An
/// empty set means no restriction, except in `ports`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Unique among the profile's rules.
    #[serde(default = "Id::unset", skip_serializing_if = "Id::is_unset")]
    pub id: Id,
    /// The scheme. After validation only a block can lack one, and it then covers every scheme.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheme: Option<Scheme>,
    /// The hosts.
    pub host: HostPattern,
    /// The ports. If it is empty, the scheme's default port, or every port if there is no scheme.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub ports: BTreeSet<NonZeroU16>,
    /// The methods.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub methods: BTreeSet<Method>,
    /// Paths that match together with everything below them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub paths: BTreeSet<PathPattern>,
    /// Paths that match exactly.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) exact_paths: BTreeSet<PathPattern>,
    /// Plain string prefixes of the path.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub path_prefixes: BTreeSet<PathPattern>,
    /// In an allow, suffixes of which the path must also have one.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) path_endings: BTreeSet<PathPattern>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) body_assertions: Vec<BodyAssertion>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) websocket_assertions: Vec<MessageAssertion>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) traffic_log_attributes: Vec<LogAttribute>,
    /// Every request that matches is checked as a request to this API, whichever rule allows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) model_api: Option<ModelApi>,
    /// The provider features that the `model_api` check permits.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) provider_access: BTreeSet<ProviderAccess>,
    /// Whether to forward the sandbox's own credentials to a host that has an injection.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) pass_credentials: bool,
    /// The only branches that a matching git push may create or move, whichever rule allows it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) push_branches: BTreeSet<BranchPattern>,
    /// The only MCP tools that a matching request may call, whichever rule allows it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) mcp_tools: BTreeSet<ToolPattern>,
    /// Whether each matching request waits for the sandbox's owner, whichever rule allows it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) ask: bool,
}

impl Rule {
    /// A rule for `host`, with every other field unset.
    pub fn for_host(host: HostPattern) -> Self {
        Self {
            id: Id::unset(),
            scheme: None,
            host,
            ports: BTreeSet::new(),
            methods: BTreeSet::new(),
            paths: BTreeSet::new(),
            exact_paths: BTreeSet::new(),
            path_prefixes: BTreeSet::new(),
            path_endings: BTreeSet::new(),
            body_assertions: Vec::new(),
            websocket_assertions: Vec::new(),
            traffic_log_attributes: Vec::new(),
            model_api: None,
            provider_access: BTreeSet::new(),
            pass_credentials: false,
            push_branches: BTreeSet::new(),
            mcp_tools: BTreeSet::new(),
            ask: false,
        }
    }

    /// Validates the rule as an allow, and fills in defaults.
    pub fn into_allow(mut self) -> Result<Self, Invalid> {
        self.scheme.get_or_insert(Scheme::Https);
        self.check()?;
        Ok(self.with_id(""))
    }

    /// Validates the rule as a block, and fills in defaults.
    pub fn into_block(self) -> Result<Self, Invalid> {
        self.check()?;
        if self.inspects_content() || self.ask {
            return Err(Invalid(format!(
                "a block takes no model_api, and only an allow rule takes {ALLOW_ONLY}"
            )));
        }
        Ok(self.with_id("no-"))
    }

    /// Validates the rule as an injection's `match`, and fills in defaults.
    pub(crate) fn into_match(mut self) -> Result<Self, Invalid> {
        if *self.scheme.get_or_insert(Scheme::Https) != Scheme::Https {
            return Err(Invalid("a secret is injected only over https".into()));
        }
        if !self.id.is_unset() || self.has_allow_only_fields() || self.ask {
            return Err(Invalid(format!("a match takes no id, {ALLOW_ONLY}")));
        }
        Ok(self)
    }

    fn with_id(mut self, prefix: &str) -> Self {
        if self.id.is_unset() {
            self.id = Id::derive(&format!("{prefix}{}", self.host), &self);
        }
        self
    }

    fn check(&self) -> Result<(), Invalid> {
        let tunnel = self.scheme == Some(Scheme::Tcp);
        let problem = if tunnel && self.ports.is_empty() {
            "a tcp rule needs ports"
        } else if tunnel && (self.has_http_fields() || self.inspects_content()) {
            "a tcp tunnel is not inspected, so its rule takes no methods, paths, assertions, push_branches or mcp_tools"
        } else if self.has_assertions() && !self.path_endings.is_empty() {
            "a rule with assertions takes no path_endings, since an escaped path could evade them"
        } else if self.model_api.is_some() && !self.path_endings.is_empty() {
            "a rule with model_api takes no path_endings, since an escaped path could evade it"
        } else if self.model_api.is_none() && !self.provider_access.is_empty() {
            "provider_access needs model_api"
        } else if self.has_assertions()
            && (self.pass_credentials || !self.provider_access.is_empty())
        {
            "a rule with assertions takes no provider_access or pass_credentials; use a separate rule"
        } else if !self.push_branches.is_empty() && !self.mcp_tools.is_empty() {
            "no request is both a git push and an MCP call; use separate rules for push_branches and mcp_tools"
        } else if self.push_branches.len().max(self.mcp_tools.len()) > MAX_NAME_PATTERNS {
            "a rule takes at most 1000 patterns in push_branches or mcp_tools"
        } else if self.traffic_log_attributes.len() > MAX_LOG_ATTRIBUTES {
            "a rule takes at most 4 traffic_log_attributes"
        } else {
            return Ok(());
        };
        Err(Invalid(problem.into()))
    }

    /// Whether the rule allows only some bodies or messages.
    pub fn has_assertions(&self) -> bool {
        !self.body_assertions.is_empty() || !self.websocket_assertions.is_empty()
    }

    /// Whether the rule restricts what other rules allow, so that removing it can widen a policy.
    pub fn restricts_others(&self) -> bool {
        self.has_assertions() || self.model_api.is_some() || self.is_restriction()
    }

    /// Whether the rule has `push_branches`, `mcp_tools` or `ask`.
    pub(crate) fn is_restriction(&self) -> bool {
        !self.push_branches.is_empty() || !self.mcp_tools.is_empty() || self.ask
    }

    /// The oldest format version that has every field in use.
    pub fn version(&self) -> u8 {
        let is_new = !self.exact_paths.is_empty()
            || self.model_api.is_some()
            || !self.provider_access.is_empty()
            || self.pass_credentials
            || self.is_restriction();
        if is_new { 2 } else { 1 }
    }

    /// The body and message fields that the rule reads.
    pub(crate) fn fields(&self) -> impl Iterator<Item = Pointer> {
        (self.body_assertions.iter().map(|assertion| assertion.field.clone()))
            .chain(self.traffic_log_attributes.iter().map(|attribute| attribute.field.clone()))
            .chain(self.websocket_assertions.iter().flat_map(MessageAssertion::fields))
    }

    fn inspects_content(&self) -> bool {
        self.model_api.is_some() || self.has_allow_only_fields()
    }

    fn has_allow_only_fields(&self) -> bool {
        self.has_assertions()
            || self.pass_credentials
            || !self.provider_access.is_empty()
            || !self.traffic_log_attributes.is_empty()
            || !self.path_endings.is_empty()
            || !self.push_branches.is_empty()
            || !self.mcp_tools.is_empty()
    }

    fn has_http_fields(&self) -> bool {
        !self.methods.is_empty() || !self.covers_all_paths()
    }

    /// The rule's `paths`, `exact_paths` and `path_prefixes`. With none, it covers every path.
    pub fn path_patterns(&self) -> impl Iterator<Item = &PathPattern> {
        self.paths.iter().chain(&self.exact_paths).chain(&self.path_prefixes)
    }

    fn covers_all_paths(&self) -> bool {
        self.paths.is_empty() && self.exact_paths.is_empty() && self.path_prefixes.is_empty()
    }

    pub(crate) fn matches(&self, target: &Target, reading: Reading) -> bool {
        match &target.request {
            Some((method, path)) => {
                self.covers_endpoint(&target.endpoint)
                    && (self.methods.is_empty() || self.methods.contains(method))
                    && self.covers_path(path, reading)
                    && self.covers_ending(path, reading)
            }
            // A tunnel can carry any request, so a block on some requests blocks the whole tunnel.
            None if reading == Reading::Any => self.covers_address(&target.endpoint),
            None => self.covers_endpoint(&target.endpoint),
        }
    }

    pub(crate) fn covers_endpoint(&self, endpoint: &Endpoint) -> bool {
        self.scheme.is_none_or(|scheme| scheme == endpoint.scheme) && self.covers_address(endpoint)
    }

    fn covers_address(&self, endpoint: &Endpoint) -> bool {
        self.host.matches(&endpoint.host) && self.covers_port(endpoint.port)
    }

    fn covers_port(&self, port: u16) -> bool {
        match self.ports.is_empty() {
            true => self.scheme.is_none_or(|scheme| scheme.default_port() == Some(port)),
            false => NonZeroU16::new(port).is_some_and(|port| self.ports.contains(&port)),
        }
    }

    fn covers_path(&self, path: &RequestPath, reading: Reading) -> bool {
        self.covers_all_paths()
            || self.paths.iter().any(|pattern| pattern.contains(path, reading))
            || self.exact_paths.iter().any(|pattern| pattern.equals(path, reading))
            || self.path_prefixes.iter().any(|pattern| pattern.starts(path, reading))
    }

    fn covers_ending(&self, path: &RequestPath, reading: Reading) -> bool {
        self.path_endings.is_empty() || self.path_endings.iter().any(|it| it.ends(path, reading))
    }

    /// Whether some request matches both rules. They must be two allows or two injections.
    pub fn overlaps(&self, other: &Self) -> bool {
        let mut ports = self.ports.iter().map(|port| port.get());
        let default_port =
            self.scheme.and_then(Scheme::default_port).filter(|_| self.ports.is_empty());
        let reaches_into = |a: &Self, b: &Self| {
            let mut starts = a.path_patterns().map(PathPattern::as_path);
            a.covers_all_paths() || starts.any(|path| b.covers_path(&path, Reading::Literal))
        };
        self.scheme == other.scheme
            && self.host.overlaps(&other.host)
            && (ports.any(|port| other.covers_port(port))
                || default_port.is_some_and(|port| other.covers_port(port)))
            && (self.methods.is_empty()
                || other.methods.is_empty()
                || !self.methods.is_disjoint(&other.methods))
            && (reaches_into(self, other) || reaches_into(other, self))
    }
}

/// One line that says which requests the rule matches.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
            items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
        }
        if !self.methods.is_empty() {
            write!(f, "{} ", list(&self.methods))?;
        }
        if let Some(scheme) = self.scheme {
            write!(f, "{scheme}://")?;
        }
        write!(f, "{}", self.host)?;
        if !self.ports.is_empty() {
            write!(f, ":{}", list(&self.ports))?;
        }
        self.paths.iter().try_for_each(|path| write!(f, " {path}"))?;
        self.exact_paths.iter().try_for_each(|path| write!(f, " exactly {path}"))?;
        self.path_prefixes.iter().try_for_each(|prefix| write!(f, " {prefix}*"))?;
        self.path_endings.iter().try_for_each(|ending| write!(f, " ending in {ending}"))?;
        self.body_assertions.iter().try_for_each(|assertion| write!(f, " if {assertion}"))?;
        self.websocket_assertions.iter().try_for_each(|assertion| write!(f, " if {assertion}"))?;
        self.model_api.iter().try_for_each(|api| write!(f, " checked as the {api} API"))?;
        if !self.provider_access.is_empty() {
            write!(f, " with {}", list(&self.provider_access))?;
        }
        if self.pass_credentials {
            f.write_str(" passing the sandbox's own credentials")?;
        }
        if !self.push_branches.is_empty() {
            write!(f, " pushing only to {}", list(&self.push_branches))?;
        }
        if !self.mcp_tools.is_empty() {
            write!(f, " calling only the tools {}", list(&self.mcp_tools))?;
        }
        if self.ask {
            f.write_str(" after asking its owner")?;
        }
        self.traffic_log_attributes.iter().try_for_each(|field| write!(f, " logging {field}"))
    }
}

/// The protocol of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scheme {
    /// HTTP over TLS.
    Https,
    /// Plain HTTP.
    Http,
    /// An uninspected tunnel.
    Tcp,
}
keywords!(Scheme, "a scheme", { Https => "https", Http => "http", Tcp => "tcp" });

impl Scheme {
    /// The port of a URL that names none.
    pub fn default_port(self) -> Option<u16> {
        match self {
            Self::Https => Some(443),
            Self::Http => Some(80),
            Self::Tcp => None,
        }
    }
}

/// An HTTP method, in capitals.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Method(String);
text_type!(Method);

impl FromStr for Method {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let method = text.trim().to_ascii_uppercase();
        let fits = (1..=32).contains(&method.len())
            && method.bytes().all(|b| b.is_ascii_uppercase() || b == b'-' || b == b'_');
        let excerpt: String = text.chars().take(40).collect();
        fits.then_some(Self(method)).ok_or_else(|| Invalid(format!("{excerpt:?} is not a method")))
    }
}
