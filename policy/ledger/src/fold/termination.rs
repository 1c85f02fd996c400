//! Whether a CVM is terminated, and whether that can be undone.

use std::collections::BTreeSet;

use crate::act::{CvmRole, Role};
use crate::authority::{Roll, Tally, View};
use crate::dag::{Dag, Ix, NOW};
use crate::{Act, CvmId, MemberId, Termination};

#[derive(Debug, Default)]
pub(super) struct Terminations {
    /// Whether its owner has signed one, or for a gateway any admin.
    is_final: bool,
    others: Vec<Signed>,
    /// The records that have started the CVM.
    starts: Vec<Ix>,
}

#[derive(Debug)]
struct Signed {
    record: Ix,
    /// Its signer, if they are an admin whatever was concurrent.
    admin: Option<MemberId>,
    threshold: usize,
}

/// How a CVM has been terminated.
pub(super) enum Terminated {
    ForGood,
    Reversibly(Termination),
}

impl Terminations {
    pub(super) fn add(&mut self, dag: &Dag, roll: &Roll, tally: &Tally, record: Ix, cvm: &CvmId) {
        let Ok(launch) = tally.get(dag, &cvm.record(), record) else { return };
        let is_gateway = matches!(dag[launch.ballot.record].act(), Act::Launch(it) if it.role == CvmRole::Gateway);
        // A stolen device that backdates one still stops the CVM, but deletes nothing.
        let signer = roll.signer(dag, &dag[record].author(), record, View::All);
        let admin = signer.filter(|it| it.role == Role::Admin).map(|it| it.member);
        self.is_final |= match is_gateway {
            true => admin.is_some(),
            false => signer.is_some_and(|it| it.member == launch.author.member),
        };
        if !self.is_final {
            let threshold = roll.threshold(dag, record).max(roll.raised_since(dag, record, record));
            self.others.push(Signed { record, admin, threshold });
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.is_final && self.others.is_empty()
    }

    pub(super) fn add_start(&mut self, record: Ix) {
        self.starts.push(record);
    }

    pub(super) fn state(&self, dag: &Dag, roll: &Roll, tally: &Tally) -> Option<Terminated> {
        if self.is_final {
            return Some(Terminated::ForGood);
        }
        let is_undone = |it: &Signed| {
            self.starts.iter().any(|start| tally.passed_before(dag, it.record, *start))
        };
        let standing = Vec::from_iter(self.others.iter().filter(|it| !is_undone(it)));
        let threshold = standing.iter().map(|it| it.threshold).max()?;
        let admins: BTreeSet<MemberId> = (standing.iter().filter_map(|it| it.admin))
            .filter(|admin| roll.role(dag, *admin, NOW, View::All) == Some(Role::Admin))
            .collect();
        if threshold > 1 && admins.len() >= threshold {
            return Some(Terminated::ForGood);
        }
        let first = standing.iter().map(|it| it.record).min_by_key(|it| dag.rank(*it))?;
        Some(Terminated::Reversibly(Termination {
            record: dag[first].hash(),
            by: tally.0.get(&first)?.author.member,
            time: dag[first].time(),
        }))
    }
}
