//! `cvm`: listing CVMs, and changing them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::future::join_all;
use serde_json::json;
use umbra_client::cvm::{self, Status};
use umbra_client::sandbox::running_sessions;
use umbra_client::secret::held_only_by;
use umbra_client::{Client, policy};
use umbra_ledger::act::{Attach, CvmRole, Share};
use umbra_ledger::{Cvm, Team};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;

use super::launch::{LaunchArgs, SizeArgs};
use super::snapshot;
use crate::commands::attestation::attest;
use crate::commands::policy::profile::RuleArgs;
use crate::commands::policy::{request, reseal};
use crate::commands::sandbox::collect::Collect;
use crate::commands::sandbox::session;
use crate::context::Context;
use crate::output::{self, list};
use crate::{change, input, lookup};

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
    /// Start a CVM that is stopped, locked or crashed, or that an admin has terminated in the last 7 days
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
    /// Keep a copy of all of your sandbox's files, Docker's included. Its sessions go on
    Snapshot {
        #[command(flatten)]
        named: snapshot::Named,
        /// Delete that snapshot
        #[arg(long)]
        delete: bool,
    },
    /// List your sandbox's snapshots
    Snapshots(Named),
    /// Restart your sandbox with the files of a snapshot. What they replace is kept as another
    Restore(snapshot::Named),
    Collect(Collect),
    /// End a CVM, and delete its disk: at once if it is yours, and otherwise in 7 days
    Terminate(Named),
    /// Connect to a CVM, and show what its attestation proved
    Verify(Named),
    /// Let another member enter your sandbox
    Share(Guest),
    /// Stop sharing your sandbox with a member, and end every process that they started in it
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
        let client = context.connect();
        match self {
            Self::Launch(launch) => launch.run(context).await,
            Self::Collect(collect) => collect.run(context).await,
            Self::Snapshot { named, delete: false } => snapshot::take(context, named).await,
            Self::Snapshot { named, delete: true } => snapshot::delete(context, named).await,
            Self::Snapshots(Named { cvm }) => snapshot::list(context, &cvm).await,
            Self::Restore(named) => snapshot::restore(context, named).await,
            Self::Verify(Named { cvm }) => attest::verify_cvm(context, &client.await?, &cvm).await,
            Self::List { all } => show(context, &client.await?, all).await,
            Self::Attach(args) => attach(context, &client.await?, args, true).await,
            Self::Detach(args) => attach(context, &client.await?, args, false).await,
            Self::Stop(Named { cvm }) => stop(context, &client.await?, &cvm).await,
            Self::Terminate(Named { cvm }) => terminate(context, &client.await?, &cvm).await,
            Self::Share(args) => share(context, &client.await?, args, true).await,
            Self::Unshare(args) => share(context, &client.await?, args, false).await,
            Self::Update { named, image, size } => {
                update(context, &client.await?, &named.cvm, image, size).await
            }
            Self::Start { named: Named { cvm: name }, address } => {
                let client = &client.await?;
                let change = cvm::start(client, &client.cvm_with_disk(&name)?, &address).await?;
                change::report(context, client, change, format_args!("start {name}"))
            }
            Self::Allow { cvm, rule, duration } => {
                let rule = rule.into_rule().into_allow()?;
                let client = &client.await?;
                let act =
                    policy::allowance(client, client.dev_cvm(Some(&cvm))?.id, rule, duration)?;
                let what = request::describe_allowance(client, &act);
                change::submit(context, client, act, what).await
            }
        }
    }
}

async fn show(context: &Context, client: &Client, all: bool) -> Result<()> {
    if all {
        client.recall_all_cvms().await;
    }
    let team = client.team();
    let mut cvms: Vec<&Cvm> = match all {
        true => team.cvms.values().collect(),
        false => team.live_cvms().filter(|cvm| !cvm.is_deletable(client.now())).collect(),
    };
    cvms.sort_by_key(|cvm| {
        (std::cmp::Reverse(cvm.role), team.name_of(&cvm.owner), cvm.name.clone())
    });
    let statuses = join_all(cvms.iter().map(|cvm| cvm::status(client, cvm))).await;
    let entries = cvms.into_iter().zip(statuses).map(|(cvm, status)| {
        let state = match status {
            Status::Pending => "pending",
            Status::Locked => "locked",
            Status::Running => "running",
            Status::Stopped => "stopped",
            Status::Unreachable => "unreachable",
            Status::Terminated => "terminated",
        };
        let owner = team.name_of(&cvm.owner);
        let profiles = BTreeSet::from_iter(cvm.profiles.keys().filter_map(|id| Some(&team.profiles.get(id)?.name)));
        let host = team.host_of(cvm).map(|host| &host.name);
        let peer_id = cvm.node().and_then(|node| umbra_mesh::peer_id(&node.key));
        let value = json!({
            "name": cvm.name,
            "role": cvm.role,
            "owner": owner,
            "provider": cvm.provider,
            "host": host,
            "state": state,
            "profiles": profiles,
            "peer_id": peer_id.map(|peer| peer.to_string()),
            "addresses": Vec::from_iter(cvm::addresses(client, cvm).iter().map(ToString::to_string)),
            "pid": cvm::local_pid(client, cvm),
            "id": cvm.id,
            "image": cvm.image,
        });
        let provider = host.unwrap_or(&cvm.provider).to_string();
        (value, [client.cvm_name(cvm), cvm.role.to_string(), owner, provider, state.into(), list(profiles)])
    });
    let headings = ["NAME", "ROLE", "OWNER", "PROVIDER", "STATE", "PROFILES"];
    context.list(headings, entries, "There are no CVMs. Start one with `umbra cvm launch`.");
    Ok(())
}

