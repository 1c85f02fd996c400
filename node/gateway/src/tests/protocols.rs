//! Streaming protocols pass through the gateway unchanged and without delay.

use futures::{SinkExt, StreamExt, stream};
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::sync::Notify;

use super::*;

#[test]
fn an_event_arrives_at_once_and_a_slow_origin_is_waited_for() {
    let signals = Arc::new([Notify::new(), Notify::new()]);
    let shared = signals.clone();
    let origin = Origin::serving(true, move |_, _| {
        let signals = shared.clone();
        async move {
            let [arrived, release] = &*signals;
            arrived.notify_one();
            release.notified().await;
            let first = stream::iter([Ok(Frame::data(Bytes::from("data: first\n\n")))]);
            Response::new(BodyExt::boxed(StreamBody::new(first.chain(stream::pending()))))
        }
    });
    let sandbox = Sandbox::reaching(&origin, &[ALLOW, INJECT].concat());
    sandbox.set_token(&origin, TOKEN);
    let [arrived, release] = &*signals;
    for version in ["HTTP/1.1", "HTTP/2"] {
        let client = async {
            let request = request(&format!("GET https://{HOST}/events {version}"), &[], "");
            sandbox.start(request).await.into_body().frame().await.unwrap().unwrap()
        };
        let slow_origin = async {
            arrived.notified().await;
            assert_eq!(sandbox.last_request().outcome, None);
            release.notify_one();
        };
        let (event, ()) = sandbox.block_on(futures::future::join(client, slow_origin));
        assert_eq!(event.into_data().unwrap(), "data: first\n\n");
    }
}

#[test]
fn an_upload_that_expects_100_continue_gets_it_or_its_refusal_before_sending() {
    let origin = Origin::start();
    let block = r#"blocked_destinations = [{ host = "api.example.test", paths = ["/no"] }]"#;
    let sandbox = Sandbox::reaching(&origin, &format!("{ALLOW}\n{block}"));
    let begin =
        |line| sandbox.connect(&head(line, "Expect: 100-continue\r\nContent-Length: 4\r\n"));
    read_until(&mut begin("PUT /no"), "\r\n\r\n").refused("blocked_destination");
    let mut allowed = begin("PUT /yes");
    read_until(&mut allowed, "\r\n\r\n").has("100 Continue");
    allowed.write_all(b"body").unwrap();
    read_until(&mut allowed, "hello").has(" 200 ");
    assert_eq!(origin.last().body, b"body");
}

#[test]
fn grpc_streams_in_both_directions_and_its_compressed_messages_are_scanned() {
    // Echoes each message as it arrives, and sends trailers after the last.
    let origin = Origin::serving(true, async |request, _| {
        assert_eq!(request.headers()["te"], "trailers");
        let messages = request.into_body().into_data_stream();
        let messages = messages.filter_map(async |data| Some(Ok(Frame::data(data.ok()?))));
        let status = Frame::trailers(HeaderMap::from_iter([(parse("grpc-status"), 0.into())]));
        Response::new(BodyExt::boxed(StreamBody::new(messages.chain(stream::iter([Ok(status)])))))
    });
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let message = |text: &str| {
        let gzipped = compress("gzip", text.as_bytes());
        Bytes::from([&[1], &(gzipped.len() as u32).to_be_bytes()[..], &gzipped].concat())
    };
    sandbox.block_on(async {
        let mut client = sandbox.http2(plain_http()).await;
        for leaks in [false, true] {
            let (mut send, sent) = futures::channel::mpsc::channel(1);
            let headers = ["TE: trailers", "grpc-encoding: gzip"];
            let request = request(&format!("POST http://{HOST}/chat.Chat/Talk"), &headers, "");
            let request = request.map(|_| StreamBody::new(sent));
            let mut replies = client.send_request(request).await.unwrap().into_body();
            for text in ["one", "two"] {
                send.send(Ok(Frame::data(message(text)))).await.unwrap();
                let reply = replies.frame().await.unwrap().unwrap();
                assert_eq!(reply.into_data().unwrap(), message(text));
            }
            if leaks {
                let leak = message(&format!("{} ", leaked_key()).repeat(9));
                send.send(Ok(Frame::data(leak))).await.unwrap();
            }
            drop(send);
            match replies.collect().await {
                Ok(rest) => assert!(!leaks && rest.trailers().unwrap()["grpc-status"] == "0"),
                Err(_) => assert!(leaks),
            }
        }
    });
}
