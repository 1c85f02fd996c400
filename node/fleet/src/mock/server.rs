//! A mock server on loopback, with fault injection.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Response};
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::Notify;

/// The behaviour of one mocked API.
pub(crate) trait Service: Send + 'static {
    fn respond(&mut self, request: &Request) -> Reply;
}

pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) query: BTreeMap<String, String>,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |it| it.to_str().unwrap())
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

pub(crate) type Reply = Response<Full<Bytes>>;

pub(crate) fn reply(status: u16, body: &Value) -> Reply {
    Response::builder().status(status).body(body.to_string().into()).unwrap()
}

pub(crate) struct MockServer<S> {
    pub(crate) endpoint: String,
    shared: Arc<Shared<S>>,
}

struct Shared<S> {
    service: Mutex<S>,
    fault: Mutex<Fault>,
    interrupted: Notify,
}

enum Fault {
    None,
    /// Interrupts the call after this many moments. A request has two: before and after its effect.
    Interrupt(usize),
    /// Counts the attempts of each request, to fail three in every four.
    Flaky(BTreeMap<(String, String, Bytes), usize>),
}

impl<S: Service> MockServer<S> {
    pub(crate) async fn of(service: S) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let service = Mutex::new(service);
        let fault = Mutex::new(Fault::None);
        let shared = Arc::new(Shared { service, fault, interrupted: Notify::new() });
        let serving = shared.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let shared = serving.clone();
                let service = service_fn(move |request| shared.clone().serve(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        Self { endpoint, shared }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, S> {
        self.shared.service.lock()
    }

    /// From now on, each request gets a 429, then a lost response, then a 503, and then succeeds.
    pub(crate) fn become_flaky(&self) {
        *self.shared.fault.lock() = Fault::Flaky(BTreeMap::new());
    }

    /// Drops `call` at `moment`, as if its process were killed. Returns false if it finished first.
    pub(crate) async fn interrupt<T, E: std::fmt::Debug>(
        &self,
        moment: usize,
        call: impl Future<Output = Result<T, E>>,
    ) -> bool {
        *self.shared.fault.lock() = Fault::Interrupt(moment);
        let was_interrupted = tokio::select! {
            () = self.shared.interrupted.notified() => true,
            ended = call => ended.map(|_| false).unwrap(),
        };
        *self.shared.fault.lock() = Fault::None;
        was_interrupted
    }
}

impl<S: Service> Shared<S> {
    async fn serve(self: Arc<Self>, request: hyper::Request<Incoming>) -> Result<Reply, String> {
        let (head, body) = request.into_parts();
        let query = url::form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes());
        let request = Request {
            method: head.method.to_string(),
            path: head.uri.path().into(),
            query: query.into_owned().collect(),
            headers: head.headers,
            body: body.collect().await.map_err(|why| why.to_string())?.to_bytes(),
        };
        let attempt = self.attempt(&request);
        if attempt == 1 || attempt == 3 {
            return Ok(reply(if attempt == 1 { 429 } else { 503 }, &"busy".into()));
        }
        self.moment().await;
        let reply = self.service.lock().respond(&request);
        self.moment().await;
        if attempt == 2 { Err("the response is lost".into()) } else { Ok(reply) }
    }

    fn attempt(&self, Request { method, path, body, .. }: &Request) -> usize {
        let Fault::Flaky(seen) = &mut *self.fault.lock() else { return 0 };
        let times = seen.entry((method.clone(), path.clone(), body.clone())).or_default();
        *times += 1;
        *times % 4
    }

    async fn moment(&self) {
        match &mut *self.fault.lock() {
            Fault::Interrupt(0) => self.interrupted.notify_one(),
            Fault::Interrupt(left) => return *left -= 1,
            _ => return,
        }
        std::future::pending().await
    }
}
