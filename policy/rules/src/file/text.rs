//! Decoding the text files that users write.

use crate::Invalid;

/// Decodes `bytes` as their byte-order mark says, or else as UTF-8. Every line end becomes `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, Invalid> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // NULs are checked first: UTF-16 without a mark is also malformed UTF-8 if it has an accent.
    let problem = if text.contains('\0') {
        "has NUL characters, so it may be UTF-16 without a byte-order mark"
    } else if is_malformed {
        "is not UTF-8 or UTF-16"
    } else if text.contains('\r') {
        return Ok(text.replace("\r\n", "\n").replace('\r', "\n"));
    } else {
        return Ok(text.into_owned());
    };
    Err(Invalid(format!("the text {problem}; save it as UTF-8")))
}
