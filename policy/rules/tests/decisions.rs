//! How profiles compose, and what the result decides.
#![cfg(test)]

use std::collections::BTreeMap;

use umbra_rules::{Content, Item, Key, Layer, Policy, ProfileFile, Reason, Target};

fn items(toml: &str) -> BTreeMap<Key, Item> {
    ProfileFile::parse(toml.as_bytes()).unwrap().items
}

fn policy(profiles: &[&str]) -> Policy {
    let all: Vec<_> = profiles.iter().map(|toml| items(toml)).collect();
    let layer = |(at, items)| Layer::new(format!("p{at}").parse().unwrap(), items);
    Policy::compose(&all.iter().enumerate().map(layer).collect::<Vec<_>>())
}

/// The reason for refusing `METHOD URL [JSON]`, or `None` if it is allowed.
fn refusal(policy: &Policy, request: &str) -> Option<Reason> {
    let mut words = request.split(' ');
    let method = words.next().unwrap().parse().unwrap();
    let target = Target::from_url(method, words.next().unwrap()).unwrap().0.unwrap();
    let bytes = words.next().unwrap_or_default().as_bytes();
    let content = Content { content_type: "application/json", bytes, query: "" };
    policy.decide(&target).and_then(|rules| rules.permit(Some(content))).err().map(|r| r.reason)
}

const NOT_ALLOWED: Option<Reason> = Some(Reason::DestinationNotAllowed);
const BLOCKED: Option<Reason> = Some(Reason::BlockedDestination);
const EVERYTHING: &str = r#"allowed_destinations = [{ host = "*" }]"#;

#[test]
fn no_profile_means_closed() {
    assert_eq!(refusal(&policy(&[]), "GET https://a.test/"), NOT_ALLOWED);
}

#[test]
fn an_allow_covers_its_scheme_host_port_method_and_path_and_nothing_else() {
    let policy = policy(&[
        r#"allowed_destinations = [{ host = "a.test", methods = ["GET"], paths = ["/app"] }]"#,
    ]);
    assert_eq!(refusal(&policy, "get https://A.test.:443/app/x?q=1"), None);
    for request in [
        "GET http://a.test/app",
        "GET https://b.a.test/app",
        "GET https://a.test:8443/app",
        "PUT https://a.test/app",
        "GET https://a.test/app-secrets",
        "GET tcp://a.test:443",
    ] {
        assert_eq!(refusal(&policy, request), NOT_ALLOWED, "{request}");
    }
}

#[test]
fn a_block_in_any_profile_beats_every_allow() {
    let policy = policy(&[
        r#"allowed_destinations = [{ host = "*" }, { host = "*", scheme = "tcp", ports = [22, 443] }]"#,
        r#"blocked_destinations = [{ host = "b.test" }, { host = "a.test", scheme = "https", paths = ["/admin"] }]"#,
    ]);
    assert_eq!(refusal(&policy, "GET https://a.test/"), None);
    assert_eq!(refusal(&policy, "GET tcp://a.test:22"), None);
    for request in [
        "GET https://b.test/",
        "GET tcp://b.test:22",
        "GET https://a.test/%61dmin/x",
        "GET tcp://a.test:443",
    ] {
        assert_eq!(refusal(&policy, request), BLOCKED, "{request}");
    }
}

#[test]
fn only_the_allows_of_a_boundary_count_once_there_is_one() {
    let boundary = "egress_boundary = true\nallowed_destinations = [{ host = \"a.test\" }]";
    let policy = policy(&[EVERYTHING, boundary]);
    assert_eq!(refusal(&policy, "GET https://a.test/"), None);
    assert_eq!(refusal(&policy, "GET https://b.test/"), NOT_ALLOWED);
}

