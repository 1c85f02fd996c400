//! Fixtures for the providers' tests: a mock server, and specs.

mod server;

pub(crate) use server::*;
use umbra_ledger::act::{Attestation, CvmRole, Size};
use umbra_ledger::{CvmId, Hash, Measurements, Purpose, SigningKey, TeamId, Ticket};
use umbra_rules::Name;

use crate::{FleetError, MachineName, MachineSpec};

pub(crate) const TEAM: TeamId = TeamId([0xaa; 32]);

/// The owned values that a machine spec borrows.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) name: MachineName,
    pub(crate) revision: Hash,
    pub(crate) image: Name,
    pub(crate) measurements: Measurements,
    pub(crate) size: Size,
    pub(crate) ticket: Ticket,
}

impl Launch {
    /// A dev CVM whose id is the byte `cvm`, repeated.
    pub(crate) fn of(cvm: u8, measurements: Measurements) -> Self {
        let revision = Hash([cvm; 32]);
        let cvm = CvmId::of(revision);
        let image = "umbra-1.0_rc".parse::<Name>().unwrap();
        let role = CvmRole::Dev;
        let attestation = Attestation::Tdx;
        let purpose = Purpose::Boot {
            cvm,
            role,
            image: image.clone(),
            attestation,
            pccs: None,
            pccs_ca: None,
        };
        let key = SigningKey::from_seed(&[7; 32]);
        let ticket = Ticket { team: TEAM, purpose, key, peers: Vec::new(), side: Vec::new() };
        let name = MachineName::of(&TEAM, &cvm);
        Self { name, revision, image, measurements, size: Size::default(), ticket }
    }

    /// The next revision, with more of every resource.
    pub(crate) fn grown(&self) -> Self {
        let size = Size { cpus: Some(6), memory: Some(8 << 30), disk: Some(100 << 30) };
        Self { revision: Hash([0xee; 32]), size, ..self.clone() }
    }

    pub(crate) fn spec(&self) -> MachineSpec<'_> {
        let Self { revision, image, measurements, size, ticket, .. } = self;
        MachineSpec {
            role: CvmRole::Dev,
            revision: *revision,
            image,
            measurements,
            size: *size,
            ticket,
        }
    }
}

/// Asserts that a call failed with a message that has each of `parts`, and returns the message.
#[track_caller]
pub(crate) fn fails<T: std::fmt::Debug>(outcome: Result<T, FleetError>, parts: &[&str]) -> String {
    let message = outcome.unwrap_err().to_string();
    assert!(parts.iter().all(|it| message.contains(it)), "{message}");
    assert!(!message.contains(char::is_control), "{message:?}");
    message
}
