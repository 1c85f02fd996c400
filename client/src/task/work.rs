//! A task's work: reviewing it, pulling it, updating it, and dropping it.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use tokio::time::timeout;
use umbra_rules::Name;
use umbra_store::files;
use umbra_transfer::{Include, Pulled, Transfer};

use super::create::SEED;
use super::{SCRIPT, Task, folder, lock};
use crate::cvm::snapshot::{self, Action};
use crate::sandbox::{Devcontainer, Sandbox};
use crate::{Client, Result, cvm};

const RECLAIM_TIMEOUT: Duration = Duration::from_secs(60);

impl Task {
    /// If its checkout has been moved to `folder`, uses that from now on.
    pub fn follow_move(&mut self, client: &Client, folder: &Path) -> Result<()> {
        let mut checkout = self.checkout.clone();
        checkout.follow_move(folder)?;
        if checkout.local() != self.checkout.local() {
            self.change(client, |task| task.checkout = checkout)?;
        }
        Ok(())
    }

    /// Reads the task's repositories, even if its CVM is stopped or its sandbox is broken.
    async fn read<T: Send + 'static>(
        &self,
        client: &Client,
        read: impl FnOnce(&Transfer<'_>) -> umbra_transfer::Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let cvm = self.cvm(client)?;
        let sandbox = Sandbox::new(client, cvm.clone());
        let read = async {
            self.reclaim_files(client).await;
            sandbox.transfer_or_rescue(read).await
        };
        cvm::while_running(client, &cvm, read).await
    }

    /// A dev container's user may be root, whose files the sandbox's git could not change.
    async fn reclaim_files(&self, client: &Client) {
        if let Some(sandbox) = self.sandbox(client).ok().filter(|_| self.has_devcontainer) {
            // A broken sandbox is read through the rescue container.
            let _ = timeout(RECLAIM_TIMEOUT, sandbox.run(&Devcontainer::script("reclaim"))).await;
        }
    }

    /// All that it has changed, as a patch or a summary, and the folders that git cannot show. The text
    /// comes from the sandbox's files, and is not sanitized.
    pub async fn diff(&self, client: &Client, is_stat: bool) -> Result<(Vec<u8>, Vec<String>)> {
        let checkout = self.checkout.clone();
        self.read(client, move |transfer| {
            let work = transfer.fetch_work(&checkout)?;
            Ok((work.diff(is_stat)?, work.left_behind.iter().map(ToString::to_string).collect()))
        })
        .await
    }

    /// Whether it has work that was neither pulled nor pushed.
    pub async fn has_unsaved_work(&self, client: &Client) -> Result<bool> {
        let checkout = self.checkout.clone();
        self.read(client, move |transfer| transfer.fetch_work(&checkout)?.is_unsaved(&checkout))
            .await
    }

    /// The snapshots that the user has taken of a CVM of its own, which dropping it deletes too.
    pub async fn own_snapshots(&self, client: &Client) -> Result<Vec<Name>> {
        if !self.has_own_cvm {
            return Ok(Vec::new());
        }
        let all = snapshot::apply(client, &self.cvm(client)?, Action::List).await?.into_iter();
        Ok(all
            .map(|it| it.name)
            .filter(|name| ![SEED, "last-fork"].contains(&name.as_str()))
            .collect())
    }

    /// Brings its work to the local repository's refs.
    pub async fn pull(&mut self, client: &Client) -> Result<Pulled> {
        let _lock = lock(client, &self.name)?;
        *self = Self::find(client, &self.name)?;
        let mut checkout = self.checkout.clone();
        let pull = move |transfer: &Transfer<'_>| {
            let work = transfer.fetch_work(&checkout)?;
            transfer.pull(&mut checkout, work).map(|pulled| (checkout, pulled))
        };
        let (checkout, pulled) = self.read(client, pull).await?;
        self.checkout = checkout;
        self.save(client).map(|()| pulled)
    }

    /// Gives it the local repository's newer commits. Returns how many the branch that it began from has gained.
    pub async fn update(&mut self, client: &Client) -> Result<usize> {
        let _lock = lock(client, &self.name)?;
        *self = Self::find(client, &self.name)?;
        let cvm = self.cvm(client)?;
        let sandbox = Sandbox::new(client, cvm.clone());
        let scanner = sandbox.scanner();
        let mut checkout = self.checkout.clone();
        let update = move |transfer: &Transfer<'_>| {
            transfer.update_task(&mut checkout, &scanner).map(|gained| (checkout, gained))
        };
        let update = async {
            self.reclaim_files(client).await;
            sandbox.transfer(Include::default(), update).await
        };
        let (checkout, gained) = cvm::while_running(client, &cvm, update).await?;
        self.checkout = checkout;
        self.save(client).map(|()| gained)
    }

    /// Deletes the task with all its files, and a CVM of its own with its snapshots. Local refs stay.
    /// A checkout whose tasks started from one of those snapshots goes back to the image.
    pub async fn remove(self, client: &Client) -> Result<()> {
        let _lock = lock(client, &self.name)?;
        let sandbox = Sandbox::new(client, self.cvm(client)?);
        let mut defaults = client.defaults()?;
        let is_deleted =
            |cvm: &str| self.has_own_cvm && client.cvm(cvm).is_ok_and(|it| it.id == self.cvm);
        let was_chosen = defaults.forget_snapshots(is_deleted);
        remove(&sandbox, &self.name, (!self.has_own_cvm).then(|| self.checkout.remote())).await?;
        if was_chosen { client.set_defaults(defaults) } else { Ok(()) }
    }
}

/// `shared_folder` is the task's checkout, unless the task has the CVM to itself.
pub(super) async fn remove(
    sandbox: &Sandbox,
    name: &Name,
    shared_folder: Option<&Path>,
) -> Result<()> {
    let client = sandbox.client();
    let cvm = sandbox.cvm();
    match shared_folder {
        Some(checkout) => {
            let arguments =
                [OsStr::new(SCRIPT), "remove".as_ref(), name.as_str().as_ref(), checkout.as_ref()];
            cvm::while_running(client, &cvm, sandbox.run(&arguments)).await?;
        }
        None => cvm::discard(client, &cvm).await?,
    }
    Ok(files::remove(&folder(client, name))?)
}