#[test]
fn a_broad_rule_never_widens_one_with_assertions() {
    let narrow = r#"[[allowed_destinations]]
        host = "a.test"
        paths = ["/post"]
        body_assertions = [{ kind = "json", field = "/channel", allow_values = ["C1"] }]"#;
    let sockets = r#"allowed_destinations = [{ host = "a.test", websocket_assertions = [{ direction = "inbound" }] }]"#;
    let policy = policy(&[EVERYTHING, narrow, sockets]);
    assert_eq!(refusal(&policy, r#"POST https://a.test/post {"channel":"C1"}"#), None);
    assert_eq!(refusal(&policy, r#"POST https://a.test/other {"channel":"C2"}"#), None);
    assert_eq!(
        refusal(&policy, r#"POST https://a.test/post {"channel":"C2"}"#),
        Some(Reason::BodyAssertionFailed)
    );
    assert_eq!(refusal(&policy, r#"POST https://a.test/%70ost {"channel":"C2"}"#), NOT_ALLOWED);
}

#[test]
fn concurrent_values_of_a_rule_resolve_to_the_stricter_reading() {
    let only = |toml: &str| items(toml).into_values().next().unwrap();
    let get = only(r#"allowed_destinations = [{ id = "r", host = "a.test", methods = ["GET"] }]"#);
    let app = only(r#"allowed_destinations = [{ id = "r", host = "a.test", paths = ["/app"] }]"#);
    let block = only(r#"blocked_destinations = [{ id = "r", host = "a.test" }]"#);
    let merged = |values| {
        let name = "p".parse().unwrap();
        Policy::compose(&[Layer { name, places: vec![values], restrictions_only: false }])
    };

    let both = merged(vec![Some(&get), Some(&app)]);
    assert_eq!(refusal(&both, "GET https://a.test/app"), None);
    assert_eq!(refusal(&both, "GET https://a.test/"), NOT_ALLOWED);
    assert_eq!(refusal(&both, "PUT https://a.test/app"), NOT_ALLOWED);
    assert_eq!(refusal(&merged(vec![Some(&get), None]), "GET https://a.test/"), NOT_ALLOWED);
    assert_eq!(refusal(&merged(vec![Some(&get), Some(&block)]), "GET https://a.test/"), BLOCKED);
    assert_eq!(refusal(&merged(vec![None, Some(&block)]), "GET https://a.test/"), BLOCKED);
}

#[test]
fn profiles_that_fill_one_header_differently_clash_only_on_the_requests_they_share() {
    let inject = |path, secret| {
        format!(
            r#"[[secret_injections]]
            match = {{ host = "a.test", paths = ["{path}"] }}
            header = "authorization"
            value_from = {{ user_secret = "{secret}" }}"#
        )
    };
    let clashing = policy(&[EVERYTHING, &inject("/", "one"), &inject("/b", "two")]);
    assert_eq!(clashing.clashes().len(), 1);
    assert_eq!(refusal(&clashing, "GET https://a.test/a"), None);
    assert_eq!(refusal(&clashing, "GET https://a.test/b"), Some(Reason::InjectionConflict));

    assert_eq!(policy(&[&inject("/a", "one"), &inject("/b", "two")]).clashes(), []);
    assert_eq!(policy(&[&inject("/", "one"), &inject("/b", "one")]).clashes(), []);
}

#[test]
fn built_in_patterns_are_off_only_if_every_profile_turns_them_off() {
    let (off, key) = ("builtin_secret_patterns = false", format!("ghp_{}", "a1B2".repeat(9)));
    assert!(policy(&[off, EVERYTHING]).is_sensitive(&key));
    assert!(!policy(&[off, off]).is_sensitive(&key));
}

#[test]
fn injections_clash_wherever_their_hosts_overlap() {
    let inject = |host: &str, secret: &str| {
        format!(
            "secret_injections = [{{ match = {{ host = '{host}' }}, header = 'a', value_from = {{ user_secret = '{secret}' }} }}]"
        )
    };
    let hosts = ["*", "*.test", "*.a.test", "a.test", "b.a.test", "b.test", "192.0.2.7"];
    for (one, other) in hosts.iter().flat_map(|one| hosts.map(|other| (one, other))) {
        let clashes = policy(&[&inject(one, "one"), &inject(other, "two")]).clashes();
        let [a, b] = [*one, other].map(|it| it.parse::<umbra_rules::HostPattern>().unwrap());
        assert_eq!(clashes.len(), usize::from(a.overlaps(&b)), "{one} and {other}");
    }
}
