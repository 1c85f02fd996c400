//! Tests of the limits in `docs/limits.md` that a user or a sandbox can reach, at each value and
//! beyond it. `coverage.txt` names the test for every limit, including those tested elsewhere.
//!
//! A limit must also bound resources. So commands run under caps on memory and processor time, and
//! tests check the peak memory of the nodes.

mod commands;
mod copies;
mod nodes;
mod profiles;
mod sandbox;
mod traffic;

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::Response;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use umbra_attest::{Edition, Emulator};

use crate::harness::origin::{Origin, whole};
use crate::harness::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const MEMORY: usize = 768 * MIB;
const NODE_MEMORY: usize = 256 * MIB;
const SECONDS: usize = 60;

/// The result of an attempt. The error is the message with which it was refused.
type Verdict = Result<(), String>;

/// Asserts that the first of `sizes` is accepted, and each of the others refused with `message`.
#[track_caller]
fn holds(sizes: &[usize], message: &str, mut attempt: impl FnMut(usize) -> Verdict) {
    assert_eq!(attempt(sizes[0]), Ok(()), "{message}: {} should be accepted", sizes[0]);
    for size in &sizes[1..] {
        let verdict = attempt(*size);
        assert!(
            verdict.as_ref().is_err_and(|it| it.contains(message)),
            "{message}: {size} gave {verdict:?}"
        );
    }
}

/// Three sizes to try: the limit, one more than the limit, and `times` the limit.
fn around(limit: usize, times: usize) -> [usize; 3] {
    [limit, limit + 1, limit * times]
}

impl Home {
    /// Runs a command under the caps. Panics if the command crashes or prints an overlong error.
    #[track_caller]
    fn capped(&self, line: &str, input: impl AsRef<[u8]>) -> Verdict {
        let mut command = self.program("prlimit");
        command.args([format!("--data={MEMORY}"), format!("--cpu={SECONDS}")]);
        command.arg(env!("CARGO_BIN_EXE_umbra")).args(shlex::split(line).unwrap());
        match Running::start(&mut command).finish(input.as_ref()) {
            Outcome { code: Some(0), .. } => Ok(()),
            Outcome { code: Some(1..=4 | 255), stdout, stderr } if stderr.len() < 8 * KIB => {
                Err(stderr + &stdout)
            }
            Outcome { code, stderr, .. } => panic!("{line:.99} ended with {code:?}: {stderr:.999}"),
        }
    }

    /// Writes `text` to the file `name`, padded to `size`: with spaces to 32 MiB, then with a hole.
    fn pad(&self, name: &str, text: &str, size: usize) {
        self.write(name, [text, &" ".repeat(size.min(32 * MIB) - text.len())].concat());
        File::options().write(true).open(self.file(name)).unwrap().set_len(size as u64).unwrap();
    }

    /// Asserts that the peak memory of each running node of this home is under [`NODE_MEMORY`].
    #[track_caller]
    fn nodes_kept_within_the_cap(&self) {
        let homes = self.config().home.local_cvms();
        let nodes = homes.iter().filter_map(|it| umbra_store::NodeFolder::in_home(it).running());
        let peaks = Vec::from_iter(nodes.map(|it| kibibytes(it.pid as i32, "VmHWM") as usize));
        assert!(peaks.iter().max().unwrap() * KIB < NODE_MEMORY, "nodes peaked at {peaks:?} KiB");
    }
}

fn exchange(stream: TcpStream, request: &[u8]) -> Verdict {
    let response = std::thread::scope(|scope| {
        // The refusal may arrive before the whole request is sent, so write and read concurrently.
        scope.spawn(|| (&stream).write_all(request).is_ok());
        let response = read_all(&stream);
        let _ = stream.shutdown(std::net::Shutdown::Both);
        response
    });
    if response.starts_with("HTTP/1.1 200") { Ok(()) } else { Err(response) }
}

fn x(length: usize) -> String {
    "x".repeat(length)
}

fn list(count: usize, entry: impl Fn(usize) -> Value) -> Value {
    (0..count).map(entry).collect()
}

fn variables(prefix: &str, count: usize, length: usize) -> Value {
    json!({"sandbox_env": (0..count).map(|n| (format!("{prefix}{n}"), "\"".repeat(length))).collect::<Value>()})
}

/// Reports every mismatch at once, so that one run shows all that a rename has broken.
#[test]
fn every_documented_limit_is_listed_with_a_test_that_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folders = ["cli", "client", "images", "node", "policy", "simulations", "tests", "transfer"];
    let files = folders.iter().flat_map(|folder| files_in(&root.join(folder)));
    let sources: String = files
        .filter(|path| path.extension().is_some_and(|it| it == "rs"))
        .map(|path| std::fs::read_to_string(path).unwrap())
        .collect();
    let tests: Vec<&str> =
        (sources.split("#[").filter(|it| it.starts_with("test]") || it.starts_with("tokio::test")))
            .filter_map(|it| Some(it.split_once("fn ")?.1.split_once('(')?.0))
            .collect();
    let page = std::fs::read_to_string(root.join("docs/limits.md")).unwrap();
    let first_cells = page.lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let limits: Vec<&str> = first_cells.filter(|cell| *cell != "What").collect();
    assert!(limits.len() > 50);

    let mut listed = Vec::new();
    let mut faults = Vec::new();
    for line in include_str!("coverage.txt").lines().filter(|line| !line.starts_with('#')) {
        let name = line.split(" # ").next().unwrap().trim();
        if line.starts_with(' ') {
            listed.push(name);
        } else if !["", "untested"].contains(&name) && !tests.contains(&name) {
            faults.push(format!("there is no test named {name}"));
        }
    }
    for name in listed.iter().filter(|name| !limits.contains(name)) {
        faults.push(format!("docs/limits.md has no limit named \"{name}\""));
    }
    for name in limits.iter().filter(|name| !listed.contains(name)) {
        faults.push(format!("no test is listed for the limit \"{name}\""));
    }
    assert!(faults.is_empty(), "update tests/limits/coverage.txt:\n{}", faults.join("\n"));
}
