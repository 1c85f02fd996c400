//! `claude connect`, `codex connect` and `github connect`: from a credential to a working agent.

pub(super) mod chatgpt;
mod github;
mod outdated;
mod reach;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
pub(super) use github::Github;
use serde_json::json;
use umbra_ledger::act::{Attach, Binding, CreateProfile, Edit, EditProfile, SetAccess};
use umbra_ledger::{Act, Cvm, Hash, ProfileId};
use umbra_rules::{HostPattern, Item, Name, PLACEHOLDER, PathPattern, ProfileFile, SecretValue};

use super::profile::Template;
use super::secret;
use crate::change::{Change, State};
use crate::context::{Context, Session};
use crate::output;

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

/// One service, as a member is connected to it. Its profile and its secret share its name.
struct Service<'a> {
    name: &'static str,
    rules: ProfileFile,
    hosts: &'a [&'a str],
    /// The only paths that the credential goes to, unless it is empty.
    paths: HostPaths,
    header: &'a str,
    environment: Vec<(&'a str, String)>,
}

impl Claude {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self::Connect(target) = self;
        let mut session = context.session().await?;
        let cvm = target.cvm(&session)?;
        let value = SecretValue::new(
            secret::read("API key, or token from `claude setup-token`: ")?.trim().into(),
        )?;
        let (header, variable) = match value.expose().starts_with("sk-ant-oat") {
            true => ("authorization", "CLAUDE_CODE_OAUTH_TOKEN"),
            false => ("x-api-key", "ANTHROPIC_API_KEY"),
        };
        let host = "api.anthropic.com";
        let paths = reach::paths(&session.team(), "claude", host)?;
        reach::explain("claude", &paths);
        let service = Service {
            name: "claude",
            rules: Template::Claude.rules().await?,
            hosts: &[host],
            paths,
            header,
            environment: vec![(variable, PLACEHOLDER.into())],
        };
        service.connect(&mut session, (&target, cvm), &value, |_| false).await
    }
}

impl Codex {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self::Connect { target, subscription, refresh } = self;
        let mut session = context.session().await?;
        if refresh {
            let record = chatgpt::refresh(&session.device).await?;
            let change = session.send(Some(record)).await?;
            return session.report(change, "renew the ChatGPT login");
        }
        let cvm = target.cvm(&session)?;
        let given = if subscription { chatgpt::sign_in()? } else { secret::read("API key: ")? };
        let login = chatgpt::Login::read(&given)?;
        let (host, auth, value) = match &login {
            chatgpt::Login::Key(key) => {
                ("api.openai.com", json!({"OPENAI_API_KEY": PLACEHOLDER}), key)
            }
            chatgpt::Login::Subscription(tokens) => {
                ("chatgpt.com", tokens.placeholders(), &tokens.access_token)
            }
        };
        let paths = reach::paths(&session.team(), "codex", host)?;
        reach::explain("codex", &paths);
        let service = Service {
            name: "codex",
            rules: Template::Codex.rules().await?,
            hosts: &[host],
            paths,
            header: "authorization",
            environment: vec![("UMBRA_CODEX_AUTH", auth.to_string())],
        };
        let connected = service
            .connect(&mut session, (&target, cvm), &SecretValue::new(value.clone())?, |_| false)
            .await;
        login.keep(&session.device).and(connected)?;
        if !subscription && matches!(login, chatgpt::Login::Subscription(_)) {
            output::note(
                "This device now renews that login. Delete the file: a second user of it would sign both out.",
            );
        }
        Ok(())
    }
}

impl Target {
    /// The CVM to attach to, which a member who only uses `run` does not have.
    fn cvm(&self, session: &Session<'_>) -> Result<Option<Cvm>> {
        let has_none = self.cvm.is_none() && session.own_cvms()?.is_empty();
        (!has_none).then(|| session.dev_cvm(self.cvm.as_deref())).transpose()
    }
}

impl Service<'_> {
    /// Signs all that it takes at once, so that what needs an admin works as soon as they approve.
    /// A profile that exists gets those of the rules that it lacks and `extend` chooses.
    async fn connect(
        self,
        session: &mut Session<'_>,
        (target, cvm): (&Target, Option<Cvm>),
        value: &SecretValue,
        extend: impl Fn(&Item) -> bool,
    ) -> Result<()> {
        let name = self.name.parse::<Name>()?;
        let team = session.team();
        let me = session.device.member()?;
        ensure!(
            cvm.as_ref().is_none_or(|cvm| cvm.owner == me.id),
            "a sandbox uses its owner's credentials, so name one of your own"
        );
        let environment =
            self.environment.into_iter().map(|(name, value)| Ok((name.parse()?, value)));
        let binding = Binding {
            name: self.name.parse()?,
            profile: None,
            hosts: self.hosts.iter().map(|host| host.parse()).collect::<Result<_, _>>()?,
            headers: [self.header.parse()?].into(),
            ca: target.ca.as_deref().map(secret::read_ca).transpose()?,
            environment: environment.collect::<Result<BTreeMap<_, _>>>()?,
            paths: self.paths,
        };
        let mut records = vec![secret::sign(session, binding, value).await?];
        session.sign_updates(self.name)?;
        let existing = team.profile(&name);
        let missing = self.rules.items.into_iter().filter(|(key, item)| {
            existing.is_none_or(|it| extend(item) && !it.items().contains_key(key))
        });
        let edits: Vec<Edit> = missing.map(|(_, item)| Edit::put(item)).collect();
        let profile: ProfileId = match existing {
            Some(existing) if !edits.is_empty() => {
                records.push(session.sign_once(EditProfile { profile: existing.id, edits })?);
                existing.id
            }
            Some(existing) => existing.id,
            None => ProfileId::of(
                *records.push_mut(session.sign_once(CreateProfile { name: name.clone(), edits })?),
            ),
        };
        if !me.is_admin() && existing.is_none_or(|it| !it.is_open_to(&me)) {
            records.push(session.sign_once(SetAccess {
                profile,
                member: Some(me.id),
                allowed: true,
            })?);
        }
        if let Some(cvm) = cvm.as_ref().filter(|cvm| cvm.profiles.get(&profile) != Some(&true)) {
            records.push(session.sign_once(Attach {
                cvm: cvm.id,
                profiles: [profile].into(),
                attached: true,
            })?);
        }
        let mut change = session.send(records.first().copied()).await?;
        let open: Vec<Hash> = session
            .team()
            .proposals
            .iter()
            .map(|it| it.id)
            .filter(|id| records.contains(id))
            .collect();
        if let Some(first) = open.first() {
            change = Change { record: Some(*first), state: State::Proposed, spread: None };
        } else if change.state == State::Applied {
            // The very next command may be the agent.
            session.spread(None).await?;
        }
        let place = cvm.map_or(format!("for sandboxes with --profile {name}"), |cvm| {
            format!("in {}", cvm.name)
        });
        session.report(change, format_args!("connect {name} {place}"))?;
        open.iter().skip(1).for_each(|id| {
            output::note(format_args!("So does `umbra proposal approve {}`.", id.short()))
        });
        Ok(())
    }
}

impl Session<'_> {
    /// Signs `act`, unless the very same is an open proposal already.
    fn sign_once(&self, act: impl Into<Act>) -> Result<Hash> {
        let act = act.into();
        let team = self.team();
        let proposed = {
            let ledger = self.device.replica().ledger()?;
            team.proposals
                .iter()
                .map(|it| it.id)
                .find(|id| ledger.get(id).is_some_and(|it| *it.act() == act))
        };
        proposed.map_or_else(|| self.device.sign(|_| Ok(act)), Ok)
    }
}
