//! Secrets that are never injected themselves: a gateway exchanges them for short-lived tokens.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use data_encoding::{BASE64, BASE64URL_NOPAD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use umbra_rules::SecretValue;
use zeroize::Zeroizing;

use crate::Time;

/// GitHub's tokens always last this long. An OAuth token that states no lifetime is used for 5 minutes.
const GITHUB_LIFETIME: Time = 3_600_000;
const UNSTATED_LIFETIME: Time = 300_000;
const MAX_LIFETIME: Time = 86_400_000;

/// Where and how a secret is exchanged. It is part of the secret's binding, so only its setter chooses this.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenSource {
    /// The HTTPS endpoint that issues tokens.
    pub url: String,
    /// The id of the OAuth client or the GitHub App.
    pub client: String,
    /// What is asked for.
    pub grant: TokenGrant,
}

/// The kind of exchange.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum TokenGrant {
    /// OAuth's client credentials grant (RFC 6749, 4.4). The secret is the client's.
    ClientCredentials {
        /// Further fields of the request, such as `scope`.
        parameters: BTreeMap<String, String>,
    },
    /// A GitHub App's installation token. The secret is the App's private key, as DER in base64.
    GithubApp {
        /// The repositories' names, without their owner. With none, it is for the whole installation.
        repositories: BTreeSet<String>,
        /// Each permission of the token, with `read` or `write`.
        permissions: BTreeMap<String, String>,
    },
}

/// A `POST` to a token endpoint.
pub struct TokenRequest {
    /// The header `Authorization`.
    pub authorization: Zeroizing<String>,
    /// The header `Content-Type`.
    pub content_type: &'static str,
    /// The body, which holds no secret.
    pub body: String,
}

/// Why there is no token. The message never quotes a secret or the endpoint's answer.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum TokenError {
    #[error("this is not an App's private key, which is an RSA key in a .pem file")]
    Key,
    #[error("the answer of its token endpoint has no token")]
    Answer,
}

impl TokenSource {
    /// The request that exchanges `secret`.
    pub fn request(&self, secret: &SecretValue, now: Time) -> Result<TokenRequest, TokenError> {
        Ok(match &self.grant {
            TokenGrant::ClientCredentials { parameters } => {
                let escaped = |text: &str| {
                    Zeroizing::new(String::from_iter(form_urlencoded::byte_serialize(
                        text.as_bytes(),
                    )))
                };
                let pair = Zeroizing::new(format!(
                    "{}:{}",
                    *escaped(&self.client),
                    *escaped(secret.expose())
                ));
                let mut form = form_urlencoded::Serializer::new(String::new());
                form.append_pair("grant_type", "client_credentials").extend_pairs(parameters);
                TokenRequest {
                    authorization: format!("Basic {}", BASE64.encode(pair.as_bytes())).into(),
                    content_type: "application/x-www-form-urlencoded",
                    body: form.finish(),
                }
            }
            TokenGrant::GithubApp { repositories, permissions } => {
                let mut body = json!({"permissions": permissions});
                if !repositories.is_empty() {
                    body["repositories"] = json!(repositories);
                }
                let jwt = app_jwt(&self.client, secret, now)?;
                TokenRequest {
                    authorization: format!("Bearer {}", jwt.expose()).into(),
                    content_type: "application/json",
                    body: body.to_string(),
                }
            }
        })
    }

    /// The token in a successful answer, and how long it lasts.
    pub fn read(&self, answer: &[u8]) -> Result<(SecretValue, Time), TokenError> {
        let mut answer: Value = serde_json::from_slice(answer).map_err(|_| TokenError::Answer)?;
        let (field, lifetime) = match self.grant {
            TokenGrant::GithubApp { .. } => ("token", GITHUB_LIFETIME),
            TokenGrant::ClientCredentials { .. } => {
                // Entra's first endpoint gives the number as a string.
                let stated = &answer["expires_in"];
                let seconds = stated.as_f64().or_else(|| stated.as_str()?.parse().ok());
                ("access_token", seconds.map_or(UNSTATED_LIFETIME, |it| (it * 1000.0) as Time))
            }
        };
        let Some(Value::String(token)) = answer.get_mut(field).map(Value::take) else {
            return Err(TokenError::Answer);
        };
        Ok((SecretValue::new(token).map_err(|_| TokenError::Answer)?, lifetime.min(MAX_LIFETIME)))
    }
}

/// The JWT by which a GitHub App proves that it has `key`. It is dated back, as GitHub advises.
pub fn app_jwt(app: &str, key: &SecretValue, now: Time) -> Result<SecretValue, TokenError> {
    let der = Zeroizing::new(BASE64.decode(key.expose().as_bytes()).map_err(|_| TokenError::Key)?);
    let key = RsaKeyPair::from_der(&der).or_else(|_| RsaKeyPair::from_pkcs8(&der));
    let key = key.map_err(|_| TokenError::Key)?;
    let issued = (now / 1000).saturating_sub(60);
    let parts = [
        json!({"alg": "RS256", "typ": "JWT"}),
        json!({"iat": issued, "exp": issued + 360, "iss": app}),
    ];
    let signed = parts.map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes())).join(".");
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
        .map_err(|_| TokenError::Key)?;
    SecretValue::new(format!("{signed}.{}", BASE64URL_NOPAD.encode(&signature)))
        .map_err(|_| TokenError::Key)
}
