//! A gateway with a real ledger and audit log, a clock that the test sets, and in-memory streams in
//! place of a sandbox's connections. The methods block, so that a test reads as a plain sequence.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io::{self, Read};
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
use compression_codecs::{BrotliEncoder, EncodeV2, GzipEncoder, ZlibEncoder, ZstdEncoder};
use http::{HeaderMap, Version};
use http_body_util::BodyExt;
use hyper::client::conn::{http1, http2};
use hyper::ext::ReasonPhrase;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, DuplexStream};
use tokio::runtime::{Builder, Runtime};
use umbra_ledger::act::*;
use umbra_ledger::audit::Traffic;
use umbra_ledger::{
    CvmId, Hash, HeldRequest, Measurements, OpeningKey, ProfileId, Record, SigningKey, Team,
    TeamId, Verdict,
};
use umbra_rules::{Endpoint, ProfileFile, SecretValue};
use umbra_store::{AuditLog, Clock, LogFilter, LogItem, Query, Replica};

use super::*;
use crate::origin::{Origins, Roots};
use crate::{Gateway, VerdictError};

pub(super) const HOST: &str = "api.example.test";
pub(super) const TOKEN: &str = "real-token-5f1c9e27";
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

/// Allows HTTP and HTTPS to [`HOST`].
pub(super) const ALLOW: &str = r#"
allowed_destinations = [{ host = "api.example.test" }, { host = "api.example.test", scheme = "http" }]"#;

/// Injects the personal secret `token` into HTTPS requests to [`HOST`].
pub(super) const INJECT: &str = r#"
secret_injections = [
  { match = { host = "api.example.test" }, header = "authorization", value_template = "Bearer ${secret}", value_from = { user_secret = "token" } },
]"#;

/// One dev CVM, and the gateway that serves it. The team's only member is its admin, `alice`.
pub(super) struct Sandbox {
    pub(super) cvm: CvmId,
    gateway: Arc<Gateway>,
    node: Arc<Node>,
}

struct Node {
    runtime: Runtime,
    replica: Replica,
    log: Arc<AuditLog>,
    time: Arc<AtomicU64>,
    admin: SigningKey,
    _folder: tempfile::TempDir,
}

impl Sandbox {
    pub(super) fn new() -> Self {
        Self::on(Builder::new_multi_thread().worker_threads(1))
    }

    /// A sandbox with the profile `work`: `rules`, plus a mapping of [`HOST`] to `origin`.
    pub(super) fn reaching(origin: &Origin, rules: &str) -> Self {
        let sandbox = Self::new();
        sandbox.attach("work", &format!("{rules}\n{}", origin.listed_as(HOST)));
        sandbox
    }

    pub(super) fn on(runtime: &mut Builder) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let time = Arc::new(AtomicU64::new(1 << 40));
        let now = time.clone();
        let clock = Clock::new(move || now.load(Ordering::SeqCst));
        let [admin, key, recovery] = [(); 3].map(|()| SigningKey::generate());
        let found = CreateTeam {
            name: parse("acme"),
            attestation: Attestation::Emulated,
            founder: parse("alice"),
            device: parse("laptop"),
            recovery: recovery.public(),
            images: [(parse("umbra"), Measurements::Emulated)].into(),
        };
        let first = Record::sign(&admin, None, Vec::new(), clock.now(), &found.into()).unwrap();
        let team = TeamId::of(first.hash());
        let replica = Replica::open_checked(folder.path(), team, clock.clone()).unwrap();
        replica.ingest(vec![first.raw().clone()]).unwrap();
        let log = AuditLog::open(folder.path(), team, key.clone(), clock).unwrap();
        let runtime = runtime.enable_all().build().unwrap();
        let node = Arc::new(Node { runtime, replica, log, time, admin, _folder: folder });

