//! `cvm`: what the ledger asks of each machine.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures::future::join_all;
use serde_json::json;
use umbra_fleet::Local;
use umbra_images::CvmImage;
use umbra_ledger::act::{AllowCvm, Attach, CvmRole, Power, SetPower, Share, Size, Update};
use umbra_ledger::{Cvm, CvmId, Team};
use umbra_mesh::Multiaddr;
use umbra_rules::{Name, Rule};

use super::fleet::Fleet;
use super::launch::{LaunchArgs, SizeArgs, attachable, check_trusted};
use super::profile::RuleArgs;
use super::reseal::held_only_by;
use super::session;
use crate::change::{Change, State};
use crate::context::{Context, PROMPTLY, Session};
use crate::copy::IncludeArgs;
use crate::output::{self, list};
use crate::{input, lookup};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    Launch(LaunchArgs),
    /// List the team's CVMs
    List {
        /// Show terminated ones too
        #[arg(long)]
        all: bool,
    },
    /// Attach profiles to a sandbox, running or not
    Attach(Profiles),
    /// Detach profiles from a sandbox
    Detach(Profiles),
    /// Let one sandbox reach a host, for a time
    Allow {
        /// The dev CVM
        cvm: String,
        #[command(flatten)]
        rule: RuleArgs,
        /// How long the rule lasts
        #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = input::duration)]
        duration: Duration,
    },
    /// Start a stopped CVM, unlock its disk, or revive one that has crashed or an admin has terminated
    Start {
        #[command(flatten)]
        named: Named,
        /// Where its node listens, if you have booted its machine yourself
        #[arg(long, value_name = "MULTIADDR")]
        address: Vec<Multiaddr>,
    },
    /// Stop a CVM, and keep its disk
    Stop(Named),
    /// Move a CVM to another image or size, and its sandbox to the team's current image. Its disk stays
    Update {
        #[command(flatten)]
        named: Named,
        /// The image that it must run from now on
        #[arg(long, value_name = "ID")]
        image: Option<Name>,
        #[command(flatten)]
        size: SizeArgs,
    },
    /// Bring back the work of a `run --copy-back` that was cut short, and then delete its CVM
    Collect {
        #[command(flatten)]
        named: Named,
        /// Where the folder that was sent is now, if it has moved
        folder: Option<PathBuf>,
        #[command(flatten)]
        include: IncludeArgs,
    },
    /// End a CVM, and delete its disk: at once if it is yours, and otherwise in 7 days
    Terminate(Named),
    /// Connect to a CVM, and show what its attestation proved
    Verify(Named),
    /// Let another member enter your sandbox
    Share(Guest),
    /// Take that back, and end their sessions and all that those have started
    Unshare(Guest),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Named {
    /// The CVM: NAME, or OWNER/NAME for another member's
    cvm: String,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Profiles {
    /// The dev CVM
    cvm: String,
    /// The profile
    #[arg(long = "profile", value_name = "PROFILE", required = true)]
    profiles: Vec<Name>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Guest {
    /// The dev CVM
    cvm: String,
    /// The member
    member: Name,
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let session = context.session();
        match self {
            Self::Launch(launch) => launch.run(context).await,
            Self::List { all } => show(&session.await?, all).await,
            Self::Attach(args) => attach(session.await?, args, true).await,
            Self::Detach(args) => attach(session.await?, args, false).await,
            Self::Start { named, address } => start(session.await?, &named.cvm, address).await,
            Self::Stop(Named { cvm }) => stop(session.await?, &cvm).await,
            Self::Terminate(Named { cvm }) => {
                super::terminated::terminate(session.await?, &cvm).await
            }
            Self::Collect { named, folder, include } => {
                super::retained::collect(session.await?, &named.cvm, folder, include).await
            }
            Self::Verify(Named { cvm }) => super::attest::verify_cvm(context, &cvm).await,
            Self::Update { named, image, size } => {
                update(session.await?, &named.cvm, image, size).await
            }
            Self::Share(args) => share(session.await?, args, true).await,
            Self::Unshare(args) => share(session.await?, args, false).await,
            Self::Allow { cvm, rule, duration } => {
                let rule = rule.into_rule().into_allow()?;
                let mut session = session.await?;
                let (act, what) =
                    session.allowance(session.dev_cvm(Some(&cvm))?.id, rule, duration)?;
                session.change(act, what).await
            }
        }
    }
}

async fn show(session: &Session<'_>, all: bool) -> Result<()> {
    let team = session.team();
    let mut cvms: Vec<&Cvm> = if all {
        team.cvms.values().collect()
    } else {
        team.live_cvms().filter(|cvm| !cvm.is_over(umbra_store::now())).collect()
    };
    cvms.sort_by_key(|cvm| {
        (std::cmp::Reverse(cvm.role), team.name_of(&cvm.owner), cvm.name.clone())
    });
    let states = join_all(cvms.iter().map(|cvm| state(session, cvm))).await;
    let entries = cvms.into_iter().zip(states).map(|(cvm, state)| {
        let running = session.device.local_home(cvm).and_then(|home| Local::at(home).running());
        let owner = team.name_of(&cvm.owner);
        let profiles = profiles(&team, cvm);
        let host = team.host_of(cvm).map(|host| &host.name);
        let value = json!({
            "name": cvm.name,
            "role": cvm.role,
            "owner": owner,
            "provider": cvm.provider,
            "host": host,
            "state": state,
            "profiles": profiles,
            "peer_id": cvm.node().and_then(|node| umbra_mesh::peer_id(&node.key)).map(|peer| peer.to_string()),
            "addresses": session.device.addresses(cvm).iter().map(ToString::to_string).collect::<Vec<_>>(),
            "pid": running.map(|running| running.pid),
            "id": cvm.id,
            "image": cvm.image,
        });
        (value, [session.cvm_name(cvm), cvm.role.to_string(), owner, host.unwrap_or(&cvm.provider).to_string(), state.into(), list(profiles)])
    });
    let headings = ["NAME", "ROLE", "OWNER", "PROVIDER", "STATE", "PROFILES"];
    session.context.list(
        headings,
        entries,
        "There are no CVMs. Start one with `umbra cvm launch`.",
    );
    Ok(())
}

fn profiles<'a>(team: &'a Team, cvm: &Cvm) -> BTreeSet<&'a Name> {
    cvm.profiles.keys().filter_map(|id| Some(&team.profiles.get(id)?.name)).collect()
}

