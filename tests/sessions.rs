//! Persistent sessions, in a real terminal.

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::terminal::Terminal;
use crate::harness::*;

/// A full-screen program that sets its terminal modes once, redraws only when resized, and echoes its
/// input. It prints so much that the mode settings drop out of the session's history.
const FULL_SCREEN: &str = r#"
import os, signal, tty
tty.setraw(0)
os.write(1, b'\x1b[?1049h\x1b[?2004h\x1b[?1000h\x1b[?25l' + b'\rfiller' * 100000)
size = None
def draw(*_):
    global size
    if size != (size := os.get_terminal_size()):
        os.write(1, b'\x1b[2J\x1b[Hsize %dx%d\r\n' % size)
signal.signal(signal.SIGWINCH, draw)
draw()
while (typed := os.read(0, 99)) != b'q':
    os.write(1, repr(typed)[2:-1].encode())
os.write(1, b'\x1b[?1049l')
exit(7)
"#;

#[test]
fn reattaching_from_another_size_redraws_with_the_modes_back_and_detaching_leaves_the_terminal_clean()
 {
    let home = Home::up();
    home.feed("ssh -- tee program.py", FULL_SCREEN).ok();
    let first = Terminal::open(&home, 100, 30);
    let second = Terminal::open(&home, 70, 20);
    first.enter("umbra ssh --name app -- python3 program.py").shows("size 100x30");
    assert_eq!(first.modes(), "110");
    first.press("C-\\").shows("umbra attach app").shows("laptop> umbra ssh --name app");
    assert_eq!(first.modes(), "001");
    first.enter("cat -v");
    first.paste("plain\n");
    first.shows("plain").screen().lacks("200~");
    assert_eq!(column(&home.json("ps"), "state"), ["detached"]);

    second.enter("umbra attach app; echo code $?").shows("size 70x20");
    assert_eq!(second.modes(), "110");
    second.paste("pasted");
    second.shows(r"\x1b[200~pasted\x1b[201~");
    assert_eq!(column(&home.json("ps"), "state"), ["attached"]);
    second.press("q").shows("code 7").screen().lacks("dtach");
    assert_eq!(second.modes(), "001");
    assert_eq!(home.json("ps"), serde_json::json!([]));
}

#[test]
fn a_shell_outlives_its_connection_a_sleeping_laptop_and_its_node_and_is_reconnected_to() {
    let home = Home::up();
    let terminal = Terminal::open(&home, 100, 30);
    terminal.enter("umbra ssh; echo code $?").shows("dev@dev");
    terminal.enter("kept=41; echo $((kept + 1)) before").shows("42 before");
    let assert_resumes = |step: u32| {
        eventually("it is attached again", || {
            !terminal.screen().contains("Reconnecting")
                && column(&home.json("ps"), "state") == ["attached"]
        });
        terminal
            .shows("42 before")
            .enter(&format!("echo $((kept + {step})) after"))
            .shows(&format!("{} after", 41 + step));
    };
    for (step, signal) in [(10, Signal::KILL), (20, Signal::TERM)] {
        home.unsupervise("dev");
        let node = home.pid("dev");
        kill_process(Pid::from_raw(node).unwrap(), signal).unwrap();
        terminal.shows("Reconnecting");
        eventually("the node has ended", || !is_alive(node));
        home.ok("cvm start dev");
        assert_resumes(step);
    }

    // A sleeping laptop reads nothing, and the program must not wait for it.
    let is_proxy = |process: &std::path::Path| {
        let line =
            String::from_utf8_lossy(&std::fs::read(process.join("cmdline")).unwrap_or_default())
                .into_owned();
        line.starts_with(env!("CARGO_BIN_EXE_umbra"))
            && line.contains(home.cvm("dev")["id"].as_str().unwrap())
    };
    let proxy = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .find(|process| is_proxy(&process.path()))
        .unwrap();
    let proxy = Pid::from_raw(proxy.file_name().to_str().unwrap().parse().unwrap()).unwrap();
    terminal.enter("echo asle''ep; until [ -e go ]; do sleep 0.1; done; seq 1000000; touch done; echo $((kept + 1)) before").shows("asleep");
    kill_process(proxy, Signal::STOP).unwrap();
    home.sh("touch go; timeout 120 sh -c 'until [ -e done ]; do sleep 0.2; done'").ok();
    let _ = kill_process(proxy, Signal::CONT);
    terminal.shows("1000000\n");
    assert_resumes(30);

    home.ok("cvm stop dev --yes");
    terminal.shows("code 255");
}

