//! Showing a diff whose text an agent has written.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result};
use clap::builder::styling::{AnsiColor, Style};

use crate::output::{self, sanitize};

/// Prints `diff`, on a terminal through the pager that git uses in `checkout`.
pub(super) fn show_diff(diff: &[u8], checkout: &Path) -> Result<()> {
    let has_colour = output::has_colour(&io::stdout());
    let write = |to: &mut dyn Write| {
        let mut to = io::BufWriter::new(to);
        for line in String::from_utf8_lossy(diff).split_inclusive('\n') {
            let text = line.strip_suffix("\r\n").or(line.strip_suffix('\n')).unwrap_or(line);
            let style = if has_colour { style_of(text) } else { Style::new() };
            write!(to, "{style}{}{style:#}{}", visible(text), &line[text.len()..])?;
        }
        to.flush()
    };
    let written = match io::stdout().is_terminal().then(|| pager(checkout)).flatten() {
        Some(mut pager) => {
            // Ctrl-C is for the pager, which must not be left behind on the terminal.
            let _interrupts =
                tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
            let mut pager = pager.stdin(Stdio::piped()).spawn().context("cannot run the pager")?;
            let written = pager.stdin.take().map_or(Ok(()), |mut input| write(&mut input));
            pager.wait().and(written)
        }
        None => write(&mut io::stdout()),
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot show the diff"),
    }
}

fn pager(checkout: &Path) -> Option<Command> {
    let named =
        Command::new("git").current_dir(checkout).args(["var", "GIT_PAGER"]).output().ok()?;
    let line = String::from_utf8(named.stdout).ok()?;
    let program = line.split_whitespace().next()?;
    if ["less", "pager"].contains(&program) && which::which(program).is_err() {
        return None;
    }
    let mut pager = Command::new("sh");
    pager.args(["-c", &line]).env("LESS", std::env::var_os("LESS").unwrap_or("FRX".into()));
    Some(pager)
}

fn style_of(line: &str) -> Style {
    match line.as_bytes() {
        [b'+', ..] => AnsiColor::Green.on_default(),
        [b'-', ..] => AnsiColor::Red.on_default(),
        [b'@', ..] => AnsiColor::Cyan.on_default(),
        [b' ', ..] => Style::new(),
        _ => Style::new().bold(),
    }
}

/// Escapes what could control the terminal, and also what a reviewer would not see.
fn visible(line: &str) -> String {
    let is_invisible = |c| matches!(c, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}' | '\u{2029}' | '\u{2060}'..='\u{2064}' | '\u{3164}' | '\u{feff}' | '\u{e0000}'..='\u{e01ef}');
    let escape =
        |c: char| if is_invisible(c) { c.escape_default().to_string() } else { c.to_string() };
    let parts = line.split('\t').map(|part| match sanitize(part) {
        safe if safe.is_ascii() => safe,
        safe => safe.chars().map(escape).collect(),
    });
    Vec::from_iter(parts).join("\t")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_and_invisible_characters_are_escaped_and_tabs_and_letters_are_not() {
        assert_eq!(
            visible("+\té\x1b[2K\rok\u{202e}\u{e0041}"),
            "+\té\\u{1b}[2K\\rok\\u{202e}\\u{e0041}"
        );
    }
}
