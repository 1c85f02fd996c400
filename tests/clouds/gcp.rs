//! Google Cloud, whose machines wait for their disks' keys, and get a new address at each start.

#![allow(dead_code, reason = "the provider's own tests use the rest of the mock")]

#[path = "../../node/fleet/src/gcp/tests/google.rs"]
mod google;
#[path = "../../node/fleet/src/gcp/tests/resources.rs"]
mod resources;
#[path = "../../node/fleet/src/gcp/tests/responses.rs"]
mod responses;
#[path = "../../node/fleet/src/gcp/tests/storage.rs"]
mod storage;

use std::collections::BTreeMap;

use serde_json::json;
use umbra_attest::{Claims, Emulator, ReportData};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, Register48, TeamId};

use self::google::Google;
use super::guest::Boot;
use super::site::{Cloud, Site};
use super::{assert_passed, report};
use crate::harness::*;

const IMAGE: &str = "cvm-0123456789abcdef";

impl Cloud for Google {
    fn machines(&self) -> BTreeMap<String, Option<Boot>> {
        let machines = self.all("instances").into_iter().map(|instance| {
            let items = instance["metadata"]["items"].as_array().unwrap();
            let ticket = &items.iter().find(|it| it["key"] == "umbra-ticket").unwrap()["value"];
            let address = instance["networkInterfaces"][0]["accessConfigs"][0]["natIP"].as_str();
            let boot = address.map(|it| Boot::Image {
                ticket: ticket.as_str().unwrap().into(),
                address: it.into(),
            });
            (instance["name"].to_string(), boot)
        });
        machines.collect()
    }
}

/// A site whose user has `IMAGE`, and its measurements on a platform that no machine has.
fn site() -> Site<Google> {
    let mut site = Site::of(Google { token: "right-token".into(), ..Google::default() });
    let cache = site.home.file("cache");
    let folder = cache.join("images").join(IMAGE);
    std::fs::create_dir_all(&folder).unwrap();
    let mut registers = BTreeMap::new();
    for role in [CvmRole::Gateway, CvmRole::Dev] {
        std::fs::write(folder.join(format!("{role}.raw")), [1; 512]).unwrap();
        let machine =
            Emulator::boot(&TeamId([0; 32]), &CvmId([0; 32]), role, &IMAGE.parse().unwrap(), None);
        let mut boot = Claims::read(&machine.evidence(&ReportData([0; 64])).quote).unwrap().boot;
        boot.rtmr0 = Register48([0; 48]);
        registers.insert(role, [boot]);
    }
    let file = json!({"version": 1, "image": IMAGE, "measurements": {"registers": registers}});
    site.home.write("image.json", file.to_string());
    site.home = site.home.with("UMBRA_CACHE", cache.display());
    let endpoint = &site.server.endpoint;
    site.home.ok(&format!(
        "provider configure gcp project=acme zone=us-central1-a bucket=disks endpoint={endpoint} 'token-command=echo right-token'"
    ));
    site
}

#[test]
fn google_passes_its_test_on_a_new_platform_and_keeps_only_what_it_had_before() {
    let site = site();
    let rule = "global/firewalls/umbra-default";
    site.server.state().api.resources.insert(rule.into(), json!({"name": "umbra-default"}));

    let outcome =
        site.home.run("provider test gcp --attestation emulated --image image.json --yes");

    assert_passed(&site.home, "gcp", outcome)
        .has("must accept with --platform")
        .has("unlocked by this device");
    report(&site.home, "gcp").to_string().lacks(&site.injected_secret()).lacks("right-token");
    let google = &site.server.state().api;
    assert!(google.resources.keys().eq([rule]) && google.storage.objects.is_empty());
}

#[test]
fn an_admin_accepts_an_unknown_platform_with_no_node_running_by_the_command_that_the_refusal_gives()
{
    let site = site();
    let home = &site.home;
    home.ok("init acme --name alice --attestation emulated");
    home.ok("image trust image.json");
    let refusal = home
        .run("cvm launch --role gateway --provider gcp")
        .fails(2, "a platform that the team has not accepted");
    assert_eq!(home.cvm("gateway")["state"], "pending");

    let command = refusal.stderr.rsplit_once("`umbra ").unwrap().1.split_once('`').unwrap().0;
    home.ok(&format!("--offline {command}"));

    assert_eq!(home.json("image list")[0]["platforms"].as_array().unwrap().len(), 3);
    home.run(&command.replace(IMAGE, "umbra")).fails(1, "--platform does not apply");

    home.ok("cvm start gateway");
    assert_eq!(home.json("cvm verify gateway")["verdict"], "accepted");
}
