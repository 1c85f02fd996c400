//! `connect`, `claude connect`, `codex connect` and `github connect`: giving sandboxes a credential.

mod any;
mod api_paths;
pub(crate) mod chatgpt;
mod github;
mod known;
pub(crate) mod outdated;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub(crate) use any::Connect;
use anyhow::{Context as _, Result, ensure};
pub(crate) use github::Github;
use known::Known;
pub(crate) use known::providers;
use serde_json::json;
use umbra_client::catalog::Entry;
use umbra_client::policy::service::{self, Connected};
use umbra_client::{Client, State};
use umbra_ledger::act::{Binding, EditProfile};
use umbra_ledger::{Cvm, Team, Time, TokenSource};
use umbra_rules::{
    Certificates, GithubScope, HeaderName, HostPattern, Item, Key, Name, PLACEHOLDER, PathPattern,
    ProfileFile, SecretValue,
};

use super::profile::{Template, Update, resolves_privately};
use super::secret::{self, RenewalArgs};
use crate::context::Context;
use crate::input::fixed_name;
use crate::{change, output};

/// Paths, by the hosts that they are on.
type HostPaths = BTreeMap<HostPattern, BTreeSet<PathPattern>>;

#[derive(Debug, clap::Args)]
pub(crate) struct Target {
    /// The dev CVM to attach the profile to, if you have more than one
    #[arg(long)]
    cvm: Option<String>,
    /// Send the credential only to origins that this CA vouches for, in place of the public roots
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Claude {
    /// Give your sandboxes your API key, or the token from `claude setup-token`, without showing it
    Connect(Target),
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Codex {
    /// Give your sandboxes your API key or your ChatGPT login, without showing it
    ///
    /// A login is an auth.json on standard input, or is made by --subscription. Its refresh token
    /// stays on this device, which renews the login whenever `umbra codex` runs.
    Connect {
        #[command(flatten)]
        target: Target,
        /// Sign in to ChatGPT, with the codex program on this machine
        #[arg(long)]
        subscription: bool,
        /// Only renew the login that this device has
        #[arg(long, conflicts_with = "subscription")]
        refresh: bool,
    },
}

/// A service that sandboxes use. Its profile and its secret both have its name.
struct Service {
    name: Name,
    rules: ProfileFile,
    hosts: Vec<String>,
    /// The paths to which the credential is confined. If there are none, it may go to any.
    paths: HostPaths,
    github: Option<GithubScope>,
    headers: BTreeSet<HeaderName>,
    environment: Vec<(String, String)>,
    tokens: Option<TokenSource>,
    renewal: RenewalArgs,
    /// Whether a parameter has been given in the place of its default, which may change a rule.
    replaces_allows: bool,
    /// When the credential ends, if the service has said so.
    expires: Option<Time>,
}

impl Claude {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Self::Connect(target) = self;
        let client = &context.connect().await?;
        let known = known(context, "claude", &target)?;
        known.connect(client, target.cvm(client)?, None).await?.report(context, client)
    }
}

fn known<'a>(context: &Context, name: &str, target: &'a Target) -> Result<Known<'a>> {
    let entry = Entry::load(&context.config, &name.parse()?)?.context("the catalog lacks it")?;
    Ok(Known {
        entry,
        parameters: BTreeMap::new(),
        port: None,
        renewal: RenewalArgs::default(),
        target,
        yes: context.yes,
    })
}

impl Codex {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Self::Connect { target, subscription, refresh } = self;
        let client = &context.connect().await?;
        if refresh {
            let record = chatgpt::refresh(client).await?;
            let change = client.send(Some(record)).await?;
            return change::report(context, client, change, "renew the ChatGPT login");
        }
        let cvm = target.cvm(client)?;
        let given = if subscription { chatgpt::sign_in()? } else { secret::read("API key: ")? };
        let login = chatgpt::Login::read(&given)?;
        codex(client, &target, cvm, &login, RenewalArgs::default(), |_| false)
            .await?
            .report(context, client)?;
        if !subscription && matches!(login, chatgpt::Login::Subscription(_)) {
            output::note(
                "This device now renews that login. Delete the file: a second user of it would sign both out.",
            );
        }
        Ok(())
    }
}

async fn codex(
    client: &Client,
    target: &Target,
    cvm: Option<Cvm>,
    login: &chatgpt::Login,
    renewal: RenewalArgs,
    extends: fn(&Item) -> bool,
) -> Result<Outcome> {
    let (host, auth, value) = match login {
        chatgpt::Login::Key(key) => ("api.openai.com", json!({"OPENAI_API_KEY": PLACEHOLDER}), key),
        chatgpt::Login::Subscription(tokens) => {
            ("chatgpt.com", tokens.placeholders(), &tokens.access_token)
        }
    };
    let rules = Template::Codex.rules(client.config()).await?;
    let mut environment = vec![("UMBRA_CODEX_AUTH".into(), auth.to_string())];
    if let chatgpt::Login::Key(_) = login {
        environment.push(("OPENAI_API_KEY".into(), PLACEHOLDER.into()));
    }
    let service = Service {
        hosts: vec![host.into()],
        paths: api_paths::choose(&client.team(), "codex", &rules, &[host.parse()?].into())?,
        headers: ["authorization".parse()?].into(),
        environment,
        renewal,
        ..Service::new(fixed_name("codex"), rules)
    };
    let connected =
        service.connect(client, target, cvm, &SecretValue::new(value.clone())?, extends).await;
    // A new login is kept in any case, since it cannot be had again. A key ends the old one only once it is set.
    if connected.is_ok() || matches!(login, chatgpt::Login::Subscription(_)) {
        login.save(client)?;
    }
    connected
}

