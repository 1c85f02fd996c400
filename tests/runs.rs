//! The end of a `run`: its CVM is deleted, but never with work that has not been collected.

use rustix::process::{Pid, Signal, kill_process};

use crate::copies::PROJECT;
use crate::harness::network::Machine;
use crate::harness::*;

#[test]
fn a_throwaway_cvm_ends_at_its_time_to_live_even_if_run_was_killed() {
    let home = Home::new();
    home.ok("run -- true");
    let mut run = home.spawn("run --ttl 30s -- sh -c 'echo in; sleep 600'");
    run.expect("in\n");
    let node = home.json("cvm list")[1]["pid"].as_i64().unwrap() as i32;
    let sandbox = home.sandbox_pid();
    drop(run);
    // A run's node may stop sooner, because its client has gone. This one has only its time to live.
    home.ok("cvm launch brief --ttl 30s");
    let processes = [node, sandbox, home.pid("brief")];
    eventually("the nodes and the sandbox have ended", || !processes.into_iter().any(is_alive));
    assert_eq!(column(&home.json("cvm list"), "name"), ["gateway"]);
    home.ok("run -- true");
    assert!(!files_in(&home.path()).iter().any(|path| path.ends_with("sandbox")));
    eventually("its disk is deleted", || {
        !files_in(&home.path()).iter().any(|path| path.ends_with("upper"))
    });
}

/// Starts a `run --copy-back`, and returns once its command has made a commit. The command keeps
/// running.
fn start_work(home: &Home, options: &str) -> Running {
    let agent = "echo work >file; git commit -qam work; rm notes; echo done; sleep 600";
    let mut run =
        home.spawn(&format!("run --copy project --copy-back {options} -- sh -ec '{agent}'"));
    run.expect("done\n");
    run
}

fn assert_work_is_back(home: &Home) {
    let look = "cd project; cat file .env; git log -1 --format=%s; git status -s; test ! -e notes";
    assert_eq!(home.laptop(look).ok(), "work\nsecret\nwork\n");
    assert_eq!(column(&home.json("cvm list"), "name"), ["gateway"]);
    assert_eq!(home.json("status")["uncollected"], serde_json::json!([]));
}

/// The arguments of the `umbra` command that `status` suggests for collecting the work.
fn collect_command(home: &Home) -> String {
    let command = column(&home.json("status")["uncollected"], "command").remove(0);
    home.ok("status").has(&command);
    command.strip_prefix("umbra ").unwrap().to_owned()
}

#[test]
fn the_work_of_a_killed_run_outlasts_its_time_to_live_takes_no_quota_and_is_collected() {
    let home = Home::new();
    home.laptop(PROJECT).ok();
    home.ok("run -- true");
    home.ok("quota set 1");
    let run = start_work(&home, "--ttl 30s");
    assert_eq!(home.json("status")["uncollected"], serde_json::json!([]));
    let node = home.json("cvm list")[1]["pid"].as_i64().unwrap() as i32;
    drop(run);
    let collect = collect_command(&home);
    eventually("the node has ended", || !is_alive(node));
    home.ok("run -- true");
    assert_eq!(column(&home.json("cvm list"), "state"), ["running", "stopped"]);
    let until: jiff::Timestamp =
        column(&home.json("status")["uncollected"], "until")[0].parse().unwrap();
    assert_eq!((until.as_second() - jiff::Timestamp::now().as_second() + 3600) / 86_400, 7);
    home.run(&collect).warns("Brought back changes to 2 files");
    assert_work_is_back(&home);
}

