//! What the gateway lets out, and that there is no way round it.

use std::io::Write;

use crate::harness::origin::Origin;
use crate::harness::*;

/// Sends raw bytes to port 80, and reads until the connection closes.
fn raw(home: &Home, request: &str) -> String {
    let mut stream = home.connect(80);
    stream.write_all(request.as_bytes()).unwrap();
    read_all(stream)
}

#[test]
fn the_gateway_and_profile_check_agree_on_every_request() {
    let origin = Origin::start();
    let home = Home::reaching(
        &origin,
        r#"blocked_destinations = [{ id = "no-admin", host = "api.example.test", paths = ["/v1/admin"] }]
        secret_patterns = [{ id = "internal", pattern = "INTERNAL-[0-9]{4}" }, { id = "noted", pattern = "note-me", action = "log" }]
        [[allowed_destinations]]
        host = "api.example.test"
        methods = ["GET", "POST"]
        paths = ["/v1"]
        [[allowed_destinations]]
        host = "api.example.test"
        paths = ["/v1/chat"]
        body_assertions = [{ kind = "json", field = "/channel", allow_values = ["C1"] }]
        traffic_log_attributes = [{ name = "channel", kind = "json", field = "/channel" }]"#,
    );
    for (method, url, body, reason) in [
        ("GET", "https://api.example.test/v1/@scope%2fname", "", None),
        ("GET", "http://api.example.test/v1", "", Some("destination_not_allowed")),
        ("GET", "https://api.example.test:8443/v1", "", Some("destination_not_allowed")),
        ("PUT", "https://api.example.test/v1", "", Some("destination_not_allowed")),
        ("GET", "https://api.example.test/v1-secrets", "", Some("destination_not_allowed")),
        ("GET", "https://API.example.test./v1/%61dmin", "", Some("blocked_destination")),
        ("GET", "https://api.example.test/v1/x/../admin", "", Some("ambiguous_request")),
        ("GET", "https://api.example.test/v1?q=INTERNAL%2D1234", "", Some("dlp_secret_detected")),
        (
            "POST",
            "https://api.example.test/v1",
            r#"{"a":"SU5URVJOQUwtMTIzNA=="}"#,
            Some("dlp_secret_detected"),
        ),
        (
            "POST",
            "https://api.example.test/v1/chat",
            r#"{"channel":"C2"}"#,
            Some("body_assertion_failed"),
        ),
        ("POST", "https://api.example.test/v1/chat", r#"{"channel":"C1","text":"note-me"}"#, None),
    ] {
        let before = origin.seen().len();
        home.write("body", body);
        let checked =
            home.run(&format!("--json profile check --cvm dev {method} '{url}' --body body"));
        let checked: serde_json::Value = serde_json::from_str(&checked.stdout).unwrap();
        assert_eq!(checked["reason"].as_str(), reason, "{url}");
        let response = home.curl(&format!(
            "--path-as-is -X {method} '{url}' -H 'Content-Type: application/json' -d '{body}'"
        ));
        match reason {
            Some(reason) => {
                response.refused(reason).has("Retrying will not help").lacks("INTERNAL-1234")
            }
            None => response.has(" 200 "),
        };
        assert_eq!(origin.seen().len() - before, usize::from(reason.is_none()), "{url}");
    }
    assert_eq!(origin.seen()[0].line, "GET /v1/@scope%2fname");
    home.ok("profile check --cvm dev GET 'https://api.example.test/v1/a b?c d'");
    let logged = home.last_request();
    assert_eq!(
        (&logged["attributes"]["channel"], &logged["patterns"][0]),
        (&"C1".into(), &"noted".into())
    );
}

#[test]
fn a_host_is_judged_in_its_canonical_form_or_refused() {
    let origin = Origin::start();
    let port = origin.address.port();
    let home = Home::up();
    let rules = format!(
        r#"allowed_destinations = [{{ host = "*" }}, {{ host = "*", scheme = "http", ports = [80, {port}] }}]
        blocked_destinations = [{{ host = "blocked.example.test" }}]"#
    );
    home.attach("work", &format!("{rules}\n{}", origin.listed_as("*.example.test")));
    home.curl("https://api.example.test/").has(" 200 ");
    for host in ["BLOCKED.example.test", "blocked.example.test."] {
        home.curl(&format!("https://{host}/")).refused("blocked_destination");
    }
    for version in ["--http1.1", "--http2"] {
        home.curl(&format!("{version} https://api.example.test/ -H 'Host: blocked.example.test'"))
            .refused("ambiguous_request");
    }
    for host in ["127.1", "2130706433", "0x7f.1", "localhost", "[::1]", "[::ffff:127.0.0.1]"] {
        let asked =
            format!("http://198.18.0.1:3128/ --request-target 'http://{host}:{port}/' -H 'Host:'");
        home.curl(&asked).refused("private_address");
    }
    raw(&home, "GET / HTTP/1.1\r\nHost: api.example.test\0.blocked.example.test\r\n\r\n")
        .has(" 400 ");
    assert_eq!(origin.seen().len(), 1);
}

#[test]
fn a_request_with_ambiguous_framing_never_reaches_the_origin() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let post = |headers: &str| {
        raw(
            &home,
            &format!(
                "POST / HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n{headers}\r\n\r\n1\r\na\r\n0\r\n\r\n"
            ),
        )
    };
    for headers in [
        "Content-Length: 4\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 4",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked\r\nHost: api.example.test",
        "Transfer-Encoding: chunked\r\nX-HTTP-Method-Override: DELETE",
    ] {
        post(headers).refused("ambiguous_request");
    }
    for headers in [
        "Content-Length: 4\r\nContent-Length: 5",
        "Content-Length: +4",
        "Transfer-Encoding : chunked",
    ] {
        post(headers).has(" 400 ");
    }
    post(&format!("X-Long: {}", "a".repeat(200_000))).lacks(" 200 ");
    raw(&home, &format!("connect / HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n"))
        .refused("ambiguous_request");
    eventually("every refusal is logged", || {
        column(&home.json("traffic-logs"), "reason") == ["ambiguous_request"; 10]
    });
    assert!(origin.seen().is_empty());
    post("Transfer-Encoding: chunked").has(" 200 ");
    assert_eq!(origin.last().body, b"a");
}

