//! Signing for a new CVM.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail};
use umbra_device::Home;
use umbra_ledger::act::{Attestation, CvmRole, Launch, Size};
use umbra_ledger::{Member, ProfileId, PublicKey, SigningKey, Team, Time};
use umbra_rules::{Name, Policy};

use crate::change::{Change, State};
use crate::context::{Context, Session};
use crate::input::{self, fixed_name};
use crate::{exit, lookup, output};

/// Launch a CVM, and return once it is attested and usable
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  umbra cvm launch review --profile work\n  umbra cvm launch edge --role gateway --provider manual > ticket"
)]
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
    /// The image that it must run [default: umbra]
    #[arg(long, value_name = "ID")]
    image: Option<Name>,
    #[command(flatten)]
    size: SizeArgs,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub(crate) struct SizeArgs {
    /// How many processors its sandbox may use
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    cpus: Option<u32>,
    /// How much memory its sandbox may use, such as 4G
    #[arg(long, value_name = "SIZE", value_parser = input::size)]
    memory: Option<u64>,
    /// Give its sandbox a disk of its own, of this size, such as 50G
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
    /// You: this prints the ticket for `umbra node run`
    Manual,
}

/// A CVM that is yet to be signed for.
pub(super) struct Plan {
    name: Name,
    role: CvmRole,
    image: Name,
    pub(super) size: Size,
    pub(super) profiles: Vec<Name>,
    pub(super) expires: Option<Time>,
}

impl Plan {
    pub(super) fn new(name: Name, role: CvmRole) -> Self {
        Self {
            name,
            role,
            image: Home::default_image(),
            size: Size::default(),
            profiles: Vec::new(),
            expires: None,
        }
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
        let own =
            team.live_cvms().filter(|cvm| cvm.role == CvmRole::Dev && cvm.owner == me.id).count();
        if is_taken(team, me, name) {
            bail!("there is a CVM called {name} already; give the new one another name");
        } else if *role == CvmRole::Gateway && !profiles.is_empty() {
            bail!("a gateway has no sandbox, and so takes no profile");
        } else if *role == CvmRole::Dev && own >= me.quota as usize {
            let why = format!(
                "your quota of {} dev CVMs is used up; terminate one, or ask for `umbra quota set`",
                me.quota
            );
            return Err(exit::with(exit::REFUSED, why));
        }
        check_trusted(team, image)?;
        let profiles = attachable(team, me, profiles, &BTreeSet::new())?;
        let (name, image, provider) = (name.clone(), image.clone(), fixed_name(provider));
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
        })
    }
}

pub(super) fn check_trusted(team: &Team, image: &Name) -> Result<()> {
    let why = format!(
        "the team does not trust the image {image}; `umbra image list` shows those that it does, and an admin adds one with `umbra image trust`"
    );
    team.trusted(image).map(drop).ok_or_else(|| exit::with(exit::REFUSED, why))
}

pub(super) fn warn_of_limits(size: Size) {
    if umbra_sandbox::is_rootless() && size != Size::default() {
        output::warn("without root on this machine, --cpus, --memory and --disk are not enforced");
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
        let (team, me, role) = (session.team(), session.device.member()?, self.role);
        let numbered = (1..).filter_map(|n| {
            if n == 1 { role.to_string() } else { format!("{role}-{n}") }.parse().ok()
        });
        let name = self
            .name
            .or_else(|| numbered.into_iter().find(|name| !is_taken(&team, &me, name)))
            .context("no name is free")?;
        let plan = Plan {
            image: self.image.unwrap_or_else(Home::default_image),
            size: self.size.over(Size::default()),
            profiles: self.profiles,
            ..Plan::new(name.clone(), role)
        };
        let what = format!("launch {role} CVM {name}");
        if self.provider != Some(Provider::Manual) {
            let change = match self.provider {
                None => session.launch(plan, self.on.as_ref()).await?,
                Some(_) => session.launch_local(plan).await?,
            };
            session.offer_reseal(role, &name).await?;
            return session.report(change, what);
        }
        let key = SigningKey::generate();
        let launch = plan.act(&team, &me, "manual", key.public())?;
        let record =
            session.sign(|team| Ok(Some(plan.act(team, &me, "manual", key.public())?.into())))?;
        let change = session.send(record).await?;
        let ticket = session.device.boot_ticket(
            record.context("the launch was not signed")?,
            launch.role,
            launch.image,
            key,
        );
        session.report_with(change, what, "ticket", &ticket.encode())?;
        output::note("Start its node with `umbra node run --ticket-file FILE`.");
        Ok(())
    }
}

impl Session<'_> {
    /// Launches on the host `on`, or on the team's default one, or else on this machine.
    pub(super) async fn launch(&mut self, plan: Plan, on: Option<&Name>) -> Result<Change> {
        let (team, me, key) = (self.team(), self.device.member()?, SigningKey::generate());
        let named = on.map(|name| lookup::host(&team, name)).transpose()?;
        let Some(host) = named.or_else(|| team.hosts.get(&team.default_host?)) else {
            return self.launch_local(plan).await;
        };
        if team.attestation == Attestation::Tdx {
            bail!("{}; use --provider manual", umbra_fleet::FleetError::NoTdx);
        }
        let placement = Some(host.place(&team.id, &key)?);
        let record = self.sign(|team| {
            Ok(Some(Launch { placement, ..plan.act(team, &me, "host", key.public())? }.into()))
        })?;
        self.start(&record.context("the launch was not signed")?).await?;
        self.send(record).await
    }

    pub(super) async fn launch_local(&mut self, plan: Plan) -> Result<Change> {
        let (team, me) = (self.team(), self.device.member()?);
        if team.attestation == Attestation::Tdx {
            bail!(
                "a local CVM has only emulated quotes, which this TDX team never accepts; use --provider manual"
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
        if self.start(&record).await? {
            return self.send(Some(record)).await;
        }
        let change = self.send(Some(record)).await?;
        if change.state == State::Proposed {
            output::note(format_args!(
                "Once it is approved, start it with `umbra cvm start {}`.",
                plan.name
            ));
        }
        self.start(&record).await.map(|_| change)
    }
}
