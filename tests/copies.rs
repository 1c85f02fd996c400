//! Copying files into a sandbox and back. The crate `umbra-transfer` tests each rule in detail.

use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::terminal::Terminal;
use crate::harness::*;

#[test]
fn cp_copies_files_and_folders_both_ways_as_cp_does_and_shows_progress() {
    let home = Home::up();
    let script = r#"mkdir -p 'a tree/empty' back; head -c 3M /dev/urandom >'a tree/-big'; echo x >'a tree/run'
        chmod +x 'a tree/run'; ln -s run 'a tree/link'
        umbra cp 'a tree' dev:; umbra cp 'a tree' :renamed; umbra cp 'a tree/run' 'dev:~/renamed/empty'
        umbra cp 'dev:a tree' back; diff -r --no-dereference 'a tree' 'back/a tree'
        umbra cp dev:renamed/empty/run copy; test -x copy; test -x 'back/a tree/run'
        umbra cp dev:/proc/version /dev/stdout | grep Linux; umbra cp dev:/proc/version version; test -s version
        umbra ssh -- sh -ec 'git init -qb trunk new; cd new; echo plain >head; git add .; git -c user.name=a -c user.email=a@b commit -qm one'
        umbra cp dev:new .; grep plain new/head; git -C new log trunk | grep one; test -z "$(git -C new status -s)""#;
    home.laptop(script).ok();
    home.run("cp dev:missing .").fails(1, "No such file");
    home.run("cp one two").fails(4, "CVM:PATH");
    // A FIFO with no writer stalls the copy, so the progress bar stays on the screen.
    home.sh("mkfifo slow").ok();
    Terminal::open(&home, 100, 10).enter("umbra cp dev:slow .").shows("] 0 B/0 B");
}

#[test]
fn run_brings_changes_and_commits_back_and_no_hook_configuration_or_way_out() {
    let home = Home::new();
    let before = "git init -qb main project; cd project; mkdir .hooks ../outside; ln -s ../outside out; git config core.hooksPath .hooks
        echo old | tee edited deleted both >.hooks/pre-commit; git add .; git -c user.name=a -c user.email=a@example.test commit -qm first";
    home.laptop(before).ok();
    let config = std::fs::read(home.file("project/.git/config")).unwrap();
    let agent = r#"echo ready; read go; echo new | tee edited both >added; rm deleted; ln -s added fine
        git add .; git -c user.name=a -c user.email=a@example.test commit -qm second
        git config core.fsmonitor evil; mkdir -p .git/hooks; echo evil | tee .git/hooks/post-checkout >.hooks/pre-commit; echo . >.git/commondir
        git init -q --bare bare; git -C bare config core.fsmonitor evil; mkdir sub; echo 'gitdir: ../bare' >sub/.GIT
        rm out; mkdir out; echo evil >out/file; ln -s /etc/passwd absolute; ln -s ../.. sub/up; ln -s .git/config sneaky
        cp /bin/true setuid; chmod 4755 setuid; mkfifo pipe; exit 5"#;
    let mut run = home.spawn(&format!(
        "run --copy project --copy-back -- bash -ec {}",
        shlex::try_quote(agent).unwrap()
    ));
    run.expect("ready");
    home.write("project/both", "mine\n");
    run.finish(b"\n").fails(5, "both has changed here too").fails(5, "could change git's hooks");
    assert_eq!(std::fs::read(home.file("project/.git/config")).unwrap(), config);
    let after = "cd project; cat edited fine both both.sandbox .hooks/pre-commit; git log --format=%s; stat -c %a setuid; ls -A ../outside
        for gone in deleted .git/hooks/post-checkout .git/commondir bare/HEAD sub/.GIT absolute sub/up sneaky pipe; do
            [ ! -e $gone ] && [ ! -L $gone ] || echo $gone; done";
    assert_eq!(home.laptop(after).ok(), "new\nnew\nmine\nnew\nold\nsecond\nfirst\n755\n");
    assert_eq!(column(&home.json("cvm list"), "name"), ["gateway"]);
}

/// Runs `script` with `--copy-back` in a copy of the folder `project`.
fn copy_back(home: &Home, options: &str, script: &str) -> Outcome {
    let script = format!(
        "git config --global user.name a; git config --global user.email a@example.test; {script}"
    );
    home.run(&format!(
        "run --copy project --copy-back {options} -- bash -ec {}",
        shlex::try_quote(&script).unwrap()
    ))
}

