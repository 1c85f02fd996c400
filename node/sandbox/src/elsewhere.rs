//! What the other crates ask of this one, on a system that has no sandboxes.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use umbra_ledger::act::Size;

use crate::SandboxError;

/// Fails.
pub fn check_host() -> Result<(), SandboxError> {
    Err(SandboxError::NotLinux)
}

/// Fails.
pub fn as_owner_of_files<T>(
    _: impl AsRef<OsStr>,
    _: impl FnOnce(Command) -> T,
) -> Result<T, SandboxError> {
    Err(SandboxError::NotLinux)
}

/// Nothing that needs Linux's root can be done.
pub fn is_rootless() -> bool {
    true
}

/// No sandbox starts here.
pub fn unenforced_limits(_: Size) -> Vec<&'static str> {
    Vec::new()
}

/// There is none to remove.
pub fn remove(_: &Path) -> Result<(), SandboxError> {
    Ok(())
}

/// There are none.
pub fn running_sessions(_: &Path) -> Vec<String> {
    Vec::new()
}

/// There is none to erase.
pub fn erase(_: &Path) -> Result<(), SandboxError> {
    Ok(())
}

/// There is none to discard.
pub fn discard(_: &Path, _: &Path) -> Result<(), SandboxError> {
    Ok(())
}
