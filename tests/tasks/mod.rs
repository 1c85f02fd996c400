//! Tasks that run ordinary commands. `agents.rs` has those that run agents, and `work.rs` the unusual
//! places in which a task may leave its work.

mod agents;
mod work;

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use umbra_client::cvm::snapshot;

use crate::harness::network::Machine;
use crate::harness::terminal::Terminal;
use crate::harness::*;

impl Home {
    fn task(&self, name: &str) -> Value {
        self.json("task list")
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == name)
            .unwrap()
            .clone()
    }

    /// Runs a shell script in a task's checkout.
    #[track_caller]
    fn in_task(&self, name: &str, script: &str) -> String {
        self.ok(&format!("task shell {name} -- bash -euc {}", shlex::try_quote(script).unwrap()))
    }

    #[track_caller]
    fn git(&self, arguments: &str) -> String {
        self.laptop(&format!("git {arguments}")).ok()
    }

    /// Gives the home a desktop, whose notifications go to the file `notified`.
    fn with_desktop(self) -> Self {
        self.write("notify-send", "#!/bin/sh\necho \"$@\" >>\"$HOME/notified\"\n");
        std::fs::set_permissions(self.file("notify-send"), PermissionsExt::from_mode(0o755))
            .unwrap();
        let path = format!("{}:{}", self.file("").display(), std::env::var("PATH").unwrap());
        self.with("PATH", path)
    }

    #[track_caller]
    fn is_notified(&self, text: &str) {
        eventually(text, || {
            std::fs::read_to_string(self.file("notified")).is_ok_and(|it| it.contains(text))
        });
    }
}

#[test]
fn a_task_is_reviewed_pulled_updated_forked_and_dropped() {
    let home = Home::up().in_checkout().with("TZ", "Asia/Tokyo").with("LANG", "de_DE.UTF-8");
    home.laptop("echo mine >notes; echo PASSWORD=hunter2 >.env").ok();
    let work = r#"cat - notes; test ! -e .env; date +%Z; locale decimal_point; echo oops >&2
        echo two >src/a; git commit -qm Fix src/a; printf 'a\033[2Jb\n' >draft; exit 7"#;
    let ended = home
        .feed(&format!("task start fix -- sh -ec {}", shlex::try_quote(work).unwrap()), "input\n");
    assert_eq!(ended.fails(7, "oops").stdout, "input\nmine\nJST\n,\n");
    let repository = home.file("shop");
    assert_eq!(
        home.json("task list"),
        json!([{"name": "fix", "repository": repository, "branch": "umbra/alice/fix", "cvm": "task-fix", "state": "failed", "commits": 1, "changed": 2}])
    );
    home.ok("task logs fix").has("mine\n").has("JST\n").has("oops");
    home.run("task wait fix").fails(7, "");
    home.ok("task diff fix").has("+two").has(r"+a\u{1b}[2Jb").lacks("\x1b").lacks("notes");
    home.ok("task diff fix --stat").has("2 files changed");
    assert_eq!(home.sh("hostname; git config user.name; date +%Z").ok(), "dev\nAlice A\nJST\n");

    home.run("task drop fix").fails(4, "neither pulled nor pushed");
    let status = home.git("status -sb");
    home.ok("task pull fix").has("umbra/alice/fix is now at").has("uncommitted work");
    assert_eq!(
        home.git("log --format=%an:%s main..umbra/alice/fix"),
        "Alice A:Uncommitted work\nAlice A:Fix\n"
    );
    assert_eq!(home.git("status -sb"), status);

    home.git("commit -q --allow-empty -m Newer");
    home.ok("task update fix").has("1 new commit");
    home.in_task("fix", "git merge -q -m Merge laptop; sudo touch /installed");
    home.ok("task fork fix other").has("umbra/alice/other");
    home.in_task(
        "other",
        "test -e /installed; rm draft notes; git commit -q --allow-empty -m Other",
    );
    home.in_task("fix", "test -e draft");
    home.ok("task stop other");
    assert_eq!(column(&home.json("task list"), "state"), ["failed", "stopped"]);
    home.ok("task pull other");
    assert_eq!(home.cvm("task-other")["state"], "stopped");
    home.git("log --format=%s umbra/alice/other").has("Other\nMerge\n").has("Newer");
    home.ok("task drop other");

    // A new task inherits nothing, and a wrecked one still gives up its work.
    home.ok("task start fresh -- sh -c '! test -e /installed -o -e draft'");
    home.in_task("fix", "echo rescued >src/a; echo exit >~/.bashrc; sudo rm /usr/bin/git");
    home.laptop("git worktree add -q ../review umbra/alice/fix").ok();
    home.run("task pull fix").warns("--rescue").has("git merge refs/umbra/fix");
    assert_eq!(home.git("show refs/umbra/fix:src/a"), "rescued\n");
    home.ok("task drop fix");
    assert_eq!(column(&home.json("cvm list"), "name"), ["gateway", "dev", "task-fresh"]);
    home.run("task pull fix").fails(1, "no task called fix");
}

