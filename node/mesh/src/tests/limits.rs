//! The limits of frames, links and relays, each tested at the limit and far beyond it.

use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use rustix::process::{Resource, Rlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::attested::handshake::{Channel, Side};
use crate::attested::handshaker::Handshaker;
use crate::wire::{self, Declined, Request, Search, SearchResult};

/// A running node that drops the daemon's requests, and a device with a link to it.
struct Connected {
    team: TestTeam,
    device: TestPeer,
    link: Link,
    address: Multiaddr,
    mesh: Mesh,
    _node: TestPeer,
}

async fn connect(team: TestTeam) -> Connected {
    let node = team.established();
    let device = team.device();
    let (mesh, address) = node.start(Vec::new(), drop).await;
    let link = device.dial(&address).await.unwrap();
    assert!(is_served(&link).await);
    Connected { team, device, link, address, mesh, _node: node }
}

#[tokio::test]
async fn a_response_is_read_up_to_the_limit_and_a_longer_one_is_refused_by_its_length_alone() {
    const LIMIT: usize = 16 << 20;
    // `Ok` and the text's length take nine bytes.
    let mut frame = Vec::new();
    wire::respond(&mut frame, Ok("x".repeat(LIMIT - 9))).await.unwrap();
    assert_eq!(frame[..4], (LIMIT as u32).to_be_bytes());
    wire::read_response::<String>(&mut frame.as_slice()).await.unwrap();
    for length in [LIMIT as u32 + 1, u32::MAX].map(u32::to_be_bytes) {
        let mut endless = length.as_slice().chain(tokio::io::repeat(0)).take(u64::MAX);
        let error = wire::read_response::<String>(&mut endless).await.unwrap_err();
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
    let Connected { team, link, .. } = &connect(TestTeam::emulated()).await;
    let fitting = (512 << 10) / cbor::encode(&team.id).len() - 1;
    for (hashes, is_served) in [(fitting + 2, false), (fitting * 10, false), (fitting, true)] {
        let response = link.propagate(vec![team.cvms[0]; hashes]).await;
        assert_eq!(response.is_ok(), is_served, "{hashes}");
    }
}

/// Continues a search for a key that no node has, and returns how many nodes it has visited in all.
async fn search(link: &Link, visited: usize, hops: u8) -> usize {
    let search = Search { to: key(77).public(), visited: vec![*link.peer().key(); visited], hops };
    let (SearchResult::NotFound(visited), _) = link.relay(search).await.unwrap() else {
        panic!("nobody has that key")
    };
    visited.len()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_search_is_passed_on_until_it_has_had_its_hops_or_its_nodes() {
    let Connected { team, link, address, mesh, .. } = &connect(TestTeam::emulated()).await;
    let far = team.node(1, team.machine(1), &team.records, |_| {});
    let _far = far.start(vec![address.clone()], drop).await;
    let mut links = mesh.links();
    let linked = links.wait_for(|links| !links.is_empty());
    tokio::time::timeout(Duration::from_secs(60), linked).await.unwrap().unwrap();
    // Only the first seven hops may lead to a node other than the target.
    for (visited, hops, after) in
        [(1, 6, 2), (1, 7, 1), (1, 255, 1), (63, 1, 64), (64, 1, 64), (10_000, 1, 64)]
    {
        assert_eq!(search(link, visited, hops).await, after, "{visited} nodes, {hops} hops");
    }
}

#[tokio::test]
async fn a_handshakes_frame_is_read_up_to_the_limit() {
    const LIMIT: u32 = 9 << 20;
    let node = TestTeam::emulated().established();
    let local = node.key.public();
    let remote = key(77).public();
    let handshaker = Handshaker::new(local, node.credential.clone(), node.replica.clone(), None);
    for length in [LIMIT, LIMIT + 1, u32::MAX] {
        let (mut near, mut far) = tokio::io::duplex(2 * LIMIT as usize);
        // `refused` and the text's length take 14 bytes.
        let body = cbor::encode(&crate::attested::messages::Message::Refused(
            "x".repeat(LIMIT as usize - 14),
        ));
        near.write_all(&[&length.to_be_bytes()[..], &body].concat()).await.unwrap();
        let channel = Channel { side: Side::Listener, exporter: [0; 32], local, remote };
        let error = handshaker.attest(&mut far, channel, || {}).await.unwrap_err();
        assert_eq!(error.to_string().contains("over the limit"), length > LIMIT, "{error:.99}");
        assert_eq!(error.is_refusal(), length == LIMIT);
    }
}

async fn is_served(link: &Link) -> bool {
    link.propagate(Vec::new()).await.is_ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peers_syncs_and_streams_wait_their_turn_past_each_limit() {
    let Connected { device, link, .. } = &connect(TestTeam::emulated()).await;
    let request = Request::Sync(device.replica.summary());
    let mut served = try_join_all((0..8).map(|_| link.open(&request))).await.unwrap();
    try_join_all(served.iter_mut().map(wire::read_response::<wire::SyncMessage>)).await.unwrap();
    let mut waiting = try_join_all((0..200).map(|_| link.open(&request))).await.unwrap();
    assert!(is_served(link).await);
    assert!(waiting.iter_mut().all(|it| it.read_u8().now_or_never().is_none()));
    drop((served, waiting));
    link.sync(&device.replica).await.unwrap();

    let mut open = Vec::new();
    for _ in 0..60 {
        open.extend(try_join_all((0..100).map(|_| link.open(&Request::Health))).await.unwrap());
    }
    let mut late = Box::pin(is_served(link));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut late).await.is_err());
    open.pop();
    assert!(late.await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_has_connections_up_to_the_limit_and_another_peer_has_its_own() {
    let Connected { team, device, address, .. } = &connect(TestTeam::emulated()).await;
    // The device has one link already.
    assert_served_up_to(255, 259, &[device.client()], address).await;
    assert!(is_served(&team.newcomer(team.machine(1)).dial(address).await.unwrap()).await);
}

#[ignore = "makes over 4,000 attested connections, which takes minutes"]
#[tokio::test(flavor = "multi_thread")]
async fn a_node_admits_connections_up_to_the_limit() {
    super::floods::allow_descriptors();
    // Both ends of each connection are in this process.
    let cap = Some(4 << 30);
    setrlimit(Resource::Data, Rlimit { current: cap, maximum: cap }).unwrap();
    let mut team = TestTeam::emulated();
    let bots = Vec::from_iter((100..120).map(key));
    for (number, bot) in bots.iter().enumerate() {
        let proof = consent(bot, &team.id, &key(0).public());
        team.sign(AddBot { name: name(&format!("bot{number}")), device: bot.public(), proof });
    }
    let Connected { device, address, .. } = &connect(team).await;
    let client = |key| Client::new(key, Credential::Device, device.replica.clone());
    // The admin's device has one link already.
    assert_served_up_to(4095, 4199, &Vec::from_iter(bots.into_iter().map(client)), address).await;
}

/// Connects `attempts` times, by each of `clients` in turn. Only the first `limit` must be served.
async fn assert_served_up_to(limit: usize, attempts: usize, clients: &[Client], node: &Multiaddr) {
    let mut links = Vec::new();
    for (count, client) in (1..=attempts).zip(clients.iter().cycle()) {
        if let Ok((link, _)) = client.connect(node).await
            && is_served(&link).await
        {
            links.push(link);
        }
        assert_eq!(links.len(), count.min(limit));
    }
}

#[tokio::test]
async fn a_websocket_message_that_carries_the_mesh_is_read_up_to_the_limit() {
    use futures::{AsyncReadExt, AsyncWriteExt, StreamExt};
    use libp2p::core::transport::{DialOpts, ListenerId, PortUse};
    use libp2p::{Transport, core::Endpoint};

    const LIMIT: usize = 128 << 10;
    let [mut listener, mut dialer] = [false; 2].map(crate::transport::carrier::direct);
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
