//! `tunnel`: a port on this machine that leads to one in a sandbox.

use anyhow::{Context as _, Result};

use crate::context::Context;
use crate::output;
use crate::remote::{Remote, Shown};

/// Reach a port of a sandbox at this machine's localhost, until interrupted
#[derive(Debug, clap::Args)]
pub(crate) struct Tunnel {
    /// The two ports, or one for both
    #[arg(value_name = "LOCAL:REMOTE", required = true, value_parser = ports)]
    ports: Vec<(u16, u16)>,
    /// The dev CVM, if you have more than one
    #[arg(long)]
    cvm: Option<String>,
}

impl Tunnel {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let remote = Remote::find(context, self.cvm.as_deref()).await?;
        remote.enter().await.with_context(|| format!("cannot enter {}", remote.cvm.name))?;
        let forwards: Vec<String> = self
            .ports
            .iter()
            .map(|(here, there)| format!("-L127.0.0.1:{here}:localhost:{there}"))
            .collect();
        let options = ["-T", "-oExitOnForwardFailure=yes"]
            .into_iter()
            .chain(forwards.iter().map(String::as_str));
        let options: Vec<&str> = options.collect();
        loop {
            for (here, there) in &self.ports {
                std::net::TcpListener::bind(("127.0.0.1", *here))
                    .with_context(|| format!("cannot listen on port {here}"))?;
                output::note(format_args!(
                    "localhost:{here} leads to port {there} of {}.",
                    remote.cvm.name
                ));
            }
            // The command waits on input that only this process holds, so ssh cannot outlive it.
            let (input, _held) = std::io::pipe()?;
            let mut ssh = remote.ssh(&options, &["cat"])?;
            ssh.stdin(input);
            remote.run_shown(ssh, Shown::Errors).await?;
            output::note("The connection is lost. Reconnecting; Ctrl-C gives up.");
            remote.await_return().await?;
        }
    }
}

fn ports(text: &str) -> Result<(u16, u16), String> {
    let (here, there) = text.split_once(':').unwrap_or((text, text));
    let port = |text: &str| text.trim().parse().ok().filter(|port| *port > 0);
    port(here).zip(port(there)).ok_or("give two ports such as 8080:3000".into())
}
