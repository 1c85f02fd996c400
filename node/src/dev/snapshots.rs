//! Serving the owner's requests for snapshots, and passing one to another node.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;
use tokio_util::io::SyncIoBridge;
use umbra_ledger::Hash;
use umbra_mesh::wire::{Declined, Offer, Snapshot, SnapshotAction};
use umbra_mesh::{Admitted, MeshError, Responder};
use umbra_rules::Name;
use umbra_sandbox::{SandboxError, Snapshots};

use super::{Dev, State};

const MAX_SNAPSHOTS: usize = 100;
/// The snapshot that is taken when a device asks for the current files. Each replaces the last, and so
/// copies only what has changed since.
const LAST_FORK: &str = "last-fork";
/// How long a process that connects to an offer's socket has to send the token.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(1);

/// Exclusive use of the snapshots. Each method runs on a blocking thread.
struct Store {
    snapshots: Snapshots,
    _lock: OwnedMutexGuard<()>,
    _in_use: Arc<()>,
}

impl Store {
    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Snapshots) -> Result<T, SandboxError> + Send + 'static,
    ) -> Result<T, Declined> {
        let store = self.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&store.snapshots)).await;
        outcome.map_err(Declined::failed)?.map_err(Declined::failed)
    }

    async fn list(self: &Arc<Self>) -> Result<Vec<Snapshot>, Declined> {
        let all = self.run(Snapshots::list).await?.into_iter();
        Ok(all
            .map(|it| Snapshot { name: it.name, time: it.time, bytes: it.bytes, copied: it.copied })
            .collect())
    }

    async fn has(self: &Arc<Self>, name: &Name) -> Result<bool, Declined> {
        Ok(self.list().await?.iter().any(|snapshot| snapshot.name == *name))
    }

    async fn require(self: &Arc<Self>, name: &Name) -> Result<(), Declined> {
        let missing = || Declined::failed(format!("there is no snapshot called {name}"));
        self.has(name).await?.then_some(()).ok_or_else(missing)
    }
}

impl Dev {
    async fn open_snapshots(&self) -> Result<Arc<Store>, Declined> {
        let lock = self.snapshot_lock.clone().lock_owned().await;
        let spec = self.spec().await?;
        let snapshots =
            tokio::task::block_in_place(|| Snapshots::open(&spec)).map_err(Declined::failed)?;
        Ok(Arc::new(Store { snapshots, _lock: lock, _in_use: self.activity.session() }))
    }

    fn log_snapshot(&self, device: &Admitted, action: &str, detail: impl ToString) {
        if let Some(event) = self.event(device.key(), action, detail.to_string()) {
            self.node.log.record(event);
        }
    }

    pub(super) async fn act_on_snapshots(
        &self,
        device: &Admitted,
        action: SnapshotAction,
    ) -> Result<Vec<Snapshot>, Declined> {
        let store = self.open_snapshots().await?;
        match action {
            SnapshotAction::List => {}
            SnapshotAction::Take(name)
                if name.as_str() == LAST_FORK || store.has(&name).await? =>
            {
                return Err(Declined::failed(format!("the snapshot name {name} is taken")));
            }
            SnapshotAction::Take(_) if store.list().await?.len() >= MAX_SNAPSHOTS => {
                return Err(Declined::failed("the sandbox has 100 snapshots already; delete one"));
            }
            SnapshotAction::Take(name) => {
                self.take_snapshot(&store, name.clone()).await?;
                self.log_snapshot(device, "snapshot.take", name);
            }
            SnapshotAction::Delete(name) => {
                store.require(&name).await?;
                let deleted = name.clone();
                store.run(move |snapshots| snapshots.delete(&deleted)).await?;
                self.log_snapshot(device, "snapshot.delete", name);
            }
            SnapshotAction::Restore(name) => {
                store.require(&name).await?;
                self.restore(&store, name.clone()).await?;
                self.log_snapshot(device, "snapshot.restore", name);
            }
        }
        store.list().await
    }

    async fn take_snapshot(&self, store: &Arc<Store>, name: Name) -> Result<(), Declined> {
        let running = self.running();
        let time = self.node.replica.now();
        store
            .run(move |snapshots| snapshots.take(&name, time, || running.as_ref()?.pause()))
            .await
            .map(drop)
    }

    async fn restore(&self, store: &Arc<Store>, name: Name) -> Result<(), Declined> {
        let taken = store.list().await?;
        let mut names = (1..).flat_map(|number| format!("before-restore-{number}").parse::<Name>());
        let kept = names
            .find(|name| taken.iter().all(|it| it.name != *name))
            .expect("the names never end");
        // The sandbox stops first, so that none of its writes is missing from what is kept.
        self.restart_after(async {
            self.take_snapshot(store, kept).await?;
            store.run(move |snapshots| snapshots.restore(&name)).await
        })
        .await
    }

