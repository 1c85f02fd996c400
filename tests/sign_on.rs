//! Single sign-on against a real provider on loopback: the npm package `oidc-provider`.

use std::process::Stdio;

use serde_json::json;

use crate::harness::network::in_private_network;
use crate::harness::*;

/// An OpenID provider that makes a new key on each start, and logs in the account in the `x-account`
/// header. It can take the ways of a hosted provider, as that one's documentation describes them.
const PROVIDER: &str = r#"
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";
const verified = { email_verified: true };
const entra = { preferred_username: "bob@example.test", tid: "9122040d-6c67-4c5b-b112-36a304b66dad", ver: "2.0" };
const okta = { claims: { ...verified, groups: ["Everyone", "eng"], updated_at: 1311280970 }, isThin: true, redirect: "http://127.0.0.1:18741/callback" };
const vendor = {
  plain: { claims: verified, isThin: true, hasClaimsParameter: true },
  okta: { ...okta, hasImplicitGrant: true },
  "okta-without-implicit-grant": okta,
  auth0: { claims: { ...verified, nickname: "bob", updated_at: "2024-05-01T09:30:00.000Z" }, path: "/" },
  google: { claims: { ...verified, hd: "example.test" }, secret: "GOCSPX-secret" },
  entra: { claims: { ...entra, xms_edov: true } },
  "entra-without-optional-claim": { claims: entra },
}[process.argv[2]];
const server = createServer().listen(Number(process.argv[1]), "127.0.0.1", () => {
  const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
  const { groups, ...others } = vendor.claims;
  const claims = { email: ["email", ...Object.keys(others)], ...(groups && { groups: ["groups"] }) };
  const provider = new Provider(`http://127.0.0.1:${server.address().port}${vendor.path ?? ""}`, {
    jwks: { keys: [key] },
    clients: [{
      client_id: "umbra", application_type: "native", redirect_uris: ["http://127.0.0.1/callback"],
      ...(vendor.secret ? { client_secret: vendor.secret } : { token_endpoint_auth_method: "none" }),
      ...(vendor.hasImplicitGrant && { grant_types: ["authorization_code", "implicit"], response_types: ["code", "id_token"] }),
    }],
    claims,
    conformIdTokenClaims: Boolean(vendor.isThin),
    features: { devInteractions: { enabled: false }, claimsParameter: { enabled: Boolean(vendor.hasClaimsParameter) } },
    pkce: { required: () => true },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, email: sub, ...vendor.claims }) }),
  });
  const serve = provider.callback();
  server.on("request", async (request, response) => {
    const redirect = new URL(request.url, provider.issuer).searchParams.get("redirect_uri");
    if (redirect && vendor.redirect && redirect !== vendor.redirect) process.exit(1);
    if (!request.url.startsWith("/interaction/")) return serve(request, response);
    const accountId = request.headers["x-account"];
    if (accountId === "nobody") return provider.interactionFinished(request, response, { error: "access_denied" });
    const grant = new provider.Grant({ accountId, clientId: "umbra" });
    grant.addOIDCScope("openid email groups");
    grant.addOIDCClaims(["email", "email_verified", "groups"]);
    await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
  });
  console.log(`at http://127.0.0.1:${server.address().port} now`);
});
"#;

/// Opens the address `$2` as the account `$1`, and submits the form on the page if it has one.
const BROWSER: &str = r#"
page=$(curl -sL --max-time 60 --cookie '' -H "x-account: $1" "$2")
action=$(echo "$page" | sed -n 's/.*<form method="post" action="\([^"]*\)".*/\1/p')
fields=$(echo "$page" | sed -n 's/.*name="\([^"]*\)" value="\([^"]*\)".*/\1=\2/p' | paste -sd '&')
[ -z "$action" ] || curl -s --max-time 60 --data "$fields" "$action"
"#;

/// Starts the provider, and returns its process and URL.
fn provider(port: &str, vendor: &str) -> (Running, String) {
    let mut node =
        Running::start(tools::node("oidc", PROVIDER).args([port, vendor]).stderr(Stdio::null()));
    node.expect("at http");
    let url = format!("http{}", node.expect(" ").trim());
    (node, url)
}

/// Starts a provider in place of the one at `issuer`, with a new key.
fn replace(running: Running, issuer: &str, vendor: &str) -> Running {
    drop(running);
    provider(issuer.rsplit(':').next().unwrap(), vendor).0
}

