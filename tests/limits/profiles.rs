//! Limits on profile files, and on the cost of evaluating them.

use super::*;

/// A profile that allows [`HOST`] with one more field.
fn rule(field: &str, value: Value) -> Value {
    json!({"allowed_destinations": [{"host": HOST, field: value}]})
}

fn patterns(count: usize, pattern: &str) -> Value {
    json!({"secret_patterns": list(count, |n| json!({"pattern": format!("k{n}{pattern}")}))})
}

/// A pattern that compiles to between 3 and 4 MiB.
const HEAVY: &str = r"(?u:\w){64}";

#[test]
fn a_profile_is_taken_up_to_each_limit_on_its_entries() {
    let home = Home::new();
    let lint = |sizes: &[usize], message, profile: &dyn Fn(usize) -> Value| {
        holds(sizes, message, |size| home.capped("profile lint -", profile(size).to_string()));
    };
    let field = |n| json!({"kind": "json", "field": format!("/{n}"), "allow_values": ["a"]});
    let host = |host: String| json!({"blocked_destinations": [{"host": host}]});
    let injection = |n| json!({"match": {"host": format!("h{n}.test")}, "header": "a", "value_from": {"user_secret": "a"}});

    lint(&around(200, 50), "200 entries", &|count| variables("V", count, 1));
    lint(&around(8 * KIB, 100), "8 KiB", &|length| variables("V", 1, length));
    lint(&around(128, 9999), "up to 128", &|length| variables(&x(length - 1), 1, 1));
    lint(&around(1000, 10), "1000 entries", &|count| patterns(count, "-[a-z0-9]{32}"));
    lint(
        &around(1000, 10),
        "1000 entries",
        &|count| json!({"secret_injections": list(count, injection)}),
    );
    lint(
        &around(1000, 10),
        "1000 entries",
        &|count| json!({"private_hosts": list(count, |n| json!({"host": format!("h{n}.test")}))}),
    );
    lint(&around(4 * KIB, 100), "4096 bytes", &|length| patterns(1, &x(length - 2)));
    lint(&[80, 20_000], "4 MiB", &|count| patterns(1, &format!(r"(?u:\w){{{count}}}")));
    lint(&[18, 1000], "64 MiB in all", &|count| patterns(count, HEAVY));
    lint(&around(100, 9999), "1 to 100", &|length| rule("id", x(length).into()));
    lint(&around(32, 9999), "not a method", &|length| rule("methods", json!([x(length)])));
    lint(&around(63, 9999), "not a host", &|length| host(x(length)));
    lint(&around(253, 9999), "not a host", &|length| {
        host("x.".repeat(length / 2 - 1) + &x(2 + length % 2))
    });
    lint(&around(100, 100), "100 fields", &|count| rule("body_assertions", list(count, field)));
    lint(&around(4, 1000), "at most 4", &|count| {
        rule(
            "traffic_log_attributes",
            list(count, |_| json!({"name": "a", "kind": "json", "field": "/a"})),
        )
    });
}

#[test]
fn a_profile_is_taken_up_to_each_limit_on_its_text() {
    let home = Home::new();
    let lint = |text: String| home.capped("profile lint -", text);
    let toml =
        |fields: String| lint(format!("[[allowed_destinations]]\nhost = 'a.test'\n{fields}"));
    // The value of `on_drop_emit` is itself nested 5 deep.
    let emitting = |value: String| {
        toml(format!("websocket_assertions = [{{direction = 'inbound', on_drop_emit = {value}}}]"))
    };
    let nested =
        |open: &str, close: &str, depth| format!("{}1{}", open.repeat(depth), close.repeat(depth));

    holds(&around(8 * MIB, 4), "8.00 MiB", |size| lint(format!("#{}", x(size - 1))));
    holds(&around(32, 9999), "32 deep", |depth| emitting(nested("{a=", "}", depth - 5)));
    holds(&around(32, 9999), "32 deep", |depth| {
        emitting(format!("{{{}a=1}}", "a.".repeat(depth - 6)))
    });
    holds(&[5, 70], "32 deep", |depth| {
        emitting(nested(&format!("{{{}a=", "a.".repeat(depth - 1)), "}", depth))
    });
    holds(&around(1_000_000, 4), "1,000,000", |values| {
        let ports = "1,".repeat(values - 8);
        lint(format!(r#"{{"allowed_destinations": [{{"host": "a.test", "ports": [{ports}]}}]}}"#))
    });
    holds(&[100, 690_000], "1,000,000", |count| {
        emitting(format!("{{a=[{}]}}", "{a.b.c.d=1},".repeat(count)))
    });
}

#[test]
fn many_rules_on_one_request_cost_one_reading_of_its_body_and_too_many_patterns_close() {
    let home = Home::new();
    let allow = |n| json!({"host": HOST, "body_assertions": [{"kind": "json", "field": "/to", "allow_values": [n]}]});
    let injection = |n| json!({"id": format!("i{n}"), "match": {"host": HOST}, "header": "a", "value_from": {"user_secret": "a"}});
    let rules = json!({"allowed_destinations": list(10_000, allow), "secret_injections": list(1000, injection)});
    home.write("rules", rules.to_string());
    home.write("body", json!({"numbers": vec![0; 400_000], "to": 9999}).to_string());
    let check =
        |options: &str| home.capped(&format!("profile check {options} POST https://{HOST}/"), "");
    assert_eq!(check("--policy-file rules --body body"), Ok(()));

    home.write("open", rule("ports", json!([443])).to_string());
    home.write("heavy", patterns(11, HEAVY).to_string());
    holds(&[1, 2], "64 MiB in all", |count| {
        check(&format!("--policy-file open {}", "--policy-file heavy ".repeat(count)))
    });
}