#[test]
fn copy_back_neither_loses_work_nor_damages_the_repository_or_hides_changes() {
    let home = Home::new();
    let before = "git config --global user.name a; git config --global user.email a@example.test
        git init -qb main library; git -C library commit -qm library --allow-empty
        git init -qb main project; cd project; mkdir folder; echo old | tee file folder/inner >Makefile
        git -c protocol.file.allow=always submodule -q add ../library; git add .; git commit -qm first; git branch kept";
    home.laptop(before).ok();
    let agent = "rm -r file folder; mkdir file; echo work | tee file/new >folder; git -C library commit -qm inner --allow-empty
        git checkout -qb feature; git add .; git commit -qm second; git branch -qD kept; git replace HEAD main
        git update-index --skip-worktree Makefile; echo hidden >Makefile";
    assert_eq!(
        copy_back(&home, "", agent).fails(0, "Brought back").stderr.matches("warning").count(),
        0
    );
    let look = "cd project; cat file/new folder; git log --format=%s; git -C library log -1 --format=%s; git status -s; git branch --format='%(refname:short)'";
    let seen = "work\nwork\nsecond\nfirst\ninner\n M Makefile\nfeature\nkept\nmain\n";
    assert_eq!(home.laptop(look).ok(), seen);

    copy_back(&home, "", "rm -rf .git").ok();
    assert_eq!(home.laptop(look).ok(), seen);
    copy_back(&home, "", "git commit -q --amend -m rewritten")
        .warns("on the branch feature.sandbox");
    assert_eq!(
        home.laptop("cd project; git log -1 --format=%s; git log -1 --format=%s feature.sandbox")
            .ok(),
        "second\nrewritten\n"
    );
    copy_back(&home, "--ttl 30s", "echo late >late; sleep 600").fails(255, "time to live");
    assert!(home.file("project/late").exists());
}

#[test]
fn nothing_that_git_would_run_comes_back_however_deep_it_is_kept_nor_a_link_by_way_of_another() {
    let home = Home::new();
    let before = "mkdir outside; git init -q project; cd project; ln -s ../outside out; git config include.path ../first.cfg
        git config -f first.cfg includeIf.onbranch:other.path sub/second.cfg; mkdir sub; git config -f sub/second.cfg include.path third.cfg
        git init -q nested; git -C nested config core.hooksPath hooks; chown -R 61234 nested";
    home.laptop(before).ok();
    copy_back(&home, "", "mkdir nested/hooks; echo '#' | tee sub/third.cfg nested/hooks/pre-commit sub/fine >nested/fine; ln -s out dist").ok();
    assert_eq!(
        home.laptop("cd project; ls . nested sub").ok(),
        ".:\nfirst.cfg\nnested\nout\nsub\n\nnested:\nfine\n\nsub:\nfine\nsecond.cfg\n"
    );
    home.ok("up");
    home.sh("mkdir out; touch out/planted").ok();
    home.run("cp dev:out project").fails(1, "is a link");
    home.ok("cp dev:out project/out");
}

/// A checkout at `project`, with work in progress and an ignored `.env`.
pub(crate) const PROJECT: &str = "git init -qb main project; cd project; git config user.name a; git config user.email a@example.test
    printf '.env\\nnode_modules/\\n.venv/\\n' >.gitignore; echo one >file; git add .; git commit -qm first
    echo secret >.env; mkdir node_modules; touch node_modules/a; echo draft >notes; echo edited >file";

#[test]
fn the_guides_command_leaks_nothing_tells_what_it_has_done_and_can_be_undone() {
    let home = Home::new();
    let key = leaked_key();
    home.laptop(&format!(
        "{PROJECT}; echo {key} >token; git remote add origin https://me:{key}@host.test/a"
    ))
    .ok();
    let look = "cd project; git status -sb --ignored; git for-each-ref; cat .env file notes";
    let before = home.laptop(look).ok();
    let agent = "grep -rl -e secret -e ghp_ . || echo clean; git stash -uq; git checkout -qb feature
        mkdir -p .venv/bin; echo evil | tee .venv/bin/activate .envrc >.env; git add -f .env; git commit -qm forced";
    let outcome = copy_back(&home, "", agent);
    assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(0), "clean\n"), "{outcome:?}");
    outcome
        .stderr
        .has("Stayed here, since git ignores them: .env, node_modules/.")
        .has("Stayed here, since they hold a key: token.")
        .has("Deleted: notes")
        .has("is under refs/umbra/run-")
        .has("HEAD is now on feature")
        .has("overwrites your .env, which is not in git")
        .has("Not brought back, since git ignores them: .env, .venv/. They are kept for 14 days in")
        .has("you had not committed them: file, notes")
        .has("read them first: .envrc");
    assert!(home.files_with("evil").iter().any(|path| path.ends_with("left/.venv/bin/activate")));
    home.laptop("cd project; test ! -e .venv; git show HEAD:.env >.env; umbra undo").ok();
    assert_eq!(home.laptop(look).ok(), before);
    home.run("undo project").fails(1, "there is no copy into");
    home.ok("undo --redo project");
    assert_eq!(home.laptop("cd project; git branch --show-current").ok(), "feature\n");

    copy_back(
        &home,
        "--include .env --include .venv",
        "grep secret .env; mkdir .venv; touch .venv/a",
    )
    .ok();
    assert!(home.file("project/.venv/a").exists());
    home.run("run --include .env -- true").fails(4, "--copy");
}

