//! `provider test`, on this machine and against a stand-in for each cloud. A stand-in is the mock of
//! the cloud's API from the provider's own tests, which here also boots a real node for each machine.

mod dstack;
mod gcp;
mod guest;
mod guest_agent;
mod phala;
mod site;

use serde_json::Value;

use crate::harness::network::Machine;
use crate::harness::*;

const STEPS: [&str; 8] =
    ["prepare", "gateway", "sandbox", "attest", "inject", "stop", "start", "delete"];

fn report(home: &Home, provider: &str) -> Value {
    let report = std::fs::read(home.file(&format!("umbra-{provider}-test.json"))).unwrap();
    serde_json::from_slice(&report).unwrap()
}

/// Asserts that every step has passed, and that the test's team is gone.
#[track_caller]
pub(crate) fn assert_passed(home: &Home, provider: &str, outcome: Outcome) -> String {
    let printed = outcome.ok();
    let report = report(home, provider);
    assert_eq!(column(&report["steps"], "step"), STEPS);
    assert_eq!(column(&report["steps"], "result"), ["ok"; 8]);
    assert!(
        report["passed"] == true && !home.path().join("provider-tests").join(provider).exists()
    );
    printed
}

#[test]
fn the_local_provider_passes_its_test_and_the_users_own_team_is_left_alone() {
    let machine = Machine::new();
    let home = machine.home();
    home.ok("init acme --name alice --attestation emulated");
    let before = home.json("--offline status")["heads"].clone();
    for path in ["missing/report.json", "."] {
        home.run(&format!("provider test local --report {path}")).fails(1, "give --report");
    }
    home.run("provider test local --team acne").fails(1, "acne");

    let outcome = home.run("provider test local").fails(0, "Nothing will bill");

    assert_passed(&home, "local", outcome).has("a server on this machine got the secret");
    assert_eq!(machine.sh("ss -Hltn"), "");
    assert_eq!(home.json("--offline status")["heads"], before);
    assert_eq!(column(&home.json("team list"), "name"), ["acme"]);
}
