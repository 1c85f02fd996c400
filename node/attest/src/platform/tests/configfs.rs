//! A `/sys` in FUSE, with the parts of configfs-tsm and the TDX guest driver that a node uses.

use std::ffi::OsStr;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{FileAttr, FileType, ReplyData, ReplyEmpty, ReplyEntry, Request};
use umbra_ledger::Register48;

use super::*;
use crate::event_log::{UNUSED, extend};

const REPORTS: &str = "/kernel/config/tsm/report";
const RTMR3: &str = "/devices/virtual/misc/tdx_guest/measurements/rtmr3:sha384";
const ATTRIBUTES: [&str; 4] = ["provider", "generation", "inblob", "outblob"];
/// Where a version 4 quote has MRCONFIGID and RTMR3.
const OFFSETS: [usize; 2] = [232, 520];

/// A fault to inject into a read of `outblob`.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// Another process writes `inblob` first.
    Race,
    Errno(i32),
    Empty,
}

pub(super) struct State {
    pub(super) provider: Option<&'static str>,
    pub(super) can_extend: bool,
    pub(super) config_id: Register48,
    rtmr3: Register48,
    faults: VecDeque<Fault>,
    /// The only report entry: its path, its generation and its `inblob`.
    entry: Option<(String, u64, Vec<u8>)>,
    /// The contents of the file that is being read.
    reading: Vec<u8>,
    /// The path of each inode, from 1.
    paths: Vec<String>,
}

pub(super) struct Kernel {
    state: Arc<Mutex<State>>,
    _mount: fuser::BackgroundSession,
    _root: TempDir,
}

impl Kernel {
    pub(super) fn mount(adjust: impl FnOnce(&mut State)) -> (Self, Hardware) {
        let mut state = State {
            provider: Some("tdx_guest"),
            can_extend: true,
            config_id: UNUSED,
            rtmr3: UNUSED,
            faults: VecDeque::new(),
            entry: None,
            reading: Vec::new(),
            paths: vec![String::new()],
        };
        adjust(&mut state);
        let state = Arc::new(Mutex::new(state));
        let root = TempDir::new().unwrap();
        std::fs::create_dir(root.path().join("sys")).unwrap();
        let mount = fuser::spawn_mount2(Sys(state.clone()), root.path().join("sys"), &[]).unwrap();
        let hardware = Hardware::find_under(root.path()).unwrap();
        (Self { state, _mount: mount, _root: root }, hardware)
    }

    pub(super) fn inject(&self, faults: Vec<Fault>) {
        self.state.lock().faults = faults.into();
    }

    /// Whether every fault has been injected and no entry is left.
    pub(super) fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.faults.is_empty() && state.entry.is_none()
    }
}

impl State {
    fn path(&self, inode: u64, name: Option<&OsStr>) -> String {
        let name = name.map(|name| format!("/{}", name.display()));
        self.paths[inode as usize - 1].clone() + &name.unwrap_or_default()
    }

    fn attributes(&mut self, path: String) -> Option<FileAttr> {
        let entry = self.entry.as_ref().map(|(entry, ..)| entry.as_str());
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        let kind = if path == RTMR3 {
            self.can_extend.then_some(FileType::RegularFile)?
        } else if Some(folder) == entry && ATTRIBUTES.contains(&name) {
            FileType::RegularFile
        } else {
            let exists =
                REPORTS.starts_with(&path) || RTMR3.starts_with(&path) || entry == Some(&path);
            exists.then_some(FileType::Directory)?
        };
        if !self.paths.contains(&path) {
            self.paths.push(path.clone());
        }
        let ino = self.paths.iter().position(|known| *known == path)? as u64 + 1;
        Some(FileAttr {
            ino,
            size: 0,
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 0,
            flags: 0,
        })
    }

