//! A guest VM's disk. The host stores it, so every block is encrypted and authenticated.
//!
//! ```text
//! header (4 KiB) | dm-integrity, under dm-crypt with AEGIS-128, under ext4
//! ```
//!
//! The header only identifies the disk's CVM. The cipher and the layout are fixed here, in the
//! measured image, because LUKS would let whoever writes the header choose them.

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::process::{Command, Stdio};

use data_encoding::HEXLOWER;
use umbra_ledger::{CvmId, DiskKey, TeamId};
use zeroize::Zeroizing;

const MAGIC: &[u8] = b"umbra-disk-1\n";
const BLOCK: usize = 4096;
/// ext4 keeps a copy of its superblock at the start of some groups of this many bytes.
const GROUP: usize = 128 << 20;
/// The offsets of the low and high halves of the block count in ext4's superblock.
const BLOCKS_LOW: usize = 0x404;
const BLOCKS_HIGH: usize = 0x550;
/// The bitmaps of up to 16 groups lie within this many bytes of the start of the first group.
const BITMAPS: u64 = 256 << 10;
const TAGGED: &str = "umbra-tagged";
const PLAIN: &str = "umbra-plain";

/// Why a disk cannot be opened.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DiskError {
    #[error("its disk is not this CVM's: the host has swapped the disk or changed its header")]
    Foreign,
    #[error("its disk is blank, though this CVM has run before: the host has lost or swapped it")]
    Blank,
    #[error("its disk does not authenticate: the host has changed or swapped it ({0})")]
    Altered(io::Error),
    #[error("cannot use its disk: {0}")]
    Io(#[from] io::Error),
}

/// The disk of one CVM.
pub(crate) struct Disk<'a> {
    pub(crate) device: &'a Path,
    pub(crate) team: TeamId,
    pub(crate) cvm: CvmId,
}

impl Disk<'_> {
    /// Mounts the disk at `folder`, and grows it to fill the device. Only a blank disk is ever
    /// formatted.
    pub(crate) fn mount(
        &self,
        key: &DiskKey,
        may_format: bool,
        folder: &Path,
    ) -> Result<(), DiskError> {
        let device = OpenOptions::new().read(true).write(true).open(self.device)?;
        let mut found = [0; BLOCK];
        device.read_exact_at(&mut found, 0)?;
        let header = self.header(key);
        let is_new = is_new(&found, &header, may_format)?;
        if !device.metadata()?.file_type().is_block_device() {
            return Err(io::Error::other("it is not a block device").into());
        } else if is_new {
            // dm-integrity reinitialises a device whose superblock is zeroed.
            device.write_all_at(&[0; BLOCK], BLOCK as u64).and_then(|()| device.sync_all())?;
        }
        let plain = Path::new("/dev/mapper").join(PLAIN);
        let mounted = self.map(key).and_then(|()| {
            if is_new {
                format(&plain)?;
                // Write the header last, so that an interrupted format is repeated at the next
                // boot.
                device.write_all_at(&header, 0).and_then(|()| device.sync_all())?;
            }
            prepare_growth(&plain)?;
            let options = "noinit_itable,errors=panic";
            run(
                Command::new("mount").args(["-t", "ext4", "-o", options]).arg(&plain).arg(folder),
                "",
            )
        });
        if let Err(error) = mounted {
            [PLAIN, TAGGED].into_iter().for_each(|name| drop(dmsetup(&["remove", name], "")));
            return Err(if is_new { error.into() } else { DiskError::Altered(error) });
        }
        if let Err(error) = run(Command::new("resize2fs").arg(&plain), "") {
            tracing::warn!("cannot grow the disk: {error}");
        }
        Ok(())
    }

    fn header(&self, key: &DiskKey) -> Vec<u8> {
        let mut header = [MAGIC, &*key.derive("header", &self.team, &self.cvm)].concat();
        header.resize(BLOCK, 0);
        header
    }

    fn map(&self, key: &DiskKey) -> io::Result<()> {
        // Each block's tag is 16 bytes of nonce and 16 of authenticator, journalled with it.
        let tagged = |sectors: u64| {
            let device = self.device.display();
            format!("0 {sectors} integrity {device} 8 32 J 2 block_size:{BLOCK} fix_padding")
        };
        // dm-integrity reports how many sectors are left for data only once a table is loaded.
        dmsetup(&["create", TAGGED], &tagged(8))?;
        let status = dmsetup(&["status", TAGGED], "")?;
        let sectors = status.split_whitespace().nth(4).and_then(|it| it.parse().ok());
        let sectors = sectors.ok_or_else(|| io::Error::other("dm-integrity gives no size"))?;
        dmsetup(&["remove", TAGGED], "")?;
        dmsetup(&["create", TAGGED], &tagged(sectors))?;
        let secret =
            Zeroizing::new(HEXLOWER.encode(&key.derive("blocks", &self.team, &self.cvm)[..16]));
        let table = Zeroizing::new(format!(
            "0 {sectors} crypt capi:aegis128-random {} 0 /dev/mapper/{TAGGED} 0 2 integrity:32:aead sector_size:{BLOCK}",
            *secret
        ));
        dmsetup(&["create", PLAIN, "--readahead", "none"], &table).map(drop)
    }
}

