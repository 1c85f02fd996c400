//! Strangers who stall at a host or a locked node, which have no lobby.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::hosts::{self, Listener, Report};
use crate::unlock::{self, Locked, Offer};

pub(super) fn allow_descriptors() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

/// Connections that send `opening`, wait for a byte if that is not empty, and then stall.
async fn crowd(address: SocketAddr, count: usize, opening: &[u8]) -> Vec<TcpStream> {
    allow_descriptors();
    let mut crowd = Vec::new();
    for _ in 0..count {
        let mut socket = TcpStream::connect(address).await.unwrap();
        if !opening.is_empty() {
            socket.write_all(opening).await.unwrap();
            socket.read_u8().await.unwrap();
        }
        crowd.push(socket);
    }
    crowd
}

async fn is_closed_within(socket: &mut TcpStream, patience: Duration) -> bool {
    tokio::time::timeout(patience, socket.read_to_end(&mut Vec::new())).await.is_ok()
}

/// Asserts that the newest `kept` are open, and that the one before them is not.
async fn keeps(crowd: &mut [TcpStream], kept: usize) {
    let oldest = crowd.len() - kept;
    assert!(is_closed_within(&mut crowd[oldest - 1], Duration::from_secs(20)).await);
    assert!(!is_closed_within(&mut crowd[oldest], Duration::from_millis(100)).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_hears_a_teller_through_any_crowd_and_keeps_only_the_newest_of_it() {
    struct Idle(Summary);
    impl Listener for Idle {
        fn summary(&self) -> Summary {
            self.0.clone()
        }
        fn take(&self, _: Vec<RawRecord>) -> Result<(), String> {
            Ok(())
        }
        fn reports(&self, _: &PublicKey) -> Option<Vec<Report>> {
            Some(Vec::new())
        }
    }
    let device = World::emulated().device();
    let socket = TcpListener::bind("127.0.0.1:0").await;
    let socket = socket.unwrap();
    let idle = Arc::new(Idle(device.replica.summary()));
    let address = socket.local_addr().unwrap();
    tokio::spawn(async { hosts::listen(socket, &key(5), idle).await });
    let host = Host {
        id: Hash([0; 32]),
        name: name("host"),
        address: format!("/ip4/127.0.0.1/tcp/{}", address.port()),
        key: key(5).public(),
        sealing: OpeningKey::from_seed(&[6; 32]).public(),
        removed: false,
    };
    let mut strangers = crowd(address, 1000, b"").await;
    hosts::tell(&host, &device.key, &device.replica).await.unwrap();
    keeps(&mut strangers, 255).await;
}

#[tokio::test]
async fn a_locked_node_greets_a_keeper_through_any_crowd_and_keeps_only_the_newest_of_it() {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let opening = OpeningKey::from_seed(&[6; 32]);
    let address = socket.local_addr().unwrap();
    let world = World::emulated();
    let evidence = world.machine(0).evidence(&unlock::report_data(&world.id, &opening.public()));
    let offer = Offer { key: opening.public(), evidence };
    tokio::spawn(async move {
        unlock::await_key(socket, (&offer, &opening), &world.cvms[0], |_, _| Ok(())).await
    });
    let mut strangers = crowd(address, 4200, b"\x10/umbra/unlock/1\n").await;
    let place = format!("/ip4/127.0.0.1/tcp/{}", address.port()).parse().unwrap();
    Locked::find(&[place]).await.unwrap();
    keeps(&mut strangers, 4095).await;
}
