//! Secrets in profile files. `node/gateway/src/tests` covers scanning, injection and masking.

use crate::harness::origin::Origin;
use crate::harness::*;

#[test]
fn a_file_for_the_console_based_umbra_loads_and_its_inline_value_is_shared() {
    let origin = Origin::start();
    let home = Home::new();
    home.write("roots.pem", &origin.ca);
    let roots = home.file("roots.pem");
    let home = home.with("SSL_CERT_FILE", roots.display());
    home.ok("up");
    let file = serde_json::json!({
        "allowed_destinations": [{"id": "api", "scheme": "https", "host": HOST, "ports": [443], "methods": ["GET"], "path_prefixes": ["/"]}],
        "blocked_destinations": [],
        "secret_patterns": [{"id": "p", "name": "P", "pattern": "sk-[a-z]{20,}", "scan_headers": true, "scan_body": true}],
        "secret_injections": [{
            "id": "api-key",
            "match": {"scheme": "https", "host": HOST, "ports": [443], "methods": ["GET"], "path_prefixes": ["/"]},
            "type": "request_header", "header": "x-api-key", "value": TOKEN, "value_template": "${secret}",
        }],
        "sandbox_env": {"API_KEY": "umbra-proxy-injected"},
    });
    home.write("console.json", file.to_string());
    home.ok("profile create console --policy-file console.json");
    home.ok("cvm attach dev --profile console");
    home.attach("origin", &origin.listed_as(HOST));
    home.curl("https://api.example.test/").has(" 200 ");
    assert_eq!(origin.last().header("x-api-key"), Some(TOKEN));

    let shown = home.ok("--json profile show console");
    home.write("shown.json", shown.lacks(TOKEN));
    assert_eq!(
        home.json("profile configure console --policy-file shown.json")["record"],
        serde_json::Value::Null
    );
    assert_eq!(home.json("profile lint console.json"), home.json("profile lint shown.json"));
}

#[test]
fn one_line_connects_any_service_and_its_credential_goes_only_there() {
    let origin = Origin::start();
    let home = Home::up();
    home.attach("names", &[HOST, "wiki.example.test"].map(|it| origin.listed_as(it)).concat());
    home.write("ca.pem", &origin.ca);
    home.run("connect tracker").fails(4, "--host");
    home.run("connect tracker --host *").fails(4, "anyone");

    home.feed(&format!("connect tracker --host {HOST} --env TRACKER_TOKEN --ca ca.pem"), TOKEN)
        .ok();
    let call =
        format!(r#"env; curl -fsS -H "Authorization: Bearer $TRACKER_TOKEN" https://{HOST}/"#);
    home.sh(&call).ok().has("TRACKER_TOKEN=umbra-proxy-injected").lacks(TOKEN);
    assert_eq!(origin.last().header("authorization"), Some(&*format!("Bearer {TOKEN}")));

    let wiki = "connect wiki --host wiki.example.test --path /pages --header X-Api-Key --ca ca.pem";
    home.feed(wiki, "the-key-of-the-wiki\r\n").ok();
    home.curl("https://wiki.example.test/pages/1").has(" 200 ");
    assert_eq!(origin.last().header("x-api-key"), Some("the-key-of-the-wiki"));
    assert_eq!(origin.last().header("authorization"), None);
    home.curl("https://wiki.example.test/admin").refused("destination_not_allowed");
}
