//! A sandbox with sudo, whose only mapping out is an attested gateway.

use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::path::Path;

use serde_json::json;

use crate::harness::origin::Origin;
use crate::harness::*;

#[test]
fn a_request_is_closed_then_allowed_injected_and_logged() {
    let origin = Origin::start();
    let home = Home::new();
    home.ok("up --name alice").has("emulated").has("no hardware proof");
    home.ok("status").has("emulated").has("no hardware proof");
    assert_eq!(home.json("status")["attestation"], "emulated");
    assert_ne!(home.pid("dev"), home.pid("gateway"));

    home.curl("https://api.example.test/")
        .refused("destination_not_allowed")
        .has("no profile means closed");
    assert!(origin.seen().is_empty());

    let mapping =
        format!("private_hosts = [{{ host = \"{HOST}\", address = \"{}\" }}]", origin.address);
    home.write("work.toml", [ALLOW, INJECT, "\n", &mapping].concat());
    home.ok("profile create work --policy-file work.toml");
    home.set_token(&origin, TOKEN);
    assert_eq!(home.json("cvm attach dev --profile work --wait")["state"], "applied");

    home.curl(r#"-H "Authorization: Bearer $API_TOKEN" 'https://api.example.test/v1?q=private'"#)
        .has(" 200 ")
        .has("hello");
    assert_eq!(origin.last().header("authorization"), Some(&*format!("Bearer {TOKEN}")));
    assert_eq!(home.ok("ssh -- printenv API_TOKEN"), "umbra-proxy-injected\n");

    let log = home.json("traffic-logs");
    assert_eq!(column(&log, "decision"), ["blocked", "allowed"]);
    assert_eq!(column(&log, "status"), ["403", "200"]);
    assert_eq!(column(&log, "path"), ["/", "/v1"]);
    assert_eq!(
        [&log[1]["cvm"], &log[1]["owner"], &log[1]["bytes_in"]],
        [&json!("dev"), &json!("alice"), &json!(6)]
    );
    log.to_string().lacks("private").lacks(TOKEN);
    home.ok("audit verify");
    assert_eq!(home.ok("audit export").matches(r#""action":"request."#).count(), 3);
}

#[test]
fn root_in_the_sandbox_cannot_reach_the_hosts_loopback() {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let tcp_port = tcp.local_addr().unwrap().port();
    let udp_port = udp.local_addr().unwrap().port();
    let home = Home::up();
    let everything = format!(
        r#"allowed_destinations = [{{ host = "*", scheme = "tcp", ports = [{tcp_port}] }}]"#
    );
    home.attach("everything", &everything);
    assert_eq!(home.sh("sudo id -u; ls /sys/class/net | grep -vx 'lo\\|sit0\\|.*tnl0\\|tunl0' || true; ip route").ok(), "0\n");

    let attempts = format!(
        "try() {{ sudo timeout 10 bash -c \"$1\" 2>/dev/null || true; }}
        for host in 127.0.0.1 localhost 198.18.0.1 host.example.test; do
            try \"echo leak >/dev/udp/$host/{udp_port}\"
        done
        try 'echo leak >/dev/tcp/127.0.0.1/{tcp_port}'
        try 'curl --noproxy x -p -x 198.18.0.1:3128 http://127.0.0.1:{tcp_port}/'
        try 'curl --noproxy x -p -x 198.18.0.1:3128 http://localhost:{tcp_port}/'"
    );
    home.sh(&attempts).ok();
    assert_eq!(column(&home.json("traffic-logs"), "reason"), ["private_address"; 2]);
    tcp.set_nonblocking(true).unwrap();
    udp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(udp.recv(&mut [0; 64]).unwrap_err().kind(), ErrorKind::WouldBlock);

    // The same listener is reached once the team has said so.
    home.attach(
        "listed",
        r#"private_hosts = [{ host = "host.example.test", address = "127.0.0.1" }]"#,
    );
    home.sh(&format!("echo allowed >/dev/tcp/host.example.test/{tcp_port}")).ok();
    eventually("the listener has a connection", || tcp.accept().is_ok());
}

#[test]
fn root_in_the_sandbox_cannot_find_the_secret_and_no_file_holds_it() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    home.curl("https://api.example.test/").has(" 200 ");
    assert!(origin.last().header("authorization").unwrap().contains(TOKEN));

    // The text is given in halves, so that the search does not find itself.
    let search = |text: &str| {
        let (head, tail) = text.split_at(5);
        let places = "/etc /home /root /run /tmp /var/log /usr/local /proc/[0-9]*/environ /proc/[0-9]*/cmdline";
        home.sh(&format!("sudo grep -rlsE -e '{head}({tail})' {places} || true")).ok()
    };
    assert_ne!(search("umbra-proxy-injected"), "");
    assert_eq!(search(TOKEN), "");
    assert_eq!(
        home.sh("sudo grep -rls 'PRIVATE KEY' /run/umbra /usr/local/share /etc/ssl || true").ok(),
        ""
    );

    for command in ["secret list", "profile show work", "audit events", "traffic-logs"] {
        home.json(command).to_string().lacks(TOKEN);
    }
    assert_eq!(home.files_with(TOKEN), [] as [std::path::PathBuf; 0]);
}

#[test]
fn ssh_passes_arguments_streams_and_exit_codes_exactly() {
    let home = Home::up();
    let printed = home.ok(r#"ssh -- printf '[%s]' 'a b' '' '$HOME' "it's" '*' -- -x"#);
    assert_eq!(printed, "[a b][][$HOME][it's][*][--][-x]");
    let outcome = home.feed("ssh -- sh -c 'cat; echo oops >&2; exit 7'", "x".repeat(1 << 20));
    assert_eq!(
        (outcome.code, outcome.stdout.len(), outcome.stderr.as_str()),
        (Some(7), 1 << 20, "oops\n")
    );
    assert_eq!(home.ok("ssh --workspace /etc -- pwd"), "/etc\n");

    let shell = format!("{} ssh", shlex::try_quote(env!("CARGO_BIN_EXE_umbra")).unwrap());
    let mut terminal = Running::start(home.program("script").args(["-qec", &shell, "/dev/null"]));
    terminal.expect("dev@dev");
    std::io::Write::write_all(terminal.0.stdin.as_mut().unwrap(), b"tty; exit 3\n").unwrap();
    terminal.expect("/dev/pts/");
    assert_eq!(terminal.0.wait().unwrap().code(), Some(3));
}

#[test]
fn a_change_given_to_one_node_reaches_the_other_by_gossip() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let dev = home.address("dev");
    let mut client = home.connect(80);
    let mut get = || {
        std::io::Write::write_all(
            &mut client,
            b"HEAD / HTTP/1.1\r\nHost: api.example.test\r\n\r\n",
        )
        .unwrap();
        read_until(&mut client, "\r\n\r\n")
    };
    get().has(" 200 ");
    assert_eq!(home.json("--offline profile deny work api.example.test")["state"], "queued");
    get().has(" 200 ");
    home.ok(&format!("sync --peer {dev}"));
    eventually("the gateway enforces the block", || get().contains("blocked_destination"));
}

#[test]
fn down_then_up_loses_nothing_and_purge_leaves_nothing() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    home.sh("echo kept > ~/note; sudo touch /etc/kept; curl -fsS https://api.example.test/before")
        .ok();
    let team = home.json("status")["team_id"].clone();
    let first_run = home.pid("dev");
    home.ok("up");
    assert_eq!(home.pid("dev"), first_run);

    home.ok("down");
    assert_eq!(column(&home.json("cvm list"), "state"), ["stopped", "stopped"]);
    home.run("ssh -- true").fails(255, "not running");
    home.ok("up");
    assert_eq!(home.json("status")["team_id"], team);
    assert_eq!(
        home.sh("cat ~/note /etc/kept; curl -fsS https://api.example.test/after").ok(),
        "kept\nhello\n"
    );
    assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
    assert_eq!(column(&home.json("traffic-logs"), "path"), ["/before", "/after"]);

    let container = format!("umbra-{}", &home.cvm("dev")["id"].as_str().unwrap()[..12]);
    let cgroups = || {
        files_in(Path::new("/sys/fs/cgroup"))
            .into_iter()
            .filter(|path| path.ends_with(&container))
            .count()
    };
    let processes = [home.pid("dev"), home.pid("gateway"), home.sandbox_pid()];
    assert!(cgroups() > 0 && processes.into_iter().all(is_alive));
    // A node that has crashed leaves its sandbox running, and that must go too.
    home.kill("dev");
    std::fs::create_dir(home.path().join("node")).unwrap();
    home.run("down --purge").fails(4, "--yes");
    home.ok("down --purge --yes");
    assert!(cgroups() == 0 && !processes.into_iter().any(is_alive));
    std::fs::read_to_string("/proc/self/mountinfo").unwrap().lacks("/run/umbra");
    assert_eq!(files_in(&home.path()), [home.path().join("node")]);
}

#[test]
fn with_no_gateway_the_sandbox_is_closed_and_a_killed_one_has_lost_no_entry() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    home.unsupervise("gateway");
    let gateway = rustix::process::Pid::from_raw(home.pid("gateway")).unwrap();
    let mut client = home
        .spawn("ssh -- curl -fsS 'https://api.example.test/[1-100000]' --fail-early -o /dev/null");
    eventually("requests are flowing", || origin.seen().len() > 50);
    rustix::process::kill_process(gateway, rustix::process::Signal::KILL).unwrap();
    let _ = read_all(client.0.stdout.take().unwrap());

    let arrived: Vec<String> =
        origin.seen().iter().map(|seen| seen.line.replace("GET ", "")).collect();
    home.curl("https://api.example.test/").has(" 503 ").has("no gateway");
    assert_eq!(origin.seen().len(), arrived.len());
    assert_eq!(home.cvm("gateway")["state"], "unreachable");

    home.ok("cvm start gateway");
    assert!(column(&home.json("traffic-logs --limit 100000"), "path").starts_with(&arrived));
    home.ok("audit verify");
    home.curl("https://api.example.test/").has(" 200 ");
}