        let opening = OpeningKey::from_seed(&key.seed());
        let ticket = SigningKey::generate();
        let enrol = Enrol {
            cvm: node.launch("gateway", CvmRole::Gateway, &ticket),
            sealing: Some(opening.public()),
            evidence: Arc::default(),
            proof: consent(&ticket, &team, &key.public()),
        };
        node.sign(&key, enrol);
        let origins = Origins::new(Roots::new(Vec::new()), Matcher::builder().build());
        let gateway = Gateway::with_origins(&node.replica, opening, node.log.clone(), origins);
        Self { cvm: node.launch("dev", CvmRole::Dev, &SigningKey::generate()), gateway, node }
    }

    /// A second sandbox at the same gateway, with the profile `work`.
    pub(super) fn neighbour(&self) -> Self {
        let cvm = self.node.launch("other", CvmRole::Dev, &SigningKey::generate());
        let other = Self { cvm, gateway: self.gateway.clone(), node: self.node.clone() };
        other.set_attached("work", true);
        other
    }

    pub(super) fn team(&self) -> Arc<Team> {
        self.node.replica.team().unwrap()
    }

    pub(super) fn now(&self) -> u64 {
        self.node.replica.now()
    }

    pub(super) fn advance_clock(&self, milliseconds: u64) {
        self.node.time.fetch_add(milliseconds, Ordering::SeqCst);
    }

    /// Signs a record as the admin. The gateway enforces it at once.
    pub(super) fn sign(&self, act: impl Into<Act>) {
        self.node.sign(&self.node.admin, act);
    }

    /// The device key of the sandbox's owner.
    pub(super) fn owner(&self) -> &SigningKey {
        &self.node.admin
    }

    pub(super) fn held(&self) -> Vec<HeldRequest> {
        self.gateway.held_for(&self.owner().public())
    }

    pub(super) fn answer(&self, verdict: Verdict) -> Result<(), VerdictError> {
        self.gateway.answer_held(self.cvm, verdict)
    }

    pub(super) fn create_profile(&self, name: &str, toml: &str) {
        let items = ProfileFile::parse(toml.as_bytes()).unwrap().items.into_values();
        self.sign(CreateProfile { name: parse(name), edits: items.map(Edit::put).collect() });
    }

    /// Creates a profile and attaches it.
    pub(super) fn attach(&self, name: &str, toml: &str) {
        self.create_profile(name, toml);
        self.set_attached(name, true);
    }

    pub(super) fn set_attached(&self, name: &str, attached: bool) {
        self.sign(Attach { cvm: self.cvm, profiles: [self.profile(name)].into(), attached });
    }

    pub(super) fn profile(&self, name: &str) -> ProfileId {
        self.team().profile(&parse(name)).unwrap().id
    }

    pub(super) fn set_secret(&self, binding: Binding, value: &str) {
        let team = self.team();
        let gateway = team.cvms.values().find_map(|cvm| cvm.node()).unwrap();
        let value = SecretValue::new(value.into()).unwrap();
        let seal = gateway.seal(&team.id, &team.cvms[&self.cvm].owner, &binding, &value).unwrap();
        self.sign(SetSecret { binding, seals: vec![seal], images: BTreeSet::new() });
    }

    pub(super) fn set_token(&self, origin: &Origin, value: &str) {
        self.set_secret(binding("token", origin), value);
    }

    #[track_caller]
    pub(super) fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.node.runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await }).unwrap()
    }

    /// A connection to the gateway, as the forwarder would open it for `endpoint`.
    pub(super) fn duplex(&self, endpoint: Option<Endpoint>) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(256 << 10);
        self.node.runtime.spawn(self.gateway.clone().serve(self.cvm, endpoint, theirs));
        ours
    }

    /// A blocking connection to `http://HOST`, on which `start` has been written.
    pub(super) fn connect(&self, start: &str) -> Connection<'_> {
        self.connect_to("http", start)
    }

    pub(super) fn connect_to(&self, scheme: &str, start: &str) -> Connection<'_> {
        let endpoint = Endpoint::from_authority(parse(scheme), HOST).ok();
        let mut connection = Connection(self, self.duplex(endpoint));
        connection.write_all(start.as_bytes()).unwrap();
        connection
    }

    /// Sends raw bytes to `http://HOST`, and reads until the connection closes.
    pub(super) fn send(&self, request: impl AsRef<[u8]>) -> String {
        self.send_to(plain_http(), request)
    }

    pub(super) fn send_to(&self, endpoint: Option<Endpoint>, request: impl AsRef<[u8]>) -> String {
        let (mut from, mut to) = tokio::io::split(self.duplex(endpoint));
        let mut response = Vec::new();
        // A refusal may arrive before the whole request is sent, so write and read concurrently.
        let both =
            futures::future::join(to.write_all(request.as_ref()), from.read_to_end(&mut response));
        self.block_on(both).1.unwrap();
        String::from_utf8_lossy(&response).into_owned()
    }

    pub(super) async fn http2<B>(&self, endpoint: Option<Endpoint>) -> http2::SendRequest<B>
    where
        B: hyper::body::Body<Data = Bytes, Error = std::convert::Infallible>
            + Send
            + Unpin
            + 'static,
    {
        let io = TokioIo::new(self.duplex(endpoint));
        let (client, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
        tokio::spawn(connection);
        client
    }

    /// Sends a request on a new connection, in the request's version of HTTP.
    pub(super) async fn start(&self, request: Request<Bytes>) -> Response<hyper::body::Incoming> {
        let mut request = request.map(whole);
        let uri = request.uri().clone();
        let authority = uri.authority().unwrap().as_str();
        let endpoint = Endpoint::from_authority(parse(uri.scheme_str().unwrap()), authority).ok();
        if request.version() == Version::HTTP_2 {
            return self.http2(endpoint).await.send_request(request).await.unwrap();
        }
        request.headers_mut().entry("host").or_insert(parse(authority));
        *request.uri_mut() = uri.path_and_query().unwrap().clone().into();
        let io = TokioIo::new(self.duplex(endpoint));
        let (mut client, connection) = http1::handshake(io).await.unwrap();
        tokio::spawn(connection);
        client.send_request(request).await.unwrap()
    }

    /// The response as `curl -i` would print it, with its trailers, as far as it arrives.
    pub(super) fn fetch(&self, request: Request<Bytes>) -> String {
        let lines = |fields: &HeaderMap| -> String {
            let text = |value| String::from_utf8_lossy(http::HeaderValue::as_bytes(value));
            fields.iter().map(|(name, value)| format!("{name}: {}\r\n", text(value))).collect()
        };
        self.block_on(async {
            let (head, mut body) = self.start(request).await.into_parts();
            let phrase = head.extensions.get::<ReasonPhrase>();
            let mut text =
                format!("HTTP {} {phrase:?}\r\n{}\r\n", head.status, lines(&head.headers));
            while let Some(Ok(frame)) = body.frame().await {
                text.extend(frame.data_ref().map(|data| String::from_utf8_lossy(data)));
                text.extend(frame.trailers_ref().map(lines));
            }
            text
        })
    }

    /// Fetches `METHOD URL` over HTTP/1.1.
    pub(super) fn call(&self, line: &str, headers: &[&str], body: impl AsRef<[u8]>) -> String {
        self.fetch(request(line, headers, body))
    }

    pub(super) fn get(&self, url: &str) -> String {
        self.call(&format!("GET {url}"), &[], "")
    }

    /// The traffic log, oldest first.
    pub(super) fn traffic(&self) -> Vec<Traffic> {
        let wanted = LogFilter::Traffic { cvms: None, host: None, blocked: false };
        let query = Query { wanted, since: 0, limit: 10_000, ended: false, after: None };
        let rows = self.node.log.query(&query).unwrap().rows.into_iter();
        rows.filter_map(|row| if let LogItem::Request(it) = row.what { Some(*it) } else { None })
            .collect()
    }

    pub(super) fn last_request(&self) -> Traffic {
        self.traffic().pop().unwrap()
    }

    /// Waits until the log shows that the last request was refused or cut for `reason`.
    #[track_caller]
    pub(super) fn logs_block(&self, reason: Reason) {
        eventually("the block is logged", || {
            self.last_request().blocked().is_some_and(|(logged, _)| logged == reason)
        });
    }
}

