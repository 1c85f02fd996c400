//! A scenario about years of use: runs end, edits are replaced, and checkpoints drop both. Meanwhile
//! a laptop is away, dropped records are replayed, and an admin tries checkpoints of her own.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use umbra_ledger::act::*;
use umbra_ledger::{CvmId, Hash, Ledger, RawRecord, SigningKey, Team};

use crate::actor::{self, Actor, Behaviour};
use crate::acts::{self, ALICE, BOB, DAVE, Genesis, Launched, MALLORY, Value};
use crate::computer::START;
use crate::healing::{alices_team, apply_everywhere, check_everywhere, converge, until};
use crate::{faults, rng, scenario, trace};

/// The rule that is edited all the time.
const BUSY: usize = 0;
/// The rule that the laptop blocks while it is away.
const NARROWED: usize = 1;
/// The rule that it allows.
const WIDENED: usize = 2;
/// Replicas drop this many ended runs at once.
const RUNS: usize = 8;
/// Longer than any replica keeps an ended run.
const LINGER: Duration = Duration::from_secs(130);

struct Scenario {
    genesis: Genesis,
    dev: CvmId,
}

pub(crate) async fn run(threshold: usize) {
    let scenario = Scenario::start(threshold);
    sleep(Duration::from_millis(1)).await;
    converge().await;
    checkpoint().await;
    scenario.dropped_records_stay_dropped().await;
    scenario.a_laptop_comes_back().await;
    scenario.a_newcomer_starts_from_the_checkpoint().await;
    scenario.mallory_signs_checkpoints_alone().await;
}

impl Scenario {
    fn start(threshold: usize) -> Self {
        let mut genesis = Genesis::new(Attestation::Emulated);
        let nodes = [
            genesis.launch("gateway0", ALICE, CvmRole::Gateway),
            genesis.launch("gateway1", ALICE, CvmRole::Gateway),
            genesis.launch("dev0", DAVE, CvmRole::Dev),
        ];
        genesis.sign(ALICE, acts::edit(genesis.profile, NARROWED, Value::Allow));
        genesis.sign(ALICE, SetThreshold { threshold: threshold as _ });
        scenario::start_devices(&genesis);
        nodes.iter().for_each(|cvm| scenario::boot(genesis.team, cvm, Behaviour::Stable));
        Self { genesis, dev: nodes[2].id }
    }

    async fn dropped_records_stay_dropped(&self) {
        self.edit_for_a_while().await;
        checkpoint().await;
        let before = kinds();
        let allow = raw(self.edit(BUSY, Value::Allow).await);
        let (run, launch) = self.run_to_its_end().await;
        for _ in 1..RUNS {
            self.run_to_its_end().await;
        }
        sleep(LINGER).await;
        self.edit_for_a_while().await;
        checkpoint().await;
        checkpoint().await;
        assert_eq!(kinds(), before, "the ledger has grown with the team's history");
        let is_logged = |node: Arc<Actor>| {
            let log = node.running()?.log.clone()?;
            log.ended_cvms_with(&[run.record()].into()).ok()?.pop()
        };
        assert!(actor::nodes().find_map(is_logged).is_some(), "promise 7: a run has left no trace");

        offer(vec![launch]).await;
        offer(vec![allow]).await;
        check_everywhere("a dropped record has come back", |team| {
            let is_running = team.cvms.get(&run).is_some_and(|it| it.should_run());
            !is_running && !self.allows(team, BUSY) && team.proposals.is_empty()
        });
        trace::count("replays refused");
    }

    async fn a_laptop_comes_back(&self) {
        let laptop = catch_up(MALLORY).await;
        let queue =
            |rule, value| laptop.sign(|_| Some(acts::edit(self.genesis.profile, rule, value)));
        queue(NARROWED, Value::Block).unwrap();
        let proposal = queue(WIDENED, Value::Allow).unwrap();
        for _ in 0..rng::within(1..4) {
            self.edit_for_a_while().await;
            checkpoint().await;
        }
        catch_up(MALLORY).await;
        converge().await;
        check_everywhere("a laptop's block is lost", |team| !self.allows(team, NARROWED));
        check_everywhere("a laptop's old allow is not a proposal", |team| {
            !self.allows(team, WIDENED) && team.proposals.iter().any(|it| it.id == proposal)
        });
        checkpoint().await;
        for admin in [ALICE, BOB].into_iter().take(alices_team().threshold) {
            device(admin).sign(|_| Some(Approve { proposal }.into()));
            converge().await;
        }
        check_everywhere("a laptop's allow is lost", |team| self.allows(team, WIDENED));
        trace::count("laptops caught up");
    }

    async fn a_newcomer_starts_from_the_checkpoint(&self) {
        let node = self.boot("newcomer", None).await;
        assert!(node.team().unwrap().checkpoints.time.is_some());
        check_everywhere("a checkpoint has changed a policy", |team| {
            [BUSY, NARROWED, WIDENED].map(|rule| self.allows(team, rule)) == [false, false, true]
        });
    }

