//! `member`, `device` and `quota`: who is in the team.

use anyhow::{Result, bail};
use serde_json::json;
use umbra_client::Client;
use umbra_client::State;
use umbra_client::team::{Issued, add_bot};
use umbra_images::CvmImage;
use umbra_ledger::act::{Choose, CvmRole, RemoveDevice, RemoveMember, Role, SetQuota, SetRole};
use umbra_ledger::{Device, Member, MemberId, PublicKey, Team};
use umbra_rules::Name;

use crate::context::Context;
use crate::{change, input, lookup, output};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum MemberCommand {
    /// List the members
    List,
    /// Change a member's role
    Role {
        /// The member
        #[arg(value_name = "MEMBER")]
        name: Name,
        /// developer, admin or auditor
        role: Role,
    },
    /// Remove a member: their CVMs stop, and their secrets, shares and invites are void
    Remove {
        /// The member
        #[arg(value_name = "MEMBER")]
        name: Name,
    },
    /// Add a bot, and print its credential for UMBRA_TOKEN. `member remove` revokes it
    AddBot {
        /// The bot's name
        name: Name,
    },
}

impl MemberCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let team = client.team();
        match self {
            Self::List => {
                let entries = by_name(&team).into_iter().map(|Member { id, name, role, bot, .. }| {
                    let devices = team.devices.iter().filter(|device| device.member == *id && device.active).count();
                    let shown = format!("{}{}", output::list(role), if *bot { " (bot)" } else { "" });
                    let value = json!({"name": name, "role": role, "bot": bot, "devices": devices, "id": id});
                    (value, [name.to_string(), shown, devices.to_string()])
                });
                context.list(["NAME", "ROLE", "DEVICES"], entries, "The team has no members.");
                Ok(())
            }
            Self::Role { name, role } => {
                let member = lookup::member(&team, &name)?;
                let act =
                    (member.role != Some(role)).then(|| SetRole { member: member.id, role }.into());
                change::submit_with(
                    context,
                    client,
                    |_| Ok(act),
                    format_args!("make {name} {role}"),
                )
                .await
            }
            Self::Remove { name } => remove(context, client, lookup::member(&team, &name)?).await,
            Self::AddBot { name } => {
                let Issued { change, ticket } = add_bot(client, name.clone()).await?;
                change::report_ticket(
                    context,
                    client,
                    change,
                    &ticket,
                    format_args!("add the bot {name}"),
                )
            }
        }
    }
}

fn by_name(team: &Team) -> Vec<&Member> {
    let mut members: Vec<&Member> = team.current_members().collect();
    members.sort_by_key(|member| &member.name);
    members
}

