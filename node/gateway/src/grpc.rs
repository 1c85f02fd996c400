//! gRPC's framing: each message is a flag, a length, and that many bytes.

use bytes::{Buf, Bytes};
use http::HeaderName;

/// The header that names the compression of each message.
pub(crate) const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");

#[derive(Default)]
pub(crate) struct Framing {
    prefix: Vec<u8>,
    left: usize,
    compressed: bool,
}

/// Some bytes of one message.
pub(crate) struct Part {
    pub(crate) bytes: Bytes,
    pub(crate) compressed: bool,
    pub(crate) last: bool,
}

impl Framing {
    /// Takes the next part from the front of `bytes`. Returns `None` once `bytes` is used up.
    pub(crate) fn next(&mut self, bytes: &mut Bytes) -> Option<Part> {
        while self.left == 0 {
            self.prefix.push(bytes.try_get_u8().ok()?);
            if let [flag, a, b, c, d] = self.prefix[..] {
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                self.compressed = flag & 1 == 1;
                self.prefix.clear();
            }
        }
        let bytes =
            Some(bytes.split_to(bytes.len().min(self.left))).filter(|part| !part.is_empty())?;
        self.left -= bytes.len();
        Some(Part { bytes, compressed: self.compressed, last: self.left == 0 })
    }

    /// Consumes `bytes`, and returns whether they end at a message boundary.
    pub(crate) fn ends_a_message(&mut self, bytes: &Bytes) -> bool {
        let mut rest = bytes.clone();
        while self.next(&mut rest).is_some() {}
        self.left == 0 && self.prefix.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_each_message_is_found_and_no_other_place_is_taken_for_one() {
        let mut framing = Framing::default();
        let stream = b"\0\0\0\0\x03yes\0\0\0\0\0\x01\0\0\0\x01s";
        let ends = (1..=stream.len())
            .filter(|at| framing.ends_a_message(&Bytes::from_static(&stream[at - 1..*at])));
        assert_eq!(ends.collect::<Vec<_>>(), [8, 13, 19]);
    }
}
