//! `profile`: what sandboxes may reach.

mod check;
mod edit;
mod history;
mod show;
mod suggest;
mod template;

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
pub(super) use suggest::grant;
pub(crate) use template::{Template, Update, github, print_rules, resolves_privately};
use umbra_rules::{
    HostPattern, Id, Item, MAX_FILE_SIZE, Method, Name, PathPattern, ProfileFile, Rule, Scheme,
};

use crate::context::Context;
use crate::input;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Create a profile: empty, or from a file and templates
    Create {
        /// Its name
        name: Name,
        /// Its rules, in TOML or JSON
        #[arg(long, value_name = "FILE")]
        policy_file: Option<PathBuf>,
        /// Add the rules of this template
        #[arg(long = "template", value_name = "TEMPLATE", ignore_case = true)]
        templates: Vec<Template>,
        /// For the github template: all access to this repository, and none to others
        #[arg(long = "repo", value_name = "OWNER/REPO", value_parser = github::repository, requires = "templates")]
        repositories: Vec<String>,
    },
    /// Make a profile match a file. Only the rules that differ are recorded
    Configure {
        /// The profile
        #[arg(value_name = "PROFILE")]
        name: Name,
        /// Its rules, in TOML or JSON
        #[arg(long, value_name = "FILE")]
        policy_file: PathBuf,
    },
    /// Change a profile in $EDITOR
    Edit(Named),
    /// Add a rule that allows requests
    Allow(Put),
    /// Add a rule that blocks requests, whatever allows them
    Deny(Put),
    /// Remove a rule, a pattern or an injection
    RemoveRule {
        /// The profile
        #[arg(value_name = "PROFILE")]
        name: Name,
        /// The id, from `umbra profile show`
        id: Id,
    },
    Suggest(suggest::Suggest),
    /// List the profiles
    List,
    /// Print a profile, in the form that --policy-file reads
    Show(Named),
    /// List the changes to a profile, oldest first
    Log(Named),
    Diff(history::Diff),
    Revert(history::Revert),
    /// Show where concurrent edits differ. The stricter one applies until a later edit settles it
    Conflicts {
        /// Only in this profile
        #[arg(value_name = "PROFILE")]
        name: Option<Name>,
    },
    /// Delete a profile, and detach it everywhere
    Delete(Named),
    /// Choose who may attach a profile. Admins always may
    #[command(subcommand)]
    Members(edit::Members),
    /// Check a file. With --json, print it in canonical form
    Lint {
        /// The file, in TOML or JSON
        file: PathBuf,
    },
    Check(check::Check),
    /// List the templates
    Templates,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Named {
    /// The profile
    #[arg(value_name = "PROFILE")]
    name: Name,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Put {
    /// The profile
    #[arg(value_name = "PROFILE")]
    name: Name,
    #[command(flatten)]
    rule: RuleArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct RuleArgs {
    /// A name, an IP address, *.example.com or *
    host: HostPattern,
    /// Only this method
    #[arg(long = "method", value_name = "METHOD", value_delimiter = ',')]
    methods: Vec<Method>,
    /// Only this path and all below it
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<PathPattern>,
    /// This port, in place of the scheme's own
    #[arg(long = "port", value_name = "N", value_delimiter = ',')]
    ports: Vec<NonZeroU16>,
    /// https, http or tcp [default: https to allow, and all to deny]
    #[arg(long)]
    scheme: Option<Scheme>,
    /// The rule's id. A rule that has it already is replaced
    #[arg(long)]
    id: Option<Id>,
}

impl RuleArgs {
    pub(crate) fn into_rule(self) -> Rule {
        let mut rule = Rule::for_host(self.host);
        rule.id = self.id.unwrap_or(rule.id);
        rule.scheme = self.scheme;
        rule.ports.extend(self.ports);
        rule.methods.extend(self.methods);
        rule.paths.extend(self.paths);
        rule
    }
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Create { name, policy_file, templates, repositories } => {
                let mut file = policy_file.as_deref().map(read).transpose()?.unwrap_or_default();
                ensure!(
                    repositories.is_empty() || templates.contains(&Template::Github),
                    "--repo is for --template github"
                );
                let own = file.items.clone();
                for template in templates {
                    template.add_to(&mut file, &context.config, &repositories).await?;
                }
                print_rules(
                    file.items.iter().filter(|(key, _)| !own.contains_key(key)).map(|it| it.1),
                );
                edit::create(context, &context.connect().await?, name, file).await
            }
            Self::Configure { name, policy_file } => {
                let bytes = input::file(&policy_file, MAX_FILE_SIZE)?;
                // A failed export leaves an empty file, and applying that would remove every block.
                ensure!(
                    !bytes.trim_ascii().is_empty(),
                    "{} is empty; to clear the profile, give a file that holds {{}}",
                    policy_file.display()
                );
                let file = parse(&policy_file, &bytes)?;
                edit::configure(context, &context.connect().await?, &name, file).await
            }
            Self::Edit(Named { name }) => edit::in_editor(context, &name).await,
            Self::Allow(Put { name, rule }) => {
                edit::put(context, &name, Item::Allow(rule.into_rule().into_allow()?)).await
            }
            Self::Deny(Put { name, rule }) => {
                edit::put(context, &name, Item::Block(rule.into_rule().into_block()?)).await
            }
            Self::RemoveRule { name, id } => {
                edit::remove_rule(context, &context.connect().await?, &name, id).await
            }
            Self::Delete(Named { name }) => {
                edit::delete(context, &context.connect().await?, &name).await
            }
            Self::Members(members) => members.run(context, &context.connect().await?).await,
            Self::List => context.connect().await.map(|client| show::list(context, &client)),
            Self::Show(Named { name }) => show::profile(context, &context.connect().await?, &name),
            Self::Conflicts { name } => {
                show::conflicts(context, &context.connect().await?, name.as_ref())
            }
            Self::Lint { file } => show::lint(context, &file),
            Self::Log(Named { name }) => {
                history::log(context, &context.connect().await?, &name).await
            }
            Self::Diff(diff) => diff.run(context, &context.connect().await?).await,
            Self::Revert(revert) => revert.run(context, &context.connect().await?).await,
            Self::Suggest(suggest) => suggest.run(context, &context.connect().await?).await,
            Self::Check(check) => check.run(context).await,
            Self::Templates => {
                template::list(context);
                Ok(())
            }
        }
    }
}

fn read(path: &Path) -> Result<ProfileFile> {
    parse(path, &input::file(path, MAX_FILE_SIZE)?)
}

fn parse(path: &Path, bytes: &[u8]) -> Result<ProfileFile> {
    ProfileFile::parse(bytes).with_context(|| path.display().to_string())
}
