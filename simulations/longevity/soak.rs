//! Runs, tasks, edits and traffic for a long time, after which nothing but the audit log has grown.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::harness::origin::Origin;
use crate::harness::{ALLOW, Home, files_in, kibibytes};

/// By how much a figure may be higher in the last quarter of the time than in the second.
const MAX_GROWTH: f64 = 1.15;
/// A run's tombstone stays for this long, so the first quarter must be longer.
const TIME_TO_LIVE: &str = "3m";
/// The least time from one round to the next. Two hours then have 900 runs and 900 tasks.
const ROUND: Duration = Duration::from_secs(8);

pub(crate) fn run(length: Duration) {
    let origin = Origin::start();
    let home = Home::reaching(&origin, ALLOW).in_checkout();
    let start = Instant::now();
    // The highest value of each figure in each quarter.
    let mut peaks = BTreeMap::<String, [u64; 4]>::new();
    let mut rounds = 0;
    while start.elapsed() < length {
        let quarter = (4.0 * start.elapsed().div_duration_f64(length)) as usize;
        work(&home, rounds);
        rounds += 1;
        std::thread::sleep((ROUND * rounds as u32).saturating_sub(start.elapsed()));
        for (name, figure) in figures(&home) {
            let peak = &mut peaks.entry(name).or_default()[quarter.min(3)];
            *peak = figure.max(*peak);
        }
    }
    println!("{rounds} rounds\n\n| Peak | Second quarter | Last quarter |\n|---|---|---|");
    peaks.iter().for_each(|(name, [_, early, _, late])| println!("| {name} | {early} | {late} |"));
    home.ok("audit verify");
    peaks.retain(|_, [_, early, _, late]| *late as f64 > MAX_GROWTH * *early as f64);
    assert!(peaks.is_empty(), "these have grown: {peaks:?}");
}

fn work(home: &Home, round: usize) {
    home.ok(&format!(
        "run --ttl {TIME_TO_LIVE} --profile work -- curl -fsS https://api.example.test/"
    ));
    home.ok(&format!("profile allow work h{round}.test --id busy"));
    home.ok("ssh --cvm dev -- curl -fsS https://api.example.test/[1-50]");
    home.ok("task start soak -- sh -c 'date >file'");
    home.ok("task drop soak --yes");
}

fn figures(home: &Home) -> Vec<(String, u64)> {
    let is_log = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("audit") || name.starts_with("node.log")
    };
    // Ended CVMs' disks are deleted in the background.
    let is_counted = |path: &PathBuf| !is_log(path) && !path.iter().any(|part| part == "trash");
    let files = files_in(&home.path()).into_iter().filter(is_counted);
    let blocks: u64 = files.filter_map(|it| Some(it.symlink_metadata().ok()?.blocks())).sum();
    let mut figures = vec![("Disk outside the logs, KiB".into(), blocks / 2)];
    for name in ["gateway", "dev"] {
        let pid = home.pid(name);
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        figures.push((format!("{name}: memory, KiB"), kibibytes(pid, "VmRSS")));
        figures.push((format!("{name}: descriptors"), descriptors as u64));
    }
    figures
}
