//! Single sign-on against a real provider on loopback: the npm package `oidc-provider`.

use std::process::Stdio;

use serde_json::json;

use crate::harness::network::in_private_network;
use crate::harness::*;

/// An OpenID provider that makes a new key on each start, and logs in the account in the `x-account`
/// header.
const PROVIDER: &str = r#"
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";
const server = createServer().listen(Number(process.argv[1]), "127.0.0.1", () => {
  const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
  const provider = new Provider(`http://127.0.0.1:${server.address().port}`, {
    jwks: { keys: [key] },
    clients: [{ client_id: "umbra", application_type: "native", token_endpoint_auth_method: "none", redirect_uris: ["http://127.0.0.1/callback"] }],
    claims: { email: ["email", "email_verified"] },
    features: { devInteractions: { enabled: false }, claimsParameter: { enabled: true } },
    pkce: { required: () => true },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, email: sub, email_verified: true }) }),
  });
  const serve = provider.callback();
  server.on("request", async (request, response) => {
    if (!request.url.startsWith("/interaction/")) return serve(request, response);
    const accountId = request.headers["x-account"];
    if (accountId === "nobody") return provider.interactionFinished(request, response, { error: "access_denied" });
    const grant = new provider.Grant({ accountId, clientId: "umbra" });
    grant.addOIDCScope("openid email");
    grant.addOIDCClaims(["email", "email_verified"]);
    await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
  });
  console.log(`at ${provider.issuer} now`);
});
"#;

/// Starts the provider, and returns its process and URL.
fn provider(port: &str) -> (Running, String) {
    let mut node = Running::start(tools::node("oidc", PROVIDER).arg(port).stderr(Stdio::null()));
    node.expect("at http");
    let url = format!("http{}", node.expect(" ").trim());
    (node, url)
}

/// A new device, whose browser is curl.
fn laptop_of(account: &str) -> Home {
    Home::new()
        .with("BROWSER", format!("curl -sL --max-time 60 --cookie '' -H 'x-account: {account}'"))
}

/// Founds a team that admits `@example.test`. Returns its admin and the command that logs in to it.
fn team_with(issuer: &str) -> (Home, String) {
    let alice = Home::founded();
    alice.run(&format!("team set oidc-issuer {issuer}")).warns("oidc-client-id");
    alice.ok("team set oidc-client-id umbra");
    alice.ok("team set oidc-allow @Example.test");
    let link = alice.json("team show")["link"].as_str().unwrap().to_owned();
    (alice, format!("auth login {link}"))
}

#[test]
fn an_account_that_the_charter_names_joins_and_its_login_outlives_the_issuer_and_its_keys() {
    in_private_network(|| {
        let (running, issuer) = provider("0");
        let (alice, login) = team_with(&issuer);
        laptop_of("eve@elsewhere.test").run(&login).fails(2, "does not let this account join");
        laptop_of("nobody").run(&login).fails(2, "access_denied");
        alice.run("team set oidc-issuer http://id.example.test").fails(1, "not an https URL");
        alice.run(&login.replace("auth login", "join")).fails(1, "umbra auth login");
        let bob = laptop_of("bob@example.test");
        let joined = bob.json(&login);
        assert_eq!(
            [&joined["member"], &joined["role"], &joined["account"]],
            ["bob", "developer", "bob@example.test"]
        );
        assert_eq!(bob.json("profile create mine")["state"], "proposed");
        bob.run("invite --device").fails(2, "umbra auth login");

        drop(running);
        let auditor = alice.invite("ann --role auditor");
        assert_eq!(column(&auditor.json("--offline member list"), "name"), ["alice", "ann", "bob"]);
        let _rotated = provider(issuer.rsplit(':').next().unwrap());
        let second = laptop_of("bob@example.test");
        second.run(&login).fails(2, "umbra auth update-keys");
        alice.ok("doctor").has("keys have changed");
        let update = bob.json("auth update-keys");
        assert_eq!(update["state"], "proposed");
        alice.ok(&format!("proposal approve {}", update["record"].as_str().unwrap()));
        second.ok(&login);
        bob.ok("sync");
        assert_eq!(column(&auditor.json("member list"), "devices"), ["1", "1", "2"]);

        alice.ok("member remove bob --yes");
        bob.run("auth login").fails(2, "removed");
        laptop_of("bob@example.test").run(&login).fails(2, "removed");
        laptop_of("carol@example.test").ok(&login);
    });
}

#[test]
fn when_a_login_expires_its_sessions_end_and_its_sandbox_closes_until_it_is_renewed() {
    let (_running, issuer) = provider("0");
    let origin = origin::Origin::start();
    let (alice, login) = team_with(&issuer);
    let bob = laptop_of("bob@example.test");
    alice.write("all.toml", format!("required = true\n{ALLOW}\n{}", origin.listed_as(HOST)));
    alice.ok("profile create all --policy-file all.toml");
    bob.ok(&login);
    bob.ok("cvm launch");
    bob.sh(&format!(
        "nohup sh -c 'while sleep 0.2; do curl https://{HOST}/; done' &>/dev/null </dev/null &"
    ))
    .ok();
    let mut session = bob.spawn("ssh -- sh -c 'echo in; sleep 600'");
    session.expect("in\n");
    let newest = || alice.last_request()["reason"].clone();
    eventually("its requests pass", || !origin.seen().is_empty());

    // Shorten the lifetime so that the login expires in three seconds, with no further record.
    let expires: jiff::Timestamp =
        bob.json("auth status")["expires"].as_str().unwrap().parse().unwrap();
    let age = 30 * 86_400 - expires.duration_since(jiff::Timestamp::now()).as_secs();
    alice.ok(&format!("team set oidc-lifetime {}", age + 3));
    eventually("the session has ended", || session.has_ended());
    eventually("the sandbox is closed", || newest() == "policy_stale");
    bob.run("sync").fails(2, "umbra auth login");

    alice.ok("team set oidc-lifetime 1h");
    bob.ok("auth login");
    assert_eq!(bob.json("auth status")["expired"], json!(false));
    eventually("the sandbox is open", || newest().is_null());
    assert_eq!(column(&alice.json("device list"), "member"), ["alice", "bob"]);
}
