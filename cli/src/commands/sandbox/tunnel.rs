//! `tunnel`: a port on this machine that leads to one in a sandbox.

use anyhow::{Context as _, Result};

use super::WhichSandbox;
use crate::context::Context;
use crate::output;
use crate::terminal::{self, Shown};

/// Reach a port of a sandbox at this machine's localhost, until interrupted
#[derive(Debug, clap::Args)]
pub(crate) struct Tunnel {
    /// The two ports, or one for both
    #[arg(value_name = "LOCAL:REMOTE", required = true, value_parser = ports)]
    ports: Vec<(u16, u16)>,
    #[command(flatten)]
    which: WhichSandbox,
}

impl Tunnel {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let sandbox = self.which.find(context).await?;
        sandbox.check_access().await?;
        let forwards: Vec<String> = self
            .ports
            .iter()
            .map(|(local, remote)| format!("-L127.0.0.1:{local}:localhost:{remote}"))
            .collect();
        let options = ["-T", "-oExitOnForwardFailure=yes"]
            .into_iter()
            .chain(forwards.iter().map(String::as_str));
        let options: Vec<&str> = options.collect();
        loop {
            for (local, remote) in &self.ports {
                std::net::TcpListener::bind(("127.0.0.1", *local))
                    .with_context(|| format!("cannot listen on port {local}"))?;
                output::note(format_args!(
                    "localhost:{local} leads to port {remote} of {}.",
                    sandbox.cvm().name
                ));
            }
            // `cat` ends when this process closes the pipe, so ssh cannot outlive it.
            let (input, _held) = std::io::pipe()?;
            let mut ssh = sandbox.ssh(&options, &["cat"])?;
            ssh.stdin(input);
            terminal::run(sandbox.client(), ssh, Shown::Errors).await?;
            output::note("The connection is lost. Reconnecting; Ctrl-C gives up.");
            sandbox.wait_until_reachable().await?;
        }
    }
}

fn ports(text: &str) -> Result<(u16, u16), String> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let port = |text: &str| text.trim().parse().ok().filter(|port| *port > 0);
    port(local).zip(port(remote)).ok_or("give two ports such as 8080:3000".into())
}
