//! Making a receipt. Any gateway can, because each has a copy of every gateway's log.

use std::collections::BTreeMap;

use umbra_ledger::act::Attestation;
use umbra_ledger::{Cvm, CvmId, SigningKey, Team, Time};
use umbra_rules::RefUpdate;
use umbra_rules::{Item, Name};
use umbra_store::{AuditLog, LoggedPush, Replica};

use crate::statement::{self, Machine, Packed, Predicate, Statement, Subject, timestamp};
use crate::{ReceiptError, envelope};

/// The receipt for the first push of `commit`, which may be abbreviated, by a CVM that satisfies
/// `is_wanted`. Returns `None` if the log has no such push. `key` is the gateway's own.
///
/// `refspec` is the commit, or `COMMIT:REF` for its push to that ref.
pub fn issue(
    key: &SigningKey,
    replica: &Replica,
    log: &AuditLog,
    refspec: &str,
    is_wanted: impl Fn(&CvmId) -> bool,
) -> Result<Option<String>, ReceiptError> {
    let (commit, name) = refspec.split_once(':').unwrap_or((refspec, ""));
    let is_named = |update: &RefUpdate| {
        name.is_empty()
            || update.name == name
            || update.name.strip_prefix("refs/heads/") == Some(name)
    };
    let is_wanted = |cvm: &CvmId, update: &RefUpdate| is_wanted(cvm) && is_named(update);
    if !(7..=64).contains(&commit.len()) || !commit.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(ReceiptError::NotACommit);
    }
    let statement = match &log.pushes_of(&commit.to_lowercase(), is_wanted)?[..] {
        [] => return Ok(None),
        [(update, push)] => describe(key, replica, log, update, push)?,
        _ => return Err(ReceiptError::Ambiguous),
    };
    let payload = serde_json::to_vec(&statement).map_err(ReceiptError::malformed)?;
    envelope::seal(key, &payload).map(Some)
}

fn describe(
    key: &SigningKey,
    replica: &Replica,
    log: &AuditLog,
    update: &RefUpdate,
    LoggedPush { cvm, decision, segment }: &LoggedPush,
) -> Result<Statement, ReceiptError> {
    let history = log.history(cvm, decision.time)?;
    let retired = log.retired_records();
    let ledger = replica.ledger()?;
    let build = || {
        let now = ledger.team()?;
        let past = ledger.as_of(&decision.heads, retired)?;
        let then = past.team()?;
        let cvm = then.cvms.get(cvm)?;
        let gateway = then.cvm_with(&segment.chain.node)?;
        let issuer = now.cvm_with(&key.public())?;
        let predicate = Predicate {
            team: now.id,
            hardware_proof: now.attestation == Attestation::Tdx,
            not_shown: statement::not_shown(now.attestation),
            repository: statement::repository(decision),
            update: update.clone(),
            time: timestamp(decision.time),
            member: then.name_of(&cvm.owner),
            approval: decision.verdict,
            cvm: Machine::of(cvm)?,
            gateway: Machine::of(gateway)?,
            policy: policy(then, cvm, decision.time),
            hosts: history.hosts,
            has_more_hosts: history.has_more_hosts,
            secrets: history.secrets,
            since: timestamp(history.since?),
            issuer: Machine::of(issuer)?,
            issued: timestamp(replica.now()),
            entry: Packed::new(segment),
            records: Packed::new(&past.excerpt([cvm.id, gateway.id].into())),
            issuer_records: Packed::new(&ledger.excerpt([issuer.id].into())),
            collateral: Packed::new(&replica.collateral().get().beyond(&[])),
        };
        Some(Statement {
            kind: statement::STATEMENT_TYPE.into(),
            subject: [Subject::of(update)],
            predicate_type: statement::PREDICATE_TYPE.into(),
            predicate,
        })
    };
    build().ok_or(ReceiptError::Behind)
}

/// The rules that applied to `cvm` at `time`, by profile. What a sandbox's variables are set to, and
/// where private hosts are, is of no use to a reviewer and is left out.
fn policy(team: &Team, cvm: &Cvm, time: Time) -> BTreeMap<Name, Vec<String>> {
    let describe = |item: &Item| match item {
        Item::Variable(..) | Item::PrivateHost(_) => item.key().to_string(),
        _ => item.to_string(),
    };
    let temporary = cvm.temporary_rules(time);
    let layers = team.layers_of(cvm, &temporary).into_iter();
    let profiles = layers.map(|layer| {
        let note = layer.restrictions_only.then(|| "only the restrictions below applied".into());
        let rules = layer.places.iter().flatten().flatten().map(|item| describe(item));
        (layer.name.clone(), note.into_iter().chain(rules).collect())
    });
    profiles.collect()
}
