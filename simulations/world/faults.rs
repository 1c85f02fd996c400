//! Injects accidental faults: partitions, packet loss, wrong clocks, crashes and damaged disks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep};
use umbra_store::AuditLog;

use crate::actor::{self, Actor, Running};
use crate::computer::START;
use crate::durability::{self, AUDIT, LEDGER, OUTBOX};
use crate::endpoint::PING_TIMEOUT;
use crate::net::{self, Addr, Degraded};
use crate::{rng, scenario, trace};

/// The longest duration of a fault, in milliseconds.
const LONGEST: u64 = 25_000;
const MONTH: u64 = 30 * 86_400_000;
const YEAR: u64 = 12 * MONTH;
/// The outbox's first line only names its format.
const OUTBOX_HEADER: u64 = 15;

/// Whether the next gateway to log a request is to be killed.
static KILL_AFTER_LOGGING: AtomicBool = AtomicBool::new(false);

/// How a boot ends.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Stop {
    Kill,
    PowerLoss,
    /// The disk is restored from its backup.
    Restore,
    Damage,
    Permanent,
}

pub(crate) fn step() {
    inject(rng::below(15));
}

/// Injects a fault that destroys no synced data: a network fault, a kill or a power loss.
pub(crate) fn transient_step() {
    inject(rng::pick([0, 1, 2, 8, 10]).unwrap());
}

