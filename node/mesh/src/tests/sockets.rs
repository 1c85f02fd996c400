//! A running node on loopback, and peers who do not keep to the protocol.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures_rustls::{TlsAcceptor, TlsConnector};
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::swarm::{self, SwarmEvent};
use libp2p::{Swarm, Transport, tcp, tls, yamux};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use umbra_attest::{QuoteError, ReportData};

use super::*;
use crate::wire::Request;
use crate::{Client, Link, Mesh, MeshError, Multiaddr, NodeConfig};

const PATIENCE: Duration = Duration::from_secs(60);
/// How both sides of multistream-select agree on the security upgrade.
const NEGOTIATION: &[u8] = b"\x13/multistream/1.0.0\n\x16/umbra/attested-tls/1\n";

/// Starts a node that echoes whatever follows a request that is handed on.
async fn start(party: &Party) -> (Mesh, Multiaddr) {
    let Party { key, credential, replica, .. } = party;
    let key = key.clone();
    let credential = credential.clone();
    let replica = replica.clone();
    let listen = vec!["/ip4/127.0.0.1/tcp/0".parse().unwrap()];
    let seeds = Vec::new();
    let log = umbra_store::AuditLog::open(
        party.folder.path(),
        replica.id(),
        key.clone(),
        umbra_store::Clock::system(),
    )
    .unwrap();
    let mesh =
        Mesh::start(NodeConfig { key, credential, replica, log, listen, seeds }, |incoming| {
            let (mut from, mut to) = tokio::io::split(incoming.stream);
            tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        });
    let mesh = mesh.await.unwrap();
    let address = mesh.addresses().borrow()[0].clone();
    (mesh, address)
}

fn client(party: &Party) -> Client {
    Client::new(party.key.clone(), party.credential.clone(), party.replica.clone())
}

async fn dial(party: &Party, address: &Multiaddr) -> Result<Link, MeshError> {
    client(party).connect(address).await.map(|(link, _)| link)
}