    fn show(&mut self, path: &str) -> Result<Vec<u8>, i32> {
        let Some((_, generation, inblob)) = self.entry.as_mut().filter(|_| path != RTMR3) else {
            return Ok(self.rtmr3.0.into());
        };
        match path.rsplit('/').next().unwrap() {
            "provider" => return Ok(format!("{}\n", self.provider.unwrap()).into()),
            "generation" => return Ok(format!("{generation}\n").into()),
            "inblob" => return Err(libc::EACCES),
            _ => {}
        }
        match self.faults.pop_front() {
            Some(Fault::Errno(errno)) => return Err(errno),
            Some(Fault::Empty) => return Ok(Vec::new()),
            Some(Fault::Race) => (*generation, *inblob) = (*generation + 1, vec![9; 64]),
            None => {}
        }
        let data = ReportData(inblob.as_slice().try_into().map_err(|_| libc::EINVAL)?);
        let mut quote = machine().evidence(&data).quote;
        for (at, register) in OFFSETS.into_iter().zip([self.config_id, self.rtmr3]) {
            quote[at..at + 48].copy_from_slice(&register.0);
        }
        Ok(quote)
    }
}

struct Sys(Arc<Mutex<State>>);

impl fuser::Filesystem for Sys {
    fn lookup(&mut self, _: &Request<'_>, parent: u64, name: &OsStr, reply: ReplyEntry) {
        let mut state = self.0.lock();
        let path = state.path(parent, Some(name));
        match state.attributes(path) {
            Some(attributes) => reply.entry(&Duration::ZERO, &attributes, 0),
            None => reply.error(libc::ENOENT),
        }
    }

    fn getattr(&mut self, _: &Request<'_>, inode: u64, _: Option<u64>, reply: fuser::ReplyAttr) {
        let mut state = self.0.lock();
        let path = state.path(inode, None);
        match state.attributes(path) {
            Some(attributes) => reply.attr(&Duration::ZERO, &attributes),
            None => reply.error(libc::ENOENT),
        }
    }

    fn mkdir(
        &mut self,
        request: &Request<'_>,
        parent: u64,
        name: &OsStr,
        _: u32,
        _: u32,
        reply: ReplyEntry,
    ) {
        let mut state = self.0.lock();
        if state.provider.is_none() {
            return reply.error(libc::ENXIO);
        }
        state.entry = Some((state.path(parent, Some(name)), 0, Vec::new()));
        drop(state);
        self.lookup(request, parent, name, reply);
    }

    fn rmdir(&mut self, _: &Request<'_>, _: u64, _: &OsStr, reply: ReplyEmpty) {
        self.0.lock().entry = None;
        reply.ok();
    }

    fn open(&mut self, _: &Request<'_>, _: u64, _: i32, reply: fuser::ReplyOpen) {
        reply.opened(0, fuser::consts::FOPEN_DIRECT_IO);
    }

    fn read(
        &mut self,
        _: &Request<'_>,
        inode: u64,
        _: u64,
        offset: i64,
        size: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyData,
    ) {
        let mut state = self.0.lock();
        if offset == 0 {
            let path = state.path(inode, None);
            match state.show(&path) {
                Ok(contents) => state.reading = contents,
                Err(errno) => return reply.error(errno),
            }
        }
        let rest = &state.reading[offset as usize..];
        reply.data(&rest[..rest.len().min(size as usize)]);
    }

    fn write(
        &mut self,
        _: &Request<'_>,
        inode: u64,
        _: u64,
        _: i64,
        data: &[u8],
        _: u32,
        _: i32,
        _: Option<u64>,
        reply: fuser::ReplyWrite,
    ) {
        let state = &mut *self.0.lock();
        match (state.path(inode, None), data.try_into(), &mut state.entry) {
            (path, Ok(digest), _) if path == RTMR3 => {
                state.rtmr3 = extend(state.rtmr3, &Register48(digest))
            }
            (path, _, Some((_, generation, inblob)))
                if path.ends_with("/inblob") && data.len() <= 64 =>
            {
                (*generation, *inblob) = (*generation + 1, data.to_vec());
            }
            _ => return reply.error(libc::EINVAL),
        }
        reply.written(data.len() as u32);
    }
}
