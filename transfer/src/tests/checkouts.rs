//! Every kind of checkout works in a sandbox, comes back, and can be copied to a new folder.

use super::*;

/// `origin` has three commits, two branches, a tag and a submodule.
const ORIGIN: &str =
    "git init -q library; git -C library commit -qm old --allow-empty; touch library/code
    git -C library add .; git -C library commit -qm library
    git init -q origin; cd origin; mkdir src docs; git submodule -q add \"file://$PWD/../library\"
    for n in 1 2 3; do echo $n | tee README src/a >docs/b; git add .; git commit -qm $n; done
    git branch other HEAD~; git tag -am tag v1 HEAD~2; cd ..; url=file://$PWD/origin";
/// Prints the state that must be the same in each copy.
const INSPECT: &str = "git rev-parse --is-bare-repository --is-shallow-repository --show-object-format
    git symbolic-ref -q HEAD || true; git rev-list --all | sort; git for-each-ref refs/heads refs/tags; git remote -v
    [ $(git rev-parse --is-bare-repository) = true ] || { git status -s; git submodule status; }";

/// Sends the repository `shop` that the script `make` creates, commits to it, and receives it both ways.
#[track_caller]
fn round_trip(make: &str) -> World {
    let world = World::new(&format!("{ORIGIN}\n{make}"));
    let sent = world.send("shop");
    assert_eq!(world.agent(INSPECT), world.user(INSPECT), "{make}");
    world.agent("git fsck --no-dangling; test -z \"$(find . -name alternates)\"");
    let commit = "if [ $(git rev-parse --is-bare-repository) = true ]; then
        git update-ref HEAD $(git commit-tree -p HEAD -m new HEAD^{tree})
        else echo new >new; git add --sparse new; git commit -qm new; fi";
    world.agent(commit);
    let theirs = world.agent(INSPECT);

    let check = format!("git fsck --no-dangling; {INSPECT}");
    let received = world.receive("work", "copy");
    assert_eq!(world.shell("laptop/copy", &check), theirs, "{make}\n{received:?}");
    let received = world.copy_back(sent.baseline);
    assert_eq!(world.user(&check), theirs, "{make}\n{received:?}");
    world
}

#[test]
fn a_clone_with_any_choice_of_branches_works() {
    for options in
        ["", "--single-branch --branch other --no-tags", "--origin upstream", "--branch v1"]
    {
        round_trip(&format!("git clone -q {options} \"$url\" shop"));
    }
}

#[test]
fn a_shallow_clone_works() {
    for options in ["--depth 1", "--depth 2 --no-single-branch", "--shallow-exclude v1"] {
        round_trip(&format!("git clone -q {options} \"$url\" shop"));
    }
}

#[test]
fn a_partial_clone_works_and_nothing_is_fetched_for_it() {
    for filter in ["blob:none", "tree:0"] {
        let world = round_trip(&format!("git clone -q --filter={filter} \"$url\" shop"));
        assert_ne!(
            world.user("git rev-list --objects --all --missing=print | grep -c '^?'"),
            "0\n"
        );
        assert_eq!(world.laptop("git -C copy show v1:README"), "1\n");
    }
}

#[test]
fn a_sparse_checkout_works() {
    for more in [
        "true",
        "git sparse-checkout set --sparse-index src",
        "git sparse-checkout set --no-cone /src",
    ] {
        let world = round_trip(&format!(
            "git clone -q --sparse --filter=blob:none \"$url\" shop; (cd shop; {more})"
        ));
        world.laptop("test ! -e shop/docs; test ! -e copy/docs; test ! -e ../sandbox/work/docs");
    }
}

#[test]
fn a_bare_repository_and_a_mirror_work() {
    for options in ["--bare", "--mirror", "--bare --depth 1"] {
        round_trip(&format!("git clone -q {options} \"$url\" shop"));
    }
}

#[test]
fn a_clone_that_borrows_its_objects_or_keeps_them_elsewhere_works() {
    for options in ["--shared", "--reference origin", "--separate-git-dir elsewhere", "--template="]
    {
        round_trip(&format!("git clone -q {options} origin shop"));
    }
}

#[test]
fn submodules_work() {
    for options in ["--recurse-submodules", "--recurse-submodules --shallow-submodules --depth 1"] {
        let world = round_trip(&format!("git clone -q {options} \"$url\" shop"));
        world
            .run("cd library; echo new >code; git commit -qam inner; cd ..; git commit -qam outer");
        assert_eq!(world.user("git status -s; git -C library log -1 --format=%s"), "inner\n");
    }
}

#[test]
fn a_new_repository_of_any_format_works() {
    let has_reftable = "git init -q --ref-format=reftable probe 2>/dev/null && format=--ref-format=reftable || format=";
    for options in
        ["", "--object-format=sha256", "--shared=group", "--initial-branch=trunk", "$format"]
    {
        round_trip(&format!("{has_reftable}; git init -q {options} shop"));
        round_trip(&format!(
            "{has_reftable}; git init -q {options} shop; cd shop; touch a; git add a; git commit -qm a"
        ));
    }
}

