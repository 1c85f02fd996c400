//! Fixtures: a team with a private profile and a secret, and its honest and dishonest peers.

mod floods;
mod formats;
mod handshake;
mod limits;
mod refusals;
mod sockets;

use std::sync::Arc;

use tempfile::TempDir;
use umbra_attest::{Defect, Emulator, QuoteQueue, Quoter, enrolment_report_data};
use umbra_ledger::act::*;
use umbra_ledger::*;
use umbra_store::{AuditLog, Clock, Replica};

use crate::{Client, Credential, Incoming, Link, Mesh, MeshError, Multiaddr, NodeConfig};

/// The name of the team's profile and of its secret, which no handshake may reveal.
const HIDDEN: &str = "confidential";
const TICKET: u8 = 8;

/// A team whose admin has made a profile and a secret, and then signed for two dev CVMs.
struct TestTeam {
    records: Vec<RawRecord>,
    id: TeamId,
    cvms: [CvmId; 2],
}

struct TestPeer {
    key: SigningKey,
    credential: Credential,
    replica: Arc<Replica>,
    machine: Option<Arc<Emulator>>,
    folder: TempDir,
}

impl TestPeer {
    /// Starts the node on loopback. `serve` receives the requests that a daemon would.
    async fn start(
        &self,
        seeds: Vec<Multiaddr>,
        serve: impl Fn(Incoming) + Send + Sync + 'static,
    ) -> (Mesh, Multiaddr) {
        let Self { key, credential, replica, folder, .. } = self;
        let config = NodeConfig {
            key: key.clone(),
            credential: credential.clone(),
            replica: replica.clone(),
            log: AuditLog::open(folder.path(), replica.id(), key.clone(), replica.clock()).unwrap(),
            listen: vec!["/ip4/127.0.0.1/tcp/0".parse().unwrap()],
            seeds,
        };
        let mesh = Mesh::start(config, serve).await.unwrap();
        let address = mesh.addresses().borrow()[0].clone();
        (mesh, address)
    }

    fn client(&self) -> Client {
        Client::new(self.key.clone(), self.credential.clone(), self.replica.clone())
    }

    async fn dial(&self, address: &Multiaddr) -> Result<Link, MeshError> {
        self.client().connect(address).await.map(|(link, _)| link)
    }
}

fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&[seed; 32])
}

fn name(text: &str) -> umbra_rules::Name {
    text.parse().unwrap()
}

impl TestTeam {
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
        let mut team = Self { records, id: TeamId::of(id), cvms: [CvmId::of(id); 2] };
        team.sign(CreateProfile { name: name(HIDDEN), edits: Vec::new() });
        let binding = Binding {
            github: None,
            tokens: None,
            name: HIDDEN.parse().unwrap(),
            profile: None,
            hosts: Default::default(),
            headers: Default::default(),
            ca: None,
            environment: [].into(),
            paths: [].into(),
        };
        team.sign(SetSecret { binding, seals: Vec::new(), images: [].into() });
        team.cvms = ["a", "b"].map(|cvm| team.launch(cvm, CvmRole::Dev));
        team
    }

    fn launch(&mut self, cvm: &str, role: CvmRole) -> CvmId {
        CvmId::of(self.sign(Launch {
            name: name(cvm),
            role,
            image: name("umbra"),
            provider: name("manual"),
            size: Size::default(),
            profiles: [].into(),
            ticket: key(TICKET).public(),
            expires: None,
            placement: None,
            disk_keys: Vec::new(),
        }))
    }

    fn sign(&mut self, act: impl Into<Act>) -> Hash {
        let parents = self.records.last().map(RawRecord::hash).into_iter().collect();
        let record = Record::sign(&key(0), Some(self.id), parents, 0, &act.into()).unwrap();
        self.records.push(record.raw().clone());
        record.hash()
    }

    fn peer(&self, key: SigningKey, credential: Credential, records: &[RawRecord]) -> TestPeer {
        let folder = TempDir::new().unwrap();
        let replica = Arc::new(Replica::open(folder.path(), self.id, Clock::system()).unwrap());
        replica.ingest(records.to_vec()).unwrap();
        TestPeer { key, credential, replica, machine: None, folder }
    }

    fn device(&self) -> TestPeer {
        self.peer(key(0), Credential::Device, &self.records)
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
    ) -> TestPeer {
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
        TestPeer { machine: Some(machine), ..self.peer(own, credential, records) }
    }

    /// The second CVM's node, which has no ledger yet.
    fn newcomer(&self, machine: Emulator) -> TestPeer {
        self.node(1, machine, &[], |_| {})
    }

    /// The first CVM's node, which has the whole ledger.
    fn established(&self) -> TestPeer {
        self.node(0, self.machine(0), &self.records, |_| {})
    }
}

/// A team with a dev CVM whose node has enrolled.
pub(crate) fn team_with_a_node() -> Team {
    let node = TestTeam::emulated().established();
    let Credential::Node { enrolment, .. } = node.credential else { unreachable!() };
    node.replica.ingest(vec![enrolment]).unwrap();
    Team::clone(&node.replica.team().unwrap())
}

fn reveals(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains(HIDDEN)
}
