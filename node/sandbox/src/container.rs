//! The handle of a running sandbox: starting it, and running the node's scripts inside it.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;
use umbra_store::{AtPath, files};

use crate::ca::CertificateAuthority;
use crate::disk::DiskWatch;
use crate::exec::Exec;
use crate::failure::{Context, one_line};
use crate::processes::{self, Process};
use crate::runc::Runc;
use crate::spec::Spec;
use crate::staging::Staging;
use crate::{SandboxError, control, launch};

/// The node's address inside the sandbox. `inside/boot.sh` repeats it, and the forwarder's port.
const NODE_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const FORWARDER_PORT: u16 = 15001;
const PROXY_PORT: u16 = 3128;
/// The scripts call programs inside the sandbox, which the agent may have broken.
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_LISTING: u64 = 4 << 20;
/// `boot.sh` gets longer, because it is slow in a VM under software emulation.
const BOOT_TIMEOUT: Duration = Duration::from_secs(90);

/// A running container. It outlives this handle and the node, until [`crate::remove`] is called.
#[derive(Debug)]
pub struct Sandbox {
    runc: Runc,
    pub(crate) spec: Spec,
    /// The container's first process.
    pub(crate) init: Process,
    network_namespace: File,
}

/// The node's sockets inside the sandbox.
pub(crate) struct Sockets {
    pub(crate) dns: UdpSocket,
    pub(crate) forwarder: TcpListener,
    pub(crate) proxy: TcpListener,
}

impl Sandbox {
    /// Starts the sandbox, or takes over the one that an earlier node left running.
    pub async fn start(spec: Spec, ca: &CertificateAuthority) -> Result<Self, SandboxError> {
        Self::start_with(spec, ca, launch::launch).await
    }

    pub(crate) async fn start_with(
        spec: Spec,
        ca: &CertificateAuthority,
        launch: impl FnOnce(&Runc, &Spec) -> Result<Pid, SandboxError> + Send + 'static,
    ) -> Result<Self, SandboxError> {
        let runc = Runc::at(&spec.folder)?;
        // These files say that `boot.sh` has run in the current container, and in any container.
        let booted = spec.folder.join("booted");
        let booted_once = spec.folder.join("booted-once");
        let certificate = ca.pem().to_owned();
        let marker = booted.clone();
        let sandbox = on_own_thread(move || {
            control::write(&spec.folder, "ca.crt", &certificate)?;
            control::write_fixed(&spec.folder)?;
            let pid = match runc.init_pid().filter(|_| marker.exists()) {
                Some(pid) => {
                    // The earlier node may have ended during a snapshot.
                    runc.apply("resume", &spec.container_name());
                    pid
                }
                None => {
                    files::remove(&marker)?;
                    launch(&runc, &spec)?
                }
            };
            let init = Process::open(pid).context("watch the sandbox")?;
            let network_namespace = File::open(processes::path(pid).join("ns/net"))
                .context("find the sandbox's network")?;
            Ok(Self { runc, spec, init, network_namespace })
        })
        .await?;
        if !booted.exists() {
            let hostname = sandbox.spec.hostname.clone();
            match sandbox.script("boot.sh", [hostname]).await.context("set up the sandbox") {
                // The agent has broken the sandbox, but the owner must still reach their files.
                // Going on is safe: without routes, the sandbox has no network.
                Err(error) if booted_once.exists() => tracing::warn!("{error}"),
                set_up => set_up?,
            }
            fs::write(&booted_once, "").at(&booted_once)?;
            fs::write(&booted, "").at(&booted)?;
        }
        Ok(sandbox)
    }

    /// Resolves when the sandbox's first process has exited, which ends all the others.
    pub async fn ended(&self) {
        self.init.exited().await;
    }

    /// Kills the sandbox's processes without waiting. The caller must still call [`crate::remove`].
    pub fn kill(&self) {
        let _ = self.init.kill();
    }

