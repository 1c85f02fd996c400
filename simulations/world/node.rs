//! A node: the shipped mesh and stores, and around them a model of the daemon.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;
use umbra_attest::{Emulator, QuoteError, QuoteQueue, Quoter, ReportData, enrolment_report_data};
use umbra_ledger::act::{Announce, CvmRole, Enrol, consent};
use umbra_ledger::audit::{Decision, Entry};
use umbra_ledger::{CvmId, Evidence, OpeningKey, RawRecord, Record, SigningKey, Team, TeamId};
use umbra_mesh::network::Port;
use umbra_mesh::wire::{self, Declined};
use umbra_mesh::{Credential, Incoming, Mesh, MeshError, NodeConfig};
use umbra_rules::Scheme;
use umbra_store::{AuditLog, Replica, StoreError};

use crate::acts::{self, IMAGE, named};
use crate::computer::{Boot, DAWN};
use crate::net::{self, Place};
use crate::party::{self, Character, Party, Running};
use crate::station::Station;
use crate::{faults, liar, owed, promises, retention, trace};

/// A CVM that has booted once.
pub(crate) struct Cvm {
    pub(crate) id: CvmId,
    pub(crate) role: CvmRole,
    pub(crate) opening: Option<OpeningKey>,
    pub(crate) enrolment: RawRecord,
    pub(crate) machine: Arc<Hardware>,
    /// Where its ticket says that the team is.
    pub(crate) seeds: Vec<Place>,
    /// Whether what it logs is signed, and so spreads.
    pub(crate) signs: bool,
}

/// An emulator that is as slow as the real thing.
pub(crate) struct Hardware {
    pub(crate) emulator: Emulator,
    pub(crate) quotes: parking_lot::Mutex<u64>,
}

impl Quoter for Hardware {
    fn quote(&self, data: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        Box::pin(async move {
            *self.quotes.lock() += 1;
            sleep(Duration::from_secs(1)).await;
            Ok(self.emulator.evidence(&data))
        })
    }
}

impl Cvm {
    pub(crate) fn new(team: &TeamId, (id, role): (CvmId, CvmRole), keys: [&SigningKey; 2]) -> Self {
        Self::on(Emulator::boot(team, &id, role, &named(IMAGE), None), team, (id, role), keys)
    }

    pub(crate) fn on(
        emulator: Emulator,
        team: &TeamId,
        (id, role): (CvmId, CvmRole),
        [ticket, key]: [&SigningKey; 2],
    ) -> Self {
        let opening =
            (role == CvmRole::Gateway).then(|| OpeningKey::from_seed(&umbra_ledger::random()));
        let sealing = opening.as_ref().map(OpeningKey::public);
        let own = key.public();
        let evidence =
            emulator.evidence(&enrolment_report_data(team, &own, sealing.as_ref())).into();
        let enrol = Enrol { cvm: id, sealing, evidence, proof: consent(ticket, team, &own) };
        let enrolment =
            Record::sign(key, Some(*team), vec![id.record()], DAWN, &enrol.into()).unwrap();
        let machine = Arc::new(Hardware { emulator, quotes: 0.into() });
        let enrolment = enrolment.raw().clone();
        Self { id, role, opening, enrolment, machine, seeds: Vec::new(), signs: true }
    }

    pub(crate) fn credential(&self) -> Credential {
        let quotes = Arc::new(QuoteQueue::new(self.machine.clone()));
        Credential::Node { enrolment: self.enrolment.clone(), quotes }
    }

    pub(crate) fn announcement(&self, place: Place) -> Announce {
        Announce { cvm: self.id, addresses: vec![net::address(place).to_string()] }
    }
}

