//! What sandboxes want and do not get: their blocked requests, and those that they have filed.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail};
use itertools::Itertools;
use umbra_gateway::{AccessRequest, INTERNAL_HOST};
use umbra_ledger::act::Edit;
use umbra_ledger::{Act, CvmId, Domain, Hash, Ledger, Time};
use umbra_rules::{Item, Policy, Reason, Rule, Target};
use umbra_store::{LogFilter, Logged};

use crate::logs;
use crate::replay::Policies;

pub(crate) const DAY: Time = 86_400_000;
/// What a person might not see in a rule.
pub(crate) const BELOW: &str = "with all that lies below each path";
/// Past twice this many, only the newest so many are kept.
const KEPT: usize = 10_000;

#[derive(Debug, Clone)]
pub(crate) struct Wish {
    /// Of the CVM and the request, so that it cannot come to mean another.
    pub(crate) id: Hash,
    pub(crate) cvm: CvmId,
    pub(crate) target: Target,
    /// The sandbox's own words, if it has filed the request.
    pub(crate) reason: Option<String>,
    /// When it last came.
    pub(crate) time: Time,
}

#[derive(Debug, Default)]
pub(crate) struct Wishes(HashMap<Hash, Wish>);

/// The entries of the log in which sandboxes file requests.
pub(crate) fn filed(cvms: Option<BTreeSet<CvmId>>) -> LogFilter {
    LogFilter::Traffic { cvms, host: INTERNAL_HOST.parse().ok(), blocked: false }
}

impl Wishes {
    pub(crate) fn among(rows: &[Logged]) -> Self {
        let mut wishes = Self::default();
        wishes.add(rows);
        wishes
    }

    pub(crate) fn add(&mut self, rows: &[Logged]) {
        for (cvm, traffic) in rows.iter().filter_map(logs::request) {
            let (target, reason) =
                match (AccessRequest::of(&traffic.decision), traffic.decision.target()) {
                    (Some(plea), _) => (plea.target, Some(plea.reason)),
                    (_, Some(target)) if traffic.blocked().is_some() => (target, None),
                    _ => continue,
                };
            let id = Hash::of(Domain::Body, format!("{cvm} {target}").as_bytes());
            let wish = self.0.entry(id).or_insert(Wish { id, cvm, target, reason: None, time: 0 });
            (wish.time, wish.reason) =
                (wish.time.max(traffic.decision.time), reason.or(wish.reason.take()));
        }
        if self.0.len() > 2 * KEPT {
            self.0 = self.0.drain().k_largest_by_key(KEPT, |(_, wish)| wish.rank()).collect();
        }
    }

    /// Those whose destination is still refused: the filed ones first, and then the newest.
    pub(crate) fn open(&self, policies: &mut Policies) -> Vec<Wish> {
        let open = self.0.values().filter(|it| policies.get(it.cvm).decide(&it.target).is_err());
        open.cloned().sorted_by_key(Wish::rank).rev().collect()
    }
}

impl Wish {
    fn rank(&self) -> (bool, Time, Hash) {
        (self.reason.is_some(), self.time, self.id)
    }

    /// The narrowest rule that grants it.
    pub(crate) fn rule(&self, policy: &Policy) -> Result<Rule> {
        let rule = umbra_rules::suggest([&self.target]).pop();
        match (policy.decide(&self.target), rule) {
            (Err(why), _) if why.reason == Reason::BlockedDestination => {
                bail!("{why}, and a block beats every allow; see `umbra profile remove-rule`")
            }
            (Err(why), _) if policy.is_guarded(&self.target) => {
                bail!("{why}; see `umbra profile edit`")
            }
            (_, Some(rule)) if !self.target.to_string().ends_with("/[hidden]") => Ok(rule),
            _ => bail!("no rule can name its path; choose one with `umbra profile allow --path`"),
        }
    }

    /// The open proposal that has that rule, if there is one.
    pub(crate) fn proposal(&self, ledger: &Ledger, rule: &Rule) -> Option<Hash> {
        let puts = |edit: &Edit| matches!(edit.item(), Some(Item::Allow(it)) if it == rule);
        let mut open = ledger.team()?.proposals.iter().map(|proposal| proposal.id);
        open.find(|id| match ledger.get(id).map(|record| record.act()) {
            Some(Act::AllowCvm(it)) => it.cvm == self.cvm && *it.rule == *rule,
            Some(Act::EditProfile(it)) => it.edits.iter().any(puts),
            _ => false,
        })
    }
}
