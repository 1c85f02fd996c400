//! A host: a shared server that follows the team's ledger, and runs the CVMs assigned to it.

mod reconciler;
mod server;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use umbra_ledger::{Cvm, Purpose, Ticket};
use umbra_mesh::{Address, hosts};
use umbra_store::{Clock, files};

use self::reconciler::Reconciler;
use self::server::{Server, load_ledger};
use crate::FleetError;
use crate::qemu::QemuSettings;

/// Runs a host with its state in `folder`. Its CVMs outlive it, and the next run takes them over.
pub async fn run_host(
    ticket: Ticket,
    folder: &Path,
    program: &Path,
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
    let ledger = load_ledger(folder, ticket.team)?;
    let server = Arc::new(Server {
        id: *id,
        key: ticket.key,
        address,
        folder: folder.to_owned(),
        program: program.to_owned(),
        cache: cache.to_owned(),
        qemu,
        clock: Clock::system(),
        team: watch::Sender::new(ledger.team()),
        ledger: Mutex::new(ledger),
        reports: watch::Sender::default(),
    });
    tracing::info!("listening on {}", server.address.with_port(at.port()));
    tokio::select! {
        error = hosts::listen(socket, &server.key, server.clone()) => Err(error.into()),
        () = spawn_reconcilers(&server) => Ok(()),
    }
}

/// Starts one reconciler for each CVM that the ledger assigns to this host. Never returns.
async fn spawn_reconcilers(server: &Arc<Server>) {
    let mut watch = server.team.subscribe();
    let mut known = HashSet::new();
    let mut reconcilers = JoinSet::new();
    // The ledger may have dropped a CVM while this host was down.
    let homes = server.folder.join(reconciler::HOMES).read_dir().into_iter().flatten().flatten();
    let mut found = Vec::from_iter(homes.filter_map(|it| it.file_name().to_str()?.parse().ok()));
    loop {
        let team = watch.borrow_and_update().clone();
        if let Some(team) = team {
            let is_own = |cvm: &&Cvm| cvm.placement.as_ref().is_some_and(|it| it.host == server.id);
            let now = server.clock.now();
            let remaining = team.cvms.values().filter(is_own).filter(|cvm| !cvm.is_deletable(now));
            found.extend(remaining.map(|cvm| cvm.id));
            for id in found.drain(..).filter(|id| known.insert(*id)) {
                let reconciler = Reconciler::new(server.clone(), id, team.cvms.get(&id).cloned());
                reconcilers.spawn(reconciler.run());
            }
            while let Some(Ok(deleted)) = reconcilers.try_join_next() {
                known.remove(&deleted);
            }
        }
        let _ = watch.changed().await;
    }
}
