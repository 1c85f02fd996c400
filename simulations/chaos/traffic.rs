//! One sandbox's requests, each to a path of its own.
//!
//! The client is a thread in the sandbox's network. So it outlives sessions, nodes and the sandbox
//! itself, and no request is ever sent without a note of it.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use reqwest::{Certificate, Client, Proxy};

use crate::clock;
use crate::edits::Rules;
use crate::evidence::{Aim, Sent};
use crate::harness::{HOST, leaked_key};
use crate::site::Server;

/// The node's address inside its sandbox.
const NODE: [u8; 4] = [198, 18, 0, 1];
const PATIENCE: Duration = Duration::from_secs(5);
/// How often the next request goes on the same connection.
const KEEP_ALIVE: f64 = 0.9;

/// Sends about two requests a second until the run is stopped. Gives them by their paths.
pub(crate) fn keep_asking(
    server: &Server,
    rules: &Rules,
    mut random: StdRng,
) -> Vec<(String, Sent)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut kept = None;
    let mut sent = Vec::new();
    while clock::sleep(Duration::from_millis(random.random_range(0..1000))).is_some() {
        let Some(client) = kept.take().or_else(|| enter(server)) else { continue };
        let aim = match random.random_range(0..10) {
            0 => Aim::Blocked,
            1 => Aim::Unlisted,
            2 => Aim::Leak,
            3..6 => Aim::Open,
            _ => rules.pick(&mut random).map_or(Aim::Open, Aim::Late),
        };
        let path = format!("/{}/{}-{}", folder(&aim), server.name, sent.len());
        let body = if aim == Aim::Leak { leaked_key() } else { "no key".to_owned() };
        let from = umbra_store::now();
        let answer = runtime.block_on(async {
            let response = client.post(format!("https://{HOST}{path}")).body(body).send().await?;
            Ok::<_, reqwest::Error>((Some(response.status().as_u16()), response.text().await?))
        });
        let (status, text) = answer.unwrap_or_else(|error| (None, format!("{error:?}")));
        let during = from..umbra_store::now();
        sent.push((path, Sent { cvm: server.name.clone(), aim, during, status, text }));
        kept = (random.random_bool(KEEP_ALIVE) && status.is_some()).then_some(client);
    }
    sent
}

fn folder(aim: &Aim) -> String {
    match aim {
        Aim::Open => "open".into(),
        Aim::Blocked => "blocked".into(),
        Aim::Unlisted => "unlisted".into(),
        Aim::Leak => "leak".into(),
        Aim::Late(rule) => format!("late/{rule}"),
    }
}

/// Moves this thread into the network of the sandbox, if one is running.
fn enter(server: &Server) -> Option<Client> {
    let home = &server.node.lock().home;
    let network = File::open(format!("/proc/{}/ns/net", home.running_sandbox()?)).ok()?;
    rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
    let ca = std::fs::read(home.path().join("node/sandbox/control/ca.crt")).unwrap();
    let client = Client::builder()
        // Should the process id have passed to another, nothing can be sent from this address.
        .local_address(IpAddr::from(NODE))
        .proxy(Proxy::all(format!("http://{}:3128", IpAddr::from(NODE))).unwrap())
        .tls_certs_only([Certificate::from_pem(&ca).unwrap()])
        .timeout(PATIENCE);
    Some(client.build().unwrap())
}
