//! A WebSocket origin. The gateway crate's tests use this file too.

use std::sync::{Arc, Mutex};

use futures::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use super::origin::Origin;

/// An origin that records and echoes each message. It answers `token?` with its credential.
pub(crate) fn echo() -> (Origin, Arc<Mutex<Vec<String>>>) {
    let received = Arc::new(Mutex::new(Vec::new()));
    let shared = received.clone();
    let origin = Origin::speaking(false, move |io, _| {
        let received = shared.clone();
        async move {
            let mut credential = String::new();
            let on_request = |request: &http::Request<()>, response| {
                let header = request.headers().get("authorization");
                credential.extend(header.and_then(|value| value.to_str().ok()));
                Ok(response)
            };
            let accepted = tokio_tungstenite::accept_hdr_async(io, on_request).await;
            let Ok(mut socket) = accepted else { return };
            while let Some(Ok(message)) = socket.next().await {
                if message.is_text() || message.is_binary() {
                    received.lock().unwrap().push(message.to_string());
                    let asks = message == Message::text("token?");
                    let reply = if asks { Message::text(&credential) } else { message };
                    let _ = socket.send(reply).await;
                }
            }
        }
    });
    (origin, received)
}
