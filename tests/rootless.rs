//! Running as an ordinary user, who has subordinate ids and no other privilege.

use crate::harness::servers::file_server;
use crate::harness::*;
use crate::isolation::{FORK_BOMB, is_confined};

#[test]
fn an_ordinary_user_gets_a_whole_sandbox_that_outlives_its_node_and_can_delete_it() {
    let home = Home::of_ordinary_user(true);
    let origin = file_server();
    home.ok("up --name alice");
    assert!(
        std::fs::read_to_string(format!("/proc/{}/status", home.pid("dev")))
            .unwrap()
            .contains("Uid:\t61234\t")
    );
    is_confined(&home);
    home.attach("work", &format!("{ALLOW}\n{}", origin.listed_as(HOST)));
    home.feed("ssh -- bash -eu", crate::clients::DOCKER)
        .ok()
        .has("run: hello")
        .has("buildkit: hello")
        .has("compose: hello");
    home.sh(FORK_BOMB).ok().has("some made");

    let _job = home.spawn("ssh --name job -- sleep 600");
    eventually("the session is there", || column(&home.json("ps"), "name") == ["job"]);
    home.kill("dev");
    home.ok("cvm start dev");
    assert_eq!(column(&home.json("ps"), "name"), ["job"]);
    home.run("down").fails(4, "job in dev");
    home.curl("https://api.example.test/hello").has("hello");
    home.laptop("mkdir project; echo old >project/file; chown -R 61234:61234 project").ok();
    home.ok("run --cpus 1 --copy project --copy-back -- sh -c 'echo new >file'");
    assert_eq!(std::fs::read(home.file("project/file")).unwrap(), b"new\n");

    // Without root the disk is a folder, and the node enforces its size.
    let neighbour = home.sandbox_pid();
    home.ok("cvm launch small --disk 64M");
    let write = |script: &str| home.run(&format!("ssh --cvm small -- sh -c '{script}'")).code;
    assert_eq!(write("head -c 40M /dev/zero >some && ! fallocate -l 1G all"), Some(0));
    assert_eq!(write("for it in a b c; do cp some $it; done; sleep 600"), Some(255));
    assert!(write("rm some") == Some(0) && is_alive(neighbour));
    home.ok("down --purge --yes");
    assert_eq!(files_in(&home.path()), [] as [std::path::PathBuf; 0]);
}

#[test]
fn an_ordinary_users_sandbox_has_snapshots_and_a_rescue_too() {
    let home = Home::of_ordinary_user(true);
    home.ok("up --name alice");
    crate::snapshots::goes_back_and_forks(&home);
    crate::snapshots::is_rescued(&home);
    home.ok("down --purge --yes");
}

#[test]
fn a_host_that_cannot_run_a_sandbox_says_why_and_how_to_fix_it() {
    let home = Home::of_ordinary_user(false);
    home.run("up").fails(1, "sudo usermod --add-subuids");
    home.run("doctor").fails(1, "failed").stdout.has("subordinate ids");
}
