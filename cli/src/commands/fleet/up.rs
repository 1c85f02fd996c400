//! `up`: a whole team on this machine.

use anyhow::Result;
use serde_json::json;
use umbra_client::cvm::local;
use umbra_client::task;
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;

use crate::commands::monitor::status;
use crate::commands::policy::reseal;
use crate::context::Context;
use crate::input;
use crate::output::{self, list};

/// Start a gateway and a sandbox on this machine, in a new emulated team if there is none
///
/// It is safe to repeat. In a team that `up` did not found, it only starts your stopped CVMs.
#[derive(Debug, clap::Args)]
pub(crate) struct Up {
    /// Your name in a new team
    #[arg(long, value_name = "ME")]
    name: Option<Name>,
}

impl Up {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &local::open_or_found(&context.config, input::identity(self.name)).await?;
        let running = local::up(client, &[CvmRole::Gateway, CvmRole::Dev]).await?;
        for name in task::resume_interrupted(client).await? {
            output::note(format_args!("The agent of task {name} has resumed its conversation."));
            crate::commands::task::watch_in_background(client);
        }
        let team = client.team();
        reseal::warnings(client).into_iter().for_each(output::warn);
        let mut value = status::value(client);
        value["running"] = json!(running);
        let cvms = if running.is_empty() {
            "no CVM of yours is on this machine".into()
        } else {
            list(&running)
        };
        let mut text = format!(
            "Team {} is up: {cvms}.\nAttestation is {}",
            team.name,
            status::attestation(&team)
        );
        if local::is_embedded(client) {
            text +=
                "\nEnter the sandbox with `umbra ssh`. It reaches only what its profiles allow.";
        }
        context.result(value, text);
        Ok(())
    }
}
