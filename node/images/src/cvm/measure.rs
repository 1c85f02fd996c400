//! Computing RTMR1 and RTMR2 from what the firmware, systemd-stub 257 and Linux measure at boot.

use object::read::pe::PeFile64;
use object::{Object, ObjectSection};
use sha2::{Digest, Sha384};
use umbra_ledger::{ImageRegisters, Register48};

/// The sections that an image's EFI program has, in the order in which the stub measures them.
const SECTIONS: [&str; 6] = [".linux", ".osrel", ".cmdline", ".initrd", ".uname", ".sbat"];
/// How many bytes at the start of a disk hold its partition table.
pub(super) const TABLE: usize = 34 * 512;

/// The register values that booting a disk can give: one pair without a TPM, and one with.
pub(super) fn registers(table: &[u8], program: &[u8]) -> Option<Vec<ImageRegisters>> {
    let file = PeFile64::parse(program).ok()?;
    let sections = SECTIONS.map(|name| file.section_by_name(name)?.data().ok());
    let [Some(kernel), Some(release), Some(line), Some(initrd), ..] = sections else { return None };
    let rtmr1 = rtmr1(digest(partitions(table)?), authenticode(program)?, authenticode(kernel)?);

    let mut events = Vec::new();
    for (name, content) in SECTIONS.iter().zip(sections) {
        events.extend([digest(format!("{name}\0")), digest(content?)]);
    }
    // If the machine has a TPM, as Google's do, Linux measures the next two events there instead.
    let with_tpm = replay(&events);
    let options = str::from_utf8(line).ok()?.encode_utf16().chain([0]).flat_map(u16::to_le_bytes);
    events.extend([digest(options.collect::<Vec<_>>()), digest(whole_initrd(initrd, release))]);
    Some([replay(&events), with_tpm].map(|rtmr2| ImageRegisters { rtmr1, rtmr2 }).into())
}

fn rtmr1(partitions: Register48, program: Register48, kernel: Register48) -> Register48 {
    replay(&[
        digest("Calling EFI Application from Boot Option"),
        digest([0; 4]),
        partitions,
        program,
        kernel,
        digest("Exit Boot Services Invocation"),
        digest("Exit Boot Services Returned with Success"),
    ])
}

/// The GPT as the firmware measures it: the header, the number of used entries, and those entries.
fn partitions(table: &[u8]) -> Option<Vec<u8>> {
    let entries = table.get(1024..TABLE)?.chunks(128);
    let used: Vec<&[u8]> = entries.filter(|entry| entry[..16] != [0; 16]).collect();
    Some([&table[512..604], &(used.len() as u64).to_le_bytes(), &used.concat()].concat())
}

/// The initrd as Linux sees it. The stub appends a cpio archive that holds a copy of `.osrel`.
fn whole_initrd(initrd: &[u8], release: &[u8]) -> Vec<u8> {
    let mut whole = initrd.to_vec();
    let mut append = |bytes: &[u8]| {
        whole.resize(whole.len().next_multiple_of(4), 0);
        whole.extend(bytes);
    };
    let header = |inode: usize, mode: usize, size: usize, name: &str| {
        let fields = [inode, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name.len() + 1, 0];
        format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat())
    };
    append(header(1, 0o40555, 0, ".extra").as_bytes());
    append(header(2, 0o100444, release.len(), ".extra/os-release").as_bytes());
    append(release);
    append(header(0, 0, 0, "TRAILER!!!").to_uppercase().as_bytes());
    append(b"");
    whole
}

fn authenticode(program: &[u8]) -> Option<Register48> {
    struct Hasher(Sha384);
    impl digest::Update for Hasher {
        fn update(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }
    }
    let mut hasher = Hasher(Sha384::new());
    authenticode::authenticode_digest(&PeFile64::parse(program).ok()?, &mut hasher).ok()?;
    Some(Register48(hasher.0.finalize().into()))
}

fn digest(bytes: impl AsRef<[u8]>) -> Register48 {
    Register48(Sha384::digest(bytes).into())
}

fn replay(events: &[Register48]) -> Register48 {
    events
        .iter()
        .fold(Register48([0; 48]), |register, event| digest([register.0, event.0].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Cohere's cvm-measure publishes these values, from a boot at Google Cloud.
    #[test]
    fn the_digests_of_a_real_boot_give_its_published_rtmr1() {
        let digests = [
            "b02c9272c2faa42ec3bd9b1f9dd4fac5ca662bbcd48951db64f50ffdae42927d6c4ea00baf37e81f173be93bc27a3d60",
            "5f2f6aa33cd0283a102aee22e65abe1e4ca337462d00cc776b56bb56e1998c1f99abf6889d795c9ffa98166f449bd216",
            "19fc2880c1a79028127ca0b8bcebcfc9c1f0245dcbacea6fb83d2ac777ebe5ae4376f5f3b2e03f569df24cfa5d26c822",
        ];
        let [partitions, program, kernel] = digests.map(|it| it.parse().unwrap());
        assert_eq!(
            rtmr1(partitions, program, kernel).to_string(),
            "b6930ca0f87c3ea2fc27e55443e3c00140684a7668c424eb9e884767ecc5ff76417a2e9ef3f81994a0d0b0897b7e55a3"
        );
    }
}
