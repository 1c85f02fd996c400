//! Nothing that a sandbox does can destroy or silently change the laptop's files.

use super::*;
use crate::Refusal;

const WORK_IN_PROGRESS: &str =
    "echo secret >.env; echo draft >notes; echo edited >src/a; echo $KEY >token";

#[test]
fn cleaning_the_sandbox_spares_unsent_files_and_can_be_undone() {
    for agent in ["git stash -uq", "git clean -qfdx; git checkout -q ."] {
        let world = World::shop(WORK_IN_PROGRESS);
        let before = world.state();
        let received = world.run(agent);
        assert_eq!(names(&received.uncommitted), "notes src/a");
        assert_eq!(world.user("cat .env src/a; test -s token; test ! -e notes"), "secret\none\n");
        world.undo();
        assert_eq!(world.state(), before);
    }
}

#[test]
fn only_changed_files_are_downloaded() {
    let world = World::shop("");
    let sent = world.send("shop");
    world.replace_program("tar", "#!/bin/sh\ntee -a ../asked | /usr/bin/tar \"$@\"");
    // An edit that keeps the size and mtime, and then two folders that swap names.
    world.agent("cp -p README old; echo TWO >README; touch -r old README; rm old");
    world.copy_back(sent.baseline);
    world.receive("work/.", "shop");
    world.receive("work/.", "shop");
    assert_eq!(world.agent("tr '\\0' ' ' <../asked"), "README README ");
    world.shell("bin", "rm tar");
    world.user("mkdir other; echo ONE >other/a");
    world.run("mv src was; mv other src; mv was other");
    for _ in 0..2 {
        assert_eq!(
            names(&world.run("echo more >>.gitignore; git commit -qm more .gitignore").uncommitted),
            ""
        );
    }
    assert_eq!(world.user("cat README src/a other/a"), "TWO\nONE\none\n");
}

#[test]
fn removing_ignore_rules_does_not_let_ignored_files_come_back() {
    let agent = "rm .gitignore; mkdir -p .venv/bin .claude; echo evil | tee .env .venv/bin/activate .claude/settings.local.json >fine";
    let script = "echo secret >.env; echo settings.local.json >.git/info/exclude";
    let world = World::shop(script);
    let received = world.run(agent);
    let ignored = ".claude/settings.local.json .env .venv/";
    assert_eq!(names(&received.ignored), ignored);
    assert_eq!(world.user("cat .env fine; test ! -e .venv; ls .claude"), "secret\nevil\n");
    assert_eq!(fs::read(received.kept_in.unwrap().join(".venv/bin/activate")).unwrap(), b"evil\n");

    // The files also stay out on a second `cp`, when the first has emptied the laptop's `.gitignore`.
    let world = World::shop(script);
    world.send("shop");
    world.agent(&format!("{agent}; : >.gitignore"));
    for _ in 0..2 {
        assert_eq!(names(&world.receive("work/.", "shop").ignored), ignored);
    }
    world.receive("work/.venv", "shop");
    let world = world.including(&[".env"]);
    world.receive("work/.", "shop");
    assert_eq!(world.user("cat .env .venv/bin/activate"), "evil\nevil\n");
}

#[test]
fn the_agent_cannot_hide_a_new_file_by_ignoring_it() {
    let world = World::shop("");
    let received = world.run(
        "mkdir cache; echo '*' >cache/.gitignore; touch cache/evil hidden forced seen
        printf 'hidden\\nforced\\n' >>.gitignore; git add -f forced; git commit -qm forced",
    );
    assert_eq!(names(&received.ignored), "cache/ hidden");
    let output = world.user("git status -s --ignored; ls");
    assert_eq!(output, " M .gitignore\n?? seen\nREADME\nforced\nseen\nsrc\n");
}

#[test]
fn an_exposed_file_is_reported_and_not_sent_later() {
    let world = World::shop("echo secret >.env; touch a.log");
    assert_eq!(names(&world.run("echo '*.log' >.gitignore").exposed), ".env");
    world.run("test ! -e .env; echo evil >.env");
    assert_eq!(world.user("cat .env"), "secret\n");
    world.user("git add .env");
    world.run("test -e .env");
}

#[test]
fn many_ignored_files_are_left_in_the_sandbox() {
    let world = World::shop("");
    for (agent, is_left) in [
        ("seq 2000 | xargs touch", false),
        ("seq 2001 | xargs touch", true),
        ("truncate -s 65M large", true),
    ] {
        let received = world.run(&format!("mkdir node_modules; cd node_modules; {agent}"));
        assert_eq!(received.has_uncopied_ignored, is_left);
        assert_eq!(received.kept_in.is_none(), is_left);
        assert_eq!(names(&received.ignored), "node_modules/");
    }
}

