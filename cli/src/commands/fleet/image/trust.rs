//! `image trust`: turning an image's id, label or measurements file into the act that trusts it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail};
use umbra_attest::{MeasurementsFile, Platform};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, TrustImage};
use umbra_ledger::{Measurements, Team};

use crate::context::Context;
use crate::{change, exit, input, summary};

const MAX_MEASUREMENTS: usize = 256 << 10;

#[derive(Debug, clap::Args)]
pub(crate) struct ImageArgs {
    /// A built image's id, a release's measurements file, or in an emulated team any label
    #[arg(value_name = "ID|FILE")]
    image: String,
    /// Accept it on this kind of machine, as `umbra image probe` prints it, besides those that the team accepts already
    #[arg(long = "platform", value_name = "MRTD:RTMR0")]
    platforms: Vec<Platform>,
    /// Accept it only on the machines that --platform gives
    #[arg(long, requires = "platforms")]
    only: bool,
}

impl ImageArgs {
    pub(super) async fn trust(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let act = self.act(context, &client.team())?;
        let what = match &act.measurements {
            Measurements::Emulated => format!("trust image {}", act.image),
            it => format!(
                "trust image {} by the measurements {}",
                act.image,
                summary::fingerprint(it)
            ),
        };
        let is_new = |team: &Team| team.trusted(&act.image) != Some(&act.measurements);
        change::submit_with(
            context,
            client,
            |team| Ok(is_new(team).then(|| act.clone().into())),
            what,
        )
        .await
    }

    pub(super) fn act(&self, context: &Context, team: &Team) -> Result<TrustImage> {
        let typed = &self.image;
        let is_emulated = team.attestation == Attestation::Emulated;
        let path = match typed.parse() {
            _ if Path::new(typed).is_file() => typed.into(),
            Ok(image) if is_emulated => {
                return consistent(
                    team,
                    TrustImage { image, measurements: Measurements::Emulated },
                    None,
                );
            }
            Ok(image) if CvmImage::is_id(&image) => {
                CvmImage::find(&context.config.cache, &image)?.measurements()
            }
            _ => bail!(
                "a TDX team trusts an image by its measurements, and {typed} is not a file with them"
            ),
        };
        let file = read(&path)?;
        let mut platforms: BTreeSet<Platform> = self.platforms.iter().copied().collect();
        if file.expected.is_some() {
            check_provenance(&path)?;
            platforms.extend(
                team.images
                    .keys()
                    .filter(|_| !self.only)
                    .filter_map(|id| team.trusted(id))
                    .flat_map(Platform::all_in),
            );
        }
        let measurements = match file.expected.is_some() && is_emulated {
            true => Measurements::Emulated,
            false => file.on(&platforms).context(
                "MRTD and RTMR0 depend on the machine, and the team accepts none yet; give --platform what `umbra image probe` prints",
            )?,
        };
        consistent(team, TrustImage { image: file.image.clone(), measurements }, Some(&file))
    }
}

/// Checks that an id which is trusted already keeps its measurements. Only its platforms may change.
fn consistent(team: &Team, act: TrustImage, file: Option<&MeasurementsFile>) -> Result<TrustImage> {
    let is_same = |trusted: &Measurements| {
        *trusted == act.measurements
            || file.and_then(|it| it.on(&Platform::all_in(trusted))).as_ref() == Some(trusted)
    };
    match team.trusted(&act.image).is_none_or(is_same) {
        true => Ok(act),
        false => bail!(
            "image {} is trusted with other measurements; give this one another id",
            act.image
        ),
    }
}

fn check_provenance(path: &Path) -> Result<()> {
    let why = match CvmImage::at(path.with_file_name("")).provenance_covers(path)? {
        Some(true) => return Ok(()),
        Some(false) => "the provenance beside it is about other measurements",
        None => "its provenance.intoto.json is not beside it",
    };
    Err(exit::with(exit::REFUSED, format!("cannot trust {}: {why}", path.display())))
}

pub(super) fn read(path: &Path) -> Result<MeasurementsFile> {
    let text = input::text(path, MAX_MEASUREMENTS)?;
    text.parse().map_err(|why| anyhow!("{} is not a measurements file: {why}", path.display()))
}
