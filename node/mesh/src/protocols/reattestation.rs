//! Re-attestation: keeps verifying a peer while its connection lasts, without pausing its streams.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use umbra_attest::{Attested, ReportData};
use umbra_ledger::{Evidence, PublicKey, TeamId};
use umbra_store::Replica;

use crate::{Link, MeshError, Refusal, blocking};

/// How long a busy peer may keep failing to send a quote that is due.
const OVERDUE: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: u64 = 365 * 86_400;

/// The report data of a re-attestation. The handshake has already bound `prover` to the connection.
pub(crate) fn report_data(
    team: &TeamId,
    nonce: &[u8; 32],
    verifier: &PublicKey,
    prover: &PublicKey,
) -> ReportData {
    ReportData::over("umbra/1/afresh", &[&team.0, nonce, &verifier.0, &prover.0])
}

/// Requests a new quote at the team's interval, and verifies the latest quote again whenever the
/// charter or the collateral changes. Resolves with the reason once the link must close.
pub(crate) async fn keep(link: &Link, replica: &Replica, own: &PublicKey) -> MeshError {
    // These run concurrently, so that a node cannot escape a change of the charter by stalling its
    // quote.
    tokio::select! {
        why = reattest_periodically(link, replica, own) => why,
        why = recheck_on_change(link, replica) => why,
    }
}

async fn reattest_periodically(link: &Link, replica: &Replica, own: &PublicKey) -> MeshError {
    let mut team = replica.watch();
    let mut last_attested = Instant::now();
    let mut age = link.peer().quote_age;
    loop {
        let policy = team.borrow_and_update().as_ref().map(|team| team.tcb.clone());
        let interval = policy.unwrap_or_default().interval.clamp(1, LONGEST_INTERVAL);
        if timeout_at(
            last_attested + Duration::from_secs(interval).saturating_sub(age),
            team.changed(),
        )
        .await
        .is_ok()
        {
            continue;
        }
        let with_retries = async {
            loop {
                match reattest(link, replica, own).await {
                    Err(error) if !error.is_refusal() => sleep(RETRY).await,
                    judged => return judged,
                }
            }
        };
        match timeout(OVERDUE, with_retries).await {
            Ok(Ok(attested)) => link.peer().renew(attested),
            Ok(Err(refusal)) => return refusal,
            Err(_) => {
                return MeshError::Unreachable("it has not re-attested in two minutes".into());
            }
        }
        last_attested = Instant::now();
        age = Duration::ZERO;
    }
}

async fn recheck_on_change(link: &Link, replica: &Replica) -> MeshError {
    let mut team = replica.watch();
    let mut collateral = replica.collateral().watch();
    let mut shown = replica.watch_handshake_team();
    // The team and the collateral may have changed since the handshake.
    team.mark_changed();
    if collateral.borrow().stamps() != link.peer().judged_by {
        collateral.mark_changed();
    }
    loop {
        tokio::select! {
            _ = team.changed() => {}
            // A change that revokes every node can reach this side only as records shown in a
            // refused handshake. `Unknown` is ignored, because the peer may be newer than those
            // records.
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

async fn reattest(link: &Link, replica: &Replica, own: &PublicKey) -> Result<Attested, MeshError> {
    // Sync first, because this side's collateral may have expired since the last quote.
    link.sync(replica).await?;
    let nonce = umbra_ledger::random();
    let evidence = link.request_quote(nonce).await?.receive().await?;
    let expected = report_data(&replica.id(), &nonce, own, link.peer().key());
    let attested = judge(link, replica, &evidence, &expected)?;
    tracing::debug!("re-attested");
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
    // The records by which the peer was admitted may not have been synced yet.
    let (team, cvm) =
        team.as_ref().zip(cvm).ok_or(MeshError::Failed("its CVM is unknown".into()))?;
    let now = replica.now();
    let judged =
        blocking(|| replica.verifier().attest(team, &collateral, cvm, evidence, expected, now));
    Ok(judged.map_err(Refusal::from)?)
}
