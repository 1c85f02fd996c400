//! What the ledger has dropped, read from a gateway's audit log.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use umbra_ledger::audit::{EndedCvm, RetiredRecord};
use umbra_ledger::{CvmId, Hash, Ledger, ProfileId, Record, RecordStatus, Team, Time};
use umbra_mesh::Link;
use umbra_mesh::wire::{HistoryPage, HistoryQuery};

use crate::{Client, Error, Event, Result};

/// A request names this many CVMs at most. For more, it is cheaper to fetch them all.
const MAX_NAMED: usize = 4096;

/// A record, in the ledger or dropped from it.
#[derive(Debug, Clone)]
pub struct Signed {
    /// The record.
    pub record: Arc<Record>,
    /// Whether it has taken effect.
    pub status: RecordStatus,
}

/// Which records to list.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Of the dropped records, only the edits of this profile and their approvals.
    pub profile: Option<ProfileId>,
    /// Of the dropped records, only this kind or group of kinds.
    pub action: Option<String>,
    /// Only from this time on.
    pub since: Time,
    /// It is enough to list this many of the newest.
    pub limit: Option<usize>,
}

/// The ended CVMs that a client has looked up.
#[derive(Default)]
pub(crate) struct Recalled {
    cvms: BTreeMap<CvmId, EndedCvm>,
    /// The replica's team, and that team with `cvms`.
    merged: Option<(Arc<Team>, Arc<Team>)>,
}

impl Recalled {
    pub(crate) fn add_to(&mut self, team: Arc<Team>) -> Arc<Team> {
        if self.cvms.is_empty() {
            return team;
        }
        self.merged.take_if(|(from, _)| !Arc::ptr_eq(from, &team));
        let merge = || (team.clone(), Arc::new(team.with_ended(self.cvms.values().cloned())));
        self.merged.get_or_insert_with(merge).1.clone()
    }
}

impl Client {
    /// A connection to a gateway, if one answers.
    pub(crate) async fn gateway_link(&self) -> Option<Link> {
        if let Some(link) = self.link().filter(|link| link.peer().is_gateway()) {
            return Some(link);
        }
        let team = self.team();
        let gateways = team.gateways().filter(|it| it.should_be_reachable(self.now()));
        for gateway in gateways.filter(|_| !self.config().offline) {
            if let Ok(link) = self.dial(gateway).await {
                return Some(link);
            }
        }
        None
    }

    /// Sends `query` to a gateway. Without one, it warns if the answer may have been dropped.
    async fn ask(&self, query: HistoryQuery, take: impl FnMut(HistoryPage) -> ControlFlow<()>) {
        let is_of_profile = matches!(query, HistoryQuery::Records { profile: Some(_), .. });
        let answer = match self.gateway_link().await {
            Some(link) => link.history(query, take).await.is_ok(),
            None => false,
        };
        // Leases are dropped at any time, and an edit only by a checkpoint.
        let dropped_by =
            if is_of_profile { self.team().checkpoints.time } else { Some(self.now()) };
        if !answer && let Some(time) = dropped_by {
            self.report(Event::HistoryUnavailable { before: time });
        }
    }

    /// Adds every ended CVM that the log still knows to [`Client::team`].
    pub async fn recall_all_cvms(&self) {
        self.recall(HistoryQuery::Cvms(None)).await;
    }

    /// Adds the ended CVMs that may have been called `name` to [`Client::team`].
    pub(crate) async fn recall_cvms_called(&self, name: &str) {
        let without_owner = name.rsplit('/').next().unwrap_or(name);
        self.recall(HistoryQuery::CvmsCalled(without_owner.into())).await;
    }

