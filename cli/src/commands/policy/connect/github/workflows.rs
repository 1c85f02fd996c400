//! Whether a GitHub Actions workflow would give an agent's branch secrets or write access.
//!
//! When in doubt, the answer is that it would. The cost of that is an approval for each push.

use std::collections::BTreeSet;

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::{Yaml, YamlLoader};

use crate::output::list;

/// The events that a push, a pull request or a comment causes, directly or through another workflow.
const EVENTS: [&str; 6] =
    ["push", "create", "pull_request", "pull_request_target", "issue_comment", "workflow_run"];
const MAX_DEPTH: usize = 64;
/// The most values in a workflow once its aliases are expanded.
const MAX_VALUES: usize = 200_000;

/// What `text` would give a branch that matches one of `branches`, as a phrase, if anything.
/// `is_read_only` says whether the repository's default permissions are known to be read-only.
pub(super) fn risk(text: &str, branches: &[String], is_read_only: bool) -> Option<String> {
    let Some(workflow) = parse(text) else { return Some("cannot be read".into()) };
    let is_triggered = |event: &&str| match &workflow["on"] {
        Yaml::Hash(events) => events.get(&Yaml::String((*event).into())).is_some_and(|filters| {
            *event != "push" || branches.iter().any(|branch| may_run_for(filters, branch))
        }),
        events => strings(events).contains(event),
    };
    let events = Vec::from_iter(EVENTS.into_iter().filter(is_triggered));
    let jobs =
        Vec::from_iter(workflow["jobs"].as_hash().into_iter().flat_map(|jobs| jobs.values()));
    let mut gains = BTreeSet::from_iter(strings(&workflow).into_iter().flat_map(secrets));
    for job in jobs {
        gains.extend((job["secrets"].as_str() == Some("inherit")).then(|| "all secrets".into()));
        let permissions =
            [job, &workflow].map(|it| &it["permissions"]).into_iter().find(|it| !it.is_badvalue());
        gains.extend(match permissions {
            Some(given) => strings(given)
                .iter()
                .any(|it| it.starts_with("write"))
                .then(|| "write access".into()),
            None if is_read_only => None,
            None => {
                Some("the repository's default permissions, which may include write access".into())
            }
        });
    }
    (!events.is_empty() && !gains.is_empty())
        .then(|| format!("runs on {}, with {}", list(events), list(gains)))
}

fn parse(text: &str) -> Option<Yaml> {
    // The loader recurses and copies aliases, so its work is measured first.
    let mut parser = Parser::new_from_str(text);
    let mut sizes = std::collections::HashMap::new();
    let mut open = Vec::new();
    let mut values = 0;
    while open.len() <= MAX_DEPTH && values <= MAX_VALUES {
        match parser.next_token().ok()?.0 {
            Event::StreamEnd => {
                return YamlLoader::load_from_str(text).ok()?.pop().filter(Yaml::is_hash);
            }
            Event::MappingStart(anchor, _) | Event::SequenceStart(anchor, _) => {
                open.push((anchor, values))
            }
            Event::MappingEnd | Event::SequenceEnd => {
                let (anchor, start) = open.pop()?;
                sizes.insert(anchor, values - start);
            }
            Event::Scalar(text, _, anchor, _) => {
                values += text.len() / 64;
                sizes.insert(anchor, text.len() / 64);
            }
            Event::Alias(anchor) => values += sizes.get(&anchor)?,
            _ => {}
        }
        values += 1;
    }
    None
}

