//! Those who must never be admitted. Each runs the shipped handshake, and has seen a boot ticket.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::sleep;
use umbra_attest::{Defect, Emulator, QuoteError, QuoteQueue, Quoter, ReportData};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, Evidence, Hash, SigningKey, TeamId};
use umbra_mesh::Credential;
use umbra_store::{Replica, ReplicaOwner};

use crate::acts::{ALICE, IMAGE, named};
use crate::computer::Boot;
use crate::net::Place;
use crate::node::Cvm;
use crate::party;
use crate::{chance, device, trace};

const FIRST_PLACE: Place = 100_000;

pub(crate) fn any_place() -> Place {
    FIRST_PLACE + chance::below(FIRST_PLACE)
}

pub(crate) fn is_at(place: Place) -> bool {
    place >= FIRST_PLACE
}

/// A genuine quote, which was made for something else.
struct Replay(Evidence);

impl Quoter for Replay {
    fn quote(&self, _: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        Box::pin(async { Ok(self.0.clone()) })
    }
}

/// `spare` is a CVM that has been launched, and that nobody boots.
pub(crate) fn step(team: TeamId, spare: &(CvmId, SigningKey)) {
    let key = SigningKey::generate();
    let boot = Boot::default();
    let (kind, credential) = disguise(team, spare, &key);
    let replica =
        Arc::new(Replica::open_on(Arc::new(boot.clone()), team, ReplicaOwner::Node).unwrap());
    let place = any_place();
    let station = device::client((place, key.public()), credential, (&boot, replica));
    let alice = party::at(ALICE).unwrap();
    let node = chance::pick(party::nodes()).unwrap();
    trace::say(format_args!("an impostor with {kind}"));
    tokio::spawn(async move {
        let _leaves = boot.over.drop_guard();
        let outcome = match alice.running().filter(|_| chance::one_in(2)) {
            Some(alice) => {
                station.listen();
                alice.station.clone().connect(place, None).await
            }
            None => station.connect(node.place, None).await,
        };
        trace::add("impostors refused", outcome.is_err_and(|it| it.is_refusal()).into());
        sleep(Duration::from_secs(1)).await;
    });
}

fn disguise(
    team: TeamId,
    (cvm, ticket): &(CvmId, SigningKey),
    key: &SigningKey,
) -> (&'static str, Credential) {
    let machine =
        |team, cvm, image, flaw| Emulator::boot(team, cvm, CvmRole::Dev, &named(image), flaw);
    let node = |machine, ticket| Cvm::on(machine, &team, (*cvm, CvmRole::Dev), [ticket, key]);
    let sound = || machine(&team, cvm, IMAGE, None);
    let other = Hash(umbra_ledger::random());
    let flaw = chance::pick([Defect::Debug, Defect::Revoked, Defect::OutOfDate]);
    let (kind, node) = match chance::below(8) {
        0 => return ("a stranger's device", Credential::Device),
        1 => return ("a made-up recovery key", Credential::Guest(None, Box::new(key.clone()))),
        2 => {
            let quotes =
                Arc::new(QuoteQueue::new(Arc::new(Replay(sound().evidence(&ReportData([0; 64]))))));
            return (
                "a replayed quote",
                Credential::Node { enrolment: node(sound(), ticket).enrolment, quotes },
            );
        }
        3 => ("another image", node(machine(&team, cvm, "tampered", None), ticket)),
        4 => ("a flawed machine", node(machine(&team, cvm, IMAGE, flaw), ticket)),
        5 => {
            ("another CVM's machine", node(machine(&team, &CvmId::of(other), IMAGE, None), ticket))
        }
        6 => ("another root", node(machine(&TeamId::of(other), cvm, IMAGE, None), ticket)),
        _ => ("no ticket", node(sound(), key)),
    };
    (kind, node.credential())
}
