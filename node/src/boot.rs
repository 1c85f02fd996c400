//! Binds this boot of the machine to the CVM that its ticket names, and finds the source of quotes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use umbra_attest::{Emulator, Hardware, QuoteError, Quoter, ReportData};
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{CvmId, Evidence, Pccs, Purpose, Ticket};
use umbra_rules::Name;
use umbra_store::AtPath;

use crate::NodeError;

pub(crate) struct Boot {
    pub(crate) cvm: CvmId,
    pub(crate) role: CvmRole,
    pub(crate) image: Name,
    pub(crate) attestation: Attestation,
    /// The ticket's source of collateral.
    pub(crate) pccs: Option<Pccs>,
    pub(crate) hardware: Option<Arc<Hardware>>,
    pub(crate) quoter: Arc<dyn Quoter>,
}

impl Boot {
    /// Binds the machine to the ticket's CVM.
    pub(crate) async fn bind(
        ticket: &Ticket,
        emulate_image: Option<&Name>,
        composed: Option<&str>,
    ) -> Result<Self, NodeError> {
        let Purpose::Boot { cvm, role, image, attestation, pccs, pccs_ca } = ticket.purpose.clone()
        else {
            return Err(NodeError::NotABootTicket);
        };
        if composed.is_some() {
            refuse_emulation(attestation)?;
        }
        let hardware = match (attestation, emulate_image) {
            // A dstack app always has a guest agent, which in an emulated team is a stand-in.
            (Attestation::Emulated, _) if composed.is_none() => None,
            (Attestation::Emulated, _) | (Attestation::Tdx, None) => {
                Some(Arc::new(Hardware::find()?))
            }
            (Attestation::Tdx, Some(_)) => return Err(NodeError::NotEmulated),
        };
        let quoter: Arc<dyn Quoter> = match &hardware {
            Some(hardware) => {
                hardware.bind(ticket.team, cvm, composed).await?;
                hardware.clone()
            }
            None => {
                let image = emulate_image.unwrap_or(&image);
                Arc::new(Emulator::boot(&ticket.team, &cvm, role, image, None))
            }
        };
        let pccs = pccs.map(|url| Pccs { url, ca: pccs_ca });
        Ok(Self { cvm, role, image, attestation, pccs, hardware, quoter })
    }
}

/// An emulator that takes this long for each quote, as hardware does.
pub(crate) struct Slowed(pub(crate) Arc<dyn Quoter>, pub(crate) Duration);

impl Quoter for Slowed {
    fn quote(&self, report_data: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        Box::pin(async move {
            if !self.1.is_zero() {
                tokio::time::sleep(self.1).await;
            }
            self.0.quote(report_data).await
        })
    }
}

/// Refuses an emulated ticket on real TDX hardware. The host writes the ticket, and an emulated one
/// is not measured. The genuine image would then run on a disk that the host made, with RTMR3 still
/// free to take any CVM's ids. Under dstack, it would use its real keys with the emulator's root.
pub(crate) fn refuse_emulation(attestation: Attestation) -> Result<(), NodeError> {
    let cpuinfo = Path::new("/proc/cpuinfo");
    check_bound(attestation, &std::fs::read_to_string(cpuinfo).at(cpuinfo)?)
}

fn check_bound(attestation: Attestation, cpuinfo: &str) -> Result<(), NodeError> {
    let is_trust_domain = cpuinfo.split_whitespace().any(|flag| flag == "tdx_guest");
    if is_trust_domain && attestation != Attestation::Tdx { Err(NodeError::NotTdx) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trust_domain_takes_no_emulated_ticket_and_another_machine_does() {
        let [trust_domain, other] =
            ["flags : fpu tdx_guest aes\n", "flags : fpu tdx_host_platform\n"];
        assert!(matches!(check_bound(Attestation::Emulated, trust_domain), Err(NodeError::NotTdx)));
        assert!(check_bound(Attestation::Tdx, trust_domain).is_ok());
        assert!(check_bound(Attestation::Emulated, other).is_ok());
    }
}
