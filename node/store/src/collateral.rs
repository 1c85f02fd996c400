//! The file that stores the newest attestation collateral that this machine has received.

use std::sync::Arc;

use tokio::sync::watch;
use umbra_attest::Collateral;
use umbra_ledger::cbor;

use crate::{AtPath, Machine, StoreError};

const NAME: &str = "collateral";
const HEADER: &[u8] = b"umbra-collateral-1\n";

/// One team's collateral. Several processes may share it.
#[derive(Debug)]
pub struct CollateralFile {
    machine: Arc<dyn Machine>,
    current: watch::Sender<Arc<Collateral>>,
}

impl CollateralFile {
    pub(crate) fn open(machine: Arc<dyn Machine>) -> Result<Self, StoreError> {
        let current = read(&*machine).at(&machine.path(NAME))?;
        Ok(Self { current: watch::Sender::new(Arc::new(current)), machine })
    }

    /// The current collateral.
    pub fn get(&self) -> Arc<Collateral> {
        self.current.borrow().clone()
    }

    /// Subscribes to changes of the collateral.
    pub fn watch(&self) -> watch::Receiver<Arc<Collateral>> {
        self.current.subscribe()
    }

    /// Stores the documents of `offered` that are newer than the current ones, and counts them.
    pub fn keep(&self, offered: &Collateral) -> Result<usize, StoreError> {
        let mut newer = 0;
        self.current.send_if_modified(|current| {
            newer = Arc::make_mut(current).merge(offered, self.machine.now());
            newer > 0
        });
        if newer > 0 {
            self.store().at(&self.machine.path(NAME))?;
        }
        Ok(newer)
    }

    fn store(&self) -> std::io::Result<()> {
        let machine = &*self.machine;
        let _lock = self.machine.lock("collateral.lock")?;
        let mut stored = read(machine)?;
        stored.merge(&self.get(), machine.now());
        machine.rename(&machine.draft(NAME, &[HEADER, &cbor::encode(&stored)].concat())?, NAME)
    }
}

/// A damaged file reads as empty. That is safe: every peer has the documents, and they are verified
/// again on each use.
fn read(machine: &(dyn Machine + 'static)) -> std::io::Result<Collateral> {
    let stored = machine.read(NAME)?;
    Ok(stored.strip_prefix(HEADER).and_then(|bytes| cbor::decode(bytes).ok()).unwrap_or_default())
}
