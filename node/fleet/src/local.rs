//! The `local` provider: a CVM is a process on this machine, with a home of its own.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::time::{Instant, sleep};
use umbra_ledger::Ticket;
use umbra_mesh::Address;
use umbra_mesh::Multiaddr;
use umbra_store::{AtPath, NodeFolder, Running, files};

use crate::{FleetError, Order, Provider, REVISION, noted, ports};

const POLL: Duration = Duration::from_millis(5);
const START: Duration = Duration::from_secs(60);
const STOP: Duration = Duration::from_secs(15);
/// A log that is larger than this when its node starts is set aside.
const MAX_LOG: u64 = 8 << 20;

/// In a team's folder, where the disks of terminated CVMs are while they are being deleted.
const TRASH: &str = "trash";

/// One local CVM.
#[derive(Debug, Clone)]
pub struct Local {
    home: PathBuf,
    node: NodeFolder,
}

impl Local {
    /// The CVM whose home is `home`.
    pub fn at(home: PathBuf) -> Self {
        Self { node: NodeFolder::in_home(&home), home }
    }

    /// Its node, if that is running.
    pub fn running(&self) -> Option<Running> {
        self.node.running()
    }

    /// The names of the sessions that are running in its sandbox, even if its node is not.
    pub fn sessions(&self) -> Vec<String> {
        umbra_sandbox::running_sessions(&self.node.sandbox())
    }

    /// Whether its node has ended without being stopped.
    pub fn has_crashed(&self) -> bool {
        self.node.has_crashed()
    }

    /// The file to which its node logs.
    pub fn log(&self) -> PathBuf {
        self.home.join("node.log")
    }

    /// Whether its node has ever run.
    pub(crate) fn has_run(&self) -> bool {
        self.node.is_a_nodes()
    }

    /// As a provider. Its node takes a port from that of `address`, or without one listens on loopback.
    pub fn process(self, cache: &Path, address: Option<Address>) -> impl Provider + use<> {
        Process { local: self, cache: cache.to_owned(), address }
    }

    /// Starts its node with these options of `node run`, unless it is running, and waits until it listens.
    async fn start(
        &self,
        ticket: &Ticket,
        cache: &Path,
        options: &[String],
    ) -> Result<Running, FleetError> {
        let _alone = self.lock()?;
        let mut child = match self.running() {
            Some(_) => None,
            None => Some(self.spawn(ticket, cache, options)?),
        };
        let deadline = Instant::now() + START;
        while Instant::now() < deadline {
            if let Some(status) = child.as_mut().and_then(|child| child.try_wait().transpose()) {
                let status = status.at(&self.home)?;
                return Err(FleetError::Start(
                    self.last_error().unwrap_or(format!("it ended with {status}")),
                ));
            }
            let is_ours = |running: &Running| {
                child.as_ref().is_none_or(|child| child.id() == Some(running.pid))
            };
            match self.running().filter(|running| is_ours(running) && !running.addresses.is_empty())
            {
                Some(running) => return Ok(running),
                None => sleep(POLL).await,
            }
        }
        Err(FleetError::Start(format!(
            "it is not listening after a minute; see {}",
            self.log().display()
        )))
    }

    fn last_error(&self) -> Option<String> {
        let log = crate::tail::read(&self.log()).ok()?;
        log.lines().rev().find_map(|line| line.strip_prefix("error: ")).map(Into::into)
    }

    fn lock(&self) -> Result<std::fs::File, FleetError> {
        files::create_folder(self.node.path())?;
        Ok(files::lock(&self.node.path().join("provider.lock"))?)
    }

    fn spawn(
        &self,
        ticket: &Ticket,
        cache: &Path,
        options: &[String],
    ) -> Result<tokio::process::Child, FleetError> {
        let ticket_file = self.home.join("ticket");
        let log = self.log();
        files::write(&ticket_file, ticket.encode().as_bytes())?;
        if log.metadata().is_ok_and(|log| log.len() > MAX_LOG) {
            std::fs::rename(&log, log.with_extension("log.old")).at(&log)?;
        }
        let program = std::env::current_exe().at(Path::new("umbra"))?;
        let mut command = Command::new(&program);
        command
            .args(["node", "run", "--detach", "--ticket-file"])
            .arg(&ticket_file)
            .args(options)
            .env("UMBRA_HOME", &self.home)
            .env("UMBRA_CACHE", cache)
            .env_remove("UMBRA_TOKEN")
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(files::open(&log)?);
        Ok(command.spawn().at(&program)?)
    }

