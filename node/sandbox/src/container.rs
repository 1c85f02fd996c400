//! A running sandbox, and what the node does in it.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use umbra_ledger::act::Size;
use umbra_store::{AtPath, files};

use crate::rootfs::Stage;
use crate::runc::Runc;
use crate::{Authority, Doing, SandboxError, control, one_line};

/// The node's own address inside the sandbox. `inside/boot.sh` has these too.
const NODE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const FORWARDER_PORT: u16 = 15001;
const PROXY_PORT: u16 = 3128;
/// How long a script of ours may take inside, where the agent may have broken what it calls.
const SCRIPT: Duration = Duration::from_secs(20);
const MAX_LISTING: u64 = 4 << 20;
/// Under software emulation, the one that sets the sandbox up can take that long by itself.
const BOOT: Duration = Duration::from_secs(90);

/// What a sandbox is made of.
#[derive(Debug, Clone)]
pub struct Spec {
    /// Where it keeps its disk and its state.
    pub folder: PathBuf,
    /// Names its container and its cgroups. Unique on the machine, and the same at every start.
    pub id: String,
    /// The name that it calls itself.
    pub hostname: String,
    /// The root file system under its disk.
    pub image: PathBuf,
    /// How much of the machine it may use.
    pub size: Size,
    /// Whether the machine is this CVM's alone, so that all of its disk may be used.
    pub is_alone: bool,
}

/// A running container. It outlives this handle, and the node too, until it is [removed](crate::remove).
#[derive(Debug)]
pub struct Sandbox {
    runc: Runc,
    container: String,
    network: File,
    pid: Pid,
    /// The first process's pidfd, which becomes readable like a pipe when the process ends.
    init: pipe::Receiver,
}

/// The node's sockets inside the sandbox.
pub(crate) struct Sockets {
    pub(crate) dns: UdpSocket,
    pub(crate) forwarder: TcpListener,
    pub(crate) proxy: TcpListener,
}

impl Sandbox {
    /// Starts the sandbox, or takes over the one that an earlier node left running.
    pub async fn start(spec: Spec, authority: &Authority) -> Result<Self, SandboxError> {
        let runc = Runc::at(&spec.folder)?;
        let container = format!("umbra-{}", spec.id);
        let booted = spec.folder.join("booted");
        let proven = spec.folder.join("booted-once");
        let ca = authority.pem().to_owned();
        let hostname = spec.hostname.clone();
        let launcher = runc.clone();
        let name = container.clone();
        let marker = booted.clone();
        let pid = on_own_thread(move || {
            control::write(&spec.folder, "ca.crt", &ca)?;
            control::write_fixed(&spec.folder)?;
            match launcher.running().filter(|_| marker.exists()) {
                Some(pid) => Ok(pid),
                None => files::remove(&marker)
                    .map_err(Into::into)
                    .and_then(|()| launcher.launch(&name, &spec)),
            }
        });
        let pid = pid.await?;
        let init = pidfd_open(pid, PidfdFlags::NONBLOCK).doing("watch the sandbox")?;
        let sandbox = Self {
            network: File::open(format!("/proc/{}/ns/net", pid.as_raw_nonzero()))
                .doing("find the sandbox's network")?,
            init: pipe::Receiver::from_owned_fd_unchecked(init).doing("watch the sandbox")?,
            runc,
            container,
            pid,
        };
        if !booted.exists() {
            match sandbox.script("boot.sh", [hostname]).await.doing("set up the sandbox") {
                // The owner must still get at their files. With no route, the sandbox is closed.
                Err(error) if proven.exists() => tracing::warn!("{error}"),
                set_up => set_up?,
            }
            fs::write(&proven, "").at(&proven)?;
            fs::write(&booted, "").at(&booted)?;
        }
        Ok(sandbox)
    }

    /// Resolves when the sandbox's first process has ended, and with it all the others.
    pub async fn ended(&self) {
        let _ = self.init.readable().await;
    }

