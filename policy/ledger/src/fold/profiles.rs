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
    /// The voided records that deleted it.
    pub(super) withdrawals: Vec<Ix>,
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
        let replaced = &dag.effect(source.record).replaced;
        let edits = edits.filter(|(number, _)| !replaced.contains(&(*number as u32)));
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

    pub(super) fn is_deleted(&self, profile: &ProfileId) -> bool {
        self.entries.get(profile).is_some_and(|entry| entry.deleted)
    }

    /// The records that grant access to the remaining profiles, or have withdrawn them.
    pub(super) fn live_settings(&self) -> impl Iterator<Item = Ix> {
        self.entries.values().filter(|entry| !entry.deleted).flat_map(|entry| {
            let access = entry.access.values().flat_map(Register::records);
            access.chain(entry.withdrawals.iter().copied())
        })
    }

    /// The records that created the remaining profiles, and the edits in effect by their positions.
    /// A removal is among them only while it is concurrent with a value, or a `contested` record
    /// edits its key.
    pub(super) fn live_edits(
        &self,
        dag: &Dag,
        tally: &Tally,
        contested: &[Ix],
    ) -> Vec<(Ix, Option<usize>)> {
        let mut live = Vec::new();
        let mut keys = BTreeSet::new();
        for (profile, entry) in self.entries.iter().filter(|(_, entry)| !entry.deleted) {
            let created = entry.name.as_ref().and(dag.index_of(&profile.record()));
            live.extend(created.map(|record| (record, None)));
            keys.extend(entry.places.keys().map(|key| (*profile, key.clone())));
        }
        for record in contested {
            if let Act::EditProfile(edit) = dag[*record].act()
                && !self.is_deleted(&edit.profile)
            {
                keys.extend(edit.edits.iter().map(|it| (edit.profile, it.key())));
            }
        }
        for (profile, key) in keys {
            let edits = self.current_edits(dag, tally, profile, &key);
            live.extend(edits.into_iter().map(|(record, number)| (record, Some(number))));
        }
        live
    }

    fn current_edits(
        &self,
        dag: &Dag,
        tally: &Tally,
        profile: ProfileId,
        key: &Key,
    ) -> Vec<EditRef> {
        let mut edits = self.document.read(dag, tally, NOW, profile, key);
        edits.extend(self.narrowing_voided_edits(dag, profile, key, &edits));
        edits.sort_by_key(|(record, number)| (dag[*record].hash(), *number));
        edits
    }

    /// Copies the edited keys from the document into `entries`.
    pub(super) fn refresh(&mut self, dag: &Dag, tally: &Tally) {
        for (profile, key) in std::mem::take(&mut self.stale) {
            let version = |edit: EditRef| Version {
                record: dag[edit.0].hash(),
                author: dag[edit.0].author(),
                item: item(dag, edit).cloned(),
            };
            let edits = self.current_edits(dag, tally, profile, &key);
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
    dag[record].act().edits().get(number)?.item()
}
