//! What a change would do to the requests that sandboxes have lately made.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;
use umbra_gateway::INTERNAL_HOST;
use umbra_ledger::act::Edit;
use umbra_ledger::{Act, CvmId, Hash, ProfileId, Team, TeamProfile, Time, Version};
use umbra_rules::{Candidates, Policy, Reason, Rule, Target};
use umbra_store::LogFilter;

use crate::context::Session;
use crate::logs;
use crate::output::{self, counted, tame};

const WEEK: Time = 7 * 86_400_000;
/// How many of each kind are printed. JSON has them all.
const SHOWN: usize = 20;

/// The policy of each CVM in one state of the team, composed when it is first asked for.
pub(crate) struct Policies {
    pub(crate) team: Arc<Team>,
    composed: HashMap<CvmId, Policy>,
}

impl Policies {
    pub(crate) fn of(team: impl Into<Arc<Team>>) -> Self {
        Self { team: team.into(), composed: HashMap::new() }
    }

    pub(crate) fn get(&mut self, cvm: CvmId) -> &Policy {
        let compose = || Some(self.team.compose(self.team.cvms.get(&cvm)?, umbra_store::now()));
        self.composed.entry(cvm).or_insert_with(|| compose().unwrap_or_default())
    }
}

/// The team as it would be if `act`, in `record`, passed. `None` if that bears on no policy.
pub(crate) fn after(team: &Team, record: Hash, act: &Act) -> Option<Team> {
    let mut team = team.clone();
    match act {
        Act::CreateProfile(create) => {
            let name = create.name.clone();
            let (access, places) = Default::default();
            team.profiles.insert(
                ProfileId::of(record),
                TeamProfile {
                    id: ProfileId::of(record),
                    name,
                    access,
                    is_withdrawn: false,
                    places,
                },
            );
            edit(&mut team, ProfileId::of(record), &create.edits);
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

pub(crate) fn edit(team: &mut Team, profile: ProfileId, edits: &[Edit]) {
    // A policy takes no notice of who put a value.
    let record = team.id;
    let author = team.recovery.founding;
    if let Some(profile) = team.profiles.get_mut(&profile) {
        let put = |edit: &Edit| {
            (
                edit.key(),
                [Version { record: record.record(), author, item: edit.item().cloned() }].into(),
            )
        };
        Arc::make_mut(&mut profile.places).extend(edits.iter().map(put));
    }
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Replay {
    requests: usize,
    newly_allowed: Vec<Moved>,
    newly_blocked: Vec<Moved>,
    /// The log has no bodies.
    depends_on_body: Vec<Moved>,
}

#[derive(Debug, Serialize)]
struct Moved {
    cvm: String,
    request: String,
    count: usize,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Allowed,
    Blocked,
    DependsOnBody(Vec<Rule>),
}

/// Under the old policy and the new. `logged` is why the gateway refused the request, which may be
/// for something that the log does not keep.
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

impl Session<'_> {
    /// Decides the last week's requests under both teams. `None`, with a warning, without the log.
    pub(crate) async fn replay(&self, before: Team, after: Team) -> Option<Replay> {
        let wanted = LogFilter::Traffic { cvms: None, host: None, blocked: false };
        let rows = self.recent(wanted, umbra_store::now().saturating_sub(WEEK)).await;
        let rows = rows
            .inspect_err(|why| output::warn(format_args!("nothing is replayed: {why}")))
            .ok()?;
        let mut policies = [before, after].map(Policies::of);
        let mut replay = Replay::default();
        let mut moved = BTreeMap::<_, (Verdict, usize)>::new();
        for (cvm, traffic) in rows.iter().filter_map(logs::request) {
            let target =
                traffic.decision.target().filter(|_| traffic.decision.host != INTERNAL_HOST);
            let Some(target) = target else { continue };
            let logged = traffic.blocked().map(|(reason, _)| reason);
            let [old, new] = verdicts(policies.each_mut().map(|it| it.get(cvm)), &target, logged);
            replay.requests += 1;
            if old != new
                && let Some(cvm) = policies[0].team.cvms.get(&cvm)
            {
                moved.entry((self.cvm_name(cvm), target.to_string())).or_insert((new, 0)).1 += 1;
            }
        }
        for ((cvm, request), (new, count)) in
            moved.into_iter().sorted_by_key(|(_, it)| Reverse(it.1))
        {
            match new {
                Verdict::Allowed => &mut replay.newly_allowed,
                Verdict::Blocked => &mut replay.newly_blocked,
                Verdict::DependsOnBody(_) => &mut replay.depends_on_body,
            }
            .push(Moved { cvm, request, count });
        }
        Some(replay)
    }
}

impl std::fmt::Display for Replay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kinds = [
            ("Would newly pass", &self.newly_allowed),
            ("Would newly break", &self.newly_blocked),
            ("Would depend on the body", &self.depends_on_body),
        ];
        let same = if kinds.iter().all(|(_, all)| all.is_empty()) {
            " None would fare otherwise."
        } else {
            ""
        };
        write!(
            f,
            "Replayed {}, without the headers and bodies that patterns read.{same}",
            counted(self.requests, "request")
        )?;
        for (heading, all) in kinds.into_iter().filter(|(_, all)| !all.is_empty()) {
            write!(f, "\n{heading}:")?;
            for Moved { cvm, request, count } in all.iter().take(SHOWN) {
                write!(f, "\n{count:>6} x {} from {cvm}", tame(request))?;
            }
            if all.len() > SHOWN {
                write!(f, "\n         and {} more, which --json lists", all.len() - SHOWN)?;
            }
        }
        Ok(())
    }
}
