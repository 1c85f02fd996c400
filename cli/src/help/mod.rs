//! Help: examples, manual pages and completions.

pub(crate) mod complete;

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::{Command, CommandFactory};
use itertools::Itertools;

const EXAMPLES: &str = include_str!("examples.txt");
/// How many of its subcommands a group's help gives an example of.
const EXAMPLES_PER_GROUP: usize = 4;

/// The whole command line, with examples under each command.
pub(crate) fn with_examples() -> Command {
    crate::Cli::command().mut_subcommands(|command| add_examples(command, &[]))
}

fn add_examples(command: Command, above: &[&str]) -> Command {
    let name = command.get_name().to_owned();
    let path = [above, &[&name]].concat();
    let inner = |example: &&str| {
        arguments(example).nth(path.len()).and_then(|it| command.find_subcommand(it))
    };
    let below =
        EXAMPLES.lines().filter(|it| arguments(it).take(path.len()).eq(path.iter().copied()));
    let (of_inner, own): (Vec<_>, Vec<_>) = below.partition(|it| inner(it).is_some());
    let of_inner = of_inner.into_iter().unique_by(|it| inner(it).map(Command::get_name));
    let examples = of_inner.take(EXAMPLES_PER_GROUP).chain(own).join("\n  ");
    let command = command.mut_subcommands(|inner| add_examples(inner, &path));
    if examples.is_empty() {
        command
    } else {
        command.after_help(format!("Examples:\n  {examples}"))
    }
}

/// The arguments after `umbra`.
fn arguments(example: &str) -> impl Iterator<Item = &str> {
    example.split(' ').skip_while(|word| *word != "umbra").skip(1)
}

pub(crate) fn write_manual(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(with_examples(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        let root = with_examples();
        let mut commands = Vec::from_iter(root.get_subcommands());
        while let Some(command) = commands.pop() {
            assert!(command.is_hide_set() || command.get_after_help().is_some(), "{command}");
            commands.extend(command.get_subcommands());
        }
        for example in EXAMPLES.lines() {
            let line =
                arguments(example).take_while(|it| !["<", ">", "&&", ")"].contains(it)).join(" ");
            let parsed =
                root.clone().try_get_matches_from(shlex::split(&format!("umbra {line}")).unwrap());
            assert!(parsed.is_ok(), "{example}: {}", parsed.unwrap_err());
        }
    }
}
