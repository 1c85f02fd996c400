//! `image probe`: printing the registers that depend on the kind of machine.

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use umbra_client::cvm::Location;
use umbra_client::image;
use umbra_images::CvmImage;
use umbra_ledger::Platform;
use umbra_ledger::act::{CvmRole, Size};
use umbra_rules::Name;

use crate::commands::fleet::launch::{SizeArgs, managed_provider};
use crate::context::Context;
use crate::{exit, output};

/// Boot an image once on a TDX machine, check its measurements, and print the machine's own registers
///
/// MRTD and RTMR0 depend on the firmware and the size, so probe each size that the team will use.
#[derive(Debug, clap::Args)]
pub(crate) struct Probe {
    /// A built image's id
    id: Name,
    /// qemu or gcp
    #[arg(long, ignore_case = true, hide_possible_values = true, value_parser = managed_provider())]
    provider: Location,
    /// The role, whose default size differs
    #[arg(long, default_value = "dev")]
    role: CvmRole,
    #[command(flatten)]
    size: SizeArgs,
}

impl Probe {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let built = CvmImage::find(&context.config.cache, &self.id)?;
        let expected =
            super::trust::read(&built.measurements())?.expected.context("it was not built here")?;
        ensure!(
            !self.provider.runs_dstack(),
            "dstack boots an image of its own; see docs/specs/clouds.md"
        );
        let role = self.role;
        let probe = image::Probe {
            image: self.id,
            location: self.provider.clone(),
            role,
            size: self.size.over(Size::default()),
        };
        output::note("Booting a machine, which is deleted afterwards.");
        let (boot, platform) =
            image::probe(&context.config, &probe, tokio::signal::ctrl_c()).await?;
        if !expected.fits(role, &boot) {
            let why = format!(
                "the machine has measured other than the build expected: RTMR1 {}, RTMR2 {}",
                boot.rtmr1, boot.rtmr2
            );
            return Err(exit::with(exit::REFUSED, why));
        } else if self.provider == Location::Qemu && boot.mrtd != expected.firmware {
            let why = format!(
                "the machine's firmware, whose MRTD is {}, is not the image's own",
                boot.mrtd
            );
            match context
                .config
                .providers()?
                .providers
                .get("qemu")
                .is_some_and(|it| it.contains_key("firmware"))
            {
                true => output::warn(why),
                false => return Err(exit::with(exit::REFUSED, why)),
            }
        } else if self.provider == Location::Gcp && !matches!(platform, Platform::Google { .. }) {
            let why = format!(
                "the machine has shown no endorsement by Google of its firmware, whose MRTD is {}, or no log of it",
                boot.mrtd
            );
            return Err(exit::with(exit::REFUSED, why));
        }
        let platform = platform.to_string();
        context.result(
            json!({"platform": platform, "mrtd": boot.mrtd, "rtmr0": boot.rtmr0}),
            &platform,
        );
        Ok(())
    }
}
