//! What goes wrong by nobody's will.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep};
use umbra_store::AuditLog;

use crate::computer::DAWN;
use crate::net::{self, Place, Poor};
use crate::owed::{self, AUDIT, LEDGER, OUTBOX};
use crate::party::{self, Party, Running};
use crate::station::SILENCE;
use crate::{chance, story, trace};

/// No fault lasts longer, in milliseconds.
const LONGEST: u64 = 25_000;
const MONTH: u64 = 30 * 86_400_000;
const YEAR: u64 = 12 * MONTH;
/// The outbox's first line only names its format.
const OUTBOX_HEADER: u64 = 15;

/// Whether the next gateway to log a request is to be killed.
static IS_AMBUSH_SET: AtomicBool = AtomicBool::new(false);

/// How a boot ends.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Stop {
    Kill,
    PowerLoss,
    /// The disk is put back as it was at its backup.
    Restore,
    Damage,
    ForGood,
}

pub(crate) fn step() {
    inflict(chance::below(15));
}

/// A fault that takes nothing from a disk: of the network, a kill or a loss of power.
pub(crate) fn passing_step() {
    inflict(chance::pick([0, 1, 2, 8, 10]).unwrap());
}

fn inflict(kind: usize) {
    let victim = chance::pick(party::all()).unwrap();
    let length = chance::milliseconds(100..LONGEST);
    let until = Instant::now() + length;
    let fault = match kind {
        0 => {
            let (one, other): (Vec<_>, Vec<_>) =
                party::all().map(|it| it.place).partition(|_| chance::one_in(2));
            cut(&one, &other, length);
            cut(&other, &one, length);
            "partitions"
        }
        1 => {
            let others =
                Vec::from_iter(party::all().map(|it| it.place).filter(|_| !chance::one_in(3)));
            match chance::one_in(2) {
                true => cut(&[victim.place], &others, length),
                false => cut(&others, &[victim.place], length),
            }
            "one-way partitions"
        }
        2 | 3 => {
            let loss = 2 + chance::below(10);
            let delay = chance::within(1..2_000);
            net::spoil(victim.place, Poor { until, loss, delay });
            "lossy and slow lines"
        }
        4 if !story::plot().has_wrong_clocks => return,
        4 => {
            let skew = set_clock_wrong(&victim);
            if chance::one_in(4) {
                // It is 1970, until somebody notices.
                let computer = victim.computer.clone();
                computer.lock().skew = -(DAWN as i64);
                tokio::spawn(sleep(length).map(move |()| computer.lock().skew = skew));
            }
            "wrong clocks"
        }
        5 => {
            victim.computer.lock().full_until = Some(until);
            "full disks"
        }
        6 | 7 if victim.backup.lock().is_none() => {
            *victim.backup.lock() = Some(victim.computer.lock().disk.copy());
            "backups"
        }
        6 | 7 => return doom(victim, Stop::Restore),
        8 | 9 => return doom(victim, Stop::Kill),
        10 | 11 => return doom(victim, Stop::PowerLoss),
        12 => return IS_AMBUSH_SET.store(true, Ordering::Relaxed),
        _ => return doom(victim, Stop::Damage),
    };
    trace::say(format_args!("{fault}: {} for {length:?}", victim.name));
    trace::count(fault);
}

/// Says by how many milliseconds it is now ahead.
pub(crate) fn set_clock_wrong(victim: &Party) -> i64 {
    match chance::pick([Some(600_000), Some(MONTH), None]).unwrap() {
        Some(most) => shift_clock(victim, chance::within(0..most)),
        None => set_clock_wrong_by_years(victim),
    }
}

/// Further behind, the emulator's collateral would not be valid yet, and it would admit nobody.
pub(crate) fn set_clock_wrong_by_years(victim: &Party) -> i64 {
    trace::count("clocks wrong by years");
    shift_clock(victim, chance::within(2 * YEAR..6 * YEAR))
}

