//! Injections, which put a secret into a request's header.

use std::fmt;
use std::str::FromStr;

use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use zeroize::Zeroizing;

use crate::keywords::keywords;
use crate::{Id, Invalid, Rule, SecretValue, text_type};

/// The value that a sandbox holds instead of a credential.
pub const PLACEHOLDER: &str = "umbra-proxy-injected";

const SLOT: &str = "${secret}";

/// Headers that route or frame a request. Only the gateway may set them.
const RESERVED_HEADERS: [&str; 14] = [
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// An entry of `secret_injections`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Injection {
    /// Unique among the profile's injections.
    #[serde(default = "Id::unset", skip_serializing_if = "Id::is_unset")]
    pub id: Id,
    /// The requests that get the header.
    #[serde(rename = "match")]
    pub requests: Rule,
    #[serde(default, rename = "type")]
    kind: InjectionType,
    /// The header that is set.
    pub header: HeaderName,
    #[serde(default)]
    value_template: Template,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encoding: Option<Encoding>,
    /// The secret that fills the template.
    pub value_from: SecretSource,
    /// Whether to skip the injection, instead of refusing, if the secret was set for other hosts or headers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    #[serde(default, skip_serializing_if = "When::is_always")]
    when: When,
}

impl Injection {
    /// Validates the injection and fills in defaults.
    pub(crate) fn checked(mut self) -> Result<Self, Invalid> {
        self.requests = self.requests.into_match()?;
        if self.id.is_unset() {
            self.id = Id::derive(self.header.as_str(), &self);
        }
        Ok(self)
    }

    /// Whether the injection applies only if the request's header has a placeholder.
    pub fn needs_placeholder(&self) -> bool {
        self.when == When::Placeholder
    }

    /// The oldest format version that has every field in use.
    pub(crate) fn version(&self) -> u8 {
        if self.needs_placeholder() { 2 } else { self.requests.version() }
    }

    /// The header's value.
    pub fn fill(&self, secret: &SecretValue) -> Zeroizing<String> {
        let filled =
            Zeroizing::new(self.value_template.as_str().replacen(SLOT, secret.expose(), 1));
        match self.encoding {
            Some(Encoding::Basic) => format!("Basic {}", BASE64.encode(filled.as_bytes())).into(),
            None => filled,
        }
    }

    /// Whether both write the same text under the same condition, given the same secret.
    pub(crate) fn writes_like(&self, other: &Self) -> bool {
        self.value_template == other.value_template
            && self.encoding == other.encoding
            && self.when == other.when
    }
}

impl fmt::Display for Injection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { header, value_template, value_from, requests, .. } = self;
        let basic = if self.encoding.is_some() { "Basic " } else { "" };
        write!(f, "{header}: {basic}{value_template} from {value_from} into {requests}")?;
        if self.needs_placeholder() {
            f.write_str(" in place of a placeholder")?;
        }
        Ok(())
    }
}

/// Whose secret an injection uses.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretSource {
    /// A personal secret of the CVM's owner.
    UserSecret(Id),
    /// A secret that the profile shares.
    ProfileSecret(Id),
}

impl SecretSource {
    /// The secret's name.
    pub fn name(&self) -> &Id {
        let (Self::UserSecret(name) | Self::ProfileSecret(name)) = self;
        name
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UserSecret(name) => write!(f, "personal secret {name}"),
            Self::ProfileSecret(name) => write!(f, "shared secret {name}"),
        }
    }
}

/// The lower-case name of a header that may carry a secret.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct HeaderName(String);
text_type!(HeaderName);

impl FromStr for HeaderName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = http::HeaderName::from_str(text.trim())
            .map_err(|_| Invalid(format!("{text:?} is not a header name")))?;
        if RESERVED_HEADERS.contains(&name.as_str()) {
            return Err(Invalid(format!(
                "{name} routes or frames a request, and cannot be injected"
            )));
        }
        Ok(Self(name.as_str().to_owned()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
struct Template(String);
text_type!(Template);

impl Default for Template {
    fn default() -> Self {
        Self(SLOT.to_owned())
    }
}

impl FromStr for Template {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // Text copied from a web page has no-break spaces, which no server reads as spaces.
        let text = text.trim().replace('\u{a0}', " ");
        // The error omits the text, because a template without the slot may contain a real key.
        if text.matches(SLOT).count() != 1 || text.contains(char::is_control) {
            return Err(Invalid(format!("a template must be one line with {SLOT} exactly once")));
        }
        Ok(Self(text))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum InjectionType {
    #[default]
    RequestHeader,
}
keywords!(InjectionType, "a type of injection", { RequestHeader => "request_header" });

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum When {
    #[default]
    Always,
    Placeholder,
}
keywords!(When, "a condition", { Always => "always", Placeholder => "placeholder" });

impl When {
    fn is_always(&self) -> bool {
        *self == Self::Always
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Encoding {
    Basic,
}
keywords!(Encoding, "an encoding", { Basic => "basic" });
