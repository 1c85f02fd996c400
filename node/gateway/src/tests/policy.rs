//! Which requests the gateway allows, and that it forwards only what it has checked.

use umbra_ledger::act::AllowCvm;
use umbra_rules::{Rule, Target};

use super::*;
use crate::{SecretOwner, dry_run};

/// The reason for which a dry run refuses the request, if it does.
fn check(sandbox: &Sandbox, method: &str, url: &str, body: &str) -> Option<Reason> {
    let team = sandbox.team();
    let policy = team.policy_for(&sandbox.cvm, sandbox.now()).unwrap();
    let owner = Some(SecretOwner { team: &team, member: &team.cvms[&sandbox.cvm].owner });
    let (target, resource) = Target::from_url(parse(method), url).unwrap();
    let Ok(target) = target else { return Some(Reason::AmbiguousRequest) };
    let headers = [(parse("content-type"), parse("application/json"))].into_iter().collect();
    let checked = dry_run(&policy, owner, &target, &resource, headers, body.to_owned().into());
    sandbox.block_on(checked).err().map(|refusal| refusal.reason)
}

#[test]
fn the_gateway_and_a_dry_run_agree_on_every_request() {
    use Reason::*;
    let origin = Origin::start();
    let sandbox = Sandbox::reaching(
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
    let v1 = "https://api.example.test/v1";
    let chat = "https://api.example.test/v1/chat";
    for (method, url, body, reason) in [
        ("GET", "https://api.example.test/v1/@scope%2fname", "", None),
        ("GET", "http://api.example.test/v1", "", Some(DestinationNotAllowed)),
        ("GET", "https://api.example.test:8443/v1", "", Some(DestinationNotAllowed)),
        ("PUT", "https://api.example.test/v1", "", Some(DestinationNotAllowed)),
        ("GET", "https://api.example.test/v1-secrets", "", Some(DestinationNotAllowed)),
        ("GET", "https://API.example.test./v1/%61dmin", "", Some(BlockedDestination)),
        ("GET", "https://api.example.test/v1/x/../admin", "", Some(AmbiguousRequest)),
        ("GET", "https://api.example.test/v1?q=INTERNAL%2D1234", "", Some(SecretDetected)),
        ("POST", v1, r#"{"a":"SU5URVJOQUwtMTIzNA=="}"#, Some(SecretDetected)),
        ("POST", chat, r#"{"channel":"C2"}"#, Some(BodyAssertionFailed)),
        ("POST", chat, r#"{"channel":"C1","text":"note-me"}"#, None),
    ] {
        let before = origin.seen().len();
        assert_eq!(check(&sandbox, method, url, body), reason, "{url}");
        let json = ["Content-Type: application/json"];
        let response = sandbox.call(&format!("{method} {url}"), &json, body);
        match reason {
            Some(reason) => response.refused(reason.as_str()).has("Retrying will not help"),
            None => response.has(" 200 "),
        };
        response.lacks("INTERNAL-1234");
        assert_eq!(origin.seen().len() - before, usize::from(reason.is_none()), "{url}");
    }
    assert_eq!(origin.seen()[0].line, "GET /v1/@scope%2fname");
    assert_eq!(check(&sandbox, "GET", "https://api.example.test/v1/a b?c d", ""), None);
    let streamed = format!("{}INTERNAL-1234", " ".repeat(1 << 20));
    assert_eq!(check(&sandbox, "POST", v1, &streamed), Some(SecretDetected));

    eventually("the outcome is logged", || sandbox.last_request().outcome.is_some());
    let logged = sandbox.last_request();
    assert_eq!(logged.decision.time, sandbox.now());
    assert_eq!(logged.decision.attributes, [(parse("channel"), "C1".into())]);
    assert_eq!(logged.outcome.unwrap().noted[0].id.as_str(), "noted");
}

#[test]
fn a_host_is_checked_in_its_canonical_form_or_refused() {
    let origin = Origin::start();
    let port = origin.address.port();
    let sandbox = Sandbox::new();
    let rules = format!(
        r#"allowed_destinations = [{{ host = "*" }}, {{ host = "*", scheme = "http", ports = [80, {port}] }}]
        blocked_destinations = [{{ host = "blocked.example.test" }}]"#
    );
    sandbox.attach("work", &format!("{rules}\n{}", origin.listed_as("*.example.test")));
    sandbox.get("https://API.example.test./").has(" 200 ");
    assert_eq!(origin.last().version, http::Version::HTTP_2);
    for host in ["BLOCKED.example.test", "blocked.example.test."] {
        sandbox.get(&format!("https://{host}/")).refused("blocked_destination");
    }
    for line in ["GET https://api.example.test/", "GET https://api.example.test/ HTTP/2"] {
        sandbox.call(line, &["Host: blocked.example.test"], "").refused("ambiguous_request");
    }
    let loopback = "127.1 2130706433 0x7f.1 localhost a.localhost [::1] [::ffff:127.0.0.1]";
    for host in loopback.split(' ') {
        let url = format!("http://{host}:{port}/");
        let to_a_proxy = format!("GET {url} HTTP/1.1\r\nConnection: close\r\n\r\n");
        sandbox.send_to(None, to_a_proxy).refused("private_address");
        assert_eq!(check(&sandbox, "GET", &url, ""), Some(Reason::PrivateAddress), "{host}");
    }
    assert!(check(&sandbox, "GET", "http://umbra.internal/", "").is_some());
    let with_nul = "GET / HTTP/1.1\r\nHost: api.example.test\0.blocked.example.test\r\n\r\n";
    sandbox.send(with_nul).has(" 400 ");
    assert_eq!(origin.seen().len(), 1);
}

#[test]
fn the_host_name_of_a_tunnel_is_scanned_by_the_gateway_and_by_a_dry_run() {
    let rules = r#"allowed_destinations = [{ host = "api.example.test", scheme = "tcp", ports = [22] }]
        secret_patterns = [{ pattern = "example" }]"#;
    let sandbox = Sandbox::reaching(&Origin::start(), rules);
    let tunnel = umbra_rules::Endpoint { scheme: parse("tcp"), host: parse(HOST), port: 22 };
    assert_eq!(check(&sandbox, "GET", &tunnel.to_string(), ""), Some(Reason::SecretDetected));
    assert_eq!(sandbox.send_to(Some(tunnel), ""), "");
    sandbox.logs_block(Reason::SecretDetected);
}

#[test]
fn an_ambiguous_request_is_logged_and_never_reaches_the_origin() {
    let origin = Origin::start();
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let post = |headers: &str| {
        sandbox.send(head("POST /", &format!("{headers}\r\n")) + "1\r\na\r\n0\r\n\r\n")
    };
    for headers in [
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nHost: api.example.test",
        "Transfer-Encoding: chunked\r\nX-HTTP-Method-Override: DELETE",
    ] {
        post(headers).refused("ambiguous_request");
    }
    for headers in [
        "Content-Length: 4\r\nContent-Length: 5",
        "Content-Length: 4, 4",
        "Content-Length: +4",
        "Transfer-Encoding : chunked",
        "Content-Length: 4\r\nTransfer-Encoding: identity",
        "Content-Length: 4\r\nTransfer-Encoding: chunked, gzip",
    ] {
        post(headers).has(" 400 ");
    }
    sandbox
        .send(head("POST /", "Transfer-Encoding: chunked\r\n").replace("1.1", "1.0"))
        .has(" 400 ");
    post(&format!("X-Long: {}", "a".repeat(200_000))).lacks(" 200 ");
    sandbox.send(head("connect /", "")).refused("ambiguous_request");
    eventually("every refusal is logged", || {
        let reasons = sandbox.traffic().into_iter().map(|it| it.decision.refused);
        reasons.eq([Some(Reason::AmbiguousRequest); 13])
    });
    assert!(origin.seen().is_empty());
    post("Transfer-Encoding: chunked").has(" 200 ");
    assert_eq!(origin.last().body, b"a");
}

#[test]
fn a_doubly_framed_request_is_scanned_and_forwarded_only_as_chunked() {
    // Reports all the bytes of each connection, once the gateway has closed it.
    let (report, connections) = std::sync::mpsc::channel();
    let origin = Origin::speaking(false, move |mut io, _| {
        let report = report.clone();
        async move {
            let mut bytes = receive(&mut io, "\r\n0\r\n\r\n").await;
            let response = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
            io.write_all(response).await.unwrap();
            io.read_to_string(&mut bytes).await.unwrap();
            report.send(bytes).unwrap();
        }
    });
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let start = |line, headers| format!("{line} HTTP/1.1\r\nHost: {HOST}\r\n{headers}\r\n\r\n");
    let chunked = |body: &str| format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    // A length of 4 would end the body inside its chunk, and 60 inside the next request.
    for headers in [
        "Content-Length: 4\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 4",
        "Transfer-Encoding: Chunked\r\nContent-Length: 60\r\nContent-Length: x",
    ] {
        let post = |body: &str| {
            sandbox.send(start("POST /", headers) + &chunked(body) + &start("GET /next", "A: b"))
        };
        assert_eq!(post("whole").has(" 200 ").matches("HTTP/1.1").count(), 1);
        let head = format!("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nHost: {HOST}\r\n\r\n");
        assert_eq!(connections.recv_timeout(TIMEOUT).unwrap(), head + &chunked("whole"));
        post(&leaked_key()).refused("dlp_secret_detected");
    }
    assert!(sandbox.traffic().iter().all(|it| it.decision.path == "/"));
}

#[test]
fn narrowing_refuses_the_next_request_and_cuts_only_the_streams_that_it_forbids() {
    let origin = Origin::speaking(false, async |mut io, _| {
        receive(&mut io, "\r\n\r\n").await;
        let _ = io.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").await;
        while io.write_all(b"5\r\ntick\n\r\n").await.is_ok() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    let sandbox = Sandbox::reaching(&origin, ALLOW);
    let [mut spared, mut doomed] =
        ["GET /spared", "GET /doomed"].map(|it| sandbox.connect(&head(it, "")));
    read_until(&mut spared, "tick");
    read_until(&mut doomed, "tick");
    let block = r#"blocked_destinations = [{ host = "api.example.test", paths = ["/doomed"] }]"#;
    sandbox.attach("deny", block);
    let ticks = read_all(doomed).matches("tick").count();
    eventually("only that stream is logged as cut", || {
        let blocked = sandbox.traffic().into_iter().filter(|it| it.blocked().is_some());
        blocked.map(|it| it.decision.path).eq(["/doomed"])
    });
    for _ in 0..ticks + 5 {
        read_until(&mut spared, "tick");
    }
    sandbox.get("http://api.example.test/doomed").refused("blocked_destination");
}

#[test]
fn required_profiles_boundaries_and_temporary_rules_compose() {
    let origin = Origin::start();
    let sandbox = Sandbox::new();
    let base = format!("required = true\n{}", origin.listed_as("*.example.test"));
    sandbox.create_profile("base", &base);
    for (host, milliseconds) in [("a.example.test", 3_600_000), ("b.example.test", 1000)] {
        let rule = Box::new(Rule::for_host(parse(host)).into_allow().unwrap());
        sandbox.sign(AllowCvm { cvm: sandbox.cvm, rule, until: sandbox.now() + milliseconds });
    }
    sandbox.advance_clock(999);
    sandbox.get("https://b.example.test/").has(" 200 ");
    sandbox.advance_clock(1);
    sandbox.get("https://b.example.test/").has(" 403 ");
    sandbox.get("https://a.example.test/").has(" 200 ");

    let fence = "egress_boundary = true\nallowed_destinations = [{ host = \"c.example.test\" }]";
    sandbox.attach("fence", fence);
    sandbox
        .get("https://a.example.test/")
        .refused("destination_not_allowed")
        .has("egress boundary");
    sandbox.get("https://c.example.test/").has(" 200 ");
    sandbox.set_attached("fence", false);
    sandbox.get("https://a.example.test/").has(" 200 ");
}

#[test]
fn a_request_can_be_followed_through_the_debug_log_which_has_no_secret() {
    if !has_own_process() {
        return;
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    subscriber.with_ansi(false).with_writer(log.reopen().unwrap()).init();
    let origin = Origin::start();
    let sandbox = Sandbox::reaching(&origin, &[ALLOW, INJECT].concat());
    sandbox.set_token(&origin, TOKEN);
    sandbox.call("GET https://api.example.test/?private HTTP/2", &["A: private"], "").has(" 200 ");
    sandbox.send(head(&format!("{} /", leaked_key()), "")).has(" 403 ");
    let lines = || {
        let text = std::fs::read_to_string(log.path()).unwrap();
        text.split_inclusive('\n').filter(|it| it.contains(" umbra_gateway")).collect::<String>()
    };
    eventually("the request has ended", || lines().contains("ended"));
    let span = format!("connection{{id=1 cvm={}}}:request{{id=1", sandbox.cvm.short());
    let first: String = lines().lines().filter(|line| line.contains(&span)).collect();
    for stage in ["received", "permitted", "resolved", "logged", "forwarding", "responded", "ended"]
    {
        first.has(stage);
    }
    first.has(r#"number=0 method="GET" host="api.example.test""#);
    lines().has("not forwarded").lacks(TOKEN).lacks("private").lacks(&leaked_key()[4..20]);
}
