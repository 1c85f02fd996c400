//! The interface that every provider implements.

use async_trait::async_trait;
use umbra_attest::BOOT_MARK;
use umbra_ledger::act::{CvmRole, Size};
use umbra_ledger::{Cvm, CvmId, Hash, Measurements, Purpose, Team, TeamId, Ticket};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;

use crate::FleetError;
use crate::api::Cause;

/// The port on which a guest's node listens, both before and after it is unlocked.
pub const GUEST_PORT: u16 = 4001;
const GIB: u64 = 1 << 30;

/// Starts and stops one CVM's machine.
///
/// A provider keeps no state, and finds the machine only by its [`MachineName`]. So any call may be
/// interrupted at any point and then repeated, from this device or another.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Creates the machine if it is missing, updates it to the spec's revision while keeping its
    /// disk, and starts it. Returns the node's addresses. The node may not be listening yet.
    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Vec<Multiaddr>, FleetError>;

    /// Turns the machine off, and keeps its disk. A missing machine is no error.
    async fn stop(&self) -> Result<(), FleetError>;

    /// Deletes the machine and every resource that only it uses. A missing machine is no error.
    async fn delete(&self) -> Result<(), FleetError>;

    /// The reason why the machine has stopped, if it has since it was started.
    async fn fault(&self) -> Option<String>;

    /// What somebody must do by hand before the machine can finish its boot, if anything.
    async fn prerequisite(&self, _spec: &MachineSpec<'_>) -> Option<String> {
        None
    }
}

/// The desired state of a CVM's machine.
#[derive(Debug)]
pub struct MachineSpec<'a> {
    /// The CVM's role.
    pub role: CvmRole,
    /// The record that last set the image and the size.
    pub revision: Hash,
    /// The image's id.
    pub image: &'a Name,
    /// The measurements by which the team trusts the image.
    pub measurements: &'a Measurements,
    /// The sandbox's limits.
    pub size: Size,
    /// The boot ticket. Its peer addresses may differ from one start to the next.
    pub ticket: &'a Ticket,
}

/// The minimum resources of a whole machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resources {
    pub(crate) cpus: u32,
    pub(crate) memory_gib: u64,
    pub(crate) disk_gib: u64,
}

impl Resources {
    /// The sandbox's limits plus room for the node, or the role's defaults where there is no limit.
    pub fn of(role: CvmRole, size: Size) -> Self {
        let memory = if role == CvmRole::Dev { 4 } else { 2 };
        let disk = if role == CvmRole::Dev { 40 } else { 20 };
        Self {
            cpus: size.cpus.unwrap_or(2),
            memory_gib: size.memory.map_or(memory, |it| it.div_ceil(GIB) + 1),
            // dm-integrity's authentication tags and the file system also need space.
            disk_gib: size.disk.map_or(disk, |it| it.div_ceil(GIB) * 11 / 10 + 2),
        }
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { cpus, memory_gib, disk_gib } = self;
        write!(f, "{cpus} vCPU, {memory_gib} GiB of memory and a {disk_gib} GiB disk")
    }
}

impl<'a> MachineSpec<'a> {
    /// The spec that the record of `cvm` asks for.
    pub fn of(team: &'a Team, cvm: &'a Cvm, ticket: &'a Ticket) -> Result<Self, FleetError> {
        let Cvm { role, revision, ref image, size, .. } = *cvm;
        let measurements =
            team.trusted(image).ok_or_else(|| FleetError::Untrusted(image.clone()))?;
        Ok(Self { role, revision, image, measurements, size, ticket })
    }

    /// dstack's `app-compose.json` for the machine: the trusted template, with the ids filled in.
    pub(crate) fn compose(&self) -> Result<String, Cause> {
        let Self { image, role, ticket, .. } = self;
        let Measurements::Dstack { compose, .. } = self.measurements else {
            return Err(format!("{image} is not an image for dstack; trust and use one that is"));
        };
        let Some(template) = compose.get(role) else {
            return Err(format!("{image} has no compose file for a {role} CVM; choose another"));
        };
        let Purpose::Boot { cvm, .. } = &ticket.purpose else {
            return Err("the ticket is not a boot ticket".into());
        };
        Ok(template.replace(BOOT_MARK, &format!("{}.{cvm}", ticket.team)))
    }

    pub(crate) fn resources(&self) -> Resources {
        Resources::of(self.role, self.size)
    }
}

/// A machine's name at its provider: `umbra-TEAM-CVM`, with the short form of each id.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct MachineName(String);

impl MachineName {
    /// The name for `cvm`.
    pub fn of(team: &TeamId, cvm: &CvmId) -> Self {
        Self(Self::prefix(team) + &cvm.short())
    }

    pub(crate) fn prefix(team: &TeamId) -> String {
        format!("umbra-{}-", team.short())
    }

    /// Parses `name`, if it is the name of one of the team's machines.
    pub(crate) fn in_team(team: &TeamId, name: &str) -> Option<Self> {
        let cvm = name.strip_prefix(&Self::prefix(team))?;
        (cvm.len() == 12 && cvm.bytes().all(|it| it.is_ascii_hexdigit())).then(|| Self(name.into()))
    }
}

impl std::fmt::Display for MachineName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// A machine that a provider lists. It may be only a remnant, such as a disk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListedMachine {
    /// The machine's name.
    pub name: MachineName,
    /// Whether the machine is on, or is starting.
    pub is_running: bool,
}
