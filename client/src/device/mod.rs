//! The lower layer of the client: a device's key and replica in one team, and its connections to nodes.

mod connect;
mod home;
mod join;
mod refill;
mod secrets;

use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use connect::Connection;
pub use home::Home;
pub(crate) use join::FIRST_SYNC_TIMEOUT;
use umbra_fleet::Local;
use umbra_ledger::act::{CvmRole, Role, SetRecoveryKey, consent};
use umbra_ledger::{
    Act, Cvm, CvmId, Hash, Member, PublicKey, Purpose, SigningKey, Team, TeamId, Ticket, Time,
};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;
use umbra_store::{Clock, Replica, StoreError, files};

use crate::{Error, Result};

const CVMS: &str = "cvms";
const BOOT_KEY: &str = "boot.key";
const SYNCED: &str = "synced";
/// How many nodes' addresses a ticket holds.
const TICKET_NODES: usize = 8;

/// A signing key, and the replica of the team in which it signs.
#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) key: SigningKey,
    pub(crate) replica: Arc<Replica>,
    pub(crate) folder: PathBuf,
    /// Addresses of nodes, to try besides those in the ledger.
    pub(crate) seeds: Vec<Multiaddr>,
}

impl Device {
    fn open(
        folder: PathBuf,
        team: TeamId,
        key: SigningKey,
        clock: Clock,
    ) -> Result<Self, StoreError> {
        files::create_folder(&folder)?;
        let replica = Arc::new(Replica::open(&folder, team, clock)?);
        replica.set_device(key.public());
        Ok(Self { key, replica, folder, seeds: Vec::new() })
    }

    pub(crate) fn team(&self) -> Arc<Team> {
        self.replica.team().expect("a device is handed out only once its replica has a team")
    }

    pub(crate) fn member(&self) -> Result<Member> {
        self.team().member_with(&self.key.public()).cloned().ok_or(Error::NotAMember)
    }

    pub(crate) fn last_synced(&self) -> Option<Time> {
        std::fs::read_to_string(self.folder.join(SYNCED)).ok()?.parse().ok()
    }

    fn record_sync_time(&self) {
        // The time is only shown in a warning, so it is not worth an fsync or an error.
        let path = self.folder.join(SYNCED);
        let _ = files::open(&path).map(|_| std::fs::write(path, self.replica.now().to_string()));
    }

    /// A ticket for `key`. It holds some nodes' addresses, and this replica's side of any dispute.
    pub(crate) fn ticket(&self, purpose: Purpose, key: SigningKey) -> Ticket {
        let team = self.team();
        let peers = self.some_addresses(
            &team,
            |cvm| !matches!(purpose, Purpose::Boot { cvm: own, .. } if own == cvm.id),
        );
        Ticket { team: team.id, purpose, key, peers, side: dispute_side(&team) }
    }

    /// The addresses of a few nodes, running gateways first.
    pub(crate) fn some_addresses(
        &self,
        team: &Team,
        is_wanted: impl Fn(&Cvm) -> bool,
    ) -> Vec<String> {
        let mut nodes: Vec<&Cvm> =
            team.live_cvms().filter(|cvm| cvm.node().is_some() && is_wanted(cvm)).collect();
        nodes.sort_by_key(|cvm| (!cvm.should_run(), std::cmp::Reverse(cvm.role)));
        let addresses =
            nodes.into_iter().take(TICKET_NODES).flat_map(|cvm| self.listed_addresses(cvm));
        addresses.map(|it| it.to_string()).collect()
    }

    /// The ticket with which a node boots as `cvm`.
    pub(crate) fn boot_ticket(
        &self,
        cvm: CvmId,
        role: CvmRole,
        image: Name,
        key: SigningKey,
    ) -> Ticket {
        self.ticket(Purpose::boot(&self.team(), cvm, role, image), key)
    }

    /// Creates the home of a local CVM, and returns it with the key of its boot ticket. This happens
    /// before the launch is signed, so that every signed CVM can be started.
    pub(crate) fn create_local_home(&self) -> Result<(PathBuf, PublicKey), StoreError> {
        let cvms = self.folder.join(CVMS);
        let draft = cvms.join(format!("new-{}", SigningKey::generate().public().short()));
        files::create_folder(&draft)?;
        let key = SigningKey::from_seed(&*files::seed(&draft.join(BOOT_KEY))?).public();
        let home = cvms.join(key.short());
        umbra_store::AtPath::at(std::fs::rename(&draft, &home), &home)?;
        Ok((home, key))
    }

    /// The home of `cvm`, if it is one of this home's local CVMs.
    pub(crate) fn local_home(&self, cvm: &Cvm) -> Option<PathBuf> {
        Some(self.folder.join(CVMS).join(cvm.ticket.short()))
            .filter(|home| home.join(BOOT_KEY).exists())
    }

    /// Whether `cvm` is one of this home's, and its node is not running.
    pub(crate) fn is_local_and_down(&self, cvm: &Cvm) -> bool {
        self.local_home(cvm).is_some_and(|home| Local::at(home).running().is_none())
    }

    /// Whether `cvm` is one of this home's, and a supervisor would bring its node back from a crash.
    pub(crate) fn is_supervised(&self, cvm: &Cvm) -> bool {
        self.local_home(cvm).is_some_and(|home| Local::at(home).supervisor().is_some())
    }

    /// The key of the boot ticket of `cvm`, if the CVM is local or this device holds its disk key.
    pub(crate) fn boot_key(&self, cvm: &Cvm) -> Result<Option<SigningKey>, StoreError> {
        Ok(match self.local_home(cvm) {
            Some(home) => Some(SigningKey::from_seed(&*files::seed(&home.join(BOOT_KEY))?)),
            None => cvm.disk_key(&self.replica.id(), &self.key).map(|key| key.boot_key()),
        })
    }

    /// The file to which founding the team wrote its first recovery key.
    pub(crate) fn recovery_key_path(&self) -> PathBuf {
        self.folder.join("recovery-key.txt")
    }

    /// The act that registers `key` as a recovery key.
    pub(crate) fn recovery_key_act(&self, key: &SigningKey, is_for_safe: bool) -> Act {
        let proof = consent(key, &self.replica.id(), &self.key.public());
        SetRecoveryKey { key: key.public(), proof, is_for_safe }.into()
    }

    /// Deletes the first recovery key once the team has two admins, so that a stolen laptop does not
    /// come with one. A team from version 1 has no other key, so there it stays until it is replaced.
    fn discard_founding_key(&self) -> Result<(), StoreError> {
        let Some(team) = self.replica.team() else { return Ok(()) };
        let admins = team.members.values().filter(|it| it.role == Some(Role::Admin)).count();
        match admins > 1 && !team.recovery.has_legacy_key() {
            true => files::remove(&self.recovery_key_path()),
            false => Ok(()),
        }
    }
}

/// The records that a newcomer must take in first, to end up on this replica's side of a dispute.
pub(crate) fn dispute_side(team: &Team) -> Vec<Hash> {
    team.dispute.iter().flat_map(|dispute| dispute.signatures.iter().copied()).collect()
}
