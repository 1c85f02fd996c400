//! Learning the registers that a kind of machine decides, by booting an image on one.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use serde_json::json;
use tokio::signal::ctrl_c;
use tokio::time::{sleep, timeout};
use umbra_attest::{Claims, Platform};
use umbra_fleet::{MachineName, Order, Provider};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, CvmRole, Size};
use umbra_ledger::{BootRegisters, Hash, Measurements, Purpose, SigningKey, Ticket};
use umbra_mesh::unlock::Locked;
use umbra_rules::Name;

use crate::commands::launch::SizeArgs;
use crate::commands::provider::Fleet;
use crate::context::Context;
use crate::{exit, output};

const BOOT: Duration = Duration::from_secs(30 * 60);

/// Boot an image once on a TDX machine, check its measurements, and print the machine's own
///
/// MRTD and RTMR0 depend on the firmware and the size, so probe each size that the team will use.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  umbra image trust ID --platform \"$(umbra image probe ID --provider gcp)\""
)]
pub(crate) struct Probe {
    /// A built image's id
    id: Name,
    /// qemu or gcp
    #[arg(long, ignore_case = true, hide_possible_values = true)]
    provider: Fleet,
    /// The role, whose default size differs
    #[arg(long, default_value = "dev")]
    role: CvmRole,
    #[command(flatten)]
    size: SizeArgs,
}

impl Probe {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let image = CvmImage::find(&context.cache, &self.id)?;
        let expected =
            super::trust::read(&image.measurements())?.expected.context("it was not built here")?;
        let team = match (self.provider, context.device().await) {
            (Fleet::Dstack, _) => {
                bail!("dstack boots an image of its own; see docs/specs/clouds.md")
            }
            // A server has no team, and its guests cost nothing.
            (Fleet::Qemu, Err(_)) => Hash([0; 32]),
            (_, device) => device?.team().id,
        };
        // No launch has this hash, so nobody can unlock the machine or enrol it.
        let (cvm, role) = (Hash(umbra_ledger::random()), self.role);
        let purpose = Purpose::Boot {
            cvm,
            role,
            image: self.id.clone(),
            attestation: Attestation::Tdx,
            pccs: None,
        };
        let ticket = Ticket {
            team,
            purpose,
            key: SigningKey::generate(),
            peers: Vec::new(),
            side: Vec::new(),
        };
        let (size, measurements) =
            (self.size.over(Size::default()), &Measurements::Registers([].into()));
        let order =
            Order { role, revision: cvm, image: &self.id, measurements, size, ticket: &ticket };
        let machine = self.provider.machine(
            context,
            &team,
            MachineName::of(&team, &cvm),
            Some(image.disk(role)),
        )?;

        output::note("Booting a machine, which is deleted afterwards.");
        let booted = tokio::select! {
            booted = timeout(BOOT, boot(&*machine, &order)) => booted.context("it has not answered in 30 minutes").flatten(),
            _ = ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        machine
            .delete()
            .await
            .context("its machine may still be billing; `umbra provider prune` tries again")?;
        let boot = booted?;
        if !expected.fits(role, &boot) {
            let why = format!(
                "the machine has measured other than the build expected: RTMR1 {}, RTMR2 {}",
                boot.rtmr1, boot.rtmr2
            );
            return Err(exit::with(exit::REFUSED, why));
        } else if self.provider == Fleet::Qemu && boot.mrtd != expected.firmware {
            output::warn(
                "the machine's firmware is not the image's own, so its MRTD is the host's word alone",
            );
        }
        let platform = Platform { mrtd: boot.mrtd, rtmr0: boot.rtmr0 }.to_string();
        context.result(
            json!({"platform": platform, "mrtd": boot.mrtd, "rtmr0": boot.rtmr0}),
            &platform,
        );
        Ok(())
    }
}

async fn boot(machine: &dyn Provider, order: &Order<'_>) -> Result<BootRegisters> {
    let addresses = machine.start(order).await?;
    loop {
        if let Some(locked) = Locked::find(&addresses).await {
            return Ok(Claims::read(&locked.offer.evidence.quote)?.boot);
        } else if let Some(fault) = machine.fault().await {
            bail!("{fault}");
        }
        sleep(Duration::from_secs(2)).await;
    }
}
