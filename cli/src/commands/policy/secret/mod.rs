//! `secret`: credentials that are sealed on this device, and that no command reads back.

mod oauth;
mod renewal;

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use umbra_client::Client;
use umbra_ledger::Secret;
use umbra_ledger::act::{Binding, RemoveSecret, Role};
use umbra_rules::{HeaderName, HostPattern, Id, Name, PathPattern, SecretValue};
use zeroize::Zeroizing;

pub(crate) use self::oauth::OauthArgs;
pub(crate) use self::renewal::{RenewalArgs, interval, keep_fresh, lapses};
use super::reseal;
use crate::context::Context;
use crate::output::{self, list};
use crate::{change, exit, input, lookup};

const MAX_INPUT: usize = 128 << 10;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    Set(Box<Set>),
    /// List your secrets and the shared ones, without their values
    List,
    /// Consent to your secrets going to the team's current gateways, with their images and where they run
    ///
    /// A gateway that holds a secret passes it on, so do this before the last old one is terminated.
    Reseal {
        /// Accept only this image
        #[arg(long = "image", value_name = "ID")]
        images: Vec<Name>,
    },
    /// Remove a secret
    Remove {
        /// Its name
        name: Id,
        /// The profile that shares it
        #[arg(long)]
        profile: Option<Name>,
    },
    #[command(hide = true)]
    Renew,
}

/// Set a secret from standard input, sealed to the team's gateways
///
/// A profile's injection says which requests get it. It goes only to the hosts and paths, and
/// into the headers, that are named here, whatever a profile says.
#[derive(Debug, clap::Args)]
pub(crate) struct Set {
    /// The name by which injections refer to it
    name: Id,
    /// A host that may receive it
    #[arg(long = "host", value_name = "HOST", required = true)]
    hosts: Vec<HostPattern>,
    /// Only this path of those hosts, and all below it. Other requests go without the secret
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<PathPattern>,
    /// A header that may carry it
    #[arg(long = "header", value_name = "HEADER", default_value = "authorization")]
    headers: Vec<HeaderName>,
    /// Share it through this profile, in place of keeping it personal
    #[arg(long)]
    profile: Option<Name>,
    /// Send it only to origins that this CA vouches for, in place of the public roots
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    #[command(flatten)]
    renewal: RenewalArgs,
    #[command(flatten)]
    oauth: OauthArgs,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let is_in_background = matches!(self, Self::Renew);
        let client =
            &if is_in_background { context.open().await } else { context.connect().await }?;
        let team = client.team();
        match self {
            Self::Renew => renewal::run_in_background(context, client).await,
            Self::Set(set) => set.run(context, client).await,
            Self::List => show(context, client),
            Self::Reseal { images } => reseal::run(context, client, &images).await,
            Self::Remove { name, profile } => {
                let profile = profile
                    .map(|name| lookup::profile(&team, &name).map(|it| it.id))
                    .transpose()?;
                let me = client.member()?.id;
                let own = || {
                    team.secrets.iter().filter(|it| {
                        it.binding.profile == profile && (profile.is_some() || it.setter == me)
                    })
                };
                if !own().any(|secret| secret.binding.name == name) {
                    return Err(lookup::unknown(
                        "secret",
                        name.as_str(),
                        own().map(|it| &it.binding.name),
                        "secret list",
                    ));
                }
                change::submit(
                    context,
                    client,
                    RemoveSecret { name: name.clone(), profile },
                    format_args!("remove secret {name}"),
                )
                .await
            }
        }
    }
}

impl Set {
    async fn run(self, context: &Context, client: &Client) -> Result<()> {
        check_hosts(&self.hosts)?;
        let team = client.team();
        let paths = BTreeSet::from_iter(self.paths);
        let confined = self.hosts.iter().filter(|_| !paths.is_empty());
        let binding = Binding {
            github: None,
            tokens: self.oauth.source(),
            paths: confined.map(|host| (host.clone(), paths.clone())).collect(),
            name: self.name,
            profile: self
                .profile
                .map(|name| lookup::profile(&team, &name).map(|it| it.id))
                .transpose()?,
            hosts: self.hosts.into_iter().collect(),
            headers: self.headers.into_iter().collect(),
            ca: self.ca.as_deref().map(input::ca).transpose()?,
            environment: Default::default(),
        };
        let what = format!("set secret {} for {}", binding.name, list(binding.destinations()));
        let value = SecretValue::new(self.renewal.read("Value: ").await?.to_string())?;
        let change = umbra_client::secret::set(client, binding.clone(), &value).await?;
        self.renewal.remember(client, binding, &value, None)?;
        change::report(context, client, change, what)
    }
}

pub(super) fn check_hosts(hosts: &[HostPattern]) -> Result<()> {
    if hosts.contains(&HostPattern::Any) {
        return Err(exit::with(
            exit::USAGE,
            "a secret for '*' could be sent to anyone; name its hosts",
        ));
    }
    Ok(())
}

/// Reads standard input, without its final newline. On a terminal it prompts, and hides what is typed.
pub(super) fn read(prompt: &str) -> Result<Zeroizing<String>> {
    let text = match std::io::stdin().is_terminal() {
        true => rpassword::prompt_password(prompt)?.into(),
        false => input::text(Path::new("-"), MAX_INPUT)?,
    };
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned().into())
}

fn show(context: &Context, client: &Client) -> Result<()> {
    let team = client.team();
    let me = client.member()?;
    let visible = |it: &&Secret| {
        it.setter == me.id || it.binding.profile.is_some() || me.role != Some(Role::Developer)
    };
    let mut secrets: Vec<&Secret> = team.secrets.iter().filter(visible).collect();
    secrets.sort_by_key(|secret| &secret.binding.name);
    let lapses = lapses(client);
    let entries = secrets.into_iter().map(|secret| {
        let Binding { name, profile, hosts, paths, github, tokens, headers, ca, .. } =
            &secret.binding;
        let lapse =
            lapses.iter().find(|(it, _)| it.record == secret.record).map(|(_, lapse)| lapse);
        let profile = profile.and_then(|id| team.profiles.get(&id)).map(|profile| &profile.name);
        let owner = team.name_of(&secret.setter);
        let value = json!({
            "name": name,
            "owner": owner,
            "profile": profile,
            "hosts": hosts,
            "paths": paths,
            "github": github,
            "tokens": tokens,
            "lapses": lapse.map(|it| output::timestamp(it.time)),
            "headers": headers,
            "ca": ca.as_ref().map(|ca| ca.fingerprint()),
            "time": output::timestamp(secret.time),
            "missing_on": reseal::lacking(&team, secret),
        });
        let state = reseal::advice(&team, secret).or(lapse.map(|it| it.text.clone()));
        let state =
            state.unwrap_or(if tokens.is_some() { "sealed, for tokens" } else { "sealed" }.into());
        let scope = profile.map_or(owner, |profile| format!("profile {profile}"));
        (
            value,
            [name.to_string(), scope, list(secret.binding.destinations()), list(headers), state],
        )
    });
    context.list(["NAME", "FOR", "HOSTS", "HEADERS", "STATE"], entries, "There are no secrets.");
    Ok(())
}
