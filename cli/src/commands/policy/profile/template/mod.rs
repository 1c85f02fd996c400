//! Ready-made rules. A template is expanded when the profile is created, and its rules are then ordinary ones.

mod archive;
pub(crate) mod github;
mod packages;
mod toolchains;
mod update;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use serde_json::json;
use umbra_client::Config;
use umbra_client::catalog::Entry;
use umbra_rules::{GithubScope, Item, ProfileFile};

pub(crate) use self::archive::resolves_privately;
pub(crate) use self::update::Update;
use crate::context::Context;
use crate::output;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Template {
    /// Claude Code, with each member's own credential
    Claude,
    /// Codex, with each member's own credential
    Codex,
    /// Reading and cloning from GitHub, or with --repo all access to some repositories
    Github,
    /// HTTP and HTTPS to every public host
    Internet,
    /// Downloads from Debian's archive, at this machine's own mirror if it has one
    Apt,
    /// Downloads from the indexes that this machine's pip uses
    Pip,
    /// Downloads from the registries that this machine's npm uses
    Npm,
    /// Downloads from the registries that this machine's cargo uses
    Cargo,
    /// Pulls from Docker Hub and the other common public registries
    Docker,
    /// Downloads from this machine's Go proxy, of modules at well-known hosts and in this checkout's go.sum
    Go,
    /// Downloads from the repository that this machine's Maven uses, also for Gradle
    Maven,
    /// Downloads from the sources that this machine's RubyGems uses
    Rubygems,
    /// Downloads from conda-forge, where this machine's conda finds it
    Conda,
    /// Downloads of public models and data sets
    Huggingface,
}

pub(super) fn list(context: &Context) {
    let templates = Template::value_variants().iter().filter_map(ValueEnum::to_possible_value);
    let entries = templates.map(|template| {
        let name = template.get_name().to_owned();
        let description = output::list(template.get_help());
        (json!({"name": name, "description": description}), [name, description])
    });
    context.list(["NAME", "ALLOWS"], entries, "");
}

/// The profile of a built-in service.
fn of_service(name: &str) -> Result<ProfileFile> {
    let service = Entry::built_in(name).and_then(|entry| entry.service);
    Ok(service.with_context(|| format!("{name} is no service"))?.rules()?)
}

/// Shows what a template allows, which may differ from machine to machine.
pub(crate) fn print_rules<'a>(items: impl Iterator<Item = &'a Item>) {
    for item in items {
        let why = match item {
            Item::Allow(_) => "",
            Item::PrivateHost(_) => ", since its address is not public",
            _ => continue,
        };
        output::note(output::sanitize(&format!("+ {item}{why}")));
    }
}

impl Template {
    pub(crate) async fn rules(self, config: &Config) -> Result<ProfileFile> {
        let mut file = ProfileFile::default();
        self.add_to(&mut file, config, &[]).await.map(|()| file)
    }

    pub(super) async fn add_to(
        self,
        file: &mut ProfileFile,
        config: &Config,
        repositories: &[String],
    ) -> Result<()> {
        let mut extend =
            |more: ProfileFile| Ok(more.items.into_values().try_for_each(|it| file.add(it))?);
        let mut fixed = |text: &str| extend(ProfileFile::parse(text.as_bytes())?);
        let added = match self {
            Self::Claude => return extend(of_service("claude")?),
            Self::Codex => return extend(of_service("codex")?),
            Self::Internet => return fixed(include_str!("internet.toml")),
            Self::Github if repositories.is_empty() => return fixed(include_str!("github.toml")),
            Self::Github => {
                let server = GithubScope { host: github::GITHUB.parse()?, repositories: [].into() };
                let rules = github::rules(&server, repositories);
                return fixed(&json!({"allowed_destinations": rules}).to_string());
            }
            Self::Docker => return fixed(include_str!("docker.toml")),
            Self::Go => toolchains::go(file).await,
            Self::Maven => toolchains::maven(file),
            Self::Rubygems => toolchains::rubygems(file),
            Self::Conda => toolchains::conda(file),
            Self::Huggingface => toolchains::huggingface(file),
            Self::Apt => packages::apt(file, config),
            Self::Pip => packages::pip(file).await,
            Self::Npm => packages::npm(file).await,
            Self::Cargo => packages::cargo(file).await,
        };
        added.with_context(|| {
            format!("cannot make the template {}", format!("{self:?}").to_lowercase())
        })
    }
}
