//! Ready-made rules. A template is expanded when the profile is created, and its rules are then ordinary ones.

mod archive;
pub(crate) mod github;
mod packages;
mod update;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use serde_json::json;
use umbra_client::Config;
use umbra_rules::{GithubScope, ProfileFile};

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
        let mut fixed = |text: &str| {
            let mut items = ProfileFile::parse(text.as_bytes())?.items.into_values();
            Ok(items.try_for_each(|item| file.add(item))?)
        };
        let added = match self {
            Self::Claude => return fixed(include_str!("claude.toml")),
            Self::Codex => return fixed(include_str!("codex.toml")),
            Self::Internet => return fixed(include_str!("internet.toml")),
            Self::Github if repositories.is_empty() => return fixed(include_str!("github.toml")),
            Self::Github => {
                let server = GithubScope { host: github::GITHUB.parse()?, repositories: [].into() };
                let rules = github::rules(&server, repositories);
                return fixed(&json!({"allowed_destinations": rules}).to_string());
            }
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
