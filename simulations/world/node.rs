//! A node: the shipped mesh and stores, inside a model of the daemon.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::{Notify, mpsc};
use tokio::time::sleep;
use umbra_attest::{Emulator, QuoteError, QuoteQueue, Quoter, ReportData, enrolment_report_data};
use umbra_ledger::act::{Announce, CvmRole, Enrol, consent};
use umbra_ledger::audit::{Decision, Entry};
use umbra_ledger::{CvmId, Evidence, OpeningKey, RawRecord, Record, SigningKey, Team, TeamId};
use umbra_mesh::network::NodeHandles;
use umbra_mesh::wire::{self, Declined};
use umbra_mesh::{Call, Credential, Incoming, Mesh, MeshError, NodeConfig};
use umbra_rules::Scheme;
use umbra_store::{AuditLog, Replica, StoreError};

use crate::actor::{self, Actor, Behaviour, Running};
use crate::acts::{self, IMAGE, Launched, named};
use crate::computer::{Boot, START};
use crate::endpoint::Endpoint;
use crate::net::{self, Addr};
use crate::{byzantine, durability, faults, promises, retention, trace};

/// A CVM that has booted once.
pub(crate) struct Cvm {
    pub(crate) id: CvmId,
    pub(crate) role: CvmRole,
    pub(crate) opening: Option<OpeningKey>,
    pub(crate) enrolment: RawRecord,
    pub(crate) machine: Arc<Hardware>,
    /// The peers that the CVM's boot ticket lists.
    pub(crate) seeds: Vec<Addr>,
}

/// An emulator that takes as long for a quote as real hardware does.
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
    pub(crate) fn new(team: &TeamId, launched: &Launched, key: &SigningKey) -> Self {
        let emulator = Emulator::boot(team, &launched.id, launched.role, &named(IMAGE), None);
        Self::on(emulator, team, launched, key)
    }

    pub(crate) fn on(emulator: Emulator, team: &TeamId, cvm: &Launched, key: &SigningKey) -> Self {
        let &Launched { id, role, ref ticket, .. } = cvm;
        let opening =
            (role == CvmRole::Gateway).then(|| OpeningKey::from_seed(&umbra_ledger::random()));
        let sealing = opening.as_ref().map(OpeningKey::public);
        let own = key.public();
        let evidence =
            emulator.evidence(&enrolment_report_data(team, &own, sealing.as_ref())).into();
        let enrol = Enrol { cvm: id, sealing, evidence, proof: consent(ticket, team, &own) };
        let enrolment =
            Record::sign(key, Some(*team), vec![id.record()], START, &enrol.into()).unwrap();
        let machine = Arc::new(Hardware { emulator, quotes: 0.into() });
        let enrolment = enrolment.raw().clone();
        Self { id, role, opening, enrolment, machine, seeds: Vec::new() }
    }

    pub(crate) fn credential(&self) -> Credential {
        let quotes = Arc::new(QuoteQueue::new(self.machine.clone()));
        Credential::Node { enrolment: self.enrolment.clone(), quotes }
    }

    pub(crate) fn announcement(&self, addr: Addr) -> Announce {
        Announce { cvm: self.id, addresses: vec![net::address(addr).to_string()] }
    }
}

/// Runs until the node's CVM is gone.
pub(crate) async fn run(
    actor: &Arc<Actor>,
    cvm: &Cvm,
    boot: &Boot,
    replica: Arc<Replica>,
) -> Result<(), MeshError> {
    let woken = Arc::new(Notify::new());
    let key = actor.key.clone();
    let wake = woken.clone();
    let log = AuditLog::open_on(Arc::new(boot.clone()), actor.team, key.clone(), move || {
        wake.notify_one()
    });
    let log = Arc::new(log?);
    if cvm.role == CvmRole::Gateway {
        replica.archive_to(log.clone());
    }
    let config = NodeConfig {
        key,
        credential: cvm.credential(),
        replica: replica.clone(),
        log: log.clone(),
        listen: Vec::new(),
        seeds: cvm.seeds.iter().copied().map(net::address).collect(),
    };
    let (requests, mut incoming) = mpsc::unbounded_channel();
    let mut endpoint = None;
    let network = |NodeHandles { handshaker, mut accept, .. }| {
        if actor.behaviour == Behaviour::Byzantine {
            accept = byzantine::intercept(accept, actor.clone());
        }
        let network =
            Endpoint::start(actor.addr, actor.key.public(), handshaker, accept, boot.ended.clone());
        endpoint.insert(network.0.clone()).listen();
        Ok(network)
    };
    let mesh = Mesh::start_on(config, move |it| _ = requests.send(it), network).await?;
    let running = actor.booted(Running {
        replica,
        log: Some(log.clone()),
        endpoint: endpoint.unwrap(),
        ended: boot.ended.clone(),
        links: mesh.links(),
        sync_requests: None,
    });
    let serve = async {
        while let Some(request) = incoming.recv().await {
            tokio::spawn(serve_egress(actor.clone(), running.clone(), request));
        }
    };
    let sign = async {
        loop {
            woken.notified().await;
            sleep(AuditLog::BATCH_DELAY).await;
            if log.flush().is_ok() {
                durability::flushed(actor.addr);
            }
        }
    };
    tokio::select! {
        biased;
        () = promises::watch(actor, &running) => {}
        () = retention::keep_expiring(actor, &running, &log) => {}
        () = mesh.cvm_gone() => {}
        () = keep_registered(actor, cvm, &running.replica, &mesh) => {}
        () = serve => {}
        () = sign => {}
    }
    mesh.hand_over_log(running.replica.team().as_deref(), &log).await;
    check_not_served(cvm, &running).await;
    Ok(())
}

