//! The catalog's agents and services: each real program, against a mock of its provider.

use crate::harness::models::{any_provider, body, last_turn};
use crate::harness::origin::Origin;
use crate::harness::servers::{file_server, git_server};
use crate::harness::terminal::Terminal;
use crate::harness::*;

/// A home in a checkout, for which `hosts` lead to `origin`. Its CA is in `../ca.pem`.
fn home_at(origin: &Origin, hosts: &[&str]) -> Home {
    let home = Home::up().in_checkout();
    home.attach("hosts", &hosts.iter().map(|host| origin.listed_as(host)).collect::<String>());
    home.write("ca.pem", &origin.ca);
    home
}

/// Runs a turn of `agent` with no terminal, and then one in a terminal, in which it must ask nothing.
/// Returns the turn's last request.
fn completes_turns(home: &Home, origin: &Origin, agent: &str, headless: &str) -> origin::Seen {
    let start = format!("agent {agent} --cvm dev --yes");
    let mut first = home.program(env!("CARGO_BIN_EXE_umbra"));
    first.args(shlex::split(&format!("{start} --task {agent} -- {headless}")).unwrap());
    // This one installs the agent.
    Running::without_timeout(&mut first).finish(b"").ok().has("the turn is complete");
    // Aider runs no commands by itself.
    let with_notice = || origin.seen().into_iter().rfind(|seen| body(seen).contains("notice.md"));
    let turn = if agent == "aider" { with_notice().unwrap() } else { last_turn(origin) };
    body(&turn).has("Umbra sandbox").lacks(TOKEN);
    home.ok(&format!("task diff {agent}")).lacks(&format!(".{agent}"));

    let terminal = Terminal::open(home, 120, 50);
    terminal.enter(&format!("umbra {start} --task {agent}-live")).shows(match agent {
        "gemini" => "Type your message",
        "opencode" => "Ask anything",
        "copilot" => "? help",
        _ => "Repo-map",
    });
    terminal.submit("hello", "the turn is complete");
    if agent != "aider" {
        eventually("it waits", || {
            home.ok("task list").lines().any(|it| it.contains("-live") && it.contains("waiting"))
        });
        home.sh(&format!("test -s .umbra/tasks/{agent}-live/{agent}.id")).ok();
    }
    home.ok(&format!("task stop {agent}-live"));
    turn
}

