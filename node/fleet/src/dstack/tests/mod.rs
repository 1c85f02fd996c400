//! Tests of the provider against a mock dstack-vmm.

mod failures;
mod lifecycle;
mod server;

use std::sync::LazyLock;

use serde_json::{Value, json};
use umbra_mesh::Multiaddr;

use self::server::{Server, Vm};
use super::settings::DstackSettings;
use crate::mock::{Launch, MockServer, TEAM};
use crate::{FleetError, Provider};

static LAUNCH: LazyLock<Launch> = LazyLock::new(|| launch(1));

struct Host {
    server: MockServer<Server>,
    settings: Value,
}

impl Host {
    async fn new() -> Self {
        let server = MockServer::of(Server::default()).await;
        let settings = json!({
            "endpoint": server.endpoint,
            "token": "right-token",
            "os-image": "dstack-os",
            "address": "tdx.example.test",
        });
        Self { server, settings }
    }

    fn settings(&self) -> DstackSettings {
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
        let vms = self.server.state().vms.clone();
        assert_eq!(vms.len(), 1);
        vms[0].clone()
    }
}

/// A launch of the example image.
fn launch(cvm: u8) -> Launch {
    let example = include_str!("../../../../../packaging/dstack/measurements.json");
    let file: umbra_attest::MeasurementsFile = example.parse().unwrap();
    Launch::of(cvm, file.on(&[].into()).unwrap())
}
