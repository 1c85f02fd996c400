//! `audit`: what has happened in the team, and whether its log is intact.

mod events;
mod export;
mod lines;
mod verify;
mod verify_file;

use std::path::PathBuf;

use anyhow::Result;
use umbra_ledger::RecordStatus;

use crate::context::Context;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    Events(events::Events),
    Export(export::Export),
    /// Check every chain of the log on every node, and compare the copies
    ///
    /// It exits 1 if an entry is altered, missing, reordered or forked, and names the place.
    /// It warns of each node that has ended without handing over its last events.
    Verify {
        /// Check this export against the ledger instead, which needs no node
        file: Option<PathBuf>,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        match self {
            Self::Events(events) => events.show(context, client).await,
            Self::Export(export) => export.run(client).await,
            Self::Verify { file: None } => verify::run(context, client).await,
            Self::Verify { file: Some(file) } => verify_file::run(context, client, &file),
        }
    }
}

pub(crate) fn status_name(status: RecordStatus) -> &'static str {
    match status {
        RecordStatus::Passed => "applied",
        RecordStatus::Proposed => "proposed",
        RecordStatus::Void => "void",
    }
}
