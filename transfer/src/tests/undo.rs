//! `undo`, and the retention of copies.

use std::fs::File;

use super::*;
use crate::UNDO_RETENTION;

const AGENT: &str = "git checkout -qb feature; echo three >README; git rm -q src/b; mkdir new; touch new/a
    git add .; git commit -qm third; git tag v1; git init -q inner; git -C inner commit -qm inner --allow-empty";

#[test]
fn copies_are_undone_and_redone_in_order() {
    let world = World::shop("echo draft >notes");
    let first = world.state();
    world.run(AGENT);
    let second = world.state();
    world.run("echo four >README; git commit -qm fourth README");
    let third = world.state();
    assert!(!world.run("true").is_undoable);
    for (direction, state) in [
        (Direction::Undo, &second),
        (Direction::Undo, &first),
        (Direction::Redo, &second),
        (Direction::Redo, &third),
    ] {
        let outcome = world.replay(direction);
        assert!(outcome.spared_files.is_empty() && outcome.spared_refs.is_empty(), "{outcome:?}");
        assert_eq!(world.state(), *state);
    }
    assert!(world.store.replay(&world.path("laptop/shop"), Direction::Redo).unwrap().is_none());
    assert!(world.store.replay(&world.path("sandbox"), Direction::Undo).unwrap().is_none());
    assert!(world.store.replay(&world.path("laptop/shop/src"), Direction::Undo).unwrap().is_some());
}

#[test]
fn undo_spares_what_the_user_has_changed_since() {
    let world = World::shop("echo draft >README");
    world.run(AGENT);
    world.user("echo mine | tee README >new/mine; git commit -qm mine README; git -C inner commit -qm mine --allow-empty");
    let outcome = world.undo();
    let readme = outcome.spared_files.iter().find(|it| it.path.ends_with("README")).unwrap();
    assert_eq!(fs::read(readme.backup.as_ref().unwrap()).unwrap(), b"draft\n");
    let inspect =
        "cat README src/b; ls new; git log -1 --format='%D %s'; git -C inner log -1 --format=%s";
    assert_eq!(world.user(inspect), "mine\none\nmine\nHEAD -> feature mine\nmine\n");
}

#[test]
fn a_staged_file_that_was_in_the_way_of_a_commits_folder_is_staged_again() {
    let world = World::shop("");
    let sent = world.send("shop");
    world.agent("mkdir notes; touch notes/a; git add .; git commit -qm third");
    world.user("echo mine >notes; git add notes");
    let before = world.state();
    world.copy_back(sent.baseline);
    world.undo();
    assert_eq!(world.state(), before);
}

#[test]
fn a_single_file_and_a_new_folder_can_be_undone() {
    let world = World::shop("echo draft >README; chmod 600 README");
    world.send("shop");
    world.agent("echo three >README");
    let before = world.state();
    assert_eq!(names(&world.receive("work/README", "shop").uncommitted), "README");
    world.receive("work", "shop/deep/copy");
    world.store.replay(&world.path("laptop/shop/deep"), Direction::Undo).unwrap().unwrap();
    world.undo();
    assert_eq!(world.state(), before);
}

#[test]
fn a_copy_that_fails_halfway_is_rolled_back() {
    let world = World::shop("echo draft >src/b");
    let sent = world.send("shop");
    world.agent(&AGENT.replace("rm -q", "rm -qf"));
    let before = world.state();
    // The files have already been written when git fails on this lock.
    world.user("mkdir -p .git/refs/heads/feature/x; echo junk >.git/refs/heads/feature/x/y.lock");
    world.transfer().copy_back(sent.baseline).unwrap_err();
    assert_eq!(world.state(), before);
    assert!(world.store.copies().is_empty());
}

#[test]
fn what_is_kept_goes_at_its_limits_of_age_and_size() {
    let world = World::shop("");
    for _ in 0..4 {
        world.run("head -c 100K /dev/urandom >README");
    }
    let copies = world.store.copies();
    world.store.prune_to(250 << 10);
    assert_eq!(world.store.copies(), copies[2..]);
    world.store.prune_to(0);
    assert_eq!(world.store.copies(), copies[3..]);
    for (age, left) in [(UNDO_RETENTION / 100 * 99, 1), (UNDO_RETENTION / 100 * 101, 0)] {
        File::open(&copies[3]).unwrap().set_modified(SystemTime::now() - age).unwrap();
        world.store.prune().unwrap();
        assert_eq!(world.store.copies().len(), left);
    }
}

#[test]
fn recording_a_copy_prunes_the_store() {
    let world = World::shop("");
    world.run("echo three >README");
    let expired = world.store.copies().remove(0);
    File::open(&expired).unwrap().set_modified(SystemTime::now() - UNDO_RETENTION * 2).unwrap();
    world.run("echo four >README");
    assert!(!expired.exists() && world.store.copies().len() == 1);
}
