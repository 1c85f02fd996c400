//! Which URLs get a scoped token, and what a request to each of them does.

use serde_json::{Map, Value};

use super::lookup::{Lookup, Need, Subject};
use super::{GithubScope, Grant, refusal};
use crate::protocol::strict_json;
use crate::{Host, Name, Refusal, Target};

/// The parts of a repository's REST API that may be read in full. The rest holds settings, such as
/// hooks and keys, or leads to other repositories, such as forks.
const READABLE: [&str; 19] = [
    "assignees",
    "check-runs",
    "check-suites",
    "comments",
    "commits",
    "contents",
    "contributors",
    "git",
    "labels",
    "languages",
    "license",
    "milestones",
    "pulls",
    "readme",
    "releases",
    "statuses",
    "tags",
    "tarball",
    "zipball",
];

/// What a request that gets the token does.
#[derive(Debug, Clone, Copy)]
pub enum GithubOperation<'a> {
    /// It only reads, whatever its body.
    Read,
    /// It is a git push.
    Push(&'a Grant),
    /// It is a GraphQL request.
    Graphql,
    /// It is a REST request that may be allowed, depending on its JSON body.
    Write(RestWrite<'a>),
    /// It is for a repository in the scope, but is not something that the token may do there.
    Forbidden,
}

/// A REST request that may change something.
#[derive(Debug, Clone, Copy)]
pub struct RestWrite<'a> {
    grant: &'a Grant,
    /// The repository's owner and name. `None` if the URL gives only its number.
    repository: Option<[&'a str; 2]>,
    kind: Kind,
}

#[derive(Debug, Clone, Copy)]
enum Kind {
    LfsBatch,
    CreatePullRequest,
    EditPullRequest(u32),
    RequestReviewers(u32),
    CreateIssue,
    Comment,
}

impl GithubScope {
    /// What `target` does. `None` means that it is outside the scope, and does not get the token.
    pub fn operation<'a>(&'a self, target: &'a Target) -> Option<GithubOperation<'a>> {
        let (method, path) = target.request.as_ref()?;
        let method = if method.as_str() == "HEAD" { "GET" } else { method.as_str() };
        let host = &target.endpoint.host;
        let literal = self.operation_at(method, host, path.as_str());
        if !path.is_odd() {
            return literal;
        }
        // An odd path may only read, and only if it does so however GitHub takes it.
        let agrees = |reading: &[u8]| {
            matches!(
                (&literal, self.operation_at(method, host, &String::from_utf8_lossy(reading))),
                (None, None) | (Some(GithubOperation::Read), Some(GithubOperation::Read))
            )
        };
        let is_certain = path.readings().is_some_and(|mut all| all.all(agrees));
        if is_certain { literal } else { Some(GithubOperation::Forbidden) }
    }

    fn operation_at<'a>(
        &'a self,
        method: &str,
        host: &Host,
        path: &'a str,
    ) -> Option<GithubOperation<'a>> {
        let (api_host, rest_root) = self.api();
        let is_api = host.name() == Some(&api_host);
        if is_api && path == self.graphql_path() {
            return Some(if method == "POST" {
                GithubOperation::Graphql
            } else {
                GithubOperation::Forbidden
            });
        }
        let below =
            |root| path.strip_prefix(root).filter(|it: &&str| it.is_empty() || it.starts_with('/'));
        let is_raw_host = host.name() == Some("raw.githubusercontent.com")
            && self.host.name() == Some("github.com");
        let raw = if is_raw_host {
            below("")
        } else {
            below("/raw").filter(|_| is_api && *host == self.host)
        };
        if let Some(rest) = below(rest_root).filter(|_| is_api) {
            self.rest_operation(method, &segments(rest))
        } else if let Some(raw) = raw {
            let [owner, name, ..] = segments(raw)[..] else { return None };
            self.grant(owner, name).filter(|_| method == "GET").map(|_| GithubOperation::Read)
        } else if *host == self.host && below("/api").is_none() {
            self.git_operation(method, &segments(path))
        } else {
            None
        }
    }

    fn git_operation<'a>(&'a self, method: &str, path: &[&'a str]) -> Option<GithubOperation<'a>> {
        use GithubOperation::*;
        let [owner, name, rest @ ..] = path else { return None };
        let grant = self.grant(owner, name.strip_suffix(".git").unwrap_or(name))?;
        Some(match (method, rest) {
            ("GET", ["info", ..] | ["raw" | "archive", _, ..] | ["releases", "download", ..]) => {
                Read
            }
            ("POST", ["git-upload-pack"] | ["info", "lfs", "locks", "verify"]) => Read,
            ("POST", ["git-receive-pack"]) => Push(grant),
            ("POST", ["info", "lfs", "objects", "batch"]) => {
                Write(RestWrite { grant, repository: None, kind: Kind::LfsBatch })
            }
            // The web pages take no token.
            ("GET", _) => return None,
            _ => Forbidden,
        })
    }

    fn rest_operation<'a>(&'a self, method: &str, path: &[&'a str]) -> Option<GithubOperation<'a>> {
        use GithubOperation::*;
        let (grant, repository, rest) = match path {
            [] | ["meta" | "rate_limit"] if method == "GET" => return Some(Read),
            ["repos", owner, name, rest @ ..] => {
                (self.grant(owner, name)?, Some([*owner, *name]), rest)
            }
            ["repositories", id, rest @ ..] if method == "GET" => {
                (self.grant_by_id(id)?, None, rest)
            }
            _ => return None,
        };
        let kind = match (method, rest) {
            ("GET", _) => return Some(if is_readable(rest) { Read } else { Forbidden }),
            ("POST", ["pulls"]) => Some(Kind::CreatePullRequest),
            ("PATCH", ["pulls", n]) => number(n).map(Kind::EditPullRequest),
            ("POST" | "DELETE", ["pulls", n, "requested_reviewers"]) => {
                number(n).map(Kind::RequestReviewers)
            }
            ("POST", ["issues"]) => Some(Kind::CreateIssue),
            ("POST", ["issues", n, "comments"]) => number::<u32>(n).map(|_| Kind::Comment),
            _ => None,
        };
        Some(kind.map_or(Forbidden, |kind| Write(RestWrite { grant, repository, kind })))
    }

    fn grant_by_id(&self, id: &str) -> Option<&Grant> {
        let id = number(id)?;
        let mut grants = self.repositories.iter();
        let found = grants.find(|(name, grant)| grant.id == Some(id) || name.as_str() == "*");
        found.map(|(_, grant)| grant)
    }
}

impl GithubOperation<'_> {
    /// The refusal of a [`GithubOperation::Forbidden`].
    pub fn refusal() -> Refusal {
        refusal(
            "the token may only read code, issues and CI, push its own branches, open and edit its own \
             pull requests, open issues and comment",
        )
    }
}

