//! Destructive commands list what they will delete, and delete nothing else.

use crate::harness::terminal::Terminal;
use crate::harness::*;

#[test]
fn purging_one_team_leaves_the_others_and_purging_all_names_them() {
    let home = Home::up();
    home.sh("echo kept >file").ok();
    home.ok("init acme --name alice --attestation emulated");
    home.ok("cvm launch --role gateway");
    let gateway = home.pid("gateway");
    home.run("down --purge")
        .fails(4, "the team acme (with the disks of gateway), the team local (with the disks of")
        .fails(4, "device's key");
    home.run("--team acme down --purge")
        .fails(4, "the team acme")
        .stderr
        .lacks("local")
        .lacks("key");
    home.run("--team other down --purge --yes").fails(1, "other");
    home.ok("--team acme down --purge --yes");
    assert!(!is_alive(gateway));
    assert_eq!(column(&home.json("team list"), "name"), ["local"]);
    assert_eq!(home.sh("cat file").ok(), "kept\n");
}

#[test]
fn stopping_a_sandbox_names_its_running_sessions_and_asks() {
    let home = Home::up();
    home.ok("cvm update dev --memory 2G");
    let job = home.spawn("ssh --name job -- sleep 600");
    eventually("it has started", || column(&home.json("ps"), "name") == ["job"]);
    job.finish(b"\x1c").warns("Detached");
    for command in ["down", "cvm stop dev", "cvm update dev --memory 3G", "cvm terminate dev"] {
        home.run(command).fails(4, "the running session job").fails(4, "--yes");
    }
    home.invite("carol --role admin").run("cvm stop alice/dev").fails(4, "the running session job");
    Terminal::open(&home, 200, 30)
        .enter("umbra down")
        .shows("job in dev. Go on?")
        .enter("n")
        .shows("nothing was changed");
    assert_eq!(column(&home.json("ps"), "state"), ["detached"]);

    // The sandbox outlives its node, so `down` must still ask.
    home.kill("dev");
    home.run("down").fails(4, "job in dev");
    home.ok("cvm stop dev --yes");
    home.ok("up");
    home.ok("down");
}
