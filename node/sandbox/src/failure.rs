//! Turning the failures of system calls and programs into errors that say what was attempted.

use std::process::Output;

use crate::SandboxError;

pub(crate) trait Context<T> {
    /// Turns an error into "cannot `action`: the error".
    fn context(self, action: &'static str) -> Result<T, SandboxError>;
}

impl<T, E: std::fmt::Display> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, SandboxError> {
        self.map_err(|cause| SandboxError::Failed { action, cause: cause.to_string() })
    }
}

/// Fails with the program's standard error, unless the program succeeded.
pub(crate) fn check_exit(output: Output) -> std::io::Result<()> {
    let failure = || std::io::Error::other(one_line(&output.stderr));
    output.status.success().then_some(()).ok_or_else(failure)
}

/// A program's output without control characters, which is safe in a log or on a terminal.
pub(crate) fn one_line(output: &[u8]) -> String {
    String::from_utf8_lossy(output).trim().replace(char::is_control, " ")
}