fn shift_clock(victim: &Party, milliseconds: u64) -> i64 {
    let skew = chance::pick([1, -1]).unwrap() * milliseconds as i64;
    trace::say(format_args!("the clock of {} is {} days ahead", victim.name, skew / 86_400_000));
    victim.computer.lock().skew = skew;
    skew
}

fn cut(from: &[Place], to: &[Place], length: Duration) {
    let ways = from.iter().flat_map(|from| to.iter().map(move |to| (*from, *to)));
    for (from, to) in ways.filter(|(from, to)| from != to) {
        net::cut(from, to, Instant::now() + length);
        if length > SILENCE {
            tokio::spawn(async move {
                sleep(SILENCE).await;
                for (here, there) in [(from, to), (to, from)] {
                    party::at(here)
                        .and_then(|it| it.running())
                        .inspect(|it| it.station.give_up_on(there));
                }
            });
        }
    }
}

/// The boot, or if there is none the next, ends at one of its next writes or within some seconds.
pub(crate) fn doom(victim: Arc<Party>, stop: Stop) {
    victim.stop.lock().get_or_insert(stop);
    victim.computer.lock().fuse = Some(chance::within(0..40));
    tokio::spawn(async move {
        while victim.stop.lock().is_some() && !victim.is_dismissed() {
            sleep(chance::milliseconds(0..4_000)).await;
            victim.stop.lock().inspect(|_| victim.halt());
        }
    });
}

/// An entry is in the journal alone for so short a time that a kill at random hardly ever meets one.
pub(crate) fn after_logging(gateway: Arc<Party>) {
    if IS_AMBUSH_SET.swap(false, Ordering::Relaxed) {
        trace::count("kills just after logging");
        doom(gateway.clone(), Stop::Kill);
        let wait = chance::milliseconds(0..AuditLog::BATCH_DELAY.as_millis() as u64);
        tokio::spawn(sleep(wait).map(move |()| gateway.halt()));
    }
}

impl Stop {
    /// Does its harm to the disk, and says how long the party stays down.
    pub(crate) fn befall(self, victim: &Party, last: Option<Arc<Running>>) -> Duration {
        trace::say(format_args!("{self:?} of {}", victim.name));
        match self {
            Self::ForGood => return Duration::from_millis(MONTH),
            Self::Kill => trace::count("kills"),
            Self::PowerLoss => {
                trace::count("losses of power");
                victim.computer.lock().disk.lose_power();
                owed::lost_power(victim.place);
            }
            Self::Restore => {
                trace::count("restored disks");
                victim.computer.lock().disk = victim.backup.lock().as_ref().unwrap().copy();
                owed::restored(victim);
            }
            Self::Damage => {
                let of_node = [LEDGER, AUDIT, "audit-1.journal.a", "audit-1.journal.b"];
                let files: &[_] = if victim.cvm.is_some() { &of_node } else { &[LEDGER, OUTBOX] };
                let file = files[chance::below(files.len())];
                if victim
                    .computer
                    .lock()
                    .disk
                    .spoil(file, if file == OUTBOX { OUTBOX_HEADER } else { 0 })
                {
                    trace::say(format_args!("its {file} is spoiled"));
                    trace::count("damaged files");
                    owed::spoiled(victim, file, last.as_deref());
                }
            }
        }
        let longest = if chance::one_in(2) { 1_000 } else { LONGEST };
        chance::milliseconds(0..longest)
    }
}

/// Waits until every fault is over. Clocks stay wrong.
pub(crate) async fn cease() {
    IS_AMBUSH_SET.store(false, Ordering::Relaxed);
    sleep(Duration::from_millis(LONGEST)).await;
    while party::all()
        .any(|it| !it.is_dismissed() && (it.stop.lock().is_some() || it.running().is_none()))
    {
        sleep(Duration::from_secs(1)).await;
    }
    trace::say("all is calm");
}
