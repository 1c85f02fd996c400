//! What the adapters' tests share: a server on loopback that can fail as a network does, and orders.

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
use umbra_ledger::act::{Attestation, CvmRole, Size};
use umbra_ledger::{CvmId, Hash, Measurements, Purpose, SigningKey, TeamId, Ticket};
use umbra_rules::Name;

use crate::{FleetError, MachineName, Order};

pub(crate) const TEAM: TeamId = TeamId([0xaa; 32]);

/// A provider's rules.
pub(crate) trait Service: Send + 'static {
    fn answer(&mut self, request: &Request) -> Reply;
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

pub(crate) struct StandIn<S> {
    pub(crate) endpoint: String,
    shared: Arc<Shared<S>>,
}

struct Shared<S> {
    service: Mutex<S>,
    trouble: Mutex<Trouble>,
    is_cut: Notify,
}

enum Trouble {
    None,
    /// So many moments pass before the cut. A request has two: before it is acted on, and after.
    Cut(usize),
    /// How often each request has come.
    Rough(BTreeMap<(String, String, Bytes), usize>),
}

impl<S: Service> StandIn<S> {
    pub(crate) async fn of(service: S) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let service = Mutex::new(service);
        let trouble = Mutex::new(Trouble::None);
        let shared = Arc::new(Shared { service, trouble, is_cut: Notify::new() });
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

    /// From now on each request meets a 429, then loses its answer, then meets a 503, then works.
    pub(crate) fn be_rough(&self) {
        *self.shared.trouble.lock() = Trouble::Rough(BTreeMap::new());
    }

    /// Drops `call` at that moment, as if its process were killed. False if it has ended before.
    pub(crate) async fn cut_off<T>(
        &self,
        moment: usize,
        call: impl Future<Output = Result<T, FleetError>>,
    ) -> bool {
        *self.shared.trouble.lock() = Trouble::Cut(moment);
        let was_cut = tokio::select! {
            () = self.shared.is_cut.notified() => true,
            ended = call => ended.map(|_| false).unwrap(),
        };
        *self.shared.trouble.lock() = Trouble::None;
        was_cut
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
        let turn = self.turn(&request);
        if turn == 1 || turn == 3 {
            return Ok(reply(if turn == 1 { 429 } else { 503 }, &"busy".into()));
        }
        self.moment().await;
        let reply = self.service.lock().answer(&request);
        self.moment().await;
        if turn == 2 { Err("the answer is lost".into()) } else { Ok(reply) }
    }

    fn turn(&self, Request { method, path, body, .. }: &Request) -> usize {
        let Trouble::Rough(seen) = &mut *self.trouble.lock() else { return 0 };
        let times = seen.entry((method.clone(), path.clone(), body.clone())).or_default();
        *times += 1;
        *times % 4
    }

    async fn moment(&self) {
        match &mut *self.trouble.lock() {
            Trouble::Cut(0) => self.is_cut.notify_one(),
            Trouble::Cut(left) => return *left -= 1,
            _ => return,
        }
        std::future::pending().await
    }
}

/// What an order borrows.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) name: MachineName,
    pub(crate) revision: Hash,
    pub(crate) image: Name,
    pub(crate) measurements: Measurements,
    pub(crate) size: Size,
    pub(crate) ticket: Ticket,
}

impl Launch {
    /// A dev CVM, each byte of whose id is `cvm`.
    pub(crate) fn of(cvm: u8, measurements: Measurements) -> Self {
        let cvm = Hash([cvm; 32]);
        let image = "umbra-1.0_rc".parse::<Name>().unwrap();
        let role = CvmRole::Dev;
        let attestation = Attestation::Tdx;
        let purpose = Purpose::Boot {
            cvm: CvmId::of(cvm),
            role,
            image: image.clone(),
            attestation,
            pccs: None,
        };
        let key = SigningKey::from_seed(&[7; 32]);
        let ticket = Ticket { team: TEAM, purpose, key, peers: Vec::new(), side: Vec::new() };
        let name = MachineName::of(&TEAM, &CvmId::of(cvm));
        Self { name, revision: cvm, image, measurements, size: Size::default(), ticket }
    }

    /// Its next revision, which is larger in every way.
    pub(crate) fn grown(&self) -> Self {
        let size = Size { cpus: Some(6), memory: Some(8 << 30), disk: Some(100 << 30) };
        Self { revision: Hash([0xee; 32]), size, ..self.clone() }
    }

    pub(crate) fn order(&self) -> Order<'_> {
        let Self { revision, image, measurements, size, ticket, .. } = self;
        Order { role: CvmRole::Dev, revision: *revision, image, measurements, size: *size, ticket }
    }
}

/// Asserts that a call has failed with each of these words, and gives its message.
#[track_caller]
pub(crate) fn fails<T: std::fmt::Debug>(outcome: Result<T, FleetError>, words: &[&str]) -> String {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|it| message.contains(it)), "{message}");
    assert!(!message.contains(char::is_control), "{message:?}");
    message
}
