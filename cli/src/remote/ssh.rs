//! The command lines by which OpenSSH reaches a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, anyhow};
use umbra_ledger::Cvm;

use crate::context::Session;

/// The node's quote is the trust anchor, so host keys are not kept. Nothing is forwarded back to
/// this machine, and no key of the user's is offered.
pub(crate) const OPTIONS: [&str; 14] = [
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

/// The way to one sandbox.
#[derive(Debug, Clone)]
pub(crate) struct Route {
    program: PathBuf,
    /// The option that has ssh use an attested stream.
    proxy: OsString,
    host: String,
}

impl Route {
    pub(super) fn to(session: &Session<'_>, cvm: &Cvm) -> Result<Self> {
        let program = which::which("ssh").map_err(|_| {
            anyhow!(
                "the program ssh is missing; install it with `sudo apt-get install openssh-client`"
            )
        })?;
        let id = cvm.id.to_string();
        let proxy = [b"ProxyCommand=", &proxy_command(session)?[..], b" ", id.as_bytes()].concat();
        Ok(Self { program, proxy: OsString::from_vec(proxy), host: format!("{}.umbra", cvm.name) })
    }

    /// ssh with these options, running `words` exactly in `folder`, or without any a login shell.
    pub(crate) fn ssh(
        &self,
        options: &[&str],
        folder: Option<&OsStr>,
        words: &[impl AsRef<OsStr>],
    ) -> Command {
        let mut command = Command::new(&self.program);
        // ssh hands the proxy's command to $SHELL. Its warnings would only be about host keys.
        command.env("SHELL", "/bin/sh").args(["-F", "/dev/null", "-q"]).args(options);
        command.args(OPTIONS.iter().flat_map(|option| ["-o", option]));
        command.arg("-o").arg(&self.proxy).arg(&self.host).args(line(folder, words));
        command
    }
}

/// What the sandbox's shell is given, or `None` for a plain login.
fn line(folder: Option<&OsStr>, words: &[impl AsRef<OsStr>]) -> Option<OsString> {
    let mut line = Vec::new();
    if let Some(folder) = folder {
        line.extend([b"cd -- ", &quoted([from_home(folder)])[..], b" || exit 255; "].concat());
    }
    match words.is_empty() {
        true if line.is_empty() => return None,
        true => line.extend(br#"exec "$SHELL" -l"#),
        // With a space first, neither ssh nor the shell takes a leading dash for an option.
        false => line.extend([b" ", &quoted(words)[..]].concat()),
    }
    Some(OsString::from_vec(line))
}

/// The command by which ssh reaches this team's sandboxes, less the name of one. ssh expands `%`.
pub(crate) fn proxy_command(session: &Session<'_>) -> Result<Vec<u8>> {
    let mut home = OsString::from("UMBRA_HOME=");
    home.push(session.context.home.path());
    let program = std::env::current_exe()?;
    let team = session.team().id.to_string();
    let words: [&OsStr; 6] = [
        "env".as_ref(),
        &home,
        program.as_ref(),
        "--team".as_ref(),
        team.as_ref(),
        "ssh-proxy".as_ref(),
    ];
    Ok(quoted(words).split(|byte| *byte == b'%').collect::<Vec<_>>().join(b"%%".as_slice()))
}

/// A path in a sandbox. A session starts at home, so `~/` needs no expanding.
pub(crate) fn from_home(path: &OsStr) -> OsString {
    match path.as_bytes() {
        [] => ".".into(),
        [b'~', rest @ ..] if matches!(rest, [] | [b'/', ..]) => {
            OsString::from_vec([b".", rest].concat())
        }
        _ => path.to_owned(),
    }
}

/// Words as a POSIX shell will read them back. Each is quoted, so none is a keyword or a setting.
fn quoted(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Vec<u8> {
    let quoted = words.into_iter().map(|word| {
        let parts: Vec<&[u8]> = word.as_ref().as_bytes().split(|byte| *byte == b'\'').collect();
        [b"'", &parts.join(br"'\''".as_slice())[..], b"'"].concat()
    });
    quoted.collect::<Vec<_>>().join(&b' ')
}