impl Node {
    fn sign(&self, key: &SigningKey, act: impl Into<Act>) -> Hash {
        self.replica.sign(key, |_| Ok::<_, umbra_store::StoreError>(act.into())).unwrap()
    }

    fn launch(&self, name: &str, role: CvmRole, ticket: &SigningKey) -> CvmId {
        let launch = Launch {
            name: parse(name),
            role,
            image: parse("umbra"),
            provider: parse("local"),
            size: Size::default(),
            profiles: BTreeSet::new(),
            ticket: ticket.public(),
            expires: None,
            placement: None,
            disk_keys: Vec::new(),
        };
        CvmId::of(self.sign(&self.admin, launch))
    }
}

pub(super) struct Connection<'a>(&'a Sandbox, DuplexStream);

impl Read for Connection<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.block_on(self.1.read(buffer))
    }
}

impl Write for Connection<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.block_on(self.1.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub(super) fn plain_http() -> Option<Endpoint> {
    Endpoint::from_authority(parse("http"), HOST).ok()
}

/// `line` is `METHOD URL`, with ` HTTP/2` after it for that version. A header is `Name: value`.
pub(super) fn request(line: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Request<Bytes> {
    let parts = Vec::from_iter(line.split(' '));
    let version = if parts.contains(&"HTTP/2") { Version::HTTP_2 } else { Version::HTTP_11 };
    let mut request = Request::builder().method(parts[0]).uri(parts[1]).version(version);
    for (name, value) in headers.iter().map(|header| header.split_once(": ").unwrap()) {
        request = request.header(name, value);
    }
    request.body(Bytes::copy_from_slice(body.as_ref())).unwrap()
}

/// The head of a raw request that closes its connection. Each of `headers` ends with CRLF.
pub(super) fn head(line: &str, headers: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n{headers}\r\n")
}

pub(super) fn body_of(response: &str) -> &str {
    response.split_once("\r\n\r\n").unwrap().1
}

/// A personal secret for the `Authorization` header at [`HOST`], pinned to the CA of `origin`.
pub(super) fn binding(name: &str, origin: &Origin) -> Binding {
    Binding {
        github: None,
        tokens: None,
        name: parse(name),
        profile: None,
        hosts: [parse(HOST)].into(),
        headers: [parse("authorization")].into(),
        ca: Some(parse(&origin.ca)),
        environment: Default::default(),
        paths: Default::default(),
    }
}

/// For an origin that speaks raw bytes: reads up to and including `end`.
pub(super) async fn receive(io: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(end.as_bytes()) {
        bytes.push(io.read_u8().await.unwrap());
    }
    String::from_utf8(bytes).unwrap()
}

pub(super) fn compress(coding: &str, text: &[u8]) -> Vec<u8> {
    let level = compression_codecs::core::Level::Fastest;
    let mut encoder: Box<dyn EncodeV2> = match coding {
        "gzip" => Box::new(GzipEncoder::new(level.into())),
        "deflate" => Box::new(ZlibEncoder::new(level.into())),
        "br" => Box::new(BrotliEncoder::new(Default::default())),
        _ => Box::new(ZstdEncoder::new(3)),
    };
    let mut compressed = vec![0; text.len().min(8 << 20) + 1024];
    let mut input = PartialBuffer::new(text);
    let mut output = WriteBuffer::new_initialized(&mut compressed);
    while !input.unwritten().is_empty() {
        encoder.encode(&mut input, &mut output).unwrap();
    }
    while !encoder.finish(&mut output).unwrap() {}
    output.written().to_vec()
}

#[track_caller]
pub(super) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Returns true in a process that runs only the current test. In any other process, reruns the
/// test in such a process, and returns false once it has passed there.
pub(super) fn has_own_process() -> bool {
    if std::env::args().any(|argument| argument == "--exact") {
        return true;
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--exact", std::thread::current().name().unwrap()]).output();
    String::from_utf8_lossy(&output.unwrap().stdout).has("test result: ok. 1 passed");
    false
}
