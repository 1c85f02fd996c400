//! `ssh`: OpenSSH, with an attested stream in place of a socket.

use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use tokio::io::AsyncWriteExt;
use umbra_fleet::Local;
use umbra_ledger::CvmId;
use umbra_mesh::MeshError;
use umbra_mesh::wire::Request;

use crate::context::{Context, Session};

const PATIENCE: Duration = Duration::from_secs(15);

/// The node's quote is the trust anchor, so host keys are not kept. Nothing is forwarded back to
/// this machine, and no key of the user's is offered.
const OPTIONS: [&str; 9] = [
    "StrictHostKeyChecking=no",
    "UserKnownHostsFile=/dev/null",
    "GlobalKnownHostsFile=/dev/null",
    "BatchMode=yes",
    "PubkeyAuthentication=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "KexAlgorithms=curve25519-sha256",
    "LogLevel=QUIET",
];

/// Open a shell in a sandbox, or run one command there
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  umbra ssh\n  umbra ssh -- curl https://example.com/\n  tar c . | umbra ssh --cvm review -- tar x"
)]
pub(crate) struct Ssh {
    /// The dev CVM, if you have more than one
    #[arg(long)]
    cvm: Option<String>,
    /// Start in this folder of the sandbox
    #[arg(long, value_name = "DIR")]
    workspace: Option<OsString>,
    /// The command. Its arguments are passed exactly, and no shell reads them
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Ssh {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let ssh = which::which("ssh").map_err(|_| {
            anyhow!(
                "the program ssh is missing; install it with `sudo apt-get install openssh-client`"
            )
        })?;
        // The proxy syncs with the CVM's own node, so another is asked only about an unknown name.
        let mut session = Session { context, device: context.device().await?, link: None };
        if !session
            .dev_cvm(self.cvm.as_deref())
            .is_ok_and(|cvm| cvm.should_run() && cvm.node().is_some())
        {
            session = context.session().await?;
        }
        let cvm = session.dev_cvm(self.cvm.as_deref())?;
        let name = session.cvm_name(&cvm);
        if !cvm.should_run()
            || session
                .device
                .local_home(&cvm)
                .is_some_and(|home| Local::at(home).running().is_none())
        {
            bail!("{name} is not running; start it with `umbra cvm start {name}` or `umbra up`");
        }

        let (program, team, id) =
            (std::env::current_exe()?, session.team().id.to_string(), cvm.id.to_string());
        let proxy = quoted([
            program.as_os_str(),
            "--team".as_ref(),
            team.as_ref(),
            "ssh-proxy".as_ref(),
            id.as_ref(),
        ]);
        // ssh expands `%` in the command, and then hands it to $SHELL.
        let proxy = proxy.split(|byte| *byte == b'%').collect::<Vec<_>>().join(b"%%".as_slice());
        let mut command = Command::new(ssh);
        command
            .env("SHELL", "/bin/sh")
            .args(["-F", "/dev/null"])
            .args(OPTIONS.iter().flat_map(|option| ["-o", option]));
        command.arg("-o").arg(OsString::from_vec([b"ProxyCommand=".as_slice(), &proxy].concat()));
        command.arg(if self.command.is_empty() && std::io::stdin().is_terminal() {
            "-t"
        } else {
            "-T"
        });
        command.arg(format!("dev@{}.umbra", cvm.name)).args(self.remote_line());
        Err(command.exec()).context("cannot run ssh")
    }

    /// What the sandbox's shell is given, or `None` for a plain login.
    fn remote_line(&self) -> Option<OsString> {
        let mut line = Vec::new();
        if let Some(folder) = &self.workspace {
            // A session starts at home, so `~/` needs no expanding.
            let folder = match folder.as_bytes() {
                [b'~', rest @ ..] if matches!(rest, [] | [b'/', ..]) => {
                    OsString::from_vec([b".", rest].concat())
                }
                _ => folder.clone(),
            };
            line.extend([b"cd -- ", &quoted([folder.as_os_str()])[..], b" || exit 255; "].concat());
        }
        match self.command.is_empty() {
            true if line.is_empty() => return None,
            true => line.extend(br#"exec "$SHELL" -l"#),
            // With a space first, neither ssh nor the shell takes a leading dash for an option.
            false => line
                .extend([b" ", &quoted(self.command.iter().map(OsString::as_os_str))[..]].concat()),
        }
        Some(OsString::from_vec(line))
    }
}

/// Words as a POSIX shell will read them back. Each is quoted, so none is a keyword or a setting.
fn quoted<'a>(words: impl IntoIterator<Item = &'a OsStr>) -> Vec<u8> {
    let quote = |word: &OsStr| {
        let parts: Vec<&[u8]> = word.as_bytes().split(|byte| *byte == b'\'').collect();
        [b"'", &parts.join(br"'\''".as_slice())[..], b"'"].concat()
    };
    words.into_iter().map(quote).collect::<Vec<_>>().join(&b' ')
}

/// What ssh runs to reach a sandbox: standard input and output become an attested stream
#[derive(Debug, clap::Args)]
pub(crate) struct Proxy {
    cvm: CvmId,
}

impl Proxy {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let device = context.device().await?;
        let cvm = device.team().cvms.get(&self.cvm).cloned().context("the team has no such CVM")?;
        let connected = match device.connect(&cvm, PATIENCE).await {
            // It may have moved since this device last synced.
            Err(MeshError::Unreachable(_)) if device.connect_any(PATIENCE).await.is_ok() => {
                device.connect(device.team().cvms.get(&self.cvm).unwrap_or(&cvm), PATIENCE).await
            }
            connected => connected,
        };
        let enter = async {
            let link = connected?.link;
            link.ask::<()>(&Request::Session).await.map(|((), stream)| (link, stream))
        };
        let (link, stream) = enter.await.with_context(|| format!("cannot enter {}", cvm.name))?;
        let (mut from_sandbox, mut to_sandbox) = tokio::io::split(stream);
        let (mut input, mut output) = (tokio::io::stdin(), tokio::io::stdout());
        tokio::select! {
            _ = tokio::io::copy(&mut input, &mut to_sandbox) => {
                let _ = to_sandbox.shutdown().await;
                return Ok(());
            }
            _ = tokio::io::copy(&mut from_sandbox, &mut output) => {}
            why = device.guard(&link) => return Err(why).context("the session is closed"),
        }
        // ssh hangs up on its proxy when it is done, so being here for long means that it was not.
        output.flush().await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        Err(anyhow!("the session in {} was closed from its end", cvm.name))
    }
}
