//! WebSockets, between an independent client and an independent server.

use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use futures::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use crate::harness::origin::Origin;
use crate::harness::*;

/// An origin that notes each message and sends it back. For `token?` it sends its credential.
pub(crate) fn echo() -> (Origin, Arc<Mutex<Vec<String>>>) {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let notes = heard.clone();
    let origin = Origin::speaking(false, move |io, _| {
        let notes = notes.clone();
        async move {
            let mut credential = String::new();
            let accepting =
                tokio_tungstenite::accept_hdr_async(io, |request: &http::Request<()>, response| {
                    credential.extend(
                        request
                            .headers()
                            .get("authorization")
                            .and_then(|value| value.to_str().ok()),
                    );
                    Ok(response)
                });
            let Ok(mut socket) = accepting.await else { return };
            while let Some(Ok(message)) = socket.next().await {
                if message.is_text() || message.is_binary() {
                    notes.lock().unwrap().push(message.to_string());
                    let asks = message == Message::text("token?");
                    let _ =
                        socket.send(if asks { Message::text(&credential) } else { message }).await;
                }
            }
        }
    });
    (origin, heard)
}

fn open(home: &Home) -> WebSocket<TcpStream> {
    tungstenite::client(format!("ws://{HOST}/"), home.connect(80)).unwrap().0
}

fn send_in_pieces(socket: &mut WebSocket<TcpStream>, text: &str) {
    let pieces: Vec<&[u8]> = text.as_bytes().chunks(7).collect();
    for (number, piece) in pieces.iter().enumerate() {
        let opcode = OpCode::Data(if number == 0 { Data::Text } else { Data::Continue });
        socket
            .send(Message::Frame(Frame::message(
                piece.to_vec(),
                opcode,
                number + 1 == pieces.len(),
            )))
            .unwrap();
    }
}

#[test]
fn a_socket_is_closed_when_its_host_gets_a_secret_and_a_later_one_masks_each_new_value() {
    let (origin, _) = echo();
    let home = Home::reaching(&origin, ALLOW);
    let mut unmasked = open(&home);
    home.set_token(&origin, "first-value");
    assert!(
        matches!(unmasked.read(), Ok(Message::Close(Some(it))) if it.code == CloseCode::Policy)
    );

    let mut socket = open(&home);
    home.set_token(&origin, "second-value");
    socket.send(Message::text("first-value second-value other")).unwrap();
    assert_eq!(socket.read().unwrap(), Message::text("*********** ************ other"));
}

#[test]
fn messages_flow_whole_or_fragmented_and_a_key_among_the_fragments_closes_the_socket() {
    let (origin, heard) = echo();
    let home = Home::reaching(&origin, ALLOW);
    let mut socket = open(&home);
    for message in [
        Message::text(""),
        Message::text("héllo"),
        Message::binary(vec![0xff; 70_000]),
        Message::binary(vec![7; 3 << 20]),
    ] {
        socket.send(message.clone()).unwrap();
        assert_eq!(socket.read().unwrap(), message);
    }
    socket.send(Message::Ping("alive?".into())).unwrap();
    assert_eq!(socket.read().unwrap(), Message::Pong("alive?".into()));
    send_in_pieces(&mut socket, "a message in many fragments");
    assert_eq!(socket.read().unwrap(), Message::text("a message in many fragments"));

    let before = heard.lock().unwrap().len();
    send_in_pieces(&mut socket, &leaked_key());
    let Message::Close(Some(close)) = socket.read().unwrap() else {
        panic!("the socket stayed open")
    };
    assert!(
        close.code == CloseCode::Policy && close.reason.contains("dlp_secret_detected"),
        "{close}"
    );
    eventually("the cut is logged", || home.last_request()["reason"] == "dlp_secret_detected");
    assert_eq!(heard.lock().unwrap().len(), before);
}

#[test]
fn assertions_drop_messages_and_answer_their_sender_and_narrowing_closes_the_socket() {
    let (origin, heard) = echo();
    let home = Home::reaching(
        &origin,
        r#"[[allowed_destinations]]
        host = "api.example.test"
        scheme = "http"
        websocket_assertions = [
          { direction = "inbound", when = { "/type" = "event" }, require = { "/channel" = { in = ["C1"] } }, on_drop_emit = { ack = "{/id}" } },
        ]"#,
    );
    let mut socket = open(&home);
    let event = |channel| format!(r#"{{"type":"event","id":"7","channel":"{channel}"}}"#);
    socket.send(Message::text(event("C2"))).unwrap();
    eventually("the origin has its answer", || {
        heard.lock().unwrap().contains(&r#"{"ack":"7"}"#.to_owned())
    });
    send_in_pieces(&mut socket, &event("C1"));
    assert_eq!(socket.read().unwrap(), Message::text(event("C1")));

    home.ok("profile deny work api.example.test --wait");
    assert!(
        matches!(socket.read().unwrap(), Message::Close(Some(close)) if close.reason.contains("blocked_destination"))
    );
}
