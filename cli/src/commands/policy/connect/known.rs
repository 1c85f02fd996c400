//! Connecting an agent or a service that the catalog describes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::num::NonZeroU16;

use anyhow::{Context as _, Result, bail};
use umbra_client::catalog::{self, Agent, Credential, Entry};
use umbra_client::secret::personal;
use umbra_client::{Client, Config};
use umbra_ledger::Cvm;
use umbra_rules::{HostPattern, Item, Name, PrivateHost, SecretValue};

use super::{Outcome, Service, Target, api_paths, chatgpt, codex, needs_private_entry};
use crate::commands::policy::secret::{self, RenewalArgs};
use crate::{exit, input, output};

/// The services whose models `agent` can use.
pub(crate) fn providers(config: &Config, agent: &Agent) -> Result<Vec<catalog::Service>> {
    let load = |name: &Name| {
        let service = Entry::load(config, name)?.and_then(|entry| entry.service);
        service.with_context(|| {
            format!("{} names the provider {name}, which is no service", agent.name())
        })
    };
    agent.providers.iter().map(load).collect()
}

/// One `connect` of a known name.
pub(super) struct Known<'a> {
    pub(super) entry: Entry,
    pub(super) parameters: BTreeMap<String, String>,
    pub(super) port: Option<NonZeroU16>,
    pub(super) renewal: RenewalArgs,
    pub(super) target: &'a Target,
    /// `--yes`.
    pub(super) yes: bool,
}

impl Known<'_> {
    /// The credential is `given`, or else read.
    pub(super) async fn connect(
        mut self,
        client: &Client,
        cvm: Option<Cvm>,
        given: Option<String>,
    ) -> Result<Outcome> {
        let usage = |error: umbra_client::Error| exit::with(exit::USAGE, error.to_string());
        let own = self.entry.service.as_ref().map(|it| it.with(&self.parameters));
        let own = own.transpose().map_err(usage)?;
        if let Some(renewal) = own.as_ref().and_then(|it| it.renewal.as_ref())
            && self.renewal.command.is_none()
        {
            output::note(format_args!(
                "This device runs `{}` every {}.",
                renewal.command, renewal.every
            ));
            let every = secret::interval(&renewal.every).map_err(anyhow::Error::msg)?;
            self.renewal =
                RenewalArgs { command: Some(renewal.command.clone()), every: Some(every) };
        }
        let is_codex = self.entry.name.as_str() == "codex";
        let prompt = match own.as_ref().and_then(|it| it.prompt.as_deref()) {
            _ if is_codex => "API key, or nothing to sign in to ChatGPT",
            prompt => prompt.unwrap_or("API key"),
        };
        let given = match given {
            Some(given) => given.into(),
            None => self.renewal.read(&format!("{prompt}: ")).await?,
        };
        if is_codex {
            let signs_in = given.trim().is_empty() && std::io::stdin().is_terminal();
            let given = if signs_in { chatgpt::sign_in()? } else { given };
            return codex(
                client,
                self.target,
                cvm,
                &chatgpt::Login::read(&given)?,
                self.renewal,
                |_| false,
            )
            .await;
        }
        let value = SecretValue::new(given.trim().into())?;
        let mut service = match own {
            Some(own) => own,
            None => self.provider_for(client, &value)?.with(&self.parameters).map_err(usage)?,
        };
        if service.name().as_str() == "codex" {
            return codex(
                client,
                self.target,
                cvm,
                &chatgpt::Login::Key(value.expose().into()),
                self.renewal,
                is_for_chat,
            )
            .await;
        }
        if let Some(port) = self.port {
            service.move_to(port);
        }
        let credential = service.credential_for(value.expose()).with_context(|| {
            let prefixes = Vec::from_iter(service.credentials.iter().map(|it| it.prefix.as_str()));
            format!("a credential of {} begins with {}", service.name(), prefixes.join(" or "))
        })?;
        // A template's rules that the team has removed stay away. Those of new parameters are added.
        let extends =
            if service.parameters.is_empty() { |_: &Item| false } else { |_: &Item| true };
        let mut prepared = prepare(client, &service, credential)?;
        if self.parameters.contains_key("host") {
            list_private_hosts(client, &mut prepared)?;
        }
        let has_default = |name: &String| name != "host" && service.parameters[name] != "";
        let replaces_allows = self.parameters.keys().any(has_default);
        Service { renewal: self.renewal, replaces_allows, ..prepared }
            .connect(client, self.target, cvm, &value, extends)
            .await
    }

    /// The provider of an agent that has no service of its own, by the form of the key.
    fn provider_for(&self, client: &Client, value: &SecretValue) -> Result<catalog::Service> {
        let name = &self.entry.name;
        let agent = self.entry.agent.as_ref().context("an entry has an agent or a service")?;
        let providers = providers(client.config(), agent)?;
        let known =
            providers.iter().filter_map(|it| Some((it, it.credential_for(value.expose())?)));
        let best = known
            .filter(|(_, kind)| !kind.prefix.is_empty())
            .max_by_key(|(_, kind)| kind.prefix.len());
        let Some((provider, kind)) = best else {
            let names = output::list(&agent.providers);
            bail!(
                "cannot tell whose key this is; give it to `umbra connect NAME` for one of {names}"
            );
        };
        let secret = provider.name();
        if !agent.can_use(kind.environment.keys()) {
            bail!("{name} cannot use this kind of {secret} credential; give it an API key");
        }
        if personal(&client.team(), client.member()?.id, secret.as_str()).is_some() {
            input::confirm(
                self.yes,
                &format!("replace your {secret} credential, for every agent"),
            )?;
        }
        Ok(provider.clone())
    }
}

/// The secret may go to the hosts and paths at which `service` injects it.
fn prepare(
    client: &Client,
    service: &catalog::Service,
    credential: &Credential,
) -> Result<Service> {
    let name = service.name();
    let rules = service.rules()?;
    let injections = Vec::from_iter(api_paths::injections(name.as_str(), rules.items.values()));
    let hosts = BTreeSet::from_iter(injections.iter().map(|it| it.requests.host.clone()));
    secret::check_hosts(&Vec::from_iter(hosts.iter().cloned()))?;
    let mut headers = credential.headers.clone();
    if headers.is_empty() {
        headers.extend(injections.iter().map(|it| it.header.clone()));
    }
    let environment =
        credential.environment.iter().map(|(name, value)| (name.to_string(), value.clone()));
    Ok(Service {
        paths: api_paths::choose(&client.team(), name.as_str(), &rules, &hosts)?,
        hosts: hosts.iter().map(ToString::to_string).collect(),
        headers,
        environment: environment.collect(),
        ..Service::new(name.clone(), rules)
    })
}

fn list_private_hosts(client: &Client, service: &mut Service) -> Result<()> {
    for host in &service.hosts {
        let host: HostPattern = host.parse()?;
        if needs_private_entry(&client.team(), &host) {
            service.rules.add(Item::PrivateHost(PrivateHost { host, address: None, ca: None }))?;
        }
    }
    Ok(())
}

/// Whether an item is for Chat Completions, which other agents need and an older `codex` profile lacks.
fn is_for_chat(item: &Item) -> bool {
    let requests = match item {
        Item::Allow(rule) => rule,
        Item::Injection(injection) => &injection.requests,
        _ => return false,
    };
    requests.path_patterns().any(|path| path.as_str() == "/v1/chat/completions")
}