    async fn mallory_signs_checkpoints_alone(&self) {
        let mallory = catch_up(MALLORY).await;
        let member = self.genesis.people[MALLORY].id;
        let everything = || mallory.running().unwrap().replica.export().unwrap();
        if alices_team().threshold > 1 {
            let base = alices_team().checkpoints.time;
            mallory.sign(|_| Some(Ledger::checkpoint())).unwrap();
            offer(everything()).await;
            check_everywhere("one admin's checkpoint is a base", |it| it.checkpoints.time == base);
        }
        apply_everywhere(RemoveMember { member }.into()).await;
        mallory.sign(|_| Some(acts::edit(self.genesis.profile, BUSY, Value::Allow))).unwrap();
        mallory.sign(|_| Some(Ledger::checkpoint())).unwrap();
        for _ in 0..2 {
            offer(everything()).await;
            check_everywhere("a checkpoint has undone a removal", |team| {
                team.members[&member].role.is_none()
                    && team.checkpoints.void.is_none()
                    && !self.allows(team, BUSY)
            });
            checkpoint().await;
        }
        trace::count("forged checkpoints refused");
    }

    fn allows(&self, team: &Team, rule: usize) -> bool {
        team.policy_for(&self.dev, START).unwrap().decide(&acts::target(rule)).is_ok()
    }

    async fn edit(&self, rule: usize, value: Value) -> Hash {
        apply_everywhere(acts::edit(self.genesis.profile, rule, value)).await
    }

    async fn edit_for_a_while(&self) {
        for value in [Value::Block, Value::Allow, Value::Removed] {
            self.edit(BUSY, value).await;
        }
    }

    /// Dave launches a CVM, and its node joins the mesh.
    async fn boot(&self, name: &str, expires: Option<u64>) -> Arc<Actor> {
        let ticket = SigningKey::generate();
        let Act::Launch(launch) = acts::launch(name, CvmRole::Dev, self.genesis.profile, &ticket)
        else {
            unreachable!()
        };
        let id =
            CvmId::of(device(DAVE).sign(|_| Some(Launch { expires, ..launch }.into())).unwrap());
        converge().await;
        let cvm = Launched { name: name.into(), id, role: CvmRole::Dev, ticket };
        scenario::boot(self.genesis.team, &cvm, Behaviour::Transient);
        let node = actor::nodes().last().unwrap();
        until("the new node has a gateway", || node.has_gateway()).await;
        converge().await;
        node
    }

    /// Returns the run's CVM and its launch.
    async fn run_to_its_end(&self) -> (CvmId, RawRecord) {
        let node = self.boot("run", Some(START + 86_400_000)).await;
        let cvm = node.cvm.as_ref().unwrap().id;
        let launch = raw(cvm.record());
        device(DAVE).sign(|_| Some(SetPower { cvm, power: Power::Terminated }.into())).unwrap();
        device(DAVE).sync_with(Some(actor::nodes().next().unwrap().addr));
        until("the run's node has ended", || node.is_cvm_gone()).await;
        converge().await;
        (cvm, launch)
    }
}

/// The admins sign a checkpoint, as their devices do when they sync, and it spreads under faults.
async fn checkpoint() {
    let before = converge().await;
    let proposal = device(ALICE).sign(|_| Some(Ledger::checkpoint())).unwrap();
    if before.threshold > 1 {
        converge().await;
        let replica = device(BOB).running().unwrap().replica.clone();
        let is_the_same = replica.ledger().unwrap().would_make(&proposal, replica.now());
        assert!(is_the_same, "promise 6: two admins make different checkpoints");
        device(BOB).sign(|_| Some(Approve { proposal }.into())).unwrap();
    }
    [ALICE, BOB].iter().for_each(|admin| device(*admin).sync_with(None));
    for _ in 0..rng::within(0..3) {
        faults::transient_step();
        sleep(rng::milliseconds(0..2_000)).await;
    }
    faults::wait_until_over().await;
    converge().await;
    check_everywhere("a checkpoint is not the base", |team| {
        team.checkpoints.time > before.checkpoints.time && team.checkpoints.void.is_none()
    });
    trace::count("checkpoints signed");
}

/// Gives every node `records`, which it may refuse.
async fn offer(records: Vec<RawRecord>) {
    for node in actor::nodes().filter_map(|it| it.running()) {
        let _ = node.replica.ingest(records.clone());
    }
    converge().await;
}

/// Syncs a device until it has delivered its records and has the team's.
async fn catch_up(person: usize) -> Arc<Actor> {
    let laptop = device(person);
    until("the laptop has caught up", || {
        let is_level = laptop.running().is_some_and(|it| it.replica.queued().is_empty())
            && laptop.team().is_some_and(|it| it.heads == alices_team().heads);
        if !is_level {
            laptop.sync_with(actor::nodes().next().map(|it| it.addr));
            device(ALICE).sync_with(None);
        }
        is_level
    })
    .await;
    laptop
}

fn device(person: usize) -> Arc<Actor> {
    actor::at(person).unwrap()
}

fn raw(record: Hash) -> RawRecord {
    device(ALICE).running().unwrap().replica.ledger().unwrap().get(&record).unwrap().raw().clone()
}

/// The kind of each record that Alice's device holds.
fn kinds() -> Vec<String> {
    let replica = device(ALICE).running().unwrap().replica.clone();
    let mut kinds = Vec::from_iter(replica.ledger().unwrap().records().map(|it| it.kind().into()));
    kinds.sort();
    kinds
}
