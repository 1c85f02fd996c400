//! Which fields of GitHub's GraphQL schema a query may follow from an object in a repository.
//!
//! The schema links everything: from an issue to its author, and on to all of that person's
//! repositories. So a query may follow only the fields listed here. They are listed by name alone,
//! which makes the types in fragments irrelevant. `tests/github/schema.rs` walks the published schema
//! to check where these names can lead.

use std::collections::{HashMap, HashSet};

use apollo_parser::cst::SelectionSet;

use super::refusal;
use crate::Refusal;
use crate::protocol::graphql::{Document, Field};

/// How much of an object a query may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Access {
    /// The object belongs to a repository in the scope.
    Inside,
    /// The object is outside, and only its name and id may be read. An example is an author.
    Identity,
    /// As `Identity`, and also its title. This is for links that only people can make, such as an
    /// issue's parent. An agent could link any issue by writing "Fixes OWNER/REPO#1".
    Summary,
    /// The object describes the schema or the rate limit, and leads to nothing else.
    Metadata,
}

/// Fields that lead from an object in a repository to others in the same repository.
const INSIDE: &str = "nodes edges node pageInfo \
    issue issues issueOrPullRequest issueTemplates issueDependenciesSummary subIssuesSummary \
    pullRequest pullRequests pullRequestTemplates autoMergeRequest files \
    comments commentEdge subject labelable assignable reactionGroups label labels milestone milestones \
    reviews latestReviews latestOpinionatedReviews reviewThreads reviewRequests pullRequestReview replyTo \
    commit commits mergeCommit potentialMergeCommit originalCommit parents history \
    ref refs baseRef defaultBranchRef target object tree entries file \
    status statusCheckRollup contexts checkRunCountsByState statusContextCountsByState \
    checkSuite checkSuites checkRuns annotations steps workflowRun workflow \
    release releases latestRelease releaseAssets languages primaryLanguage licenseInfo";

const TO_IDENTITY: &str = "author authors committer editor mergedBy enabledBy actor creator user users \
    assignees assignedActors assignableUsers suggestedActors requestedReviewer onBehalfOf app \
    owner repository baseRepository headRepository headRepositoryOwner headRef \
    closingIssuesReferences closedByPullRequestsReferences";

const TO_SUMMARY: &str = "parent templateRepository subIssues blockedBy blocking \
    issueType issueTypes projectItems projectCards";

/// Scalars of a repository that are a credential, or describe the token's account.
const PRIVATE: &str = "tempCloneToken viewerDefaultCommitEmail viewerPossibleCommitEmails";

const IDENTITY: &str = "__typename id databaseId login name nameWithOwner slug combinedSlug number url \
    avatarUrl email date nodes edges node owner organization user repository \
    totalCount cursor pageInfo hasNextPage hasPreviousPage startCursor endCursor";

/// `gh` reads the last line of a fork's parent.
const SUMMARY: &str = "title description state color project column fieldValueByName optionId \
    sshUrl defaultBranchRef hasIssuesEnabled hasWikiEnabled viewerPermission";

const PAGING: &str = "first last after before";

fn has(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

impl Access {
    /// The access to the value of `field`, or `None` if the field may not be read.
    fn through(self, field: &Field) -> Option<Self> {
        let name = field.name.as_str();
        match self {
            Self::Metadata => Some(self),
            Self::Inside if field.selection().is_none() => {
                Some(self).filter(|_| !has(PRIVATE, name))
            }
            Self::Inside if has(INSIDE, name) => Some(self),
            Self::Inside if has(TO_IDENTITY, name) => Some(Self::Identity),
            Self::Inside => Some(Self::Summary).filter(|_| has(TO_SUMMARY, name)),
            Self::Identity | Self::Summary => {
                let is_listed =
                    has(IDENTITY, name) || (self == Self::Summary && has(SUMMARY, name));
                // With an argument, `repository` or `organization` would find any other one.
                let finds_nothing = field.argument_names().all(|it| has(PAGING, &it))
                    || ["avatarUrl", "fieldValueByName"].contains(&name);
                Some(self).filter(|_| is_listed && finds_nothing)
            }
        }
    }
}

/// Checks everything that is selected below the top-level fields. Each comes with the access to its
/// own value.
pub(super) fn check(
    document: &Document,
    mut pending: Vec<(SelectionSet, Access)>,
) -> Result<(), Refusal> {
    let mut seen_fragments: HashMap<Access, HashSet<String>> = HashMap::new();
    while let Some((selection, access)) = pending.pop() {
        for field in document.fields(selection, seen_fragments.entry(access).or_default())? {
            let Some(next) = access.through(&field) else {
                let name = field.name;
                return Err(refusal(format!(
                    "its field {name} could read something outside the token's repositories"
                )));
            };
            pending.extend(field.selection().map(|selection| (selection, next)));
        }
    }
    Ok(())
}
