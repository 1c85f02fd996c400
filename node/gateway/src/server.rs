//! Serving the connections of sandboxes: HTTP parsing and its limits, draining, and eviction.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, Request, Version};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{Instrument, debug, debug_span};
use umbra_ledger::{CvmId, OpeningKey};
use umbra_rules::{Endpoint, Scheme};
use umbra_store::{AuditLog, Replica};

use crate::canonical::{MAX_HEAD_BYTES, MAX_HEADERS};
use crate::context::ContextCache;
use crate::load::{self, EvictionPolicy};
use crate::origin::Origins;
use crate::services::Services;
use crate::traffic_log::{Counts, TrafficLog, request_span};
use crate::{pipeline, tunnel};

const MAX_STREAMS_PER_CONNECTION: u32 = 256;
/// How long an HTTP/1 connection may take to send the head of its next request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a draining gateway keeps an idle connection open.
const DRAIN_GRACE: Duration = Duration::from_secs(5);

/// One gateway, shared by all of its connections.
pub struct Gateway {
    pub(crate) services: Services,
    http: auto::Builder<TokioExecutor>,
    draining: watch::Sender<bool>,
    eviction: Mutex<EvictionPolicy>,
}

impl Gateway {
    /// Creates a gateway that enforces the current state of `replica`, by the replica's clock. It
    /// trusts the system's root store, and uses the upstream proxy that its environment names.
    pub fn new(replica: &Replica, key: OpeningKey, log: Arc<AuditLog>) -> Arc<Self> {
        Self::with_origins(replica, key, log, Origins::from_env())
    }

    pub(crate) fn with_origins(
        replica: &Replica,
        key: OpeningKey,
        log: Arc<AuditLog>,
        origins: Origins,
    ) -> Arc<Self> {
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_headers(MAX_HEADERS)
            .max_buf_size(MAX_HEAD_BYTES)
            .title_case_headers(true)
            .auto_date_header(false);
        http.http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_stream_window_size(load::REQUEST as u32)
            .initial_connection_window_size(8 << 20)
            .auto_date_header(false);
        let contexts = Arc::new(ContextCache::new(replica, key, log.clone()));
        let log = TrafficLog { audit: log, clock: replica.clock(), counts: Counts::default() };
        let services =
            Services { contexts, origins, log: Arc::new(log), inbox: Default::default() };
        Arc::new(Self { services, http, draining: Default::default(), eviction: Mutex::default() })
    }

    /// The gateway's traffic counters since it started.
    pub fn counts(&self) -> &Counts {
        &self.services.log.counts
    }

    /// Whether the gateway refuses all requests because it has no ledger, or because its last
    /// contact with an admin's device is older than the team's staleness limit.
    pub fn is_stale(&self) -> bool {
        self.services.contexts.is_stale()
    }

    /// Stops using the pooled connections to origins, which hang once the node's address changes.
    pub fn forget_connections(&self) {
        self.services.origins.forget_all();
    }

    /// Frees memory when the gateway is `excess` bytes over its limit: closes every connection of
    /// the sandbox with the largest load, unless that load is too small to be the cause.
    pub fn evict_heaviest(&self, excess: usize) {
        let Services { contexts, origins, log, .. } = &self.services;
        let Some((memory, cvm)) = contexts.heaviest() else { return };
        if !self.eviction.lock().should_evict(cvm, memory, excess) {
            return;
        }
        contexts.load(cvm).evict();
        origins.forget(cvm);
        if let Ok(context) = contexts.current(cvm) {
            let why = "the gateway was short of memory, and this sandbox had most under way";
            log.audit.record_throttled(context.event(
                "gateway.shed",
                context.name.to_string(),
                why.into(),
            ));
        }
    }

    /// Starts or cancels draining. A draining gateway closes each connection once it is idle.
    pub fn set_draining(&self, is_draining: bool) {
        self.draining.send_replace(is_draining);
    }

    /// Whether the gateway is draining.
    pub fn is_draining(&self) -> bool {
        *self.draining.borrow()
    }

    /// Serves one connection of `cvm`'s sandbox, after the forwarder has terminated its TLS. With
    /// no `endpoint`, the connection is plain HTTP and each request names its host, as to a proxy.
    pub async fn serve(
        self: Arc<Self>,
        cvm: CvmId,
        endpoint: Option<Endpoint>,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let span =
            debug_span!("connection", id = NEXT_ID.fetch_add(1, Relaxed), cvm = %cvm.short());
        let load = self.services.contexts.load(cvm);
        let _guard = load.add(load::CONNECTION);
        let serving = async {
            match endpoint {
                Some(to) if to.scheme == Scheme::Tcp => {
                    Box::pin(tunnel::serve(&self.services, cvm, to, io)).await;
                }
                _ => self.serve_http(cvm, Arc::new(endpoint), io).await,
            }
        };
        tokio::select! {
            () = serving.instrument(span.clone()) => debug!(parent: &span, "closed"),
            () = load.evicted() => debug!(parent: &span, "closed to free memory"),
        }
    }

    async fn serve_http(
        self: &Arc<Self>,
        cvm: CvmId,
        endpoint: Arc<Option<Endpoint>>,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) {
        let service = service_fn(|request: Request<_>| {
            let gateway = self.clone();
            let endpoint = endpoint.clone();
            let span = request_span();
            // Without the box, each idle connection would keep room for a request.
            Box::pin(async move {
                let is_http1 = request.version() < Version::HTTP_2;
                let handling =
                    pipeline::handle(&gateway.services, cvm, (*endpoint).as_ref(), request, &span);
                let mut response = handling.instrument(span.clone()).await;
                // An unannounced close would race with the client's next request.
                if is_http1 && gateway.is_draining() && !response.status().is_informational() {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            })
        });
        let mut serving = pin!(self.http.serve_connection_with_upgrades(TokioIo::new(io), service));
        let served = tokio::select! {
            served = &mut serving => served,
            () = self.drain_deadline() => {
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        };
        let Err(error) = served else { return };
        debug!("the connection failed: {error}");
        // hyper answers a request that it cannot parse by itself, without calling the service.
        if error.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_parse) {
            Box::pin(pipeline::log_malformed(&self.services, cvm, (*endpoint).as_ref())).await;
        }
    }

    /// Resolves [`DRAIN_GRACE`] after draining has started, unless it has been cancelled by then.
    async fn drain_deadline(&self) {
        loop {
            let _ = self.draining.subscribe().wait_for(|is_draining| *is_draining).await;
            sleep(DRAIN_GRACE).await;
            if self.is_draining() {
                return;
            }
        }
    }
}
