//! A team that looks after itself when nodes crash or hang, and when clients are killed.

use std::time::Duration;

use rustix::process::Signal;

use crate::harness::network::Machine;
use crate::harness::origin::Origin;
use crate::harness::*;

#[test]
fn a_local_node_that_crashes_comes_back_and_one_that_is_stopped_does_not() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW);
    home.ok("status").lacks("Crashed");
    for name in ["gateway", "dev"] {
        let pid = home.pid(name);
        signal(pid, Signal::KILL);
        eventually("it has ended", || !is_alive(pid));
        home.ok("ssh -- true");
        eventually("it is back", || {
            home.ok("status").contains(&format!("{name} has crashed, and has come back"))
        });
        assert_ne!(home.pid(name), pid);
        eventually("it serves", || home.sh("curl -fsS https://api.example.test/").code == Some(0));
    }
    let processes = home.config().home.local_cvms().into_iter().map(umbra_fleet::Local::at);
    let supervisors = Vec::from_iter(processes.filter_map(|it| it.supervisor()));
    assert_eq!(supervisors.len(), 2);
    home.ok("down");
    eventually("the supervisors have ended", || !supervisors.iter().any(|it| is_alive(*it as i32)));
    home.ok("status").lacks("Crashed");
}

#[test]
fn a_run_whose_node_crashes_still_copies_its_work_back() {
    let home = Home::founded();
    home.laptop("mkdir shop; echo old >shop/file").ok();
    let script = "echo new >file; echo written; sleep 600";
    let mut run =
        home.spawn(&format!("run --name job --copy shop --copy-back -- sh -c '{script}'"));
    run.expect("written\n");
    signal(home.pid("job"), Signal::KILL);
    run.finish(b"").fails(255, "Brought back changes to 1 file");
    assert_eq!(std::fs::read_to_string(home.file("shop/file")).unwrap(), "new\n");
}

#[test]
fn ssh_says_that_a_node_is_paused() {
    let home = Home::up();
    let pid = home.pid("dev");
    let mut session = home.spawn("ssh -- sh -c 'echo in; sleep 600'");
    session.expect("in\n");
    signal(pid, Signal::STOP);
    let outcomes = [home.run("ssh -- true"), session.finish(b"")];
    let [status, start] = ["status", "cvm start dev"].map(|command| home.run(command));
    signal(pid, Signal::CONT);
    status.warns(&format!("kill -CONT {pid}"));
    start.fails(1, &format!("kill -CONT {pid}"));
    for outcome in outcomes {
        outcome.fails(255, "the node of dev does not answer");
    }
    home.ok("ssh -- true");
}

#[test]
fn bots_on_a_host_get_their_exit_codes_and_a_killed_job_frees_its_quota() {
    let machine = Machine::new();
    let server = machine.home();
    let alice = machine.home();
    let _host = alice.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    alice.ok("team set default-host build");
    alice.ok("cvm launch --role gateway");
    let token = alice.ok("member add-bot ci --wait");
    let bot = || machine.home().with("UMBRA_TOKEN", token.trim());
    let bots = [(); 4].map(|()| bot());
    for run in bots.each_ref().map(|bot| bot.spawn("run -- sh -c 'exit 7'")) {
        run.finish(b"").fails(7, "");
    }
    assert_eq!(alice.json("audit events --action peer.refuse"), serde_json::json!([]));

    alice.ok("quota set 1 --wait");
    let mut job = bots[0].spawn("run --ttl 4m -- sh -c 'echo in; sleep 600'");
    job.expect("in\n");
    bots[1].run("run -- true").fails(255, "quota");
    drop(job);
    eventually("its sandbox has ended", || server.running_sandbox().is_none());
    let states = || column(&alice.json("cvm list"), "state");
    eventually("the team knows that", || states() == ["running", "stopped"]);
    bots[1].ok("run -- true");
}

#[test]
fn the_team_learns_of_a_node_that_stops_itself_while_the_gateway_hangs() {
    let machine = Machine::new();
    let server = machine.home();
    let alice = machine.home();
    let _host = alice.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    alice.ok("cvm launch --role gateway --on build");
    let gateway = umbra_fleet::Local::at(server.config().home.local_cvms().remove(0));
    let gateway = gateway.running().unwrap().pid as i32;
    alice.ok("cvm launch --on build");
    let mut session = alice.spawn("ssh -- sh -c 'echo in; cat'");
    session.expect("in\n");
    alice.ok("team set idle-stop 1s");
    // This gives the record to the dev node itself.
    alice.ok("ssh -- true");

    signal(gateway, Signal::STOP);
    session.finish(b"").ok();
    // The gateway hangs for longer than a node that is ending waits to hand over its log.
    std::thread::sleep(Duration::from_secs(15));
    signal(gateway, Signal::CONT);
    eventually("the team knows that it has stopped", || alice.cvm("dev")["state"] == "stopped");
}
