//! The way to an origin: resolved once, checked, and then dialled at the very address checked.

mod connect;
mod trust;
mod upstream;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use connect::{Connector, Io};
use http::{Request, Response, header};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioTimer;
use parking_lot::Mutex;
use tokio::time::timeout;
use trust::Roots;
pub(crate) use trust::Trust;
use umbra_ledger::CvmId;
use umbra_rules::{Endpoint, Permit, PrivateHost};
use upstream::Upstream;

use crate::canonical::Protocol;
use crate::failure::Failure;
use crate::grant::Grant;
use crate::load::{self, Load};
use crate::{Body, MAX_HEADERS};

/// How long an answer from DNS is used.
const FRESH: Duration = Duration::from_secs(30);
const RESOLVE: Duration = Duration::from_secs(10);
const POOL_IDLE: Duration = Duration::from_secs(60);
/// How many routes of one CVM are remembered. Past that they are forgotten and found again.
const MAX_ROUTES: usize = 1024;

pub(crate) struct Origins {
    roots: Roots,
    proxies: Matcher,
    /// No two CVMs share a connection, so that neither can stall the other or ride on its login.
    routes: Mutex<HashMap<CvmId, Routes>>,
}

/// Each with the time at which its name was resolved.
type Routes = HashMap<RouteKey, (Instant, Arc<Route>)>;

/// Everything on which it depends whether a connection may be used for a request.
#[derive(Clone, PartialEq, Eq, Hash)]
struct RouteKey {
    endpoint: Endpoint,
    private: Option<PrivateHost>,
    protocol: Protocol,
    trust: Trust,
}

/// A pool of connections to addresses that have been checked.
pub(crate) struct Route {
    connector: Connector,
    client: Client<Connector, Body>,
}

impl Origins {
    pub(crate) fn from_env() -> Self {
        Self { roots: Roots::of_system(), proxies: Matcher::from_env(), routes: Mutex::default() }
    }

    pub(crate) fn forget(&self) {
        self.routes.lock().clear();
    }

    pub(crate) fn forget_those_of(&self, cvm: CvmId) {
        self.routes.lock().remove(&cvm);
    }

    pub(crate) async fn route(
        &self,
        grant: &Grant,
        permit: &Permit,
        protocol: Protocol,
        trust: Trust,
    ) -> Result<Arc<Route>, Failure> {
        let cvm = grant.cvm;
        let endpoint = permit.target().endpoint.clone();
        let key = RouteKey { endpoint, private: permit.private_host().cloned(), protocol, trust };
        let known = self.routes.lock().get(&cvm).and_then(|routes| routes.get(&key).cloned());
        if let Some((_, route)) = known.as_ref().filter(|(resolved, _)| resolved.elapsed() < FRESH)
        {
            return Ok(route.clone());
        }
        let pin = key
            .private
            .as_ref()
            .and_then(|private| private.address)
            .map(|pin| pin.for_port(key.endpoint.port));
        let upstream = Upstream::choose(&self.proxies, &self.roots, &key.endpoint, pin, protocol)?;
        let addresses = match (resolve(&key.endpoint, pin).await, &upstream) {
            // Behind a company proxy, often only the proxy can resolve public names.
            (Err(_), Some(_)) => Vec::new(),
            (resolved, _) => resolved?,
        };
        addresses.iter().try_for_each(|address| permit.check_address(address.ip()))?;
        let route = match known.filter(|(_, route)| route.connector.dials(&addresses)) {
            Some((_, route)) => route,
            None => {
                let tls = self.roots.client(&key.trust, protocol != Protocol::WebSocket)?;
                let carries_secret = matches!(key.trust, Trust::AllOf(_));
                let connector =
                    Connector::new(key.endpoint.clone(), addresses, upstream, tls, carries_secret);
                Arc::new(Route::new(connector, protocol, grant.share.load.clone()))
            }
        };
        let mut all = self.routes.lock();
        all.retain(|_, routes| {
            routes.retain(|_, (resolved, _)| resolved.elapsed() < FRESH + POOL_IDLE);
            (1..MAX_ROUTES).contains(&routes.len())
        });
        all.entry(cvm).or_default().insert(key, (Instant::now(), route.clone()));
        Ok(route)
    }
}

async fn resolve(endpoint: &Endpoint, pin: Option<SocketAddr>) -> Result<Vec<SocketAddr>, Failure> {
    if let Some(pin) = pin {
        return Ok(vec![pin]);
    }
    let found =
        timeout(RESOLVE, tokio::net::lookup_host((endpoint.host.bare(), endpoint.port))).await;
    let found =
        found.map_err(|_| Failure::timeout("dns_timeout", "DNS did not answer within 10 s"))?;
    let addresses: Vec<SocketAddr> = found.into_iter().flatten().collect();
    match addresses.is_empty() {
        true => Err(Failure::bad_gateway("dns_error", "DNS has no address for the host")),
        false => Ok(addresses),
    }
}

impl Route {
    fn new(connector: Connector, protocol: Protocol, load: Load) -> Self {
        let client = Client::builder(load)
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(POOL_IDLE)
            .pool_max_idle_per_host(128)
            .http1_max_headers(MAX_HEADERS)
            .http1_preserve_header_case(true)
            .http1_title_case_headers(true)
            .http2_only(protocol == Protocol::PlainHttp2)
            .http2_initial_stream_window_size(load::RESPONSE as u32)
            .http2_initial_connection_window_size(32 << 20)
            .http2_max_header_list_size(256 << 10)
            .build(connector.clone());
        Self { connector, client }
    }

    /// Sends a request. The origin may take as long as it likes to answer.
    pub(crate) async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        if let Some(credentials) = self.connector.relay_credentials() {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, credentials.clone());
        }
        self.client.request(request).await.map_err(|error| {
            let mut causes =
                std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
            let ours = causes.clone().find_map(|cause| cause.downcast_ref::<Failure>()).cloned();
            // Only hyper's own words are repeated: a deeper cause may quote the origin's.
            let cause = causes.next().map_or_else(|| error.to_string(), ToString::to_string);
            ours.unwrap_or_else(|| {
                Failure::origin(format!("the origin gave no valid response ({cause})"))
            })
        })
    }

    /// A connection of the caller's own, without TLS.
    pub(crate) async fn connect(&self) -> Result<Box<dyn Io>, Failure> {
        self.connector.reach().await
    }
}
