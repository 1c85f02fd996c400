//! The gateway's limits in `docs/limits.md`, each tried at its value and beyond it.

use std::sync::atomic::{AtomicUsize, Ordering};

use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_tungstenite::tungstenite::Message;

use super::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Asserts that the first of `sizes` gets a 200, and each other one a response with `message`.
#[track_caller]
fn holds(sizes: &[usize], message: &str, mut attempt: impl FnMut(usize) -> String) {
    attempt(sizes[0]).has(" 200 ");
    for size in &sizes[1..] {
        attempt(*size).has(message).lacks("200 OK");
    }
}

/// The limit, one more than the limit, and `times` the limit.
fn around(limit: usize, times: usize) -> [usize; 3] {
    [limit, limit + 1, limit * times]
}

/// Runs `test` in a process of its own, and asserts that the process never used 256 MiB.
fn within_memory_cap(test: impl FnOnce()) {
    if has_own_process() {
        test();
        #[cfg(target_os = "linux")]
        {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
            assert!(parse::<usize>(peak) * KIB < 256 * MIB, "the peak was {peak} KiB");
        }
    }
}

fn x(length: usize) -> String {
    "x".repeat(length)
}

#[test]
fn a_request_and_its_response_pass_up_to_each_limit() {
    within_memory_cap(|| {
        // The path says how many headers the response has, and how long each is.
        let origin = Origin::answering(false, |seen| {
            let numbers = Vec::from_iter(seen.line.split('/').filter_map(|it| it.parse().ok()));
            let [count, length]: [usize; 2] = numbers.try_into().unwrap_or([0, 0]);
            let head = (0..count).fold(Response::builder(), |head, _| head.header("a", x(length)));
            head.body(whole("")).unwrap()
        });
        let sandbox = Sandbox::reaching(
            &origin,
            r#"secret_patterns = [{ pattern = 'key\b' }]
            [[allowed_destinations]]
            host = "api.example.test"
            scheme = "http"
            [[allowed_destinations]]
            host = "api.example.test"
            scheme = "http"
            paths = ["/read"]
            body_assertions = [{ kind = "json", field = "/to", allow_values = ["me"] }]
            traffic_log_attributes = [{ name = "note", kind = "json", field = "/note" }]"#,
        );
        let get = |path: &str, headers: &str| sandbox.send(head(&format!("GET {path}"), headers));
        let post = |path: &str, header: &str, body: &[u8]| {
            let headers = format!("{header}\r\nContent-Length: {}\r\n", body.len());
            sandbox.send([head(&format!("POST {path}"), &headers).as_bytes(), body].concat())
        };
        let json = |path: &str, body: String| {
            post(path, "Content-Type: application/json", body.as_bytes())
        };
        let coded =
            |coding: &str, body: &[u8]| post("/", &format!("Content-Encoding: {coding}"), body);

        // The origin accepts only 100 headers, so these are hop-by-hop and are not forwarded.
        holds(&around(256, 20), " 431 ", |count| get("/", &"Keep-Alive: a\r\n".repeat(count - 2)));
        holds(&[127 * KIB, 300 * KIB], " 431 ", |size| get("/", &format!("A: {}\r\n", x(size))));
        holds(&[63 * KIB, 100 * KIB], " 414 ", |size| get(&format!("/?{}", x(size)), ""));
        holds(&[250, 5000], " 502 ", |count| get(&format!("/{count}/1"), ""));
        holds(&[400 * KIB, 16 * MIB], " 502 ", |size| get(&format!("/1/{size}"), ""));
        holds(&around(MIB, 16), "at most 1 MiB", |size| {
            json("/read", format!(r#"{{"to": "me"}}{}"#, " ".repeat(size - 12)))
        });
        holds(&around(3, 1000), "three deep", |depth| {
            let body = (0..depth.min(4)).fold(b"text".to_vec(), |body, _| compress("gzip", &body));
            coded(&vec!["gzip"; depth].join(","), &body)
        });
        // A zstd frame that asks for a window of 2 to this power, and holds one byte.
        holds(&[24, 25, 31], "16 MiB", |power| {
            coded("zstd", &[0x28, 0xb5, 0x2f, 0xfd, 0, (power as u8 - 10) << 3, 9, 0, 0, b'x'])
        });
        // Empty deflate blocks after "key" leave it undecided whether `key\b` matches.
        holds(&[2 * MIB - KIB, 8 * MIB], "decode to nothing", |size| {
            let empty = b"\0\0\0\xff\xff".repeat(size / 5);
            let key = b"\0\x02\0\xfd\xffke\0\x01\0\xfe\xffy";
            coded("deflate", &[key, &empty[..], b"\x01\x01\0\xfe\xffs"].concat())
        });
        let mebibyte = compress("zstd", &vec![b' '; MIB]);
        holds(&[64, 10_000], "expands", |count| coded("zstd", &mebibyte.repeat(count)));

        let nested = ["[", "]"].map(|bracket| bracket.repeat(500_000)).concat();
        json("/read", format!(r#"{{"to": "me", "deep": {nested}}}"#)).has(" 200 ");
        for (length, note) in [(2 * KIB, 256), (60 * KIB, 500 * KIB)] {
            let path = format!("/read/{}", x(length - 6));
            json(&path, format!(r#"{{"to": "me", "note": "{}"}}"#, x(note))).has(" 200 ");
            let logged = sandbox.last_request().decision;
            assert!(logged.path == path[..2 * KIB] && logged.attributes[0].1 == x(256));
        }
    });
}

#[test]
fn a_websocket_message_under_assertions_passes_up_to_each_limit() {
    within_memory_cap(|| {
        let (origin, _) = echo::echo();
        let rules = r#"[[allowed_destinations]]
            host = "api.example.test"
            scheme = "http"
            websocket_assertions = [{ direction = "inbound", when = { "/type" = "event" } }]"#;
        let sandbox = Sandbox::reaching(&origin, rules);
        let mut socket = websockets::open(&sandbox);
        let next = Message::text(r#"{"type":"event"}"#);
        for (kind, sizes) in [("event", around(MIB, 8)), ("hello", around(4 * KIB, 100))] {
            for size in sizes {
                let text = format!(r#"{{"type":"{kind}"}}{}"#, " ".repeat(size - 16));
                socket.send(Message::text(&text)).unwrap();
                socket.send(next.clone()).unwrap();
                assert!(size > sizes[0] || socket.read().unwrap() == Message::text(text));
                assert!(socket.read().unwrap() == next, "a message of {size} bytes passed");
            }
        }
    });
}

#[test]
fn streams_on_one_connection_wait_their_turn_past_the_limit() {
    within_memory_cap(|| {
        let arrived = Arc::new(AtomicUsize::new(0));
        let release = tokio::sync::watch::Sender::new(false);
        let counter = arrived.clone();
        let released = release.subscribe();
        let service = hyper::service::service_fn(move |_| {
            counter.fetch_add(1, Ordering::SeqCst);
            let mut released = released.clone();
            async move { released.wait_for(|it| *it).await.map(|_| Response::new(whole(""))) }
        });
        let origin = Origin::speaking(true, move |io, _| {
            let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let server = server.max_concurrent_streams(None);
            let serving = server.serve_connection(TokioIo::new(io), service.clone());
            async { drop(serving.await) }
        });
        let sandbox = Sandbox::reaching(&origin, ALLOW);
        let mut client = sandbox.block_on(sandbox.http2(plain_http()));
        let request = || request("GET http://api.example.test/", &[], "").map(whole);
        let responses = Vec::from_iter((0..1000).map(|_| client.send_request(request())));
        eventually("the first streams have arrived", || arrived.load(Ordering::SeqCst) >= 256);
        assert_eq!(sandbox.traffic().len(), 256);
        release.send_replace(true);
        let responses = sandbox.block_on(futures::future::try_join_all(responses)).unwrap();
        assert!(responses.iter().all(|it| it.status() == 200));
    });
}

#[test]
fn a_sandbox_that_hits_its_limits_does_not_hold_up_another() {
    let origin = Origin::start();
    let hog = Sandbox::reaching(&origin, ALLOW);
    let other = hog.neighbour();
    // Each of these announces a mebibyte and never sends it, which uses up the CVM's quota.
    let announce = head("PUT /", "Content-Length: 1048576\r\n");
    let stalled = Vec::from_iter((0..260).map(|_| hog.connect(&announce)));
    let upload = || request("POST http://api.example.test/", &[], [0; 100_000]);
    eventually("the hog's own uploads wait", || {
        let limit = Duration::from_millis(500);
        hog.block_on(async { tokio::time::timeout(limit, hog.start(upload())).await }).is_err()
    });
    other.fetch(upload()).has("hello");
    drop(stalled);
    hog.fetch(upload()).has("hello");
}

#[test]
fn a_gateway_forgets_a_sandboxs_routes_past_the_limit_and_makes_them_again() {
    within_memory_cap(|| {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        let origin = Origin::start();
        let ports = Vec::from_iter(1..=1500);
        let rule = format!(
            "[[allowed_destinations]]\nhost = '{HOST}'\nscheme = 'http'\nports = {ports:?}"
        );
        let sandbox = Sandbox::reaching(&origin, &rule);
        for port in ports.into_iter().chain([1500, 1]) {
            sandbox.get(&format!("http://{HOST}:{port}/")).has(" 200 ");
        }
        // This process has both ends of each connection.
        let descriptors = || std::fs::read_dir("/dev/fd").unwrap().count();
        eventually("the first connections have closed", || descriptors() < 2 * 600);
        let connections = Vec::from_iter(origin.seen().iter().map(|it| it.connection));
        assert_eq!(connections[1499..], [1499, 1499, 1500]);
    });
}

#[test]
fn why_goes_by_the_newest_blocks_up_to_its_limits() {
    let sandbox = Sandbox::new();
    let block = |host: &str| drop(sandbox.get(&format!("http://{host}/")));
    let why = || sandbox.get("http://umbra.internal/why");
    block("first.test");
    (0..499).for_each(|_| block("later.test"));
    why().has("first.test");
    block("later.test");
    why().has("later.test").lacks("first.test");
    for (numbers, oldest) in [(1..=10, 1), (11..=100, 91)] {
        numbers.for_each(|number| block(&format!("h{number}.test")));
        let shown = why();
        let is_shown = |number: &usize| shown.contains(&format!("h{number}.test"));
        assert!((1..=100).filter(is_shown).eq(oldest..oldest + 10), "{shown}");
    }
    sandbox.advance_clock(3_600_001);
    why().has("blocked nothing");
}

#[test]
fn concurrent_calls_of_why_are_answered_in_turn() {
    within_memory_cap(|| {
        let sandbox = Sandbox::on(tokio::runtime::Builder::new_current_thread().start_paused(true));
        let why = async || {
            let response = sandbox.start(request("GET http://umbra.internal/why", &[], "")).await;
            http_body_util::BodyExt::collect(response).await.unwrap().to_bytes()
        };
        for count in [10, 100] {
            sandbox.block_on(async {
                let start = tokio::time::Instant::now();
                let texts = futures::future::join_all((0..count).map(|_| why())).await;
                assert!(texts.iter().all(|text| text.starts_with(b"Umbra has blocked nothing")));
                assert!(start.elapsed() >= Duration::from_millis(100) * count);
            });
        }
    });
}

#[test]
fn an_access_request_is_taken_up_to_each_limit() {
    let sandbox = Sandbox::new();
    let file = |url: &str, reason: &str| {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("url", url).append_pair("reason", reason);
        sandbox.call("POST http://umbra.internal/request", &[], form.finish())
    };
    let url = "https://a.test/";
    file(url, &"é".repeat(500)).has(" 200 ");
    for (url, reason, message) in [
        (url, &*x(501), "500 characters"),
        (url, &x(100_000), "16 KiB"),
        (url, " ", "no reason"),
        (url, &leaked_key(), "looks like a secret"),
        (&format!("{url}{}", x(2034)), "why", "2 KiB"),
        (&format!("{url}{}", x(15_000)), "why", "2 KiB"),
        ("https://a.test/%00", "why", "control character"),
    ] {
        file(url, reason).has(" 400 ").has(message);
    }
    sandbox.call("POST http://umbra.internal/approve", &[], "").has(" 400 ");
}
