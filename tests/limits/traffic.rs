//! What a sandbox sends through a gateway.

use super::*;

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
    let arrived = Arc::new(AtomicUsize::new(0));
    let release = tokio::sync::watch::Sender::new(false);
    let counter = arrived.clone();
    let released = release.subscribe();
    let origin = Origin::speaking(true, move |io, _| {
        let counter = counter.clone();
        let released = released.clone();
        let service = hyper::service::service_fn(move |_| {
            let _ = counter.fetch_add(1, Ordering::SeqCst);
            let mut released = released.clone();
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
fn a_gateway_that_is_short_of_memory_cuts_the_sandbox_that_has_most_under_way_and_no_other() {
    // It takes connections and reads nothing.
    let deaf = Origin::speaking(false, |io, _| async move {
        let _open = io;
        std::future::pending().await
    });
    let hog = Home::reaching(&deaf, ALLOW);
    hog.ok("profile members add work --everyone");
    let other = hog.invite("bob");
    other.ok("cvm launch --profile work");
    let start = |home: &Home| {
        let mut stream = home.connect(80);
        write!(stream, "PUT / HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {}\r\n\r\n", 1 << 30)
            .unwrap();
        stream.set_nonblocking(true).unwrap();
        stream
    };
    // Sends a little more on each, and says how many are open.
    let feed = |streams: &[TcpStream]| {
        let is_open = |mut stream: &TcpStream| match stream.write(&[b' '; 64 * KIB]) {
            Ok(_) => true,
            Err(error) => error.kind() == std::io::ErrorKind::WouldBlock,
        };
        streams.iter().filter(|it| is_open(it)).count()
    };
    let held = |field| kibibytes(hog.pid("gateway"), field) as usize * KIB;
    let allowed = held("VmRSS") + 24 * MIB;

    let few = [start(&other)];
    let many = Vec::from_iter((0..300).map(|_| start(&hog)));
    eventually("the gateway holds much, which its size allows", || {
        assert_eq!([feed(&few), feed(&many)], [1, 300]);
        held("VmRSS") > allowed + 8 * MIB
    });
    assert_eq!(feed(&many), 300);

    drop((few, many));
    hog.ok(&format!("cvm update gateway --memory {}M --yes", allowed / MIB));
    eventually("both are back", || {
        [&hog, &other].iter().all(|it| it.curl("https://other.test/").contains(" 403 "))
    });
    let descriptors = format!("/proc/{}/fd", hog.pid("gateway"));
    let few = [start(&other)];
    let many = Vec::from_iter((0..300).map(|_| start(&hog)));
    // Those that reach the gateway only after the cut are spared.
    eventually("the hog is cut", || feed(&many) < 150);
    let spared = feed(&many);
    eventually("its connections to the origin have gone too", || {
        std::fs::read_dir(&descriptors).unwrap().count() < spared + 100
    });
    assert_eq!(feed(&few), 1);
    assert!(held("VmHWM") < allowed + 64 * MIB);
    eventually("it is in the audit log", || {
        column(&hog.json("audit events --action gateway.shed"), "actor") == ["alice"]
    });
}

#[test]
fn a_gateway_forgets_a_sandboxs_routes_past_the_limit_and_makes_them_again() {
    let origin = Origin::start();
    let ports = Vec::from_iter(1..=1500);
    let rule =
        format!("[[allowed_destinations]]\nhost = '{HOST}'\nscheme = 'http'\nports = {ports:?}");
    let home = Home::reaching(&origin, &rule);
    let visit = |ports: &str| {
        home.sh(&format!("curl -fsS -x 198.18.0.1:3128 http://{HOST}:{ports}/")).ok();
    };
    let descriptors = format!("/proc/{}/fd", home.pid("gateway"));
    visit("[1-1500]");
    eventually("the first have gone", || std::fs::read_dir(&descriptors).unwrap().count() < 600);
    visit("{1500,1}");
    let connections = Vec::from_iter(origin.seen().iter().map(|it| it.connection));
    assert_eq!(connections[1499..], [1499, 1499, 1500]);
    home.nodes_kept_within_the_cap();
}

#[test]
fn why_and_suggest_go_by_the_newest_blocks_up_to_their_limits() {
    let home = Home::up();
    let block = |host: &str, count: usize| {
        home.sh(&format!("curl -sS 'http://{host}/?[1-{count}]' >/dev/null")).ok();
    };
    let why = || home.sh("umbra why").ok();
    let suggested = || home.run("profile suggest");
    block("first.test", 1);
    block("later.test", 499);
    why().has("first.test");
    block("later.test", 1);
    why().has("later.test").lacks("first.test");
    block("later.test", 9499);
    why().has("later.test");
    suggested().ok().has("first.test");
    block("later.test", 500);
    suggested().fails(0, "newest 10000").stdout.has("later.test").lacks("first.test");
    for (hosts, oldest) in [("1-10", 1), ("11-100", 91)] {
        home.sh(&format!("curl -sS 'http://h[{hosts}].test/' >/dev/null")).ok();
        let shown = why();
        let is_shown = |number: &usize| shown.contains(&format!("h{number}.test"));
        assert!((1..=100).filter(is_shown).eq(oldest..oldest + 10), "{shown}");
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_crowd_of_questions_why_is_answered_in_turn() {
    let home = Home::up();
    for count in [10, 100] {
        let start = std::time::Instant::now();
        let url = format!("'http://umbra.internal/why?[1-{count}]'");
        let answers = home.sh(&format!("curl -sS --parallel --parallel-immediate {url}")).ok();
        assert_eq!(answers.matches("blocked nothing").count(), count);
        // A slow machine only adds to this.
        assert!(start.elapsed().as_millis() >= 100 * count as u128);
    }
    home.nodes_kept_within_the_cap();
}

#[test]
fn top_lists_blocks_up_to_the_limit() {
    let home = Home::up();
    let list = "Blocks, requests and proposals";
    let terminal = terminal::Terminal::open(&home, 120, 36);
    terminal.enter("umbra top");
    for (hosts, listed) in [("1-199", 199), ("200-1000", 200)] {
        home.sh(&format!("curl -sS 'http://h[{hosts}].test/' >/dev/null")).ok();
        terminal.shows(&format!("{list}: {listed} "));
    }
    home.nodes_kept_within_the_cap();
}
