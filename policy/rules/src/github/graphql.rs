//! Confining a GraphQL request: where its queries may start, and which mutations it may run.

use serde_json::{Map, Value};

use super::fields::{self, Access};
use super::lookup::{Lookup, Need, Subject};
use super::{GithubScope, refusal, search};
use crate::protocol::graphql::{Document, RootField};
use crate::{Actions, Refusal};

/// A mutation that the token may run.
struct Mutation {
    name: &'static str,
    /// The input field with the id of the object that it changes, and what that object must be.
    subject: (&'static str, Need),
    /// Its other input fields. Those that hold ids are also in [`need_of`].
    inputs: &'static str,
}

const MUTATIONS: [Mutation; 11] = [
    Mutation {
        name: "createPullRequest",
        subject: ("repositoryId", Need::Writable),
        inputs: "title body draft baseRefName headRefName headRepositoryId maintainerCanModify",
    },
    Mutation {
        name: "updatePullRequest",
        subject: ("pullRequestId", Need::OwnPullRequest),
        inputs: "title body baseRefName maintainerCanModify labelIds milestoneId assigneeIds",
    },
    Mutation {
        name: "markPullRequestReadyForReview",
        subject: ("pullRequestId", Need::OwnPullRequest),
        inputs: "",
    },
    Mutation {
        name: "convertPullRequestToDraft",
        subject: ("pullRequestId", Need::OwnPullRequest),
        inputs: "",
    },
    Mutation {
        name: "addLabelsToLabelable",
        subject: ("labelableId", Need::OwnPullRequest),
        inputs: "labelIds",
    },
    Mutation {
        name: "removeLabelsFromLabelable",
        subject: ("labelableId", Need::OwnPullRequest),
        inputs: "labelIds",
    },
    Mutation {
        name: "requestReviews",
        subject: ("pullRequestId", Need::OwnPullRequest),
        inputs: "userIds teamIds union",
    },
    Mutation {
        name: "requestReviewsByLogin",
        subject: ("pullRequestId", Need::OwnPullRequest),
        inputs: "userLogins teamSlugs union",
    },
    Mutation {
        name: "replaceActorsForAssignable",
        subject: ("assignableId", Need::OwnPullRequestOrIssue),
        inputs: "actorIds actorLogins",
    },
    Mutation {
        name: "createIssue",
        subject: ("repositoryId", Need::Writable),
        inputs: "title body issueTemplate labelIds milestoneId assigneeIds",
    },
    Mutation { name: "addComment", subject: ("subjectId", Need::Writable), inputs: "body" },
];

/// What the ids in an input field must name, if the field holds ids.
fn need_of(input: &str) -> Option<Need> {
    match input {
        "labelIds" | "milestoneId" => Some(Need::Readable),
        "headRepositoryId" => Some(Need::Writable),
        "assigneeIds" | "actorIds" | "userIds" | "teamIds" => Some(Need::Person),
        _ => None,
    }
}

impl GithubScope {
    /// Checks the body of a GraphQL request, and adds its mutations to `actions`.
    pub fn check_graphql(&self, body: &[u8], actions: &mut Actions) -> Result<Lookup, Refusal> {
        let document = Document::parse(body)?;
        actions.mutations = document.mutations();
        let mut lookup = Lookup::default();
        let mut selections = Vec::new();
        for operation in &document.operations {
            for root in &operation.fields {
                let access = match operation.is_mutation && root.field.name != "__typename" {
                    true => self.check_mutation(root, &mut lookup).map(|()| Access::Inside)?,
                    false => self.check_query(root, &mut lookup)?,
                };
                selections.extend(root.field.selection().map(|selection| (selection, access)));
            }
        }
        fields::check(&document, selections).map(|()| lookup)
    }

    fn check_query(&self, root: &RootField, lookup: &mut Lookup) -> Result<Access, Refusal> {
        let argument = |name| root.arguments.get(name).unwrap_or(&Value::Null);
        let text = |name| argument(name).as_str().unwrap_or_default();
        match root.field.name.as_str() {
            "__typename" | "__type" | "__schema" | "rateLimit" => return Ok(Access::Metadata),
            "viewer" => return Ok(Access::Identity),
            "repository" if self.grant(text("owner"), text("name")).is_some() => {}
            "repository" => return Err(self.refuse_outside()),
            "node" => add_ids(lookup, argument("id"), &Need::Readable)?,
            "nodes" => add_ids(lookup, argument("ids"), &Need::Readable)?,
            "search" if ["ISSUE", "ISSUE_ADVANCED"].contains(&text("type")) => {
                let repository = search::repository(text("query")).map_err(refusal)?;
                self.grant_for(repository).ok_or_else(|| self.refuse_outside())?;
            }
            name => {
                return Err(refusal(format!("its field {name} does not start at a repository")));
            }
        }
        Ok(Access::Inside)
    }

    fn check_mutation(&self, root: &RootField, lookup: &mut Lookup) -> Result<(), Refusal> {
        let name = &root.field.name;
        let Some(mutation) = MUTATIONS.iter().find(|mutation| mutation.name == name) else {
            return Err(refusal(format!(
                "the token may not run {name}; it may open and edit its own pull requests, open issues and comment"
            )));
        };
        let no_input = Map::new();
        let input = root.arguments.get("input").and_then(Value::as_object).unwrap_or(&no_input);
        let (subject, need) = &mutation.subject;
        let need = match input.get("headRefName").and_then(Value::as_str) {
            head if name == "createPullRequest" => &Need::BaseFor(head.unwrap_or_default().into()),
            _ => need,
        };
        add_ids(lookup, input.get(*subject).unwrap_or(&Value::Null), need)?;
        let is_unset =
            |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
        for (field, value) in input {
            if field == subject || field == "clientMutationId" || is_unset(value) {
                continue;
            } else if !mutation.inputs.split(' ').any(|listed| listed == field) {
                let listed = mutation.inputs.replace(' ', ", ");
                return Err(refusal(format!("{name} may only set {listed}")));
            }
            need_of(field).map_or(Ok(()), |need| add_ids(lookup, value, &need))?;
        }
        Ok(())
    }
}

/// Adds one node id, or a list of them.
fn add_ids(lookup: &mut Lookup, ids: &Value, need: &Need) -> Result<(), Refusal> {
    for id in ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice) {
        // An id in these characters reads the same under any handling of escapes.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-=+/".contains(c);
        let id = id.as_str().filter(|id| id.len() <= 256 && id.chars().all(is_plain));
        let id = id.ok_or_else(|| refusal("it lacks a node id, or has a malformed one"))?;
        lookup.add(Subject::Node(id.into()), need.clone())?;
    }
    Ok(())
}
