//! Deciding when a CVM's disk may be deleted.

use std::path::Path;

use umbra_ledger::{Cvm, Termination, Time};
use umbra_store::files;

/// Whether the disk of `cvm` may be deleted at `now`.
///
/// An owner has a week to undo a termination. The record's author could backdate it, so the week
/// starts when this function first sees the termination. That time is stored in `folder`.
pub fn is_due_for_deletion(cvm: &Cvm, folder: &Path, now: Time) -> bool {
    let has_waited =
        |it: Termination| has_waited(&folder.join(format!("terminated-{}", it.record)), now);
    cvm.is_deletable(now) || cvm.termination.is_some_and(has_waited)
}

/// Whether a disk's week is over. It starts when the file `first_seen` is created by the first call.
pub(crate) fn has_waited(first_seen: &Path, now: Time) -> bool {
    let time = files::read_or_create(first_seen, || Ok(now.to_string().into())).ok();
    let time = time.and_then(|time| str::from_utf8(&time).ok()?.parse().ok());
    time.is_some_and(|seen| Termination::kept_until(seen) <= now)
}

#[cfg(test)]
mod tests {
    use umbra_ledger::Hash;

    use super::*;

    #[test]
    fn a_backdated_termination_still_leaves_the_disk_for_a_week() {
        const WEEK: Time = 7 * 86_400_000;
        let folder = tempfile::tempdir().unwrap();
        let id = Hash([1; 32]);
        let cvm = serde_json::json!({
            "id": id, "name": "dev", "role": "dev", "owner": id, "image": "umbra", "provider": "host",
            "size": {}, "launched": 0, "is_attended": false,
            "ticket": id, "kept": [], "revision": id, "power": "terminated",
            "termination": {"record": id, "by": id, "time": 0},
            "suspended": false, "profiles": {}, "shared_with": [], "allowances": [], "nodes": [],
        });
        let cvm: Cvm = serde_json::from_value(cvm).unwrap();
        let is_due = |now| is_due_for_deletion(&cvm, folder.path(), now);
        assert!(!is_due(9 * WEEK) && !is_due(10 * WEEK - 1) && is_due(10 * WEEK));
    }
}