    /// Stops the sandbox, does `work`, and waits until the sandbox runs again.
    async fn restart_after(
        &self,
        work: impl Future<Output = Result<(), Declined>>,
    ) -> Result<(), Declined> {
        // A rescue container may hold the lock, so that is ended first.
        self.remove_sandbox().await.map_err(Declined::failed)?;
        let lock = self.start_lock.lock().await;
        self.set_state(State::Starting);
        self.remove_sandbox().await.map_err(Declined::failed)?;
        let outcome = work.await;
        self.set_state(State::Starting);
        drop(lock);
        self.restart_now.notify_one();
        // Deleting the old files can take longer than a session would wait.
        let _ = self.state.subscribe().wait_for(|state| !matches!(state, State::Starting)).await;
        outcome.and(self.sandbox().await.map(drop))
    }

    pub(super) async fn export_snapshot(
        &self,
        device: &Admitted,
        name: Option<Name>,
        mut responder: Responder<Offer>,
    ) -> Result<(), MeshError> {
        let prepare = async {
            let store = self.open_snapshots().await?;
            let name = match name {
                Some(name) => store.require(&name).await.map(|()| name)?,
                None => {
                    let name: Name = LAST_FORK.parse().map_err(Declined::failed)?;
                    self.take_snapshot(&store, name.clone()).await.map(|()| name)?
                }
            };
            Ok((store, name))
        };
        let (store, name) = match prepare.await {
            Ok(prepared) => prepared,
            Err(why) => return responder.send(Err(why)).await,
        };
        let offer =
            Offer { socket: Hash(umbra_ledger::random()), token: Hash(umbra_ledger::random()) };
        let listener = UnixListener::bind(address(&offer))?;
        responder.send(Ok(offer)).await?;
        self.log_snapshot(device, "snapshot.export", &name);
        let mut stream = responder.into_stream();
        let to: Box<dyn AsyncWrite + Send + Unpin> = tokio::select! {
            taken = accept(&listener, &offer) => Box::new(taken?),
            asked = stream.read_u8() => asked.map(|_| Box::new(stream))?,
        };
        let mut to = SyncIoBridge::new(to);
        let export = move |snapshots: &Snapshots| {
            snapshots.export(&name, &mut to).inspect(|()| drop(to.shutdown()))
        };
        Ok(store.run(export).await?)
    }

    pub(super) async fn import_snapshot(
        &self,
        device: &Admitted,
        offer: Offer,
        mut responder: Responder<bool>,
    ) -> Result<(), MeshError> {
        let store = match self.open_snapshots().await {
            Ok(store) => store,
            Err(why) => return responder.send(Err(why)).await,
        };
        let direct = connect(&offer).await.ok();
        responder.send(Ok(direct.is_some())).await?;
        let import = async |from: Box<dyn AsyncRead + Send + Unpin>| {
            let from = SyncIoBridge::new(from);
            self.restart_after(store.run(move |snapshots| snapshots.import(from))).await
        };
        let outcome = match direct {
            Some(socket) => import(Box::new(socket)).await,
            None => {
                let (from, mut to) = tokio::io::duplex(1 << 20);
                let relay = async {
                    let _ = tokio::io::copy(responder.stream(), &mut to).await;
                    let _ = to.shutdown().await;
                    std::future::pending().await
                };
                tokio::select! {
                    outcome = import(Box::new(from)) => outcome,
                    never = relay => never,
                }
            }
        };
        if outcome.is_ok() {
            self.log_snapshot(device, "snapshot.import", "");
        }
        responder.send(outcome.map(|()| true)).await
    }
}

/// An abstract socket's name starts with a NUL. The prefix keeps a device from naming another program's.
fn address(offer: &Offer) -> String {
    format!("\0umbra-snapshot-{}", offer.socket)
}

async fn accept(listener: &UnixListener, offer: &Offer) -> io::Result<UnixStream> {
    loop {
        let (mut socket, _) = listener.accept().await?;
        let mut token = [0; 32];
        let _ = timeout(TOKEN_TIMEOUT, socket.read_exact(&mut token)).await;
        // This takes the same time wherever the first difference is.
        if token.iter().zip(offer.token.0).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
        {
            return Ok(socket);
        }
    }
}

async fn connect(offer: &Offer) -> io::Result<UnixStream> {
    let mut socket = UnixStream::connect(address(offer)).await?;
    socket.write_all(&offer.token.0).await.map(|()| socket)
}
