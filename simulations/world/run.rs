//! Gives each run its own process, thread and virtual clock.

use std::process::Command;

use crate::rng;
use crate::trace::{self, Report};

const REPORT: &str = "report: ";

/// Runs an ignored test in a subprocess, with one environment variable set. On failure, returns the
/// last line that it printed.
pub(crate) fn in_subprocess(
    test: &str,
    name: &str,
    value: impl ToString,
) -> Result<Report, String> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--ignored", "--nocapture"]).env(name, value.to_string());
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    match output.lines().find_map(|line| line.strip_prefix(REPORT)) {
        Some(report) => Ok(serde_json::from_str(report).unwrap()),
        None => Err(output.lines().last().unwrap_or_default().to_owned()),
    }
}

pub(crate) fn in_process<F: Future<Output = ()>>(
    seed: u64,
    run: impl FnOnce() -> F + Send + 'static,
) {
    // Exit on any panic, since tokio would swallow a task's. The exception is redb's panics on
    // damaged pages, which the store catches.
    std::panic::set_hook(Box::new(|panic| {
        if !panic.location().is_some_and(|at| at.file().contains("/redb-")) {
            println!("{}", panic.to_string().replace('\n', " "));
            std::process::exit(1);
        }
    }));
    // std draws the keys of hash maps once for each thread, so use a new thread that is seeded
    // first.
    let thread = std::thread::spawn(move || {
        rng::seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            trace::start();
            run().await;
        });
        println!("{REPORT}{}", serde_json::to_string(&trace::report()).unwrap());
        // Dropping the simulation is slow and checks nothing.
        std::mem::forget(runtime);
    });
    thread.join().unwrap();
}
