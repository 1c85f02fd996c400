//! The `umbra` command. It parses arguments, calls `umbra-client`, and prints the outcome.
//!
//! It never signs a record, dials a node or waits for one itself: the client does all of that.

mod advice;
mod background;
mod browser;
mod change;
mod checkout;
mod commands;
mod context;
mod daemon;
mod exit;
mod help;
mod input;
mod lookup;
mod notify;
mod output;
mod progress;
mod summary;
mod terminal;
mod web;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use context::{Context, Globals};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long an idle blocking thread is kept. Idle threads are reused in turn and each has its own heap,
/// so with a longer time a busy node would keep every thread that a burst of work has ever needed.
const SPARE_THREAD: Duration = Duration::from_millis(100);

/// Run AI coding agents with approvals off, in a sandbox whose only way out is an attested gateway.
#[derive(Debug, Parser)]
#[command(name = "umbra", version, max_term_width = 100)]
#[command(after_help = "Start in a git checkout with:\n  umbra claude\n  umbra task pull NAME")]
struct Cli {
    #[command(flatten)]
    globals: Globals,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    help::complete::if_asked();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // Adding the examples takes time, so it is done only when help may be shown.
            let error = help::with_examples().try_get_matches().err().unwrap_or(error);
            let _ = error.print();
            return if error.use_stderr() { exit::USAGE.into() } else { ExitCode::SUCCESS };
        }
    };
    let own_failure = cli.command.runs_remote_command().then_some(exit::OWN_FAILURE);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if cli.command.is_ssh_proxy() {
        // A second worker would be woken for each keystroke, and would have nothing to do.
        runtime.worker_threads(1);
    }
    let runtime = runtime.enable_all().thread_keep_alive(SPARE_THREAD).build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome =
            runtime.block_on(async { cli.command.run(&Context::new(cli.globals)?).await });
        // A read of standard input cannot be cancelled, so it is not waited for.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let own_failure = own_failure.filter(|_| exit::remote_code(&error).is_none());
            own_failure.unwrap_or(exit::report(error)).into()
        }
    }
}
