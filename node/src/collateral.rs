//! Fetches collateral. A gateway does so daily for the whole team, and any node does so for its own
//! platform and its peers' when their collateral is about to expire or missing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};
use umbra_attest::Model;
use umbra_ledger::Pccs;
use umbra_ledger::act::{Attestation, CvmRole};

use crate::Node;
use crate::identity::Identity;

const DAILY: Duration = Duration::from_secs(86_400);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// When to fetch each model's collateral. It does no I/O.
#[derive(Debug, Default)]
struct Schedule(BTreeMap<Model, Fetch>);

#[derive(Debug)]
struct Fetch {
    due: Instant,
    /// The wait after the next failure.
    retry: Duration,
}

impl Schedule {
    /// The model that is due first, and when.
    fn next(&mut self, wanted: &BTreeSet<Model>, now: Instant) -> Option<(Model, Instant)> {
        let mut due = |it| self.0.entry(it).or_insert(Fetch { due: now, retry: FIRST_RETRY }).due;
        wanted.iter().map(|it| (*it, due(*it))).min_by_key(|(_, at)| *at)
    }

    fn note(&mut self, model: Model, fetched: bool, now: Instant) {
        self.0.entry(model).and_modify(|it| {
            *it = match fetched {
                true => Fetch { due: now + DAILY, retry: FIRST_RETRY },
                false => Fetch { due: now + it.retry, retry: (it.retry * 2).min(LONGEST_RETRY) },
            };
        });
    }
}

/// Runs for as long as the node does.
pub(crate) async fn refresh(node: &Node, identity: &Identity) {
    let mut team = node.replica.watch();
    let mut missed = node.mesh.missed_models();
    let mut schedule = Schedule::default();
    let mut source = None;
    loop {
        let current = team.borrow_and_update().clone();
        let pccs = current.as_ref().map_or(&identity.pccs, |team| &team.pccs).clone();
        let least = current.as_ref().map_or(0, |team| team.tcb.least_evaluation);
        let pccs = umbra_attest::source(pccs.as_ref(), identity.attestation);
        if source.replace((pccs.clone(), least)) != Some((pccs.clone(), least)) {
            schedule = Schedule::default();
        }
        let mut wanted = missed.borrow_and_update().clone();
        let held = node.replica.collateral().get();
        if pccs.is_some() && identity.role == CvmRole::Gateway {
            wanted.extend(identity.model);
            wanted.extend(current.iter().flat_map(|team| Model::in_use(team)));
        } else {
            wanted.extend(identity.model.filter(|it| held.expires_soon(*it, node.replica.now())));
        }
        let next = pccs.zip(schedule.next(&wanted, Instant::now()));
        let due = next.as_ref().map_or(Instant::now() + LONGEST_RETRY, |(_, (_, due))| *due);
        tokio::select! {
            () = sleep_until(due) => {}
            _ = team.changed() => continue,
            _ = missed.changed() => continue,
        }
        if let Some((pccs, (model, _))) = next {
            let fetched = fetch(node, identity.attestation, &pccs, model, least).await;
            let fetched = fetched.inspect_err(|error| tracing::warn!("{error}"));
            schedule.note(model, fetched.is_ok(), Instant::now());
        }
    }
}

async fn fetch(
    node: &Node,
    attestation: Attestation,
    pccs: &Pccs,
    model: Model,
    least: u32,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let root = node.replica.verifier().root(attestation);
    let file = node.replica.collateral();
    let least = file.get().wanted_evaluation(model, least, node.replica.now());
    let fetched = umbra_attest::fetch(root, pccs, model, least).await?;
    let newer = block_in_place(|| file.keep(&fetched))?;
    tracing::info!("fetched the collateral for platform {model}; {newer} documents were newer");
    Ok(())
}

#[cfg(test)]
mod tests {
    use umbra_ledger::Fmspc;

    use super::*;

    #[test]
    fn a_model_is_fetched_at_once_then_daily_and_after_a_failure_sooner() {
        let model = Model::server(Fmspc([1; 6]));
        let mut schedule = Schedule::default();
        let mut now = Instant::now();
        let mut waits = Vec::new();
        for fetched in [true, true, false, false, true, false].into_iter().chain([false; 12]) {
            let (_, due) = schedule.next(&[model].into(), now).unwrap();
            waits.push((due - now).as_secs());
            now = due;
            schedule.note(model, fetched, now);
        }
        assert_eq!(waits[..7], [0, 86_400, 86_400, 5, 10, 86_400, 5]);
        assert_eq!(waits.last(), Some(&3600));
    }
}
