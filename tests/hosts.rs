//! A team whose CVMs are on a shared server, and whose laptops run only the command line.

use serde_json::json;
use umbra_ledger::act::{CvmRole, Launch};
use umbra_ledger::{Purpose, SigningKey, Ticket};

use crate::harness::network::Machine;
use crate::harness::origin::Origin;
use crate::harness::*;

const ADDRESS: &str = "/ip4/192.0.2.3/tcp/4000";

fn run_host(server: &Home) -> Running {
    server.daemon("host run --ticket-file ticket")
}

fn cvm_homes(server: &Home) -> Vec<std::path::PathBuf> {
    server.config().home.local_cvms()
}

fn running(server: &Home) -> usize {
    cvm_homes(server)
        .iter()
        .filter_map(|home| umbra_store::NodeFolder::in_home(home).running())
        .count()
}

#[test]
fn a_host_runs_what_is_signed_across_its_restarts_and_while_the_author_is_away() {
    let switch = Machine::switch();
    let [laptop, machine, other] = [2, 3, 4].map(|host| switch.plug(host));
    let alice = laptop.home();
    let server = machine.home();
    let bob = other.home();
    let origin = machine.inside(Origin::start);
    alice.ok("init acme --name alice --attestation emulated");
    server.write("ticket", alice.ok(&format!("host add build --address {ADDRESS}")));
    alice.ok("team set default-host build");
    assert_eq!(alice.json("host list")[0]["state"], "unreachable");
    let host = run_host(&server);
    alice.ok("cvm launch --role gateway");
    alice.write("work.toml", format!("{ALLOW}\n{}", origin.listed_as(HOST)));
    alice.ok("profile create confidential-name --policy-file work.toml");
    alice.ok("profile members add confidential-name --everyone");

    bob.feed("join -", alice.ok("invite bob")).ok();
    bob.ok("cvm launch --profile confidential-name");
    bob.curl("https://api.example.test/").has("hello");
    bob.sh("echo kept >file").ok();
    assert_eq!(bob.ok("run --on build -- echo once"), "once\n");
    assert_eq!((running(&server), cvm_homes(&server).len(), cvm_homes(&bob).len()), (2, 2, 0));
    assert_eq!(bob.address("dev").split("/p2p").next(), Some("/ip4/192.0.2.3/tcp/4002"));
    // An emulated host can read its nodes' files, but the records that it is sent name no profile.
    let outside_cvms = |text| {
        server
            .files_with(text)
            .into_iter()
            .filter(|it| !it.iter().any(|part| part == "cvms"))
            .count()
    };
    assert_eq!(
        (outside_cvms("confidential-name"), outside_cvms(HOST), outside_cvms("bob")),
        (0, 0, 1)
    );

    alice.ok("image trust next");
    bob.ok("cvm update dev --image next");
    assert_eq!(bob.json("cvm verify dev")["image"], "next");
    bob.ok("cvm stop dev");
    assert_eq!(running(&server), 1);
    bob.ok("cvm start dev");

    // The whole server goes down and comes back, with no laptop on the network.
    drop(host);
    server.ok("down");
    switch.sh("ip link set port2 down; ip link set port4 down");
    let host = run_host(&server);
    eventually("its CVMs are back", || running(&server) == 2);
    switch.sh("ip link set port2 up; ip link set port4 up");
    eventually("the sandbox is back", || bob.sh("cat file").stdout == "kept\n");

    drop(host);
    bob.run("cvm launch later").fails(3, "it starts when the host is back");
    bob.run("cvm terminate dev --yes").warns("a node tells it when it is back");
    switch.sh("ip link set port4 down");
    let _host = run_host(&server);
    eventually("the gateway has told the host", || {
        let all = alice.json("cvm list");
        (column(&all, "name"), column(&all, "state"), cvm_homes(&server).len())
            == (vec!["gateway".into(), "later".into()], vec!["running".into(); 2], 2)
    });
    alice.run("host remove build").fails(1, "terminate them first");
    alice.ok("member remove bob --yes");
    eventually("his CVM has been stopped", || running(&server) == 1);
}

