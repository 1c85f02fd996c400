//! The `qemu` provider: a CVM is a guest on this machine, and in a TDX team a trust domain.

mod command;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use command::{Acceleration, Guest};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};
use umbra_images::CvmImage;
use umbra_ledger::act::Attestation;
use umbra_ledger::{Purpose, TeamId, Ticket};
use umbra_mesh::Address;
use umbra_mesh::Multiaddr;
use umbra_store::{AtPath, files};

use crate::{FleetError, Listed, MachineName, Order, Provider, REVISION, noted, ports};

const POLL: Duration = Duration::from_millis(50);
/// How long a guest has to obey its power button.
const SHUTDOWN: Duration = Duration::from_secs(60);
/// How long a guest that is to be deleted has to hand over its audit log.
const HANDOVER: Duration = Duration::from_secs(15);
/// Firmware writes to the console within seconds, but under TDX it first has to accept memory.
const MUTE: Duration = Duration::from_secs(120);
const KILLED: Duration = Duration::from_secs(15);
const DISK: &str = "state.raw";
const PID: &str = "qemu.pid";
const CONSOLE: &str = "console.log";
const MONITOR: &str = "monitor";
/// Where QEMU's user network shows a guest its host's loopback.
const HOSTS_LOOPBACK: &str = "/ip4/10.0.2.2/";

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

/// One guest.
#[derive(Debug)]
pub struct Qemu {
    home: PathBuf,
    cache: PathBuf,
    settings: QemuSettings,
}

impl QemuSettings {
    /// Each key, and what it is for.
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
            "the Unix socket of the quote generation service [default: vsock port 4050]",
        ),
    ];

    /// The guest whose files are in `home`.
    pub fn machine(&self, home: PathBuf, cache: &Path) -> Qemu {
        Qemu { home, cache: cache.to_owned(), settings: self.clone() }
    }

    /// The team's guests, whose homes are in `folder` under their names.
    pub fn machines(folder: &Path, team: &TeamId) -> Vec<Listed> {
        let listed = folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| {
            let name = MachineName::in_team(team, entry.file_name().to_str()?)?;
            Some(Listed {
                name,
                is_running: Self::default().machine(entry.path(), folder).pid().is_some(),
            })
        });
        listed.collect()
    }

    pub(crate) fn reached_at(&self, address: Address) -> Self {
        Self { address: Some(address), ..self.clone() }
    }

    /// Checks that this machine can run a guest for a team of this kind.
    pub fn check(attestation: Attestation) -> Result<(), FleetError> {
        command::program().and(Acceleration::for_team(attestation, None).map(drop))
    }
}

fn address<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Address>, D::Error> {
    let address: Address = String::deserialize(from)?.parse().map_err(serde::de::Error::custom)?;
    Ok(Some(address))
}

impl Qemu {
    /// Whether `home` is a guest's.
    pub fn is_in(home: &Path) -> bool {
        home.join(DISK).exists()
    }

    /// QEMU's process, if it is running.
    pub fn pid(&self) -> Option<u32> {
        let pid = noted(&self.home, PID)?;
        let file = self.home.join(PID).canonicalize().ok()?;
        // It holds its own file open, which a later process with its id does not.
        let mut open = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        open.any(|it| fs::read_link(it.path()).is_ok_and(|path| path == file)).then_some(pid)
    }

    fn address(&self) -> Address {
        let default = || "/ip4/127.0.0.1/tcp/4100".parse().expect("the default is well formed");
        self.settings.address.clone().unwrap_or_else(default)
    }

    async fn boot(&self, order: &Order<'_>, image: CvmImage) -> Result<u16, FleetError> {
        let Purpose::Boot { attestation, .. } = order.ticket.purpose else {
            return Err(failed("start the guest", "it was given no boot ticket"));
        };
        let acceleration = Acceleration::for_team(attestation, self.settings.accelerator)?;
        let address = self.address();
        let shape = order.shape();
        let port = ports::claim(&self.home, &address)?;
        let firmware = self.settings.firmware.clone().unwrap_or(image.firmware());
        // QEMU is given only plain names in its own folder, so no path needs escaping or is too long.
        for (name, target) in [("boot.raw", image.disk(order.role)), ("firmware.fd", firmware)] {
            files::remove(&self.home.join(name))?;
            std::os::unix::fs::symlink(target, self.home.join(name)).at(&self.home)?;
        }
        let peers =
            order.ticket.peers.iter().map(|peer| peer.replace("/ip4/127.0.0.1/", HOSTS_LOOPBACK));
        let ticket = Ticket { peers: peers.collect(), ..order.ticket.clone() };
        files::write(&self.home.join("ticket"), ticket.encode().as_bytes())?;
        files::write(&self.home.join("address"), address.with_port(port).to_string().as_bytes())?;
        let disk = files::open(&self.home.join(DISK))?;
        let size = disk.metadata().at(&self.home)?.len().max(shape.disk_gib << 30);
        disk.set_len(size).at(&self.home)?;

        let quote_socket = self.settings.quote_socket.as_deref();
        let guest = Guest { shape, acceleration, quote_socket, listen: (address.interface, port) };
        let mut qemu = tokio::process::Command::new(command::program()?);
        let output =
            qemu.args(guest.arguments()).current_dir(&self.home).output().await.at(&self.home)?;
        if !output.status.success() {
            return Err(failed("start the guest", String::from_utf8_lossy(&output.stderr).trim()));
        }
        files::write(&self.home.join(REVISION), order.revision.to_string().as_bytes())?;
        Ok(port)
    }

