//! Stops an agent from using a model's provider to reach other hosts.
//!
//! A request to a model can make the provider fetch a URL or call a server, which no gateway sees.
//! Conversations are long, so they are checked as they stream. A violation is always found before
//! the JSON ends, so the provider never receives the complete request.

mod anthropic;
mod gemini;
mod openai;

use std::collections::BTreeSet;

use crate::keywords::keywords;
use crate::{JsonError, JsonEvent, JsonPosition, JsonStream, JsonVisitor};
use crate::{Reason, Refusal, RuleRef};

/// Enough of a string to tell a tool's type or a URL's scheme.
const MAX_TEXT: usize = 128;

/// The format of the requests that a rule covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ModelApi {
    /// Anthropic's Messages API, also at Bedrock and Vertex, and Bedrock's Converse.
    Anthropic,
    /// Google's Gemini API, also at Vertex.
    Gemini,
    /// OpenAI's Responses and Chat Completions APIs, also at OpenRouter.
    OpenAi,
}
keywords!(ModelApi, "a model API", { Anthropic => "anthropic", Gemini => "gemini", OpenAi => "openai" });

/// One way in which a provider can reach a host of the agent's choice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ProviderAccess {
    WebFetch,
    McpServers,
    UrlSources,
    /// Any other tool that is not known to be harmless, so that new tools are off by default.
    HostedTools,
}
keywords!(ProviderAccess, "a kind of provider access", {
    WebFetch => "web_fetch",
    McpServers => "mcp_servers",
    UrlSources => "url_sources",
    HostedTools => "hosted_tools",
});

impl ProviderAccess {
    fn description(self) -> &'static str {
        match self {
            Self::WebFetch => "fetch live web pages",
            Self::McpServers => "call an MCP server",
            Self::UrlSources => "fetch an image or a document by its URL",
            Self::HostedTools => "run a tool of its own that might reach other hosts",
        }
    }
}

/// What one request may ask of the provider.
#[derive(Debug, Clone)]
pub struct ProviderLimits {
    /// The rule that requires the check.
    pub(crate) rule: RuleRef,
    pub(crate) api: ModelApi,
    pub(crate) access: BTreeSet<ProviderAccess>,
}

impl ProviderLimits {
    /// Starts the check of one body or one WebSocket message.
    pub fn check(&self) -> ProviderCheck {
        let reader = Reader { limits: self.clone(), objects: Vec::new() };
        ProviderCheck { json: JsonStream::new(MAX_TEXT), reader }
    }

    /// The refusal of a body that the check cannot read.
    pub fn unreadable(&self, why: impl std::fmt::Display) -> Refusal {
        let detail = format!("rule {} must read its body, and {why}", self.rule);
        Refusal::by(self.rule.clone(), Reason::BodyAssertionFailed, detail)
    }

    /// Whether every request that passes `other` also passes these limits.
    pub(crate) fn allows_all_of(&self, other: &Self) -> bool {
        self.api == other.api && self.access.is_superset(&other.access)
    }

    fn refusal(&self, stop: Stop) -> Refusal {
        let access = match stop {
            Stop::Unreadable(why) => return self.unreadable(why),
            Stop::Needs(access) => access,
        };
        let detail = format!(
            "it asks the provider to {}, and the provider_access of rule {} lacks \"{access}\"",
            access.description(),
            self.rule
        );
        Refusal::by(self.rule.clone(), Reason::BodyAssertionFailed, detail)
    }
}

/// The check of one body or message. A chunk may be sent once pushing it has succeeded.
#[derive(Debug)]
pub struct ProviderCheck {
    json: JsonStream,
    reader: Reader,
}

impl ProviderCheck {
    /// Reads the next chunk.
    pub fn push(&mut self, chunk: &[u8]) -> Result<(), Refusal> {
        self.json.push(chunk, &mut self.reader).map_err(|stop| self.reader.limits.refusal(stop))
    }

    /// Checks that the body has not ended early.
    pub fn finish(&self) -> Result<(), Refusal> {
        self.json.finish().map_err(|why| self.reader.limits.unreadable(why))
    }
}

#[derive(Debug)]
struct Reader {
    limits: ProviderLimits,
    /// The web search settings seen so far in each open object.
    objects: Vec<openai::WebSearch>,
}

enum Stop {
    Unreadable(JsonError),
    Needs(ProviderAccess),
}

impl From<JsonError> for Stop {
    fn from(why: JsonError) -> Self {
        Self::Unreadable(why)
    }
}

impl JsonVisitor for Reader {
    type Error = Stop;

    fn skips(&self, position: JsonPosition<'_>) -> bool {
        let free_form = match self.limits.api {
            ModelApi::Anthropic => anthropic::FREE_FORM,
            ModelApi::Gemini => return gemini::is_free_form(position),
            ModelApi::OpenAi => openai::FREE_FORM,
        };
        free_form.contains(&position.above(0))
    }

    fn visit(&mut self, at: JsonPosition<'_>, event: JsonEvent<'_>) -> Result<(), Stop> {
        let needed = match self.limits.api {
            ModelApi::Anthropic => anthropic::needs(at, event),
            ModelApi::Gemini => gemini::needs(at, event),
            ModelApi::OpenAi => openai::needs(at, event, &mut self.objects),
        };
        match needed {
            Some(access) if !self.limits.access.contains(&access) => Err(Stop::Needs(access)),
            _ => Ok(()),
        }
    }
}

/// A tool's type without its version date: `web_fetch` for `web_fetch_20250910`.
fn tool_family(tool_type: &[u8]) -> &str {
    let tool_type = str::from_utf8(tool_type).unwrap_or_default();
    let is_date = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_');
    match tool_type.split_once("_20") {
        Some((family, date)) if is_date(date) => family,
        _ => tool_type,
    }
}

#[cfg(test)]
mod tests;
