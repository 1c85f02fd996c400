//! Replaying the last week's requests against a change of policy, to see which would be decided differently.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;
use umbra_gateway::INTERNAL_HOST;
use umbra_ledger::act::Edit;
use umbra_ledger::{Act, Hash, ProfileId, Team, TeamProfile, Time, Version};
use umbra_rules::{Candidates, Policy, Reason, Rule, Target};
use umbra_store::LogFilter;

use super::Policies;
use crate::{Client, Result, logs};

const WEEK: Time = 7 * 86_400_000;

/// The team as it would be if the `act` of `record` passed, or `None` if the act changes no policy.
pub fn team_after(team: &Team, record: Hash, act: &Act) -> Option<Team> {
    let mut team = team.clone();
    match act {
        Act::CreateProfile(create) => {
            let id = ProfileId::of(record);
            let profile = TeamProfile {
                id,
                name: create.name.clone(),
                access: Default::default(),
                is_withdrawn: false,
                places: Default::default(),
            };
            team.profiles.insert(id, profile);
            edit(&mut team, id, &create.edits);
        }
        Act::EditProfile(it) => edit(&mut team, it.profile, &it.edits),
        Act::DeleteProfile(it) => drop(team.profiles.remove(&it.profile)),
        Act::SetAccess(it) => {
            let access = &mut team.profiles.get_mut(&it.profile)?.access;
            if it.allowed {
                access.insert(it.member)
            } else {
                access.remove(&it.member)
            };
        }
        Act::Attach(it) => {
            let attached = &mut team.cvms.get_mut(&it.cvm)?.profiles;
            attached.retain(|profile, _| !it.profiles.contains(profile));
            attached.extend(it.profiles.iter().filter(|_| it.attached).map(|id| (*id, true)));
        }
        Act::AllowCvm(it) => {
            let allowances = &mut team.cvms.get_mut(&it.cvm)?.allowances;
            allowances.retain(|(rule, _)| rule.id != it.rule.id);
            allowances.push(((*it.rule).clone(), it.until));
        }
        _ => return None,
    }
    Some(team)
}

/// Applies `edits` to a profile in a copy of the team's state. Nothing is signed.
pub fn edit(team: &mut Team, profile: ProfileId, edits: &[Edit]) {
    // A policy does not depend on who wrote an item, so any record and author will do.
    let record = team.id.record();
    let author = team.recovery.founding;
    let put =
        |edit: &Edit| (edit.key(), [Version { record, author, item: edit.item().cloned() }].into());
    if let Some(profile) = team.profiles.get_mut(&profile) {
        Arc::make_mut(&mut profile.places).extend(edits.iter().map(put));
    }
}

/// The requests that a change would decide differently, the most frequent first.
#[derive(Debug, Default, Serialize)]
pub struct Replay {
    /// How many requests were replayed.
    pub requests: usize,
    /// Those that would now be allowed.
    pub newly_allowed: Vec<Affected>,
    /// Those that would now be blocked.
    pub newly_blocked: Vec<Affected>,
    /// Those whose decision would now depend on the body, which the log does not keep.
    pub depends_on_body: Vec<Affected>,
}

/// One request of one CVM that a change affects.
#[derive(Debug, Serialize)]
pub struct Affected {
    /// The CVM's name.
    pub cvm: String,
    /// The method and URL.
    pub request: String,
    /// How often it was made.
    pub count: usize,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Allowed,
    Blocked,
    DependsOnBody(Vec<Rule>),
}

/// The verdicts under the old policy and the new. `logged` is the reason for which the gateway refused
/// the request. It stands in for what the log does not keep: the body, and the host's address.
fn verdicts(policies: [&Policy; 2], target: &Target, logged: Option<Reason>) -> [Verdict; 2] {
    let decided = policies.map(|policy| policy.decide(target).ok());
    let is_listed =
        |rules: &Candidates<'_>| rules.permit(None).is_ok_and(|it| it.private_host().is_some());
    let is_private =
        logged == Some(Reason::PrivateAddress) || decided[0].as_ref().is_some_and(is_listed);
    decided.map(|rules| match rules {
        _ if matches!(logged, Some(Reason::SecretDetected | Reason::BodyUnscannable)) => {
            Verdict::Blocked
        }
        Some(rules) if !rules.conditional().is_empty() => {
            Verdict::DependsOnBody(rules.conditional())
        }
        Some(rules) if is_listed(&rules) || (!is_private && rules.permit(None).is_ok()) => {
            Verdict::Allowed
        }
        _ => Verdict::Blocked,
    })
}

/// Decides the last week's requests under both states of the team.
pub async fn replay(client: &Client, before: Team, after: Team) -> Result<Replay> {
    let all = LogFilter::Traffic { cvms: None, host: None, blocked: false };
    let rows = logs::recent(client, all, client.now().saturating_sub(WEEK)).await?;
    let mut policies = [before, after].map(|team| Policies::new(team, client.now()));
    let mut replay = Replay::default();
    let mut affected = BTreeMap::<_, (Verdict, usize)>::new();
    for (cvm, traffic) in rows.iter().filter_map(logs::request) {
        let target = traffic.decision.target().filter(|_| traffic.decision.host != INTERNAL_HOST);
        let Some(target) = target else { continue };
        let logged = traffic.blocked().map(|(reason, _)| reason);
        let [old, new] = verdicts(policies.each_mut().map(|it| it.get(cvm)), &target, logged);
        replay.requests += 1;
        if old != new
            && let Some(cvm) = policies[0].team.cvms.get(&cvm)
        {
            affected.entry((client.cvm_name(cvm), target.to_string())).or_insert((new, 0)).1 += 1;
        }
    }
    for ((cvm, request), (new, count)) in
        affected.into_iter().sorted_by_key(|(_, it)| Reverse(it.1))
    {
        match new {
            Verdict::Allowed => &mut replay.newly_allowed,
            Verdict::Blocked => &mut replay.newly_blocked,
            Verdict::DependsOnBody(_) => &mut replay.depends_on_body,
        }
        .push(Affected { cvm, request, count });
    }
    Ok(replay)
}
