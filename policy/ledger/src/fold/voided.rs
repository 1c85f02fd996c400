//! What remains of a record that something concurrent has voided: whatever narrows, or keeps a disk.

use super::Fold;
use crate::Act;
use crate::act::{Edit, EditProfile, Power};
use crate::authority::Roll;
use crate::dag::{Dag, Ix};

impl Fold {
    /// The record at `at` would have passed on its author's signature. Its values stand beside those
    /// that they would have replaced, so that the stricter holds. A recovery leaves only its blocks.
    pub(super) fn keep_what_narrows(&mut self, dag: &Dag, roll: &Roll, at: Ix) {
        let is_recovered_from = roll.recovered_between(dag, at, at);
        match dag[at].act() {
            Act::EditProfile(edit) => self.keep_edits(dag, at, edit, is_recovered_from),
            Act::SetPower(set) if set.power == Power::Running => {
                self.cvms.entry(set.cvm).or_default().terminations.add_start(at)
            }
            Act::Retain(retain) => {
                let retention = &mut self.cvms.entry(retain.cvm).or_default().retention;
                retention.keep(at, (retain.holds, retain.expires))
            }
            _ if is_recovered_from => {}
            Act::DeleteProfile(delete) => self.profiles.entry(delete.profile).is_withdrawn = true,
            Act::SetStalenessLimit(set) => self.staleness_limit.keep(at, set.limit),
            Act::SetTcbPolicy(set) => self.tcb.keep(at, set.policy.clone()),
            Act::Attach(attach) if !attach.attached => {
                let attached = &mut self.cvms.entry(attach.cvm).or_default().attached;
                for profile in &attach.profiles {
                    attached.entry(*profile).or_default().keep(at, false);
                }
            }
            _ => {}
        }
    }

    fn keep_edits(&mut self, dag: &Dag, at: Ix, edit: &EditProfile, only_blocks: bool) {
        let Self { profiles, tally, .. } = self;
        let narrows = |(_, it): &(usize, &Edit)| {
            (it.item().is_some() || !only_blocks)
                && profiles.narrows(dag, tally, at, edit.profile, it)
        };
        let (narrowing, others): (Vec<_>, Vec<_>) =
            edit.edits.iter().enumerate().partition(narrows);
        profiles.edit(dag, tally, (at, at), edit.profile, narrowing.into_iter());
        for (number, other) in others.into_iter().filter(|_| !only_blocks) {
            profiles.keep_beside(edit.profile, other.key(), (at, number));
        }
    }
}
