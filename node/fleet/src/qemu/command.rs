//! QEMU's command line.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::json;
use umbra_ledger::act::Attestation;

use crate::provider::Resources;
use crate::{FleetError, GUEST_PORT};

// These files are in the guest's home, which is QEMU's working directory.
pub(super) const DISK: &str = "state.raw";
pub(super) const PID: &str = "qemu.pid";
pub(crate) const CONSOLE: &str = "console.log";
pub(super) const MONITOR: &str = "monitor";
/// Where current packages of the quote generation service listen. Older ones listen on vsock.
const QUOTE_SOCKET: &str = "/var/run/tdx-qgs/qgs.socket";

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Acceleration {
    #[serde(skip)]
    Tdx,
    Kvm,
    Software,
}

pub(super) struct Guest<'a> {
    pub(super) resources: Resources,
    pub(super) acceleration: Acceleration,
    pub(super) quote_socket: Option<&'a Path>,
    pub(super) listen: SocketAddr,
}

pub(super) fn program() -> Result<PathBuf, FleetError> {
    Ok(umbra_sandbox::program("qemu-system-x86_64", "qemu-system-x86")?)
}

impl Acceleration {
    pub(super) fn for_team(
        attestation: Attestation,
        wanted: Option<Self>,
    ) -> Result<Self, FleetError> {
        let has_kvm = std::fs::File::options().read(true).write(true).open("/dev/kvm").is_ok();
        let has_tdx = std::fs::read("/sys/module/kvm_intel/parameters/tdx")
            .is_ok_and(|it| it.starts_with(b"Y"));
        match attestation {
            Attestation::Tdx => (has_kvm && has_tdx).then_some(Self::Tdx).ok_or(FleetError::NoTdx),
            Attestation::Emulated => {
                Ok(wanted.unwrap_or(if has_kvm { Self::Kvm } else { Self::Software }))
            }
        }
    }
}

impl Guest<'_> {
    /// RTMR0 measures the devices and their order, so after a change here, every team must probe
    /// and trust a new platform.
    pub(super) fn arguments(&self) -> Vec<String> {
        let Resources { cpus, memory_gib, .. } = self.resources;
        let interface = self.listen.ip();
        let port = self.listen.port();
        let processor = match self.acceleration {
            Acceleration::Tdx => "-machine q35,confidential-guest-support=tdx -accel kvm -cpu host",
            Acceleration::Kvm => "-machine q35 -accel kvm -cpu host",
            Acceleration::Software => "-machine q35 -accel tcg -cpu max",
        };
        let line = format!(
            "-nodefaults -no-user-config -display none -no-reboot {processor} -smp {cpus} -m {memory_gib}G
             -bios firmware.fd -serial file:{CONSOLE}
             -drive if=none,id=boot,format=raw,readonly=on,file=boot.raw -device virtio-blk-pci,drive=boot
             -drive if=none,id=state,format=raw,file={DISK} -device virtio-blk-pci,drive=state
             -netdev user,id=net,ipv6=off,hostfwd=tcp:{interface}:{port}-:{GUEST_PORT}
             -device virtio-net-pci,netdev=net,romfile=
             -fw_cfg name=opt/umbra/ticket,file=ticket -fw_cfg name=opt/umbra/address,file=address
             -qmp unix:{MONITOR},server=on,wait=off -sandbox on -pidfile {PID} -daemonize"
        );
        let packaged = Some(Path::new(QUOTE_SOCKET)).filter(|it| it.exists());
        let socket = match self.quote_socket.or(packaged) {
            Some(path) => json!({"type": "unix", "path": path.to_string_lossy()}),
            None => json!({"type": "vsock", "cid": "2", "port": "4050"}),
        };
        let tdx = json!({"qom-type": "tdx-guest", "id": "tdx", "quote-generation-socket": socket});
        let tdx =
            (self.acceleration == Acceleration::Tdx).then(|| ["-object".into(), tdx.to_string()]);
        line.split_whitespace().map(Into::into).chain(tdx.into_iter().flatten()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_trust_domain_gets_the_tdx_object_and_its_socket_is_passed_whole() {
        let arguments = |acceleration| {
            let resources = Resources { cpus: 2, memory_gib: 4, disk_gib: 40 };
            let listen = "127.0.0.1:4100".parse().unwrap();
            let quote_socket = Some(Path::new("/run/a b,c"));
            Guest { resources, acceleration, quote_socket, listen }.arguments()
        };
        let tdx = arguments(Acceleration::Tdx);
        assert!(tdx.contains(&"q35,confidential-guest-support=tdx".into()));
        let object: serde_json::Value = tdx.last().unwrap().parse().unwrap();
        assert_eq!(object["id"], "tdx");
        assert_eq!(object["quote-generation-socket"]["path"], "/run/a b,c");
        assert!(!arguments(Acceleration::Kvm).concat().contains("tdx"));
    }
}
