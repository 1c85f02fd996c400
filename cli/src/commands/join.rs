//! `init` and `join`: how a team begins, and how people come into it.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use umbra_device::Device;
use umbra_ledger::Ticket;
use umbra_ledger::act::{Attestation, CreateProfile, Edit};
use umbra_mesh::Multiaddr;
use umbra_rules::Name;

use super::status;
use crate::context::{Context, Session};
use crate::{input, output};

/// Found a team, with yourself as its admin
#[derive(Debug, clap::Args)]
pub(crate) struct Init {
    /// The team's name
    #[arg(value_name = "TEAM")]
    team_name: Name,
    /// Your name in it
    #[arg(long, value_name = "ME")]
    name: Option<Name>,
    /// Whose quotes it accepts, for good: tdx or emulated
    #[arg(long, default_value = "tdx")]
    attestation: Attestation,
    /// Copy the profiles of this other team in the home. Secrets are not copied
    #[arg(long, value_name = "TEAM")]
    from: Option<String>,
}

impl Init {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let source = self
            .from
            .map(|name| context.home.team(Some(&name)))
            .transpose()?
            .map(|device| device.team());
        if let Some(profile) = source
            .iter()
            .flat_map(|team| team.profiles.values())
            .find(|it| it.conflicts().next().is_some())
        {
            bail!(
                "profile {} has conflicts; settle them first, so that the copy is no wider",
                profile.name
            );
        }
        let _alone = context.home.lock()?;
        let session = Session {
            context,
            device: found(context, self.team_name, self.name, self.attestation)?,
            link: None,
        };
        for profile in source.iter().flat_map(|team| team.profiles.values()) {
            let edits = profile.items().into_values().map(Edit::put).collect();
            session
                .sign(|_| Ok(Some(CreateProfile { name: profile.name.clone(), edits }.into())))?;
        }
        let team = session.team();
        let mut value = status::value(&session);
        value["recovery_key_file"] = session.device.recovery_key_path().to_string_lossy().into();
        let next = "Give it a gateway with `umbra cvm launch --role gateway`.";
        context.result(
            value,
            format_args!(
                "Team {} is founded.\nAttestation is {}\n{next}",
                team.name,
                status::attestation(&team)
            ),
        );
        Ok(())
    }
}

pub(super) fn found(
    context: &Context,
    team: Name,
    me: Option<Name>,
    attestation: Attestation,
) -> Result<Device> {
    if context.token()?.is_some() {
        bail!("UMBRA_TOKEN is set, and a bot founds no team");
    }
    let device = context.home.found(
        team,
        me.unwrap_or_else(input::user_name),
        input::device_name(),
        attestation,
    )?;
    output::note(format_args!(
        "The recovery key is in {}\nIt makes a new device the team's admin if this one is lost, so keep it elsewhere. Once there is a second admin, it is deleted from here.",
        device.recovery_key_path().display()
    ));
    Ok(device)
}

/// Join a team: verify one of its nodes, redeem the ticket there, and pull the ledger
#[derive(Debug, clap::Args)]
pub(crate) struct Join {
    /// The ticket, or - to read it from standard input
    #[arg(required = true, value_name = "TICKET")]
    ticket: Vec<String>,
    /// Try this node too, as a multiaddr
    #[arg(long = "peer", value_name = "ADDRESS")]
    peers: Vec<Multiaddr>,
}

impl Join {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        // A ticket that was wrapped and pasted without quotes arrives as several words.
        let ticket: Ticket = if self.ticket == ["-"] {
            input::ticket(Path::new("-"))?
        } else {
            self.ticket.concat().parse()?
        };
        let device = context
            .home
            .join(&ticket, input::device_name(), &self.peers)
            .await
            .context("cannot join")?;
        let session = Session { context, device, link: None };
        let team = session.team();
        let me = session.device.member()?;
        if let Some(proposal) = team.proposals.iter().find(|proposal| proposal.id == me.id.record())
        {
            let id = proposal.id.short();
            output::note(format_args!(
                "You become an admin once the admins have checked {id} with you, and run `umbra proposal approve {id}`."
            ));
        }
        let role = me.role.map(|role| role.to_string()).unwrap_or_default();
        let text = format!(
            "You have joined team {} as {}, {role}.\nAttestation is {}",
            team.name,
            me.name,
            status::attestation(&team)
        );
        context.result(status::value(&session), text);
        Ok(())
    }
}
