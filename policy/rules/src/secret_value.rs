//! A credential in memory.

use std::fmt;

use zeroize::Zeroizing;

use crate::Invalid;

const MAX_SECRET: usize = 16 << 10;
/// A weaker secret could be guessed, or could be a word that also occurs in other text.
const STRONG_BITS: f64 = 64.0;

/// A credential that fits in an HTTP header. It has no `Display`, and is zeroed when dropped.
#[derive(Clone, PartialEq, Eq)]
pub struct SecretValue(Zeroizing<String>);

impl SecretValue {
    /// Validates `text`. The error never contains it.
    pub fn new(text: String) -> Result<Self, Invalid> {
        let text = Zeroizing::new(text);
        let problem = if text.trim().is_empty() {
            "is empty"
        } else if text.len() > MAX_SECRET {
            "is longer than 16 KiB"
        } else if text.contains(char::is_control) {
            "has a line break or control character, which no HTTP header can carry"
        } else {
            return Ok(Self(text));
        };
        Err(Invalid(format!("the secret {problem}")))
    }

    /// Whether the secret has under 64 bits, estimated from its length and character classes.
    pub fn is_weak(&self) -> bool {
        let text = self.0.trim();
        let size =
            |is_of_kind: fn(char) -> bool, size| if text.contains(is_of_kind) { size } else { 0.0 };
        let alphabet: f64 = size(|it| it.is_ascii_digit(), 10.0)
            + size(|it| it.is_ascii_lowercase(), 26.0)
            + size(|it| it.is_ascii_uppercase(), 26.0)
            + size(|it| !it.is_ascii_alphanumeric(), 33.0);
        text.chars().count() as f64 * alphabet.log2() < STRONG_BITS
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_weak_below_64_bits() {
        let is_weak = |text: &str| SecretValue::new(text.into()).unwrap().is_weak();
        for text in ["postgres", "administrator", "password1234", "Hunter2!", "1234567890123456789"]
        {
            assert!(is_weak(text), "{text}");
        }
        for text in ["xK3vP9qLm2Z", "kqzvhwpxmrtbnd", "5f1c9e27a0b3d846"] {
            assert!(!is_weak(text), "{text}");
        }
    }
}
