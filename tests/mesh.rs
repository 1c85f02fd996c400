//! Teams that are spread over machines and networks, each machine a network namespace.

use std::io::Write;
use std::time::Instant;

use serde_json::json;

use crate::harness::network::{Machine, Node};
use crate::harness::origin::{Origin, whole};
use crate::harness::*;

const EVERYWHERE: &str = "--listen /ip4/0.0.0.0/tcp/4001";
const URL: &str = "https://api.example.test/";

fn found(machine: &Machine) -> Home {
    let admin = machine.home();
    admin.ok("init acme --name alice --attestation emulated");
    admin
}

fn wait_for_egress(home: &Home) {
    eventually("the sandbox reaches the origin", || {
        home.sh(&format!("curl -fsm 10 {URL}")).code == Some(0)
    });
}

#[test]
fn at_the_end_of_a_chain_a_device_syncs_queries_and_enters_through_two_relays() {
    let [laptop, near, middle, far] = [(); 4].map(|()| Machine::new());
    laptop.cable(&near, "one", "192.0.2");
    near.cable(&middle, "two", "198.51.100");
    middle.cable(&far, "three", "203.0.113");
    let admin = found(&laptop);
    let origin = middle.inside(Origin::start);
    let _near = Node::launch(&admin, &near, "near", EVERYWHERE);
    let mut gateway = Node::launch(&admin, &middle, "middle --role gateway", EVERYWHERE);
    let _far = Node::launch(&admin, &far, "dev", EVERYWHERE);
    laptop.sh("! ip route get 203.0.113.2 && ! ip route get 198.51.100.2");

    admin.attach("work", &format!("{ALLOW}\n{}", origin.listed_as(HOST)));
    let curl = format!("ssh --cvm dev -- curl -sSi {URL}");
    eventually("the far sandbox has egress", || admin.run(&curl).stdout.contains("hello"));
    let change = admin.json(&format!("profile deny work {HOST} --wait"));
    assert_eq!(
        (&change["enforcing"], &change["unreachable"]),
        (&json!(["dev", "middle", "near"]), &json!([]))
    );
    admin.ok(&curl).refused("blocked_destination");
    assert_eq!(admin.last_request()["gateway"], "middle");
    assert_eq!(admin.json("audit verify")["replicas"].as_array().unwrap().len(), 3);

    // A relay carries a stream for any member, and the far end alone says who may enter.
    let bob = admin.invite_into(laptop.home(), "bob");
    bob.run("ssh --cvm alice/dev -- true").fails(255, "shared");
    admin.ok("cvm share dev bob --wait");
    bob.ok("ssh --cvm alice/dev -- true");

    gateway.kill();
    admin
        .ok("profile deny work other.example.test --wait")
        .has("Enforced by: near")
        .has("Not reached: dev, middle");
}

