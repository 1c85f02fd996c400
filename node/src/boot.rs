//! Binds this boot of the machine to the CVM that its ticket names, and finds the source of quotes.

use std::sync::Arc;

use umbra_attest::{Emulator, Hardware, Quoter};
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{CvmId, Purpose, Ticket};
use umbra_rules::Name;

use crate::NodeError;

pub(crate) struct Boot {
    pub(crate) cvm: CvmId,
    pub(crate) role: CvmRole,
    pub(crate) image: Name,
    pub(crate) attestation: Attestation,
    /// The ticket's URL for fetching collateral.
    pub(crate) pccs: Option<String>,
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
        let Purpose::Boot { cvm, role, image, attestation, pccs } = ticket.purpose.clone() else {
            return Err(NodeError::NotABootTicket);
        };
        let hardware = match (attestation, emulate_image) {
            (Attestation::Emulated, _) => None,
            (Attestation::Tdx, None) => Some(Arc::new(Hardware::find()?)),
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
        Ok(Self { cvm, role, image, attestation, pccs, hardware, quoter })
    }
}
