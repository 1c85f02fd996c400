//! The limits of `docs/limits.md` that a user or a sandbox can reach, each at its figure and past it.
//!
//! Commands run under a cap on memory and processor time. Nodes are asked what they have used.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_tungstenite::tungstenite::{self, Message};
use umbra_attest::{Emulator, Issue};

use crate::harness::origin::{Origin, whole};
use crate::harness::*;
use crate::secrets::compress;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const MEMORY: usize = 768 * MIB;
const NODE_MEMORY: usize = 256 * MIB;
const SECONDS: usize = 60;

/// What came of an attempt: the words of its refusal, if it was refused.
type Verdict = Result<(), String>;

/// Asserts that the first of `sizes` is taken, and that each other is refused with `words`.
#[track_caller]
fn holds(sizes: &[usize], words: &str, mut attempt: impl FnMut(usize) -> Verdict) {
    assert_eq!(attempt(sizes[0]), Ok(()), "{words}: {} should be taken", sizes[0]);
    for size in &sizes[1..] {
        let verdict = attempt(*size);
        assert!(
            verdict.as_ref().is_err_and(|it| it.contains(words)),
            "{words}: {size} gave {verdict:?}"
        );
    }
}

/// A limit, the least that is over it, and `times` as much.
fn around(limit: usize, times: usize) -> [usize; 3] {
    [limit, limit + 1, limit * times]
}

impl Home {
    /// Runs a command that must keep within the caps, neither panic nor abort, and refuse briefly.
    #[track_caller]
    fn capped(&self, line: &str, input: impl AsRef<[u8]>) -> Verdict {
        let mut command = self.program("prlimit");
        command.args([format!("--data={MEMORY}"), format!("--cpu={SECONDS}")]);
        command.arg(env!("CARGO_BIN_EXE_umbra")).args(shlex::split(line).unwrap());
        match Running::start(&mut command).finish(input.as_ref()) {
            Outcome { code: Some(0), .. } => Ok(()),
            Outcome { code: Some(1..=4 | 255), stdout, stderr } if stderr.len() < 8 * KIB => {
                Err(stderr + &stdout)
            }
            Outcome { code, stderr, .. } => panic!("{line:.99} ended with {code:?}: {stderr:.999}"),
        }
    }

    /// Makes the file `name` of `text` and spaces. One that is far too large has a hole for them.
    fn pad(&self, name: &str, text: &str, size: usize) {
        self.write(name, [text, &" ".repeat(size.min(32 * MIB) - text.len())].concat());
        File::options().write(true).open(self.file(name)).unwrap().set_len(size as u64).unwrap();
    }

    /// Asserts that no node has ever held too much memory.
    #[track_caller]
    fn nodes_kept_within_the_cap(&self) {
        for cvm in ["gateway", "dev"] {
            let peak = kibibytes(self.pid(cvm), "VmHWM") as usize;
            assert!(peak * KIB < NODE_MEMORY, "{cvm} has held {peak} KiB");
        }
    }

    /// Sends `request` as the sandbox, which takes a response that is not a 200 for a refusal.
    fn send(&self, request: impl AsRef<[u8]>) -> Verdict {
        exchange(self.connect(80), request.as_ref())
    }
}

fn exchange(stream: TcpStream, request: &[u8]) -> Verdict {
    let response = std::thread::scope(|scope| {
        // A refusal may come before all has been sent.
        scope.spawn(|| (&stream).write_all(request).is_ok());
        let response = read_all(&stream);
        let _ = stream.shutdown(std::net::Shutdown::Both);
        response
    });
    if response.starts_with("HTTP/1.1 200") { Ok(()) } else { Err(response) }
}

fn get(path: &str, headers: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n{headers}\r\n")
}

fn post(path: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = get(path, &format!("{headers}\r\nContent-Length: {}\r\n", body.len()));
    [head.replacen("GET", "POST", 1).as_bytes(), body].concat()
}

fn x(length: usize) -> String {
    "x".repeat(length)
}

fn list(count: usize, entry: impl Fn(usize) -> Value) -> Value {
    (0..count).map(entry).collect()
}

fn variables(prefix: &str, count: usize, length: usize) -> Value {
    json!({"sandbox_env": (0..count).map(|n| (format!("{prefix}{n}"), "\"".repeat(length))).collect::<Value>()})
}

/// A profile that allows [`HOST`] with one more field.
fn rule(field: &str, value: Value) -> Value {
    json!({"allowed_destinations": [{"host": HOST, field: value}]})
}