#[test]
fn nodes_behind_nats_are_reached_by_relay_until_there_is_a_direct_way() {
    let switch = Machine::switch();
    let behind_nat = |host, net| {
        let router = switch.plug(host);
        let machine = Machine::new();
        router.cable(&machine, "inside", net);
        machine.sh(&format!("ip route add default via {net}.1"));
        router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward; nft 'table nat { chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }; }'");
        (router, machine)
    };
    let laptop = switch.plug(2);
    let server = switch.plug(3);
    let home = behind_nat(4, "198.51.100");
    let office = behind_nat(5, "203.0.113");
    let admin = found(&laptop);
    let origin = office.1.inside(Origin::start);
    let mut relay = Node::launch(&admin, &server, "relay", EVERYWHERE);
    let _gateway = Node::launch(&admin, &office.1, "gateway --role gateway", EVERYWHERE);
    let _dev = Node::launch(&admin, &home.1, "dev", EVERYWHERE);
    admin.attach("work", &format!("{ALLOW}\n{}", origin.listed_as(HOST)));
    let works = || admin.run(&format!("ssh --cvm dev -- curl -fsm 10 {URL}")).code == Some(0);
    eventually("a session and a request both cross the relay", works);

    let ask =
        format!(r"printf 'GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n' >&3; grep -am1 ' 200 ' <&3");
    admin.write("held", format!("exec 3<>/dev/tcp/{HOST}/80; {ask}; read; {ask}"));
    admin.ok("cp held dev:held");
    let mut held = admin.spawn("ssh --cvm dev -- bash held");
    held.expect("200");
    let mut edits = 0..;
    let mut links = || {
        // An edit makes the node review its links.
        admin.ok(&format!("profile deny work h{}.test --wait", edits.next().unwrap()));
        let metrics = admin.ok("metrics --cvm dev");
        let line = metrics.lines().find(|line| line.starts_with("umbra_links")).unwrap();
        line.rsplit_once(' ').unwrap().1.parse::<u8>().unwrap()
    };
    let before = links();

    home.0.sh("ip route add 203.0.113.0/24 via 192.0.2.5");
    eventually("the dev node has dialled the gateway itself", || {
        office.1.sh("ss -Htn state established sport = 4001").contains("192.0.2.4")
    });
    let since = Instant::now();
    eventually("both links are old enough", || since.elapsed().as_secs() > 17);
    assert_eq!(links(), before + 1, "the relayed link stays while it carries a connection");
    held.finish(b"\n").ok().has(" 200 ");
    eventually("the relayed link is closed", || links() == before);
    relay.kill();
    laptop.sh("ip route add 203.0.113.0/24 via 192.0.2.5");
    eventually("the gateway relays the session", works);
}

#[test]
fn edits_on_both_sides_of_a_partition_are_enforced_there_and_meet_afterwards() {
    let switch = Machine::switch();
    let [left, right] = [2, 3].map(|host| switch.plug(host));
    let alice = found(&left);
    let _west = Node::launch(&alice, &left, "west --role gateway", EVERYWHERE);
    let _east = Node::launch(&alice, &right, "east --role gateway", EVERYWHERE);
    let bob = alice.invite_into(right.home(), "bob --role admin");
    alice.ok("profile create work --wait");

    switch.sh("ip link set port3 master apart");
    for (home, edit, near, far) in [
        (&alice, "allow work a.example.test", "west", "east"),
        (&bob, "deny work b.example.test", "east", "west"),
    ] {
        let change = home.json(&format!("profile {edit} --wait"));
        assert_eq!((&change["enforcing"], &change["unreachable"]), (&json!([near]), &json!([far])));
    }
    alice.run("audit events").warns("east is unreachable").lacks("b.example.test");

    // Each device syncs only with the node on its own side, so the nodes must have exchanged the edits.
    switch.sh("ip link set port3 master lan");
    for (home, own) in [(&alice, 2), (&bob, 3)] {
        eventually("the node has both edits", || {
            home.ok(&format!("sync --peer /ip4/192.0.2.{own}/tcp/4001"));
            let profile = home.ok("--offline profile show work");
            profile.contains("a.example.test") && profile.contains("b.example.test")
        });
    }
    alice.ok("audit verify").has("east").has("west");
}

#[test]
fn any_one_node_may_be_lost_or_change_its_address() {
    let switch = Machine::switch();
    let [laptop, machines @ ..] = [2, 3, 4, 5].map(|host| switch.plug(host));
    let admin = found(&laptop);
    let origin = switch.serve(Origin::start);
    let mut first = Node::launch(&admin, &machines[0], "first --role gateway", EVERYWHERE);
    let mut dev = Node::launch(&admin, &machines[2], "dev", EVERYWHERE);
    admin.attach("work", &format!("{ALLOW}{INJECT}\n{}", origin.listed_as(HOST)));
    admin.set_token(&origin, TOKEN);
    let mut second = Node::launch(&admin, &machines[1], "second --role gateway", EVERYWHERE);
    eventually("the secret has been passed on", || {
        admin.json("secret list")[0]["missing_on"] == json!([])
    });

    for (name, node) in [("first", &mut first), ("second", &mut second), ("dev", &mut dev)] {
        node.kill();
        assert_eq!(
            admin.json(&format!("profile deny work {name}.example.test --wait"))["unreachable"],
            json!([name])
        );
        if name != "dev" {
            wait_for_egress(&admin);
            assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
            admin.run("traffic-logs").warns(&format!("{name} is unreachable")).has(HOST);
        }
        laptop.home().feed("join -", admin.ok(&format!("invite after-{name}"))).ok();
        node.start();
    }

    // A gateway that is unplugged does not close its connections.
    wait_for_egress(&admin);
    let port = if admin.last_request()["gateway"] == "first" { "port3" } else { "port4" };
    switch.sh(&format!("ip link set {port} nomaster"));
    wait_for_egress(&admin);
    switch.sh(&format!("ip link set {port} master lan"));

    second.kill();
    machines[0].sh("ip address flush dev eth0; ip address add 192.0.2.33/24 dev eth0");
    eventually("the team has the new address", || {
        admin.address("first").starts_with("/ip4/192.0.2.33/")
    });
    wait_for_egress(&admin);
    admin.ok("audit verify");
}

