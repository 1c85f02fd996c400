//! `sync`: exchanging records with a node, or through a file.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use umbra_client::Client;
use umbra_ledger::{RawRecord, cbor};
use umbra_mesh::Multiaddr;
use umbra_store::files;

use crate::context::Context;
use crate::output::counted;
use crate::{exit, input};

const BUNDLE_HEADER: &[u8] = b"umbra-records-1\n";
const MAX_BUNDLE: usize = 1 << 30;

/// Exchange records with any node, or through a file carried by hand
#[derive(Debug, clap::Args)]
pub(crate) struct Sync {
    /// Sync with the node at this multiaddr
    #[arg(long = "peer", value_name = "ADDRESS")]
    peers: Vec<Multiaddr>,
    /// Write every record to this file. It holds the profiles, and the secrets only sealed
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Import the records of a file that --export wrote
    #[arg(long, value_name = "FILE")]
    import: Option<PathBuf>,
}

impl Sync {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let records = self.import.as_deref().map(read_bundle).transpose()?.unwrap_or_default();
        let client = Client::open_or_refill(&context.config, &self.peers, &records).await?;
        let by_file = self.export.is_some() || self.import.is_some();
        let mut value = json!({});
        let mut lines = Vec::new();
        if let Some(path) = &self.import {
            let imported = client
                .replica()
                .import(records)
                .with_context(|| format!("cannot import {}", path.display()))?;
            value["imported"] = imported.into();
            lines.push(format!("Imported {}.", counted(imported, "new record")));
        }
        if context.config.offline && !by_file {
            return Err(exit::with(exit::USAGE, "with --offline, sync needs --export or --import"));
        }
        // With a file, a node is only tried briefly, and is not needed.
        let needs_node = !by_file || !self.peers.is_empty();
        match client.sync(&self.peers, needs_node.then_some(context.config.timeout)).await {
            Ok(synced) => {
                let name =
                    client.connected_cvm().map(|cvm| cvm.name.to_string()).unwrap_or_default();
                value["sent"] = synced.sent.into();
                value["received"] = synced.received.into();
                lines.push(format!(
                    "Synced with {name}: sent {}, received {}.",
                    counted(synced.sent, "record"),
                    synced.received
                ));
                super::auth::keys::follow(&client).await;
                super::proposal::late_warning(&client).into_iter().for_each(crate::output::warn);
            }
            Err(_) if !needs_node => {}
            Err(error) => return Err(error).context("cannot sync"),
        }
        if let Some(path) = &self.export {
            let records = client.replica().export()?;
            let bundle = [BUNDLE_HEADER, &cbor::encode(&records)].concat();
            ensure!(
                bundle.len() <= MAX_BUNDLE,
                "the ledger is larger than the 1 GiB that a file may carry; sync through a node"
            );
            files::write(path, &bundle)?;
            value["exported"] = records.len().into();
            lines.push(format!(
                "Exported {} to {}.",
                counted(records.len(), "record"),
                path.display()
            ));
        }
        context.result(value, lines.join("\n"));
        Ok(())
    }
}

pub(super) fn read_bundle(path: &Path) -> Result<Vec<RawRecord>> {
    let bytes = input::file(path, MAX_BUNDLE)?;
    let Some(records) = bytes.strip_prefix(BUNDLE_HEADER) else {
        ensure!(
            !bytes.starts_with(b"umbra-records-"),
            "{} was exported by a newer umbra; upgrade this one",
            path.display()
        );
        bail!("{} is not a file from `umbra sync --export`", path.display());
    };
    cbor::decode(records).with_context(|| format!("{} is damaged; export it again", path.display()))
}
