//! Judging the firmware of a machine, and the inputs that its host has given that firmware.
//!
//! ACPI tables hold code that Linux runs, the memory map can carry such tables, and the variable store
//! and the boot options choose what the firmware starts. So a platform fixes all of those. Only the
//! Secure Boot keys may differ, because they can only forbid a program and never supply one.

mod endorsement;
#[cfg(test)]
mod tests;

pub(crate) use endorsement::{GOOGLE_ROOT, fetch_endorsement};
use umbra_ledger::{BootRegisters, Evidence, Platform, Register48, Time};

use crate::EventLog;

/// What a verified quote, and the evidence beside it, prove about a machine's firmware.
#[derive(Debug, Clone, Copy)]
pub struct Firmware {
    mrtd: Register48,
    rtmr0: Register48,
    /// The security version, if Google has endorsed the firmware.
    svn: Option<u32>,
    /// The [`Platform::Google::inputs`], if the firmware's log replays to RTMR0.
    inputs: Option<Register48>,
}

impl Firmware {
    /// A log or an endorsement that does not verify counts as missing.
    pub fn of(boot: &BootRegisters, evidence: &Evidence, now: Time) -> Self {
        Self::under(GOOGLE_ROOT, boot, evidence, now)
    }

    fn under(root: &[u8], boot: &BootRegisters, evidence: &Evidence, now: Time) -> Self {
        let BootRegisters { mrtd, rtmr0, .. } = *boot;
        let svn = endorsement::verify(root, &evidence.endorsement, &mrtd, now);
        let log = EventLog::read(&evidence.firmware_log).ok();
        Self { mrtd, rtmr0, svn, inputs: log.and_then(|log| log.firmware_inputs(&rtmr0)) }
    }

    /// Whether the machine is of this platform.
    pub fn is_of(&self, platform: &Platform) -> bool {
        match *platform {
            Platform::Exact { mrtd, rtmr0 } => self.mrtd == mrtd && self.rtmr0 == rtmr0,
            Platform::Google { mrtd, svn, inputs } => {
                self.inputs == Some(inputs) && (self.mrtd == mrtd || self.svn >= Some(svn))
            }
        }
    }

    /// The platform that a team would accept, to admit this machine and those like it.
    pub fn platform(&self) -> Platform {
        let Self { mrtd, rtmr0, svn, inputs } = *self;
        match svn.zip(inputs) {
            Some((svn, inputs)) => Platform::Google { mrtd, svn, inputs },
            None => Platform::Exact { mrtd, rtmr0 },
        }
    }
}
