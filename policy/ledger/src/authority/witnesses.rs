//! Witnesses: records in which a gateway certifies that a join arrived before its invite expired.
//!
//! The ledger has no clock, and a ticket's holder can sign a join at any time with any date. So a
//! join is valid only once a gateway, which has a clock, has witnessed it.

use super::membership::{Membership, View};
use crate::act::CvmRole;
use crate::dag::{Dag, Ix};
use crate::{Act, CvmId, Hash, PublicKey};

impl Membership {
    /// Whether joins with `invite` need a witness. Version 1 signed neither witnesses nor
    /// `team.recovery-key` records, so an invite with no such record in its past may have been
    /// redeemed under version 1 and is exempt.
    pub(crate) fn needs_witness(&self, dag: &Dag, invite: Ix) -> bool {
        self.key_records.iter().any(|record| dag.precedes(*record, invite))
    }

    pub(super) fn is_witnessed(&self, dag: &Dag, join: Ix) -> bool {
        let mut witnesses = self.witnesses.get(&join).into_iter().flatten();
        witnesses.any(|at| match dag[*at].act() {
            Act::Witness(it) => self.may_witness(dag, *at, &dag[*at].author(), &it.sponsor, join),
            _ => false,
        })
    }

    /// The records outside the charter on which the membership depends: those that entitle a gateway
    /// to witness, and those that ratify a removal.
    pub(crate) fn supporting_records(&self, dag: &Dag) -> Vec<Ix> {
        let ratifications = self.assumed.iter().filter_map(|it| it.ratification.as_ref());
        let mut records = Vec::from_iter(ratifications.flat_map(|it| &it.votes).map(|it| it.at));
        for at in self.witnesses.values().flatten() {
            let Act::Witness(witness) = dag[*at].act() else { continue };
            let launch =
                dag.act(&witness.sponsor).and_then(Act::proposal).unwrap_or(&witness.sponsor);
            records
                .extend([launch, &witness.sponsor].into_iter().filter_map(|it| dag.index_of(it)));
            records.extend(dag.enrolments(&dag[*at].author(), CvmId::of(*launch)));
        }
        records
    }

    /// Whether `key` may witness `join` at `at`. It must be enrolled for a gateway, and `sponsor`
    /// must be an admin's launch or approval of that gateway, in the past of `join`.
    pub(crate) fn may_witness(
        &self,
        dag: &Dag,
        at: Ix,
        key: &PublicKey,
        sponsor: &Hash,
        join: Ix,
    ) -> bool {
        let Some(sponsor) = dag.index_before(sponsor, join) else { return false };
        let cvm = match dag[sponsor].act() {
            Act::Approve(approve) => approve.proposal,
            _ => dag[sponsor].hash(),
        };
        let launch = dag.index_before(&cvm, join).map(|it| dag[it].act());
        matches!(launch, Some(Act::Launch(it)) if it.role == CvmRole::Gateway)
            && self.admin_author(dag, sponsor, View::All).is_some()
            && dag.enrolments(key, CvmId::of(cvm)).any(|enrolment| dag.precedes(enrolment, at))
    }
}
