//! Finds the provider access that a request to Anthropic's Messages API needs.

use super::{ProviderAccess, tool_family};
use crate::{JsonEvent, JsonPosition};

/// Fields with a tool's arguments or schema. Names inside them mean nothing to the provider.
pub(super) const FREE_FORM: &[&str] = &["input", "inputschema", "inputexamples", "json", "schema"];

/// Tools that the client runs, or that the provider runs on data that it already has. A web search
/// queries the provider's index, not a host that the agent chooses.
const HARMLESS_TOOLS: [&str; 10] = [
    "advisor",
    "bash",
    "computer",
    "custom",
    "memory",
    "text_editor",
    "tool_search_tool_bm25",
    "tool_search_tool_regex",
    "wait",
    "web_search",
];

/// Fields are matched at any depth, because messages nest content and can define tools too.
pub(super) fn needs(at: JsonPosition<'_>, event: JsonEvent<'_>) -> Option<ProviderAccess> {
    match (at.above(1), at.above(0), event) {
        (_, _, JsonEvent::Close | JsonEvent::Literal(b"null")) => None,
        (_, "mcpservers", _) => Some(ProviderAccess::McpServers),
        (_, "container" | "systemtool", _) => Some(ProviderAccess::HostedTools),
        ("source", "url" | "s3location", _) | ("source", "type", JsonEvent::Text(b"url")) => {
            Some(ProviderAccess::UrlSources)
        }
        ("tools" | "definition", "type", JsonEvent::Text(tool)) => tool_needs(tool),
        _ => None,
    }
}

fn tool_needs(tool_type: &[u8]) -> Option<ProviderAccess> {
    match tool_family(tool_type) {
        family if HARMLESS_TOOLS.contains(&family) => None,
        "web_fetch" => Some(ProviderAccess::WebFetch),
        "mcp_toolset" => Some(ProviderAccess::McpServers),
        _ => Some(ProviderAccess::HostedTools),
    }
}
