//! Whether a CVM is terminated, and whether that can be undone.

use std::collections::BTreeSet;

use super::register::may_not_have_seen;
use crate::act::{CvmRole, Role};
use crate::authority::{Membership, Tally, View};
use crate::dag::{Dag, Ix, NOW};
use crate::{CvmId, MemberId, Termination};

#[derive(Debug, Default)]
pub(super) struct Terminations {
    /// Whether the CVM's owner has terminated it or, for a gateway, any admin.
    pub(super) is_final: bool,
    reversible: Vec<ReversibleTermination>,
    /// The records that have started the CVM.
    starts: Vec<Ix>,
}

#[derive(Debug)]
struct ReversibleTermination {
    record: Ix,
    /// The signer, if they are an admin even under concurrent revocations.
    admin: Option<MemberId>,
    threshold: usize,
}

/// How a CVM has been terminated.
pub(super) enum Terminated {
    Permanently,
    Reversibly(Termination),
}

impl Terminations {
    pub(super) fn add(
        &mut self,
        dag: &Dag,
        membership: &Membership,
        tally: &Tally,
        record: Ix,
        cvm: &CvmId,
    ) {
        let Ok(launch) = tally.get(dag, &cvm.record(), record) else { return };
        let is_gateway = dag.launch(cvm).is_some_and(|it| it.role == CvmRole::Gateway);
        // A termination that a stolen device backdates still stops the CVM, but is never final.
        let signer = membership.signer(dag, &dag[record].author(), record, View::All);
        let admin = signer.filter(|it| it.role == Role::Admin).map(|it| it.member);
        self.is_final |= match is_gateway {
            true => admin.is_some(),
            false => signer.is_some_and(|it| it.member == launch.author.member),
        };
        if !self.is_final {
            let threshold = membership.strictest_threshold(dag, record);
            self.reversible.push(ReversibleTermination { record, admin, threshold });
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.is_final && self.reversible.is_empty()
    }

    /// The starts that may undo a termination.
    pub(super) fn records(&self) -> impl Iterator<Item = Ix> {
        self.starts.iter().copied().filter(|_| !self.reversible.is_empty())
    }

    pub(super) fn add_start(&mut self, record: Ix) {
        self.starts.push(record);
    }

    pub(super) fn state(
        &self,
        dag: &Dag,
        membership: &Membership,
        tally: &Tally,
    ) -> Option<Terminated> {
        if self.is_final {
            return Some(Terminated::Permanently);
        }
        let is_undone = |it: &ReversibleTermination| {
            self.starts.iter().any(|start| {
                tally.passed_before(dag, it.record, *start)
                    && !may_not_have_seen(dag, tally, *start, it.record)
            })
        };
        let in_effect = Vec::from_iter(self.reversible.iter().filter(|it| !is_undone(it)));
        let threshold = in_effect.iter().map(|it| it.threshold).max()?;
        let admins: BTreeSet<MemberId> = (in_effect.iter().filter_map(|it| it.admin))
            .filter(|admin| membership.is_admin(dag, *admin, NOW, View::All))
            .collect();
        if threshold > 1 && admins.len() >= threshold {
            return Some(Terminated::Permanently);
        }
        let first = in_effect.iter().map(|it| it.record).min_by_key(|it| dag.rank(*it))?;
        Some(Terminated::Reversibly(Termination {
            record: dag[first].hash(),
            by: tally.0.get(&first)?.author.member,
            time: dag[first].time(),
        }))
    }
}
