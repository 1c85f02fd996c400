//! Accepts the record that makes a joiner a device, and witnesses joins on a gateway.

use std::time::Duration;

use tokio::time::timeout;
use umbra_ledger::{Act, RawRecord, Record, RecordStatus, SigningKey, Team};
use umbra_store::{Replica, StoreError};

use crate::attested::admission::{may_log_in, may_redeem};
use crate::protocols::sync;
use crate::wire::Declined;
use crate::{Admitted, Refusal, blocking};

/// How long a joiner waits for a gateway to witness its join.
const WITNESS_TIMEOUT: Duration = Duration::from_secs(10);

fn forbidden(why: Refusal) -> Declined {
    Declined::Forbidden(why.to_string())
}

pub(super) async fn redeem(
    replica: &Replica,
    joiner: &Admitted,
    raw: RawRecord,
) -> Result<(), Declined> {
    let record = Record::verify(raw.clone()).map_err(Declined::failed)?;
    let team = replica.team().ok_or(forbidden(Refusal::TicketUnknown))?;
    check(&team, joiner, &record, replica.now()).map_err(forbidden)?;
    blocking(|| sync::ingest(replica, vec![raw])).map_err(Declined::failed)?;
    if let Act::Join(join) = record.act() {
        let is_waiting = |team: &Team| {
            let invitation = team.invitations.get(&join.invite);
            invitation.is_some_and(|it| it.awaits_witness && it.can_be_redeemed(replica.now()))
        };
        let mut watch = replica.watch();
        let witnessed = watch.wait_for(|team| !team.as_deref().is_some_and(is_waiting));
        if timeout(WITNESS_TIMEOUT, witnessed).await.is_err() {
            let why = "no gateway has confirmed the join; try again once one is running";
            return Err(Declined::failed(why));
        }
    }
    match blocking(|| replica.ledger().map(|it| it.status(&record.hash())))
        .map_err(Declined::failed)?
    {
        RecordStatus::Void if matches!(record.act(), Act::Login(_)) => {
            Err(Declined::failed("the charter has changed meanwhile; log in again"))
        }
        RecordStatus::Void => Err(forbidden(Refusal::TicketVoid)),
        RecordStatus::Passed | RecordStatus::Proposed => Ok(()),
    }
}

fn check(team: &Team, joiner: &Admitted, record: &Record, now: u64) -> Result<(), Refusal> {
    let is_own = record.author() == *joiner.key();
    match record.act() {
        Act::Join(join) if is_own => {
            may_redeem(team.invitations.get(&join.invite).ok_or(Refusal::TicketUnknown)?, now)
        }
        Act::Login(login) if is_own => may_log_in(team, &login.token, joiner.key(), now),
        Act::Recover(recover) if recover.device == *joiner.key() => {
            let keys = recover.keys(record.author());
            team.recovery.suffice(&keys, team.threshold).then_some(()).ok_or(Refusal::TooFewKeys)
        }
        _ => Err(Refusal::Unknown),
    }
}

/// On a gateway, signs a witness for each join that arrives before its invite expires. Never
/// returns.
pub(super) async fn witness_joins(replica: &Replica, key: &SigningKey) {
    let mut watch = replica.watch();
    loop {
        let is_waiting = watch.borrow_and_update().iter().any(|team| {
            let mut invitations = team.invitations.values();
            invitations.any(|it| it.awaits_witness && it.can_be_redeemed(replica.now()))
        });
        if is_waiting && let Err(error) = blocking(|| witness(replica, key)) {
            tracing::error!("cannot witness a join: {error}");
        }
        let _ = watch.changed().await;
    }
}

fn witness(replica: &Replica, key: &SigningKey) -> Result<(), StoreError> {
    let Some(witness) = replica.ledger()?.pending_witness(&key.public(), replica.now()) else {
        return Ok(());
    };
    replica.sign(key, |_| Ok(witness.into())).map(drop)
}
