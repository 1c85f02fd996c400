//! Moving a whole team to a new image. Each step is read from the ledger, so a roll that has stopped
//! for someone else, or was interrupted, goes on from there when it is run again.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde_json::json;
use tokio::time::{Instant, sleep};
use umbra_fleet::Local;
use umbra_ledger::act::{CvmRole, DistrustImage};
use umbra_ledger::{Act, Cvm, Team};
use umbra_mesh::{Link, MeshError, Stream};
use umbra_rules::Name;

use super::trust::Wanted;
use crate::change::{Change, State};
use crate::commands::launch::{Plan, Where};
use crate::context::{Context, PROMPTLY, Session};
use crate::output::{self, list};
use crate::{exit, input};

const POLL: Duration = Duration::from_millis(200);
/// A dev node asks each gateway how it is once a second.
const NOTICE: Duration = Duration::from_secs(3);
/// How long old gateways get to pass secrets on.
const SETTLING: Duration = Duration::from_secs(30);

/// Move the team to a new image: trust it, replace the gateways, update the dev CVMs, distrust the rest
///
/// Where it needs someone else, it says who must do what and exits 3. Run it again to go on.
#[derive(Debug, clap::Args)]
pub(crate) struct Roll {
    #[command(flatten)]
    wanted: Wanted,
    /// How long an old gateway may go on with the connections that it carries
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = input::duration)]
    drain: Duration,
}

struct Rolling<'a> {
    session: Session<'a>,
    image: Name,
    drain: Duration,
}

impl Roll {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let session = context.session().await?;
        if !session.device.member()?.is_admin() {
            return Err(exit::with(
                exit::REFUSED,
                "only an admin can roll the team; `umbra cvm update` moves your own CVMs",
            ));
        }
        let trust = self.wanted.act(context, &session.team())?;
        let mut roll = Rolling { session, image: trust.image.clone(), drain: self.drain };
        roll.show_plan();
        input::confirm(context.yes, &format!("move the team to image {}", roll.image))?;

        if roll.session.team().trusted(&roll.image) != Some(&trust.measurements) {
            roll.pass(trust.into(), format!("trust image {}", roll.image)).await?;
        }
        while let Some(old) = roll.behind(CvmRole::Gateway).into_iter().max_by_key(Cvm::should_run)
        {
            roll.replace(&old).await?;
        }
        roll.update_dev_cvms().await?;
        for image in roll.old_images() {
            roll.pass(
                DistrustImage { image: image.clone() }.into(),
                format!("distrust image {image}"),
            )
            .await?;
        }
        let team = roll.session.team();
        let unhosted = team
            .gateways()
            .filter(|it| it.placement.is_none() && team.current_members().count() > 1);
        if let Some(address) = unhosted.flat_map(|it| roll.session.device.addresses(it)).next() {
            output::note(format_args!(
                "A device that knows only the old nodes finds the team with `umbra sync --peer {address}`."
            ));
        }
        context.result(
            json!({"image": roll.image}),
            format_args!("The team runs image {}, and trusts no other.", roll.image),
        );
        Ok(())
    }
}

