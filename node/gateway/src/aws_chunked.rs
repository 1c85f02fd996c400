//! The content coding `aws-chunked`, in which AWS's SDKs upload to S3.
//!
//! Each chunk is its size in hex, perhaps a signature, a line break, the data and a line break. A chunk of
//! size 0 ends the data, and trailers follow.

use std::io;

use compression_codecs::DecodeV2;
use compression_codecs::core::util::{PartialBuffer, WriteBuffer};

/// What the decoder expects next.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Decoder {
    /// The rest of a size, of which this much has been read.
    Size(u64),
    /// The end of the line before this many bytes of data.
    Signature(u64),
    Data(u64),
    LineBreak,
    Trailers,
}

impl Decoder {
    pub(crate) const START: Self = Self::Size(0);

    fn after_framing(self, byte: u8) -> Option<Self> {
        Some(match (self, byte) {
            (Self::Size(0) | Self::Signature(0), b'\n') | (Self::Trailers, _) => Self::Trailers,
            (Self::Size(size) | Self::Signature(size), b'\n') => Self::Data(size),
            (Self::Size(size), b';' | b'\r') | (Self::Signature(size), _) => Self::Signature(size),
            (Self::Size(size), digit) => {
                Self::Size(size.checked_mul(16)? + u64::from(char::from(digit).to_digit(16)?))
            }
            (Self::LineBreak, b'\r') => Self::LineBreak,
            (Self::LineBreak, b'\n') => Self::START,
            (Self::LineBreak | Self::Data(_), _) => return None,
        })
    }
}

/// It never reports the end of the stream, since SDKs end their trailers in different ways.
impl DecodeV2 for Decoder {
    fn decode(
        &mut self,
        input: &mut PartialBuffer<&[u8]>,
        output: &mut WriteBuffer<'_>,
    ) -> io::Result<bool> {
        while let (rest @ [byte, ..], false) = (input.unwritten(), output.has_no_spare_space()) {
            if let Self::Data(left) = *self {
                let data = &rest[..left.min(rest.len() as u64) as usize];
                let copied = output.copy_unwritten_from(&mut PartialBuffer::new(data));
                input.advance(copied);
                *self = match left - copied as u64 {
                    0 => Self::LineBreak,
                    left => Self::Data(left),
                };
            } else {
                *self = self.after_framing(*byte).ok_or(io::ErrorKind::InvalidData)?;
                input.advance(1);
            }
        }
        Ok(false)
    }

    fn reinit(&mut self) -> io::Result<()> {
        *self = Self::START;
        Ok(())
    }

    fn flush(&mut self, _: &mut WriteBuffer<'_>) -> io::Result<bool> {
        Ok(true)
    }

    fn finish(&mut self, _: &mut WriteBuffer<'_>) -> io::Result<bool> {
        Ok(true)
    }
}