/// Every string value in `yaml`, at any depth.
fn strings(yaml: &Yaml) -> Vec<&str> {
    match yaml {
        Yaml::String(text) => vec![text],
        Yaml::Array(elements) => elements.iter().flat_map(strings).collect(),
        Yaml::Hash(entries) => entries.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

/// The secrets that the expressions in `text` use. The job's own token is covered by its permissions.
fn secrets(text: &str) -> Vec<String> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let expressions =
        text.split("${{").skip(1).map(|rest| rest.rsplit_once("}}").map_or(rest, |it| it.0));
    let words = expressions.flat_map(|it| it.split(move |c| !is_name(c))).map(str::to_uppercase);
    let uses = words.filter_map(|word| match word.strip_prefix("SECRETS")? {
        "" | "." => Some("all secrets".into()),
        ".GITHUB_TOKEN" => None,
        name => Some(format!("the secret {}", name.strip_prefix('.')?)),
    });
    uses.collect()
}

/// Whether a `push` with these filters could run for some branch that matches the pattern `branch`.
fn may_run_for(filters: &Yaml, branch: &str) -> bool {
    let has = |filter: &str| !filters[filter].is_badvalue();
    let start = branch.split('*').next().unwrap_or_default();
    if has("branches") {
        strings(&filters["branches"]).iter().filter(|filter| !filter.starts_with('!')).any(
            |filter| {
                // `?` and `+` apply to the character before them, which is therefore not certain either.
                let Some(end) = filter.find(['*', '?', '+', '[', '\\']) else {
                    return if start == branch {
                        *filter == branch
                    } else {
                        filter.starts_with(start)
                    };
                };
                let literal = &filter[..filter.floor_char_boundary(
                    end.saturating_sub(usize::from(filter[end..].starts_with('?'))),
                )];
                literal.starts_with(start) || start.starts_with(literal)
            },
        )
    } else if has("branches-ignore") {
        let covers =
            |filter: &&str| filter.strip_suffix("**").is_some_and(|it| start.starts_with(it));
        !strings(&filters["branches-ignore"]).iter().any(covers)
    } else {
        !has("tags") && !has("tags-ignore")
    }
}

#[cfg(test)]
mod tests {
    fn risk(on: &str, job: &str) -> Option<String> {
        let text =
            format!("on: {on}\njobs:\n  test:\n    {job}\n    # ${{{{ secrets.IN_A_COMMENT }}}}");
        super::risk(&text, &["umbra/bob/*".into()], true)
    }

    #[test]
    fn a_workflow_is_a_risk_only_if_the_agent_can_start_it_and_it_has_secrets_or_write_access() {
        let deploy = "env: { KEY: '${{ Secrets.deploy_key }}' }";
        assert_eq!(
            risk("[push, schedule]", deploy).unwrap(),
            "runs on push, with the secret DEPLOY_KEY"
        );
        for on in [
            "pull_request_target",
            "{ push: null }",
            "{ push: { branches: ['**'] } }",
            "{ push: { branches: [umbra/bob/a] } }",
        ] {
            assert!(risk(on, deploy).is_some(), "{on}");
        }
        for on in [
            "release",
            "{ push: { branches: [main, 'release/*'] } }",
            "{ push: { tags: [v*] } }",
            "{ push: { branches-ignore: ['umbra/**'] } }",
        ] {
            assert_eq!(risk(on, deploy), None, "{on}");
        }
        for job in [
            "permissions: write-all",
            "permissions: { id-token: write }",
            "secrets: inherit",
            "run: ${{ toJSON(secrets) }}",
            "run: ${{ secrets['A'] }}",
        ] {
            assert!(risk("push", job).is_some(), "{job}");
        }
        for job in
            ["permissions: { contents: read }", "run: echo secrets ${{ secrets.GITHUB_TOKEN }}"]
        {
            assert_eq!(risk("push", job), None, "{job}");
        }
        let plain = "on: push\njobs: { test: { run: make } }";
        assert!(super::risk(plain, &["a".into()], false).unwrap().contains("default permissions"));
    }

    #[test]
    fn a_workflow_that_is_too_deep_or_expands_too_far_counts_as_a_risk() {
        let doubling = |count: usize| {
            let lines = (1..count).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
            format!("a0: &a0 a\n{}", lines.collect::<String>())
        };
        let nested = |depth: usize| format!("a:\n{}a", "- ".repeat(depth));
        let risks = [doubling(10), nested(60), doubling(100), nested(100_000), "{".into()];
        assert_eq!(
            risks.map(|it| super::risk(&it, &[], true).is_some()),
            [false, false, true, true, true]
        );
    }
}
