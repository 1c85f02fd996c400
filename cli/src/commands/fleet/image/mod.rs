//! `image`: building images, and choosing which of them the team trusts.

mod build;
mod probe;
mod roll;
mod trust;

use anyhow::Result;
use serde_json::json;
use umbra_ledger::act::DistrustImage;
use umbra_rules::Name;

pub(super) use self::build::build_default;
pub(super) use self::trust::on_no_platform;
use crate::context::Context;
use crate::{change, lookup};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Build an image into the cache, unless it is there already
    #[command(subcommand)]
    Build(build::Build),
    Verify(build::Verify),
    Lock(build::Relock),
    Probe(probe::Probe),
    /// List the CVM images that the team trusts or has trusted
    List,
    /// Trust a CVM image, beside those that are trusted already
    Trust(trust::ImageArgs),
    /// Withdraw trust from a CVM image, and close the connections of nodes that run it
    Distrust {
        /// The image's id
        id: Name,
    },
    Roll(roll::Roll),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Build(command) => command.run(context).await,
            Self::Verify(command) => command.run(context).await,
            Self::Lock(command) => command.run(context).await,
            Self::Probe(command) => command.run(context).await,
            Self::Trust(image) => image.trust(context).await,
            Self::Roll(command) => command.run(context).await,
            Self::Distrust { id } => distrust(context, id).await,
            Self::List => show(context).await,
        }
    }
}

async fn distrust(context: &Context, id: Name) -> Result<()> {
    let client = &context.connect().await?;
    let team = client.team();
    if !team.images.contains_key(&id) {
        let known = team.images.keys();
        return Err(lookup::unknown("image", id.as_str(), known, "image list"));
    }
    change::submit(
        context,
        client,
        DistrustImage { image: id.clone() },
        format_args!("distrust image {id}"),
    )
    .await
}

async fn show(context: &Context) -> Result<()> {
    let team = context.connect().await?.team();
    let entries = team.images.iter().map(|(id, image)| {
        let trusted = image.measurements.is_some();
        let by = team.signer_name(&image.by);
        let state = if trusted { "trusted" } else { "distrusted" };
        let cvms = team.live_cvms().filter(|cvm| cvm.image == *id).count();
        let platforms = image.measurements.iter().flat_map(|it| it.platforms());
        let platforms = Vec::from_iter(platforms.map(|it| it.to_string()));
        (
            json!({"id": id, "trusted": trusted, "by": by, "cvms": cvms, "platforms": platforms}),
            [id.to_string(), state.into(), by, cvms.to_string()],
        )
    });
    context.list(["ID", "STATE", "BY", "CVMS"], entries, "The team has trusted no image.");
    Ok(())
}
