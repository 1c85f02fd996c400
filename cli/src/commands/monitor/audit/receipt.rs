//! `audit receipt`, and `audit verify` of a receipt.

use std::path::Path;

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_client::logs::receipt;
use umbra_ledger::TeamId;
use umbra_receipt::{MAX_RECEIPT, Machine, Verified};

use crate::context::Context;
use crate::output::{self, Sheet, list};
use crate::{checkout, exit, input};

/// Write a signed statement of which sandbox pushed a commit, under which policy
///
/// It is an in-toto statement in a DSSE envelope. Anybody can check it, with no home and no network,
/// by `umbra audit verify FILE --team-id ID`.
#[derive(Debug, clap::Args)]
pub(crate) struct Receipt {
    /// The commit that a ref was pushed to: its id, the first 7 or more digits, or a name in this checkout
    commit: String,
    /// The branch or the full ref, if the commit was pushed to several [default: the first]
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
}

impl Receipt {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let given = self.commit.trim();
        let is_id =
            (7..=64).contains(&given.len()) && given.bytes().all(|it| it.is_ascii_hexdigit());
        let commit = if is_id { Some(given.to_owned()) } else { checkout::commit(given) };
        let advice =
            "give a commit's id, at least 7 digits of it, or a name that this checkout has";
        let commit = commit.ok_or_else(|| exit::with(exit::USAGE, advice))?;
        let client = &context.connect().await?;
        let refspec = self.reference.map_or(commit.clone(), |name| format!("{commit}:{name}"));
        let (text, verified) = receipt::fetch(client, &refspec).await?;
        output::say(text);
        if !verified.statement.predicate.hardware_proof {
            output::warn("this team is emulated, so the receipt has no hardware proof");
        }
        output::note(format_args!(
            "Check it with `umbra audit verify FILE --team-id {}`.",
            client.team().id
        ));
        Ok(())
    }
}

/// Whether `path` is a receipt, and not an export. An export may be too large to read whole.
pub(super) fn is_at(path: &Path) -> bool {
    use std::io::Read;
    // Reading the start of a pipe would take it away.
    if !path.is_file() {
        return path == "-";
    }
    let mut start = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    read.is_ok()
        && umbra_rules::decode_text(&start).is_ok_and(|start| umbra_receipt::is_receipt(&start))
}

pub(super) fn verify(context: &Context, path: &Path, team: TeamId) -> Result<()> {
    let verified = umbra_receipt::verify(&input::text(path, MAX_RECEIPT)?, team);
    let Verified { statement, team, tcb_status, .. } =
        verified.with_context(|| format!("{} does not verify", path.display()))?;
    let facts = statement.predicate;
    let machine = |it: &Machine| json!({"id": it.id, "name": it.name, "image": it.image});
    let value = json!({
        "commit": facts.update.new,
        "ref": facts.update.name,
        "repository": facts.repository,
        "time": facts.time,
        "team": team,
        "member": facts.member,
        "approved": facts.approval.is_some(),
        "cvm": machine(&facts.cvm),
        "gateway": machine(&facts.gateway),
        "issuer": machine(&facts.issuer),
        "policy": facts.policy,
        "hosts": facts.hosts,
        "secrets": facts.secrets,
        "hardware_proof": facts.hardware_proof,
        "tcb_status": facts.hardware_proof.then_some(tcb_status),
        "not_shown": facts.not_shown,
    });
    let machine = |it: &Machine| format!("{}, with the image {}", it.name, it.image);
    let mut sheet = Sheet::default();
    sheet.line("Commit", &facts.update.new);
    sheet.line("Pushed to", format_args!("{} of {}", facts.update.name, facts.repository));
    sheet.line("At", facts.time.strftime("%Y-%m-%dT%H:%M:%SZ"));
    let approval = if facts.approval.is_some() { ", who approved the push" } else { "" };
    sheet.line("Member", format_args!("{} of team {team}{approval}", facts.member));
    sheet.line("Sandbox", machine(&facts.cvm));
    sheet.line("Gateway", machine(&facts.gateway));
    sheet.line("Issued by", machine(&facts.issuer));
    sheet.line("Profiles", list(facts.policy.keys()));
    sheet.line(
        "Hosts",
        list(
            facts
                .hosts
                .iter()
                .map(String::as_str)
                .chain(facts.has_more_hosts.then_some("and more")),
        ),
    );
    sheet.line(
        "Secrets",
        if facts.secrets.is_empty() { "none".into() } else { list(&facts.secrets) },
    );
    match facts.hardware_proof {
        true => sheet.line("Proof", format_args!("Intel TDX, on a platform rated {tcb_status}")),
        false => sheet.line("Proof", "emulated: no hardware proof"),
    }
    let limits = Vec::from_iter(facts.not_shown.iter().map(|it| output::sanitize(it))).join("\n");
    context.result(value, format_args!("The receipt verifies.\n\n{sheet}\n\n{limits}"));
    Ok(())
}
