//! What a folder held when it was sent, by which changes on either side are told apart.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

/// Everything in a folder but git's own files.
pub(crate) type Sent = BTreeMap<PathBuf, Fingerprint>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Fingerprint {
    Folder,
    Link(Vec<u8>),
    File { runs: bool, hash: [u8; 32] },
}

impl Fingerprint {
    /// `None` unless there is a file, a folder or a link at `path`.
    pub(super) fn of(path: &Path) -> io::Result<Option<Self>> {
        Ok(match path.symlink_metadata() {
            Ok(found) if found.is_dir() => Some(Self::Folder),
            Ok(found) if found.is_symlink() => {
                Some(Self::Link(fs::read_link(path)?.as_os_str().as_bytes().into()))
            }
            Ok(found) if found.is_file() => {
                let (mut file, mut digest, mut block) = (
                    File::open(path)?,
                    Sha256::new(),
                    vec![0; found.len().clamp(1, 1 << 16) as usize],
                );
                while let count @ 1.. = file.read(&mut block)? {
                    digest.update(&block[..count]);
                }
                Some(Self::File {
                    runs: found.permissions().mode() & 0o100 != 0,
                    hash: digest.finalize().into(),
                })
            }
            Err(error)
                if ![ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                return Err(error);
            }
            _ => None,
        })
    }
}

/// What each file in `folder` is now.
pub(crate) fn survey(folder: &Path) -> Result<Sent> {
    let mut sent = Sent::new();
    for entry in
        WalkDir::new(folder).min_depth(1).into_iter().filter_entry(|it| it.file_name() != ".git")
    {
        let path = entry?.into_path();
        let found =
            Fingerprint::of(&path).with_context(|| format!("cannot read {}", path.display()))?;
        sent.extend(
            found.zip(path.strip_prefix(folder).ok()).map(|(found, name)| (name.to_owned(), found)),
        );
    }
    Ok(sent)
}
