//! A sandbox that sends malicious output.

use super::*;
use crate::sandbox::ListingBudget;

fn assert_untouched(world: &World) {
    assert_eq!(world.laptop("ls -A; git -C shop status -s"), "shop\n");
}

#[test]
fn a_listing_with_a_path_outside_the_folder_is_refused() {
    let world = World::shop("");
    world.send("shop");
    let file = |path: &str| format!(r"f 644\0001 0 0 0\000{path}\000\000");
    let link = r"l 777\0001 0 0 0\000link\000..\000";
    for entries in [
        file("../up"),
        file("/tmp/up"),
        file(".git/hooks/x"),
        file("a//b"),
        format!("{link}{}", file("link/up")),
    ] {
        world.replace_program("find", &format!("#!/bin/sh\nprintf '{entries}'"));
        let error = world.try_receive("work/.", "shop").unwrap_err();
        assert!(error.to_string().contains("outside the folder"), "{entries}: {error}");
        assert_untouched(&world);
    }
    world.replace_program("find", &format!("#!/bin/sh\nprintf '{}'", file("README")));
    world.receive("work", "fine");
    assert_eq!(world.laptop("ls fine"), "README\n");
}

#[test]
fn an_archive_gives_only_the_files_that_were_asked_for() {
    let world = World::shop("");
    world.send("shop");
    world.agent("echo three >README; echo evil >../evil");
    world.replace_program("tar", "#!/bin/sh\nexec /usr/bin/tar -cP README ../evil");
    assert!(world.try_receive("work/.", "shop").unwrap_err().to_string().contains("not asked for"));
    world.replace_program("tar", "#!/bin/sh\n/usr/bin/tar -c README | head -c 514");
    world.try_receive("work/.", "shop").unwrap_err();
    assert_untouched(&world);
}

#[test]
fn a_ref_or_an_id_that_is_an_option_or_a_path_is_refused() {
    let world = World::shop("");
    world.send("shop");
    let before = world.state();
    for line in [
        "ref --output=../x refs/heads/a",
        "ref $id ../../x",
        "ref $id refs/heads/../../../x",
        "shallow ../x",
    ] {
        let git = format!(
            "#!/bin/sh\nid=$(/usr/bin/git rev-parse HEAD)\n[ $1 != for-each-ref ] || exec echo \"{line}\"\nexec /usr/bin/git \"$@\""
        );
        world.replace_program("git", &git);
        world.try_receive("work/.", "shop").unwrap_err();
        assert_eq!(world.state(), before);
    }
}

#[test]
fn a_sandbox_cannot_turn_a_plain_folder_into_a_bare_repository() {
    let world = World::new("mkdir shop; touch shop/a");
    world.run("git init -q --bare; git config core.fsmonitor evil");
    world.user("test ! -e HEAD");
}

#[test]
fn a_listing_is_taken_up_to_its_limits() {
    let mut budget = ListingBudget::default();
    (0..5_000_000).for_each(|_| budget.spend(100).unwrap());
    budget.spend(0).unwrap_err();
    let mut budget = ListingBudget::default();
    budget.spend(512 << 20).unwrap();
    budget.spend(1).unwrap_err();
}

#[test]
fn a_hook_that_is_a_link_to_a_missing_file_does_not_get_that_file() {
    let world = World::shop(
        "mkdir -p .git/hooks; ln -s ../../middle .git/hooks/pre-commit; ln -s tools/check middle",
    );
    let received = world.run("mkdir tools; touch tools/check tools/fine; ln -sf README middle");
    let refused = Vec::from_iter(received.refused.iter().map(|(path, _)| path));
    assert_eq!(refused, ["middle", "tools/check"]);
    assert_eq!(world.user("ls tools"), "fine\n");
}

#[test]
fn a_link_cannot_escape_through_other_incoming_links() {
    let world = World::shop("ln -s .. out");
    let received = world.run(
        "ln -s . m; for name in a z; do ln -s m/out/x $name; ln -s m/m/src/a $name-fine; done",
    );
    assert_eq!(names(&received.added), "a-fine m z-fine");
}
