//! Moving a whole team to a new image.
//!
//! A roll keeps no state of its own: it reads the next step from the ledger. So a roll that was
//! interrupted, or has stopped to wait for somebody, continues where it was when it is run again.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{sleep, timeout};
use umbra_fleet::Local;
use umbra_ledger::act::{CvmRole, DistrustImage, TrustImage};
use umbra_ledger::{Act, Cvm, Hash, Secret, Team};
use umbra_mesh::{Link, MeshError, Stream};
use umbra_rules::{Id, Name};

use crate::cvm::{self, Location, Spec};
use crate::secret::Consent;
use crate::{Change, Client, Error, Event, Result, State};

/// A dev node checks each gateway's health once a second, and so learns within this time that one is draining.
const NOTICE: Duration = Duration::from_secs(3);
/// How long an old gateway has to pass its secrets on.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// One step of a roll.
#[derive(Debug, Clone, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Step {
    #[error("trust image {0}")]
    Trust(Name),
    #[error("launch gateway CVM {0}")]
    Launch(Name),
    #[error("terminate {0}")]
    Terminate(Name),
    #[error("update {0}")]
    Update(Name),
    #[error("distrust image {0}")]
    Distrust(Name),
}

/// Why a roll cannot go on by itself.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Blocker {
    #[error("the proposal to {0} needs more signatures")]
    Proposal(Step, Hash),
    #[error("no node has answered, so the change to {0} is only queued")]
    Queued(Step),
    #[error("{0} does not answer")]
    SuccessorDown(Name),
    #[error("this device cannot start a machine like that of {old}")]
    CannotLaunch { old: Name, provider: Name, successor: Name, image: Name },
    #[error("{} must consent to the new image and its place", .0.iter().join(", "))]
    Consent(BTreeSet<String>),
    #[error("{gateway} has not passed on the secrets {}", secrets.iter().join(", "))]
    Secrets { gateway: Name, secrets: Vec<Id> },
    #[error("{0} cannot be drained: {1}")]
    Drain(Name, MeshError),
    #[error("{} must be moved by their owners", cvms.join(", "))]
    OthersCvms { cvms: Vec<String>, image: Name },
}

/// A roll of the team to one image.
pub struct Roll<'a> {
    /// An admin's client.
    pub client: &'a Client,
    /// The new image, and the measurements by which to trust it.
    pub trust: TrustImage,
    /// How long an old gateway may go on with its open connections.
    pub drain_timeout: Duration,
}

