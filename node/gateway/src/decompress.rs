//! Decompressing a body in pieces of bounded size, so that a small input cannot fill memory.

use bytes::{Buf, Bytes};
use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
use compression_codecs::zstd::params::DParameter;
use compression_codecs::{
    BrotliDecoder, DecodeV2, DeflateDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder,
};

use crate::aws_chunked;

const MAX_CODINGS: usize = 3;
const PIECE: usize = 64 << 10;
/// A body may expand to this size plus `MAX_RATIO` times its compressed size.
const FREE_OUTPUT: u64 = 64 << 20;
const MAX_RATIO: u64 = 200;
/// 16 MiB: brotli's largest window, and twice the window that HTTP requires for zstd.
const MAX_WINDOW_LOG: u32 = 24;
/// A decompressor can use this many times its estimated memory. The estimate is lower because few
/// streams use the largest window, and pages that are never written cost nothing.
pub(crate) const WORST_CASE_FACTOR: usize = 4;

/// Why a body cannot be decompressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error("its encoding is not one of gzip, deflate, br and zstd, at most three deep")]
    UnknownCoding,
    #[error("its compressed data is damaged, cut short, or needs a window of over 16 MiB")]
    Damaged,
    #[error("it expands to more than 64 MiB plus 200 times its size")]
    Bomb,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Coding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
    AwsChunked,
}

/// Decompresses one body. It has a stage for each coding, the outermost first.
pub(crate) struct Decompressor {
    stages: Vec<Stage>,
    consumed: u64,
    produced: u64,
}

struct Stage {
    coding: Coding,
    /// `None` between streams. A body may consist of several, such as the members of a gzip file.
    decoder: Option<Box<dyn DecodeV2 + Send>>,
    input: Bytes,
}

impl Decompressor {
    /// Takes the codings in the order in which they were applied. Returns `None` if there are none.
    pub(crate) fn new(codings: impl Iterator<Item = String>) -> Result<Option<Self>, DecodeError> {
        let mut stages = Vec::new();
        for name in codings.filter(|name| name != "identity") {
            let coding = match name.as_str() {
                _ if stages.len() == MAX_CODINGS => return Err(DecodeError::UnknownCoding),
                "gzip" | "x-gzip" => Coding::Gzip,
                "deflate" => Coding::Deflate,
                "br" => Coding::Brotli,
                "zstd" => Coding::Zstd,
                _ => return Err(DecodeError::UnknownCoding),
            };
            stages.insert(0, Stage { coding, decoder: None, input: Bytes::new() });
        }
        Ok((!stages.is_empty()).then_some(Self { stages, consumed: 0, produced: 0 }))
    }

    /// For an upload to S3. Its framing is outermost, wherever `codings` names it.
    pub(crate) fn aws_chunked(codings: impl Iterator<Item = String>) -> Result<Self, DecodeError> {
        let inner = Self::new(codings.filter(|name| name != "aws-chunked"))?;
        let mut stages = inner.map(|inner| inner.stages).unwrap_or_default();
        stages.insert(0, Stage { coding: Coding::AwsChunked, decoder: None, input: Bytes::new() });
        Ok(Self { stages, consumed: 0, produced: 0 })
    }

    /// The estimated memory use. See [`WORST_CASE_FACTOR`].
    pub(crate) fn memory(&self) -> usize {
        let window = |stage: &Stage| match stage.coding {
            Coding::Gzip | Coding::Deflate | Coding::AwsChunked => 2 * PIECE,
            Coding::Brotli | Coding::Zstd => (1 << MAX_WINDOW_LOG) / WORST_CASE_FACTOR,
        };
        self.stages.iter().map(window).sum()
    }

    /// Supplies more input. Call this only after [`Self::next`] has used up the previous input.
    pub(crate) fn feed(&mut self, input: Bytes) {
        self.consumed += input.len() as u64;
        self.stages[0].input = input;
    }

    /// The next piece of output, or `None` if more input is needed.
    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, DecodeError> {
        let last = self.stages.len() - 1;
        let mut at = last;
        loop {
            // The only await point. No output is pending here, so the call is cancel-safe.
            tokio::task::yield_now().await;
            let Some(piece) = self.stages[at].next()? else {
                let Some(outer) = at.checked_sub(1) else { return Ok(None) };
                at = outer;
                continue;
            };
            self.produced += piece.len() as u64;
            if self.produced > FREE_OUTPUT + MAX_RATIO * self.consumed {
                return Err(DecodeError::Bomb);
            }
            if at == last {
                return Ok(Some(piece));
            }
            at += 1;
            self.stages[at].input = piece;
        }
    }

    /// Checks that the input did not end in the middle of a stream.
    pub(crate) fn finish(&self) -> Result<(), DecodeError> {
        // Framing holds no data back, so all of it has been decoded wherever the input ends.
        let mut compressed = self.stages.iter().filter(|stage| stage.coding != Coding::AwsChunked);
        let is_complete = compressed.all(|stage| stage.decoder.is_none());
        if is_complete { Ok(()) } else { Err(DecodeError::Damaged) }
    }
}

impl Stage {
    fn next(&mut self) -> Result<Option<Bytes>, DecodeError> {
        let mut piece = Vec::new();
        loop {
            let decoder = match (&mut self.decoder, self.input.first()) {
                (Some(decoder), _) => decoder,
                (None, Some(first)) => self.decoder.insert(self.coding.decoder(*first)),
                (None, None) => return Ok(None),
            };
            piece.resize(PIECE, 0);
            let mut input = PartialBuffer::new(&self.input[..]);
            let mut output = WriteBuffer::new_initialized(&mut piece);
            let outcome = decoder.decode(&mut input, &mut output);
            let consumed = input.written_len();
            let produced = output.written_len();
            match outcome {
                Ok(true) => self.decoder = None,
                Ok(false) if consumed + produced > 0 => {}
                // Some decoders report a lack of input as an error.
                _ if self.input.is_empty() && produced == 0 => return Ok(None),
                _ => return Err(DecodeError::Damaged),
            }
            self.input.advance(consumed);
            if produced > 0 || self.decoder.is_none() {
                piece.truncate(produced);
                return Ok(Some(piece.into()));
            }
        }
    }
}

impl Coding {
    fn decoder(self, first_byte: u8) -> Box<dyn DecodeV2 + Send> {
        match self {
            Self::Gzip => Box::new(GzipDecoder::new()),
            // `deflate` should have a zlib header, but many senders leave it out.
            Self::Deflate if first_byte & 0x8f == 0x08 => Box::new(ZlibDecoder::new()),
            Self::Deflate => Box::new(DeflateDecoder::new()),
            Self::AwsChunked => Box::new(aws_chunked::Decoder::START),
            Self::Brotli => Box::new(BrotliDecoder::new()),
            Self::Zstd => Box::new(ZstdDecoder::new_with_params(&[DParameter::window_log_max(
                MAX_WINDOW_LOG,
            )])),
        }
    }
}
