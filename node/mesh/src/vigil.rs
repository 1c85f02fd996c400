//! Keeping a connection attested for as long as it lasts, beside the streams that run on it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use umbra_attest::{Attested, ReportData};
use umbra_ledger::{Evidence, PublicKey, TeamId};
use umbra_store::Replica;

use crate::wire::Request;
use crate::{Link, MeshError, Refusal, blocking};

/// How long past its time a peer may go on failing to make a quote, as a busy one may.
const OVERDUE: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: u64 = 365 * 86_400;

/// What a later quote carries. The handshake has tied `prover` to the connection already.
pub(crate) fn report_data(
    team: &TeamId,
    nonce: &[u8; 32],
    asker: &PublicKey,
    prover: &PublicKey,
) -> ReportData {
    ReportData::over("umbra/1/afresh", &[&team.0, nonce, &asker.0, &prover.0])
}

/// Asks a node for a new quote at the team's interval, and judges its last one again whenever the
/// charter or the collateral changes. Resolves with the reason why the link must close.
pub(crate) async fn keep(link: &Link, replica: &Replica, own: &PublicKey) -> MeshError {
    // Side by side, so that a node which stalls the one cannot hold up the other.
    tokio::select! {
        why = renew(link, replica, own) => why,
        why = review(link, replica) => why,
    }
}

async fn renew(link: &Link, replica: &Replica, own: &PublicKey) -> MeshError {
    let mut team = replica.watch();
    let mut proved = Instant::now();
    loop {
        let policy = team.borrow_and_update().as_ref().map(|team| team.tcb.clone());
        let interval = policy.unwrap_or_default().interval.clamp(1, LONGEST_INTERVAL);
        if timeout_at(proved + Duration::from_secs(interval), team.changed()).await.is_ok() {
            continue;
        }
        let insist = async {
            loop {
                match afresh(link, replica, own).await {
                    Err(error) if !error.is_refusal() => sleep(RETRY).await,
                    judged => return judged,
                }
            }
        };
        match timeout(OVERDUE, insist).await {
            Ok(Ok(attested)) => link.peer().renew(attested),
            Ok(Err(refusal)) => return refusal,
            Err(_) => {
                return MeshError::Unreachable("it has not attested afresh in two minutes".into());
            }
        }
        proved = Instant::now();
    }
}

async fn review(link: &Link, replica: &Replica) -> MeshError {
    let mut team = replica.watch();
    let mut collateral = replica.collateral().watch();
    let mut shown = replica.watch_handshake_team();
    // Either may have changed since the handshake.
    team.mark_changed();
    if collateral.borrow().stamps() != link.peer().judged_by {
        collateral.mark_changed();
    }
    loop {
        tokio::select! {
            _ = team.changed() => {}
            // A change that shuts out every node reaches this side in no other way. The peer may be
            // newer than what was shown.
            _ = shown.changed() => {
                let team = shown.borrow_and_update().clone();
                match team.and_then(|team| link.peer().refused_by(&team, replica.now())) {
                    None | Some(Refusal::Unknown) => {}
                    Some(refusal) => return refusal.into(),
                }
            }
            _ = collateral.changed() => if let Some(last) = link.peer().attested() {
                match judge(link, replica, last.evidence(), &last.report().claims.report_data) {
                    Ok(attested) => link.peer().renew(attested),
                    Err(error) if error.is_refusal() => return error,
                    Err(_) => {}
                }
            }
        }
        if let Some(refusal) = link.peer().withdrawn(replica) {
            return refusal.into();
        }
    }
}

async fn afresh(link: &Link, replica: &Replica, own: &PublicKey) -> Result<Attested, MeshError> {
    // The collateral by which it was last judged may have lapsed.
    link.sync(replica).await?;
    let nonce = umbra_ledger::random();
    let (evidence, _) = link.ask(&Request::Attest(nonce)).await?;
    let attested = judge(
        link,
        replica,
        &evidence,
        &report_data(&replica.id(), &nonce, own, link.peer().key()),
    )?;
    tracing::debug!("{:?} has attested afresh", link.peer().key());
    Ok(attested)
}

fn judge(
    link: &Link,
    replica: &Replica,
    evidence: &Evidence,
    expected: &ReportData,
) -> Result<Attested, MeshError> {
    let team = replica.team();
    let collateral = replica.collateral().get();
    let cvm = team.as_ref().zip(link.peer().node()).and_then(|(team, (id, _))| team.cvms.get(&id));
    // The records by which the peer was admitted may be on their way still.
    let (team, cvm) =
        team.as_ref().zip(cvm).ok_or(MeshError::Failed("its CVM is unknown".into()))?;
    let now = replica.now();
    let judged =
        blocking(|| replica.verifier().attest(team, &collateral, cvm, evidence, expected, now));
    Ok(judged.map_err(Refusal::from)?)
}
