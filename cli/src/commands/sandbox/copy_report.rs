//! Printing what a copy has done.

use std::fmt::Display;
use std::path::Path;

use itertools::Itertools;
use serde_json::{Value, json};
use umbra_transfer::{Backup, Conflict, HistoryEvent, Received, Sent, UNDO_RETENTION};

use crate::output::{self, sanitize, some_of, warn};

/// How many paths a summary names, and how many a warning does.
const IN_A_SUMMARY: usize = 8;
const IN_A_WARNING: usize = 20;

fn note(text: impl Display) {
    output::note(sanitize(&text.to_string()));
}

pub(crate) fn print_sent(sent: &Sent) {
    if !sent.ignored.is_empty() {
        // Top-level paths come first, because those are the ones that a user looks for.
        let ignored =
            sent.ignored.iter().sorted_by_key(|path| path[..path.len() - 1].contains(&b'/'));
        let ignored = some_of(&ignored.collect_vec(), IN_A_SUMMARY);
        note(format_args!(
            "Stayed here, since git ignores them: {ignored}. --include PATTERN sends more."
        ));
    }
    if let Some(refs) = &sent.replaced_work {
        note(format_args!(
            "The sandbox's own commits and edits there were replaced. It keeps them under {refs}"
        ));
    }
    if !sent.withheld.is_empty() {
        let withheld = some_of(&sent.withheld, IN_A_WARNING);
        note(format_args!(
            "Stayed here, since they hold a key: {withheld}. --include PATTERN sends one."
        ));
    }
}

/// `fetch` says how to get the ignored files, if the sandbox still has them.
pub(crate) fn print_received(received: &Received, fetch: Option<&str>) {
    let changes = [
        ("Changed", &received.replaced),
        ("Added", &received.added),
        ("Deleted", &received.deleted),
    ];
    for (verb, paths) in changes.into_iter().filter(|(_, paths)| !paths.is_empty()) {
        note(format_args!("{verb}: {}", some_of(paths, IN_A_SUMMARY)));
    }
    print_history(received);
    for Backup { path, backup } in received.guarded.iter().take(IN_A_SUMMARY) {
        let path = path.strip_prefix(&received.folder).unwrap_or(path).display();
        note(format_args!(
            "Your {path}, as it is now, is kept for `umbra undo` in {}",
            backup.display()
        ));
    }
    if !received.ignored.is_empty() {
        let ignored = some_of(&received.ignored, IN_A_SUMMARY);
        let remedy = match (fetch, &received.kept_in) {
            (Some(fetch), _) => fetch.to_owned(),
            (None, Some(folder)) => format!("They are {}", kept_in(folder)),
            (None, None) => String::new(),
        };
        note(format_args!("Not brought back, since git ignores them: {ignored}. {remedy}"));
    }
    warn_of_each(&received.refused, |(path, why)| format!("{path} is left out: {why}"));
    if let Some(folder) = received.kept_in.as_ref().filter(|_| !received.refused.is_empty()) {
        note(format_args!("What was left out is {}", kept_in(folder)));
    }
    warn_of_each(&received.conflicts, |Conflict { path, aside }| {
        format!("{path} has changed here too; the sandbox's is {aside}")
    });
    warn_of_all(&received.spared, "the sandbox deleted these, which have changed here and so stay");
    warn_of_all(
        &received.uncommitted,
        "these were replaced or deleted, and you had not committed them",
    );
    warn_of_all(&received.exposed, "git no longer ignores these, so take care not to commit them");
    if !received.auto_run.is_empty() {
        let kinds = received.auto_run.iter().map(|paths| some_of(paths, IN_A_WARNING));
        warn(format_args!("tools run these unasked, so read them first: {}", output::list(kinds)));
    }
    if received.is_undoable {
        note(format_args!("`umbra undo{}` takes this copy back.", argument_for(&received.folder)));
    }
}

fn kept_in(folder: &Path) -> String {
    format!("kept for {} days in {}", UNDO_RETENTION.as_secs() / 86_400, folder.display())
}

/// The folder as an argument for `undo`, unless it is within the current folder.
fn argument_for(folder: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    let quoted =
        shlex::try_quote(&folder.to_string_lossy()).map(|it| format!(" {it}")).unwrap_or_default();
    if folder.starts_with(here) { String::new() } else { quoted }
}

