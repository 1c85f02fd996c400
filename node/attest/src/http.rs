//! Asking a service that may answer without end.

use reqwest::{RequestBuilder, Response};

/// Sends a request, and reads an answer of at most `limit` bytes.
pub(crate) async fn bounded(
    request: RequestBuilder,
    limit: usize,
) -> anyhow::Result<(Response, Vec<u8>)> {
    let mut response = request.send().await?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        anyhow::ensure!(body.len() <= limit, "an answer is larger than {} MiB", limit >> 20);
    }
    Ok((response, body))
}
