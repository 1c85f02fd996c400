//! What a node says of itself: its health to any peer, and its figures to those who may see them.

use umbra_mesh::wire::{self, Health, Metric};
use umbra_mesh::{Admitted, MeshError, Stream};

use crate::{Node, forbid};

const MAX_HEADS: usize = 64;

/// A metric's name without its prefix, its help, and its value.
pub(crate) type Figure = (&'static str, &'static str, u64);

impl Node {
    /// The part that both roles have.
    pub(crate) fn health(&self) -> Health {
        let heads =
            self.replica.team().map(|team| team.heads.iter().take(MAX_HEADS).copied().collect());
        Health {
            time: umbra_store::now(),
            heads: heads.unwrap_or_default(),
            version: Some(umbra_store::VERSION.into()),
            ..Health::default()
        }
    }

    /// Answers with the figures that both roles have, and with the role's `own`.
    pub(crate) async fn tell_metrics(
        &self,
        (device, mut stream): (&Admitted, Stream),
        health: &Health,
        own: &[Figure],
    ) -> Result<(), MeshError> {
        let may_see = self.replica.team().is_some_and(|team| {
            team.member_with(device.key())
                .zip(team.cvms.get(&self.cvm))
                .is_some_and(|(it, cvm)| it.may_watch(cvm))
        });
        if !may_see {
            return forbid(stream, "a developer sees only the metrics of their own CVMs").await;
        }
        let records =
            tokio::task::block_in_place(|| self.replica.ledger().map(|it| it.records().len()))?;
        let shared = [
            ("ready", "Whether the node can do its job.", health.ready.into()),
            ("start_time_seconds", "When the node started.", self.started / 1000),
            ("resident_memory_bytes", "The node's memory.", resident().unwrap_or(0)),
            (
                "links",
                "Attested connections to other nodes.",
                self.mesh.links().borrow().len() as u64,
            ),
            ("ledger_records", "Records in its replica.", records as u64),
            ("log_failing", "Whether it cannot write its audit log.", self.log.is_failing().into()),
        ];
        let metrics = shared.iter().chain(own).map(|&(name, help, value)| Metric {
            name: format!("umbra_{name}"),
            help: help.into(),
            value,
        });
        wire::answer(&mut stream, Ok(Vec::from_iter(metrics))).await
    }
}

/// The bytes of memory that the node holds.
pub(crate) fn resident() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}
