//! `image roll`: moving the whole team to a new image.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use umbra_client::{cvm, image};
use umbra_ledger::act::CvmRole;

use super::trust::ImageArgs;
use crate::context::Context;
use crate::output::{self, list};
use crate::{exit, input};

/// Move the team to a new image: trust it, replace the gateways, update the dev CVMs, distrust the rest
///
/// Where it needs someone else, it says who must do what and exits 3. Run it again to go on.
#[derive(Debug, clap::Args)]
pub(crate) struct Roll {
    #[command(flatten)]
    image: ImageArgs,
    /// How long an old gateway may keep its open connections
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = input::duration)]
    drain: Duration,
}

impl Roll {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        if !client.member()?.is_admin() {
            return Err(exit::with(
                exit::REFUSED,
                "only an admin can roll the team; `umbra cvm update` moves your own CVMs",
            ));
        }
        let trust = self.image.act(context, &client.team())?;
        let image = trust.image.clone();
        let roll = image::Roll { client, trust, drain_timeout: self.drain };
        let names = |role| list(roll.outdated(role).iter().map(|cvm| client.cvm_name(cvm)));
        let steps = [
            ("Gateways to replace, with your secrets carried over", names(CvmRole::Gateway)),
            ("Dev CVMs to restart, which keeps disks and ends sessions", names(CvmRole::Dev)),
            ("Images to distrust", list(roll.old_images())),
        ];
        for (step, names) in steps.iter().filter(|(_, names)| !names.is_empty()) {
            output::note(format_args!("{step}: {names}"));
        }
        input::confirm(context.yes, &format!("move the team to image {image}"))?;

        roll.run().await?;
        let team = client.team();
        let unhosted = team
            .gateways()
            .filter(|it| it.placement.is_none() && team.current_members().count() > 1);
        if let Some(address) = unhosted.flat_map(|it| cvm::addresses(client, it)).next() {
            output::note(format_args!(
                "A device that knows only the old nodes finds the team with `umbra sync --peer {address}`."
            ));
        }
        context.result(
            json!({"image": image}),
            format_args!("The team runs image {image}, and trusts no other."),
        );
        Ok(())
    }
}
