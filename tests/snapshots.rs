//! Going back: snapshots, and the rescue of a sandbox that an agent has broken.

use crate::harness::network::Machine;
use crate::harness::*;

/// Changes the image's files in each way, and starts a container that restarts by itself.
const SETUP: &str = r#"echo kept >file; sudo rm /usr/bin/wget; sudo rm -r /usr/share/vim /etc/apt || true; sudo mkdir /etc/apt
    mkdir root; cp /usr/bin/catatonit root; tar c -C root . | docker import - idle
    docker run -d --restart always --name idle idle /catatonit -P; docker volume create data"#;
const CHECK: &str = r#"grep -qx kept file; test ! -e /usr/bin/wget -a ! -e later; test -z "$(ls /etc/apt)"; sudo true
    until pgrep -f '^/catatonit -P' >/dev/null; do sleep 0.1; done; docker volume inspect data >/dev/null"#;

/// Takes a snapshot during a session, restores it, and starts another CVM from it.
pub(crate) fn goes_back_and_forks(home: &Home) {
    home.sh(SETUP).ok();
    let mut session = home.spawn("ssh -- sh -c 'echo ready; cat'");
    session.expect("ready");
    let first = home.json("cvm snapshot dev first");
    home.sh("touch later; docker volume rm data").ok();
    let second = home.json("cvm snapshot dev second");
    assert!(
        second["copied"].as_u64() < first["copied"].as_u64().map(|it| it / 2),
        "{first} {second}"
    );
    session.finish(b"still there").ok().has("still there");

    home.sh("echo changed >file").ok();
    assert_eq!(home.json("cvm restore dev first")["kept"], "before-restore-1");
    home.sh(CHECK).ok();
    home.ok("cvm launch copy --from dev");
    home.feed("ssh --cvm copy -- bash -eu", CHECK).ok();
    home.ok("cvm terminate copy --yes");
    home.ok("cvm restore dev before-restore-1");
    assert_eq!(home.sh("cat file").ok(), "changed\n");
}

/// Breaks the sandbox so that it runs no command, and then so that it does not even start.
pub(crate) fn is_rescued(home: &Home) {
    home.ok("cvm snapshot dev whole");
    home.sh("echo exit >.bashrc; echo work >file").ok();
    home.run("doctor").fails(1, "").stdout.has("--rescue");
    home.ok("ssh --rescue -- sh -ec 'grep work file; : >.bashrc; ! curl -sm 5 http://umbra.internal/why'");
    home.ok("doctor");

    home.sh("sudo rm -rf /etc /usr/bin/catatonit").ok();
    home.ok("cvm stop dev");
    home.run("cvm start dev").fails(1, "cannot start");
    home.run("doctor").fails(1, "").stdout.has("--rescue");
    assert_eq!(home.ok("ssh --rescue -- sudo cat /sandbox/home/dev/file"), "work\n");
    home.ok("cvm restore dev whole");
    home.ok("doctor");
}

#[test]
fn a_snapshot_has_all_of_a_sandboxs_files_and_is_its_owners_alone() {
    let home = Home::up();
    goes_back_and_forks(&home);
    home.ok("cvm snapshot dev second --delete");
    let names = ["first", "before-restore-1", "last-fork", "before-restore-2"];
    assert_eq!(column(&home.json("cvm snapshots dev"), "name"), names);
    home.run("cvm snapshot dev first").fails(1, "is taken");
    home.run("cvm restore dev second").fails(1, "no snapshot called second");
    home.run("cvm launch copy --from dev:second").fails(1, "no snapshot called second");
    assert_eq!(column(&home.json("cvm list"), "name"), ["gateway", "dev"]);
    home.ok("audit events --action snapshot").has("snapshot.restore").has("snapshot.export");

    // The node refuses an admin with whom the CVM is shared, whatever their client checks.
    let bob = home.invite("bob --role admin");
    home.ok("cvm share dev bob --wait");
    bob.ok("ssh --cvm alice/dev -- true");
    bob.run("ssh --cvm alice/dev --rescue -- true").fails(255, "only the owner");
    bob.run("cvm launch --from alice/dev").fails(2, "only its owner");
    let client = bob.client();
    let cvm = client.cvm("alice/dev").unwrap();
    let list =
        umbra_client::cvm::snapshot::apply(&client, &cvm, umbra_mesh::wire::SnapshotAction::List);
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(list)
        .unwrap_err()
        .to_string()
        .has("only the owner");
}

#[test]
fn doctor_notices_a_broken_sandbox_and_its_owner_still_gets_in() {
    is_rescued(&Home::up());
}

#[test]
fn snapshots_count_against_the_disk_and_travel_between_machines() {
    let switch = Machine::switch();
    let [laptop, machine] = [2, 3].map(|host| switch.plug(host));
    let (home, server) = (laptop.home(), machine.home());
    let _host = home.found_with_host(&server, "/ip4/192.0.2.3/tcp/4000");
    home.ok("cvm launch --role gateway --on build");
    home.ok("cvm launch --on build --disk 128M");
    let sum = home.sh("head -c 40M /dev/urandom >a; cksum a").ok();
    home.ok("cvm snapshot dev a");
    home.sh("head -c 40M /dev/urandom >b").fails(1, "No space left");
    home.run("cvm snapshot dev b").fails(1, "has no room");
    home.ok("cvm launch here --provider local --from dev:a");
    assert_eq!(home.ok("ssh --cvm here -- cksum a"), sum);
    home.ok("cvm snapshot dev a --delete");
    home.ok("ssh --cvm dev -- sh -c 'head -c 40M /dev/urandom >b'");
}
