//! The JSON-RPC messages that a client posts to an MCP server, and JSON-RPC's way of refusing them.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::Invalid;
use crate::assertion::Pointer;

/// The largest body that is read. The official SDK's server takes no more than this either.
pub const MAX_MCP_BODY: usize = 4 << 20;
const MAX_BATCH: usize = 32;
/// The specification's limit on a tool's name. It also bounds methods and ids.
const MAX_NAME: usize = 128;
/// JSON-RPC's "invalid params", with which MCP servers refuse an unknown tool.
const ERROR_CODE: i32 = -32602;

/// The methods that set up a session, list what a server has, or follow up on an earlier call.
const SESSION_METHODS: [&str; 13] = [
    "initialize",
    "server/discover",
    "ping",
    "logging/setLevel",
    "subscriptions/listen",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "tasks/list",
    "tasks/get",
    "tasks/result",
    "tasks/cancel",
];

/// Refusing unknown fields also refuses `Method`, which some servers would read as `method`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope {
    #[serde(rename = "jsonrpc")]
    _version: String,
    id: Option<RequestId>,
    method: Option<String>,
    #[serde(rename = "params")]
    _params: Option<IgnoredAny>,
    #[serde(rename = "result")]
    _result: Option<IgnoredAny>,
    #[serde(rename = "error")]
    _error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum RequestId {
    Number(serde_json::Number),
    Text(String),
}

/// One message, or a batch of them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct McpMessages {
    /// The tools that are called.
    pub tools: Vec<String>,
    /// The first method that is neither a tool call nor part of the session's upkeep.
    pub(crate) other_method: Option<String>,
    /// The ids of the messages that expect an answer.
    ids: Vec<Value>,
    is_batch: bool,
}

impl McpMessages {
    /// Parses a whole body.
    pub fn parse(body: &[u8]) -> Result<Self, Invalid> {
        let is_batch = body.trim_ascii_start().starts_with(b"[");
        let envelopes: Result<Vec<Envelope>, _> = match is_batch {
            true => serde_json::from_slice(body),
            false => serde_json::from_slice(body).map(|single| vec![single]),
        };
        let envelopes = envelopes.map_err(|_| malformed())?;
        if envelopes.len() > MAX_BATCH {
            return Err(Invalid("it is a batch of more than 32 messages".into()));
        }
        let mut messages = Self { is_batch, ..Self::default() };
        for (index, Envelope { id, method, .. }) in envelopes.into_iter().enumerate() {
            // A message with no method answers a request from the server.
            let Some(method) = method else { continue };
            messages.ids.extend(id.map(RequestId::into_value).transpose()?);
            if method == "tools/call" {
                let message = if is_batch { format!("/{index}") } else { String::new() };
                let name = format!("{message}/params/name").parse::<Pointer>()?.find(body);
                let Some(Some(Value::String(name))) = name else { return Err(malformed()) };
                messages.tools.push(bounded(name)?);
            } else if !SESSION_METHODS.contains(&&*method) && !method.starts_with("notifications/")
            {
                messages.other_method.get_or_insert(bounded(method)?);
            }
        }
        Ok(messages)
    }

    /// The response body that refuses every request, or `None` if there are only notifications.
    pub fn rejection(&self, reason: &str) -> Option<Vec<u8>> {
        let error = json!({"code": ERROR_CODE, "message": reason});
        let mut answers =
            self.ids.iter().map(|id| json!({"jsonrpc": "2.0", "id": id, "error": error}));
        let first = answers.next()?;
        let body = if self.is_batch { [first].into_iter().chain(answers).collect() } else { first };
        Some(body.to_string().into())
    }
}

impl RequestId {
    fn into_value(self) -> Result<Value, Invalid> {
        match self {
            Self::Number(number) => Ok(number.into()),
            Self::Text(text) => bounded(text).map(Value::String),
        }
    }
}

fn bounded(name: String) -> Result<String, Invalid> {
    let too_long = || Invalid("it has a tool name, method or id of more than 128 bytes".into());
    Some(name).filter(|name| name.len() <= MAX_NAME).ok_or_else(too_long)
}

fn malformed() -> Invalid {
    Invalid("its body is not JSON-RPC that every server would read the same way".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(params: &str) -> String {
        format!(r#"{{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {params}}}"#)
    }

    fn tools(body: &str) -> Result<Vec<String>, Invalid> {
        McpMessages::parse(body.as_bytes()).map(|messages| messages.tools)
    }

    #[test]
    fn a_tool_is_found_in_any_spelling_that_servers_agree_on_and_any_other_is_refused() {
        let echo = call(r#"{"name": "\u0065cho", "arguments": {"name": "x", "Name": "y"}}"#);
        assert_eq!(tools(&echo).unwrap(), ["echo"]);
        assert_eq!(tools(&echo.replace("s/c", r"s\/c")).unwrap(), ["echo"]);
        assert_eq!(
            tools(&format!("[{echo}, {}]", call(r#"{"name": "b"}"#))).unwrap(),
            ["echo", "b"]
        );
        for body in [
            call(r#"{"name": "a", "name": "b"}"#),
            call(r#"{"name": "a", "Name": "b"}"#),
            call(r#"{"name": ["a"]}"#),
            call(r#"["a"]"#),
            call(r#"{"name": "a"}, "paramſ": {"name": "b"}"#),
            echo.replace(r#""id""#, r#""method": "ping", "id""#),
            echo.replace("method", "Method"),
            format!("{echo}{echo}"),
        ] {
            assert!(tools(&body).is_err(), "{body}");
        }
    }

    #[test]
    fn mcp_messages_are_read_up_to_their_limits() {
        let named = |length| call(&format!(r#"{{"name": "{}"}}"#, "a".repeat(length)));
        let batch = |count| format!("[{}]", vec![named(MAX_NAME); count].join(","));
        assert_eq!(tools(&batch(MAX_BATCH)).unwrap().len(), MAX_BATCH);
        assert!(tools(&batch(MAX_BATCH + 1)).is_err() && tools(&named(MAX_NAME + 1)).is_err());
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        assert!(tools(&call(&format!(r#"{{"name": "a", "arguments": {deep}}}"#))).is_ok());
    }
}
