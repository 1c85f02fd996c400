//! A team with something to hide, and peers who are honest or not.

mod crowds;
mod formats;
mod handshake;
mod limits;
mod sockets;

use std::sync::Arc;

use tempfile::TempDir;
use umbra_attest::{Defect, Emulator, QuoteQueue, Quoter, enrolment_report_data};
use umbra_ledger::act::*;
use umbra_ledger::*;
use umbra_ledger::{CvmId, TeamId};
use umbra_store::Replica;

use crate::Credential;

/// In the name of the team's profile, and in that of its secret.
const HIDDEN: &str = "confidential";
const TICKET: u8 = 8;

/// A team whose admin has made a profile and a secret, and then signed for two dev CVMs.
struct World {
    records: Vec<RawRecord>,
    id: TeamId,
    cvms: [CvmId; 2],
}

struct Party {
    key: SigningKey,
    credential: Credential,
    replica: Arc<Replica>,
    machine: Option<Arc<Emulator>>,
    folder: TempDir,
}

fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&[seed; 32])
}

fn name(text: &str) -> umbra_rules::Name {
    text.parse().unwrap()
}

impl World {
    fn emulated() -> Self {
        Self::new(Attestation::Emulated, Measurements::Emulated)
    }

    fn new(attestation: Attestation, image: Measurements) -> Self {
        let images = [(name("umbra"), image)].into();
        let founder = name("alice");
        let device = name("laptop");
        let recovery = key(9).public();
        let found =
            CreateTeam { name: name("team"), attestation, founder, device, recovery, images };
        let first = Record::sign(&key(0), None, Vec::new(), 0, &found.into()).unwrap();
        let id = first.hash();
        let records = vec![first.raw().clone()];
        let mut world = Self { records, id: TeamId::of(id), cvms: [CvmId::of(id); 2] };
        world.sign(CreateProfile { name: name(HIDDEN), edits: Vec::new() });
        let (hosts, headers) = Default::default();
        let binding = Binding {
            name: HIDDEN.parse().unwrap(),
            profile: None,
            hosts,
            headers,
            ca: None,
            environment: [].into(),
            paths: [].into(),
        };
        world.sign(SetSecret { binding, seals: Vec::new(), images: [].into() });
        world.cvms = ["a", "b"]
            .map(|cvm| {
                world.sign(Launch {
                    name: name(cvm),
                    role: CvmRole::Dev,
                    image: name("umbra"),
                    provider: name("manual"),
                    size: Size::default(),
                    profiles: [].into(),
                    ticket: key(TICKET).public(),
                    expires: None,
                    placement: None,
                    disk_keys: Vec::new(),
                })
            })
            .map(CvmId::of);
        world
    }

    fn sign(&mut self, act: impl Into<Act>) -> Hash {
        let parents = self.records.last().map(RawRecord::hash).into_iter().collect();
        let record = Record::sign(&key(0), Some(self.id), parents, 0, &act.into()).unwrap();
        self.records.push(record.raw().clone());
        record.hash()
    }

    fn party(&self, key: SigningKey, credential: Credential, records: &[RawRecord]) -> Party {
        let folder = TempDir::new().unwrap();
        let replica =
            Arc::new(Replica::open(folder.path(), self.id, umbra_store::Clock::system()).unwrap());
        replica.ingest(records.to_vec()).unwrap();
        Party { key, credential, replica, machine: None, folder }
    }

    fn device(&self) -> Party {
        self.party(key(0), Credential::Device, &self.records)
    }

    fn boot(&self, cvm: usize, role: CvmRole, image: &str, flaw: Option<Defect>) -> Emulator {
        Emulator::boot(&self.id, &self.cvms[cvm], role, &name(image), flaw)
    }

    fn machine(&self, cvm: usize) -> Emulator {
        self.boot(cvm, CvmRole::Dev, "umbra", None)
    }

    /// A node of `cvm`, whose enrolment `tamper` may change before it is signed.
    fn node(
        &self,
        cvm: usize,
        machine: Emulator,
        records: &[RawRecord],
        tamper: impl FnOnce(&mut Enrol),
    ) -> Party {
        let own = key(1 + cvm as u8);
        let cvm = self.cvms[cvm];
        let machine = Arc::new(machine);
        let evidence = machine.evidence(&enrolment_report_data(&self.id, &own.public(), None));
        let proof = consent(&key(TICKET), &self.id, &own.public());
        let mut enrol = Enrol { cvm, sealing: None, evidence: evidence.into(), proof };
        tamper(&mut enrol);
        let enrolment =
            Record::sign(&own, Some(self.id), vec![cvm.record()], 0, &enrol.into()).unwrap();
        let quotes = Arc::new(QuoteQueue::new(machine.clone() as Arc<dyn Quoter>));
        let credential = Credential::Node { enrolment: enrolment.raw().clone(), quotes };
        Party { machine: Some(machine), ..self.party(own, credential, records) }
    }

    /// The second CVM's node, which has no ledger yet.
    fn newcomer(&self, machine: Emulator) -> Party {
        self.node(1, machine, &[], |_| {})
    }

    /// The first CVM's node, which has the whole ledger.
    fn established(&self) -> Party {
        self.node(0, self.machine(0), &self.records, |_| {})
    }
}

/// A team with a dev CVM whose node has enrolled.
pub(crate) fn team_with_a_node() -> Team {
    let node = World::emulated().established();
    let Credential::Node { enrolment, .. } = node.credential else { unreachable!() };
    node.replica.ingest(vec![enrolment]).unwrap();
    Team::clone(&node.replica.team().unwrap())
}

fn reveals(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains(HIDDEN)
}