impl RestWrite<'_> {
    /// Checks the body of a request by a sandbox of `member`.
    pub fn check(&self, member: &Name, body: &[u8]) -> Result<Lookup, Refusal> {
        let body = strict_json::object(body)?;
        let mut lookup = Lookup::default();
        let text = |field| body.get(field).and_then(Value::as_str).unwrap_or_default();
        if matches!(self.kind, Kind::LfsBatch) && text("operation") == "download" {
            return Ok(lookup);
        }
        self.grant.check_writable()?;
        let [owner, name] = self.repository.unwrap_or_default();
        let fields = match self.kind {
            Kind::LfsBatch => return Ok(lookup),
            Kind::CreatePullRequest => {
                super::lookup::check_head(self.grant, member, owner, text("head"))?;
                "title body head base draft maintainer_can_modify"
            }
            Kind::EditPullRequest(_) => "title body base maintainer_can_modify",
            Kind::RequestReviewers(_) => "reviewers team_reviewers",
            Kind::CreateIssue => "title body labels assignee assignees milestone type",
            Kind::Comment => "body",
        };
        if let Kind::EditPullRequest(number) | Kind::RequestReviewers(number) = self.kind {
            let subject = Subject::PullRequest { owner: owner.into(), name: name.into(), number };
            lookup.add(subject, Need::OwnPullRequest)?;
        }
        check_fields(&body, fields).map(|()| lookup)
    }
}

fn check_fields(body: &Map<String, Value>, allowed: &str) -> Result<(), Refusal> {
    match body.keys().all(|key| allowed.split(' ').any(|field| field == key)) {
        true => Ok(()),
        false => Err(refusal(format!("its body may only have {}", allowed.replace(' ', ", ")))),
    }
}

/// The path is not decoded, so an escaped name matches no entry of these lists.
fn is_readable(path: &[&str]) -> bool {
    let decoded =
        |part: &&str| percent_encoding::percent_decode_str(part).decode_utf8_lossy().to_lowercase();
    match path {
        [] | ["topics"] => true,
        ["actions", "runs" | "jobs" | "workflows" | "artifacts", ..] => true,
        // An issue's timeline, parent and dependencies show issues of other repositories.
        ["issues"] | ["issues", _] | ["issues", "comments", _] => true,
        ["issues", _, "comments" | "labels" | "events" | "reactions"] => true,
        ["branches", rest @ ..] => {
            !rest.iter().map(decoded).collect::<Vec<_>>().join("/").contains("/protection")
        }
        // `OWNER:BRANCH` would compare with a fork.
        ["compare", rest @ ..] => !rest.iter().any(|part| decoded(part).contains(':')),
        [first, ..] => READABLE.contains(first),
    }
}

fn segments(path: &str) -> Vec<&str> {
    path.split('/').filter(|segment| !segment.is_empty()).collect()
}

fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
}
