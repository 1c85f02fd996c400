//! Running commands in a sandbox, and copying files to and from it.
//!
//! Everything goes through OpenSSH. Its proxy command is `umbra ssh-proxy`, which calls
//! [`Sandbox::proxy`] to carry the SSH connection over an attested stream to the sandbox's node.

mod agent_settings;
mod connection;
mod copy;
mod devcontainer;
mod personal;
mod sessions;
mod ssh;

use std::ffi::{OsStr, OsString};
use std::process::{Command, Stdio};
use std::time::Duration;

pub use devcontainer::Devcontainer;
use rustix::process::{Pid, test_kill_process};
pub(crate) use sessions::list_sessions;
pub use sessions::{Session, running_sessions, try_running_sessions};
pub use ssh::{SSH_OPTIONS, from_home, proxy_command};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{Instant, sleep, timeout};
use umbra_ledger::Cvm;
use umbra_mesh::{Link, MeshError, Stream};

use crate::cvm::back_off;
use crate::{Client, Config, Error, Event, Result};

const TIMEOUT: Duration = Duration::from_secs(15);
/// How long a node may be silent before the proxy says so. After 30 s, ssh would end without a word.
const SILENCE: Duration = Duration::from_secs(24);
const PROBE_INTERVAL: Duration = Duration::from_secs(4);
/// The variable that names the process on whose behalf a proxy runs.
const CLIENT_PID: &str = "UMBRA_CLIENT_PID";
/// Each read or write of a standard stream is handed to another thread, so the buffers are large.
const PROXY_BUFFER: usize = 64 << 10;
/// How long ssh gets to close its proxy after the sandbox has closed the stream.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The sandbox of a dev CVM.
#[derive(Clone)]
pub struct Sandbox {
    client: Client,
    cvm: Cvm,
    /// The folder in which commands start. The default is the sandbox's home.
    pub workspace: Option<OsString>,
    /// Variables for its commands, each as `NAME=VALUE`.
    pub environment: Vec<OsString>,
    /// Whether commands run in the rescue container, which has the sandbox's files at `/sandbox`.
    pub is_rescue: bool,
}

impl Sandbox {
    /// The sandbox of `cvm`. Nothing is checked until it is used.
    pub fn new(client: &Client, cvm: Cvm) -> Self {
        Self {
            client: client.clone(),
            cvm,
            workspace: None,
            environment: Vec::new(),
            is_rescue: false,
        }
    }

    /// The sandbox of the dev CVM called `name`, or of the member's default one. It must be running.
    pub async fn find(config: &Config, name: Option<&str>) -> Result<Self> {
        // The proxy syncs with the CVM's own node, so a sync here is needed only if the replica is behind.
        let mut client = Client::open(config).await?;
        if !client.dev_cvm(name).is_ok_and(|cvm| cvm.should_be_reachable(client.now())) {
            client = Client::connect(config).await?;
        }
        let cvm = client.dev_cvm(name)?;
        let is_down = client.device.is_local_and_down(&cvm) && !client.device.is_supervised(&cvm);
        if !cvm.should_run() || cvm.has_expired(client.now()) || is_down {
            return Err(Error::NotRunning(client.cvm_name(&cvm)));
        }
        Ok(Self::new(&client, cvm))
    }

    /// The client through which it is reached.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Its CVM, as the replica has it now.
    pub fn cvm(&self) -> Cvm {
        self.client.team().cvms.get(&self.cvm.id).unwrap_or(&self.cvm).clone()
    }

    /// An `ssh` command with these options that runs `arguments` exactly, or a login shell if there are none.
    pub fn ssh(&self, options: &[&str], arguments: &[impl AsRef<OsStr>]) -> Result<Command> {
        Ok(ssh::Route::to(self)?.ssh(options, self.workspace.as_deref(), arguments))
    }

    /// An `ssh` command that runs `arguments` without a terminal. When the connection ends, the
    /// program gets SIGHUP as it would with a terminal, so an agent cannot go on unseen after Ctrl-C.
    pub fn command(&self, arguments: &[impl AsRef<OsStr>]) -> Result<Command> {
        let wrapper = r#"exec setpriv --pdeathsig HUP catatonit -g -- bash -c "$@" bash"#;
        let wrapper = wrapper.split(' ').map(OsStr::new).filter(|_| !arguments.is_empty());
        self.ssh(&["-T"], &Vec::from_iter(wrapper.chain(arguments.iter().map(AsRef::as_ref))))
    }

    /// Runs a command whose output is of no interest. The error has the start of what it printed.
    pub(crate) async fn run(&self, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
        let mut ssh = tokio::process::Command::from(self.ssh(&["-Tn"], arguments)?);
        ssh.stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
        let run = async {
            let mut child = ssh.spawn()?;
            let mut errors = Vec::new();
            if let Some(stderr) = child.stderr.take() {
                stderr.take(connection::MAX_ERROR).read_to_end(&mut errors).await?;
            }
            Ok((child.wait().await?, errors))
        };
        match run.await.map_err(|error| Error::Io("run ssh", error))? {
            (status, _) if status.success() => Ok(()),
            (_, errors) => Err(connection::failure(&errors, &self.cvm.name)),
        }
    }

