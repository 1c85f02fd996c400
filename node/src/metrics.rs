//! The health report and the metrics that both roles share.

use tokio::task::block_in_place;
use umbra_ledger::{Ledger, Usage};
use umbra_mesh::wire::{Declined, Health, Metric};
use umbra_mesh::{Admitted, MeshError, Responder};

use crate::Node;

const MAX_HEADS: usize = 64;

pub(crate) fn metric(name: &str, help: &str, value: impl Into<u64>) -> Metric {
    Metric { name: format!("umbra_{name}"), help: help.into(), value: value.into() }
}

impl Node {
    /// The fields of a health report that do not depend on the role.
    pub(crate) fn health(&self) -> Health {
        let heads =
            self.replica.team().map(|team| team.heads.iter().take(MAX_HEADS).copied().collect());
        Health {
            time: self.replica.now(),
            heads: heads.unwrap_or_default(),
            version: Some(umbra_store::VERSION.into()),
            ..Health::default()
        }
    }

    /// Sends the shared metrics and the role's `own`, if `device` may see them.
    pub(crate) async fn send_metrics(
        &self,
        device: &Admitted,
        mut responder: Responder<Vec<Metric>>,
        health: &Health,
        own: Vec<Metric>,
    ) -> Result<(), MeshError> {
        let may_see = self.replica.team().is_some_and(|team| {
            team.member_with(device.key())
                .zip(team.cvms.get(&self.cvm))
                .is_some_and(|(it, cvm)| it.may_watch(cvm))
        });
        if !may_see {
            let why = "a developer sees only the metrics of their own CVMs";
            return responder.send(Err(Declined::Forbidden(why.into()))).await;
        }
        let measure = |it: &Ledger| (it.records().len(), it.tombstones().len(), it.usage());
        let (records, tombstones, usage) =
            block_in_place(|| self.replica.ledger().map(|it| measure(&it)))?;
        let limited = usage.into_iter().flat_map(|Usage { name, what, used, limit }| {
            let limit =
                metric(&format!("{name}_limit"), "The most that there can be.", limit as u64);
            [metric(name, &format!("{what}."), used as u64), limit]
        });
        let since = self.replica.team().map_or(0, |team| team.checkpoints.records_since);
        let free =
            rustix::fs::statvfs(self.folder.path()).map_or(0, |it| it.f_bavail * it.f_frsize);
        let links = self.mesh.links().borrow().len();
        let shared = [
            metric("ready", "Whether the node can do its job.", health.ready),
            metric("start_time_seconds", "When the node started.", self.started / 1000),
            metric("resident_memory_bytes", "The node's memory.", resident().unwrap_or(0)),
            metric("links", "Attested connections to other nodes.", links as u64),
            metric("ledger_records", "Records in its replica.", records as u64),
            metric(
                "ledger_records_since_checkpoint",
                "Records that no checkpoint covers.",
                since as u64,
            ),
            metric("ledger_tombstones", "Ended runs that it still remembers.", tombstones as u64),
            metric("log_bytes", "The size of its audit log.", self.log.size()),
            metric("disk_free_bytes", "Room on the disk of its audit log.", free),
            metric("quotes_total", "Quotes made for peers.", self.quotes.count()),
            metric("log_failing", "Whether it cannot write its audit log.", self.log.is_failing()),
        ];
        responder.send(Ok(shared.into_iter().chain(limited).chain(own).collect())).await
    }
}

/// The node's resident memory, in bytes.
pub(crate) fn resident() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}