fn patterns(count: usize, pattern: &str) -> Value {
    json!({"secret_patterns": list(count, |n| json!({"pattern": format!("k{n}{pattern}")}))})
}

/// A pattern that compiles to between 3 and 4 MiB.
const HEAVY: &str = r"(?u:\w){64}";

#[test]
fn a_profile_is_taken_up_to_each_limit_on_its_entries() {
    let home = Home::new();
    let lint = |sizes: &[usize], words, profile: &dyn Fn(usize) -> Value| {
        holds(sizes, words, |size| home.capped("profile lint -", profile(size).to_string()));
    };
    let field = |n| json!({"kind": "json", "field": format!("/{n}"), "allow_values": ["a"]});
    let host = |host: String| json!({"blocked_destinations": [{"host": host}]});
    let injection = |n| json!({"match": {"host": format!("h{n}.test")}, "header": "a", "value_from": {"user_secret": "a"}});

    lint(&around(200, 50), "200 entries", &|count| variables("V", count, 1));
    lint(&around(8 * KIB, 100), "8 KiB", &|length| variables("V", 1, length));
    lint(&around(128, 9999), "up to 128", &|length| variables(&x(length - 1), 1, 1));
    lint(&around(1000, 10), "1000 entries", &|count| patterns(count, "-[a-z0-9]{32}"));
    lint(
        &around(1000, 10),
        "1000 entries",
        &|count| json!({"secret_injections": list(count, injection)}),
    );
    lint(
        &around(1000, 10),
        "1000 entries",
        &|count| json!({"private_hosts": list(count, |n| json!({"host": format!("h{n}.test")}))}),
    );
    lint(&around(4 * KIB, 100), "4096 bytes", &|length| patterns(1, &x(length - 2)));
    lint(&[80, 20_000], "4 MiB", &|count| patterns(1, &format!(r"(?u:\w){{{count}}}")));
    lint(&[18, 1000], "64 MiB in all", &|count| patterns(count, HEAVY));
    lint(&around(100, 9999), "1 to 100", &|length| rule("id", x(length).into()));
    lint(&around(32, 9999), "not a method", &|length| rule("methods", json!([x(length)])));
    lint(&around(63, 9999), "not a host", &|length| host(x(length)));
    lint(&around(253, 9999), "not a host", &|length| {
        host("x.".repeat(length / 2 - 1) + &x(2 + length % 2))
    });
    lint(&around(100, 100), "100 fields", &|count| rule("body_assertions", list(count, field)));
    lint(&around(4, 1000), "at most 4", &|count| {
        rule(
            "traffic_log_attributes",
            list(count, |_| json!({"name": "a", "kind": "json", "field": "/a"})),
        )
    });
}

