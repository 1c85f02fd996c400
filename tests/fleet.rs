//! The life of CVMs: unlocking, idling, expiring, and rolling to a new image.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::harness::origin::Origin;
use crate::harness::*;

#[test]
fn a_roll_waits_for_each_setter_and_owner_and_fails_no_request() {
    let origin = Origin::start();
    let alice = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    alice.set_token(&origin, TOKEN);
    alice.sh("echo kept >file").ok();
    alice.ok("profile members add work --everyone");
    let bob = alice.invite("bob");
    bob.set_token(&origin, "bob's own value");
    bob.ok("cvm launch --profile work");
    // The load mixes new and kept-alive connections, in both HTTP versions, until `/tmp/enough` exists.
    let load = r#"echo started; until [ -e /tmp/enough ]; do for version in --http1.1 --http2; do
        curl -fsS --fail-early $version -o /dev/null "https://api.example.test/[1-20]" || exit; done; done"#;
    let mut load = bob.spawn(&format!("ssh -- sh -c '{load}'"));
    load.expect("started");

    bob.run("image roll next --yes").fails(2, "only an admin");
    alice.run("image roll next").fails(4, "secrets carried over: gateway");
    alice.run("image roll next --yes").fails(3, "bob must consent to the new image");
    assert_eq!(alice.cvm("gateway")["state"], "running");
    bob.ok("secret reseal");
    alice.run("image roll next --yes").fails(3, "bob/dev must be moved by their owners");
    bob.sh("touch /tmp/enough").ok();
    load.finish(b"").ok();
    assert_eq!(bob.last_request()["gateway"], "gateway--next");
    assert!(
        origin.seen().iter().all(|it| it.header("authorization") == Some("Bearer bob's own value"))
    );

    bob.ok("cvm update dev --image next");
    alice.ok("image roll next --yes").has("trusts no other");
    assert_eq!(column(&alice.json("cvm list"), "image"), ["next"; 3]);
    assert_eq!(column(&alice.json("image list"), "trusted"), ["true", "false"]);
    alice.ok("up");
    assert_eq!(alice.json("cvm list").as_array().unwrap().len(), 3);
    alice.sh("cat file").ok().has("kept");
    alice.curl("https://api.example.test/").has(" 200 ");
    assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
    assert_eq!(alice.ok("run -- echo on the new image"), "on the new image\n");
}

#[test]
fn under_a_threshold_a_roll_proposes_each_step_once() {
    let alice = Home::founded();
    let bob = alice.invite("bob --role admin");
    alice.ok("team threshold 2");
    for step in ["trust image next", "launch gateway CVM gateway--next"] {
        for _ in 0..2 {
            alice.run("image roll next --yes").fails(3, &format!("the proposal to {step} needs"));
        }
        let [id] = &column(&bob.json("proposal list"), "id")[..] else {
            panic!("not one proposal")
        };
        bob.ok(&format!("proposal approve {id} --yes"));
    }

    alice.run("image roll next --yes").warns("umbra sync --peer");

    bob.ok(&format!("sync --peer {}", alice.address("gateway--next")));
    assert_eq!(column(&bob.json("cvm list"), "name"), ["gateway--next"]);
}

#[test]
fn a_cvm_stops_once_it_has_no_session_and_sends_nothing() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    let mut session = home.spawn("ssh -- sh -c 'echo open; read line'");
    session.expect("open");
    // A CVM that is never used stops first, which shows that the idle time has passed.
    let outlast = |name: &str| {
        home.ok(&format!("cvm launch {name}"));
        home.ok("team set idle-stop 4s");
        eventually("the unused one stops", || home.cvm(name)["state"] == "stopped");
        assert_eq!(home.cvm("dev")["state"], "running");
    };
    outlast("first");
    let busy =
        "for _ in $(seq 300); do curl -fs https://api.example.test/ || break; sleep 0.2; done";
    home.ok(&format!(
        "ssh --cvm dev -- setsid -f sh -c 'exec >/dev/null 2>&1 </dev/null; echo $$ >pid; {busy}'"
    ));
    session.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    session.finish(b"").ok();
    outlast("second");

    home.ok("ssh --cvm dev -- sh -c 'kill $(cat pid)'");
    eventually("it stops", || home.cvm("dev")["state"] == "stopped");
    assert!(
        column(&home.json("audit events --action cvm.idle"), "target")
            .contains(&"alice/dev".into())
    );
    home.ok("team set idle-stop none");
    home.ok("cvm start dev");
    home.ok("ssh --cvm dev -- test -e pid");
}

