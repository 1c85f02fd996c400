//! How long a key that is typed into a session takes to be echoed.

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::harness::{Running, eventually};
use crate::routes::{Outside, Route, Umbra};
use crate::servers::{free_port, piped};

const STROKES: usize = 201;
const CAT: &str = "sh -c 'sleep 0.5; echo ready; exec cat'";

/// Compares `umbra ssh` with ssh over loopback, to the same sshd in the same files.
pub(crate) fn beside_ssh(umbra: &Umbra, direct: &Outside<'_>) {
    let port = free_port();
    // Anybody on this machine can reach the port, so sshd asks for a key. With -d, it ends after one
    // connection.
    let key = umbra.home.file("key");
    let mut generate = Command::new("ssh-keygen");
    generate.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key);
    assert!(generate.status().unwrap().success());
    umbra.home.ok("cp key.pub dev:key.pub");
    let options = "-o AuthenticationMethods=publickey -o AuthorizedKeysFile=key.pub";
    let sshd = format!(
        "sudo /usr/sbin/sshd -d -f /run/umbra/sshd_config {options} -o ListenAddress=127.0.0.1:{port}"
    );
    let _sshd = direct.spawn(&format!("exec {sshd} 2>/dev/null"));
    let is_listening = || TcpListener::bind(("127.0.0.1", port)).is_err();
    eventually("sshd listens", is_listening);
    let mut ssh = Command::new("ssh");
    // ssh would expand the `%` in the folder's name.
    ssh.current_dir(key.parent().unwrap()).args(["-o", "PubkeyAuthentication=yes", "-i", "key"]);
    ssh.args(umbra_client::sandbox::SSH_OPTIONS.iter().flat_map(|option| ["-o", option]));
    ssh.args(["-F", "/dev/null", "-p", &port.to_string(), "127.0.0.1", CAT]);
    let [ours, plain] = echoes([session(umbra), Running::start(piped(&mut ssh))]);
    let [ours, plain] = [ours[STROKES / 2], plain[STROKES / 2]];
    println!("| A keystroke's echo | Plain ssh | Ratio |\n|---|---|---|");
    println!("| {ours:.2?} | {plain:.2?} | {:.2} |\n", ours.div_duration_f64(plain));
    during_a_download(umbra);
}

pub(crate) fn during_a_download(umbra: &Umbra) {
    let [quiet] = echoes([session(umbra)]);
    let [busy] = std::thread::scope(|scope| {
        let download = "for _ in $(seq 100); do [ ! -e enough ] || break; curl -fsS -o /dev/null $URL/large; done; rm -f enough";
        scope.spawn(|| umbra.sh(download));
        let times = echoes([session(umbra)]);
        umbra.sh("touch enough");
        times
    });
    let [quiet, median, tail] = [quiet[STROKES / 2], busy[STROKES / 2], busy[STROKES * 99 / 100]];
    println!("| A keystroke's echo | During a download | Its 99th percentile |\n|---|---|---|");
    println!("| {quiet:.2?} | {median:.2?} | {tail:.2?} |");
}

fn session(umbra: &Umbra) -> Running {
    umbra.home.spawn(&format!("ssh -- {CAT}"))
}

/// The sorted times of the echoes in each session. The sessions take turns.
fn echoes<const N: usize>(mut sessions: [Running; N]) -> [Vec<Duration>; N] {
    sessions.iter_mut().for_each(|session| _ = session.expect("ready\n"));
    let mut times = [const { Vec::new() }; N];
    for _ in 0..STROKES {
        for (session, times) in sessions.iter_mut().zip(&mut times) {
            std::thread::sleep(Duration::from_millis(10));
            let start = Instant::now();
            session.0.stdin.as_mut().unwrap().write_all(b"x").unwrap();
            session.expect("x");
            times.push(start.elapsed());
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    times
}
