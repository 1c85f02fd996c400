//! Every commit comes back, and none that the laptop has is lost.

use super::*;
use crate::HistoryEvent;

const REFS: &str = "git for-each-ref --format='%(refname:short) %(subject)'";
const SAVED: &str = "git for-each-ref --format='%(refname) %(*subject)%(subject)' refs/umbra | sed -E 's|/[0-9a-f]{12}||' | sort";

#[test]
fn stashes_tags_and_detached_commits_are_saved_under_refs_umbra() {
    let world = World::shop("git tag v0 HEAD~");
    world.run(
        "for n in 1 2; do echo $n >README; git stash push -qm $n; done
        git checkout -q --detach; git commit -qm tagged --allow-empty; git tag -am '' v1; git tag -f v0 >/dev/null
        git checkout -q --detach main; git commit -qm below --allow-empty; git commit -qm left --allow-empty
        git checkout -qb gone main; git commit -qm deleted --allow-empty
        git checkout -q --detach main; git branch -qD gone; git commit -qm current --allow-empty",
    );
    let saved = "refs/umbra/box/detached current\nrefs/umbra/box/detached deleted\nrefs/umbra/box/detached left
refs/umbra/box/stash On main: 1\nrefs/umbra/box/stash On main: 2\nrefs/umbra/box/tags/v0 tagged\nrefs/umbra/box/tags/v1 tagged\n";
    assert_eq!(world.user(SAVED), saved);
    let output = world.user("git status -sb; git log -1 --format=%s v0; git stash list; git tag");
    assert_eq!(output, "## main\nfirst\nv0\n");
    assert!(!world.receive("work/.", "shop").is_undoable);
    world.receive("work", "copy");
    let output = world.laptop(&format!("cd copy; git log -1 --format=%s v1; {SAVED} | wc -l"));
    assert_eq!(output, "tagged\n4\n");
}

#[test]
fn a_second_conflict_on_one_branch_overwrites_nothing() {
    let world = World::shop("");
    for round in 1..=2 {
        world.run_while(
            &format!("git commit -qm theirs{round} --allow-empty"),
            "git commit -qm mine --allow-empty",
        );
    }

    assert_eq!(world.user(REFS), "main mine\nmain.sandbox theirs1\nmain.sandbox-2 theirs2\n");
}

#[test]
fn head_follows_the_sandbox_only_if_the_user_has_left_it_alone() {
    let agent = "git checkout -qb feature; echo three >README; git commit -qam third";
    let world = World::shop("echo staged >src/a; git add src/a; echo one >src/a");
    world.run(&format!("git reset -q; {agent}"));
    assert_eq!(world.user("git status -sb; git show :src/a"), "## feature\nMM src/a\nstaged\n");

    let world = World::shop("");
    world.run_while(agent, "git checkout -qb mine");
    let output = world.user("git status -sb; git log -1 --format=%s feature");
    assert_eq!(output, "## mine\n M README\nthird\n");
}

#[test]
fn a_branch_that_the_user_has_deleted_or_rewound_stays_so() {
    let world = World::shop("git branch deleted; git branch rewound");
    world.run_while(
        "git checkout -q rewound; git commit -qm third --allow-empty; git checkout -q main",
        "git branch -qD deleted; git branch -f rewound HEAD~",
    );

    assert_eq!(world.user(REFS), "main second\nrewound first\nrewound.sandbox third\n");
}

#[test]
fn a_branch_whose_name_would_clash_or_mislead_goes_under_refs_umbra() {
    let world = World::shop("git update-ref refs/remotes/origin/main HEAD; git tag v1");
    world.run_while("git commit -qm third --allow-empty; for name in origin/main a/b v1 fine; do git branch $name; done", "git branch a");
    assert_eq!(
        world.user(SAVED),
        "refs/umbra/box/heads/a/b third\nrefs/umbra/box/heads/origin/main third\nrefs/umbra/box/heads/v1 third\n"
    );
    let output = world.user("git log -1 --format=%s origin/main; git log -1 --format=%s fine");
    assert_eq!(output, "second\nthird\n");
}

#[test]
fn undo_restores_an_ignored_file_that_a_commit_overwrote() {
    let add =
        "echo theirs | tee .env >node_modules; git add -f .env node_modules; git commit -qm forced";
    for overwrite in
        ["git merge -q side", "git checkout -q side", "git checkout -q side; git checkout -q main"]
    {
        let world =
            World::shop("echo secret >.env; mkdir node_modules; echo patched >node_modules/a");
        let received = world.run(&format!("git checkout -qb side; {add}; git checkout -q main"));
        let commit = world.user("git rev-parse side").trim().to_owned();
        let event = HistoryEvent::IgnoredFile { commit, path: ".env".into(), exists: true };
        assert!(received.history.contains(&("".into(), event)), "{received:?}");
        world.user(&format!("{overwrite}; grep -s secret .env && exit 1; rm -f node_modules"));
        world.undo();
        assert_eq!(world.user("cat .env node_modules/a"), "secret\npatched\n");
    }
}

