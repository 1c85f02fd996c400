//! A dstack server whose key service serves only the apps that are registered.

#[path = "../../node/fleet/src/dstack/tests/server.rs"]
#[allow(dead_code, reason = "the provider's own tests use the rest")]
mod server;

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::json;

use self::server::Server;
use super::guest::Boot;
use super::site::{Cloud, Site};
use super::{assert_passed, guest_agent, report};
use crate::harness::*;

const TEST: &str = "provider test dstack --attestation emulated --image image.json --yes";

impl Cloud for Server {
    fn machines(&self) -> BTreeMap<String, Option<Boot>> {
        let machines = self.vms.iter().map(|vm| {
            let text = |field: &str| vm.configuration[field].as_str().unwrap().to_owned();
            let boot = Boot::Dstack {
                number: vm.boots,
                compose: text("compose_file"),
                user_config: text("user_config"),
                environment: Vec::new(),
            };
            (vm.id.clone(), (vm.is_on && vm.refusal(&self.allowlist).is_none()).then_some(boot))
        });
        machines.collect()
    }
}

fn site() -> Site<Server> {
    let site = Site::of(Server::default());
    site.forward("192.0.2.1:14000", ([192, 0, 2, 2], 4001).into());
    site.forward("192.0.2.1:14001", ([192, 0, 2, 3], 4001).into());
    let endpoint = &site.server.endpoint;
    site.home.ok(&format!("provider configure dstack endpoint={endpoint} token=right-token os-image=dstack-os address=192.0.2.1"));
    site.home.write(
        "image.json",
        guest_agent::measurements(include_str!("../../packaging/dstack/measurements.json")),
    );
    site
}

/// The next app id and compose hash that `test` asks to have registered.
fn next_app(test: &mut Running) -> [String; 2] {
    let errors = test.0.stderr.as_mut().unwrap();
    let mut word_after = |start: &str, end: char| {
        read_until(errors, start);
        read_until(errors, &end.to_string()).trim_end_matches(end).to_owned()
    };
    [word_after("The app id is ", ','), word_after("the compose hash is ", '.')]
}

#[test]
fn dstack_passes_its_test_once_each_app_is_registered_as_it_says() {
    let site = site();
    let mut test = site.home.spawn(TEST);
    for _ in 0..2 {
        let [id, hash] = next_app(&mut test);
        site.server.state().api.allowlist["apps"][id] = json!({"composeHashes": [hash]});
    }

    assert_passed(&site.home, "dstack", test.finish(b"")).has("unlocked by the key service");

    report(&site.home, "dstack").to_string().lacks(&site.injected_secret()).lacks("right-token");
    assert_eq!(site.server.state().api.vms.len(), 0);
}

#[test]
fn a_test_that_is_interrupted_deletes_its_machine_and_after_one_that_is_killed_prune_does() {
    let site = site();
    let home = &site.home;
    let machines = || site.server.state().api.vms.len();
    let end_with = |ending: Signal| {
        // As in a pipe to `head`, or on a terminal that has closed, nothing reads the output.
        let mut test = home.spawn(TEST);
        drop(test.0.stdout.take());
        eventually("a machine is on", || site.server.state().api.vms.iter().any(|vm| vm.is_on));
        home.run(TEST).fails(1, "another `provider test dstack` is running");
        assert_eq!(home.json("provider prune")["deleted"], 0);
        signal(test.0.id() as i32, ending);
        test.0.wait().unwrap().code()
    };

    assert_eq!(end_with(Signal::HUP), Some(1));
    assert_eq!(machines(), 0);
    let results = column(&report(home, "dstack")["steps"], "result");
    assert_eq!(
        results,
        ["ok", "failed", "skipped", "skipped", "skipped", "skipped", "skipped", "ok"]
    );

    end_with(Signal::KILL);
    home.ok("doctor").has("a test has machines at dstack");
    home.run("down --purge --yes --offline").fails(1, "may still have machines at dstack");
    home.ok("provider configure dstack token=expired");
    home.run("provider prune").fails(1, "may bill until");
    assert_eq!(machines(), 1);
    home.ok("provider configure dstack token=right-token");
    assert_eq!(home.json("provider prune")["deleted"], 1);
    assert_eq!(machines(), 0);
}