/// A new device, whose browser is curl.
fn laptop_of(account: &str) -> Home {
    let home = Home::new().with("BROWSER", format!("sh browser {account}"));
    home.write("browser", BROWSER);
    home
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
        let (running, issuer) = provider("0", "plain");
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
        let _rotated = provider(issuer.rsplit(':').next().unwrap(), "plain");
        let second = laptop_of("bob@example.test");
        second.run(&login).fails(2, "waits for alice to run `umbra sync`");
        bob.ok("doctor").has("keys have changed");
        let update = bob.json("auth update-keys");
        assert_eq!(update["state"], "proposed");
        second.run(&login).fails(2, "waits for alice");
        alice.ok("status");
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
fn okta_gets_its_exact_port_and_is_asked_for_a_full_token_when_its_first_lacks_claims() {
    in_private_network(|| {
        let (running, issuer) = provider("0", "okta-without-implicit-grant");
        let (alice, login) = team_with(&issuer);
        laptop_of("bob@example.test")
            .run(&login)
            .fails(2, "lacks `email` and `email_verified`")
            .stderr
            .has("implicit grant");

        let _running = replace(running, &issuer, "okta");
        alice.ok("sync");
        laptop_of("bob@example.test").ok(&login);
        laptop_of("eve@elsewhere.test").run(&login).fails(2, "does not let this account join");
        alice.ok("team set oidc-allow group:eng");
        let link = alice.json("team show")["link"].as_str().unwrap().to_owned();
        laptop_of("carol@elsewhere.test").ok(&format!("auth login {link}"));
    });
}

#[test]
fn auth0_is_found_without_its_final_slash_and_its_token_with_a_date_as_text_is_read() {
    let (_running, issuer) = provider("0", "auth0");
    let (alice, login) = team_with(&issuer);
    assert_eq!(alice.json("team show")["oidc_issuer"], format!("{issuer}/"));
    laptop_of("bob@example.test").ok(&login);
    alice.ok("team set oidc-allow group:eng");
    laptop_of("carol@example.test").run(&login).fails(2, "lacks `groups`");
}

#[test]
fn entra_admits_an_address_only_with_its_optional_claim() {
    in_private_network(|| {
        let (running, issuer) = provider("0", "entra-without-optional-claim");
        let (alice, login) = team_with(&issuer);
        laptop_of("bob@example.test").run(&login).fails(2, "`xms_edov`").stderr.lacks("full one");
        let _running = replace(running, &issuer, "entra");
        alice.ok("sync");
        laptop_of("bob@example.test").ok(&login);
    });
}

#[test]
fn googles_new_keys_count_once_enough_admins_have_synced_and_keys_that_it_does_not_publish_never() {
    in_private_network(|| {
        let (running, issuer) = provider("0", "google");
        let (alice, login) = team_with(&issuer);
        let [carol, dave] =
            ["carol", "dave"].map(|name| alice.invite(&format!("{name} --role admin")));
        alice.ok("team threshold 2");
        laptop_of("bob@example.test").run(&login).fails(1, "--client-secret");
        let log_in =
            || laptop_of("bob@example.test").run(&format!("{login} --client-secret GOCSPX-secret"));
        log_in().ok();
        let keys = || alice.client().team().sign_on.issuer.clone();
        let first = keys();

        let running = replace(running, &issuer, "google");
        log_in().fails(2, "waits for any 2 of alice, carol, dave");
        alice.run("sync").warns("Signed for the new keys");
        let proposal = alice.client().team().proposals[0].id;
        dave.ok(&format!("proposal reject {proposal}"));
        assert_eq!(keys(), first);
        alice.ok("sync");
        log_in().fails(2, "waits for any 1 of carol, dave");

        // Alice has signed for keys that the issuer no longer publishes, so Carol does not.
        let _running = replace(running, &issuer, "google");
        carol.ok("sync");
        log_in().fails(2, "waits for any 1 of alice, dave");
        assert_eq!(keys(), first);
        dave.ok("member list");
        log_in().ok();
        assert_eq!(alice.json("proposal list"), json!([]));
    });
}

#[test]
fn when_a_login_expires_its_sessions_end_and_its_sandbox_closes_until_it_is_renewed() {
    let (_running, issuer) = provider("0", "plain");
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
