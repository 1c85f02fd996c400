//! Peers that must never be admitted. Each runs the shipped handshake, and has seen a boot ticket.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::sleep;
use umbra_attest::{Defect, Emulator, QuoteError, QuoteQueue, Quoter, ReportData};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, Evidence, SigningKey, TeamId};
use umbra_mesh::Credential;
use umbra_store::ReplicaOwner;

use crate::actor;
use crate::acts::{ALICE, IMAGE, Launched, named};
use crate::computer::Boot;
use crate::net::Addr;
use crate::node::Cvm;
use crate::{device, rng, trace};

const FIRST_ADDR: Addr = 100_000;

pub(crate) fn random_addr() -> Addr {
    FIRST_ADDR + rng::below(FIRST_ADDR)
}

pub(crate) fn is_at(addr: Addr) -> bool {
    addr >= FIRST_ADDR
}

/// Replays a genuine quote that was made over other report data.
struct Replay(Evidence);

impl Quoter for Replay {
    fn quote(&self, _: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        Box::pin(async { Ok(self.0.clone()) })
    }
}

/// `spare` is a CVM that has been launched but is never booted.
pub(crate) fn step(team: TeamId, spare: &Launched) {
    let key = SigningKey::generate();
    let boot = Boot::default();
    let (kind, credential) = random_credential(team, spare, &key);
    let replica = boot.replica(team, ReplicaOwner::Node).unwrap();
    let addr = random_addr();
    let endpoint = device::client(addr, key.public(), credential, &boot, replica);
    let alice = actor::at(ALICE).unwrap();
    let node = rng::pick(actor::nodes()).unwrap();
    trace::log(format_args!("an impostor with {kind}"));
    tokio::spawn(async move {
        let _shutdown = boot.ended.drop_guard();
        let outcome = match alice.running().filter(|_| rng::one_in(2)) {
            Some(alice) => {
                endpoint.listen();
                alice.endpoint.clone().connect(addr, None).await
            }
            None => endpoint.connect(node.addr, None).await,
        };
        trace::add("impostors refused", outcome.is_err_and(|it| it.is_refusal()).into());
        sleep(Duration::from_secs(1)).await;
    });
}

fn random_credential(
    team: TeamId,
    spare: &Launched,
    key: &SigningKey,
) -> (&'static str, Credential) {
    let cvm = &spare.id;
    let machine =
        |team, cvm, image, flaw| Emulator::boot(team, cvm, CvmRole::Dev, &named(image), flaw);
    let node = |machine| Cvm::on(machine, &team, spare, key);
    let genuine = || machine(&team, cvm, IMAGE, None);
    let other = umbra_ledger::random();
    let flaw = rng::pick([Defect::Debug, Defect::Revoked, Defect::OutOfDate]);
    let (kind, node) = match rng::below(8) {
        0 => return ("a stranger's device", Credential::Device),
        1 => return ("a made-up recovery key", Credential::Joiner(None, Box::new(key.clone()))),
        2 => {
            let quotes = Arc::new(QuoteQueue::new(Arc::new(Replay(
                genuine().evidence(&ReportData([0; 64])),
            ))));
            let enrolment = node(genuine()).enrolment;
            return ("a replayed quote", Credential::Node { enrolment, quotes });
        }
        3 => ("another image", node(machine(&team, cvm, "tampered", None))),
        4 => ("a flawed machine", node(machine(&team, cvm, IMAGE, flaw))),
        5 => ("another CVM's machine", node(machine(&team, &CvmId(other), IMAGE, None))),
        6 => ("another root", node(machine(&TeamId(other), cvm, IMAGE, None))),
        _ => {
            let without_ticket = Launched { ticket: key.clone(), ..spare.clone() };
            ("no ticket", Cvm::on(genuine(), &team, &without_ticket, key))
        }
    };
    (kind, node.credential())
}
