//! Connecting through a GitHub App, whose key the gateways exchange for installation tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use umbra_client::Client;
use umbra_ledger::{TokenGrant, TokenSource, app_jwt};
use umbra_rules::{Certificates, GithubScope, SecretValue};

use super::api::Api;
use crate::input;

const MAX_KEY_FILE: usize = 16 << 10;
/// What a token may have, as far as the installation has it. `workflows` is never among them.
const WRITABLE: [&str; 3] = ["contents", "issues", "pull_requests"];
const READABLE: [&str; 4] = ["actions", "checks", "metadata", "statuses"];

/// The App's private key, from the PEM on standard input.
pub(super) fn read_key() -> Result<SecretValue> {
    let pem = input::text(Path::new("-"), MAX_KEY_FILE)?;
    let body = pem.lines().map(str::trim).filter(|line| !line.starts_with('-'));
    Ok(SecretValue::new(body.collect())?)
}

pub(super) struct App<'a> {
    pub(super) id: &'a str,
    pub(super) key: &'a SecretValue,
    pub(super) ca: Option<Certificates>,
}

impl App<'_> {
    /// Finds the installation for `repositories`, and gets a first token, with which the device examines them.
    pub(super) async fn install(
        &self,
        client: &Client,
        server: &GithubScope,
        repositories: BTreeSet<String>,
        is_read_only: bool,
    ) -> Result<(TokenSource, SecretValue)> {
        let jwt = app_jwt(self.id, self.key, client.now())?;
        let api = Api::new(client, server, &jwt, self.ca.clone())?;
        let mut installations = BTreeMap::new();
        for repository in &repositories {
            let found = api.installation(repository).await;
            let found =
                found.with_context(|| format!("cannot find App {} in {repository}", self.id))?;
            installations.insert(found.id, found.permissions);
        }
        let (Some((id, mut permissions)), None) =
            (installations.pop_first(), installations.pop_first())
        else {
            bail!(
                "an App's token is for the repositories of one owner; `umbra secret remove` forgets earlier ones"
            );
        };
        permissions.retain(|name, _| WRITABLE.iter().chain(&READABLE).any(|it| it == name));
        for (name, level) in &mut permissions {
            if is_read_only || READABLE.contains(&name.as_str()) {
                *level = "read".into();
            }
        }
        ensure!(
            permissions.contains_key("contents"),
            "App {} lacks the permission Contents",
            self.id
        );
        let (host, path) = server.api();
        let names = repositories.iter().filter_map(|it| Some(it.split_once('/')?.1.to_owned()));
        let source = TokenSource {
            url: format!("https://{host}{path}/app/installations/{id}/access_tokens"),
            client: self.id.into(),
            grant: TokenGrant::GithubApp { repositories: names.collect(), permissions },
        };
        let answer = api.post(&source.url, source.request(self.key, client.now())?.body).await?;
        let (token, _) = source.read(&answer)?;
        Ok((source, token))
    }
}
