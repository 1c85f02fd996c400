//! The routes from a client to nginx.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use crate::delay::Delay;
use crate::harness::{HOST, Home, INJECT, Running, TOKEN, Text, column, eventually, leaked_key};
use crate::servers::{Site, free_port, piped};

pub(crate) trait Route {
    /// Runs a script with `$URL` leading to nginx, and the certificate that vouches for it at `$CA`.
    fn sh(&self, script: &str) -> String;

    /// A connection on which TLS with `$URL` can begin.
    fn connect(&self) -> TcpStream;
}

/// A client on the host's network. It has the sandbox's files, so every route runs the same programs.
pub(crate) struct Outside<'a> {
    pub(crate) umbra: &'a Umbra,
    /// The port of nginx, or of a reverse proxy.
    pub(crate) port: u16,
    pub(crate) proxy: Option<u16>,
}

impl Outside<'_> {
    pub(crate) fn spawn(&self, script: &str) -> Running {
        let proxy = self.proxy.map(|port| format!("http://127.0.0.1:{port}")).unwrap_or_default();
        let setting = format!(
            "cd; export URL=https://localhost:{} https_proxy={proxy} CA=~/ca.pem NODE_EXTRA_CA_CERTS=~/ca.pem
            export SSL_CERT_FILE=~/bundle.pem GIT_SSL_CAINFO=~/bundle.pem",
            self.port
        );
        let mut enter = Command::new("nsenter");
        enter.args(["--target", &self.umbra.home.sandbox_pid().to_string()]);
        enter.args(["--user", "--mount", "--pid", "setpriv", "--reset-env", "--init-groups"]);
        enter.args(["--reuid=dev", "--regid=dev", "sh", "-ec", &format!("{setting}; {script}")]);
        Running::start(piped(&mut enter))
    }
}

impl Route for Outside<'_> {
    fn sh(&self, script: &str) -> String {
        self.spawn(script).finish(b"").ok()
    }

    fn connect(&self) -> TcpStream {
        let mut socket =
            TcpStream::connect(("127.0.0.1", self.proxy.unwrap_or(self.port))).unwrap();
        if self.proxy.is_some() {
            let to = format!("localhost:{}", self.port);
            socket
                .write_all(format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n\r\n").as_bytes())
                .unwrap();
            assert!(socket.read(&mut [0; 1024]).unwrap() > 0);
        }
        socket
    }
}

/// A client in a sandbox, with every check on.
pub(crate) struct Umbra {
    pub(crate) home: Home,
    /// The nodes of a distant team, each with the proxy that delays its traffic.
    _far: Vec<(Running, Home, Delay)>,
}

impl Umbra {
    pub(crate) fn near(site: &Site, nginx: u16) -> Self {
        Self { home: Home::up(), _far: Vec::new() }.set_up(site, nginx)
    }

    pub(crate) fn far(site: &Site, nginx: u16, round_trip: Duration) -> Self {
        let home = Home::new();
        home.ok("init far --name alice --attestation emulated");
        let nodes = ["gateway", "dev"].map(|role| {
            let port = free_port();
            let machine = Home::new();
            let delay = Delay::before(port, round_trip);
            let ticket = home.ok(&format!("cvm launch --role {role} --provider manual"));
            let address = format!("/ip4/127.0.0.1/tcp/{}", delay.port);
            let node = machine
                .node(ticket, &format!("--listen /ip4/127.0.0.1/tcp/{port} --announce {address}"));
            home.ok(&format!("cvm start {role} --address {address}"));
            (node, machine, delay)
        });
        Self { home, _far: nodes.into() }.set_up(site, nginx)
    }

    fn set_up(self, site: &Site, nginx: u16) -> Self {
        let home = &self.home;
        let ca = site.sh("cat ca.pem");
        let others = (3..100).map(|n| format!("{{ host = \"service-{n}.example.test\" }},"));
        let rules = format!(
            r#"allowed_destinations = [{}
                {{ host = "{HOST}", push_branches = ["umbra/{{member}}/*"] }},
                {{ host = "{HOST}", path_prefixes = ["/mcp"], mcp_tools = ["search"] }},
                {{ host = "{HOST}", path_prefixes = ["/v1/messages"], model_api = "anthropic" }}]"#,
            others.collect::<String>()
        );
        let mapping = format!(
            "[[private_hosts]]\nhost = \"{HOST}\"\naddress = \"127.0.0.1:{nginx}\"\nca = '''\n{ca}'''\n"
        );
        home.attach("work", &format!("{rules}{INJECT}\n{mapping}"));
        home.write("ca.pem", ca);
        home.feed(&format!("secret set token --host {HOST} --ca ca.pem --wait"), TOKEN).ok();
        home.ok(&format!("cp {} dev:hey", which::which("hey").unwrap().display()));
        home.ok("cp ca.pem dev:ca.pem");
        home.sh("cat $SSL_CERT_FILE ca.pem >bundle.pem").ok();
        eventually("the sandbox has its mapping out", || {
            home.curl(&format!("https://{HOST}/small")).contains(" 200 ")
        });
        self.sh("curl -fsS $URL/large >large");
        self.assert_every_check_is_on();
        self
    }

    fn assert_every_check_is_on(&self) {
        let echoed = self.sh("curl -fsS $URL/echo");
        assert_eq!(echoed, format!("Bearer {}", "*".repeat(TOKEN.len())), "injection and masking");
        let leak = format!("{{ head -c 4M large; echo ' {} '; }} >leak", leaked_key());
        self.sh(&format!("{leak}; curl -sS --http1.1 -T leak $URL/up/leak || true"));
        eventually("the scan's refusal is in the traffic log", || {
            column(&self.home.json("traffic-logs --blocked"), "reason")
                .contains(&"dlp_secret_detected".into())
        });
        let fetches = r#"{"tools": [{"type": "web_fetch_20250910"}]}"#;
        self.sh(&format!("curl -sS --json '{fetches}' $URL/v1/messages")).has("provider_access");
        self.home.curl("https://other.example.test/").refused("destination_not_allowed");
    }
}

impl Route for Umbra {
    fn sh(&self, script: &str) -> String {
        self.home.sh(&format!("export URL=https://{HOST} CA=/run/umbra/ca.crt; {script}")).ok()
    }

    fn connect(&self) -> TcpStream {
        self.home.connect(443)
    }
}
