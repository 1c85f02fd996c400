//! Recovering a team with recovery keys, and who may not.

use crate::harness::*;

/// Makes a recovery key for `admin`, and returns its contents.
fn make_key(admin: &Home, name: &str) -> Vec<u8> {
    admin.ok(&format!("team recovery-key {name}"));
    std::fs::read(admin.file(name)).unwrap()
}

fn admins(home: &Home) -> serde_json::Value {
    home.json("team show")["admins"].clone()
}

#[test]
fn the_recovery_key_restores_a_team_whose_only_admin_is_lost_and_does_so_again() {
    let lost = Home::founded();
    lost.ok("profile create work");
    let key = lost.recovery_key();
    let recover =
        format!("team recover --peer {} --name alice --remove alice", lost.address("gateway"));

    let stranger = Home::new();
    stranger.ok("init other");
    let new = Home::new();
    new.feed(&recover, stranger.recovery_key()).fails(2, "another team");
    new.feed(&recover, &key).ok();

    assert_eq!(new.json("profile allow work a.test")["state"], "applied");
    assert_eq!(column(&new.json("member list"), "role"), ["admin"]);
    lost.run("profile allow work b.test").fails(2, "removed");
    Home::new().feed(&recover, key).ok();
    new.run("status").fails(2, "removed");
}

#[test]
fn under_a_threshold_of_two_it_takes_two_admins_keys_and_none_is_left_in_a_home() {
    let alice = Home::founded();
    let founding = alice.recovery_key();
    let bob = alice.invite("bob --role admin");
    alice.run("team threshold 2").warns("alice, bob must make a recovery key");
    assert!(alice.files_with("recovery key").is_empty());
    alice.feed("team recover", &founding).fails(2, "the threshold is 2");
    alice.feed("--offline team recover", &founding).fails(2, "the threshold is 2");

    alice.run("team recovery-key home/key.txt").fails(1, "umbra's home");
    let alices = make_key(&alice, "alice.txt");
    alice.run("team recovery-key alice.txt").fails(1, "exists");
    bob.run("status").warns("bob must make a recovery key");
    bob.ok("doctor").has("bob must make a recovery key");
    let bobs = make_key(&bob, "bob.txt");
    assert_eq!(alice.json("status")["warnings"], serde_json::json!([]));

    let new = Home::new();
    new.feed("team recover --name carol", [&founding[..], &bobs].concat()).fails(2, "retired");
    new.write("alice.txt", alices);
    new.write("bob.txt", bobs);
    new.run("team recover alice.txt bob.txt --name carol").warns("carol must make a recovery key");
    assert_eq!(admins(&alice), serde_json::json!(["carol"]));
}

#[test]
fn a_retired_key_changes_nothing_but_for_members_who_choose_its_side() {
    let alice = Home::founded();
    alice.ok("profile create work");
    let key = make_key(&alice, "key.txt");
    let thief = alice.invite("bob --role admin");
    let carol = alice.invite("carol");
    thief.ok("member remove alice --yes");
    alice.feed("team recover", &key).fails(2, "retired");

    carol.ok("sync");
    carol.sync_by_file_to(&alice);
    let record = alice.json("team recover key.txt --contest")["record"].clone();
    alice.sync_by_file_to(&carol);
    carol.ok("team show").has("void here: recovery key signed");
    assert_eq!(
        [admins(&carol), admins(&thief)],
        [serde_json::json!(["bob"]), serde_json::json!(["bob"])]
    );

    // The gateway is one of Alice's local CVMs, so it follows her choice.
    for member in [&carol, &alice] {
        member.ok(&format!("team choose {} --yes", record.as_str().unwrap())).has("now alice");
    }
    assert_eq!(alice.json("profile allow work a.test")["state"], "applied");
    carol.ok("profile show work").has("a.test");
}

#[test]
fn admins_who_remove_each_other_are_in_dispute_until_a_recovery_settles_it() {
    let alice = Home::founded();
    let key = make_key(&alice, "key.txt");
    let bob = alice.invite("bob --role admin");
    bob.ok("--offline member remove alice --yes");
    alice.ok("member remove bob --yes");
    bob.sync_by_file_to(&alice);
    alice.ok("team show").has("kept here: alice signed").has("void here: bob signed");
    let newcomer = alice.invite("carol");
    assert_eq!(column(&newcomer.json("member list"), "name"), ["alice", "carol"]);

    let record = alice.feed("--json team recover", key).ok();
    assert_eq!(newcomer.json("status")["disputed"], false);
    alice.sync_by_file_to(&bob);
    assert_eq!(column(&bob.json("--offline member list"), "name"), ["bob"]);
    let record: serde_json::Value = serde_json::from_str(&record).unwrap();
    bob.ok(&format!("team choose {} --yes", record["record"].as_str().unwrap()));
    assert_eq!(column(&bob.json("--offline member list"), "name"), ["alice", "carol"]);
}
