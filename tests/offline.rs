//! Editing with no node, merging later, and a home that many commands share.

use std::time::Duration;

use crate::harness::*;

#[test]
fn with_every_node_down_a_device_edits_checks_diffs_and_reverts() {
    let home = Home::founded();
    home.ok("down");
    assert_eq!(home.json("profile create work")["state"], "queued");
    home.ok("profile allow work a.test --id a");
    home.ok("profile allow work b.test --id b");
    home.feed("secret set token --host a.test", TOKEN).ok();
    home.run("profile deny work c.test --wait --timeout 0.2").fails(3, "still queued");
    home.run("sync").fails(3, "no answer");
    assert_eq!(home.json("status")["queued"], 5);
    home.ok("status").has("create profile work").has("last synced");

    home.ok("profile check --profile work GET https://b.test/").has("allowed by rule b");
    let change = column(&home.json("profile log work"), "record")[2].clone();
    let diff = home.json(&format!("profile diff work {change}"));
    assert_eq!(diff["diff"], serde_json::json!(["+ allow https://b.test [b]"]));
    home.ok(&format!("profile revert work {change}"));
    home.run("profile check --profile work GET https://b.test/").fails(1, "");
    home.ok("profile check --profile work GET https://a.test/");
    home.ok(&format!("profile revert work --to {change}"));
    home.ok("profile show work").has("b.test").lacks("c.test");
    let editor = Home::new()
        .with("UMBRA_HOME", home.path().display())
        .with("VISUAL", "sed -i s/b.test/d.test/");
    editor.ok("profile edit work");

    home.ok("up");
    assert_eq!(home.json("status")["queued"], 0);
    home.invite("bob").ok("profile show work").has("a.test").has("d.test");
}

#[test]
fn concurrent_edits_all_survive_and_on_one_rule_the_stricter_holds_until_a_later_edit() {
    let alice = Home::founded();
    alice.ok("profile create work");
    let bob = alice.invite("bob --role admin");
    alice.ok("--offline profile allow work alice.test");
    alice.ok("--offline profile allow work both.test --id shared");
    bob.ok("--offline profile allow work bob.test");
    bob.ok("--offline profile deny work both.test --id shared");

    bob.sync_by_file_to(&alice);
    alice.ok("sync");
    for home in [&alice, &bob] {
        assert_eq!(home.json("status")["conflicts"], 1);
        home.ok("profile check --profile work GET https://alice.test/");
        home.ok("profile check --profile work GET https://bob.test/");
        home.run("profile check --profile work GET https://both.test/")
            .fails(1, "")
            .stdout
            .has("blocked_destination");
        home.ok("profile conflicts")
            .has("alice in")
            .has("allow https://both.test")
            .has("bob in")
            .has("block both.test");
    }
    assert_eq!(alice.json("status")["heads"], bob.json("status")["heads"]);

    bob.ok("profile allow work both.test --id shared");
    assert_eq!(alice.json("status")["conflicts"], 0);
    alice.ok("profile check --profile work GET https://both.test/");
}

#[test]
fn commands_run_in_parallel_in_one_home_all_succeed() {
    let home = Home::founded();
    home.ok("profile create work");
    let edits = (0..12).map(|n| home.spawn(&format!("profile allow work host-{n}.test")));
    let all: Vec<Running> = edits.chain((0..4).map(|_| home.spawn("status"))).collect();
    all.into_iter().for_each(|command| drop(command.finish(b"").ok()));
    assert_eq!(home.json("profile list")[0]["rules"], 12);
    assert_eq!(home.json("status")["queued"], 0);
}

#[test]
fn a_command_killed_at_any_moment_leaves_the_home_usable() {
    let home = Home::new();
    for (round, delay) in (0..60).map(|step| Duration::from_micros(1500 * step)).enumerate() {
        let line = if round % 4 == 0 {
            format!("init team-{round}")
        } else {
            format!("profile create killed-{round}")
        };
        let victim = home.spawn(&line);
        // The sleep chooses the moment of the kill. No outcome depends on it.
        std::thread::sleep(delay);
        drop(victim);
        if home.json("team list").as_array().unwrap().is_empty() {
            home.ok("init first");
        }
        home.ok(&format!("profile create kept-{round}"));
        home.ok("profile list").has(&format!("kept-{round}"));
    }
}
