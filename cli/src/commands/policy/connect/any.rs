//! `connect NAME`: a known service by its name, or any other by its hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use anyhow::Result;
use serde_json::json;
use umbra_client::catalog::{self, Entry};
use umbra_ledger::Team;
use umbra_rules::{
    HeaderName, HostPattern, Name, PLACEHOLDER, PathPattern, ProfileFile, SecretValue, Variable,
};

use super::secret::{self, OauthArgs, RenewalArgs};
use super::{Known, Service, Target, needs_private_entry};
use crate::context::Context;
use crate::{exit, output};

/// Give your sandboxes a service and its credential, which they never see
///
/// The credential is read from standard input. An agent needs only its name, as do openrouter and bedrock.
/// vertex needs --set project=ID, gitlab needs --repo, and a private npm or pypi needs --host. For any other
/// service, name its hosts: the sandbox may then reach them, and the gateway adds the credential.
#[derive(Debug, clap::Args)]
pub(crate) struct Connect {
    /// The service. Its profile and its secret get this name
    name: Name,
    /// A host of the service
    #[arg(long = "host", value_name = "HOST")]
    hosts: Vec<HostPattern>,
    /// Their port, if it is not 443
    #[arg(long)]
    port: Option<NonZeroU16>,
    /// Only this path of those hosts, and all below it
    #[arg(long = "path", value_name = "PATH", requires = "hosts")]
    paths: Vec<PathPattern>,
    /// A variable that gets a placeholder in the sandbox, for clients that want a credential
    #[arg(long = "env", value_name = "VARIABLE", value_parser = credential_variable)]
    variables: Vec<Variable>,
    /// A header that carries it [default: authorization, in which it follows "Bearer"]
    #[arg(long = "header", value_name = "HEADER", requires = "hosts")]
    headers: Vec<HeaderName>,
    /// The repository at gitlab
    #[arg(long, value_name = "GROUP/PROJECT")]
    repo: Option<String>,
    /// A parameter of a known service, such as region=eu-west-1
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parameter)]
    parameters: Vec<(String, String)>,
    #[command(flatten)]
    renewal: RenewalArgs,
    #[command(flatten)]
    oauth: OauthArgs,
    #[command(flatten)]
    target: Target,
}

fn parameter(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("give NAME=VALUE")?;
    Ok((name.trim().to_lowercase(), value.trim().into()))
}

/// A placeholder in one of the system's own variables would keep every program from starting.
fn credential_variable(text: &str) -> Result<Variable, String> {
    let variable: Variable = text.parse().map_err(|why: umbra_rules::Invalid| why.to_string())?;
    let name = variable.as_str();
    match ["BASH_ENV", "HOME", "LANG", "PATH", "SHELL", "TERM", "TMPDIR", "USER"].contains(&name)
        || name.starts_with("LD_")
    {
        true => Err(
            "the system needs that variable; name the one in which clients look for the credential"
                .into(),
        ),
        false => Ok(variable),
    }
}

fn usage<T>(message: impl Into<String>) -> Result<T> {
    Err(exit::with(exit::USAGE, message.into()))
}

