//! Computing MRTD, which measures the firmware's pages as KVM adds them to a new trust domain.

use sha2::{Digest, Sha384};
use umbra_ledger::Register48;

/// The GUID at the end of OVMF's footer table.
const TABLE: [u8; 16] = guid(0x96b5_82de, 0x1fb2, 0x45f7, 0xbaea_a366_c55a_082d);
/// The GUID of the table's entry that locates the TDX metadata.
const TDX: [u8; 16] = guid(0xe47a_6535, 0x984a, 0x4798, 0x865e_4685_a7bf_8ec2);
const RESET_VECTOR: usize = 32;
const PAGE: usize = 4096;
const CHUNK: usize = 256;
const IS_MEASURED: u64 = 1;
const IS_ADDED_LATER: u64 = 2;

/// The MRTD of `firmware`, or `None` if the firmware does not support TDX.
pub(super) fn mrtd(firmware: &[u8]) -> Option<Register48> {
    let mut mrtd = Sha384::new();
    for section in sections(firmware)? {
        let field = |at: usize, size: usize| number(&section[at..at + size]);
        let offset = field(0, 4) as usize;
        let address = field(8, 8);
        let size = field(16, 8);
        let attributes = field(28, 4);
        for page in (0..size as usize).step_by(PAGE) {
            if attributes & IS_ADDED_LATER == 0 {
                mrtd.update(operation("MEM.PAGE.ADD", address + page as u64));
            }
            for chunk in
                (page..page + PAGE).step_by(CHUNK).filter(|_| attributes & IS_MEASURED != 0)
            {
                mrtd.update(operation("MR.EXTEND", address + chunk as u64));
                mrtd.update(firmware.get(offset + chunk..)?.get(..CHUNK)?);
            }
        }
    }
    Some(Register48(mrtd.finalize().into()))
}

fn sections(firmware: &[u8]) -> Option<impl Iterator<Item = &[u8; 32]>> {
    let mut image = firmware.get(..firmware.len().checked_sub(RESET_VECTOR)?)?;
    let mut table = pop_entry(&mut image).filter(|entry| entry.guid == TABLE)?.data;
    let entry = std::iter::from_fn(|| pop_entry(&mut table)).find(|entry| entry.guid == TDX)?;
    let distance = number(entry.data.last_chunk::<4>()?);
    let descriptor = firmware.get(firmware.len().checked_sub(distance as usize)?..)?;
    let (header, sections) = descriptor.strip_prefix(b"TDVF")?.split_first_chunk::<12>()?;
    Some(sections.as_chunks().0.iter().take(number(&header[8..]) as usize))
}

struct Entry<'a> {
    guid: [u8; 16],
    data: &'a [u8],
}

/// Takes an entry off the end of `bytes`. It is stored as data, a 2-byte total length and a GUID.
fn pop_entry<'a>(bytes: &mut &'a [u8]) -> Option<Entry<'a>> {
    let (rest, guid) = bytes.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk::<2>()?;
    *bytes = rest;
    let start = rest.len().checked_sub((number(length) as usize).checked_sub(18)?)?;
    Some(Entry { guid: *guid, data: bytes.split_off(start..)? })
}

fn operation(name: &str, address: u64) -> [u8; 128] {
    let mut buffer = [0; 128];
    buffer[..name.len()].copy_from_slice(name.as_bytes());
    buffer[16..24].copy_from_slice(&address.to_le_bytes());
    buffer
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

const fn guid(a: u32, b: u16, c: u16, rest: u64) -> [u8; 16] {
    (a as u128 | (b as u128) << 32 | (c as u128) << 48 | (rest.swap_bytes() as u128) << 64)
        .to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layout and the value are those of the example firmware in Google's gce-tcb-verifier.
    #[test]
    fn googles_example_firmware_has_its_published_mrtd_and_a_changed_byte_changes_it() {
        let mut firmware = vec![0; 2 << 20];
        let sections: [[u32; 8]; 6] = [
            [0x2_0000, 0x1e_0000, 0xffe2_0000, 0, 0x1e_0000, 0, 0, 1],
            [0, 0x2_0000, 0xffe0_0000, 0, 0x2_0000, 0, 1, 0],
            [0, 0, 0x81_0000, 0, 0x1_0000, 0, 3, 0],
            [0, 0, 0x80_b000, 0, 0x2000, 0, 3, 0],
            [0, 0, 0x80_9000, 0, 0x2000, 0, 2, 0],
            [0, 0, 0x80_0000, 0, 0x6000, 0, 3, 0],
        ];
        let fields = [u32::from_le_bytes(*b"TDVF"), 208, 1, 6].into_iter().chain(sections.concat());
        firmware.splice(0x110..0x1e0, fields.flat_map(u32::to_le_bytes));
        let entries = [
            ((2 << 20) - 0x110, TDX),
            (2 << 20, guid(0xdc88_6566, 0x984a, 0x4798, 0xa75e_5585_a7bf_67cc)),
            (0xff00_00ff_u32, guid(0x00f7_71de, 0x1a7e, 0x4fcb, 0x890e_68c7_7e2f_b44e)),
        ];
        let entries =
            entries.map(|(value, guid)| [&value.to_le_bytes()[..], &[22, 0], &guid].concat());
        let end = firmware.len() - RESET_VECTOR;
        firmware.splice(end - 84..end, [&entries.concat()[..], &[84, 0], &TABLE].concat());

        let published = "6e540be4917f24f74cc3292b59803d06dc7c38eb4a3c1fd6be9c735ba74bb7a2\
                         3e25f98da94779d17508b243e4fb582b";
        assert_eq!(mrtd(&firmware), published.parse().ok());
        firmware[1 << 20] = 1;
        assert_ne!(mrtd(&firmware).unwrap().to_string(), published);
        assert_eq!(mrtd(&firmware[..end]), None);
    }
}
