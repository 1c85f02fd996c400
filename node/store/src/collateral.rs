//! The newest collateral that has reached this machine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::watch;
use umbra_attest::Collateral;
use umbra_ledger::cbor;

use crate::{StoreError, files};

const HEADER: &[u8] = b"umbra-collateral-1\n";

/// One team's collateral. Several processes may share it.
#[derive(Debug)]
pub struct CollateralFile {
    path: PathBuf,
    held: watch::Sender<Arc<Collateral>>,
}

impl CollateralFile {
    pub(crate) fn open(folder: &Path) -> Result<Self, StoreError> {
        let path = folder.join("collateral");
        Ok(Self { held: watch::Sender::new(Arc::new(read(&path)?)), path })
    }

    /// What is held.
    pub fn get(&self) -> Arc<Collateral> {
        self.held.borrow().clone()
    }

    /// What is held, as it changes.
    pub fn watch(&self) -> watch::Receiver<Arc<Collateral>> {
        self.held.subscribe()
    }

    /// Keeps the documents of `offered` that are newer, and says how many they were.
    pub fn keep(&self, offered: &Collateral) -> Result<usize, StoreError> {
        let mut newer = 0;
        self.held.send_if_modified(|held| {
            newer = Arc::make_mut(held).merge(offered, crate::now());
            newer > 0
        });
        if newer > 0 {
            let _lock = files::lock(&self.path.with_extension("lock"))?;
            let mut stored = read(&self.path)?;
            stored.merge(&self.get(), crate::now());
            files::write(&self.path, &[HEADER, &cbor::encode(&stored)].concat())?;
        }
        Ok(newer)
    }
}

/// A damaged file reads as empty: any peer has the documents, and each use checks them again.
fn read(path: &Path) -> Result<Collateral, StoreError> {
    let stored = files::read(path)?;
    Ok(stored.and_then(|bytes| cbor::decode(bytes.strip_prefix(HEADER)?).ok()).unwrap_or_default())
}
