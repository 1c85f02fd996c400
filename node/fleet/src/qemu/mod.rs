//! The `qemu` provider: a CVM is a VM on this machine, which in a TDX team is a trust domain.

mod command;

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;
use umbra_images::CvmImage;
use umbra_ledger::act::Attestation;
use umbra_ledger::{Purpose, TeamId, Ticket};
use umbra_mesh::{Address, Multiaddr};
use umbra_store::{AtPath, files};

pub(crate) use self::command::CONSOLE;
use self::command::{Acceleration, DISK, Guest, MONITOR, PID};
use crate::event::Event;
use crate::home::{REVISION, log_tail, read_value};
use crate::{FleetError, ListedMachine, MachineName, MachineSpec, Provider, ports};

const POWER_BUTTON_INTERVAL: Duration = Duration::from_secs(2);
/// How long a guest has to shut down after its power button is pressed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(60);
/// The same before a deletion, when the guest only needs to hand over its audit log.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(15);
/// A console that is empty for this long means that the firmware has hung. Firmware normally prints
/// within seconds, but under TDX it must first accept the guest's memory.
const FIRMWARE_TIMEOUT: Duration = Duration::from_secs(120);
const KILL_TIMEOUT: Duration = Duration::from_secs(15);
/// The address at which QEMU's user networking shows the host's loopback to a guest.
pub const HOST_FROM_GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

/// This machine's settings for QEMU.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct QemuSettings {
    #[serde(default, deserialize_with = "address")]
    address: Option<Address>,
    accelerator: Option<Acceleration>,
    firmware: Option<PathBuf>,
    quote_socket: Option<PathBuf>,
}

/// One QEMU guest.
#[derive(Debug)]
pub struct Qemu {
    home: PathBuf,
    cache: PathBuf,
    settings: QemuSettings,
}

impl QemuSettings {
    /// Each setting's key and help text.
    pub const KEYS: &[(&str, &str)] = &[
        (
            "address",
            "where others reach this machine, with the first port to use [default: /ip4/127.0.0.1/tcp/4100]",
        ),
        (
            "accelerator",
            "kvm or software, in an emulated team [default: kvm, if this user may use it]",
        ),
        ("firmware", "a TDX firmware to boot in place of the image's own"),
        (
            "quote-socket",
            "the Unix socket of the quote generation service [default: /var/run/tdx-qgs/qgs.socket if it exists, or else vsock port 4050]",
        ),
    ];

    /// The guest whose files are in `home`.
    pub fn machine(&self, home: PathBuf, cache: &Path) -> Qemu {
        Qemu { home, cache: cache.to_owned(), settings: self.clone() }
    }

    /// Lists the team's guests. Each has its home in `folder`, under the machine's name.
    pub fn machines(folder: &Path, team: &TeamId) -> Vec<ListedMachine> {
        let listed = folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| {
            let name = MachineName::in_team(team, entry.file_name().to_str()?)?;
            let is_running = Self::default().machine(entry.path(), folder).pid().is_some();
            Some(ListedMachine { name, is_running })
        });
        listed.collect()
    }

    pub(crate) fn reached_at(&self, address: Address) -> Self {
        Self { address: Some(address), ..self.clone() }
    }

    /// Checks that this machine can run a guest for a team with this kind of attestation.
    pub fn check(attestation: Attestation) -> Result<(), FleetError> {
        command::program().and(Acceleration::for_team(attestation, None).map(drop))
    }
}

fn address<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Address>, D::Error> {
    let address: Address = String::deserialize(from)?.parse().map_err(serde::de::Error::custom)?;
    Ok(Some(address))
}

impl Qemu {
    /// Whether `home` belongs to a QEMU guest, and not to a local process.
    pub fn is_in(home: &Path) -> bool {
        home.join(DISK).exists()
    }

    /// QEMU's process id, if it is running.
    pub fn pid(&self) -> Option<u32> {
        let pid = read_value(&self.home, PID)?;
        let file = self.home.join(PID).canonicalize().ok()?;
        // QEMU keeps its PID file open, which tells it from a later process with the same id.
        let mut open = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        open.any(|it| fs::read_link(it.path()).is_ok_and(|path| path == file)).then_some(pid)
    }

    fn address(&self) -> Address {
        let default = || "/ip4/127.0.0.1/tcp/4100".parse().expect("the default is well formed");
        self.settings.address.clone().unwrap_or_else(default)
    }

