//! Copying files to and from a sandbox.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::timeout;
use umbra_rules::Scanner;
use umbra_transfer::{Baseline, Include, Received, Sent, Transfer};

use super::Sandbox;
use super::connection::Connection;
use super::ssh::Route;
use crate::{Client, Error, Event, Result};

/// A shell that has not started by now counts as broken.
const SHELL_TIMEOUT: Duration = Duration::from_secs(15);

impl Sandbox {
    /// Copies a file or a folder into the sandbox. For a folder, returns what was sent and left out.
    pub async fn send(&self, from: PathBuf, to: PathBuf, include: Include) -> Result<Option<Sent>> {
        let scanner = self.scanner();
        self.transfer(include, move |transfer| transfer.send(&from, &to, &scanner)).await
    }

    /// Copies a file or a folder out of the sandbox.
    pub async fn receive(&self, from: PathBuf, to: PathBuf, include: Include) -> Result<Received> {
        self.transfer(include, move |transfer| transfer.receive(&from, &to)).await
    }

    /// Brings back what has changed in the sandbox since `baseline` was sent.
    pub async fn copy_back(&self, baseline: Baseline, include: Include) -> Result<Received> {
        self.transfer(include, move |transfer| transfer.copy_back(baseline)).await
    }

    /// Finds the keys that this sandbox's gateway would.
    pub(crate) fn scanner(&self) -> Scanner {
        self.client.team().compose(&self.cvm(), self.client.now()).file_scanner()
    }

    /// Runs a copy on a thread of its own, so that the caller can still react to signals.
    pub(crate) async fn transfer<T: Send + 'static>(
        &self,
        include: Include,
        copy: impl FnOnce(&Transfer<'_>) -> umbra_transfer::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.transfer_over(self.connect().await?, include, copy).await
    }

    /// Like [`Self::transfer`], and tries again in the rescue container if the sandbox is broken.
    pub(crate) async fn transfer_or_rescue<T: Send + 'static>(
        &self,
        copy: impl FnOnce(&Transfer<'_>) -> umbra_transfer::Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        use umbra_transfer::Error::{Connection, InvalidResponse, NoRepository, Sandbox};
        if let Ok(Ok(connection)) = timeout(SHELL_TIMEOUT, self.connect()).await {
            match self.transfer_over(connection, Include::default(), copy.clone()).await {
                Err(Error::Transfer(
                    Sandbox(_) | Connection(_) | InvalidResponse(_) | NoRepository,
                )) => {}
                outcome => return outcome,
            }
        }
        let rescue = Self { is_rescue: true, ..self.clone() };
        let copied = rescue.transfer(Include::default(), copy).await?;
        self.client.report(Event::UsingRescue(&self.cvm));
        Ok(copied)
    }

    pub(crate) async fn connect(&self) -> Result<Arc<Connection>> {
        let route = Route::to(self)?;
        let cvm = self.cvm.clone();
        match blocking(move || Connection::open(route, &cvm)).await {
            Err(Error::Ssh(why)) if !self.is_rescue && self.check_access().await.is_ok() => {
                Err(Error::Broken(self.client.cvm_name(&self.cvm), why))
            }
            opened => opened.map(Arc::new),
        }
    }

    /// Checks that the sandbox's shell runs commands. With `exit` in `.bashrc`, ssh reports that each has succeeded.
    pub async fn check_shell(&self) -> Result<()> {
        self.connect().await.map(drop)
    }

    pub(crate) async fn transfer_over<T: Send + 'static>(
        &self,
        connection: Arc<Connection>,
        include: Include,
        copy: impl FnOnce(&Transfer<'_>) -> umbra_transfer::Result<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.client.clone();
        blocking(move || {
            let store = &client.config().transfers();
            let progress = &Reporter(&client);
            let now = UNIX_EPOCH + Duration::from_millis(client.now());
            Ok(copy(&Transfer { sandbox: &*connection, store, include: &include, progress, now })?)
        })
        .await
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Io("copy", error.into()))?
}

/// Passes a transfer's progress on to the client's sink.
struct Reporter<'a>(&'a Client);

impl umbra_transfer::Progress for Reporter<'_> {
    fn expect(&self, bytes: u64) {
        self.0.report(Event::TransferGrew(bytes));
    }

    fn advance(&self, bytes: u64) {
        self.0.report(Event::Transferred(bytes));
    }
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        self.0.report(Event::Finished);
    }
}
