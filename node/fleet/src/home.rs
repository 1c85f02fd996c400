//! The files that providers keep in a local CVM's home folder.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

/// The file that holds the revision with which the CVM was last started.
pub(crate) const REVISION: &str = "revision";
const TAIL: u64 = 64 << 10;

/// Parses a file that holds a single value. `None` if the file is missing or malformed.
pub(crate) fn read_value<T: std::str::FromStr>(home: &Path, file: &str) -> Option<T> {
    std::fs::read_to_string(home.join(file)).ok()?.trim().parse().ok()
}

/// Reads the end of a log, which may have grown to any size.
pub(crate) fn log_tail(log: &Path) -> io::Result<String> {
    let mut file = File::open(log)?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
    file.take(TAIL).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The end of the log of the node, or the console of the guest, that has this home.
pub fn last_output(home: &Path) -> Option<String> {
    let logs = [crate::Local::at(home.into()).log(), home.join(crate::qemu::CONSOLE)];
    logs.iter().find_map(|log| log_tail(log).ok())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    #[test]
    fn a_short_log_is_read_whole_and_of_a_huge_one_only_the_end() {
        for size in [4, 64 << 10, 64 << 30] {
            let log = tempfile::NamedTempFile::new().unwrap();
            log.as_file().write_all_at(b"last", size - 4).unwrap();
            let tail = super::log_tail(log.path()).unwrap();
            assert!(tail.ends_with("last") && tail.len() as u64 == size.min(64 << 10));
        }
    }
}