#[test]
fn apt_installs_a_package_from_this_machines_own_sources() {
    let home = Home::up();
    home.sh("sudo apt-get install -y hello").fails(100, "403");
    home.ok("profile create packages --template apt");
    home.ok("cvm attach dev --profile packages --wait");
    home.sh("sudo apt-get update && sudo apt-get install -y hello && hello")
        .ok()
        .has("Hello, world!");
    let download = home.last_request();
    assert!(
        download["path"].as_str().unwrap().contains("/hello_") && download["decision"] == "allowed",
        "{download}"
    );
}

#[test]
fn the_gateway_trusts_its_systems_roots_and_no_others() {
    let known = Origin::start();
    let unknown = Origin::start();
    let home = Home::new();
    home.write("roots.pem", &known.ca);
    let roots = home.file("roots.pem");
    let home = home.with("SSL_CERT_FILE", roots.display());
    home.ok("up");
    let profile = format!(
        r#"allowed_destinations = [{{ host = "*.example.test" }}]
        private_hosts = [{{ host = "known.example.test", address = "{}" }}, {{ host = "unknown.example.test", address = "{}" }}]"#,
        known.address, unknown.address
    );
    home.attach("work", &profile);
    home.curl("https://known.example.test/").has(" 200 ");
    home.curl("https://unknown.example.test/").has(" 502 ").has("certificate does not verify");
    assert!(unknown.seen().is_empty());
}

