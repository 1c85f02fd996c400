//! `init` and `join`: founding a team, and joining one.

use std::path::Path;

use anyhow::{Context as _, Result};
use umbra_client::{Client, team};
use umbra_ledger::Ticket;
use umbra_ledger::act::Attestation;
use umbra_mesh::Multiaddr;
use umbra_rules::Name;

use crate::commands::monitor::status;
use crate::context::Context;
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
    /// The kind of attestation that it accepts, which cannot be changed later: tdx or emulated
    #[arg(long, default_value = "tdx")]
    attestation: Attestation,
    /// Copy the profiles of this other team in the home. Secrets are not copied
    #[arg(long, value_name = "TEAM")]
    from: Option<String>,
}

impl Init {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let source =
            self.from.map(|name| Client::named(&context.config, Some(&name))).transpose()?;
        let source = source.map(|client| client.team());
        let founder = input::identity(self.name);
        let client = &team::found(
            &context.config,
            self.team_name,
            founder,
            self.attestation,
            source.as_deref(),
        )?;
        let team = client.team();
        let mut value = status::value(client);
        value["recovery_key_file"] = team::founding_key_file(client).to_string_lossy().into();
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
        // A ticket that was wrapped and pasted without quotes arrives as several arguments.
        let ticket: Ticket = if self.ticket == ["-"] {
            input::ticket(Path::new("-"))?
        } else {
            self.ticket.concat().parse()?
        };
        let joined = team::join(&context.config, &ticket, input::device_name(), &self.peers).await;
        let client = &joined.context("cannot join")?;
        let team = client.team();
        let me = client.member()?;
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
        context.result(status::value(client), text);
        Ok(())
    }
}
