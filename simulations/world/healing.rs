//! Checks that the team converges once the faults are over. The Byzantine node keeps misbehaving.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::act::{Act, Approve, CvmRole, Power, SetPower};
use umbra_ledger::audit::{BootTracker, Chain, ChainError, Verifier};
use umbra_ledger::{CvmId, Hash, PublicKey, SigningKey, Team};
use umbra_store::AuditLog;

use crate::actor::{self, Actor, Behaviour};
use crate::acts::{self, ALICE, BOB, Genesis, Launched, Value};
use crate::computer::START;
use crate::faults::{self, Stop};
use crate::{durability, rng, scenario, trace, workload};

/// How long a condition may take to become true.
const TIMEOUT: Duration = Duration::from_secs(180);

pub(crate) async fn check(genesis: &Genesis) {
    let team = converge().await;
    let logs = || members(&team).filter_map(|it| Some((it.running()?.log.clone()?, it)));
    until("the audit logs agree", || have_the_same_chains(&team, &Vec::from_iter(logs()))).await;
    verify(&team, logs().map(|(log, _)| log));
    for gateway in members(&team).filter(|it| it.role() == Some(CvmRole::Gateway)) {
        durability::check_healed(&gateway.name, &gateway.running().unwrap());
    }

    let stable = || actor::nodes().filter(|it| it.behaviour == Behaviour::Stable);
    let dev = stable().find(|it| it.role() == Some(CvmRole::Dev)).unwrap();
    if scenario::options().changes_retention && !scenario::options().has_wrong_clocks {
        entries_expire(&team, &dev).await;
    }
    if scenario::options().terminates_a_node {
        a_terminated_node_leaves_its_events(genesis).await;
    }
    let lost = rng::pick(members(&team).filter(|it| it.cvm.is_some() && it.addr != dev.addr));
    faults::schedule_stop(lost.unwrap(), Stop::Permanent);
    sleep(Duration::from_secs(20)).await;
    for value in [Value::Allow, Value::Block] {
        apply_everywhere(acts::edit(genesis.profile, 0, value)).await;
        let allowed = workload::send_request(dev.clone(), 0).await;
        assert_eq!(allowed, Some(value == Value::Allow), "promise 8: with a node lost, {value:?}");
    }
    trace::count("teams healed");
}

/// Alice signs `act`, and Bob approves it if that is needed. Waits until every replica has it.
pub(crate) async fn apply_everywhere(act: Act) -> Hash {
    let proposal = actor::at(ALICE).unwrap().sign(|_| Some(act)).unwrap();
    // Approve only this proposal: an older one that passed now could conflict with it.
    if converge().await.proposals.iter().any(|it| it.id == proposal) {
        actor::at(BOB).unwrap().sign(|_| Some(Approve { proposal }.into())).unwrap();
        converge().await;
    }
    proposal
}

/// Checks that, with correct clocks, every gateway drops a request that was logged under a short
/// period.
async fn entries_expire(team: &Team, dev: &Arc<Actor>) {
    apply_everywhere(team.retention.change_to(10)).await;
    workload::send_request(dev.clone(), 0).await.expect("a healed team answers a request");
    let path = format!("/{}", trace::counted("requests made"));
    let holders = || {
        let gateways = members(team).filter(|it| it.role() == Some(CvmRole::Gateway));
        let traffic = gateways.map(|it| durability::traffic(&it.running().unwrap()));
        Vec::from_iter(traffic.map(|held| held.iter().any(|it| it.path == path)))
    };
    until("a gateway has the request", || holders().contains(&true)).await;
    until("the request has expired everywhere", || !holders().contains(&true)).await;
    trace::count("expiries awaited");

    // Lengthening the period in time must keep a request. `retention.rs` fails if it is dropped.
    apply_everywhere(team.retention.change_to(30)).await;
    workload::send_request(dev.clone(), 0).await.expect("a healed team answers a request");
    apply_everywhere(team.retention.change_to(400 * 86_400)).await;
    sleep(Duration::from_secs(50)).await;
}

/// Checks that a terminated node's last events reach the gateways, although its links are closed
/// before it learns of the termination.
async fn a_terminated_node_leaves_its_events(genesis: &Genesis) {
    let alice = actor::at(ALICE).unwrap();
    let ticket = SigningKey::generate();
    let launch = acts::launch("brief", CvmRole::Dev, genesis.profile, &ticket);
    let id = CvmId::of(alice.sign(|_| Some(launch)).unwrap());
    converge().await;
    let cvm = Launched { name: "brief".into(), id, role: CvmRole::Dev, ticket };
    scenario::boot(genesis.team, &cvm, Behaviour::Transient);
    let node = actor::nodes().last().unwrap();
    until("the new node has a gateway", || node.has_gateway()).await;
    let team = converge().await;
    apply_everywhere(SetPower { cvm: id, power: Power::Terminated }.into()).await;
    until("the terminated node has ended", || node.is_cvm_gone()).await;

    let mut endings = BootTracker::default();
    for log in members(&team).filter_map(|it| it.running()?.log.clone()) {
        for (chain, _) in chains(&log).into_iter().filter(|(it, _)| it.node == node.key.public()) {
            for segment in log.segments(&mut vec![(chain, 0)]).unwrap() {
                endings.note(&segment, &segment.entries().unwrap());
            }
        }
    }
    let is_whole = endings.knows(&node.key.public()) && endings.unfinished(|_| false).is_empty();
    assert!(is_whole, "promise 7: events were lost although their node shut down cleanly");
    trace::count("handovers checked");
}

