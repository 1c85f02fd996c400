//! Shell completion. The shell runs this program again whenever it needs candidates.

use anyhow::{Context as _, Result};
use clap::{Arg, Command, CommandFactory};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell};
use umbra_client::Client;
use umbra_client::task::Task;

use crate::context::{Context, Globals};

const VARIABLE: &str = "UMBRA_COMPLETE";

/// If a shell is asking for completions, answers it and exits.
pub(crate) fn if_asked() {
    CompleteEnv::with_factory(|| with_candidates(crate::Cli::command())).var(VARIABLE).complete();
}

/// The script that registers completion in `shell`.
pub(crate) fn script(shell: Shell) -> Result<String> {
    let shells = Shells::builtins();
    let mut script = Vec::new();
    let completer =
        shells.completer(&shell.to_string()).context("that shell has no completions")?;
    completer.write_registration(VARIABLE, "umbra", "umbra", "umbra", &mut script)?;
    Ok(String::from_utf8(script)?)
}

fn with_candidates(command: Command) -> Command {
    let complete =
        |argument: Arg| match argument.get_value_names().and_then(|all| names_of(all.first()?)) {
            Some(names) => argument.add(ArgValueCandidates::new(move || candidates(names))),
            None => argument,
        };
    command.mut_args(complete).mut_subcommands(with_candidates)
}

type Names = fn(&Client) -> Vec<String>;

fn names_of(value_name: &str) -> Option<Names> {
    Some(match value_name {
        "CVM" => |it| it.team().live_cvms().map(|cvm| it.cvm_name(cvm)).collect(),
        "TASK" => |it| Task::all(it).iter().map(|it| it.name.to_string()).collect(),
        "PROFILE" => |it| it.team().profiles.values().map(|it| it.name.to_string()).collect(),
        "MEMBER" => |it| it.team().current_members().map(|it| it.name.to_string()).collect(),
        "PROPOSAL" => |it| it.team().proposals.iter().map(|it| it.id.short()).collect(),
        _ => return None,
    })
}

/// The names in the current team's replica. No node is contacted.
fn candidates(names: Names) -> Vec<CompletionCandidate> {
    let found = Context::new(Globals::default())
        .and_then(|context| Ok(names(&Client::named(&context.config, None)?)));
    found.unwrap_or_default().into_iter().map(CompletionCandidate::new).collect()
}
