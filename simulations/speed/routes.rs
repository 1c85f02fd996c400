//! The routes from a client to nginx.

use std::time::Duration;

use crate::delay::Delay;
use crate::harness::{HOST, Home, INJECT, Running, TOKEN, Text, column, eventually, leaked_key};
use crate::servers::{Site, free_port};

/// Something that runs a script with `$URL` leading to nginx, `$PROXY` as an option for curl and hey,
/// and the large file at `$LARGE`.
pub(crate) trait Route {
    fn sh(&self, script: &str) -> String;
}

/// A client on the host, with or without a proxy.
pub(crate) struct Outside<'a> {
    pub(crate) site: &'a Site,
    pub(crate) nginx: u16,
    pub(crate) proxy: Option<u16>,
}

impl Route for Outside<'_> {
    fn sh(&self, script: &str) -> String {
        let proxy =
            self.proxy.map(|port| format!("-x http://127.0.0.1:{port}")).unwrap_or_default();
        self.site.sh(&format!(
            "export URL=https://localhost:{} PROXY='{proxy}' LARGE=$PWD/www/large CA=$PWD/ca.pem no_proxy= NO_PROXY=; {script}",
            self.nginx
        ))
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
        let others = (1..100).map(|n| format!("{{ host = \"service-{n}.example.test\" }},"));
        let rules = format!(
            "allowed_destinations = [{} {{ host = \"{HOST}\" }}]",
            others.collect::<String>()
        );
        let mapping = format!(
            "[[private_hosts]]\nhost = \"{HOST}\"\naddress = \"127.0.0.1:{nginx}\"\nca = '''\n{ca}'''\n"
        );
        home.attach("work", &format!("{rules}{INJECT}\n{mapping}"));
        home.write("ca.pem", ca);
        home.feed(&format!("secret set token --host {HOST} --ca ca.pem --wait"), TOKEN).ok();
        home.ok(&format!("cp {} dev:hey", which::which("hey").unwrap().display()));
        let npm = which::which("npm").unwrap().canonicalize().unwrap();
        home.ok(&format!("cp {} dev:npm-10", npm.ancestors().nth(2).unwrap().display()));
        home.sh("ln -s npm-10/bin/npm-cli.js npm; ./npm --version").ok();
        eventually("the sandbox has its mapping out", || {
            home.curl(&format!("https://{HOST}/small")).contains(" 200 ")
        });
        self.sh("curl -fsS $URL/large >$LARGE");
        self.assert_every_check_is_on();
        self
    }

    fn assert_every_check_is_on(&self) {
        let echoed = self.sh("curl -fsS $URL/echo");
        assert_eq!(echoed, format!("Bearer {}", "*".repeat(TOKEN.len())), "injection and masking");
        let leak = format!("{{ head -c 4M $LARGE; echo ' {} '; }} >leak", leaked_key());
        self.sh(&format!("{leak}; curl -sS --http1.1 -T leak $URL/up/leak || true"));
        eventually("the scan's refusal is in the traffic log", || {
            column(&self.home.json("traffic-logs --blocked"), "reason")
                .contains(&"dlp_secret_detected".into())
        });
        self.home.curl("https://other.example.test/").refused("destination_not_allowed");
    }
}

impl Route for Umbra {
    fn sh(&self, script: &str) -> String {
        let setting = format!(
            "export PATH=$HOME:$PATH URL=https://{HOST} PROXY= LARGE=$HOME/large CA=$SSL_CERT_FILE"
        );
        self.home.sh(&format!("{setting}; {script}")).ok()
    }
}