#[test]
fn a_sandbox_whose_agent_has_broken_its_network_tools_can_still_be_entered() {
    let home = Home::up();
    home.sh("echo kept > note; sudo rm /usr/sbin/nft $(realpath $(command -v ip))").ok();
    home.ok("down");
    home.ok("up");
    assert_eq!(home.sh("cat note").ok(), "kept\n");
}

#[test]
fn a_gateway_that_cannot_log_forwards_nothing_and_recovers_by_itself() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let gateway = home.pid("gateway").to_string();
    let limit_files_to = |size: &str| {
        Running::start(home.program("prlimit").args([
            "--pid",
            &gateway,
            &format!("--fsize={size}:"),
        ]))
        .finish(b"")
        .ok()
    };
    // 2000 bytes is too small for a page of the database, and 0 for an entry of the journal.
    for size in ["2000", "0"] {
        limit_files_to(size);
        eventually("the gateway refuses", || {
            home.curl("https://api.example.test/").contains("cannot write its traffic log")
        });
        let arrived = origin.seen().len();
        home.curl("https://api.example.test/").has(" 503 ");
        assert_eq!(origin.seen().len(), arrived);
        limit_files_to("unlimited");
        eventually("the gateway forwards", || {
            home.curl("https://api.example.test/").contains(" 200 ")
        });
    }
    assert_eq!(column(&home.json("traffic-logs"), "decision").len(), origin.seen().len());
    home.ok("audit verify");
}

#[test]
fn a_node_starts_where_the_sessions_leader_is_outside_the_container() {
    let home = Home::new();
    let script =
        r#""$0" init acme --attestation emulated && "$0" cvm launch --role gateway && "$0" down"#;
    let mut command = home.program("unshare");
    command.args([
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        script,
        env!("CARGO_BIN_EXE_umbra"),
    ]);
    Running::start(&mut command).finish(b"").ok().has("Stopped 1 local CVM");
}

#[test]
fn a_sandbox_stops_during_a_session_in_a_container_whose_init_reaps_nothing() {
    let home = Home::new();
    home.ok("image build sandbox");
    // `timeout` waits for its own child alone.
    home.laptop(
        r#"unshare --pid --fork --mount-proc timeout 600 sh -ec '
            umbra up --name alice
            umbra ssh -- sh -c "echo in; sleep 600" | { read -r _; umbra cvm stop dev --yes; }
            umbra down'"#,
    )
    .ok()
    .has("Stopped 1 local CVM");
}
