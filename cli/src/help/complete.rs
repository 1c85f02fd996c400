//! Completion in a shell, which runs this program again for each word.

use anyhow::{Context as _, Result};
use clap::{Arg, Command, CommandFactory};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate, Shell};

use crate::context::{Context, Globals, Session};

const VARIABLE: &str = "UMBRA_COMPLETE";

/// If a shell is asking for completions, answers it and exits.
pub(crate) fn if_asked() {
    CompleteEnv::with_factory(|| knowing_names(crate::Cli::command())).var(VARIABLE).complete();
}

/// The script that has `shell` ask.
pub(crate) fn script(shell: Shell) -> Result<String> {
    let shells = Shells::builtins();
    let mut script = Vec::new();
    let completer =
        shells.completer(&shell.to_string()).context("that shell has no completions")?;
    completer.write_registration(VARIABLE, "umbra", "umbra", "umbra", &mut script)?;
    Ok(String::from_utf8(script)?)
}

fn knowing_names(command: Command) -> Command {
    let complete =
        |argument: Arg| match argument.get_value_names().and_then(|all| names_of(all.first()?)) {
            Some(names) => argument.add(ArgValueCandidates::new(move || candidates(names))),
            None => argument,
        };
    command.mut_args(complete).mut_subcommands(knowing_names)
}

type Names = fn(&Session<'_>) -> Vec<String>;

fn names_of(value_name: &str) -> Option<Names> {
    Some(match value_name {
        "CVM" => |it| it.team().live_cvms().map(|cvm| it.cvm_name(cvm)).collect(),
        "PROFILE" => |it| it.team().profiles.values().map(|it| it.name.to_string()).collect(),
        "MEMBER" => |it| it.team().current_members().map(|it| it.name.to_string()).collect(),
        "PROPOSAL" => |it| it.team().proposals.iter().map(|it| it.id.short()).collect(),
        _ => return None,
    })
}

/// From the current team's replica, with no node asked.
fn candidates(names: Names) -> Vec<CompletionCandidate> {
    let found = Context::new(Globals::default()).and_then(|context| {
        Ok(names(&Session { device: context.home.team(None)?, context: &context, link: None }))
    });
    found.unwrap_or_default().into_iter().map(CompletionCandidate::new).collect()
}
