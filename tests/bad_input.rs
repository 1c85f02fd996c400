//! Bad input gets an error that names the cause and the fix, and changes nothing.

use crate::harness::*;

#[test]
fn a_mistake_is_named_and_leaves_the_ledger_as_it_was() {
    let home = Home::founded();
    home.ok("profile create work");
    let before = home.json("status")["heads"].clone();
    home.write("bad.toml", "[[allowed_destinations]]\nhots = \"a.test\"\n");
    home.write("not.pem", "hello");
    for (line, code, message) in [
        (
            "profile create bad --policy-file bad.toml",
            1,
            "bad.toml: line 2: unknown field \"hots\"; the nearest valid name is \"host\"",
        ),
        ("profile create bad --policy-file missing.toml", 1, "cannot read missing.toml"),
        ("profile configure work --policy-file /dev/null", 1, "is empty"),
        ("profile create work", 1, "umbra profile configure work"),
        ("profile allow wrok a.test", 1, "the nearest is work"),
        ("profile allow work https://a.test", 4, "no scheme, port or path"),
        ("profile allow work a.test --scheme tcp", 1, "needs ports"),
        ("profile delete work", 4, "--yes"),
        ("cvm attach nope --profile work", 1, "there is no CVM called nope"),
        ("cvm attach gateway --profile work", 1, "has no sandbox"),
        ("ssh --cvm nope -- true", 255, "there is no CVM called nope"),
        ("secret set token --host a.test", 1, "the secret is empty"),
        ("secret set token --host a.test --ca not.pem", 1, "not a certificate"),
        ("sync --import not.pem", 1, "not a file from"),
        ("team threshold 2", 1, "lock it out"),
        ("member remove alice --yes", 1, "lock it out"),
        ("frobnicate", 4, "unrecognized subcommand"),
    ] {
        home.run(line).fails(code, message);
    }
    assert_eq!(home.json("status")["heads"], before);
}

#[test]
fn a_missing_program_is_named_with_its_package_and_no_team_is_founded() {
    let cache = tempfile::tempdir().unwrap();
    let home = Home::new().with("PATH", "/nonexistent");
    let home = home.with("UMBRA_CACHE", cache.path().to_str().unwrap());
    home.run("up").fails(1, "is missing; install it with `sudo apt-get install ");
    home.run("status").fails(1, "umbra up");
    assert!(!home.path().exists());
    Home::up().with("PATH", "/nonexistent").run("ssh").fails(255, "apt-get install openssh-client");
}

#[test]
fn a_kernel_that_forbids_user_namespaces_is_named_with_the_setting_that_fixes_it() {
    let home = Home::new();
    // Each user namespace has its own limit, so this changes nothing outside the test.
    let script = r#"echo 0 > /proc/sys/user/max_user_namespaces && exec "$0" up"#;
    let mut command = home.program("unshare");
    command.args(["--user", "--map-root-user", "sh", "-c", script, env!("CARGO_BIN_EXE_umbra")]);
    Running::start(&mut command).finish(b"").fails(1, "sysctl -w user.max_user_namespaces");
    assert!(!home.path().exists());
}
