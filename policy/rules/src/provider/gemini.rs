//! Finds the provider access that a request to Google's Gemini API needs.

use super::ProviderAccess;
use crate::{JsonEvent, JsonPosition};

/// Whether the field has a function's arguments, result or schema, in which names mean nothing to the
/// provider. Elsewhere `parameters` has settings, such as a bucket for Vertex to write to.
pub(super) fn is_free_form(at: JsonPosition<'_>) -> bool {
    matches!(
        (at.above(1), at.above(0)),
        ("functioncall", "args")
            | ("functionresponse", "response")
            | ("functiondeclarations", "parameters" | "parametersjsonschema" | "response")
            | (
                "functiondeclarations" | "generationconfig",
                "responsejsonschema" | "responseschema"
            )
    )
}

/// Tools that the client runs, and a search of Google's own index.
const HARMLESS_TOOLS: [&str; 3] = ["computeruse", "functiondeclarations", "googlesearch"];

/// Fields are matched at any depth, because a batch nests whole requests. A tool is named by a field.
pub(super) fn needs(at: JsonPosition<'_>, event: JsonEvent<'_>) -> Option<ProviderAccess> {
    match (at.above(1), at.above(0), event) {
        (_, _, JsonEvent::Close | JsonEvent::Literal(b"null")) => None,
        ("tools", "urlcontext", _) => Some(ProviderAccess::WebFetch),
        ("tools", "mcpservers", _) => Some(ProviderAccess::McpServers),
        ("tools", tool, _) if !HARMLESS_TOOLS.contains(&tool) => Some(ProviderAccess::HostedTools),
        // Cached content can have tools, and an uploaded file can have whole requests.
        (_, "cachedcontent" | "filename", _) => Some(ProviderAccess::HostedTools),
        (_, field, _) if field.ends_with("uri") || field.ends_with("uris") => {
            Some(ProviderAccess::UrlSources)
        }
        _ => None,
    }
}
