//! Getting an ID token through a person's browser. The team's nodes verify it.

use anyhow::{Context as _, Result};
use data_encoding::BASE64URL_NOPAD;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreProviderMetadata, CoreResponseMode, CoreResponseType,
};
use openidconnect::{
    AccessToken, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet,
    EndpointNotSet, EndpointSet, Nonce, OAuth2TokenResponse, PkceCodeChallenge, RedirectUrl,
    RequestTokenError, Scope, TokenResponse,
};
use serde_json::Value;
use umbra_ledger::TeamLink;

use super::browser::{Browser, Callback};
use super::issuer::{check_secure, discover, send};

/// Many providers leave these out of an ID token unless they are asked for by name.
const CLAIMS: [&str; 3] = ["email", "email_verified", "groups"];

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

pub(super) struct Flow<'a> {
    link: &'a TeamLink,
    nonce: String,
    browser: &'a Browser,
    provider: CoreProviderMetadata,
    callback: Callback,
}

impl<'a> Flow<'a> {
    pub(super) async fn new(
        link: &'a TeamLink,
        nonce: String,
        browser: &'a Browser,
    ) -> Result<Self> {
        let provider = discover(&link.issuer).await?;
        Ok(Self { link, nonce, browser, provider, callback: browser.listen().await? })
    }

    /// Runs the authorization code flow with PKCE.
    pub(super) async fn by_code(&self, secret: Option<String>) -> Result<(String, AccessToken)> {
        let has_secret = secret.is_some();
        let client = self.client(secret)?;
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let code = AuthorizationCode::new(self.authorize(&client, Some(challenge)).await?);
        let tokens = match client
            .exchange_code(code)?
            .set_pkce_verifier(verifier)
            .request_async(&send)
            .await
        {
            Err(RequestTokenError::ServerResponse(why))
                if !has_secret && why.to_string().contains("client") =>
            {
                anyhow::bail!(
                    "the issuer did not take its own code: {why}; give --client-secret, or register the client as a public one"
                )
            }
            tokens => tokens.context("the issuer did not take its own code")?,
        };
        let token = tokens.id_token().context("the issuer gave no ID token")?;
        Ok((token.to_string(), tokens.access_token().clone()))
    }

    /// Whether [`Flow::by_id_token`] would give claims that `token` lacks. By OpenID Connect Core 5.4, an
    /// issuer that gives an access token may keep them for its userinfo endpoint, as Okta does. That
    /// endpoint's response is not signed, so no node could verify it.
    pub(super) async fn has_fuller_token(&self, token: &str, access: &AccessToken) -> bool {
        let provider = &self.provider;
        let is_offered = provider
            .response_types_supported()
            .iter()
            .any(|it| **it == [CoreResponseType::IdToken])
            && provider
                .response_modes_supported()
                .is_some_and(|all| all.contains(&CoreResponseMode::FormPost));
        let compare = async {
            let url = provider.userinfo_endpoint().filter(|_| is_offered)?;
            let request = http::Request::get(url.as_str())
                .header("authorization", format!("Bearer {}", access.secret()));
            let known: Value =
                serde_json::from_slice(send(request.body(Vec::new()).ok()?).await.ok()?.body())
                    .ok()?;
            let claims = BASE64URL_NOPAD.decode(token.split('.').nth(1)?.as_bytes()).ok()?;
            let claims: Value = serde_json::from_slice(&claims).ok()?;
            Some(CLAIMS.iter().any(|name| claims[name].is_null() && !known[name].is_null()))
        };
        compare.await.unwrap_or(false)
    }

    /// Has the browser bring the ID token itself. Its nonce makes it useless to any other device.
    pub(super) async fn by_id_token(&self) -> Result<String> {
        self.authorize(&self.client(None)?, None).await
    }

    fn client(&self, secret: Option<String>) -> Result<Client> {
        let id = ClientId::new(self.link.client.clone());
        let client = CoreClient::from_provider_metadata(
            self.provider.clone(),
            id,
            secret.map(ClientSecret::new),
        );
        Ok(client.set_redirect_uri(RedirectUrl::new(self.callback.url()?)?))
    }

    /// Sends the person to the issuer. Returns a code if there is a challenge, and otherwise an ID token.
    async fn authorize(
        &self,
        client: &Client,
        challenge: Option<PkceCodeChallenge>,
    ) -> Result<String> {
        let (flow, field) = match challenge {
            Some(_) => (CoreAuthenticationFlow::AuthorizationCode, "code"),
            None => (CoreAuthenticationFlow::Implicit(false), "id_token"),
        };
        let is_offered = |scope: &Scope| {
            self.provider
                .scopes_supported()
                .map_or(**scope == "email", |offered| offered.contains(scope))
        };
        let scopes = ["email", "profile"].into_iter().chain(self.link.groups.then_some("groups"));
        let nonce = Nonce::new(self.nonce.clone());
        let request = client
            .authorize_url(flow, CsrfToken::new_random, || nonce)
            .add_scopes(scopes.map(|scope| Scope::new(scope.into())).filter(is_offered));
        let mut request = match challenge {
            Some(challenge) => request.set_pkce_challenge(challenge),
            None => request.add_extra_param("response_mode", "form_post"),
        };
        if self.provider.claims_parameter_supported() == Some(true) {
            let claims = Value::from_iter(CLAIMS.map(|name| (name, Value::Null)));
            request = request
                .add_extra_param("claims", serde_json::json!({"id_token": claims}).to_string());
        }
        let (url, state, _) = request.url();
        check_secure(&url)?;
        self.browser.open(&url, &self.callback.url()?);
        self.callback.answer(state.secret(), field).await
    }
}
