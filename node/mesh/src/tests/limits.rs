//! The limits of frames, links and relays, each at its figure and far past it.

use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use umbra_ledger::{PublicKey, cbor};

use super::*;
use crate::gate::Gate;
use crate::handshake::{Channel, Side};
use crate::relay::Answer;
use crate::wire::{self, Declined, Request};
use crate::{Client, Link, Mesh, MeshError, Multiaddr, NodeConfig, sync};

async fn start(party: &Party, seeds: Vec<Multiaddr>) -> (Mesh, Multiaddr) {
    let Party { key, credential, replica, .. } = party;
    let key = key.clone();
    let credential = credential.clone();
    let replica = replica.clone();
    let listen = vec!["/ip4/127.0.0.1/tcp/0".parse().unwrap()];
    let log = umbra_store::AuditLog::open(
        party.folder.path(),
        replica.id(),
        key.clone(),
        umbra_store::Clock::system(),
    )
    .unwrap();
    let config = NodeConfig { key, credential, replica, log, listen, seeds };
    let mesh = Mesh::start(config, drop).await.unwrap();
    let address = mesh.addresses().borrow()[0].clone();
    (mesh, address)
}

async fn dial(party: &Party, address: &Multiaddr) -> Link {
    let client = Client::new(party.key.clone(), party.credential.clone(), party.replica.clone());
    client.connect(address).await.unwrap().0
}

