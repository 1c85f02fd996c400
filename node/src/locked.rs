//! The first stage of a guest VM's boot: waiting for the key to its disk.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::timeout;
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::{DiskKey, OpeningKey, Ticket};
use umbra_mesh::unlock::{self, KeyRequest};
use umbra_store::AtPath;

use crate::NodeError;
use crate::boot::Boot;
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
    let cpuinfo = Path::new("/proc/cpuinfo");
    check_bound(boot.attestation, &std::fs::read_to_string(cpuinfo).at(cpuinfo)?)?;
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

/// Refuses an emulated ticket on real TDX hardware. The host writes the ticket, and an emulated one
/// is not measured. The genuine image would then run on a disk that the host made, with RTMR3 still
/// free to take any CVM's ids.
fn check_bound(attestation: Attestation, cpuinfo: &str) -> Result<(), NodeError> {
    let is_trust_domain = cpuinfo.split_whitespace().any(|flag| flag == "tdx_guest");
    if is_trust_domain && attestation != Attestation::Tdx { Err(NodeError::NotTdx) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trust_domain_takes_no_emulated_ticket_and_another_machine_does() {
        let [trust_domain, other] =
            ["flags : fpu tdx_guest aes\n", "flags : fpu tdx_host_platform\n"];
        assert!(matches!(check_bound(Attestation::Emulated, trust_domain), Err(NodeError::NotTdx)));
        assert!(check_bound(Attestation::Tdx, trust_domain).is_ok());
        assert!(check_bound(Attestation::Emulated, other).is_ok());
    }
}