/// Whether the disk is to be formatted.
fn is_new(found: &[u8], header: &[u8], may_format: bool) -> Result<bool, DiskError> {
    match found.iter().all(|byte| *byte == 0) {
        true if may_format => Ok(true),
        true => Err(DiskError::Blank),
        false if found == header => Ok(false),
        false => Err(DiskError::Foreign),
    }
}

/// A block that was never written fails authentication when it is read. Writing every block would
/// take minutes and fill a thin disk, so write only the blocks that mkfs reads in order to change a
/// part of them.
fn format(plain: &Path) -> io::Result<()> {
    let mut device = File::options().write(true).open(plain)?;
    let size = device.seek(SeekFrom::End(0))?;
    device.write_all_at(&vec![0; 1 << 20], 0)?;
    (0..size).step_by(GROUP).try_for_each(|start| device.write_all_at(&[0; BLOCK], start))?;
    device.sync_all()?;
    drop(device);
    let options =
        ["-qFD", "-m1", "-b4096", "-O^resize_inode,meta_bg", "-Enodiscard,lazy_journal_init=0"];
    run(Command::new("mkfs.ext4").args(options).arg(plain), "").map(drop)
}

/// To grow a file system, Linux reads the device's last block and each new group's bitmaps, so
/// write those first. Never write inside the existing file system, or the host could get a block
/// zeroed by damaging it.
fn prepare_growth(plain: &Path) -> io::Result<()> {
    let mut device = File::options().read(true).write(true).open(plain)?;
    let mut first = [0; BLOCK];
    device.read_exact_at(&mut first, 0)?;
    let half =
        |at: usize| u64::from(u32::from_le_bytes(std::array::from_fn(|byte| first[at + byte])));
    let used = (half(BLOCKS_LOW) | half(BLOCKS_HIGH) << 32).saturating_mul(BLOCK as u64);
    let size = device.seek(SeekFrom::End(0))?;
    let groups = (0..size).step_by(GROUP).map(|start| (start, (size - start).min(BITMAPS)));
    for (start, length) in
        groups.chain([(size - BLOCK as u64, BLOCK as u64)]).filter(|it| it.0 >= used)
    {
        device.write_all_at(&vec![0; length as usize], start)?;
    }
    device.sync_all()
}

/// Passes the table on standard input, because it may contain the key.
fn dmsetup(arguments: &[&str], table: &str) -> io::Result<String> {
    run(Command::new("dmsetup").args(arguments), table)
}

fn run(command: &mut Command, input: &str) -> io::Result<String> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes())).transpose()?;
    let output = child.wait_with_output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => {
            Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ")))
        }
    }
}
