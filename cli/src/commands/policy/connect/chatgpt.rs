//! A ChatGPT login for Codex. Its refresh token changes at each use, so it stays on the device that
//! obtained it, which alone renews the login and seals each new access token.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use umbra_client::{Client, secret};
use umbra_ledger::{Hash, Secret, Time};
use umbra_rules::{PLACEHOLDER, SecretValue};
use umbra_store::files;
use zeroize::Zeroizing;

use crate::output;

const TOKEN_URL: &str = "https://auth.openai.com/oauth/token";
/// The variable by which Codex itself is pointed at another endpoint.
const TOKEN_URL_VARIABLE: &str = "CODEX_REFRESH_TOKEN_URL_OVERRIDE";
const CLIENT_ID: &str = "app_EMoamEEZ73f0CkXaXp7hrann";
const ACCOUNT_CLAIM: &str = "https://api.openai.com/auth";
/// An access token lasts ten days, and is renewed when it has less than this left.
const MARGIN: Time = 3 * 86_400_000;
/// The largest `auth.json`, and the largest answer that renews it.
const MAX_LOGIN: usize = 128 << 10;
const CHECK: Duration = Duration::from_secs(3600);

/// What Codex signs in with.
pub(super) enum Login {
    Key(String),
    Subscription(Tokens),
}

#[derive(Deserialize)]
pub(super) struct Tokens {
    pub(super) access_token: String,
    refresh_token: Option<String>,
    #[serde(default)]
    id_token: String,
    account_id: Option<String>,
}

/// What the device stores. The access token itself is only ever sealed.
#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    refresh_token: String,
    /// When the access token that has been sealed expires.
    expires: Time,
}

impl Login {
    /// Reads an API key, or Codex's `auth.json`.
    pub(super) fn read(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Auth {
            #[serde(rename = "OPENAI_API_KEY")]
            key: Option<String>,
            tokens: Option<Tokens>,
        }
        if !text.trim_start().starts_with('{') {
            return Ok(Self::Key(text.trim().into()));
        }
        // The parser's message could quote a token.
        match serde_json::from_str(text).ok() {
            Some(Auth { tokens: Some(tokens), .. }) if tokens.refresh_token.is_some() => {
                Ok(Self::Subscription(tokens))
            }
            Some(Auth { key: Some(key), .. }) => Ok(Self::Key(key)),
            _ => bail!("this is not an auth.json from `codex login`"),
        }
    }

    /// Stores what is needed to renew this login, and forgets any earlier one.
    pub(super) fn save(&self, client: &Client) -> Result<()> {
        match self {
            Self::Subscription(tokens) => write(
                client,
                tokens.refresh_token.clone().unwrap_or_default(),
                tokens.expires(client.now()),
            ),
            Self::Key(_) => Ok(files::remove(&path(client))?),
        }
    }
}

impl Tokens {
    /// An `auth.json` with the real account and plan, and placeholder tokens.
    pub(super) fn placeholders(&self) -> Value {
        let real = &claims(&self.id_token)[ACCOUNT_CLAIM];
        let account = self.account_id.as_deref().or(real["chatgpt_account_id"].as_str());
        let account_claim =
            json!({"chatgpt_account_id": account, "chatgpt_plan_type": real["chatgpt_plan_type"]});
        let parts = [
            json!({"alg": "none"}),
            json!({"exp": 4_102_444_800_u64, ACCOUNT_CLAIM: account_claim}),
        ];
        let token = parts.map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes())).join(".")
            + "."
            + PLACEHOLDER;
        json!({
            "tokens": {"id_token": token, "access_token": token, "refresh_token": PLACEHOLDER, "account_id": account},
            "last_refresh": "2100-01-01T00:00:00Z",
        })
    }

    /// A token that does not say when it expires is renewed after a day.
    fn expires(&self, now: Time) -> Time {
        expiry(&self.access_token).unwrap_or(now + MARGIN + 86_400_000)
    }
}

/// When `token` ends, if it is a JWT that says so.
pub(crate) fn expiry(token: &str) -> Option<Time> {
    claims(token)["exp"].as_u64().map(|seconds| seconds.saturating_mul(1000))
}

fn claims(token: &str) -> Value {
    let part = token.split('.').nth(1).unwrap_or_default().trim_end_matches('=');
    serde_json::from_slice(&BASE64URL_NOPAD.decode(part.as_bytes()).unwrap_or_default())
        .unwrap_or_default()
}