    /// Adds the ended CVMs with these ids or nodes' keys to [`Client::team`], unless it has them.
    pub async fn recall_cvms(&self, keys: impl IntoIterator<Item = [u8; 32]>) {
        let team = self.team();
        let nodes = team.cvms.values().flat_map(|cvm| &cvm.nodes).map(|node| node.key.0);
        let known = BTreeSet::from_iter(team.cvms.keys().map(|id| id.0).chain(nodes));
        let unknown =
            BTreeSet::from_iter(keys.into_iter().filter(|it| !known.contains(it)).map(Hash));
        if !unknown.is_empty() {
            self.recall(HistoryQuery::Cvms(Some(unknown).filter(|it| it.len() <= MAX_NAMED))).await;
        }
    }

    async fn recall(&self, query: HistoryQuery) {
        self.ask(query, |page| {
            if let HistoryPage::Cvms(cvms) = page {
                let mut recalled = self.recalled.lock();
                recalled.cvms.extend(cvms.into_iter().map(|cvm| (cvm.id, cvm)));
                recalled.merged = None;
            }
            ControlFlow::Continue(())
        })
        .await;
    }

    /// The records that satisfy `is_wanted`, in the ledger or dropped from it, oldest first. The CVMs
    /// that they name are recalled.
    pub async fn records(
        &self,
        Selection { profile, action, since, limit }: Selection,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Result<Vec<Signed>> {
        let mut found = BTreeMap::new();
        {
            let ledger = self.ledger()?;
            let own = ledger.records().filter(|it| it.time() >= since && is_wanted(it));
            for (position, record) in own.enumerate() {
                let signed =
                    Signed { record: record.clone(), status: ledger.status(&record.hash()) };
                found.insert(record.hash(), (position, signed));
            }
        }
        let query =
            HistoryQuery::Records { profile: profile.map(ProfileId::record), action, since };
        self.ask(query, |page| {
            let HistoryPage::Records(records, logged) = page else { return ControlFlow::Break(()) };
            for RetiredRecord { raw, status, .. } in records {
                if let Some(record) = Record::verify(raw).ok().filter(&is_wanted) {
                    found
                        .entry(record.hash())
                        .or_insert((0, Signed { record: record.into(), status }));
                }
            }
            let newer = || found.values().filter(|(_, it)| it.record.time() > logged).count();
            match limit.is_some_and(|limit| found.len() >= limit && newer() >= limit) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        })
        .await;
        let mut found = Vec::from_iter(found.into_values());
        found.sort_by_key(|(position, it)| (it.record.time(), *position));
        let named = found.iter().flat_map(|(_, Signed { record, .. })| {
            let is_launch = matches!(record.act(), umbra_ledger::Act::Launch(_));
            let is_idle = matches!(record.act(), umbra_ledger::Act::Idle(_));
            let cvm = record.act().cvm().map(|cvm| cvm.0).or(is_launch.then(|| record.hash().0));
            cvm.or(is_idle.then(|| record.author().0))
        });
        self.recall_cvms(Vec::from_iter(named)).await;
        Ok(found.into_iter().map(|(_, signed)| signed).collect())
    }

    /// The team as seen by the author of a record with these parents.
    pub async fn team_at(&self, parents: &[Hash]) -> Result<Arc<Team>> {
        let here = self.ledger()?.as_of(parents, |_| None);
        let past = match here {
            Some(past) => past,
            None => {
                let link = self.gateway_link().await.ok_or(Error::NoLogSource)?;
                let mut records = Vec::new();
                let take = |page| {
                    if let HistoryPage::Ledger(page) = page {
                        records.extend(page.into_iter().filter_map(|it| Record::verify(it).ok()));
                    }
                    ControlFlow::Continue(())
                };
                link.history(HistoryQuery::LedgerAt(parents.to_vec()), take).await?;
                let records =
                    BTreeMap::from_iter(records.into_iter().map(|it| (it.hash(), Arc::new(it))));
                let past =
                    Ledger::new(self.team().id).as_of(parents, |it| records.get(it).cloned());
                past.ok_or(Error::PastRetention)?
            }
        };
        past.team().cloned().ok_or(Error::PastRetention)
    }
}