/// The honest actors that are running and still belong to the team.
pub(crate) fn members(team: &Team) -> impl Iterator<Item = Arc<Actor>> {
    let belongs = |it: &Actor| {
        it.cvm
            .as_ref()
            .is_none_or(|it| team.cvms.get(&it.id).is_some_and(|it| !it.is_decommissioned()))
    };
    actor::all().filter(move |it| {
        it.behaviour != Behaviour::Byzantine && it.running().is_some() && belongs(it)
    })
}

pub(crate) fn alices_team() -> Arc<Team> {
    actor::at(ALICE).unwrap().team().unwrap()
}

#[track_caller]
pub(crate) fn check_everywhere(violation: &str, holds: impl Fn(&Team) -> bool) {
    for actor in members(&alices_team()) {
        let name = &actor.name;
        assert!(actor.team().is_some_and(|it| holds(&it)), "promise 5: at {name}, {violation}");
    }
}

pub(crate) async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out after {TIMEOUT:?} waiting until {what}");
        sleep(Duration::from_secs(3)).await;
    }
    trace::log(what);
}

/// Syncs the devices until all replicas are the same.
pub(crate) async fn converge() -> Arc<Team> {
    let mut agreed = None;
    let mut rounds = 0;
    until("the replicas agree", || {
        rounds += 1;
        for device in
            actor::all().filter(|it| it.cvm.is_none() && it.behaviour == Behaviour::Stable)
        {
            let honest = actor::nodes()
                .filter(|it| it.behaviour == Behaviour::Stable && it.running().is_some());
            device.sync_with(rng::pick(honest).map(|it| it.addr).filter(|_| rounds % 4 == 0));
        }
        let is_settled = |actor: &Actor, team: &Team| {
            let is_listed =
                |it: &umbra_ledger::Cvm| it.node().is_some_and(|it| !it.addresses.is_empty());
            actor.team().is_some_and(|it| it.heads == team.heads)
                && actor.cvm.as_ref().is_none_or(|it| is_listed(&team.cvms[&it.id]))
        };
        agreed = actor::at(ALICE)
            .unwrap()
            .team()
            .filter(|team| members(team).all(|it| is_settled(&it, team)));
        agreed.is_some()
    })
    .await;
    agreed.unwrap()
}

fn chains(log: &AuditLog) -> Vec<(Chain, u64)> {
    log.chains(Default::default()).unwrap().chains
}

fn with_checkpoints(log: &AuditLog) -> Vec<Chain> {
    let segments =
        chains(log).into_iter().flat_map(|(it, _)| log.segments(&mut vec![(it, 0)]).unwrap());
    segments.filter(|it| it.entries.is_none()).map(|it| it.chain).collect()
}

fn is_byzantine(key: &PublicKey) -> bool {
    actor::nodes().any(|it| it.behaviour == Behaviour::Byzantine && it.key.public() == *key)
}

/// A gateway holds every chain. A dev node holds its own traffic, and its own events or all events.
fn have_the_same_chains(team: &Team, logs: &[(Arc<AuditLog>, Arc<Actor>)]) -> bool {
    // A node refuses a checkpoint that comes too soon by its own clock.
    let disputed = logs.iter().filter(|_| scenario::options().has_wrong_clocks);
    let disputed = BTreeSet::from_iter(disputed.flat_map(|(log, _)| with_checkpoints(log)));
    let honest = |log: &AuditLog| {
        let counts = |chain: &Chain| !is_byzantine(&chain.node) && !disputed.contains(chain);
        BTreeSet::from_iter(chains(log).into_iter().filter(|(chain, _)| counts(chain)))
    };
    let all = BTreeSet::from_iter(logs.iter().flat_map(|(log, _)| honest(log)));
    logs.iter().all(|(log, actor)| {
        let cvm = actor.cvm.as_ref().unwrap();
        let may_hold = |(it, _): &(Chain, u64)| {
            cvm.role == CvmRole::Gateway || it.subject.is_none_or(|it| it == cvm.id)
        };
        let held = honest(log);
        assert!(held.iter().all(may_hold), "promise 4: {} holds another CVM's traffic", actor.name);
        let keeps_all = cvm.role == CvmRole::Gateway || team.keeps_all_events(&team.cvms[&cvm.id]);
        let is_due = |(it, _): &(Chain, u64)| {
            keeps_all || it.subject.is_some() || it.node == actor.key.public()
        };
        all.iter().copied().filter(may_hold).filter(is_due).all(|it| held.contains(&it))
    })
}

/// Checks that no copy of a chain is broken, and that a fork is reported exactly where two copies
/// differ.
fn verify(team: &Team, logs: impl Iterator<Item = Arc<AuditLog>>) {
    let mut verifier = Verifier::new(team, START + trace::elapsed().as_millis() as u64);
    let mut first_seen = BTreeMap::new();
    for (replica, log) in logs.enumerate() {
        for (chain, _) in chains(&log) {
            for segment in log.segments(&mut vec![(chain, 0)]).unwrap() {
                let at = segment.heading.at.next;
                let differs =
                    *first_seen.entry((chain, at)).or_insert(segment.heading) != segment.heading;
                assert!(
                    !differs || is_byzantine(&chain.node),
                    "promise 7: an honest node's chain forks"
                );
                let expected = if differs { Err(ChainError::Fork(at)) } else { Ok(()) };
                let found = verifier.check(replica, &segment);
                if matches!(found, Err(ChainError::DroppedEarly(_)))
                    && scenario::options().has_wrong_clocks
                {
                    // A checkpoint dated by a wrong clock can look early. `retention.rs` has
                    // checked each drop against the true time.
                    break;
                }
                assert_eq!(found, expected, "promise 7");
                trace::count(if differs { "forks detected" } else { "segments verified" });
                if differs {
                    break;
                }
            }
        }
    }
}
