//! `github connect`: git, gh and the commit identity.

use anyhow::Result;
use serde_json::json;
use umbra_rules::{Item, ProfileFile, SecretValue};

use super::{PLACEHOLDER, Service, Target};
use crate::commands::profile::github;
use crate::commands::secret;
use crate::context::Context;
use crate::output;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Github {
    /// Let your sandboxes clone, push and use gh with your token, without showing it
    Connect {
        /// Allow only this repository, and any others so named [default: all that the token reaches]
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
        let mut session = context.session().await?;
        let (cvm, me) = (target.cvm(&session)?, session.device.member()?.name);
        let value = SecretValue::new(secret::read("GitHub token: ")?.trim().into())?;
        let email = git_email.or_else(|| configured("user.email")).unwrap_or_else(|| {
            output::warn("git has no user.email here, so commits get a made-up one; give yours with --git-email");
            format!("{me}@umbra.invalid")
        });
        let environment = vec![
            ("GH_TOKEN", PLACEHOLDER.into()),
            (
                "UMBRA_GIT_NAME",
                git_name.or_else(|| configured("user.name")).unwrap_or(me.to_string()),
            ),
            ("UMBRA_GIT_EMAIL", email),
            ("UMBRA_GIT_SSH_REMOTE", "git@github.com:".into()),
        ];
        let is_new = session.team().profile(&"github".parse()?).is_none();
        match repositories.is_empty() {
            true if is_new => {
                output::note("Sandboxes may do all that the token may. --repo confines them.")
            }
            true => {}
            false => output::note(
                "GitHub's GraphQL cannot be confined to a repository and stays closed; `gh api` works.",
            ),
        }
        let (rules, hosts) = (rules(&repositories)?, &["github.com", "api.github.com"]);
        let service =
            Service { name: "github", rules, hosts, header: "authorization", environment };
        // A profile that the template has made stays as narrow as it is.
        let extend = |item: &Item| !repositories.is_empty() || matches!(item, Item::Injection(_));
        service.connect(&mut session, (&target, cvm), &value, extend).await
    }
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
    let said =
        std::process::Command::new("git").args(["config", "--get", key]).output().ok()?.stdout;
    Some(String::from_utf8(said).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
