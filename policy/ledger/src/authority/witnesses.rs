//! Gateways' statements that a join came before its invite expired.
//!
//! The fold has no clock, and a ticket's holder can sign a join at any time and give it any date. So a
//! join counts only once a gateway, which does have a clock, has signed that it came in time.

use super::{Roll, View};
use crate::act::{CvmRole, Role};
use crate::dag::{Dag, Ix};
use crate::{Act, Hash, PublicKey};

impl Roll {
    /// Version 1 made no witnesses, and no recovery keys either. So an invite with no such key in
    /// its past may have been redeemed without one.
    pub(crate) fn needs_witness(&self, dag: &Dag, invite: Ix) -> bool {
        self.key_records.iter().any(|record| dag.precedes(*record, invite))
    }

    pub(super) fn is_witnessed(&self, dag: &Dag, join: Ix) -> bool {
        let mut witnesses = self.witnesses.get(&join).into_iter().flatten();
        witnesses.any(|at| match dag[*at].act() {
            Act::Witness(it) => self.may_witness(dag, (*at, &dag[*at].author()), &it.sponsor, join),
            _ => false,
        })
    }

    /// Whether `key` is, at `at`, that of a gateway for which an admin signed `sponsor` before `join`.
    pub(crate) fn may_witness(
        &self,
        dag: &Dag,
        (at, key): (Ix, &PublicKey),
        sponsor: &Hash,
        join: Ix,
    ) -> bool {
        let Some(sponsor) = dag.place_before(sponsor, join) else { return false };
        let cvm = match dag[sponsor].act() {
            Act::Approve(approve) => approve.proposal,
            _ => dag[sponsor].hash(),
        };
        let launch = dag.place_before(&cvm, join).map(|it| dag[it].act());
        let signer = self.signer(dag, &dag[sponsor].author(), sponsor, View::All);
        matches!(launch, Some(Act::Launch(it)) if it.role == CvmRole::Gateway)
            && signer.is_some_and(|it| it.role == Role::Admin)
            && dag.has_enrolled(key, &cvm, at)
    }
}
