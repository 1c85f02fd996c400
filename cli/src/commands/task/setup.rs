//! What a task needs before it can start: its agent's credential, and the package registries of its checkout.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use umbra_client::catalog::{Agent, Service};
use umbra_client::task::Place;
use umbra_client::{Client, State, cvm, policy};
use umbra_ledger::act::Attach;
use umbra_rules::{Name, Policy, ProfileFile, SecretSource, Variable};

use crate::commands::policy::connect;
use crate::commands::policy::profile::{Template, print_rules};
use crate::context::Context;
use crate::input::{self, fixed_name};
use crate::{checkout, output};

/// Each registry's profile and template, and the files that show that a checkout uses it.
const REGISTRIES: [(&str, Template, &str); 9] = [
    (
        "npm",
        Template::Npm,
        "package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bun.lock bun.lockb package.json",
    ),
    (
        "pip",
        Template::Pip,
        "uv.lock poetry.lock Pipfile.lock pdm.lock pylock.toml requirements.txt pyproject.toml",
    ),
    ("cargo", Template::Cargo, "Cargo.lock Cargo.toml"),
    ("go", Template::Go, "go.mod"),
    ("maven", Template::Maven, "pom.xml build.gradle build.gradle.kts"),
    ("rubygems", Template::Rubygems, "Gemfile"),
    ("conda", Template::Conda, "environment.yml environment.yaml pixi.toml"),
    (
        "docker",
        Template::Docker,
        "devcontainer.json .devcontainer.json compose.yaml compose.yml docker-compose.yaml docker-compose.yml",
    ),
    // Nearly every dev container installs packages.
    ("apt", Template::Apt, "devcontainer.json .devcontainer.json"),
];

/// A registry that the user has not been asked about for this checkout.
struct Registry {
    profile: Name,
    /// The rules of that profile, if the team does not have it yet.
    rules: Option<ProfileFile>,
}

/// Gives `place` the profiles for `agent`, and for the registries of `checkout`. It asks once for consent to
/// all that is new, and for the agent's credential if the member has none.
pub(super) async fn prepare(
    context: &Context,
    client: &Client,
    place: &mut Place,
    agent: Option<&Agent>,
    checkout: Option<&Path>,
) -> Result<()> {
    let team = client.team();
    let me = client.member()?;
    let current = match &*place {
        Place::Own { profiles, .. } => profiles.clone(),
        Place::Shared(cvm) => cvm::profiles_of(&team, cvm),
    };
    let policy = Policy::compose(&team.layers(|it| current.contains(&it.name).then_some(true)));
    let installer = agent.and_then(|it| it.registry.clone()).filter(|it| !current.contains(it));
    let providers =
        agent.map(|it| connect::providers(client.config(), it)).transpose()?.unwrap_or_default();
    let agent = agent
        .filter(|agent| !providers.is_empty() && !has_teams_credential(&policy, agent, &providers));
    let connected = || agent.map_or(Ok(Vec::new()), |agent| connected(client, agent, &providers));
    let unconnected = if connected()?.is_empty() { agent } else { None };
    let in_environment = unconnected.and_then(|agent| credential_in_environment(agent, &providers));
    let unconnected = unconnected.map(Agent::name);

    let mut defaults = client.defaults()?;
    let mut answers =
        checkout.map(|it| defaults.checkout(it).registries.clone()).unwrap_or_default();
    let can_ask = context.yes || std::io::stdin().is_terminal();
    let mut registries = Vec::new();
    let mut wanted = checkout.map(used_registries).unwrap_or_default();
    // The agent cannot start without its installer's registry, so an earlier refusal of that does not stand.
    if let Some(name) = &installer {
        let template = Template::from_str(name.as_str(), true).map_err(anyhow::Error::msg)?;
        answers.retain(|profile, has_agreed| profile != name || *has_agreed);
        wanted.retain(|(profile, _)| profile != name);
        wanted.push((name.clone(), template));
    }
    for (profile, template) in wanted {
        if current.contains(&profile) || answers.contains_key(&profile) {
            continue;
        } else if !can_ask && installer.as_ref() != Some(&profile) {
            output::note(format_args!(
                "This checkout uses {profile}. To allow its registry, give a new task --yes."
            ));
        } else if let Some(registry) =
            Registry::find(client, &current, profile.clone(), template).await
        {
            registries.push(registry);
        } else {
            answers.insert(profile, false);
        }
    }

    let mut consequences = Vec::from_iter(unconnected.map(|agent| match &in_environment {
        Some((variable, _)) => format!(
            "let {agent} reach its provider with the credential in {variable}, which it never sees"
        ),
        None => format!("let {agent} reach its provider with your credential, which it never sees"),
    }));
    if !registries.is_empty() {
        let names = output::list(registries.iter().map(|it| &it.profile));
        consequences.push(format!(
            "let this checkout's tasks download packages, by the rules above ({names})"
        ));
    }
    // Piping a credential in is consent to its use.
    let is_implied =
        consequences.is_empty() || (!can_ask && in_environment.is_none() && registries.is_empty());
    let consent = input::confirm(context.yes || is_implied, &consequences.join(", and "));
    let has_agreed = consent.is_ok();
    if unconnected.is_some() || registries.iter().any(|it| installer.as_ref() == Some(&it.profile))
    {
        consent?;
    }
    if let Some(agent) = unconnected {
        let dev = client.dev_cvm(None).ok().filter(|dev| dev.owner == me.id);
        connect::agent(context, client, agent, dev, in_environment.map(|(_, value)| value)).await?;
    }
    for Registry { profile, rules } in registries {
        if let Some(rules) = rules.filter(|_| has_agreed) {
            let change = policy::profile::create(client, &profile, rules).await?;
            if let Some(id) = change.record.filter(|_| change.state == State::Proposed) {
                output::warn(format_args!(
                    "the profile {profile} needs an admin's `umbra proposal approve {}`",
                    id.short()
                ));
            }
        }
        answers.insert(profile, has_agreed);
    }
    if let Some(checkout) = checkout.filter(|it| defaults.checkout(it).registries != answers) {
        let mut defaults = client.defaults()?;
        defaults.checkout(checkout).registries.clone_from(&answers);
        client.set_defaults(defaults)?;
    }

    let team = client.team();
    let mut added = connected()?;
    for (name, _) in answers.into_iter().filter(|(_, has_agreed)| *has_agreed) {
        match team.profile(&name).is_some_and(|it| it.is_open_to(&me)) {
            true => added.push(name),
            false => output::warn(format_args!(
                "the task starts without the profile {name}, which you may not attach yet"
            )),
        }
    }
    added.retain(|name| !current.contains(name));
    attach(client, place, added).await
}

