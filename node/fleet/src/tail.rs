//! The end of a log, which may have grown to any size.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

const TAIL: u64 = 64 << 10;

pub(crate) fn read(log: &Path) -> io::Result<String> {
    let mut file = File::open(log)?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
    file.take(TAIL).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    #[test]
    fn a_short_log_is_read_whole_and_of_a_huge_one_only_the_end() {
        for size in [4, 64 << 10, 64 << 30] {
            let log = tempfile::NamedTempFile::new().unwrap();
            log.as_file().write_all_at(b"last", size - 4).unwrap();
            let tail = super::read(log.path()).unwrap();
            assert!(tail.ends_with("last") && tail.len() as u64 == size.min(64 << 10));
        }
    }
}
