//! What a sandbox sends when files are copied from it.

use super::*;

#[test]
fn a_copy_from_a_sandbox_is_taken_up_to_each_limit() {
    let home = Home::up();
    // In place of its own tar, the sandbox has one that sends `entries`.
    let copy = |entries: String| {
        let tar = format!(
            r#"#!/usr/bin/python3
import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode='w|') as out:
    for name, link, note in {entries}:
        entry = tarfile.TarInfo(name)
        entry.type, entry.linkname, entry.pax_headers = b'2' if link else b'5', link, {{'comment': note}}
        out.addfile(entry)
"#
        );
        home.feed("ssh -- sudo install /dev/stdin /usr/local/bin/tar", tar).ok();
        let _ = std::fs::remove_dir_all(home.file("got"));
        home.capped("cp dev:/opt got", "")
    };
    holds(&[MIB - 4 * KIB, 16 * MIB], "1 MiB", |size| copy(format!("[('a', '', 'x' * {size})]")));
    holds(&[3800, 1_000_000], "4096 bytes", |size| {
        copy(format!("[('/'.join(['x' * 9] * ({size} // 10)), '', '')]"))
    });
    copy("[(f'{n}/.git', '', '') for n in range(1100)]".into())
        .unwrap_err()
        .has("1,000 repositories");
    copy("[(str(n), str(n - 1), '') for n in range(1, 10)]".into()).unwrap();
    assert!(home.file("got/8").is_symlink() && !home.file("got/9").is_symlink());
    for count in [20, 5000] {
        copy(format!("[(str(n), '/etc/passwd', '') for n in range({count})]")).unwrap();
        let warnings = home.run("cp dev:/opt got").stderr;
        assert_eq!(warnings.matches("warning").count(), count.min(21), "{warnings}");
    }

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
