//! Finds the provider access that a request to OpenAI's Responses or Chat Completions API needs.

use super::{MAX_TEXT, ProviderAccess, tool_family};
use crate::{JsonEvent, JsonPosition};

/// Fields with a tool's arguments or schema, or the client's metadata. Names inside them mean
/// nothing to the provider. `tool_choice` only names tools that are defined elsewhere.
pub(super) const FREE_FORM: &[&str] = &[
    "arguments",
    "clientmetadata",
    "env",
    "inputschema",
    "metadata",
    "outputschema",
    "parameters",
    "schema",
    "toolchoice",
];

/// Tools that the client runs, or that the provider runs on data that it already has.
const HARMLESS_TOOLS: [&str; 9] = [
    "apply_patch",
    "computer",
    "computer_use_preview",
    "custom",
    "function",
    "image_generation",
    "local_shell",
    "namespace",
    "tool_search",
];

/// Parts of the names of models that use the web unasked, and of OpenRouter's ways to add that to any model.
const SEARCHING_MODELS: [&str; 4] = [":online", "@preset/", "perplexity/", "search"];

/// The web search settings seen so far in one object, whose fields may come in any order.
#[derive(Debug, Default)]
pub(super) struct WebSearch {
    is_web_search: bool,
    /// Unless it is limited to the provider's cache, the tool opens any page that the model names.
    asks_for_cache: bool,
    asks_for_live_pages: bool,
}

/// Fields are matched at any depth, because input items nest content and can define tools too.
pub(super) fn needs(
    at: JsonPosition<'_>,
    event: JsonEvent<'_>,
    objects: &mut Vec<WebSearch>,
) -> Option<ProviderAccess> {
    match (at.above(1), at.above(0), event) {
        (_, field, JsonEvent::Open) => {
            objects.push(WebSearch::default());
            match field {
                // A stored prompt can add tools that do not appear in the request.
                "prompt" | "plugins" => Some(ProviderAccess::HostedTools),
                "websearchoptions" => Some(ProviderAccess::WebFetch),
                _ => None,
            }
        }
        (_, _, JsonEvent::Close) => {
            let search = objects.pop().filter(|it| it.is_web_search)?;
            let is_live = search.asks_for_live_pages || !search.asks_for_cache;
            is_live.then_some(ProviderAccess::WebFetch)
        }
        (_, "externalwebaccess" | "indexedwebaccess", _) => {
            let search = objects.last_mut()?;
            search.asks_for_live_pages |= event != JsonEvent::Literal(b"false");
            search.asks_for_cache |= at.fields.last()?.exact == "external_web_access";
            None
        }
        (_, "model" | "models", JsonEvent::Text(model)) => {
            let model = String::from_utf8_lossy(model).to_ascii_lowercase();
            let searches = SEARCHING_MODELS.iter().any(|part| model.contains(part));
            (searches || model.len() >= MAX_TEXT).then_some(ProviderAccess::WebFetch)
        }
        (_, "filedata", JsonEvent::Text(data)) => {
            let is_base64 = data.iter().all(|it| it.is_ascii_alphanumeric() || b"+/=".contains(it));
            (!is_base64 && !data.starts_with(b"data:")).then_some(ProviderAccess::UrlSources)
        }
        (_, "imageurl" | "fileurl" | "videourl", JsonEvent::Text(url))
        | ("imageurl" | "fileurl" | "videourl", "url", JsonEvent::Text(url)) => {
            (!url.starts_with(b"data:")).then_some(ProviderAccess::UrlSources)
        }
        ("tools", "type", JsonEvent::Text(tool)) => match tool_family(tool) {
            family if HARMLESS_TOOLS.contains(&family) => None,
            "web_search" => {
                objects.last_mut()?.is_web_search = true;
                None
            }
            "web_search_preview" => Some(ProviderAccess::WebFetch),
            "mcp" => Some(ProviderAccess::McpServers),
            _ => Some(ProviderAccess::HostedTools),
        },
        _ => None,
    }
}
