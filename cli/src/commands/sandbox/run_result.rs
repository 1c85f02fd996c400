//! The file that `run --result` writes.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context as _, Result};
use serde::Serialize;
use serde_json::{Value, json};
use umbra_client::logs;
use umbra_client::sandbox::Sandbox;
use umbra_rules::Name;
use umbra_store::LogFilter;
use umbra_transfer::Received;

use crate::advice::explain;
use crate::{exit, output};

#[derive(Debug, Default, Serialize)]
pub(super) struct RunResult {
    pub(super) cvm: Option<Name>,
    exit_code: u8,
    pub(super) seconds: f64,
    changed: Vec<String>,
    /// `None` if the log could not be read.
    blocked: Option<Vec<Value>>,
}

impl RunResult {
    /// Creates the file before the run, so that a wrong path costs nothing and no old result is left.
    pub(super) fn create_file(path: &Path) -> Result<File> {
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    }

    pub(super) fn add_changed(&mut self, received: &Received) {
        let conflicts = received.conflicts.iter().map(|conflict| &conflict.path);
        let paths = [&received.added, &received.replaced, &received.deleted, &received.spared];
        self.changed.extend(paths.into_iter().flatten().chain(conflicts).map(ToString::to_string));
        self.changed.sort();
    }

    pub(super) async fn add_blocked(&mut self, sandbox: &Sandbox) {
        let filter =
            LogFilter::Traffic { cvms: Some([sandbox.cvm().id].into()), host: None, blocked: true };
        let describe = |(_, traffic): (_, &umbra_ledger::audit::Traffic)| {
            let request = &traffic.decision;
            let reason = traffic.blocked().map(|(reason, _)| reason);
            json!({"method": request.method, "host": request.host, "port": request.port, "path": request.path, "reason": reason})
        };
        match logs::recent(sandbox.client(), filter, 0).await {
            Ok(rows) => {
                self.blocked = Some(rows.iter().filter_map(logs::request).map(describe).collect())
            }
            Err(error) => {
                output::warn(format_args!("the result lacks what was blocked: {}", explain(&error)))
            }
        }
    }

    pub(super) fn write(mut self, mut file: File, outcome: &Result<()>) -> Result<()> {
        self.exit_code = outcome
            .as_ref()
            .map_or_else(|error| exit::remote_code(error).unwrap_or(exit::OWN_FAILURE), |()| 0);
        writeln!(file, "{}", json!(self)).context("cannot write the result")
    }
}