impl Connect {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let config = &context.config;
        let entry = Entry::load(config, &self.name)?;
        if self.name.as_str() == "github" {
            return usage("`umbra github connect --repo OWNER/NAME` connects GitHub");
        } else if entry.is_none() && self.hosts.is_empty() {
            let known = output::list(catalog::names(config));
            return usage(format!(
                "name the service's hosts with --host. Umbra knows those of {known}"
            ));
        }
        let parameters = self.parameters(entry.as_ref())?;
        secret::check_hosts(&self.hosts)?;
        let client = &context.connect().await?;
        let cvm = self.target.cvm(client)?;
        let connected = match entry {
            Some(entry) => {
                let known = Known {
                    entry,
                    parameters,
                    port: self.port,
                    renewal: self.renewal,
                    target: &self.target,
                    yes: context.yes,
                };
                known.connect(client, cvm, None).await
            }
            None => {
                let service = self.service(&client.team())?;
                let value =
                    SecretValue::new(self.renewal.read("Credential: ").await?.trim().into())?;
                service.connect(client, &self.target, cvm, &value, |_| true).await
            }
        };
        connected?.report(context, client)
    }

    /// For a known service, `--host`, `--path` and `--repo` set the parameters of those names.
    fn parameters(&self, entry: Option<&Entry>) -> Result<BTreeMap<String, String>> {
        let mut parameters = BTreeMap::from_iter(self.parameters.iter().cloned());
        if let Some(repo) = &self.repo {
            // It may be a URL or a remote, as people copy them.
            let repo = repo.trim();
            let remote =
                repo.strip_prefix("git@").map(|it| format!("ssh://{}", it.replacen(':', "/", 1)));
            let url = url::Url::parse(remote.as_deref().unwrap_or(repo)).ok();
            let repo = url.as_ref().map_or(repo, url::Url::path).trim_matches('/');
            parameters.insert("repo".into(), repo.strip_suffix(".git").unwrap_or(repo).into());
            parameters
                .extend(url.iter().filter_map(|url| Some(("host".into(), url.host_str()?.into()))));
        }
        let Some(entry) = entry else {
            return match parameters.is_empty() {
                true => Ok(parameters),
                false => usage("--set and --repo are for a service that Umbra knows"),
            };
        };
        let takes_host =
            entry.service.as_ref().is_some_and(|it| it.parameters.contains_key("host"));
        if !takes_host && !self.hosts.is_empty() {
            return usage(
                "that service has its own hosts; leave out --host, or choose another name",
            );
        } else if self.hosts.len() > 1
            || self.paths.len() > 1
            || !self.variables.is_empty()
            || !self.headers.is_empty()
            || self.oauth.source().is_some()
        {
            return usage(
                "that service takes one --host and --path, and no --env, --header or --token-url; choose another name",
            );
        }
        parameters.extend(self.hosts.first().map(|host| ("host".into(), host.to_string())));
        parameters.extend(self.paths.first().map(|path| ("path".into(), path.to_string())));
        Ok(parameters)
    }

    fn service(&self, team: &Team) -> Result<Service> {
        let hosts = BTreeSet::from_iter(&self.hosts);
        let paths = BTreeSet::from_iter(self.paths.iter().cloned());
        let mut headers = BTreeSet::from_iter(self.headers.iter().cloned());
        if headers.is_empty() {
            headers.insert("authorization".parse()?);
        }
        let listed = Some(&paths).filter(|paths| !paths.is_empty());
        let requests =
            Vec::from_iter(hosts.iter().map(
                |host| json!({"host": host, "ports": self.port.map(|it| [it]), "paths": listed}),
            ));
        let injection = |requests, header: &HeaderName| {
            let is_bearer = header.as_str() == "authorization";
            // The profile is shared, and another member's secret may be for other hosts or headers.
            json!({
                "match": requests, "header": header, "optional": true,
                "value_template": if is_bearer { "Bearer ${secret}" } else { "${secret}" },
                "value_from": {"user_secret": self.name},
            })
        };
        let injections =
            requests.iter().flat_map(|it| headers.iter().map(move |header| injection(it, header)));
        let private = hosts.iter().filter(|host| needs_private_entry(team, host));
        let rules = json!({
            "allowed_destinations": requests,
            "secret_injections": Vec::from_iter(injections),
            "private_hosts": Vec::from_iter(private.map(|host| json!({"host": host}))),
        });
        let confined = hosts.iter().filter(|_| !paths.is_empty());
        Ok(Service {
            hosts: hosts.iter().map(ToString::to_string).collect(),
            paths: confined.map(|&host| (host.clone(), paths.clone())).collect(),
            tokens: self.oauth.source(),
            renewal: self.renewal.clone(),
            headers,
            environment: self
                .variables
                .iter()
                .map(|it| (it.to_string(), PLACEHOLDER.into()))
                .collect(),
            ..Service::new(self.name.clone(), ProfileFile::parse(rules.to_string().as_bytes())?)
        })
    }
}
