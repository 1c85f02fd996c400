//! Printing. Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{Cell, Color, ContentArrangement, Table, presets};
use jiff::Timestamp;
use umbra_ledger::Time;

static DIVERTED: OnceLock<SyncSender<String>> = OnceLock::new();

/// Prints a line of the result. If the pipe is closed, the command ends quietly.
pub(crate) fn say(line: impl Display) {
    if let Err(why) = writeln!(std::io::stdout().lock(), "{line}") {
        let closed = why.kind() == std::io::ErrorKind::BrokenPipe;
        if !closed {
            error(&format!("cannot write the result: {why}"));
        }
        std::process::exit(if closed { 0 } else { crate::exit::FAILED.into() });
    }
}

/// Like [`say`], for a command that must go on even if its pipe or its terminal is closed.
pub(crate) fn try_say(line: impl Display) {
    let _ = writeln!(std::io::stdout().lock(), "{line}");
}

pub(crate) fn json(value: &impl serde::Serialize) {
    say(serde_json::to_string(value).expect("our values have only string keys"));
}

/// Prints progress or advice.
pub(crate) fn note(line: impl Display) {
    match DIVERTED.get() {
        Some(notes) => drop(notes.try_send(line.to_string())),
        None => drop(writeln!(std::io::stderr().lock(), "{line}")),
    }
}

/// Sends all later notes and warnings to the returned channel, for a full-screen program to show.
pub(crate) fn divert() -> Receiver<String> {
    let (notes, diverted) = sync_channel(100);
    DIVERTED.get_or_init(|| notes);
    diverted
}

pub(crate) fn warn(line: impl Display) {
    note(format_args!("{} {}", label("warning:", AnsiColor::Yellow), sanitize(&line.to_string())));
}

pub(crate) fn error(text: &str) {
    let lines = Vec::from_iter(text.lines().map(sanitize)).join("\n");
    let _ = writeln!(std::io::stderr().lock(), "{} {lines}", label("error:", AnsiColor::Red));
}

fn label(word: &str, colour: AnsiColor) -> String {
    let is_plain = DIVERTED.get().is_some() || !has_colour(&std::io::stderr());
    let style = if is_plain { Style::new() } else { colour.on_default().bold() };
    format!("{style}{word}{style:#}")
}

/// Whether the stream is a terminal, and variables such as `NO_COLOR` allow colour.
pub(crate) fn has_colour(stream: &impl RawStream) -> bool {
    AutoStream::choice(stream) != ColorChoice::Never
}

/// Whether a state is good or bad, which decides its colour. Other states have none.
pub(crate) fn is_good(state: &str) -> Option<bool> {
    match state {
        "ok" | "running" | "allowed" | "done" => Some(true),
        "failed" | "unreachable" | "refused" | "blocked" => Some(false),
        _ => None,
    }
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
    let has_colour = has_colour(&std::io::stdout());
    let cell = |(text, heading): (String, &str)| match is_good(&text)
        .filter(|_| has_colour && ["STATE", "DECISION"].contains(&heading))
    {
        Some(is_good) => {
            Cell::new(text).fg(if is_good { Color::DarkGreen } else { Color::DarkRed })
        }
        None => Cell::new(sanitize(&text)),
    };
    table.add_rows(rows.into_iter().map(|row| row.into_iter().zip(headings).map(cell)));
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    if table.is_empty() { note(when_empty) } else { say(table.trim_fmt()) }
}

/// Escapes the characters with which untrusted text could control a terminal or reorder a line.
pub(crate) fn sanitize(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || reorders(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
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
pub(crate) fn age(time: Time, now: Time) -> String {
    match now.saturating_sub(time) / 1000 {
        seconds @ ..120 => format!("{seconds} s ago"),
        seconds @ ..7200 => format!("{} min ago", seconds / 60),
        seconds @ ..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} days ago", seconds / 86_400),
    }
}

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The first `limit` of `items`, and how many more there are.
pub(crate) fn some_of(items: &[impl Display], limit: usize) -> String {
    match items.split_at_checked(limit) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", list(first), rest.len()),
        _ => list(items),
    }
}

/// `count` and the noun that goes with it.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Labelled lines that describe one thing.
#[derive(Debug, Default)]
pub(crate) struct Sheet(Vec<String>);

impl Sheet {
    pub(crate) fn line(&mut self, label: &str, text: impl Display) {
        self.0.push(format!("{label:<14}{}", sanitize(&text.to_string())));
    }
}

impl Display for Sheet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}