#[test]
fn a_disk_key_goes_only_from_a_key_holder_to_the_cvm_running_its_image_and_opens_no_other_disk() {
    let alice = Home::founded();
    let guest = Home::new();
    let bob = alice.invite("bob");
    let ticket = bob.ok("cvm launch --provider manual");
    let boot = |ticket: &str, header: &[u8]| {
        guest.write("ticket", ticket);
        guest.write("disk", [header, &[0; 8192]].concat());
        let node = guest.daemon("node unlock --ticket-file ticket --listen 127.0.0.1:0 --disk disk --mount . --key-file key");
        (node, format!("--address /ip4/127.0.0.1/tcp/{}", guest.logged("listening on 127.0.0.1:")))
    };
    // "not a block device" shows that the key was accepted. Only a real guest could go further.
    let (_node, address) = boot(&ticket, b"");
    bob.run(&format!("cvm start dev {address}")).fails(2, "not a block device");
    alice.run(&format!("cvm start bob/dev {address}")).fails(2, "does not hold its disk key");

    let (_node, address) = boot(&ticket, b"umbra-disk-1\nanother CVM's");
    bob.run(&format!("cvm start dev {address}")).fails(2, "the host has swapped the disk");
    let (_node, other) = boot(&bob.ok("cvm launch other --provider manual"), b"");
    bob.run(&format!("cvm start dev {other}")).fails(2, "another CVM");
    alice.ok("image trust next");
    bob.ok("cvm update dev --image next");
    bob.run(&format!("cvm start dev {address}")).fails(2, "image next");
    assert!(!guest.file("key").exists());
}

#[test]
fn a_providers_settings_are_checked_kept_private_and_needed_before_anything_is_signed() {
    let home = Home::founded();
    home.ok("image trust cvm-0123456789abcdef");
    let before = home.json("status")["heads"].clone();
    home.run("cvm launch --provider gcp").fails(1, "only the CVMs of a TDX team");
    home.run("provider configure gcp project=acme").fails(1, "umbra provider configure gcp");
    home.run("cvm launch --provider dstack").fails(1, "not a dstack app");
    home.run("provider configure gcp projekt=acme").fails(1, "the nearest is project");
    home.run("provider configure qemu address=4100").fails(1, "give an address such as");
    assert_eq!(home.json("status")["heads"], before);

    home.feed("provider configure dstack ENDPOINT=http://127.0.0.1:1 os_image=os address=localhost token=-", "hunter2\r\n")
        .ok()
        .has("(set)")
        .lacks("hunter2");
    let [file] = &home.files_with("\"hunter2\"")[..] else { panic!("not in one file") };
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    home.ok("provider configure dstack endpoint= os-image= address= token=");
    assert_eq!(home.json("provider list"), json!([]));
    home.ok("down --purge --yes");
    assert_eq!(files_in(&home.path()), [] as [std::path::PathBuf; 0]);
}

#[test]
fn a_tdx_team_trusts_a_build_by_its_provenance_on_platforms_that_carry_over_to_the_next() {
    use sha2::{Digest, Sha256};
    let home = Home::new();
    let hex = |digit: char| digit.to_string().repeat(96);
    home.ok("init acme --name alice");
    let release = |id: &str, rtmr1| {
        let roles = json!({"dev": [{"rtmr1": hex(rtmr1), "rtmr2": hex('2')}]});
        let file =
            json!({"version": 1, "image": id, "expected": {"firmware": hex('f'), "roles": roles}})
                .to_string();
        home.write("measurements.json", &file);
        json!({"subject": [{"name": "measurements.json", "digest": {"sha256": data_encoding::HEXLOWER.encode(&Sha256::digest(file))}}]}).to_string()
    };
    let trust =
        |options: &str| home.run(&format!("--offline image trust measurements.json {options}"));
    let platform = |rtmr0| format!("--platform {}:{}", hex('f'), hex(rtmr0));
    let provenance = release("one", '1');
    trust(&platform('a')).fails(2, "is not beside it");
    home.write("provenance.intoto.json", provenance);
    trust("").fails(1, "umbra image probe");
    trust(&platform('a')).ok();
    trust(&platform('b')).ok();
    let provenance = release("one", '3');
    trust("").fails(2, "about other measurements");
    home.write("provenance.intoto.json", provenance);
    trust("").fails(1, "trusted with other measurements");
    home.write("provenance.intoto.json", release("two", '3'));
    trust("").ok();

    let team = || home.client().team();
    let boot = |rtmr0| json!({"mrtd": hex('f'), "rtmr0": hex(rtmr0), "rtmr1": hex('3'), "rtmr2": hex('2')});
    assert_eq!(
        json!(team().trusted(&"two".parse().unwrap())),
        json!({"registers": {"dev": [boot('a'), boot('b')]}})
    );
    trust(&format!("--only {}", platform('b'))).ok();
    assert_eq!(
        json!(team().trusted(&"two".parse().unwrap())),
        json!({"registers": {"dev": [boot('b')]}})
    );
}
