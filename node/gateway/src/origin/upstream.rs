//! Connecting through an upstream proxy, such as a company's.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use http::{HeaderValue, Request, header};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use umbra_rules::{Endpoint, Scheme};

use super::tls::{Io, Roots, handshake};
use crate::body::full;
use crate::canonical::Protocol;
use crate::failure::Failure;
use crate::trust::Trust;

/// The upstream proxy of one route.
pub(super) struct Upstream {
    proxy: Endpoint,
    tls: Arc<ClientConfig>,
    pub(super) credentials: Option<HeaderValue>,
    /// The target of the `CONNECT` request, or `None` if the proxy relays plain HTTP requests.
    pub(super) tunnel_to: Option<String>,
}

impl Upstream {
    pub(super) fn choose(
        proxies: &Matcher,
        roots: &Roots,
        endpoint: &Endpoint,
        pin: Option<SocketAddr>,
        protocol: Protocol,
    ) -> Result<Option<Self>, Failure> {
        let named = format!("{}:{}", endpoint.host, endpoint.port);
        let authority = pin.map_or_else(|| named.clone(), |pin| pin.to_string());
        let scheme = if endpoint.scheme == Scheme::Http { "http" } else { "https" };
        let proxy_for =
            |authority| proxies.intercept(&format!("{scheme}://{authority}").parse().ok()?);
        let Some(chosen) = proxy_for(&named).and(proxy_for(&authority)) else { return Ok(None) };
        let proxy = (chosen.uri().scheme_str().and_then(|scheme| scheme.parse().ok()))
            .zip(chosen.uri().authority())
            .and_then(|(scheme, authority)| {
                Endpoint::from_authority(scheme, authority.as_str()).ok()
            })
            .ok_or_else(|| proxy_failure("is not an http:// or https:// URL".into()))?;
        let relays =
            endpoint.scheme == Scheme::Http && protocol == Protocol::Negotiated && pin.is_none();
        Ok(Some(Self {
            proxy,
            tls: roots.client_config(&Trust::PublicOr(None), false)?,
            credentials: chosen.basic_auth().cloned(),
            tunnel_to: (!relays).then_some(authority),
        }))
    }

    pub(super) async fn connect(&self) -> Result<Box<dyn Io>, Failure> {
        let unreachable = |error: io::Error| proxy_failure(format!("cannot be reached: {error}"));
        let tcp = TcpStream::connect((self.proxy.host.bare(), self.proxy.port))
            .await
            .map_err(unreachable)?;
        tcp.set_nodelay(true).map_err(unreachable)?;
        let io: Box<dyn Io> = match self.proxy.scheme {
            Scheme::Https => Box::new(
                handshake(&self.tls, &self.proxy, Box::new(tcp)).await.map_err(unreachable)?,
            ),
            _ => Box::new(tcp),
        };
        let Some(authority) = &self.tunnel_to else { return Ok(io) };
        let failed = |error: hyper::Error| proxy_failure(format!("failed: {error}"));
        let mut request = Request::connect(authority).header(header::HOST, authority);
        if let Some(credentials) = &self.credentials {
            request = request.header(header::PROXY_AUTHORIZATION, credentials);
        }
        let request = request.body(full("")).map_err(|error| proxy_failure(error.to_string()))?;
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) =
            builder.title_case_headers(true).handshake(TokioIo::new(io)).await.map_err(failed)?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await.map_err(failed)?;
        let status = response.status();
        if !status.is_success() {
            return Err(proxy_failure(format!("refused the connection with {status}")));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(failed)?)))
    }
}

fn proxy_failure(what: String) -> Failure {
    Failure::bad_gateway("destination_unavailable", format!("the gateway's upstream proxy {what}"))
}