/// Those of the `providers` for which the member has set a credential that `agent` can use.
fn connected(client: &Client, agent: &Agent, providers: &[Service]) -> Result<Vec<Name>> {
    let team = client.team();
    let own = umbra_client::secret::own_secrets(&team, client.member()?.id).map(|it| &it.binding);
    // A secret from `secret set` has no variables.
    let usable = Vec::from_iter(
        own.filter(|it| it.environment.is_empty() || agent.can_use(it.environment.keys())),
    );
    let is_set = |name: &&Name| usable.iter().any(|it| it.name.as_str() == name.as_str());
    Ok(providers.iter().map(Service::name).filter(is_set).cloned().collect())
}

/// A variable of this process with a credential for `agent`, and its value. An agent that has a service of
/// its own is connected to that one.
fn credential_in_environment(agent: &Agent, providers: &[Service]) -> Option<(Variable, String)> {
    let own = providers.iter().position(|it| it.name().as_str() == agent.name());
    let kinds =
        providers[..own.map_or(providers.len(), |at| at + 1)].iter().flat_map(|it| &it.credentials);
    kinds.filter(|kind| agent.can_use(kind.environment.keys())).find_map(|kind| {
        let variable = kind.variable.clone()?;
        let value = std::env::var(variable.as_str()).ok().filter(|it| !it.is_empty())?;
        Some((variable, value))
    })
}

/// Whether the profiles give `agent` a credential other than one that `connect` sets.
fn has_teams_credential(policy: &Policy, agent: &Agent, providers: &[Service]) -> bool {
    let hosts = Vec::from_iter(providers.iter().flat_map(Service::model_hosts));
    let is_own = |source: &SecretSource| matches!(source, SecretSource::UserSecret(name) if providers.iter().any(|it| it.name().as_str() == name.as_str()));
    hosts.iter().flat_map(|host| policy.injections_at(host)).any(|it| !is_own(&it.value_from))
        || policy
            .environment()
            .any(|(name, _)| agent.variables.iter().any(|it| it.as_str() == name))
}

fn used_registries(checkout: &Path) -> Vec<(Name, Template)> {
    let patterns = Vec::from_iter(REGISTRIES.iter().flat_map(|(.., files)| files.split(' ')));
    let found = checkout::files_named(checkout, &patterns);
    let used = REGISTRIES
        .iter()
        .filter(|(.., files)| files.split(' ').any(|name| found.iter().any(|it| it == name)));
    used.map(|(profile, template, _)| (fixed_name(profile), *template)).collect()
}

impl Registry {
    /// Prints the rules that it would add. Returns `None` if the `current` profiles have them all, or if
    /// this machine cannot tell where the registry is.
    async fn find(
        client: &Client,
        current: &[Name],
        profile: Name,
        template: Template,
    ) -> Option<Self> {
        let team = client.team();
        if let Some(existing) = team.profile(&profile) {
            existing
                .items()
                .values()
                .for_each(|item| output::note(output::sanitize(&format!("+ {item}"))));
            return Some(Self { profile, rules: None });
        }
        let rules = template
            .rules(client.config())
            .await
            .inspect_err(|error| output::warn(format_args!("{error:#}")))
            .ok()?;
        let profiles =
            Vec::from_iter(current.iter().filter_map(|name| Some(team.profile(name)?.items())));
        let is_covered =
            rules.items.keys().all(|key| profiles.iter().any(|items| items.contains_key(key)));
        (!is_covered).then(|| {
            print_rules(rules.items.values());
            Self { profile, rules: Some(rules) }
        })
    }
}

async fn attach(client: &Client, place: &mut Place, names: Vec<Name>) -> Result<()> {
    match place {
        Place::Own { profiles, .. } => profiles.extend(names),
        Place::Shared(_) if names.is_empty() => {}
        Place::Shared(cvm) => {
            let attached = cvm.profiles.keys().copied().collect();
            let profiles = cvm::attachable(&client.team(), &client.member()?, &names, &attached)?;
            policy::attach_now(client, Attach { cvm: cvm.id, profiles, attached: true }).await?;
        }
    }
    Ok(())
}
