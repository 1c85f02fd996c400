//! `image`: building the sandbox's image, and saying which CVM images the team trusts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use umbra_images::SandboxImage;
use umbra_ledger::act::{Attestation, DistrustImage, SandboxRecipe, TrustImage};
use umbra_ledger::{Measurements, Team};
use umbra_rules::Name;

use crate::context::Context;
use crate::{input, lookup, output, summary};

const MAX_MEASUREMENTS: usize = 256 << 10;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Build an image into the cache, unless it is there already
    Build {
        /// Which image
        kind: Kind,
    },
    /// List the CVM images that the team trusts or has trusted
    List,
    /// Trust a CVM image, beside those that are trusted already
    Trust {
        /// A measurements file, or in an emulated team any label
        #[arg(value_name = "FILE|LABEL")]
        image: String,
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
            let recipe = context.device().await.map(|device| device.team().sandbox.clone());
            let image = SandboxImage::for_host(&context.cache, &recipe.unwrap_or_default())?;
            let path = build(&image)?;
            context
                .result(json!({"id": image.id(), "path": path.to_string_lossy()}), path.display());
            return Ok(());
        }
        let mut session = context.session().await?;
        let team = session.team();
        match self {
            Self::Trust { image } => {
                let act = to_trust(&team, &image)?;
                let what = match &act.measurements {
                    Measurements::Emulated => format!("trust image {}", act.image),
                    it => format!(
                        "trust image {} by the measurements {}",
                        act.image,
                        summary::fingerprint(it)
                    ),
                };
                let act = match team.trusted(&act.image) {
                    None => Some(act.into()),
                    Some(trusted) if *trusted == act.measurements => None,
                    Some(_) => bail!(
                        "image {} is trusted with other measurements; give this one another id",
                        act.image
                    ),
                };
                session.change_with(|_| Ok(act), what).await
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

fn to_trust(team: &Team, typed: &str) -> Result<TrustImage> {
    let is_file = Path::new(typed).is_file();
    match typed.parse() {
        Ok(image) if team.attestation == Attestation::Emulated && !is_file => {
            Ok(TrustImage { image, measurements: Measurements::Emulated })
        }
        Ok(_) if !is_file => bail!(
            "a TDX team trusts an image by its measurements, and {typed} is not a file with them"
        ),
        _ => umbra_attest::read_measurements(&input::text(Path::new(typed), MAX_MEASUREMENTS)?)
            .map_err(|why| anyhow::anyhow!("{typed} is not a measurements file: {why}")),
    }
}

/// Checks that this machine can run a sandbox, and then builds its image if that is missing.
pub(super) fn prepare_sandbox(context: &Context, recipe: &SandboxRecipe) -> Result<()> {
    umbra_sandbox::check_host()?;
    build(&SandboxImage::for_host(&context.cache, recipe)?).map(drop)
}

fn build(image: &SandboxImage) -> Result<PathBuf> {
    if image.path().is_dir() {
        return Ok(image.path());
    }
    image.check()?;
    output::note("Building the sandbox image. This is done once, and takes a few minutes.");
    let style = ProgressStyle::with_template("{spinner} [{bar:30}] {elapsed:>3} {wide_msg}")?
        .progress_chars("=> ");
    let bar = ProgressBar::new(1).with_style(style);
    bar.enable_steady_tick(Duration::from_millis(100));
    let built = image.build(&mut |progress| {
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
