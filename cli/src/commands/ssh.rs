//! `ssh`, and what makes OpenSSH itself reach a sandbox: `ssh-config` and its proxy.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use serde_json::json;
use tokio::io::{AsyncWriteExt, BufReader};
use umbra_ledger::Cvm;
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;
use umbra_store::files;

use crate::context::{Context, Session};
use crate::input::fixed_name;
use crate::remote::{OPTIONS, Opening, Place, Remote, is_on_terminal, proxy_command};
use crate::{lookup, output};

const BUFFER: usize = 64 << 10;

/// Open a shell in a sandbox, or run one command there
///
/// A shell, and anything with a --name, is a session that outlives the connection. Ctrl-\ detaches.
#[derive(Debug, clap::Args)]
pub(crate) struct Ssh {
    #[command(flatten)]
    place: Place,
    /// Return to the session of this name, or start it
    #[arg(long, value_name = "SESSION")]
    name: Option<Name>,
    /// The command. Its arguments are passed exactly, and no shell reads them
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Ssh {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let remote = Remote::at(context, self.place).await?;
        let shell = ["sh", "-c", r#"exec "$SHELL" -l"#].map(OsString::from).to_vec();
        match (self.name, self.command.is_empty()) {
            (Some(name), true) => remote.show(Opening::Named(name, shell)).await,
            (Some(name), false) => remote.show(Opening::Named(name, self.command)).await,
            (None, true) if std::io::stdin().is_terminal() => {
                remote.show(Opening::Numbered(fixed_name("shell"), shell)).await
            }
            (None, _) if is_on_terminal() => remote.piped(&self.command).await,
            (None, _) => Err(remote.tied(&self.command)?.exec()).context("cannot run ssh"),
        }
    }
}

/// Print what makes plain ssh, scp, rsync and git reach a sandbox as CVM.umbra
///
/// One that another member shares with you is CVM.OWNER.umbra.
#[derive(Debug, clap::Args)]
pub(crate) struct Config {
    /// Write it to ~/.ssh/umbra.conf, and have ~/.ssh/config include that
    #[arg(long)]
    install: bool,
}

impl Config {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let session = context.unsynced().await?;
        let config = session.ssh_config()?;
        let path = self.install.then(|| session.install_ssh_config()).transpose()?;
        let text = path
            .as_ref()
            .map_or(config.trim_end().into(), |path| format!("Wrote {}.", path.display()));
        context.result(json!({"config": config, "path": path}), text);
        Ok(())
    }
}

impl Session<'_> {
    /// The name by which ssh knows a CVM.
    pub(super) fn host_name(&self, cvm: &Cvm) -> String {
        self.cvm_name(cvm).rsplit('/').chain(["umbra"]).collect::<Vec<_>>().join(".")
    }

    fn ssh_config(&self) -> Result<String> {
        let proxy = String::from_utf8(proxy_command(self)?).ok().filter(|it| !it.contains('\n'));
        let proxy = proxy.context("ssh's configuration cannot hold the path of this home")?;
        let options: String =
            OPTIONS.iter().map(|option| format!("    {}\n", option.replace('=', " "))).collect();
        Ok(format!(
            "# Sandboxes of the Umbra team {}\nHost *.umbra\n    ProxyCommand {proxy} %h\n{options}",
            self.team().name
        ))
    }

    /// The line goes first, since ssh takes the first value that it finds, such as for `ForwardAgent`.
    pub(super) fn install_ssh_config(&self) -> Result<PathBuf> {
        let folder = std::env::home_dir().context("this user has no home folder")?.join(".ssh");
        let own = folder.join("umbra.conf");
        let main = folder.join("config");
        files::create_folder(&folder)?;
        files::write(&own, self.ssh_config()?.as_bytes())?;
        // It may be a link into the user's dotfiles.
        let main = main.canonicalize().unwrap_or(main);
        let old = files::read(&main)?.unwrap_or_default();
        let include = format!("Include \"{}\"\n", own.display());
        if memchr::memmem::find(&old, include.as_bytes()).is_none() {
            files::write(&main, &[include.as_bytes(), &old].concat())?;
            output::note(format_args!(
                "{} now starts by including {}.",
                main.display(),
                own.display()
            ));
        }
        Ok(own)
    }
}

/// What ssh runs to reach a sandbox: standard input and output become an attested stream
#[derive(Debug, clap::Args)]
pub(crate) struct Proxy {
    /// The CVM's id, or its name as ssh has it
    host: String,
}

impl Proxy {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut session = context.unsynced().await?;
        if self.find(&session).is_err() {
            session.reconnect().await;
        }
        let remote = Remote { cvm: self.find(&session)?, session, workspace: None };
        let name = &remote.cvm.name;
        let (link, stream) =
            remote.enter().await.with_context(|| format!("cannot enter {name}"))?;
        let (from_sandbox, mut to_sandbox) = tokio::io::split(stream);
        // Each read and write of a standard stream goes through another thread, so they are made large.
        let mut from_sandbox = BufReader::with_capacity(BUFFER, from_sandbox);
        let mut input = BufReader::with_capacity(BUFFER, tokio::io::stdin());
        let mut output = tokio::io::stdout();
        tokio::select! {
            _ = tokio::io::copy_buf(&mut input, &mut to_sandbox) => {
                let _ = to_sandbox.shutdown().await;
                return Ok(());
            }
            _ = tokio::io::copy_buf(&mut from_sandbox, &mut output) => {}
            why = remote.session.device.guard(&link) => return Err(why).context("the session is closed"),
        }
        // ssh hangs up on its proxy when it is done, so being here for long means that it was not.
        output.flush().await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        Err(anyhow!("the session in {name} was closed from its end"))
    }

    fn find(&self, session: &Session<'_>) -> Result<Cvm> {
        let team = session.team();
        let named = || team.live_cvms().filter(|cvm| cvm.role == CvmRole::Dev && !cvm.suspended);
        let by_name =
            || named().find(|cvm| session.host_name(cvm).eq_ignore_ascii_case(&self.host));
        let found = self.host.parse().ok().and_then(|id| team.cvms.get(&id)).or_else(by_name);
        let known = named().map(|cvm| session.host_name(cvm));
        found.cloned().ok_or_else(|| lookup::unknown("sandbox", &self.host, known, "cvm list"))
    }
}
