//! A host's shared state: its redacted ledger, and the latest report on each of its CVMs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use umbra_ledger::{
    CvmId, Hash, PublicKey, RawRecord, RecordError, RedactedLedger, SigningKey, Summary, Sweep,
    Team, TeamId, Time, Tombstones, cbor,
};
use umbra_mesh::Address;
use umbra_mesh::hosts::{Listener, Report};
use umbra_store::{AtPath, Clock, files};

use crate::FleetError;
use crate::qemu::QemuSettings;

const LEDGER_FILE: &str = "outline";
const TOMBSTONES_FILE: &str = "tombstones";
/// How long an ended lease stays, so that its node can still report.
const LINGER: Time = 10_000;
const MAGIC: &[u8] = b"umbra-outline-1\n";

pub(super) struct Server {
    pub(super) id: Hash,
    pub(super) key: SigningKey,
    pub(super) address: Address,
    pub(super) folder: PathBuf,
    pub(super) program: PathBuf,
    pub(super) cache: PathBuf,
    pub(super) qemu: QemuSettings,
    pub(super) clock: Clock,
    pub(super) ledger: Mutex<RedactedLedger>,
    pub(super) team: watch::Sender<Option<Arc<Team>>>,
    pub(super) reports: watch::Sender<BTreeMap<CvmId, Report>>,
}

/// Loads the redacted ledger in `folder`. A damaged file is ignored entirely, because a prefix of
/// the ledger could stop CVMs that should run. Any node will send all the records again.
pub(super) fn load_ledger(folder: &Path, team: TeamId) -> Result<RedactedLedger, FleetError> {
    let path = folder.join(LEDGER_FILE);
    let tombstones = files::read(&folder.join(TOMBSTONES_FILE))?;
    let tombstones: Tombstones =
        tombstones.and_then(|it| cbor::decode(&it).ok()).unwrap_or_default();
    let mut ledger = RedactedLedger::new(team, tombstones.clone());
    let Some(bytes) = files::read(&path)? else { return Ok(ledger) };
    let records = bytes.strip_prefix(MAGIC).and_then(|it| cbor::decode::<Vec<RawRecord>>(it).ok());
    if records.is_some_and(|all| ledger.restore(all).is_ok()) {
        return Ok(ledger);
    }
    tracing::warn!("{} is damaged, so nothing changes until a node has synced", path.display());
    Ok(RedactedLedger::new(team, tombstones))
}

impl Server {
    /// A failure is only logged: a full disk must not prevent the deletion of a CVM.
    fn write(&self, name: &str, bytes: &[u8]) {
        if let Err(error) = files::write(&self.folder.join(name), bytes) {
            tracing::error!("{error}");
        }
    }
}

impl Listener for Server {
    fn summary(&self) -> Summary {
        self.ledger.lock().summary()
    }

    fn take(&self, mut records: Vec<RawRecord>) -> Result<(), String> {
        let mut ledger = self.ledger.lock();
        // Version 1 withholds the bodies of kinds that it does not know, and a record that a host has
        // stored is never sent again.
        let whole = records.iter().take_while(|it| it.is_whole_if_public()).count();
        let is_cut = records.drain(whole..).next().is_some();
        let team = ledger.team();
        let tombstones = ledger.ledger().tombstones().clone();
        let extended = ledger.extend(records);
        ledger.sweep(Sweep { now: self.clock.now(), linger: LINGER, device: None });
        if team.as_ref().map(Arc::as_ptr) != ledger.team().as_ref().map(Arc::as_ptr) {
            if !Arc::ptr_eq(&tombstones, ledger.ledger().tombstones()) {
                self.write(TOMBSTONES_FILE, &cbor::encode(ledger.ledger().tombstones()));
            }
            let all = Vec::from_iter(ledger.ledger().stored_form().iter().map(|it| it.redacted()));
            self.write(LEDGER_FILE, &[MAGIC, &cbor::encode(&all)].concat());
            self.team.send_replace(ledger.team());
        }
        let outcome = extended.and(if is_cut { Err(RecordError::Body.into()) } else { Ok(()) });
        outcome.at(&self.folder.join(LEDGER_FILE)).map_err(|error| error.to_string())
    }

    fn reports(&self, requester: &PublicKey) -> Option<watch::Receiver<BTreeMap<CvmId, Report>>> {
        let team = self.team.borrow().clone()?;
        (team.member_with(requester).is_some() || team.cvm_with(requester).is_some())
            .then(|| self.reports.subscribe())
    }
}
