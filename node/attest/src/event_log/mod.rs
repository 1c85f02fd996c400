//! Event logs, which say what was measured into each RTMR. One counts only if it replays to a quote.

mod ccel;
mod dstack;

use sha2::{Digest, Sha384};
use umbra_ledger::Register48;

use crate::{Claims, Rejection};

/// A register into which nothing has been measured.
pub(crate) const UNUSED: Register48 = Register48([0; 48]);
/// Firmware sets 256 KiB aside for its log at most, and dstack's is under 100 KiB with payloads.
const MAX_LOG: usize = 1 << 20;

/// A log that anyone may have written.
#[derive(Debug, Clone)]
pub struct EventLog(Vec<Event>);

/// A log that gives a quote's registers.
#[derive(Debug, Clone)]
pub struct Replayed(Vec<Event>);

#[derive(Debug, Clone)]
struct Event {
    rtmr: usize,
    digest: Register48,
    /// The name and payload of one of dstack's own events, from which the digest was computed.
    runtime: Option<(String, Vec<u8>)>,
}

impl EventLog {
    /// Reads the firmware's CCEL, or dstack's JSON.
    pub fn read(bytes: &[u8]) -> Result<Self, Rejection> {
        let events = if bytes.len() > MAX_LOG {
            Err("is larger than 1 MiB".to_owned())
        } else if ccel::is_one(bytes) {
            ccel::events(bytes)
        } else {
            dstack::events(bytes)
        };
        events.map(Self).map_err(Rejection::EventLog)
    }

    /// Checks that the events give all four RTMRs of a quote.
    pub fn replay(self, claims: &Claims) -> Result<Replayed, Rejection> {
        let replayed = self.rtmrs();
        let quoted = claims.rtmrs();
        match (0..4).find(|at| replayed[*at] != quoted[*at]) {
            None => Ok(Replayed(self.0)),
            Some(at) => Err(Rejection::EventLog(format!(
                "does not replay to the quote's RTMR{at}: it is altered, or of another boot"
            ))),
        }
    }

    pub(crate) fn rtmrs(&self) -> [Register48; 4] {
        let mut rtmrs = [UNUSED; 4];
        for event in &self.0 {
            rtmrs[event.rtmr] = extend(rtmrs[event.rtmr], &event.digest);
        }
        rtmrs
    }
}

impl Replayed {
    /// How many events it has.
    pub fn events(&self) -> usize {
        self.0.len()
    }

    /// The payload of the event of this name that dstack measured before it started the app. The
    /// app may add events of any name afterwards, so those do not count.
    pub fn at_boot(&self, name: &str) -> Option<&[u8]> {
        let runtime = self.0.iter().filter_map(|event| event.runtime.as_ref());
        let mut boot = runtime.take_while(|(name, _)| name != "system-ready");
        boot.find(|(found, _)| found == name).map(|(_, payload)| payload.as_slice())
    }
}

pub(crate) fn extend(register: Register48, digest: &Register48) -> Register48 {
    Register48(Sha384::new().chain_update(register.0).chain_update(digest.0).finalize().into())
}
