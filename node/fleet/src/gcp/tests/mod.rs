//! Tests of the provider against a mock of Google's APIs.

mod failures;
mod google;
mod lifecycle;
mod resources;
mod responses;
mod storage;

use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;
use umbra_ledger::Measurements;
use umbra_mesh::Multiaddr;

use self::google::Google;
use super::settings::GcpSettings;
use crate::mock::{Launch, MockServer, TEAM};
use crate::{FleetError, Provider};

static LAUNCH: LazyLock<Launch> = LazyLock::new(|| launch(1));

/// A project, and a device with a token and a boot disk.
struct Cloud {
    google: MockServer<Google>,
    settings: Value,
    folder: TempDir,
}

impl Cloud {
    async fn new() -> Self {
        let google = Google { delay: 2, token: "first-token".into(), ..Google::default() };
        let google = MockServer::of(google).await;
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("token"), "first-token\n").unwrap();
        std::fs::write(folder.path().join("disk"), [1; 512]).unwrap();
        let settings = json!({
            "project": "acme",
            "zone": "us-central1-a",
            "bucket": "disks",
            "endpoint": google.endpoint,
            "token-command": format!("cat '{}/token'", folder.path().display()),
        });
        Self { google, settings, folder }
    }

    fn settings(&self) -> GcpSettings {
        serde_json::from_value(self.settings.clone()).unwrap()
    }

    fn machine(&self, launch: &Launch) -> Box<dyn Provider> {
        let disk = Some(self.folder.path().join("disk")).filter(|disk| disk.exists());
        self.settings().machine(launch.name.clone(), disk).unwrap()
    }

    async fn start(&self, launch: &Launch) -> Result<Vec<Multiaddr>, FleetError> {
        self.machine(launch).start(&launch.spec()).await
    }

    /// Whether each of the team's machines is running.
    async fn listed(&self) -> Vec<bool> {
        self.settings().machines(&TEAM).await.unwrap().iter().map(|it| it.is_running).collect()
    }

    /// How many instances, disks and objects there are, once every operation has ended.
    fn billed(&self) -> [usize; 3] {
        let mut google = self.google.state().clone();
        google.advance(google.delay);
        [google.all("instances").len(), google.all("disks").len(), google.storage.objects.len()]
    }

    #[track_caller]
    fn only(&self, kind: &str) -> Value {
        let [only] = self.google.state().all(kind).try_into().unwrap();
        only
    }

    fn state_disk(&self, launch: &Launch) -> Value {
        let path = format!("zones/us-central1-a/disks/{}-state", launch.name);
        self.google.state().resources[&path].clone()
    }

    fn attribute(&self, key: &str) -> Value {
        let items = self.only("instances")["metadata"]["items"].take();
        items.as_array().unwrap().iter().find(|it| it["key"] == key).unwrap()["value"].clone()
    }
}

fn launch(cvm: u8) -> Launch {
    Launch::of(cvm, Measurements::Registers(Default::default()))
}
