//! What a scoped token may do. `tests/github/` runs the real `gh` and walks the real schema.

use serde_json::{Value, json};

use super::*;
use crate::{Actions, Target};

fn scope(host: &str) -> GithubScope {
    let grant = |id, branches: &[&str]| Grant {
        id: Some(id),
        push_branches: branches.iter().map(|it| it.parse().unwrap()).collect(),
        holds_pushes: false,
    };
    let repositories = [
        ("Acme/Shop".parse().unwrap(), grant(7, &["umbra/{member}/*"])),
        ("acme/docs".parse().unwrap(), grant(8, &[])),
    ];
    GithubScope { host: host.parse().unwrap(), repositories: repositories.into() }
}

fn bob() -> Name {
    "bob".parse().unwrap()
}

/// `allowed`, `refused`, `lookup` if GitHub must be asked, or `outside` if the token is left out.
fn rest(host: &str, request: &str, body: &Value) -> &'static str {
    let (method, url) = request.split_once(' ').unwrap();
    let target =
        Target::from_url(method.parse().unwrap(), &format!("https://{url}")).unwrap().0.unwrap();
    match scope(host).operation(&target) {
        None => "outside",
        Some(GithubOperation::Forbidden) => "refused",
        Some(GithubOperation::Write(write)) => {
            match write.check(&bob(), body.to_string().as_bytes()) {
                Ok(lookup) if lookup.is_empty() => "allowed",
                Ok(_) => "lookup",
                Err(_) => "refused",
            }
        }
        Some(_) => "allowed",
    }
}

#[test]
fn the_rest_api_gives_reading_and_proposing_and_nothing_else() {
    let shop = |requests: &str, body: Value, expected: &str| {
        for request in requests.split(", ") {
            let cloud = request.replace(' ', " api.github.com/repos/ACME/shop");
            let server = request.replace(' ', " git.test/api/v3/repos/acme/shop");
            assert_eq!(rest("github.com", &cloud, &body), expected, "{request}");
            assert_eq!(rest("git.test", &server, &body), expected, "{request}");
        }
    };
    let reads = "GET , GET /pulls/1/files, HEAD /contents/a%20b, GET /actions/runs/1/logs, \
        GET /issues/1/comments, GET /branches/umbra%2Fbob%2Fa, GET /compare/main...a, GET /releases/assets/1, \
        GET /contents/100%25, GET /contents/a%2Erb";
    shop(reads, json!({}), "allowed");
    let forbidden = "DELETE , PATCH , POST /transfer, PUT /contents/a, POST /git/refs, \
        PATCH /git/refs/heads/main, POST /merges, PUT /pulls/1/merge, POST /pulls/1/reviews, POST /pulls/1, \
        PUT /pulls/1/update-branch, POST /releases, POST /dispatches, POST /actions/workflows/1/dispatches, \
        POST /actions/runs/1/rerun, POST /statuses/a, POST /hooks, GET /hooks, GET /%68ooks, GET /keys, \
        GET /collaborators, GET /actions/secrets, GET /secret-scanning/alerts, GET /issues/1/timeline, \
        GET /branches/main/protection, GET /branches/main%2F%70rotection, GET /compare/main...eve%3Amain, \
        PATCH /issues/1, POST /issues/comments/1, POST /forks, GET /contents/../hooks, \
        GET /contents/%2e%2e/%2e%2e/other, GET /branches/main/./protection, GET /./keys, POST //issues";
    shop(forbidden, json!({}), "refused");
    shop("POST /issues, POST /issues/1/comments", json!({"body": "a"}), "allowed");
    shop("POST /pulls", json!({"head": "acme:umbra/bob/a", "base": "main"}), "allowed");
    for head in ["main", "umbra/eve/a", "eve:umbra/bob/a", "umbra/bob/a:main"] {
        shop("POST /pulls", json!({"head": head}), "refused");
    }
    shop("POST /pulls", json!({"head": "umbra/bob/a", "issue": 1}), "refused");
    shop("PATCH /pulls/1", json!({"title": "a"}), "lookup");
    shop("PATCH /pulls/1", json!({"state": "closed"}), "refused");
}

