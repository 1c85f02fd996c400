//! `down`: stopping this home's CVMs, or deleting its teams.

use std::path::PathBuf;

use anyhow::Result;
use futures::future::join_all;
use serde_json::json;
use umbra_device::Device;
use umbra_fleet::{Local, MachineName, Provider, Qemu, QemuSettings};
use umbra_ledger::{Cvm, TeamId};
use umbra_store::NodeFolder;

use super::fleet::Fleet;
use super::session;
use crate::context::{Context, Session};
use crate::input;
use crate::output::{self, counted, list};

/// Stop this home's local CVMs, and keep their data. With --team, only that team's
#[derive(Debug, clap::Args)]
pub(crate) struct Down {
    /// Also delete this device's key, its teams and its sandboxes' disks. With --team, only that team
    #[arg(long)]
    purge: bool,
}

/// What `down` acts on: one team, or the whole home.
struct Scope {
    /// The team of `--team`.
    only: Option<TeamId>,
    ids: Vec<TeamId>,
    /// Those of `ids` that still open.
    teams: Vec<Device>,
    guests: Vec<PathBuf>,
    processes: Vec<PathBuf>,
}

impl Scope {
    fn of(context: &Context) -> Result<Self> {
        let home = &context.home;
        let named = context.team.as_deref().map(|name| home.team(Some(name))).transpose()?;
        let only = named.as_ref().map(|device| device.team().id);
        let ids = only.map_or_else(|| home.team_ids(), |id| vec![id]);
        let teams = named.map_or_else(|| home.teams().unwrap_or_default(), |device| vec![device]);
        let is_in_scope =
            |path: &PathBuf| only.is_none_or(|id| path.starts_with(home.team_folder(&id)));
        let homes = home.local_cvms().into_iter().filter(is_in_scope);
        let (guests, mut processes): (Vec<_>, Vec<_>) = homes.partition(|it| Qemu::is_in(it));
        if only.is_none() && NodeFolder::in_home(home.path()).is_a_nodes() {
            processes.push(home.path().to_owned());
        }
        Ok(Self { only, ids, teams, guests, processes })
    }

    /// Whether `cvm` is on this machine. A QEMU guest may be on another member's.
    fn has(&self, device: &Device, cvm: &Cvm) -> bool {
        let machine = MachineName::of(&device.team().id, &cvm.id).to_string();
        device.local_home(cvm).is_some() || self.guests.iter().any(|home| home.ends_with(&machine))
    }

    /// The sessions that would end, each with its CVM where this device knows that.
    async fn sessions(&self, context: &Context) -> Vec<String> {
        let mut named = Vec::new();
        let mut unknown = self.processes.clone();
        for device in &self.teams {
            let session = Session { context, device: device.clone(), link: None };
            for cvm in device.team().live_cvms().filter(|cvm| self.has(device, cvm)) {
                unknown.retain(|home| Some(home) != device.local_home(cvm).as_ref());
                let names = session.running_sessions(cvm).await;
                named.extend(
                    names.iter().map(|name| format!("{name} in {}", session.cvm_name(cvm))),
                );
            }
        }
        // Such as those of a host, which has no device's view of its team.
        named.extend(unknown.into_iter().flat_map(|home| Local::at(home).sessions()));
        named
    }

    /// What `--purge` would delete, for the question. It warns of what would be left stranded.
    fn losses(&self, context: &Context) -> String {
        let mut losses = Vec::new();
        for device in &self.teams {
            let team = device.team();
            super::member::warn_of_last_keeper(&team, &device.public_key());
            for cvm in
                team.live_cvms().filter(|cvm| Fleet::of(cvm).is_some_and(|it| it != Fleet::Qemu))
            {
                output::warn(format_args!(
                    "{} stays at {}, and goes on billing",
                    team.full_name(cvm),
                    cvm.provider
                ));
            }
            let disks =
                list(team.live_cvms().filter(|cvm| self.has(device, cvm)).map(|cvm| &cvm.name));
            let disks =
                if disks.is_empty() { disks } else { format!(" (with the disks of {disks})") };
            losses.push(format!("the team {}{disks}", team.name));
        }
        let unnamed = self.ids.iter().filter(|id| self.teams.iter().all(|it| it.team().id != **id));
        losses.extend(unnamed.map(|id| format!("the team {}", id.short())));
        if self.only.is_none() {
            losses.extend(
                context.home.transfers().exists().then(|| "what `umbra undo` keeps".into()),
            );
            losses.push("this device's key".into());
        }
        format!("delete from {}: {}", context.home.path().display(), list(losses))
    }
}

impl Down {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let home = &context.home;
        let scope = Scope::of(context)?;
        let sessions = scope.sessions(context).await;
        let ending = (!sessions.is_empty()).then(|| format!("end {}", session::named(&sessions)));
        let consequences =
            Vec::from_iter(ending.into_iter().chain(self.purge.then(|| scope.losses(context))));
        if !consequences.is_empty() {
            input::confirm(context.yes, &consequences.join(", and "))?;
        }

        let _alone = home.path().exists().then(|| home.lock()).transpose()?;
        // Another command may have started a CVM while the question was open.
        let Scope { only, ids, guests, processes, teams, .. } = Scope::of(context)?;
        let name = teams.first().map(|device| device.team().name.to_string()).unwrap_or_default();
        let guests = Vec::from_iter(
            guests.into_iter().map(|it| QemuSettings::default().machine(it, &context.cache)),
        );
        let mut gateway_homes = Vec::new();
        for device in &teams {
            gateway_homes.extend(device.team().gateways().filter_map(|cvm| device.local_home(cvm)));
        }
        let (gateways, dev_nodes): (Vec<_>, Vec<_>) =
            processes.into_iter().partition(|home| gateway_homes.contains(home));
        let cvms = Vec::from_iter(dev_nodes.iter().chain(&gateways).cloned().map(Local::at));
        let pids: Vec<u32> = cvms.iter().filter_map(|cvm| Some(cvm.running()?.pid)).collect();
        let running = pids.len() + guests.iter().filter_map(Qemu::pid).count();
        let off = guests.iter().map(|guest| if self.purge { guest.delete() } else { guest.stop() });
        join_all(off).await.into_iter().collect::<Result<(), _>>()?;
        // The gateways go last, so that they can take the dev nodes' last audit entries.
        for group in <[_; 2]>::from(cvms.split_at(dev_nodes.len())) {
            join_all(group.iter().map(Local::stop)).await.into_iter().collect::<Result<(), _>>()?;
        }
        if self.purge {
            join_all(cvms.iter().map(Local::erase)).await.into_iter().collect::<Result<(), _>>()?;
            ids.iter().try_for_each(|id| Local::empty_trash(&home.team_folder(id)))?;
            only.map_or_else(|| home.purge(), |team| home.purge_team(&team))?;
            Local::await_reaping(&pids).await;
            output::note(format_args!("Built images stay in {}.", context.cache.display()));
        }
        let rest = match (self.purge, only) {
            (true, Some(_)) => format!("The team {name} is deleted from this device."),
            (true, None) => "The home is empty.".into(),
            (false, _) => "`umbra up` brings everything back.".into(),
        };
        let text = format!("Stopped {}. {rest}", counted(running, "local CVM"));
        context.result(json!({"stopped": running, "purged": self.purge}), text);
        Ok(())
    }
}