async fn state(session: &Session<'_>, cvm: &Cvm) -> &'static str {
    let local = session.device.local_home(cvm).map(Local::at);
    let is_up = local.as_ref().map(|local| local.running().is_some());
    let is_linked = session
        .link
        .as_ref()
        .and_then(|link| link.peer().node())
        .is_some_and(|(id, _)| id == cvm.id);
    if cvm.power == Power::Terminated || cvm.is_over(umbra_store::now()) {
        "terminated"
    } else if !cvm.should_run()
        || cvm.has_expired(umbra_store::now())
        || (is_up == Some(false) && !local.is_some_and(|local| local.has_crashed()))
    {
        "stopped"
    } else if cvm.node().is_none() {
        "pending"
    } else if session.context.offline {
        if is_up == Some(true) { "running" } else { "unreachable" }
    } else if is_linked || session.device.connect(cvm, PROMPTLY).await.is_ok() {
        "running"
    } else if session.device.is_locked(cvm).await {
        "locked"
    } else {
        "unreachable"
    }
}

async fn attach(
    mut session: Session<'_>,
    Profiles { cvm, profiles: names }: Profiles,
    attached: bool,
) -> Result<()> {
    let cvm = session.dev_cvm(Some(&cvm))?;
    let what = match attached {
        true => format!("attach {} to {}", list(&names), cvm.name),
        false => format!("detach {} from {}", list(&names), cvm.name),
    };
    let act = |team: &Team| {
        let (now, owner) =
            team.cvms.get(&cvm.id).zip(team.members.get(&cvm.owner)).context("the CVM is gone")?;
        let mut profiles = match attached {
            true => attachable(team, owner, &names, &now.profiles.keys().copied().collect())?,
            false => names
                .iter()
                .map(|name| Ok(lookup::profile(team, name)?.id))
                .collect::<Result<_>>()?,
        };
        profiles.retain(|id| now.profiles.get(id) != attached.then_some(&true));
        Ok((!profiles.is_empty()).then(|| Attach { cvm: cvm.id, profiles, attached }.into()))
    };
    session.change_with(act, what).await
}

async fn start(mut session: Session<'_>, name: &str, addresses: Vec<Multiaddr>) -> Result<()> {
    let cvm = session.cvm_with_disk(name)?;
    let power = Power::Running;
    session.check_restorable(&cvm).await?;
    session.check_startable(&cvm)?;
    session.prepare_revival(&cvm)?;
    let record = session
        .sign(|_| Ok((cvm.power != power).then(|| SetPower { cvm: cvm.id, power }.into())))?;
    let is_started = session.start_at(&cvm.id, addresses).await?;
    let change = session.send(record).await?;
    if !is_started && change.state != State::Proposed && Fleet::of(&cvm).is_some() {
        output::warn(format_args!(
            "this device does not have its machine at {}; run this on one that does",
            cvm.provider
        ));
    }
    session.report(change, format_args!("start {name}"))
}

async fn stop(mut session: Session<'_>, name: &str) -> Result<()> {
    let cvm = session.cvm(name)?;
    let power = Power::Stopped;
    let ending = session.what_ends_with(&cvm).await;
    input::confirm(session.context.yes || ending.is_empty(), &format!("stop {name}{ending}"))?;
    let record = session
        .sign(|_| Ok((cvm.power != power).then(|| SetPower { cvm: cvm.id, power }.into())))?;
    let change = session.send(record).await?;
    if change.state != State::Proposed {
        session.turn_off(&cvm, power).await?;
    }
    session.report(change, format_args!("stop {name}"))
}

async fn update(
    mut session: Session<'_>,
    name: &str,
    image: Option<Name>,
    size: SizeArgs,
) -> Result<()> {
    let cvm = session.cvm(name)?;
    let team = session.team();
    let image = image.unwrap_or(cvm.image.clone());
    let size = size.over(cvm.size);
    check_trusted(&team, &image)?;
    ensure!(size.disk >= cvm.size.disk, "a disk can only grow");
    if size.disk.is_some() && cvm.size.disk.is_none() {
        let is_guest = CvmImage::is_id(&cvm.image) || Fleet::of(&cvm).is_some();
        ensure!(!is_guest, "a guest's disk can grow only if it was launched with --disk");
        output::note("A disk only grows: if its default size is larger, it keeps that.");
    }
    let lost = held_only_by(&team, &cvm);
    if image != cvm.image && !lost.is_empty() {
        input::confirm(
            session.context.yes,
            &format!(
                "lose the secrets that only {name} holds ({}) until their setters run `umbra secret reseal`",
                list(lost)
            ),
        )?;
    }
    let sessions = session.running_sessions(&cvm).await;
    if !sessions.is_empty() {
        input::confirm(
            session.context.yes,
            &format!("restart {name}, which ends {}", session::named(&sessions)),
        )?;
    }
    let change = session.update(&cvm, image.clone(), size).await?;
    session.offer_reseal(cvm.role, &cvm.name).await?;
    session.report(change, format_args!("update {name} to image {image}"))
}

impl Session<'_> {
    /// The clause that names the sessions which would end with `cvm`, or nothing.
    pub(super) async fn what_ends_with(&self, cvm: &Cvm) -> String {
        let sessions = self.running_sessions(cvm).await;
        match sessions.is_empty() {
            true => String::new(),
            false => format!(", which ends {}", session::named(&sessions)),
        }
    }

    /// The act that gives one CVM `rule` for a time, and that in words.
    pub(super) fn allowance(
        &self,
        cvm: CvmId,
        rule: Rule,
        duration: Duration,
    ) -> Result<(AllowCvm, String)> {
        let team = self.team();
        let until = input::from_now(duration);
        let cvm = team.live_cvms().find(|it| it.id == cvm);
        let cvm =
            cvm.context("its CVM is terminated, so only a rule in a profile would be of use")?;
        let name = self.cvm_name(cvm);
        ensure!(
            !team.compose(cvm, umbra_store::now()).has_boundary(),
            "{name} has an egress boundary, so only a rule in that profile can allow anything"
        );
        let what = format!("allow {name} to reach {rule} until {}", output::clock(until));
        Ok((AllowCvm { cvm: cvm.id, rule: Box::new(rule), until }, what))
    }

    /// Moves `cvm` to an image and a size, with its disk.
    pub(super) async fn update(&mut self, cvm: &Cvm, image: Name, size: Size) -> Result<Change> {
        let team = self.team();
        let local = self.device.local_home(cvm).map(Local::at);
        if cvm.placement.is_some() && CvmImage::is_id(&image) != CvmImage::is_id(&cvm.image) {
            anyhow::bail!(
                "{} cannot take its disk between a process and a guest; launch a new CVM with that image",
                cvm.name
            );
        } else if let Some(fleet) = Fleet::of(cvm)
            && self.provider(cvm).await?.is_some()
        {
            fleet.check_launch(self.context, &team, &image).await?;
        } else if local.is_some() && cvm.role == CvmRole::Dev {
            super::launch::warn_of_limits(size);
            super::image::prepare_sandbox(self.context, &team.sandbox)?;
        }
        let is_other = image != cvm.image;
        let record = self.sign(|_| Ok(Some(Update { cvm: cvm.id, image, size }.into())))?;
        if self.team().cvms.get(&cvm.id).map(|it| it.revision) == record {
            // The node that is about to end may be the one that this device is linked to.
            if self.link.as_ref().is_some_and(|it| it.leads_to(cvm)) {
                self.link = None;
            }
            if let Some(local) = local {
                local.stop().await?;
                self.reconnect().await;
            }
            if !self.start(&cvm.id).await? && is_other && cvm.should_run() {
                output::note("Its node is refused until it has been started with the new image.");
            }
            if self.link.is_none() && !self.context.offline {
                self.reconnect().await;
            }
        }
        self.send(record).await
    }

    /// Ends a CVM for good, and deletes its machine.
    pub(super) async fn terminate(&mut self, cvm: &Cvm) -> Result<()> {
        self.power_off(cvm, Power::Terminated).await?;
        super::retained::forget(&self.device, cvm)
    }

    /// Signs that a CVM is stopped or terminated, and has its machine follow.
    pub(super) async fn power_off(&mut self, cvm: &Cvm, power: Power) -> Result<()> {
        let record = self.sign(|_| Ok(Some(SetPower { cvm: cvm.id, power }.into())))?;
        let sent = self.send(record).await;
        self.turn_off(cvm, power).await.and(sent.map(drop))
    }
}

async fn share(mut session: Session<'_>, Guest { cvm, member }: Guest, shared: bool) -> Result<()> {
    let cvm = session.dev_cvm(Some(&cvm))?;
    let team = session.team();
    let what =
        format!("{} {member} enter {}", if shared { "let" } else { "no longer let" }, cvm.name);
    session
        .change(Share { cvm: cvm.id, member: lookup::member(&team, &member)?.id, shared }, what)
        .await
}
