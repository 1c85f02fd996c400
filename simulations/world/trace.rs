//! The output of a run: its trace, its counters, and a digest of every byte sent.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;

static START: OnceLock<Instant> = OnceLock::new();
static COUNTS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());
static DIGEST: Mutex<u64> = Mutex::new(0);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) counts: BTreeMap<String, u64>,
    pub(crate) digest: u64,
}

/// Starts the clock, and adds the nodes' own logs to the trace at the level in `UMBRA_LOG`.
pub(crate) fn start() {
    START.set(Instant::now()).unwrap();
    let timer: fn(&mut Writer<'_>) -> _ = |to| write!(to, "{:8.3}", elapsed().as_secs_f64());
    let level = crate::setting("UMBRA_LOG").map_or(LevelFilter::INFO, |it| it.parse().unwrap());
    tracing_subscriber::fmt().with_max_level(level).with_timer(timer).with_target(false).init();
}

pub(crate) fn elapsed() -> Duration {
    START.get().unwrap().elapsed()
}

pub(crate) fn log(message: impl Display) {
    println!("{:8.3} {message}", elapsed().as_secs_f64());
}

pub(crate) fn count(what: &'static str) {
    add(what, 1);
}

pub(crate) fn add(what: &'static str, amount: u64) {
    *COUNTS.lock().entry(what).or_default() += amount;
}

pub(crate) fn counted(what: &str) -> u64 {
    COUNTS.lock().get(what).copied().unwrap_or_default()
}

pub(crate) fn digest(what: impl Hash) {
    let mut digest = DIGEST.lock();
    let mut hasher = DefaultHasher::new();
    (*digest, elapsed(), what).hash(&mut hasher);
    *digest = hasher.finish();
}

pub(crate) fn report() -> Report {
    let counts = COUNTS.lock().iter().map(|(what, count)| (what.to_string(), *count)).collect();
    Report { counts, digest: *DIGEST.lock() }
}