    /// Checks that the sandbox still runs commands, with sudo and a network. The error says what fails.
    pub async fn check_usable(&self) -> Result<()> {
        let checks = "sudo -n true || { echo sudo does not work >&2; exit 1; }
            ip route get 198.18.0.2 >/dev/null 2>&1 && getent hosts umbra.internal >/dev/null || { echo it has no network >&2; exit 1; }
            git --version >/dev/null && git config --list >/dev/null
            echo umbra-is-usable >&2; exit 3";
        // A `.bashrc` with `exit` in it looks like a success, so the checks end with a failure.
        match timeout(TIMEOUT, self.run(&["bash", "-ec", checks])).await {
            Ok(Err(Error::Ssh(said))) if said.ends_with("umbra-is-usable") => Ok(()),
            Ok(Err(error)) => Err(error),
            Ok(Ok(())) => Err(connection::failure(b"", &self.cvm.name)),
            Err(_) => Err(Error::Ssh(format!(
                "the shell in {} does not start within 15 s",
                self.cvm.name
            ))),
        }
    }

    /// The sandbox's persistent sessions.
    pub async fn sessions(&self) -> Result<Vec<Session>> {
        Ok(list_sessions(&self.client.device.connect(&self.cvm, TIMEOUT).await?.link).await?)
    }

    /// Checks that this member can enter the sandbox now.
    pub async fn check_access(&self) -> Result<()> {
        self.enter().await.map(drop)
    }

    /// After a lost connection, waits until the sandbox can be entered again. It gives up only if the
    /// member is refused or the CVM is stopped.
    pub async fn wait_until_reachable(&self) -> Result<()> {
        let mut pause = Duration::from_millis(250);
        loop {
            sleep(pause).await;
            match self.enter().await {
                Ok(_) => return Ok(()),
                Err(error) if error.kind() == crate::ErrorKind::Refused => return Err(error),
                Err(_) if !self.cvm().should_run() => return Err(Error::Stopped(self.cvm().name)),
                Err(_) => pause = (2 * pause).min(Duration::from_secs(4)),
            }
        }
    }

    /// Carries an SSH connection between ssh, which is `input` and `output`, and a new sshd in the sandbox.
    pub async fn proxy(
        &self,
        input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
    ) -> Result<()> {
        let entered = timeout(SILENCE, self.enter()).await;
        let (link, stream) = entered.map_err(|_| Error::Silent(self.cvm().name))??;
        let (from_sandbox, mut to_sandbox) = tokio::io::split(stream);
        let mut from_sandbox = BufReader::with_capacity(PROXY_BUFFER, from_sandbox);
        let mut input = BufReader::with_capacity(PROXY_BUFFER, input);
        tokio::select! {
            _ = tokio::io::copy_buf(&mut input, &mut to_sandbox) => {
                let _ = to_sandbox.shutdown().await;
                return Ok(());
            }
            _ = tokio::io::copy_buf(&mut from_sandbox, &mut output) => {}
            error = self.client.device.guard(&link) => return Err(Error::SessionClosed(error)),
            () = client_is_killed() => return Ok(()),
            () = falls_silent(&link) => return Err(Error::Silent(self.cvm().name)),
        }
        output.flush().await.map_err(|error| Error::Io("write to ssh", error))?;
        // If the session ended normally, ssh now closes our input. Otherwise the sandbox has hung up.
        let closed =
            timeout(CLOSE_TIMEOUT, tokio::io::copy_buf(&mut input, &mut tokio::io::sink())).await;
        closed.map(drop).map_err(|_| Error::HungUp(self.cvm().name))
    }

    async fn enter(&self) -> Result<(Link, Stream)> {
        let device = &self.client.device;
        let connect = async || device.connect(&self.cvm(), TIMEOUT).await;
        let enter = async {
            let connected = match connect().await {
                // The host may have restarted the CVM, which then waits for its disk key.
                Err(MeshError::Unreachable(_))
                    if device.is_supervised(&self.cvm) || self.unlock().await =>
                {
                    // The node takes a moment to start after a crash, or on the unlocked disk.
                    let started = Instant::now();
                    loop {
                        match connect().await {
                            Err(error) if !error.is_refusal() && started.elapsed() < TIMEOUT => {
                                back_off(started).await
                            }
                            connected => break connected,
                        }
                    }
                }
                // The CVM may have moved since this device last synced.
                Err(MeshError::Unreachable(_)) if device.connect_any(TIMEOUT).await.is_ok() => {
                    connect().await
                }
                connected => connected,
            };
            let link = connected?.link;
            // A node of version 1 refuses this, and its sessions work all the same.
            let _ = link.personalize(personal::variables()).await;
            let stream =
                if self.is_rescue { link.open_rescue().await } else { link.open_ssh().await };
            stream.map(|stream| (link, stream))
        };
        enter.await.map_err(|error| Error::Enter(self.cvm().name, error))
    }

    async fn unlock(&self) -> bool {
        let device = &self.client.device;
        let addresses = device.addresses(&self.cvm());
        if !device.is_locked(&self.cvm()).await {
            return false;
        }
        // Sync first: the team may have withdrawn its trust in the CVM since this device last did.
        let _ = device.connect_any(TIMEOUT).await;
        let cvm = &self.cvm();
        let unlocked = device.unlock(cvm, &addresses).await;
        unlocked
            .inspect_err(|error| self.client.report(Event::StillLocked { cvm, error }))
            .unwrap_or(false)
    }
}

/// Resolves once the node has stopped answering, although its connection is still open.
async fn falls_silent(link: &Link) {
    loop {
        sleep(PROBE_INTERVAL).await;
        if timeout(SILENCE - PROBE_INTERVAL, link.health()).await.is_err() {
            return;
        }
    }
}

/// Resolves once the process in [`CLIENT_PID`] has gone. Its ssh would go on, and keep a `run` alive.
async fn client_is_killed() {
    let pid = std::env::var(CLIENT_PID).ok().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
    while pid.is_none_or(|pid| test_kill_process(pid).is_ok()) {
        sleep(PROBE_INTERVAL).await;
    }
}
