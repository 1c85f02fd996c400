//! The real Claude Code, Codex, git and gh, against mocks of their services.

use std::sync::atomic::{AtomicUsize, Ordering};

use data_encoding::BASE64URL_NOPAD;
use http::Response;
use serde_json::{Value, json};

use crate::harness::models::{anthropic, body, last_turn, openai, openai_over_websockets};
use crate::harness::origin::{Origin, Seen, status, whole};
use crate::harness::servers::git_server;
use crate::harness::terminal::Terminal;
use crate::harness::*;

impl Home {
    /// Maps `hosts` to `origin`, and writes its CA to `ca.pem`.
    fn map_hosts(&self, origin: &Origin, hosts: &[&str]) {
        self.attach(hosts[0], &hosts.iter().map(|host| origin.listed_as(host)).collect::<String>());
        self.write("ca.pem", &origin.ca);
    }
}

#[test]
fn claude_completes_a_turn_with_either_kind_of_credential_and_never_has_it() {
    let home = Home::up();
    let origin = Origin::answering(true, anthropic);
    home.map_hosts(&origin, &["api.anthropic.com", "platform.claude.com", "downloads.claude.ai"]);
    let key = format!("sk-ant-api03-{TOKEN}");
    let token = format!("sk-ant-oat01-{TOKEN}");
    home.feed("claude connect --ca ca.pem", format!(" {key}\r\n"))
        .ok()
        .has("applied: connect claude in dev");
    home.ok("claude -- -p hello").has("the turn is complete");
    let turn = last_turn(&origin);
    assert_eq!(
        (turn.header("x-api-key"), turn.header("authorization")),
        (Some(key.as_str()), None)
    );
    body(&turn).has("ANTHROPIC_API_KEY=umbra-proxy-injected").lacks(TOKEN);

    // In a terminal, Claude asks no first-run question, and keeps running after a detach.
    let terminal = Terminal::open(&home, 120, 40);
    home.sh("mkdir shop").ok();
    terminal.enter("umbra claude --workspace shop -- hello").shows("the turn is complete");
    terminal
        .press("C-\\")
        .shows("umbra attach claude")
        .enter("clear; umbra attach claude")
        .shows("the turn is complete");

    let log = home.json("traffic-logs");
    let mut refused = log.as_array().unwrap().iter().filter(|it| !it["reason"].is_null());
    assert_eq!(refused.find(|it| it["host"] == "api.anthropic.com"), None);

    home.feed("claude connect --ca ca.pem", &token).ok();
    home.ok("claude -- -p hello").has("the turn is complete");
    let turn = last_turn(&origin);
    assert_eq!(
        (turn.header("x-api-key"), turn.header("authorization")),
        (None, Some(format!("Bearer {token}").as_str()))
    );
    home.assert_nowhere(TOKEN);
}