#[test]
fn the_token_goes_only_to_its_own_repositories_and_a_read_only_one_changes_nothing() {
    for (request, operation, expected) in [
        ("GET api.github.com/repositories/7/issues", "", "allowed"),
        ("GET api.github.com/repositories/7/keys", "", "refused"),
        ("GET api.github.com/repositories/9/issues", "", "outside"),
        ("GET api.github.com/repos/acme/shop2", "", "outside"),
        ("GET api.github.com/user/keys", "", "outside"),
        ("POST api.github.com/gists", "", "outside"),
        ("GET raw.githubusercontent.com/acme/shop/main/a", "", "allowed"),
        ("GET raw.githubusercontent.com/acme/other/main/a", "", "outside"),
        ("GET github.com/acme/shop.wiki.git/info/refs", "", "outside"),
        ("POST github.com/acme/shop.git/info/lfs/objects/batch", "upload", "allowed"),
        ("POST github.com/acme/shop.git/info/lfs/locks/1/unlock", "", "refused"),
        ("POST github.com/acme/shop.git/git-receive-p%61ck", "", "refused"),
        ("POST github.com/acme/docs.git/info/lfs/objects/batch", "download", "allowed"),
        ("POST github.com/acme/docs.git/info/lfs/objects/batch", "upload", "refused"),
    ] {
        assert_eq!(
            rest("github.com", request, &json!({"operation": operation})),
            expected,
            "{request}"
        );
    }
    let comment = "POST api.github.com/repos/acme/docs/issues/1/comments";
    assert_eq!(rest("github.com", comment, &json!({"body": "a"})), "refused");
}

fn graphql(query: &str, variables: Value) -> Result<Lookup, Refusal> {
    let body = json!({"query": query, "variables": variables}).to_string();
    scope("github.com").check_graphql(body.as_bytes(), &mut Actions::default())
}