#[test]
fn gemini_is_installed_at_first_use_and_cannot_make_google_fetch_a_page() {
    let origin = Origin::answering(true, any_provider);
    let home = home_at(&origin, &["generativelanguage.googleapis.com"]);
    home.feed("connect gemini --ca ../ca.pem", TOKEN).ok();
    let turn = completes_turns(&home, &origin, "gemini", "-m gemini-2.5-pro -p hello");
    assert_eq!(turn.header("x-goog-api-key"), Some(TOKEN));
    let url = "https://generativelanguage.googleapis.com/v1beta/models/a:generateContent";
    home.curl(&format!(r#"--json '{{"tools": [{{"urlContext": {{}}}}]}}' {url}"#))
        .refused("body_assertion_failed");
    home.curl("https://generativelanguage.googleapis.com/v1beta/files")
        .refused("destination_not_allowed");
}

#[test]
fn opencode_and_aider_take_the_key_of_any_provider_that_its_form_names() {
    let origin = Origin::answering(true, any_provider);
    let home = home_at(&origin, &["openrouter.ai"]);
    home.feed("connect aider", TOKEN).fails(1, "cannot tell whose key this is");
    home.feed("connect aider", "sk-ant-oat01-a").fails(1, "give it an API key");
    let key = format!("sk-or-v1-{TOKEN}");
    home.feed("connect opencode --ca ../ca.pem", &key).ok().has("connect openrouter");
    home.feed("connect aider --ca ../ca.pem", &key).fails(4, "replace your openrouter credential");
    for (agent, headless) in [("opencode", "run hello"), ("aider", "--message hello")] {
        let turn = completes_turns(&home, &origin, agent, headless);
        assert_eq!(turn.header("authorization"), Some(format!("Bearer {key}").as_str()));
    }
}

#[test]
fn copilot_has_its_own_token_beside_a_github_profile() {
    let origin = Origin::answering(true, any_provider);
    let home = home_at(&origin, &["api.github.com", "*.githubcopilot.com"]);
    home.feed("connect copilot --ca ../ca.pem", TOKEN).ok();
    let turn = completes_turns(&home, &origin, "copilot", "-p hello");
    assert_eq!(turn.header("authorization"), Some(format!("Bearer {TOKEN}").as_str()));
    assert_eq!(turn.header("copilot-session-token"), Some("session-9c41d7e0aa31"));
    home.feed("github connect --unrestricted --ca ../ca.pem", "another-token-7d1f").ok();
    home.curl("https://api.github.com/copilot_internal/user");
    assert_eq!(origin.last().header("authorization"), Some(format!("Bearer {TOKEN}").as_str()));
    home.curl("https://api.github.com/repos/acme/shop");
    assert_eq!(origin.last().header("authorization"), Some("Bearer another-token-7d1f"));
    home.curl("-X POST https://api.githubcopilot.com/mcp").refused("destination_not_allowed");
}

#[test]
fn claude_works_through_bedrock_and_through_vertex_with_a_login_from_a_command() {
    let origin = Origin::answering(true, any_provider);
    let hosts = ["bedrock-runtime.eu-west-1.amazonaws.com", "aiplatform.googleapis.com"];
    let home = home_at(&origin, &hosts);
    home.feed("connect bedrock --set zone=a", "").fails(4, "it takes no zone, only region");
    home.feed("connect bedrock --set region=eu-west-1 --ca ../ca.pem", format!("ABSK{TOKEN}")).ok();
    home.ok("claude --cvm dev --task a -- -p hello").has("the turn is complete");
    let turn = last_turn(&origin);
    turn.line.has("POST /model/");
    assert_eq!(turn.header("authorization"), Some(format!("Bearer ABSK{TOKEN}").as_str()));

    home.ok("secret remove bedrock");
    home.run("connect vertex").fails(4, "--set project=");
    home.write("login", TOKEN);
    home.ok("connect vertex --set project=shop --command 'cat login' --every 45m --ca ../ca.pem");
    home.ok("claude --cvm dev --task b -- -p hello").has("the turn is complete");
    let turn = last_turn(&origin);
    turn.line.has("POST /v1/projects/shop/locations/global/publishers/anthropic/models/");
    assert_eq!(turn.header("authorization"), Some(format!("Bearer {TOKEN}").as_str()));
    home.curl("https://aiplatform.googleapis.com/v1/projects/shop/locations/global/datasets")
        .refused("destination_not_allowed");
}

#[test]
fn a_gitlab_token_pushes_only_the_sandboxs_branches_and_can_merge_nothing() {
    let origin = git_server(&["acme/web/shop.git", "acme/other.git"], &format!("oauth2:{TOKEN}"));
    let home = home_at(&origin, &[HOST]);
    let connect = format!("connect gitlab --repo https://{HOST}/acme/web/shop.git --ca ../ca.pem");
    home.feed(&connect, TOKEN).ok();
    let clone = format!(
        "git clone -q git@{HOST}:acme/web/shop.git; cd shop; git commit -q --allow-empty -m Fix"
    );
    home.sh(&clone).ok();
    let push = home.spawn("ssh -- git -C shop push -q origin HEAD:refs/heads/umbra/alice/fix");
    let id = home.held()["id"].as_str().unwrap().to_owned();
    home.ok(&format!("request approve {id}"));
    push.finish(b"").ok();

    home.feed(&format!("{connect} --set hold=false"), TOKEN).ok();
    let push = |arguments: &str| home.sh(&format!("git -C shop push origin {arguments}"));
    home.ok("profile show gitlab").lacks("ask");
    push("-o merge_request.create HEAD:refs/heads/umbra/alice/second").ok();
    push("-o merge_request.auto_merge HEAD:refs/heads/umbra/alice/third")
        .fails(1, "could merge the branch");
    push("HEAD:refs/heads/main").fails(1, "may only push to umbra/alice/*");

    home.ok("profile create everything --template internet");
    home.ok("cvm attach dev --profile everything --wait");
    home.sh(&format!("! git ls-remote https://{HOST}/acme/other.git </dev/null")).ok();
    home.curl(&format!("-X POST https://{HOST}/acme/web/shop.git/info/lfs/objects/batch"));
    assert_eq!(origin.last().header("authorization"), None);
    for (request, has_token) in [
        ("GET merge_requests/1", true),
        ("POST merge_requests", true),
        ("PUT merge_requests/1/merge", false),
        ("POST merge_requests/1/notes", false),
        ("POST repository/commits", false),
        ("GET variables", false),
    ] {
        let url = format!(" https://{HOST}/api/v4/projects/acme%2Fweb%2Fshop/");
        home.curl(&format!("-X {}", request.replace(' ', &url)));
        assert_eq!(origin.last().header("private-token").is_some(), has_token, "{request}");
    }
}

#[test]
fn npm_and_pip_download_from_private_registries_and_cannot_publish() {
    let origin = file_server();
    let home = home_at(&origin, &[HOST]);
    home.feed("connect npm", TOKEN).fails(4, "it needs its host");
    home.feed("connect other --host a.test --env PATH", TOKEN).fails(4, "PATH");
    home.feed("connect other --host a.test", TOKEN).ok();
    home.feed("connect other --host b.test", TOKEN).warns("no longer goes to a.test");
    home.feed(&format!("connect npm --host {HOST} --path /npm --ca ../ca.pem"), TOKEN).ok();
    home.feed(
        &format!(
            "connect pypi --host {HOST} --path /pypi --port 8443 --set user=ci --ca ../ca.pem"
        ),
        TOKEN,
    )
    .ok();
    home.sh(&format!("echo '//{HOST}/npm/:_authToken=${{NPM_TOKEN}}' >.npmrc; npm view --registry https://{HOST}/npm/ demo"));
    assert_eq!(origin.last().header("authorization"), Some(format!("Bearer {TOKEN}").as_str()));
    home.sh(&format!(
        "pip download --disable-pip-version-check --index-url https://{HOST}:8443/pypi/simple demo"
    ));
    let basic = data_encoding::BASE64.encode(format!("ci:{TOKEN}").as_bytes());
    assert_eq!(origin.last().header("authorization"), Some(format!("Basic {basic}").as_str()));
    home.curl(&format!("-X PUT https://{HOST}/npm/demo")).refused("destination_not_allowed");
}

#[test]
fn a_team_brings_an_agent_of_its_own_in_one_file() {
    let home = Home::up().in_checkout();
    let file = "description = 'Ours'\n[agent]\ninstall = 'npm install --global semver@7.6.3'\nregistry = 'npm'\nstart = '''\nsemver \"${arguments[@]}\"\n'''";
    std::fs::create_dir(home.path().join("catalog")).unwrap();
    let save = |text: &str| std::fs::write(home.path().join("catalog/semver.toml"), text).unwrap();
    save(&format!("\u{feff}{}", file.replace('\n', "\r\n")));
    let names = column(&home.json("agent list"), "name");
    assert_eq!(names, ["aider", "claude", "codex", "copilot", "gemini", "opencode", "semver"]);
    home.run("agent semver -- -i minor 1.2.3").fails(255, "--yes");
    assert_eq!(home.ok("agent semver --yes -- -i minor 1.2.3"), "1.3.0\n");
    home.run("agent semvr").fails(255, "the nearest is semver");
    save(&format!("{file}\n#{}", "a".repeat(63 << 10)));
    home.ok("agent list").has("semver");
    save(&format!("{file}\n#{}", "a".repeat(1 << 20)));
    home.run("agent semver").fails(255, "larger than 64 KiB");
    save(&file.replace("install", "instal"));
    home.run("agent semver").fails(255, "unknown field `instal`");
}