#[tokio::test]
async fn an_answer_is_read_up_to_the_limit_and_a_longer_one_is_refused_by_its_length_alone() {
    const LIMIT: usize = 16 << 20;
    // `Ok` and the text's length take nine bytes.
    let mut frame = Vec::new();
    wire::answer(&mut frame, Ok("x".repeat(LIMIT - 9))).await.unwrap();
    assert_eq!(frame[..4], (LIMIT as u32).to_be_bytes());
    wire::answered::<String>(&mut frame.as_slice()).await.unwrap();
    for length in [LIMIT as u32 + 1, u32::MAX].map(u32::to_be_bytes) {
        let mut endless = length.as_slice().chain(tokio::io::repeat(0)).take(u64::MAX);
        let error = wire::answered::<String>(&mut endless).await.unwrap_err();
        assert!(error.to_string().contains("over the limit of 16777216"), "{error}");
        assert_eq!(u64::MAX - endless.limit(), 4);
    }
    for length in [2000, 1_000_000] {
        let shown = MeshError::from(Declined::Failed("x".repeat(length))).to_string();
        assert_eq!(shown.matches('x').count(), 2000);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_serves_a_request_up_to_the_limit_and_goes_on_after_a_longer_one() {
    let world = World::emulated();
    let node = world.established();
    let device = world.device();
    let (_mesh, address) = start(&node, Vec::new()).await;
    let link = dial(&device, &address).await;
    let fitting = (512 << 10) / cbor::encode(&world.id).len() - 1;
    for (hashes, is_served) in [(fitting + 2, false), (fitting * 10, false), (fitting, true)] {
        let answer = link.propagate(vec![world.cvms[0]; hashes]).await;
        assert_eq!(answer.is_ok(), is_served, "{hashes}");
    }
}

/// How many nodes have been asked once a search for nobody, which has come so far, has ended.
async fn search(link: &Link, visited: usize, hops: u8) -> usize {
    #[derive(Serialize)]
    struct Search {
        to: PublicKey,
        visited: Vec<PublicKey>,
        hops: u8,
    }
    let search = Search { to: key(77).public(), visited: vec![*link.peer().key(); visited], hops };
    let request = Request::Relay(cbor::decode(&cbor::encode(&search)).unwrap());
    let (Answer::NotFound(visited), _) = link.ask(&request).await.unwrap() else {
        panic!("nobody has that key")
    };
    visited.len()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_search_is_passed_on_until_it_has_had_its_hops_or_its_nodes() {
    let world = World::emulated();
    let near = world.established();
    let device = world.device();
    let far = world.node(1, world.machine(1), &world.records, |_| {});
    let (_near, address) = start(&near, Vec::new()).await;
    let _far = start(&far, vec![address.clone()]).await;
    let link = dial(&device, &address).await;
    let linked = async {
        while search(&link, 1, 1).await == 1 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), linked).await.unwrap();
    // The seventh hop is the last to a node that is not the one sought.
    for (visited, hops, after) in
        [(1, 6, 2), (1, 7, 1), (1, 255, 1), (63, 1, 64), (64, 1, 64), (10_000, 1, 64)]
    {
        assert_eq!(search(&link, visited, hops).await, after, "{visited} nodes, {hops} hops");
    }
}

#[tokio::test]
async fn a_handshakes_frame_is_read_up_to_the_limit() {
    const LIMIT: u32 = 2 << 20;
    let node = World::emulated().established();
    let local = node.key.public();
    let remote = key(77).public();
    let gate = Gate::new(local, node.credential.clone(), node.replica.clone(), None);
    for length in [LIMIT, LIMIT + 1, u32::MAX] {
        let (mut near, mut far) = tokio::io::duplex(2 * LIMIT as usize);
        // `refused` and the text's length take 14 bytes.
        let body =
            cbor::encode(&crate::handshake::Message::Refused("x".repeat(LIMIT as usize - 14)));
        near.write_all(&[&length.to_be_bytes()[..], &body].concat()).await.unwrap();
        let channel = Channel { side: Side::Listener, exporter: [0; 32], local, remote };
        let error = gate.attest(&mut far, channel, || {}).await.unwrap_err();
        assert_eq!(error.to_string().contains("over the limit"), length > LIMIT, "{error:.99}");
        assert_eq!(error.is_refusal(), length == LIMIT);
    }
}

async fn is_served(link: &Link) -> bool {
    link.propagate(Vec::new()).await.is_ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peers_syncs_and_streams_wait_their_turn_past_each_limit() {
    let world = World::emulated();
    let node = world.established();
    let device = world.device();
    let (_mesh, address) = start(&node, Vec::new()).await;
    let link = dial(&device, &address).await;
    let request = Request::Sync(device.replica.summary());
    let served = try_join_all((0..8).map(|_| link.ask::<sync::Message>(&request))).await.unwrap();
    let mut waiting = try_join_all((0..200).map(|_| link.open(&request))).await.unwrap();
    assert!(is_served(&link).await);
    assert!(waiting.iter_mut().all(|it| it.read_u8().now_or_never().is_none()));
    drop((served, waiting));
    link.sync(&device.replica).await.unwrap();

    let mut open = Vec::new();
    for _ in 0..60 {
        open.extend(try_join_all((0..100).map(|_| link.open(&Request::Health))).await.unwrap());
    }
    let mut late = Box::pin(is_served(&link));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut late).await.is_err());
    open.pop();
    assert!(late.await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_has_connections_up_to_the_limit_and_another_peer_has_its_own() {
    let world = World::emulated();
    let node = world.established();
    let device = world.device();
    let (_mesh, address) = start(&node, Vec::new()).await;
    let client = Client::new(device.key.clone(), Credential::Device, device.replica.clone());
    let mut links = Vec::new();
    for count in 1..=260 {
        if let Ok((link, _)) = client.connect(&address).await
            && is_served(&link).await
        {
            links.push(link);
        }
        assert_eq!(links.len(), count.min(256));
    }
    assert!(is_served(&dial(&world.newcomer(world.machine(1)), &address).await).await);
}

#[ignore = "makes over 4,000 attested connections, which takes minutes"]
#[tokio::test(flavor = "multi_thread")]
async fn a_node_admits_connections_up_to_the_limit() {
    super::crowds::allow_descriptors();
    // Both ends of each connection are in this process.
    let cap = Some(4 << 30);
    setrlimit(Resource::Data, Rlimit { current: cap, maximum: cap }).unwrap();
    let mut world = World::emulated();
    let bots = Vec::from_iter((100..120).map(key));
    for (number, bot) in bots.iter().enumerate() {
        let proof = consent(bot, &world.id, &key(0).public());
        world.sign(AddBot { name: name(&format!("bot{number}")), device: bot.public(), proof });
    }
    let node = world.established();
    let device = world.device();
    let (_mesh, address) = start(&node, Vec::new()).await;
    let clients =
        bots.into_iter().map(|it| Client::new(it, Credential::Device, device.replica.clone()));
    let clients = Vec::from_iter(clients);
    let mut links = Vec::new();
    for (count, client) in (1..=4200).zip(clients.iter().cycle()) {
        if let Ok((link, _)) = client.connect(&address).await
            && is_served(&link).await
        {
            links.push(link);
        }
        assert_eq!(links.len(), count.min(4096));
    }
}

#[tokio::test]
async fn a_websocket_message_that_carries_the_mesh_is_read_up_to_the_limit() {
    use futures::{AsyncReadExt, AsyncWriteExt, StreamExt};
    use libp2p::core::transport::{DialOpts, ListenerId, PortUse};
    use libp2p::{Transport, core::Endpoint};

    const LIMIT: usize = 128 << 10;
    let [mut listener, mut dialer] = [false; 2].map(crate::transport::direct);
    listener.listen_on(ListenerId::next(), "/ip4/127.0.0.1/tcp/0/ws".parse().unwrap()).unwrap();
    let address = listener.next().await.unwrap().into_new_address().unwrap();
    for length in [LIMIT, LIMIT + 1, 100 * LIMIT] {
        let options = DialOpts { role: Endpoint::Dialer, port_use: PortUse::New };
        let dialling = dialer.dial(address.clone(), options).unwrap();
        tokio::spawn(async move {
            let mut io = dialling.await.unwrap();
            let _ = (io.write_all(&vec![0; length]).await, io.flush().await);
            io.read(&mut [0]).await
        });
        let mut io = listener.next().await.unwrap().into_incoming().unwrap().0.await.unwrap();
        assert_eq!(io.read_exact(&mut vec![0; length]).await.is_ok(), length == LIMIT, "{length}");
    }
}
