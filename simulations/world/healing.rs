//! What must hold once the faults are over. The liar goes on lying.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::act::{Act, Approve, CvmRole, Power, SetPower};
use umbra_ledger::audit::{BootTracker, Chain, ChainError, Verifier};
use umbra_ledger::{CvmId, Hash, PublicKey, SigningKey, Team};
use umbra_mesh::Link;
use umbra_store::AuditLog;

use crate::acts::{self, ALICE, BOB, Founding, Value};
use crate::computer::DAWN;
use crate::faults::{self, Stop};
use crate::party::{self, Character, Party};
use crate::{chance, owed, story, trace, work};

/// How long the replicas may take to agree.
const PATIENCE: Duration = Duration::from_secs(180);

pub(crate) async fn check(founding: &Founding) {
    let team = agree().await;
    let logs = || members(&team).filter_map(|it| Some((it.running()?.log.clone()?, it)));
    until("the audit logs agree", || have_the_same_chains(&Vec::from_iter(logs()))).await;
    verify(&team, logs().map(|(log, _)| log));
    for gateway in members(&team).filter(|it| it.role() == Some(CvmRole::Gateway)) {
        owed::settle(&gateway.name, &gateway.running().unwrap());
    }

    let steady = || party::nodes().filter(|it| it.character == Character::Steady);
    let dev = steady().find(|it| it.role() == Some(CvmRole::Dev)).unwrap();
    if story::plot().changes_retention && !story::plot().has_wrong_clocks {
        entries_expire(&team, &dev).await;
    }
    if story::plot().ends_a_node {
        a_terminated_node_leaves_its_events(founding).await;
    }
    let lost = chance::pick(members(&team).filter(|it| it.cvm.is_some() && it.place != dev.place));
    faults::doom(lost.unwrap(), Stop::ForGood);
    sleep(Duration::from_secs(20)).await;
    for value in [Value::Allow, Value::Block] {
        enact(acts::edit(founding.profile, 0, value)).await;
        let forwarded = work::ask(dev.clone(), 0).await;
        assert_eq!(
            forwarded,
            Some(value == Value::Allow),
            "promise 8: without one node, after {value:?}"
        );
    }
    trace::count("teams healed");
}

/// Has Alice sign `act`, and Bob too if that is needed, and waits until every replica has it.
pub(crate) async fn enact(act: Act) -> Hash {
    let proposal = party::at(ALICE).unwrap().sign(|_| Some(act)).unwrap();
    // Only this one: an older proposal that passed now would conflict with it.
    if agree().await.proposals.iter().any(|it| it.id == proposal) {
        party::at(BOB).unwrap().sign(|_| Some(Approve { proposal }.into())).unwrap();
        agree().await;
    }
    proposal
}

/// Under right clocks, a request that is logged under a short period goes from every gateway.
async fn entries_expire(team: &Team, dev: &Arc<Party>) {
    enact(team.retention.change_to(10)).await;
    work::ask(dev.clone(), 0).await.expect("a healed team answers a request");
    let path = format!("/{}", trace::counted("requests made"));
    let holders = || {
        let gateways = members(team).filter(|it| it.role() == Some(CvmRole::Gateway));
        let traffic = gateways.map(|it| owed::traffic(&it.running().unwrap()));
        Vec::from_iter(traffic.map(|held| held.iter().any(|it| it.path == path)))
    };
    until("a gateway has the request", || holders().contains(&true)).await;
    until("the request has expired everywhere", || !holders().contains(&true)).await;
    trace::count("expiries awaited");

    // A longer period that comes in time saves a request. Dropping it would break the promise.
    enact(team.retention.change_to(30)).await;
    work::ask(dev.clone(), 0).await.expect("a healed team answers a request");
    enact(team.retention.change_to(400 * 86_400)).await;
    sleep(Duration::from_secs(50)).await;
}

/// Its links are closed before it learns why, and its last events reach the gateways all the same.
async fn a_terminated_node_leaves_its_events(founding: &Founding) {
    let alice = party::at(ALICE).unwrap();
    let ticket = SigningKey::generate();
    let launch = acts::launch("brief", CvmRole::Dev, founding.profile, &ticket);
    let cvm = alice.sign(|_| Some(launch)).unwrap();
    agree().await;
    story::boot(
        founding.team,
        ("brief", Character::Passing),
        (CvmId::of(cvm), CvmRole::Dev),
        &ticket,
    );
    let node = party::nodes().last().unwrap();
    until("the new node has a gateway", || {
        let is_gateway = |link: &Link| matches!(link.peer().node(), Some((_, CvmRole::Gateway)));
        node.running().is_some_and(|it| it.links.borrow().iter().any(is_gateway))
    })
    .await;
    let team = agree().await;
    enact(SetPower { cvm: CvmId::of(cvm), power: Power::Terminated }.into()).await;
    until("the terminated node has ended", || node.is_dismissed()).await;

    let mut endings = BootTracker::default();
    for log in members(&team).filter_map(|it| it.running()?.log.clone()) {
        for (chain, _) in chains(&log).into_iter().filter(|(it, _)| it.node == node.key.public()) {
            for segment in log.segments(&mut vec![(chain, 0)]).unwrap() {
                endings.note(&segment, &segment.entries().unwrap());
            }
        }
    }
    let is_whole = endings.knows(&node.key.public()) && endings.unfinished(|_| false).is_empty();
    assert!(is_whole, "promise 7: a node that ended in good order has taken events with it");
    trace::count("handovers checked");
}

