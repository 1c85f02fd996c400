//! Event logs, which list what was measured into each RTMR. A log is trusted only if replaying it
//! gives a quote's registers.

mod ccel;
mod dstack;

use ccel::SecureBootKey;
use sha2::{Digest, Sha384};
use umbra_ledger::Register48;

use crate::{Claims, Rejection};

/// The value of a register that has never been extended.
pub(crate) const UNUSED: Register48 = Register48([0; 48]);
/// Firmware reserves at most 256 KiB for its log, and dstack's is under 100 KiB with payloads.
const MAX_LOG: usize = 1 << 20;

/// An unverified event log.
#[derive(Debug, Clone)]
pub struct EventLog(Vec<Event>);

/// An event log that has been verified against a quote.
#[derive(Debug, Clone)]
pub struct Replayed(Vec<Event>);

#[derive(Debug, Clone)]
struct Event {
    rtmr: usize,
    digest: Register48,
    /// For one of dstack's own events, the name and payload that the digest covers.
    runtime: Option<(String, Vec<u8>)>,
    /// The Secure Boot key that the digest is proved to be of, if any.
    key: Option<SecureBootKey>,
}

impl EventLog {
    /// Parses the firmware's CCEL or dstack's JSON.
    pub fn read(bytes: &[u8]) -> Result<Self, Rejection> {
        let events = if bytes.len() > MAX_LOG {
            Err("is larger than 1 MiB".to_owned())
        } else if ccel::has_signature(bytes) {
            ccel::events(bytes)
        } else {
            dstack::events(bytes)
        };
        events.map(Self).map_err(Rejection::EventLog)
    }

    /// Checks that replaying the events gives all four of the quote's RTMRs.
    pub fn replay(self, claims: &Claims) -> Result<Replayed, Rejection> {
        let replayed = self.rtmrs();
        let quoted = claims.rtmrs();
        match (0..4).find(|at| replayed[*at] != quoted[*at]) {
            None => Ok(Replayed(self.0)),
            Some(at) => Err(Rejection::EventLog(format!(
                "does not replay to the quote's RTMR{at}: it is altered, or from another boot"
            ))),
        }
    }

    /// If the log replays to `rtmr0`, what it would replay to with zeros for the Secure Boot keys.
    /// Each of them keeps its place, so a host cannot pass another input off as one.
    pub(crate) fn firmware_inputs(mut self, rtmr0: &Register48) -> Option<Register48> {
        self.0.retain(|event| event.rtmr == 0);
        let is_genuine = self.rtmrs()[0] == *rtmr0;
        let are_keys =
            |events: &[Event]| events.iter().map(|it| it.key).eq(SecureBootKey::ALL.map(Some));
        let first =
            self.0.windows(SecureBootKey::ALL.len()).position(are_keys).filter(|_| is_genuine)?;
        for event in &mut self.0[first..][..SecureBootKey::ALL.len()] {
            event.digest = UNUSED;
        }
        Some(self.rtmrs()[0])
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
    /// The number of events.
    pub fn events(&self) -> usize {
        self.0.len()
    }

    /// The payload of the event `name` that dstack measured before it started the app. Later events
    /// are ignored, because the app can add events with any name.
    pub fn at_boot(&self, name: &str) -> Option<&[u8]> {
        let runtime = self.0.iter().filter_map(|event| event.runtime.as_ref());
        let mut boot = runtime.take_while(|(name, _)| name != "system-ready");
        boot.find(|(found, _)| found == name).map(|(_, payload)| payload.as_slice())
    }
}

pub(crate) fn extend(register: Register48, digest: &Register48) -> Register48 {
    Register48(Sha384::new().chain_update(register.0).chain_update(digest.0).finalize().into())
}
