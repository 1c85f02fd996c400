//! Bringing a profile up to date with the template that it was made from.
//!
//! A profile does not record where its rules came from. A rule counts as the template's only while it is
//! exactly as the template wrote it, so whatever a team has added or changed stays.

use std::collections::BTreeMap;

use anyhow::Result;
use umbra_ledger::act::Edit;
use umbra_rules::{Item, Key, ProfileFile};

type Items = BTreeMap<Key, Item>;

/// Each template that has changed, with its text in version 1. The catalog has today's.
const CHANGED: [(&str, &str); 2] = [
    ("claude", include_str!("version-1/claude.toml")),
    ("codex", include_str!("version-1/codex.toml")),
];

/// How one template has changed.
pub(crate) struct Update {
    /// The template's name, which is also that of its `connect` command.
    pub(crate) name: &'static str,
    /// The items that it used to have, and no longer has in that form.
    outdated: Items,
    current: Items,
}

impl Update {
    pub(crate) fn all() -> Result<Vec<Self>> {
        let read = |(name, former): (&'static str, &str)| {
            let current = super::of_service(name)?.items;
            let mut outdated = ProfileFile::parse(former.as_bytes())?.items;
            outdated.retain(|key, item| current.get(key) != Some(item));
            Ok(Self { name, outdated, current })
        };
        CHANGED.into_iter().map(read).collect()
    }

    /// The template's items of today.
    pub(crate) fn current(&self) -> impl Iterator<Item = &Item> {
        self.current.values()
    }

    /// Whether only the template's earlier version wrote `item`.
    pub(crate) fn is_outdated(&self, item: &Item) -> bool {
        self.outdated.get(&item.key()) == Some(item)
    }

    /// The edits for a profile with these items. There are none unless it is behind.
    pub(crate) fn edits(&self, items: &Items) -> Vec<Edit> {
        let stale: Vec<&Item> =
            self.outdated.values().filter(|item| items.get(&item.key()) == Some(item)).collect();
        if stale.is_empty() {
            return Vec::new();
        }
        let replacements = stale.iter().map(|item| match self.current.get(&item.key()) {
            Some(current) => Edit::put(current.clone()),
            None => Edit::Remove(item.key()),
        });
        // A new item is added only if its predecessor is there, so a rule that the team removed stays away.
        let has_predecessor = |new: &Item| match new {
            Item::Allow(new) => {
                items.values().any(|old| matches!(old, Item::Allow(old) if old.overlaps(new)))
            }
            Item::Injection(new) => stale.iter().any(|old| {
                matches!(old, Item::Injection(old)
                    if old.header == new.header && old.requests.overlaps(&new.requests))
            }),
            _ => false,
        };
        let additions = self.current.iter().filter(|(key, item)| {
            !items.contains_key(key) && !self.outdated.contains_key(key) && has_predecessor(item)
        });
        replacements.chain(additions.map(|(_, item)| Edit::put(item.clone()))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items(text: &str) -> Items {
        ProfileFile::parse(text.as_bytes()).unwrap().items
    }

    fn updated(mut items: Items) -> Items {
        for update in Update::all().unwrap() {
            for edit in update.edits(&items) {
                items.remove(&edit.key());
                items.extend(edit.item().map(|item| (item.key(), item.clone())));
            }
            assert_eq!(update.edits(&items), []);
        }
        items
    }

    #[test]
    fn a_profile_of_version_1_becomes_todays_and_keeps_what_was_added() {
        let own = items(r#"allowed_destinations = [{ host = "*" }]"#);
        assert_eq!(updated(own.clone()), own);
        for (name, former) in CHANGED {
            let current = super::super::of_service(name).unwrap().items;
            let with_own = |items: Items| items.into_iter().chain(own.clone()).collect::<Items>();
            // An update allows nothing that the profile did not, and version 1 had no chat completions.
            let without_chat = |mut items: Items| {
                items.remove(&Key::Rule("codex-chat".parse().unwrap()));
                items.remove(&Key::Injection("codex-chat-key".parse().unwrap()));
                items
            };
            assert_eq!(updated(items(former)), without_chat(current.clone()));
            assert_eq!(
                without_chat(updated(with_own(items(former)))),
                without_chat(with_own(current))
            );
        }
    }

    #[test]
    fn a_rule_that_the_team_has_changed_stays_and_one_that_it_has_removed_stays_away() {
        let rule = |id: &str| Key::Rule(id.parse().unwrap());
        let mut before = items(&CHANGED[1].1.replacen(r#", "/v1/models""#, "", 1));
        before.remove(&rule("codex-chatgpt"));
        let after = updated(before.clone());
        assert_eq!(after[&rule("codex-api")], before[&rule("codex-api")]);
        let rules = after.keys().filter(|key| matches!(key, Key::Rule(_))).cloned();
        let expected = ["codex-api", "codex-no-refresh", "codex-responses"].map(rule);
        assert_eq!(Vec::from_iter(rules), expected);
    }
}