    async fn press_power_button(&self) -> std::io::Result<()> {
        // A socket's path may be only 107 bytes long.
        let folder = File::open(&self.home)?;
        let mut monitor =
            UnixStream::connect(format!("/proc/self/fd/{}/{MONITOR}", folder.as_raw_fd())).await?;
        monitor.write_all(br#"{"execute": "qmp_capabilities"}"#).await?;
        // A guest that is still booting does not notice.
        loop {
            monitor.write_all(br#"{"execute": "system_powerdown"}"#).await?;
            let mut answers = (&mut monitor).take(1 << 16);
            let mut nowhere = tokio::io::sink();
            if timeout(40 * POLL, tokio::io::copy(&mut answers, &mut nowhere)).await.is_ok() {
                return Ok(());
            }
        }
    }

    /// Ends it, after giving it `patience` to turn itself off.
    async fn end(&self, patience: Duration) -> Result<(), FleetError> {
        if self.pid().is_some() && !patience.is_zero() {
            let _ = timeout(patience, self.press_power_button()).await;
        }
        let deadline = Instant::now() + KILLED;
        while let Some(pid) = self.pid() {
            let is_sent =
                Pid::from_raw(pid as i32).is_some_and(|it| kill_process(it, Signal::KILL).is_ok());
            sleep(POLL).await;
            if self.pid().is_some() && (!is_sent || Instant::now() > deadline) {
                return Err(FleetError::Stuck(pid));
            }
        }
        Ok(files::remove(&self.home.join(REVISION))?)
    }

    fn alone(&self) -> Result<File, FleetError> {
        files::create_folder(&self.home)?;
        Ok(tokio::task::block_in_place(|| files::lock(&self.home.join("provider.lock")))?)
    }
}

#[async_trait]
impl Provider for Qemu {
    async fn start(&self, order: &Order<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let _alone = self.alone()?;
        let is_current =
            self.pid().is_some() && noted(&self.home, REVISION) == Some(order.revision);
        let port = match ports::noted(&self.home).filter(|_| is_current) {
            Some(port) => port,
            None => {
                // An image that is missing must not cost the guest that is running.
                let image = CvmImage::find(&self.cache, order.image)?;
                self.end(SHUTDOWN).await?;
                self.boot(order, image).await?
            }
        };
        Ok(vec![self.address().with_port(port)])
    }

    async fn stop(&self) -> Result<(), FleetError> {
        let _alone = self.home.exists().then(|| self.alone()).transpose()?;
        self.end(SHUTDOWN).await
    }

    async fn delete(&self) -> Result<(), FleetError> {
        let _alone = self.alone()?;
        self.end(HANDOVER).await?;
        Ok(files::remove(&self.home)?)
    }

    async fn fault(&self) -> Option<String> {
        let console = self.home.join(CONSOLE).metadata().ok().filter(|_| self.pid().is_some());
        if console.is_some_and(|it| {
            it.len() == 0 && it.modified().is_ok_and(|at| at.elapsed().is_ok_and(|it| it > MUTE))
        }) {
            return Some(
                "the guest's firmware has not started. Inside another VM, try `umbra provider configure qemu \
                 accelerator=software`; under TDX, another `firmware`"
                    .into(),
            );
        }
        (self.pid().is_none() && self.home.join(REVISION).exists()).then(|| {
            let console = crate::tail::read(&self.home.join(CONSOLE)).unwrap_or_default();
            let said = ["error: ", "Kernel panic - not syncing: "].iter().find_map(|mark| {
                console
                    .lines()
                    .rev()
                    .find_map(|line| Some(line.split_once(mark)?.1.replace(char::is_control, "")))
            });
            format!(
                "the guest has turned itself off: {}",
                said.as_deref().unwrap_or("its console gives no reason")
            )
        })
    }
}

fn failed(doing: &str, cause: impl Into<String>) -> FleetError {
    FleetError::Provider { provider: "qemu", doing: doing.into(), cause: cause.into() }
}
