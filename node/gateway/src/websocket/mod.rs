//! Relaying a WebSocket. Outbound messages are scanned and inbound messages are masked. A rule's
//! `websocket_assertions` can drop messages in either direction.

mod frame;
#[cfg(fuzzing)]
pub(crate) mod fuzz;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use frame::{CLOSE, CONTINUATION, Frame, Reader, TEXT};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::sync::Mutex;
use tokio::time::timeout;
use umbra_rules::{
    Direction, MAX_BUFFERED_BODY, Masker, MessageVerdict, Progress, ProviderCheck, ProviderLimits,
    StreamScan,
};

use crate::failure::Failure;
use crate::traffic_log::Exchange;

const PROTOCOL_ERROR: u16 = 1002;
const POLICY_VIOLATION: u16 = 1008;
/// How long one side may keep sending after the other has closed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

type Socket = TokioIo<Upgraded>;

pub(crate) async fn relay(exchange: Arc<Exchange>, sandbox: OnUpgrade, origin: OnUpgrade) {
    let Ok((sandbox, origin)) = tokio::try_join!(sandbox, origin) else { return };
    let (from_sandbox, to_sandbox) = tokio::io::split(TokioIo::new(sandbox));
    let (from_origin, to_origin) = tokio::io::split(TokioIo::new(origin));
    let relay =
        Relay { exchange, to_sandbox: Mutex::new(to_sandbox), to_origin: Mutex::new(to_origin) };
    let both = async {
        let mut outbound = std::pin::pin!(relay.copy(Direction::Outbound, from_sandbox));
        let mut inbound = std::pin::pin!(relay.copy(Direction::Inbound, from_origin));
        let other = tokio::select! {
            ended = &mut outbound => ended.map(|()| inbound)?,
            ended = &mut inbound => ended.map(|()| outbound)?,
        };
        timeout(CLOSE_TIMEOUT, other).await.unwrap_or(Ok(()))
    };
    let (code, reason) = match relay.exchange.unless_revoked(both).await {
        Err(Failure::Refused(refusal)) => {
            (POLICY_VIOLATION, format!("Umbra: {}: {refusal}", refusal.reason))
        }
        Err(Failure::Error { kind: "http_protocol_error", cause, .. }) => (PROTOCOL_ERROR, cause),
        _ => return,
    };
    let notify = async {
        let _ = relay.close(Direction::Inbound, code, &reason).await;
        relay.close(Direction::Outbound, code, "").await
    };
    let _ = timeout(CLOSE_TIMEOUT, notify).await;
}

struct Relay {
    exchange: Arc<Exchange>,
    /// A writer is locked for a whole message, so that the reply to a dropped message cannot be
    /// written between the frames of another.
    to_sandbox: Mutex<WriteHalf<Socket>>,
    to_origin: Mutex<WriteHalf<Socket>>,
}

/// The state of a message that is being relayed.
struct Message {
    /// The opcode of the next frame to send.
    opcode: u8,
    scan: Option<StreamScan>,
    provider: Option<ProviderCheck>,
    masker: Option<Masker>,
    /// Payload that may not be sent yet.
    held: Vec<u8>,
    /// Whether assertions apply to the message, so that it must be held whole.
    asserted: bool,
    /// Whether the message is too large for its assertions to read, and so will be dropped.
    oversized: bool,
}

impl Relay {
    async fn copy(&self, direction: Direction, from: ReadHalf<Socket>) -> Result<(), Failure> {
        let outbound = direction == Direction::Outbound;
        let mut reader = Reader::new(BufReader::new(from), outbound);
        let mut current = None;
        let mut writer = None;
        let resources = &self.exchange.watch.context.resources;
        let mut _reserved = None;
        while let Some(header) = reader.next().await.map_err(io_failure)? {
            let held = current.as_ref().map_or(0, |message: &Message| message.held.len());
            _reserved = None;
            let memory = resources.reserve(header.size() + held).await?;
            let frame = reader.read(header).await.map_err(io_failure)?;
            let cleared = if frame.is_control() {
                let message = self.begin(direction, frame.opcode)?;
                let mut alone = Message { asserted: false, provider: None, ..message };
                resources.run_scan(async { self.process(&mut alone, frame) }).await?
            } else {
                let mut message =
                    current.take().map_or_else(|| self.begin(direction, frame.opcode), Ok)?;
                let ends = frame.last;
                let cleared =
                    match resources.run_scan(async { self.process(&mut message, frame) }).await? {
                        Some(whole) if message.asserted => {
                            self.check_assertions(direction, whole, message.oversized).await?
                        }
                        cleared => cleared,
                    };
                current = Some(message).filter(|_| !ends);
                cleared
            };
            if let Some(frame) = cleared {
                let mut to = match writer.take() {
                    Some(to) => to,
                    None => self.writer(direction).lock().await,
                };
                self.exchange.update(|outcome| {
                    *if outbound { &mut outcome.bytes_out } else { &mut outcome.bytes_in } +=
                        frame.payload.len() as u64;
                });
                frame.write(&mut *to, outbound).await.map_err(io_failure)?;
                writer = Some(to)
                    .filter(|_| current.as_ref().is_some_and(|it| it.opcode == CONTINUATION));
            }
            // Between frames, the held payload still counts against the CVM's memory quota.
            _reserved = current.is_some().then_some(memory);
        }
        drop(writer);
        self.writer(direction).lock().await.shutdown().await.map_err(io_failure)
    }

