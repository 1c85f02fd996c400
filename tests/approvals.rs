//! `ask = true`: how people hear of a request, and how they answer it.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::origin::Origin;
use crate::harness::terminal::Terminal;
use crate::harness::*;

const ASK: &str =
    r#"allowed_destinations = [{ id = "deploy", host = "api.example.test", ask = true }]"#;

fn deploy(home: &Home, query: &str) -> Running {
    home.spawn(&format!("ssh -- curl -sSi -d '' https://{HOST}/deploy?{query}"))
}

#[test]
fn only_the_owner_hears_of_a_held_request_and_an_approval_lets_that_one_request_go_on() {
    let origin = Origin::start();
    let alice = Home::founded();
    alice.write("ask.toml", format!("required = true\n{ASK}\n{}", origin.listed_as(HOST)));
    alice.ok("profile create ask --policy-file ask.toml");
    let bob = alice.invite("bob");
    bob.ok("cvm launch");
    assert_eq!(bob.json(&format!("profile check POST https://{HOST}/deploy"))["decision"], "held");
    bob.write("notify-send", "#!/bin/sh\nprintf '%s\\n' \"$@\" >>notified\n");
    std::fs::set_permissions(bob.file("notify-send"), PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", bob.file("").display(), std::env::var("PATH").unwrap());
    let bob = bob.with("PATH", path);
    let mut watch = bob.spawn("--json request watch");
    let mut next = || serde_json::from_str::<Value>(&watch.expect("\n")).unwrap();

    let first = deploy(&bob, "a=1&b=2");
    let held = next();
    assert_eq!(held["request"], format!("POST https://{HOST}/deploy?a=1&b=2"));
    assert_eq!(bob.json("request list"), json!([held]));
    let notified = || std::fs::read_to_string(bob.file("notified")).unwrap_or_default();
    eventually("the desktop is notified", || notified().contains("/deploy?a=1&amp;b=2"));
    let second = deploy(&bob, "a=1&b=2");
    let twin = next();
    assert_eq!(bob.json("status")["requests"], 2);
    assert_eq!(alice.json("request list"), json!([]));
    alice.run(&format!("request approve {}", held["id"])).fails(1, "no open request");
    bob.sh(&format!("umbra request approve {}", held["id"])).fails(4, "");
    assert_eq!(origin.seen().len(), 0);

    assert_eq!(bob.json(&format!("request approve {}", held["id"]))["state"], "approved");
    first.finish(b"").ok().has("hello");
    bob.run(&format!("request approve {}", held["id"])).fails(1, "no open request");
    bob.ok(&format!("request deny {}", twin["id"]));
    second.finish(b"").ok().refused("not_approved").has("bob has denied it");
    bob.sh("umbra request --wait").fails(1, "").stdout.has("Denied: POST");
    assert_eq!(origin.seen().len(), 1);
    let events = alice.json("audit events --action request");
    assert_eq!(column(&events, "action"), ["request.approve", "request.deny"]);
    assert_eq!(column(&events, "actor"), ["bob", "bob"]);
    let verdict: umbra_ledger::Verdict =
        serde_json::from_value(alice.json("traffic-logs")[0]["verdict"].clone()).unwrap();
    let cvm = serde_json::from_value(bob.cvm("dev")["id"].clone()).unwrap();
    assert!(verdict.approved && verdict.is_by_owner(&alice.client().team(), &cvm));

    // An agent that has asked for access can wait for the answer, whichever it is.
    let ask = || bob.spawn("ssh -- umbra request GET https://docs.test/ 'For the task' --wait");
    let denied = ask();
    let filed = next();
    assert_eq!(filed["state"], "open");
    alice.run(&format!("request deny {}", filed["id"])).fails(2, "only a sandbox's owner");
    assert_eq!(bob.json(&format!("request approve {}", filed["id"]))["state"], "proposed");
    bob.ok(&format!("request deny {}", filed["id"]));
    assert_eq!(alice.json("proposal list"), json!([]));
    denied.finish(b"").fails(1, "").stdout.has("Denied: GET https://docs.test/");
    assert_eq!(bob.json("request list"), json!([]));
    let mut allowed = ask();
    allowed.expect("Filed");
    assert_eq!(next()["id"], filed["id"]);
    let plain = bob.spawn("ssh -- umbra request --wait");
    let proposal = bob.json(&format!("request approve {}", filed["id"]))["record"].clone();
    assert!(!allowed.has_ended());
    alice.ok(&format!("proposal approve {proposal}"));
    for waiting in [allowed, plain] {
        waiting.finish(b"").ok().has("Allowed: GET https://docs.test/");
    }
}

#[test]
fn an_attached_session_rings_and_top_answers_with_one_key() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ASK);
    let shell = Terminal::open(&home, 120, 30);
    let top = Terminal::open(&home, 120, 36);
    shell.enter("umbra ssh").shows("dev@dev");
    top.enter("umbra top").shows("in step");
    assert!(!shell.has_rung());
    shell.enter(&format!("curl -d '' https://{HOST}/first; curl -d '' https://{HOST}/second"));
    eventually("the bell rings", || shell.has_rung());
    top.shows("Key a lets this one request").press("a").shows("approved: POST").shows("/second");
    // The next request is not selected by itself, so a second key press cannot approve it unseen.
    top.press("a")
        .shows("choose something")
        .press("Down")
        .shows("Key a lets")
        .press("d")
        .shows("denied: POST");
    shell.shows("hello").shows("alice has denied it");
    assert_eq!(origin.last().line, "POST /first");
}