async fn remove(context: &Context, client: &Client, member: &Member) -> Result<()> {
    let before = client.team();
    let what = format!("remove member {}", member.name);
    input::confirm(context.yes, &format!("{what} and stop their CVMs"))?;
    let change = client.submit(RemoveMember { member: member.id }).await?;
    let team = client.team();
    if team.is_frozen()
        || team
            .proposals
            .iter()
            .any(|proposal| Some(proposal.id) == change.record && proposal.locks_out)
    {
        output::warn(
            "with fewer admins than the threshold, nothing can be widened until `umbra team recover`",
        );
    }
    let machines =
        before.live_cvms().filter(|cvm| cvm.owner == member.id).map(|cvm| match cvm.role {
            CvmRole::Dev if cvm.placement.is_some() => {
                format!(
                    "free the disk of their CVM in 7 days, with `umbra cvm terminate {}`",
                    client.cvm_name(cvm)
                )
            }
            CvmRole::Dev => format!(
                "shut down the machine of {} ({}), which may still be billing",
                client.cvm_name(cvm),
                cvm.provider
            ),
            CvmRole::Gateway => {
                format!("replace the gateway {}, which they launched ({})", cvm.name, cvm.provider)
            }
        });
    let secrets = before.secrets.iter().filter_map(|secret| {
        let profile = before.profiles.get(&secret.binding.profile?)?;
        (secret.setter == member.id || profile.is_open_to(member)).then(|| {
            format!("rotate the shared secret {} of profile {}", secret.binding.name, profile.name)
        })
    });
    let account = before.sign_on.issuer.iter().map(|issuer| {
        format!(
            "close their accounts at {}, with which they could join as somebody new",
            issuer.url
        )
    });
    let chores: Vec<String> = machines.chain(secrets).chain(account).collect();
    let when = if change.state == State::Proposed { " once it is approved" } else { "" };
    let reported = change::report(context, client, change, what);
    if !chores.is_empty() {
        output::note(format_args!("Left to do{when}:\n- {}", chores.join("\n- ")));
    }
    reported
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum DeviceCommand {
    /// List the members' devices
    List,
    /// Remove a device, such as a lost laptop
    Remove {
        /// The device: its id, its name if it is yours, or MEMBER/NAME
        device: String,
    },
    /// If a ticket of yours was redeemed by two devices, choose the one that is really yours
    Choose {
        /// The device's id
        device: String,
    },
}

impl DeviceCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let team = client.team();
        let this = client.public_key();
        let label = |device: &Device| {
            format!("{}/{} ({})", team.name_of(&device.member), device.name, device.id.short())
        };
        match self {
            Self::List => {
                let entries = team.devices.iter().filter(|device| device.active || device.waiting).map(|device| {
                    let member = team.name_of(&device.member);
                    let state = if device.active { "active" } else { "waiting" };
                    let value = json!({"id": device.id, "name": device.name, "member": member, "state": state, "current": device.key == this, "account": device.login.as_ref().map(|it| &it.account), "expires": device.login.as_ref().map(|it| output::timestamp(it.expires))});
                    let state = if device.key == this { "this device" } else { state };
                    (value, [device.id.short(), member, device.name.to_string(), state.into()])
                });
                context.list(
                    ["ID", "MEMBER", "NAME", "STATE"],
                    entries,
                    "The team has no devices.",
                );
                Ok(())
            }
            Self::Remove { device } => {
                let device = find_device(&team, client.member()?.id, &device, |it| it.active)?;
                let what = format!("remove device {}", label(device));
                warn_if_last_key_holder(&team, &device.key);
                input::confirm(context.yes, &what)?;
                change::submit(context, client, RemoveDevice { device: device.id }, what).await
            }
            Self::Choose { device } => {
                let device = find_device(&team, client.member()?.id, &device, |it| it.waiting)?;
                change::submit(
                    context,
                    client,
                    Choose { join: device.id },
                    format_args!("choose device {}", label(device)),
                )
                .await
            }
        }
    }
}

fn find_device<'a>(
    team: &'a Team,
    me: MemberId,
    typed: &str,
    fits: fn(&Device) -> bool,
) -> Result<&'a Device> {
    let typed = typed.trim().to_ascii_lowercase();
    let is_it = |device: &&Device| {
        (typed.len() >= 4 && device.id.to_string().starts_with(&typed))
            || (device.member == me && device.name.as_str() == typed)
            || format!("{}/{}", team.name_of(&device.member), device.name) == typed
    };
    match team.devices.iter().filter(|device| fits(device)).filter(is_it).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => bail!("there is no such device as {typed}. `umbra device list` shows them all"),
        _ => bail!("more than one device goes by {typed}; give its id from `umbra device list`"),
    }
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum QuotaCommand {
    /// Show each member's quota, and how much of it is used
    Show,
    /// Set how many dev CVMs a member may have. The newest ones over it stop
    #[command(allow_missing_positional = true)]
    Set {
        /// The member [default: all who have no quota of their own]
        member: Option<Name>,
        /// The number of dev CVMs
        cvms: u32,
    },
}

impl QuotaCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        let team = client.team();
        let Self::Set { member, cvms } = self else {
            let entries = by_name(&team).into_iter().map(|Member { id, name, quota, .. }| {
                let used = team
                    .live_cvms()
                    .filter(|cvm| cvm.counts_toward_quota() && cvm.owner == *id)
                    .count();
                (
                    json!({"member": name, "cvms": quota, "used": used}),
                    [name.to_string(), used.to_string(), quota.to_string()],
                )
            });
            context.list(["MEMBER", "DEV CVMS", "QUOTA"], entries, "The team has no members.");
            return Ok(());
        };
        let whose = member
            .as_ref()
            .map_or("the default quota".into(), |name| format!("the quota of {name}"));
        let member =
            member.map(|name| lookup::member(&team, &name).map(|member| member.id)).transpose()?;
        change::submit(
            context,
            client,
            SetQuota { member, cvms },
            format_args!("set {whose} to {cvms} dev CVMs"),
        )
        .await
    }
}

/// Before a device's key is removed or deleted, warns of each disk that no other device can unlock.
pub(crate) fn warn_if_last_key_holder(team: &Team, device: &PublicKey) {
    for cvm in team.cvms_unlocked_only_by(device).filter(|it| CvmImage::is_id(&it.image)) {
        output::warn(format_args!(
            "no other device can unlock the disk of {}; to keep it, have it running while another device joins",
            team.full_name(cvm)
        ));
    }
}