#[test]
fn an_ignored_file_that_the_agent_commits_does_not_become_tracked_here() {
    let world = World::shop("echo secret >.env; echo $KEY >token");
    world.run("echo theirs | tee .env >token; git add -f .env token; git commit -qm forced");
    let output = world.user("git log -1 --format=%s; cat .env; git ls-files .env token");
    assert_eq!(output, "forced\nsecret\n");
    for unstage in ["true", "git reset -q"] {
        world.user(unstage);
        world.run("! grep -r -e secret -e ghp_ .");
    }
    world.user("echo newer >.env");
    assert_eq!(world.undo().spared_files.len(), 1);
    assert_eq!(world.user("cat .env"), "newer\n");
}

#[test]
fn a_guarded_file_goes_into_a_sandbox_only_while_it_is_as_committed() {
    let world = World::shop("echo secret >.env");
    let received = world.run("git switch -qc side; echo theirs >.env; git add -f .env; git commit -qm forced; git switch -q main");
    assert_eq!(fs::read(&received.guarded[0].backup).unwrap(), b"secret\n");
    world.user("git merge -q side");
    world.run("grep theirs .env");
    assert_eq!(world.undo().restored.len(), 1);
    world.run("test ! -e .env");
}

#[test]
fn a_stash_reports_no_other_paths_and_an_unfinished_merge_is_reported() {
    let world = World::shop("touch .envrc; git add .; git commit -qm third; touch notes");
    assert_eq!(names(&world.run("git stash -uq").auto_run.concat()), "");
    let received = world.run("git switch -qc side HEAD~2; echo side >README; git commit -qam side; git merge -q main || true");
    assert!(received.history.contains(&("".into(), HistoryEvent::Unmerged)));
}

#[test]
fn a_corrupt_repository_is_reported_and_its_files_still_come_back() {
    let world = World::shop("");
    let received = world.run("echo three >README; git commit -qam third; echo junk >.git/HEAD");
    assert!(received.has_uncopied_work);
    assert_eq!(world.user("git status -s; git log -1 --format=%s"), " M README\nsecond\n");
    assert!(
        !world.run("rm -rf .git; mkdir .git; echo 'gitdir: missing' >src/.git").has_uncopied_work
    );
    let lose_objects = "git commit -qm third --allow-empty; find .git/objects/?? -type f -delete";
    assert!(world.run(lose_objects).has_uncopied_work);
    world.user("git fsck");
}

#[test]
fn a_new_repository_takes_no_remote_that_the_sandbox_has_chosen() {
    let world = World::shop("git remote add origin https://host.test/shop");
    world.run("git remote set-url origin ext::evil; git clone -q . inner");
    world.receive("work", "copy");
    let output = world.laptop("git -C copy remote get-url origin; git -C shop/inner remote");
    assert_eq!(output, "https://host.test/shop\n");
    assert_eq!(world.user("git -C inner status -sb"), "## main\n");
}

#[test]
fn a_private_file_is_guarded_in_new_and_existing_repositories() {
    let commit = "echo PASSWORD=theirs >.env; git add -f .env; git commit -qm theirs";
    let secret = "echo PASSWORD=secret >.env";
    let plain = format!("mkdir shop; cd shop; {secret}");
    for (world, agent) in [
        (World::new(&plain), format!("git init -q; {commit}")),
        (World::new(&format!("{plain}; echo .env >.gitignore")), format!("git init -q; {commit}")),
        (World::shop(&format!(": >.gitignore; git commit -qam open; {secret}")), commit.into()),
        (World::shop(secret).including(&[".env"]), "git add -f .env; git commit -qm theirs".into()),
    ] {
        let received = world.run(&agent);
        let is_named =
            |event: &HistoryEvent| matches!(event, HistoryEvent::IgnoredFile { exists: true, .. });
        assert!(received.history.iter().any(|(_, event)| is_named(event)), "{received:?}");
        assert_eq!(world.user("git ls-files .env; git reset -q --hard; git rm -q .env"), "");
        world.undo();
        assert_eq!(world.user("cat .env"), "PASSWORD=secret\n");
    }
}

#[test]
fn a_new_repository_does_not_expose_files_that_the_outer_checkout_ignores() {
    let world = World::shop("echo secret >src/a.log; touch b.log");
    let sent = world.send("shop/src");
    world.agent("git init -q");
    assert_eq!(names(&world.copy_back(sent.baseline).exposed), "a.log");
    assert_eq!(names(&world.send("shop/src").ignored), "a.log");
}

#[test]
fn files_in_an_uninitialized_submodule_are_not_received() {
    let world = World::shop("");
    let link = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),tools; git commit -qm link";
    for agent in [link, "true"] {
        let received = world.run(&format!("{agent}; mkdir -p tools; touch tools/evil"));
        assert_eq!(names(&received.ignored), "tools/evil");
    }
    world.run("git rm -q tools; mkdir tools; touch tools/fine; git commit -qm plain");
    assert_eq!(world.user("git status -s"), "?? tools/\n");
}
