//! Single sign-on: the charter's settings, and verifying ID tokens against them.
//!
//! The issuer's keys are in the charter, so verifying a token needs no network, and every replica
//! gets the same result at any time.

use std::collections::BTreeSet;
use std::str::FromStr;

use data_encoding::BASE64URL_NOPAD;
use openidconnect::JsonWebKey;
use openidconnect::core::{CoreJsonWebKey, CoreJwsSigningAlgorithm};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use umbra_rules::{Invalid, Name};

use crate::{CLOCK_SKEW, Domain, Hash, MemberId, PublicKey, TeamId, Time, cbor};

const DEFAULT_LIFETIME: u64 = 30 * 86_400;
const MAX_TOKEN: usize = 64 << 10;
/// The most issuer keys that are tried on a token.
pub const MAX_ISSUER_KEYS: usize = 32;
const GOOGLE: &str = "https://accounts.google.com";
/// The accepted signature algorithms. HMAC is left out: whoever can verify one can forge one.
const ALGORITHMS: [&str; 9] =
    ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"];

/// One of the charter's settings for single sign-on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignOnSetting {
    /// The issuer whose tokens are accepted. `None` turns sign-on off.
    Issuer(Option<Issuer>),
    /// The client id that tokens must be issued for.
    Client(String),
    /// Who may join.
    Allowed(BTreeSet<Accounts>),
    /// For how many seconds a login lasts.
    Lifetime(u64),
}

/// An OpenID provider.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Issuer {
    /// The issuer's URL, as in the `iss` claim.
    pub url: String,
    /// The issuer's signing keys, each a JSON Web Key.
    pub keys: BTreeSet<String>,
}

/// A pattern that selects some of an issuer's accounts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Accounts {
    /// Every account.
    Any,
    /// Accounts with a verified email address at this domain.
    Domain(String),
    /// The account with this verified email address.
    Address(String),
    /// Accounts whose `groups` claim includes this group.
    Group(String),
}

impl FromStr for Accounts {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let lower = text.to_ascii_lowercase();
        let (user, domain) = lower.rsplit_once('@').unwrap_or(("", &lower));
        match text.split_once(':') {
            _ if text == "*" => Ok(Self::Any),
            Some((kind, group)) if kind.eq_ignore_ascii_case("group") && !group.is_empty() => {
                Ok(Self::Group(group.trim().into()))
            }
            _ if !domain.contains('.') || domain.parse::<umbra_rules::Host>().is_err() => {
                Err(Invalid("give @example.com, bob@example.com, group:NAME or *".into()))
            }
            _ if ["", "*"].contains(&user) => Ok(Self::Domain(domain.into())),
            _ => Ok(Self::Address(lower)),
        }
    }
}

impl std::fmt::Display for Accounts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Domain(domain) => write!(f, "@{domain}"),
            Self::Address(address) => f.write_str(address),
            Self::Group(group) => write!(f, "group:{group}"),
        }
    }
}

/// The team's sign-on settings. Nobody can log in until issuer, client and accounts are all set.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignOn {
    /// The issuer whose tokens are accepted.
    pub issuer: Option<Issuer>,
    /// The client id that tokens must be issued for.
    pub client: Option<String>,
    /// Who may join.
    pub allowed: BTreeSet<Accounts>,
    /// For how many seconds a login lasts.
    pub lifetime: u64,
}

/// Why a login is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum LoginError {
    #[error(
        "the team has no single sign-on, which takes the settings `oidc-issuer` and `oidc-client-id`; ask an admin for an invite"
    )]
    Off,
    #[error("the ID token is not signed with a key that the charter has")]
    UnknownKey,
    #[error("the ID token is malformed, or larger than 64 KiB")]
    Malformed,
    #[error("the ID token was issued for another device or team")]
    OtherDevice,
    #[error("the ID token is from another issuer or for another client; ask for a new team link")]
    OtherClient,
    #[error("the ID token has expired, or a clock is wrong; log in again")]
    Stale,
    #[error(
        "the charter does not let this account join; an admin names accounts or groups with \
         `umbra team set oidc-allow`"
    )]
    NotAllowed,
    #[error(
        "the charter does not let this account join while the issuer has not verified its address"
    )]
    Unverified,
    #[error(
        "the charter does not let this account join, and its ID token lacks {}, which `oidc-allow` \
         asks for; the operator's guide says how to have each issuer add a claim",
        .0.join(" and ")
    )]
    MissingClaims(Vec<&'static str>),
}

