//! A person's device: the shipped replica, handshake and sync, and a model of the commands.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use umbra_ledger::act::Act;
use umbra_ledger::{Hash, PublicKey, Team};
use umbra_mesh::network::Handshaker;
use umbra_mesh::{Credential, Link, MeshError};
use umbra_store::{Replica, StoreError};

use crate::actor::{self, Actor, Running};
use crate::computer::Boot;
use crate::endpoint::Endpoint;
use crate::net::Addr;
use crate::{durability, promises, rng, trace};

/// An endpoint that dials and serves nothing.
pub(crate) fn client(
    addr: Addr,
    key: PublicKey,
    credential: Credential,
    boot: &Boot,
    replica: Arc<Replica>,
) -> Arc<Endpoint> {
    let handshaker = Handshaker::new(key, credential, replica, None);
    Endpoint::start(addr, key, handshaker, Arc::new(|_, _| {}), boot.ended.clone()).0
}

pub(crate) async fn run(
    actor: &Actor,
    boot: &Boot,
    replica: Arc<Replica>,
) -> Result<(), MeshError> {
    let endpoint =
        client(actor.addr, actor.key.public(), Credential::Device, boot, replica.clone());
    let (sync_requests, mut receiver) = mpsc::unbounded_channel();
    let (_, links) = watch::channel(Vec::new());
    let ended = boot.ended.clone();
    let sync_requests = Some(sync_requests);
    let running =
        actor.booted(Running { replica, log: None, endpoint, ended, links, sync_requests });
    let keep_syncing = async {
        let mut requests = Vec::new();
        let mut last = None;
        while receiver.recv_many(&mut requests, usize::MAX).await > 0 {
            let requested = requests.drain(..).flatten().last();
            let existing =
                last.take().filter(|it: &Connection| requested.is_none_or(|at| at == it.addr));
            last = sync(actor, &running, existing, requested).await.ok();
        }
    };
    tokio::join!(promises::watch(actor, &running), keep_syncing);
    Ok(())
}

struct Connection {
    addr: Addr,
    link: Link,
    /// The boot of the node at the other end.
    node: Option<Arc<Running>>,
}

async fn sync(
    actor: &Actor,
    Running { endpoint, replica, .. }: &Running,
    existing: Option<Connection>,
    requested: Option<Addr>,
) -> Result<Connection, MeshError> {
    let connection = match existing {
        Some(connection) => connection,
        None => {
            endpoint.links.lock().values().for_each(|end| end.closed.cancel());
            let addr = requested.unwrap_or_else(|| rng::pick(actor::nodes()).unwrap().addr);
            let (link, _) = endpoint.clone().connect(addr, None).await?;
            Connection { addr, link, node: actor::at(addr).and_then(|it| it.running()) }
        }
    };
    let queued = replica.deliverable()?;
    let held = actor.running().map(|it| it.held());
    connection.link.sync(replica).await?;
    replica.delivered(&queued)?;
    if connection.node.as_ref().is_some_and(|it| !it.ended.is_cancelled()) {
        durability::acknowledged(connection.addr, held.unwrap_or_default());
    }
    Ok(connection)
}

impl Actor {
    /// Makes a device sync with the node at `addr` or, for `None`, with its previous node.
    pub(crate) fn sync_with(&self, addr: Option<Addr>) {
        self.running().and_then(|it| it.sync_requests.as_ref()?.send(addr).ok());
    }

    /// Makes a running device sign the act that `act` builds from the device's view of the team.
    pub(crate) fn sign(&self, act: impl FnOnce(&Team) -> Option<Act>) -> Option<Hash> {
        let running = self.running()?;
        let act = act(&*self.team()?)?;
        let record = running.replica.sign(&self.key, |_| Ok::<_, StoreError>(act)).ok()?;
        let kind = running.replica.ledger().unwrap().get(&record).unwrap().kind().to_owned();
        trace::log(format_args!("{} signs {kind} {record:?}", self.name));
        trace::count("records signed");
        durability::signed(self, record);
        Some(record)
    }
}
