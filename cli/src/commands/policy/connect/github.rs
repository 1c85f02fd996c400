//! `github connect`: git, gh and the commit identity.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;
use umbra_ledger::act::Binding;
use umbra_ledger::{MemberId, Team};
use umbra_rules::{Item, PLACEHOLDER, PathPattern, ProfileFile, Rule, SecretValue};

use super::{HostPaths, Service, Target};
use crate::commands::policy::profile::github;
use crate::commands::policy::secret;
use crate::context::Context;
use crate::output;

/// The name of the profile and of the secret.
const NAME: &str = "github";
/// Marks a token that was left unconfined on purpose, to tell it from one that an earlier version sealed.
const UNCONFINED: &str = "UMBRA_GITHUB_UNCONFINED";
const HOSTS: [&str; 2] = ["github.com", "api.github.com"];

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Github {
    /// Let your sandboxes clone, push and use gh with your token, without showing it
    Connect {
        /// Send the token only to this repository, and to those of earlier --repo flags [default: the earlier ones, or else wherever the profile allows]
        #[arg(long = "repo", value_name = "OWNER/REPO", value_parser = github::repository)]
        repositories: Vec<String>,
        /// The name on commits [default: this machine's git has it]
        #[arg(long, value_name = "NAME")]
        git_name: Option<String>,
        /// The address on commits [default: this machine's git has it]
        #[arg(long, value_name = "ADDRESS")]
        git_email: Option<String>,
        #[command(flatten)]
        target: Target,
    },
}

impl Github {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Self::Connect { repositories, git_name, git_email, target } = self;
        let client = &context.connect().await?;
        let cvm = target.cvm(client)?;
        let me = client.member()?.name;
        let value = SecretValue::new(secret::read("GitHub token: ")?.trim().into())?;
        let email = git_email.or_else(|| configured("user.email")).unwrap_or_else(|| {
            output::warn("git has no user.email here, so commits get a made-up one; give yours with --git-email");
            format!("{me}@umbra.invalid")
        });
        let mut environment = vec![
            ("GH_TOKEN", PLACEHOLDER.into()),
            (
                "UMBRA_GIT_NAME",
                git_name.or_else(|| configured("user.name")).unwrap_or(me.to_string()),
            ),
            ("UMBRA_GIT_EMAIL", email),
            ("UMBRA_GIT_SSH_REMOTE", "git@github.com:".into()),
        ];
        let rules = rules(&repositories)?;
        let team = client.team();
        let profile = profile_items(&team);
        let earlier = token(&team, client.member()?.id);
        let paths = match repositories.is_empty() {
            true => paths_by_default(&profile, earlier),
            false => {
                with_earlier(confining_paths(rules.items.values()).unwrap_or_default(), earlier)
            }
        };
        if paths.is_empty() && names_repositories(&profile) {
            environment.push((UNCONFINED, "1".into()));
        }
        explain(&paths);
        let service = Service {
            name: NAME,
            rules,
            hosts: &HOSTS,
            paths,
            header: "authorization",
            environment,
        };
        // Without --repo, an existing profile gets no new allows, so that it stays as narrow as it is.
        let extends = match repositories.is_empty() {
            true => |item: &Item| matches!(item, Item::Injection(_)),
            false => |_: &Item| true,
        };
        service.connect(context, client, &target, cvm, &value, extends).await
    }
}

fn profile_items(team: &Team) -> Vec<Item> {
    let profile = team.profiles.values().find(|profile| profile.name.as_str() == NAME);
    profile.into_iter().flat_map(|profile| profile.items().into_values()).collect()
}

fn token(team: &Team, owner: MemberId) -> Option<&Binding> {
    let own = umbra_client::secret::own_secrets(team, owner);
    own.map(|it| &it.binding).find(|it| it.name.as_str() == NAME && it.profile.is_none())
}

/// The allows that name one of the token's hosts.
fn allows<'a>(items: impl IntoIterator<Item = &'a Item>) -> impl Iterator<Item = &'a Rule> {
    items.into_iter().filter_map(|item| match item {
        Item::Allow(rule) if HOSTS.contains(&rule.host.to_string().as_str()) => Some(rule),
        _ => None,
    })
}

/// The paths that `items` allow on the token's hosts, unless they allow more than listed paths.
fn confining_paths<'a>(items: impl IntoIterator<Item = &'a Item>) -> Option<HostPaths> {
    let mut paths = HostPaths::new();
    for rule in allows(items) {
        if rule.path_patterns().next().is_none() || !rule.path_prefixes.is_empty() {
            return None;
        }
        paths.entry(rule.host.clone()).or_default().extend(rule.path_patterns().cloned());
    }
    Some(paths)
}

/// The repositories among some paths of the API.
fn repositories<'a>(paths: impl IntoIterator<Item = &'a PathPattern>) -> BTreeSet<String> {
    let names = paths.into_iter().filter_map(|path| path.as_str().strip_prefix("/repos/"));
    names.filter_map(|name| github::repository(&name.to_lowercase()).ok()).collect()
}

fn names_repositories(profile: &[Item]) -> bool {
    !repositories(allows(profile).flat_map(|rule| &rule.paths)).is_empty()
}

/// Without `--repo`, the token goes as far as the earlier one did, or else as the profile does now.
fn paths_by_default(profile: &[Item], earlier: Option<&Binding>) -> HostPaths {
    match earlier {
        Some(earlier) if !earlier.paths.is_empty() => earlier.paths.clone(),
        _ if names_repositories(profile) => confining_paths(profile).unwrap_or_default(),
        _ => HostPaths::new(),
    }
}

/// Whether the profile names repositories, and the member's token was sealed with no regard to that.
pub(super) fn is_token_outdated(team: &Team, owner: MemberId) -> bool {
    let is_marked = |token: &Binding| token.environment.keys().any(|it| it.as_str() == UNCONFINED);
    token(team, owner).is_some_and(|token| token.paths.is_empty() && !is_marked(token))
        && names_repositories(&profile_items(team))
}

/// Adds the repositories to which the member's earlier token was confined.
fn with_earlier(mut paths: HostPaths, earlier: Option<&Binding>) -> HostPaths {
    for (host, earlier) in earlier.into_iter().flat_map(|it| &it.paths) {
        paths.entry(host.clone()).or_default().extend(earlier.iter().cloned());
    }
    paths
}

/// Says where the token will go.
fn explain(paths: &HostPaths) {
    let named = repositories(paths.values().flatten());
    if named.is_empty() {
        return output::note(
            "The token goes wherever on GitHub a profile allows. --repo confines it.",
        );
    }
    output::note(format_args!(
        "The token goes only to {}. `gh api` gets it for /repos/OWNER/REPO, but GraphQL and the later pages of --paginate do not; ask for those with ?page=N.",
        output::list(&named)
    ));
}

fn rules(repositories: &[String]) -> Result<ProfileFile> {
    let allowed = github::rules(repositories);
    let injection = |id, host, template, encoding: Option<&str>| json!({"id": id, "match": {"host": host}, "header": "authorization", "value_template": template, "encoding": encoding, "value_from": {"user_secret": "github"}});
    let injections = [
        injection("github-git", "github.com", "x-access-token:${secret}", Some("basic")),
        injection("github-api", "api.github.com", "Bearer ${secret}", None),
    ];
    let file = json!({"allowed_destinations": allowed, "secret_injections": injections});
    Ok(ProfileFile::parse(file.to_string().as_bytes())?)
}

fn configured(key: &str) -> Option<String> {
    let value =
        std::process::Command::new("git").args(["config", "--get", key]).output().ok()?.stdout;
    Some(String::from_utf8(value).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