    /// Freezes the sandbox's processes until the result is dropped. A sandbox without cgroups cannot be.
    pub fn pause(&self) -> Option<impl Drop> {
        struct Paused<'a>(&'a Sandbox);
        impl Drop for Paused<'_> {
            fn drop(&mut self) {
                self.0.runc.apply("resume", &self.0.spec.container_name());
            }
        }
        self.runc.apply("pause", &self.spec.container_name()).then(|| Paused(self))
    }

    /// Starts watching the sandbox's disk. This may block while the disk is measured.
    pub fn watch_disk(&self) -> Result<DiskWatch, SandboxError> {
        DiskWatch::new(&self.spec, self.init.pid)
    }

    /// Routes these literal IP addresses to the forwarder; the gateway still checks each
    /// connection. Loopback and IPv6 addresses are skipped: neither can leave the sandbox.
    pub async fn route_literals(
        &self,
        addresses: impl Iterator<Item = IpAddr>,
    ) -> Result<(), SandboxError> {
        let routable =
            addresses.filter(|ip| ip.is_ipv4() && !ip.is_loopback() && !ip.is_unspecified());
        self.script("literals.sh", routable.map(|ip| ip.to_string()))
            .await
            .context("route the sandbox's addresses")
    }

    /// Whether the sandbox reports that a persistent session is running. The agent can forge this.
    pub async fn has_sessions(&self) -> bool {
        self.script("sessions.sh", ["any".into()]).await.is_ok()
    }

    /// The sandbox's own list of its persistent sessions. Each has four NUL-terminated fields:
    /// name, state, start time and command.
    pub async fn sessions(&self) -> Result<String, SandboxError> {
        self.listing(&["/run/umbra/sessions.sh", "list"]).await.context("list the sessions")
    }

    /// The sandbox's own list of its tasks, as `inside/task.sh` describes it.
    pub async fn tasks(&self, with_counts: bool) -> Result<String, SandboxError> {
        let detail = if with_counts { "counts" } else { "states" };
        self.listing(&["/run/umbra/task.sh", "list", detail]).await.context("list the tasks")
    }

    async fn listing(&self, arguments: &[&str]) -> io::Result<String> {
        let mut command = self.exec();
        let mut listing = Vec::new();
        command.args(arguments).stdout(Stdio::piped());
        let read = async {
            let mut child = Exec::spawn(&mut command)?;
            if let Some(output) = child.stdout.take() {
                output.take(MAX_LISTING + 1).read_to_end(&mut listing).await?;
            }
            if listing.len() as u64 > MAX_LISTING {
                Err(io::Error::other("the list is larger than 4 MiB"))
            } else if child.wait().await?.success() {
                Ok(())
            } else {
                Err(io::Error::other("the script failed"))
            }
        };
        timeout(SCRIPT_TIMEOUT, read).await??;
        Ok(String::from_utf8_lossy(&listing).into_owned())
    }

    /// Opens the node's sockets in the sandbox's network namespace.
    pub(crate) async fn listen(&self) -> Result<Sockets, SandboxError> {
        let network = self.network_namespace.try_clone().context("find the sandbox's network")?;
        on_own_thread(move || {
            let bind = || -> io::Result<Sockets> {
                move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
                let dns = UdpSocket::bind((NODE_ADDRESS, 53))?;
                let proxy = TcpListener::bind((NODE_ADDRESS, PROXY_PORT))?;
                let forwarder = TcpListener::bind((NODE_ADDRESS, FORWARDER_PORT))?;
                dns.set_nonblocking(true)?;
                for listener in [&forwarder, &proxy] {
                    listener.set_nonblocking(true)?;
                    rustix::net::listen(listener, 4096)?;
                }
                Ok(Sockets { dns, forwarder, proxy })
            };
            bind().context("listen inside the sandbox")
        })
        .await
    }

    /// A `runc exec` command, to which the caller adds a program to run as the sandbox's root.
    /// Start it with [`Exec::spawn`].
    pub(crate) fn exec(&self) -> tokio::process::Command {
        self.exec_by(self.runc.command(), &[])
    }

    /// Like [`Self::exec`], but the program reads and writes the command's pipes itself. runc would
    /// relay them, which delays each keystroke.
    pub(crate) fn exec_on_own_pipes(&self) -> tokio::process::Command {
        let mut command = self.exec_by(self.runc.command_with_fds_3_and_4(), &["--preserve-fds=2"]);
        command.args(["/bin/sh", "-c", r#"exec "$@" <&3 >&4 3<&- 4>&-"#, "sh"]);
        command
    }

    fn exec_by(&self, runc: std::process::Command, options: &[&str]) -> tokio::process::Command {
        // If the folder cannot be created, runc fails and reports the error.
        let _ = Staging::create();
        let mut command = tokio::process::Command::from(runc);
        // In a sandbox that is paused for a snapshot, the program starts once that is over.
        command.args(["exec", "--ignore-paused"]).args(options);
        command.arg(self.spec.container_name());
        command
    }

    /// Runs a script from `inside/`. The error is the start of the script's standard error.
    pub(crate) async fn script(
        &self,
        name: &str,
        arguments: impl IntoIterator<Item = String>,
    ) -> Result<(), String> {
        let mut command = self.exec();
        command.arg(format!("/run/umbra/{name}")).args(arguments).stderr(Stdio::piped());
        let run = async {
            let mut child = Exec::spawn(&mut command)?;
            let mut message = Vec::new();
            if let Some(stderr) = child.stderr.take() {
                stderr.take(2000).read_to_end(&mut message).await?;
            }
            Ok::<_, io::Error>((child.wait().await?, message))
        };
        let limit = if name == "boot.sh" { BOOT_TIMEOUT } else { SCRIPT_TIMEOUT };
        match timeout(limit, run).await {
            Ok(Ok((status, _))) if status.success() => Ok(()),
            Ok(Ok((_, message))) => Err(one_line(&message)),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err(format!("the script did not finish within {limit:?}")),
        }
    }
}

/// Runs `work` on a new thread. Entering a namespace changes a thread permanently, so a pooled
/// thread cannot be used.
pub(crate) async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, SandboxError> + Send + 'static,
) -> Result<T, SandboxError> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    let run = move || {
        let _entered = runtime.enter();
        let _ = done.send(work());
    };
    std::thread::Builder::new().spawn(run).context("start a thread")?;
    outcome.await.context("start the sandbox")?
}
