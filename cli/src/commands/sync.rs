//! `sync`: exchanging records with a node, or through a file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use umbra_device::Connection;
use umbra_ledger::{RawRecord, cbor};
use umbra_mesh::Multiaddr;
use umbra_store::files;

use crate::context::{Context, Session};
use crate::output::counted;
use crate::{exit, input};

const BUNDLE_HEADER: &[u8] = b"umbra-records-1\n";
const MAX_BUNDLE: usize = 1 << 30;
/// How many more rounds a new node is given to put itself into the ledger.
const NEWCOMER_ROUNDS: usize = 50;

/// Exchange records with any node, or through a file carried by hand
#[derive(Debug, clap::Args)]
pub(crate) struct Sync {
    /// Sync with the node at this multiaddr
    #[arg(long = "peer", value_name = "ADDRESS")]
    peers: Vec<Multiaddr>,
    /// Write every record to this file. It holds the profiles, and the secrets only sealed
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Take in the records of such a file
    #[arg(long, value_name = "FILE")]
    import: Option<PathBuf>,
}

impl Sync {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let records = self.import.as_deref().map(read_bundle).transpose()?.unwrap_or_default();
        let device = context.device_refilled_from(&self.peers, &records).await?;
        let by_file = self.export.is_some() || self.import.is_some();
        let mut value = json!({});
        let mut lines = Vec::new();
        if let Some(path) = &self.import {
            let imported = device
                .replica()
                .import(records)
                .with_context(|| format!("cannot import {}", path.display()))?;
            value["imported"] = imported.into();
            lines.push(format!("Imported {}.", counted(imported, "new record")));
        }
        let connected = match self.peers.is_empty() {
            _ if context.offline => {
                Err(exit::with(exit::USAGE, "with --offline, sync needs --export or --import"))
            }
            true if by_file => {
                device.connect_any(crate::context::PROMPTLY).await.map_err(Into::into)
            }
            true => device.connect_any(context.timeout).await.map_err(Into::into),
            false => {
                device.connect_at(self.peers.clone(), context.timeout).await.map_err(Into::into)
            }
        };
        match connected {
            Ok(Connection { link, mut synced }) => {
                let node = || device.team().cvms.get(&link.peer().node()?.0).cloned();
                for _ in 0..NEWCOMER_ROUNDS {
                    if node()
                        .is_none_or(|cvm| cvm.node().is_some_and(|it| !it.addresses.is_empty()))
                    {
                        break;
                    }
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    synced.received += device.sync(&link).await?.received;
                }
                Session { context, device: device.clone(), link: None }.sign_what_is_due().await;
                let name = node().map(|cvm| cvm.name.to_string()).unwrap_or_default();
                (value["sent"], value["received"]) = (synced.sent.into(), synced.received.into());
                lines.push(format!(
                    "Synced with {name}: sent {}, received {}.",
                    counted(synced.sent, "record"),
                    synced.received
                ));
            }
            Err(_) if by_file && self.peers.is_empty() => {}
            Err(error) => return Err(error.context("cannot sync")),
        }
        if let Some(path) = &self.export {
            let records: Vec<RawRecord> =
                device.replica().ledger()?.records().map(|record| record.raw().clone()).collect();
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
