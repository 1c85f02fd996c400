//! A shared server: it learns what the team has signed, and runs the CVMs that are assigned to it.

mod tenant;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tenant::Tenant;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use umbra_ledger::{
    CvmId, Hash, PublicKey, Purpose, RawRecord, RedactedLedger, SigningKey, Summary, Team, Ticket,
    cbor,
};
use umbra_mesh::Address;
use umbra_mesh::hosts::{self, Listener, Report};
use umbra_store::{AtPath, files};

use crate::{FleetError, QemuSettings};

const OUTLINE: &str = "outline";
const MAGIC: &[u8] = b"umbra-outline-1\n";

struct Server {
    id: Hash,
    key: SigningKey,
    address: Address,
    folder: PathBuf,
    cache: PathBuf,
    outline: Mutex<RedactedLedger>,
    team: watch::Sender<Option<Arc<Team>>>,
    reports: Mutex<BTreeMap<CvmId, Report>>,
    qemu: QemuSettings,
}

/// Runs a host with its state in `folder`. Its CVMs go on when it ends, and the next one takes them over.
pub async fn run_host(
    ticket: Ticket,
    folder: &Path,
    cache: &Path,
    qemu: QemuSettings,
) -> Result<(), FleetError> {
    let Purpose::Host { id, address } = &ticket.purpose else {
        return Err(FleetError::NotAHostTicket);
    };
    let address: Address = address.parse().map_err(|_| FleetError::NotAHostTicket)?;
    let at = std::net::SocketAddr::new(address.interface, address.port);
    let socket = TcpListener::bind(at).await.map_err(|error| FleetError::Listen(at, error))?;
    files::create_folder(folder)?;
    let mut outline = RedactedLedger::new(ticket.team);
    let path = folder.join(OUTLINE);
    let stored = files::read(&path)?
        .map(|bytes| cbor::decode::<Vec<RawRecord>>(bytes.strip_prefix(MAGIC)?).ok());
    if stored.is_some_and(|records| {
        records
            .is_none_or(|records| records.into_iter().any(|it| outline.insert_whole(it).is_err()))
    }) {
        // A part of it could ask for less than the whole does. Any node will tell it all again.
        tracing::warn!(
            "{} is damaged, so nothing changes until a node has been heard from",
            path.display()
        );
        outline = RedactedLedger::new(ticket.team);
    }
    let server = Arc::new(Server {
        id: *id,
        key: ticket.key,
        address,
        folder: folder.to_owned(),
        cache: cache.to_owned(),
        team: watch::Sender::new(outline.team().map(Arc::new)),
        outline: Mutex::new(outline),
        reports: Mutex::default(),
        qemu,
    });
    tracing::info!("listening on {}", server.address.with_port(at.port()));
    tokio::select! {
        error = hosts::listen(socket, &server.key, server.clone()) => Err(error.into()),
        () = server.take_tenants() => Ok(()),
    }
}

impl Server {
    async fn take_tenants(self: &Arc<Self>) {
        let mut watch = self.team.subscribe();
        let mut known = HashSet::new();
        let mut tenants = JoinSet::new();
        loop {
            let team = watch.borrow_and_update().clone();
            let cvms = team.iter().flat_map(|team| team.cvms.values());
            let own =
                cvms.filter(|cvm| cvm.placement.as_ref().is_some_and(|it| it.host == self.id));
            for cvm in own.filter(|cvm| known.insert(cvm.id)) {
                tenants.spawn(Tenant::new(self.clone(), cvm.id).keep());
            }
            while tenants.try_join_next().is_some() {}
            let _ = watch.changed().await;
        }
    }
}

impl Listener for Server {
    fn summary(&self) -> Summary {
        self.outline.lock().summary()
    }

    fn take(&self, records: Vec<RawRecord>) -> Result<(), String> {
        let mut outline = self.outline.lock();
        let path = self.folder.join(OUTLINE);
        let before = outline.records().len();
        let inserted = records.into_iter().try_for_each(|record| outline.insert_whole(record));
        if outline.records().len() > before {
            let all: Vec<_> = outline.records().map(|record| record.redacted()).collect();
            // A full disk must not keep a CVM from being deleted.
            if let Err(error) = files::write(&path, &[MAGIC, &cbor::encode(&all)].concat()) {
                tracing::error!("{error}");
            }
            self.team.send_replace(outline.team().map(Arc::new));
        }
        inserted.at(&path).map_err(|error| error.to_string())
    }

    fn reports(&self, asker: &PublicKey) -> Option<Vec<Report>> {
        let team = self.team.borrow().clone()?;
        (team.member_with(asker).is_some() || team.cvm_with(asker).is_some())
            .then(|| self.reports.lock().values().cloned().collect())
    }
}
