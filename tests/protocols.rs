//! Whatever an agent speaks is passed on faithfully.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Notify;

use crate::harness::origin::{Origin, whole};
use crate::harness::*;

#[test]
fn every_pairing_of_http_versions_works_over_pooled_connections() {
    let home = Home::up();
    for (name, http2, spoken) in [("old", false, Version::HTTP_11), ("new", true, Version::HTTP_2)]
    {
        let origin = Origin::answering(http2, |seen| {
            let response = Response::builder()
                .status(418)
                .header("set-cookie", "a=1")
                .header("set-cookie", "b=2");
            response.body(whole(seen.body.clone())).unwrap()
        });
        let host = format!("{name}.example.test");
        let rules = format!(
            r#"allowed_destinations = [{{ host = "{host}", ports = [443, 8443] }}, {{ host = "{host}", scheme = "http" }}]"#
        );
        home.attach(name, &format!("{rules}\n{}", origin.listed_as(&host)));
        for client in ["--http1.0", "--http1.1", "--http2", "--http2 -x 198.18.0.1:3128"] {
            let response = home.curl(&format!("{client} -X PATCH -d body -H 'X-Twice: 1' -H 'X-Twice: 2' 'https://{host}/a%20b?c=%2F&d'"));
            response
                .to_lowercase()
                .has(" 418 ")
                .has("set-cookie: a=1")
                .has("set-cookie: b=2")
                .has("\r\n\r\nbody");
            let seen = origin.last();
            assert_eq!((seen.line.as_str(), seen.version), ("PATCH /a%20b?c=%2F&d", spoken));
            assert_eq!(seen.headers.get_all("x-twice").iter().count(), 2);
            assert_eq!(seen.connection, 0, "{client}");
        }
        for other in [
            format!("https://{host}:8443/"),
            format!("http://{host}/"),
            format!("-x 198.18.0.1:3128 http://{host}/"),
            format!("-I https://{host}/"),
        ] {
            home.curl(&other).has(" 418 ");
        }
    }
}

#[test]
fn an_event_arrives_at_once_and_a_slow_origin_is_waited_for() {
    let asked = Arc::new(Notify::new());
    let release = Arc::new(Notify::new());
    let seen = asked.clone();
    let released = release.clone();
    let origin = Origin::serving(true, move |_, _| {
        let seen = seen.clone();
        let released = released.clone();
        async move {
            seen.notify_one();
            released.notified().await;
            let first = futures::stream::iter([Ok(Frame::data(Bytes::from("data: first\n\n")))]);
            Response::new(BodyExt::boxed(StreamBody::new(first.chain(futures::stream::pending()))))
        }
    });
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    for version in ["--http1.1", "--http2"] {
        let mut client = home.spawn(&format!("ssh -- curl -sSN {version} https://{HOST}/events"));
        futures::executor::block_on(asked.notified());
        assert!(home.last_request()["status"].is_null() && !client.has_ended());
        release.notify_one();
        client.expect("data: first\n\n");
    }
}

#[test]
fn large_bodies_arrive_whole_in_both_directions() {
    let origin = Origin::serving(true, async |request, _| {
        Response::new(request.into_body().map_err(|_| unreachable!()).boxed())
    });
    let home = Home::reaching(&origin, ALLOW);
    let script = "head -c 48M /dev/urandom > sent
        curl -sS --http2 -T sent https://api.example.test/ | cmp - sent
        curl -sS --http1.1 -T - http://api.example.test/ < sent | cmp - sent";
    home.sh(script).ok();
    assert_eq!(
        column(&home.json("traffic-logs"), "bytes_out"),
        [(48 << 20).to_string(), (48 << 20).to_string()]
    );
}

#[test]
fn an_upload_that_expects_a_go_ahead_gets_it_or_its_refusal_before_sending() {
    let origin = Origin::start();
    let home = Home::reaching(
        &origin,
        &format!("{ALLOW}\nblocked_destinations = [{{ host = \"{HOST}\", paths = [\"/no\"] }}]"),
    );
    let begin = |path: &str| {
        let mut stream = home.connect(80);
        write!(stream, "PUT {path} HTTP/1.1\r\nHost: {HOST}\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n").unwrap();
        (read_until(&mut stream, "\r\n\r\n"), stream)
    };
    begin("/no").0.refused("blocked_destination");
    let (go_ahead, mut stream) = begin("/yes");
    go_ahead.has("100 Continue");
    stream.write_all(b"body").unwrap();
    read_until(&mut stream, "hello").has(" 200 ");
    assert_eq!(origin.last().body, b"body");
}

