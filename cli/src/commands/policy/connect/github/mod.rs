//! `github connect`: git, gh and the commit identity.

mod api;
mod app;
mod rules;
mod unrestricted;
mod workflows;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use umbra_client::Client;
use umbra_client::secret::personal;
use umbra_ledger::act::Binding;
use umbra_ledger::{MemberId, Team};
use umbra_rules::{
    BranchPattern, GithubScope, Grant, Host, Item, Name, PLACEHOLDER, Repository, SecretValue,
};

use self::api::Api;
use super::{Service, Target};
use crate::commands::policy::profile::github::{GITHUB, Remote};
use crate::commands::policy::secret;
use crate::context::Context;
use crate::{checkout, exit, output};

const DEFAULT_BRANCHES: &str = "umbra/{member}/*";
/// Marks a token that was left unrestricted on purpose, to tell it from one that version 1 sealed.
const UNRESTRICTED: &str = "UMBRA_GITHUB_UNCONFINED";

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Github {
    /// Let your sandboxes clone, push their own branches and open pull requests, without seeing your token
    ///
    /// They cannot change any other ref or setting. These limits are sealed with the token, so no
    /// edit of a profile widens them.
    Connect(Connect),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Connect {
    /// Use the token for this repository, besides those of earlier --repo flags [default: this checkout's remote]
    #[arg(long = "repo", value_name = "OWNER/REPO")]
    repositories: Vec<Remote>,
    /// Use it for every repository that it can reach, with the same limits on what it does there
    #[arg(long, conflicts_with = "repositories")]
    all_repos: bool,
    /// Allow pushes to these branches, where * is any text [default: as before, or else umbra/{member}/*]
    #[arg(long = "push", value_name = "PATTERN")]
    branches: Vec<BranchPattern>,
    /// Allow only reading
    #[arg(long, conflicts_with_all = ["branches", "hold_pushes", "no_hold_pushes"])]
    read_only: bool,
    /// Hold each push until you approve it [default: if a push could get the CI's secrets or write access]
    #[arg(long, conflicts_with = "no_hold_pushes")]
    hold_pushes: bool,
    /// Never hold a push, whatever the CI would give it
    #[arg(long)]
    no_hold_pushes: bool,
    /// Allow all that the token can do: in each --repo, or else wherever the profile allows
    #[arg(long, conflicts_with_all = ["all_repos", "branches", "read_only", "hold_pushes", "no_hold_pushes"])]
    unrestricted: bool,
    /// Standard input has the private key of the GitHub App with this id. Gateways get hourly tokens with it
    #[arg(long, value_name = "ID", conflicts_with_all = ["all_repos", "unrestricted"])]
    app: Option<String>,
    /// A GitHub Enterprise server [default: github.com]
    #[arg(long, value_name = "HOST", value_parser = server)]
    host: Option<Host>,
    /// The name on commits [default: this machine's git has it]
    #[arg(long, value_name = "NAME")]
    git_name: Option<String>,
    /// The address on commits [default: this machine's git has it]
    #[arg(long, value_name = "ADDRESS")]
    git_email: Option<String>,
    #[command(flatten)]
    target: Target,
}

fn server(text: &str) -> Result<Host, umbra_rules::Invalid> {
    text.trim().trim_start_matches("https://").trim_end_matches('/').parse()
}

impl Github {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Self::Connect(command) = self;
        let host = command.host.clone().map_or_else(|| GITHUB.parse(), Ok)?;
        let name = service_name(&host)?;
        let mut named = command.named_repositories(&host)?;
        let client = &context.connect().await?;
        let cvm = command.target.cvm(client)?;
        let value = match command.app {
            Some(_) => app::read_key()?,
            None => SecretValue::new(secret::read("GitHub token: ")?.trim().into())?,
        };
        let team = client.team();
        let earlier = personal(&team, client.member()?.id, name.as_str());
        let mut environment = command.environment(client, &host)?;
        let mut scope = GithubScope { host, repositories: BTreeMap::new() };

        let service = if command.unrestricted {
            environment.push((UNRESTRICTED, "1".into()));
            unrestricted::service(&team, name, &scope, &named, earlier)?
        } else {
            let is_kept = |it: &Repository| command.all_repos == (*it == Repository::all());
            let is_replacing = earlier.is_some();
            let earlier = earlier.and_then(|it| it.github.clone()).into_iter();
            scope
                .repositories
                .extend(earlier.flat_map(|it| it.repositories).filter(|it| is_kept(&it.0)));
            let ca = command.target.ca()?;
            let (tokens, token) = match &command.app {
                Some(id) => {
                    let earlier = scope.repositories.keys().map(Repository::to_string);
                    let all = earlier.chain(named.iter().map(|it| it.to_lowercase())).collect();
                    let is_read_only = command.read_only
                        && scope.repositories.values().all(|it| it.push_branches.is_empty());
                    let app = app::App { id, key: &value, ca: ca.clone() };
                    let (source, token) = app.install(client, &scope, all, is_read_only).await?;
                    (Some(source), token)
                }
                None => (None, value.clone()),
            };
            let api = Api::new(client, &scope, &token, ca)?;
            let is_named = |repository: &Repository| {
                named.iter().any(|it| it.eq_ignore_ascii_case(repository.as_str()))
            };
            for (repository, grant) in scope.repositories.iter_mut().filter(|it| !is_named(it.0)) {
                check_again(&api, repository, grant).await;
            }
            for repository in std::mem::take(&mut named) {
                let earlier = scope.repositories.get(&repository.parse()?);
                let (grant, spelling) =
                    command.grant(client, &api, &repository, earlier, is_replacing).await?;
                scope.repositories.insert(repository.parse()?, grant);
                named.extend([repository].into_iter().chain(spelling));
            }
            for (repository, grant) in &scope.repositories {
                let repository =
                    if command.all_repos { "every repository" } else { repository.as_str() };
                output::note(format_args!("The token is for {repository}: {grant}."));
            }
            let expires = api.expires.get().filter(|_| tokens.is_none());
            Service {
                tokens,
                expires,
                ..rules::service(&team, client.member()?.id, name, scope, &named)?
            }
        };
        // An unrestricted token with no --repo leaves an existing profile as narrow as it is.
        let extends = match command.unrestricted && named.is_empty() {
            true => |item: &Item| matches!(item, Item::Injection(_)),
            false => |_: &Item| true,
        };
        let environment = environment.into_iter().map(|(name, value)| (name.into(), value));
        Service { environment: environment.collect(), ..service }
            .connect(client, &command.target, cvm, &value, extends)
            .await?
            .report(context, client)
    }
}

