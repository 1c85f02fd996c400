//! A credential in memory.

use std::fmt;

use zeroize::Zeroizing;

use crate::Invalid;

const MAX_SECRET: usize = 16 << 10;

/// A credential that fits in an HTTP header. It has no `Display`, and is zeroed when dropped.
#[derive(Clone, PartialEq, Eq)]
pub struct SecretValue(Zeroizing<String>);

impl SecretValue {
    /// Checks `text`. The error does not repeat it.
    pub fn new(text: String) -> Result<Self, Invalid> {
        let text = Zeroizing::new(text);
        let fault = if text.trim().is_empty() {
            "is empty"
        } else if text.len() > MAX_SECRET {
            "is longer than 16 KiB"
        } else if text.contains(char::is_control) {
            "has a line break or control character, which no HTTP header can carry"
        } else {
            return Ok(Self(text));
        };
        Err(Invalid(format!("the secret {fault}")))
    }

    /// The credential itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretValue(..)")
    }
}
