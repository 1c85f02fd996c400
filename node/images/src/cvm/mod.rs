//! The images that CVMs boot: a disk for each role, made of this binary and a lock and nothing else.

mod build;
mod firmware;
mod lock;
mod measure;
mod papers;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub use build::CvmBuild;
use data_encoding::HEXLOWER;
pub use lock::Lock;
use serde_json::Value;
use sha2::{Digest, Sha256};
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;
use umbra_store::AtPath;

use crate::ImageError;

const PREFIX: &str = "cvm-";
/// The largest lock or provenance. Those of a release may be anybody's.
const MAX_TEXT: u64 = 4 << 20;
const FIRMWARE: &str = "firmware.fd";
const LOCK: &str = "lock";
const MEASUREMENTS: &str = "measurements.json";
const PROVENANCE: &str = "provenance.intoto.json";

/// A folder that a build has made, or a release's copy of one, which may lack the disks.
#[derive(Debug, Clone)]
pub struct CvmImage(PathBuf);

impl CvmImage {
    /// Whether `id` names a built image, and is not a label of the emulator's.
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

    /// Its folder.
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

    /// Its measurements file.
    pub fn measurements(&self) -> PathBuf {
        self.0.join(MEASUREMENTS)
    }

    /// The lock that it was built from.
    pub fn lock(&self) -> Result<Lock, ImageError> {
        text(&self.0.join(LOCK))?.parse()
    }

    /// The SHA-256 of the binary that its provenance says it was built from, and of this one.
    pub fn binaries(&self) -> Result<(String, String), ImageError> {
        let provenance = self.provenance()?;
        let stated = &provenance["predicate"]["buildDefinition"]["externalParameters"]["umbra"];
        Ok((stated["digest"]["sha256"].as_str().unwrap_or("none").to_owned(), sha256(&binary())?))
    }

    /// Whether its provenance is about `file`, or `None` if it has none.
    pub fn vouches_for(&self, file: &Path) -> Result<Option<bool>, ImageError> {
        if !self.0.join(PROVENANCE).exists() {
            return Ok(None);
        }
        Ok(Some(self.subjects()?.get(MEASUREMENTS) == Some(&sha256(file)?)))
    }

    /// The names of the files that are not as `other` has them, by the provenance or, where they are
    /// here, by their bytes.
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
        Ok(serde_json::from_str(&text(&path)?).at(&path)?)
    }

    fn subjects(&self) -> Result<BTreeMap<String, String>, ImageError> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let provenance = self.provenance()?;
        let subjects = provenance["subject"].as_array().into_iter().flatten();
        Ok(subjects.filter_map(|it| text(&it["name"]).zip(text(&it["digest"]["sha256"]))).collect())
    }
}

/// This program, even if its file has been replaced since it started.
fn binary() -> PathBuf {
    "/proc/self/exe".into()
}

fn sha256(path: &Path) -> Result<String, ImageError> {
    let mut file = File::open(path).at(path)?;
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut buffer).at(path)? {
        hasher.update(&buffer[..read]);
    }
    Ok(HEXLOWER.encode(&hasher.finalize()))
}

fn text(path: &Path) -> Result<String, ImageError> {
    let mut bytes = Vec::new();
    let size = File::open(path).at(path)?.take(MAX_TEXT + 1).read_to_end(&mut bytes).at(path)?;
    (size as u64 <= MAX_TEXT).then_some(()).ok_or("it is larger than 4 MiB").at(path)?;
    Ok(umbra_rules::decode_text(&bytes).at(path)?)
}
