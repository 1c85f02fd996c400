//! `push_branches`, `mcp_tools` and `ask`. The end-to-end tests have them with real clients.

use umbra_ledger::{Hash, HeldRequest, SigningKey, Verdict};
use umbra_rules::{Endpoint, MAX_MCP_BODY};

use super::*;
use crate::VerdictError;

const EVERYTHING: &str =
    r#"allowed_destinations = [{ host = "*" }, { host = "*", scheme = "tcp", ports = [443] }]"#;
const JSON: &str = "Content-Type: application/json";

fn push(branch: &str) -> Vec<u8> {
    let command =
        format!("{} {} refs/heads/{branch}\0report-status", "0".repeat(40), "1".repeat(40));
    format!("{:04x}{command}0000PACK", command.len() + 4).into()
}

fn call(tool: &str, argument: &str) -> String {
    let params = serde_json::json!({"name": tool, "arguments": {"text": argument}});
    serde_json::json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        .to_string()
}

#[test]
fn every_matching_restriction_holds_whatever_other_profiles_allow_and_however_a_push_is_spelt() {
    let origin = Origin::start();
    let rule = |branches: &str| {
        format!(
            r#"allowed_destinations = [{{ host = "{HOST}", paths = ["/shop.git"], push_branches = [{branches}] }}]"#
        )
    };
    let sandbox = Sandbox::reaching(&origin, &rule(r#""umbra/{member}/*", "dev""#));
    sandbox.attach("wider", &rule(r#""umbra/*", "main""#));
    sandbox.attach("everything", EVERYTHING);
    let send = |path: &str, headers: &[&str], body: &[u8]| {
        sandbox.call(&format!("POST https://{HOST}{path}"), headers, body)
    };
    let usual = "/shop.git/git-receive-pack";
    let gzip = ["Content-Encoding: gzip"];
    for branch in ["main", "dev", "umbra/bob/a"] {
        send(usual, &[], &push(branch))
            .has(" 200 ")
            .has(&format!("ng refs/heads/{branch} Umbra refused"));
    }
    for path in [
        "/SHOP.git/git-receive-pack",
        "/shop/git-receive-pack/",
        "/%73hop.git/Git-Receive-P%61ck;a",
    ] {
        send(path, &[], &push("main")).has("ng refs/heads/main");
    }
    send(usual, &gzip, &compress("gzip", &push("main"))).has("ng refs/heads/main");
    send("/shop.git/a", &["Content-Type: application/x-git-receive-pack-request"], &push("main"))
        .has("ng refs");
    send(usual, &["Content-Encoding: br"], &compress("br", &push("umbra/alice/a")))
        .refused("action_not_allowed");
    send(usual, &[], &push("umbra/alice/a")[..50]).refused("action_not_allowed");
    sandbox
        .call(&format!("PUT https://{HOST}/shop.git/refs/heads/main"), &[], "1")
        .refused("action_not_allowed");
    sandbox.send_to(Endpoint::from_authority(parse("tcp"), &format!("{HOST}:443")).ok(), "");
    sandbox.logs_block(Reason::ActionNotAllowed);
    assert_eq!(origin.seen().len(), 0);

    let own = compress("gzip", &push("umbra/alice/a"));
    send(usual, &gzip, &own).has("hello");
    assert_eq!(origin.last().body, own);
    // Under no restriction, a push is logged if it can be read, and passes either way.
    send("/other.git/git-receive-pack", &[], b"not a push").has("hello");
    send("/other.git/git-receive-pack", &[], &push("main")).has("hello");
    assert_eq!(sandbox.last_request().decision.actions.refs[0].name, "refs/heads/main");
}

#[test]
fn an_mcp_call_is_read_whole_up_to_its_limit_and_what_cannot_be_read_is_refused() {
    let origin = Origin::start();
    let rule =
        format!(r#"allowed_destinations = [{{ host = "{HOST}", mcp_tools = ["search_*"] }}]"#);
    let sandbox = Sandbox::reaching(&origin, &rule);
    sandbox.attach("everything", EVERYTHING);
    let url = format!("https://{HOST}/mcp");
    let send = |headers: &[&str], body: &str| sandbox.call(&format!("POST {url}"), headers, body);
    let of_size = |size| call("search_code", &" ".repeat(size - call("search_code", "").len()));
    send(&[JSON], &call("delete", "")).has(" 200 ").has(r#""id":1,"error":{"code":-32602"#);
    send(&[JSON], &format!("[{},{}]", call("search_code", ""), call("delete", "")))
        .has(r#"[{"jsonrpc""#);
    send(&[], &call("search_code", "")).refused("action_not_allowed");
    send(&[JSON], &of_size(MAX_MCP_BODY + 1)).refused("action_not_allowed").has("4 MiB");
    sandbox.call(&format!("GET {url}"), &["Upgrade: websocket"], "").refused("action_not_allowed");
    assert_eq!(origin.seen().len(), 0);
    send(&[JSON], &of_size(MAX_MCP_BODY)).has("hello");
    assert_eq!(origin.last().body.len(), MAX_MCP_BODY);
}

impl Sandbox {
    fn only_held(&self) -> HeldRequest {
        eventually("one request is held", || self.held().len() == 1);
        self.held().remove(0)
    }
}

#[test]
fn a_held_request_goes_on_only_with_its_owners_signature_and_while_policy_allows_it() {
    let origin = Origin::start();
    let rule =
        format!(r#"allowed_destinations = [{{ host = "{HOST}", scheme = "http", ask = true }}]"#);
    let sandbox = Sandbox::reaching(&origin, &rule);
    sandbox.attach("other", ALLOW);
    let start = |body: &str| {
        let head = head("POST /a", &format!("{JSON}\r\nContent-Length: {}\r\n", body.len()));
        sandbox.connect(&(head + body))
    };
    let sign =
        |key: &SigningKey, id: Hash| Verdict::sign(key, &sandbox.team().id, &sandbox.cvm, id, true);

    let approved = start(r#"{"query": "mutation { a: deleteRef { id } }"}"#);
    let held = sandbox.only_held();
    assert_eq!(held.actions.mutations, ["deleteRef"]);
    let verdict = sign(sandbox.owner(), held.id());
    let shown_otherwise = HeldRequest { request: "GET /".into(), ..held.clone() };
    assert_eq!(
        sandbox.answer(sign(&SigningKey::generate(), held.id())),
        Err(VerdictError::NotTheOwner)
    );
    assert_eq!(
        sandbox.answer(Verdict { approved: false, ..verdict }),
        Err(VerdictError::NotTheOwner)
    );
    assert_eq!(
        sandbox.answer(sign(sandbox.owner(), shown_otherwise.id())),
        Err(VerdictError::NotHeld)
    );
    assert_eq!(origin.seen().len(), 0);
    assert_eq!(sandbox.answer(verdict), Ok(()));
    read_all(approved).has("hello");
    assert_eq!(sandbox.last_request().decision.verdict, Some(verdict));

    let withdrawn = start(&call("deploy", ""));
    assert_eq!(sandbox.only_held().actions.tools, ["deploy"]);
    assert_eq!(sandbox.answer(verdict), Err(VerdictError::NotHeld));
    drop(withdrawn);
    sandbox.logs_block(Reason::NotApproved);

    let overtaken = start("{}");
    let held = sandbox.only_held();
    sandbox.attach("block", &format!(r#"blocked_destinations = [{{ host = "{HOST}" }}]"#));
    assert_eq!(sandbox.answer(sign(sandbox.owner(), held.id())), Ok(()));
    read_all(overtaken).refused("blocked_destination");
    assert_eq!(origin.seen().len(), 1);
}

#[test]
fn the_advice_for_a_blocked_destination_names_a_command_that_would_allow_it() {
    let sandbox = Sandbox::new();
    sandbox.create_profile("base", "required = true");
    sandbox.get("https://a.test/").has("umbra cvm allow dev a.test --method GET").lacks("base --");
    sandbox.attach("service", &format!("{ALLOW}{INJECT}"));
    sandbox.get(&format!("https://{HOST}/{}", leaked_key())).has("umbra profile create work\n");
    sandbox.attach("fence", "egress_boundary = true");
    sandbox.get("https://a.test/").has("umbra profile allow fence a.test --method GET");
}