impl SignOn {
    /// Merges settings. Where one setting has several values, the strictest combination wins.
    pub(crate) fn of<'a>(settings: impl Iterator<Item = &'a SignOnSetting>) -> Self {
        let mut issuers = vec![];
        let mut clients = vec![];
        let mut lists = vec![];
        let mut lifetimes = vec![];
        for setting in settings {
            match setting.clone() {
                SignOnSetting::Issuer(issuer) => issuers.push(issuer),
                SignOnSetting::Client(client) => clients.push(Some(client)),
                SignOnSetting::Allowed(list) => lists.push(list),
                SignOnSetting::Lifetime(seconds) => lifetimes.push(seconds),
            }
        }
        let issuer = issuers.into_iter().reduce(|one, other| {
            let (one, other) = one.zip(other).filter(|(one, other)| one.url == other.url)?;
            Some(Issuer { keys: &one.keys & &other.keys, url: one.url })
        });
        let client =
            clients.into_iter().reduce(|one, other| other.filter(|it| one.as_ref() == Some(it)));
        Self {
            issuer: issuer.flatten(),
            client: client.flatten(),
            allowed: lists.into_iter().reduce(|one, other| &one & &other).unwrap_or_default(),
            lifetime: lifetimes.into_iter().min().unwrap_or(DEFAULT_LIFETIME),
        }
    }

    /// Verifies a new token of `device`, including its expiry. Returns the member that it logs in,
    /// and the issuer's key that signed it.
    pub fn judge(
        &self,
        token: &IdToken,
        team: &TeamId,
        device: &PublicKey,
        now: Time,
    ) -> Result<(MemberId, &str), LoginError> {
        let keys = self.issuer.as_ref().ok_or(LoginError::Off)?.keys.iter().take(MAX_ISSUER_KEYS);
        let (key, claims) = keys
            .map(|key| (key, token.verify(key, team, device)))
            .find(|(_, claims)| !matches!(claims, Err(LoginError::UnknownKey)))
            .ok_or(LoginError::UnknownKey)?;
        let claims = claims?;
        self.admits(&claims, key)?;
        let valid = claims.issued().saturating_sub(CLOCK_SKEW)
            ..claims.exp.saturating_mul(1000).saturating_add(CLOCK_SKEW);
        valid.contains(&now).then(|| (claims.member(), key.as_str())).ok_or(LoginError::Stale)
    }

    /// Whether `token` names the issuer and the client. Anybody who has the team's link can forge one that does.
    pub fn is_named_by(&self, token: &IdToken) -> bool {
        let claims = token
            .text
            .split('.')
            .nth(1)
            .filter(|it| it.len() <= MAX_TOKEN)
            .and_then(decode::<Claims>);
        match (claims, &self.issuer, &self.client) {
            (Some(claims), Some(issuer), Some(client)) => {
                claims.iss == issuer.url && claims.is_for(client)
            }
            _ => false,
        }
    }

    /// Checks the claims of a token signed by `key` against the settings, ignoring time.
    pub(crate) fn admits(&self, claims: &Claims, key: &str) -> Result<(), LoginError> {
        let (issuer, client) =
            self.issuer.as_ref().zip(self.client.as_ref()).ok_or(LoginError::Off)?;
        if !issuer.keys.contains(key) {
            Err(LoginError::UnknownKey)
        } else if claims.iss != issuer.url || !claims.is_for(client) {
            Err(LoginError::OtherClient)
        } else if !self.allowed.iter().any(|accounts| claims.is_among(accounts)) {
            Err(claims.why_not_among(&self.allowed))
        } else {
            Ok(())
        }
    }
}

/// An ID token, and the salt from which its nonce was made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdToken {
    /// The token, exactly as the issuer sent it.
    pub text: String,
    /// Random bytes that give each login a new nonce.
    pub salt: Hash,
}

impl IdToken {
    /// The nonce that binds a token to `device` in `team`, so that no other key can use the token.
    pub fn nonce(team: &TeamId, device: &PublicKey, salt: &Hash) -> String {
        Hash::of(Domain::Login, &[team.0, device.0, salt.0].concat()).to_string()
    }

    /// Returns the token's claims, if `key` signed it and its nonce is for `device`.
    pub(crate) fn verify(
        &self,
        key: &str,
        team: &TeamId,
        device: &PublicKey,
    ) -> Result<Claims, LoginError> {
        #[derive(Deserialize)]
        struct Header {
            alg: String,
            crit: Option<Value>,
        }
        let parts = || {
            let (signed, signature) = self.text.rsplit_once('.')?;
            let (header, claims) = signed.split_once('.').filter(|_| signed.len() <= MAX_TOKEN)?;
            let Header { alg, crit: None } = decode(header)? else { return None };
            let algorithm: CoreJwsSigningAlgorithm =
                ALGORITHMS.contains(&&*alg).then(|| serde_json::from_value(alg.into()).ok())??;
            Some((signed, algorithm, claims, BASE64URL_NOPAD.decode(signature.as_bytes()).ok()?))
        };
        let (signed, algorithm, claims, signature) = parts().ok_or(LoginError::Malformed)?;
        let key: CoreJsonWebKey = serde_json::from_str(key).or(Err(LoginError::UnknownKey))?;
        key.verify_signature(&algorithm, signed.as_bytes(), &signature)
            .or(Err(LoginError::UnknownKey))?;
        let claims: Claims = decode(claims).ok_or(LoginError::Malformed)?;
        let is_bound = claims.nonce == Self::nonce(team, device, &self.salt);
        is_bound.then_some(claims).ok_or(LoginError::OtherDevice)
    }
}

