//! `team recovery-key`, `team recover` and `team choose`: getting a team back.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use umbra_client::team::{self, Recovery};
use umbra_client::{Client, Error};
use umbra_ledger::act::Role;
use umbra_ledger::{Act, Custody, Hash, MemberId, Purpose, RecoveryKey, Team};
use umbra_mesh::{MeshError, Multiaddr};
use umbra_rules::Name;

use super::invite::confirm_closing_old_gateways;
use crate::context::Context;
use crate::output::{self, list};
use crate::{change, input, lookup, summary};

/// Make your recovery key, and retire the one that you had
///
/// It takes the keys of as many admins as the threshold to recover the team. Keep the file where a
/// thief of your laptop would not find it.
#[derive(Debug, clap::Args)]
pub(crate) struct MakeKey {
    /// The new file, outside umbra's home
    file: PathBuf,
    /// Make the one key for the company's safe. It recovers alone, once the threshold has signed for it
    #[arg(long)]
    safe: bool,
}

impl MakeKey {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = &context.connect().await?;
        if client.member()?.is_admin() {
            confirm_closing_old_gateways(context, client).await?;
        }
        let retired = || client.team().recovery.retired.len();
        let retired_before = retired();
        let store = |text: &str| {
            write_new(context, &self.file, text)
                .with_context(|| format!("cannot write {}", self.file.display()))
        };
        let change = team::make_recovery_key(client, self.safe, store).await?;
        let what =
            if self.safe { "make a recovery key for the safe" } else { "make your recovery key" };
        change::report(
            context,
            client,
            change,
            format_args!("{what}, in {}", self.file.display()),
        )?;
        if retired() > retired_before {
            output::note("The key that it replaces is retired, and its file is of no more use.");
        }
        Ok(())
    }
}

/// An existing file is never replaced, because it may be the only copy of a valid key.
fn write_new(context: &Context, path: &Path, text: &str) -> Result<()> {
    ensure!(path.as_os_str() != "-", "name a file, so that the key is stored before it counts");
    let folder = std::path::absolute(path)?.with_file_name("").canonicalize()?;
    let is_at_home =
        context.config.home.path().canonicalize().is_ok_and(|home| folder.starts_with(home));
    ensure!(
        !is_at_home,
        "a key in umbra's home would be lost or stolen with it; name another place"
    );
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(text.as_bytes())?;
    Ok(file.sync_all()?)
}

/// Take over a team whose admins are lost or in dispute, with its recovery keys
///
/// This device becomes an admin's only one, and the threshold 1. The other admins become
/// developers, and whatever they sign without knowing of the recovery is void.
#[derive(Debug, clap::Args)]
pub(crate) struct Recover {
    /// The files with the keys of as many admins as the threshold, or with the key from the safe
    #[arg(value_name = "FILE", default_value = "-")]
    key_files: Vec<PathBuf>,
    /// A node of the team, as a multiaddr
    #[arg(long = "peer", value_name = "ADDRESS")]
    peers: Vec<Multiaddr>,
    /// A file from `umbra sync --export`, if no node can be reached
    #[arg(long, value_name = "FILE")]
    import: Option<PathBuf>,
    /// Your name, if this device is not a member's
    #[arg(long, value_name = "ME")]
    name: Option<Name>,
    /// An admin who stays one
    #[arg(long, value_name = "MEMBER")]
    keep: Vec<Name>,
    /// A member to remove, such as the one whose laptop is lost
    #[arg(long, value_name = "MEMBER")]
    remove: Vec<Name>,
    /// Use keys that a thief has retired. It counts only for members who run `umbra team choose`
    #[arg(long)]
    contest: bool,
}

