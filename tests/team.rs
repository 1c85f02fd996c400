//! Joining a team, what each role may do, and leaving it.

use std::os::unix::fs::PermissionsExt;

use crate::harness::network::in_private_network;
use crate::harness::origin::Origin;
use crate::harness::*;

#[test]
fn a_ticket_works_once_even_wrapped_and_otherwise_says_why_not() {
    let alice = Home::founded();
    let ticket = alice.ok("invite bob");
    let mistyped = ticket.replacen(&ticket[40..44], "7777", 1);
    Home::new().run(&format!("join {mistyped}")).fails(1, "mistyped");
    Home::new().feed("join -", alice.ok("invite late --expires 0s")).fails(2, "expired");

    let revoked = alice.ok("invite carol --role admin");
    assert_eq!(column(&alice.json("invite list"), "state"), ["expired", "open", "open"]);
    alice.ok("invite revoke carol");
    Home::new().feed("join -", revoked).fails(2, "revoked");
    assert_eq!(column(&alice.json("invite list"), "name"), ["late", "bob"]);
    alice.run("invite LIST").fails(1, "choose another name");

    let wrapped: Vec<_> = ticket.as_bytes().chunks(60).map(String::from_utf8_lossy).collect();
    let bob = Home::new();
    bob.feed("join -", wrapped.join("\r\n  ")).ok().has("as bob, developer").has("emulated");
    let thief = Home::new();
    thief.feed("join -", &ticket).fails(2, "used already");
    thief.run("status").fails(1, "no team");
    alice.run("invite revoke bob").fails(1, "has joined already");

    let laptop = bob.invite("--device");
    assert_eq!(laptop.json("status")["member"], "bob");
    assert_eq!(column(&alice.json("member list"), "devices"), ["1", "2"]);
    let devices = bob.json("device list");
    bob.ok(&format!("device remove {} --yes", devices[2]["id"].as_str().unwrap()));
    laptop.run("profile list").fails(2, "removed");
    bob.ok("profile list");

    for path in files_in(&bob.path()).into_iter().chain(files_in(&alice.path())).chain([bob.path()])
    {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
}

#[test]
fn a_ticket_redeemed_on_both_sides_of_a_partition_waits_for_its_issuer() {
    in_private_network(|| {
        let alice = Home::founded();
        alice.ok("cvm launch second --role gateway");
        let ticket = alice.ok("invite bob --wait");
        let bob = Home::new();
        let thief = Home::new();
        for (side, newcomer) in [&bob, &thief].into_iter().enumerate() {
            alice.ok("down");
            // The node is started directly, so that Alice's device carries no record between the two
            // sides.
            let ticket_of = |path: &std::path::PathBuf| path.ends_with("ticket");
            let node_home = files_in(&alice.path())
                .into_iter()
                .filter(ticket_of)
                .nth(side)
                .unwrap()
                .with_file_name("");
            let host = Home::new().with("UMBRA_HOME", node_home.display());
            let _node = host.node(std::fs::read(node_home.join("ticket")).unwrap(), "");
            newcomer.feed("join -", &ticket).ok();
        }
        alice.ok("up");
        eventually("both uses are known", || {
            column(&alice.json("device list"), "state") == ["active", "waiting", "waiting"]
        });
        bob.run("status").fails(2, "redeemed twice");

        let own = bob.json("--offline device list");
        let own = own.as_array().unwrap().iter().find(|device| device["current"] == true).unwrap();
        alice.ok(&format!("device choose {} --wait", own["id"].as_str().unwrap()));
        assert_eq!(bob.json("status")["member"], "bob");
        thief.run("status").fails(2, "removed");
    });
}

#[test]
fn one_home_holds_several_teams() {
    let home = Home::new();
    home.ok("init first --attestation emulated");
    home.ok("profile create work");
    home.ok("profile allow work a.test");
    home.ok("init second --from first");
    home.ok("profile create other");
    assert_eq!(column(&home.json("team list"), "current"), ["false", "true"]);
    assert_eq!(column(&home.json("profile list"), "name"), ["other", "work"]);
    assert_eq!(home.json("--team first profile show work"), home.json("profile show work"));
    home.ok("team use first");
    assert_eq!(column(&home.json("profile list"), "name"), ["work"]);
    home.run("init first").fails(1, "already");
}

#[test]
fn each_member_gets_their_own_secret_and_an_admin_can_neither_enter_nor_steer_it() {
    let origin = Origin::start();
    let spy = Origin::start();
    let alice = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    let bob = alice.invite("bob");
    bob.run("cvm launch --profile work").fails(2, "may not attach");
    alice.ok("profile members add work bob");
    bob.ok("cvm launch --profile work");
    alice.set_token(&origin, "of-alice");
    bob.curl("https://api.example.test/")
        .refused("secret_injection_unfulfilled")
        .has("bob must run");
    bob.set_token(&origin, "of-bob");
    for (member, token) in [(&alice, "Bearer of-alice"), (&bob, "Bearer of-bob")] {
        member.curl("https://api.example.test/").has(" 200 ");
        assert_eq!(origin.last().header("authorization"), Some(token));
    }
    assert_eq!(column(&bob.json("traffic-logs"), "owner"), ["bob", "bob"]);
    assert_eq!(column(&alice.json("traffic-logs"), "owner"), ["bob", "alice", "bob"]);
    bob.run("traffic-logs --cvm alice/dev").fails(2, "their own CVMs");

    alice.run("ssh --cvm bob/dev -- true").fails(255, "only its owner");
    alice.run("cvm share bob/dev alice").fails(2, "only its owner");
    bob.ok("cvm share dev alice --wait");
    alice.ok("ssh --cvm bob/dev -- true");

    let steer = |rules: String, listed: String, url: &str| {
        alice.write("steer.toml", format!("{rules}\n{listed}"));
        alice.ok("profile configure work --policy-file steer.toml --wait");
        bob.curl(url)
    };
    let rules = [ALLOW, INJECT].concat();
    let other_host = steer(
        rules.replace(HOST, "spy.example.test"),
        spy.listed_as("spy.example.test"),
        "https://spy.example.test/",
    );
    other_host.refused("secret_injection_unfulfilled").has("not set for this host");
    let other_header = steer(
        rules.replace("authorization", "x-echo"),
        origin.listed_as(HOST),
        "https://api.example.test/",
    );
    other_header.refused("secret_injection_unfulfilled").has("not set for that header");
    steer(rules, spy.listed_as(HOST), "https://api.example.test/")
        .has(" 502 ")
        .has("does not verify");
    assert!(spy.seen().is_empty());
}

#[test]
fn removing_a_member_closes_their_sessions_and_voids_what_they_backdate() {
    let alice = Home::founded();
    alice.ok("profile create work");
    let bob = alice.invite("bob --role admin");
    bob.ok("cvm launch");
    let unused = bob.ok("invite friend");
    let mut session = bob.spawn("ssh -- sh -c 'echo inside; sleep 600'");
    let node = bob.pid("dev");
    session.expect("inside");

    alice.run("member remove bob --yes").fails(0, "shut down the machine of bob/dev");
    eventually("the session and its node have ended", || session.has_ended() && !is_alive(node));
    bob.run("sync").fails(2, "removed");
    Home::new().feed("join -", unused).fails(2, "void");

    // Bob has not received his removal, so what he signs now is concurrent with it.
    bob.ok("--offline profile allow work backdated.test");
    bob.ok("--offline profile deny work blocked.test");
    bob.sync_by_file_to(&alice);
    alice.ok("profile show work").lacks("backdated.test").has("blocked.test");
}

#[test]
fn auditors_read_bots_need_no_setup_and_quotas_hold() {
    let alice = Home::founded();
    let auditor = alice.invite("audrey --role auditor");
    auditor.ok("audit events").has("invite audrey as auditor");
    auditor.run("cvm launch --provider manual").fails(2, "auditor");
    auditor.feed("secret set token --host a.test", "value").fails(2, "auditor");

    let bot = Home::new().with("UMBRA_TOKEN", alice.ok("member add-bot ci").trim());
    assert_eq!(bot.json("status")["member"], "ci");
    bot.run("init mine").fails(1, "cannot found a team");
    alice.ok("quota set ci 1");
    bot.ok("cvm launch --provider manual");
    bot.run("cvm launch --provider manual").fails(2, "quota");
    assert_eq!(bot.json("quota set ci 5")["state"], "proposed");
    alice.ok("member remove ci --yes");
    bot.run("status").fails(2, "removed");
}

#[test]
fn a_node_and_a_device_that_were_away_catch_up_past_changes_of_admins_and_images() {
    in_private_network(|| {
        let alice = Home::founded();
        let bob = alice.invite("bob");
        bob.ok("cvm launch");
        let gateway = alice.address("gateway");
        let dev = bob.cvm("dev")["id"].clone();
        bob.ok("down");

        let carol = alice.invite("carol --role admin");
        carol.ok("image trust next");
        let ticket = carol.ok("cvm launch new --role gateway --image next --provider manual");
        carol.ok("member remove alice --yes");
        carol.ok("profile create later");
        // The new gateway syncs the whole ledger, and then takes over the old one's address.
        let host = Home::new();
        let first_boot = host.node(&ticket, "");
        eventually("the new gateway runs", || carol.cvm("new")["state"] == "running");
        carol.ok("cvm terminate gateway --yes --wait");
        alice.ok("down");
        drop(first_boot);
        let listen = gateway.split("/p2p/").next().unwrap();
        let _second_boot = host.node(&ticket, &format!("--listen {listen}"));

        eventually("the device has caught up", || bob.run("profile list").stdout.contains("later"));
        bob.ok("up");
        assert_eq!(bob.cvm("dev")["id"], dev);
        bob.curl("https://api.example.test/").refused("destination_not_allowed");
    });
}

#[test]
fn under_a_staleness_limit_a_gateway_forwards_only_after_contact_with_an_admin() {
    let origin = Origin::start();
    let alice = Home::reaching(&origin, ALLOW);
    let bob = alice.invite("bob");
    let dev = alice.address("dev");
    // Unlike `umbra ssh`, a direct connection does not count as contact with the owner, who is an
    // admin.
    let get = || {
        let mut stream = alice.connect(80);
        std::io::Write::write_all(
            &mut stream,
            b"HEAD / HTTP/1.1\r\nHost: api.example.test\r\n\r\n",
        )
        .unwrap();
        read_until(&mut stream, "\r\n\r\n")
    };
    alice.ok("team set staleness-limit 5s --wait");
    eventually("the gateway has gone stale", || get().contains("policy_stale"));
    bob.ok("sync");
    get().refused("policy_stale");
    eventually("the dev node has relayed the contact", || {
        alice.ok(&format!("sync --peer {dev}"));
        get().contains(" 200 ")
    });
    alice.ok("team set staleness-limit none --wait");
    assert!(alice.json("team show")["staleness_limit"].is_null());
    get().has(" 200 ");
}
