//! A cloud's network: a switch on which the user's device and the API run, and a machine for each guest.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::guest::{Boot, Guest};
use crate::harness::Home;
use crate::harness::network::Machine;
use crate::harness::origin::{Io, Origin};
use crate::mock::{MockServer, Reply, Request, Service};

/// The address of example.com and of Phala's ingress. It is public, but exists only on the switch.
const PUBLIC: &str = "11.0.0.1";

/// The mock of an API, as the guests see it.
pub(super) trait Cloud: Service {
    /// Each machine by a name of the cloud's choice, with what it has booted if it is on.
    fn machines(&self) -> BTreeMap<String, Option<Boot>>;
}

pub(super) struct StandIn<C> {
    pub(super) api: C,
    guests: Arc<Mutex<Guests>>,
}

/// The guests, each with the name of the machine that it is. A deleted machine's guest is not used again.
type Guests = Vec<(Option<String>, Guest)>;

pub(super) struct Site<C> {
    pub(super) home: Home,
    pub(super) server: MockServer<StandIn<C>>,
    /// The heads of the requests that example.com has received.
    pub(super) requests: Arc<Mutex<Vec<String>>>,
    runtime: Runtime,
    switch: Machine,
    _origin: Origin,
}

impl<C: Cloud> Service for StandIn<C> {
    fn respond(&mut self, request: &Request) -> Reply {
        let reply = self.api.respond(request);
        let mut machines = self.api.machines();
        for (name, guest) in self.guests.lock().iter_mut() {
            let name = match name {
                Some(name) => name,
                None if machines.is_empty() => break,
                None => name.insert(machines.keys().next().unwrap().clone()),
            };
            guest.run(machines.remove(name).flatten());
        }
        reply
    }
}

impl<C: Cloud> Site<C> {
    pub(super) fn of(api: C) -> Self {
        let switch = Machine::switch();
        switch.sh(&format!("ip address add {PUBLIC}/32 dev lan"));
        let runtime = switch.inside(|| {
            tokio::runtime::Builder::new_multi_thread()
                .worker_threads(3)
                .enable_all()
                .build()
                .unwrap()
        });
        let guests = Arc::<Mutex<Guests>>::default();
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let web = Web { guests: Arc::downgrade(&guests), requests: requests.clone() };
        let origin = switch.inside(|| Origin::speaking(false, move |io, _| web.clone().serve(io)));
        let apps = [1, 2].map(|app| format!("{app:040}-4001.example.test"));
        let hosts = format!("127.0.0.1 localhost\n{PUBLIC} example.com {}\n", apps.join(" "));
        guests
            .lock()
            .extend([2, 3].map(|host| (None, Guest::new(&switch, host, &hosts, &origin.ca))));
        let server = switch.inside(|| runtime.block_on(MockServer::of(StandIn { api, guests })));
        let home = switch.home_with_hosts(&hosts, &origin);
        let to_origin = origin.address;
        let site = Self { home, server, requests, runtime, switch, _origin: origin };
        site.forward(&format!("{PUBLIC}:443"), to_origin);
        site
    }

    /// Passes each connection to an address of the switch on to `target`.
    pub(super) fn forward(&self, address: &str, target: SocketAddr) {
        let listener =
            self.switch.inside(|| self.runtime.block_on(TcpListener::bind(address))).unwrap();
        self.runtime.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                tokio::spawn(async move {
                    copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await
                });
            }
        });
    }

    /// Asserts that example.com has received the same made-up secret twice, and returns it.
    pub(super) fn injected_secret(&self) -> String {
        let secret = |head: &String| {
            head.to_lowercase().split_once("x-umbra-test: ").unwrap().1[..64].to_owned()
        };
        let [first, second] =
            Vec::from_iter(self.requests.lock().iter().map(secret)).try_into().unwrap();
        assert_eq!(first, second);
        first
    }
}

/// Plays example.com, and Phala's ingress, which picks an app by the host name.
#[derive(Clone)]
struct Web {
    guests: Weak<Mutex<Guests>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Web {
    async fn serve(self, io: Box<dyn Io>) {
        let mut io = BufReader::new(io);
        let mut head = String::new();
        while io.read_line(&mut head).await.is_ok_and(|length| length > 2) {}
        if head.to_lowercase().contains("host: example.com") {
            self.requests.lock().push(head);
            let _ = io
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
                .await;
            let _ = io.shutdown().await;
        } else if let Some(address) = self.app_in(&head)
            && let Ok(mut app) = TcpStream::connect(address).await
            && app.write_all(head.as_bytes()).await.is_ok()
        {
            let _ = copy_bidirectional(&mut io, &mut app).await;
        }
    }

    fn app_in(&self, head: &str) -> Option<SocketAddr> {
        let is_named = |name: &String| head.contains(&format!("{name}-4001."));
        let guests = self.guests.upgrade()?;
        guests
            .lock()
            .iter()
            .find(|(name, _)| name.as_ref().is_some_and(is_named))
            .map(|(_, guest)| guest.address)
    }
}