#[test]
fn a_query_stays_in_its_repository_whatever_aliases_fragments_and_variables_it_uses() {
    let in_shop =
        |fields: &str| format!(r#"{{ repository(owner: "acme", name: "shop") {{ {fields} }} }}"#);
    let by_name =
        r#"query($name: String = "shop") { repository(owner: "acme", name: $name) { id } }"#;
    for query in [
        in_shop("issues(first: 1) { nodes { body author { login ... on User { id } } } }"),
        in_shop("...A") + "fragment A on Repository { id ...A ...A }",
        in_shop("id # a comment\r\n"),
        by_name.into(),
    ] {
        assert!(graphql(&query, Value::Null).unwrap().is_empty(), "{query}");
    }
    assert!(graphql(by_name, json!({"name": "other"})).is_err());
    for query in [
        in_shop(r#"owner { repository(name: "other") { id } }"#),
        in_shop("owner { name: repositories(first: 1) { nodes { id } } }"),
        in_shop("...A owner { ...A }")
            + "fragment A on Node { ... on User { issues(first: 1) { totalCount } } }",
        in_shop("...A")
            + "fragment A on Repository { id } fragment A on Repository { forks { totalCount } }",
        in_shop("parent { object(expression: \"HEAD:a\") { id } }"),
        in_shop("pullRequest(number: 1) { closingIssuesReferences { nodes { title } } }"),
        in_shop("id: tempCloneToken"),
        in_shop("id # a comment\r"),
        in_shop("id").replace(r#""shop""#, r#""shop", name: "other""#),
        in_shop("id").replace(r#""shop""#, r#""""shop""""#),
        r#"{ repository: organization(login: "acme") { id } }"#.into(),
        r#"{ ... on Query { ...A } } fragment A on Query { resource(url: "/") { url } }"#.into(),
        "{ viewer { publicKeys(first: 1) { totalCount } } }".into(),
        "query A { __typename } mutation B { deleteRef(input: {}) { __typename } }".into(),
        "subscription { a }".into(),
    ] {
        assert!(graphql(&query, Value::Null).is_err(), "{query}");
    }
    for body in [r#"{"query": "{a}", "query": "{__typename}"}"#, r#"[{"query": "{__typename}"}]"#] {
        assert!(
            scope("github.com").check_graphql(body.as_bytes(), &mut Actions::default()).is_err()
        );
    }
}

#[test]
fn a_search_is_allowed_only_if_nothing_could_widen_it() {
    let search = |query| {
        graphql(
            "query($q: String!) { search(query: $q, type: ISSUE) { issueCount } }",
            json!({"q": query}),
        )
    };
    for query in [
        "repo:acme/shop",
        "( does not work or crash ) repo:acme/shop",
        r#"( "to be or not" ) label:"a b","c" repo:acme/shop type:pr"#,
    ] {
        assert!(search(query).is_ok(), "{query}");
    }
    for query in [
        "secret",
        "repo:acme/other",
        "-repo:acme/shop",
        "repo:acme/shop REPO:acme/other",
        "repo:acme/shop org:acme",
        "repo:acme/shop OR secret",
        "NOT repo:acme/shop",
        "(a)or(b) repo:acme/shop",
        "-( repo:acme/shop )",
        r#"" repo:acme/shop ""#,
        r#"a"b " repo:acme/shop c"d""#,
    ] {
        assert!(search(query).is_err(), "{query}");
    }
}

#[test]
fn a_mutation_is_allowed_only_once_github_confirms_what_its_ids_are() {
    let allows = |mutation: &str, input: Value, object: &Value| {
        let query = format!(
            "mutation($input: I!) {{ addComment: {mutation}(input: $input) {{ __typename }} }}"
        );
        let response = json!({"data": {"object0": object}}).to_string();
        let lookup = graphql(&query, json!({"input": input}));
        lookup.and_then(|it| it.confirm(&scope("github.com"), &bob(), response.as_bytes())).is_ok()
    };
    let pull_request = |base: &str, head: &str, branch: &str| {
        json!({
            "__typename": "PullRequest", "repository": {"nameWithOwner": base},
            "headRepository": {"nameWithOwner": head}, "headRefName": branch,
        })
    };
    let own = pull_request("Acme/shop", "Acme/shop", "umbra/bob/a");
    let others = pull_request("acme/shop", "acme/shop", "umbra/eve/a");
    let forked = pull_request("acme/shop", "eve/shop", "umbra/bob/a");
    let foreign = pull_request("acme/other", "acme/other", "umbra/bob/a");
    let read_only = pull_request("acme/docs", "acme/docs", "umbra/bob/a");
    let objects = [&own, &others, &forked, &foreign, &read_only, &Value::Null];
    let comment =
        objects.map(|it| allows("addComment", json!({"subjectId": "a", "body": "b"}), it));
    assert_eq!(comment, [true, true, true, false, false, false]);
    let edit = objects.map(|it| allows("updatePullRequest", json!({"pullRequestId": "a"}), it));
    assert_eq!(edit, [true, false, false, false, false, false]);
    for (mutation, input) in [
        ("mergePullRequest", json!({"pullRequestId": "a"})),
        ("updatePullRequest", json!({"pullRequestId": "a", "state": "CLOSED"})),
        ("updatePullRequest", json!({"pullRequestId": "a", "labelIds": ["unknown"]})),
        ("addComment", json!({"subjectId": 1})),
    ] {
        assert!(!allows(mutation, input, &own), "{mutation}");
    }
    let shop = json!({"__typename": "Repository", "nameWithOwner": "acme/shop"});
    let create = |head| {
        allows("createPullRequest", json!({"repositoryId": "a", "headRefName": head}), &shop)
    };
    assert_eq!(["umbra/bob/a", "main", "eve:umbra/bob/a"].map(create), [true, false, false]);
}

#[test]
fn a_graphql_request_is_read_up_to_its_limits() {
    let passes = |query: String| graphql(&query, json!({"v": "a".repeat(1 << 19)})).is_ok();
    let shop = r#"repository(owner: "acme", name: "shop")"#;
    type Query<'a> = &'a dyn Fn(usize) -> String;
    let limited: [(usize, usize, Query<'_>); 6] = [
        (24_000, 25_000, &|count| format!("{{ {shop} {{ {} }} }}", "id ".repeat(count))),
        (60, 64, &|depth| {
            format!("{{ {shop} {} {{ id }} {} }}", "{ node ".repeat(depth), "}".repeat(depth))
        }),
        (10, 11, &|count| "query A { __typename }".repeat(count)),
        (32, 33, &|count| format!("{{ {} }}", "__typename ".repeat(count))),
        (100, 101, &|count| format!("{{ nodes(ids: [{}]) {{ id }} }}", "\"a\" ".repeat(count))),
        (7, 8, &|count| {
            format!("query($v: String) {{ __type(name: [{}]) {{ name }} }}", "$v ".repeat(count))
        }),
    ];
    for (within, beyond, query) in limited {
        assert!(passes(query(within)), "{within}");
        assert!(!passes(query(beyond)) && !passes(query(100 * beyond)), "{beyond}");
    }
    assert!(!passes(format!("{{ __type(name: {}) {{ name }} }}", "[".repeat(20_000))));
    assert!(!passes(format!("query($v: {}) {{ __typename }}", "[".repeat(20_000))));
}

#[test]
fn a_held_requests_mutations_are_found_in_a_batch_and_beside_extensions() {
    let body = json!([{"query": "mutation { a: deploy }", "extensions": {}}, {"query": "mutation { drop }"}]);
    assert_eq!(crate::graphql_mutations(body.to_string().as_bytes()), ["deploy", "drop"]);
}
