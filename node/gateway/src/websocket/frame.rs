//! WebSocket frames (RFC 6455), read in pieces of bounded size.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(super) const CONTINUATION: u8 = 0;
pub(super) const TEXT: u8 = 1;
const BINARY: u8 = 2;
pub(super) const CLOSE: u8 = 8;
const PONG: u8 = 10;
const MAX_CONTROL: u64 = 125;
/// A longer frame is forwarded as several frames.
const MAX_PIECE: u64 = 1 << 20;

/// A frame, unmasked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Frame {
    pub(super) opcode: u8,
    pub(super) last: bool,
    pub(super) payload: Vec<u8>,
}

impl Frame {
    pub(super) fn is_control(&self) -> bool {
        self.opcode >= CLOSE
    }

    /// Writes the frame. A client's frames must be `masked` with a key, and a server's must not.
    pub(super) async fn write(
        mut self,
        to: &mut (impl AsyncWrite + Unpin),
        masked: bool,
    ) -> io::Result<()> {
        let mut bytes = vec![u8::from(self.last) << 7 | self.opcode, u8::from(masked) << 7];
        match self.payload.len() {
            length @ ..126 => bytes[1] |= length as u8,
            length @ ..0x1_0000 => {
                bytes[1] |= 126;
                bytes.extend((length as u16).to_be_bytes());
            }
            length => {
                bytes[1] |= 127;
                bytes.extend((length as u64).to_be_bytes());
            }
        }
        if masked {
            let key = umbra_ledger::random();
            bytes.extend(key);
            apply_key(key, &mut self.payload);
        }
        bytes.append(&mut self.payload);
        to.write_all(&bytes).await?;
        to.flush().await
    }
}

pub(super) struct Reader<R> {
    from: R,
    /// Whether incoming frames must be masked with a key, as a client's are.
    masked: bool,
    /// Whether a message has begun and not ended.
    in_message: bool,
    /// The unread part of a frame that is longer than `MAX_PIECE`.
    rest: Option<FrameHeader>,
}

/// The header of a frame whose payload has not been read yet.
pub(super) struct FrameHeader {
    opcode: u8,
    length: u64,
    last: bool,
    key: [u8; 4],
}

impl FrameHeader {
    /// The number of payload bytes that the next [`Reader::read`] will buffer.
    pub(super) fn size(&self) -> usize {
        self.length.min(MAX_PIECE) as usize
    }
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub(super) fn new(from: R, masked: bool) -> Self {
        Self { from, masked, in_message: false, rest: None }
    }

    /// Reads the next frame's header, or returns `None` at the end of the stream. A protocol
    /// violation is an `InvalidData` error.
    pub(super) async fn next(&mut self) -> io::Result<Option<FrameHeader>> {
        match self.rest.take() {
            Some(rest) => Ok(Some(rest)),
            None => match self.from.read_u8().await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
                first => self.read_header(first?).await.map(Some),
            },
        }
    }

    pub(super) async fn read(&mut self, header: FrameHeader) -> io::Result<Frame> {
        let FrameHeader { opcode, length, last, key } = header;
        let piece = length.min(MAX_PIECE);
        // The buffer grows as bytes arrive, so a false length in the header allocates nothing.
        let mut payload = Vec::new();
        if ((&mut self.from).take(piece).read_to_end(&mut payload).await? as u64) < piece {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        apply_key(key, &mut payload);
        self.rest = (length > piece).then(|| FrameHeader {
            opcode: CONTINUATION,
            length: length - piece,
            last,
            key,
        });
        Ok(Frame { opcode, last: last && self.rest.is_none(), payload })
    }

    async fn read_header(&mut self, first: u8) -> io::Result<FrameHeader> {
        let second = self.from.read_u8().await?;
        let length = match second & 0x7f {
            126 => self.from.read_u16().await?.into(),
            127 => self.from.read_u64().await?,
            short => short.into(),
        };
        // No extension is negotiated, so the reserved bits are treated as part of the opcode.
        let last = first & 0x80 != 0;
        let opcode = first & 0x7f;
        let valid = match opcode {
            CONTINUATION..=BINARY => {
                std::mem::replace(&mut self.in_message, !last) == (opcode == CONTINUATION)
            }
            CLOSE..=PONG => last && length <= MAX_CONTROL,
            _ => false,
        };
        if !valid || (second & 0x80 != 0) != self.masked {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let key = if self.masked { self.from.read_u32().await?.to_be_bytes() } else { [0; 4] };
        Ok(FrameHeader { opcode, length, last, key })
    }
}

fn apply_key(key: [u8; 4], payload: &mut [u8]) {
    for word in payload.chunks_mut(4).filter(|_| key != [0; 4]) {
        word.iter_mut().zip(key).for_each(|(byte, key)| *byte ^= key);
    }
}