#[test]
fn three_tasks_listen_on_the_same_port_and_their_ends_are_announced() {
    let home = Home::up().in_checkout().with_desktop();
    let serve = "echo $UMBRA_TASK >name; python3 -um http.server 8000 & until [ -e end ]; do sleep 0.1; done; kill $!";
    let starts = ["a", "b", "c"]
        .map(|name| home.spawn(&format!("task start {name} --detach -- sh -c '{serve}'")));
    for start in starts {
        start.finish(b"").ok();
    }
    for name in ["a", "b", "c"] {
        let fetched = home.in_task(
            name,
            "curl -sS --retry 30 --retry-all-errors --retry-delay 1 localhost:8000/name",
        );
        assert_eq!(fetched.trim(), name);
    }
    assert_eq!(column(&home.json("task list"), "state"), ["working"; 3]);
    home.run("task start a --detach -- true").fails(255, "running another command");
    home.run("task wait a --timeout 0.2").fails(124, "still running");
    let _plain = home.spawn("ssh -- sleep 600");
    eventually("ps has every session", || column(&home.json("ps"), "cvm").len() == 4);
    home.ok("ps").has("task-b").has("attached").has("sleep 600");

    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _tunnel = home.spawn(&format!("tunnel --task b {port}:8000"));
    eventually("the tunnel leads to b", || {
        home.laptop(&format!("curl -s 127.0.0.1:{port}/name")).stdout == "b\n"
    });

    let mut following = home.spawn("task logs c --follow");
    following.expect("Serving HTTP");
    let waiting = home.spawn("task wait c");
    home.in_task("c", "touch end");
    waiting.finish(b"").ok();
    following.finish(b"").ok();
    home.is_notified("Task c is done");
    Terminal::open(&home, 120, 50)
        .enter("umbra top")
        .shows("Tasks: 3")
        .shows("done")
        .shows("working");

    home.run("down").fails(4, "task-a in task-a");
    home.ok("down --yes");
    assert_eq!(column(&home.json("task list"), "state"), ["stopped", "stopped", "done"]);
    home.ok("task start a --detach");
    assert_eq!(home.task("a")["state"], "working");
}

#[test]
fn a_pull_under_sudo_leaves_the_repository_to_its_owner() {
    let home = Home::up().in_checkout();
    home.laptop("git lfs install --local; git lfs track '*.bin'; chown -R 61234:61234 .").ok();
    home.ok("task start fix -- sh -ec 'git lfs install; echo data >a.bin; git add .; git commit -qm Add'");
    home.ok("task pull fix");
    assert_eq!(home.git("log -1 --format=%s umbra/alice/fix"), "Add\n");
    assert_eq!(home.laptop("find . ! -user 61234").ok(), "");
}

#[test]
fn tasks_in_one_sandbox_are_separate_clones() {
    let home = Home::up().in_checkout();
    home.ok("task start a --cvm dev -- touch from-a");
    home.ok("task start b --cvm dev --detach -- sh -c 'setsid sleep 600 & sleep 600'");
    home.ok("task fork a c");
    assert_eq!(
        home.sh("ls tasks/*/from-a; git -C tasks/c branch --show-current").ok(),
        "tasks/a/from-a\ntasks/c/from-a\numbra/alice/c\n"
    );
    home.ok("task stop b");
    assert_eq!(column(&home.json("task list"), "state"), ["done", "stopped", "stopped"]);
    assert_eq!(column(&home.json("task list"), "changed"), ["1", "0", "1"]);
    home.ok("task drop b");
    home.ok("task drop a --yes");
    assert_eq!(home.sh("ls tasks; ! pgrep -x sleep").ok(), "c\n");
}

#[test]
fn on_a_host_later_tasks_start_from_a_seed_or_from_the_chosen_snapshot() {
    let machine = Machine::new();
    let (home, server) = (machine.home().in_checkout(), machine.home());
    let _host = home.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    home.ok("team set default-host build");
    home.ok("cvm launch --role gateway");
    home.laptop("head -c 8M /dev/urandom >large; git add large; git commit -qm large").ok();
    let traffic =
        || machine.sh("awk '/lo:/ { print $2 }' /proc/net/dev").trim().parse::<u64>().unwrap();
    home.ok("task start a -- sh -c 'mkdir node_modules; touch node_modules/a stray; rm large'");
    home.laptop("echo newer >src/a; git commit -qam newer").ok();
    let before = traffic();
    home.ok("task start b -- sh -ec 'grep newer src/a; test -z \"$(git status -s --ignored)\"; git fsck'");
    assert!(traffic() - before < 4 << 20);

    home.ok("cvm snapshot task-a installed");
    home.run("config set snapshot task-a:other").fails(1, "no snapshot called other");
    home.ok("config set snapshot task-a:installed");
    assert_eq!(home.ok("task start c -- git status -s --ignored"), "!! node_modules/\n");
    home.ok("task pull a");
    home.run("task drop a").fails(4, "its snapshots installed");
}

#[ignore = "writes a log of 140 MiB and takes 100 snapshots, which takes minutes beside other tests"]
#[test]
fn a_task_and_its_snapshots_are_taken_up_to_their_limits() {
    let home = Home::up().in_checkout();
    let name = "n".repeat(50);
    home.run(&format!("task start {name}n -- true")).fails(255, "50");
    home.laptop("mkdir ~/.claude; truncate -s 257M ~/.claude/CLAUDE.md").ok();
    let noise = "yes $(printf %01000d 0) | head -c 140M; echo; echo the-end";
    home.run(&format!("task start {name} --detach -- sh -c '{noise}'")).warns("256 MiB");
    home.ok(&format!("task wait {name}"));
    let log = home.ok(&format!("task logs {name}"));
    assert!(log.ends_with("the-end\n") && (64..128).contains(&(log.len() >> 20)), "{}", log.len());

    let client = home.client();
    let cvm = client.cvm("dev").unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for number in 0..100 {
        let take = snapshot::Action::Take(number.to_string().parse().unwrap());
        runtime.block_on(snapshot::apply(&client, &cvm, take)).unwrap();
    }
    home.run("cvm snapshot dev more").fails(1, "100 snapshots");
}
