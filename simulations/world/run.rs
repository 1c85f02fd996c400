//! Giving a run its own process, thread and virtual clock.

use std::process::Command;

use crate::chance;
use crate::trace::{self, Report};

const REPORT: &str = "report: ";

/// Runs one of the ignored tests in another process. Gives its last words if it fails.
pub(crate) fn apart(test: &str, (name, value): (&str, impl ToString)) -> Result<Report, String> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--ignored", "--nocapture"]).env(name, value.to_string());
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    match output.lines().find_map(|line| line.strip_prefix(REPORT)) {
        Some(report) => Ok(serde_json::from_str(report).unwrap()),
        None => Err(output.lines().last().unwrap_or_default().to_owned()),
    }
}

pub(crate) fn here<F: Future<Output = ()>>(seed: u64, run: impl FnOnce() -> F + Send + 'static) {
    // tokio would let a task panic in silence. The store catches redb's panics on damaged pages.
    std::panic::set_hook(Box::new(|panic| {
        if !panic.location().is_some_and(|at| at.file().contains("/redb-")) {
            println!("{}", panic.to_string().replace('\n', " "));
            std::process::exit(1);
        }
    }));
    // A new thread has yet to draw the keys of its hash maps.
    let thread = std::thread::spawn(move || {
        chance::seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            trace::start();
            run().await;
        });
        println!("{REPORT}{}", serde_json::to_string(&trace::report()).unwrap());
        // Taking a world apart is slow, and proves nothing.
        std::mem::forget(runtime);
    });
    thread.join().unwrap();
}