/// The honest parties that are running, and have a place in the team.
pub(crate) fn members(team: &Team) -> impl Iterator<Item = Arc<Party>> {
    let has_place = |it: &Party| {
        it.cvm
            .as_ref()
            .is_none_or(|it| team.cvms.get(&it.id).is_some_and(|it| !it.is_decommissioned()))
    };
    party::all().filter(move |it| {
        it.character != Character::Dishonest && it.running().is_some() && has_place(it)
    })
}

pub(crate) async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "after {PATIENCE:?} of calm it is not so that {what}");
        sleep(Duration::from_secs(3)).await;
    }
    trace::say(what);
}

/// Has each device sync until all replicas are the same.
pub(crate) async fn agree() -> Arc<Team> {
    let mut agreed = None;
    let mut rounds = 0;
    until("the replicas agree", || {
        rounds += 1;
        for device in
            party::all().filter(|it| it.cvm.is_none() && it.character == Character::Steady)
        {
            let honest = party::nodes()
                .filter(|it| it.character == Character::Steady && it.running().is_some());
            device.sync_with(chance::pick(honest).map(|it| it.place).filter(|_| rounds % 4 == 0));
        }
        let is_settled = |party: &Party, team: &Team| {
            let is_listed =
                |it: &umbra_ledger::Cvm| it.node().is_some_and(|it| !it.addresses.is_empty());
            party.team().is_some_and(|it| it.heads == team.heads)
                && party.cvm.as_ref().is_none_or(|it| is_listed(&team.cvms[&it.id]))
        };
        agreed = party::at(ALICE)
            .unwrap()
            .team()
            .filter(|team| members(team).all(|it| is_settled(&it, team)));
        agreed.is_some()
    })
    .await;
    agreed.unwrap()
}

fn chains(log: &AuditLog) -> Vec<(Chain, u64)> {
    log.chains((0, 0)).unwrap().chains
}

fn with_checkpoints(log: &AuditLog) -> Vec<Chain> {
    let segments =
        chains(log).into_iter().flat_map(|(it, _)| log.segments(&mut vec![(it, 0)]).unwrap());
    segments.filter(|it| it.entries.is_none()).map(|it| it.chain).collect()
}

fn is_the_liars(key: &PublicKey) -> bool {
    party::nodes().any(|it| it.character == Character::Dishonest && it.key.public() == *key)
}

/// A gateway holds every chain, and a dev node the events and its own traffic.
fn have_the_same_chains(logs: &[(Arc<AuditLog>, Arc<Party>)]) -> bool {
    // A node refuses a checkpoint that comes too soon by its own clock.
    let disputed = logs.iter().filter(|_| story::plot().has_wrong_clocks);
    let disputed = BTreeSet::from_iter(disputed.flat_map(|(log, _)| with_checkpoints(log)));
    let honest = |log: &AuditLog| {
        let counts = |chain: &Chain| !is_the_liars(&chain.node) && !disputed.contains(chain);
        BTreeSet::from_iter(chains(log).into_iter().filter(|(chain, _)| counts(chain)))
    };
    let all = BTreeSet::from_iter(logs.iter().flat_map(|(log, _)| honest(log)));
    logs.iter().all(|(log, party)| {
        let cvm = party.cvm.as_ref().unwrap();
        let may_hold = |(it, _): &(Chain, u64)| {
            cvm.role == CvmRole::Gateway || it.subject.is_none_or(|it| it == cvm.id)
        };
        let held = honest(log);
        assert!(held.iter().all(may_hold), "promise 4: {} holds another CVM's traffic", party.name);
        held.into_iter().eq(all.iter().copied().filter(may_hold))
    })
}

/// No copy is broken, and a fork is found exactly where two copies differ.
fn verify(team: &Team, logs: impl Iterator<Item = Arc<AuditLog>>) {
    let mut verifier = Verifier::new(team, DAWN + trace::elapsed().as_millis() as u64);
    let mut first_seen = BTreeMap::new();
    for (replica, log) in logs.enumerate() {
        for (chain, _) in chains(&log) {
            for segment in log.segments(&mut vec![(chain, 0)]).unwrap() {
                let at = segment.heading.at.next;
                let differs =
                    *first_seen.entry((chain, at)).or_insert(segment.heading) != segment.heading;
                assert!(
                    !differs || is_the_liars(&chain.node),
                    "promise 7: an honest node's chain forks"
                );
                let expected = if differs { Err(ChainError::Fork(at)) } else { Ok(()) };
                let found = verifier.check(replica, &segment);
                if matches!(found, Err(ChainError::DroppedEarly(_)))
                    && story::plot().has_wrong_clocks
                {
                    // What a wrong clock has dated can look early. Each drop has been checked in true time.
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
