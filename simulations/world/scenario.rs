//! One seed's scenario: a team is founded, works through faults and attacks, and recovers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::act::{Attestation, CvmRole, SetThreshold};
use umbra_ledger::{SigningKey, TeamId};

use crate::actor::{self, Actor, Behaviour};
use crate::acts::{ALICE, DAVE, Genesis, Launched, MALLORY, PEOPLE};
use crate::disk::Disk;
use crate::node::Cvm;
use crate::{
    attacks, authority, faults, healing, impostors, promises, rng, trace, workload, years,
};

const FAULT_PHASE: Duration = Duration::from_secs(60);

/// The optional parts of a scenario, besides the faults that every scenario has.
pub(crate) struct Options {
    /// If set, the Byzantine node does not lie about time. Retention is promised against wrong
    /// clocks or against such lies, but not against both at once.
    pub(crate) has_wrong_clocks: bool,
    pub(crate) changes_retention: bool,
    pub(crate) terminates_a_node: bool,
}

static OPTIONS: OnceLock<Options> = OnceLock::new();

pub(crate) fn options() -> &'static Options {
    OPTIONS.get().unwrap()
}

pub(crate) async fn run(seed: u64) {
    if seed % 6 == 4 {
        return authority::run().await;
    } else if let extra @ 12.. = seed % 14 {
        return years::run(extra as usize - 11).await;
    }
    // Derive these from the seed, so that the first six seeds cover every combination.
    OPTIONS.get_or_init(|| Options {
        has_wrong_clocks: !seed.is_multiple_of(3),
        changes_retention: seed.is_multiple_of(2),
        terminates_a_node: seed % 3 == 1,
    });
    let attestation = if seed % 50 == 11 { Attestation::Tdx } else { Attestation::Emulated };
    let mut genesis = Genesis::new(attestation);
    let mut nodes = vec![
        ("gateway0", ALICE, CvmRole::Gateway, Behaviour::Stable),
        ("gateway1", ALICE, CvmRole::Gateway, Behaviour::Stable),
        ("dev0", DAVE, CvmRole::Dev, Behaviour::Stable),
    ];
    nodes.extend(rng::one_in(2).then_some(("dev1", DAVE, CvmRole::Dev, Behaviour::Transient)));
    nodes.extend(rng::one_in(2).then_some(("rogue", MALLORY, CvmRole::Dev, Behaviour::Byzantine)));
    let launch = |(name, owner, role, behaviour)| (genesis.launch(name, owner, role), behaviour);
    let launched = Vec::from_iter(nodes.into_iter().map(launch));
    let spare = genesis.launch("spare", DAVE, CvmRole::Dev);
    if rng::one_in(2) {
        genesis.sign(ALICE, SetThreshold { threshold: 2 });
    }
    let genesis = Arc::new(genesis);
    promises::enable(genesis.clone());

    start_devices(&genesis);
    launched.iter().for_each(|(cvm, behaviour)| boot(genesis.team, cvm, *behaviour));
    if options().has_wrong_clocks {
        // Set it before the first boot, so that the node never sees the right time.
        faults::set_clock_wrong_by_years(&actor::nodes().next().unwrap());
    }
    sleep(Duration::from_millis(1)).await;
    actor::at(ALICE).unwrap().sync_with(Some(PEOPLE.len()));
    sleep(rng::milliseconds(2_000..10_000)).await;
    if attestation == Attestation::Tdx {
        assert!(trace::counted("handshakes begun") > 0, "no emulated node has tried");
        return trace::count("TDX teams of emulated nodes");
    }

    if options().has_wrong_clocks {
        actor::all().filter(|_| rng::one_in(4)).for_each(|it| _ = faults::set_clock_wrong(&it));
    }
    // Each seed has its own weights, so that no kind of step always crowds out the others.
    let [workload, faults, attacks, impostors] = [4..12, 0..8, 0..4, 0..2].map(rng::within);
    let end = Instant::now() + FAULT_PHASE;
    while Instant::now() < end {
        match rng::within(0..workload + faults + attacks + impostors) {
            draw if draw < workload => workload::step(&genesis),
            draw if draw < workload + faults => faults::step(),
            draw if draw < workload + faults + attacks => attacks::step(&genesis),
            _ => impostors::step(genesis.team, &spare),
        }
        let longest = if rng::one_in(2) { 100 } else { 4_000 };
        sleep(rng::milliseconds(0..longest)).await;
    }
    faults::wait_until_over().await;
    healing::check(&genesis).await;
}

/// Starts each person's device.
pub(crate) fn start_devices(genesis: &Genesis) {
    let disk = actor::disk_with(genesis.team, genesis.raw());
    for (addr, (name, person)) in PEOPLE.iter().zip(&genesis.people).enumerate() {
        let behaviour = if addr == MALLORY { Behaviour::Byzantine } else { Behaviour::Stable };
        Actor::start(name, behaviour, genesis.team, person.key.clone(), None, disk.copy());
    }
}

/// Boots a CVM for the first time. Its seeds are the first two nodes, which are gateways.
pub(crate) fn boot(team: TeamId, launched: &Launched, behaviour: Behaviour) {
    let key = SigningKey::generate();
    let seeds = actor::nodes().take(2).map(|it| it.addr).collect();
    let cvm = Cvm { seeds, ..Cvm::new(&team, launched, &key) };
    Actor::start(&launched.name, behaviour, team, key, Some(cvm), Disk::default());
}
