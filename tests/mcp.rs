//! `mcp_tools`, with the official SDK's client in a sandbox and the reference server.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::harness::network::in_private_network;
use crate::harness::*;

#[test]
fn a_client_may_connect_list_and_call_the_listed_tools_and_reads_why_it_may_call_no_other() {
    in_private_network(|| {
        let folder = tools::npm_folder("mcp");
        let mut server = Command::new("node");
        server
            .arg(folder.join("node_modules/@modelcontextprotocol/server-everything/dist/index.js"));
        server
            .arg("streamableHttp")
            .env("PORT", "3001")
            .env("HIDDEN", "in-the-servers-environment");
        let _server = Running::start(server.stdout(Stdio::null()).stderr(Stdio::null()));
        let home = Home::up();
        let profile = r#"private_hosts = [{ host = "api.example.test", address = "127.0.0.1:3001" }]
            allowed_destinations = [{ scheme = "http", host = "api.example.test", mcp_tools = ["echo", "*-sum"] }]"#;
        home.attach("work", profile);
        let folder = shlex::try_quote(folder.to_str().unwrap()).unwrap();
        home.laptop(&format!(
            "tar -cC {folder} --exclude '*.ts' --exclude '*.map' node_modules | umbra ssh -- tar -x"
        ))
        .ok();
        home.feed("ssh -- tee client.mjs", include_str!("scripts/mcp-client.mjs")).ok();
        eventually("the server listens", || std::net::TcpStream::connect("127.0.0.1:3001").is_ok());

        home.ok("ssh -- node client.mjs http://api.example.test/mcp")
            .has(r#""get-env""#)
            .has("Echo: hello")
            .has("sum of 2 and 3 is 5")
            .has("env failed: MCP error -32602: Umbra refused POST")
            .has("may only call *-sum, echo")
            .has("read failed: MCP error -32602")
            .has("end gave")
            .lacks("in-the-servers-environment");
        let log = home.json("traffic-logs");
        let calls = log.as_array().unwrap().iter().filter(|it| it["tools"] != json!([]));
        let calls = calls.map(|it| json!([it["tools"][0], it["decision"]]));
        let expected = json!([["echo", "allowed"], ["get-env", "blocked"], ["get-sum", "allowed"]]);
        assert_eq!(json!(Vec::from_iter(calls)), expected);
    });
}
