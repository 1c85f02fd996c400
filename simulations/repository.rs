//! The repository that the benchmarks of copies and of tasks work on.

use std::fmt::Write;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::Home;

pub(crate) const FILES: usize = 20_000;

/// Files of 0.3 to 30 KiB, 6 on average, in 1,000 folders. They are packed, as after a clone.
pub(crate) fn make_repository(home: &Home) {
    let random = &mut StdRng::seed_from_u64(1);
    for number in 0..FILES {
        let folder = home.file(&format!("shop/src/{}/{}", number % 50, number / 50 % 20));
        let mut text = String::new();
        for _ in 0..(10.0 * 100_f64.powf(random.random())) as usize {
            writeln!(
                text,
                "    let value_{} = call({});",
                random.random::<u8>(),
                random.random::<u16>()
            )
            .unwrap();
        }
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(format!("{}.rs", number / 1000)), text).unwrap();
    }
    home.laptop(
        "cd shop; git init -q; git config user.name a; git config user.email a@example.test; git add .
        git -c gc.auto=0 commit -qm first; git gc -q",
    )
    .ok();
}

/// How long a script on the laptop takes.
pub(crate) fn timed(home: &Home, script: &str) -> Duration {
    // What earlier steps have written, or are still deleting, would otherwise slow this one.
    home.laptop("while ls home/teams/*/trash/disk/* &>/dev/null; do sleep 0.2; done; sync").ok();
    let start = Instant::now();
    home.laptop(script).ok();
    start.elapsed()
}

pub(crate) fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
