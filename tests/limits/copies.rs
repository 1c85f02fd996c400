//! Limits on what a sandbox sends when files are copied from it.

use super::*;

#[test]
fn a_copy_from_a_sandbox_is_taken_up_to_each_limit() {
    let home = Home::up();
    let copy = || {
        let _ = std::fs::remove_dir_all(home.file("got"));
        home.capped("cp dev:folder got", "")
    };
    let making = |script: &str| {
        home.sh(&format!("rm -rf folder; mkdir folder; cd folder; {script}")).ok();
        copy()
    };
    holds(&[3800, 20_000], "4096 bytes", |size| {
        making(&format!("mkdir -p $(printf 'xxxxxxxxx/%.0s' $(seq {}))", size / 10))
    });
    making("mkdir -p {1..1100}/.git").unwrap_err().has("1,000 repositories");
    making("for n in {1..9}; do ln -s $((n - 1)) $n; done").unwrap();
    assert!(home.file("got/8").is_symlink() && !home.file("got/9").is_symlink());
    for count in [20, 5000] {
        making(&format!(
            "python3 -c \"import os; [os.symlink('/etc/passwd', str(n)) for n in range({count})]\""
        ))
        .unwrap();
        let warnings = home.run("cp dev:folder/. got").stderr;
        assert_eq!(warnings.matches("warning").count(), count.min(21), "{warnings}");
    }
    holds(&[15 * MIB, 1024 * MIB], "16 MiB", |size| {
        making(&format!("truncate -s {size} .gitignore"))
    });

    // In place of its own tar, the sandbox has one that sends a large header.
    holds(&[MIB - 4 * KIB, 16 * MIB], "1 MiB", |size| {
        let tar = format!(
            r#"#!/usr/bin/python3
import sys, tarfile
sys.stdin.read()
with tarfile.open(fileobj=sys.stdout.buffer, mode='w|') as out:
    entry = tarfile.TarInfo('a')
    entry.pax_headers = {{'comment': 'x' * {size}}}
    out.addfile(entry)
"#
        );
        home.feed("ssh -- sudo install /dev/stdin /usr/local/bin/tar", tar).ok();
        making("touch a")
    });

    home.sh("sudo rm /usr/local/bin/tar; git init -q repository; cd repository
        git -c user.name=a -c user.email=a@a.test commit -qm a --allow-empty")
        .ok();
    holds(&[20, 12_000], "10,000 branches", |count| {
        let branches =
            format!(r#"seq -f "$(git rev-parse HEAD) refs/heads/b%g" {count} >.git/packed-refs"#);
        home.sh(&format!("cd repository; {branches}")).ok();
        home.capped("cp dev:repository .", "")
    });
    home.nodes_kept_within_the_cap();
}

#[test]
fn a_copy_leaves_room_on_the_disk() {
    let home = Home::up();
    let copy = "mkdir -p small && mount -t tmpfs -o size=260m none small && $0 cp dev:file small/";
    holds(&[3 * MIB, 5 * MIB, 1024 * MIB], "fill this machine's disk", |size| {
        home.sh(&format!("truncate -s {size} file")).ok();
        let mut command = home.program("unshare");
        command.args(["--mount", "sh", "-c", copy, env!("CARGO_BIN_EXE_umbra")]);
        let outcome = Running::start(&mut command).finish(b"");
        if outcome.code == Some(0) { Ok(()) } else { Err(outcome.stderr) }
    });
    home.nodes_kept_within_the_cap();
}
