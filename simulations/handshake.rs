//! What an attested connection costs under the emulator, beside one with libp2p's plain TLS.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use harness::Home;
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::swarm::{self, SwarmEvent, dummy};
use libp2p::{Swarm, Transport, tcp, tls, yamux};
use umbra_attest::{Emulator, QuoteQueue, enrolment_report_data};
use umbra_ledger::act::{CvmRole, Enrol, consent};
use umbra_ledger::{Purpose, Record, SigningKey, Ticket};
use umbra_mesh::{Client, Credential};
use umbra_store::Replica;

const ROUNDS: usize = 201;

#[tokio::main]
async fn main() {
    let home = Home::founded();
    let address = home.address("gateway").parse().unwrap();
    let ticket: Ticket = home.ok("cvm launch --provider manual").parse().unwrap();
    let replica =
        Arc::new(Replica::open(&home.file(""), ticket.team, umbra_store::Clock::system()).unwrap());
    let seed = umbra_store::files::seed(&home.path().join("device.key")).unwrap();
    let device = Client::new(SigningKey::from_seed(&seed), Credential::Device, replica.clone());
    let node = enrolled(&ticket, &replica);
    for client in [&device, &node] {
        client.connect(&address).await.unwrap().0.sync(&replica).await.unwrap();
    }
    // The first sync gave the replica the launch, and so it can now take the enrolment.
    let node = enrolled(&ticket, &replica);
    node.connect(&address).await.unwrap().0.sync(&replica).await.unwrap();

    let mut listener = plain();
    listener.listen_on("/ip4/127.0.0.1/tcp/0".parse().unwrap()).unwrap();
    let SwarmEvent::NewListenAddr { address: bare, .. } = listener.select_next_some().await else {
        unreachable!()
    };
    tokio::spawn(listener.count());
    let peer = median(async || {
        let mut dialer = plain();
        dialer.dial(bare.clone()).unwrap();
        assert!(matches!(
            dialer.select_next_some().await,
            SwarmEvent::ConnectionEstablished { .. }
        ));
    })
    .await;
    println!(
        "| Connection | Median | Ratio to plain TLS |\n|---|---|---|\n| Plain libp2p TLS | {peer:.1?} | 1 |"
    );
    for (name, client) in
        [("Device to node, one quote", device), ("Node to node, two quotes", node)]
    {
        let ours = median(async || drop(client.connect(&address).await.unwrap())).await;
        println!("| {name} | {ours:.1?} | {:.1} |", ours.div_duration_f64(peer));
    }
}

fn enrolled(ticket: &Ticket, replica: &Arc<Replica>) -> Client {
    let Purpose::Boot { cvm, ref image, .. } = ticket.purpose else { unreachable!() };
    let team = ticket.team;
    let key = SigningKey::from_seed(&[1; 32]);
    let machine = Emulator::boot(&team, &cvm, CvmRole::Dev, image, None);
    let evidence = machine.evidence(&enrolment_report_data(&team, &key.public(), None));
    let enrol = Enrol {
        cvm,
        sealing: None,
        evidence: evidence.into(),
        proof: consent(&ticket.key, &team, &key.public()),
    };
    let enrolment =
        Record::sign(&key, Some(team), vec![cvm.record()], 0, &enrol.into()).unwrap().raw().clone();
    if replica.team().is_some() {
        replica.ingest(vec![enrolment.clone()]).unwrap();
    }
    let quotes = Arc::new(QuoteQueue::new(Arc::new(machine)));
    Client::new(key, Credential::Node { enrolment, quotes }, replica.clone())
}

fn plain() -> Swarm<dummy::Behaviour> {
    let keypair = Keypair::generate_ed25519();
    let transport = tcp::tokio::Transport::new(tcp::Config::new().nodelay(true))
        .upgrade(Version::V1Lazy)
        .authenticate(tls::Config::new(&keypair).unwrap())
        .multiplex(yamux::Config::default());
    let id = keypair.public().to_peer_id();
    let config = swarm::Config::with_tokio_executor();
    Swarm::new(transport.boxed(), dummy::Behaviour, id, config)
}

async fn median(connect: impl AsyncFn()) -> Duration {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        connect().await;
        times.push(start.elapsed());
    }
    times.sort();
    times[ROUNDS / 2]
}