impl Recover {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut keys = Vec::new();
        for file in &self.key_files {
            if file.as_os_str() == "-" && std::io::stdin().is_terminal() {
                output::note("Paste the recovery keys, and end them with Ctrl-D.");
            }
            let failed = || format!("cannot read a recovery key from {}", file.display());
            let tickets = input::tickets(file).with_context(failed)?;
            if tickets.iter().any(|ticket| ticket.purpose != Purpose::Recovery) {
                bail!("{}: this is not a recovery key", failed());
            }
            keys.extend(tickets);
        }
        let records =
            self.import.as_deref().map(super::sync::read_bundle).transpose()?.unwrap_or_default();
        let recovery = Recovery {
            keys,
            admin: input::identity(self.name),
            keep: self.keep,
            remove: self.remove,
            peers: self.peers,
            records,
            contests: self.contest,
        };
        let (client, record) = team::recover(&context.config, recovery).await.map_err(|error| {
            let what = match error {
                Error::Mesh(MeshError::Unreachable(_)) => "cannot find the team; give a node's --peer ADDRESS, or --import a member's `umbra sync --export`",
                _ => "cannot recover the team",
            };
            anyhow::Error::from(error).context(what)
        })?;
        let client = &client;
        let change = client.send(Some(record)).await?;
        let team = client.team();
        if team.dispute.as_ref().is_some_and(|it| it.kept.contains(&record)) {
            let text = format!(
                "Team {} is recovered on this device alone. To bring the others over:\n\
                 1. Launch a new gateway where the thief has no say, and terminate the old nodes.\n\
                 2. Give each member a file from `umbra sync --export FILE`.\n\
                 3. Have them run `umbra sync --import FILE` and `umbra team choose {}`.",
                team.name,
                record.short()
            );
            context.result(json!({"record": record, "state": change.state}), text);
            return Ok(());
        }
        let what = format!(
            "recover team {}, with {} as admin and a threshold of 1",
            team.name,
            list(admins(&team))
        );
        change::report(context, client, change, what)
    }
}

/// Take the other side of a dispute, on this device and its local CVMs
///
/// Do so only once you have checked with the people concerned. Nodes elsewhere keep their side.
#[derive(Debug, clap::Args)]
pub(crate) struct Choose {
    /// The id of a record that `umbra team show` gives as void here, or of a void checkpoint
    #[arg(value_name = "RECORD", required = true)]
    records: Vec<String>,
}

impl Choose {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        // The nodes may be on the side that has removed this device.
        let client = &context.open().await?;
        let team = client.team();
        let is_checkpoint = |hash: &Hash| {
            client.ledger().is_ok_and(|ledger| {
                ledger.get(hash).is_none_or(|record| matches!(record.act(), Act::Checkpoint(_)))
            })
        };
        if let [typed] = &self.records[..]
            && let Some(checkpoint) = typed.parse().ok().filter(is_checkpoint)
        {
            let what =
                format!("go on from checkpoint {typed}, although a signer of it has been revoked");
            input::confirm(context.yes, &what)?;
            team::choose_checkpoint(client, checkpoint).await?;
            context.result(
                json!({"chosen": [checkpoint], "admins": admins(&client.team())}),
                "Synced.",
            );
            return Ok(());
        }
        let (chosen, what) = {
            let ledger = client.ledger()?;
            let disputed = team.dispute.iter().flat_map(|it| it.voided.iter().chain(&it.kept));
            let recoveries = ledger.records().filter(|it| matches!(it.act(), Act::Recover(_)));
            let known =
                BTreeSet::from_iter(disputed.copied().chain(recoveries.map(|it| it.hash())));
            let find = |typed: &String| {
                lookup::by_prefix("record in dispute", typed, known.iter().copied(), "team show")
            };
            let chosen: BTreeSet<Hash> = self.records.iter().map(find).collect::<Result<_>>()?;
            let records = chosen.iter().filter_map(|it| ledger.get(it));
            let records =
                list(records.map(|it| format!("\"{}\"", summary::of(&ledger, &team, it).text)));
            (chosen, format!("take the side of {}", output::sanitize(&records)))
        };
        input::confirm(context.yes, &what)?;
        team::choose_side(client, &chosen).await?;
        let team = client.team();
        let admins = admins(&team);
        let text = format!(
            "This device and its local CVMs {what}.\nThe admins are now {}.",
            list(&admins)
        );
        context.result(json!({"chosen": chosen, "admins": admins}), text);
        Ok(())
    }
}