#[test]
fn an_index_of_any_format_goes_in_with_what_is_staged() {
    for setting in ["core.splitIndex=true", "feature.manyFiles=true", "core.autocrlf=true"] {
        let world = World::new(&format!(
            "{ORIGIN}; git clone -qc {setting} origin shop; cd shop; echo staged >README; git add README
            echo edited >README; touch later; git add -N later; git rm -q --cached src/a; git status"
        ));
        world.send("shop");
        let inspect = "git status -s; git show :README; git fsck --no-dangling";
        assert_eq!(world.agent(inspect), world.user(inspect), "{setting}");
    }
}

#[test]
fn a_clone_with_no_checkout_and_one_with_its_git_folder_inside_work() {
    let world = World::new(&format!("{ORIGIN}; git clone -q --no-checkout origin shop"));
    world.run("git checkout -q main -- .");
    assert_eq!(world.user("cat README"), "3\n");

    let world =
        World::shop("git init -q --separate-git-dir meta; git config http.extraHeader SECRET");
    world.run("grep -r SECRET . && exit 1; test ! -e meta; git commit -qm third --allow-empty");
    assert_eq!(world.user("git log -1 --format=%s"), "third\n");
}

#[test]
fn a_linked_worktree_works_and_its_commits_come_back_to_its_branch() {
    let world = round_trip("git -C origin worktree add -q ../shop other");
    let output = world.laptop("cd origin; git log -1 --format=%s other; git status -sb");
    assert_eq!(output, "new\n## main\n");

    world.run("rm -rf .git; git init -qb fresh; git add .; git commit -qm unrelated");
    assert_eq!(world.user("git status -sb; git log -1 --format=%s"), "## other\nnew\n");
    world.run("rm -rf .git; git init -qb other; git add .; git commit -qm unrelated");
    let output = world.user("git log -1 --format=%s; git log --format=%s other.sandbox");
    assert_eq!(output, "new\nunrelated\n");
    // A branch that another worktree has checked out must not move.
    world.run("git checkout -q main; git commit -qm moved --allow-empty");
    let output = world.user("git log -1 --format=%s main; git log -1 --format=%s main.sandbox");
    assert_eq!(output, "3\nmoved\n");
}

#[test]
fn a_worktree_within_a_bare_repository_and_a_checkout_with_hooks_turned_off_work() {
    let world = World::new(&format!(
        "{ORIGIN}; git clone -q --bare origin all.git; git -C all.git worktree add -q main; ln -s all.git/main shop"
    ));
    world.run("echo new >README; git commit -qam new");
    assert_eq!(world.user("cat README; git status -s"), "new\n");
    for off in ["''", "/dev/null"] {
        round_trip(&format!("git clone -qc core.hooksPath={off} origin shop"));
    }
}

#[test]
fn lfs_files_go_both_ways_and_one_that_no_commit_has_stays() {
    let world = round_trip(
        "git init -q shop; cd shop; git lfs track '*.bin' >/dev/null; echo first >a.bin; git add .; git commit -qm a
        echo second >a.bin; git commit -qam b; echo dropped >b.bin; git add b.bin; git rm -qf b.bin",
    );
    let inspect = "git show HEAD~2:a.bin | git lfs smudge; grep -rl dropped .git/lfs || true";
    assert_eq!(world.agent(inspect), "first\n");
    assert_eq!(world.laptop(&format!("cd copy; {inspect}")), "first\n");
    world.run("for text in third fourth; do echo $text >a.bin; git commit -qam $text; done");
    let output = world.user("git status -s; git show HEAD~:a.bin | git lfs smudge; cat a.bin");
    assert_eq!(output, "third\nfourth\n");
}

#[test]
fn a_merge_with_conflicts_can_be_concluded_in_the_sandbox() {
    let world = World::shop(
        "git checkout -qb side HEAD~; echo side >README; git commit -qam side; git checkout -q main
        git merge -q side >/dev/null || true",
    );
    let before = world.state();
    world.run("git status -s | grep UU; echo both >README; git commit -qam merged");
    assert_eq!(
        world.user("git status -s; test ! -e .git/MERGE_HEAD; git log -1 --format=%s HEAD^2"),
        "side\n"
    );
    world.undo();
    assert_eq!(world.state(), before);
    world.user("test -e .git/MERGE_HEAD");
}

#[test]
fn deepened_or_truncated_history_comes_back_complete() {
    let world = World::new(&format!("{ORIGIN}; git clone -q --depth 1 \"$url\" shop"));
    world.run(
        "git fetch -q --unshallow; git checkout -qb old HEAD~2; git commit -qm new --allow-empty",
    );
    assert_eq!(world.user("git fsck --no-dangling; git log --format=%s old"), "new\n1\n");

    let world = World::new(&format!("{ORIGIN}; {SHOP}"));
    world.run("git rev-parse HEAD >.git/shallow; git commit -qm third --allow-empty");
    assert_eq!(world.user("git log --format=%s"), "third\nsecond\nfirst\n");
    world.run("git fetch -q --depth 1 \"file://$HOME/../../laptop/origin\" main:cut");
    assert_eq!(
        world.user("git fsck --no-dangling; git log --format=%s cut; git rev-list --count main"),
        "3\n3\n"
    );
}
