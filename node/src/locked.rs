//! A guest before its disk is open.

use std::net::SocketAddr;
use std::path::Path;

use tokio::net::TcpListener;
use umbra_ledger::{DiskKey, OpeningKey, Ticket};
use umbra_mesh::unlock::{self, Offer};
use umbra_store::AtPath;

use crate::NodeError;
use crate::boot::Boot;
use crate::disk::Disk;

/// Waits for a keeper to release the key of the disk on `device`, and mounts that at `folder`.
pub async fn unlock(
    ticket: &Ticket,
    listen: SocketAddr,
    device: &Path,
    folder: &Path,
) -> Result<DiskKey, NodeError> {
    let boot = Boot::bind(ticket, None, None).await?;
    let (disk, opening) = (
        Disk { device, team: ticket.team, cvm: boot.cvm },
        OpeningKey::from_seed(&umbra_ledger::random()),
    );
    let key = opening.public();
    let evidence = boot.quoter.quote(unlock::report_data(&ticket.team, &key)).await?;
    let listener = TcpListener::bind(listen).await.at(Path::new(&listen.to_string()))?;
    tracing::info!("locked, and listening on {}", listener.local_addr().unwrap_or(listen));
    let open = |key: &DiskKey, is_first| {
        let mounted = disk.mount(key, is_first, folder).map_err(|error| error.to_string());
        mounted.inspect_err(|why| tracing::error!("{why}"))
    };
    Ok(unlock::await_key(listener, (&Offer { key, evidence }, &opening), &boot.cvm, open).await)
}
