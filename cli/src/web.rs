//! HTTP requests to web services, with limits on their time and on the size of the response.

use std::io;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE: usize = 8 << 20;

/// Sends one request, and follows no redirect.
pub(crate) async fn send(request: http::Request<Vec<u8>>) -> io::Result<http::Response<Vec<u8>>> {
    let exchange = async {
        let client = reqwest::Client::builder()
            .no_hickory_dns()
            .user_agent(concat!("umbra/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(TIMEOUT);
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
