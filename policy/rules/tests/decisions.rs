//! Tests how profiles compose, and what the resulting policy decides.
#![cfg(test)]

use std::collections::BTreeMap;

use umbra_rules::{
    Content, Item, Key, Layer, Permit, Policy, ProfileFile, Reason, RefUpdate, Target,
};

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
    let other_channel = refusal(&policy, r#"POST https://a.test/post {"channel":"C2"}"#);
    assert_eq!(other_channel, Some(Reason::BodyAssertionFailed));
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
fn injections_into_one_header_conflict_only_on_shared_requests() {
    let inject = |path, secret| inject(&format!("host = 'a.test', paths = ['{path}']"), secret);
    let conflicting = policy(&[EVERYTHING, &inject("/", "one"), &inject("/b", "two")]);
    assert_eq!(conflicting.profile_conflicts().len(), 1);
    assert_eq!(refusal(&conflicting, "GET https://a.test/a"), None);
    assert_eq!(refusal(&conflicting, "GET https://a.test/b"), Some(Reason::InjectionConflict));

    assert_eq!(policy(&[&inject("/a", "one"), &inject("/b", "two")]).profile_conflicts(), []);
    assert_eq!(policy(&[&inject("/", "one"), &inject("/b", "one")]).profile_conflicts(), []);
}

#[test]
fn built_in_patterns_are_off_only_if_every_profile_turns_them_off() {
    let off = "builtin_secret_patterns = false";
    let key = format!("ghp_{}", "a1B2".repeat(9));
    assert!(policy(&[off, EVERYTHING]).is_sensitive(&key));
    assert!(!policy(&[off, off]).is_sensitive(&key));
}

#[test]
fn an_injection_for_a_whole_host_gives_way_to_one_for_exact_paths() {
    let inject = |paths: &str, secret: &str| {
        format!(
            "[[secret_injections]]\nmatch = {{ host = 'a.test'{paths} }}\nheader = 'x-key'\nvalue_from = {{ user_secret = '{secret}' }}"
        )
    };
    let both =
        policy(&[EVERYTHING, &inject("", "wide"), &inject(", exact_paths = ['/b']", "exact")]);
    assert_eq!(both.profile_conflicts(), []);
    for (url, secret) in [("https://a.test/b", "exact"), ("https://a.test/b/c", "wide")] {
        let target = umbra_rules::Target::from_url("GET".parse().unwrap(), url).unwrap().0.unwrap();
        let permit = both.decide(&target).unwrap().permit(None).unwrap();
        let names = permit.injections().iter().map(|(_, it)| it.value_from.name().as_str());
        assert_eq!(Vec::from_iter(names), [secret]);
    }
}

#[test]
fn injections_conflict_wherever_their_hosts_overlap() {
    let inject = |host: &str, secret| inject(&format!("host = '{host}'"), secret);
    let hosts = ["*", "*.test", "*.a.test", "a.test", "b.a.test", "b.test", "192.0.2.7"];
    for (one, other) in hosts.iter().flat_map(|one| hosts.map(|other| (one, other))) {
        let conflicts = policy(&[&inject(one, "one"), &inject(other, "two")]).profile_conflicts();
        let [a, b] = [*one, other].map(|it| it.parse::<umbra_rules::HostPattern>().unwrap());
        assert_eq!(conflicts.len(), usize::from(a.overlaps(&b)), "{one} and {other}");
    }
}

const MODEL: &str =
    r#"id = "m", host = "a.test", exact_paths = ["/v1/messages"], model_api = "anthropic""#;

fn allow(fields: &str) -> String {
    format!("allowed_destinations = [{{ {fields} }}]")
}

fn inject(matching: &str, secret: &str) -> String {
    let source = format!("value_from = {{ user_secret = '{secret}' }}");
    format!("[[secret_injections]]\nmatch = {{ {matching} }}\nheader = 'x'\n{source}")
}

fn permit(policy: &Policy, path: &str) -> Permit {
    let url = format!("https://a.test{path}");
    let target = Target::from_url("POST".parse().unwrap(), &url).unwrap().0.unwrap();
    policy.decide(&target).unwrap().permit(None).unwrap()
}

fn may_call_servers(policy: &Policy, path: &str) -> bool {
    let permit = permit(policy, path);
    permit.provider_limits().is_none_or(|it| it.check().push(br#"{"mcp_servers": [{}]}"#).is_ok())
}

/// A policy with `others`, plus one rule that concurrent edits have left in both `versions`.
fn contested(versions: [&str; 2], others: &str) -> Policy {
    let versions = versions.map(|fields| items(&allow(fields)));
    let others = items(others);
    let mut layer = Layer::new("p".parse().unwrap(), &others);
    layer.places.push(versions.iter().map(|items| items.values().next()).collect());
    Policy::compose(&[layer])
}

#[test]
fn an_exact_path_covers_nothing_below_it() {
    let policy = policy(&[&allow(MODEL)]);
    assert_eq!(refusal(&policy, "POST https://a.test/v1/messages?beta=true"), None);
    for path in ["/v1/messages/batches", "/v1/messages/", "/v1/%6dessages", "/v1"] {
        assert_eq!(refusal(&policy, &format!("POST https://a.test{path}")), NOT_ALLOWED, "{path}");
    }
}

#[test]
fn only_an_uncontested_rule_with_provider_access_relaxes_the_model_check() {
    let checked = policy(&[&allow(MODEL), EVERYTHING]);
    for path in ["/v1/messages", "/v1/messages/", "/v1/%6dessages;x"] {
        assert!(!may_call_servers(&checked, path), "{path}");
    }
    assert!(may_call_servers(&checked, "/elsewhere"));

    let on = format!(r#"{MODEL}, provider_access = ["mcp_servers"]"#);
    let turned_on = policy(&[&allow(MODEL), &allow(&on)]);
    assert!(may_call_servers(&turned_on, "/v1/messages"));
    let boundary = format!("egress_boundary = true\n{}", allow(MODEL));
    assert!(!may_call_servers(&policy(&[&boundary, &allow(&on)]), "/v1/messages"));
    for other in [MODEL, r#"id = "m", host = "a.test""#] {
        assert!(!may_call_servers(&contested([&on, other], ""), "/v1/messages"));
    }
    assert!(permit(&checked, "/v1/messages").survives(&turned_on));
    assert!(!permit(&turned_on, "/v1/messages").survives(&checked));
}

#[test]
fn an_injection_carries_the_check_of_a_model_api_whatever_allows_the_request() {
    let inject = &inject("host = 'a.test', paths = ['/v1'], model_api = 'anthropic'", "s");
    assert!(!may_call_servers(&policy(&[EVERYTHING, inject]), "/v1/messages"));
    let on = allow(&format!(r#"{MODEL}, provider_access = ["mcp_servers"]"#));
    assert!(may_call_servers(&policy(&[&on, inject]), "/v1/messages"));
}

#[test]
fn live_search_is_allowed_only_by_web_fetch_at_openai() {
    let allows = |fields: &str| {
        policy(&[&allow(&format!(r#"host = "a.test", {fields}"#))]).allows_live_search()
    };
    assert!(allows(r#"model_api = "openai", provider_access = ["web_fetch"]"#));
    assert!(!allows(r#"model_api = "openai""#));
    assert!(!allows(r#"model_api = "anthropic", provider_access = ["web_fetch"]"#));
}

#[test]
fn an_injection_drops_its_hosts_credentials_unless_an_uncontested_rule_passes_them() {
    let inject = &inject("host = 'a.test', paths = ['/api']", "s");
    let plain = r#"id = "a", host = "a.test""#;
    let passing = format!("{plain}, pass_credentials = true");
    let drops = |policy: &Policy| permit(policy, "/elsewhere").drops_credentials();
    assert!(!drops(&policy(&[EVERYTHING])) && drops(&policy(&[EVERYTHING, inject])));
    assert!(!drops(&policy(&[&allow(&passing), inject])));
    assert!(drops(&contested([&passing, plain], inject)));
    assert!(!permit(&policy(&[EVERYTHING]), "/").survives(&policy(&[EVERYTHING, inject])));
}

#[test]
fn an_item_is_of_version_2_only_if_it_uses_a_field_that_version_1_lacks() {
    let version = |text: &str| items(text).values().map(Item::version).max().unwrap();
    let when = |when| inject("host = 'a.test'", "s") + &format!("\nwhen = '{when}'");
    assert_eq!(version(include_str!("../../../tests/fixtures/1/profile.toml")), 1);
    assert_eq!(version(&when("always")), 1);
    for text in [
        when("placeholder"),
        inject("host = 'a.test', exact_paths = ['/a']", "s"),
        allow(r#"host = "a.test", model_api = "openai""#),
        allow(r#"host = "a.test", pass_credentials = true"#),
        r#"blocked_destinations = [{ host = "a.test", exact_paths = ["/a"] }]"#.into(),
    ] {
        assert_eq!(version(&text), 2, "{text}");
    }
}

#[test]
fn the_restrictions_of_every_concurrent_version_hold_and_a_new_one_cuts_a_stream() {
    let target = Target::from_url("POST".parse().unwrap(), "https://a.test/").unwrap().0.unwrap();
    let permit = |policy: &Policy| policy.decide(&target).unwrap().permit(None).unwrap();
    let versions = [
        r#"host = "a.test", push_branches = ["a", "b"], ask = true"#,
        r#"host = "a.test", push_branches = ["b", "c"]"#,
    ];
    let both = contested(versions, EVERYTHING);
    let restrictions = permit(&both).restrictions().clone();
    let may_push = |branch| {
        let name = format!("refs/heads/{branch}");
        let mut push = umbra_rules::Push::default();
        push.updates.push(RefUpdate { name, old: "1".into(), new: "2".into() });
        restrictions.check_push(&push).is_ok()
    };
    assert_eq!(["a", "b", "c"].map(may_push), [false, true, false]);
    assert!(restrictions.asker(false).is_some());

    let open = policy(&[EVERYTHING]);
    assert!(permit(&both).survives(&open) && !permit(&open).survives(&both));
    let asks_for_calls = permit(&policy(&[&at_a_test(r#"mcp_tools = ["a"], ask = true"#)]));
    let asks = |calls_a_tool| asks_for_calls.restrictions().asker(calls_a_tool).is_some();
    assert!(asks(true) && !asks(false));
}

#[test]
fn restrictions_are_taken_up_to_their_limits_and_only_on_an_allow() {
    let parses = |toml: &str| ProfileFile::parse(toml.as_bytes()).is_ok();
    for field in ["push_branches", "mcp_tools"] {
        let with = |count: usize, length: usize| {
            let patterns = Vec::from_iter((0..count).map(|number| format!("{number:0length$}")));
            at_a_test(&format!("{field} = {patterns:?}"))
        };
        assert!(parses(&with(1000, 256)));
        assert_eq!(
            [with(1001, 1), with(100_000, 1), with(1, 257), with(0, 1)].map(|it| parses(&it)),
            [false; 4]
        );
    }
    for field in [r#"push_branches = ["a"]"#, r#"mcp_tools = ["a"]"#, "ask = true"] {
        let rule = items(&at_a_test(field)).into_values().next().unwrap();
        assert!(
            matches!(&rule, Item::Allow(rule) if rule.restricts_others()) && rule.version() == 2
        );
        assert!(!parses(&at_a_test(field).replace("allowed", "blocked")), "{field}");
        let tunnel = at_a_test(&format!(r#"scheme = "tcp", ports = [22], {field}"#));
        assert_eq!(parses(&tunnel), field == "ask = true");
    }
}

fn at_a_test(fields: &str) -> String {
    allow(&format!(r#"host = "a.test", {fields}"#))
}

#[test]
fn a_restriction_covers_every_scheme_and_every_port_unless_it_names_ports() {
    let others = r#"allowed_destinations = [{ host = "*", scheme = "http" }, { host = "*", ports = [8443] }]"#;
    let asks = |fields: &str, url: &str| {
        let target = Target::from_url("GET".parse().unwrap(), url).unwrap().0.unwrap();
        let policy = policy(&[&at_a_test(fields), others]);
        policy.decide(&target).unwrap().permit(None).unwrap().restrictions().asker(false).is_some()
    };
    for url in ["http://a.test/", "https://a.test:8443/"] {
        assert!(asks("ask = true", url) && !asks("ask = true, ports = [443]", url), "{url}");
    }
    assert!(!asks("ask = true", "http://b.test/"));
}

const AMBIGUOUS: Option<Reason> = Some(Reason::AmbiguousRequest);

#[test]
fn an_odd_path_passes_unless_its_readings_would_be_decided_differently() {
    let whole = allow(r#"host = "a.test""#);
    let repo = allow(r#"host = "a.test", paths = ["/repo"]"#);
    let block = r#"blocked_destinations = [{ host = "a.test", paths = ["/repo/private"] }]"#;
    let everywhere = inject(r#"host = "a.test""#, "token");
    let in_repo = inject(r#"host = "a.test", paths = ["/repo"]"#, "token");
    let check = |profiles: &[&str], paths: &str, expected| {
        for path in paths.split_whitespace() {
            let request = format!("GET https://a.test{path}");
            assert_eq!(refusal(&policy(profiles), &request), expected, "{path} under {profiles:?}");
        }
    };
    let inside = r"/repo/./Packages /repo//a /repo/100%25 /repo/100% /repo/a%2Erb /repo/a%5Cb /repo/a%2F%2Fb";
    let unsure = r"/repo/../a /repo/%2e%2e/a /repo/%252e%252e/a /repo/%252f..%252fa /repo/..;/a /repo/..\a //repo/a /./repo/a";
    let private = r"/repo/./private /repo//private/a /repo/%2e/private /repo/.;a/private /repo\private //host/repo/private /a/../b";

    check(&[&whole, &everywhere], &[inside, unsure, private].join(" "), None);
    check(&[&allow(r#"host = "a.test", path_prefixes = ["/"]"#)], unsure, None);
    check(&[&repo, block, &in_repo], inside, None);
    check(&[&repo], unsure, AMBIGUOUS);
    check(&[&repo], "/other/./a", NOT_ALLOWED);
    check(&[&whole, &in_repo], unsure, AMBIGUOUS);
    check(&[&whole, block], private, AMBIGUOUS);
    check(&[&whole, block], "/repo/private/./a /repo/%2570rivate /repo;a%2fb/private", BLOCKED);
    check(&[&allow(r#"host = "a.test", path_prefixes = ["/."]"#)], "/./admin", AMBIGUOUS);

    // Above this many rules, an index selects those that may match.
    let many = (0..9).map(|it| format!(r#"{{ host = "a.test", paths = ["/repo/{it}"] }}"#));
    let many = format!("blocked_destinations = [{}]", Vec::from_iter(many).join(","));
    check(&[&whole, &many], "/a/../repo/8 /repo/./8", AMBIGUOUS);
}

#[test]
fn an_odd_path_gets_around_no_restriction_and_no_assertion() {
    let restricted = allow(r#"host = "a.test", paths = ["/acme/shop"], push_branches = ["a"]"#);
    let restricted = policy(&[EVERYTHING, &restricted]);
    for path in ["/acme/./shop.git", "/acme//shop", "/x/../acme/shop"] {
        let permit = permit(&restricted, &format!("{path}/git-receive-pack"));
        assert!(permit.restrictions().on_pushes().is_some(), "{path}");
    }
    assert!(permit(&restricted, "/acme/./docs/git-receive-pack").restrictions().is_empty());

    let assertion = r#"{ kind = "json", field = "/channel", allow_values = ["C1"] }"#;
    let guarded =
        allow(&format!(r#"host = "a.test", paths = ["/chat"], body_assertions = [{assertion}]"#));
    let guarded = policy(&[EVERYTHING, &guarded]);
    for path in ["/./chat", "//chat", "/a/../chat"] {
        assert_eq!(refusal(&guarded, &format!("POST https://a.test{path} {{}}")), AMBIGUOUS);
    }
    assert_eq!(refusal(&guarded, "POST https://a.test/./other {}"), None);
}
