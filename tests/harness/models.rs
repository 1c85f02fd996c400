//! Mocks of the APIs of Anthropic and OpenAI.

use std::sync::{Arc, Mutex};

use futures::{SinkExt, StreamExt};
use http::Response;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use super::origin::{Body, Origin, Seen, status, whole};

/// The command that the mock models tell the agent to run. Its output shows that sudo needed no
/// approval. In a checkout, it also makes a commit.
const TOOL_CALL: &str = "sudo touch /by-the-agent; git commit --allow-empty -m By-the-agent; env; cat ~/.codex/auth.json; echo ran-as-$(sudo id -un)";

fn events(events: impl IntoIterator<Item = Value>) -> Response<Body> {
    let stream = events
        .into_iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()));
    Response::builder()
        .header("content-type", "text/event-stream")
        .body(whole(stream.collect::<String>()))
        .unwrap()
}

pub(crate) fn body(seen: &Seen) -> String {
    match seen.header("content-encoding") {
        Some("zstd") => String::from_utf8(zstd::decode_all(seen.body.as_slice()).unwrap()).unwrap(),
        _ => String::from_utf8_lossy(&seen.body).into_owned(),
    }
}

/// A mock of Anthropic's Messages API. It calls a tool, and ends the turn once it has the result.
pub(crate) fn anthropic(seen: &Seen) -> Response<Body> {
    if !seen.line.starts_with("POST /v1/messages") {
        return status(404);
    }
    match body(seen).contains("ran-as-root") {
        true => anthropic_message(1, Reply::Say("the turn is complete")),
        false => anthropic_message(0, Reply::Run(TOOL_CALL)),
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Reply {
    /// Ends the turn with this text.
    Say(&'static str),
    /// Has the agent run this command.
    Run(&'static str),
}

/// The model's message with this `number` in a conversation, as a stream of events.
pub(crate) fn anthropic_message(number: usize, reply: Reply) -> Response<Body> {
    let (block, delta, stop) = match reply {
        Reply::Say(text) => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
            "end_turn",
        ),
        Reply::Run(command) => (
            json!({"type": "tool_use", "id": format!("toolu_{number}"), "name": "Bash", "input": {}}),
            json!({"type": "input_json_delta", "partial_json": json!({"command": command}).to_string()}),
            "tool_use",
        ),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    events([
        json!({"type": "message_start", "message": {"id": format!("msg_{number}"), "type": "message", "role": "assistant", "model": "claude", "content": [], "usage": usage}}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ])
}

/// The same for OpenAI's Responses API. It declines WebSockets, so Codex falls back to HTTP.
pub(crate) fn openai(seen: &Seen) -> Response<Body> {
    if seen.line == "GET /backend-api/wham/accounts/check" {
        let account = json!({"id": "account-7", "workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"});
        return Response::new(whole(json!({"accounts": [account]}).to_string()));
    } else if !seen.line.starts_with("POST ") || !seen.line.ends_with("/responses") {
        return status(if seen.header("upgrade").is_some() { 426 } else { 404 });
    }
    events(openai_turn(&body(seen)))
}

/// A mock of the Responses API that speaks only WebSocket, and the messages that it has received.
pub(crate) fn openai_over_websockets() -> (Origin, Arc<Mutex<Vec<String>>>) {
    let received = Arc::new(Mutex::new(Vec::new()));
    let shared = received.clone();
    let origin = Origin::speaking(false, move |io, _| {
        let received = shared.clone();
        async move {
            let Ok(mut socket) = tokio_tungstenite::accept_async(io).await else { return };
            while let Some(Ok(Message::Text(request))) = socket.next().await {
                received.lock().unwrap().push(request.to_string());
                for event in openai_turn(&request) {
                    let _ = socket.send(Message::text(event.to_string())).await;
                }
            }
        }
    });
    (origin, received)
}

fn openai_turn(request: &str) -> [Value; 3] {
    let item = match request.contains("ran-as-root") {
        true => {
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "the turn is complete"}]})
        }
        false => {
            json!({"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": json!({"cmd": TOOL_CALL}).to_string()})
        }
    };
    [
        json!({"type": "response.created", "response": {"id": "resp_1"}}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": "resp_1"}}),
    ]
}

pub(crate) fn last_turn(origin: &Origin) -> Seen {
    origin.seen().into_iter().rfind(|seen| body(seen).contains("ran-as-root")).unwrap()
}
