//! Fetching collateral: a gateway daily for the whole team, and any node for itself at need.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};
use umbra_attest::{INTEL_PCS, Model};
use umbra_ledger::act::{Attestation, CvmRole};

use crate::Node;
use crate::identity::Identity;

const DAILY: Duration = Duration::from_secs(86_400);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// When each model is next due, and how long the wait is after its next failure. No I/O.
#[derive(Debug, Default)]
struct Schedule(BTreeMap<Model, (Instant, Duration)>);

impl Schedule {
    /// The model that is due first, and when.
    fn next(&mut self, wanted: &BTreeSet<Model>, now: Instant) -> Option<(Model, Instant)> {
        let due = wanted.iter().map(|it| (*it, self.0.entry(*it).or_insert((now, FIRST_RETRY)).0));
        due.min_by_key(|(_, at)| *at)
    }

    fn note(&mut self, model: Model, fetched: bool, now: Instant) {
        self.0.entry(model).and_modify(|(due, retry)| {
            (*due, *retry) = match fetched {
                true => (now + DAILY, FIRST_RETRY),
                false => (now + *retry, (*retry * 2).min(LONGEST_RETRY)),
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
        let (pccs, least) = current.as_ref().map_or((identity.pccs.clone(), 0), |team| {
            (team.pccs.clone(), team.tcb.least_evaluation)
        });
        // Intel has nothing to say of emulated machines.
        let url = pccs.or((identity.attestation == Attestation::Tdx).then(|| INTEL_PCS.into()));
        if source.replace((url.clone(), least)) != Some((url.clone(), least)) {
            schedule = Schedule::default();
        }
        let mut wanted = missed.borrow_and_update().clone();
        let held = node.replica.collateral().get();
        if url.is_some() && identity.role == CvmRole::Gateway {
            wanted.extend(
                identity.model.into_iter().chain(current.iter().flat_map(|it| Model::in_use(it))),
            );
        } else {
            wanted.extend(identity.model.filter(|own| held.expires_soon(*own, umbra_store::now())));
        }
        let next = url.zip(schedule.next(&wanted, Instant::now()));
        let due = next.as_ref().map_or(Instant::now() + LONGEST_RETRY, |(_, (_, due))| *due);
        tokio::select! {
            () = sleep_until(due) => {}
            _ = team.changed() => continue,
            _ = missed.changed() => continue,
        }
        if let Some((url, (model, _))) = next {
            let fetched = fetch(node, identity.attestation, &url, model, least).await;
            let fetched = fetched.inspect_err(|error| tracing::warn!("{error}"));
            schedule.note(model, fetched.is_ok(), Instant::now());
        }
    }
}

async fn fetch(
    node: &Node,
    attestation: Attestation,
    url: &str,
    model: Model,
    least: u32,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let root = node.replica.verifier().root(attestation);
    let file = node.replica.collateral();
    let least = file.get().wanted_evaluation(model, least, umbra_store::now());
    let fetched = umbra_attest::fetch(root, url, model, least).await?;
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