#[test]
fn a_run_that_is_interrupted_or_killed_is_stopped_and_kept() {
    let home = Home::new();
    home.laptop(PROJECT).ok();
    let run = start_work(&home, "");
    kill_process(Pid::from_child(&run.0), Signal::TERM).unwrap();
    run.finish(b"").fails(255, "`umbra cvm collect run-");
    let name = column(&home.json("status")["uncollected"], "cvm").remove(0);
    home.ok(&format!("cp {name}:work/file fetched"));
    assert_eq!(std::fs::read(home.file("fetched")).unwrap(), b"work\n");
    assert_eq!(home.cvm(&name)["state"], "stopped");
    home.ok(&format!("cvm terminate {name} --yes"));

    drop(start_work(&home, ""));
    home.ok("run -- true");
    assert_eq!(column(&home.json("cvm list"), "state"), ["running", "stopped"]);
    let collect = collect_command(&home);
    home.laptop("mv project moved").ok();
    home.run(&collect).fails(1, "there is no folder");
    home.ok(&format!("{collect} moved"));
    home.laptop("mv -T moved project").ok();
    assert_work_is_back(&home);
}

#[test]
fn a_laptop_that_sleeps_past_the_time_to_live_gets_the_work_from_a_host_when_it_wakes() {
    let machine = Machine::new();
    let server = machine.home();
    let home = &machine.home();
    let _host = home.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    home.ok("team set default-host build");
    home.ok("cvm launch --role gateway");
    home.laptop(PROJECT).ok();
    let run = start_work(home, "--ttl 30s");
    let process = Pid::from_child(&run.0);
    kill_process(process, Signal::STOP).unwrap();
    let expired = now() + 30_000;
    eventually("the host has stopped it", || server.running_sandbox().is_none());
    // It may have stopped sooner, because its client has gone.
    eventually("the time to live has run out", || now() > expired);
    kill_process(process, Signal::CONT).unwrap();
    run.finish(b"").fails(255, "the time to live ran out");
    assert_work_is_back(home);
}

#[test]
fn ignored_files_that_are_too_many_to_keep_here_can_be_fetched_from_the_newest_stopped_cvms() {
    let home = Home::new();
    home.laptop(PROJECT).ok();
    let run = |_| {
        let agent = "hostname; mkdir .venv; truncate -s 65M .venv/large; echo a >.venv/a";
        let outcome = home.run(&format!("run --copy project --copy-back -- sh -c '{agent}'"));
        let name = outcome.stdout.trim().to_owned();
        outcome.warns(&format!(".venv/. For 7 days, `umbra cp {name}:work/PATH DIR` fetches them"));
        name
    };
    let names: [String; 6] = std::array::from_fn(run);
    home.ok("run -- true");
    home.ok("cvm list").lacks(&names[0]).has(&names[1]);
    assert_eq!(home.json("status")["uncollected"], serde_json::json!([]));
    home.ok(&format!("cp {}:work/.venv/a .", names[1]));
    assert_eq!(std::fs::read(home.file("a")).unwrap(), b"a\n");
}

#[test]
fn a_timeout_ends_the_command_and_its_work_and_result_still_come_back() {
    let home = Home::founded().in_checkout();
    let work = r#"trap "" TERM HUP; echo "$A" >new; curl -s https://refused.test/x; sleep 600"#;
    let options =
        "--copy . --copy-back --env 'A=it is $B' --name job --keep --result ../result.json";
    home.run(&format!("run {options} --timeout 3 -- sh -c '{work}'"))
        .fails(124, "--timeout ran out");
    assert_eq!(std::fs::read(home.file("shop/new")).unwrap(), b"it is $B\n");
    let result = || {
        serde_json::from_slice::<serde_json::Value>(
            &std::fs::read(home.file("result.json")).unwrap(),
        )
        .unwrap()
    };
    let first = result();
    assert_eq!(
        serde_json::json!([first["cvm"], first["exit_code"], first["changed"]]),
        serde_json::json!(["job", 124, ["new"]])
    );
    assert!(
        first["blocked"][0]["host"] == "refused.test" && first["seconds"].as_f64() >= Some(3.0),
        "{first}"
    );

    home.run("run --name job -- true").fails(255, "called job already");
    home.ok("ssh --cvm job -- sh -c '! pgrep -x sleep && test -e work/new'");
    home.run("run --timeout 1h --result ../result.json -- sh -c 'exit 3'").fails(3, "");
    assert_eq!(result()["exit_code"], 3);
    home.run("run --env 1=a -- true").fails(4, "NAME=VALUE");
}
