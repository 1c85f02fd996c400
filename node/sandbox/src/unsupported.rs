//! Stubs of the functions that other crates call, for systems that cannot run sandboxes.
#![expect(missing_docs, reason = "each function is documented in its Linux version")]

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use umbra_ledger::act::Size;

use crate::SandboxError;

pub fn check_host() -> Result<(), SandboxError> {
    Err(SandboxError::NotLinux)
}

pub fn as_owner_of_files<T>(
    _: impl AsRef<OsStr>,
    _: impl FnOnce(Command) -> T,
) -> Result<T, SandboxError> {
    Err(SandboxError::NotLinux)
}

/// Always true, because only Linux's root counts.
pub fn is_rootless() -> bool {
    true
}

pub fn unenforced_limits(_: Size) -> Vec<&'static str> {
    Vec::new()
}

pub fn remove(_: &Path) -> Result<(), SandboxError> {
    Ok(())
}

pub fn running_sessions(_: &Path) -> Vec<String> {
    Vec::new()
}

pub fn erase(_: &Path) -> Result<(), SandboxError> {
    Ok(())
}

pub fn discard(_: &Path, _: &Path) -> Result<(), SandboxError> {
    Ok(())
}
