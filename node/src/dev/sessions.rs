//! Serving sessions, in the sandbox or in its rescue container.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedMutexGuard;
use umbra_mesh::wire::Declined;
use umbra_mesh::{Admitted, MeshError, Responder};
use umbra_sandbox::{Environment, Guest, Rescue, Sandbox};

use super::{Dev, WHO_MAY_ENTER};

/// The rescue container, which all rescue sessions share.
pub(super) struct SharedRescue {
    rescue: Rescue,
    /// Keeps a sandbox that was not running from being started.
    _start_lock: Option<OwnedMutexGuard<()>>,
}

impl Dev {
    /// `None` if `device` may not enter. Otherwise, the guest mark for its sessions, which the
    /// owner's sessions do not have.
    pub(super) fn guest_mark(&self, device: &Admitted) -> Option<Option<Guest>> {
        let team = self.node.replica.team()?;
        let member = team.member_with(device.key())?;
        let cvm = self.wanted(Some(&team)).filter(|cvm| cvm.admits(member))?;
        Some((member.id != cvm.owner).then(|| Guest::of(&member.id)))
    }

    pub(super) async fn session(
        &self,
        device: &Admitted,
        mut responder: Responder<()>,
    ) -> Result<(), MeshError> {
        let Some(guest) = self.guest_mark(device) else {
            self.event(device.key(), "session.refuse", String::new())
                .map(|it| self.node.log.record_throttled(it));
            return responder.send(Err(Declined::Forbidden(WHO_MAY_ENTER.into()))).await;
        };
        let _in_use = self.activity.session();
        match self.sandbox().await {
            Ok(sandbox) => self.serve_ssh(&sandbox, device, guest, "", responder).await,
            Err(why) => responder.send(Err(why)).await,
        }
    }

    /// Only the owner may call this.
    pub(super) async fn rescue_session(
        &self,
        device: &Admitted,
        mut responder: Responder<()>,
    ) -> Result<(), MeshError> {
        let _in_use = self.activity.session();
        match self.rescue().await {
            Ok(it) => {
                self.serve_ssh(it.rescue.container(), device, None, "rescue", responder).await
            }
            Err(why) => responder.send(Err(why)).await,
        }
    }

    async fn rescue(&self) -> Result<Arc<SharedRescue>, Declined> {
        let mut shared = self.rescue.lock().await;
        if let Some(running) = shared.upgrade() {
            return Ok(running);
        }
        let spec = self.spec().await?;
        let lock = self.start_lock.clone().lock_owned().await;
        let running = self.running();
        let rescue = Rescue::start(&spec, running.as_deref(), &self.authority).await;
        let rescue = Arc::new(SharedRescue {
            rescue: rescue.map_err(Declined::failed)?,
            _start_lock: running.is_none().then_some(lock),
        });
        *shared = Arc::downgrade(&rescue);
        Ok(rescue)
    }

    async fn serve_ssh(
        &self,
        container: &Sandbox,
        device: &Admitted,
        guest: Option<Guest>,
        detail: &str,
        mut responder: Responder<()>,
    ) -> Result<(), MeshError> {
        let environment = match self.environment(container, device) {
            Ok(environment) => environment,
            Err(why) => return responder.send(Err(Declined::failed(why))).await,
        };
        let mut team = self.node.replica.watch();
        responder.send(Ok(())).await?;
        let _logged = LoggedSession::open(self, device, detail);
        tokio::select! {
            served = container.session(environment, guest, responder.into_stream()) => {
                let served = served.inspect_err(|error| tracing::warn!("{error}"));
                served.map_err(|error| MeshError::Failed(error.to_string()))
            }
            () = async { drop(team.wait_for(|team| !self.may_enter(team, device)).await) } => Ok(()),
        }
    }

    fn environment(
        &self,
        container: &Sandbox,
        device: &Admitted,
    ) -> Result<Environment, &'static str> {
        let policy = umbra_sandbox::Egress::policy(self);
        let team = self.node.replica.team();
        let record = team.as_deref().and_then(|team| Some((team, team.cvms.get(&self.node.cvm)?)));
        let personal = self.personal.lock().get(device.key()).cloned().unwrap_or_default();
        let variables = record.iter().flat_map(|(team, cvm)| team.environment(cvm, &policy));
        Environment::new(container, &personal, variables)
    }
}

/// Logs the end of a session on drop, so that it is logged even when the node is exiting.
struct LoggedSession<'a> {
    dev: &'a Dev,
    device: &'a Admitted,
    opened: Instant,
}

impl<'a> LoggedSession<'a> {
    fn open(dev: &'a Dev, device: &'a Admitted, detail: &str) -> Self {
        let session = Self { dev, device, opened: Instant::now() };
        session.record("session.open", detail.into());
        session
    }

    fn record(&self, action: &str, detail: String) {
        if let Some(event) = self.dev.event(self.device.key(), action, detail) {
            self.dev.node.log.record(event);
        }
    }
}

impl Drop for LoggedSession<'_> {
    fn drop(&mut self) {
        self.record("session.close", format!("after {} s", self.opened.elapsed().as_secs()));
    }
}
