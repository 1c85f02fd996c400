//! The resources that all of a project's machines share, and that no machine's deletion removes.

use serde::de::IgnoredAny;
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;

use super::instance::Instance;
use super::project::Project;
use super::{GcpSettings, failed, image};
use crate::FleetError;

impl GcpSettings {
    /// The paths of those that a launch of `image` would create.
    pub async fn missing_shared_resources(&self, image: &Name) -> Result<Vec<String>, FleetError> {
        let images = [CvmRole::Gateway, CvmRole::Dev]
            .map(|it| format!("images/{}", image::name_of(image, it)));
        let list = async {
            let compute = Project::new(self)?.compute;
            let mut missing = Vec::new();
            for path in images.into_iter().chain([format!("firewalls/{}", self.firewall_name())]) {
                if compute.get::<IgnoredAny>(&format!("global/{path}")).await?.is_none() {
                    missing.push(path);
                }
            }
            Ok(missing)
        };
        list.await.map_err(|why| failed("list the project's images".into(), why))
    }

    /// Deletes them. The firewall rule stays if an instance of any team has come to need it.
    pub async fn delete_shared_resources(&self, paths: &[String]) -> Result<(), FleetError> {
        let delete = async {
            let compute = Project::new(self)?.compute;
            compute.wait_for_operations("global", "umbra-").await?;
            let instances: Vec<Instance> = compute.in_all_zones("instances", "umbra-").await?;
            for path in
                paths.iter().filter(|it| instances.is_empty() || !it.starts_with("firewalls/"))
            {
                compute.delete("global", path).await?;
            }
            Ok(())
        };
        delete.await.map_err(|why| failed(format!("delete {}", paths.join(", ")), why))
    }
}
