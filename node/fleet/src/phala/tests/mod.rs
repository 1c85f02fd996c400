//! Tests of the provider against a mock of Phala Cloud.

mod server;

use serde_json::{Value, json};
use umbra_ledger::Measurements;
use umbra_mesh::Multiaddr;

use self::server::{Phala, Vm};
use super::PhalaSettings;
use crate::mock::{Launch, MockServer, TEAM, fails};
use crate::{FleetError, Provider};

struct Workspace {
    server: MockServer<Phala>,
    settings: Value,
}

impl Workspace {
    async fn new() -> Self {
        let server = MockServer::of(Phala::default()).await;
        let endpoint = format!("{}/api/v1", server.endpoint);
        Self {
            server,
            settings: json!({"endpoint": endpoint, "api-key": "right-key", "os-image": "dstack-os"}),
        }
    }

    fn settings(&self) -> PhalaSettings {
        serde_json::from_value(self.settings.clone()).unwrap()
    }

    fn machine(&self, launch: &Launch) -> Box<dyn Provider> {
        self.settings().machine(launch.name.clone()).unwrap()
    }

    async fn start(&self, launch: &Launch) -> Result<Vec<Multiaddr>, FleetError> {
        self.machine(launch).start(&launch.spec()).await
    }

    /// Whether each of the team's machines is running.
    async fn listed(&self) -> Vec<bool> {
        self.settings().machines(&TEAM).await.unwrap().iter().map(|it| it.is_running).collect()
    }

    #[track_caller]
    fn only(&self) -> Vm {
        let [only] = &self.server.state().vms[..] else {
            panic!("there is not exactly one machine")
        };
        only.clone()
    }
}

/// A launch of the example image, with `from` replaced by `to` in its compose files.
fn edited(cvm: u8, from: &str, to: &str) -> Launch {
    let example = include_str!("../../../../../packaging/dstack/phala.json");
    let file: umbra_attest::MeasurementsFile = example.parse().unwrap();
    let mut measurements = file.on(&[].into()).unwrap();
    let Measurements::Dstack { compose, .. } = &mut measurements else { panic!() };
    compose.values_mut().for_each(|text| *text = text.replace(from, to));
    Launch::of(cvm, measurements)
}

fn launch(cvm: u8) -> Launch {
    edited(cvm, "", "")
}

#[tokio::test]
async fn a_machine_gets_its_ticket_encrypted_and_has_no_script_of_phalas_and_nothing_public() {
    let workspace = Workspace::new().await;
    let launch = launch(1);
    let address = workspace.start(&launch).await.unwrap()[0].to_string();
    assert_eq!(address, format!("/dns/{:040}-4001.example.test/tcp/443/tls/ws", 1));
    let Vm { configuration, environment, .. } = workspace.only();
    let ticket = launch.ticket.encode().to_string();
    assert!(!configuration.to_string().contains(&ticket));
    assert_eq!(environment, [("UMBRA_ADDRESS".into(), address), ("UMBRA_TICKET".into(), ticket)]);
    let compose = &configuration["compose_file"];
    assert_eq!(
        [&compose["public_logs"], &compose["public_sysinfo"], &configuration["listed"]],
        [false; 3]
    );
    assert_eq!(compose["secure_time"], true);
    assert_eq!(compose["pre_launch_script"], Value::Null);
    assert_eq!(configuration["instance_type"], "tdx.medium");
}

#[tokio::test]
async fn a_machine_whose_compose_file_phala_has_changed_is_stopped_and_gets_no_ticket() {
    for (name, value) in [("pre_launch_script", json!("id")), ("public_logs", json!(true))] {
        let workspace = Workspace::new().await;
        workspace.server.state().forced = Some((name, value));
        fails(
            workspace.start(&launch(1)).await,
            &["that Phala has stored differs in the field", name],
        );
        assert_eq!(workspace.only().environment, []);
        assert_eq!(workspace.listed().await, [false]);
    }
}

#[tokio::test]
async fn a_machine_outlasts_a_stop_and_an_update_and_a_new_ticket_does_not_restart_it() {
    let workspace = Workspace::new().await;
    let mut launch = launch(1);
    let machine = workspace.machine(&launch);
    let addresses = workspace.start(&launch).await.unwrap();
    let boots = workspace.only().boots;
    launch.ticket.peers.push("/ip4/192.0.2.1/tcp/4001".into());
    workspace.start(&launch).await.unwrap();
    assert_eq!(workspace.only().boots, boots);
    assert_eq!(machine.fault().await, None);

    machine.stop().await.unwrap();
    assert!(machine.fault().await.unwrap().contains("stopped"));
    assert_eq!(workspace.start(&launch).await.unwrap(), addresses);
    assert_eq!(workspace.only().environment[1].1, *launch.ticket.encode());

    assert_eq!(workspace.start(&edited(1, "REGISTRY", "newer").grown()).await.unwrap(), addresses);
    let Vm { configuration, status, .. } = workspace.only();
    assert_eq!(status, "running");
    assert!(configuration["compose_file"].to_string().contains("newer"));
    assert_eq!(configuration["instance_type"], "tdx.large");
    assert_eq!(configuration["disk_size"], 112);
    for _ in 0..2 {
        machine.delete().await.unwrap();
        machine.stop().await.unwrap();
        assert!(workspace.listed().await.is_empty());
    }
}

#[tokio::test]
async fn a_launch_cut_off_at_any_request_is_listed_and_can_be_resumed_or_deleted() {
    let workspace = Workspace::new().await;
    let launch = launch(1);
    let mut moment = 0;
    while workspace.server.interrupt(moment, workspace.start(&launch)).await {
        let left = workspace.server.state().clone();
        assert_eq!(workspace.listed().await.len(), left.vms.len(), "at {moment}");
        workspace.start(&launch).await.unwrap();
        assert_eq!(workspace.only().status, "running", "at {moment}");
        assert_eq!(workspace.only().environment.len(), 2, "at {moment}");

        *workspace.server.state() = left;
        workspace.machine(&launch).delete().await.unwrap();
        assert!(workspace.server.state().vms.is_empty(), "at {moment}");
        moment += 1;
    }
    assert!(moment >= 20, "{moment}");
}

#[tokio::test]
async fn retries_create_nothing_twice_and_every_page_is_read() {
    let workspace = Workspace::new().await;
    workspace.server.become_flaky();
    for cvm in 1..=3 {
        workspace.start(&launch(cvm)).await.unwrap();
    }
    assert_eq!(workspace.listed().await, [true; 3]);
    workspace.machine(&launch(3)).delete().await.unwrap();
    assert_eq!(workspace.listed().await, [true; 2]);
}

#[tokio::test]
async fn each_refusal_says_what_to_change_and_makes_nothing() {
    let mut workspace = Workspace::new().await;
    let public = edited(1, r#""public_logs": false"#, r#""public_logs": true"#);
    fails(workspace.start(&public).await, &["must set public_logs to false"]);
    workspace.settings["os-image"] = "another".into();
    fails(
        workspace.start(&launch(1)).await,
        &["phala cannot start umbra-", "OS image is not available"],
    );
    workspace.settings["api-key"] = "wrong-key".into();
    let message = fails(workspace.start(&launch(1)).await, &["401", "set `api-key`"]);
    assert!(!format!("{message} {:?}", workspace.settings()).contains("wrong-key"));
    assert!(workspace.server.state().vms.is_empty());
}
