//! Finding an OpenID provider's endpoints and keys.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use openidconnect::core::{CoreJsonWebKeyType, CoreJsonWebKeyUse, CoreProviderMetadata};
use openidconnect::{DiscoveryError, IssuerUrl, JsonWebKey};
use umbra_ledger::{Issuer, MAX_ISSUER_KEYS};
use url::Url;

use crate::web;

pub(super) fn check_secure(url: &Url) -> Result<()> {
    let is_loopback = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    ensure!(
        url.scheme() == "https" || (url.scheme() == "http" && is_loopback),
        "{url} is not an https URL"
    );
    Ok(())
}

pub(super) async fn send(
    request: http::Request<Vec<u8>>,
) -> std::io::Result<http::Response<Vec<u8>>> {
    let url = request.uri().to_string().parse().map_err(std::io::Error::other)?;
    check_secure(&url).map_err(std::io::Error::other)?;
    web::send(request).await
}

pub(super) async fn discover(url: &str) -> Result<CoreProviderMetadata> {
    let ask = |url| CoreProviderMetadata::discover_async(url, &send);
    let found = async {
        anyhow::Ok(match ask(IssuerUrl::new(url.into())?).await {
            // An issuer's name must match exactly, and Auth0's ends with a slash that nobody types.
            Err(DiscoveryError::Validation(_)) if !url.ends_with('/') => {
                ask(IssuerUrl::new(format!("{url}/"))?).await?
            }
            found => found?,
        })
    };
    found.await.with_context(|| format!("cannot ask the issuer {url}"))
}

/// The issuer at `url`, with the public keys that it signs with now.
pub(crate) async fn fetch(url: &str) -> Result<Issuer> {
    let provider = discover(url).await?;
    let keys = provider.jwks().keys().iter().filter(|key| {
        *key.key_type() != CoreJsonWebKeyType::Symmetric
            && key.key_use().is_none_or(|it| *it == CoreJsonWebKeyUse::Signature)
    });
    let keys = keys.map(serde_json::to_string).collect::<Result<BTreeSet<_>, _>>()?;
    let count = keys.len();
    ensure!(
        (1..=MAX_ISSUER_KEYS).contains(&count),
        "{url} has {count} keys, and not 1 to {MAX_ISSUER_KEYS}"
    );
    Ok(Issuer { url: provider.issuer().to_string(), keys })
}
