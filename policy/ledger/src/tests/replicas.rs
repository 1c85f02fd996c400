//! Replicas that sign as devices do and sync as nodes do, for the tests of leases and checkpoints.

use super::*;

/// Later than every record of a new [`History`].
pub(super) const START: Time = 1_000_000_000;

#[track_caller]
pub(super) fn sync(one: &mut Ledger, other: &mut Ledger) {
    other.extend(one.beyond(&other.summary().0)).unwrap();
    one.extend(other.beyond(&one.summary().0)).unwrap();
}

pub(super) fn sign_with(ledger: &mut Ledger, key: &SigningKey, act: impl Into<Act>) -> Hash {
    let now = ledger.records().map(|record| record.time() + 1).fold(START, Time::max);
    let record = ledger.sign(key, now, &act.into()).unwrap();
    ledger.extend([record.clone()]).unwrap();
    record.hash()
}

pub(super) fn sign(ledger: &mut Ledger, person: usize, act: impl Into<Act>) -> Hash {
    sign_with(ledger, &key(person, 0), act)
}

/// Has the first of `admins` propose a checkpoint, and the others check and approve it.
pub(super) fn checkpoint(ledger: &mut Ledger, admins: &[usize]) -> Hash {
    let proposal = sign(ledger, admins[0], Ledger::checkpoint());
    for admin in &admins[1..] {
        assert!(ledger.would_make(&proposal, Time::MAX));
        sign(ledger, *admin, Approve { proposal });
    }
    proposal
}

pub(super) fn team(ledger: &Ledger) -> &Team {
    ledger.team().unwrap()
}

/// An empty replica that has synced with `peer`.
pub(super) fn newcomer(peer: &Ledger) -> Ledger {
    let mut ledger = Ledger::new(team(peer).id);
    ledger.extend(peer.beyond(&[])).unwrap();
    ledger
}

/// The team without what differs among replicas that are in sync.
pub(super) fn shared_state(ledger: &Ledger) -> Team {
    let mut team = Team { last_ended: None, parents: Vec::new(), ..team(ledger).clone() };
    team.cvms.retain(|_, cvm| !cvm.is_deletable(0));
    team
}

/// Launches a throwaway CVM of `person`, and enrols a node for it.
pub(super) fn lease(ledger: &mut Ledger, person: usize, expires: Time) -> CvmId {
    let name = named(format!("run-{}-{}", ledger.tombstones().len(), ledger.records().len()));
    let launch = Launch { name, expires: Some(expires), ..local(CvmRole::Dev) };
    let cvm = CvmId::of(sign(ledger, person, launch));
    let node = SigningKey::from_seed(&cvm.0);
    let id = team(ledger).id;
    let proof = consent(&ticket(), &id, &node.public());
    let enrol = Enrol { cvm, sealing: None, evidence: Default::default(), proof }.into();
    let enrolment = Record::sign(&node, Some(id), vec![cvm.record()], START, &enrol).unwrap();
    ledger.extend([Arc::new(enrolment)]).unwrap();
    sign_with(ledger, &node, Announce { cvm, addresses: vec!["here".into()] });
    cvm
}

pub(super) fn terminate(ledger: &mut Ledger, person: usize, cvm: CvmId) {
    sign(ledger, person, SetPower { cvm, power: Power::Terminated });
}