fn warn_of_each<T>(items: &[T], text: impl Fn(&T) -> String) {
    items.iter().take(IN_A_WARNING).for_each(|item| warn(text(item)));
    if items.len() > IN_A_WARNING {
        warn(format_args!("and {} more like those", items.len() - IN_A_WARNING));
    }
}

fn warn_of_all(paths: &[impl Display], what: &str) {
    if !paths.is_empty() {
        warn(format_args!("{what}: {}", some_of(paths, IN_A_WARNING)));
    }
}

fn print_history(received: &Received) {
    let short = |name: &dyn Display| name.to_string().trim_start_matches("refs/heads/").to_owned();
    for (top, events) in &received.history.iter().chunk_by(|(top, _)| top) {
        let place = if top.is_empty() { String::new() } else { format!(" in {top}") };
        let mut branches = Vec::new();
        let mut saved = Vec::new();
        let mut notes = Vec::new();
        let mut warnings = Vec::new();
        // Only some warnings are shown, so those about overwriting a file come first.
        let is_harmless = |event: &&HistoryEvent| {
            matches!(event, HistoryEvent::IgnoredFile { exists: false, .. })
        };
        for event in events.map(|(_, event)| event).sorted_by_key(is_harmless) {
            match event {
                HistoryEvent::Created => notes.push(format!("Made a repository{place}.")),
                HistoryEvent::Branch { name } => branches.push(short(name)),
                HistoryEvent::Saved { name } => saved.push(name),
                HistoryEvent::Switched { to } => notes.push(format!("HEAD{place} is now on {}.", short(to))),
                HistoryEvent::Stayed { theirs } => {
                    notes.push(format!("HEAD{place} stays where it is; the sandbox's is on {}.", short(theirs)))
                }
                HistoryEvent::Diverged { name, aside } => warnings.push(format!(
                    "{}{place} cannot simply move forward; the sandbox's commits are on the branch {}",
                    short(name),
                    short(aside)
                )),
                HistoryEvent::IgnoredFile { commit, path, exists: true } => warnings.push(format!(
                    "merging or checking out commit {commit:.12} overwrites your {path}, which is not in git"
                )),
                HistoryEvent::IgnoredFile { commit, path, exists: false } => {
                    warnings.push(format!("commit {commit:.12} has {path}, which git ignores here"))
                }
                HistoryEvent::Unmerged => warnings.push(format!(
                    "the sandbox left a merge{place} unfinished, so some files may have conflict markers"
                )),
                HistoryEvent::Shallow => {
                    warnings.push(format!("the sandbox's commits{place} lack older history, so this clone is now shallow"))
                }
                HistoryEvent::Partial => warnings.push(format!(
                    "the repository{place} is a partial clone; give it `git config remote.origin.url URL` to get the rest"
                )),
                HistoryEvent::Failed { why } => warnings.push(format!("no commit has come{place}: {why}")),
            }
        }
        if !branches.is_empty() {
            note(format_args!("New commits{place} are on {}.", some_of(&branches, IN_A_SUMMARY)));
        }
        if !saved.is_empty() {
            note(format_args!(
                "What has no branch{place} is under {}.",
                some_of(&saved, IN_A_SUMMARY)
            ));
        }
        notes.into_iter().for_each(note);
        warn_of_each(&warnings, String::clone);
    }
}

fn texts(paths: &[impl Display]) -> Value {
    paths.iter().map(ToString::to_string).collect()
}

/// Unlike the text, JSON lists every path.
pub(crate) fn json_of_sent(sent: &Sent) -> [(&'static str, Value); 2] {
    [("ignored", texts(&sent.ignored)), ("withheld", texts(&sent.withheld))]
}

pub(crate) fn json_of_received(received: &Received) -> [(&'static str, Value); 7] {
    let conflicts = received.conflicts.iter().map(
        |Conflict { path, aside }| json!({"path": path.to_string(), "aside": aside.to_string()}),
    );
    let refused = received
        .refused
        .iter()
        .map(|(path, why)| json!({"path": path.to_string(), "reason": why.to_string()}));
    [
        ("added", texts(&received.added)),
        ("replaced", texts(&received.replaced)),
        ("deleted", texts(&received.deleted)),
        ("ignored", texts(&received.ignored)),
        ("auto_run", texts(&received.auto_run.concat())),
        ("conflicts", conflicts.collect()),
        ("refused", refused.collect()),
    ]
}
