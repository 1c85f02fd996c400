//! The format of baselines, journals and file lists: a version line followed by CBOR.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::Result;
use crate::error::IoContext;

const HEADER: &[u8] = b"umbra-copy-1\n";

/// Replaces the file atomically, and syncs it to disk.
pub(crate) fn save(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        let mut temp = BufWriter::new(NamedTempFile::new_in(folder)?);
        temp.write_all(HEADER)?;
        ciborium::into_writer(value, &mut temp).map_err(io::Error::other)?;
        let temp = temp.into_inner()?;
        temp.as_file().sync_all()?;
        temp.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().writing(path)
}

/// Returns `None` if the file does not exist.
pub(crate) fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read(path, decode)
}

/// Loads the first field of a saved struct without reading the others.
pub(crate) fn load_first_field<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read(path, |mut file| {
        // A struct is a CBOR map, whose header takes one byte for up to 23 fields.
        file.read_exact(&mut [0])?;
        let _name: String = decode(&mut file)?;
        decode(file)
    })
}

fn read<T>(path: &Path, parse: fn(BufReader<File>) -> io::Result<T>) -> Result<Option<T>> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => BufReader::new(file.reading(path)?),
    };
    if !file.fill_buf().reading(path)?.starts_with(HEADER) {
        return Err(io::Error::other("the file is damaged, or from a newer umbra")).reading(path);
    }
    file.consume(HEADER.len());
    parse(file).map(Some).reading(path)
}

fn decode<T: DeserializeOwned>(from: impl Read) -> io::Result<T> {
    ciborium::from_reader(from).map_err(|_| io::Error::other("the file is damaged"))
}
