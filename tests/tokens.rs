//! Short-lived credentials: tokens that a gateway obtains, and logins that a device renews.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use data_encoding::{BASE64, BASE64URL_NOPAD};
use http::Response;
use serde_json::{Value, json};

use crate::harness::origin::{Origin, status, whole};
use crate::harness::*;

fn answer(json: Value) -> Response<origin::Body> {
    Response::new(whole(json.to_string()))
}

#[test]
fn a_gateway_injects_and_masks_an_oauth_clients_tokens_and_renews_them_before_they_end() {
    let issued = Arc::new(AtomicUsize::new(0));
    let count = issued.clone();
    let client = format!("Basic {}", BASE64.encode(format!("shop:{TOKEN}%2B").as_bytes()));
    let origin = Origin::answering(true, move |seen| match seen.line.as_str() {
        "POST /token" if seen.header("authorization") != Some(&client) => status(401),
        "POST /token" => {
            assert_eq!(seen.body, b"grant_type=client_credentials&scope=read+write");
            let number = count.fetch_add(1, Ordering::SeqCst);
            answer(json!({"access_token": format!("issued-9c41d7e0-{number}"), "expires_in": 20}))
        }
        _ => answer(json!({"first": "issued-9c41d7e0-0", "now": seen.header("authorization")})),
    });
    let home = Home::up();
    home.attach("hosts", &[HOST, "login.example.test"].map(|it| origin.listed_as(it)).concat());
    home.write("ca.pem", &origin.ca);
    let connect = format!(
        "connect tracker --host {HOST} --ca ca.pem --token-url https://login.example.test/token --client-id shop --scope read --scope write"
    );
    home.feed(&connect, "wrong-secret-11f0").ok();
    home.curl(&format!("https://{HOST}/")).has(" 502 ").has("its token endpoint answered 401");
    assert!(origin.seen().iter().all(|seen| seen.line == "POST /token"));

    home.feed(&connect, format!("{TOKEN}+")).ok();
    let many = format!("curl -sS --parallel 'https://{HOST}/[1-8]'");
    home.sh(&many).ok().has("Bearer ****").lacks("issued-");
    assert_eq!(issued.load(Ordering::SeqCst), 1);
    eventually("the token is renewed", || {
        home.curl(&format!("https://{HOST}/")).has(" 200 ").lacks("issued-");
        origin.last().header("authorization") == Some("Bearer issued-9c41d7e0-1")
    });
    home.curl("-X POST https://login.example.test/token").refused("destination_not_allowed");
    home.ok("traffic-logs --host login.example.test").has("/token");
    home.assert_nowhere("issued-9c41d7e0");
}

#[test]
fn a_github_apps_token_is_for_the_named_repository_and_never_for_workflows() {
    let home = Home::up();
    home.laptop("openssl genrsa -traditional -out app.pem 2048; openssl rsa -in app.pem -RSAPublicKey_out -outform DER -out public").ok();
    let key = UnparsedPublicKey::new(
        &RSA_PKCS1_2048_8192_SHA256,
        std::fs::read(home.file("public")).unwrap(),
    );
    let is_app = move |authorization: &str| {
        let (signed, signature) = authorization.strip_prefix("Bearer ")?.rsplit_once('.')?;
        key.verify(signed.as_bytes(), &BASE64URL_NOPAD.decode(signature.as_bytes()).ok()?).ok()?;
        let claims = BASE64URL_NOPAD.decode(signed.split_once('.')?.1.as_bytes()).ok()?;
        let claims: Value = serde_json::from_slice(&claims).ok()?;
        let (issued, ends, now) = (claims["iat"].as_u64()?, claims["exp"].as_u64()?, now() / 1000);
        (claims["iss"] == "77" && issued <= now && (now..=now + 600).contains(&ends)).then_some(())
    };
    let origin = Origin::answering(true, move |seen| {
        let authorization = seen.header("authorization").unwrap_or_default();
        match (seen.line.as_str(), is_app(authorization)) {
            ("GET /repos/acme/shop/installation", Some(())) => answer(
                json!({"id": 5, "permissions": {"contents": "write", "workflows": "write", "actions": "write"}}),
            ),
            ("POST /app/installations/5/access_tokens", Some(())) => {
                let asked = json!({"repositories": ["shop"], "permissions": {"contents": "write", "actions": "read"}});
                assert_eq!(serde_json::from_slice::<Value>(&seen.body).unwrap(), asked);
                answer(json!({"token": "ghs_installation9c41d7e0"}))
            }
            _ if authorization != "Bearer ghs_installation9c41d7e0" => status(401),
            ("GET /repos/acme/shop", _) => {
                answer(json!({"id": 1, "full_name": "acme/shop", "echo": authorization}))
            }
            _ => status(404),
        }
    });
    home.attach("hosts", &origin.listed_as("api.github.com"));
    home.write("ca.pem", &origin.ca);
    let pem = std::fs::read_to_string(home.file("app.pem")).unwrap().replace('\n', "\r\n");
    home.feed("github connect --app 77 --repo acme/shop --ca ca.pem", TOKEN)
        .fails(1, "not an App's private key");
    home.feed("github connect --app 78 --repo acme/shop --ca ca.pem", &pem)
        .fails(1, "cannot find App 78");
    home.feed("github connect --app 77 --repo acme/shop --ca ca.pem", &pem).ok();
    home.sh("gh api repos/acme/shop").ok().has("Bearer ****").lacks("ghs_");
    home.curl("-X DELETE https://api.github.com/repos/acme/shop").refused("action_not_allowed");

    // The sandbox cannot have the key used for a token of its own.
    home.ok("profile allow github api.github.com --wait");
    home.curl("-X POST https://api.github.com/app/installations/5/access_tokens").lacks(" 200 ");
    home.assert_nowhere(pem.lines().nth(3).unwrap());
}

#[test]
fn a_device_renews_a_login_while_it_has_a_task_and_says_what_lapses() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat()).in_checkout();
    home.write("ca.pem", &origin.ca);
    let set = format!("secret set token --host {HOST} --ca ../ca.pem --every 10s --command");
    home.run(&format!("{set} 'exit 3'")).fails(1, "the secret's command failed");
    home.run(&format!("{} true", set.replace("10s", "9s"))).fails(4, "at least 10s");
    home.write("login", "first-login-0d3c\n");
    home.ok(&format!("{set} 'cat login'"));
    home.ok("secret list").has("is renewed while in use");

    let polls = format!("while sleep 0.5; do curl -s https://{HOST}/; done");
    home.ok(&format!("task start poll --cvm dev --detach -- sh -c '{polls}'"));
    let is_sent =
        |login: &str| origin.seen().iter().any(|it| it.header("authorization") == Some(login));
    eventually("the first is in use", || is_sent("Bearer first-login-0d3c"));
    home.write("login", "second-login-77ab");
    eventually("the device has renewed it", || is_sent("Bearer second-login-77ab"));
    std::fs::remove_file(home.file("login")).unwrap();
    eventually("the failure is shown", || home.ok("secret list").contains("command failed"));
    home.run("doctor").stdout.has("token lapse").has("command failed");

    // A value that is set by hand ends the renewal. A JWT says when it lapses.
    let claims = BASE64URL_NOPAD.encode(json!({"exp": now() / 1000 + 3600}).to_string().as_bytes());
    home.feed(&format!("secret set token --host {HOST}"), format!("e30.{claims}.c2ln")).ok();
    home.ok("secret list").has("lapses").lacks("command");
    let findings = home.json("doctor");
    assert!(
        findings
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["check"] == "secret" && it["state"] == "warning")
    );
}
