//! `image`: building the sandbox's image, and saying which CVM images the team trusts.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use umbra_images::SandboxImage;
use umbra_ledger::act::{Attestation, DistrustImage, Measurements, TrustImage};
use umbra_rules::Name;

use crate::context::Context;
use crate::{lookup, output};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Build an image into the cache, unless it is there already
    Build {
        /// Which image
        kind: Kind,
    },
    /// List the CVM images that the team trusts or has trusted
    List,
    /// Trust a CVM image. In an emulated team its id is any label
    Trust {
        /// The image's id
        id: Name,
    },
    /// Withdraw trust from a CVM image, and close the connections of nodes that run it
    Distrust {
        /// The image's id
        id: Name,
    },
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(crate) enum Kind {
    /// The root file system of sandboxes, from this machine's apt sources
    Sandbox,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        if let Self::Build { kind: Kind::Sandbox } = self {
            let image = SandboxImage::for_host(&context.cache)?;
            let path = build(&image)?;
            context
                .result(json!({"id": image.id(), "path": path.to_string_lossy()}), path.display());
            return Ok(());
        }
        let mut session = context.session().await?;
        let team = session.team();
        match self {
            Self::Trust { id } if team.attestation == Attestation::Tdx => {
                bail!("a TDX team trusts an image by its measurements, and there are none for {id}")
            }
            Self::Trust { id } => {
                let act = TrustImage { image: id.clone(), measurements: Measurements::Emulated };
                let act = team.trusted(&id).is_none().then(|| act.into());
                session.change_with(|_| Ok(act), format_args!("trust image {id}")).await
            }
            Self::Distrust { id } if !team.images.contains_key(&id) => Err(lookup::unknown(
                "image",
                id.as_str(),
                team.images.keys().map(Name::to_string),
                "image list",
            )),
            Self::Distrust { id } => {
                session
                    .change(
                        DistrustImage { image: id.clone() },
                        format_args!("distrust image {id}"),
                    )
                    .await
            }
            Self::List | Self::Build { .. } => {
                let entries = team.images.iter().map(|(id, image)| {
                    let (trusted, by) = (image.measurements.is_some(), team.signer_name(&image.by));
                    let state = if trusted { "trusted" } else { "distrusted" };
                    (
                        json!({"id": id, "trusted": trusted, "by": by}),
                        [id.to_string(), state.into(), by],
                    )
                });
                context.list(["ID", "STATE", "BY"], entries, "The team has trusted no image.");
                Ok(())
            }
        }
    }
}

/// Checks that this machine can run a sandbox, and then builds its image if that is missing.
pub(super) fn prepare_sandbox(context: &Context) -> Result<()> {
    umbra_sandbox::check_host()?;
    build(&SandboxImage::for_host(&context.cache)?).map(drop)
}

fn build(image: &SandboxImage) -> Result<PathBuf> {
    if image.path().is_dir() {
        return Ok(image.path());
    }
    image.check()?;
    output::note(
        "Building the sandbox image from this machine's apt sources. This is done once, in about a minute.",
    );
    let style = ProgressStyle::with_template("{spinner} [{bar:30}] {elapsed:>3} {wide_msg}")?
        .progress_chars("=> ");
    let bar = ProgressBar::new(1).with_style(style);
    bar.enable_steady_tick(Duration::from_millis(100));
    let built = image.build(|progress| {
        if bar.is_hidden() && bar.message() != progress.stage {
            output::note(format_args!("  {}", progress.stage));
        }
        bar.set_length(progress.total.max(1));
        bar.set_position(progress.done);
        bar.set_message(progress.stage.clone());
    });
    bar.finish_and_clear();
    Ok(built?)
}