#[test]
fn narrowing_refuses_the_next_request_and_cuts_only_the_streams_that_it_forbids() {
    let origin = Origin::speaking(false, async |mut io, _| {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let _ = io.read(&mut [0; 1024]).await;
        let _ = io.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").await;
        while io.write_all(b"5\r\ntick\n\r\n").await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    });
    let home = Home::reaching(&origin, ALLOW);
    let [mut doomed, mut spared] = ["doomed", "spared"]
        .map(|path| home.spawn(&format!("ssh -- curl -sSN http://{HOST}/{path}")));
    doomed.expect("tick");
    spared.expect("tick");
    home.ok("profile deny work api.example.test --path /doomed --wait");
    eventually("the stream is cut", || doomed.has_ended());
    assert_eq!(column(&home.json("traffic-logs --blocked"), "path"), ["/doomed"]);
    assert!(!spared.has_ended());
    home.curl("http://api.example.test/doomed").refused("blocked_destination");
}

#[test]
fn required_profiles_boundaries_and_temporary_rules_compose() {
    let origin = Origin::start();
    let home = Home::up();
    home.write("base.toml", format!("required = true\n{}", origin.listed_as("*.example.test")));
    home.ok("profile create base --policy-file base.toml --wait");
    home.ok("cvm allow dev a.example.test --for 1h --wait");
    home.ok("cvm allow dev b.example.test --for 1s --wait");
    home.curl("https://a.example.test/").has(" 200 ");
    eventually("the short rule has lapsed", || {
        home.curl("https://b.example.test/").contains(" 403 ")
    });

    home.attach("fence", "egress_boundary = true\nsandbox_env = { MODE = \"fenced\" }\nallowed_destinations = [{ host = \"c.example.test\" }]");
    home.curl("https://a.example.test/").refused("destination_not_allowed").has("egress boundary");
    home.curl("https://c.example.test/").has(" 200 ");

    home.write("clash.toml", "sandbox_env = { MODE = \"open\" }");
    home.ok("profile create clash --policy-file clash.toml");
    home.run("cvm attach dev --profile clash").fails(1, "give the variable MODE different values");
    home.ok("cvm detach dev --profile fence --wait");
    home.curl("https://a.example.test/").has(" 200 ");
}

#[test]
fn a_sandbox_that_hits_its_limits_does_not_hold_up_another() {
    let origin = Origin::start();
    let hog = Home::reaching(&origin, ALLOW);
    hog.ok("profile members add work --everyone");
    let other = hog.invite("bob");
    other.ok("cvm launch --profile work");
    // Each of these announces a mebibyte and never sends it, until the CVM's share is taken.
    let stalled = (0..260).map(|_| {
        let mut stream = hog.connect(80);
        write!(stream, "PUT / HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 1048576\r\n\r\n")
            .unwrap();
        stream
    });
    let stalled: Vec<_> = stalled.collect();
    let upload = "head -c 100000 /dev/zero | curl -sS --max-time 2 --data-binary @- http://api.example.test/";
    eventually("the hog's own uploads wait", || hog.sh(upload).code == Some(28));
    other.sh(&upload.replace("--max-time 2", "")).ok().has("hello");
    drop(stalled);
    hog.sh(&upload.replace("--max-time 2", "")).ok().has("hello");
}