/// The new token also replaces the one for `repository`, and may be able to do more there.
async fn check_again(api: &Api<'_>, repository: &Repository, grant: &mut Grant) {
    if !grant.holds_pushes
        && !grant.push_branches.is_empty()
        && !api.repository(repository.as_str()).await.is_ok_and(|it| !it.can_change_workflows)
    {
        grant.holds_pushes = true;
        output::warn(format_args!(
            "the new token may be able to change the workflows of {repository}, so each push there is now held; `--repo {repository} --no-hold-pushes` turns that off"
        ));
    }
}

impl Connect {
    /// Each `OWNER/REPO` as the user has spelt it, or `*`.
    fn named_repositories(&self, host: &Host) -> Result<Vec<String>> {
        let is_here = |remote: &Remote| remote.host.as_ref().is_none_or(|it| it == host);
        let usage = |message: String| Err(exit::with(exit::USAGE, message));
        if let Some(Remote { host: Some(other), .. }) =
            self.repositories.iter().find(|it| !is_here(it))
        {
            return usage(format!(
                "that repository is at {other}; if that is a GitHub Enterprise server, give --host {other}"
            ));
        } else if self.all_repos {
            return Ok(vec![Repository::all().to_string()]);
        } else if self.unrestricted || !self.repositories.is_empty() {
            return Ok(self.repositories.iter().map(|it| it.repository.clone()).collect());
        }
        match checkout::remote().and_then(|url| url.parse::<Remote>().ok()) {
            Some(remote) if remote.host.as_ref() == Some(host) => Ok(vec![remote.repository]),
            _ => usage(format!(
                "this folder is not a checkout of a repository at {host}; give --repo OWNER/REPO, or --all-repos"
            )),
        }
    }

