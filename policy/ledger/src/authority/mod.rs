//! Who may sign what, at each point in the DAG.
//!
//! The *charter* is the part of the ledger that decides this: the records about members, devices,
//! roles, the threshold, sign-on and recovery. [`settle`] turns them into a [`Membership`], which
//! answers questions such as "was this key an admin's when it signed that record?". Start there.

mod ballot;
mod charter;
mod fixed_point;
mod logins;
mod membership;
mod narrowing;
mod recoveries;
mod recovery_keys;
mod revocations;
mod tally;
mod voting;
mod witnesses;

pub(crate) use charter::affects_charter;
pub(crate) use membership::{Membership, View};
pub(crate) use tally::{Candidate, Quorum, Signer, Tally};

use crate::dag::{Dag, Ix};

/// Computes the membership from `records`: the indexes of the charter's records, in ascending order.
///
/// A signature gets its authority from grants in its causal past. It loses that authority to a
/// *revocation*, such as a removal or a demotion, that is in its past or concurrent with it.
/// Concurrent revocations must count, because an author chooses a record's parents: a removed admin
/// could otherwise *backdate* a record by leaving the removal out of its past.
///
/// A revocation is itself signed, so another revocation can void it. The revocations that hold are
/// a fixed point. Each round assumes a set of revocations, replays the charter under it, and
/// collects the revocations that passed. Those are the next round's assumption.
///
/// # Example: a revocation races a grant
///
/// Alice and Bob are admins, Carol and Dave are developers, and the threshold is 1. Alice removes
/// Bob. Bob, who has not seen that or pretends not to have, promotes Carol, and she removes Dave.
///
/// ```text
///          ┌── A: Alice removes Bob
/// start ───┤
///          └── B: Bob makes Carol an admin ─── C: Carol removes Dave
/// ```
///
/// | Round | Assumed | Passed  | Why |
/// |-------|---------|---------|-----|
/// | 1     | nothing | A, B, C | Each author is an admin in the record's own past. |
/// | 2     | A, B, C | A       | A is concurrent with B and voids it. So Carol is no admin at C. |
/// | 3     | A       | A       | What passed is what was assumed, so this is the result. |
///
/// Bob is removed, Carol is still a developer, and Dave stays, in whatever order the records arrive.
/// The rounds also track promotions such as B. Under a threshold above 1, one admin can remove a
/// developer but not an admin, so a promotion can void a concurrent removal.
///
/// If Bob removes Alice instead, the rounds alternate between both removals and neither. That is a
/// [`Dispute`](crate::Dispute): the replica keeps the removal that passed there first, and reports
/// the other. `tests/example.rs` follows both cases.
pub(crate) fn settle(dag: &Dag, records: &[Ix]) -> Membership {
    recoveries::settle_with_valid_recoveries(dag, records)
}