impl Roll<'_> {
    /// Trusts the image, replaces the gateways, updates the member's dev CVMs, and distrusts the other
    /// images. If somebody else has to act first, it fails with [`Error::Roll`].
    pub async fn run(&self) -> Result<()> {
        let image = &self.trust.image;
        if self.client.team().trusted(image) != Some(&self.trust.measurements) {
            self.submit(self.trust.clone().into(), Step::Trust(image.clone())).await?;
        }
        while let Some(old) =
            self.outdated(CvmRole::Gateway).into_iter().max_by_key(Cvm::should_run)
        {
            self.replace_gateway(&old).await?;
        }
        self.update_dev_cvms().await?;
        for image in self.old_images() {
            self.submit(DistrustImage { image: image.clone() }.into(), Step::Distrust(image))
                .await?;
        }
        Ok(())
    }

    /// The CVMs of this role that do not have the new image yet.
    pub fn outdated(&self, role: CvmRole) -> Vec<Cvm> {
        let is_live = |cvm: &Cvm| !cvm.is_decommissioned() && !cvm.has_expired(self.client.now());
        let is_outdated =
            |cvm: &&Cvm| cvm.role == role && cvm.image != self.trust.image && is_live(cvm);
        self.client.team().live_cvms().filter(is_outdated).cloned().collect()
    }

    /// The other images that the team still trusts.
    pub fn old_images(&self) -> Vec<Name> {
        let team = self.client.team();
        team.images
            .keys()
            .filter(|id| **id != self.trust.image && team.trusted(id).is_some())
            .cloned()
            .collect()
    }

    async fn submit(&self, act: Act, step: Step) -> Result<()> {
        self.check_not_proposed(|proposed| *proposed == act, &step)?;
        self.finish(self.client.submit(act).await?, step)
    }

    fn check_not_proposed(&self, is_step: impl Fn(&Act) -> bool, step: &Step) -> Result<()> {
        let proposal = self.client.find_proposal(is_step)?;
        proposal.map_or(Ok(()), |id| Err(Blocker::Proposal(step.clone(), id).into()))
    }

    fn finish(&self, change: Change, step: Step) -> Result<()> {
        match (change.state, change.record) {
            (State::Proposed, Some(id)) => return Err(Blocker::Proposal(step, id).into()),
            (State::Queued, _) => return Err(Blocker::Queued(step).into()),
            _ => self.client.report(Event::Rolled(&step)),
        }
        Ok(())
    }

    async fn replace_gateway(&self, old: &Cvm) -> Result<()> {
        let client = self.client;
        let local = client.device.local_home(old).and_then(|home| Local::at(home).running());
        if local.is_some_and(|node| node.is_outdated()) {
            // Restart it with this version: an older node does not know where it may pass secrets on to.
            cvm::boot(client, old.id, &[]).await?;
        }
        if old.should_run() || self.successors(&client.team()).next().is_none() {
            self.start_successor(old).await?;
        }
        self.carry_secrets_over(old).await?;
        let _draining = match old.should_be_reachable(client.now()) {
            true => Some(
                self.drain(old).await.map_err(|error| Blocker::Drain(old.name.clone(), error))?,
            ),
            false => None,
        };
        cvm::discard(client, old).await?;
        client.report(Event::Rolled(&Step::Terminate(old.name.clone())));
        Ok(())
    }

    fn successors<'t>(&self, team: &'t Team) -> impl Iterator<Item = &'t Cvm> {
        team.gateways().filter(|it| it.image == self.trust.image && it.should_run())
    }

    async fn start_successor(&self, old: &Cvm) -> Result<()> {
        let client = self.client;
        let team = client.team();
        let image = self.trust.image.clone();
        let name = successor_name(old, &image)?;
        if let Some(new) = self.successors(&team).find(|it| it.name == name) {
            let is_up = cvm::boot(client, new.id, &[]).await? || client.dial(new).await.is_ok();
            return if is_up { Ok(()) } else { Err(Blocker::SuccessorDown(name).into()) };
        }
        if cvm::provider(client, old).await?.is_none() {
            let provider = old.provider.clone();
            return Err(Blocker::CannotLaunch {
                old: old.name.clone(),
                provider,
                successor: name,
                image,
            }
            .into());
        }
        let step = Step::Launch(name.clone());
        self.check_not_proposed(|act| matches!(act, Act::Launch(it) if it.name == name), &step)?;
        let spec = Spec::new(name, CvmRole::Gateway, Location::of(&team, old));
        self.finish(
            cvm::launch(client, Spec { image: Some(image), size: old.size, ..spec }).await?.change,
            step,
        )
    }

    /// Waits until the new gateways hold every secret of `old`, since requests would fail without them.
    /// Only a secret's setter can let a new image have it, so this consents for the member's own alone.
    async fn carry_secrets_over(&self, old: &Cvm) -> Result<()> {
        let client = self.client;
        let me = client.member()?.id;
        let missing = |team: &Team| {
            let is_missing = |it: &&Secret| {
                it.is_held_by(old) && !self.successors(team).all(|new| it.is_held_by(new))
            };
            Vec::from_iter(team.secrets.iter().filter(is_missing).cloned())
        };
        let setters_to_ask = |team: &Team| {
            let lacks_consent =
                |it: &Secret| !self.successors(team).all(|new| team.may_hold(new, it));
            BTreeSet::from_iter(
                missing(team).into_iter().filter(lacks_consent).map(|it| team.name_of(&it.setter)),
            )
        };
        let consent =
            || Consent::needed(client, |it| it.image == self.trust.image && it.owner == me);
        let is_settled = |team: &Team| missing(team).is_empty() || !setters_to_ask(team).is_empty();
        // A new guest's place changes once, when it shares its disk key with the other gateways.
        for _ in 0..2 {
            consent().give(client).await?;
            client.wait_until(HANDOVER_TIMEOUT, is_settled).await;
            if consent().is_empty() {
                break;
            }
        }
        let team = client.team();
        let secrets = Vec::from_iter(missing(&team).into_iter().map(|it| it.binding.name));
        match setters_to_ask(&team) {
            _ if secrets.is_empty() => Ok(()),
            setters if setters.is_empty() => {
                Err(Blocker::Secrets { gateway: old.name.clone(), secrets }.into())
            }
            setters => Err(Blocker::Consent(setters).into()),
        }
    }

    /// Waits until `old` has no open connections. It keeps draining until the result is dropped.
    async fn drain(&self, old: &Cvm) -> Result<(Link, Stream), MeshError> {
        let link = self.client.dial(old).await?;
        let draining = link.drain().await?;
        sleep(NOTICE).await;
        match timeout(self.drain_timeout, link.wait_until_drained()).await {
            Ok(drained) => drop(drained?),
            Err(_) => self
                .client
                .report(Event::DrainTimedOut { gateway: old, open: link.health().await?.open }),
        }
        Ok((link, draining))
    }

    /// Updates only the member's own dev CVMs. Another member's guest can be unlocked only by that
    /// member's devices, and an update would end their sessions.
    async fn update_dev_cvms(&self) -> Result<()> {
        let client = self.client;
        let image = self.trust.image.clone();
        let own = client.own_cvms()?;
        let mut others = Vec::new();
        for cvm in self.outdated(CvmRole::Dev) {
            if own.iter().any(|it| it.id == cvm.id) && cvm::provider(client, &cvm).await?.is_some()
            {
                let change = cvm::update(client, &cvm, image.clone(), cvm.size).await?;
                self.finish(change, Step::Update(cvm.name))?;
            } else {
                others.push(client.team().full_name(&cvm));
            }
        }
        if others.is_empty() {
            Ok(())
        } else {
            Err(Error::Roll(Blocker::OthersCvms { cvms: others, image }))
        }
    }
}

/// `edge` becomes `edge--IMAGE`, and in the next roll `edge--NEXT`.
fn successor_name(old: &Cvm, image: &Name) -> Result<Name> {
    let suffix = |image: &Name| format!("--{:.16}", image.as_str().trim_start_matches("cvm-"));
    let stem = old.name.as_str().strip_suffix(&suffix(&old.image)).unwrap_or(old.name.as_str());
    Ok(format!("{stem}{}", suffix(image)).parse()?)
}
