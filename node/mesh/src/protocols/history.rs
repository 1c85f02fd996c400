//! Serves a device what the ledger has dropped, from a gateway's audit log. Any member may read it,
//! as they could while it was in the ledger.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use umbra_ledger::audit::{EndedCvm, Event, RetiredRecord};
use umbra_ledger::{Hash, RawRecord, Record, Time};
use umbra_store::{AuditLog, Replica, StoreError};

use crate::wire::{self, Declined};
use crate::{Link, MeshError, Responder, blocking};

const CVMS_PER_PAGE: usize = 2000;

/// What to send.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryQuery {
    /// The ended CVMs with these ids or nodes' keys, or else all of them.
    Cvms(Option<BTreeSet<Hash>>),
    /// The ended CVMs that had this name, or have this short id.
    CvmsCalled(String),
    /// Dropped records, the most recently dropped first.
    Records {
        /// Only the edits of this profile, and their approvals.
        profile: Option<Hash>,
        /// Only records of this kind, or of this group of kinds.
        action: Option<String>,
        /// Only records from this time on.
        since: Time,
    },
    /// The records of the ledger as it was at these heads. None if the log lacks any.
    LedgerAt(Vec<Hash>),
}

/// One page of the response.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryPage {
    /// Ended CVMs.
    Cvms(Vec<EndedCvm>),
    /// Dropped records, and a time that those in later pages do not exceed.
    Records(Vec<RetiredRecord>, Time),
    /// Records of a ledger.
    Ledger(Vec<RawRecord>),
    /// The response is complete.
    End,
}

pub(crate) async fn serve(
    replica: &Replica,
    log: &AuditLog,
    query: HistoryQuery,
    mut responder: Responder<HistoryPage>,
) -> Result<(), MeshError> {
    let _ = blocking(|| log.flush());
    let ended = match send_pages(replica, log, query, &mut responder).await {
        Err(MeshError::Store(error)) => Err(Declined::failed(error)),
        sent => Ok(sent.map(|()| HistoryPage::End)?),
    };
    responder.send(ended).await
}

async fn send_pages(
    replica: &Replica,
    log: &AuditLog,
    query: HistoryQuery,
    responder: &mut Responder<HistoryPage>,
) -> Result<(), MeshError> {
    match query {
        HistoryQuery::Cvms(keys) => {
            let cvms = blocking(|| match keys {
                Some(keys) => log.ended_cvms_with(&keys),
                None => log.ended_cvms(|_| true),
            });
            send_cvms(&cvms?, responder).await?;
        }
        HistoryQuery::CvmsCalled(name) => {
            let is_called = |cvm: &EndedCvm| cvm.name.as_str() == name || cvm.id.short() == name;
            send_cvms(&blocking(|| log.ended_cvms(is_called))?, responder).await?;
        }
        HistoryQuery::Records { profile, action, since } => {
            let is_wanted = |retired: &RetiredRecord| {
                Record::verified_earlier(retired.raw.clone()).is_ok_and(|record| {
                    record.time() >= since
                        && action.as_ref().is_none_or(|it| Event::is_action(record.kind(), it))
                        && profile
                            .is_none_or(|it| retired.profile.is_some_and(|of| of.record() == it))
                })
            };
            for row in blocking(|| log.retired_rows(profile.as_ref()))? {
                let (mut records, logged) = blocking(|| log.retired_at(row))?;
                if logged < since {
                    break;
                }
                records.retain(is_wanted);
                responder.send(Ok(HistoryPage::Records(records, logged))).await?;
            }
        }
        HistoryQuery::LedgerAt(heads) => {
            let past = blocking(|| {
                let retired = log.retired_records();
                Ok::<_, StoreError>(
                    replica.ledger()?.as_of(&heads, retired).map(|it| it.stored_form()),
                )
            })?;
            for page in wire::pages(past.into_iter().flatten().map(|record| record.raw().clone())) {
                responder.send(Ok(HistoryPage::Ledger(page))).await?;
            }
        }
    }
    Ok(())
}

async fn send_cvms(
    cvms: &[EndedCvm],
    responder: &mut Responder<HistoryPage>,
) -> Result<(), MeshError> {
    for page in cvms.chunks(CVMS_PER_PAGE) {
        responder.send(Ok(HistoryPage::Cvms(page.to_vec()))).await?;
    }
    Ok(())
}

impl Link {
    /// Passes each page of a gateway's response to `take`, until that breaks off.
    pub async fn history(
        &self,
        query: HistoryQuery,
        mut take: impl FnMut(HistoryPage) -> ControlFlow<()>,
    ) -> Result<(), MeshError> {
        let mut pages = self.request_history(query).await?;
        loop {
            let page = pages.receive().await?;
            if matches!(page, HistoryPage::End) || take(page).is_break() {
                return Ok(());
            }
        }
    }
}