    /// Starts a message under the current patterns and mask, however old the socket is.
    fn begin(&self, direction: Direction, opcode: u8) -> Result<Message, Failure> {
        let watch = &self.exchange.watch;
        let (scan, masker) = match direction {
            Direction::Outbound => {
                let host = &watch.permit.target().endpoint.host;
                (Some(watch.current_context()?.policy.scanner(host).stream()), None)
            }
            Direction::Inbound => (None, watch.mask().map(Masker::new)),
        };
        let asserted = watch.permit.checks_messages(direction);
        let limits = watch.permit.provider_limits().filter(|_| direction == Direction::Outbound);
        let provider = limits.map(ProviderLimits::check);
        Ok(Message { opcode, scan, provider, masker, held: Vec::new(), asserted, oversized: false })
    }

    /// Scans or masks one frame of `message`. Returns a frame with whatever may be forwarded now.
    fn process(&self, message: &mut Message, frame: Frame) -> Result<Option<Frame>, Failure> {
        let Frame { last, mut payload, .. } = frame;
        let mut progress = Progress::Clean;
        if let Some(scan) = &mut message.scan {
            progress = scan.push(&payload)?;
            if last {
                scan.finish()?;
            }
            self.exchange.note(scan.log_matches());
        }
        if let Some(provider) = &mut message.provider {
            provider.push(&payload)?;
            if last {
                provider.finish()?;
            }
        }
        if let (Some(masker), Some(mask)) = (&mut message.masker, self.exchange.watch.mask()) {
            masker.widen(mask);
            payload = masker.push(&payload).unwrap_or(payload);
            payload.extend(last.then(|| masker.finish()).into_iter().flatten());
        }
        message.oversized |=
            message.asserted && message.held.len() + payload.len() > MAX_BUFFERED_BODY;
        if !message.oversized {
            message.held.append(&mut payload);
        }
        Ok((last || (progress == Progress::Clean && !message.asserted)).then(|| Frame {
            opcode: std::mem::replace(&mut message.opcode, CONTINUATION),
            last,
            payload: std::mem::take(&mut message.held),
        }))
    }

    async fn check_assertions(
        &self,
        direction: Direction,
        whole: Frame,
        oversized: bool,
    ) -> Result<Option<Frame>, Failure> {
        let text = if oversized { &[][..] } else { &whole.payload };
        let reply = match self.exchange.watch.permit.check_message(direction, text) {
            MessageVerdict::Pass if !oversized => return Ok(Some(whole)),
            MessageVerdict::Pass | MessageVerdict::Drop { reply: None } => return Ok(None),
            MessageVerdict::Drop { reply: Some(reply) } => {
                Frame { opcode: TEXT, last: true, payload: reply.into() }
            }
        };
        let back =
            if direction == Direction::Inbound { Direction::Outbound } else { Direction::Inbound };
        let mut to = self.writer(back).lock().await;
        reply.write(&mut *to, back == Direction::Outbound).await.map_err(io_failure)?;
        Ok(None)
    }

    async fn close(&self, direction: Direction, code: u16, reason: &str) -> io::Result<()> {
        let reason = &reason[..reason.floor_char_boundary(123)];
        let payload = [&code.to_be_bytes(), reason.as_bytes()].concat();
        let frame = Frame { opcode: CLOSE, last: true, payload };
        let mut to = self.writer(direction).lock().await;
        frame.write(&mut *to, direction == Direction::Outbound).await?;
        to.shutdown().await
    }

    fn writer(&self, direction: Direction) -> &Mutex<WriteHalf<Socket>> {
        if direction == Direction::Outbound { &self.to_origin } else { &self.to_sandbox }
    }
}

fn io_failure(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            Failure::origin("Umbra: a frame breaks the WebSocket protocol")
        }
        _ => Failure::bad_gateway("connection_terminated", error.to_string()),
    }
}
