//! Printing. Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::Write;

use comfy_table::{ContentArrangement, Table, presets};
use jiff::Timestamp;
use umbra_ledger::Time;

/// Prints a line of the result. If nobody is reading any more, the command ends quietly.
pub(crate) fn say(line: impl Display) {
    if let Err(error) = writeln!(std::io::stdout().lock(), "{line}") {
        let closed = error.kind() == std::io::ErrorKind::BrokenPipe;
        if !closed {
            note(format_args!("error: cannot write the result: {error}"));
        }
        std::process::exit(if closed { 0 } else { crate::exit::FAILED.into() });
    }
}

pub(crate) fn json(value: &impl serde::Serialize) {
    say(serde_json::to_string(value).expect("our values have only string keys"));
}

/// Prints progress or advice.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(std::io::stderr().lock(), "{line}");
}

pub(crate) fn warn(line: impl Display) {
    note(format_args!("warning: {}", tame(&line.to_string())));
}

/// Prints rows under headings, or `when_empty` as a note.
pub(crate) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    when_empty: &str,
) {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_header(headings);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| tame(&cell))));
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    if table.is_empty() { note(when_empty) } else { say(table.trim_fmt()) }
}

/// Text that someone else chose, made unable to control a terminal or to hide part of a line.
pub(crate) fn tame(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut tamed = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || reorders(c) { tamed.extend(c.escape_default()) } else { tamed.push(c) }
    }
    tamed
}

pub(crate) fn timestamp(time: Time) -> Timestamp {
    i64::try_from(time)
        .ok()
        .and_then(|time| Timestamp::from_millisecond(time).ok())
        .unwrap_or(Timestamp::MAX)
}

/// A time for a table.
pub(crate) fn clock(time: Time) -> String {
    timestamp(time).strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

/// How long ago `time` was, roughly.
pub(crate) fn age(time: Time) -> String {
    match umbra_store::now().saturating_sub(time) / 1000 {
        seconds @ ..120 => format!("{seconds} s ago"),
        seconds @ ..7200 => format!("{} min ago", seconds / 60),
        seconds @ ..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} days ago", seconds / 86_400),
    }
}

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `count` and the noun that goes with it.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lines of a label and a value, for showing one thing.
#[derive(Debug, Default)]
pub(crate) struct Sheet(Vec<String>);

impl Sheet {
    pub(crate) fn line(&mut self, label: &str, text: impl Display) {
        self.0.push(format!("{label:<14}{}", tame(&text.to_string())));
    }
}

impl Display for Sheet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}
