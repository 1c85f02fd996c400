//! From a blocked request to a rule: access requests, suggested rules, and replays.

use serde_json::json;

use crate::harness::origin::Origin;
use crate::harness::*;

fn status(home: &Home, method: &str, path: &str) -> String {
    home.sh(&format!("curl -sS -o /dev/null -w '%{{http_code}}' -X {method} https://{HOST}{path}"))
        .ok()
}

#[test]
fn suggested_rules_let_through_what_was_blocked_and_nothing_beside_it() {
    let origin = Origin::start();
    let home = Home::reaching(
        &origin,
        r#"blocked_destinations = [{ id = "never", host = "never.test" }]"#,
    );
    home.run("profile suggest").warns("No recent request");
    for (method, path) in [("GET", "/docs/a?page=2"), ("GET", "/docs/b"), ("POST", "/search")] {
        assert_eq!(status(&home, method, path), "403");
    }
    home.curl(&format!("https://never.test/ https://other.test/{}", leaked_key()));
    let printed = home.run("profile suggest").fails(0, "a block beats every allow");
    printed.stdout.has("/docs/a").lacks("never.test").lacks("other.test").lacks("page");
    home.write("suggested.toml", printed.stdout);
    assert_eq!(home.json("profile lint suggested.toml"), home.json("profile suggest --cvm dev"));

    home.ok("profile create spare");
    home.run("profile suggest --apply spare").warns("umbra cvm attach dev --profile spare");
    home.run("profile suggest --apply wrok").fails(1, "the nearest is work");
    let terminal = terminal::Terminal::open(&home, 200, 30);
    terminal
        .enter("umbra profile suggest --apply work")
        .shows("/search")
        .shows("[y/N]")
        .enter("n")
        .shows("nothing was changed");
    let id =
        home.json("profile suggest")["allowed_destinations"][0]["id"].as_str().unwrap().to_owned();
    home.ok(&format!("profile deny work bad.test --id {id}"));
    home.run("profile suggest --apply work").fails(1, "would replace");
    home.ok(&format!("profile remove-rule work {id}"));
    assert_eq!(home.json("profile suggest --apply work --wait")["state"], "applied");
    let tried = [("GET", "/docs/a"), ("POST", "/search"), ("POST", "/docs/a"), ("GET", "/docs/c")];
    assert_eq!(
        tried.map(|(method, path)| status(&home, method, path)),
        ["200", "200", "403", "403"]
    );
    assert_eq!(origin.seen().len(), 2);
}

#[test]
fn an_agent_asks_why_and_files_a_request_which_only_people_can_grant() {
    let origin = Origin::start();
    let alice = Home::founded();
    alice.write("origin.toml", format!("required = true\n{}", origin.listed_as(HOST)));
    alice.ok("profile create origin --policy-file origin.toml");
    let bob = alice.invite("bob");
    let carol = alice.invite("carol");
    bob.ok("cvm launch");
    bob.sh("umbra why").ok().has("blocked nothing");
    bob.curl(&format!("https://{HOST}/docs")).has("umbra request METHOD URL");
    bob.sh("umbra why")
        .ok()
        .has(&format!("GET https://{HOST}/docs\ndestination_not_allowed: no rule"));

    let ask = |url: &str, reason: &str| bob.sh(&format!("umbra request get '{url}' $'{reason}'"));
    let url = format!("https://{HOST}/docs?key=hunter2");
    ask(&url, r"For the task.\e]0;owned\a").ok().has("bob sees it");
    ask(&url, &"é".repeat(500)).ok();
    ask(&url, r"For the task.\e]0;owned\a").ok();
    ask(&url, &"x".repeat(501)).fails(22, "400").stdout.has("500 characters");
    bob.sh("umbra proposal approve 1234").fails(4, "").stdout.has("outside the sandbox");
    assert_eq!(status(&bob, "GET", "/docs"), "403");

    assert_eq!(bob.json("status")["requests"], 1);
    assert_eq!(carol.json("request list"), json!([]));
    bob.ok("request list").has(r"For the task.\u{1b}]0;owned").lacks("\x1b").lacks("hunter2");
    let id = column(&bob.json("request list"), "id").concat();
    let proposed = bob.json(&format!("request propose {id}"));
    assert_eq!(proposed["state"], "proposed");
    assert_eq!(status(&bob, "GET", "/docs"), "403");
    assert_eq!(bob.json("request list")[0]["proposal"], proposed["record"]);
    let proposal = proposed["record"].as_str().unwrap();
    alice
        .ok(&format!("proposal show {proposal}"))
        .has(&format!("newly pass:\n     3 x GET https://{HOST}/docs from bob/dev"));
    alice.ok(&format!("proposal approve {proposal} --wait"));
    bob.sh("umbra why").ok().has("It is allowed now");
    assert_eq!([status(&bob, "GET", "/docs"), status(&bob, "GET", "/")], ["200", "403"]);
    assert_eq!(bob.json("request list"), json!([]));
}

#[test]
fn a_diff_says_which_recent_requests_would_newly_pass_and_which_would_break() {
    let origin = Origin::start();
    let rules = |paths: &str| {
        format!(r#"allowed_destinations = [{{ id = "a", host = "{HOST}", paths = [{paths}] }}]"#)
    };
    let home = Home::reaching(&origin, &rules(r#""/kept", "/dropped""#));
    for path in ["/kept", "/dropped", "/dropped", "/added", "/never"] {
        status(&home, "GET", path);
    }
    home.write(
        "next.toml",
        format!("{}\n{}", rules(r#""/kept", "/added""#), origin.listed_as(HOST)),
    );
    let moved = |path, count| json!([{"cvm": "dev", "request": format!("GET https://{HOST}{path}"), "count": count}]);
    let expected = json!({"requests": 5, "newly_allowed": moved("/added", 1), "newly_blocked": moved("/dropped", 2), "depends_on_body": []});
    assert_eq!(home.json("profile diff work --policy-file next.toml")["replay"], expected);
    home.ok("profile configure work --policy-file next.toml");
    assert_eq!(home.json("profile diff work")["replay"], expected);
    home.run("--offline profile diff work").warns("nothing is replayed").has("+ allow");

    let asserting = |value: &str| {
        let assertion = format!(
            r#"body_assertions = [{{ kind = "json", field = "/a", allow_values = ["{value}"] }}]"#
        );
        rules(r#""/added""#).replace("paths", &format!("{assertion}, paths"))
    };
    home.attach("strict", &asserting("one"));
    home.write("next.toml", asserting("other"));
    let replay = &home.json("profile diff strict --policy-file next.toml")["replay"];
    assert_eq!(replay["depends_on_body"], moved("/added", 1));
    home.write("next.toml", rules(r#""/kept", "/added""#));
    let replay = &home.json("profile diff work --policy-file next.toml")["replay"];
    assert_eq!(replay["newly_blocked"], moved("/kept", 1), "its host is no longer listed");

    let bob = home.invite("bob");
    let proposal = bob.json("profile deny work '*.example.test' --path /kept")["record"].clone();
    let show = format!("proposal show {}", proposal.as_str().unwrap());
    assert_eq!(home.json(&show)["replay"]["newly_blocked"], moved("/kept", 1));
    assert_eq!(bob.json(&show)["replay"]["requests"], 0);
}
