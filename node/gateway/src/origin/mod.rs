//! Routes to origins. A host is resolved once, and only the addresses that were checked are
//! dialled, so DNS rebinding cannot reach a private address.

mod connect;
mod tls;
mod upstream;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use connect::{Connector, Destination};
use http::{Request, Response, header};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioTimer;
use parking_lot::Mutex;
use tls::Io;
pub(crate) use tls::Roots;
use tokio::time::timeout;
use umbra_ledger::CvmId;
use umbra_rules::{Endpoint, Permit, PrivateHost};
use upstream::Upstream;

use crate::body::Body;
use crate::canonical::{MAX_HEADERS, Protocol};
use crate::context::CvmContext;
use crate::failure::Failure;
use crate::load::{self, Load};
use crate::traffic_log::Exchange;
use crate::trust::Trust;

/// How long a DNS result is cached.
const DNS_TTL: Duration = Duration::from_secs(30);
const DNS_TIMEOUT: Duration = Duration::from_secs(10);
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// When a CVM has this many cached routes, they are all dropped, and created again on demand.
const MAX_ROUTES: usize = 1024;

pub(crate) struct Origins {
    roots: Roots,
    proxies: Matcher,
    /// CVMs never share a connection, so one cannot stall another or use its authenticated state.
    routes: Mutex<HashMap<CvmId, Routes>>,
}

/// Each route, with the time at which its host was resolved.
type Routes = HashMap<RouteKey, (Instant, Arc<Route>)>;

/// Two requests may share a connection only if all of these are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct RouteKey {
    endpoint: Endpoint,
    private: Option<PrivateHost>,
    protocol: Protocol,
    trust: Trust,
}

/// A pool of connections to addresses that have been checked.
pub(crate) struct Route {
    pub(crate) protocol: Protocol,
    connector: Connector,
    client: Client<Connector, Body>,
}

impl Origins {
    pub(crate) fn new(roots: Roots, proxies: Matcher) -> Self {
        Self { roots, proxies, routes: Mutex::default() }
    }

    pub(crate) fn from_env() -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        if roots.is_empty() {
            tracing::warn!(
                "the system has no root certificates; install the package ca-certificates"
            );
        }
        Self::new(Roots::new(roots), Matcher::from_env())
    }

    pub(crate) fn forget_all(&self) {
        self.routes.lock().clear();
    }

    pub(crate) fn forget(&self, cvm: CvmId) {
        self.routes.lock().remove(&cvm);
    }

    /// Resolves the permitted host and checks its addresses. Does not connect to the origin.
    pub(crate) async fn route(
        &self,
        context: &CvmContext,
        permit: &Permit,
        protocol: Protocol,
        trust: Trust,
    ) -> Result<Arc<Route>, Failure> {
        let cvm = context.cvm;
        let endpoint = permit.target().endpoint.clone();
        let key = RouteKey { endpoint, private: permit.private_host().cloned(), protocol, trust };
        let cached = self.routes.lock().get(&cvm).and_then(|routes| routes.get(&key).cloned());
        if let Some((_, route)) =
            cached.as_ref().filter(|(resolved, _)| resolved.elapsed() < DNS_TTL)
        {
            return Ok(route.clone());
        }
        let pin = key.private.as_ref().and_then(|private| private.address);
        let pin = pin.map(|pin| pin.for_port(key.endpoint.port));
        let upstream = Upstream::choose(&self.proxies, &self.roots, &key.endpoint, pin, protocol)?;
        let addresses = match (resolve(&key.endpoint, pin).await, &upstream) {
            // Behind a company proxy, often only the proxy can resolve public names.
            (Err(_), Some(_)) => Vec::new(),
            (resolved, _) => resolved?,
        };
        addresses.iter().try_for_each(|address| permit.check_address(address.ip()))?;
        let route = match cached.filter(|(_, route)| route.connector.dials(&addresses)) {
            Some((_, route)) => route,
            None => {
                let tls = self.roots.client_config(&key.trust, protocol != Protocol::WebSocket)?;
                let carries_secret = matches!(key.trust, Trust::AllOf(_));
                let endpoint = key.endpoint.clone();
                let to = Destination { endpoint, addresses, upstream, tls, carries_secret };
                Arc::new(Route::new(
                    Connector(Arc::new(to)),
                    protocol,
                    context.resources.load.clone(),
                ))
            }
        };
        let mut all = self.routes.lock();
        all.retain(|cvm, routes| {
            routes.retain(|_, (resolved, _)| resolved.elapsed() < DNS_TTL + POOL_IDLE_TIMEOUT);
            let has_ended = context.team.cvms.get(cvm).is_some_and(|it| !it.should_run());
            (1..MAX_ROUTES).contains(&routes.len()) && !has_ended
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
        timeout(DNS_TIMEOUT, tokio::net::lookup_host((endpoint.host.bare(), endpoint.port))).await;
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
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            .pool_max_idle_per_host(128)
            .http1_max_headers(MAX_HEADERS)
            .http1_preserve_header_case(true)
            .http1_title_case_headers(true)
            .http2_only(protocol == Protocol::PlainHttp2)
            .http2_initial_stream_window_size(load::RESPONSE as u32)
            .http2_initial_connection_window_size(32 << 20)
            .http2_max_header_list_size(256 << 10)
            .build(connector.clone());
        Self { protocol, connector, client }
    }

    /// Sends a request that is in the log. There is no timeout for the origin's response.
    pub(crate) async fn send(
        &self,
        exchange: &Exchange,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        if let Some(credentials) = self.connector.relay_credentials() {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, credentials.clone());
        }
        tracing::debug!("forwarding");
        exchange.unless_revoked(async { self.client.request(request).await.map_err(failure) }).await
    }

    /// Opens a plain TCP connection, outside the pool, for a tunnel that is in the log.
    pub(crate) async fn connect(&self, exchange: &Exchange) -> Result<Box<dyn Io>, Failure> {
        tracing::debug!("connecting");
        exchange.unless_revoked(self.connector.connect_tcp()).await
    }
}

/// Finds the gateway's own failure among the causes of `error`, or else blames the origin.
fn failure(error: hyper_util::client::legacy::Error) -> Failure {
    let mut causes = std::iter::successors(std::error::Error::source(&error), |it| it.source());
    let ours = causes.clone().find_map(|cause| cause.downcast_ref::<Failure>()).cloned();
    // Only hyper's own message is shown, because a deeper cause may quote the origin unmasked.
    let cause = causes.next().map_or_else(|| error.to_string(), ToString::to_string);
    ours.unwrap_or_else(|| Failure::origin(format!("the origin gave no valid response ({cause})")))
}
