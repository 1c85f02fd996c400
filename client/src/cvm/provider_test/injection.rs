//! Checking that a gateway injects a secret.
//!
//! A gateway on this machine sends it to a server that the test runs. One in a cloud cannot reach that
//! server, so it sends it to example.com, and only its own log says that it did.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use http::{Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use umbra_ledger::Hash;
use umbra_ledger::act::Binding;
use umbra_rules::{Certificates, Name, ProfileFile, SecretValue};
use umbra_store::LogFilter;

use crate::cvm::Location;
use crate::policy::profile;
use crate::{Client, Error, Result, logs, secret};

const HOST: &str = "example.com";
const HEADER: &str = "x-umbra-test";
const NAME: &str = "made-up";

pub(super) struct Injection {
    value: String,
    server: Option<Server>,
}

/// A TLS server on loopback, which refuses a request that lacks the secret.
struct Server {
    /// Where the gateway reaches it.
    address: String,
    certificate: String,
    _task: JoinSet<()>,
}

impl Injection {
    pub(super) async fn new(location: &Location) -> Result<Self> {
        let value = Hash(umbra_ledger::random()).to_string();
        let loopback = match location {
            Location::Local => Ipv4Addr::LOCALHOST,
            Location::Qemu => umbra_fleet::HOST_FROM_GUEST,
            _ => return Ok(Self { value, server: None }),
        };
        let server = Server::start(loopback, value.clone()).await;
        let server = server
            .map_err(|why| Error::Io("start the test's server", std::io::Error::other(why)))?;
        Ok(Self { value, server: Some(server) })
    }

    /// Sets the secret, and gives the sandbox a profile that injects it.
    pub(super) async fn set_up(&self, client: &Client) -> Result<()> {
        let name: Name = NAME.parse()?;
        let ca =
            self.server.as_ref().map(|it| it.certificate.parse::<Certificates>()).transpose()?;
        let binding = Binding {
            name: NAME.parse()?,
            profile: None,
            hosts: [HOST.parse()?].into(),
            headers: [HEADER.parse()?].into(),
            ca,
            environment: Default::default(),
            paths: Default::default(),
            github: None,
            tokens: None,
        };
        secret::set(client, binding, &SecretValue::new(self.value.clone())?).await?;
        let file = ProfileFile::parse(self.profile().as_bytes());
        profile::create(client, &name, file.map_err(|why| Error::TestFailed(why.to_string()))?)
            .await
            .map(drop)
    }

    fn profile(&self) -> String {
        let private_host = self.server.as_ref().map(|Server { address, certificate, .. }| {
            format!("private_hosts = [{{ host = '{HOST}', address = '{address}', ca = '''{certificate}''' }}]")
        });
        format!(
            "required = true
            allowed_destinations = [{{ host = '{HOST}' }}]
            {}
            [[secret_injections]]
            match = {{ host = '{HOST}' }}
            header = '{HEADER}'
            value_template = '${{secret}}'
            value_from = {{ user_secret = '{NAME}' }}",
            private_host.unwrap_or_default()
        )
    }

    /// Sends a request from the sandbox. A gateway that has just started may not have its secrets back yet.
    pub(super) async fn check(&self, client: &Client) -> Result<String> {
        let request = format!(
            "for _ in 1 2 3 4 5; do
                said=$(curl -sS --fail-with-body --max-time 20 https://{HOST}/ 2>&1) && exit; sleep 2
            done
            echo $said >&2; exit 1"
        );
        super::sandbox(client)?.run(&["sh", "-fc", &request]).await?;
        let filter = LogFilter::Traffic { cvms: None, host: Some(HOST.parse()?), blocked: false };
        let rows = logs::recent(client, filter, 0).await?;
        let newest = rows.last().and_then(logs::request);
        if newest.is_none_or(|(_, traffic)| traffic.decision.secrets.is_empty()) {
            return Err(Error::TestFailed(
                "the gateway's log shows no secret in the request".into(),
            ));
        }
        Ok(match self.server {
            Some(_) => "a server on this machine got the secret in the sandbox's request".into(),
            None => format!(
                "{HOST} answered the sandbox, and the gateway logged the secret's injection"
            ),
        })
    }
}

impl Server {
    async fn start(
        loopback: Ipv4Addr,
        secret: String,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let issued = rcgen::generate_simple_self_signed([HOST.into()])?;
        let config = ServerConfig::builder_with_provider(umbra_tls::provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![issued.cert.der().clone()], issued.signing_key.into())?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = format!("{loopback}:{}", listener.local_addr()?.port());
        let mut task = JoinSet::new();
        task.spawn(serve(listener, Arc::new(config).into(), secret));
        Ok(Self { address, certificate: issued.cert.pem(), _task: task })
    }
}

/// Serves one request at a time.
async fn serve(listener: TcpListener, tls: TlsAcceptor, secret: String) {
    let answer = |request: Request<_>| {
        let has_secret = request.headers().get(HEADER).is_some_and(|it| *it == *secret);
        let mut response = Response::new(String::new());
        *response.status_mut() = if has_secret { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
        std::future::ready(Ok::<_, Infallible>(response))
    };
    while let Ok((socket, _)) = listener.accept().await {
        let exchange = async {
            let stream = TokioIo::new(tls.accept(socket).await.ok()?);
            http1::Builder::new()
                .keep_alive(false)
                .serve_connection(stream, service_fn(&answer))
                .await
                .ok()
        };
        let _ = tokio::time::timeout(crate::client::CONNECT_TIMEOUT, exchange).await;
    }
}
