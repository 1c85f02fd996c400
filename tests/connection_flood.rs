//! A flood of connections, on loopback, from peers that are not in the team.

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

/// The multistream-select messages by which both sides agree on attested TLS.
const NEGOTIATION: &[u8] = b"\x13/multistream/1.0.0\n\x16/umbra/attested-tls/1\n";
const MAX_PENDING_HANDSHAKES: usize = 256;
const MAX_GROWTH_KIB: u64 = 96 << 10;

#[derive(Debug, Clone, Copy)]
enum Behaviour {
    Silent,
    Noisy,
    StallsInTls,
    /// Finishes TLS, claims to be a device, and asks for the node's proof.
    AsksForAQuote,
    /// Finishes TLS, and sends the start of a frame of the largest size.
    StallsInAFrame,
}

const BEHAVIOURS: [Behaviour; 5] = [
    Behaviour::Silent,
    Behaviour::Noisy,
    Behaviour::StallsInTls,
    Behaviour::AsksForAQuote,
    Behaviour::StallsInAFrame,
];

struct Flooder {
    node: SocketAddr,
    team: TeamId,
}

impl Flooder {
    /// Makes `count` connections from `source`, cycling through the behaviours, and leaves them open.
    fn flood(&self, source: Ipv4Addr, count: usize) -> Vec<std::net::TcpStream> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let connect = |behaviour| {
            let connect =
                async { tokio::time::timeout(TIMEOUT, self.connect(source, behaviour)).await };
            runtime.block_on(connect).unwrap().into_std().unwrap()
        };
        BEHAVIOURS.into_iter().cycle().take(count).map(connect).collect()
    }

    async fn connect(&self, source: Ipv4Addr, behaviour: Behaviour) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((source, 0).into()).unwrap();
        let mut socket = socket.connect(self.node).await.unwrap();
        socket.set_nodelay(true).unwrap();
        match behaviour {
            Behaviour::Silent => {}
            // The node may hang up at any byte.
            Behaviour::Noisy => drop(socket.write_all(&umbra_ledger::random::<4096>()).await),
            Behaviour::StallsInTls => {
                // A whole record, with the first 16,000 bytes of a hello of 60,000.
                let start = [0x16, 3, 1, 0x3e, 0x84, 1, 0, 0xea, 0x60];
                socket.write_all(&[NEGOTIATION, &start, &[0; 16_000]].concat()).await.unwrap();
            }
            Behaviour::AsksForAQuote => {
                let mut tls = tls_handshake(&mut socket).await;
                tls.write_all(&self.hello_and_proof()).await.unwrap();
                let mut answer = Vec::new();
                let _ = tls.read_to_end(&mut answer).await;
                String::from_utf8_lossy(&answer).has("refused").lacks("alice");
                // The only quote is the stored one in the node's enrolment, which is part of its hello.
                assert_eq!(memchr::memmem::find_iter(&answer, b"evidence").count(), 1);
            }
            Behaviour::StallsInAFrame => {
                let start = [&(2_u32 << 20).to_be_bytes()[..], &[0; 100 << 10]].concat();
                let mut tls = tls_handshake(&mut socket).await;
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

/// Completes a TLS handshake with a new key.
async fn tls_handshake(socket: &mut TcpStream) -> tokio_rustls::client::TlsStream<&mut TcpStream> {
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
    let team = home.client().team();
    let flooder = Flooder { node: (Ipv4Addr::LOCALHOST, port).into(), team: team.id };
    let is_served = || {
        home.ok("cvm verify gateway");
        home.curl(&format!("https://{HOST}/")).has(" 200 ");
    };
    let descriptors = || std::fs::read_dir(format!("/proc/{gateway}/fd")).unwrap().count();
    is_served();
    let memory = kibibytes(gateway, "VmRSS");
    let open = descriptors();

    let from_elsewhere = std::thread::scope(|scope| {
        let flood = scope.spawn(|| flooder.flood(Ipv4Addr::new(127, 0, 0, 2), 2500));
        while !flood.is_finished() {
            is_served();
        }
        flood.join().unwrap()
    });
    // These fill every slot for pending handshakes, from the address that the members use too.
    let from_here = flooder.flood(Ipv4Addr::LOCALHOST, 1000);
    assert!(descriptors() <= open + MAX_PENDING_HANDSHAKES + 16, "{} descriptors", descriptors());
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