fn keypair(party: &Party) -> Keypair {
    Keypair::ed25519_from_bytes(*party.key.seed()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_that_offers_plain_libp2p_tls_gets_no_connection_though_its_key_is_a_members() {
    let world = World::emulated();
    let node = world.established();
    let device = world.device();
    let (_mesh, address) = start(&node).await;
    let keypair = keypair(&device);
    let transport = tcp::tokio::Transport::default()
        .upgrade(Version::V1)
        .authenticate(tls::Config::new(&keypair).unwrap())
        .multiplex(yamux::Config::default());
    let id = keypair.public().to_peer_id();
    let config = swarm::Config::with_tokio_executor();
    let mut plain = Swarm::new(transport.boxed(), swarm::dummy::Behaviour, id, config);
    plain.dial(address.clone()).unwrap();
    let event = plain.select_next_some().await;
    assert!(matches!(event, SwarmEvent::OutgoingConnectionError { .. }), "{event:?}");
    dial(&device, &address).await.unwrap();
}

/// It is given both ends' keys, which is far more than a machine in the middle has.
#[tokio::test(flavor = "multi_thread")]
async fn a_machine_in_the_middle_gets_no_connection_and_reads_nothing_hidden() {
    let world = World::emulated();
    let node = world.established();
    let peer = world.newcomer(world.machine(1));
    let (_mesh, address) = start(&node).await;
    let port = address.to_string().rsplit('/').next().unwrap().parse::<u16>().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let middle =
        format!("/ip4/127.0.0.1/tcp/{}", listener.local_addr().unwrap().port()).parse().unwrap();
    let relay = async {
        let near = listener.accept().await.unwrap().0;
        let far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let [near, far] = futures::future::join_all([near, far].map(async |mut socket| {
            socket.write_all(NEGOTIATION).await.unwrap();
            socket.read_exact(&mut [0; NEGOTIATION.len()]).await.unwrap();
            socket.compat()
        }))
        .await
        .try_into()
        .unwrap();
        let server = TlsAcceptor::from(Arc::new(tls::make_server_config(&keypair(&node)).unwrap()));
        let client =
            TlsConnector::from(Arc::new(tls::make_client_config(&keypair(&peer), None).unwrap()));
        let (mut from_peer, mut to_peer) =
            tokio::io::split(server.accept(near).await.unwrap().compat());
        let far = client.connect(std::net::Ipv4Addr::UNSPECIFIED.into(), far).await.unwrap();
        let (mut from_node, mut to_node) = tokio::io::split(far.compat());
        let mut read = Vec::new();
        let back = async {
            let mut passed = 0;
            while from_node.read_buf(&mut read).await.is_ok_and(|count| count > 0) {
                let _ = (to_peer.write_all(&read[passed..]).await, to_peer.flush().await);
                passed = read.len();
            }
        };
        let _ = tokio::join!(tokio::io::copy(&mut from_peer, &mut to_node), back);
        read
    };
    let (dialled, read) = tokio::join!(dial(&peer, &middle), relay);
    assert!(dialled.unwrap_err().to_string().contains("made for another connection"));
    assert!(String::from_utf8_lossy(&read).contains("alice") && !reveals(&read));

    dial(&peer, &address).await.unwrap().sync(&peer.replica).await.unwrap();
    assert!(peer.replica.team().unwrap().profile(&name(HIDDEN)).is_some());
}

/// A machine that answers honestly until it is told to repeat its last quote.
struct Repeating(Emulator, AtomicBool, parking_lot::Mutex<Vec<Evidence>>);

impl Quoter for Repeating {
    fn quote(&self, data: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        let mut given = self.2.lock();
        if !self.1.load(Ordering::Relaxed) {
            given.push(self.0.evidence(&data));
        }
        Box::pin(std::future::ready(Ok(given.last().unwrap().clone())))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn strangers_cost_no_quote_whatever_they_claim_and_a_member_costs_one() {
    let world = World::emulated();
    let mut node = world.established();
    let device = world.device();
    let machine = Arc::new(Repeating(world.machine(0), false.into(), Default::default()));
    let Credential::Node { quotes, .. } = &mut node.credential else { unreachable!() };
    *quotes = Arc::new(QuoteQueue::new(machine.clone()));
    let (_mesh, address) = start(&node).await;
    let stolen = world.newcomer(world.machine(1)).credential;
    for credential in [Credential::Device, Credential::Guest(None, key(20).into()), stolen] {
        let stranger = world.party(key(21), credential, &world.records);
        assert!(dial(&stranger, &address).await.unwrap_err().is_refusal());
    }
    assert_eq!(machine.2.lock().len(), 0);
    dial(&device, &address).await.unwrap();
    assert_eq!(machine.2.lock().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_is_given_up_for_a_change_that_came_before_its_guard_or_only_in_a_refused_handshake()
{
    for is_stored in [true, false] {
        let mut world = World::emulated();
        let node = world.established();
        let device = world.device();
        let (_mesh, address) = start(&node).await;
        let link = dial(&device, &address).await.unwrap();
        let client = client(&device);
        assert!(timeout(Duration::from_millis(50), client.guard(&link)).await.is_err());
        world.sign(DistrustImage { image: name("umbra") });
        let other = world.node(1, world.machine(1), &world.records, |_| {});
        let (_other, address) = start(&other).await;
        if is_stored {
            device.replica.ingest(world.records.clone()).unwrap();
        }
        let refused = async { assert!(is_stored || dial(&device, &address).await.is_err()) };
        let (why, ()) = tokio::join!(biased; timeout(PATIENCE, client.guard(&link)), refused);
        assert!(matches!(why.unwrap(), MeshError::NotAdmitted(_)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_attests_afresh_under_its_streams_and_is_given_up_on_a_stale_quote() {
    let mut world = World::emulated();
    world.sign(SetTcbPolicy { policy: TcbPolicy { interval: 1, ..TcbPolicy::default() } });
    let mut node = world.established();
    let device = world.device();
    let machine = Arc::new(Repeating(world.machine(0), false.into(), Default::default()));
    let Credential::Node { quotes, .. } = &mut node.credential else { unreachable!() };
    *quotes = Arc::new(QuoteQueue::new(machine.clone()));
    let (_mesh, address) = start(&node).await;
    let link = dial(&device, &address).await.unwrap();
    let first = link.peer().attested().unwrap();
    let mut stream = link.open(&Request::Session).await.unwrap();
    let client = client(&device);
    let guarded = link.clone();
    let guard = tokio::spawn(async move { client.guard(&guarded).await });
    let mut echo = async || {
        tokio::time::sleep(Duration::from_millis(10)).await;
        stream.write_u8(7).await.and(stream.flush().await).and(stream.read_u8().await)
    };
    let renewed = async {
        while machine.2.lock().len() < 3 {
            assert_eq!(echo().await.unwrap(), 7);
        }
    };
    timeout(PATIENCE, renewed).await.unwrap();
    assert_ne!(link.peer().attested().unwrap().evidence(), first.evidence());
    machine.1.store(true, Ordering::Relaxed);
    let why = timeout(PATIENCE, guard).await.unwrap().unwrap();
    assert!(why.to_string().contains("made for another connection"), "{why}");
}