#[test]
fn connect_narrows_a_claude_profile_of_version_1_so_that_no_other_profile_widens_it() {
    let origin = Origin::start();
    let home = Home::up();
    home.map_hosts(&origin, &["api.anthropic.com"]);
    home.attach(
        "claude",
        include_str!("../cli/src/commands/policy/profile/template/version-1/claude.toml"),
    );
    home.ok("profile allow claude docs.example.test");
    home.run("status").stderr.has("profile claude is behind");
    home.feed("claude connect --ca ca.pem", TOKEN).ok();
    home.run("status").stderr.lacks("behind");
    home.ok("profile check GET https://docs.example.test/");

    let others =
        ["DELETE /v1/files/1", "POST /v1/organizations/invites", "POST /v1/messages/batches"];
    let ask = |request: &str| {
        home.curl(&format!("-X {}", request.replace(' ', " https://api.anthropic.com")))
    };
    for request in others {
        ask(request).refused("destination_not_allowed");
    }
    home.ok("profile create everything --template internet");
    home.ok("cvm attach dev --profile everything --wait");
    for request in others {
        ask(request).has(" 200 ");
        assert_eq!(origin.last().header("x-api-key"), None);
    }

    // This body is too large for a body assertion to read, and its tools come last.
    let conversation = |tools: Value| {
        json!({"messages": [{"content": "word ".repeat(300_000)}], "tools": tools}).to_string()
    };
    let send = |body: &str| {
        let curl = "ssh -- curl -sSi --json @- https://api.anthropic.com/v1/messages?beta=true";
        home.feed(curl, body).ok()
    };
    let plain = conversation(json!([{"name": "Bash"}]));
    let fetching = conversation(json!([{"type": "web_fetch_20250910"}]));
    send(&plain).has(" 200 ");
    assert!(
        origin.last().body == plain.as_bytes() && origin.last().header("x-api-key") == Some(TOKEN)
    );
    send(&fetching).refused("body_assertion_failed").has("web_fetch");
    assert!(origin.seen().iter().all(|seen| seen.body != fetching.as_bytes()));
    let rule = r#"{ host = "api.anthropic.com", exact_paths = ["/v1/messages"], model_api = "anthropic", provider_access = ["web_fetch"] }"#;
    home.attach("fetch", &format!("allowed_destinations = [{rule}]"));
    send(&fetching).has(" 200 ");
    let calling = r#"{"mcp_servers": [{"url": "https://a.test"}]}"#;
    send(calling).refused("body_assertion_failed");

    // The model check applies wherever the key is injected, and another profile's injection cannot
    // send the key to more paths.
    home.ok("cvm detach dev --profile fetch");
    home.ok("profile remove-rule claude claude-messages");
    let inject = r#"secret_injections = [{ match = { host = "api.anthropic.com", paths = ["/v1/files"] }, header = "x-api-key", value_from = { user_secret = "claude" } }]"#;
    home.attach("files", inject);
    send(calling).refused("body_assertion_failed");
    ask("GET /v1/files").has(" 200 ");
    assert_eq!(origin.last().header("x-api-key"), None);
    home.write("own.toml", inject);
    home.ok("profile configure claude --policy-file own.toml");
    home.feed("claude connect --ca ca.pem", TOKEN).ok();
    ask("GET /v1/files").has(" 200 ");
    assert_eq!(origin.last().header("x-api-key"), Some(TOKEN));

    home.write("wide.toml", inject.replace(r#", paths = ["/v1/files"]"#, ""));
    home.ok("profile configure claude --policy-file wide.toml");
    home.feed("claude connect --ca ca.pem", TOKEN).stderr.has("all of the API");
    home.run("status").stderr.lacks("behind");
    home.ok("profile configure claude --policy-file own.toml");
    home.run("status").stderr.has("your claude credential is behind");
}

#[test]
fn codex_completes_a_turn_over_a_websocket_but_cannot_have_the_provider_open_pages() {
    let (origin, received) = openai_over_websockets();
    let home = Home::up();
    home.map_hosts(&origin, &["api.openai.com", "chatgpt.com"]);
    home.feed("codex connect --ca ca.pem", TOKEN).ok();
    // With this model, Codex asks for live web search by default.
    home.sh("mkdir -p .codex; echo '# web_search = 1' >.codex/config.toml").ok();
    home.ok("codex -- exec --model gpt-5.5 --config hide_agent_reasoning=true hello")
        .has("the turn is complete");
    let live = "codex -- exec --model gpt-5.5 --config 'web_search=\"live\"' hello";
    home.run(live).fails(1, "body_assertion_failed");
    received.lock().unwrap().concat().has("ran-as-root").lacks("external_web_access");

    let rule = r#"{ host = "api.openai.com", exact_paths = ["/v1/responses"], model_api = "openai", provider_access = ["web_fetch"] }"#;
    home.attach("search", &format!("allowed_destinations = [{rule}]"));
    home.ok("codex -- exec --model gpt-5.5 hello").has("the turn is complete");
    received.lock().unwrap().concat().has("external_web_access");
}

#[test]
fn codex_completes_a_turn_with_an_api_key_and_never_has_it() {
    let home = Home::up();
    let origin = Origin::answering(false, openai);
    home.map_hosts(&origin, &["api.openai.com", "chatgpt.com"]);
    home.feed("codex connect --ca ca.pem", TOKEN).ok();
    let turn = home.run("codex -- exec hello");
    turn.stderr.lacks("Umbra refused");
    turn.ok().has("the turn is complete");
    assert_eq!(last_turn(&origin).header("authorization").unwrap(), format!("Bearer {TOKEN}"));
    body(&last_turn(&origin)).has("umbra-proxy-injected").lacks(TOKEN);
    Terminal::open(&home, 120, 40).enter("umbra codex -- hello").shows("the turn is complete");
    home.assert_nowhere(TOKEN);
}

/// An access token that expires in `days`.
fn access_token(number: usize, days: u64) -> String {
    let claims = json!({"exp": now() / 86_400_000 * 86_400 + days * 86_400, "https://api.openai.com/auth": {"chatgpt_plan_type": "enterprise"}});
    format!("e30.{}.{TOKEN}-{number}", BASE64URL_NOPAD.encode(claims.to_string().as_bytes()))
}

#[test]
fn a_chatgpt_login_is_renewed_by_the_device_alone_and_each_refresh_token_is_used_once() {
    let used = AtomicUsize::new(0);
    let issuer = Origin::answering(false, move |seen| {
        let asked = serde_json::from_slice::<Value>(&seen.body).unwrap();
        let number = used.fetch_add(1, Ordering::SeqCst);
        if asked["refresh_token"] != format!("rotating-{number}")
            || asked["grant_type"] != "refresh_token"
        {
            return status(401);
        }
        let next = json!({"access_token": access_token(number + 1, 10), "refresh_token": format!("rotating-{}", number + 1)});
        Response::new(whole(next.to_string()))
    });
    let home = Home::up()
        .with("CODEX_REFRESH_TOKEN_URL_OVERRIDE", format!("http://{}/oauth/token", issuer.address));
    let origin = Origin::answering(false, openai);
    home.map_hosts(&origin, &["api.openai.com", "chatgpt.com"]);
    let tokens = json!({"id_token": access_token(0, 1), "access_token": access_token(0, 1), "refresh_token": "rotating-0", "account_id": "account-7"});
    home.feed(
        "codex connect --ca ca.pem",
        json!({"OPENAI_API_KEY": null, "tokens": tokens}).to_string(),
    )
    .ok();

    let both = [home.spawn("codex -- exec hello"), home.spawn("codex -- --version")];
    both.map(|codex| codex.finish(b"").ok())[0].has("the turn is complete");
    assert_eq!(issuer.seen().len(), 1);
    home.ok("codex connect --refresh --wait");
    home.ok("codex -- exec hello").has("the turn is complete");
    let turn = last_turn(&origin);
    assert!(turn.header("authorization").unwrap().ends_with(&format!("{TOKEN}-2")));
    assert_eq!((turn.header("chatgpt-account-id"), issuer.seen().len()), (Some("account-7"), 2));
    home.curl("https://chatgpt.com/backend-api/wham/usage");
    for path in ["config/bundle", "usage"] {
        let is_it = |seen: &Seen| seen.line == format!("GET /backend-api/wham/{path}");
        origin.seen().into_iter().rfind(is_it).unwrap().header("authorization").unwrap().has(TOKEN);
    }

    home.ok("profile create everything --template internet");
    home.ok("cvm attach dev --profile everything --wait");
    home.curl("-d x https://auth.openai.com/oauth/token").refused("blocked_destination");
    home.assert_nowhere(TOKEN);
    let kept = home.files_with("rotating-");
    assert!(kept.len() == 1 && kept[0].ends_with("chatgpt-login.json"), "{kept:?}");
}

#[test]
fn a_newcomer_connects_github_and_once_an_admin_approves_pushes_a_branch_to_that_repository_alone()
{
    let origin =
        git_server(&["acme/shop.git", "acme/other.git"], &format!("x-access-token:{TOKEN}"));
    let alice = Home::founded();
    let bob = alice.invite("bob");
    bob.ok("cvm launch");
    alice.write(
        "origin.toml",
        format!(
            "required = true\n{}{}",
            origin.listed_as("github.com"),
            origin.listed_as("api.github.com")
        ),
    );
    alice.ok("profile create origin --policy-file origin.toml");
    bob.write("ca.pem", &origin.ca);
    bob.write(".gitconfig", "[user]\nname = \"Bob \\\"B\\\" Builder\"\nemail = bob@example.test\n");
    for _ in 0..2 {
        bob.feed(
            "github connect --repo https://github.com/acme/shop.git --no-hold-pushes --ca ca.pem",
            TOKEN,
        )
        .ok()
        .has("proposed: connect github");
    }
    let push = "git clone -q git@github.com:acme/shop.git && cd shop && git switch -qc umbra/bob/fix && git commit -q --allow-empty -m fix
        git push -q origin HEAD && git ls-remote && git log --format='%an <%ae>' && gh api repos/acme/shop";
    assert_ne!(bob.sh(push).code, Some(0));
    let proposals = column(&alice.json("proposal list"), "id");
    assert_eq!(proposals.len(), 2);
    proposals.iter().for_each(|id| drop(alice.ok(&format!("proposal approve {id} --wait"))));
    bob.sh(push)
        .ok()
        .has("refs/heads/umbra/bob/fix")
        .has(r#"Bob "B" Builder <bob@example.test>"#)
        .has("from-the-api");
    assert_eq!(origin.last().header("authorization").unwrap(), format!("Bearer {TOKEN}"));
    bob.sh("git ls-remote https://github.com/acme/other.git").fails(128, "403");
    bob.assert_nowhere(TOKEN);

    // A weak shared secret is masked only for those who have its profile.
    alice.write("ca.pem", &origin.ca);
    alice.ok("profile create closed");
    let share = |name: &str, value: &str| {
        let set =
            format!("secret set {name} --host api.github.com --profile closed --ca ca.pem --wait");
        alice.feed(&set, value).ok();
    };
    share("weak", "name");
    share("strong", "from-the-api");
    let fetch = || bob.curl("https://api.github.com/repos/acme/shop");
    fetch().has(r#"{"name": "************"}"#);
    alice.ok("profile members add closed bob --wait");
    fetch().has(r#"{"****": "************"}"#);
}

#[test]
fn an_unrestricted_github_token_goes_only_to_the_named_repositories_whatever_the_profiles_allow() {
    let origin = Origin::start();
    let home = Home::up();
    home.map_hosts(&origin, &["github.com", "api.github.com"]);
    let has_token = |url: &str| {
        home.curl(&format!("https://{url}")).has(" 200 ");
        origin.last().header("authorization").is_some()
    };
    let connect = |options: &str| {
        home.feed(&format!("github connect --unrestricted --ca ca.pem {options}"), TOKEN)
    };
    connect("").ok();
    assert!(has_token("api.github.com/user/keys"));
    // Recreate the token that version 1 sealed.
    let client = home.client();
    let mut binding = client.team().secrets[0].binding.clone();
    binding.environment.retain(|name, _| name.as_str() == "GH_TOKEN");
    let value = umbra_rules::SecretValue::new(TOKEN.into()).unwrap();
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(umbra_client::secret::set(&client, binding, &value))
        .unwrap();
    home.run("status").stderr.has("your GitHub token is behind");

    connect("--repo acme/shop").ok();
    home.run("status").stderr.lacks("behind");
    // A gateway of version 1 cannot read the new record, and must not keep the earlier token.
    home.ok("audit events").has("remove secret github");
    assert!(
        has_token("github.com/acme/shop.git/info/refs")
            && has_token("api.github.com/repos/acme/shop")
    );
    for path in
        ["graphql", "gists", "user/keys", "repos/acme/other", "repos/acme/shop2", "acme/shop"]
    {
        assert!(!has_token(&format!("api.github.com/{path}")), "{path}");
    }
    assert!(!has_token("github.com/acme/other.git/info/refs"));

    connect("--repo acme/other").stderr.has("only to acme/other, acme/shop");
    assert!(has_token("api.github.com/repos/acme/shop"));
    home.ok("secret remove github");
    connect("--repo acme/other").ok();
    connect("").stderr.has("only to acme/other, and");
    assert!(!has_token("api.github.com/user/keys"));
    home.ok("secret remove github");
    connect("").ok();
    home.ok("secret list").lacks("github.com/");
    assert!(has_token("api.github.com/user/keys"));
    home.run("status").stderr.lacks("behind");
}
