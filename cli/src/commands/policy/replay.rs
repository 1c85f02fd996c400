//! Printing a replay of recent traffic against a change.

use umbra_client::Client;
use umbra_client::policy::replay::{self, Affected, Replay};
use umbra_ledger::Team;

use crate::advice::explain;
use crate::output::{self, counted, sanitize};

/// How many requests of each kind are printed. JSON has them all.
const SHOWN: usize = 20;

/// Replays the last week's requests. If the log cannot be read, it warns and returns `None`.
pub(crate) async fn run(client: &Client, before: Team, after: Team) -> Option<Replay> {
    let warn = |error: &_| output::warn(format_args!("nothing is replayed: {}", explain(error)));
    replay::replay(client, before, after).await.inspect_err(|error| warn(error)).ok()
}

pub(crate) fn describe(replay: &Replay) -> String {
    let kinds = [
        ("Would newly pass", &replay.newly_allowed),
        ("Would newly break", &replay.newly_blocked),
        ("Would depend on the body", &replay.depends_on_body),
    ];
    let requests = counted(replay.requests, "request");
    let mut text =
        format!("Replayed {requests}, without the headers and bodies that patterns read.");
    if kinds.iter().all(|(_, all)| all.is_empty()) {
        text += " None would be decided differently.";
    }
    for (heading, all) in kinds.into_iter().filter(|(_, all)| !all.is_empty()) {
        text += &format!("\n{heading}:");
        for Affected { cvm, request, count } in all.iter().take(SHOWN) {
            text += &format!("\n{count:>6} x {} from {cvm}", sanitize(request));
        }
        if all.len() > SHOWN {
            text += &format!("\n         and {} more, which --json lists", all.len() - SHOWN);
        }
    }
    text
}