fn inject(kind: usize) {
    let victim = rng::pick(actor::all()).unwrap();
    let length = rng::milliseconds(100..LONGEST);
    let until = Instant::now() + length;
    let fault = match kind {
        0 => {
            let (one, other): (Vec<_>, Vec<_>) =
                actor::all().map(|it| it.addr).partition(|_| rng::one_in(2));
            cut(&one, &other, length);
            cut(&other, &one, length);
            "partitions"
        }
        1 => {
            let others = Vec::from_iter(actor::all().map(|it| it.addr).filter(|_| !rng::one_in(3)));
            match rng::one_in(2) {
                true => cut(&[victim.addr], &others, length),
                false => cut(&others, &[victim.addr], length),
            }
            "one-way partitions"
        }
        2 | 3 => {
            let loss = 2 + rng::below(10);
            let delay = rng::within(1..2_000);
            net::degrade(victim.addr, Degraded { until, loss, delay });
            "lossy and slow lines"
        }
        4 if !scenario::options().has_wrong_clocks => return,
        4 => {
            let skew = set_clock_wrong(&victim);
            if rng::one_in(4) {
                // Reset the clock to 1970 for the duration of the fault.
                let computer = victim.computer.clone();
                computer.lock().skew = -(START as i64);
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
        6 | 7 => return schedule_stop(victim, Stop::Restore),
        8 | 9 => return schedule_stop(victim, Stop::Kill),
        10 | 11 => return schedule_stop(victim, Stop::PowerLoss),
        12 => return KILL_AFTER_LOGGING.store(true, Ordering::Relaxed),
        _ => return schedule_stop(victim, Stop::Damage),
    };
    trace::log(format_args!("{fault}: {} for {length:?}", victim.name));
    trace::count(fault);
}

/// Returns how many milliseconds the clock is now ahead.
pub(crate) fn set_clock_wrong(victim: &Actor) -> i64 {
    match rng::pick([Some(600_000), Some(MONTH), None]).unwrap() {
        Some(most) => shift_clock(victim, rng::within(0..most)),
        None => set_clock_wrong_by_years(victim),
    }
}

/// At most six years: any further behind, the emulator's collateral would not be valid yet, and the
/// actor would admit nobody.
pub(crate) fn set_clock_wrong_by_years(victim: &Actor) -> i64 {
    trace::count("clocks wrong by years");
    shift_clock(victim, rng::within(2 * YEAR..6 * YEAR))
}

fn shift_clock(victim: &Actor, milliseconds: u64) -> i64 {
    let skew = rng::pick([1, -1]).unwrap() * milliseconds as i64;
    trace::log(format_args!("the clock of {} is {} days ahead", victim.name, skew / 86_400_000));
    victim.computer.lock().skew = skew;
    skew
}

fn cut(from: &[Addr], to: &[Addr], length: Duration) {
    let directions = from.iter().flat_map(|from| to.iter().map(move |to| (*from, *to)));
    for (from, to) in directions.filter(|(from, to)| from != to) {
        net::cut(from, to, Instant::now() + length);
        if length > PING_TIMEOUT {
            tokio::spawn(async move {
                sleep(PING_TIMEOUT).await;
                for (here, there) in [(from, to), (to, from)] {
                    actor::at(here)
                        .and_then(|it| it.running())
                        .inspect(|it| it.endpoint.time_out_links(there));
                }
            });
        }
    }
}

/// Ends the current boot, or else the next one, at one of its next writes or within a few seconds.
pub(crate) fn schedule_stop(victim: Arc<Actor>, stop: Stop) {
    victim.stop.lock().get_or_insert(stop);
    victim.computer.lock().writes_left = Some(rng::within(0..40));
    tokio::spawn(async move {
        while victim.stop.lock().is_some() && !victim.is_cvm_gone() {
            sleep(rng::milliseconds(0..4_000)).await;
            victim.stop.lock().inspect(|_| victim.halt());
        }
    });
}

/// Kills a gateway just after it has logged, if that fault is armed. An entry is in the journal
/// alone so briefly that a random kill would almost never hit that window.
pub(crate) fn after_logging(gateway: Arc<Actor>) {
    if KILL_AFTER_LOGGING.swap(false, Ordering::Relaxed) {
        trace::count("kills just after logging");
        schedule_stop(gateway.clone(), Stop::Kill);
        let wait = rng::milliseconds(0..AuditLog::BATCH_DELAY.as_millis() as u64);
        tokio::spawn(sleep(wait).map(move |()| gateway.halt()));
    }
}

impl Stop {
    /// Applies the fault to the disk, and returns how long the actor stays down.
    pub(crate) fn apply(self, victim: &Actor, last: Option<Arc<Running>>) -> Duration {
        trace::log(format_args!("{self:?} of {}", victim.name));
        match self {
            Self::Permanent => return Duration::from_millis(MONTH),
            Self::Kill => trace::count("kills"),
            Self::PowerLoss => {
                trace::count("losses of power");
                victim.computer.lock().disk.lose_power();
                durability::lost_power(victim.addr);
            }
            Self::Restore => {
                trace::count("restored disks");
                victim.computer.lock().disk = victim.backup.lock().as_ref().unwrap().copy();
                durability::restored(victim);
            }
            Self::Damage => {
                let of_node = [LEDGER, AUDIT, "audit-1.journal.a", "audit-1.journal.b"];
                let files: &[_] = if victim.cvm.is_some() { &of_node } else { &[LEDGER, OUTBOX] };
                let file = files[rng::below(files.len())];
                let first = if file == OUTBOX { OUTBOX_HEADER } else { 0 };
                if victim.computer.lock().disk.corrupt(file, first) {
                    trace::log(format_args!("its {file} is corrupted"));
                    trace::count("damaged files");
                    durability::corrupted(victim, file, last.as_deref());
                }
            }
        }
        let longest = if rng::one_in(2) { 1_000 } else { LONGEST };
        rng::milliseconds(0..longest)
    }
}

/// Waits until every fault is over. Clocks stay wrong.
pub(crate) async fn wait_until_over() {
    KILL_AFTER_LOGGING.store(false, Ordering::Relaxed);
    sleep(Duration::from_millis(LONGEST)).await;
    while actor::all()
        .any(|it| !it.is_cvm_gone() && (it.stop.lock().is_some() || it.running().is_none()))
    {
        sleep(Duration::from_secs(1)).await;
    }
    trace::log("all faults are over");
}
