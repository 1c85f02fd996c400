//! A method for each request that other crates send, which ties the request to its response's type.

use umbra_ledger::{CvmId, EscrowKey, Hash, RawRecord};

use crate::wire::{self, Health, Metric, Request};
use crate::{Link, MeshError, Stream};

impl Link {
    /// How the node is doing.
    pub async fn health(&self) -> Result<Health, MeshError> {
        Ok(self.ask(&Request::Health).await?.0)
    }

    /// The node's metrics.
    pub async fn metrics(&self) -> Result<Vec<Metric>, MeshError> {
        Ok(self.ask(&Request::Metrics).await?.0)
    }

    /// The sandbox's own list of its persistent sessions. The sandbox wrote it, so it is not trusted.
    pub async fn sessions(&self) -> Result<String, MeshError> {
        Ok(self.ask(&Request::Sessions).await?.0)
    }

    /// The names of the sessions that are running.
    pub async fn session_names(&self) -> Result<Vec<String>, MeshError> {
        Ok(self.ask(&Request::SessionNames).await?.0)
    }

    /// Opens an SSH connection to the node's sandbox.
    pub async fn open_ssh(&self) -> Result<Stream, MeshError> {
        self.ask(&Request::Session).await.map(|((), stream)| stream)
    }

    /// Makes a gateway drain its connections, until the returned stream is dropped.
    pub async fn drain(&self) -> Result<Stream, MeshError> {
        self.ask(&Request::Drain).await.map(|((), stream)| stream)
    }

    /// Has the node sync with these CVMs' nodes, and returns the CVMs that then have all its records.
    pub async fn propagate(&self, cvms: Vec<CvmId>) -> Result<Vec<CvmId>, MeshError> {
        Ok(self.ask(&Request::Propagate(cvms)).await?.0)
    }

    /// Returns once the node has other heads than `heads` or new collateral, or after 20 s.
    pub async fn wait_for_change(&self, heads: Vec<Hash>) -> Result<(), MeshError> {
        Ok(self.ask(&Request::WaitForChange(heads)).await?.0)
    }

    /// Sends the record with which a guest joins the team.
    pub async fn redeem(&self, record: RawRecord) -> Result<(), MeshError> {
        Ok(self.ask(&Request::Redeem(record)).await?.0)
    }

    /// Fetches a gateway's escrow keys, and sends back those that `release` releases.
    pub async fn release_escrow(
        &self,
        release: impl FnMut(&EscrowKey) -> Option<EscrowKey>,
    ) -> Result<(), MeshError> {
        let (keys, mut stream): (Vec<EscrowKey>, _) = self.ask(&Request::Escrow).await?;
        wire::answer(&mut stream, Ok(Vec::from_iter(keys.iter().filter_map(release)))).await?;
        stream.answer().await
    }
}
