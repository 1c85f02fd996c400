//! `image trust`: turning an image's id, label or measurements file into the act that trusts it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use umbra_attest::MeasurementsFile;
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, TrustImage};
use umbra_ledger::{Measurements, Platform, Team};

use crate::context::Context;
use crate::{change, exit, input, summary};

const MAX_MEASUREMENTS: usize = 256 << 10;

#[derive(Debug, clap::Args)]
pub(crate) struct ImageArgs {
    /// A built image's id, a release's measurements file, or in an emulated team any label
    #[arg(value_name = "ID|FILE")]
    image: String,
    /// Accept it on this kind of machine, as `umbra image probe` prints it, besides those that the team accepts already
    #[arg(long = "platform", value_name = "PLATFORM")]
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
        let act = self.unchecked_act(context, team)?;
        let accepted = act.measurements.platforms();
        ensure!(
            self.platforms.iter().all(|it| accepted.contains(it)),
            "--platform does not apply to {}, which is emulated or has complete measurements",
            self.image
        );
        Ok(act)
    }

    fn unchecked_act(&self, context: &Context, team: &Team) -> Result<TrustImage> {
        if let Some(act) = self.on_other_platforms(team) {
            return Ok(act);
        }
        let is_emulated = team.attestation == Attestation::Emulated;
        let path = match Source::of(context, &self.image, team.attestation)? {
            Source::Label(act) => return consistent(team, act, None),
            Source::File(path) => path,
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
                    .flat_map(Measurements::platforms),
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

    /// The ledger has the registers of an image that is trusted already, so any admin can change its
    /// platforms, without its build.
    fn on_other_platforms(&self, team: &Team) -> Option<TrustImage> {
        let image = self.image.parse().ok().filter(|_| !self.platforms.is_empty())?;
        let trusted = team.trusted(&image)?;
        let mut platforms = if self.only { BTreeSet::new() } else { trusted.platforms() };
        platforms.extend(&self.platforms);
        Some(TrustImage { measurements: Measurements::of(trusted.roles()?, platforms), image })
    }
}

/// Where the measurements of an image come from.
enum Source {
    /// The emulator derives them from the image's label.
    Label(TrustImage),
    File(PathBuf),
}

impl Source {
    fn of(context: &Context, typed: &str, attestation: Attestation) -> Result<Self> {
        Ok(match typed.parse() {
            _ if Path::new(typed).is_file() => Self::File(typed.into()),
            Ok(image) if attestation == Attestation::Emulated => {
                Self::Label(TrustImage { image, measurements: Measurements::Emulated })
            }
            Ok(image) if CvmImage::is_id(&image) => {
                Self::File(CvmImage::find(&context.config.cache, &image)?.measurements())
            }
            _ if attestation == Attestation::Emulated => {
                bail!("{typed} is neither a file nor a label")
            }
            _ => bail!(
                "a TDX team trusts an image by its measurements, and {typed} is not a file with them"
            ),
        })
    }
}

/// The act that trusts an image in a new team. A build is trusted on no platform yet.
pub(crate) fn on_no_platform(
    context: &Context,
    typed: &str,
    attestation: Attestation,
) -> Result<TrustImage> {
    let file = match Source::of(context, typed, attestation)? {
        Source::Label(act) => return Ok(act),
        Source::File(path) => read(&path)?,
    };
    let measurements = match (&file.expected, attestation) {
        (Some(_), Attestation::Emulated) => Measurements::Emulated,
        (Some(expected), Attestation::Tdx) => Measurements::of(expected.roles.clone(), [].into()),
        (None, _) => file.on(&[].into()).context("it has no measurements")?,
    };
    Ok(TrustImage { image: file.image, measurements })
}

/// Checks that an id which is trusted already keeps its measurements. Only its platforms may change.
fn consistent(team: &Team, act: TrustImage, file: Option<&MeasurementsFile>) -> Result<TrustImage> {
    let is_same = |trusted: &Measurements| {
        *trusted == act.measurements
            || file.and_then(|it| it.on(&trusted.platforms())).as_ref() == Some(trusted)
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
