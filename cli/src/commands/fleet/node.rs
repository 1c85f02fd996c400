//! `node run`: the daemon, in the foreground.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use umbra_client::Config;
use umbra_fleet::Local;
use umbra_ledger::DiskKey;
use umbra_mesh::Multiaddr;
use umbra_node::Options;
use umbra_rules::Name;
use umbra_store::files;

use crate::context::Context;
use crate::input;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Run a node in the foreground, with its state in UMBRA_HOME. UMBRA_LOG=debug logs each request and record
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
        /// Have the emulator take this long for each quote, as hardware does
        #[arg(long, value_name = "DURATION", value_parser = input::duration)]
        emulate_quote_time: Option<Duration>,
        /// Leave the terminal's session, so that closing it does not end the node
        #[arg(long, hide = true)]
        detach: bool,
        /// In a guest: where `node unlock` has put the disk's key
        #[arg(long, hide = true)]
        disk_key_file: Option<PathBuf>,
        /// In a guest: the sandbox's root
        #[arg(long, hide = true)]
        sandbox_image: Option<PathBuf>,
    },
    /// Start the node in UMBRA_HOME again whenever it crashes
    #[command(hide = true)]
    Supervise,
    /// In a guest: wait for the disk's key, and mount the disk
    #[command(hide = true)]
    Unlock {
        #[arg(long)]
        ticket_file: PathBuf,
        #[arg(long)]
        listen: SocketAddr,
        #[arg(long)]
        disk: PathBuf,
        #[arg(long)]
        mount: PathBuf,
        /// A file in memory
        #[arg(long)]
        key_file: PathBuf,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let (Self::Run { ticket_file, .. } | Self::Unlock { ticket_file, .. }) = &self else {
            crate::background::leave_terminal();
            let Config { home, program, cache, .. } = &context.config;
            return Ok(Local::at(home.path().into()).supervise(program, cache).await?);
        };
        let ticket = input::ticket(ticket_file).context("cannot read the boot ticket")?;
        let stop = crate::daemon::begin()?;
        match self {
            Self::Supervise => Ok(()),
            Self::Unlock { listen, disk, mount, key_file, .. } => tokio::select! {
                key = umbra_node::unlock(&ticket, listen, &disk, &mount) => Ok(files::write(&key_file, key?.expose())?),
                () = stop => Ok(()),
            },
            Self::Run {
                listen,
                announce,
                emulate_image,
                emulate_quote_time,
                detach,
                disk_key_file,
                sandbox_image,
                ..
            } => {
                if detach {
                    // This fails only if the process already leads its group, as when a rootless
                    // dev node has executed itself again.
                    let _ = rustix::process::setsid();
                }
                let read = |path: PathBuf| {
                    DiskKey::from_bytes(&input::file(&path, 32)?)
                        .context("the disk's key is cut short")
                };
                let options = Options {
                    home: context.config.home.path().to_owned(),
                    cache: context.config.cache.clone(),
                    composed: std::env::var("UMBRA_BOOT").ok(),
                    disk_key: disk_key_file.map(read).transpose()?,
                    ticket,
                    listen,
                    announce,
                    emulate_image,
                    emulate_quote_time: emulate_quote_time.unwrap_or_default(),
                    sandbox_image,
                };
                // Run it on a worker thread, so that new connections are not handed over from this one.
                Ok(tokio::spawn(umbra_node::run(options, stop)).await??)
            }
        }
    }
}
