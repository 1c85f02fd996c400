//! This device in one team.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use umbra_ledger::act::CvmRole;
use umbra_ledger::{
    Accounts, Act, Cvm, CvmId, Domain, Hash, Ledger, Member, PublicKey, Purpose, Signature,
    SigningKey, Team, TeamId, TeamLink, Ticket, Time,
};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;
use umbra_store::{Replica, StoreError, files};

use crate::DeviceError;

pub(crate) const CVMS: &str = "cvms";
const BOOT_KEY: &str = "boot.key";
const SYNCED: &str = "synced";
/// How many nodes' addresses a ticket holds.
const TICKET_NODES: usize = 8;

/// A key, and the replica of the team that it signs in.
#[derive(Clone)]
pub struct Device {
    pub(crate) key: SigningKey,
    pub(crate) replica: Arc<Replica>,
    pub(crate) folder: PathBuf,
    /// Where to look for nodes besides where the ledger says.
    pub(crate) seeds: Vec<Multiaddr>,
}

impl Device {
    pub(crate) fn open(folder: PathBuf, team: TeamId, key: SigningKey) -> Result<Self, StoreError> {
        files::create_folder(&folder)?;
        Ok(Self {
            key,
            replica: Arc::new(Replica::open(&folder, team, umbra_store::Clock::system())?),
            folder,
            seeds: Vec::new(),
        })
    }

    /// The replica.
    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    /// The team, as the replica has it.
    pub fn team(&self) -> Arc<Team> {
        self.replica.team().expect("a device is handed out only once its replica has a team")
    }

    /// This device's key.
    pub fn public_key(&self) -> PublicKey {
        self.key.public()
    }

    /// Vouches for an export of the audit log.
    pub fn sign_export(&self, ending: &[u8]) -> Signature {
        self.key.sign(Domain::Export, ending)
    }

    /// The member whose device this is.
    pub fn member(&self) -> Result<Member, DeviceError> {
        self.team().member_with(&self.key.public()).cloned().ok_or(DeviceError::NotAMember)
    }

    /// The folder in which this home keeps what concerns the team.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Signs the act that `act` makes of the latest state, and queues it.
    pub fn sign<E: From<StoreError>>(
        &self,
        act: impl FnOnce(&Ledger) -> Result<Act, E>,
    ) -> Result<Hash, E> {
        self.replica.sign(&self.key, act)
    }

    /// When a node was last synced with.
    pub fn last_synced(&self) -> Option<Time> {
        std::fs::read_to_string(self.folder.join(SYNCED)).ok()?.parse().ok()
    }

    pub(crate) fn note_synced(&self) {
        // It only dates a warning, so it is not worth a wait for the disk or an error.
        let path = self.folder.join(SYNCED);
        let _ = files::open(&path).map(|_| std::fs::write(path, umbra_store::now().to_string()));
    }

    /// A ticket for `key`, with the addresses of some nodes and this replica's side of a dispute.
    pub fn ticket(&self, purpose: Purpose, key: SigningKey) -> Ticket {
        let team = self.team();
        let peers = self.some_addresses(
            &team,
            |cvm| !matches!(purpose, Purpose::Boot { cvm: own, .. } if own == cvm.id),
        );
        Ticket { team: team.id, purpose, key, peers, side: side(&team) }
    }

    /// The team's link, if it has an issuer and a client.
    pub fn team_link(&self) -> Option<TeamLink> {
        let team = self.team();
        let issuer = team.sign_on.issuer.clone()?.url;
        let client = team.sign_on.client.clone()?;
        let peers = self.some_addresses(&team, |_| true);
        let groups = team.sign_on.allowed.iter().any(|it| matches!(it, Accounts::Group(_)));
        Some(TeamLink { team: team.id, issuer, client, groups, peers, side: side(&team) })
    }

    /// Those of a few nodes, running gateways first.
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
    pub fn boot_ticket(&self, cvm: CvmId, role: CvmRole, image: Name, key: SigningKey) -> Ticket {
        let attestation = self.team().attestation;
        let pccs = self.team().pccs.clone();
        self.ticket(Purpose::Boot { cvm, role, image, attestation, pccs }, key)
    }

    /// Makes the home of a local CVM, and the key of its boot ticket. This comes before its
    /// record is signed, so that no record is ever without the means to start it.
    pub fn prepare_local(&self) -> Result<(PathBuf, PublicKey), StoreError> {
        let cvms = self.folder.join(CVMS);
        let draft = cvms.join(format!("new-{}", SigningKey::generate().public().short()));
        files::create_folder(&draft)?;
        let key = SigningKey::from_seed(&*files::seed(&draft.join(BOOT_KEY))?).public();
        let home = cvms.join(key.short());
        umbra_store::AtPath::at(std::fs::rename(&draft, &home), &home)?;
        Ok((home, key))
    }

    /// The home of `cvm`, if it is one of this home's local CVMs.
    pub fn local_home(&self, cvm: &Cvm) -> Option<PathBuf> {
        Some(self.folder.join(CVMS).join(cvm.ticket.short()))
            .filter(|home| home.join(BOOT_KEY).exists())
    }

    /// The key of the boot ticket of `cvm`, if it is a local one or this device keeps its disk key.
    pub fn boot_key(&self, cvm: &Cvm) -> Result<Option<SigningKey>, StoreError> {
        Ok(match self.local_home(cvm) {
            Some(home) => Some(SigningKey::from_seed(&*files::seed(&home.join(BOOT_KEY))?)),
            None => cvm.disk_key(&self.replica.id(), &self.key).map(|key| key.boot_key()),
        })
    }
}

fn side(team: &Team) -> Vec<Hash> {
    team.dispute.iter().flat_map(|dispute| dispute.signatures.iter().copied()).collect()
}