/// Checks that honest peers serve a terminated node nothing but its handover.
async fn check_not_served(cvm: &Cvm, running: &Running) {
    let links = running.links.borrow().clone();
    for link in links {
        let peer = actor::nodes().find(|it| it.key.public() == *link.peer().key()).unwrap();
        let knows =
            |team: Arc<Team>| team.cvms.get(&cvm.id).is_some_and(|it| it.is_decommissioned());
        if peer.behaviour != Behaviour::Byzantine && peer.team().is_some_and(knows) {
            trace::count("departing nodes checked");
            let read = link.chains().await;
            assert!(read.is_err(), "promise 4: {} serves a node that is gone", peer.name);
        }
    }
}

/// Keeps the node's enrolment and address in the ledger. Returns once the CVM is gone.
async fn keep_registered(actor: &Actor, cvm: &Cvm, replica: &Replica, mesh: &Mesh) {
    let mut team = replica.watch();
    let announcement = cvm.announcement(actor.addr);
    loop {
        let listed = team.borrow_and_update().as_ref().and_then(|it| it.cvms.get(&cvm.id).cloned());
        let _ = match listed {
            Some(listed) if listed.is_decommissioned() => return mesh.finish_syncs(replica).await,
            Some(listed) => match listed.node() {
                None => replica.ingest(vec![cvm.enrolment.clone()]).map(drop),
                Some(node) if node.addresses == announcement.addresses => Ok(()),
                Some(_) => {
                    let act = |_: &_| Ok::<_, StoreError>(announcement.clone().into());
                    replica.sign(&actor.key, act).map(drop)
                }
            },
            None => Ok(()),
        };
        let _ = team.changed().await;
    }
}

/// A model of the gateway that only decides and logs. It responds with whether the request was
/// allowed.
async fn serve_egress(
    actor: Arc<Actor>,
    running: Arc<Running>,
    request: Incoming,
) -> Result<(), MeshError> {
    let Call::Egress(_, responder) = request.call else { return Ok(()) };
    let mut stream = responder.into_stream();
    let (rule, path): (usize, String) = wire::read_response(&mut stream).await?;
    let Running { replica, log, .. } = &*running;
    let (cvm, _) = request.peer.node().unwrap();
    let log = log.as_ref().unwrap();
    let time = replica.now();
    let policy = replica.team().and_then(|team| team.policy_for(&cvm, time).ok());
    let Some(policy) = policy else { return Ok(()) };
    let refused = policy.decide(&acts::target(rule)).err().map(|refusal| refusal.reason);
    let decision = Decision {
        time,
        method: "GET".into(),
        scheme: Scheme::Https,
        host: acts::host(rule),
        port: 443,
        path,
        rule: None,
        refused,
        secrets: Default::default(),
        attributes: Default::default(),
        actions: Default::default(),
        heads: Vec::new(),
        verdict: None,
    };
    let logged = log.append(cvm, Entry::Decision(Box::new(decision.clone())));
    if logged.is_ok() {
        trace::count(if refused.is_none() { "requests forwarded" } else { "requests refused" });
        retention::logged(&actor, &decision.path);
        durability::logged(&actor, decision);
        faults::after_logging(actor);
    }
    wire::respond(&mut stream, logged.map(|_| refused.is_none()).map_err(Declined::failed)).await
}
