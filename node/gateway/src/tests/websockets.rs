//! WebSockets, between an independent client and an independent server.

use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use super::echo::echo;
use super::*;

pub(super) fn open(sandbox: &Sandbox) -> WebSocket<Connection<'_>> {
    tungstenite::client(format!("ws://{HOST}/"), sandbox.connect("")).ok().unwrap().0
}

fn send_in_fragments(socket: &mut WebSocket<Connection<'_>>, text: &str) {
    let pieces: Vec<&[u8]> = text.as_bytes().chunks(7).collect();
    for (number, piece) in pieces.iter().enumerate() {
        let opcode = OpCode::Data(if number == 0 { Data::Text } else { Data::Continue });
        let frame = Frame::message(piece.to_vec(), opcode, number + 1 == pieces.len());
        socket.send(Message::Frame(frame)).unwrap();
    }
}

#[track_caller]
fn assert_closed_by_policy(socket: &mut WebSocket<Connection<'_>>, reason: &str) {
    let Message::Close(Some(close)) = socket.read().unwrap() else { panic!("it is still open") };
    assert!(close.code == CloseCode::Policy && close.reason.contains(reason), "{close}");
}

#[test]
fn a_socket_is_closed_when_its_host_gets_a_secret_and_a_later_one_masks_each_new_value() {
    let (origin, _) = echo();
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let mut unmasked = open(&sandbox);
    sandbox.set_token(&origin, "first-value");
    assert_closed_by_policy(&mut unmasked, "has been given a secret");

    let mut socket = open(&sandbox);
    sandbox.set_token(&origin, "second-value");
    socket.send(Message::text("first-value second-value other")).unwrap();
    assert_eq!(socket.read().unwrap(), Message::text("*********** ************ other"));
}

#[test]
fn messages_flow_whole_or_fragmented_and_a_key_among_the_fragments_closes_the_socket() {
    let (origin, received) = echo();
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let mut socket = open(&sandbox);
    let binary = [vec![0xff; 70_000], vec![7; 3 << 20]].map(Message::binary);
    for message in ["", "héllo"].map(Message::text).into_iter().chain(binary) {
        socket.send(message.clone()).unwrap();
        assert_eq!(socket.read().unwrap(), message);
    }
    socket.send(Message::Ping("alive?".into())).unwrap();
    assert_eq!(socket.read().unwrap(), Message::Pong("alive?".into()));
    send_in_fragments(&mut socket, "a message in many fragments");
    assert_eq!(socket.read().unwrap(), Message::text("a message in many fragments"));

    let before = received.lock().unwrap().len();
    send_in_fragments(&mut socket, &leaked_key());
    assert_closed_by_policy(&mut socket, "dlp_secret_detected");
    sandbox.logs_block(Reason::SecretDetected);
    assert_eq!(received.lock().unwrap().len(), before);
}

#[test]
fn assertions_drop_messages_and_answer_their_sender_and_narrowing_closes_the_socket() {
    let (origin, received) = echo();
    let sandbox = Sandbox::reaching(
        &origin,
        r#"[[allowed_destinations]]
        host = "api.example.test"
        scheme = "http"
        websocket_assertions = [
          { direction = "inbound", when = { "/type" = "event" }, require = { "/channel" = { in = ["C1"] } }, on_drop_emit = { ack = "{/id}" } },
        ]"#,
    );
    let mut socket = open(&sandbox);
    let event = |channel| format!(r#"{{"type":"event","id":"7","channel":"{channel}"}}"#);
    socket.send(Message::text(event("C2"))).unwrap();
    let ack = r#"{"ack":"7"}"#.to_owned();
    eventually("the origin has the reply", || received.lock().unwrap().contains(&ack));
    send_in_fragments(&mut socket, &event("C1"));
    assert_eq!(socket.read().unwrap(), Message::text(event("C1")));

    sandbox.attach("deny", r#"blocked_destinations = [{ host = "api.example.test" }]"#);
    assert_closed_by_policy(&mut socket, "blocked_destination");
}
