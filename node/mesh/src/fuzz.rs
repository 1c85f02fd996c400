//! The private parsers that the fuzzers call.

use futures::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use umbra_ledger::audit::Segment;
use umbra_ledger::{CvmId, Evidence, RawRecord, Release, Summary};
use umbra_store::{Listing, Page};

use crate::attested::messages;
use crate::wire::{self, Declined};
use crate::{hosts, unlock};

/// Decodes one frame from a stream, and encodes the message again.
pub type Echo = fn(&mut &[u8]) -> Option<Vec<u8>>;

/// Each kind of frame that a peer can send.
pub const FRAMES: [(&str, Echo); 16] = [
    ("handshake", echo::<messages::Message>),
    ("request", echo::<wire::Request>),
    ("sync", echo::<Response<wire::SyncMessage>>),
    ("relay", echo::<Response<wire::SearchResult>>),
    ("health", echo::<Response<wire::Health>>),
    ("evidence", echo::<Response<Evidence>>),
    ("page", echo::<Response<Page>>),
    ("listing", echo::<Response<Listing>>),
    ("segments", echo::<Response<Vec<Segment>>>),
    ("summary", echo::<Response<Summary>>),
    ("outline", echo::<Vec<RawRecord>>),
    ("reports", echo::<Response<Vec<hosts::Report>>>),
    ("offer", echo::<unlock::KeyRequest>),
    ("release", echo::<Release>),
    ("text", echo::<Response<String>>),
    ("spread", echo::<Response<Vec<CvmId>>>),
];

type Response<T> = Result<T, Declined>;

fn echo<T: Serialize + DeserializeOwned>(stream: &mut &[u8]) -> Option<Vec<u8>> {
    let message: T = wire::receive(stream, wire::MAX_REQUEST).now_or_never()?.ok()?;
    let mut frame = Vec::new();
    wire::send(&mut frame, &message).now_or_never()?.ok()?;
    Some(frame)
}