#[test]
fn a_node_is_reached_over_ipv6_by_name_and_by_websocket_behind_tls_on_port_443() {
    let machine = Machine::new();
    let admin = found(&machine);
    let _six = Node::launch(&admin, &machine, "six --role gateway", "--listen /ip6/::1/tcp/4001");
    let _named = Node::launch(
        &admin,
        &machine,
        "named --role gateway",
        "--listen /ip4/127.0.0.1/tcp/4002/ws --announce /dns4/localhost/tcp/4002/ws",
    );
    assert!(admin.address("named").starts_with("/dns4/localhost/tcp/4002/ws"));
    for address in ["/ip6/::1/tcp/4001", "/dns4/localhost/tcp/4002/ws"] {
        admin.ok(&format!("sync --peer {address}"));
    }

    // As a cloud's ingress would, this ends TLS and passes the WebSocket on.
    let ingress = machine.inside(|| {
        Origin::speaking(false, async |mut io, _| {
            let mut node = tokio::net::TcpStream::connect("127.0.0.1:4002").await.unwrap();
            let _ = tokio::io::copy_bidirectional(&mut io, &mut node).await;
        })
    });
    machine.sh(&format!("nft 'table nat {{ chain out {{ type nat hook output priority 0; tcp dport 443 redirect to {}; }}; }}'", ingress.address.port()));
    let sync = "sync --peer /dns4/localhost/tcp/443/tls/ws";
    admin.run(sync).fails(3, "certificate");
    admin.write("roots.pem", &ingress.ca);
    admin.with("SSL_CERT_FILE", "roots.pem").ok(sync);
}

#[test]
fn a_keystroke_and_a_change_overtake_a_download_on_a_slow_network() {
    const SIZE: usize = 200 << 20;
    let [here, there] = [(); 2].map(|()| Machine::new());
    here.cable(&there, "slow", "192.0.2");
    let admin = found(&here);
    let origin =
        there.inside(|| Origin::answering(false, |_| http::Response::new(whole(vec![0; SIZE]))));
    let _gateway = Node::launch(&admin, &there, "gateway --role gateway", EVERYWHERE);
    let _dev = Node::launch(&admin, &here, "dev", EVERYWHERE);
    admin.attach("work", &format!("{ALLOW}\n{}", origin.listed_as(HOST)));
    eventually("the sandbox has a gateway", || {
        admin.sh("curl -si https://other.example.test/").stdout.contains(" 403 ")
    });

    // At this rate the download outlasts the test, and yamux's window alone would hold minutes of it.
    there.sh("tc qdisc add dev slow root tbf rate 2mbit burst 16k latency 50ms");
    let mut download = admin.spawn(&format!(
        "ssh -- sh -c 'curl -s {URL} | {{ head -c 1M >/dev/null; echo flowing; cat >/dev/null; }}'"
    ));
    download.expect("flowing");
    let mut echo = admin.spawn("ssh -- cat");
    echo.0.stdin.as_mut().unwrap().write_all(b"key").unwrap();
    echo.expect("key");
    admin.curl("https://other.example.test/").refused("destination_not_allowed");
    assert_eq!(admin.json("profile deny work other.example.test --wait")["unreachable"], json!([]));
    admin.curl("https://other.example.test/").refused("blocked_destination");
    assert!(!download.has_ended());
}