#[test]
fn a_host_starts_nothing_that_lacks_signatures_and_its_ticket_admits_nobody() {
    let machine = Machine::new();
    let alice = machine.home();
    let server = machine.home();
    let address = "/ip4/127.0.0.1/tcp/4000";
    alice.ok("init acme --name alice --attestation emulated");
    alice.run("host add build --address build:4000").fails(4, "such as /ip4/");
    let ticket = alice.ok(&format!("host add build --address {address}"));
    server.write("ticket", &ticket);
    let _host = run_host(&server);
    alice.ok("cvm launch --role gateway --on build");
    let bob = alice.invite_into(machine.home(), "bob");

    assert_eq!(bob.json("cvm launch rogue --role gateway --on build")["state"], "proposed");
    assert_eq!(bob.json("host list")[0]["cvms"], json!(["alice/gateway"]));
    assert_eq!(cvm_homes(&server).len(), 1);
    alice.ok(&format!(
        "proposal approve {}",
        alice.json("proposal list")[0]["id"].as_str().unwrap()
    ));
    eventually("once approved, it runs", || alice.cvm("rogue")["state"] == "running");

    // With its own key the host can pose as no member, and as the node of no CVM.
    let mut forged: umbra_ledger::Ticket = ticket.parse().unwrap();
    let unused: umbra_ledger::Ticket =
        alice.ok("cvm launch edge --role gateway --provider manual").parse().unwrap();
    (forged.purpose, forged.peers) = (unused.purpose, unused.peers);
    let impostor = machine.home();
    let _node = impostor.node(forged.encode(), "");
    impostor.logged("its key is not one that the team knows");
    forged.purpose = umbra_ledger::Purpose::Bot;
    machine
        .home()
        .with("UMBRA_TOKEN", &*forged.encode())
        .run("profile list")
        .fails(2, "not one that the team knows");

    let stranger = machine.home();
    stranger.ok("init other --attestation emulated");
    stranger.ok(&format!("host add taken --address {address}"));
    stranger.run("cvm launch --role gateway --on taken").fails(2, "not one that the team knows");
    assert_eq!(cvm_homes(&server).len(), 2);
}

#[test]
fn a_device_that_slept_through_a_roll_finds_the_new_gateway_through_the_host() {
    let machine = Machine::new();
    let alice = machine.home();
    let server = machine.home();
    let bob = machine.home();
    let _host = alice.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    alice.ok("cvm launch --role gateway --on build");
    bob.feed("join -", alice.ok("invite bob")).ok();
    alice.ok("image roll next --yes");
    assert_eq!(running(&server), 1);
    assert_eq!(column(&bob.json("cvm list"), "name"), ["gateway--next"]);
}

#[test]
fn one_admin_can_neither_collect_a_members_secret_nor_delete_their_disk() {
    let machine = Machine::new();
    let [alice, server, bob, laptop] = [(); 4].map(|()| machine.home());
    let _host = alice.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    alice.ok("team set default-host build");
    alice.ok("cvm launch --role gateway");
    bob.feed("join -", alice.ok("invite bob")).ok();
    let set_secret =
        || bob.feed("secret set token --host a.test", TOKEN).warns("on the host build");
    set_secret();

    alice.ok("cvm launch own --role gateway --provider local");
    let _node = laptop.node(launch_as_if_hosted(&alice, "posing"), "");
    eventually("it has enrolled", || alice.cvm("posing")["state"] == "running");
    alice.ok("cvm launch second --role gateway");
    let missing = || bob.json("secret list")[0]["missing_on"].clone();
    eventually("the host's own gateway has it", || missing() == json!(["own", "posing"]));
    set_secret();
    assert_eq!(missing(), json!(["own", "posing"]));
    bob.ok("secret reseal").has("own on a device of the member alice");
    eventually("the accepted place has it", || missing() == json!(["posing"]));

    bob.ok("cvm launch");
    bob.sh("echo kept >file").ok();
    alice.run("cvm terminate bob/dev --yes").warns("Its disk stays for 7 days");
    assert_eq!(running(&server), 2);
    bob.ok("status").has("`umbra cvm start dev` brings it back");
    bob.ok("cvm start dev");
    assert_eq!(bob.sh("cat file").ok(), "kept\n");
    let before = cvm_homes(&server).len();
    bob.ok("cvm terminate dev --yes");
    eventually("the disk is gone", || cvm_homes(&server).len() == before - 1);
}

/// Signs the launch of a gateway on the team's host, but seals a wrong boot key to the host. Returns
/// the real ticket, so that the node can run elsewhere.
fn launch_as_if_hosted(admin: &Home, name: &str) -> String {
    let client = admin.client();
    let team = client.team();
    let key = SigningKey::generate();
    let image = team.images.keys().next().unwrap().clone();
    let launch = Launch {
        name: name.parse().unwrap(),
        role: CvmRole::Gateway,
        image: image.clone(),
        provider: "host".parse().unwrap(),
        size: Default::default(),
        profiles: Default::default(),
        ticket: key.public(),
        expires: None,
        placement: team
            .hosts
            .values()
            .next()
            .unwrap()
            .place(&team.id, &SigningKey::generate())
            .ok(),
        disk_keys: Vec::new(),
    };
    client.queue(launch).unwrap();
    admin.ok("sync");
    let cvm = client.cvm(name).unwrap().id;
    let purpose = Purpose::Boot {
        cvm,
        role: CvmRole::Gateway,
        image,
        attestation: team.attestation,
        pccs: None,
        pccs_ca: None,
    };
    let peers =
        team.live_cvms().filter_map(|it| it.node()).flat_map(|it| it.addresses.clone()).collect();
    Ticket { team: team.id, purpose, key, peers, side: Vec::new() }.encode().to_string()
}
