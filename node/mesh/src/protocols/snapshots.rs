//! A device's side of the requests for a sandbox's snapshots.

use tokio::io::{AsyncWriteExt, BufReader};
use umbra_rules::Name;

use crate::wire::{Snapshot, SnapshotAction};
use crate::{Link, MeshError};

const BUFFER: usize = 256 << 10;

impl Link {
    /// Acts on the sandbox's snapshots, and returns them afterwards, oldest first.
    pub async fn snapshots(&self, action: SnapshotAction) -> Result<Vec<Snapshot>, MeshError> {
        self.request_snapshots(action).await?.receive_eventually().await
    }

    /// Replaces the files of the sandbox at `to` with this one's snapshot `name`, or with a new one.
    pub async fn copy_snapshot(&self, name: Option<Name>, to: &Self) -> Result<(), MeshError> {
        let mut export = self.request_export(name).await?;
        let offer = export.receive_eventually().await?;
        let mut import = to.request_import(offer).await?;
        if !import.receive_eventually().await? {
            export.stream().write_u8(1).await?;
            export.stream().flush().await?;
            let mut from = BufReader::with_capacity(BUFFER, export.stream());
            // If this fails, the importing node says why.
            let _ = tokio::io::copy_buf(&mut from, import.stream()).await;
            let _ = import.stream().shutdown().await;
        }
        import.receive_eventually().await.map(drop)
    }
}
