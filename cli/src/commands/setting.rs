//! `team set`: the charter's settings, one key at a time.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::Result;
use umbra_ledger::act::{SetPccs, SetStalenessLimit, SetTcbPolicy};
use umbra_ledger::{Fmspc, TcbPolicy, TcbStatus, Team};

use crate::context::Context;
use crate::{input, summary};

/// An `Option` that clap takes as one value that must be given.
type OrNone<T> = std::option::Option<T>;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Setting {
    /// Have gateways forward only while they have heard from an admin's device within this time
    StalenessLimit {
        /// A duration such as 24h, or none
        #[arg(value_name = "VALUE", value_parser = or_none(seconds))]
        limit: OrNone<u64>,
    },
    /// Accept platforms with these TCB statuses [at first: UpToDate]
    TcbStatuses {
        /// A list such as UpToDate,SWHardeningNeeded
        #[arg(value_name = "VALUE", value_parser = several::<TcbStatus>)]
        statuses: BTreeSet<TcbStatus>,
    },
    /// Accept an out-of-date platform for this long after the date of its TCB level [at first: none]
    TcbGrace {
        /// A duration such as 400d, or none
        #[arg(value_name = "VALUE", value_parser = or_none(seconds))]
        grace: OrNone<u64>,
    },
    /// Refuse collateral from before this evaluation of Intel's [at first: 0]
    TcbEvaluation {
        /// A TCB evaluation data number
        #[arg(value_name = "VALUE")]
        least: u32,
    },
    /// Accept only these models of platform [at first: none, which accepts all]
    TcbPlatforms {
        /// A list of FMSPCs such as 00806f050000,b0c06f000000, or none
        #[arg(value_name = "VALUE", value_parser = or_none(several::<Fmspc>))]
        platforms: OrNone<BTreeSet<Fmspc>>,
    },
    /// Have each connection attest afresh this often [at first: 1h]
    AttestInterval {
        /// A duration
        #[arg(value_name = "VALUE", value_parser = seconds)]
        interval: u64,
    },
    /// Fetch collateral from this caching service [at first: none, which is Intel's own]
    Pccs {
        /// A URL, or none
        #[arg(value_name = "VALUE", value_parser = or_none(input::url))]
        url: OrNone<String>,
    },
}

impl Setting {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut session = context.session().await?;
        match self {
            Self::StalenessLimit { limit } => {
                let what = format!("set the staleness limit to {}", summary::seconds(limit));
                session.change(SetStalenessLimit { limit }, what).await
            }
            Self::Pccs { url } => {
                let what = summary::pccs(url.as_deref());
                session.change(SetPccs { url }, what).await
            }
            _ => {
                let what = format!(
                    "set the TCB policy to {}",
                    summary::tcb(&self.applied_to(&session.team()))
                );
                let act = |team: &Team| {
                    let policy = self.applied_to(team);
                    Ok((policy != team.tcb).then(|| SetTcbPolicy { policy }.into()))
                };
                session.change_with(act, what).await
            }
        }
    }

    fn applied_to(&self, team: &Team) -> TcbPolicy {
        let mut policy = team.tcb.clone();
        match self {
            Self::TcbStatuses { statuses } => policy.statuses = statuses.clone(),
            Self::TcbGrace { grace } => policy.grace = grace.unwrap_or(0),
            Self::TcbEvaluation { least } => policy.least_evaluation = *least,
            Self::TcbPlatforms { platforms } => policy.platforms = platforms.clone(),
            Self::AttestInterval { interval } => policy.interval = *interval,
            _ => {}
        }
        policy
    }
}

fn or_none<T>(
    parse: fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<Option<T>, String> + Clone {
    move |text| (!text.trim().eq_ignore_ascii_case("none")).then(|| parse(text)).transpose()
}

fn seconds(text: &str) -> Result<u64, String> {
    Some(input::duration(text)?.as_secs())
        .filter(|it| *it > 0)
        .ok_or("give a second or more".into())
}

fn several<T: FromStr<Err: Display> + Ord>(text: &str) -> Result<BTreeSet<T>, String> {
    text.split(',').map(|item| item.parse().map_err(|why| format!("{item:?}: {why}"))).collect()
}
