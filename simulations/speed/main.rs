//! Umbra's whole attested path with every check on, compared with proxies that check nothing.
//! `scripts/benchmark` runs it.
//!
//! Arguments select the parts whose names contain them, such as `download` or `far`.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

mod alone;
mod chart;
mod delay;
#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod loads;
mod routes;
mod servers;

use std::time::Duration;

use loads::{Figure, LOADS, Load};
use routes::{Outside, Route, Umbra};
use servers::Site;

const ROUNDS: usize = 3;
const ROUND_TRIP: Duration = Duration::from_millis(50);

fn main() {
    let filters: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let is_wanted = |part: &str| filters.is_empty() || filters.iter().any(|it| part.contains(it));
    let site = Site::new();
    let nginx = site.nginx();
    let squid = site.squid();
    let mitmproxy = site.mitmproxy();
    loads::mirror(&site, nginx.port);
    let outside = |proxy| Outside { site: &site, nginx: nginx.port, proxy };
    let umbra = Umbra::near(&site, nginx.port);
    // What setting up has written would otherwise go to the disk during the first load.
    site.sh("sync");
    let routes: [(&str, &dyn Route); 4] = [
        ("direct", &outside(None)),
        ("Squid", &outside(Some(squid.port))),
        ("mitmproxy", &outside(Some(mitmproxy.port))),
        ("Umbra", &umbra),
    ];

    println!(
        "| Load | Direct | Squid | mitmproxy | Umbra | Ratio to Squid | At least | Goal |\n|---|---|---|---|---|---|---|---|"
    );
    let mut charted = Vec::new();
    for load in LOADS.iter().filter(|load| is_wanted(load.name)) {
        let figures = medians(load, &routes.map(|(_, route)| route));
        let cells = Vec::from_iter(figures.iter().map(cell));
        let ratio = |at: usize| figures[at].rate / figures[1].rate;
        let target =
            load.target.map_or("|".into(), |[least, goal]| format!("{least:.1} | {goal:.1}"));
        println!("| {} | {} | {:.2} | {target} |", load.name, cells.join(" | "), ratio(3));
        charted.extend(
            load.target.map(|_| (load.name, (0..4).map(|at| (routes[at].0, ratio(at))).collect())),
        );
    }
    let parts: [(&str, &dyn Fn()); 4] = [
        ("starts", &|| alone::starts(&umbra)),
        ("decisions", &alone::decisions),
        ("far", &|| far(&umbra, &Umbra::far(&site, nginx.port, ROUND_TRIP))),
        ("memory", &|| alone::memory(&umbra)),
    ];
    for (_, part) in parts.iter().filter(|(name, _)| is_wanted(name)) {
        println!();
        part();
    }
    if filters.is_empty() {
        std::fs::write(servers::workspace().join("docs/performance.svg"), chart::draw(&charted))
            .unwrap();
    }
}

fn far(near: &Umbra, far: &Umbra) {
    println!("| Load | Umbra, with a round trip of {ROUND_TRIP:?} |\n|---|---|");
    for load in &LOADS[..6] {
        println!("| {} | {} |", load.name, cell(&medians(load, &[far])[0]));
    }
    println!(
        "\n| A keystroke's echo | Median | During a download | Its 99th percentile |\n|---|---|---|---|"
    );
    alone::echo("loopback", near);
    alone::echo(&format!("{ROUND_TRIP:?}"), far);
}

/// The routes take turns, so that noise on the machine affects all of them alike.
fn medians(load: &Load, routes: &[&dyn Route]) -> Vec<Figure> {
    let mut rounds = vec![Vec::new(); routes.len()];
    for _ in 0..ROUNDS {
        routes
            .iter()
            .zip(&mut rounds)
            .for_each(|(route, figures)| figures.push((load.run)(*route)));
    }
    let median = |mut figures: Vec<Figure>| {
        eprintln!("{}: {}", load.name, Vec::from_iter(figures.iter().map(cell)).join(", "));
        figures.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        figures[ROUNDS / 2]
    };
    rounds.into_iter().map(median).collect()
}

fn cell(Figure { rate, tail }: &Figure) -> String {
    let tail = tail.map(|milliseconds| format!(" ({milliseconds:.1} ms)")).unwrap_or_default();
    format!("{rate:.*}{tail}", if *rate < 10.0 { 2 } else { 0 })
}
