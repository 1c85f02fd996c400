//! The access that sandboxes want and lack: their blocked requests, and those that they have filed
//! with the gateway's internal API. Both are read from the traffic log.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use umbra_gateway::INTERNAL_HOST;
use umbra_ledger::act::Edit;
use umbra_ledger::{Act, CvmId, Hash, Time};
use umbra_rules::{Item, Policy, Reason, Rule, Target};
use umbra_store::{LogFilter, Logged};

use super::Policies;
use crate::{Client, Error, Result, logs};

/// When there are twice this many requests, only this many of the newest are kept.
const MAX_KEPT: usize = 10_000;

/// One destination that one sandbox wants to reach.
#[derive(Debug, Clone)]
pub struct AccessRequest {
    /// A hash of the CVM and the target, so that an id never comes to mean another request.
    pub id: Hash,
    /// The sandbox's CVM.
    pub cvm: CvmId,
    /// The method and URL.
    pub target: Target,
    /// The reason that the sandbox gave, if it filed the request and was not merely blocked.
    pub reason: Option<String>,
    /// When it was last made.
    pub time: Time,
}

/// The access requests in a part of the traffic log, without duplicates.
#[derive(Debug, Default)]
pub struct AccessRequests(HashMap<Hash, AccessRequest>);

impl AccessRequests {
    /// The filter for the log entries in which these CVMs, or any, have filed requests.
    pub fn filter(cvms: Option<BTreeSet<CvmId>>) -> LogFilter {
        LogFilter::Traffic { cvms, host: INTERNAL_HOST.parse().ok(), blocked: false }
    }

    /// The requests that these CVMs, or any, have filed and that no rule grants yet.
    pub async fn filed(
        client: &Client,
        cvms: Option<BTreeSet<CvmId>>,
        since: Time,
    ) -> Result<Vec<AccessRequest>> {
        Ok(Self::filed_among(client, &logs::recent(client, Self::filter(cvms), since).await?))
    }

    /// How many of those the member's own sandboxes have. It asks only the connected node, to be quick.
    pub async fn count_own(client: &Client, since: Time) -> Option<usize> {
        let query = logs::newest(Self::filter(client.own_cvm_ids().ok()), since);
        Some(Self::filed_among(client, &client.link()?.query(&query).await.ok()?.rows).len())
    }

    fn filed_among(client: &Client, rows: &[Logged]) -> Vec<AccessRequest> {
        let open = Self::among(rows).open(&mut Policies::current(client));
        open.into_iter().filter(|request| request.reason.is_some()).collect()
    }

    /// The requests in `rows`.
    pub fn among(rows: &[Logged]) -> Self {
        let mut requests = Self::default();
        requests.add(rows);
        requests
    }

    /// Adds the requests in `rows`, which are oldest first, and removes those that have been denied.
    pub fn add(&mut self, rows: &[Logged]) {
        for (cvm, traffic) in rows.iter().filter_map(logs::request) {
            let decision = &traffic.decision;
            if let Some(denial) = decision.verdict.filter(|_| decision.host == INTERNAL_HOST) {
                self.0.remove(&denial.request);
            }
            let (target, reason) =
                match (umbra_gateway::AccessRequest::of(decision), decision.target()) {
                    (Some(filed), _) => (filed.target, Some(filed.reason)),
                    (_, Some(target)) if traffic.blocked().is_some() => (target, None),
                    _ => continue,
                };
            let id = umbra_gateway::AccessRequest::id(cvm, &target);
            let request = self.0.entry(id).or_insert(AccessRequest {
                id,
                cvm,
                target,
                reason: None,
                time: 0,
            });
            request.time = request.time.max(decision.time);
            request.reason = reason.or(request.reason.take());
        }
        if self.0.len() > 2 * MAX_KEPT {
            self.0 = self.0.drain().k_largest_by_key(MAX_KEPT, |(_, it)| it.rank()).collect();
        }
    }

    /// The requests whose destination is still refused: the filed ones first, and then the newest.
    pub fn open(&self, policies: &mut Policies) -> Vec<AccessRequest> {
        let open = self.0.values().filter(|it| policies.get(it.cvm).decide(&it.target).is_err());
        open.cloned().sorted_by_key(AccessRequest::rank).rev().collect()
    }
}

impl AccessRequest {
    fn rank(&self) -> impl Ord + use<> {
        (self.reason.is_some(), self.time, self.id)
    }

    /// The narrowest rule that grants this request, if a rule can.
    pub fn rule(&self, policy: &Policy) -> Result<Rule> {
        match policy.decide(&self.target) {
            Err(why) if why.reason == Reason::BlockedDestination => Err(Error::Blocked(why.into())),
            Err(why) if why.reason == Reason::ActionNotAllowed => Err(Error::Guarded(why.into())),
            Err(why) if policy.guarding_profile(&self.target).is_some() => {
                Err(Error::Guarded(why.into()))
            }
            _ if self.target.to_string().ends_with("/[hidden]") => Err(Error::NoRuleForPath),
            _ => umbra_rules::suggest([&self.target]).pop().ok_or(Error::NoRuleForPath),
        }
    }

    /// The open proposal that would add `rule`, if there is one.
    pub fn proposal(&self, client: &Client, rule: &Rule) -> Option<Hash> {
        let adds_rule = |edit: &Edit| matches!(edit.item(), Some(Item::Allow(it)) if it == rule);
        let found = client.find_proposal(|act| match act {
            Act::AllowCvm(it) => it.cvm == self.cvm && *it.rule == *rule,
            Act::EditProfile(it) => it.edits.iter().any(adds_rule),
            _ => false,
        });
        found.ok().flatten()
    }
}
