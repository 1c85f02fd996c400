//! Good values, from which the seeds are made.

use std::fmt::Debug;
use std::str::FromStr;

use umbra_ledger::act::{Attestation, CreateTeam};
use umbra_ledger::audit::{Chain, ChainTip, Decision, Entry, Event, Outcome, Segment};
use umbra_ledger::{CvmId, Hash, Measurements, MemberId, Record, SigningKey, TeamId};
use umbra_rules::{Layer, Policy, ProfileFile, Reason, RuleRef, Scheme};

pub(crate) const HASH: Hash = Hash([7; 32]);
pub(crate) const TEAM: TeamId = TeamId::of(HASH);
pub(crate) const MEMBER: MemberId = MemberId::of(HASH);
pub(crate) const CVM: CvmId = CvmId::of(HASH);

/// A profile with every field.
pub(crate) const PROFILE: &str = include_str!("profile.toml");

pub(crate) fn parsed<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub(crate) fn key(number: u8) -> SigningKey {
    SigningKey::from_seed(&[number; 32])
}

pub(crate) fn policy(profile: &str) -> Policy {
    let file = ProfileFile::parse(profile.as_bytes()).unwrap();
    Policy::compose(&[Layer::new(parsed("work"), &file.items)])
}

/// The first record of a team, by key 0. Key 1 is its recovery key.
pub(crate) fn founding() -> Record {
    let found = CreateTeam {
        name: parsed("team"),
        attestation: Attestation::Emulated,
        founder: parsed("ada"),
        device: parsed("laptop"),
        recovery: key(1).public(),
        images: [(parsed("image"), Measurements::Emulated)].into(),
    };
    Record::sign(&key(0), None, Vec::new(), 0, &found.into()).unwrap()
}

pub(crate) fn decision() -> Decision {
    Decision {
        time: 1,
        method: "GET".into(),
        scheme: Scheme::Https,
        host: "a.test".into(),
        port: 443,
        path: "/".into(),
        rule: Some(RuleRef { profile: Some(parsed("work")), id: parsed("rule") }),
        refused: Some(Reason::BlockedDestination),
        secrets: vec![parsed("token")],
        attributes: vec![(parsed("model"), "small".into())],
        actions: Default::default(),
        heads: Vec::new(),
        verdict: None,
    }
}

/// The first segment of a chain of the team `TEAM`, with an entry of each kind.
pub(crate) fn segment() -> Segment {
    let [actor, action, target, detail] = ["ada", "session.open", "box", ""].map(String::from);
    let event = Event { time: 1, actor, action, target, detail, concerns: vec![MEMBER] };
    let outcome = Outcome { cut: Some((Reason::SecretDetected, None)), ..Outcome::default() };
    let entries =
        [Entry::Decision(decision().into()), Entry::Outcome(outcome), Entry::Event(event.into())];
    let chain = Chain { node: key(0).public(), boot: 1, subject: Some(CVM), salvage: None };
    Segment::sign(&key(0), &TEAM, chain, ChainTip::default(), 1, &entries)
}
