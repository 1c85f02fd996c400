//! Where a node keeps its state, and how others on its machine tell that it is running.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AtPath, StoreError, files};

/// The folder `node` in a home.
#[derive(Debug, Clone)]
pub struct NodeFolder(PathBuf);

/// What a node says of itself once it is listening.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Running {
    /// Its process.
    pub pid: u32,
    /// Where it listens.
    pub addresses: Vec<String>,
    /// The version of its program. The first release does not say.
    pub version: Option<String>,
}

impl Running {
    /// Whether it is another version of the program than this one.
    pub fn is_outdated(&self) -> bool {
        self.version.as_deref() != Some(crate::VERSION)
    }
}

/// Held for as long as a node runs. The kernel frees it however the node ends.
#[derive(Debug)]
pub struct NodeLock {
    _file: File,
    folder: NodeFolder,
}

impl NodeFolder {
    /// The node folder of `home`.
    pub fn in_home(home: &Path) -> Self {
        Self(home.join("node"))
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The file that says which CVM the node is.
    pub fn identity(&self) -> PathBuf {
        self.0.join("cvm-id")
    }

    /// Whether a node has run here, so that the folder is not merely one with the same name.
    pub fn is_a_nodes(&self) -> bool {
        self.identity().is_file()
    }

    /// The folder of the node's sandbox.
    pub fn sandbox(&self) -> PathBuf {
        self.0.join("sandbox")
    }

    /// Claims the folder for this process.
    pub fn lock(&self) -> Result<NodeLock, StoreError> {
        files::create_folder(&self.0)?;
        let path = self.0.join("lock");
        let file = files::open(&path)?;
        // Whoever asks whether the node is running holds the lock for an instant.
        for _ in 0..20 {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                locked => {
                    locked.at(&path)?;
                    let lock = NodeLock { _file: file, folder: self.clone() };
                    return lock.announce(Vec::new()).map(|()| lock);
                }
            }
        }
        Err("another node is running there; give each node its own UMBRA_HOME").at(&self.0)
    }

    /// Whether a node has run here, has ended, and was not stopped on purpose.
    pub fn has_crashed(&self) -> bool {
        self.0.join("running.json").exists() && self.running().is_none()
    }

    /// Notes that the node was stopped on purpose.
    pub fn note_stopped(&self) -> Result<(), StoreError> {
        files::remove(&self.0.join("running.json"))
    }

    /// The node, if it is running. Its addresses are empty until it listens.
    pub fn running(&self) -> Option<Running> {
        let locked = File::open(self.0.join("lock")).ok()?.try_lock_shared().is_err();
        serde_json::from_slice(&std::fs::read(self.0.join("running.json")).ok()?)
            .ok()
            .filter(|_| locked)
    }
}

impl NodeLock {
    /// Says where this process listens.
    pub fn announce(&self, addresses: Vec<String>) -> Result<(), StoreError> {
        let path = self.folder.0.join("running.json");
        let version = Some(crate::VERSION.into());
        let running = serde_json::to_vec(&Running { pid: std::process::id(), addresses, version })
            .at(&path)?;
        files::write(&path, &running)
    }
}
