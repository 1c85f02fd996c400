//! The limits of `docs/limits.md` that a user or a sandbox can reach, each at its figure and past it.
//!
//! Commands run under a cap on memory and processor time. Nodes are asked what they have used.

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

use http::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_tungstenite::tungstenite::{self, Message};
use umbra_attest::{Emulator, Issue};

use crate::harness::origin::{Origin, whole};
use crate::harness::*;
use crate::secrets::compress;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const MEMORY: usize = 768 * MIB;
const NODE_MEMORY: usize = 256 * MIB;
const SECONDS: usize = 60;

/// What came of an attempt: the words of its refusal, if it was refused.
type Verdict = Result<(), String>;

/// Asserts that the first of `sizes` is taken, and that each other is refused with `words`.
#[track_caller]
fn holds(sizes: &[usize], words: &str, mut attempt: impl FnMut(usize) -> Verdict) {
    assert_eq!(attempt(sizes[0]), Ok(()), "{words}: {} should be taken", sizes[0]);
    for size in &sizes[1..] {
        let verdict = attempt(*size);
        assert!(
            verdict.as_ref().is_err_and(|it| it.contains(words)),
            "{words}: {size} gave {verdict:?}"
        );
    }
}

/// A limit, the least that is over it, and `times` as much.
fn around(limit: usize, times: usize) -> [usize; 3] {
    [limit, limit + 1, limit * times]
}

impl Home {
    /// Runs a command that must keep within the caps, neither panic nor abort, and refuse briefly.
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

    /// Makes the file `name` of `text` and spaces. One that is far too large has a hole for them.
    fn pad(&self, name: &str, text: &str, size: usize) {
        self.write(name, [text, &" ".repeat(size.min(32 * MIB) - text.len())].concat());
        File::options().write(true).open(self.file(name)).unwrap().set_len(size as u64).unwrap();
    }

    /// Asserts that none of its running nodes has ever held too much memory.
    #[track_caller]
    fn nodes_kept_within_the_cap(&self) {
        let homes = umbra_device::Home::at(self.path()).local_cvms();
        let nodes = homes.iter().filter_map(|it| umbra_store::NodeFolder::in_home(it).running());
        let peaks = Vec::from_iter(nodes.map(|it| kibibytes(it.pid as i32, "VmHWM") as usize));
        assert!(peaks.iter().max().unwrap() * KIB < NODE_MEMORY, "they have held {peaks:?} KiB");
    }

    /// Sends `request` as the sandbox, which takes a response that is not a 200 for a refusal.
    fn send(&self, request: impl AsRef<[u8]>) -> Verdict {
        exchange(self.connect(80), request.as_ref())
    }
}

fn exchange(stream: TcpStream, request: &[u8]) -> Verdict {
    let response = std::thread::scope(|scope| {
        // A refusal may come before all has been sent.
        scope.spawn(|| (&stream).write_all(request).is_ok());
        let response = read_all(&stream);
        let _ = stream.shutdown(std::net::Shutdown::Both);
        response
    });
    if response.starts_with("HTTP/1.1 200") { Ok(()) } else { Err(response) }
}

fn get(path: &str, headers: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n{headers}\r\n")
}

fn post(path: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = get(path, &format!("{headers}\r\nContent-Length: {}\r\n", body.len()));
    [head.replacen("GET", "POST", 1).as_bytes(), body].concat()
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

#[test]
fn every_test_that_the_table_names_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folders = ["cli", "images", "node", "policy", "simulations", "tests", "transfer"];
    let files = folders.iter().flat_map(|folder| files_in(&root.join(folder)));
    let sources: String = files
        .filter(|path| path.extension().is_some_and(|it| it == "rs"))
        .map(|path| std::fs::read_to_string(path).unwrap())
        .collect();
    let tests: Vec<&str> =
        (sources.split("#[").filter(|it| it.starts_with("test]") || it.starts_with("tokio::test")))
            .filter_map(|it| Some(it.split_once("fn ")?.1.split_once('(')?.0))
            .collect();
    let table = std::fs::read_to_string(root.join("docs/limits.md")).unwrap();
    let rows = table.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| **"));
    let cells: Vec<&str> = rows.skip(1).filter_map(|row| row.rsplit('|').nth(1)).collect();
    assert!(cells.len() > 50);
    for cell in cells {
        let mut named = cell.split('`').skip(1).step_by(2).filter(|it| it.contains('_')).peekable();
        let names_none = [" The same", " Not tried"].iter().any(|words| cell.starts_with(words));
        assert!(named.peek().is_some() || names_none, "{cell}");
        named.for_each(|name| assert!(tests.contains(&name), "there is no test {name}"));
    }
}