fn decode<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&BASE64URL_NOPAD.decode(part.as_bytes()).ok()?).ok()
}

/// The claims of a verified token. They are parsed here because a library's next version might
/// interpret an old record differently, and replicas would then disagree.
#[derive(Debug, Deserialize)]
pub(crate) struct Claims {
    iss: String,
    sub: String,
    aud: Value,
    azp: Option<String>,
    nonce: String,
    iat: u64,
    exp: u64,
    email: Option<String>,
    #[serde(default)]
    email_verified: Value,
    /// Microsoft Entra's claim that the owner of the address's domain is verified.
    #[serde(default)]
    xms_edov: Value,
    /// The Google Workspace that the account belongs to.
    hd: Option<String>,
    #[serde(default)]
    groups: Value,
    preferred_username: Option<String>,
}

impl Claims {
    /// An account is one member on all of its devices, so removing the member keeps it out.
    pub(crate) fn member(&self) -> MemberId {
        MemberId::of(Hash::of(Domain::Login, &cbor::encode(&(&self.iss, &self.sub))))
    }

    /// Whether any combination of `settings` would admit these claims, signed by `key`.
    pub(crate) fn may_pass(&self, settings: &[&SignOnSetting], key: &str) -> bool {
        use SignOnSetting::{Allowed, Client, Issuer};
        let any = |fits: &dyn Fn(&SignOnSetting) -> bool| settings.iter().any(|it| fits(it));
        any(&|it| matches!(it, Issuer(Some(it)) if it.url == self.iss && it.keys.contains(key)))
            && any(&|it| matches!(it, Client(client) if self.is_for(client)))
            && any(&|it| matches!(it, Allowed(all) if all.iter().any(|it| self.is_among(it))))
    }

    pub(crate) fn issued(&self) -> Time {
        self.iat.saturating_mul(1000)
    }

    /// The account's display name: its verified address, or else its user name or subject.
    pub(crate) fn account(&self) -> &str {
        self.address().or(self.preferred_username.as_deref()).unwrap_or(&self.sub)
    }

    /// The member's name: the part of the account before `@` or `+`. If that is no valid name, the
    /// member's short id.
    pub(crate) fn name(&self) -> Option<Name> {
        let user = self.account().split(['@', '+']).next()?.replace([' ', '|'], "-");
        user.parse().or_else(|_| self.member().short().parse()).ok()
    }

    fn address(&self) -> Option<&str> {
        let is_verified = [&self.email_verified, &self.xms_edov]
            .into_iter()
            .any(|it| *it == true || it == "true");
        self.email.as_deref().filter(|_| is_verified)
    }

    fn is_for(&self, client: &str) -> bool {
        let is_alone = self.aud.as_array().is_none_or(|all| all.len() <= 1);
        has(&self.aud, client) && self.azp.as_ref().map_or(is_alone, |party| party == client)
    }

    fn why_not_among(&self, allowed: &BTreeSet<Accounts>) -> LoginError {
        let names = |is_kind: fn(&Accounts) -> bool| allowed.iter().any(is_kind);
        let names_domain = names(|it| matches!(it, Accounts::Domain(_)));
        let needs_address = names_domain || names(|it| matches!(it, Accounts::Address(_)));
        let says_if_verified = !self.email_verified.is_null() || !self.xms_edov.is_null();
        let claims = [
            ("`email`", needs_address && self.email.is_none()),
            ("`email_verified` (at Entra, `xms_edov`)", needs_address && !says_if_verified),
            ("`hd`", names_domain && self.iss == GOOGLE && self.hd.is_none()),
            ("`groups`", names(|it| matches!(it, Accounts::Group(_))) && self.groups.is_null()),
        ];
        let missing = Vec::from_iter(
            claims.into_iter().filter_map(|(name, is_missing)| is_missing.then_some(name)),
        );
        if !missing.is_empty() {
            LoginError::MissingClaims(missing)
        } else if needs_address && self.address().is_none() {
            LoginError::Unverified
        } else {
            LoginError::NotAllowed
        }
    }

    fn is_among(&self, accounts: &Accounts) -> bool {
        let address = self.address().unwrap_or_default();
        match accounts {
            Accounts::Any => true,
            // Anyone who once had mail at a domain can keep a personal Google account with that
            // address. Only Workspace accounts have `hd`.
            Accounts::Domain(_) if self.iss == GOOGLE && self.hd.is_none() => false,
            Accounts::Domain(domain) => {
                address.split_once('@').is_some_and(|(_, at)| at.eq_ignore_ascii_case(domain))
            }
            Accounts::Address(only) => !only.is_empty() && address.eq_ignore_ascii_case(only),
            Accounts::Group(group) => has(&self.groups, group),
        }
    }
}

/// Whether `claim` equals `wanted`, or is a list that contains it.
fn has(claim: &Value, wanted: &str) -> bool {
    claim == wanted || claim.as_array().is_some_and(|all| all.iter().any(|it| it == wanted))
}
