//! The team's profiles, after the records that have passed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use umbra_rules::{Item, Key, Name};

use super::document::{Document, EditRef, EditSource};
use super::register::Register;
use crate::act::Edit;
use crate::authority::Tally;
use crate::dag::{Dag, Ix, NOW};
use crate::{Act, MemberId, ProfileId, Version};

#[derive(Debug, Default)]
pub(super) struct Profiles {
    pub(super) document: Document,
    pub(super) entries: BTreeMap<ProfileId, Entry>,
    /// Edits from voided records. They replace nothing, and can only restrict the current value.
    voided: BTreeMap<(ProfileId, Key), Vec<EditRef>>,
    /// The keys that have been edited since the last [`Self::refresh`].
    stale: BTreeSet<(ProfileId, Key)>,
}

#[derive(Debug, Default)]
pub(super) struct Entry {
    /// `None` until the record that creates it has passed.
    pub(super) name: Option<Name>,
    pub(super) deleted: bool,
    pub(super) is_withdrawn: bool,
    pub(super) access: BTreeMap<Option<MemberId>, Register<bool>>,
    pub(super) places: Arc<BTreeMap<Key, Arc<[Version]>>>,
}

impl Profiles {
    pub(super) fn entry(&mut self, profile: ProfileId) -> &mut Entry {
        self.entries.entry(profile).or_default()
    }

    pub(super) fn edit<'a>(
        &mut self,
        dag: &Dag,
        tally: &Tally,
        source: EditSource,
        edits: impl Iterator<Item = (usize, &'a Edit)> + Clone,
    ) {
        self.stale.extend(edits.clone().map(|(_, edit)| (source.profile, edit.key())));
        self.document.apply(dag, tally, source, edits);
    }

    pub(super) fn add_voided(&mut self, profile: ProfileId, key: Key, edit: EditRef) {
        self.stale.insert((profile, key.clone()));
        self.voided.entry((profile, key)).or_default().push(edit);
    }

    /// The voided edits of `key` that could restrict its `current` edits, and that none of those
    /// has seen. A later edit of the same key settles the matter.
    fn narrowing_voided_edits(
        &self,
        dag: &Dag,
        profile: ProfileId,
        key: &Key,
        current: &[EditRef],
    ) -> Vec<EditRef> {
        let grants = |it: &Item| !it.only_restricts() && !matches!(it, Item::Variable(..));
        let can_be_narrowed = current.iter().filter_map(|it| item(dag, *it)).any(grants);
        let is_settled = |(record, _): &EditRef| {
            current.iter().any(|(other, _)| other == record || dag.precedes(*record, *other))
        };
        let voided = self.voided.get(&(profile, key.clone())).into_iter().flatten().copied();
        voided.filter(|it| can_be_narrowed && !is_settled(it)).collect()
    }

    /// Whether `edit` can only stop requests, given the value that its author saw. That is so if it
    /// adds a block or a blocking pattern, or removes an allow that restricts no other rule.
    pub(super) fn narrows(
        &self,
        dag: &Dag,
        tally: &Tally,
        at: Ix,
        profile: ProfileId,
        edit: &Edit,
    ) -> bool {
        let key = edit.key();
        let is_safe_to_replace = |old: Option<&Item>| match old {
            Some(Item::Allow(rule)) => !rule.restricts_others(),
            old => old.is_none() || old == edit.item(),
        };
        let replaced = || self.document.read(dag, tally, at, profile, &key);
        edit.item().map_or(matches!(key, Key::Rule(_)), Item::only_restricts)
            && replaced().into_iter().all(|old| is_safe_to_replace(item(dag, old)))
    }

    /// Copies the edited keys from the document into `entries`.
    pub(super) fn refresh(&mut self, dag: &Dag, tally: &Tally) {
        for (profile, key) in std::mem::take(&mut self.stale) {
            let version = |edit: EditRef| Version {
                record: dag[edit.0].hash(),
                author: dag[edit.0].author(),
                item: item(dag, edit).cloned(),
            };
            let mut edits = self.document.read(dag, tally, NOW, profile, &key);
            edits.extend(self.narrowing_voided_edits(dag, profile, &key, &edits));
            edits.sort_by_key(|(record, number)| (dag[*record].hash(), *number));
            let versions: Arc<[Version]> = edits.into_iter().map(version).collect();
            let places = Arc::make_mut(&mut self.entry(profile).places);
            match versions.iter().any(|version| version.item.is_some()) {
                true => places.insert(key, versions),
                false => places.remove(&key),
            };
        }
    }
}

fn item(dag: &Dag, edit: EditRef) -> Option<&Item> {
    let (record, number) = edit;
    match dag[record].act() {
        Act::CreateProfile(create) => create.edits.get(number)?.item(),
        Act::EditProfile(edit) => edit.edits.get(number)?.item(),
        _ => None,
    }
}
