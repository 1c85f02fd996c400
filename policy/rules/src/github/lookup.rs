//! Asking GitHub what the objects that a request names are.
//!
//! A node id does not show which repository it belongs to, nor a pull request's number whose it is.
//! So before it forwards such a request, the gateway sends GitHub a query of its own.

use serde_json::{Map, Value, json};

use super::{GithubScope, Grant, refusal};
use crate::protocol::git::is_ref_name;
use crate::{Name, Refusal};

const MAX_OBJECTS: usize = 100;
const FRAGMENT: &str = "fragment Facts on Node { __typename \
    ... on Repository { nameWithOwner } \
    ... on RepositoryNode { repository { nameWithOwner } } \
    ... on Label { repository { nameWithOwner } } \
    ... on Milestone { repository { nameWithOwner } } \
    ... on Issue { viewerDidAuthor } \
    ... on PullRequest { headRefName headRepository { nameWithOwner } } }";
/// The types that may be named by their id.
const TYPES: [&str; 8] = [
    "Repository",
    "Issue",
    "IssueComment",
    "PullRequest",
    "PullRequestReview",
    "PullRequestReviewComment",
    "Label",
    "Milestone",
];

#[derive(Debug, Clone)]
pub(super) enum Subject {
    Node(String),
    PullRequest { owner: String, name: String, number: u32 },
}

/// What an object must be for the request to be allowed.
#[derive(Debug, Clone)]
pub(super) enum Need {
    /// In a repository of the scope.
    Readable,
    /// In one that is not read-only.
    Writable,
    /// A repository in which a pull request may be opened from this head.
    BaseFor(String),
    /// A pull request from a branch that the sandbox may push.
    OwnPullRequest,
    /// That, or an issue that the token's account has opened.
    OwnPullRequestOrIssue,
    /// A user or a team, but no bot.
    Person,
}

/// The objects that GitHub must vouch for before a request is forwarded.
#[derive(Debug, Clone, Default)]
#[must_use = "the request is allowed only once the lookup is confirmed"]
pub struct Lookup(Vec<(Subject, Need)>);

impl Lookup {
    pub(super) fn add(&mut self, subject: Subject, need: Need) -> Result<(), Refusal> {
        if self.0.len() == MAX_OBJECTS {
            return Err(refusal("it has more than 100 node ids"));
        }
        self.0.push((subject, need));
        Ok(())
    }

    /// Whether the request names no such object.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The body of the GraphQL request to send.
    pub fn query(&self) -> Vec<u8> {
        let mut declarations = String::new();
        let mut fields = String::new();
        let mut variables = Map::new();
        for (index, (subject, _)) in self.0.iter().enumerate() {
            let mut variable = |prefix: &str, kind: &str, value: Value| {
                declarations += &format!("${prefix}{index}: {kind}! ");
                variables.insert(format!("{prefix}{index}"), value);
                format!("{prefix}: ${prefix}{index}")
            };
            let field = match subject {
                Subject::Node(id) => {
                    format!("node({}) {{ ...Facts }}", variable("id", "ID", json!(id)))
                }
                Subject::PullRequest { owner, name, number } => {
                    let owner = variable("owner", "String", json!(owner));
                    let name = variable("name", "String", json!(name));
                    let number = variable("number", "Int", json!(number));
                    format!(
                        "repository({owner}, {name}) {{ pullRequest({number}) {{ ...Facts }} }}"
                    )
                }
            };
            fields += &format!("object{index}: {field} ");
        }
        let query = format!("query UmbraLookup({declarations}) {{ {fields}}} {FRAGMENT}");
        json!({"query": query, "variables": variables}).to_string().into()
    }

    /// Checks GitHub's response to [`Self::query`], for a sandbox of `member`.
    pub fn confirm(
        &self,
        scope: &GithubScope,
        member: &Name,
        response: &[u8],
    ) -> Result<(), Refusal> {
        let response: Value = serde_json::from_slice(response).unwrap_or_default();
        for (index, (subject, need)) in self.0.iter().enumerate() {
            let object = &response["data"][format!("object{index}")];
            let object =
                if let Subject::Node(_) = subject { object } else { &object["pullRequest"] };
            need.check(scope, member, object)?;
        }
        Ok(())
    }
}

impl Need {
    fn check(&self, scope: &GithubScope, member: &Name, object: &Value) -> Result<(), Refusal> {
        let kind = object["__typename"].as_str().unwrap_or_default();
        if matches!(self, Self::Person) && ["User", "Team"].contains(&kind) {
            return Ok(());
        }
        let repository = if kind == "Repository" { object } else { &object["repository"] };
        let repository = repository["nameWithOwner"].as_str().unwrap_or_default();
        // An unknown id gets the same refusal as a foreign one, so that neither can be probed for.
        let grant = scope.grant_for(repository).filter(|_| TYPES.contains(&kind));
        let grant = grant.ok_or_else(|| scope.refuse_outside())?;
        let has_own_head = || {
            let head = scope.grant_for(object["headRepository"]["nameWithOwner"].as_str()?)?;
            Some(head.is_own_branch(member, object["headRefName"].as_str()?))
        };
        if !matches!(self, Self::Readable) {
            grant.check_writable()?;
        }
        match self {
            Self::Readable | Self::Writable => Ok(()),
            Self::Person => Err(scope.refuse_outside()),
            Self::BaseFor(head) => {
                check_head(grant, member, repository.split('/').next().unwrap_or_default(), head)
            }
            Self::OwnPullRequestOrIssue if kind == "Issue" && object["viewerDidAuthor"] == true => {
                Ok(())
            }
            _ if has_own_head() == Some(true) => Ok(()),
            _ => Err(refusal(
                "it edits something other than a pull request from this sandbox's branches",
            )),
        }
    }
}

/// Checks the head of a new pull request in a repository of `owner`. A head is `BRANCH` or
/// `OWNER:BRANCH`. One in another owner's fork would make that fork's content readable here.
pub(super) fn check_head(
    grant: &Grant,
    member: &Name,
    owner: &str,
    head: &str,
) -> Result<(), Refusal> {
    let (head_owner, branch) = head.split_once(':').unwrap_or((owner, head));
    if head_owner.eq_ignore_ascii_case(owner)
        && is_ref_name(branch)
        && grant.is_own_branch(member, branch)
    {
        return Ok(());
    }
    let own = Vec::from_iter(grant.push_branches.iter().map(|it| it.for_member(Some(member))));
    Err(refusal(format!("a pull request must come from {} in the same repository", own.join(", "))))
}