/// Runs until the team has no more place for the node.
pub(crate) async fn run(
    party: &Arc<Party>,
    cvm: &Cvm,
    boot: &Boot,
    replica: Arc<Replica>,
) -> Result<(), MeshError> {
    let woken = Arc::new(Notify::new());
    let key = party.key.clone();
    let wake = woken.clone();
    let log = AuditLog::open_on(Arc::new(boot.clone()), party.team, key.clone(), move || {
        wake.notify_one()
    });
    let log = Arc::new(log?);
    let config = NodeConfig {
        key,
        credential: cvm.credential(),
        replica: replica.clone(),
        log: log.clone(),
        listen: Vec::new(),
        seeds: cvm.seeds.iter().copied().map(net::address).collect(),
    };
    let (requests, mut incoming) = mpsc::unbounded_channel();
    let mut station = None;
    let network = |Port { gate, mut accept, .. }| {
        if party.character == Character::Dishonest {
            accept = liar::lying_in_place_of(accept, party.clone());
        }
        let aerial =
            Station::start((party.place, party.key.public()), (gate, accept), boot.over.clone());
        station.insert(aerial.0.clone()).listen();
        Ok(aerial)
    };
    let mesh = Mesh::start_on(config, move |it| _ = requests.send(it), network).await?;
    let running = party.is_up(Running {
        replica,
        log: Some(log.clone()),
        station: station.unwrap(),
        over: boot.over.clone(),
        links: mesh.links(),
        errands: None,
    });
    let serve = async {
        while let Some(request) = incoming.recv().await {
            tokio::spawn(forward(party.clone(), running.clone(), request));
        }
    };
    let sign = async {
        loop {
            woken.notified().await;
            sleep(AuditLog::BATCH_DELAY).await;
            if cvm.signs && log.flush().is_ok() {
                owed::flushed(party.place);
            }
        }
    };
    tokio::select! {
        biased;
        () = promises::watch(party, &running) => {}
        () = retention::keep_expiring(party, &running, &log), if cvm.signs => {}
        () = mesh.dismissed() => {}
        () = stay_listed(party, cvm, &running.replica) => {}
        () = serve => {}
        () = sign => {}
    }
    mesh.hand_over_log(running.replica.team().as_deref(), &log).await;
    try_to_read(cvm, &running).await;
    Ok(())
}

/// A node that is gone is let in only to hand over its log.
async fn try_to_read(cvm: &Cvm, running: &Running) {
    let links = running.links.borrow().clone();
    for link in links {
        let peer = party::nodes().find(|it| it.key.public() == *link.peer().key()).unwrap();
        let knows =
            |team: Arc<Team>| team.cvms.get(&cvm.id).is_some_and(|it| it.is_decommissioned());
        if peer.character != Character::Dishonest && peer.team().is_some_and(knows) {
            trace::count("departing nodes checked");
            let read = link.chains().await;
            assert!(read.is_err(), "promise 4: {} serves a node that is gone", peer.name);
        }
    }
}

/// Ends once the CVM is terminated.
async fn stay_listed(party: &Party, cvm: &Cvm, replica: &Replica) {
    let mut team = replica.watch();
    let announcement = cvm.announcement(party.place);
    loop {
        let listed = team.borrow_and_update().as_ref().and_then(|it| it.cvms.get(&cvm.id).cloned());
        let _ = match listed {
            Some(listed) if listed.is_decommissioned() => {
                return sleep(Duration::from_millis(500)).await;
            }
            Some(listed) => match listed.node() {
                None => replica.ingest(vec![cvm.enrolment.clone()]).map(drop),
                Some(node) if node.addresses == announcement.addresses => Ok(()),
                Some(_) => {
                    let act = |_: &_| Ok::<_, StoreError>(announcement.clone().into());
                    replica.sign(&party.key, act).map(drop)
                }
            },
            None => Ok(()),
        };
        let _ = team.changed().await;
    }
}

/// A gateway's pipeline cut down to deciding and logging. The answer says whether it has forwarded.
async fn forward(
    party: Arc<Party>,
    running: Arc<Running>,
    request: Incoming,
) -> Result<(), MeshError> {
    let Incoming { peer, mut stream, .. } = request;
    let (rule, path): (usize, String) = wire::answered(&mut stream).await?;
    let Running { replica, log, .. } = &*running;
    let (cvm, _) = peer.node().unwrap();
    let log = log.as_ref().unwrap();
    let time = replica.now();
    let policy = replica.team().and_then(|team| team.policy_for(&cvm, time).ok());
    let Some(policy) = policy else { return Ok(()) };
    let refused = policy.decide(&acts::target(rule)).err().map(|refusal| refusal.reason);
    let method = "GET".into();
    let scheme = Scheme::Https;
    let host = acts::host(rule);
    let port = 443;
    let (rule, secrets, attributes) = Default::default();
    let decision =
        Decision { time, method, scheme, host, port, path, rule, refused, secrets, attributes };
    let logged = log.append(cvm, Entry::Decision(Box::new(decision.clone())));
    if logged.is_ok() {
        trace::count(if refused.is_none() { "requests forwarded" } else { "requests refused" });
        retention::logged(&party, &decision.path);
        owed::logged(&party, decision);
        faults::after_logging(party);
    }
    let answer = logged.map(|_| refused.is_none()).map_err(|it| Declined::Failed(it.to_string()));
    wire::answer(&mut stream, answer).await
}
