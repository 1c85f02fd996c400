//! Signing for a new CVM.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use umbra_images::CvmImage;
use umbra_ledger::act::{Attestation, CvmRole, Launch, Size};
use umbra_ledger::{
    Cvm, CvmId, DiskKey, Host, Measurements, Member, ProfileId, PublicKey, Team, Time,
};
use umbra_rules::{Name, Policy};

use super::fleet::Fleet;
use crate::change::{Change, State};
use crate::context::{Context, Session};
use crate::defaults::Defaults;
use crate::input::{self, fixed_name};
use crate::{exit, lookup, output};

/// Launch a CVM, and return once it is attested and usable
#[derive(Debug, clap::Args)]
pub(crate) struct LaunchArgs {
    /// Its name [default: the role, numbered if that is taken]
    name: Option<Name>,
    /// dev or gateway
    #[arg(long, default_value = "dev")]
    role: CvmRole,
    /// Attach this profile from the start
    #[arg(long = "profile", value_name = "PROFILE")]
    profiles: Vec<Name>,
    /// What starts it [default: the team's default host, or else local]
    #[arg(long, ignore_case = true)]
    provider: Option<Provider>,
    /// Run it on this host
    #[arg(long, value_name = "HOST", conflicts_with = "provider")]
    on: Option<Name>,
    /// The image that it must run [default: that of the team's gateways, or else the newest]
    #[arg(long, value_name = "ID")]
    image: Option<Name>,
    /// Terminate it after this long
    #[arg(long, value_name = "DURATION", value_parser = input::duration)]
    ttl: Option<Duration>,
    #[command(flatten)]
    size: SizeArgs,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub(crate) struct SizeArgs {
    /// How many processors its sandbox may use
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    cpus: Option<u32>,
    /// How much memory its sandbox may use, or a gateway itself, such as 4G
    #[arg(long, value_name = "SIZE", value_parser = input::size)]
    memory: Option<u64>,
    /// How much disk its sandbox may use, such as 50G [default: up to half of what is free; in a guest, 40G]
    #[arg(long, value_name = "SIZE", value_parser = input::size)]
    disk: Option<u64>,
}

impl SizeArgs {
    /// `old`, with what was given in place of its own.
    pub(super) fn over(self, old: Size) -> Size {
        Size {
            cpus: self.cpus.or(old.cpus),
            memory: self.memory.or(old.memory),
            disk: self.disk.or(old.disk),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Provider {
    /// A process on this machine
    Local,
    /// A guest on this machine
    Qemu,
    /// A dstack server
    Dstack,
    /// Google Cloud
    Gcp,
    /// You: this prints the ticket for `umbra node run`
    Manual,
}

/// Where a new CVM is to run.
pub(super) enum Where {
    Local,
    Host(Host),
    Fleet(Fleet),
}

impl Where {
    /// The host `on`, or the team's default one, or else this machine.
    pub(super) fn default_or(team: &Team, on: Option<&Name>) -> Result<Self> {
        let named = on.map(|name| lookup::host(team, name)).transpose()?;
        Ok(named
            .or_else(|| team.hosts.get(&team.default_host?))
            .cloned()
            .map_or(Self::Local, Self::Host))
    }

    /// Where `cvm` runs, if this device can launch another there.
    pub(super) async fn of(session: &Session<'_>, cvm: &Cvm) -> Result<Option<Self>> {
        let place = session
            .team()
            .host_of(cvm)
            .cloned()
            .map(Self::Host)
            .or(Fleet::of(cvm).map(Self::Fleet));
        Ok(session.provider(cvm).await?.map(|_| place.unwrap_or(Self::Local)))
    }
}

/// A CVM that is yet to be signed for.
pub(super) struct Plan {
    name: Name,
    role: CvmRole,
    pub(super) image: Option<Name>,
    pub(super) size: Size,
    pub(super) profiles: Vec<Name>,
    pub(super) expires: Option<Time>,
}

impl Plan {
    pub(super) fn new(name: Name, role: CvmRole) -> Self {
        Self { name, role, image: None, size: Size::default(), profiles: Vec::new(), expires: None }
    }

    /// The record, if the team has room for it.
    fn act(
        &self,
        team: &Team,
        me: &Member,
        provider: &'static str,
        ticket: PublicKey,
    ) -> Result<Launch> {
        let Self { name, role, image, size, profiles, expires } = self;
        let image = &image.clone().map_or_else(|| default_image(team, provider), Ok)?;
        if is_taken(team, me, name) {
            bail!("there is a CVM called {name} already; give the new one another name");
        } else if *role == CvmRole::Gateway && !profiles.is_empty() {
            bail!("a gateway has no sandbox, and so takes no profile");
        } else if *role == CvmRole::Dev {
            check_quota(team, me)?;
        }
        check_trusted(team, image)?;
        let profiles = attachable(team, me, profiles, &BTreeSet::new())?;
        let name = name.clone();
        let image = image.clone();
        let provider = fixed_name(provider);
        Ok(Launch {
            name,
            role: *role,
            image,
            provider,
            size: *size,
            profiles,
            ticket,
            expires: *expires,
            placement: None,
            kept: Vec::new(),
        })
    }

    /// The record of one that may have a disk to unlock, under `key`.
    fn act_with(
        &self,
        team: &Team,
        me: &Member,
        provider: &'static str,
        key: &DiskKey,
    ) -> Result<Launch> {
        let kept = team
            .key_holders(self.role, me.id)
            .filter_map(|holder| key.seal_for(&team.id, holder).ok());
        Ok(Launch {
            kept: kept.collect(),
            ..self.act(team, me, provider, key.boot_key().public())?
        })
    }
}

/// Of the trusted images that `provider` can run, the newest that a gateway runs, or else the newest.
/// Where either kind would do, an emulated team gets a label.
fn default_image(team: &Team, provider: &str) -> Result<Name> {
    let trusted = team
        .images
        .iter()
        .filter_map(|(id, image)| Some((id, image.measurements.as_ref()?, image.time)));
    let best = trusted.max_by_key(|(id, measurements, time)| {
        let fits = match provider {
            "qemu" | "gcp" => CvmImage::is_id(id),
            "dstack" => matches!(measurements, Measurements::Dstack { .. }),
            _ => team.attestation == Attestation::Emulated && !CvmImage::is_id(id),
        };
        (fits, team.gateways().any(|gateway| gateway.image == **id), *time)
    });
    let why = "the team trusts no image; an admin makes one with `umbra image build cvm` and `umbra image trust`";
    best.map(|(id, ..)| id.clone()).ok_or_else(|| exit::with(exit::REFUSED, why))
}

/// Checks that `me` has room for one more dev CVM.
pub(super) fn check_quota(team: &Team, me: &Member) -> Result<()> {
    let used = team.live_cvms().filter(|cvm| cvm.takes_quota() && cvm.owner == me.id).count();
    let why = format!(
        "your quota of {} dev CVMs is used up; terminate one, or ask for `umbra quota set`",
        me.quota
    );
    if used < me.quota as usize { Ok(()) } else { Err(exit::with(exit::REFUSED, why)) }
}

pub(super) fn check_trusted(team: &Team, image: &Name) -> Result<()> {
    let why = format!(
        "the team does not trust the image {image}; `umbra image list` shows those that it does, and an admin adds one with `umbra image trust`"
    );
    team.trusted(image).map(drop).ok_or_else(|| exit::with(exit::REFUSED, why))
}

pub(super) fn warn_of_limits(size: Size) {
    for flag in umbra_sandbox::unenforced_limits(size) {
        output::warn(format_args!(
            "{flag} is not enforced here: it needs root, or a cgroup that systemd delegates to this user"
        ));
    }
}

fn is_taken(team: &Team, me: &Member, name: &Name) -> bool {
    team.live_cvms()
        .any(|cvm| cvm.name == *name && (cvm.role == CvmRole::Gateway || cvm.owner == me.id))
}

/// The profiles called `names`, if `owner` may attach them beside those that are attached.
pub(super) fn attachable(
    team: &Team,
    owner: &Member,
    names: &[Name],
    attached: &BTreeSet<ProfileId>,
) -> Result<BTreeSet<ProfileId>> {
    let mut ids = BTreeSet::new();
    for name in names {
        let profile = lookup::profile(team, name)?;
        if !profile.is_open_to(owner) {
            let who = &owner.name;
            let why = format!(
                "{who} may not attach profile {name}; an admin can allow it with `umbra profile members add {name} {who}`"
            );
            return Err(exit::with(exit::REFUSED, why));
        }
        ids.insert(profile.id);
    }
    let clashes = |with: &BTreeSet<ProfileId>| {
        Policy::compose(
            &team.layers(|it| (with.contains(&it.id) || attached.contains(&it.id)).then_some(true)),
        )
        .clashes()
    };
    let before = clashes(&BTreeSet::new());
    match clashes(&ids).into_iter().find(|clash| !before.contains(clash)) {
        Some(clash) => bail!("{clash}, so they cannot be attached together"),
        None => Ok(ids),
    }
}

impl LaunchArgs {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut session = context.session().await?;
        let team = session.team();
        let me = session.device.member()?;
        let role = self.role;
        let numbered = (1..).filter_map(|n| {
            if n == 1 { role.to_string() } else { format!("{role}-{n}") }.parse().ok()
        });
        let name = self
            .name
            .or_else(|| numbered.into_iter().find(|name| !is_taken(&team, &me, name)))
            .context("no name is free")?;
        let plan = Plan {
            image: self.image,
            size: self.size.over(Size::default()),
            profiles: match role {
                CvmRole::Dev => Defaults::profiles_unless(&session.device, self.profiles)?,
                CvmRole::Gateway => self.profiles,
            },
            expires: self.ttl.map(input::from_now),
            ..Plan::new(name.clone(), role)
        };
        let what = format!("launch {role} CVM {name}");
        let place = match self.provider {
            None => Where::default_or(&team, self.on.as_ref())?,
            Some(Provider::Local) => Where::Local,
            Some(Provider::Qemu) => Where::Fleet(Fleet::Qemu),
            Some(Provider::Dstack) => Where::Fleet(Fleet::Dstack),
            Some(Provider::Gcp) => Where::Fleet(Fleet::Gcp),
            Some(Provider::Manual) => return session.launch_by_hand(plan, what).await,
        };
        let change = session.launch(plan, place).await?;
        session.offer_reseal(role, &name).await?;
        session.report(change, what)
    }
}

impl Session<'_> {
    async fn launch_by_hand(&mut self, plan: Plan, what: String) -> Result<()> {
        let me = self.device.member()?;
        let key = DiskKey::generate();
        let launch = plan.act_with(&self.team(), &me, "manual", &key)?;
        let record =
            self.sign(|team| Ok(Some(plan.act_with(team, &me, "manual", &key)?.into())))?;
        let change = self.send(record).await?;
        let id = record.context("the launch was not signed")?;
        let ticket =
            self.device.boot_ticket(CvmId::of(id), launch.role, launch.image, key.boot_key());
        self.report_with(change, what, "ticket", &ticket.encode())?;
        output::note("Start its node with `umbra node run --ticket-file FILE`.");
        Ok(())
    }

    /// The record comes before the machine, so that no machine is ever without one.
    pub(super) async fn launch(&mut self, plan: Plan, place: Where) -> Result<Change> {
        let team = self.team();
        let me = self.device.member()?;
        let key = DiskKey::generate();
        let (provider, placement) = match place {
            Where::Local => return self.launch_local(plan).await,
            Where::Host(host) => ("host", Some(host.place(&team.id, &key.boot_key())?)),
            Where::Fleet(fleet) => {
                let image = plan.act_with(&team, &me, fleet.name(), &key)?.image;
                fleet.check_launch(self.context, &team, &image).await?;
                (fleet.name(), None)
            }
        };
        let record = self.sign(|team| {
            Ok(Some(Launch { placement, ..plan.act_with(team, &me, provider, &key)? }.into()))
        })?;
        self.start_signed(CvmId::of(record.context("the launch was not signed")?), &plan.name).await
    }

    /// A proposal that passes while it is waited for is started then.
    async fn start_signed(&mut self, record: CvmId, name: &Name) -> Result<Change> {
        if self.start(&record).await? {
            return self.send(Some(record.record())).await;
        }
        let change = self.send(Some(record.record())).await?;
        if change.state == State::Proposed {
            output::note(format_args!(
                "Once it is approved, start it with `umbra cvm start {name}`."
            ));
        }
        self.start(&record).await.map(|_| change)
    }

    async fn launch_local(&mut self, plan: Plan) -> Result<Change> {
        let team = self.team();
        let me = self.device.member()?;
        if team.attestation == Attestation::Tdx {
            bail!(
                "a local CVM has only emulated quotes, which this TDX team never accepts; give --provider or --on"
            );
        }
        plan.act(&team, &me, "local", self.device.public_key())?;
        if plan.role == CvmRole::Dev {
            warn_of_limits(plan.size);
            super::image::prepare_sandbox(self.context, &team.sandbox)?;
        }
        let (home, ticket) = self.device.prepare_local()?;
        let signed = self.sign(|team| Ok(Some(plan.act(team, &me, "local", ticket)?.into())));
        let record = signed
            .inspect_err(|_| drop(umbra_store::files::remove(&home)))?
            .context("the launch was not signed")?;
        self.start_signed(CvmId::of(record), &plan.name).await
    }
}
