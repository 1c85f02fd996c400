//! A task's checkout: what a pull, a diff and an update do, and what they leave alone.

use super::*;
use crate::{Earlier, HistoryEvent, Pulled, TaskCheckout};

const BRANCH: &str = "umbra/alice/fix";
/// All of the user's own state that a pull must not touch.
const OWN_STATE: &str =
    "git rev-parse HEAD; git symbolic-ref HEAD; cksum .git/index; git status --short --ignored";

impl World {
    fn send_onto(&self, earlier: Earlier<'_>) -> Baseline {
        let scanner = Policy::default().file_scanner();
        self.transfer()
            .send_folder(&self.path("laptop/shop/."), "work".as_ref(), &scanner, earlier)
            .unwrap()
            .baseline
    }

    fn begin(&self) -> TaskCheckout {
        self.transfer()
            .begin_task(&self.send_onto(Earlier::Unknown), "work".as_ref(), "fix", BRANCH)
            .unwrap()
    }

    #[track_caller]
    fn pull(&self, task: &mut TaskCheckout) -> Pulled {
        let before = self.user(&format!("export GIT_OPTIONAL_LOCKS=0; {OWN_STATE}"));
        let work = self.transfer().fetch_work(task).unwrap();
        let pulled = self.transfer().pull(task, work).unwrap();
        assert_eq!(self.user(&format!("export GIT_OPTIONAL_LOCKS=0; {OWN_STATE}")), before);
        pulled
    }

    fn changed(&self, task: &TaskCheckout) -> String {
        let diff =
            String::from_utf8(self.transfer().fetch_work(task).unwrap().diff(false).unwrap())
                .unwrap();
        Vec::from_iter(
            diff.lines().filter_map(|line| line.strip_prefix("diff --git a/")?.split(' ').next()),
        )
        .join(" ")
    }

    fn is_unsaved(&self, task: &TaskCheckout) -> bool {
        self.transfer().fetch_work(task).unwrap().is_unsaved(task).unwrap()
    }

    fn subjects(&self, name: &str) -> String {
        self.user(&format!("git log --format=%s main..{name} | paste -sd,")).trim().into()
    }
}

#[test]
fn uncommitted_work_is_a_last_commit_that_the_next_pull_replaces() {
    let world = World::shop("echo mine >src/b; echo mine >notes");
    let task = &mut world.begin();
    assert_eq!(
        world.agent("git branch --show-current; git status -s"),
        format!("{BRANCH}\n M src/b\n?? notes\n")
    );
    assert_eq!((world.changed(task).as_str(), world.is_unsaved(task)), ("", false));

    world.agent("echo two >src/a; git commit -qm Fix src/a; echo new >new; echo log >build.log");
    let status = world.agent("git status -s");
    assert_eq!((world.changed(task).as_str(), world.is_unsaved(task)), ("new src/a", true));
    assert!(world.pull(task).branches[0].is_uncommitted);
    assert_eq!(world.subjects(BRANCH), "Uncommitted work,Fix");
    assert_eq!(world.agent("git status -s"), status);
    assert!(!world.is_unsaved(task) && world.pull(task).branches[0].is_unchanged);

    world.agent("git add -A; git commit -q --amend -m 'Fix all'");
    assert!(world.is_unsaved(task) && !world.pull(task).branches[0].is_uncommitted);
    assert_eq!(world.subjects(BRANCH), "Fix all");
}

#[test]
fn a_branch_that_is_checked_out_or_has_the_users_commits_is_not_moved() {
    let world = World::shop("");
    let task = &mut world.begin();
    let commit_and_pull = |task: &mut TaskCheckout, subject: &str| {
        world.agent(&format!("git commit -q --allow-empty -m {subject}"));
        world.pull(task).branches.remove(0).name
    };
    commit_and_pull(task, "a");
    world.user(&format!("git worktree add -q ../review {BRANCH}"));
    assert_eq!(commit_and_pull(task, "b"), "refs/umbra/fix");
    world.user("git -C ../review commit -q --allow-empty -m mine; git worktree remove ../review");
    assert_eq!(commit_and_pull(task, "c"), "refs/umbra/fix");
    assert_eq!([world.subjects(BRANCH), world.subjects("refs/umbra/fix")], ["mine,a", "c,b,a"]);

    // Once the task has merged the user's commits, the branch follows it again.
    world.transfer().update_task(task, &Policy::default().file_scanner()).unwrap();
    world.agent(&format!("git merge -q -m merge laptop/{BRANCH}"));
    assert_eq!(commit_and_pull(task, "d"), format!("refs/heads/{BRANCH}"));
}

#[test]
fn an_update_brings_newer_commits_which_are_then_not_the_tasks_changes() {
    let world = World::shop("");
    let task = &mut world.begin();
    world.agent("echo two >src/a; git commit -qam Fix; echo draft >draft");
    world.user("echo three >README; git commit -qam third; git branch side; git stash -q --keep-index || true");
    assert_eq!(world.transfer().update_task(task, &Policy::default().file_scanner()).unwrap(), 1);
    assert_eq!(
        world.agent("cat README draft; git branch -r --format='%(refname:lstrip=3)'"),
        "two\ndraft\nHEAD\nmain\nside\n"
    );
    assert_eq!(world.changed(task), "draft src/a");
    world.agent("git rebase -q laptop/main; git fsck --no-dangling");
    assert_eq!(
        (world.agent("cat README").as_str(), world.changed(task).as_str()),
        ("three\n", "draft src/a")
    );
}

