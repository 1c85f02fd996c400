//! Fetching an OpenID provider's keys, and logging in by the authorization code flow with PKCE.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreJsonWebKeyType, CoreJsonWebKeyUse, CoreProviderMetadata,
};
use openidconnect::{
    AuthorizationCode, ClientId, ClientSecret, CsrfToken, IssuerUrl, JsonWebKey, Nonce,
    PkceCodeChallenge, RedirectUrl, Scope, TokenResponse,
};
use umbra_ledger::{Issuer, MAX_ISSUER_KEYS, TeamLink};
use url::Url;

use super::browser::Browser;
use crate::web;

/// Many providers leave these out of an ID token unless they are asked for by name.
const CLAIMS: &str = r#"{"id_token":{"email":null,"email_verified":null,"groups":null}}"#;

fn check_secure(url: &Url) -> Result<()> {
    let is_loopback = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    ensure!(
        url.scheme() == "https" || (url.scheme() == "http" && is_loopback),
        "{url} is not an https URL"
    );
    Ok(())
}

async fn send(request: http::Request<Vec<u8>>) -> std::io::Result<http::Response<Vec<u8>>> {
    let url = request.uri().to_string().parse().map_err(std::io::Error::other)?;
    check_secure(&url).map_err(std::io::Error::other)?;
    web::send(request).await
}

async fn discover(url: &str) -> Result<CoreProviderMetadata> {
    let found = async {
        anyhow::Ok(CoreProviderMetadata::discover_async(IssuerUrl::new(url.into())?, &send).await?)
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

/// Has a person log in, and returns an ID token with `nonce`. The team's nodes verify the token.
pub(super) async fn log_in(
    link: &TeamLink,
    secret: Option<String>,
    nonce: String,
    browser: &Browser,
) -> Result<String> {
    let provider = discover(&link.issuer).await?;
    let callback = browser.listen().await?;
    let is_offered = |scope: &Scope| {
        provider.scopes_supported().map_or(**scope == "email", |offered| offered.contains(scope))
    };
    let scopes = ["email", "profile"].into_iter().chain(link.groups.then_some("groups"));
    let id = ClientId::new(link.client.clone());
    let secret = secret.map(ClientSecret::new);
    let client = CoreClient::from_provider_metadata(provider.clone(), id, secret)
        .set_redirect_uri(RedirectUrl::new(callback.url()?)?);
    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let mut request = client
        .authorize_url(CoreAuthenticationFlow::AuthorizationCode, CsrfToken::new_random, || {
            Nonce::new(nonce)
        })
        .add_scopes(scopes.map(|scope| Scope::new(scope.into())).filter(is_offered))
        .set_pkce_challenge(challenge);
    if provider.claims_parameter_supported() == Some(true) {
        request = request.add_extra_param("claims", CLAIMS);
    }
    let (url, state, _) = request.url();
    check_secure(&url)?;
    browser.open(&url);
    let code = AuthorizationCode::new(callback.code(state.secret()).await?);
    let tokens = client.exchange_code(code)?.set_pkce_verifier(verifier).request_async(&send).await;
    let tokens = tokens.context("the issuer did not take its own code")?;
    Ok(tokens.id_token().context("the issuer gave no ID token")?.to_string())
}
