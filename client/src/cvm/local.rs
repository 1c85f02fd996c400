//! Bringing all of a home's CVMs up, and taking them all down.

use std::path::PathBuf;

use futures::future::join_all;
use umbra_fleet::{Local, MachineName, Provider, Qemu, QemuSettings};
use umbra_ledger::act::{Attestation, CvmRole, Power};
use umbra_ledger::{Cvm, TeamId};
use umbra_rules::Name;
use umbra_store::{NodeFolder, files};

use super::boot::check_bootable;
use super::lifecycle::sign_power;
use super::{Location, Spec, boot, launch, retained};
use crate::team::Identity;
use crate::{Client, Config, Error, Result, image, sandbox, task, team};

/// This file in a team's folder marks the team as founded by [`open_or_found`].
const FOUNDED_BY_UP: &str = "founded-by-up";

/// Opens the home's team. If there is none, founds the emulated team `local` on this machine.
pub async fn open_or_found(config: &Config, founder: Identity) -> Result<Client> {
    match Client::open(config).await {
        Err(Error::NoTeam) => image::prepare_sandbox(config, &Default::default())?,
        opened => return opened,
    }
    let _lock = config.home.lock()?;
    match Client::open(config).await {
        Err(Error::NoTeam) => {
            let client =
                team::found_locked(config, "local".parse()?, founder, Attestation::Emulated)?;
            files::write(&client.folder().join(FOUNDED_BY_UP), b"")?;
            Ok(client)
        }
        opened => opened,
    }
}

/// Whether [`open_or_found`] founded the team.
pub fn is_embedded(client: &Client) -> bool {
    client.folder().join(FOUNDED_BY_UP).exists()
}

/// Starts the member's CVMs of these roles, and returns the names of those that this device runs. In an
/// embedded team it makes sure of one CVM of each role, and leaves other stopped CVMs stopped.
pub async fn up(client: &Client, roles: &[CvmRole]) -> Result<Vec<Name>> {
    let _lock = client.config().home.lock()?;
    client.reconnect().await;
    retained::clean_up(client).await?;
    client.config().transfers().prune()?;
    let is_embedded = is_embedded(client);
    let me = client.member()?.id;
    let mut running = Vec::new();
    for role in roles.iter().copied() {
        let team = client.team();
        let name: Name = role.to_string().parse()?;
        let cvms = || {
            team.live_cvms()
                .filter(|cvm| cvm.role == role && (cvm.owner == me || role == CvmRole::Gateway))
        };
        // A roll names a gateway's successor `NAME--IMAGE`.
        let is_default = |cvm: &Cvm| cvm.name.as_str().split("--").next() == Some(name.as_str());
        if is_embedded && !cvms().any(is_default) {
            launch(client, Spec::new(name.clone(), role, Location::Local)).await?;
            running.push(name.clone());
        }
        for cvm in cvms().filter(|cvm| cvm.owner == me && cvm.retained.is_none()) {
            if cvm.power == Power::Stopped
                && (is_default(cvm) || !is_embedded)
                && !task::owns(client, cvm)
            {
                check_bootable(client, cvm)?;
                client.send(sign_power(client, cvm, Power::Running)?).await?;
            }
            if boot(client, cvm.id, &[]).await? {
                running.push(cvm.name.clone());
            }
        }
    }
    Ok(running)
}

/// The CVMs that run on this machine: those of [`Config::team`] if that is set, or else the whole home's.
pub struct LocalCvms {
    /// The one team that is meant, if the whole home is not.
    pub only: Option<TeamId>,
    /// The teams that are meant.
    pub team_ids: Vec<TeamId>,
    /// Those of the teams that can still be opened.
    pub teams: Vec<Client>,
    /// The homes of the QEMU guests.
    guests: Vec<PathBuf>,
    /// The homes of the CVMs that are processes.
    processes: Vec<PathBuf>,
}

