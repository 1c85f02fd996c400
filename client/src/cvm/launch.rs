//! Launching a CVM: check that it can run, sign its record, and boot it.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::timeout;
use umbra_ledger::act::{Attend, Attestation, CvmRole, Launch, Size};
use umbra_ledger::{Cvm, CvmId, DiskKey, Member, ProfileId, PublicKey, Team, Ticket, Time};
use umbra_rules::{Name, Policy};
use umbra_store::files;

use super::{Location, boot};
use crate::{Change, Client, Error, Event, Result, State, image, lookup};

/// How much longer a run on a host waits for a node, after none has answered in the usual time.
const SLOW_NODE: Duration = Duration::from_secs(10);

/// What to launch.
#[derive(Debug, Clone)]
pub struct Spec {
    /// The CVM's name.
    pub name: Name,
    /// Whether it is a dev CVM or a gateway.
    pub role: CvmRole,
    /// Where it is to run.
    pub location: Location,
    /// Its image. The default is the image of the team's gateways, or else the newest.
    pub image: Option<Name>,
    /// The resources that it may use.
    pub size: Size,
    /// The profiles to attach.
    pub profiles: Vec<Name>,
    /// When it is to end by itself.
    pub expires: Option<Time>,
    /// Whether it is to stop by itself once no device has been connected for two minutes.
    pub is_attended: bool,
}

/// The outcome of a launch.
pub struct Launched {
    /// What became of the record.
    pub change: Change,
    /// At [`Location::Manual`], the ticket with which to start the node.
    pub ticket: Option<Ticket>,
}

/// Launches a CVM, and returns once it is attested and usable, unless the launch is only a proposal.
/// The record is signed before the machine is made, so that no machine is ever without one.
pub async fn launch(client: &Client, spec: Spec) -> Result<Launched> {
    let is_hosted_run = matches!(spec.location, Location::Host(_)) && spec.expires.is_some();
    if is_hosted_run && client.link().is_none() && !client.config().offline {
        // The host would take the record, but only a node can say whether the quota has room.
        let connected = timeout(SLOW_NODE, client.device.connect_any(SLOW_NODE)).await;
        client.set_link(connected.ok().and_then(Result::ok).map(|it| it.link));
    }
    let team = client.team();
    let me = client.member()?;
    if spec.location == Location::Local && team.attestation == Attestation::Tdx {
        return Err(Error::LocalInTdxTeam);
    }
    let disk_key = DiskKey::generate();
    let boot_key = disk_key.boot_key();
    let image = spec.act(&team, &me, boot_key.public())?.image;
    spec.location.check_can_boot(client.config(), &team, &image).await?;

    let record = match &spec.location {
        Location::Local => sign_local(client, &spec, &me)?,
        _ => sign_with_disk_key(client, &spec, &me, &disk_key)?,
    };
    let id = record.ok_or(Error::Emptied(team.id))?;
    if spec.is_attended {
        client.sign(Attend { cvm: id })?;
    }
    if spec.location == Location::Manual {
        let change = client.send(Some(id.record())).await?;
        let ticket = client.device.boot_ticket(id, spec.role, image, boot_key);
        return Ok(Launched { change, ticket: Some(ticket) });
    }

    let is_booted = boot(client, id, &[]).await?;
    let change = client.send(Some(id.record())).await?;
    if change.state == State::Proposed {
        client.report(Event::LaunchProposed(&spec.name));
    } else if !is_booted {
        // It was a proposal, and has been approved while `send` waited.
        boot(client, id, &[]).await?;
    }
    Ok(Launched { change, ticket: None })
}

/// A local CVM has no encrypted disk. Its boot key is a file in its home.
fn sign_local(client: &Client, spec: &Spec, me: &Member) -> Result<Option<CvmId>> {
    if spec.role == CvmRole::Dev {
        prepare_local_sandbox(client, spec.size)?;
    }
    let (home, ticket) = client.device.create_local_home()?;
    let signed = client.sign_with(|team| spec.act(team, me, ticket).map(|it| Some(it.into())));
    Ok(signed.inspect_err(|_| drop(files::remove(&home)))?.map(CvmId::of))
}

/// Any other CVM's record carries its disk key, sealed to each key holder, and on a host also its
/// boot key, sealed to that host.
fn sign_with_disk_key(
    client: &Client,
    spec: &Spec,
    me: &Member,
    key: &DiskKey,
) -> Result<Option<CvmId>> {
    let signed = client.sign_with(|team| {
        let mut launch = spec.act(team, me, key.boot_key().public())?;
        let holders = team.key_holders(spec.role, me.id);
        launch.disk_keys =
            holders.filter_map(|holder| key.seal_for(&team.id, holder).ok()).collect();
        if let Location::Host(host) = &spec.location {
            launch.placement = Some(host.place(&team.id, &key.boot_key())?);
        }
        Ok::<_, Error>(Some(launch.into()))
    });
    Ok(signed?.map(CvmId::of))
}

