//! Seeing what is going on: status, health, metrics and logs.

pub(super) mod audit;
pub(super) mod doctor;
pub(super) mod metrics;
pub(super) mod status;
pub(super) mod top;
pub(super) mod traffic;

use umbra_ledger::Time;
use umbra_store::{LogFilter, Query};

use crate::input;

/// The flags that select a stretch of the log.
#[derive(Debug, clap::Args)]
struct Window {
    /// Only those since this time, or of the last 15m, 2h, 7d
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<Time>,
    /// Only the newest N, up to 100000
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=100_000))]
    limit: u32,
    /// Keep running, and show each event as it happens or each request as it ends
    #[arg(long, short)]
    follow: bool,
}

impl Window {
    fn query(&self, filter: LogFilter) -> Query {
        let since = self.since.unwrap_or(0);
        Query { wanted: filter, since, limit: self.limit as usize, ended: self.follow, after: None }
    }
}
