//! The `umbra` command. It parses, calls the libraries, and puts their answers into words.

mod change;
mod commands;
mod context;
mod copy;
mod daemon;
mod defaults;
mod exit;
mod help;
mod input;
mod logs;
mod lookup;
mod output;
mod remote;
mod replay;
mod summary;
mod upkeep;
mod web;
mod wishes;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use context::{Context, Globals};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long a spare thread is kept. They take turns, and each has a heap of its own, so under a longer
/// time a busy node keeps every thread that a burst has ever needed.
const SPARE_THREAD: Duration = Duration::from_millis(100);

/// Run AI coding agents with approvals off, in a sandbox whose only way out is an attested gateway.
#[derive(Debug, Parser)]
#[command(name = "umbra", version, max_term_width = 100)]
#[command(after_help = "Start with:\n  umbra up\n  umbra claude connect\n  umbra claude")]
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
            // The examples are put in only when help may be wanted.
            let error = help::illustrated().try_get_matches().err().unwrap_or(error);
            let _ = error.print();
            return if error.use_stderr() { exit::USAGE.into() } else { ExitCode::SUCCESS };
        }
    };
    let own_failure = cli.command.runs_remote_command().then_some(exit::OWN_FAILURE);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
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
            let code = exit::report(&error);
            own_failure.filter(|_| !exit::is_remote(&error)).unwrap_or(code).into()
        }
    }
}
