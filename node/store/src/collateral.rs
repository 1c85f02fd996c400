//! The newest collateral that has reached this machine.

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
    held: watch::Sender<Arc<Collateral>>,
}

impl CollateralFile {
    pub(crate) fn open(machine: Arc<dyn Machine>) -> Result<Self, StoreError> {
        let held = read(&*machine).at(&machine.path(NAME))?;
        Ok(Self { held: watch::Sender::new(Arc::new(held)), machine })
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
            newer = Arc::make_mut(held).merge(offered, self.machine.now());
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

/// A damaged file reads as empty: any peer has the documents, and each use checks them again.
fn read(machine: &(dyn Machine + 'static)) -> std::io::Result<Collateral> {
    let stored = machine.read(NAME)?;
    Ok(stored.strip_prefix(HEADER).and_then(|bytes| cbor::decode(bytes).ok()).unwrap_or_default())
}
