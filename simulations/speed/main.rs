//! Umbra's whole attested path with every check on, compared with proxies that check nothing.
//! `scripts/benchmark` runs it.
//!
//! Arguments select the parts whose names contain them, such as `download` or `far`.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

mod alone;
mod chart;
mod delay;
mod first_token;
#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod keystrokes;
mod loads;
mod mirror;
mod routes;
mod servers;

use std::time::Duration;

use loads::{Figure, LOADS, Load};
use routes::{Outside, Route, Umbra};
use servers::Site;

const ROUNDS: usize = 5;
const ROUND_TRIP: Duration = Duration::from_millis(50);

fn main() {
    let filters: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let is_wanted = |part: &str| filters.is_empty() || filters.iter().any(|it| part.contains(it));
    let site = Site::new();
    let nginx = site.nginx(first_token::model());
    let squid = site.squid();
    let mitmproxy = site.mitmproxy();
    let haproxies = site.haproxies(nginx.port);
    mirror::fill(&site, [nginx.port, haproxies[0].port]);
    let umbra = Umbra::near(&site, nginx.port);
    let outside = |port, proxy| Outside { umbra: &umbra, port, proxy };
    // What setting up has written would otherwise go to the disk during the first load.
    site.sh("sync");
    let direct = outside(nginx.port, None);
    let routes: [(&str, &dyn Route); 5] = [
        ("Umbra", &umbra),
        ("Squid", &outside(nginx.port, Some(squid.port))),
        ("two HAProxies", &outside(haproxies[0].port, None)),
        ("direct", &direct),
        ("mitmproxy", &outside(nginx.port, Some(mitmproxy.port))),
    ];
    // mitmproxy is slow, and no target refers to it.
    let routes = &routes[..if filters.is_empty() { 5 } else { 4 }];
    let (names, routes): (Vec<_>, Vec<_>) = routes.iter().copied().unzip();

    println!("| Load | {} | ÷ Squid | ÷ HAProxies | ÷ direct |", names.join(" | "));
    println!("{}|", "|---".repeat(names.len() + 4));
    let mut charted = Vec::new();
    for load in LOADS.iter().filter(|load| is_wanted(load.name)) {
        let figures = medians(load, &routes);
        let ratios = figures[1..4].iter().map(|it| format!("{:.2}", figures[0].rate / it.rate));
        let cells = Vec::from_iter(figures.iter().map(cell).chain(ratios));
        println!("| {} | {} |", load.name, cells.join(" | "));
        let bars = figures.iter().map(|it| it.rate / figures[1].rate);
        charted.push((load.name, names.iter().copied().zip(bars).collect()));
    }
    let parts: [(&str, &dyn Fn()); 6] = [
        ("first token", &|| first_tokens(&site, &names, &routes)),
        ("starts", &|| alone::starts(&umbra)),
        ("keystrokes", &|| keystrokes::beside_ssh(&umbra, &direct)),
        ("decisions", &alone::decisions),
        ("far", &|| far(&Umbra::far(&site, nginx.port, ROUND_TRIP))),
        ("memory", &|| alone::memory(&umbra)),
    ];
    for (_, part) in parts.iter().filter(|(name, _)| is_wanted(name)) {
        println!();
        part();
    }
    if filters.is_empty() {
        let chart = chart::draw(&charted[..5]);
        std::fs::write(servers::workspace().join("docs/performance.svg"), chart).unwrap();
    }
}

fn first_tokens(site: &Site, names: &[&str], routes: &[&dyn Route]) {
    let times = first_token::measure(site, routes);
    let added = |at: usize| times[at].saturating_sub(times[3]);
    println!("| Route | First token | Added | ÷ what Squid adds |\n|---|---|---|---|");
    for (at, name) in names.iter().enumerate() {
        let ratio = added(at).div_duration_f64(added(1));
        println!("| {name} | {:.2?} | {:.2?} | {ratio:.2} |", times[at], added(at));
    }
}

fn far(far: &Umbra) {
    println!("| Load | Umbra, with a round trip of {ROUND_TRIP:?} |\n|---|---|");
    for load in &LOADS[..6] {
        println!("| {} | {} |", load.name, cell(&medians(load, &[far])[0]));
    }
    println!();
    keystrokes::during_a_download(far);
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
