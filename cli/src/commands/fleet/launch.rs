//! `cvm launch`, and the flags that other commands share with it.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use umbra_client::Client;
use umbra_client::cvm::snapshot::{self, Source};
use umbra_client::cvm::{self, Launched, Location, Spec};
use umbra_ledger::act::{CvmRole, Size};
use umbra_rules::Name;

use crate::commands::policy::reseal;
use crate::context::Context;
use crate::{change, input, output};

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
    #[arg(long, ignore_case = true, value_parser = provider(|_| true))]
    provider: Option<Location>,
    /// Run it on this host
    #[arg(long, value_name = "HOST", conflicts_with = "provider")]
    on: Option<Name>,
    /// The image that it must run [default: that of the team's gateways, or else the newest]
    #[arg(long, value_name = "ID")]
    image: Option<Name>,
    /// Start with the files of your dev CVM, or of its snapshot. It also gets that CVM's profiles, place and size
    #[arg(long, value_name = "CVM[:SNAPSHOT]", conflicts_with = "role")]
    from: Option<Source>,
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
    /// `old`, overridden by the flags that were given.
    pub(crate) fn over(self, old: Size) -> Size {
        Size {
            cpus: self.cpus.or(old.cpus),
            memory: self.memory.or(old.memory),
            disk: self.disk.or(old.disk),
        }
    }
}

/// Parses the name of one of the providers that satisfy `is_offered`.
pub(super) fn provider(
    is_offered: fn(&Location) -> bool,
) -> impl TypedValueParser<Value = Location> {
    let all = [
        (Location::Local, "A process on this machine"),
        (Location::Qemu, "A guest on this machine"),
        (Location::Dstack, "A dstack server"),
        (Location::Phala, "Phala Cloud"),
        (Location::Gcp, "Google Cloud"),
        (Location::Manual, "You: this prints the ticket for `umbra node run`"),
    ];
    let offered = all.iter().filter(|(location, _)| is_offered(location));
    let names = PossibleValuesParser::new(
        offered.map(|(it, help)| PossibleValue::new(it.provider_name()).help(*help)),
    );
    names.try_map(move |name| {
        let found = all.iter().find(|(it, _)| it.provider_name().eq_ignore_ascii_case(&name));
        found.map(|(location, _)| location.clone()).ok_or("there is no such provider")
    })
}

/// Parses the name of a provider that has virtual machines and settings.
pub(crate) fn managed_provider() -> impl TypedValueParser<Value = Location> {
    provider(Location::is_managed)
}

pub(crate) fn profiles_or_default(client: &Client, given: Vec<Name>) -> Result<Vec<Name>> {
    Ok(if given.is_empty() { client.defaults()?.profiles } else { given })
}

impl LaunchArgs {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let role = self.role;
        let name = self.name.map_or_else(|| cvm::free_name(client, role), Ok)?;
        let team = client.team();
        let source =
            self.from.as_ref().map(|from| snapshot::own_cvm(client, &from.cvm)).transpose()?;
        let beside = source.as_ref().map(|cvm| Location::of(&team, cvm));
        let beside = beside.filter(|location| self.on.is_none() && *location != Location::Manual);
        let location = self
            .provider
            .or(beside)
            .map_or_else(|| Location::host_or_default(&team, self.on.as_ref()), Ok)?;
        ensure!(
            source.is_none() || location != Location::Manual,
            "--from needs a CVM that this command can start"
        );
        let spec = Spec {
            name: name.clone(),
            role,
            location,
            image: self.image,
            size: self.size.over(source.as_ref().map(|cvm| cvm.size).unwrap_or_default()),
            profiles: match (role, &source) {
                (_, Some(source)) if self.profiles.is_empty() => cvm::profiles_of(&team, source),
                (CvmRole::Dev, _) => profiles_or_default(client, self.profiles)?,
                (CvmRole::Gateway, _) => self.profiles,
            },
            expires: self.ttl.map(|ttl| client.time_in(ttl)),
            is_attended: false,
        };
        let Launched { change, ticket } = match &self.from {
            Some(from) => snapshot::launch_from(client, spec, from).await?,
            None => cvm::launch(client, spec).await?,
        };
        let what = format!("launch {role} CVM {name}");
        if let Some(ticket) = ticket {
            change::report_ticket(context, client, change, &ticket, what)?;
            output::note("Start its node with `umbra node run --ticket-file FILE`.");
            return Ok(());
        }
        reseal::offer(context, client, role, &name).await?;
        change::report(context, client, change, what)
    }
}
