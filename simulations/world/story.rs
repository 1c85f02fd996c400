//! One seed's story: a team is founded, works through a storm of faults and cheats, and heals.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use umbra_ledger::act::{Attestation, CvmRole, SetThreshold};
use umbra_ledger::{CvmId, SigningKey, TeamId};

use crate::acts::{self, ALICE, DAVE, Founding, MALLORY, PEOPLE};
use crate::disk::Disk;
use crate::node::Cvm;
use crate::party::{self, Character, Party};
use crate::{authority, chance, cheats, faults, healing, impostors, promises, trace, work};

const STORM: Duration = Duration::from_secs(60);

/// What a story is about, besides the faults that every one has.
pub(crate) struct Plot {
    /// Where clocks go wrong, the liar does not lie about time: the promise is against either alone.
    pub(crate) has_wrong_clocks: bool,
    pub(crate) changes_retention: bool,
    pub(crate) ends_a_node: bool,
}

static PLOT: OnceLock<Plot> = OnceLock::new();

pub(crate) fn plot() -> &'static Plot {
    PLOT.get().unwrap()
}

pub(crate) async fn tell(seed: u64) {
    if seed % 6 == 4 {
        return authority::tell().await;
    }
    // Not by chance, so that any six seeds in a row have every mix.
    PLOT.get_or_init(|| Plot {
        has_wrong_clocks: !seed.is_multiple_of(3),
        changes_retention: seed.is_multiple_of(2),
        ends_a_node: seed % 3 == 1,
    });
    let attestation = if seed % 50 == 11 { Attestation::Tdx } else { Attestation::Emulated };
    let mut founding = Founding::new(attestation);
    let mut cast = vec![
        ("gateway0", ALICE, CvmRole::Gateway, Character::Steady),
        ("gateway1", ALICE, CvmRole::Gateway, Character::Steady),
        ("dev0", DAVE, CvmRole::Dev, Character::Steady),
    ];
    cast.extend(chance::one_in(2).then_some(("dev1", DAVE, CvmRole::Dev, Character::Passing)));
    cast.extend(chance::one_in(2).then_some(("liar", MALLORY, CvmRole::Dev, Character::Dishonest)));
    let mut launch = |name, owner, role| {
        let ticket = SigningKey::generate();
        (founding.sign(owner, acts::launch(name, role, founding.profile, &ticket)), ticket)
    };
    let launched =
        Vec::from_iter(cast.iter().map(|(name, owner, role, _)| launch(name, *owner, *role)));
    let spare = launch("spare", DAVE, CvmRole::Dev);
    if chance::one_in(2) {
        founding.sign(ALICE, SetThreshold { threshold: 2 });
    }
    let founding = Arc::new(founding);
    promises::hold_to(founding.clone());

    seat_people(&founding);
    for ((name, _, role, character), (id, ticket)) in cast.into_iter().zip(launched) {
        boot(founding.team, (name, character), (CvmId::of(id), role), &ticket);
    }
    if plot().has_wrong_clocks {
        // From its first boot, so that it has never seen the right time.
        faults::set_clock_wrong_by_years(&party::nodes().next().unwrap());
    }
    sleep(Duration::from_millis(1)).await;
    party::at(ALICE).unwrap().sync_with(Some(PEOPLE.len()));
    sleep(chance::milliseconds(2_000..10_000)).await;
    if attestation == Attestation::Tdx {
        assert!(trace::counted("handshakes begun") > 0, "no emulated node has tried");
        return trace::count("TDX teams of emulated nodes");
    }

    if plot().has_wrong_clocks {
        party::all().filter(|_| chance::one_in(4)).for_each(|it| _ = faults::set_clock_wrong(&it));
    }
    // Each seed has a mix of its own, so that no kind of step always crowds out the rest.
    let [work, faults, cheats, impostors] = [4..12, 0..8, 0..4, 0..2].map(chance::within);
    let calm = Instant::now() + STORM;
    while Instant::now() < calm {
        match chance::within(0..work + faults + cheats + impostors) {
            roll if roll < work => work::step(&founding),
            roll if roll < work + faults => faults::step(),
            roll if roll < work + faults + cheats => cheats::step(&founding),
            _ => impostors::step(founding.team, &(CvmId::of(spare.0), spare.1.clone())),
        }
        let longest = if chance::one_in(2) { 100 } else { 4_000 };
        sleep(chance::milliseconds(0..longest)).await;
    }
    faults::cease().await;
    healing::check(&founding).await;
}

/// Starts each person's device.
pub(crate) fn seat_people(founding: &Founding) {
    let disk = party::disk_with(founding.team, founding.raw());
    for (place, (name, person)) in PEOPLE.iter().zip(&founding.people).enumerate() {
        let character = if place == MALLORY { Character::Dishonest } else { Character::Steady };
        Party::start((name, character), (founding.team, person.key.clone()), None, disk.copy());
    }
}

/// Boots a CVM for the first time. Its ticket names the first two gateways, where they are older.
pub(crate) fn boot(
    team: TeamId,
    who: (&str, Character),
    cvm: (CvmId, CvmRole),
    ticket: &SigningKey,
) {
    let key = SigningKey::generate();
    let seeds = party::nodes().take(2).map(|it| it.place).collect();
    let cvm = Cvm { seeds, ..Cvm::new(&team, cvm, [ticket, &key]) };
    Party::start(who, (team, key), Some(cvm), Disk::default());
}
