//! Learning the registers that a kind of machine decides, by booting an image on one.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use serde_json::json;
use tokio::signal::ctrl_c;
use tokio::time::{sleep, timeout};
use umbra_attest::{INTEL_PCS, Model, Platform, Rejection, Root};
use umbra_fleet::{MachineName, Order, Provider};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, CvmRole, Size};
use umbra_ledger::{BootRegisters, CvmId, Hash, Measurements, Purpose, SigningKey, TeamId, Ticket};
use umbra_mesh::unlock::{Locked, Offer, report_data};
use umbra_rules::Name;

use crate::commands::fleet::Fleet;
use crate::commands::launch::SizeArgs;
use crate::context::Context;
use crate::{exit, output};

const BOOT: Duration = Duration::from_secs(30 * 60);

/// Boot an image once on a TDX machine, check its measurements, and print the machine's own
///
/// MRTD and RTMR0 depend on the firmware and the size, so probe each size that the team will use.
#[derive(Debug, clap::Args)]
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
            (_, device) => device?.team().id.record(),
        };
        // No launch has this hash, so nobody can unlock the machine or enrol it.
        let cvm = Hash(umbra_ledger::random());
        let role = self.role;
        let purpose = Purpose::Boot {
            cvm: CvmId::of(cvm),
            role,
            image: self.id.clone(),
            attestation: Attestation::Tdx,
            pccs: None,
        };
        let ticket = Ticket {
            team: TeamId::of(team),
            purpose,
            key: SigningKey::generate(),
            peers: Vec::new(),
            side: Vec::new(),
        };
        let size = self.size.over(Size::default());
        let measurements = &Measurements::Registers([].into());
        let order =
            Order { role, revision: cvm, image: &self.id, measurements, size, ticket: &ticket };
        let machine = self.provider.machine(
            context,
            &TeamId::of(team),
            MachineName::of(&TeamId::of(team), &CvmId::of(cvm)),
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
        let boot = verified(context, &team, &booted?).await?;
        if !expected.fits(role, &boot) {
            let why = format!(
                "the machine has measured other than the build expected: RTMR1 {}, RTMR2 {}",
                boot.rtmr1, boot.rtmr2
            );
            return Err(exit::with(exit::REFUSED, why));
        } else if self.provider == Fleet::Qemu && boot.mrtd != expected.firmware {
            let why = format!(
                "the machine's firmware, whose MRTD is {}, is not the image's own",
                boot.mrtd
            );
            match context
                .providers()?
                .providers
                .get("qemu")
                .is_some_and(|it| it.contains_key("firmware"))
            {
                true => output::warn(why),
                false => return Err(exit::with(exit::REFUSED, why)),
            }
        } else if self.provider == Fleet::Gcp {
            output::note(format_args!(
                "The firmware is Google's if Google has endorsed the MRTD {}.",
                boot.mrtd
            ));
        }
        let platform = Platform { mrtd: boot.mrtd, rtmr0: boot.rtmr0 }.to_string();
        context.result(
            json!({"platform": platform, "mrtd": boot.mrtd, "rtmr0": boot.rtmr0}),
            &platform,
        );
        Ok(())
    }
}

async fn boot(machine: &dyn Provider, order: &Order<'_>) -> Result<Offer> {
    let addresses = machine.start(order).await?;
    loop {
        if let Some(locked) = Locked::find(&addresses).await {
            return Ok(locked.offer);
        } else if let Some(fault) = machine.fault().await {
            bail!("{fault}");
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// The registers of an offer whose quote Intel vouches for. It has come over a plain socket.
async fn verified(
    context: &Context,
    team: &Hash,
    Offer { key, evidence }: &Offer,
) -> Result<BootRegisters> {
    let pccs = context.device().await.ok().and_then(|device| device.team().pccs.clone());
    let root = &Root::INTEL;
    let model = Model::of_quote(&evidence.quote)?;
    let collateral =
        umbra_attest::fetch(root, pccs.as_deref().unwrap_or(INTEL_PCS), model, 0).await?;
    let refused =
        |why: Rejection| exit::with(exit::REFUSED, format!("the machine is refused: {why}"));
    let claims =
        root.verify(&evidence.quote, &collateral, umbra_store::now()).map_err(refused)?.claims;
    (claims.report_data == report_data(&TeamId::of(*team), key))
        .then_some(claims.boot)
        .ok_or_else(|| refused(Rejection::NotBound))
}
