//! A person's device: the shipped replica, handshake and sync, and a model of the commands.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use umbra_ledger::act::Act;
use umbra_ledger::{Hash, PublicKey, Team};
use umbra_mesh::network::Gate;
use umbra_mesh::{Credential, Link, MeshError};
use umbra_store::{Replica, StoreError};

use crate::computer::Boot;
use crate::net::Place;
use crate::party::{self, Party, Running};
use crate::station::Station;
use crate::{chance, owed, promises, trace};

/// A station that serves nothing.
pub(crate) fn client(
    (place, key): (Place, PublicKey),
    credential: Credential,
    (boot, replica): (&Boot, Arc<Replica>),
) -> Arc<Station> {
    let gate = Gate::new(key, credential, replica, None);
    Station::start((place, key), (gate, Arc::new(|_, _| {})), boot.over.clone()).0
}

pub(crate) async fn run(
    party: &Party,
    boot: &Boot,
    replica: Arc<Replica>,
) -> Result<(), MeshError> {
    let own = (party.place, party.key.public());
    let station = client(own, Credential::Device, (boot, replica.clone()));
    let (errands, mut asked) = mpsc::unbounded_channel();
    let (_, links) = watch::channel(Vec::new());
    let over = boot.over.clone();
    let errands = Some(errands);
    let running = party.is_up(Running { replica, log: None, station, over, links, errands });
    let keep_syncing = async {
        let mut wishes = Vec::new();
        let mut last = None;
        while asked.recv_many(&mut wishes, usize::MAX).await > 0 {
            let wished = wishes.drain(..).flatten().last();
            let kept = last.take().filter(|it: &Connection| wished.is_none_or(|at| at == it.place));
            last = sync(party, &running, kept, wished).await.ok();
        }
    };
    tokio::join!(promises::watch(party, &running), keep_syncing);
    Ok(())
}

struct Connection {
    place: Place,
    link: Link,
    /// The boot at its other end.
    node: Option<Arc<Running>>,
}

async fn sync(
    party: &Party,
    Running { station, replica, .. }: &Running,
    kept: Option<Connection>,
    wished: Option<Place>,
) -> Result<Connection, MeshError> {
    let connection = match kept {
        Some(connection) => connection,
        None => {
            station.links.lock().values().for_each(|end| end.closed.cancel());
            let place = wished.unwrap_or_else(|| chance::pick(party::nodes()).unwrap().place);
            let (link, _) = station.clone().connect(place, None).await?;
            Connection { place, link, node: party::at(place).and_then(|it| it.running()) }
        }
    };
    let queued = replica.deliverable()?;
    let held = party.running().map(|it| it.held());
    connection.link.sync(replica).await?;
    replica.delivered(&queued)?;
    if connection.node.as_ref().is_some_and(|it| !it.over.is_cancelled()) {
        owed::acknowledged(connection.place, held.unwrap_or_default());
    }
    Ok(connection)
}

impl Party {
    /// Has a device sync with the node at `place`, or with the one that it used last.
    pub(crate) fn sync_with(&self, place: Option<Place>) {
        self.running().and_then(|it| it.errands.as_ref()?.send(place).ok());
    }

    /// Has a device sign what `act` makes of its team, if it can.
    pub(crate) fn sign(&self, act: impl FnOnce(&Team) -> Option<Act>) -> Option<Hash> {
        let running = self.running()?;
        let act = act(&*self.team()?)?;
        let record = running.replica.sign(&self.key, |_| Ok::<_, StoreError>(act)).ok()?;
        let kind = running.replica.ledger().unwrap().get(&record).unwrap().kind().to_owned();
        trace::say(format_args!("{} signs {kind} {record:?}", self.name));
        trace::count("records signed");
        owed::signed(self, record);
        Some(record)
    }
}
