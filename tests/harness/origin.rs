//! An origin server on loopback. Its one port serves plain text or TLS, and HTTP/1.1 or HTTP/2,
//! whichever the client uses.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

pub(crate) type Body = BoxBody<Bytes, Infallible>;
pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// The names in an origin's certificate: the tests' own, and the real services that it mocks.
const NAMES: [&str; 16] = [
    "example.com",
    "generativelanguage.googleapis.com",
    "aiplatform.googleapis.com",
    "bedrock-runtime.eu-west-1.amazonaws.com",
    "openrouter.ai",
    "api.individual.githubcopilot.com",
    "localhost",
    "*.example.test",
    "api.anthropic.com",
    "api.openai.com",
    "chatgpt.com",
    "github.com",
    "api.github.com",
    "github-cloud.s3.amazonaws.com",
    "*.githubusercontent.com",
    "*.actions.githubusercontent.com",
];

/// A request as the origin received it.
#[derive(Debug, Clone)]
pub(crate) struct Seen {
    /// The method, and the path with its query.
    pub(crate) line: String,
    pub(crate) version: Version,
    pub(crate) headers: HeaderMap,
    /// The part of the body that has arrived so far.
    pub(crate) body: Vec<u8>,
    pub(crate) trailers: Option<HeaderMap>,
    /// The number of the connection that carried the request, counted from 0.
    pub(crate) connection: usize,
}

impl Seen {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

pub(crate) struct Origin {
    pub(crate) address: SocketAddr,
    /// The PEM of the CA that issued the origin's certificate.
    pub(crate) ca: String,
    seen: Arc<Mutex<Vec<Seen>>>,
    runtime: Option<Runtime>,
}

impl Origin {
    /// Answers `hello` to everything.
    pub(crate) fn start() -> Self {
        Self::answering(true, |_| Response::new(whole("hello\n")))
    }

    /// Reads each request to its end, records it, and passes it to `answer`.
    pub(crate) fn answering(
        http2: bool,
        answer: impl Fn(&Seen) -> Response<Body> + Send + Sync + 'static,
    ) -> Self {
        let seen = Arc::<Mutex<Vec<Seen>>>::default();
        let answer = Arc::new(answer);
        let requests = seen.clone();
        let mut origin = Self::serving(http2, move |request, connection| {
            let requests = requests.clone();
            let answer = answer.clone();
            async move { answer(&record(&requests, request, connection).await) }
        });
        origin.seen = seen;
        origin
    }

    /// Passes each request to `serve` as soon as its headers have arrived.
    pub(crate) fn serving<F: Future<Output = Response<Body>> + Send + 'static>(
        http2: bool,
        serve: impl Fn(Request<Incoming>, usize) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::speaking(http2, move |io, connection| {
            let serve = serve.clone();
            let service = hyper::service::service_fn(move |request| {
                let response = serve(request, connection);
                async { Ok::<_, Infallible>(response.await) }
            });
            async {
                let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
                let _ = server.serve_connection(TokioIo::new(io), service).await;
            }
        })
    }

    /// Passes each connection to `speak`, after terminating any TLS.
    pub(crate) fn speaking<F: Future<Output = ()> + Send + 'static>(
        http2: bool,
        speak: impl Fn(Box<dyn Io>, usize) -> F + Clone + Send + 'static,
    ) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let (ca, tls) = issue_certificate(http2);
        runtime.spawn(async move {
            for connection in 0.. {
                let (tcp, _) = listener.accept().await.unwrap();
                let tls = tls.clone();
                let speak = speak.clone();
                tokio::spawn(async move {
                    let mut first = [0];
                    let _ = (tcp.set_nodelay(true), tcp.peek(&mut first).await);
                    if first != [0x16] {
                        speak(Box::new(tcp), connection).await;
                    } else if let Ok(secured) = tls.accept(tcp).await {
                        speak(Box::new(secured), connection).await;
                    }
                });
            }
        });
        Self { address, ca, seen: Arc::default(), runtime: Some(runtime) }
    }

    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    #[track_caller]
    pub(crate) fn last(&self) -> Seen {
        self.seen().pop().expect("the origin has had no request")
    }

    /// The `private_hosts` entry that maps `host` to this origin.
    pub(crate) fn listed_as(&self, host: &str) -> String {
        format!(
            "[[private_hosts]]\nhost = \"{host}\"\naddress = \"{}\"\nca = '''\n{}'''\n",
            self.address, self.ca
        )
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn record(
    requests: &Mutex<Vec<Seen>>,
    request: Request<Incoming>,
    connection: usize,
) -> Seen {
    let (head, mut body) = request.into_parts();
    let line = format!("{} {}", head.method, head.uri.path_and_query().unwrap());
    let at = {
        let mut requests = requests.lock().unwrap();
        requests.push(Seen {
            line,
            version: head.version,
            headers: head.headers,
            body: Vec::new(),
            trailers: None,
            connection,
        });
        requests.len() - 1
    };
    while let Some(Ok(frame)) = body.frame().await {
        let seen = &mut requests.lock().unwrap()[at];
        seen.body.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        seen.trailers = frame.into_trailers().ok();
    }
    requests.lock().unwrap()[at].clone()
}

fn issue_certificate(http2: bool) -> (String, tokio_rustls::TlsAcceptor) {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "An origin's own CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf =
        CertificateParams::new(NAMES.map(str::to_owned)).unwrap().signed_by(&key, &ca).unwrap();
    let mut config =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![leaf.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )
            .unwrap();
    config.alpn_protocols =
        [http2.then(|| b"h2".to_vec()), Some(b"http/1.1".to_vec())].into_iter().flatten().collect();
    (ca.pem(), Arc::new(config).into())
}

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed()
}

pub(crate) fn status(code: u16) -> Response<Body> {
    Response::builder().status(code).body(whole("")).unwrap()
}
