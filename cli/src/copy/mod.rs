//! Copying files to and from a sandbox over ssh. `umbra_transfer` decides what is copied.

mod connection;
mod report;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use connection::Connection;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub(crate) use report::{json_of_received, json_of_sent, tell_of_received, tell_of_sent};
use umbra_transfer::{Baseline, Include, Progress, Received, Sandbox, Sent, Transfer};

use crate::exit;
use crate::remote::Remote;

#[derive(Debug, clap::Args)]
pub(crate) struct IncludeArgs {
    /// Also copy what git ignores or what holds a key, if it matches this pattern of a .gitignore
    #[arg(long = "include", value_name = "PATTERN")]
    patterns: Vec<String>,
}

impl IncludeArgs {
    /// These patterns, after those of `earlier`.
    pub(crate) fn after(&self, earlier: &[String]) -> Result<Include> {
        Include::new(&[earlier, &self.patterns].concat())
            .map_err(|error| exit::with(exit::USAGE, error.to_string()))
    }

    pub(crate) fn compile(&self) -> Result<Include> {
        self.after(&[])
    }
}

impl Remote<'_> {
    /// Copies a file or a folder into the sandbox. A file gives `None`.
    pub(crate) async fn send(
        &self,
        from: PathBuf,
        to: PathBuf,
        include: Include,
    ) -> Result<Option<Sent>> {
        let scanner = self.session.team().compose(&self.cvm, umbra_store::now()).file_scanner();
        self.transfer(include, move |transfer| transfer.send(&from, &to, &scanner)).await
    }

    pub(crate) async fn receive(
        &self,
        from: PathBuf,
        to: PathBuf,
        include: Include,
    ) -> Result<Received> {
        self.transfer(include, move |transfer| transfer.receive(&from, &to)).await
    }

    pub(crate) async fn copy_back(&self, baseline: Baseline, include: Include) -> Result<Received> {
        self.transfer(include, move |transfer| transfer.copy_back(baseline))
            .await
            .context("cannot copy back")
    }

    /// Runs a copy on a thread of its own, so that signals are still heard.
    async fn transfer<T: Send + 'static>(
        &self,
        include: Include,
        copy: impl FnOnce(&Transfer<'_>) -> umbra_transfer::Result<T> + Send + 'static,
    ) -> Result<T> {
        let route = self.route()?;
        let cvm = self.cvm.clone();
        let store = self.session.context.transfers();
        let bar = Bar::new()?;
        let work = move || {
            store.prune()?;
            let connection = Connection::open(route, &cvm)?;
            let sandbox: &dyn Sandbox = &connection;
            let outcome =
                copy(&Transfer { sandbox, store: &store, include: &include, progress: &bar })?;
            store.prune()?;
            Ok(outcome)
        };
        tokio::task::spawn_blocking(work).await?
    }
}

struct Bar(ProgressBar);

impl Bar {
    fn new() -> Result<Self> {
        let style =
            ProgressStyle::with_template("[{bar:30}] {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(0).with_style(style.progress_chars("=> "));
        let bar = bar.with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(200));
        Ok(Self(bar))
    }
}

impl Progress for Bar {
    fn expect(&self, bytes: u64) {
        self.0.inc_length(bytes);
    }

    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }
}
