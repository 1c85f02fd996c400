//! What remains of a record that a concurrent revocation has voided: its restrictions, and anything
//! that delays the deletion of a disk.

use super::Fold;
use super::document::EditSource;
use crate::Act;
use crate::act::{Edit, EditProfile, Power};
use crate::authority::Membership;
use crate::dag::{Dag, Ix, Standing};

impl Fold {
    /// Keeps the restrictions of the record at `at`, which would have passed on its author's
    /// signature alone. Its values go next to those that they would have replaced, so the stricter
    /// wins. If a recovery voided the record, the only restrictions kept are blocks.
    pub(super) fn keep_restrictions(&mut self, dag: &Dag, membership: &Membership, at: Ix) {
        let is_voided_by_recovery = membership.recovered_between(dag, at, at);
        match dag[at].act() {
            Act::EditProfile(edit) => {
                self.keep_restricting_edits(dag, at, edit, is_voided_by_recovery)
            }
            Act::SetPower(set) if set.power == Power::Running => {
                self.cvms.entry(set.cvm).or_default().terminations.add_start(at)
            }
            Act::Retain(retain) => {
                let retention = &mut self.cvms.entry(retain.cvm).or_default().retention;
                retention.add_voided(at, (retain.holds, retain.expires))
            }
            _ if is_voided_by_recovery => {}
            Act::DeleteProfile(delete) => self.profiles.entry(delete.profile).withdrawals.push(at),
            Act::SetStalenessLimit(set) => self.staleness_limit.add_voided(at, set.limit),
            Act::SetTcbPolicy(set) => self.tcb.add_voided(at, set.policy.clone()),
            Act::Attach(attach) if !attach.attached => {
                let attached = &mut self.cvms.entry(attach.cvm).or_default().attached;
                for profile in &attach.profiles {
                    attached.entry(*profile).or_default().add_voided(at, false);
                }
            }
            _ => {}
        }
    }

    fn keep_restricting_edits(&mut self, dag: &Dag, at: Ix, edit: &EditProfile, only_blocks: bool) {
        let Self { profiles, tally, .. } = self;
        let narrows = |(number, it): &(usize, &Edit)| match dag.standing(at) {
            Standing::Kept(effect) => effect.narrowing.contains(&(*number as u32)),
            _ => {
                (it.item().is_some() || !only_blocks)
                    && profiles.narrows(dag, tally, at, edit.profile, it)
            }
        };
        let (narrowing, others): (Vec<_>, Vec<_>) =
            edit.edits.iter().enumerate().partition(narrows);
        self.narrowing.insert(at, narrowing.iter().map(|(number, _)| *number as u32).collect());
        let source = EditSource { profile: edit.profile, record: at, passed_at: at };
        profiles.edit(dag, tally, source, narrowing.into_iter());
        let counts = |number: usize| !dag.effect(at).replaced.contains(&(number as u32));
        for (number, other) in others.into_iter().filter(|(it, _)| !only_blocks && counts(*it)) {
            profiles.add_voided(edit.profile, other.key(), (at, number));
        }
    }
}
