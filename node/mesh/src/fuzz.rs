//! What the fuzzers need of this crate's insides.

use futures::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use umbra_ledger::audit::Segment;
use umbra_ledger::{CvmId, Evidence, RawRecord, Release, Summary};
use umbra_store::{Listing, Page};

use crate::wire::{self, Declined};
use crate::{handshake, hosts, relay, sync, unlock};

/// Takes one frame off a stream, and gives the frame that would be sent for what it says.
pub type Echo = fn(&mut &[u8]) -> Option<Vec<u8>>;

/// Each kind of frame that a peer can send.
pub const FRAMES: [(&str, Echo); 16] = [
    ("handshake", echo::<handshake::Message>),
    ("request", echo::<wire::Request>),
    ("sync", echo::<Answer<sync::Message>>),
    ("relay", echo::<Answer<relay::Answer>>),
    ("health", echo::<Answer<wire::Health>>),
    ("evidence", echo::<Answer<Evidence>>),
    ("page", echo::<Answer<Page>>),
    ("listing", echo::<Answer<Listing>>),
    ("segments", echo::<Answer<Vec<Segment>>>),
    ("summary", echo::<Answer<Summary>>),
    ("outline", echo::<Vec<RawRecord>>),
    ("reports", echo::<Answer<Vec<hosts::Report>>>),
    ("offer", echo::<unlock::Offer>),
    ("release", echo::<Release>),
    ("text", echo::<Answer<String>>),
    ("spread", echo::<Answer<Vec<CvmId>>>),
];

type Answer<T> = Result<T, Declined>;

fn echo<T: Serialize + DeserializeOwned>(stream: &mut &[u8]) -> Option<Vec<u8>> {
    let message: T = wire::receive(stream, wire::MAX_OPENING).now_or_never()?.ok()?;
    let mut frame = Vec::new();
    wire::send(&mut frame, &message).now_or_never()?.ok()?;
    Some(frame)
}