/// Does what `connect AGENT` does, for a task that is about to start. The credential is `given`, or asked for.
pub(crate) async fn agent(
    context: &Context,
    client: &Client,
    agent: &str,
    cvm: Option<Cvm>,
    given: Option<String>,
) -> Result<()> {
    let target = &Target { cvm: None, ca: None };
    let Outcome { connected: Connected { change, more_proposals }, .. } =
        known(context, agent, target)?.connect(client, cvm, given).await?;
    let proposals =
        change.record.filter(|_| change.state == State::Proposed).into_iter().chain(more_proposals);
    let commands =
        output::list(proposals.map(|id| format!("`umbra proposal approve {}`", id.short())));
    ensure!(commands.is_empty(), "{agent} can start once an admin has run {commands}");
    Ok(())
}

/// Whether a service's profile must list `host` under `private_hosts`. If so, the user is told.
fn needs_private_entry(team: &Team, host: &HostPattern) -> bool {
    let key = Key::PrivateHost(host.clone());
    let is_listed = team.profiles.values().any(|profile| profile.places.contains_key(&key));
    let is_private = matches!(host, HostPattern::Exact(_))
        && !is_listed
        && resolves_privately(&host.to_string());
    if is_private {
        output::note(format_args!(
            "The profile lists {host} under private_hosts, since its address is not public."
        ));
    }
    is_private
}

/// A credential replaces the earlier one of its name, and is never sent to that one's other hosts.
fn warn_of_lost_hosts(client: &Client, new: &Binding) -> Result<()> {
    let team = client.team();
    let earlier = umbra_client::secret::personal(&team, client.member()?.id, new.name.as_str());
    let lost = output::list(earlier.iter().flat_map(|it| it.hosts.difference(&new.hosts)));
    if !lost.is_empty() {
        output::warn(format_args!(
            "this replaces your {} credential, which no longer goes to {lost}",
            new.name
        ));
    }
    Ok(())
}

/// What connecting a service has done.
struct Outcome {
    connected: Connected,
    what: String,
}

impl Outcome {
    fn report(self, context: &Context, client: &Client) -> Result<()> {
        let Connected { change, more_proposals } = self.connected;
        change::report(context, client, change, self.what)?;
        for id in more_proposals {
            output::note(format_args!("So does `umbra proposal approve {}`.", id.short()));
        }
        Ok(())
    }
}

impl Target {
    fn ca(&self) -> Result<Option<Certificates>> {
        self.ca.as_deref().map(crate::input::ca).transpose()
    }

    /// The CVM to attach the profile to. A member who only uses `run` has none.
    fn cvm(&self, client: &Client) -> Result<Option<Cvm>> {
        let has_none = self.cvm.is_none() && client.own_cvms()?.is_empty();
        Ok((!has_none).then(|| client.dev_cvm(self.cvm.as_deref())).transpose()?)
    }
}

impl Service {
    /// A service whose credential may not go anywhere yet.
    fn new(name: Name, rules: ProfileFile) -> Self {
        Self {
            name,
            rules,
            hosts: Vec::new(),
            paths: HostPaths::new(),
            github: None,
            headers: BTreeSet::new(),
            environment: Vec::new(),
            tokens: None,
            renewal: RenewalArgs::default(),
            replaces_allows: false,
            expires: None,
        }
    }

    /// `extends` picks those of the service's rules that an existing profile gets if it lacks them.
    async fn connect(
        self,
        client: &Client,
        target: &Target,
        cvm: Option<Cvm>,
        value: &SecretValue,
        extends: fn(&Item) -> bool,
    ) -> Result<Outcome> {
        let name = self.name;
        let environment =
            self.environment.into_iter().map(|(name, value)| Ok((name.parse()?, value)));
        let binding = Binding {
            name: name.as_str().parse()?,
            profile: None,
            hosts: self.hosts.iter().map(|host| host.parse()).collect::<Result<_, _>>()?,
            headers: self.headers,
            ca: target.ca()?,
            environment: environment.collect::<Result<BTreeMap<_, _>>>()?,
            paths: self.paths,
            github: self.github,
            tokens: self.tokens,
        };
        warn_of_lost_hosts(client, &binding)?;
        let mut updates = Vec::new();
        for update in Update::all()?.iter().filter(|update| update.name == name.as_str()) {
            let team = client.team();
            let all = team
                .profiles
                .values()
                .map(|it| EditProfile { profile: it.id, edits: update.edits(&it.items()) });
            updates.extend(all.filter(|it| !it.edits.is_empty()));
        }
        let service = service::Service {
            name: name.clone(),
            binding: binding.clone(),
            items: self.rules.items,
            extends,
            replaces_allows: self.replaces_allows,
            updates,
        };
        let connected = service::connect(client, service, cvm.as_ref(), value).await?;
        self.renewal.remember(client, binding, value, self.expires)?;
        let scope = cvm.map_or(format!("for sandboxes with --profile {name}"), |cvm| {
            format!("in {}", cvm.name)
        });
        Ok(Outcome { connected, what: format!("connect {name} {scope}") })
    }
}
