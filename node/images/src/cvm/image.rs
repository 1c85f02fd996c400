//! A built CVM image: the files in its folder, and checking them against its provenance.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use data_encoding::HEXLOWER;
use serde_json::Value;
use sha2::{Digest, Sha256};
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;
use umbra_store::AtPath;

use super::lock::Lock;
use crate::ImageError;

pub(super) const PREFIX: &str = "cvm-";
/// The size limit of a lock or provenance file, which may come from an untrusted release.
const MAX_TEXT: u64 = 4 << 20;
pub(super) const FIRMWARE: &str = "firmware.fd";
pub(super) const LOCK: &str = "lock";
pub(super) const MEASUREMENTS: &str = "measurements.json";
pub(super) const PROVENANCE: &str = "provenance.intoto.json";
/// This path leads to the running program even if its file has been replaced since it started.
pub(super) const RUNNING_BINARY: &str = "/proc/self/exe";

/// The folder of a built image, or of a release's copy of one, which may lack the disks.
#[derive(Debug, Clone)]
pub struct CvmImage(pub(super) PathBuf);

impl CvmImage {
    /// Whether `id` has the form of a built image's id, as opposed to an emulated team's label.
    pub fn is_id(id: &Name) -> bool {
        id.as_str()
            .strip_prefix(PREFIX)
            .is_some_and(|it| it.len() == 16 && HEXLOWER.decode(it.as_bytes()).is_ok())
    }

    /// The image in the cache with this id.
    pub fn find(cache: &Path, id: &Name) -> Result<Self, ImageError> {
        let folder = cache.join("images").join(id.as_str());
        (Self::is_id(id) && folder.is_dir())
            .then_some(Self(folder))
            .ok_or_else(|| ImageError::NotBuilt(id.clone()))
    }

    /// The image in `folder`.
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// The image's folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The disk that a role boots.
    pub fn disk(&self, role: CvmRole) -> PathBuf {
        self.0.join(format!("{role}.raw"))
    }

    /// The firmware for QEMU.
    pub fn firmware(&self) -> PathBuf {
        self.0.join(FIRMWARE)
    }

    /// The image's measurements file.
    pub fn measurements(&self) -> PathBuf {
        self.0.join(MEASUREMENTS)
    }

    /// The lock from which the image was built.
    pub fn lock(&self) -> Result<Lock, ImageError> {
        read_text(&self.0.join(LOCK))?.parse()
    }

    /// The SHA-256 of the `umbra` binary that built the image, according to its provenance.
    pub fn binary_digest(&self) -> Result<String, ImageError> {
        let provenance = self.provenance()?;
        let stated = &provenance["predicate"]["buildDefinition"]["externalParameters"]["umbra"];
        Ok(stated["digest"]["sha256"].as_str().unwrap_or("none").to_owned())
    }

    /// Whether the provenance lists `file` as the measurements. `None` if there is no provenance.
    pub fn provenance_covers(&self, file: &Path) -> Result<Option<bool>, ImageError> {
        if !self.0.join(PROVENANCE).exists() {
            return Ok(None);
        }
        Ok(Some(self.subjects()?.get(MEASUREMENTS) == Some(&sha256(file)?)))
    }

    /// The names of the files whose digests differ from those in `other`'s provenance. This checks
    /// both this image's provenance and, for each file that is present, its actual bytes.
    pub fn differences(&self, other: &Self) -> Result<Vec<String>, ImageError> {
        let stated = self.subjects()?;
        let mut differing = Vec::new();
        for (name, digest) in other.subjects()? {
            let path = self.0.join(&name);
            if stated.get(&name) != Some(&digest) || (path.exists() && sha256(&path)? != digest) {
                differing.push(name);
            }
        }
        Ok(differing)
    }

    fn provenance(&self) -> Result<Value, ImageError> {
        let path = self.0.join(PROVENANCE);
        Ok(serde_json::from_str(&read_text(&path)?).at(&path)?)
    }

    /// The SHA-256 of each file that the provenance lists, by name.
    fn subjects(&self) -> Result<BTreeMap<String, String>, ImageError> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let provenance = self.provenance()?;
        let subjects = provenance["subject"].as_array().into_iter().flatten();
        Ok(subjects.filter_map(|it| text(&it["name"]).zip(text(&it["digest"]["sha256"]))).collect())
    }
}

/// The SHA-256 of the running program.
pub fn running_binary_digest() -> Result<String, ImageError> {
    sha256(Path::new(RUNNING_BINARY))
}

pub(super) fn sha256(path: &Path) -> Result<String, ImageError> {
    let mut file = File::open(path).at(path)?;
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut buffer).at(path)? {
        hasher.update(&buffer[..read]);
    }
    Ok(HEXLOWER.encode(&hasher.finalize()))
}

fn read_text(path: &Path) -> Result<String, ImageError> {
    let mut bytes = Vec::new();
    let size = File::open(path).at(path)?.take(MAX_TEXT + 1).read_to_end(&mut bytes).at(path)?;
    (size as u64 <= MAX_TEXT).then_some(()).ok_or("the file is larger than 4 MiB").at(path)?;
    Ok(umbra_rules::decode_text(&bytes).at(path)?)
}
