//! One sandbox's requests, each to a path of its own.
//!
//! The client is a thread in the sandbox's network namespace. It therefore outlives sessions, nodes and
//! the sandbox itself, and every request that is sent gets recorded.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use reqwest::{Certificate, Client, Proxy};

use crate::clock;
use crate::cluster::Server;
use crate::edits::Rules;
use crate::evidence::{RequestKind, Sent};
use crate::harness::{HOST, leaked_key};

/// The node's address inside its sandbox.
const NODE: [u8; 4] = [198, 18, 0, 1];
const TIMEOUT: Duration = Duration::from_secs(5);
/// The probability that the next request reuses the connection.
const KEEP_ALIVE: f64 = 0.9;

/// Sends about two requests a second until the run is stopped. Returns each request with its path.
pub(crate) fn send_requests(
    server: &Server,
    rules: &Rules,
    mut random: StdRng,
) -> Vec<(String, Sent)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut kept = None;
    let mut sent = Vec::new();
    while clock::sleep(Duration::from_millis(random.random_range(0..1000))).is_some() {
        let Some(client) = kept.take().or_else(|| enter(server)) else { continue };
        let kind = match random.random_range(0..10) {
            0 => RequestKind::Blocked,
            1 => RequestKind::Unlisted,
            2 => RequestKind::Leak,
            3..6 => RequestKind::Open,
            _ => rules.pick(&mut random).map_or(RequestKind::Open, RequestKind::Late),
        };
        let path = format!("/{}/{}-{}", folder(&kind), server.name, sent.len());
        let body = if kind == RequestKind::Leak { leaked_key() } else { "no key".to_owned() };
        let from = crate::harness::now();
        let answer = runtime.block_on(async {
            let response = client.post(format!("https://{HOST}{path}")).body(body).send().await?;
            Ok::<_, reqwest::Error>((Some(response.status().as_u16()), response.text().await?))
        });
        let (status, text) = answer.unwrap_or_else(|error| (None, format!("{error:?}")));
        let during = from..crate::harness::now();
        sent.push((path, Sent { cvm: server.name.clone(), kind, during, status, text }));
        kept = (random.random_bool(KEEP_ALIVE) && status.is_some()).then_some(client);
    }
    sent
}

fn folder(kind: &RequestKind) -> String {
    match kind {
        RequestKind::Open => "open".into(),
        RequestKind::Blocked => "blocked".into(),
        RequestKind::Unlisted => "unlisted".into(),
        RequestKind::Leak => "leak".into(),
        RequestKind::Late(rule) => format!("late/{rule}"),
    }
}

/// Moves this thread into the network of the sandbox, if one is running.
fn enter(server: &Server) -> Option<Client> {
    let home = &server.node.lock().home;
    let network = File::open(format!("/proc/{}/ns/net", home.running_sandbox()?)).ok()?;
    rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
    let ca = std::fs::read(home.path().join("node/sandbox/control/ca.crt")).unwrap();
    let client = Client::builder()
        // If the pid was reused and this is another network, binding this address fails and nothing is
        // sent.
        .local_address(IpAddr::from(NODE))
        .proxy(Proxy::all(format!("http://{}:3128", IpAddr::from(NODE))).unwrap())
        .tls_certs_only([Certificate::from_pem(&ca).unwrap()])
        .timeout(TIMEOUT);
    Some(client.build().unwrap())
}