#[test]
fn a_worktree_with_lfs_files_works_in_the_sandbox_and_files_that_only_root_can_read_come_back() {
    let home = Home::new();
    let before = "git config --global user.name a; git config --global user.email a@example.test; git lfs install --skip-repo
        git init -qb main repository; cd repository; git lfs track '*.bin'; echo large >a.bin; git add .; git commit -qm first
        git worktree add -q -b topic ../project";
    home.laptop(before).ok();
    let agent = "git status -sb; echo larger >a.bin; git commit -qam second; sudo install -D -m 600 a.bin closed/b; sudo chmod 700 closed";
    assert_eq!(copy_back(&home, "", agent).ok(), "## topic\n");
    let look = "cd repository; git show topic:a.bin | head -c 7; git show topic:a.bin | git lfs smudge; cat ../project/closed/b; git -C ../project status -s";
    assert_eq!(home.laptop(look).ok(), "versionlarger\nlarger\n?? closed/\n");
}

#[test]
fn a_copy_that_is_killed_at_any_moment_leaves_the_folder_as_it_was_or_undoable() {
    let home = Home::up();
    home.laptop(&format!("{PROJECT}; seq 300 | xargs touch; git add .; git commit -qm many; cd ..; umbra cp project dev:")).ok();
    home.sh("cd project; git checkout -qb side; for n in {1..300}; do echo $n >$n; done; mkdir new; touch new/a; git commit -qam changed; git branch -f main").ok();
    let look = "cd project; git status -sb --ignored; git for-each-ref; find . -name .git -prune -o -printf '%p %s\n' | grep -v '^. ' | sort";
    let before = home.laptop(look).ok();
    // Each round kills the copy as soon as one of these files appears or changes.
    let has_in_home =
        |name: &str| files_in(&home.path().join("transfers")).iter().any(|it| it.ends_with(name));
    let has_changed =
        |name: &str| home.file("project").join(name).metadata().is_ok_and(|it| it.len() > 0);
    let moments: [&dyn Fn() -> bool; _] = [
        &|| has_in_home("100"),
        &|| has_in_home("before/100"),
        &|| has_changed("1"),
        &|| has_changed("200"),
        &|| has_changed(".git/refs/heads/side"),
    ];
    for has_come in moments {
        let mut copy = Running::start(
            home.program(env!("CARGO_BIN_EXE_umbra"))
                .args(["cp", "dev:project", "."])
                .process_group(0),
        );
        let process = Pid::from_child(&copy.0);
        while !has_come() && !copy.has_ended() {}
        if !copy.has_ended() {
            kill_process_group(process, Signal::KILL).unwrap();
        }
        drop(copy);
        home.run("undo project");
        assert_eq!(home.laptop(look).ok(), before);
        assert_eq!(files_in(&home.path().join("transfers/scratch")), [] as [std::path::PathBuf; 0]);
        assert!(has_in_home("summary") || !has_in_home("after"));
        std::fs::remove_dir_all(home.path().join("transfers/copies")).ok();
    }
}

#[test]
fn a_full_disk_on_either_side_leaves_the_folder_as_it_was() {
    let home = Home::up();
    home.sh("mkdir small; sudo mount -t tmpfs -o size=2m,uid=dev none small; echo old >small/a; mkdir many; cd many; echo new | tee {1..50} >a").ok();
    home.laptop("mkdir folder; echo new >folder/a; head -c 3M /dev/urandom >folder/b").ok();
    home.run("cp folder/. dev:small").fails(1, "failed in the sandbox");
    home.run("cp folder/b dev:small/a").fails(1, "failed in the sandbox");
    assert_eq!(home.sh("ls -A small; cat small/a").ok(), "a\nold\n");

    // This disk has room, but runs out of inodes in the middle of the copy.
    let script = "mkdir small; mount -t tmpfs -o nr_inodes=20 none small; cd small; echo old | tee 1 >a
        umbra cp dev:many/. . || ls -A | xargs; cat 1 a; mount -o remount,nr_inodes=99 .; umbra cp dev:many/. .; cat 1; umbra undo >&2; cat *";
    let outcome =
        home.laptop(&format!("unshare --mount sh -ec {}", shlex::try_quote(script).unwrap()));
    assert_eq!(outcome.warns("No space left"), "1 a\nold\nold\nnew\nold\nold\n");
}
