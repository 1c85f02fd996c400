//! Work that is not on a task's branch, and tasks that break their sandboxes.

use super::*;

#[test]
fn work_in_worktrees_other_branches_and_private_files_is_shown_and_never_dropped_unasked() {
    let home = Home::up().in_checkout();
    home.laptop("echo mine >.env").ok();
    home.ok("task start fix --include .env -- git worktree add -q ../side");
    home.run("task diff fix").warns("has changed nothing");

    home.in_task(
        "fix",
        "echo beside >../side/new; git worktree add -q --detach trees/inner; echo within >trees/inner/new",
    );
    let diff = home.run("task diff fix");
    diff.stderr.lacks("warning");
    diff.ok().has("worktree side:").has("+beside").has("+within").lacks("Subproject");
    home.run("task drop fix").fails(4, "neither pulled nor pushed");
    home.ok("task pull fix").has("worktree inner is at refs/umbra/task-fix/");
    home.git("log -p --glob=refs/umbra").has("+beside").has("+within");
    home.run("task diff fix").warns("has changed nothing");

    home.in_task("fix", "echo two >src/a; git commit -qam Two; git switch -q main");
    assert_eq!([&home.task("fix")["commits"], &home.task("fix")["changed"]], [1, 1]);
    home.ok("task pull fix").lacks("rewritten");
    home.in_task("fix", "git branch -f umbra/alice/fix main");
    let pulled = home.git("rev-parse --short=12 umbra/alice/fix");
    home.ok("task pull fix").has("rewritten or dropped").has(pulled.trim());

    home.in_task(
        "fix",
        "echo more >>.env; git update-index --assume-unchanged src/a; echo b >src/a",
    );
    assert_eq!(home.json("task pull fix")["left_behind"], json!([".env", "src/a"]));
    home.run("task drop fix").fails(4, "neither pulled nor pushed");
}

#[test]
fn a_pull_says_why_it_cannot_write_the_branch_and_a_dropped_snapshot_is_forgotten() {
    let home = Home::up().in_checkout();
    home.laptop("git branch umbra/alice/fix/old; echo mine >notes").ok();
    home.ok("task start fix -- true");
    home.ok("task pull fix").has("beside your branch umbra/alice/fix/old").has("git stash");

    home.ok("cvm snapshot task-fix installed");
    home.ok("config set snapshot task-fix:installed");
    home.ok("task drop fix --yes");
    home.ok("task start next -- true");
}

#[test]
fn a_broken_sandbox_gives_an_error_and_never_a_success_or_a_hang() {
    let home = Home::up().in_checkout();
    home.ok("task start shell -- sed -i '1i exit' /home/dev/.bashrc");
    for command in ["start shell -- false", "shell shell -- false"] {
        home.run(&format!("task {command}")).fails(255, "umbra ssh --rescue --cvm task-shell");
    }
    home.run("task update shell").fails(1, "--rescue");

    home.ok("task start etc --detach -- sh -c 'sudo rm -rf /etc; exit 5'");
    home.run("task wait etc").fails(5, "");
    home.run("task logs etc").fails(1, "--rescue");
    home.ok(
        "task start usr --detach -- sh -c 'sudo rm -f /etc/passwd /usr/bin/setpriv; sleep 600'",
    );
    eventually("it is broken", || home.run("task shell usr -- true").code != Some(0));
    home.run("task wait usr").fails(255, "--rescue");
}
