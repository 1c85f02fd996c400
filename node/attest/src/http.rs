//! HTTP requests with a limit on the size of the response.

use reqwest::{RequestBuilder, Response};

/// Sends a request, and reads a response body of at most `limit` bytes.
pub(crate) async fn send_bounded(
    request: RequestBuilder,
    limit: usize,
) -> anyhow::Result<(Response, Vec<u8>)> {
    let mut response = request.send().await?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        anyhow::ensure!(body.len() <= limit, "a response is larger than {} KiB", limit >> 10);
    }
    Ok((response, body))
}
