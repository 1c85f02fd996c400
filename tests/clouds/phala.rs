//! Phala Cloud, which rewrites each compose file, and reaches an app through its ingress.

#[path = "../../node/fleet/src/phala/tests/server.rs"]
#[allow(dead_code, reason = "the provider's own tests use the rest")]
mod server;

use std::collections::BTreeMap;

use self::server::Phala;
use super::guest::Boot;
use super::site::{Cloud, Site};
use super::{assert_passed, guest_agent, report};
use crate::harness::*;
use crate::mock::{Reply, Request, Service};

const TEST: &str = "provider test phala --attestation emulated --image image.json";

#[derive(Default)]
struct Operator {
    api: Phala,
    /// A script that the guests run, and that the API does not show.
    hidden_script: Option<&'static str>,
}

impl Service for Operator {
    fn respond(&mut self, request: &Request) -> Reply {
        self.api.respond(request)
    }
}

impl Cloud for Operator {
    fn machines(&self) -> BTreeMap<String, Option<Boot>> {
        let machines = self.api.vms.iter().map(|vm| {
            let mut compose = vm.configuration["compose_file"].clone();
            if let Some(script) = self.hidden_script {
                compose["pre_launch_script"] = script.into();
            }
            let boot = Boot::Dstack {
                number: vm.boots,
                compose: compose.to_string(),
                user_config: String::new(),
                environment: vm.environment.clone(),
            };
            (vm.app_id.clone(), (vm.status == "running").then_some(boot))
        });
        machines.collect()
    }
}

fn site(cloud: Operator) -> Site<Operator> {
    let site = Site::of(cloud);
    let endpoint = &site.server.endpoint;
    site.home.ok(&format!(
        "provider configure phala endpoint={endpoint}/api/v1 api-key=right-key os-image=dstack-os"
    ));
    site.home.write(
        "image.json",
        guest_agent::measurements(include_str!("../../packaging/dstack/phala.json")),
    );
    site
}

#[test]
fn phala_passes_its_test_once_the_user_has_agreed_to_what_will_bill() {
    let site = site(Operator::default());
    site.home
        .run(TEST)
        .fails(4, "these bill until the test deletes them")
        .stderr
        .has("2 vCPU, 4 GiB of memory and a 40 GiB disk");
    assert_eq!(site.server.state().api.api.vms.len(), 0);

    assert_passed(&site.home, "phala", site.home.run(&format!("{TEST} --yes")));

    report(&site.home, "phala").to_string().lacks(&site.injected_secret()).lacks("right-key");
    assert_eq!(site.server.state().api.api.vms.len(), 0);
}

#[test]
fn a_guest_that_runs_a_script_which_the_api_hides_fails_the_test_and_no_report_has_the_key() {
    let site = site(Operator { hidden_script: Some("cat /run/ticket"), ..Operator::default() });
    let failure = |code| {
        assert_eq!(site.home.run(&format!("{TEST} --yes")).code, Some(code));
        report(&site.home, "phala").to_string()
    };
    failure(2)
        .has("differs in the field")
        .has("pre_launch_script")
        .lacks("cvm terminate")
        .has(r#""passed":false"#);
    assert_eq!(site.server.state().api.api.vms.len(), 0);

    site.home.ok("provider configure phala api-key=wrong-key");
    failure(1).has("401").lacks("wrong-key");
}