impl Rolling<'_> {
    fn behind(&self, role: CvmRole) -> Vec<Cvm> {
        let is_behind = |cvm: &&Cvm| {
            cvm.role == role
                && cvm.image != self.image
                && !cvm.is_gone()
                && !cvm.has_expired(umbra_store::now())
        };
        self.session.team().live_cvms().filter(is_behind).cloned().collect()
    }

    fn old_images(&self) -> Vec<Name> {
        let team = self.session.team();
        team.images
            .keys()
            .filter(|id| **id != self.image && team.trusted(id).is_some())
            .cloned()
            .collect()
    }

    fn show_plan(&self) {
        let names = |role| list(self.behind(role).iter().map(|cvm| self.session.cvm_name(cvm)));
        let steps = [
            ("Gateways to replace, with your secrets carried over", names(CvmRole::Gateway)),
            ("Dev CVMs to restart, which keeps disks and ends sessions", names(CvmRole::Dev)),
            ("Images to distrust", list(self.old_images())),
        ];
        for (step, names) in steps.iter().filter(|(_, names)| !names.is_empty()) {
            output::note(format_args!("{step}: {names}"));
        }
    }

    /// Gets a record passed, unless it is an open proposal already.
    async fn pass(&mut self, act: Act, what: String) -> Result<()> {
        self.stop_for(|open| *open == act, &what)?;
        let record = self.session.sign(|_| Ok(Some(act)))?;
        let change = self.session.send(record).await?;
        went_through(&change, &what)
    }

    fn stop_for(&self, is_it: impl Fn(&Act) -> bool, what: &str) -> Result<()> {
        let team = self.session.team();
        let ledger = self.session.device.replica().ledger()?;
        let open = team
            .proposals
            .iter()
            .find(|open| ledger.get(&open.id).is_some_and(|it| is_it(it.act())));
        open.map_or(Ok(()), |open| {
            went_through(
                &Change { record: Some(open.id), state: State::Proposed, spread: None },
                what,
            )
        })
    }

    async fn replace(&mut self, old: &Cvm) -> Result<()> {
        let local = self.session.device.local_home(old).and_then(|home| Local::at(home).running());
        if local.is_some_and(|node| node.is_outdated()) {
            // An older one would not know where it may pass its secrets on.
            self.session.start(&old.id).await?;
        }
        if old.should_run() || self.successors(&self.session.team()).next().is_none() {
            self.start_successor(old).await?;
        }
        self.carry_secrets(old).await?;
        let silent = |error| {
            waiting(format!(
                "{} cannot be drained: {error}; if it carries nothing, run `umbra cvm stop {0}`",
                old.name
            ))
        };
        let _leaving = if old.is_due(umbra_store::now()) {
            Some(self.drain(old).await.map_err(silent)?)
        } else {
            None
        };
        self.session.terminate(old).await?;
        output::note(format_args!("done: terminate {}", old.name));
        Ok(())
    }

    fn successors<'t>(&self, team: &'t Team) -> impl Iterator<Item = &'t Cvm> {
        team.gateways().filter(|it| it.image == self.image && it.should_run())
    }

    async fn start_successor(&mut self, old: &Cvm) -> Result<()> {
        let team = self.session.team();
        let name = successor_name(old, &self.image)?;
        let started = self.successors(&team).find(|it| it.name == name);
        if let Some(new) = started {
            return match self.session.start(&new.id).await?
                || self.session.device.connect(new, PROMPTLY).await.is_ok()
            {
                true => Ok(()),
                false => Err(waiting(format!("{name} does not answer; start it"))),
            };
        }
        let Some(place) = Where::of(&self.session, old).await? else {
            return Err(waiting(format!(
                "this device cannot start a machine like that of {}; start its successor with \
                 `umbra cvm launch {name} --role gateway --image {} --provider {}`",
                old.name, self.image, old.provider
            )));
        };
        let what = format!("launch gateway CVM {name}");
        self.stop_for(|open| matches!(open, Act::Launch(it) if it.name == name), &what)?;

        let mut plan = Plan::new(name, CvmRole::Gateway);
        (plan.image, plan.size) = (Some(self.image.clone()), old.size);
        went_through(&self.session.launch(plan, place).await?, &what)
    }

    /// Only a secret's setter can let the new image have it, and a request that needs it would fail without.
    async fn carry_secrets(&mut self, old: &Cvm) -> Result<()> {
        self.session.accept(&self.image).await?;
        let started = Instant::now();
        loop {
            let team = self.session.team();
            let missing: Vec<_> = (team.secrets.iter())
                .filter(|it| {
                    it.is_held_by(old) && !self.successors(&team).all(|new| it.is_held_by(new))
                })
                .collect();
            let unasked = missing
                .iter()
                .filter(|it| !self.successors(&team).all(|new| team.may_hold(new, it)));
            let setters: BTreeSet<String> = unasked.map(|it| team.name_of(&it.setter)).collect();
            if missing.is_empty() {
                return Ok(());
            } else if !setters.is_empty() {
                return Err(waiting(format!(
                    "{} must consent to the new image and its place with `umbra secret reseal`",
                    list(setters)
                )));
            } else if started.elapsed() > SETTLING {
                let names = list(missing.iter().map(|it| &it.binding.name));
                return Err(waiting(format!(
                    "{} has not passed on the secrets {names}; see that it runs, or set them again",
                    old.name
                )));
            }
            sleep(POLL).await;
            self.session.reconnect().await;
        }
    }

    /// Gives what keeps the gateway leaving.
    async fn drain(&self, old: &Cvm) -> Result<(Link, Stream), MeshError> {
        let link = self.session.device.connect(old, PROMPTLY).await?.link;
        let leaving = link.drain().await?;
        sleep(NOTICE).await;
        let started = Instant::now();
        while let open @ 1.. = link.health().await?.open {
            if started.elapsed() > self.drain {
                output::warn(format_args!(
                    "{} still carries {}, which now end",
                    old.name,
                    output::counted(open, "connection")
                ));
                break;
            }
            sleep(POLL).await;
        }
        Ok((link, leaving))
    }

    /// Another member's guest can be unlocked by their devices alone, and their sessions are theirs to end.
    async fn update_dev_cvms(&mut self) -> Result<()> {
        let own = self.session.own_cvms()?;
        let mut others = Vec::new();
        for cvm in self.behind(CvmRole::Dev) {
            if own.iter().any(|it| it.id == cvm.id) && self.session.provider(&cvm).await?.is_some()
            {
                let change = self.session.update(&cvm, self.image.clone(), cvm.size).await?;
                went_through(&change, &format!("update {}", cvm.name))?;
            } else {
                others.push(self.session.team().full_name(&cvm));
            }
        }
        match others.is_empty() {
            true => Ok(()),
            false => Err(waiting(format!(
                "{} must be moved by their owners with `umbra cvm update NAME --image {}`, or terminated",
                list(others),
                self.image
            ))),
        }
    }
}

/// `edge` becomes `edge--IMAGE`, and that in turn `edge--NEXT`.
fn successor_name(old: &Cvm, image: &Name) -> Result<Name> {
    let suffix = |image: &Name| format!("--{:.16}", image.as_str().trim_start_matches("cvm-"));
    let stem = old.name.as_str().strip_suffix(&suffix(&old.image)).unwrap_or(old.name.as_str());
    format!("{stem}{}", suffix(image)).parse().context("cannot name the new gateway")
}

fn went_through(change: &Change, what: &str) -> Result<()> {
    match (change.state, change.record) {
        (State::Proposed, Some(id)) => Err(waiting(format!(
            "the proposal to {what} needs `umbra proposal approve {}` from other admins",
            id.short()
        ))),
        (State::Queued, _) => {
            Err(waiting(format!("no node has answered, so the change to {what} is only queued")))
        }
        _ => {
            output::note(format_args!("done: {what}"));
            Ok(())
        }
    }
}

fn waiting(what: String) -> anyhow::Error {
    exit::with(exit::TIMED_OUT, format!("the roll waits: {what}. Then run this again"))
}
