//! The flags that make a secret an OAuth client's, for which the gateways obtain tokens.

use umbra_ledger::{TokenGrant, TokenSource};
use url::Url;

#[derive(Debug, Default, clap::Args)]
pub(crate) struct OauthArgs {
    /// The value is an OAuth client's secret. Gateways get tokens with it here, and inject those
    #[arg(long, value_name = "URL", requires = "client_id", value_parser = token_url)]
    token_url: Option<Url>,
    /// That client's id
    #[arg(long, value_name = "ID", requires = "token_url")]
    client_id: Option<String>,
    /// A scope to ask for
    #[arg(long = "scope", value_name = "SCOPE", requires = "token_url")]
    scopes: Vec<String>,
    /// The audience to ask for, which Auth0 needs
    #[arg(long, value_name = "AUDIENCE", requires = "token_url")]
    audience: Option<String>,
}

fn token_url(text: &str) -> Result<Url, &'static str> {
    let is_plain = |url: &Url| url.scheme() == "https" && !url.authority().contains('@');
    Url::parse(text.trim()).ok().filter(is_plain).ok_or("give an https URL, without credentials")
}

impl OauthArgs {
    pub(crate) fn source(&self) -> Option<TokenSource> {
        let scope = (!self.scopes.is_empty()).then(|| self.scopes.join(" "));
        let parameters = [("scope", scope), ("audience", self.audience.clone())];
        let parameters =
            parameters.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        Some(TokenSource {
            url: self.token_url.as_ref()?.to_string(),
            client: self.client_id.clone()?,
            grant: TokenGrant::ClientCredentials { parameters: parameters.collect() },
        })
    }
}
