//! The gateway lists the fields that a query may follow by their names alone. This walks GitHub's
//! published schema to find out where those names lead.

use std::collections::{BTreeSet, HashMap, VecDeque};

use serde_json::{Value, json};
use umbra_rules::{Actions, GithubScope};

use crate::harness::tools;

/// The types that a query may read in full, without the suffixes `Connection` and `Edge`. Each has
/// been checked to belong to the repository from which it is reached.
const INSIDE: &str = "AutoMergeRequest Blob CheckAnnotation CheckRun CheckRunStateCount CheckStep \
    CheckSuite Commit CommitComment Discussion DiscussionComment Issue IssueComment \
    IssueDependenciesSummary IssueTemplate Label Language License Milestone PageInfo PlanningStatus \
    PullRequest PullRequestChangedFile PullRequestCommit PullRequestReview PullRequestReviewComment \
    PullRequestReviewThread PullRequestTemplate ReactionGroup Ref Release ReleaseAsset Repository \
    ReviewRequest Status StatusCheckRollup StatusContext StatusContextStateCount SubIssuesSummary Tag \
    Tree TreeEntry Workflow WorkflowRun WorkflowRunFile";

/// The type of a field, without its lists.
fn named(kind: &Value) -> &str {
    kind["name"].as_str().unwrap_or_else(|| named(&kind["ofType"]))
}

fn list<'a>(value: &'a Value, field: &str) -> impl Iterator<Item = &'a Value> {
    value[field].as_array().into_iter().flatten()
}

#[test]
fn no_path_that_the_gateway_allows_leads_out_of_a_repository() {
    let file = tools::npm_folder("github").join("node_modules/@octokit/graphql-schema/schema.json");
    let schema: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let types: HashMap<&str, &Value> =
        list(&schema["__schema"], "types").map(|it| (named(it), it)).collect();
    let scope = json!({"host": "github.com", "repositories": {"*": {"id": null, "push_branches": [], "holds_pushes": false}}});
    let scope: GithubScope = serde_json::from_value(scope).unwrap();
    // Only an object that may be read in full accepts a scalar that is on no list.
    let is_inside = |path: &[&str]| {
        let fields =
            path.iter().rfold("anyScalar".into(), |inner, field| format!("{field} {{ {inner} }}"));
        let query = format!(r#"{{ repository(owner: "a", name: "b") {{ {fields} }} }}"#);
        scope
            .check_graphql(json!({"query": query}).to_string().as_bytes(), &mut Actions::default())
            .is_ok()
    };

    let mut reached = BTreeSet::new();
    let mut pending = VecDeque::from([("Repository", Vec::new())]);
    while let Some((name, path)) = pending.pop_front() {
        if !reached.insert(name) {
            continue;
        }
        pending.extend(list(types[name], "possibleTypes").map(|it| (named(it), path.clone())));
        for field in list(types[name], "fields") {
            let target = named(&field["type"]);
            let path = [&path[..], &[named(field)]].concat();
            let is_scalar = ["SCALAR", "ENUM"].contains(&types[target]["kind"].as_str().unwrap());
            if !is_scalar && is_inside(&path) {
                assert_ne!(target, "Repository", "{path:?} could be another repository");
                pending.push_back((target, path));
            }
        }
    }
    let objects = reached.into_iter().filter(|name| types[name]["kind"] == "OBJECT");
    let objects = objects.filter(|name| !name.ends_with("Connection") && !name.ends_with("Edge"));
    assert_eq!(Vec::from_iter(objects).join(" "), INSIDE);
}
