//! One ssh connection that all the steps of a copy share, since opening one takes longer than most steps.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use umbra_ledger::Cvm;
use umbra_transfer::Sandbox;

use super::ssh::Route;
use crate::{Error, Result};

const READY: &str = "umbra-connection-is-ready";
/// The most that the sandbox's shell may print as it starts.
const MAX_NOISE: u64 = 1 << 20;
/// How much of ssh's error output is kept.
pub(super) const MAX_ERROR: u64 = 4000;

pub(crate) struct Connection {
    route: Route,
    id: String,
    name: String,
    /// The master ssh. It ends when its input closes, so it cannot outlive this process.
    master: Child,
    /// The path of the master's control socket, and its private folder.
    socket: String,
    _folder: TempDir,
}

impl Connection {
    pub(super) fn open(route: Route, cvm: &Cvm) -> Result<Self> {
        // A socket's path must be short, and the home or $TMPDIR may have a long one.
        let folder = TempDir::with_prefix_in("umbra-", "/tmp")
            .map_err(|error| Error::Io("make a folder in /tmp", error))?;
        let socket = format!("{}/ssh", folder.path().display());
        let script = format!("echo {READY}; exec cat");
        // Where a processor has instructions for it, AES-GCM is several times as fast as ssh's default.
        let options = ["-T", "-M", "-S", &socket, "-c", "aes128-gcm@openssh.com"];
        let mut ssh = route.ssh(&options, None, &["sh", "-c", &script]);
        let master =
            ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let master = master.map_err(|error| Error::Io("run ssh", error))?;
        let id = cvm.id.to_string();
        let name = cvm.name.to_string();
        let mut connection = Self { route, id, name, master, socket, _folder: folder };
        connection.wait_until_ready().map(|()| connection)
    }

    fn wait_until_ready(&mut self) -> Result<()> {
        let output = self.master.stdout.as_mut().map(|it| BufReader::new(it.take(MAX_NOISE)));
        let mut lines = output.into_iter().flat_map(|it| it.split(b'\n')).map_while(Result::ok);
        if lines.any(|line| line.ends_with(READY.as_bytes())) {
            return Ok(());
        }
        let _ = self.master.kill();
        let mut errors = Vec::new();
        let _ = self.master.stderr.take().map(|it| it.take(MAX_ERROR).read_to_end(&mut errors));
        Err(failure(&errors, &self.name))
    }
}

/// The error for an ssh that has ended with this error output.
pub(super) fn failure(errors: &[u8], cvm: &impl std::fmt::Display) -> Error {
    Error::Ssh(match String::from_utf8_lossy(errors).trim().trim_start_matches("error: ") {
        "" => format!("the shell in {cvm} ends before it runs a command"),
        message => message.into(),
    })
}

impl Sandbox for Connection {
    fn id(&self) -> String {
        self.id.clone()
    }

    fn name(&self) -> String {
        self.name.clone()
    }

    fn command(&self, arguments: &[&OsStr]) -> Command {
        self.route.ssh(&["-T", "-S", &self.socket], None, arguments)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.master.kill();
        let _ = self.master.wait();
    }
}
