//! The profile for a token with a scope. The profile says where a sandbox may connect, and the scope
//! says what the token does there.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use umbra_ledger::{MemberId, Secret, Team};
use umbra_rules::{GithubScope, HostPattern, Name, ProfileFile, Repository};

use super::super::{Service, needs_private_entry};
use crate::commands::policy::profile::github::GITHUB;
use crate::output;

const RAW_HOST: &str = "raw.githubusercontent.com";
/// The hosts to which github.com redirects downloads of releases, LFS objects and Actions' logs.
const DOWNLOAD_HOSTS: [&str; 5] = [
    "objects.githubusercontent.com",
    "release-assets.githubusercontent.com",
    "github-cloud.githubusercontent.com",
    "media.githubusercontent.com",
    "*.actions.githubusercontent.com",
];
/// Actions keeps logs in this many storage accounts. They are named one by one, because anybody can
/// get another name in their domain.
const LOG_ACCOUNTS: usize = 20;

/// `named` has each spelling of the repositories to allow.
pub(super) fn service(
    team: &Team,
    member: MemberId,
    name: Name,
    scope: GithubScope,
    named: &[String],
) -> Result<Service> {
    let host = scope.host.to_string();
    let (api, rest) = scope.api();
    let is_cloud = host == GITHUB;
    let is_for_all = scope.repositories.contains_key(&Repository::all());
    let mut allowed = vec![
        json!({"host": api, "methods": ["GET"], "exact_paths": (["/", "/meta", "/rate_limit"].map(|it| format!("{rest}{it}")))}),
    ];
    match &members_without_limits(team, member, &name)[..] {
        [] => allowed
            .push(json!({"host": api, "methods": ["POST"], "exact_paths": [scope.graphql_path()]})),
        members => output::warn(format_args!(
            "profile {name} is not given GraphQL, which `gh pr` needs, because the token of {} has no limits and would reach every repository through it. Have them run `umbra github connect` again",
            output::list(members)
        )),
    }
    let download = |host: &str, paths: Option<Vec<String>>| json!({"host": host, "methods": ["GET", "HEAD"], "paths": paths});
    for (repository, grant) in &scope.repositories {
        // GitHub reads names in any letter case, and rules do not.
        let spellings = named.iter().filter(|it| it.eq_ignore_ascii_case(repository.as_str()));
        let spellings =
            BTreeSet::from_iter(spellings.flat_map(|it| [it.clone(), it.to_lowercase()]));
        if spellings.is_empty() {
            continue;
        }
        let paths = |before: &str, after: &str| match is_for_all {
            true => vec![if before.is_empty() { "/".into() } else { before.into() }],
            false => Vec::from_iter(spellings.iter().map(|it| format!("{before}/{it}{after}"))),
        };
        let by_id = grant.id.map(|id| format!("/{id}")).or(is_for_all.then(String::new));
        let by_id = Vec::from_iter(by_id.map(|id| format!("{rest}/repositories{id}")));
        allowed.push(json!({"host": host, "paths": ([paths("", ""), paths("", ".git")].concat())}));
        allowed.push(
            json!({"host": api, "paths": ([paths(&format!("{rest}/repos"), ""), by_id].concat())}),
        );
        if is_cloud {
            allowed.extend(
                [RAW_HOST, "codeload.github.com"].map(|it| download(it, Some(paths("", "")))),
            );
            allowed.push(
                json!({"host": "lfs.github.com", "methods": ["POST"], "paths": paths("", "")}),
            );
        } else {
            let prefixes = ["/raw", "/codeload", "/storage/lfs"];
            allowed.push(download(
                &host,
                Some(prefixes.iter().flat_map(|it| paths(it, "")).collect()),
            ));
        }
    }
    if is_cloud {
        let logs = (0..LOG_ACCOUNTS)
            .map(|number| format!("productionresultssa{number}.blob.core.windows.net"));
        allowed.extend(
            DOWNLOAD_HOSTS.map(String::from).into_iter().chain(logs).map(|it| download(&it, None)),
        );
        allowed.push(json!({"host": "github-cloud.s3.amazonaws.com", "methods": ["GET", "PUT"], "paths": ["/alambic/media"]}));
    }
    let mut service = with_injections(team, name, &scope, allowed, is_cloud.then_some(RAW_HOST))?;
    service.github = Some(scope);
    Ok(service)
}

/// The other members whose token, such as one from version 1, only the shared profile confines.
fn members_without_limits(team: &Team, member: MemberId, name: &Name) -> Vec<String> {
    let has_no_limits = |Secret { binding, setter, .. }: &&Secret| {
        *setter != member
            && binding.name.as_str() == name.as_str()
            && binding.profile.is_none()
            && binding.paths.is_empty()
            && binding.github.is_none()
            && !super::has_variable(binding, super::UNRESTRICTED)
    };
    team.secrets.iter().filter(has_no_limits).map(|secret| team.name_of(&secret.setter)).collect()
}

/// A service that allows `allowed`, and injects its secret at the server's hosts and at `raw_host`.
pub(super) fn with_injections(
    team: &Team,
    name: Name,
    server: &GithubScope,
    allowed: Vec<Value>,
    raw_host: Option<&str>,
) -> Result<Service> {
    let host = server.host.to_string();
    let (api, _) = server.api();
    let injection = |id: &str, host: &str, is_basic: bool| {
        let template = if is_basic { "x-access-token:${secret}" } else { "Bearer ${secret}" };
        json!({
            "id": id, "match": {"host": host}, "header": "authorization", "value_template": template,
            "encoding": is_basic.then_some("basic"), "value_from": {"user_secret": name},
        })
    };
    // Where git and the API share a host, the API takes Basic credentials too.
    let mut injections = vec![injection("github-git", &host, true)];
    injections.extend((api != host).then(|| injection("github-api", &api, false)));
    if let Some(host) = raw_host {
        // The profile is shared, and another member's token may not be set for this host.
        let mut raw = injection("github-raw", host, false);
        raw["optional"] = true.into();
        injections.push(raw);
    }
    let is_private =
        host != GITHUB && needs_private_entry(team, &HostPattern::Exact(server.host.clone()));
    let private = Vec::from_iter(is_private.then(|| json!({"host": host})));
    let file = json!({"allowed_destinations": allowed, "secret_injections": injections, "private_hosts": private});
    Ok(Service {
        hosts: [host, api].into_iter().chain(raw_host.map(String::from)).collect(),
        headers: ["authorization".parse()?].into(),
        ..Service::new(name, ProfileFile::parse(file.to_string().as_bytes())?)
    })
}
