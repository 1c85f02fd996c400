//! `invite`: tickets for new members and devices.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use umbra_client::Client;
use umbra_client::team::{self, Issued};
use umbra_ledger::act::Role;
use umbra_ledger::{Act, Cvm, Invitation, InviteState, Time};
use umbra_rules::Name;

use crate::context::Context;
use crate::{change, input, lookup, output};

/// Print a single-use ticket for a new member, or for another device of yours
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(disable_help_subcommand = true)]
pub(crate) struct Invite {
    #[command(subcommand)]
    command: Option<Command>,
    /// The new member's name
    #[arg(required_unless_present = "device")]
    name: Option<Name>,
    /// developer, admin or auditor
    #[arg(long, default_value = "developer")]
    role: Role,
    /// How long the ticket is good for
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = input::duration)]
    expires: Duration,
    /// Invite another device of your own
    #[arg(long, conflicts_with_all = ["name", "role"])]
    device: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List the invites that have not been used
    List {
        /// Show used, revoked and void ones too
        #[arg(long)]
        all: bool,
    },
    /// Withdraw an invite, so that its ticket admits nobody
    Revoke {
        /// The name that was invited, the member who has invited a device, or the invite's id
        name: String,
    },
}

impl Invite {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        match self.command {
            Some(Command::List { all }) => show(context, client, all),
            Some(Command::Revoke { ref name }) => revoke(context, client, name).await,
            None => self.issue(context, client).await,
        }
    }

    async fn issue(self, context: &Context, client: &Client) -> Result<()> {
        let expires = client.time_in(self.expires);
        let role = self.role;
        let (Issued { change, ticket }, what) = match self.name {
            Some(name) => {
                ensure!(
                    !["list", "revoke"].contains(&name.as_str()),
                    "{name} is a command of `umbra invite`; choose another name"
                );
                let what = format!("invite {name} as {role}");
                (team::invite(client, name, role, expires).await?, what)
            }
            None => (team::invite_device(client, expires).await?, "invite another device".into()),
        };
        change::report_ticket(context, client, change, &ticket, what)?;
        output::note(format_args!(
            "It works once, until {}, with `umbra join TICKET`.",
            output::clock(expires)
        ));
        if ticket.peers.is_empty() {
            output::warn(
                "the team has no node yet, so the ticket has no address; it will need `umbra join --peer ADDRESS`",
            );
        }
        let key_file = team::founding_key_file(client);
        if role == Role::Admin && key_file.exists() && !client.team().recovery.has_legacy_key() {
            output::note(format_args!(
                "Once they are an admin, {} is deleted. Make yourself a key to keep elsewhere with `umbra team recovery-key FILE`.",
                key_file.display()
            ));
        }
        Ok(())
    }
}

/// Asks before a change that gateways of version 1 cannot enforce, and returns those gateways.
pub(super) async fn confirm_closing_old_gateways(
    context: &Context,
    client: &Client,
) -> Result<Vec<Cvm>> {
    let old = team::old_gateways(client).await;
    let names = output::list(old.iter().map(|it| &it.name));
    input::confirm(
        context.yes || old.is_empty(),
        &format!("close {names} until upgraded, as the operator's guide says"),
    )?;
    Ok(old)
}

fn is_unused(invitation: &Invitation) -> bool {
    matches!(invitation.state, InviteState::Open | InviteState::Proposed)
}

fn state(invitation: &Invitation, now: Time) -> &'static str {
    match invitation.state {
        InviteState::Used => "used",
        InviteState::Revoked => "revoked",
        InviteState::Void => "void",
        _ if invitation.expires < now => "expired",
        InviteState::Proposed => "proposed",
        InviteState::Open => "open",
    }
}

fn show(context: &Context, client: &Client, all: bool) -> Result<()> {
    let team = client.team();
    let ledger = client.ledger()?;
    let mut invitations =
        Vec::from_iter(team.invitations.iter().filter(|(_, it)| all || is_unused(it)));
    invitations.sort_by_key(|(_, invitation)| invitation.expires);
    let entries = invitations.into_iter().map(|(id, invitation)| {
        let role = match ledger.get(id).map(|record| record.act()) {
            Some(Act::Invite(invite)) => Some(invite.role),
            _ => None,
        };
        let issuer = team.name_of(&invitation.issuer);
        let value = json!({
            "id": id,
            "name": invitation.name,
            "role": role,
            "issuer": issuer,
            "expires": output::timestamp(invitation.expires),
            "state": state(invitation, client.now()),
        });
        let name = invitation.name.as_ref().map_or("(a device)".into(), Name::to_string);
        let expires = output::clock(invitation.expires);
        (
            value,
            [
                id.short(),
                name,
                output::list(role),
                issuer,
                expires,
                state(invitation, client.now()).into(),
            ],
        )
    });
    let headings = ["ID", "NAME", "ROLE", "ISSUER", "EXPIRES", "STATE"];
    context.list(headings, entries, "There are no unused invites.");
    Ok(())
}

async fn revoke(context: &Context, client: &Client, typed: &str) -> Result<()> {
    let team = client.team();
    let name = typed.parse::<Name>().ok();
    // A void invite can be revoked too, since it counts again if a recovery undoes its issuer's removal.
    let revocable = || {
        let is_over =
            |it: &Invitation| matches!(it.state, InviteState::Used | InviteState::Revoked);
        team.invitations.iter().filter(move |(_, invitation)| !is_over(invitation))
    };
    let invitee = |it: &Invitation| {
        it.name.clone().or_else(|| Some(team.members.get(&it.issuer)?.name.clone()))
    };
    let named = revocable().filter(|(_, it)| name.is_some() && invitee(it) == name);
    let mut invites = Vec::from_iter(named.map(|(id, _)| *id));
    if invites.is_empty() {
        if let Some(member) = team.current_members().find(|it| Some(&it.name) == name.as_ref()) {
            bail!("{0} has joined already; `umbra member remove {0}` removes them", member.name);
        }
        let known = revocable().filter_map(|(_, it)| Some(it.name.as_ref()?.to_string()));
        let by_id =
            lookup::by_prefix("invite", typed, revocable().map(|(id, _)| *id), "invite list");
        invites.push(
            by_id.map_err(|_| lookup::unknown("unused invite", typed, known, "invite list"))?,
        );
    }
    let old = confirm_closing_old_gateways(context, client).await?;
    let change = team::revoke_invites(client, &invites, &old).await?;
    change::report(context, client, change, format_args!("revoke the invite of {typed}"))
}
