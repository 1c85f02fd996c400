//! Policy as a user meets it, through the CLI and curl. `node/gateway/src/tests` has the details.

use crate::harness::origin::Origin;
use crate::harness::*;

#[test]
fn the_gateway_and_profile_check_agree_as_policy_changes() {
    let origin = Origin::start();
    let port = origin.address.port();
    let home = Home::up();
    let rules = format!(
        r#"blocked_destinations = [{{ host = "blocked.example.test" }}]
        secret_patterns = [{{ id = "internal", pattern = "INTERNAL-[0-9]{{4}}" }}, {{ id = "noted", pattern = "note-me", action = "log" }}]
        allowed_destinations = [
          {{ host = "*" }},
          {{ host = "*", scheme = "http", ports = [{port}] }},
          {{ host = "api.example.test", paths = ["/chat"], body_assertions = [{{ kind = "json", field = "/channel", allow_values = ["C1"] }}], traffic_log_attributes = [{{ name = "channel", kind = "json", field = "/channel" }}] }},
        ]"#
    );
    home.attach("work", &format!("{rules}\n{}", origin.listed_as("*.example.test")));
    let check = |request: &str| {
        let checked = home.run(&format!("--json profile check --cvm dev {request}"));
        serde_json::from_str::<serde_json::Value>(&checked.stdout).unwrap()["reason"].clone()
    };
    let agree = |url: &str, body: &str, reason: Option<&str>| {
        home.write("body", body);
        assert_eq!(check(&format!("POST '{url}' --body body")).as_str(), reason, "{url}");
        let json = "-H 'Content-Type: application/json'";
        let response = home.curl(&format!("--path-as-is '{url}' {json} -d '{body}'"));
        match reason {
            Some(reason) => response.refused(reason),
            None => response.has(" 200 "),
        };
    };
    let chat = "https://api.example.test/chat";
    agree("https://BLOCKED.example.test./", "{}", Some("blocked_destination"));
    agree("https://api.example.test/x/../admin", "{}", Some("ambiguous_request"));
    agree("https://api.example.test/?q=INTERNAL%2D1234", "{}", Some("dlp_secret_detected"));
    agree(chat, r#"{"channel":"C2"}"#, Some("body_assertion_failed"));
    agree(chat, r#"{"channel":"C1","text":"note-me"}"#, None);
    let logged = home.last_request();
    assert_eq!(logged["attributes"]["channel"], "C1");
    assert_eq!(logged["patterns"][0], "noted");
    home.ok("profile check --cvm dev GET 'https://api.example.test/a b?c d'");

    let loopback = format!("http://localhost:{port}/");
    assert_eq!(check(&format!("GET {loopback}")), "private_address");
    home.curl(&format!("http://198.18.0.1:3128/ --request-target {loopback} -H 'Host:'"))
        .refused("private_address");
    for version in ["--http1.1", "--http2"] {
        home.curl(&format!("{version} https://api.example.test/ -H 'Host: blocked.example.test'"))
            .refused("ambiguous_request");
    }
    assert_eq!(origin.seen().len(), 1);

    home.ok("profile deny work api.example.test --path /denied --wait");
    agree("https://api.example.test/denied", "{}", Some("blocked_destination"));
    home.ok("cvm allow dev a.example.test --scheme http --for 1h --wait");
    agree("http://a.example.test/", "{}", None);
    home.attach(
        "fence",
        &format!("egress_boundary = true\nsandbox_env = {{ MODE = 'fenced' }}{ALLOW}"),
    );
    agree("http://a.example.test/", "{}", Some("destination_not_allowed"));
    home.write("clash.toml", "sandbox_env = { MODE = \"open\" }");
    home.ok("profile create clash --policy-file clash.toml");
    home.run("cvm attach dev --profile clash").fails(1, "give the variable MODE different values");
    home.ok("cvm detach dev --profile fence --wait");
    agree("http://a.example.test/", "{}", None);
}
