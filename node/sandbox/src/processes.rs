//! A sandbox's sessions as the kernel shows them from outside. This needs no node, and nothing in the
//! sandbox can hold it up.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::runc::Runc;

/// Enough of a command line to name its session.
const START_OF_COMMAND: u64 = 200;

/// The names of the lasting sessions that are running in the sandbox in `folder`.
pub fn running_sessions(folder: &Path) -> Vec<String> {
    let namespace_of = |process: &Path| fs::read_link(process.join("ns/pid")).ok();
    let init = Runc::at(folder).ok().and_then(|runc| runc.running());
    let init = init.map(|pid| Path::new("/proc").join(pid.as_raw_nonzero().to_string()));
    let Some(namespace) = init.and_then(|it| namespace_of(&it)) else { return Vec::new() };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let inside = processes.filter(|process| namespace_of(process).as_ref() == Some(&namespace));
    Vec::from_iter(BTreeSet::from_iter(inside.filter_map(|process| session_of(&process))))
}

/// `sessions.sh` starts each session as `dtach -c /run/umbra-sessions/NAME/socket ...`.
fn session_of(process: &Path) -> Option<String> {
    let mut command = Vec::new();
    File::open(process.join("cmdline"))
        .ok()?
        .take(START_OF_COMMAND)
        .read_to_end(&mut command)
        .ok()?;
    let rest = command.strip_prefix(b"dtach\0-c\0/run/umbra-sessions/")?;
    Some(String::from_utf8_lossy(rest.split(|byte| *byte == b'/').next()?).into_owned())
}
