//! Exit codes, and which error gets which.

use umbra_device::DeviceError;
use umbra_fleet::FleetError;
use umbra_ledger::{Denied, LedgerError};
use umbra_mesh::MeshError;
use umbra_store::StoreError;

pub(crate) const FAILED: u8 = 1;
pub(crate) const REFUSED: u8 = 2;
pub(crate) const TIMED_OUT: u8 = 3;
pub(crate) const USAGE: u8 = 4;
/// For commands that otherwise exit with a remote command's code.
pub(crate) const OWN_FAILURE: u8 = 255;

/// An error that says its own code. With an empty message, all has been said already.
#[derive(Debug)]
struct Exit(u8, String);

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Exit {}

pub(crate) fn with(code: u8, message: impl Into<String>) -> anyhow::Error {
    Exit(code, message.into()).into()
}

/// Ends as another program has, which has said all that there is to say.
pub(crate) fn like(status: std::process::ExitStatus) -> anyhow::Result<()> {
    match status.code().map_or(OWN_FAILURE, |code| code as u8) {
        0 => Ok(()),
        code => Err(with(code, "")),
    }
}

/// Whether the error only passes on another program's code.
pub(crate) fn is_remote(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|Exit(_, message)| message.is_empty())
}

/// Prints the error, and gives its code.
pub(crate) fn report(error: &anyhow::Error) -> u8 {
    let mut message = String::new();
    for cause in error.chain().map(ToString::to_string) {
        // Many errors repeat their cause in their own words.
        if !message.contains(&cause) {
            message += if message.is_empty() { "" } else { ": " };
            message += &cause;
        }
    }
    if !message.is_empty() {
        crate::output::error(&message);
    }
    error.chain().find_map(code).unwrap_or(FAILED)
}

fn code(error: &(dyn std::error::Error + 'static)) -> Option<u8> {
    let of_store = |error: &StoreError| match error {
        StoreError::Ledger(LedgerError::Denied(
            Denied::NotAMember
            | Denied::NotAnAdmin
            | Denied::Auditor
            | Denied::NotTheOwner
            | Denied::Ticket
            | Denied::Login
            | Denied::SignedOn
            | Denied::RecoveryKeys,
        )) => Some(REFUSED),
        _ => None,
    };
    let of_mesh = |error: &MeshError| match error {
        MeshError::Unreachable(_) => Some(TIMED_OUT),
        error => error.is_refusal().then_some(REFUSED),
    };
    let of_device = |error: &DeviceError| match error {
        DeviceError::NotAMember
        | DeviceError::NotAKeeper
        | DeviceError::Unattested(..)
        | DeviceError::NoAcceptedPlace
        | DeviceError::TooFewKeys(_)
        | DeviceError::RetiredKey => Some(REFUSED),
        DeviceError::Mesh(error) => of_mesh(error),
        DeviceError::Store(error) => of_store(error),
        _ => None,
    };
    (error.downcast_ref().map(|Exit(code, _)| *code))
        .or_else(|| of_device(error.downcast_ref()?))
        .or_else(|| of_mesh(error.downcast_ref()?))
        .or_else(|| match error.downcast_ref()? {
            FleetError::Mesh(error) => of_mesh(error),
            FleetError::Untrusted(_) => Some(REFUSED),
            _ => None,
        })
        .or_else(|| of_store(error.downcast_ref()?))
}
