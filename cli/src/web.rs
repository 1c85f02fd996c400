//! HTTP requests to web services, with limits on their time and on the size of the response.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use umbra_rules::Certificates;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE: usize = 8 << 20;

/// How to reach a server, if not by DNS and the public roots.
#[derive(Default)]
pub(crate) struct Route {
    pub(crate) address: Option<SocketAddr>,
    /// The only CA to trust.
    pub(crate) ca: Option<Certificates>,
}

/// Sends one request, and follows no redirect.
pub(crate) async fn send(request: http::Request<Vec<u8>>) -> io::Result<http::Response<Vec<u8>>> {
    send_by(&Route::default(), request).await
}

pub(crate) async fn send_by(
    route: &Route,
    request: http::Request<Vec<u8>>,
) -> io::Result<http::Response<Vec<u8>>> {
    let exchange = async {
        let mut client = reqwest::Client::builder()
            .no_hickory_dns()
            .user_agent(concat!("umbra/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(TIMEOUT);
        if let (Some(address), Some(host)) = (route.address, request.uri().host()) {
            client = client.no_proxy().resolve(host, address);
        }
        if let Some(ca) = &route.ca {
            let roots = ca.der().iter().map(|der| reqwest::Certificate::from_der(der));
            client = client.tls_certs_only(roots.collect::<Result<Vec<_>, _>>()?);
        }
        let mut answer = client.build()?.execute(request.try_into()?).await?;
        let mut response = http::Response::new(Vec::new());
        *response.status_mut() = answer.status();
        *response.headers_mut() = answer.headers().clone();
        while let Some(chunk) = answer.chunk().await? {
            response.body_mut().extend_from_slice(&chunk);
            anyhow::ensure!(
                response.body().len() <= MAX_RESPONSE,
                "its answer is larger than 8 MiB"
            );
        }
        Ok(response)
    };
    exchange.await.map_err(|why| io::Error::other(format!("{why:#}")))
}