    /// Ends its node and its sandbox, also one that a crashed node left behind. Its disk stays.
    pub async fn stop(&self) -> Result<(), FleetError> {
        let _alone = self.lock()?;
        self.end_process().await?;
        umbra_sandbox::remove(&self.node.sandbox())?;
        Ok(self.node.note_stopped()?)
    }

    /// Ends its node alone. A sandbox with sessions goes on, for the next node to take over.
    pub async fn end_node(&self) -> Result<(), FleetError> {
        let _alone = self.lock()?;
        self.end_process().await?;
        Ok(self.node.note_stopped()?)
    }

    async fn end_process(&self) -> Result<(), FleetError> {
        for signal in [Signal::TERM, Signal::KILL] {
            // The lock shows that the process is still the node, and not a later one with its id.
            let Some(pid) = self.running().and_then(|running| Pid::from_raw(running.pid as i32))
            else {
                break;
            };
            let deadline = Instant::now() + STOP;
            if kill_process(pid, signal) == Err(rustix::io::Errno::PERM) {
                return Err(umbra_sandbox::SandboxError::NotOurs.into());
            }
            while (self.running().is_some() || is_alive(pid)) && Instant::now() < deadline {
                sleep(POLL).await;
            }
        }
        self.running().map_or(Ok(()), |running| Err(FleetError::Stuck(running.pid)))
    }

    /// Gives the system a moment to take ended processes off its list. Not every init does so.
    pub async fn await_reaping(pids: &[u32]) {
        let deadline = Instant::now() + Duration::from_secs(2);
        while pids.iter().any(|pid| Path::new(&format!("/proc/{pid}")).exists())
            && Instant::now() < deadline
        {
            sleep(POLL).await;
        }
    }

    /// Finishes deleting the disks of a team's terminated CVMs.
    pub fn empty_trash(team_folder: &Path) -> Result<(), FleetError> {
        Ok(umbra_sandbox::erase(&team_folder.join(TRASH))?)
    }

    /// Stops it, and deletes its sandbox's disk.
    pub async fn erase(&self) -> Result<(), FleetError> {
        self.stop().await?;
        Ok(umbra_sandbox::erase(&self.node.sandbox())?)
    }
}

struct Process {
    local: Local,
    cache: PathBuf,
    address: Option<Address>,
}

#[async_trait]
impl Provider for Process {
    async fn start(&self, order: &Order<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let Self { local: local @ Local { home, .. }, cache, address } = self;
        let is_current = noted(home, REVISION).map(|revision| order.revision == revision);
        if is_current == Some(false) {
            local.stop().await?;
        } else if local.running().is_some_and(|node| node.is_outdated()) {
            local.end_node().await?;
        }
        let mut options = Vec::new();
        let mut announced = None;
        if let Some(address) = address {
            let port = local
                .running()
                .and(ports::noted(home))
                .map_or_else(|| ports::claim(home, address), Ok)?;
            let listen = format!("{}/tcp/{port}", Multiaddr::from(address.interface));
            let public = address.with_port(port);
            options = vec!["--listen".into(), listen, "--announce".into(), public.to_string()];
            announced = Some(vec![public]);
        }
        let running = local.start(order.ticket, cache, &options).await?;
        if is_current != Some(true) {
            files::write(&home.join(REVISION), order.revision.to_string().as_bytes())?;
        }
        Ok(announced
            .unwrap_or_else(|| running.addresses.iter().filter_map(|it| it.parse().ok()).collect()))
    }

    async fn stop(&self) -> Result<(), FleetError> {
        self.local.stop().await
    }

    async fn delete(&self) -> Result<(), FleetError> {
        let Local { home, node } = &self.local;
        self.local.stop().await?;
        let team_folder = home.ancestors().nth(2).unwrap_or(home);
        umbra_sandbox::discard(&node.sandbox(), &team_folder.join(TRASH))?;
        Ok(files::remove(home)?)
    }

    async fn fault(&self) -> Option<String> {
        self.local
            .has_crashed()
            .then(|| format!("it has ended; see {}", self.local.log().display()))
    }
}

/// Whether a process is still running, and not only waiting for its parent to notice its end.
fn is_alive(pid: Pid) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero()));
    status.is_ok_and(|status| !status.contains("\nState:\tZ"))
}
