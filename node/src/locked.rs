//! The first stage of a guest VM's boot: waiting for the key to its disk.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::timeout;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{DiskKey, OpeningKey, Ticket};
use umbra_mesh::unlock::{self, KeyRequest};
use umbra_store::AtPath;

use crate::NodeError;
use crate::boot::{Boot, refuse_emulation};
use crate::disk::Disk;

/// How long a dev CVM waits. While locked, it cannot learn that it is idle or expired, and would
/// otherwise be billed for ever.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(3600);

/// Waits for a key holder to release the key of the disk on `device`, and mounts the disk at
/// `folder`.
pub async fn unlock(
    ticket: &Ticket,
    listen: SocketAddr,
    device: &Path,
    folder: &Path,
) -> Result<DiskKey, NodeError> {
    let boot = Boot::bind(ticket, None, None).await?;
    refuse_emulation(boot.attestation)?;
    let disk = Disk { device, team: ticket.team, cvm: boot.cvm };
    let opening = OpeningKey::from_seed(&umbra_ledger::random());
    let key = opening.public();
    let evidence = boot.quoter.quote(unlock::report_data(&ticket.team, &key)).await?;
    let listener = TcpListener::bind(listen).await.at(Path::new(&listen.to_string()))?;
    tracing::info!("locked, and listening on {}", listener.local_addr().unwrap_or(listen));
    let open = |key: &DiskKey, is_first| {
        let mounted = disk.mount(key, is_first, folder).map_err(|error| error.to_string());
        mounted.inspect_err(|why| tracing::error!("{why}"))
    };
    let offer = KeyRequest { key, evidence };
    let limit = if boot.role == CvmRole::Dev { UNLOCK_TIMEOUT } else { Duration::MAX };
    let unlocked = unlock::await_key(listener, &offer, &opening, &boot.cvm, open);
    timeout(limit, unlocked).await.map_err(|_| NodeError::StillLocked)
}
