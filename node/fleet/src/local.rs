//! The `local` provider: a CVM is a process on this machine, with its own home folder.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};
use umbra_ledger::Ticket;
use umbra_mesh::{Address, Multiaddr};
use umbra_store::{AtPath, NodeFolder, Running, files};

use crate::event::{Event, POLL_INTERVAL};
use crate::home::{REVISION, log_tail, read_value};
use crate::{FleetError, MachineSpec, Provider, ports};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
/// A log above this size is rotated when its node starts.
const MAX_LOG: u64 = 8 << 20;
/// The folder, in a team's folder, that holds terminated CVMs' disks while they are being deleted.
const TRASH: &str = "trash";
/// Has glibc copy up to 1 MiB with vector instructions. Before 2.40 it uses `rep movsb`, which on AMD's
/// processors is slow enough to take a quarter of a node's time in a transfer.
const VECTOR_COPIES: &str = "glibc.cpu.x86_rep_movsb_threshold=0x100000";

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

    pub(crate) fn home(&self) -> &Path {
        &self.home
    }

    pub(crate) fn ticket_file(&self) -> PathBuf {
        self.home.join("ticket")
    }

    pub(crate) fn node_command(program: &Path, cache: &Path) -> Command {
        let mut command = Command::new(program);
        command.args(["node", "run", "--detach"]).env("UMBRA_CACHE", cache);
        if std::env::var_os("GLIBC_TUNABLES").is_none() {
            command.env("GLIBC_TUNABLES", VECTOR_COPIES);
        }
        command
    }

    /// The CVM's node, if it is running.
    pub fn running(&self) -> Option<Running> {
        self.node.running()
    }

    /// The names of the sandbox's running sessions. This works even if the node is not running.
    pub fn sessions(&self) -> Vec<String> {
        umbra_sandbox::running_sessions(&self.node.sandbox())
    }

    /// The id of the image that the sandbox last started on.
    pub fn sandbox_image(&self) -> Option<String> {
        let note = std::fs::read_to_string(self.node.sandbox().join("image")).ok()?;
        Some(note.split_once(' ')?.1.into())
    }

    /// Whether the node has exited without being stopped.
    pub fn has_crashed(&self) -> bool {
        self.node.has_crashed()
    }

    /// The node's process id, if a signal has paused it.
    pub fn paused(&self) -> Option<u32> {
        let pid = self.running()?.pid;
        (state_of(pid) == Some('T')).then_some(pid)
    }

    /// The node's log file.
    pub fn log(&self) -> PathBuf {
        self.home.join("node.log")
    }

    /// Whether the node has ever run.
    pub(crate) fn has_run(&self) -> bool {
        self.node.is_initialized()
    }

    /// Turns this into a provider that runs the `umbra` executable `program`. The node takes a free port at or above that of `address`, or
    /// listens on loopback if there is no address.
    pub fn process(
        self,
        program: &Path,
        cache: &Path,
        address: Option<Address>,
    ) -> impl Provider + use<> {
        Process { local: self, program: program.to_owned(), cache: cache.to_owned(), address }
    }

    /// Runs the node with `command`, unless it is running already, and waits until it listens.
    pub(crate) async fn start(
        &self,
        command: Command,
        ticket: &Ticket,
    ) -> Result<Running, FleetError> {
        let _lock = self.lock()?;
        let listening = || self.running().filter(|running| !running.addresses.is_empty());
        if let Some(running) = listening() {
            return self.paused().map_or(Ok(running), |pid| Err(FleetError::Paused(pid)));
        }
        // The node announces its addresses by replacing a file in its folder.
        let mut announcement = Event::write_in(self.node.path());
        let mut child =
            self.running().is_none().then(|| self.spawn(command, ticket)).transpose()?;
        let pid = child.as_ref().and_then(Child::id);
        let started = async {
            loop {
                match listening().filter(|running| pid.is_none_or(|pid| pid == running.pid)) {
                    Some(running) => return running,
                    None => announcement.wait().await,
                }
            }
        };
        let cause = tokio::select! {
            running = started => return Ok(running),
            Some(status) = async { Some(child.as_mut()?.wait().await) } => {
                self.last_error().unwrap_or(format!("it ended with {}", status.at(&self.home)?))
            }
            () = sleep(START_TIMEOUT) => {
                format!("it is not listening after a minute; see {}", self.log().display())
            }
        };
        Err(FleetError::Start(cause))
    }

    fn last_error(&self) -> Option<String> {
        let log = log_tail(&self.log()).ok()?;
        log.lines().rev().find_map(|line| line.strip_prefix("error: ")).map(Into::into)
    }

    fn lock(&self) -> Result<std::fs::File, FleetError> {
        files::create_folder(self.node.path())?;
        Ok(files::lock(&self.node.path().join("provider.lock"))?)
    }

    fn spawn(&self, mut command: Command, ticket: &Ticket) -> Result<Child, FleetError> {
        let ticket_file = self.ticket_file();
        let log = self.log();
        files::write(&ticket_file, ticket.encode().as_bytes())?;
        if log.metadata().is_ok_and(|log| log.len() > MAX_LOG) {
            std::fs::rename(&log, log.with_extension("log.old")).at(&log)?;
        }
        command.arg("--ticket-file").arg(&ticket_file).env("UMBRA_HOME", &self.home);
        command.env_remove("UMBRA_TOKEN").current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(files::open(&log)?);
        Ok(command.spawn().at(command.as_std().get_program().as_ref())?)
    }

    /// Stops the node and the sandbox, even one that a crashed node left behind. The disk is kept.
    pub async fn stop(&self) -> Result<(), FleetError> {
        self.end_supervisor();
        let _lock = self.lock()?;
        self.end_process().await?;
        umbra_sandbox::remove(&self.node.sandbox())?;
        Ok(self.node.mark_stopped()?)
    }

    /// Stops only the node. A sandbox with sessions keeps running, and the next node takes it over.
    pub async fn end_node(&self) -> Result<(), FleetError> {
        self.end_supervisor();
        let _lock = self.lock()?;
        self.end_process().await?;
        Ok(self.node.mark_stopped()?)
    }

    async fn end_process(&self) -> Result<(), FleetError> {
        for signal in [Signal::TERM, Signal::KILL] {
            // `running` checks the node's file lock, so this id has not been reused.
            let Some(pid) = self.running().and_then(|running| Pid::from_raw(running.pid as i32))
            else {
                break;
            };
            if kill_process(pid, signal) == Err(rustix::io::Errno::PERM) {
                return Err(umbra_sandbox::SandboxError::NotOurs.into());
            }
            let exited = async {
                while self.running().is_some() || is_alive(pid) {
                    Event::exit_of(pid).wait().await;
                }
            };
            let _ = timeout(STOP_TIMEOUT, exited).await;
        }
        self.running().map_or(Ok(()), |running| Err(FleetError::Stuck(running.pid)))
    }

    /// Waits briefly for init to reap exited processes; not every init does. Only a process's
    /// parent is notified of that, so this polls.
    pub async fn await_reaping(pids: &[u32]) {
        let deadline = Instant::now() + Duration::from_secs(2);
        while pids.iter().any(|pid| Path::new(&format!("/proc/{pid}")).exists())
            && Instant::now() < deadline
        {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Finishes deleting the disks of a team's terminated CVMs.
    pub fn empty_trash(team_folder: &Path) -> Result<(), FleetError> {
        Ok(umbra_sandbox::erase(&team_folder.join(TRASH))?)
    }

    /// Stops the CVM, and deletes its sandbox's disk.
    pub async fn erase(&self) -> Result<(), FleetError> {
        self.stop().await?;
        Ok(umbra_sandbox::erase(&self.node.sandbox())?)
    }
}

struct Process {
    local: Local,
    program: PathBuf,
    cache: PathBuf,
    address: Option<Address>,
}

#[async_trait]
impl Provider for Process {
    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError> {
        let Self { local: local @ Local { home, .. }, program, cache, address } = self;
        let is_current = read_value(home, REVISION).map(|revision| spec.revision == revision);
        if is_current == Some(false) {
            local.stop().await?;
        } else if local.running().is_some_and(|node| node.is_outdated()) {
            local.end_node().await?;
        }
        let mut command = Local::node_command(program, cache);
        let mut announced = None;
        if let Some(address) = address {
            let in_use = local.running().and(ports::assigned(home));
            let port = in_use.map_or_else(|| ports::claim(home, address), Ok)?;
            let listen = format!("{}/tcp/{port}", Multiaddr::from(address.interface));
            let public = address.with_port(port);
            command.args(["--listen", &listen, "--announce", &public.to_string()]);
            announced = Some(vec![public]);
        }
        let running = local.start(command, spec.ticket).await?;
        // A host supervises its nodes itself.
        if address.is_none() {
            local.spawn_supervisor(program, cache)?;
        }
        if is_current != Some(true) {
            files::write(&home.join(REVISION), spec.revision.to_string().as_bytes())?;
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
        let log = self.local.log();
        self.local.has_crashed().then(|| format!("it has ended; see {}", log.display()))
    }
}

/// Whether a process exists and is not a zombie.
fn is_alive(pid: Pid) -> bool {
    state_of(pid.as_raw_nonzero()).is_some_and(|state| state != 'Z')
}

/// The letter by which Linux gives a process's state.
fn state_of(pid: impl std::fmt::Display) -> Option<char> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.split_once("\nState:\t")?.1.chars().next()
}
