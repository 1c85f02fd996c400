//! Reading text and asserting on it. The gateway crate's tests use this file too.

use std::io::Read;

/// A key that the built-in patterns match. It is assembled so that scanners do not flag this file.
pub(crate) fn leaked_key() -> String {
    format!("ghp_{}", "Zq7Xw3Lk9".repeat(4))
}

pub(crate) trait Text {
    fn has(&self, part: &str) -> &Self;
    fn lacks(&self, part: &str) -> &Self;
    /// Asserts that this is an HTTP response with which the gateway refuses, for `reason`.
    fn refused(&self, reason: &str) -> &Self;
}

impl Text for str {
    #[track_caller]
    fn has(&self, part: &str) -> &Self {
        assert!(self.contains(part), "{part:?} is not in:\n{self}");
        self
    }

    #[track_caller]
    fn lacks(&self, part: &str) -> &Self {
        assert!(!self.contains(part), "{part:?} is in:\n{self}");
        self
    }

    #[track_caller]
    fn refused(&self, reason: &str) -> &Self {
        self.to_lowercase()
            .has(" 403 ")
            .has("x-umbra-blocked: true")
            .has(&format!("x-umbra-block-reason: {reason}"));
        self
    }
}

#[track_caller]
pub(crate) fn read_until(from: &mut impl Read, end: &str) -> String {
    let mut text = Vec::new();
    let mut byte = [0];
    while !text.ends_with(end.as_bytes()) {
        assert!(
            from.read_exact(&mut byte).is_ok(),
            "{end:?} never came after:\n{}",
            String::from_utf8_lossy(&text)
        );
        text.push(byte[0]);
    }
    String::from_utf8_lossy(&text).into_owned()
}

/// Reads until the end of the stream, or a reset.
pub(crate) fn read_all(mut from: impl Read) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = from.read_to_end(&mut bytes) {
        assert_eq!(
            error.kind(),
            std::io::ErrorKind::ConnectionReset,
            "after {}",
            String::from_utf8_lossy(&bytes)
        );
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