pub(super) fn prepare_local_sandbox(client: &Client, size: Size) -> Result<()> {
    for limit in umbra_sandbox::unenforced_limits(size) {
        client.report(Event::LimitUnenforced(limit));
    }
    image::prepare_sandbox(client.config(), &client.team().sandbox)
}

impl Spec {
    /// A CVM with the default image and size, no profiles, and no end.
    pub fn new(name: Name, role: CvmRole, location: Location) -> Self {
        Self {
            name,
            role,
            location,
            image: None,
            size: Size::default(),
            profiles: Vec::new(),
            expires: None,
            is_attended: false,
        }
    }

    /// The act that launches the CVM, if `me` may launch it.
    fn act(&self, team: &Team, me: &Member, ticket: PublicKey) -> Result<Launch> {
        let image = self.image.clone().map_or_else(|| default_image(team, &self.location), Ok)?;
        if is_taken(team, me, &self.name) {
            return Err(Error::Exists("CVM", self.name.clone()));
        } else if self.role == CvmRole::Dev {
            check_quota(team, me)?;
        } else if !self.profiles.is_empty() {
            return Err(Error::GatewayWithProfile);
        }
        team.trusted(&image).ok_or_else(|| Error::UntrustedImage(image.clone()))?;
        Ok(Launch {
            name: self.name.clone(),
            role: self.role,
            image,
            provider: self.location.provider_name().parse()?,
            size: self.size,
            profiles: attachable(team, me, &self.profiles, &BTreeSet::new())?,
            ticket,
            expires: self.expires,
            placement: None,
            disk_keys: Vec::new(),
        })
    }
}

/// Picks a trusted image. It prefers, in this order: one that suits the location, one that a gateway
/// runs, and the newest. Where a process or a guest would do, an emulated team gets a process.
pub fn default_image(team: &Team, location: &Location) -> Result<Name> {
    let is_in_use = |id: &Name| team.gateways().any(|gateway| gateway.image == *id);
    let trusted = team.images.iter().filter(|(_, image)| image.measurements.is_some());
    let best =
        trusted.max_by_key(|(id, image)| (location.suits(team, id), is_in_use(id), image.time));
    best.map(|(id, _)| id.clone()).ok_or(Error::NoTrustedImage)
}

/// Checks that `member` has room for one more dev CVM.
pub(super) fn check_quota(team: &Team, member: &Member) -> Result<()> {
    let used =
        team.live_cvms().filter(|cvm| cvm.counts_toward_quota() && cvm.owner == member.id).count();
    if used < member.quota as usize { Ok(()) } else { Err(Error::Quota(member.quota)) }
}

fn is_taken(team: &Team, me: &Member, name: &Name) -> bool {
    team.live_cvms()
        .any(|cvm| cvm.name == *name && (cvm.role == CvmRole::Gateway || cvm.owner == me.id))
}

/// The first of `dev`, `dev-2`, `dev-3` and so on that is free, or likewise for `gateway`.
pub fn free_name(client: &Client, role: CvmRole) -> Result<Name> {
    let me = client.member()?;
    let mut name = role.to_string().parse()?;
    let mut number = 1;
    while is_taken(&client.team(), &me, &name) {
        number += 1;
        name = format!("{role}-{number}").parse()?;
    }
    Ok(name)
}

/// The names of the profiles that are attached to `cvm`, and that its owner may attach to another.
pub fn profiles_of(team: &Team, cvm: &Cvm) -> Vec<Name> {
    let attached = cvm.profiles.iter().filter(|(_, is_attached)| **is_attached);
    let profiles = attached.filter_map(|(id, _)| team.profiles.get(id));
    let owner = team.members.get(&cvm.owner);
    profiles
        .filter(|it| owner.is_some_and(|owner| it.is_open_to(owner)))
        .map(|it| it.name.clone())
        .collect()
}

/// The ids of the profiles called `names`, if `owner` may attach them beside those in `attached`.
pub fn attachable(
    team: &Team,
    owner: &Member,
    names: &[Name],
    attached: &BTreeSet<ProfileId>,
) -> Result<BTreeSet<ProfileId>> {
    let mut ids = BTreeSet::new();
    for name in names {
        let profile = lookup::profile(team, name)?;
        if !profile.is_open_to(owner) {
            return Err(Error::ProfileNotOpen {
                member: owner.name.clone(),
                profile: name.clone(),
            });
        }
        ids.insert(profile.id);
    }
    let profile_conflicts = |ids: &BTreeSet<ProfileId>| {
        Policy::compose(&team.layers(|it| ids.contains(&it.id).then_some(true))).profile_conflicts()
    };
    let before = profile_conflicts(attached);
    match profile_conflicts(&(attached | &ids)).into_iter().find(|clash| !before.contains(clash)) {
        Some(clash) => Err(Error::Clash(clash.to_string())),
        None => Ok(ids),
    }
}