    /// Kills its processes without waiting for anything. It must still be [removed](crate::remove).
    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.init, Signal::KILL);
    }

    /// Lets the sandbox dial these addresses, which no DNS answer leads to. The gateway still
    /// judges each connection. Loopback stays the sandbox's own, and it has no IPv6 route.
    pub async fn route_literals(
        &self,
        addresses: impl Iterator<Item = IpAddr>,
    ) -> Result<(), SandboxError> {
        let routable =
            addresses.filter(|ip| ip.is_ipv4() && !ip.is_loopback() && !ip.is_unspecified());
        self.script("literals.sh", routable.map(|ip| ip.to_string()))
            .await
            .doing("route the sandbox's addresses")
    }

    /// Whether a lasting session is running, by the sandbox's own word.
    pub async fn has_sessions(&self) -> bool {
        self.script("sessions.sh", ["any".into()]).await.is_ok()
    }

    /// What the sandbox says of its lasting sessions: four fields for each, each ended by a NUL.
    pub async fn sessions(&self) -> Result<String, SandboxError> {
        let mut command = self.exec();
        let mut listing = Vec::new();
        command.args(["/run/umbra/sessions.sh", "list"]).stdout(Stdio::piped());
        let read = async {
            let mut child = command.spawn()?;
            if let Some(output) = child.stdout.take() {
                output.take(MAX_LISTING + 1).read_to_end(&mut listing).await?;
            }
            match listing.len() as u64 {
                ..=MAX_LISTING if child.wait().await?.success() => Ok(()),
                ..=MAX_LISTING => Err(std::io::Error::other("the script failed")),
                _ => Err(std::io::Error::other("the list is larger than 4 MiB")),
            }
        };
        let doing = "list the sessions";
        tokio::time::timeout(SCRIPT, read).await.doing(doing)?.doing(doing)?;
        Ok(String::from_utf8_lossy(&listing).into_owned())
    }

    pub(crate) async fn listen(&self) -> Result<Sockets, SandboxError> {
        let network = self.network.try_clone().doing("find the sandbox's network")?;
        on_own_thread(move || {
            let bind = || -> std::io::Result<Sockets> {
                move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
                let dns = UdpSocket::bind((NODE, 53))?;
                let proxy = TcpListener::bind((NODE, PROXY_PORT))?;
                let forwarder = TcpListener::bind((NODE, FORWARDER_PORT))?;
                dns.set_nonblocking(true)?;
                for listener in [&forwarder, &proxy] {
                    listener.set_nonblocking(true)?;
                    rustix::net::listen(listener, 4096)?;
                }
                Ok(Sockets { dns, forwarder, proxy })
            };
            bind().doing("listen inside the sandbox")
        })
        .await
    }

    /// A command that runs as the sandbox's root.
    pub(crate) fn exec(&self) -> tokio::process::Command {
        // If this fails, runc says so.
        let _ = Stage::make();
        let mut command = tokio::process::Command::from(self.runc.command());
        command.args(["exec", &self.container]).kill_on_drop(true);
        command
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.runc.folder
    }

    /// The machine's id of its first process.
    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    pub(crate) fn write_control(&self, name: &str, text: &str) -> Result<(), SandboxError> {
        control::write(&self.runc.folder, name, text)
    }

    pub(crate) async fn script(
        &self,
        name: &str,
        arguments: impl IntoIterator<Item = String>,
    ) -> Result<(), String> {
        let mut command = self.exec();
        command.arg(format!("/run/umbra/{name}")).args(arguments).stderr(Stdio::piped());
        let run = async {
            let mut child = command.spawn()?;
            let mut said = Vec::new();
            if let Some(stderr) = child.stderr.take() {
                stderr.take(2000).read_to_end(&mut said).await?;
            }
            Ok::<_, std::io::Error>((child.wait().await?, said))
        };
        let limit = if name == "boot.sh" { BOOT } else { SCRIPT };
        match tokio::time::timeout(limit, run).await {
            Ok(Ok((status, _))) if status.success() => Ok(()),
            Ok(Ok((_, said))) => Err(one_line(&said)),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err(format!("it did not finish within {limit:?}")),
        }
    }
}

/// Runs work that enters a namespace on a thread that nothing else will ever use.
async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, SandboxError> + Send + 'static,
) -> Result<T, SandboxError> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || done.send(work()).is_ok()).doing("start a thread")?;
    outcome.await.doing("start the sandbox")?
}