    async fn boot(&self, spec: &MachineSpec<'_>, image: CvmImage) -> Result<u16, FleetError> {
        let Purpose::Boot { attestation, .. } = spec.ticket.purpose else {
            return Err(failed("start the guest", "it was given no boot ticket"));
        };
        let acceleration = Acceleration::for_team(attestation, self.settings.accelerator)?;
        let address = self.address();
        let resources = spec.resources();
        let port = ports::claim(&self.home, &address)?;
        let firmware = self.settings.firmware.clone().unwrap_or(image.firmware());
        // Link the files into the home, so that QEMU gets no path that is long or needs escaping.
        for (name, target) in [("boot.raw", image.disk(spec.role)), ("firmware.fd", firmware)] {
            files::remove(&self.home.join(name))?;
            std::os::unix::fs::symlink(target, self.home.join(name)).at(&self.home)?;
        }
        let loopback = format!("/ip4/{HOST_FROM_GUEST}/");
        let peers = spec.ticket.peers.iter().map(|peer| peer.replace("/ip4/127.0.0.1/", &loopback));
        let ticket = Ticket { peers: peers.collect(), ..spec.ticket.clone() };
        files::write(&self.home.join("ticket"), ticket.encode().as_bytes())?;
        files::write(&self.home.join("address"), address.with_port(port).to_string().as_bytes())?;
        let disk = files::open(&self.home.join(DISK))?;
        let size = disk.metadata().at(&self.home)?.len().max(resources.disk_gib << 30);
        disk.set_len(size).at(&self.home)?;

        let quote_socket = self.settings.quote_socket.as_deref();
        let listen = (address.interface, port).into();
        let guest = Guest { resources, acceleration, quote_socket, listen };
        let mut qemu = tokio::process::Command::new(command::program()?);
        let output =
            qemu.args(guest.arguments()).current_dir(&self.home).output().await.at(&self.home)?;
        if !output.status.success() {
            return Err(failed("start the guest", String::from_utf8_lossy(&output.stderr).trim()));
        }
        files::write(&self.home.join(REVISION), spec.revision.to_string().as_bytes())?;
        Ok(port)
    }

    /// Presses the power button until QEMU closes its monitor socket, which it does when it exits.
    async fn press_power_button(&self) -> std::io::Result<()> {
        // Go through `/proc/self/fd`, because a socket's path may be at most 107 bytes long.
        let folder = File::open(&self.home)?;
        let mut monitor =
            UnixStream::connect(format!("/proc/self/fd/{}/{MONITOR}", folder.as_raw_fd())).await?;
        monitor.write_all(br#"{"execute": "qmp_capabilities"}"#).await?;
        // A guest that is still booting misses the button, so press it repeatedly.
        loop {
            monitor.write_all(br#"{"execute": "system_powerdown"}"#).await?;
            let mut responses = (&mut monitor).take(1 << 16);
            let mut sink = tokio::io::sink();
            if timeout(POWER_BUTTON_INTERVAL, tokio::io::copy(&mut responses, &mut sink))
                .await
                .is_ok()
            {
                return Ok(());
            }
        }
    }

    /// Gives the guest `grace` to shut down, and then kills QEMU.
    async fn shut_down(&self, grace: Duration) -> Result<(), FleetError> {
        if self.pid().is_some() {
            let _ = timeout(grace, self.press_power_button()).await;
        }
        if let Some(pid) = self.pid().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, Signal::KILL);
            let exited = async {
                while self.pid().is_some() {
                    Event::exit_of(pid).wait().await;
                }
            };
            let _ = timeout(KILL_TIMEOUT, exited).await;
        }
        self.pid().map_or(Ok(()), |pid| Err(FleetError::Stuck(pid)))?;
        Ok(files::remove(&self.home.join(REVISION))?)
    }

    fn lock(&self) -> Result<File, FleetError> {
        files::create_folder(&self.home)?;
        Ok(tokio::task::block_in_place(|| files::lock(&self.home.join("provider.lock")))?)
    }
}

#[async_trait]
impl Provider for Qemu {
    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let _lock = self.lock()?;
        let is_current =
            self.pid().is_some() && read_value(&self.home, REVISION) == Some(spec.revision);
        let port = match ports::assigned(&self.home).filter(|_| is_current) {
            Some(port) => port,
            None => {
                // Find the image first, so that a missing one does not stop the running guest.
                let image = CvmImage::find(&self.cache, spec.image)?;
                self.shut_down(SHUTDOWN_TIMEOUT).await?;
                self.boot(spec, image).await?
            }
        };
        Ok(vec![self.address().with_port(port)])
    }

    async fn stop(&self) -> Result<(), FleetError> {
        let _lock = self.home.exists().then(|| self.lock()).transpose()?;
        self.shut_down(SHUTDOWN_TIMEOUT).await
    }

    async fn delete(&self) -> Result<(), FleetError> {
        let _lock = self.lock()?;
        self.shut_down(HANDOVER_TIMEOUT).await?;
        Ok(files::remove(&self.home)?)
    }

    async fn fault(&self) -> Option<String> {
        let console = self.home.join(CONSOLE);
        if self.pid().is_some() {
            let empty_since =
                console.metadata().ok().filter(|it| it.len() == 0)?.modified().ok()?;
            let advice = "the guest's firmware has not started. Inside another VM, try `umbra provider \
                          configure qemu accelerator=software`; under TDX, another `firmware`";
            return (empty_since.elapsed().ok()? > FIRMWARE_TIMEOUT).then(|| advice.into());
        }
        self.home.join(REVISION).exists().then(|| {
            let tail = log_tail(&console).unwrap_or_default();
            let after = |prefix| tail.lines().rev().find_map(|it| Some(it.split_once(prefix)?.1));
            let reason = after("error: ").or_else(|| after("Kernel panic - not syncing: "));
            let reason = reason.unwrap_or("its console gives no reason");
            format!("the guest has turned itself off: {}", reason.replace(char::is_control, ""))
        })
    }
}

fn failed(action: &str, cause: impl Into<String>) -> FleetError {
    FleetError::Provider { provider: "qemu", action: action.into(), cause: cause.into() }
}