#[test]
fn files_that_tools_run_automatically_are_reported() {
    let world =
        World::shop("echo old >src/env.sh; ln -s src/env.sh .envrc; git add .; git commit -qm env");
    let received = world.run(
        "mkdir .vscode .claude; touch .vscode/tasks.json .claude/settings.json src/.envrc plain; echo new >src/env.sh
        git stash -uq; git checkout -qb side; touch .mcp.json; git add .; git commit -qm side; git checkout -q main; git stash pop -q",
    );
    let named = ".claude/settings.json src/.envrc src/env.sh .mcp.json .vscode/tasks.json";
    assert_eq!(names(&received.auto_run.concat()), named);
}

#[test]
fn a_second_conflict_on_one_file_overwrites_nothing() {
    let world = World::shop("");
    for round in 1..=3 {
        world.run_while(
            &format!("echo theirs {round} >README"),
            &format!("echo mine {round} >README"),
        );
    }
    let all = "mine 3\ntheirs 1\ntheirs 2\ntheirs 3\n";
    assert_eq!(world.user("cat README README.sandbox README.sandbox-2 README.sandbox-3"), all);
}

#[test]
fn a_withheld_or_locally_changed_file_is_neither_replaced_nor_deleted() {
    let world = World::shop("echo $KEY >token");
    let received =
        world.run_while("echo theirs | tee token >new; rm -r src", "echo mine | tee new >src/a");
    assert_eq!(names(&received.spared), "src/a");
    let output = world.user("grep -c ghp token; cat token.sandbox new new.sandbox src/*");
    assert_eq!(output, "1\ntheirs\nmine\ntheirs\nmine\n");
}

#[test]
fn files_and_folders_take_each_others_places_and_modes_are_kept() {
    let world = World::shop(
        "mkdir logs; touch logs/a logs/b.log; chmod 600 .gitignore src/a; ln -s src link",
    );
    let before = world.state();
    world.run("rm -r README logs link; mkdir README link; touch README/a link/a logs; chmod +x src/a; echo '#' >>.gitignore");
    let inspect = "stat -c '%n %a' .gitignore src/a; ls README link logs logs.sandbox | xargs";
    let output = world.user(inspect);
    assert_eq!(output, ".gitignore 600\nsrc/a 700\nlogs.sandbox README: a link: a logs: b.log\n");
    world.undo();
    assert_eq!(world.state(), before);
}

#[test]
fn cp_onto_an_edited_checkout_keeps_head_and_reports_replaced_files() {
    let world = World::shop("");
    world.send("shop");
    world.agent("git checkout -qb feature; echo theirs | tee README >src/a; git commit -qam third; rm src/b");
    world.user("echo mine >README; git add README");
    let before = world.state();
    let received = world.receive("work/.", "shop");
    assert_eq!(names(&received.replaced), "README src/a");
    assert_eq!(names(&received.uncommitted), "README");
    let inspect = "git branch --show-current; git log -1 --format=%s feature; cat README src/b; git show :README";
    assert_eq!(world.user(inspect), "main\nthird\ntheirs\none\nmine\n");
    world.undo();
    assert_eq!(world.state(), before);
}

#[test]
fn a_case_only_rename_deletes_nothing_where_case_is_ignored() {
    let world = World::shop("git config core.ignoreCase true");
    let received = world.run("mv README readme; echo three >readme; touch twin TWIN");
    assert_eq!(world.user("cat README; ls"), "three\nREADME\nTWIN\nsrc\n");
    assert_eq!(received.refused, [("twin".into(), Refusal::NoFreeName)]);
}

#[test]
fn output_from_shell_startup_files_is_skipped() {
    let world = World::shop("");
    world.replace_program("bash", "#!/bin/sh\nprintf 'Welcome\\nto'; exec /bin/bash \"$@\"");
    world.run("echo three >README; git commit -qam third");
    assert_eq!(world.user("cat README; git log -1 --format=%s"), "three\nthird\n");
}

#[test]
fn an_ignored_gitignore_has_no_effect() {
    let world = World::shop("echo secret >src/a.log");
    let received = world.run(r"echo payload >.gitignore; printf '*.log\n.gitignore\n!payload\n' >src/.gitignore; touch src/payload");
    assert_eq!(names(&received.ignored), "src/.gitignore src/payload");
    assert_eq!(names(&received.exposed), "src/a.log");
    world.run("test ! -e src/a.log; echo '!payload' >src/.gitignore; touch src/payload");
    world.user("test ! -e src/payload; test -e src/.gitignore");
}

#[test]
fn a_replaced_skip_worktree_file_is_reported_as_uncommitted() {
    let world = World::shop("git update-index --skip-worktree README; echo local >README");
    assert_eq!(names(&world.run("echo theirs | tee README >src/a").uncommitted), "README");
}
