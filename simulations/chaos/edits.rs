//! An admin who blocks one path after another.

use std::time::Duration;

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::Value;

use crate::clock;
use crate::cluster::Laptop;
use crate::evidence::Edit;
use crate::harness::HOST;

/// For how long the sandboxes ask for a path before it is blocked.
const NOTICE: Duration = Duration::from_secs(4);
/// A request targets one of the latest N rules: those that are being made, those of the last fault
/// period, or all of them, since a gateway could also forget an old one.
const LATEST: [usize; 3] = [4, 20, usize::MAX];

/// The rules that have been made or are about to be. `NAME` blocks `/late/NAME`.
#[derive(Default)]
pub(crate) struct Rules(Mutex<Vec<String>>);

impl Rules {
    pub(crate) fn pick(&self, random: &mut StdRng) -> Option<String> {
        let rules = self.0.lock();
        let age = random.random::<u16>();
        let among = rules.len().min(*LATEST.choose(random)?);
        rules.iter().rev().nth(usize::from(age).checked_rem(among)?).cloned()
    }
}

/// Edits until the run is stopped. Returns each edit with the name of its rule.
pub(crate) fn make_edits(laptop: &Laptop, rules: &Rules) -> Vec<(String, Edit)> {
    let edit = |number| {
        let rule = format!("{}-{number}", laptop.name);
        rules.0.lock().push(rule.clone());
        clock::sleep(NOTICE)?;
        let from = crate::harness::now();
        let outcome = laptop.home.run(&format!(
            "profile deny work {HOST} --path /late/{rule} --id {rule} --json --wait --timeout 5"
        ));
        let change: Value = serde_json::from_str(&outcome.stdout).unwrap_or_default();
        let edit = Edit {
            during: from..crate::harness::now(),
            is_applied: change["state"] == "applied",
            enforcing: serde_json::from_value(change["enforcing"].clone()).unwrap_or_default(),
            warnings: outcome.stderr,
        };
        Some((rule, edit))
    };
    (0..).map_while(edit).collect()
}
