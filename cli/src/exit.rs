//! Exit codes, and which error gets which.

use umbra_client::{Error, ErrorKind};
use umbra_fleet::FleetError;
use umbra_mesh::MeshError;

pub(crate) const FAILED: u8 = 1;
pub(crate) const REFUSED: u8 = 2;
pub(crate) const TIMED_OUT: u8 = 3;
pub(crate) const USAGE: u8 = 4;
/// For a command that `--timeout` has ended, as from `timeout(1)`.
pub(crate) const COMMAND_TIMED_OUT: u8 = 124;
/// For a failure of Umbra's own, in a command that otherwise exits with a remote command's code.
pub(crate) const OWN_FAILURE: u8 = 255;

/// An error with an exit code. An empty message means that everything has been printed already.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Exit {
    code: u8,
    message: String,
}

pub(crate) fn with(code: u8, message: impl Into<String>) -> anyhow::Error {
    Exit { code, message: message.into() }.into()
}

/// Exits with another program's code. That program has printed its own errors.
pub(crate) fn like(status: std::process::ExitStatus) -> anyhow::Result<()> {
    like_code(status.code().map_or(OWN_FAILURE, |code| code as u8))
}

pub(crate) fn like_code(code: u8) -> anyhow::Result<()> {
    if code == 0 { Ok(()) } else { Err(with(code, "")) }
}

/// The code, if the error only passes on another program's.
pub(crate) fn remote_code(error: &anyhow::Error) -> Option<u8> {
    error.downcast_ref::<Exit>().filter(|exit| exit.message.is_empty()).map(|exit| exit.code)
}

/// Prints the error, and returns its exit code.
pub(crate) fn report(error: anyhow::Error) -> u8 {
    let message = crate::advice::explain(&*error);
    if !message.is_empty() {
        crate::output::error(&message);
    }
    code(error)
}

pub(crate) fn code(error: anyhow::Error) -> u8 {
    if let Some(exit) = error.downcast_ref::<Exit>() {
        return exit.code;
    }
    let from_client = (error.downcast::<Error>())
        .or_else(|error| error.downcast::<MeshError>().map(Error::from))
        .or_else(|error| error.downcast::<FleetError>().map(Error::from));
    match from_client.map_or(ErrorKind::Failed, |error| error.kind()) {
        ErrorKind::Refused => REFUSED,
        ErrorKind::TimedOut => TIMED_OUT,
        ErrorKind::Usage => USAGE,
        ErrorKind::Failed => FAILED,
    }
}
