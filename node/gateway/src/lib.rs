//! The egress proxy: it decides, scans, logs, injects, forwards and masks, over any byte stream.
//!
//! It knows nothing of the mesh. Its caller says which CVM a stream is from, and nothing that the
//! stream itself says is believed: whatever it claims to be aimed at is what gets judged.

mod budget;
mod canonical;
mod decompress;
mod desk;
mod download;
mod dry_run;
mod failure;
mod framing;
#[cfg(fuzzing)]
pub mod fuzz;
mod grant;
mod grpc;
mod inject;
mod inspect;
mod issued;
mod load;
mod logbook;
mod masks;
mod origin;
mod pipeline;
mod presented;
mod range;
mod tunnel;
mod upload;
mod websocket;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use desk::{AccessRequest, INTERNAL_HOST};
pub use dry_run::{DryRun, dry_run};
use grant::Grants;
use http::header::CONNECTION;
use http::{HeaderValue, Version};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
pub use logbook::Counts;
use origin::Origins;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::sleep;
use umbra_ledger::{CvmId, OpeningKey};
use umbra_rules::{Endpoint, Reason, Refusal, Scheme};
use umbra_store::{AuditLog, Replica};

const MAX_HEADERS: usize = 256;
const MAX_HEAD_BYTES: usize = 128 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 256;
/// How long a connection may sit between requests, or within a request's headers.
const IDLE: Duration = Duration::from_secs(600);

/// How long a gateway that is leaving keeps a connection that sits between requests.
const LEAVING: Duration = Duration::from_secs(5);

type Body = UnsyncBoxBody<Bytes, failure::Failure>;

/// One gateway, shared by all of its connections.
pub struct Gateway {
    grants: Grants,
    origins: Origins,
    log: Arc<AuditLog>,
    server: auto::Builder<TokioExecutor>,
    leaving: watch::Sender<bool>,
    counts: Arc<Counts>,
    blame: parking_lot::Mutex<load::Blame>,
}

impl Gateway {
    /// A gateway that enforces whatever `replica` holds at each moment. It trusts the system's
    /// root store, and leaves through the proxy that its environment names, if any.
    pub fn new(replica: &Replica, key: OpeningKey, log: Arc<AuditLog>) -> Arc<Self> {
        let mut server = auto::Builder::new(TokioExecutor::new());
        (server.http1().timer(TokioTimer::new()).header_read_timeout(IDLE))
            .max_headers(MAX_HEADERS)
            .max_buf_size(MAX_HEAD_BYTES)
            .title_case_headers(true)
            .auto_date_header(false);
        (server
            .http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION))
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .initial_stream_window_size(load::REQUEST as u32)
        .initial_connection_window_size(8 << 20)
        .auto_date_header(false);
        Arc::new(Self {
            grants: Grants::new(replica, key),
            origins: Origins::from_env(),
            log,
            server,
            leaving: watch::Sender::new(false),
            counts: Arc::default(),
            blame: Default::default(),
        })
    }

    /// What it has done since it started.
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    /// Whether it forwards nothing for want of word from an admin.
    pub fn is_stale(&self) -> bool {
        self.grants.is_stale()
    }

    /// Stops using the open connections to origins. After a change of address they would only hang.
    pub fn forget_connections(&self) {
        self.origins.forget();
    }

    /// For a gateway that holds `excess` bytes too many: closes every connection of the sandbox that
    /// can be holding most, unless that one is hardly to blame.
    pub fn shed(&self, excess: usize) {
        let Some((weight, cvm)) = self.grants.heaviest() else { return };
        if !self.blame.lock().falls_on(cvm, weight, excess) {
            return;
        }
        self.grants.load(cvm).cut();
        self.origins.forget_those_of(cvm);
        if let Ok(grant) = self.grants.current(cvm) {
            let why = "the gateway was short of memory, and this sandbox had most under way";
            self.log.record_throttled(grant.event(
                "gateway.shed",
                grant.name.to_string(),
                why.into(),
            ));
        }
    }

    /// Has it close each connection once that is between requests, or calls that off.
    pub fn set_draining(&self, is_draining: bool) {
        self.leaving.send_replace(is_draining);
    }

    /// Whether it has been told to.
    pub fn is_draining(&self) -> bool {
        *self.leaving.borrow()
    }

    async fn left(&self) {
        loop {
            let _ = self.leaving.subscribe().wait_for(|is_draining| *is_draining).await;
            sleep(LEAVING).await;
            if self.is_draining() {
                return;
            }
        }
    }

    /// Serves one connection of `cvm`'s sandbox, whose TLS has been removed. Without an endpoint
    /// it is plain HTTP whose requests each name their own, as they do to a proxy.
    pub async fn serve(
        self: Arc<Self>,
        cvm: CvmId,
        endpoint: Option<Endpoint>,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) {
        let load = self.grants.load(cvm);
        let _connection = load.add(load::CONNECTION);
        tokio::select! {
            () = self.carry(cvm, endpoint, io) => {}
            () = load.is_cut() => {}
        }
    }

    async fn carry(
        self: Arc<Self>,
        cvm: CvmId,
        endpoint: Option<Endpoint>,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) {
        if let Some(endpoint) = endpoint.clone().filter(|endpoint| endpoint.scheme == Scheme::Tcp) {
            self.grants.spend(cvm, 0, &self.log).await;
            return self.tunnel(cvm, endpoint, io).await;
        }
        let connection = endpoint.clone();
        let gateway = self.clone();
        let endpoint = Arc::new(endpoint);
        let findings = Arc::new(framing::Findings::default());
        let io = framing::Tap::new(io, findings.clone());
        let service = service_fn(move |mut request: http::Request<_>| {
            if let Some(finding) = findings.on_next_request() {
                request.extensions_mut().insert(finding);
            }
            let gateway = gateway.clone();
            let endpoint = endpoint.clone();
            async move {
                let is_http1 = request.version() < Version::HTTP_2;
                let mut response = gateway.clone().handle(cvm, (*endpoint).as_ref(), request).await;
                // Closing with no word would cross the client's next request.
                if is_http1 && gateway.is_draining() && !response.status().is_informational() {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let mut serving =
            pin!(self.server.serve_connection_with_upgrades(TokioIo::new(io), service));
        let served = tokio::select! {
            served = &mut serving => served,
            () = self.left() => {
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        };
        if let Err(error) = served {
            tracing::debug!("a connection ended badly: {error}");
            // hyper has answered 400 itself, and the service never saw the request.
            if error.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_parse) {
                self.grants.spend(cvm, 0, &self.log).await;
                let mut logbook = logbook::Logbook::new(&self, cvm, connection.as_ref(), "", "");
                self.grants.current(cvm).iter().for_each(|grant| logbook.judged_by(grant));
                logbook.fail(Refusal::new(Reason::AmbiguousRequest, "it is not valid HTTP").into());
            }
        }
    }
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    use http_body_util::BodyExt;
    http_body_util::Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}
