//! The firmware's log (CCEL), in the TCG's crypto-agile format. It numbers the RTMRs from 1.

use sha2::{Digest, Sha384};
use umbra_ledger::Register48;

use super::Event;

const SIGNATURE: &[u8] = b"Spec ID Event03\0";
/// The size of the first event's header: its index, type, SHA-1 digest and length.
const FIRST_HEADER: usize = 32;
const SHA384: u16 = 0x0c;
/// The type of an informational event, which extends no register.
const NO_ACTION: u32 = 3;

/// The vendor GUIDs of UEFI's own variables, and of its signature databases.
const GLOBAL: [u8; 16] = 0x61df_e48b_ca93_d211_aa0d_00e0_9803_2b8c_u128.to_be_bytes();
const DATABASE: [u8; 16] = 0xcbb2_19d7_3a3d_9645_a3bc_dad0_0e67_656f_u128.to_be_bytes();

/// A UEFI variable that holds keys for Secure Boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct SecureBootKey {
    vendor: [u8; 16],
    name: &'static str,
}

impl SecureBootKey {
    /// In the order in which firmware measures them.
    pub(super) const ALL: [Self; 4] = [
        Self { vendor: GLOBAL, name: "PK" },
        Self { vendor: GLOBAL, name: "KEK" },
        Self { vendor: DATABASE, name: "db" },
        Self { vendor: DATABASE, name: "dbx" },
    ];

    /// A variable's event has its vendor, the lengths of its name and its value, and then those two.
    fn is_named_by(&self, data: &[u8]) -> bool {
        let name = Vec::from_iter(self.name.encode_utf16().flat_map(u16::to_le_bytes));
        data.starts_with(&[&self.vendor[..], &(self.name.len() as u64).to_le_bytes()].concat())
            && data.get(32..).is_some_and(|rest| rest.starts_with(&name))
    }
}

pub(super) fn has_signature(bytes: &[u8]) -> bool {
    bytes.get(FIRST_HEADER..).is_some_and(|rest| rest.starts_with(SIGNATURE))
}

pub(super) fn events(bytes: &[u8]) -> Result<Vec<Event>, String> {
    let mut log = Reader(bytes);
    let sizes = digest_sizes(&mut log).ok_or("has a header that is cut short")?;
    let mut events = Vec::new();
    // The unused part of the log area is all ones, or on some firmware all zeros.
    while !matches!(log.0, [] | [0xff, 0xff, 0xff, 0xff, ..] | [0, 0, 0, 0, 0, 0, 0, 0, ..]) {
        let at = bytes.len() - log.0.len();
        let event = event(&mut log, &sizes);
        events.extend(event.ok_or_else(|| format!("is damaged or cut short at byte {at}"))?);
    }
    Ok(events)
}

fn digest_sizes(log: &mut Reader<'_>) -> Option<Vec<(u16, u16)>> {
    log.take(FIRST_HEADER - 4)?;
    let mut header = Reader(log.sized()?);
    // Skip the signature, the platform class and the specification's version.
    header.take(SIGNATURE.len() + 8)?;
    (0..header.u32().filter(|count| *count <= 16)?)
        .map(|_| Some((header.u16()?, header.u16()?)))
        .collect()
}

/// Parses the next event. Returns `None` if it is malformed, and `Some(None)` if informational.
fn event(log: &mut Reader<'_>, sizes: &[(u16, u16)]) -> Option<Option<Event>> {
    let index = log.u32()?;
    let kind = log.u32()?;
    let mut sha384 = None;
    for _ in 0..log.u32()? {
        let algorithm = log.u16()?;
        let (_, size) = sizes.iter().find(|(known, _)| *known == algorithm)?;
        let digest = log.take((*size).into())?;
        if algorithm == SHA384 {
            sha384 = Some(Register48(digest.try_into().ok()?));
        }
    }
    let data = log.sized()?;
    if kind == NO_ACTION {
        return Some(None);
    }
    let rtmr = (1..=4).contains(&index).then(|| index as usize - 1)?;
    let digest = sha384?;
    // No digest covers an event's type, so only its data can show what it is.
    let key = SecureBootKey::ALL.into_iter().find(|key| key.is_named_by(data));
    let key = key.filter(|_| Sha384::digest(data)[..] == digest.0);
    Some(Some(Event { rtmr, digest, runtime: None, key }))
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_le_bytes(self.take(2)?.try_into().ok()?))
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.take(4)?.try_into().ok()?))
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let size = self.u32()?;
        self.take(size as usize)
    }
}
