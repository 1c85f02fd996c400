//! The one interface to whatever starts a CVM.

use async_trait::async_trait;
use umbra_ledger::act::{CvmRole, Size};
use umbra_ledger::{Cvm, CvmId, Hash, Measurements, Team, TeamId, Ticket};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;

use crate::FleetError;

/// The port on which a guest's node listens, locked or not.
pub const GUEST_PORT: u16 = 4001;
const GIB: u64 = 1 << 30;

/// What starts and stops one CVM's machine.
///
/// The machine is found by its [`MachineName`] and by nothing that was remembered, so any call may be
/// interrupted at any point and then made again, from this device or another.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Makes the machine if it is missing, moves it to the order's revision with its disk kept, and
    /// starts it. Gives the addresses at which its node will listen, which it may not do yet.
    async fn start(&self, order: &Order<'_>) -> Result<Vec<Multiaddr>, FleetError>;

    /// Turns it off, and keeps its disk. It need not exist.
    async fn stop(&self) -> Result<(), FleetError>;

    /// Deletes it and all that was made for it alone. It need not exist.
    async fn delete(&self) -> Result<(), FleetError>;

    /// Why it is not running, if it has ended since it was started.
    async fn fault(&self) -> Option<String>;
}

/// What a machine is to be.
#[derive(Debug)]
pub struct Order<'a> {
    /// Its role.
    pub role: CvmRole,
    /// The record that gave the image and the size.
    pub revision: Hash,
    /// The image's id.
    pub image: &'a Name,
    /// What the team trusts that image by.
    pub measurements: &'a Measurements,
    /// What its sandbox may use.
    pub size: Size,
    /// Its boot ticket, whose addresses may differ from one start to the next.
    pub ticket: &'a Ticket,
}

/// The least that a whole machine must have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) cpus: u32,
    pub(crate) memory_gib: u64,
    pub(crate) disk_gib: u64,
}

impl<'a> Order<'a> {
    /// What the record of `cvm` asks for.
    pub fn of(team: &'a Team, cvm: &'a Cvm, ticket: &'a Ticket) -> Result<Self, FleetError> {
        let Cvm { role, revision, ref image, size, .. } = *cvm;
        let measurements =
            team.trusted(image).ok_or_else(|| FleetError::Untrusted(image.clone()))?;
        Ok(Self { role, revision, image, measurements, size, ticket })
    }
    /// The size, or the default, with room for the node beside the sandbox.
    pub(crate) fn shape(&self) -> Shape {
        let (memory, disk) = if self.role == CvmRole::Dev { (4, 40) } else { (2, 20) };
        Shape {
            cpus: self.size.cpus.unwrap_or(2),
            memory_gib: self.size.memory.map_or(memory, |it| it.div_ceil(GIB) + 1),
            // Authentication tags and the file system take some of a disk too.
            disk_gib: self.size.disk.map_or(disk, |it| it.div_ceil(GIB) * 11 / 10 + 2),
        }
    }
}

/// What a CVM's machine is called at a provider: `umbra-`, and the starts of the team's id and the CVM's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct MachineName(String);

impl MachineName {
    /// The name for `cvm`.
    pub fn of(team: &TeamId, cvm: &CvmId) -> Self {
        Self(format!("umbra-{}-{}", team.short(), cvm.short()))
    }

    /// `name`, if it is that of one of the team's machines.
    pub(crate) fn in_team(team: &TeamId, name: &str) -> Option<Self> {
        let cvm = name.strip_prefix(&format!("umbra-{}-", team.short()))?;
        (cvm.len() == 12 && cvm.bytes().all(|it| it.is_ascii_hexdigit())).then(|| Self(name.into()))
    }
}

impl std::fmt::Display for MachineName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// A machine that a provider has, or what is left of one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    /// Its name.
    pub name: MachineName,
    /// Whether it is on, or about to be.
    pub is_running: bool,
}