    fn environment(&self, client: &Client, host: &Host) -> Result<Vec<(&'static str, String)>> {
        let me = client.member()?.name;
        let name = self.git_name.clone().or_else(|| checkout::setting("user.name"));
        let email = self.git_email.clone().or_else(|| checkout::setting("user.email")).unwrap_or_else(|| {
            output::warn("git has no user.email here, so commits get a made-up one; give yours with --git-email");
            format!("{me}@umbra.invalid")
        });
        let mut environment = vec![
            ("GH_TOKEN", PLACEHOLDER.into()),
            ("UMBRA_GIT_NAME", name.unwrap_or(me.to_string())),
            ("UMBRA_GIT_EMAIL", email),
        ];
        if host.name() == Some(GITHUB) {
            environment.push(("UMBRA_GIT_SSH_REMOTE", format!("git@{host}:")));
        } else {
            environment.extend([
                ("UMBRA_GIT_ENTERPRISE_REMOTE", format!("git@{host}:")),
                ("GH_HOST", host.to_string()),
                ("GH_ENTERPRISE_TOKEN", PLACEHOLDER.into()),
            ]);
        }
        Ok(environment)
    }

    /// What the token may do in `repository`, and GitHub's own spelling of its name. Limits that no flag
    /// changes stay as in the `earlier` grant.
    async fn grant(
        &self,
        client: &Client,
        api: &Api<'_>,
        repository: &str,
        earlier: Option<&Grant>,
        is_replacing: bool,
    ) -> Result<(Grant, Option<String>)> {
        let push_branches = match &self.branches[..] {
            _ if self.read_only => BTreeSet::new(),
            [] if let Some(earlier) = earlier => earlier.push_branches.clone(),
            [] => [DEFAULT_BRANCHES.parse()?].into(),
            given => given.iter().cloned().collect(),
        };
        let is_read_only = push_branches.is_empty();
        let was_held = earlier.is_some_and(|it| it.holds_pushes) && !self.no_hold_pushes;
        let mut grant =
            Grant { id: None, push_branches, holds_pushes: self.hold_pushes || was_held };
        let mut spelling = None;
        let member = client.member()?.name;
        let branches =
            Vec::from_iter(grant.push_branches.iter().map(|it| it.for_member(Some(&member))));
        let examine = async {
            if self.all_repos {
                return Ok(vec!["the workflows of all repositories cannot be checked".into()]);
            }
            let found = api.repository(repository).await?;
            grant.id = Some(found.id);
            spelling =
                Some(found.full_name.clone()).filter(|it| it.eq_ignore_ascii_case(repository));
            if grant.push_branches.iter().any(|it| it.matches(&found.default_branch, Some(&member)))
            {
                output::warn(format_args!(
                    "--push lets an agent change {} itself",
                    found.default_branch
                ));
            }
            if is_read_only {
                Ok(Vec::new())
            } else {
                api.ci_risks(repository, &found, &branches).await
            }
        };
        let risks = match examine.await {
            Err(why) if is_replacing && why.is::<api::Unauthorized>() => {
                return Err(why.context("the earlier token stays"));
            }
            Err(why) => {
                output::warn(format_args!("cannot read {repository}: {why:#}"));
                vec!["its workflows could not be read".into()]
            }
            Ok(risks) => risks,
        };
        if !risks.is_empty() && !is_read_only {
            output::warn("a pushed branch runs the repository's CI, outside any gateway:");
            risks
                .iter()
                .for_each(|risk| output::note(format_args!("  {}", output::sanitize(risk))));
            grant.holds_pushes = !self.no_hold_pushes;
            output::note(match grant.holds_pushes {
                true => {
                    "So each push is held until you approve it; `umbra request watch` tells you of it. --no-hold-pushes turns that off."
                }
                false => "Pushes are not held, as you have chosen.",
            });
        }
        Ok((grant, spelling))
    }
}

/// The name of the profile and of the secret.
fn service_name(host: &Host) -> Result<Name> {
    let suffix = if host.name() == Some(GITHUB) { String::new() } else { format!("-{host}") };
    Ok(format!("{:.63}", format!("github{suffix}")).parse()?)
}

/// Whether an earlier `connect` has sealed the member's token with no limit on what it may do.
pub(super) fn is_token_outdated(team: &Team, owner: MemberId) -> bool {
    let token = personal(team, owner, "github");
    token.is_some_and(|it| {
        has_variable(it, "GH_TOKEN") && it.github.is_none() && !has_variable(it, UNRESTRICTED)
    })
}

fn has_variable(token: &Binding, name: &str) -> bool {
    token.environment.keys().any(|it| it.as_str() == name)
}
