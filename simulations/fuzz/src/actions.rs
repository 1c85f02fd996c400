//! What a request would do: git's commands, MCP's messages, and requests to GitHub.

use serde_json::{Value, json};
use umbra_rules::{Actions, GithubOperation, GithubScope, McpMessages, Push, Target};

use crate::input::{fields, join};
use crate::samples::parsed;

/// The input is a URL and a body. Whatever is accepted, a simpler reading of it must agree.
pub fn check(input: &[u8]) -> bool {
    let [url, body] = fields(input);
    [push(body), mcp(body), github(&String::from_utf8_lossy(url), body)].contains(&true)
}

/// The result does not depend on how the body arrives, and no packet before the flush has a command
/// that was missed.
fn push(body: &[u8]) -> bool {
    let mut whole = Push::default();
    let outcome = whole.read(body);
    let mut split = Push::default();
    let in_two_parts = match split.read(&body[..body.len() / 2]) {
        Ok(false) => split.read(body),
        ended => ended,
    };
    assert_eq!((&outcome, &whole), (&in_two_parts, &split));
    if outcome != Ok(true) {
        return false;
    }
    let mut text = Vec::new();
    let mut rest = body;
    while let length @ 1.. = usize::from_str_radix(str::from_utf8(&rest[..4]).unwrap(), 16).unwrap()
    {
        let packet = &rest[4..length];
        text.extend(packet.split(|byte| *byte == 0).next().unwrap());
        text.push(b'\n');
        rest = &rest[length..];
    }
    let is_command =
        |line: &&[u8]| line.get(..40).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
    assert_eq!(text.split(|byte| *byte == b'\n').filter(is_command).count(), whole.updates.len());
    whole.rejection("a reason");
    true
}

fn mcp(body: &[u8]) -> bool {
    let Ok(messages) = McpMessages::parse(body) else { return false };
    // serde_json refuses some nesting and numbers that the gateway only skips.
    if let Ok(json) = serde_json::from_slice::<Value>(body) {
        let all = json.as_array().map_or(std::slice::from_ref(&json), Vec::as_slice);
        let calls = all.iter().filter(|message| message["method"] == "tools/call");
        assert_eq!(
            json!(Vec::from_iter(calls.map(|it| &it["params"]["name"]))),
            json!(messages.tools)
        );
    }
    messages.rejection("a reason");
    true
}

/// No request is allowed that could change anything in a read-only repository.
fn github(url: &str, body: &[u8]) -> bool {
    let grant = json!({"id": 7, "push_branches": [], "holds_pushes": false});
    let scope = json!({"host": "github.com", "repositories": {"acme/shop": grant}});
    let scope: GithubScope = serde_json::from_value(scope).unwrap();
    let Ok((Ok(target), _)) = Target::from_url(parsed("POST"), url) else { return false };
    let member = parsed("bob");
    match scope.operation(&target) {
        Some(GithubOperation::Graphql) => {
            let mut actions = Actions::default();
            let Ok(lookup) = scope.check_graphql(body, &mut actions) else { return false };
            let issue =
                json!({"__typename": "Issue", "repository": {"nameWithOwner": "acme/shop"}});
            let objects: Value =
                (0..100).map(|index| (format!("object{index}"), issue.clone())).collect();
            let response = json!({"data": objects}).to_string();
            let is_allowed = lookup.confirm(&scope, &member, response.as_bytes()).is_ok();
            assert!(!is_allowed || actions.mutations.iter().all(|name| name == "__typename"));
            true
        }
        Some(GithubOperation::Write(write)) => {
            let is_allowed = write.check(&member, body).is_ok();
            assert!(!is_allowed || url.contains("/info/lfs/objects/batch"));
            is_allowed
        }
        _ => false,
    }
}

/// One of each kind.
pub fn seeds() -> Vec<Vec<u8>> {
    let command = format!("{} {} refs/heads/a", "0".repeat(40), "1".repeat(40));
    let packets = |lines: &[&str]| {
        lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect::<String>()
            + "0000PACK"
    };
    let graphql = |query: &str| {
        let variables = json!({"q": "(\"a b\") repo:acme/shop", "input": {"subjectId": "a"}});
        (
            "https://api.github.com/graphql",
            json!({"query": query, "variables": variables}).to_string(),
        )
    };
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a"}});
    let seeds = [
        (
            "",
            packets(&[
                &format!("shallow {}", "2".repeat(40)),
                &format!("{command}\0report-status side-band"),
            ]),
        ),
        (
            "",
            packets(&[
                "push-cert\0report-status",
                "\n",
                &format!("{command}\n"),
                "push-cert-end\n",
            ]),
        ),
        ("", call.to_string()),
        ("", json!([call, {"jsonrpc": "2.0", "method": "ping"}]).to_string()),
        (
            "https://github.com/acme/shop.git/info/lfs/objects/batch",
            r#"{"operation": "download"}"#.into(),
        ),
        graphql(
            r#"query($n: String = "shop") { a: repository(owner: "acme", name: $n) { ...A } } fragment A on B { owner { id } }"#,
        ),
        graphql(
            r#"query($q: String) { search(query: $q, type: ISSUE) { ... on A { id } } nodes(ids: ["a"]) { id } }"#,
        ),
        graphql("mutation($input: I!) { addComment(input: $input) { subject { id } } }"),
    ];
    seeds.iter().map(|(url, body)| join(&[url.as_bytes(), body.as_bytes()])).collect()
}