impl LocalCvms {
    /// Finds them.
    pub fn find(config: &Config) -> Result<Self> {
        let home = &config.home;
        let named =
            config.team.as_deref().map(|name| Client::named(config, Some(name))).transpose()?;
        let only = named.as_ref().map(|client| client.team().id);
        let team_ids = only.map_or_else(|| home.team_ids(), |id| vec![id]);
        let teams = named.map_or_else(|| Client::all(config).unwrap_or_default(), |it| vec![it]);
        let is_meant =
            |path: &PathBuf| only.is_none_or(|id| path.starts_with(home.team_folder(&id)));
        let homes = home.local_cvms().into_iter().filter(is_meant);
        let (guests, mut processes): (Vec<_>, Vec<_>) = homes.partition(|it| Qemu::is_in(it));
        if only.is_none() && NodeFolder::in_home(home.path()).is_initialized() {
            processes.push(home.path().to_owned());
        }
        Ok(Self { only, team_ids, teams, guests, processes })
    }

    /// Whether `cvm` is among them. The ledger does not say on whose machine a QEMU guest is.
    pub fn contains(&self, client: &Client, cvm: &Cvm) -> bool {
        let machine = MachineName::of(&client.team().id, &cvm.id).to_string();
        client.device.local_home(cvm).is_some()
            || self.guests.iter().any(|home| home.ends_with(&machine))
    }

    /// The running sessions, as `SESSION in CVM`. On a host, which knows no CVM's name, just `SESSION`.
    pub async fn sessions(&self) -> Vec<String> {
        let mut sessions = Vec::new();
        let mut nameless = self.processes.clone();
        for client in &self.teams {
            for cvm in client.team().live_cvms().filter(|cvm| self.contains(client, cvm)) {
                nameless.retain(|home| Some(home) != client.device.local_home(cvm).as_ref());
                let names = sandbox::running_sessions(client, cvm).await;
                sessions
                    .extend(names.iter().map(|name| format!("{name} in {}", client.cvm_name(cvm))));
            }
        }
        sessions.extend(nameless.into_iter().flat_map(|home| Local::at(home).sessions()));
        sessions
    }
}

/// Stops the [`LocalCvms`] without signing anything, and returns how many were running. With `purge`,
/// also deletes their disks and their teams' files, and for a whole home the device's key.
pub async fn down(config: &Config, purge: bool) -> Result<usize> {
    let home = &config.home;
    let _lock = home.path().exists().then(|| home.lock()).transpose()?;
    let LocalCvms { only, team_ids, teams, guests, processes } = LocalCvms::find(config)?;
    let guests = Vec::from_iter(
        guests.into_iter().map(|it| QemuSettings::default().machine(it, &config.cache)),
    );
    let is_gateway = |home: &PathBuf| {
        teams.iter().any(|it| {
            it.team().gateways().any(|cvm| it.device.local_home(cvm).as_ref() == Some(home))
        })
    };
    let (gateways, dev_nodes): (Vec<_>, Vec<_>) = processes.into_iter().partition(is_gateway);
    let cvms = Vec::from_iter(dev_nodes.iter().chain(&gateways).cloned().map(Local::at));
    let pids = Vec::from_iter(cvms.iter().filter_map(|cvm| Some(cvm.running()?.pid)));
    let running = pids.len() + guests.iter().filter_map(Qemu::pid).count();

    finish_all(guests.iter().map(|guest| if purge { guest.delete() } else { guest.stop() }))
        .await?;
    // The gateways stop last, so that they can receive the dev nodes' last audit entries.
    finish_all(cvms[..dev_nodes.len()].iter().map(Local::stop)).await?;
    finish_all(cvms[dev_nodes.len()..].iter().map(Local::stop)).await?;
    if purge {
        finish_all(cvms.iter().map(Local::erase)).await?;
        team_ids.iter().try_for_each(|id| Local::empty_trash(&home.team_folder(id)))?;
        only.map_or_else(|| home.purge(), |team| home.purge_team(&team))?;
        Local::await_reaping(&pids).await;
    }
    Ok(running)
}

/// Runs every future to its end, even after one has failed, and returns the first error.
async fn finish_all<E>(
    futures: impl Iterator<Item: Future<Output = Result<(), E>>>,
) -> Result<(), E> {
    join_all(futures).await.into_iter().collect()
}
