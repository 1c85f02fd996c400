//! `connect NAME`: a known service by its name, or any other by its hosts.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;
use umbra_ledger::Team;
use umbra_rules::{
    HeaderName, HostPattern, Name, PLACEHOLDER, PathPattern, ProfileFile, SecretValue, Variable,
};

use super::{Claude, Codex, Service, Target, needs_private_entry, secret};
use crate::context::Context;
use crate::exit;

/// Give your sandboxes a service and its credential, which they never see
///
/// The credential is read from standard input. claude and codex need only their name. For any other
/// service, name its hosts: the sandbox may then reach them, and the gateway adds the credential.
#[derive(Debug, clap::Args)]
pub(crate) struct Connect {
    /// The service. Its profile and its secret get this name
    name: Name,
    /// A host of the service
    #[arg(long = "host", value_name = "HOST")]
    hosts: Vec<HostPattern>,
    /// Only this path of those hosts, and all below it
    #[arg(long = "path", value_name = "PATH", requires = "hosts")]
    paths: Vec<PathPattern>,
    /// A variable that gets a placeholder in the sandbox, for clients that want a credential
    #[arg(long = "env", value_name = "VARIABLE", requires = "hosts")]
    variables: Vec<Variable>,
    /// A header that carries it [default: authorization, in which it follows "Bearer"]
    #[arg(long = "header", value_name = "HEADER", requires = "hosts")]
    headers: Vec<HeaderName>,
    #[command(flatten)]
    target: Target,
}

impl Connect {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let usage = |message: &'static str| Err(exit::with(exit::USAGE, message));
        match (self.name.as_str(), self.hosts.is_empty()) {
            ("claude", true) => Claude::Connect(self.target).run(context).await,
            ("codex", true) => {
                let target = self.target;
                Codex::Connect { target, subscription: false, refresh: false }.run(context).await
            }
            ("github", _) => usage("`umbra github connect --repo OWNER/NAME` connects GitHub"),
            ("claude" | "codex", false) => {
                usage("that service has its own hosts; leave out --host, or choose another name")
            }
            (_, true) => usage("name the service's hosts with --host"),
            _ => {
                secret::check_hosts(&self.hosts)?;
                let client = &context.connect().await?;
                let cvm = self.target.cvm(client)?;
                let service = self.service(&client.team())?;
                let value = SecretValue::new(secret::read("Credential: ")?.trim().into())?;
                let connected = service.connect(client, &self.target, cvm, &value, |_| true);
                connected.await?.report(context, client)
            }
        }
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
            Vec::from_iter(hosts.iter().map(|host| json!({"host": host, "paths": listed})));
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
            name: self.name.clone(),
            rules: ProfileFile::parse(rules.to_string().as_bytes())?,
            hosts: hosts.iter().map(ToString::to_string).collect(),
            paths: confined.map(|&host| (host.clone(), paths.clone())).collect(),
            github: None,
            headers,
            environment: self
                .variables
                .iter()
                .map(|it| (it.to_string(), PLACEHOLDER.into()))
                .collect(),
        })
    }
}