/// Makes a login that the Codex on this machine does not share, and returns its `auth.json`.
pub(super) fn sign_in() -> Result<Zeroizing<String>> {
    let codex = which::which("codex").map_err(|_| anyhow!("signing in needs the program codex on this machine; install it with `npm install -g @openai/codex`"))?;
    let home = tempfile::tempdir()?;
    let mut login = std::process::Command::new(codex);
    login
        .args(["login", "--config", "cli_auth_credentials_store=file"])
        .env("CODEX_HOME", home.path());
    ensure!(login.stdout(std::io::stderr()).status()?.success(), "`codex login` did not finish");
    crate::input::text(&home.path().join("auth.json"), MAX_LOGIN)
}

/// Does `work`, with the login renewed before it and meanwhile, if this device has one.
pub(crate) async fn with_renewal(
    client: &Client,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let renew = async || {
        if renew(client, MARGIN).await?.is_some() {
            secret::deliver(client).await;
        }
        anyhow::Ok(())
    };
    renew().await.unwrap_or_else(|error| output::warn(crate::advice::explain(&*error)));
    let again = async {
        loop {
            tokio::time::sleep(CHECK).await;
            // The agent has the terminal now, so a failure is shown only at the next start.
            let _ = renew().await;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = again => never,
    }
}

/// Renews the login now, and signs the new access token.
pub(super) async fn refresh(client: &Client) -> Result<Hash> {
    renew(client, Time::MAX).await?.context(
        "this device has no ChatGPT login; make one with `umbra codex connect --subscription`",
    )
}

/// Renews the login, if this device has one that expires within `margin`.
async fn renew(client: &Client, margin: Time) -> Result<Option<Hash>> {
    if !path(client).exists() {
        return Ok(None);
    }
    // Two commands must not both use the one token.
    let _lock = tokio::task::block_in_place(|| files::lock(&path(client).with_extension("lock")))?;
    let saved = read(client)?;
    let is_due = saved.expires < client.now().saturating_add(margin);
    let Some(secret) = &sealed_token(client).filter(|_| is_due) else { return Ok(None) };
    let url = std::env::var(TOKEN_URL_VARIABLE).unwrap_or(TOKEN_URL.into());
    let body = json!({"client_id": CLIENT_ID, "grant_type": "refresh_token", "refresh_token": saved.refresh_token});
    let request = http::Request::post(url).header(http::header::CONTENT_TYPE, "application/json");
    let answer = crate::web::send(request.body(body.to_string().into())?).await;
    let (head, body) = answer.context("cannot renew the ChatGPT login")?.into_parts();
    let body = Zeroizing::new(body);
    ensure!(
        head.status.is_success(),
        "cannot renew the ChatGPT login: OpenAI says {}; if that lasts, run `umbra codex connect --subscription`",
        head.status
    );
    ensure!(
        body.len() <= MAX_LOGIN,
        "cannot renew the ChatGPT login: OpenAI's answer is larger than 128 KiB"
    );
    let tokens: Tokens = serde_json::from_slice(&body)
        .ok()
        .context("cannot renew the ChatGPT login: OpenAI gave no token")?;
    // The old token is spent, so the new one is kept before anything else can fail.
    let next = tokens.refresh_token.clone().unwrap_or(saved.refresh_token);
    write(client, next.clone(), 0)?;
    let record =
        secret::renew(client, secret, &SecretValue::new(tokens.access_token.clone())?).await?;
    write(client, next, tokens.expires(client.now())).map(|()| Some(record))
}

/// The secret of this device's login, and when it lapses.
pub(crate) fn lapse(client: &Client) -> Option<(Secret, Time)> {
    sealed_token(client).zip(read(client).ok().map(|saved| saved.expires))
}

fn sealed_token(client: &Client) -> Option<Secret> {
    let is_ours = |it: &&Secret| {
        it.binding.name.as_str() == "codex"
            && it.binding.hosts.iter().any(|host| host.to_string() == "chatgpt.com")
    };
    secret::own_secrets(&client.team(), client.member().ok()?.id).find(is_ours).cloned()
}

fn read(client: &Client) -> Result<Saved> {
    let saved = Zeroizing::new(files::read(&path(client))?.unwrap_or_default());
    serde_json::from_slice(&saved).ok().context("the ChatGPT login is damaged; connect again")
}

fn path(client: &Client) -> PathBuf {
    client.folder().join("chatgpt-login.json")
}

fn write(client: &Client, refresh_token: String, expires: Time) -> Result<()> {
    let saved = Zeroizing::new(serde_json::to_vec(&Saved { version: 1, refresh_token, expires })?);
    Ok(files::write(&path(client), &saved)?)
}
