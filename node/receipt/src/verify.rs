//! Verifying a receipt, from nothing but the team's id.
//!
//! The id is the hash of the team's first record. From there the ledger's excerpt shows which images
//! and gateways the admins chose, and a quote shows that the issuer's key was made in such an image.
//! The issuer vouches for the names, the policy, the hosts and the secrets. The rest is checked here.

use umbra_attest::{Collateral, EvidenceVerifier};
use umbra_ledger::act::{Attestation, CvmRole};
use umbra_ledger::audit::{Entry, Segment};
use umbra_ledger::{Excerpt, TcbPolicy, TcbStatus, Team, TeamId, Time};

use crate::statement::{self, Machine, Predicate, Statement, Subject, timestamp};
use crate::{ReceiptError, envelope};

/// A receipt that has passed every check.
#[derive(Debug)]
#[non_exhaustive]
pub struct Verified {
    /// What it says.
    pub statement: Statement,
    /// The team's name.
    pub team: String,
    /// The TCB status that the sandbox's platform had when the receipt was issued.
    pub tcb_status: TcbStatus,
}

/// Whether the start of a file looks like a receipt, with its fields in any order.
pub fn is_receipt(start: &str) -> bool {
    let first_field = start.trim_start().strip_prefix('{').unwrap_or_default().trim_start();
    first_field.starts_with("\"payload") || first_field.starts_with("\"signatures")
}

/// Verifies that `text` is a receipt of the team `id`.
pub fn verify(text: &str, id: TeamId) -> Result<Verified, ReceiptError> {
    let (payload, signer) = envelope::open(text)?;
    let statement: Statement = serde_json::from_slice(&payload).map_err(ReceiptError::malformed)?;
    let Statement { kind, subject: [subject], predicate_type, predicate } = &statement;
    if kind != statement::STATEMENT_TYPE || predicate_type != statement::PREDICATE_TYPE {
        return Err(ReceiptError::malformed("it is another kind of statement"));
    } else if predicate.team != id {
        return Err(ReceiptError::OtherTeam(predicate.team));
    } else if predicate.issuer.key != signer {
        return Err(ReceiptError::Signature);
    }

    let excerpt = Excerpt::verify(id, predicate.records.unpack()?)?;
    let team = Excerpt::verify(id, predicate.issuer_records.unpack()?)?
        .team()
        .ok_or(ReceiptError::Stranger("its issuer"))?;
    let verifier = EvidenceVerifier::new(id);
    let collateral =
        Collateral::authenticate(verifier.root(team.attestation), predicate.collateral.unpack()?)?;
    let issued = predicate.issued.as_millisecond().try_into().unwrap_or(0);
    let quotes = Quotes { verifier, collateral, issued };
    quotes.check(&team, &predicate.issuer, CvmRole::Gateway, "its issuer")?;

    let mut then = check_entry(predicate, &excerpt)?;
    // The team accepted these platforms at the time of the push. Intel may have rated them out of date
    // since, which is reported and not refused.
    then.tcb = TcbPolicy { statuses: TcbStatus::ALL.into(), ..TcbPolicy::default() };
    quotes.check(&then, &predicate.gateway, CvmRole::Gateway, "its gateway")?;
    let tcb_status = quotes.check(&then, &predicate.cvm, CvmRole::Dev, "its CVM")?;

    let is_consistent = *subject == Subject::of(&predicate.update)
        && predicate.hardware_proof == (team.attestation == Attestation::Tdx);
    let verified =
        is_consistent.then(|| Verified { statement, team: team.name.to_string(), tcb_status });
    verified.ok_or(ReceiptError::Inconsistent)
}

/// Checks the gateway's signed entry against the statement. Returns the team as it was then.
fn check_entry(predicate: &Predicate, excerpt: &Excerpt) -> Result<Team, ReceiptError> {
    let segment: Segment = predicate.entry.unpack()?;
    let is_genuine = segment.extends(&predicate.team, segment.heading.at, 0).is_ok()
        && segment.chain.node == predicate.gateway.key
        && segment.chain.subject == Some(predicate.cvm.id);
    let entries = segment.entries().map_err(ReceiptError::malformed)?;
    let [Entry::Decision(push)] = &entries[..] else { return Err(ReceiptError::Inconsistent) };
    let is_described = push.refused.is_none()
        && push.actions.refs.contains(&predicate.update)
        && push.verdict == predicate.approval
        && timestamp(push.time) == predicate.time
        && statement::repository(push) == predicate.repository;
    excerpt
        .team_at(&push.heads)
        .filter(|_| is_genuine && is_described)
        .map(std::sync::Arc::unwrap_or_clone)
        .ok_or(ReceiptError::Inconsistent)
}

struct Quotes {
    verifier: EvidenceVerifier,
    collateral: Collateral,
    issued: Time,
}

impl Quotes {
    /// Checks that `team` launched `machine` in this role, and that its quote shows a trusted image.
    fn check(
        &self,
        team: &Team,
        machine: &Machine,
        role: CvmRole,
        what: &'static str,
    ) -> Result<TcbStatus, ReceiptError> {
        // A name depends on the other CVMs, which the excerpt lacks.
        let is_it = |found: Machine| Machine { name: machine.name.clone(), ..found } == *machine;
        let cvm = team
            .cvms
            .get(&machine.id)
            .filter(|cvm| cvm.role == role && Machine::of(cvm).is_some_and(is_it));
        let (cvm, node) =
            cvm.and_then(|cvm| Some((cvm, cvm.node()?))).ok_or(ReceiptError::Stranger(what))?;
        let attested =
            self.verifier.attest_enrolment(team, &self.collateral, cvm, node, self.issued);
        attested.map(|it| it.report().tcb.status).map_err(|why| ReceiptError::Quote(what, why))
    }
}
