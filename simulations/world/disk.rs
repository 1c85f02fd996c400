//! In-memory files that track which of their bytes have been synced.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::rng;

const PAGE: usize = 4096;
const SECTOR: usize = 512;

/// The bytes of a file. Copies share their pages.
#[derive(Debug, Clone, Default)]
pub(crate) struct Content {
    pub(crate) size: u64,
    pages: BTreeMap<u64, Arc<[u8; PAGE]>>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Inode {
    pub(crate) now: Content,
    synced: Content,
}

#[derive(Debug, Default)]
pub(crate) struct Disk(pub(crate) BTreeMap<String, Arc<Mutex<Inode>>>);

/// Splits `length` bytes at offset `at` by page. Yields each page's number, the offset within that
/// page, and the range of the bytes.
fn spans(at: u64, length: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let offset = at as usize + done;
        let start = done;
        done = length.min(done + PAGE - offset % PAGE);
        (start < length).then_some(((offset / PAGE) as u64, offset % PAGE, start..done))
    })
}

impl Content {
    pub(crate) fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()> {
        if at.saturating_add(bytes.len() as u64) > self.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for (page, from, part) in spans(at, bytes.len()) {
            let page = self.pages.get(&page).map_or(&[0; PAGE], |it| it);
            bytes[part.clone()].copy_from_slice(&page[from..][..part.len()]);
        }
        Ok(())
    }

    pub(crate) fn needs_room(&self, at: u64, length: usize) -> bool {
        spans(at, length).any(|(page, ..)| !self.pages.contains_key(&page))
    }

    pub(crate) fn write(&mut self, at: u64, bytes: &[u8]) {
        for (page, from, part) in spans(at, bytes.len()) {
            let page = self.pages.entry(page).or_insert_with(|| Arc::new([0; PAGE]));
            Arc::make_mut(page)[from..][..part.len()].copy_from_slice(&bytes[part]);
        }
        self.size = self.size.max(at + bytes.len() as u64);
    }

    pub(crate) fn resize(&mut self, size: u64) {
        self.pages.split_off(&size.div_ceil(PAGE as u64));
        if let Some(last) = self.pages.get_mut(&(size / PAGE as u64)) {
            Arc::make_mut(last)[size as usize % PAGE..].fill(0);
        }
        self.size = size;
    }

    /// Flips a bit, overwrites a page or truncates the file, at a written offset of `first` or
    /// more.
    fn corrupt(&mut self, first: u64) {
        let written = self.pages.iter().flat_map(|(page, bytes)| {
            let used = bytes.iter().rposition(|byte| *byte != 0)?;
            Some(page * PAGE as u64 + rng::below(used + 1) as u64)
        });
        let Some(at) = rng::pick(written.filter(|at| *at >= first)) else { return };
        let mut byte = [0];
        self.read(at, &mut byte).unwrap();
        match rng::below(3) {
            0 => self.write(at, &[byte[0] ^ 1 << rng::below(8)]),
            1 => self.write(at, &[!byte[0]; PAGE][..PAGE.min((self.size - at) as usize)]),
            _ => self.resize(at),
        }
    }
}

impl Inode {
    pub(crate) fn sync(&mut self) {
        self.synced = self.now.clone();
    }

    /// Each sector, and the size, randomly keeps its current value or reverts to its last synced
    /// one.
    fn lose_power(&mut self) {
        let Self { now, synced } = self;
        let size = if rng::one_in(2) { now.size } else { synced.size };
        let pages = BTreeSet::from_iter(now.pages.keys().chain(synced.pages.keys()).copied());
        for page in pages {
            let old = synced.pages.get(&page).map_or([0; PAGE], |it| **it);
            if now.pages.get(&page) != synced.pages.get(&page) {
                let odds = [1, 2, usize::MAX][rng::below(3)];
                for (at, sector) in (0..).step_by(SECTOR).zip(old.chunks(SECTOR)) {
                    if rng::one_in(odds) {
                        now.write(page * PAGE as u64 + at, sector);
                    }
                }
            }
        }
        now.resize(size);
        self.sync();
    }
}

impl Disk {
    pub(crate) fn copy(&self) -> Self {
        let copy = |inode: &Arc<Mutex<Inode>>| Arc::new(Mutex::new(inode.lock().clone()));
        Self(self.0.iter().map(|(name, inode)| (name.clone(), copy(inode))).collect())
    }

    pub(crate) fn lose_power(&self) {
        self.0.values().for_each(|inode| inode.lock().lose_power());
    }

    /// Corrupts a file at or after byte `first`. Returns whether the file has changed.
    pub(crate) fn corrupt(&self, name: &str, first: u64) -> bool {
        let Some(mut inode) = self.0.get(name).map(|it| it.lock()) else { return false };
        let before = inode.now.clone();
        inode.now.corrupt(first);
        inode.sync();
        (inode.now.size, &inode.now.pages) != (before.size, &before.pages)
    }

    /// How many files of this name have been set aside as damaged.
    pub(crate) fn set_aside(&self, name: &str) -> usize {
        self.0.keys().filter(|it| it.starts_with(&format!("{name}.damaged-"))).count()
    }
}
