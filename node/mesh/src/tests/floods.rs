//! Unknown peers that stall at a host or a locked node, which limit their connections by count
//! alone.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::*;
use crate::hosts::{self, Listener, Report};
use crate::unlock::{self, KeyRequest, Locked};

pub(super) fn allow_descriptors() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

/// Connections that send `opening`, wait for a byte if that is not empty, and then stall.
async fn flood(address: SocketAddr, count: usize, opening: &[u8]) -> Vec<TcpStream> {
    allow_descriptors();
    let mut flood = Vec::new();
    for _ in 0..count {
        let mut socket = TcpStream::connect(address).await.unwrap();
        if !opening.is_empty() {
            socket.write_all(opening).await.unwrap();
            socket.read_u8().await.unwrap();
        }
        flood.push(socket);
    }
    flood
}

async fn is_closed_within(socket: &mut TcpStream, timeout: Duration) -> bool {
    tokio::time::timeout(timeout, socket.read_to_end(&mut Vec::new())).await.is_ok()
}

/// Asserts that the newest `kept` connections are open, and that the next oldest is closed.
async fn assert_keeps(flood: &mut [TcpStream], kept: usize) {
    let oldest = flood.len() - kept;
    assert!(is_closed_within(&mut flood[oldest - 1], Duration::from_secs(20)).await);
    assert!(!is_closed_within(&mut flood[oldest], Duration::from_millis(100)).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flooded_host_serves_a_device_and_keeps_only_the_newest_connections() {
    struct Idle(Summary);
    impl Listener for Idle {
        fn summary(&self) -> Summary {
            self.0.clone()
        }
        fn take(&self, _: Vec<RawRecord>) -> Result<(), String> {
            Ok(())
        }
        fn reports(&self, _: &PublicKey) -> Option<watch::Receiver<BTreeMap<CvmId, Report>>> {
            Some(watch::channel(BTreeMap::new()).1)
        }
    }
    let device = TestTeam::emulated().device();
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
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
    let mut strangers = flood(address, 1000, b"").await;
    hosts::update(&host, &device.key, &device.replica).await.unwrap();
    assert_keeps(&mut strangers, 255).await;
}

#[tokio::test]
async fn a_flooded_locked_node_serves_a_key_holder_and_keeps_only_the_newest_connections() {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let opening = OpeningKey::from_seed(&[6; 32]);
    let address = socket.local_addr().unwrap();
    let team = TestTeam::emulated();
    let evidence = team.machine(0).evidence(&unlock::report_data(&team.id, &opening.public()));
    let offer = KeyRequest { key: opening.public(), evidence };
    tokio::spawn(async move {
        unlock::await_key(socket, &offer, &opening, &team.cvms[0], |_, _| Ok(())).await
    });
    let mut strangers = flood(address, 4200, b"\x10/umbra/unlock/1\n").await;
    let place = format!("/ip4/127.0.0.1/tcp/{}", address.port()).parse().unwrap();
    Locked::find(&[place]).await.unwrap();
    assert_keeps(&mut strangers, 4095).await;
}
