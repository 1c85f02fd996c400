//! Getting quotes from TDX hardware.

mod dstack;
#[cfg(test)]
mod tests;
mod tsm;

use std::path::{Path, PathBuf};

use dstack::Dstack;
use futures::future::BoxFuture;
use tsm::Tsm;
use umbra_ledger::{CvmId, Evidence, TeamId};
use zeroize::Zeroizing;

use crate::binding::Boot;
use crate::{Claims, ReportData};

/// The bucket in which Google publishes the endorsements of its firmware.
const ENDORSEMENTS: &str = "https://storage.googleapis.com/gce_tcb_integrity";

/// A source of quotes. A quote may take a second, and callers request only one at a time.
pub trait Quoter: Send + Sync {
    /// Evidence of this machine that carries `report_data`.
    fn quote(&self, report_data: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>>;
}

/// Why a quote could not be obtained.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum QuoteError {
    #[error(
        "this is not a TDX guest: it has neither dstack's /var/run/dstack.sock nor \
         /sys/kernel/config/tsm/report. That needs Linux 6.7, the tdx_guest module and configfs"
    )]
    NoHardware,
    #[error("the node has too many quotes to make; try again in a moment")]
    Busy,
    #[error("this machine is not bound to the ticket's team and CVM: {0}")]
    NotBound(&'static str),
    #[error("cannot use {}: {}", .0.display(), .1)]
    Platform(PathBuf, String),
}

/// The TDX guest in which this process runs.
#[derive(Debug)]
pub struct Hardware(Interface);

#[derive(Debug)]
enum Interface {
    Tsm(Tsm),
    Dstack(Dstack),
}

impl Hardware {
    /// Finds dstack's guest agent, or else the kernel's configfs-tsm interface.
    pub fn find() -> Result<Self, QuoteError> {
        Self::find_under(Path::new("/"))
    }

    fn find_under(root: &Path) -> Result<Self, QuoteError> {
        // A dstack guest has both. Prefer the agent, because only it has the event log.
        let dstack = Dstack::find(root)?.map(Interface::Dstack);
        let interface = dstack.or_else(|| Tsm::find(root).map(Interface::Tsm));
        interface.map(Self).ok_or(QuoteError::NoHardware)
    }

    /// The name of the interface.
    pub fn name(&self) -> &'static str {
        match self.0 {
            Interface::Tsm(_) => "configfs-tsm",
            Interface::Dstack(_) => "dstack",
        }
    }

    /// Binds this boot's quotes to exactly one CVM. `composed` is the value of `UMBRA_BOOT`, which
    /// dstack's measured compose file sets.
    pub async fn bind(
        &self,
        team: TeamId,
        cvm: CvmId,
        composed: Option<&str>,
    ) -> Result<(), QuoteError> {
        let boot = Boot { team, cvm };
        match &self.0 {
            Interface::Dstack(dstack) if composed == Some(&boot.text()) => {
                dstack.attach_compose().await
            }
            Interface::Dstack(_) => {
                Err(QuoteError::NotBound("its compose file has another UMBRA_BOOT"))
            }
            Interface::Tsm(tsm) => {
                let why = if tsm.extend_if_unused(&boot.digest())? {
                    "RTMR3 holds something else; restart the machine"
                } else {
                    "extending RTMR3 needs Linux 6.16, and the host has not set MRCONFIGID"
                };
                let own = self.quote(ReportData([0; 64])).await?;
                let claims = Claims::read(&own.quote).ok().filter(|claims| boot.is_in(claims));
                let claims = claims.ok_or(QuoteError::NotBound(why))?;
                tsm.attach_endorsement(ENDORSEMENTS, &claims.boot.mrtd).await;
                Ok(())
            }
        }
    }

    /// Whether a node could bind this boot to a CVM without the host's help.
    pub fn can_bind(&self) -> bool {
        if let Interface::Tsm(tsm) = &self.0 { tsm.can_extend() } else { true }
    }

    /// The key for `purpose` from the platform's key service, or `None` if it has none.
    pub async fn key(&self, purpose: &str) -> Result<Option<Zeroizing<[u8; 32]>>, QuoteError> {
        match &self.0 {
            Interface::Tsm(_) => Ok(None),
            Interface::Dstack(dstack) => dstack.key(purpose).await.map(Some),
        }
    }

    /// The firmware's event log, if the kernel exposes it. On dstack the log comes with each quote.
    pub fn firmware_log(&self) -> Option<Vec<u8>> {
        if let Interface::Tsm(tsm) = &self.0 { tsm.firmware_log() } else { None }
    }
}

impl Quoter for Hardware {
    fn quote(&self, report_data: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        match &self.0 {
            Interface::Tsm(tsm) => Box::pin(tsm.quote(report_data)),
            Interface::Dstack(dstack) => Box::pin(dstack.quote(report_data)),
        }
    }
}

/// Whether `quote` parses and carries `report_data`.
fn carries(quote: &[u8], report_data: &ReportData) -> bool {
    Claims::read(quote).is_ok_and(|claims| claims.report_data == *report_data)
}
