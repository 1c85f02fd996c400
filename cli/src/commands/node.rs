//! `node run`: the daemon, in the foreground.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use umbra_mesh::Multiaddr;
use umbra_node::Options;
use umbra_rules::Name;

use crate::context::Context;
use crate::input;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Run a node in the foreground, with its state in UMBRA_HOME. UMBRA_LOG=debug says more
    Run {
        /// The boot ticket that `umbra cvm launch --provider manual` printed
        #[arg(long, value_name = "FILE")]
        ticket_file: PathBuf,
        /// Listen here, such as /ip4/0.0.0.0/tcp/4001 or /ip6/::/tcp/443/ws [default: a free port on loopback]
        #[arg(long, value_name = "MULTIADDR")]
        listen: Vec<Multiaddr>,
        /// Tell the team this address in place of those that it listens on, such as /dns/edge.example.com/tcp/443/tls/ws
        #[arg(long, value_name = "MULTIADDR")]
        announce: Vec<Multiaddr>,
        /// Have the emulator measure this image, and not the one that the ticket names
        #[arg(long, value_name = "LABEL")]
        emulate_image: Option<Name>,
        /// Leave the terminal's session, so that closing it does not end the node
        #[arg(long, hide = true)]
        detach: bool,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Self::Run { ticket_file, listen, announce, emulate_image, detach } = self;
        let ticket = input::ticket(&ticket_file).context("cannot read the boot ticket")?;
        if detach {
            // This fails only in a process that leads its group already: without root, a dev node
            // starts itself again.
            let _ = rustix::process::setsid();
        }
        let stop = become_daemon()?;
        let (home, cache) = (context.home.path().to_owned(), context.cache.clone());
        let composed = std::env::var("UMBRA_BOOT").ok();
        Ok(umbra_node::run(
            Options { home, cache, ticket, listen, announce, emulate_image, composed },
            stop,
        )
        .await?)
    }
}

/// Sets up limits and logging. The future resolves on a signal to end.
pub(super) fn become_daemon() -> Result<impl Future<Output = ()>> {
    // Each connection of a sandbox takes a descriptor, and the usual soft limit is 1024.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit { current: most.map(|most| most.min(1 << 16)), maximum: most },
    )?;
    // Only our own crates log: some libraries would print headers and bodies.
    let level = std::env::var("UMBRA_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(LevelFilter::INFO);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("umbra", level))
        .init();

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A limit on the size of files is then an error like a full disk, and not the end.
    let oversized = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    Ok(async move {
        let _kept = oversized;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