async fn attach(context: &Context, client: &Client, args: Profiles, attached: bool) -> Result<()> {
    let cvm = client.dev_cvm(Some(&args.cvm))?;
    let names = &args.profiles;
    let what = match attached {
        true => format!("attach {} to {}", list(names), cvm.name),
        false => format!("detach {} from {}", list(names), cvm.name),
    };
    let act = |team: &Team| {
        let current = &team.cvms.get(&cvm.id).context("the CVM is gone")?.profiles;
        let owner = team.members.get(&cvm.owner).context("the CVM is gone")?;
        let mut profiles = match attached {
            true => cvm::attachable(team, owner, names, &current.keys().copied().collect())?,
            false => names
                .iter()
                .map(|name| Ok(lookup::profile(team, name)?.id))
                .collect::<Result<_>>()?,
        };
        profiles.retain(|id| current.get(id) != attached.then_some(&true));
        Ok((!profiles.is_empty()).then(|| Attach { cvm: cvm.id, profiles, attached }.into()))
    };
    change::submit_with(context, client, act, what).await
}

async fn stop(context: &Context, client: &Client, name: &str) -> Result<()> {
    let cvm = client.cvm(name)?;
    let ending = ending_sessions(client, &cvm).await;
    input::confirm(context.yes || ending.is_empty(), &format!("stop {name}{ending}"))?;
    change::report(context, client, cvm::stop(client, &cvm).await?, format_args!("stop {name}"))
}

async fn terminate(context: &Context, client: &Client, name: &str) -> Result<()> {
    let cvm = client.cvm_with_disk(name)?;
    let team = client.team();
    let me = client.member()?.id;
    let lost = held_only_by(&team, &cvm);
    let consequence = if !lost.is_empty() {
        format!("delete the secrets that only it holds ({})", list(lost))
    } else if cvm.owner == me || cvm.role == CvmRole::Gateway {
        "delete its disk".into()
    } else if cvm.termination.is_some_and(|it| it.by != me && team.threshold > 1) {
        format!("delete its disk once {} admins have", team.threshold)
    } else {
        "delete its disk in 7 days, unless its owner starts it again".into()
    };
    let ending = ending_sessions(client, &cvm).await;
    input::confirm(context.yes, &format!("terminate {name} and {consequence}{ending}"))?;

    let change = cvm::terminate(client, &cvm).await?;
    change::report(context, client, change, format_args!("terminate {name}"))?;
    if client.team().cvms.get(&cvm.id).is_some_and(|it| it.termination.is_some()) {
        let sooner = match team.threshold {
            1 => String::new(),
            count => format!(
                " It goes at once when {count} admins have run `umbra cvm terminate {}`.",
                cvm.id.short()
            ),
        };
        let owner = team.name_of(&cvm.owner);
        output::note(format_args!(
            "Its disk stays for 7 days, in which {owner} can bring it back.{sooner}"
        ));
    }
    Ok(())
}

async fn update(
    context: &Context,
    client: &Client,
    name: &str,
    image: Option<Name>,
    size: SizeArgs,
) -> Result<()> {
    let cvm = client.cvm(name)?;
    let image = image.unwrap_or(cvm.image.clone());
    let size = size.over(cvm.size);
    cvm::check_update(client, &cvm, &image, size)?;
    if size.disk.is_some() && cvm.size.disk.is_none() {
        output::note("A disk only grows: if its default size is larger, it keeps that.");
    }
    let lost = list(held_only_by(&client.team(), &cvm));
    let what = format!(
        "lose the secrets that only {name} holds ({lost}) until their setters run `umbra secret reseal`"
    );
    input::confirm(context.yes || image == cvm.image || lost.is_empty(), &what)?;
    let ending = ending_sessions(client, &cvm).await;
    input::confirm(context.yes || ending.is_empty(), &format!("restart {name}{ending}"))?;

    let change = cvm::update(client, &cvm, image.clone(), size).await?;
    reseal::offer(context, client, cvm.role, &cvm.name).await?;
    change::report(context, client, change, format_args!("update {name} to image {image}"))
}

/// The clause that names the sessions which would end with `cvm`, or an empty string.
pub(super) async fn ending_sessions(client: &Client, cvm: &Cvm) -> String {
    match &running_sessions(client, cvm).await[..] {
        [] => String::new(),
        sessions => format!(", which ends {}", session::describe(sessions)),
    }
}

async fn share(context: &Context, client: &Client, guest: Guest, shared: bool) -> Result<()> {
    let cvm = client.dev_cvm(Some(&guest.cvm))?;
    let member = lookup::member(&client.team(), &guest.member)?.id;
    let verb = if shared { "let" } else { "no longer let" };
    let what = format!("{verb} {} enter {}", guest.member, cvm.name);
    change::submit(context, client, Share { cvm: cvm.id, member, shared }, what).await
}
