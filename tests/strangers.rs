//! Thousands of connections, on loopback, from those whom the team does not know.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ciborium::{Value, cbor};
use libp2p::identity::Keypair;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use umbra_ledger::TeamId;

use crate::harness::origin::Origin;
use crate::harness::*;

/// How both sides agree on the security upgrade.
const NEGOTIATION: &[u8] = b"\x13/multistream/1.0.0\n\x16/umbra/attested-tls/1\n";
/// How many strangers' connections a node keeps.
const SEATS: usize = 256;
const MAX_GROWTH_KIB: u64 = 96 << 10;

#[derive(Debug, Clone, Copy)]
enum Manner {
    Silent,
    Noisy,
    StallsInTls,
    /// It finishes TLS, says that it is a device, and asks for the node's proof.
    AsksForAQuote,
    /// It finishes TLS, and sends the start of a frame of the largest size.
    StallsInAFrame,
}

const MANNERS: [Manner; 5] = [
    Manner::Silent,
    Manner::Noisy,
    Manner::StallsInTls,
    Manner::AsksForAQuote,
    Manner::StallsInAFrame,
];

struct Strangers {
    node: SocketAddr,
    team: TeamId,
}

impl Strangers {
    /// Makes `count` connections from `source`, in each manner by turns, and leaves them open.
    fn crowd(&self, source: Ipv4Addr, count: usize) -> Vec<std::net::TcpStream> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let visit = |manner| {
            let visit = async { tokio::time::timeout(PATIENCE, self.visit(source, manner)).await };
            runtime.block_on(visit).unwrap().into_std().unwrap()
        };
        MANNERS.into_iter().cycle().take(count).map(visit).collect()
    }

    async fn visit(&self, source: Ipv4Addr, manner: Manner) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((source, 0).into()).unwrap();
        let mut socket = socket.connect(self.node).await.unwrap();
        socket.set_nodelay(true).unwrap();
        match manner {
            Manner::Silent => {}
            // The node may hang up at any byte.
            Manner::Noisy => drop(socket.write_all(&umbra_ledger::random::<4096>()).await),
            Manner::StallsInTls => {
                // A whole record, with the first 16,000 bytes of a hello of 60,000.
                let start = [0x16, 3, 1, 0x3e, 0x84, 1, 0, 0xea, 0x60];
                socket.write_all(&[NEGOTIATION, &start, &[0; 16_000]].concat()).await.unwrap();
            }
            Manner::AsksForAQuote => {
                let mut tls = secure(&mut socket).await;
                tls.write_all(&self.hello_and_proof()).await.unwrap();
                let mut answer = Vec::new();
                let _ = tls.read_to_end(&mut answer).await;
                String::from_utf8_lossy(&answer).has("refused").lacks("alice");
                // Its hello has its enrolment, with the quote that it made for that.
                assert_eq!(memchr::memmem::find_iter(&answer, b"evidence").count(), 1);
            }
            Manner::StallsInAFrame => {
                let start = [&(2_u32 << 20).to_be_bytes()[..], &[0; 100 << 10]].concat();
                let mut tls = secure(&mut socket).await;
                let _ = (tls.write_all(&start).await, tls.flush().await);
            }
        }
        socket
    }

    fn hello_and_proof(&self) -> Vec<u8> {
        let team = self.team;
        let bytes = |length| Value::Bytes(vec![0; length]);
        let hello = cbor!({"hello" => {
            "version" => 1, "team" => team, "nonce" => bytes(32), "claim" => "device",
            "summary" => [team], "collateral" => [],
        }});
        let proof = cbor!({"proof" => {
            "evidence" => {"quote" => bytes(0), "event_log" => bytes(0)}, "collateral" => [],
        }});
        let bodies = [hello, proof].map(|it| umbra_ledger::cbor::encode(&it.unwrap()));
        bodies.map(|body| [&(body.len() as u32).to_be_bytes()[..], &body].concat()).concat()
    }
}

/// Goes through TLS with a new key.
async fn secure(socket: &mut TcpStream) -> tokio_rustls::client::TlsStream<&mut TcpStream> {
    socket.write_all(NEGOTIATION).await.unwrap();
    socket.read_exact(&mut [0; NEGOTIATION.len()]).await.unwrap();
    let config = libp2p::tls::make_client_config(&Keypair::generate_ed25519(), None).unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    connector.connect(Ipv4Addr::UNSPECIFIED.into(), socket).await.unwrap()
}

#[test]
fn thousands_of_strangers_cost_a_node_no_quote_little_memory_and_no_service() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let origin = Origin::start();
    let home = Home::new().with("UMBRA_LOG", "debug");
    home.ok("up --name alice");
    home.attach("work", &format!("{ALLOW}\n{}", origin.listed_as(HOST)));
    let gateway = home.pid("gateway");
    let address = home.address("gateway");
    let port = address.split('/').nth(4).unwrap().parse().unwrap();
    let team = umbra_device::Home::at(home.path()).team(None).unwrap().team();
    let strangers = Strangers { node: (Ipv4Addr::LOCALHOST, port).into(), team: team.id };
    let is_served = || {
        home.ok("cvm verify gateway");
        home.curl(&format!("https://{HOST}/")).has(" 200 ");
    };
    let descriptors = || std::fs::read_dir(format!("/proc/{gateway}/fd")).unwrap().count();
    is_served();
    let memory = kibibytes(gateway, "VmRSS");
    let open = descriptors();

    let from_elsewhere = std::thread::scope(|scope| {
        let crowd = scope.spawn(|| strangers.crowd(Ipv4Addr::new(127, 0, 0, 2), 2500));
        while !crowd.is_finished() {
            is_served();
        }
        crowd.join().unwrap()
    });
    // These take every seat in the name of the members' own address.
    let from_here = strangers.crowd(Ipv4Addr::LOCALHOST, 1000);
    assert!(descriptors() <= open + SEATS + 16, "{} descriptors", descriptors());
    is_served();
    let growth = kibibytes(gateway, "VmHWM") - memory;
    println!("the gateway held {memory} KiB, and at most {growth} KiB more");
    assert!(growth < MAX_GROWTH_KIB, "it grew by {growth} KiB");
    drop((from_elsewhere, from_here));

    let log = std::fs::read_to_string(format!("/proc/{gateway}/fd/2")).unwrap();
    let quoted: std::collections::BTreeSet<&str> =
        log.lines().filter_map(|line| Some(line.split_once("a quote is wanted for ")?.1)).collect();
    let dev = team.live_cvms().find(|it| it.name.as_str() == "dev").unwrap();
    let known = [team.devices[0].key, dev.node().unwrap().key].map(|key| format!("{key:?}"));
    assert_eq!(quoted, known.iter().map(String::as_str).collect());
    assert_eq!(log.matches("refused peer").count(), 1);
    assert_eq!(column(&home.json("audit events --action peer.refuse"), "actor"), ["stranger"]);
}
