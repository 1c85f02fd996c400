//! `auth`: single sign-on, with no server of the team's own.

mod browser;
mod flow;
pub(crate) mod issuer;
pub(crate) mod keys;

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_client::{Client, ErrorKind, team};
use umbra_ledger::{Hash, IdToken, LoginError, TeamLink, Time};
use umbra_mesh::Multiaddr;

use self::flow::Flow;
use crate::commands::monitor::status;
use crate::context::Context;
use crate::output::{self, Sheet, clock};
use crate::{exit, input};

/// How long before a login expires the user is warned.
const SOON: Time = 2 * 86_400_000;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    Login(Login),
    /// Show this device's login and when it expires. Exits 2 if it has expired
    Status,
    /// Put the issuer's present keys in the charter now. Admins' devices also do that as they sync
    UpdateKeys,
}

/// Join a team, or renew this device's login, through the team's OpenID provider
#[derive(Debug, clap::Args)]
pub(crate) struct Login {
    /// The link from `umbra team show` [default: the current team's]
    #[arg(value_name = "TEAM-LINK")]
    link: Vec<String>,
    /// Try this node too, as a multiaddr
    #[arg(long = "peer", value_name = "ADDRESS")]
    peers: Vec<Multiaddr>,
    /// For a provider that wants one even from a program on a laptop, as Google does
    #[arg(long, value_name = "SECRET", env = "UMBRA_OIDC_CLIENT_SECRET", hide_env_values = true)]
    client_secret: Option<String>,
    #[command(flatten)]
    browser: browser::Browser,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Login(login) => login.run(context).await,
            Self::Status => show(context, &context.open().await?),
            Self::UpdateKeys => keys::update(context).await,
        }
    }
}

impl Login {
    async fn run(self, context: &Context) -> Result<()> {
        if context.config.offline || context.config.token.is_some() {
            return Err(exit::with(
                exit::USAGE,
                "a login takes a person, an issuer and a node; leave out --offline and UMBRA_TOKEN",
            ));
        }
        let link: TeamLink = match self.link.concat() {
            text if text.is_empty() => {
                let client =
                    context.open().await.context("give the link from `umbra team show`")?;
                team::link(&client).ok_or(LoginError::Off)?
            }
            text => text.parse()?,
        };
        let salt = Hash(umbra_ledger::random());
        let nonce = context.config.home.nonce(&link.team, &salt)?;
        let flow = Flow::new(&link, nonce, &self.browser).await?;
        let enter = |text| {
            team::log_in(
                &context.config,
                &link,
                IdToken { text, salt },
                input::device_name(),
                &self.peers,
            )
        };
        let (token, access) = flow.by_code(self.client_secret.clone()).await?;
        let entered = match enter(token.clone()).await {
            Err(refusal)
                if refusal.kind() == ErrorKind::Refused
                    && flow.has_fuller_token(&token, &access).await =>
            {
                output::note(
                    "The issuer has left claims out of its ID token, so it is asked for a full one.",
                );
                let advice = format!(
                    "cannot log in: {refusal}. Asked for a full ID token, which needs the implicit grant"
                );
                enter(flow.by_id_token().await.context(advice)?).await
            }
            entered => entered,
        };
        let client = &entered.context("cannot log in")?;
        output::note(format_args!("Attestation is {}", status::attestation(&client.team())));
        show(context, client)
    }
}

fn show(context: &Context, client: &Client) -> Result<()> {
    let team = client.team();
    let me = client.member()?;
    let login = team.login_of(&client.public_key());
    let has_expired = login.is_some_and(|login| login.expires <= client.now());
    let mut sheet = Sheet::default();
    sheet.line("Team", &team.name);
    sheet.line("You", format_args!("{}, {}", me.name, output::list(me.role)));
    sheet.line(
        "Login",
        match login {
            Some(login) => format!("as {}, until {}", login.account, clock(login.expires)),
            None => "none needed: this device's key does not expire".into(),
        },
    );
    let value = json!({
        "team": team.name, "member": me.name, "role": me.role, "account": login.map(|it| &it.account),
        "expires": login.map(|it| output::timestamp(it.expires)), "expired": has_expired,
    });
    context.result(value, sheet);
    match has_expired {
        true => Err(exit::with(
            exit::REFUSED,
            "the login has expired; renew it with `umbra auth login`",
        )),
        false => Ok(()),
    }
}

pub(crate) fn expiry_warning(client: &Client) -> Option<String> {
    let team = client.team();
    let expires = team.login_of(&client.public_key())?.expires;
    let soon = SOON.min(team.sign_on.lifetime.saturating_mul(1000) / 4);
    (expires < client.now() + soon).then(|| {
        format!(
            "this device's login lasts until {}; renew it with `umbra auth login`",
            clock(expires)
        )
    })
}