#[test]
fn grpc_streams_in_both_directions_and_its_compressed_messages_are_scanned() {
    // Each message is sent back as it comes, and the trailers after the last.
    let origin = Origin::serving(true, async |request, _| {
        assert_eq!(request.headers()["te"], "trailers");
        let messages = request
            .into_body()
            .into_data_stream()
            .filter_map(async |data| Some(Ok(Frame::data(data.ok()?))));
        let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        Response::new(BodyExt::boxed(StreamBody::new(
            messages.chain(futures::stream::iter([Ok(Frame::trailers(status))])),
        )))
    });
    let home = Home::reaching(&origin, ALLOW);
    let message = |text: &str| {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        packed.write_all(text.as_bytes()).unwrap();
        let packed = packed.finish().unwrap();
        Bytes::from([&[1], &(packed.len() as u32).to_be_bytes()[..], &packed].concat())
    };
    let stream = home.connect(80);
    stream.set_nonblocking(true).unwrap();
    let conversation = async {
        let io = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
        let (mut client, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), io).await.unwrap();
        tokio::spawn(connection);
        for leaks in [false, true] {
            let (mut send, sent) = futures::channel::mpsc::channel::<
                Result<Frame<Bytes>, std::convert::Infallible>,
            >(1);
            let request = Request::post(format!("http://{HOST}/chat.Chat/Talk"))
                .header("te", "trailers")
                .header("grpc-encoding", "gzip");
            let mut replies = client
                .send_request(request.body(StreamBody::new(sent)).unwrap())
                .await
                .unwrap()
                .into_body();
            for text in ["one", "two"] {
                send.send(Ok(Frame::data(message(text)))).await.unwrap();
                assert_eq!(
                    replies.frame().await.unwrap().unwrap().into_data().unwrap(),
                    message(text)
                );
            }
            if leaks {
                send.send(Ok(Frame::data(message(&format!("{} ", leaked_key()).repeat(9)))))
                    .await
                    .unwrap();
            }
            drop(send);
            match replies.collect().await {
                Ok(rest) => assert!(!leaks && rest.trailers().unwrap()["grpc-status"] == "0"),
                Err(_) => assert!(leaks),
            }
        }
    };
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(async { tokio::time::timeout(PATIENCE, conversation).await.unwrap() });
}

#[test]
fn a_tcp_rule_carries_a_server_that_speaks_first_and_a_client_that_half_closes() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let home = Home::up();
    let way = |host| {
        format!(
            "[[private_hosts]]\nhost = \"{host}\"\naddress = \"{}\"\n",
            server.local_addr().unwrap()
        )
    };
    // The address is the sandbox's own name for the listener. Nothing is sent to it.
    home.attach("work", &[way(HOST), way("198.18.0.77")].concat());
    assert_eq!(read_all(home.connect(5432)), "");
    let refused = home.last_request();
    assert!(refused["scheme"] == "tcp" && refused["decision"] == "blocked", "{refused}");

    home.ok("profile allow work api.example.test --scheme tcp --port 5432 --wait");
    let mut client = home.connect(5432);
    let (mut accepted, _) = server.accept().unwrap();
    accepted.write_all(b"ready\n").unwrap();
    read_until(&mut client, "ready\n");
    client.write_all(b"query").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&accepted), "query");
    accepted.write_all(b"answer").unwrap();
    drop(accepted);
    assert_eq!(read_all(client), "answer");
    eventually("the tunnel's bytes are logged", || home.last_request()["bytes_in"] == 12);

    home.ok("profile allow work 198.18.0.77 --scheme tcp --port 5432 --wait");
    home.sh("echo by-address >/dev/tcp/198.18.0.77/5432").ok();
    assert_eq!(read_all(server.accept().unwrap().0), "by-address\n");
}

#[test]
fn the_gateway_leaves_through_a_company_proxy_with_its_credentials_and_ca() {
    let origin = Origin::start();
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_address = proxy.local_addr().unwrap();
    let origin_address = origin.address;
    let asked = Arc::new(Mutex::new(Vec::new()));
    let heard = asked.clone();
    // Like an inspecting proxy, it answers every name with a certificate from its own CA.
    std::thread::spawn(move || {
        for mut client in proxy.incoming().flatten().take(2) {
            let head = read_until(&mut client, "\r\n\r\n");
            heard.lock().unwrap().push(head.clone());
            if head.contains("denied.example.test") {
                client.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n").unwrap();
                continue;
            }
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let onward = TcpStream::connect(origin_address).unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), onward.try_clone().unwrap()), (onward, client)]
            {
                std::thread::spawn(move || {
                    std::io::copy(&mut Read::by_ref(&mut from), &mut to).is_ok()
                });
            }
        }
    });
    let home = Home::new();
    home.write("company.pem", &origin.ca);
    home.ok("image build sandbox");
    let roots = home.file("company.pem");
    let home = home
        .with("HTTPS_PROXY", format!("http://me:s3cret@{proxy_address}"))
        .with("NO_PROXY", "none")
        .with("SSL_CERT_FILE", roots.display());
    home.ok("up");
    home.attach("work", r#"allowed_destinations = [{ host = "*.example.test" }]"#);
    home.curl("https://api.example.test/").has(" 200 ");
    asked.lock().unwrap()[0]
        .has("CONNECT api.example.test:443")
        .has("Proxy-Authorization: Basic bWU6czNjcmV0");
    assert_eq!(origin.last().header("proxy-authorization"), None);
    home.curl("https://denied.example.test/")
        .has(" 502 ")
        .has("upstream proxy refused")
        .lacks("s3cret");
}
