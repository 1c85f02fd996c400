//! Setting the process up to run as a daemon: a node or a host.

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Sets up limits and logging. The returned future completes on SIGTERM or SIGINT.
pub(crate) fn begin() -> Result<impl Future<Output = ()>> {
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

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // With a handler for SIGXFSZ, exceeding a file size limit is a write error and does not kill the node.
    let oversized = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    Ok(async move {
        let _kept = oversized;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
