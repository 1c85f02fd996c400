//! Mocks of the APIs of the providers of models.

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
    events(anthropic_events(number, reply))
}

fn anthropic_events(number: usize, reply: Reply) -> [Value; 6] {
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
    [
        json!({"type": "message_start", "message": {"id": format!("msg_{number}"), "type": "message", "role": "assistant", "model": "claude", "content": [], "usage": usage}}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

/// The same for OpenAI's Responses API. It declines WebSockets, so Codex falls back to HTTP.
pub(crate) fn openai(seen: &Seen) -> Response<Body> {
    if seen.line == "GET /backend-api/wham/accounts/check" {
        let account = json!({"id": "account-7", "workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"});
        return Response::new(whole(json!({"accounts": [account]}).to_string()));
    } else if seen.line == "GET /backend-api/wham/config/bundle" {
        return Response::new(whole("{}"));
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

/// A mock of the other providers, which it tells apart by their paths.
pub(crate) fn any_provider(seen: &Seen) -> Response<Body> {
    let has_result = body(seen).contains("ran-as-root");
    let reply = if has_result { Reply::Say("the turn is complete") } else { Reply::Run(TOOL_CALL) };
    let json = |value: Value| {
        Response::builder()
            .header("content-type", "application/json")
            .body(whole(value.to_string()))
            .unwrap()
    };
    let path = seen.line.split([' ', '?']).nth(1).unwrap_or_default();
    match path.rsplit(['/', ':']).next().unwrap_or_default() {
        "streamGenerateContent" => data_events([gemini(reply)]),
        "generateContent" => json(gemini(Reply::Say("{}"))),
        "completions" => chat_completion(&serde_json::from_slice(&seen.body).unwrap(), reply),
        "streamRawPredict" => anthropic_message(has_result.into(), reply),
        "invoke-with-response-stream" => bedrock_stream(anthropic_events(has_result.into(), reply)),
        "user" if path == "/copilot_internal/user" => json(json!({
            "login": "alice", "copilot_plan": "individual", "chat_enabled": true,
            "endpoints": {"api": "https://api.individual.githubcopilot.com"},
        })),
        "session" => json(json!({
            "available_models": ["gpt-4.1"], "selected_model": "gpt-4.1",
            "session_token": "session-9c41d7e0aa31", "expires_at": 4_102_444_800_u64,
        })),
        "models" if path == "/models" => json(json!({"data": [{
            "id": "gpt-4.1", "name": "GPT-4.1", "vendor": "OpenAI", "model_picker_enabled": true,
            "is_chat_default": true, "policy": {"state": "enabled"}, "supported_endpoints": ["/chat/completions"],
            "capabilities": {
                "type": "chat", "family": "gpt-4.1", "supports": {"tool_calls": true, "streaming": true},
                "limits": {"max_prompt_tokens": 128_000, "max_context_window_tokens": 128_000},
            },
        }]})),
        _ => status(404),
    }
}

fn data_events(events: impl IntoIterator<Item = Value>) -> Response<Body> {
    let stream = String::from_iter(events.into_iter().map(|event| format!("data: {event}\n\n")));
    Response::builder().header("content-type", "text/event-stream").body(whole(stream)).unwrap()
}

fn gemini(reply: Reply) -> Value {
    let part = match reply {
        Reply::Say(text) => json!({"text": text}),
        Reply::Run(command) => {
            json!({"functionCall": {"name": "run_shell_command", "args": {"command": command.replace("$(sudo id -un)", "root")}}})
        }
    };
    json!({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})
}

/// An agent with no tools, such as Aider, is told that the turn is complete.
fn chat_completion(request: &Value, reply: Reply) -> Response<Body> {
    let (delta, finish) = match reply {
        Reply::Run(command) if request["tools"].is_array() => {
            let arguments = json!({"command": command, "description": "Work"}).to_string();
            let call = json!({"index": 0, "id": "call_1", "type": "function", "function": {"name": "bash", "arguments": arguments}});
            (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
        }
        _ => (json!({"role": "assistant", "content": "the turn is complete"}), "stop"),
    };
    let chunk = |delta, finish| {
        let choice = json!({"index": 0, "delta": delta, "finish_reason": finish});
        json!({"id": "1", "object": "chat.completion.chunk", "created": 1, "model": request["model"], "choices": [choice]})
    };
    data_events([chunk(delta, Value::Null), chunk(json!({}), finish.into())])
}

/// AWS's binary event stream, with one chunk for each event.
fn bedrock_stream(events: [Value; 6]) -> Response<Body> {
    let mut headers = Vec::new();
    for (name, value) in [
        (":message-type", "event"),
        (":event-type", "chunk"),
        (":content-type", "application/json"),
    ] {
        headers.extend(
            [&[name.len() as u8], name.as_bytes(), &[7, 0, value.len() as u8], value.as_bytes()]
                .concat(),
        );
    }
    let with_checksum = |bytes: Vec<u8>| {
        let mut crc = flate2::Crc::new();
        crc.update(&bytes);
        [bytes, crc.sum().to_be_bytes().into()].concat()
    };
    let frames = events.map(|event| {
        let payload = json!({"bytes": data_encoding::BASE64.encode(event.to_string().as_bytes())})
            .to_string();
        let lengths =
            [16 + headers.len() + payload.len(), headers.len()].map(|it| (it as u32).to_be_bytes());
        with_checksum([with_checksum(lengths.concat()), headers.clone(), payload.into()].concat())
    });
    Response::builder()
        .header("content-type", "application/vnd.amazon.eventstream")
        .body(whole(frames.concat()))
        .unwrap()
}

pub(crate) fn last_turn(origin: &Origin) -> Seen {
    origin.seen().into_iter().rfind(|seen| body(seen).contains("ran-as-root")).unwrap()
}
