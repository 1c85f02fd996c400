//! A running node on loopback, with honest peers and with peers that break the protocol.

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
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use umbra_attest::{QuoteError, ReportData};

use super::*;
use crate::Call;
use crate::wire::Health;

const TIMEOUT: Duration = Duration::from_secs(60);
/// How both sides of multistream-select agree on the security upgrade.
const NEGOTIATION: &[u8] = b"\x13/multistream/1.0.0\n\x16/umbra/attested-tls/1\n";

/// Starts a node that echoes the bytes of a session.
async fn start(node: &TestPeer) -> (Mesh, Multiaddr) {
    let echo = |incoming: Incoming| {
        let Call::Session(responder) = incoming.call else { return };
        let (mut from, mut to) = tokio::io::split(responder.into_stream());
        tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
    };
    node.start(Vec::new(), echo).await
}

fn keypair(peer: &TestPeer) -> Keypair {
    Keypair::ed25519_from_bytes(*peer.key.seed()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_that_offers_plain_libp2p_tls_gets_no_connection_though_its_key_is_a_members() {
    let team = TestTeam::emulated();
    let node = team.established();
    let device = team.device();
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
    device.dial(&address).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_device_gets_a_new_quote_when_the_earlier_one_no_longer_passes() {
    let team = TestTeam::emulated();
    let node = team.established();
    let device = team.device();
    let (_mesh, address) = start(&node).await;
    let cache = umbra_store::QuoteCache(device.folder.path().join("quotes"));
    let client = crate::Client::new(device.key, device.credential, device.replica);
    let client = client.resuming(cache.clone());
    client.connect(&address).await.unwrap();
    let mut earlier = cache.get(&node.key.public()).unwrap();
    earlier.evidence.quote.truncate(100);
    cache.set(&node.key.public(), &earlier);
    client.connect(&address).await.unwrap();
    assert!(cache.get(&node.key.public()).unwrap().evidence.quote.len() > 100);
}

/// The attacker has both ends' keys, which is far more than a real one would have.
#[tokio::test(flavor = "multi_thread")]
async fn a_machine_in_the_middle_gets_no_connection_and_reads_nothing_hidden() {
    let team = TestTeam::emulated();
    let node = team.established();
    let peer = team.newcomer(team.machine(1));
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
    let (dialled, read) = tokio::join!(peer.dial(&middle), relay);
    assert!(dialled.unwrap_err().to_string().contains("made for another connection"));
    assert!(String::from_utf8_lossy(&read).contains("alice") && !reveals(&read));

    peer.dial(&address).await.unwrap().sync(&peer.replica).await.unwrap();
    assert!(peer.replica.team().unwrap().profile(&name(HIDDEN)).is_some());
}

/// A machine that makes honest quotes until it is told to repeat its last one.
struct Repeating {
    emulator: Emulator,
    repeats: AtomicBool,
    quotes: parking_lot::Mutex<Vec<Evidence>>,
}

impl Repeating {
    fn install(node: &mut TestPeer, emulator: Emulator) -> Arc<Self> {
        let machine =
            Arc::new(Self { emulator, repeats: false.into(), quotes: Default::default() });
        let Credential::Node { quotes, .. } = &mut node.credential else { unreachable!() };
        *quotes = Arc::new(QuoteQueue::new(machine.clone()));
        machine
    }
}

impl Quoter for Repeating {
    fn quote(&self, data: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        let mut quotes = self.quotes.lock();
        if !self.repeats.load(Ordering::Relaxed) {
            quotes.push(self.emulator.evidence(&data));
        }
        Box::pin(std::future::ready(Ok(quotes.last().unwrap().clone())))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn strangers_cost_no_quote_whatever_they_claim_and_a_member_costs_one() {
    let team = TestTeam::emulated();
    let mut node = team.established();
    let device = team.device();
    let machine = Repeating::install(&mut node, team.machine(0));
    let (_mesh, address) = start(&node).await;
    let stolen = team.newcomer(team.machine(1)).credential;
    for credential in [Credential::Device, Credential::Joiner(None, key(20).into()), stolen] {
        let stranger = team.peer(key(21), credential, &team.records);
        assert!(stranger.dial(&address).await.unwrap_err().is_refusal());
    }
    assert_eq!(machine.quotes.lock().len(), 0);
    device.dial(&address).await.unwrap();
    assert_eq!(machine.quotes.lock().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_node_that_is_ahead_of_its_launch_record_is_admitted_once_that_arrives() {
    let team = TestTeam::emulated();
    let (launch, earlier) = team.records.split_last().unwrap();
    let node = team.node(0, team.machine(0), earlier, |_| {});
    let newcomer = team.newcomer(team.machine(1));
    let (_mesh, address) = start(&node).await;
    assert!(newcomer.dial(&address).await.unwrap_err().is_refusal());

    let mut dial = std::pin::pin!(newcomer.dial(&address));
    assert!(timeout(Duration::from_millis(300), &mut dial).await.is_err());
    node.replica.ingest(vec![launch.clone()]).unwrap();
    dial.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_closes_for_a_change_that_precedes_its_guard_or_comes_in_a_refused_handshake() {
    for is_stored in [true, false] {
        let mut team = TestTeam::emulated();
        let node = team.established();
        let device = team.device();
        let (_mesh, address) = start(&node).await;
        let link = device.dial(&address).await.unwrap();
        let client = device.client();
        assert!(timeout(Duration::from_millis(50), client.guard(&link)).await.is_err());
        team.sign(DistrustImage { image: name("umbra") });
        let other = team.node(1, team.machine(1), &team.records, |_| {});
        let (_other, address) = start(&other).await;
        if is_stored {
            device.replica.ingest(team.records.clone()).unwrap();
        }
        let refused = async { assert!(is_stored || device.dial(&address).await.is_err()) };
        let (why, ()) = tokio::join!(biased; timeout(TIMEOUT, client.guard(&link)), refused);
        assert!(matches!(why.unwrap(), MeshError::NotAdmitted(_)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_reattests_while_its_streams_run_and_closes_on_a_stale_quote() {
    let mut team = TestTeam::emulated();
    team.sign(SetTcbPolicy { policy: TcbPolicy { interval: 1, ..TcbPolicy::default() } });
    let mut node = team.established();
    let device = team.device();
    let machine = Repeating::install(&mut node, team.machine(0));
    let (_mesh, address) = start(&node).await;
    let link = device.dial(&address).await.unwrap();
    let first = link.peer().attested().unwrap();
    let mut stream = link.request_session().await.unwrap().into_stream();
    let client = device.client();
    let guarded = link.clone();
    let guard = tokio::spawn(async move { client.guard(&guarded).await });
    let mut echo = async || {
        tokio::time::sleep(Duration::from_millis(10)).await;
        stream.write_u8(7).await.and(stream.flush().await).and(stream.read_u8().await)
    };
    let renewed = async {
        while machine.quotes.lock().len() < 3 {
            assert_eq!(echo().await.unwrap(), 7);
        }
    };
    timeout(TIMEOUT, renewed).await.unwrap();
    assert_ne!(link.peer().attested().unwrap().evidence(), first.evidence());
    machine.repeats.store(true, Ordering::Relaxed);
    let why = timeout(TIMEOUT, guard).await.unwrap().unwrap();
    assert!(why.to_string().contains("made for another connection"), "{why}");
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_for_health_takes_one_request_and_polls_only_a_version_1_node() {
    for sends_updates in [true, false] {
        let team = TestTeam::emulated();
        let node = team.established();
        let ready = watch::Sender::new(false);
        let changes = watch::Sender::new(());
        let reads = watch::Sender::new(0);
        let requests = watch::Sender::new(0);
        let shared = (ready.clone(), changes.clone(), reads.clone(), requests.clone());
        let serve = move |incoming: Incoming| {
            let (ready, changes, reads, requests) = shared.clone();
            let Call::Health(mut responder) = incoming.call else { return };
            requests.send_modify(|count| *count += 1);
            let health = move || {
                let ready = *ready.borrow();
                reads.send_modify(|count| *count += 1);
                Health { ready, ..Health::default() }
            };
            tokio::spawn(async move {
                match sends_updates {
                    true => responder.send_updates(health, changes.subscribe()).await,
                    false => responder.send(Ok(health())).await,
                }
            });
        };
        let (_mesh, address) = node.start(Vec::new(), serve).await;
        let device = team.device();
        let link = device.dial(&address).await.unwrap();
        let become_ready = async {
            reads.subscribe().wait_for(|count| *count > 0).await.unwrap();
            ready.send_replace(true);
            changes.send_replace(());
        };
        let (health, ()) =
            tokio::join!(timeout(TIMEOUT, link.wait_for_health(|it| it.ready)), become_ready);
        assert!(health.unwrap().unwrap().ready);
        assert_eq!(*requests.borrow(), if sends_updates { 1 } else { 2 });
    }
}