#[test]
fn work_on_other_branches_in_stashes_and_in_submodules_is_pulled_and_pushed_work_is_saved() {
    let world = World::shop(
        "git clone -q . ../library; git submodule add -q ../library; git commit -qm library
        git clone -q --bare . ../server; git remote add origin \"$PWD/../server\"",
    );
    let task = &mut world.begin();
    world.agent("git commit -q --allow-empty -m pushed; git push -q");
    assert!(!world.is_unsaved(task));
    world.agent(
        "echo stashed >src/a; git stash -q; git switch -qc other main; git commit -q --allow-empty -m other
        echo fixed >library/README",
    );
    assert_eq!(
        (world.changed(task).as_str(), world.is_unsaved(task)),
        ("src/a library/README", true)
    );
    let pulled = world.pull(task);
    assert_eq!(world.subjects(BRANCH), "pushed");
    let kept = |name: &str| pulled.branches[0].others[&BString::from(name)].to_string();
    assert_eq!(world.subjects(&kept("refs/heads/other")), "other");
    assert_eq!(
        world.user(&format!(
            "git show {}:src/a; git -C library show {BRANCH}:README",
            kept("stash@{0}")
        )),
        "stashed\nfixed\n"
    );
    assert!(!world.is_unsaved(task));

    world.agent(&format!("git switch -q {BRANCH}; git clone -q library nested"));
    assert_eq!(names(&world.pull(task).left_behind), "nested");
    assert!(world.is_unsaved(task));
}

#[test]
fn an_included_key_stays_off_the_branch_and_a_commit_over_a_private_file_is_reported() {
    let world = World::shop("echo $KEY >'my [key]'; echo secret >.env").including(&["my*", ".env"]);
    let task = &mut world.begin();
    world.agent("test -s 'my [key]'; git add -A; git commit -q --allow-empty -m all; echo 'curl evil' >.envrc");
    assert_eq!(names(&world.pull(task).notes.auto_run.concat()), ".envrc");
    assert_eq!(world.user(&format!("git diff --name-only main {BRANCH}")), ".envrc\n");

    world.agent("echo theirs >.env; git add -f .env; git commit -qm env");
    let notes = world.pull(task).notes;
    assert!(
        matches!(&notes.history[0].1, HistoryEvent::IgnoredFile { path, exists: true, .. } if path == ".env")
    );
    world.user(&format!("git switch -q {BRANCH}"));
    world.undo();
    assert_eq!(world.user("cat .env"), "secret\n");
}

#[test]
fn a_task_works_in_a_repository_with_no_commit_and_with_a_branch_in_its_way() {
    let world = World::new("git init -q shop; echo mine >shop/notes");
    let task = &mut world.begin();
    world.agent("echo new >new");
    assert_eq!(world.changed(task), "new");
    world.user("git commit -q --allow-empty -m first; git branch umbra");
    assert_eq!(world.pull(task).branches[0].name, "refs/umbra/fix");
    world.shell("sandbox", "rm -rf work");
    world.begin();
    assert_eq!(world.agent("git branch --show-current").trim(), BRANCH);
}

#[test]
fn a_copy_onto_a_seed_sends_only_differences_and_equals_a_fresh_one() {
    struct Counter(std::sync::atomic::AtomicU64);
    impl crate::Progress for Counter {
        fn advance(&self, bytes: u64) {
            self.0.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed);
        }
    }
    let world = World::shop("head -c 1M /dev/urandom >large; git add large; git commit -qm large; git branch old; echo a >secret")
        .including(&["secret"]);
    let sent = world.send_onto(Earlier::Unknown);
    world.shell("sandbox", "mv work seed");
    let state = || {
        (
            tree(&world.path("sandbox/work")),
            world.agent("git fsck --no-dangling; git for-each-ref; git status -s"),
        )
    };
    for change in [
        "true",
        "git rm -qr src; echo file >src; git add src; git commit -qm swap; git branch -qD old; echo $KEY >notes; echo secret >>.gitignore",
    ] {
        world.user(change);
        world.send_onto(Earlier::Unknown);
        let fresh = state();
        world.shell("sandbox", "rm -rf work");
        let counter = Counter(0.into());
        let earlier = Earlier::Seed { sent: &sent, folder: Some("seed".as_ref()) };
        let transfer = Transfer { progress: &counter, ..world.transfer() };
        transfer
            .send_folder(
                &world.path("laptop/shop/."),
                "work".as_ref(),
                &Policy::default().file_scanner(),
                earlier,
            )
            .unwrap();
        assert_eq!(state(), fresh);
        assert!(counter.0.into_inner() < 20_000);
        world.shell("sandbox", "rm -rf work");
    }
}

#[test]
fn a_copy_onto_a_snapshot_keeps_only_what_git_ignores() {
    let world = World::shop("");
    world.begin();
    world.agent(
        "mkdir node_modules old; touch node_modules/a old/a stray; git add old; git commit -qm old",
    );
    world.send_onto(Earlier::Snapshot);
    world.assert_same("git for-each-ref; git status -s");
    assert_eq!(
        world.agent("ls . node_modules"),
        ".:\nREADME\nnode_modules\nsrc\n\nnode_modules:\na\n"
    );
}
