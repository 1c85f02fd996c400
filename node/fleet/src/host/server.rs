//! A host's shared state: its redacted ledger, and the latest report on each of its CVMs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use umbra_ledger::{
    CvmId, Hash, PublicKey, RawRecord, RedactedLedger, SigningKey, Summary, Team, TeamId, cbor,
};
use umbra_mesh::Address;
use umbra_mesh::hosts::{Listener, Report};
use umbra_store::{AtPath, Clock, files};

use crate::FleetError;
use crate::qemu::QemuSettings;

const LEDGER_FILE: &str = "outline";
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
    let mut ledger = RedactedLedger::new(team);
    let Some(bytes) = files::read(&path)? else { return Ok(ledger) };
    let records = bytes.strip_prefix(MAGIC).and_then(|it| cbor::decode::<Vec<RawRecord>>(it).ok());
    if records
        .is_some_and(|all| all.into_iter().all(|it| ledger.insert_with_public_body(it).is_ok()))
    {
        return Ok(ledger);
    }
    tracing::warn!("{} is damaged, so nothing changes until a node has synced", path.display());
    Ok(RedactedLedger::new(team))
}

impl Listener for Server {
    fn summary(&self) -> Summary {
        self.ledger.lock().summary()
    }

    fn take(&self, records: Vec<RawRecord>) -> Result<(), String> {
        let mut ledger = self.ledger.lock();
        let path = self.folder.join(LEDGER_FILE);
        let before = ledger.records().len();
        let inserted =
            records.into_iter().try_for_each(|record| ledger.insert_with_public_body(record));
        if ledger.records().len() > before {
            let all: Vec<_> = ledger.records().map(|record| record.redacted()).collect();
            // Only log the error: a full disk must not prevent the deletion of a CVM.
            if let Err(error) = files::write(&path, &[MAGIC, &cbor::encode(&all)].concat()) {
                tracing::error!("{error}");
            }
            self.team.send_replace(ledger.team().map(Arc::new));
        }
        inserted.at(&path).map_err(|error| error.to_string())
    }

    fn reports(&self, requester: &PublicKey) -> Option<watch::Receiver<BTreeMap<CvmId, Report>>> {
        let team = self.team.borrow().clone()?;
        (team.member_with(requester).is_some() || team.cvm_with(requester).is_some())
            .then(|| self.reports.subscribe())
    }
}
