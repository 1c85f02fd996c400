//! A sandbox as a place to run things: OpenSSH, with an attested stream in place of a socket.

mod lasting;
mod screen;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
pub(crate) use lasting::Opening;
use umbra_fleet::Local;
use umbra_ledger::Cvm;
use umbra_mesh::wire::Request;
use umbra_mesh::{Link, MeshError, Stream};

use crate::context::{Context, Session};
use crate::{exit, output};

pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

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

/// The flags that say which sandbox, and where in it.
#[derive(Debug, clap::Args)]
pub(crate) struct Place {
    /// The dev CVM, if you have more than one
    #[arg(long)]
    pub(crate) cvm: Option<String>,
    /// Start in this folder of the sandbox
    #[arg(long, value_name = "DIR")]
    pub(crate) workspace: Option<OsString>,
}

/// A running dev CVM.
pub(crate) struct Remote<'a> {
    pub(crate) session: Session<'a>,
    pub(crate) cvm: Cvm,
    /// The folder in which commands start.
    pub(crate) workspace: Option<OsString>,
}

impl<'a> Remote<'a> {
    /// The CVM called `typed`, or the member's only one.
    pub(crate) async fn find(context: &'a Context, typed: Option<&str>) -> Result<Self> {
        // The proxy syncs with the CVM's own node, so another is asked only about an unknown name.
        let mut session = context.unsynced().await?;
        if !session.dev_cvm(typed).is_ok_and(|cvm| cvm.should_run() && cvm.node().is_some()) {
            session = context.session().await?;
        }
        let cvm = session.dev_cvm(typed)?;
        let is_down = |home| Local::at(home).running().is_none();
        if !cvm.should_run() || session.device.local_home(&cvm).is_some_and(is_down) {
            let name = session.cvm_name(&cvm);
            bail!("{name} is not running; start it with `umbra cvm start {name}` or `umbra up`");
        }
        Ok(Self { session, cvm, workspace: None })
    }

    pub(crate) async fn at(context: &'a Context, Place { cvm, workspace }: Place) -> Result<Self> {
        Ok(Self { workspace, ..Self::find(context, cvm.as_deref()).await? })
    }

    /// ssh with these options, running `words` exactly, or without any a login shell.
    pub(crate) fn ssh(&self, options: &[&str], words: &[impl AsRef<OsStr>]) -> Result<Command> {
        let ssh = which::which("ssh").map_err(|_| {
            anyhow!(
                "the program ssh is missing; install it with `sudo apt-get install openssh-client`"
            )
        })?;
        let proxy = [
            b"ProxyCommand=",
            &proxy_command(&self.session)?[..],
            b" ",
            self.cvm.id.to_string().as_bytes(),
        ]
        .concat();
        let mut command = Command::new(ssh);
        // ssh hands the proxy's command to $SHELL. Its warnings would only be about host keys.
        command.env("SHELL", "/bin/sh").args(["-F", "/dev/null", "-q"]).args(options);
        command.args(OPTIONS.iter().flat_map(|option| ["-o", option]));
        command.arg("-o").arg(OsString::from_vec(proxy));
        command.arg(format!("{}.umbra", self.cvm.name)).args(self.line(words));
        Ok(command)
    }

    /// What the sandbox's shell is given, or `None` for a plain login.
    fn line(&self, words: &[impl AsRef<OsStr>]) -> Option<OsString> {
        let mut line = Vec::new();
        if let Some(folder) = &self.workspace {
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

    /// ssh without a terminal, for a command that is hung up on when the connection ends, as it would
    /// be with one. An agent must not go on unseen after Ctrl-C.
    pub(crate) fn tied(&self, words: &[impl AsRef<OsStr>]) -> Result<Command> {
        let tie = [
            "exec",
            "setpriv",
            "--pdeathsig",
            "HUP",
            "catatonit",
            "-g",
            "--",
            "bash",
            "-c",
            r#""$@""#,
            "bash",
        ];
        let words = words.iter().map(AsRef::as_ref);
        let tie = tie.iter().map(OsStr::new).filter(|_| words.len() > 0);
        self.ssh(&["-T"], &tie.chain(words.clone()).collect::<Vec<_>>())
    }

    /// Runs a command with its input, output and error piped, and ends with its exit code.
    pub(crate) async fn piped(&self, words: &[impl AsRef<OsStr>]) -> Result<()> {
        let mut ssh = tokio::process::Command::from(self.tied(words)?);
        exit::like(ssh.kill_on_drop(true).status().await.context("cannot run ssh")?)
    }

    /// Opens a stream to a new sshd in the sandbox.
    pub(crate) async fn enter(&self) -> Result<(Link, Stream), MeshError> {
        let device = &self.session.device;
        let connect = async || {
            device
                .connect(device.team().cvms.get(&self.cvm.id).unwrap_or(&self.cvm), PATIENCE)
                .await
        };
        let link = match connect().await {
            // Its host has restarted it.
            Err(MeshError::Unreachable(_)) if self.unlock().await => connect().await,
            // It may have moved since this device last synced.
            Err(MeshError::Unreachable(_)) if device.connect_any(PATIENCE).await.is_ok() => {
                connect().await
            }
            connected => connected,
        };
        let link = link?.link;
        link.ask(&Request::Session).await.map(|((), stream)| (link, stream))
    }

    async fn unlock(&self) -> bool {
        let (device, team) = (&self.session.device, self.session.team());
        let Some(cvm) = team.cvms.get(&self.cvm.id).filter(|it| !it.kept.is_empty()) else {
            return false;
        };
        let addresses = device.addresses(cvm);
        // A key is released by the newest ledger that can be had, which may have withdrawn its trust.
        if !device.is_locked(cvm).await {
            return false;
        }
        let (_, team) = (device.connect_any(PATIENCE).await, device.team());
        let unlocked = device.unlock(team.cvms.get(&cvm.id).unwrap_or(cvm), &addresses).await;
        if !unlocked
            .inspect_err(|error| output::warn(format_args!("{} is locked: {error}", cvm.name)))
            .unwrap_or(false)
        {
            return false;
        }
        // The node that takes over the port needs a moment.
        tokio::time::sleep(Duration::from_secs(3)).await;
        true
    }

    /// Waits until the sandbox can be entered again, for as long as there is reason to hope.
    pub(crate) async fn await_return(&self) -> Result<()> {
        let mut pause = Duration::from_millis(250);
        loop {
            tokio::time::sleep(pause).await;
            let is_wanted =
                || self.session.team().cvms.get(&self.cvm.id).is_some_and(Cvm::should_run);
            match self.enter().await {
                Ok(_) => return Ok(()),
                Err(error) if error.is_refusal() => return Err(error).context("cannot reconnect"),
                Err(_) if !is_wanted() => bail!("{} has been stopped", self.cvm.name),
                Err(_) => pause = (2 * pause).min(Duration::from_secs(4)),
            }
        }
    }
}

/// The command by which ssh reaches this team's sandboxes, less the name of one. ssh expands `%`.
pub(crate) fn proxy_command(session: &Session<'_>) -> Result<Vec<u8>> {
    let mut home = OsString::from("UMBRA_HOME=");
    home.push(session.context.home.path());
    let (program, team) = (std::env::current_exe()?, session.team().id.to_string());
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
