//! What `github connect` asks GitHub, from this device and with the user's token.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use http::{Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use umbra_client::Client;
use umbra_ledger::Time;
use umbra_rules::{Certificates, GithubScope, Host, Item, SecretValue, decode_text};

use super::workflows;
use crate::web::{self, Route};

const WORKFLOWS: &str = ".github/workflows";
const MAX_WORKFLOWS: usize = 300;

pub(super) struct Api<'a> {
    /// The URL at which REST starts, or `None` under `--offline`.
    root: Option<String>,
    token: &'a SecretValue,
    route: Route,
    /// When the token ends, if GitHub has said so.
    pub(super) expires: Cell<Option<Time>>,
}

#[derive(Deserialize)]
pub(super) struct Installation {
    pub(super) id: u64,
    pub(super) permissions: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub(super) struct RepositoryFacts {
    pub(super) id: u64,
    pub(super) full_name: String,
    #[serde(default)]
    pub(super) default_branch: String,
    /// Whether the token has the OAuth scope `workflow`, without which GitHub refuses a push that
    /// changes a workflow.
    #[serde(skip)]
    pub(super) can_change_workflows: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("GitHub does not accept the token")]
pub(super) struct Unauthorized;

#[derive(Deserialize)]
struct File {
    name: String,
    #[serde(default)]
    content: String,
}

#[derive(Deserialize)]
struct WorkflowPermissions {
    default_workflow_permissions: String,
}

impl<'a> Api<'a> {
    /// It reaches the server as a gateway would: at its address in `private_hosts`, if it has one, and
    /// trusting only `ca` or the public roots.
    pub(super) fn new(
        client: &Client,
        scope: &GithubScope,
        token: &'a SecretValue,
        ca: Option<Certificates>,
    ) -> Result<Self> {
        let (host, path) = scope.api();
        let name: Host = host.parse()?;
        let team = client.team();
        let address =
            team.profiles.values().flat_map(|it| it.items().into_values()).find_map(|item| {
                match item {
                    Item::PrivateHost(private) if private.host.matches(&name) => private.address,
                    _ => None,
                }
            });
        let root = (!client.config().offline).then(|| format!("https://{host}{path}"));
        let route = Route { address: address.map(|it| it.for_port(443)), ca };
        Ok(Self { root, token, route, expires: Cell::default() })
    }

    pub(super) async fn repository(&self, repository: &str) -> Result<RepositoryFacts> {
        let response = self.get(&format!("/repos/{repository}")).await?;
        let scopes = response.headers().get("x-oauth-scopes").and_then(|it| it.to_str().ok());
        let can_change_workflows =
            scopes.is_some_and(|it| it.split(',').any(|it| it.trim() == "workflow"));
        Ok(RepositoryFacts { can_change_workflows, ..json(&response)? })
    }

    /// How a push to `branches`, or a pull request from one, could get secrets or write access.
    pub(super) async fn ci_risks(
        &self,
        repository: &str,
        facts: &RepositoryFacts,
        branches: &[String],
    ) -> Result<Vec<String>> {
        let mut risks = Vec::from_iter(facts.can_change_workflows.then(|| {
            "the token has the scope `workflow`, so a push can add a workflow that gets every secret".into()
        }));
        let folder = format!("/repos/{repository}/contents/{WORKFLOWS}");
        let listing = self.get(&folder).await?;
        if listing.status() == StatusCode::NOT_FOUND {
            return Ok(risks);
        }
        let mut files: Vec<File> = json(&listing)?;
        files.retain(|file| file.name.ends_with(".yml") || file.name.ends_with(".yaml"));
        ensure!(files.len() <= MAX_WORKFLOWS, "it has more than 300 workflows");
        // Only the repository's admins may read its default.
        let default =
            self.get(&format!("/repos/{repository}/actions/permissions/workflow")).await?;
        let is_read_only = json(&default)
            .is_ok_and(|it: WorkflowPermissions| it.default_workflow_permissions == "read");
        for File { name, .. } in files {
            let escaped = url::form_urlencoded::byte_serialize(name.as_bytes())
                .collect::<String>()
                .replace('+', "%20");
            let file: File = json(&self.get(&format!("{folder}/{escaped}")).await?)?;
            let bytes = data_encoding::BASE64.decode(file.content.replace('\n', "").as_bytes());
            let text = bytes.ok().and_then(|bytes| decode_text(&bytes).ok()).unwrap_or_default();
            let risk = workflows::risk(&text, branches, is_read_only);
            risks.extend(risk.map(|risk| format!("{WORKFLOWS}/{name} {risk}")));
        }
        Ok(risks)
    }

    async fn get(&self, path: &str) -> Result<Response<Vec<u8>>> {
        let root = self.root.as_ref().context("--offline is set")?;
        self.send(http::Request::get(format!("{root}{path}")), Vec::new()).await
    }

    /// The installation in `repository` of the App whose JWT the token is.
    pub(super) async fn installation(&self, repository: &str) -> Result<Installation> {
        json(&self.get(&format!("/repos/{repository}/installation")).await?)
    }

    pub(super) async fn post(&self, url: &str, json: String) -> Result<Vec<u8>> {
        let request = http::Request::post(url).header("content-type", "application/json");
        let response = self.send(request, json.into()).await?;
        ensure!(response.status().is_success(), "GitHub answered {}", response.status());
        Ok(response.into_body())
    }

    async fn send(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
    ) -> Result<Response<Vec<u8>>> {
        let request = request
            .header("accept", "application/vnd.github+json")
            .header("authorization", format!("Bearer {}", self.token.expose()));
        let response = web::send_by(&self.route, request.body(body)?).await?;
        let stated = response.headers().get("github-authentication-token-expiration");
        self.expires.set(stated.and_then(|it| time(it.to_str().ok()?)).or(self.expires.get()));
        Ok(response)
    }
}

/// Reads `2027-01-31 09:00:00 UTC`, or the same with an offset such as `-0800`.
fn time(text: &str) -> Option<Time> {
    let time = jiff::Timestamp::strptime("%F %T %z", text.replace("UTC", "+0000")).ok()?;
    time.as_millisecond().try_into().ok()
}

fn json<T: DeserializeOwned>(response: &Response<Vec<u8>>) -> Result<T> {
    match response.status() {
        StatusCode::OK => {
            serde_json::from_slice(response.body()).ok().context("its answer is not GitHub's")
        }
        StatusCode::UNAUTHORIZED => Err(Unauthorized.into()),
        StatusCode::NOT_FOUND => bail!("it does not exist, or the token cannot see it"),
        StatusCode::MOVED_PERMANENTLY => bail!("it has been renamed or moved; give its new name"),
        status => bail!("GitHub answered {status}"),
    }
}