#[test]
fn a_profile_is_taken_up_to_each_limit_on_its_text() {
    let home = Home::new();
    let lint = |text: String| home.capped("profile lint -", text);
    let toml =
        |fields: String| lint(format!("[[allowed_destinations]]\nhost = 'a.test'\n{fields}"));
    // What is emitted lies 5 deep.
    let emitting = |value: String| {
        toml(format!("websocket_assertions = [{{direction = 'inbound', on_drop_emit = {value}}}]"))
    };
    let nested =
        |open: &str, close: &str, depth| format!("{}1{}", open.repeat(depth), close.repeat(depth));

    holds(&around(8 * MIB, 4), "8.00 MiB", |size| lint(format!("#{}", x(size - 1))));
    holds(&around(32, 9999), "32 deep", |depth| emitting(nested("{a=", "}", depth - 5)));
    holds(&around(32, 9999), "32 deep", |depth| {
        emitting(format!("{{{}a=1}}", "a.".repeat(depth - 6)))
    });
    holds(&[5, 70], "32 deep", |depth| {
        emitting(nested(&format!("{{{}a=", "a.".repeat(depth - 1)), "}", depth))
    });
    holds(&around(1_000_000, 4), "1,000,000", |values| {
        let ports = "1,".repeat(values - 8);
        lint(format!(r#"{{"allowed_destinations": [{{"host": "a.test", "ports": [{ports}]}}]}}"#))
    });
    holds(&[100, 690_000], "1,000,000", |count| {
        emitting(format!("{{a=[{}]}}", "{a.b.c.d=1},".repeat(count)))
    });
}

#[test]
fn many_rules_on_one_request_cost_one_reading_of_its_body_and_too_many_patterns_close() {
    let home = Home::new();
    let allow = |n| json!({"host": HOST, "body_assertions": [{"kind": "json", "field": "/to", "allow_values": [n]}]});
    let injection = |n| json!({"id": format!("i{n}"), "match": {"host": HOST}, "header": "a", "value_from": {"user_secret": "a"}});
    let rules = json!({"allowed_destinations": list(10_000, allow), "secret_injections": list(1000, injection)});
    home.write("rules", rules.to_string());
    home.write("body", json!({"numbers": vec![0; 400_000], "to": 9999}).to_string());
    let check =
        |options: &str| home.capped(&format!("profile check {options} POST https://{HOST}/"), "");
    assert_eq!(check("--policy-file rules --body body"), Ok(()));

    home.write("open", rule("ports", json!([443])).to_string());
    home.write("heavy", patterns(11, HEAVY).to_string());
    holds(&[1, 2], "64 MiB in all", |count| {
        check(&format!("--policy-file open {}", "--policy-file heavy ".repeat(count)))
    });
}

#[test]
fn each_file_and_value_that_a_command_reads_is_taken_up_to_its_limit() {
    let home = Home::founded();
    let file = |limit: usize, words, line: &str, text: &str| {
        holds(&[limit, limit + 1, 1 << 36], words, |size| {
            home.pad("input", text, size);
            home.capped(line, "token")
        });
    };
    let team = home.json("status")["team_id"].as_str().unwrap().parse().unwrap();
    let ca = Origin::start().ca.clone();
    let roles = json!({"dev": [{"rtmr1": "1".repeat(96), "rtmr2": "2".repeat(96)}]});
    let built = json!({"version": 1, "image": "built", "expected": {"firmware": "f".repeat(96), "roles": roles}});
    let digest = data_encoding::HEXLOWER.encode(&Sha256::digest(built.to_string()));
    let provenance =
        json!({"subject": [{"name": "measurements.json", "digest": {"sha256": digest}}]});
    home.write("measurements.json", built.to_string());
    std::os::unix::fs::symlink("input", home.file("provenance.intoto.json")).unwrap();
    let boot = Value::from_iter(["mrtd", "rtmr0", "rtmr1", "rtmr2"].map(|it| (it, "1".repeat(96))));
    let measured =
        json!({"version": 1, "image": "own", "measurements": {"registers": {"dev": [boot]}}});

    file(
        2 * MIB,
        "2.00 MiB",
        "collateral import input",
        &Emulator::collateral(&team, &Issue::default()),
    );
    file(256 * KIB, "256.00 KiB", "image trust input", &measured.to_string());
    file(4 * MIB, "4 MiB", "image trust measurements.json", &provenance.to_string());
    file(64 * KIB, " KiB", "secret set a --host a.test --ca input", &ca);
    holds(&around(16 * KIB, 1000), " KiB", |size| {
        home.capped("secret set a --host a.test", x(size))
    });
    holds(&around(64 * KIB, 100), "64.00 KiB", |size| {
        home.capped("provider configure gcp project=a zone=a token-command=-", x(size))
    });
    let ticket = home.ok("invite bob");
    holds(&around(128 * KIB, 100), "128.00 KiB", |size| {
        Home::new().capped("join -", [ticket.clone(), " ".repeat(size - ticket.len())].concat())
    });
    holds(&around(63, 50), "up to 63", |length| {
        home.capped(&format!("profile create {}", x(length)), "")
    });
    holds(&around(36_500, 1000), "100 years", |days| {
        home.capped(&format!("team set retention {days}d"), "")
    });
    holds(&around(100_000, 1000), "100000", |rows| {
        home.capped(&format!("traffic-logs --limit {rows}"), "")
    });

    let service = Origin::answering(false, |_| Response::new(whole(vec![0; 64 * MIB])));
    home.ok(&format!("team set pccs http://{}", service.address));
    home.pad("huge", "", 1 << 36);
    for (line, words) in [
        ("sync --import huge", "1.00 GiB"),
        ("profile check --policy-file /dev/null --body huge GET https://a.test/", "256.00 MiB"),
        ("image build cvm --lock /dev/zero", "4.00 MiB"),
        ("attest verify /dev/zero --collateral /dev/zero", "1.00 MiB"),
        ("audit verify /dev/zero", "32 MiB"),
        ("collateral refresh", "1 MiB"),
    ] {
        home.capped(line, "").unwrap_err().has(words);
    }
}

#[test]
fn a_chatgpt_login_is_renewed_by_an_answer_of_up_to_the_limit() {
    let size = Arc::new(AtomicUsize::new(0));
    let (tokens, wanted) = (r#"{"access_token": "a", "refresh_token": "r"}"#, size.clone());
    let issuer = Origin::answering(false, move |_| {
        let padding = " ".repeat(wanted.load(Ordering::Relaxed) - tokens.len());
        Response::new(whole([tokens, &padding].concat()))
    });
    let home = Home::founded()
        .with("CODEX_REFRESH_TOKEN_URL_OVERRIDE", format!("http://{}/", issuer.address));
    home.feed("codex connect", format!(r#"{{"tokens": {tokens}}}"#)).ok();
    holds(&around(128 * KIB, 500), "128 KiB", |bytes| {
        size.store(bytes, Ordering::Relaxed);
        home.capped("codex connect --refresh", "")
    });
}

#[test]
fn a_request_and_its_response_pass_up_to_each_limit() {
    // The path says how many headers the response has, and how long each is.
    let origin = Origin::answering(false, |seen| {
        let numbers: Vec<usize> = seen.line.split('/').filter_map(|it| it.parse().ok()).collect();
        let [count, length] = numbers.try_into().unwrap_or([0, 0]);
        let head = (0..count).fold(Response::builder(), |head, _| head.header("a", x(length)));
        head.body(whole("")).unwrap()
    });
    let rules = format!(
        r#"[[allowed_destinations]]
host = "{HOST}"
scheme = "http"
[[allowed_destinations]]
host = "{HOST}"
scheme = "http"
paths = ["/judged"]
body_assertions = [{{ kind = "json", field = "/to", allow_values = ["me"] }}]
traffic_log_attributes = [{{ name = "note", kind = "json", field = "/note" }}]
[[secret_patterns]]
pattern = 'key\b'"#
    );
    let home = Home::reaching(&origin, &rules);
    let judged = |body: String| {
        home.send(post("/judged", "Content-Type: application/json", body.as_bytes()))
    };
    let coded = |coding: &str, body: &[u8]| {
        home.send(post("/", &format!("Content-Encoding: {coding}"), body))
    };

    // The tests' origin takes 100 headers, so all but two of these are for the gateway alone.
    holds(&around(256, 20), " 431 ", |count| {
        home.send(get("/", &"Keep-Alive: a\r\n".repeat(count - 2)))
    });
    holds(&[127 * KIB, 300 * KIB], " 431 ", |size| {
        home.send(get("/", &format!("A: {}\r\n", x(size))))
    });
    holds(&[63 * KIB, 100 * KIB], " 414 ", |size| home.send(get(&format!("/?{}", x(size)), "")));
    holds(&[250, 5000], " 502 ", |count| home.send(get(&format!("/{count}/1"), "")));
    holds(&[400 * KIB, 16 * MIB], " 502 ", |size| home.send(get(&format!("/1/{size}"), "")));
    holds(&around(MIB, 16), "at most 1 MiB", |size| {
        judged(format!(r#"{{"to": "me"}}{}"#, " ".repeat(size - 12)))
    });
    holds(&around(3, 1000), "three deep", |depth| {
        let body = (0..depth.min(4)).fold(b"text".to_vec(), |body, _| compress("gzip", &body));
        coded(&vec!["gzip"; depth].join(","), &body)
    });
    // A zstd frame that asks for a window of 2 to this power, and holds one byte.
    holds(&[24, 25, 31], "16 MiB", |power| {
        coded("zstd", &[0x28, 0xb5, 0x2f, 0xfd, 0, (power as u8 - 10) << 3, 9, 0, 0, b'x'])
    });
    // Empty blocks of deflate keep it open whether "key" is a whole word.
    holds(&[2 * MIB - KIB, 8 * MIB], "decode to nothing", |size| {
        let empty = b"\0\0\0\xff\xff".repeat(size / 5);
        coded(
            "deflate",
            &[b"\0\x02\0\xfd\xffke\0\x01\0\xfe\xffy", &empty[..], b"\x01\x01\0\xfe\xffs"].concat(),
        )
    });
    let mebibyte = compress("zstd", &[b' '; MIB]);
    holds(&[64, 10_000], "expands", |count| coded("zstd", &mebibyte.repeat(count)));

    let nested =
        format!(r#"{{"to": "me", "deep": {}{}}}"#, "[".repeat(500_000), "]".repeat(500_000));
    assert_eq!(judged(nested), Ok(()));
    for (length, logged) in [(2 * KIB, 256), (60 * KIB, 500 * KIB)] {
        let body = json!({"to": "me", "note": x(logged)}).to_string();
        let path = format!("/judged/{}", x(length - 8));
        home.send(post(&path, "Content-Type: application/json", body.as_bytes())).unwrap();
        let entry = home.last_request();
        assert!(entry["path"] == path[..2 * KIB] && entry["attributes"]["note"] == x(256));
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_judged_websocket_message_passes_up_to_each_limit() {
    let (origin, _) = crate::websockets::echo();
    let rules = format!(
        r#"[[allowed_destinations]]
host = "{HOST}"
scheme = "http"
websocket_assertions = [{{ direction = "inbound", when = {{ "/type" = "event" }} }}]"#
    );
    let home = Home::reaching(&origin, &rules);
    let mut socket = tungstenite::client(format!("ws://{HOST}/"), home.connect(80)).unwrap().0;
    for (kind, sizes) in [("event", around(MIB, 8)), ("hello", around(4 * KIB, 100))] {
        holds(&sizes, "dropped", |size| {
            let message = Message::text(format!(r#"{{"type":"{kind}"}}{}"#, " ".repeat(size - 16)));
            let next = Message::text(r#"{"type":"event"}"#);
            socket.send(message.clone()).and_then(|()| socket.send(next)).unwrap();
            match socket.read().unwrap() == message {
                true => socket.read().map(drop).map_err(|why| why.to_string()),
                false => Err("dropped".into()),
            }
        });
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_sandboxs_connections_and_streams_wait_their_turn_past_each_limit() {
    let (arrived, release) =
        (Arc::new(AtomicUsize::new(0)), tokio::sync::watch::Sender::new(false));
    let (counter, released) = (arrived.clone(), release.subscribe());
    let origin = Origin::speaking(true, move |io, _| {
        let (counter, released) = (counter.clone(), released.clone());
        let service = hyper::service::service_fn(move |_| {
            let (_, mut released) = (counter.fetch_add(1, Ordering::SeqCst), released.clone());
            async move { released.wait_for(|it| *it).await.map(|_| Response::new(whole(""))) }
        });
        async move {
            let mut server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
            server.http2().max_concurrent_streams(None);
            let _ = server.serve_connection(TokioIo::new(io), service).await;
        }
    });
    let home = Home::reaching(&origin, ALLOW);

    let stream = home.connect(80);
    stream.set_nonblocking(true).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let requests = runtime.spawn(async {
        let io = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
        let (mut client, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), io).await.unwrap();
        tokio::spawn(connection);
        let request = || Request::get(format!("http://{HOST}/")).body(whole("")).unwrap();
        futures::future::try_join_all((0..1000).map(|_| client.send_request(request()))).await
    });
    eventually("the first streams have arrived", || arrived.load(Ordering::SeqCst) >= 256);
    assert_eq!(column(&home.json("traffic-logs --limit 1000"), "host").len(), 256);
    release.send_replace(true);
    assert!(runtime.block_on(requests).unwrap().unwrap().iter().all(|it| it.status() == 200));
    drop(runtime);

    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let network = File::open(format!("/proc/{}/ns/net", home.sandbox_pid())).unwrap();
    let descriptors = format!("/proc/{}/fd", home.pid("dev"));
    let held = || std::fs::read_dir(&descriptors).unwrap().count();
    let inside = || {
        rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
        let connect = || TcpStream::connect("198.18.0.1:3128").unwrap();
        let request = get(&format!("http://{HOST}/"), "");
        holds(&[15 * KIB, 17 * KIB], " 400 ", |size| {
            let head = format!("CONNECT {HOST}:80 HTTP/1.1\r\nA: {}\r\n\r\n", x(size));
            exchange(connect(), (head + &request).as_bytes())
        });
        // A request after each batch shows that they have been taken, and keeps the backlog short.
        let mut idle = Vec::new();
        while idle.len() < 9990 {
            idle.extend((0..111).map(|_| connect()));
            exchange(connect(), request.as_bytes()).unwrap();
        }
        idle.extend((0..100).map(|_| connect()));
        let mut late = connect();
        late.write_all(request.as_bytes()).unwrap();
        late.set_read_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
        assert!(late.peek(&mut [0]).is_err() && held() > 9990);
        drop(idle);
        late.set_read_timeout(Some(PATIENCE)).unwrap();
        read_all(late).has(" 200 ");
    };
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap());
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_session_starts_with_variables_up_to_the_limits() {
    let home = Home::up();
    for prefix in ["a", "b", "c", "d"] {
        home.attach(prefix, &variables(prefix, 200, 1).to_string());
    }
    home.attach("last", "");
    let enter = |count, length| {
        home.feed(
            "profile configure last --policy-file - --wait",
            variables("e", count, length).to_string(),
        )
        .ok();
        home.capped("ssh -- sudo true", "")
    };
    // Every session has five of its own.
    holds(&[95, 96, 200], "900 variables", |count| enter(count, 1));
    holds(&[12, 13, 95], "100 KiB", |count| enter(count, 8 * KIB));
}

#[test]
fn a_list_of_sessions_is_taken_up_to_the_limit() {
    let home = Home::up();
    home.sh("mkdir /run/umbra-sessions/one; touch /run/umbra-sessions/one/command").ok();
    holds(&[4 * MIB - KIB, 16 * MIB], "4 MiB", |size| {
        let stat = format!("#!/bin/sh\nprintf %0{size}d 0");
        home.feed("ssh -- sudo install /dev/stdin /usr/local/bin/stat", stat).ok();
        home.capped("ps", "")
    });
}

#[test]
fn a_copy_from_a_sandbox_is_taken_up_to_each_limit() {
    let home = Home::up();
    // In place of its own tar, the sandbox has one that sends `entries`.
    let copy = |entries: String| {
        let tar = format!(
            r#"#!/usr/bin/python3
import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode='w|') as out:
    for name, link, note in {entries}:
        entry = tarfile.TarInfo(name)
        entry.type, entry.linkname, entry.pax_headers = b'2' if link else b'5', link, {{'comment': note}}
        out.addfile(entry)
"#
        );
        home.feed("ssh -- sudo install /dev/stdin /usr/local/bin/tar", tar).ok();
        let _ = std::fs::remove_dir_all(home.file("got"));
        home.capped("cp dev:/opt got", "")
    };
    holds(&[MIB - 4 * KIB, 16 * MIB], "1 MiB", |size| copy(format!("[('a', '', 'x' * {size})]")));
    holds(&[3800, 1_000_000], "4096 bytes", |size| {
        copy(format!("[('/'.join(['x' * 9] * ({size} // 10)), '', '')]"))
    });
    copy("[(f'{n}/.git', '', '') for n in range(1100)]".into())
        .unwrap_err()
        .has("1,000 repositories");
    copy("[(str(n), str(n - 1), '') for n in range(1, 10)]".into()).unwrap();
    assert!(home.file("got/8").is_symlink() && !home.file("got/9").is_symlink());

    home.sh("sudo rm /usr/local/bin/tar; git init -q repository; cd repository
        git -c user.name=a -c user.email=a@a.test commit -qm a --allow-empty")
        .ok();
    holds(&[20, 12_000], "10,000 branches", |count| {
        let branches =
            format!(r#"seq -f "$(git rev-parse HEAD) refs/heads/b%g" {count} >.git/packed-refs"#);
        home.sh(&format!("cd repository; {branches}")).ok();
        home.capped("cp dev:repository .", "")
    });
}

#[test]
fn every_test_that_the_table_names_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folders = ["cli", "images", "node", "policy", "simulations", "tests"];
    let files = folders.iter().flat_map(|folder| files_in(&root.join(folder)));
    let sources: String = files
        .filter(|path| path.extension().is_some_and(|it| it == "rs"))
        .map(|path| std::fs::read_to_string(path).unwrap())
        .collect();
    let tests: Vec<&str> =
        (sources.split("#[").filter(|it| it.starts_with("test]") || it.starts_with("tokio::test")))
            .filter_map(|it| Some(it.split_once("fn ")?.1.split_once('(')?.0))
            .collect();
    let table = std::fs::read_to_string(root.join("docs/limits.md")).unwrap();
    let rows = table.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| **"));
    let cells: Vec<&str> = rows.skip(1).filter_map(|row| row.rsplit('|').nth(1)).collect();
    assert!(cells.len() > 50);
    for cell in cells {
        let mut named = cell.split('`').skip(1).step_by(2).filter(|it| it.contains('_')).peekable();
        let names_none = [" The same", " Not tried"].iter().any(|words| cell.starts_with(words));
        assert!(named.peek().is_some() || names_none, "{cell}");
        named.for_each(|name| assert!(tests.contains(&name), "there is no test {name}"));
    }
}