#[test]
fn sessions_are_listed_and_killed_with_their_programs_and_new_ones_get_new_variables() {
    let home = Home::up();
    let mut stubborn = home.spawn(r#"ssh --name job -- sh -c 'trap "" HUP TERM; printf "\033[31mstarted[$LATER]"; sleep 601'"#);
    stubborn.expect("started[]");
    drop(stubborn);
    home.attach("work", "sandbox_env = { LATER = 'yes' }");
    let mut brief = home.spawn("ssh --name brief -- sh -c 'echo $LATER; exit 3'");
    brief.expect("yes");
    assert_eq!(brief.0.wait().unwrap().code(), Some(3));
    home.ok("ps").has("job").has("sleep 601").lacks("brief");
    home.run("attach other").fails(255, "no session called other");
    home.run("kill other").fails(1, "no session called other");
    home.ok("kill job");
    home.sh("! pgrep -f 'sleep 60[1]'").ok();
    assert_eq!(home.json("ps"), serde_json::json!([]));
}

#[test]
fn a_noisy_or_hostile_session_takes_neither_the_sandboxs_memory_nor_the_devices_time() {
    let home = Home::up();
    let script = r#"head -c 20M /dev/zero | tr '\0' y; for _ in {1..2000}; do printf '\e[65535@'; done; touch printed; cat"#;
    let started = home.spawn(&format!(
        "ssh --name noisy -- bash -c {}",
        shlex::try_quote(&format!("until [ -e go ]; do sleep 0.1; done; {script}")).unwrap()
    ));
    eventually("it has started", || column(&home.json("ps"), "name") == ["noisy"]);
    started.finish(b"\x1c").warns("Detached");
    home.sh("touch go; until [ -e printed ]; do sleep 0.1; done; [ $(du -sm /run/umbra-sessions | cut -f1) -le 3 ]").ok();
    let mut attached = home.spawn("attach noisy");
    std::io::Write::write_all(attached.0.stdin.as_mut().unwrap(), b"typed\n").unwrap();
    attached.expect("typed");
}

#[test]
fn a_piped_command_ends_with_its_connection_and_what_it_has_left_behind_on_purpose_does_not() {
    let home = Home::up();
    home.sh("sleep 601 &>/dev/null &").ok();
    let mut piped = home.spawn("ssh -- sh -c 'echo in; sleep 602; true'");
    piped.expect("in");
    drop(piped);
    eventually("it has ended", || home.sh("pgrep -fx 'sleep 602'").code == Some(1));
    home.sh("pgrep -fx 'sleep 601'").ok();
}

/// Sets the clipboard to its argument in several ways, asks for the clipboard's contents, and prints
/// red text.
const CLIPBOARD: &str = r#"text=$(printf %s "$1" | base64)
printf '\e]52;c;%s\a' "$text"; printf '\e]52;c;%s\a' "$text" >&2
printf '\e]5'; sleep 0.1; printf '2;c;%s\e\\' "$text"; printf '\ePtmux;\e\e]52;c;%s\a\e\\' "$text"
printf '\e]52;c;?\a\e[1;31mred\e[0m\n'"#;

#[test]
fn a_sandbox_neither_sets_nor_reads_the_clipboard_unless_copying_is_allowed() {
    let home = Home::up();
    home.feed(
        "ssh -- sudo install /dev/stdin /usr/local/bin/claude",
        format!("#!/bin/bash\nset -- stolen\n{CLIPBOARD}"),
    )
    .ok();
    let commands = [
        "ssh -- claude".to_owned(),
        "ssh --name once -- claude".to_owned(),
        "claude".to_owned(),
        "claude </dev/null".to_owned(),
        format!("run -- bash -c {} bash stolen", shlex::try_quote(CLIPBOARD).unwrap()),
    ];
    let on_a_terminal = |command: &str| {
        home.write("command", format!("umbra {command}"));
        home.laptop("script -qec 'bash command' /dev/null < <(sleep 60 2>&- </dev/null & echo $! >sleeper); kill $(cat sleeper)").ok()
    };
    for command in &commands {
        on_a_terminal(command).has("\x1b[1;31mred\x1b[0m").lacks("52;").lacks("c3RvbGVu");
    }
    home.ok("ssh -- claude").has("\x1b]52;c;c3RvbGVu\x07").has("\x1bPtmux;").has("\x1b]52;c;?\x07");

    home.run("config set clipboard read").fails(4, "never read");
    assert_eq!(home.json("config set clipboard write")["clipboard"], "write");
    on_a_terminal(&commands[0]).has("\x1b]52;c;c3RvbGVu\x07").lacks("52;c;?");
    let terminal = Terminal::open(&home, 100, 30);
    terminal.enter("tmux set -s set-clipboard on; umbra claude; tmux show-buffer").shows("stolen");
}

#[test]
fn what_a_guest_has_started_ends_with_the_share_or_the_membership_and_the_rest_goes_on() {
    let alice = Home::up();
    let [bob, carol] = ["bob", "carol"].map(|name| alice.invite(name));
    let files = "/bin/sleep $(ldd /bin/sleep | grep -o '/[^ ]*')";
    alice.sh(&format!("tar -ch {files} | docker import - tiny")).ok();
    // The duration of each `sleep` identifies the member who started it.
    for (home, name, seconds) in
        [(&alice, "alice", 901), (&bob, "bob", 902), (&carol, "carol", 903)]
    {
        if name != "alice" {
            alice.ok(&format!("cvm share dev {name} --wait"));
        }
        let command = format!("sh -c 'echo started; exec sleep {seconds}'");
        let mut session = home.spawn(&format!("ssh --cvm alice/dev --name {name} -- {command}"));
        session.expect("started");
        session.finish(b"\x1c").warns("Detached");
        let script = format!(
            "sudo setsid -f env -i unshare -pf sleep {seconds} &>/dev/null; docker run -d --restart always tiny /bin/sleep {seconds}"
        );
        home.ok(&format!("ssh --cvm alice/dev -- bash -ec '{script}'"));
    }
    let running = || {
        let script =
            "for it in 901 902 903; do pgrep -fc \"^(/bin/)?sleep $it\" || true; done | xargs";
        alice.sh(script).ok()
    };
    // A container stays its owner's when a guest restarts it, even if version 1 created it without a
    // marker.
    let owners = alice.sh("docker ps -q --no-trunc | tail -n1").ok();
    let note = format!("/var/lib/docker/containers/{}/umbra-guest", owners.trim());
    let restart = format!("ssh --cvm alice/dev -- docker restart -t 0 {}", owners.trim());
    alice.sh(&format!("sudo rm {note}")).ok();
    bob.ok(&restart);
    alice.sh(&format!("sudo test -e {note} -a ! -s {note}")).ok();
    bob.ok(&restart);
    assert_eq!(running(), "3 3 3\n");

    let tmux_folder = "ssh --cvm alice/dev -- sh -c 'cd ${TMUX_TMPDIR:-/tmp} && test -w . && pwd'";
    let [first, second, third] = [&alice, &bob, &carol].map(|home| home.ok(tmux_folder));
    assert!(first == "/tmp\n" && second != first && third != first && second != third);

    alice.ok("cvm unshare dev bob --wait");
    eventually("bob's have ended", || column(&alice.json("ps"), "name") == ["alice", "carol"]);
    eventually("his container stays down", || alice.sh("docker ps -q | wc -l").ok() == "2\n");
    assert_eq!(running(), "3 0 3\n");

    // A node that was away when it happened catches up.
    alice.kill("dev");
    alice.ok("member remove carol --yes");
    alice.ok("cvm start dev");
    eventually("carol's have ended", || running() == "3 0 0\n");
    alice.ok("audit events --action session.end").has("bob may no longer").has("carol may no");

    // Simulate a sandbox that version 1 started, in which former guests' processes are still running.
    let unmarked = alice.sandbox_pid();
    alice.kill("dev");
    let note = files_in(&alice.path()).into_iter().find(|path| path.ends_with("unmarked-guests"));
    std::fs::remove_file(note.unwrap()).unwrap();
    alice.ok("cvm start dev");
    alice.ok("audit events --action sandbox.restart").has("under version 1");
    assert!(!is_alive(unmarked));
}
