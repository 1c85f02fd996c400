//! The limits of frames and relays, each at its figure and far past it.

use std::time::Duration;

use serde::Serialize;
use tokio::io::AsyncReadExt;
use umbra_ledger::{PublicKey, cbor};

use super::*;
use crate::relay::Answer;
use crate::wire::{self, Declined, Request};
use crate::{Client, Link, Mesh, MeshError, Multiaddr, NodeConfig};

async fn start(party: &Party, seeds: Vec<Multiaddr>) -> (Mesh, Multiaddr) {
    let Party { key, credential, replica, .. } = party;
    let (key, credential, replica) = (key.clone(), credential.clone(), replica.clone());
    let listen = vec!["/ip4/127.0.0.1/tcp/0".parse().unwrap()];
    let log = umbra_store::AuditLog::open(party.folder.path(), replica.id(), key.clone()).unwrap();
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
    let (node, device) = (world.established(), world.device());
    let (_mesh, address) = start(&node, Vec::new()).await;
    let link = dial(&device, &address).await;
    let fitting = (512 << 10) / cbor::encode(&world.id).len() - 1;
    for (hashes, is_served) in [(fitting + 2, false), (fitting * 10, false), (fitting, true)] {
        let answer = link.ask::<Vec<CvmId>>(&Request::Spread(vec![world.id; hashes])).await;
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
    let (near, device) = (world.established(), world.device());
    let far = world.node(1, world.machine(1), &world.records, |_| {});
    let (_near, address) = start(&near, Vec::new()).await;
    let (_far, link) = (start(&far, vec![address.clone()]).await, dial(&device, &address).await);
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