pub(super) fn admins(team: &Team) -> BTreeSet<&Name> {
    team.current_members().filter(|it| it.is_admin()).map(|it| &it.name).collect()
}

/// Who has a recovery key that counts.
pub(super) fn holders(team: &Team) -> BTreeSet<String> {
    let holder = |key: &RecoveryKey| match key.custody {
        Custody::Admin(admin) if key.key == team.recovery.founding && admins(team).len() > 1 => {
            Some(format!("{} (the founding key, if a copy was kept)", team.name_of(&admin)))
        }
        Custody::Admin(admin) => Some(team.name_of(&admin)),
        Custody::Safe(signers) => (signers >= team.threshold).then(|| "the safe".into()),
        Custody::Legacy => Some("whoever has the founding key".into()),
    };
    team.recovery.current.iter().filter_map(holder).collect()
}

/// What the admins must do to keep the team recoverable with this `threshold` and without the admin
/// `leaving`. It is `None` if their keys suffice.
fn shortfall(team: &Team, threshold: usize, leaving: Option<MemberId>) -> Option<String> {
    let admins = team.current_members().filter(|it| it.is_admin() && Some(it.id) != leaving);
    let admins = Vec::from_iter(admins);
    // With two admins the founding key has been deleted from its home, and may have had no other copy.
    let is_reliable = |it: &&RecoveryKey| {
        it.custody != Custody::Legacy
            && (leaving.is_none() || it.admin() != leaving)
            && (admins.len() == 1 || it.key != team.recovery.founding)
    };
    let keys = Vec::from_iter(team.recovery.current.iter().filter(is_reliable));
    if team.recovery.suffice(&keys.iter().map(|it| it.key).collect(), threshold) {
        return None;
    }
    let lacking = admins.iter().filter(|admin| keys.iter().all(|it| it.admin() != Some(admin.id)));
    let lacking = BTreeSet::from_iter(lacking.map(|admin| &admin.name));
    let needed = threshold.saturating_sub(admins.len() - lacking.len());
    let who = match needed.cmp(&lacking.len()) {
        std::cmp::Ordering::Greater => {
            return Some("the admins must sign for a key in a safe, with `umbra team recovery-key --safe FILE`".into());
        }
        std::cmp::Ordering::Equal => list(lacking),
        std::cmp::Ordering::Less => format!("{needed} of {}", list(lacking)),
    };
    Some(format!("{who} must make a recovery key with `umbra team recovery-key FILE`"))
}

/// Warns an admin if the recovery keys are too few, or if an open proposal would make them too few.
pub(crate) fn warning(client: &Client) -> Option<String> {
    let team = client.team();
    client.member().ok().filter(|me| me.is_admin())?;
    if let Some(advice) = shortfall(&team, team.threshold, None) {
        return Some(match team.recovery.has_legacy_key() {
            true => format!(
                "whoever has the team's founding key can replace its admins; to retire it, {advice}"
            ),
            false => format!("the team could not recover from a lost laptop: {advice}"),
        });
    }
    team.proposals.iter().find_map(|proposal| {
        let record = client.ledger().ok()?.get(&proposal.id)?.clone();
        let advice = match record.act() {
            Act::SetThreshold(set) => shortfall(&team, set.threshold.into(), None),
            Act::RemoveMember(remove) => shortfall(&team, team.threshold, Some(remove.member)),
            Act::SetRole(set) if set.role != Role::Admin => {
                shortfall(&team, team.threshold, Some(set.member))
            }
            _ => None,
        }?;
        let id = proposal.id.short();
        Some(format!(
            "after proposal {id}, the team could not recover from a lost laptop: {advice}"
        ))
    })
}
