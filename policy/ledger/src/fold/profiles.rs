//! The profiles, as the records that have passed leave them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use umbra_rules::{Item, Key, Name};

use super::document::{Document, EditRef};
use super::register::Register;
use crate::act::Edit;
use crate::authority::Tally;
use crate::dag::{Dag, Ix, NOW};
use crate::{Act, MemberId, ProfileId, Version};

#[derive(Debug, Default)]
pub(super) struct Profiles {
    pub(super) document: Document,
    pub(super) entries: BTreeMap<ProfileId, Entry>,
    /// The places that have been edited since `entries` was last brought up to date.
    stale: BTreeSet<(ProfileId, Key)>,
}

#[derive(Debug, Default)]
pub(super) struct Entry {
    /// `None` until the record that creates it has passed.
    pub(super) name: Option<Name>,
    pub(super) deleted: bool,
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
        (record, at): (Ix, Ix),
        profile: ProfileId,
        edits: impl Iterator<Item = (usize, &'a Edit)> + Clone,
    ) {
        self.stale.extend(edits.clone().map(|(_, edit)| (profile, edit.key())));
        self.document.apply(dag, tally, (record, at), profile, edits);
    }

    /// Whether `edit` can only stop requests, given what its author saw in its place: it adds a
    /// block or a blocking pattern, or removes an allow that restricts no other.
    pub(super) fn narrows(
        &self,
        dag: &Dag,
        tally: &Tally,
        at: Ix,
        profile: ProfileId,
        edit: &Edit,
    ) -> bool {
        let key = edit.key();
        let dispensable = |old: Option<&Item>| match old {
            Some(Item::Allow(rule)) => !rule.restricts_others(),
            old => old.is_none() || old == edit.item(),
        };
        edit.item().map_or(matches!(key, Key::Rule(_)), Item::only_restricts)
            && self
                .document
                .read(dag, tally, at, profile, &key)
                .iter()
                .all(|e| dispensable(item(dag, *e)))
    }

    /// Reads back from the document every place that has been edited.
    pub(super) fn refresh(&mut self, dag: &Dag, tally: &Tally) {
        for (profile, key) in std::mem::take(&mut self.stale) {
            let version = |edit: EditRef| Version {
                record: dag[edit.0].hash(),
                author: dag[edit.0].author(),
                item: item(dag, edit).cloned(),
            };
            let edits = self.document.read(dag, tally, NOW, profile, &key);
            let versions: Arc<[Version]> = edits.into_iter().map(version).collect();
            let places = Arc::make_mut(&mut self.entry(profile).places);
            match versions.iter().any(|version| version.item.is_some()) {
                true => places.insert(key, versions),
                false => places.remove(&key),
            };
        }
    }
}

fn item(dag: &Dag, (record, number): EditRef) -> Option<&Item> {
    match dag[record].act() {
        Act::CreateProfile(create) => create.edits.get(number)?.item(),
        Act::EditProfile(edit) => edit.edits.get(number)?.item(),
        _ => None,
    }
}
