//! A node's state folder, and how other local processes tell whether the node is running.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AtPath, StoreError, files};

/// The folder `node` in a home.
#[derive(Debug, Clone)]
pub struct NodeFolder(PathBuf);

/// What a running node writes to `running.json`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Running {
    /// The node's process id.
    pub pid: u32,
    /// The addresses that the node listens on.
    pub addresses: Vec<String>,
    /// The node's version of Umbra. The first release did not write it.
    pub version: Option<String>,
    /// Whether the node has come to an orderly end.
    #[serde(default)]
    pub has_ended: bool,
}

impl Running {
    /// Whether the node runs a different version than this program.
    pub fn is_outdated(&self) -> bool {
        self.version.as_deref() != Some(crate::VERSION)
    }
}

/// Held while a node runs. The kernel releases it even if the node is killed.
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

    /// The folder's path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The file that holds the node's CVM id.
    pub fn identity(&self) -> PathBuf {
        self.0.join("cvm-id")
    }

    /// Whether a node has run here. An unrelated folder could also be called `node`.
    pub fn is_initialized(&self) -> bool {
        self.identity().is_file()
    }

    /// The folder of the node's sandbox.
    pub fn sandbox(&self) -> PathBuf {
        self.0.join("sandbox")
    }

    /// Locks the folder for this process.
    pub fn lock(&self) -> Result<NodeLock, StoreError> {
        files::create_folder(&self.0)?;
        let path = self.0.join("lock");
        let file = files::open(&path)?;
        // Retry, because `running` holds the lock briefly to test it.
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

    /// Whether a node ran here and exited without being stopped on purpose.
    pub fn has_crashed(&self) -> bool {
        self.running().is_none() && self.last_run().is_some_and(|run| !run.has_ended)
    }

    fn last_run(&self) -> Option<Running> {
        serde_json::from_slice(&std::fs::read(self.0.join("running.json")).ok()?).ok()
    }

    /// Records that the node was stopped on purpose.
    pub fn mark_stopped(&self) -> Result<(), StoreError> {
        files::remove(&self.0.join("running.json"))
    }

    /// The node's details, if it is running. Its addresses are empty until it listens.
    pub fn running(&self) -> Option<Running> {
        let is_locked = File::open(self.0.join("lock")).ok()?.try_lock_shared().is_err();
        self.last_run().filter(|_| is_locked)
    }
}

impl NodeLock {
    /// Publishes the addresses that this process listens on.
    pub fn announce(&self, addresses: Vec<String>) -> Result<(), StoreError> {
        self.write(addresses, false)
    }

    /// Records that the node is about to exit in good order.
    pub fn mark_ended(&self) -> Result<(), StoreError> {
        self.write(Vec::new(), true)
    }

    fn write(&self, addresses: Vec<String>, has_ended: bool) -> Result<(), StoreError> {
        let path = self.folder.0.join("running.json");
        let version = Some(crate::VERSION.into());
        let running = Running { pid: std::process::id(), addresses, version, has_ended };
        files::write(&path, &serde_json::to_vec(&running).at(&path)?)
    }
}
