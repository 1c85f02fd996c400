//! Limits on a sandbox's traffic that involve a node's process or the CLI. The gateway's other
//! limits are tested in `node/gateway/src/tests/limits.rs`.

use super::*;

#[test]
fn a_sandboxs_connections_wait_their_turn_past_the_limit() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let network = File::open(format!("/proc/{}/ns/net", home.sandbox_pid())).unwrap();
    let descriptors = format!("/proc/{}/fd", home.pid("dev"));
    let held = || std::fs::read_dir(&descriptors).unwrap().count();
    let inside = || {
        rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
        let connect = || TcpStream::connect("198.18.0.1:3128").unwrap();
        let request =
            format!("GET http://{HOST}/ HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n");
        holds(&[15 * KIB, 17 * KIB], " 400 ", |size| {
            let head = format!("CONNECT {HOST}:80 HTTP/1.1\r\nA: {}\r\n\r\n", x(size));
            exchange(connect(), (head + &request).as_bytes())
        });
        // A request after each batch shows that the batch was accepted, and keeps the backlog
        // short.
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
        late.set_read_timeout(Some(TIMEOUT)).unwrap();
        read_all(late).has(" 200 ");
    };
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap());
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_gateway_that_is_short_of_memory_cuts_the_sandbox_that_has_most_under_way_and_no_other() {
    // This origin accepts connections and never reads from them.
    let stalled = Origin::speaking(false, |io, _| async move {
        let _open = io;
        std::future::pending().await
    });
    let hog = Home::reaching(&stalled, ALLOW);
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
    // Writes a little more to each stream, and returns how many are still open.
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
    // Connections that reach the gateway only after the eviction stay open.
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
fn suggest_goes_by_the_newest_blocks_up_to_its_limit() {
    let home = Home::up();
    let block = |host: &str, count: usize| {
        home.sh(&format!("curl -sS 'http://{host}/?[1-{count}]' >/dev/null")).ok();
    };
    let suggested = || home.run("profile suggest");
    block("first.test", 1);
    block("later.test", 9999);
    home.sh("umbra why").ok().has("later.test");
    suggested().ok().has("first.test");
    block("later.test", 500);
    suggested().fails(0, "newest 10000").stdout.has("later.test").lacks("first.test");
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
