//! The command lines by which OpenSSH reaches a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::process::Command;

use super::Sandbox;
use crate::{Client, Error, Result};

/// The options with which ssh reaches a sandbox. The node's quote already authenticates the server, so
/// host keys are not checked. Nothing is forwarded back to this machine, and no user key is offered.
pub const SSH_OPTIONS: [&str; 14] = [
    "User=dev",
    "StrictHostKeyChecking=no",
    "UserKnownHostsFile=/dev/null",
    "GlobalKnownHostsFile=/dev/null",
    "BatchMode=yes",
    "PubkeyAuthentication=no",
    "GSSAPIAuthentication=no",
    "IdentityAgent=none",
    "ForwardAgent=no",
    "ForwardX11=no",
    "KexAlgorithms=curve25519-sha256",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    "LogLevel=ERROR",
];

/// How ssh reaches one sandbox.
pub(super) struct Route {
    program: PathBuf,
    /// The `ProxyCommand` option, which makes ssh use an attested stream.
    proxy: OsString,
    host: String,
    /// Shell commands that come before every other.
    prelude: Vec<u8>,
    /// Whether the connection must end with this process, even if that is killed.
    is_attended: bool,
}

impl Route {
    pub(super) fn to(sandbox: &Sandbox) -> Result<Self> {
        let Sandbox { client, cvm, is_rescue, environment, .. } = sandbox;
        let program = which::which("ssh").map_err(|_| Error::NoSsh)?;
        let target = format!("{} {}", if *is_rescue { " --rescue" } else { "" }, cvm.id);
        let proxy = [b"ProxyCommand=", &proxy_command(client)[..], target.as_bytes()].concat();
        let mut prelude = Vec::new();
        if *is_rescue {
            prelude.extend(b"cd /sandbox/home/dev 2>/dev/null || cd /sandbox; ");
        }
        for assignment in environment {
            prelude.extend([b"export ", &quoted([assignment])[..], b"; "].concat());
        }
        let host = format!("{}.umbra", cvm.name);
        Ok(Self {
            program,
            proxy: OsString::from_vec(proxy),
            host,
            prelude,
            is_attended: cvm.is_attended,
        })
    }

    /// ssh with these options. It runs `arguments` exactly in `folder`, or a login shell if there are none.
    pub(super) fn ssh(
        &self,
        options: &[&str],
        folder: Option<&OsStr>,
        arguments: &[impl AsRef<OsStr>],
    ) -> Command {
        let mut command = Command::new(&self.program);
        // ssh runs the proxy command with $SHELL. -q hides its warnings, which are only about host keys.
        command.env("SHELL", "/bin/sh").args(["-F", "/dev/null", "-q"]).args(options);
        command.envs(self.is_attended.then(|| (super::CLIENT_PID, std::process::id().to_string())));
        command.args(SSH_OPTIONS.iter().flat_map(|option| ["-o", option]));
        command.arg("-o").arg(&self.proxy).arg(&self.host).args(line(
            &self.prelude,
            folder,
            arguments,
        ));
        command
    }
}

/// The command line for the sandbox's shell, or `None` for a plain login.
fn line(
    prelude: &[u8],
    folder: Option<&OsStr>,
    arguments: &[impl AsRef<OsStr>],
) -> Option<OsString> {
    let mut line = prelude.to_vec();
    if let Some(folder) = folder {
        line.extend([b"cd -- ", &quoted([from_home(folder)])[..], b" || exit 255; "].concat());
    }
    match arguments.is_empty() {
        true if line.is_empty() => return None,
        true => line.extend(br#"exec "$SHELL" -l"#),
        // With a space first, neither ssh nor the shell takes a leading dash for an option.
        false => line.extend([b" ", &quoted(arguments)[..]].concat()),
    }
    Some(OsString::from_vec(line))
}

/// ssh's proxy command for this team's sandboxes, without the last argument, which names the sandbox.
pub fn proxy_command(client: &Client) -> Vec<u8> {
    let config = client.config();
    let mut home = OsString::from("UMBRA_HOME=");
    home.push(config.home.path());
    let team = client.team().id.to_string();
    let program = [OsStr::new("env"), &home, config.program.as_ref()];
    let command = quoted(program.into_iter().chain(["--team", &team, "ssh-proxy"].map(OsStr::new)));
    // ssh expands `%`, so it has to be doubled.
    command.split(|byte| *byte == b'%').collect::<Vec<_>>().join(b"%%".as_slice())
}

/// A path in a sandbox with a leading `~` replaced by `.`, since commands start in the home folder.
pub fn from_home(path: &OsStr) -> OsString {
    match path.as_bytes() {
        [] => ".".into(),
        [b'~', rest @ ..] if matches!(rest, [] | [b'/', ..]) => {
            OsString::from_vec([b".", rest].concat())
        }
        _ => path.to_owned(),
    }
}

/// Quotes arguments for a POSIX shell. Every one is quoted, so none is read as a keyword or an assignment.
fn quoted(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Vec<u8> {
    let quoted = arguments.into_iter().map(|argument| {
        let parts: Vec<&[u8]> = argument.as_ref().as_bytes().split(|byte| *byte == b'\'').collect();
        [b"'", &parts.join(br"'\''".as_slice())[..], b"'"].concat()
    });
    quoted.collect::<Vec<_>>().join(&b' ')
}
