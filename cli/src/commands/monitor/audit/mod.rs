//! `audit`: what has happened in the team, and whether its log is intact.

mod events;
mod export;
mod lines;
mod receipt;
mod verify;
mod verify_file;

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use umbra_ledger::{RecordStatus, TeamId};

use crate::context::Context;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    Events(events::Events),
    Export(export::Export),
    Receipt(receipt::Receipt),
    /// Check every chain of the log on every node and compare the copies, or check an export or a receipt
    ///
    /// It exits 1 if an entry is altered, missing, reordered or forked, and names the place.
    /// It warns of each node that has ended without handing over its last events.
    Verify {
        /// Check this export or receipt instead, which needs no node
        file: Option<PathBuf>,
        /// Check the file as a receipt of this team, which needs no home either [default: your team]
        #[arg(long, value_name = "ID", requires = "file")]
        team_id: Option<TeamId>,
    },
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Events(events) => events.show(context, &context.connect().await?).await,
            Self::Export(export) => export.run(&context.connect().await?).await,
            Self::Receipt(command) => command.run(context).await,
            Self::Verify { file: None, .. } => {
                verify::run(context, &context.connect().await?).await
            }
            Self::Verify { file: Some(file), team_id: Some(team) } => {
                receipt::verify(context, &file, team)
            }
            Self::Verify { file: Some(file), team_id: None } if receipt::is_at(&file) => {
                let client = context
                    .open()
                    .await
                    .context("give the id of the receipt's team with --team-id")?;
                receipt::verify(context, &file, client.team().id)
            }
            Self::Verify { file: Some(file), team_id: None } => {
                verify_file::run(context, &context.connect().await?, &file).await
            }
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
