//! The rule language: profiles, their composition into a policy, decisions, scanning and masking.
//!
//! This crate may not do I/O, read a clock or use an async runtime: every function is pure. The CLI
//! and the gateway both call it to evaluate a request.

mod address;
mod assertion;
mod conflict;
mod decide;
mod file;
mod github;
mod host;
mod index;
mod injection;
mod item;
mod json_stream;
mod keywords;
mod mask;
mod message;
mod name;
mod path;
mod policy;
mod private_host;
mod profile;
mod protocol;
mod provider;
mod readings;
mod refusal;
mod restriction;
mod rule;
mod scan;
mod secret_value;
mod suggest;
mod target;
mod wildcard;

pub use address::is_public;
pub use assertion::{Content, MAX_ATTRIBUTE_CHARS, MAX_BUFFERED_BODY};
pub use conflict::ProfileConflict;
pub use decide::{Candidates, Permit};
pub use file::{FileError, InlineSecret, MAX_FILE_SIZE, ProfileFile, decode_text};
pub use github::{GithubOperation, GithubScope, Grant, Lookup, Repository, RestWrite};
pub use host::{Host, HostPattern};
pub use index::HostIndex;
pub use injection::{HeaderName, Injection, PLACEHOLDER, SecretSource};
pub use item::{Item, Key, Layer};
pub use json_stream::{FieldName, JsonError, JsonEvent, JsonPosition, JsonStream, JsonVisitor};
pub use mask::{Mask, Masker};
pub use message::{Direction, MessageVerdict};
pub use name::{Id, Name, nearest};
pub use path::{PathPattern, RequestPath};
pub use policy::Policy;
pub use private_host::{Certificates, Pin, PrivateHost};
pub use profile::{Profile, Variable};
pub use protocol::Actions;
pub use protocol::git::{MAX_PUSH_COMMANDS, Push, RefUpdate};
pub use protocol::graphql::graphql_mutations;
pub use protocol::mcp::{MAX_MCP_BODY, McpMessages};
pub use provider::{ProviderCheck, ProviderLimits};
pub use refusal::{Reason, Refusal, RuleRef};
pub use restriction::Restrictions;
pub use rule::{Method, Rule, Scheme};
pub use scan::{Pattern, Progress, Scanner, Signed, StreamScan};
pub use secret_value::SecretValue;
pub use suggest::suggest;
pub use target::{Endpoint, Target};
pub use wildcard::BranchPattern;

/// A parse error. The message says what valid input looks like.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Implements `Display` and `as_str` for a tuple struct around a `String`.
macro_rules! text_type {
    ($name:ident) => {
        impl $name {
            /// The canonical text.
            #[allow(unreachable_pub, reason = "not every such type is exported")]
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}
use text_type;
