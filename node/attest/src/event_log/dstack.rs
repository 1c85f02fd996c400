//! dstack's JSON log, which has the firmware's digests and dstack's own named events for RTMR3.

use data_encoding::HEXLOWER_PERMISSIVE;
use serde::Deserialize;
use sha2::{Digest, Sha384};
use umbra_ledger::Register48;

use super::Event;

const RUNTIME_EVENT: u32 = 0x0800_0001;

#[derive(Deserialize)]
struct Entry {
    imr: usize,
    event_type: u32,
    #[serde(default)]
    digest: String,
    #[serde(default)]
    event: String,
    #[serde(default)]
    event_payload: String,
}

pub(super) fn events(bytes: &[u8]) -> Result<Vec<Event>, String> {
    let text = umbra_rules::decode_text(bytes)
        .map_err(|error| format!("is neither a CCEL nor JSON: {error}"))?;
    let entries: Vec<Entry> = serde_json::from_str(&text)
        .map_err(|error| format!("is neither a CCEL nor dstack's JSON: {error}"))?;
    let events = entries.into_iter().enumerate().map(|(at, entry)| {
        entry.event().map_err(|why| format!("has an event, number {}, {why}", at + 1))
    });
    events.collect()
}

impl Entry {
    fn event(self) -> Result<Event, &'static str> {
        let stated = || self.digest.parse::<Register48>().map_err(|_| "without a SHA-384 digest");
        match self.imr {
            rtmr @ 0..3 => return Ok(Event { rtmr, digest: stated()?, runtime: None, key: None }),
            // Otherwise an event could be passed off as another, since colons separate its parts.
            3 if self.event_type == RUNTIME_EVENT && !self.event.contains(':') => {}
            _ => return Err("that dstack would not have measured"),
        }
        let payload = HEXLOWER_PERMISSIVE.decode(self.event_payload.as_bytes());
        let payload = payload.map_err(|_| "whose payload is not hex")?;
        let parts = [&RUNTIME_EVENT.to_le_bytes(), self.event.as_bytes(), &payload];
        let digest = Register48(Sha384::digest(parts.join(&b':')).into());
        if !self.digest.is_empty() && stated()? != digest {
            return Err("whose digest is not that of its name and payload");
        }
        Ok(Event { rtmr: 3, digest, runtime: Some((self.event, payload)), key: None })
    }
}
