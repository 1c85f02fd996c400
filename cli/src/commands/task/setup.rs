//! What a task needs before it can start: its agent's credential, and the package registries of its checkout.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::Result;
use umbra_client::task::Place;
use umbra_client::{Client, State, cvm, policy};
use umbra_ledger::act::Attach;
use umbra_rules::{Name, Policy, ProfileFile, SecretSource};

use crate::commands::policy::connect;
use crate::commands::policy::profile::Template;
use crate::context::Context;
use crate::input::{self, fixed_name};
use crate::{checkout, output};

/// Each registry's profile and template, and the files that show that a checkout uses it.
const REGISTRIES: [(&str, Template, &str); 3] = [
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
];

/// The variables from which an agent takes its credential.
fn variables(agent: &str) -> &'static [&'static str] {
    match agent {
        "claude" => &["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_AUTH_TOKEN"],
        _ => &["OPENAI_API_KEY", "UMBRA_CODEX_AUTH", "CODEX_API_KEY"],
    }
}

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
    agent: Option<&'static str>,
    checkout: Option<&Path>,
) -> Result<()> {
    let team = client.team();
    let me = client.member()?;
    let current = match &*place {
        Place::Own { profiles, .. } => profiles.clone(),
        Place::Shared(cvm) => cvm::profiles_of(&team, cvm),
    };
    let policy = Policy::compose(&team.layers(|it| current.contains(&it.name).then_some(true)));
    let agent = agent.filter(|agent| !has_teams_credential(&policy, agent));
    let is_connected = |agent: &&str| {
        umbra_client::secret::own_secrets(&team, me.id).any(|it| it.binding.name.as_str() == *agent)
    };
    let unconnected = agent.filter(|agent| !is_connected(agent));
    let in_environment = unconnected.and_then(|agent| {
        variables(agent)[..2]
            .iter()
            .find_map(|name| Some((*name, std::env::var(name).ok().filter(|it| !it.is_empty())?)))
    });

    let mut defaults = client.defaults()?;
    let mut answers =
        checkout.map(|it| defaults.checkout(it).registries.clone()).unwrap_or_default();
    let can_ask = context.yes || std::io::stdin().is_terminal();
    let mut registries = Vec::new();
    for (profile, template) in checkout.map(used_registries).unwrap_or_default() {
        if current.contains(&profile) || answers.contains_key(&profile) {
            continue;
        } else if !can_ask {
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
    let is_implied = consequences.is_empty() || (!can_ask && in_environment.is_none());
    let consent = input::confirm(context.yes || is_implied, &consequences.join(", and "));
    let has_agreed = consent.is_ok();
    if let Some(agent) = unconnected {
        consent?;
        let dev = client.dev_cvm(None).ok().filter(|dev| dev.owner == me.id);
        connect::agent(client, agent, dev, in_environment.map(|(_, value)| value)).await?;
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
    let mut added = Vec::from_iter(agent.map(fixed_name));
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

/// Whether the profiles give `agent` a credential other than the one that `AGENT connect` sets.
fn has_teams_credential(policy: &Policy, agent: &str) -> bool {
    let hosts: &[&str] =
        if agent == "claude" { &["api.anthropic.com"] } else { &["api.openai.com", "chatgpt.com"] };
    let hosts = Vec::from_iter(hosts.iter().flat_map(|host| host.parse()));
    let is_own = |source: &SecretSource| matches!(source, SecretSource::UserSecret(name) if name.as_str() == agent);
    hosts.iter().flat_map(|host| policy.injections_at(host)).any(|it| !is_own(&it.value_from))
        || policy.environment().any(|(name, _)| variables(agent).contains(&name))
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
        (!is_covered).then_some(Self { profile, rules: Some(rules) })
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
