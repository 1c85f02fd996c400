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
use umbra_ledger::{Purpose, Ticket};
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
        team: watch::Sender::new(ledger.team().map(Arc::new)),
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
    loop {
        let team = watch.borrow_and_update().clone();
        let cvms = team.iter().flat_map(|team| team.cvms.values());
        let own = cvms.filter(|cvm| cvm.placement.as_ref().is_some_and(|it| it.host == server.id));
        for cvm in own.filter(|cvm| known.insert(cvm.id)) {
            reconcilers.spawn(Reconciler::new(server.clone(), cvm.id).run());
        }
        while reconcilers.try_join_next().is_some() {}
        let _ = watch.changed().await;
    }
}
