//! One ssh connection that all the steps of a copy share, since opening one takes longer than most steps.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, Result, bail};
use tempfile::TempDir;
use umbra_ledger::Cvm;
use umbra_transfer::Sandbox;

use crate::remote::Route;

const READY: &str = "umbra-connection-is-ready";
/// How much is read of what the sandbox's shell prints when it starts, and of ssh's errors.
const MAX_NOISE: u64 = 1 << 20;
const MAX_ERROR: u64 = 4000;

pub(super) struct Connection {
    route: Route,
    id: String,
    name: String,
    /// It waits on input that only this process holds, so it cannot outlive it.
    master: Child,
    /// The path of the master's control socket, and its private folder.
    socket: String,
    _folder: TempDir,
}

impl Connection {
    pub(super) fn open(route: Route, cvm: &Cvm) -> Result<Self> {
        // A socket's path has to be short, which that of the home or of $TMPDIR need not be.
        let folder =
            TempDir::with_prefix_in("umbra-", "/tmp").context("cannot make a folder in /tmp")?;
        let socket = format!("{}/ssh", folder.path().display());
        let script = format!("echo {READY}; exec cat");
        // Where a processor has instructions for it, AES-GCM is several times as fast as ssh's default.
        let options = ["-T", "-M", "-S", &socket, "-c", "aes128-gcm@openssh.com"];
        let mut ssh = route.ssh(&options, None, &["sh", "-c", &script]);
        let master =
            ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let master = master.context("cannot run ssh")?;
        let id = cvm.id.to_string();
        let name = cvm.name.to_string();
        let mut connection = Self { route, id, name, master, socket, _folder: folder };
        connection.await_ready().map(|()| connection)
    }

    fn await_ready(&mut self) -> Result<()> {
        let output = self.master.stdout.as_mut().context("ssh has no output")?;
        let mut lines = BufReader::new(output.take(MAX_NOISE)).split(b'\n').map_while(Result::ok);
        if lines.any(|line| line.ends_with(READY.as_bytes())) {
            return Ok(());
        }
        let _ = self.master.kill();
        let mut said = Vec::new();
        self.master
            .stderr
            .take()
            .context("ssh has no output")?
            .take(MAX_ERROR)
            .read_to_end(&mut said)?;
        match String::from_utf8_lossy(&said).trim().trim_start_matches("error: ") {
            "" => bail!("the shell in {} ends before it runs a command", self.name),
            why => bail!("{why}"),
        }
    }
}

impl Sandbox for Connection {
    fn id(&self) -> String {
        self.id.clone()
    }

    fn name(&self) -> String {
        self.name.clone()
    }

    fn command(&self, words: &[&OsStr]) -> Command {
        self.route.ssh(&["-T", "-S", &self.socket], None, words)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.master.kill();
        let _ = self.master.wait();
    }
}
