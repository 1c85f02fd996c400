//! The traffic log: entries, and the signed segments that chain them.
//!
//! A node starts a chain for each boot and each CVM that it logs for, so that a chain can be shown
//! to that CVM's owner whole and still reveal nothing about anyone else.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use umbra_rules::{Id, Reason, RuleRef, Scheme};

use crate::cbor::{self, Malformed};
use crate::{CvmId, Domain, Hash, PublicKey, Signature, SigningKey, TeamId, Time};

const VERSION: u32 = 1;

/// One entry of a chain. None holds a query string, a header's value or a body.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Written before anything is forwarded.
    Decision(Box<Decision>),
    /// Written when an allowed request has ended.
    Outcome(Outcome),
}

/// What a sandbox asked for, and what the gateway decided.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// When.
    pub time: Time,
    /// The method. A tunnel's is `CONNECT`.
    pub method: String,
    /// The scheme.
    pub scheme: Scheme,
    /// The host.
    pub host: String,
    /// The port.
    pub port: u16,
    /// The path. A tunnel's is empty.
    pub path: String,
    /// The rule that decided, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
    /// Why it was refused, or `None` if it was allowed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<Reason>,
    /// The names of the secrets that were injected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Id>,
    /// The body fields that the rule asked to have logged.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<(Id, String)>,
}

/// How an allowed request ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The number of its decision in the chain.
    pub of: u64,
    /// The status that the sandbox got, if it got one.
    pub status: Option<u16>,
    /// Bytes of body sent to the origin.
    pub bytes_out: u64,
    /// Bytes of body sent to the sandbox.
    pub bytes_in: u64,
    /// Why it was cut after it had been allowed, as when a secret turns up late in a stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<(Reason, Option<RuleRef>)>,
    /// The `log` patterns that matched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub noted: Vec<RuleRef>,
}

/// One request: its decision, and its outcome once it has one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// The CVM that made it.
    pub cvm: CvmId,
    /// The decision.
    pub decision: Decision,
    /// The outcome.
    pub outcome: Option<Outcome>,
}

impl Traffic {
    /// Why it was refused or cut, and by which rule.
    pub fn blocked(&self) -> Option<(Reason, Option<&RuleRef>)> {
        let cut = self.outcome.as_ref().and_then(|outcome| outcome.cut.as_ref());
        let refused = self.decision.refused.map(|reason| (reason, self.decision.rule.as_ref()));
        refused.or(cut.map(|(reason, rule)| (*reason, rule.as_ref())))
    }
}

/// Which chain a segment belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chain {
    /// The team.
    pub team: TeamId,
    /// The node that writes it.
    pub node: PublicKey,
    /// Random, and new for each boot.
    pub boot: u64,
    /// The CVM that it is about.
    pub subject: CvmId,
}

impl Chain {
    /// A short name for it.
    pub fn id(&self) -> Hash {
        Hash::of(Domain::Chain, &cbor::encode(self))
    }
}

/// Where the next segment of a chain goes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tip {
    /// The number of its first entry.
    pub next: u64,
    /// The hash of the segment before it.
    pub previous: Option<Hash>,
}

/// What a segment's signature covers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentHeader {
    version: u32,
    /// Its chain.
    pub chain: Chain,
    /// Its place there.
    pub at: Tip,
    count: u64,
    entries: Hash,
}

/// Consecutive entries of one chain, signed together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    #[serde(with = "serde_bytes")]
    header: Vec<u8>,
    signature: Signature,
    #[serde(with = "serde_bytes")]
    entries: Vec<u8>,
}

impl Segment {
    /// Signs `entries` as the next segment of `chain`, and moves `tip` past it.
    pub fn sign(key: &SigningKey, chain: Chain, tip: &mut Tip, entries: &[Entry]) -> Self {
        let (count, entries) = (entries.len() as u64, cbor::encode(&entries));
        let digest = Hash::of(Domain::Entries, &entries);
        let header = cbor::encode(&SegmentHeader {
            version: VERSION,
            chain,
            at: *tip,
            count,
            entries: digest,
        });
        *tip = Tip { next: tip.next + count, previous: Some(Hash::of(Domain::Segment, &header)) };
        Self { signature: key.sign(Domain::Segment, &header), header, entries }
    }

    /// Its header, unchecked.
    pub fn header(&self) -> Result<SegmentHeader, Malformed> {
        cbor::decode(&self.header)
    }

    /// Its entries, unchecked.
    pub fn entries(&self) -> Result<Vec<Entry>, Malformed> {
        cbor::decode(&self.entries)
    }

    /// About how many bytes it takes to send.
    pub fn size(&self) -> usize {
        self.header.len() + self.entries.len() + 100
    }
}

/// A break in a chain.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Break {
    #[error("a segment is unreadable: {0}")]
    Unreadable(#[from] Malformed),
    #[error("chain {0:?} has an altered segment at entry {1}")]
    Altered(Hash, u64),
    #[error("chain {0:?} has a gap: it lacks entries {1} to {2}")]
    Gap(Hash, u64, u64),
    #[error("chain {0:?} forks at entry {1}")]
    Fork(Hash, u64),
}

/// Follows the chains of one node, whose segments come each chain's in order.
#[derive(Debug)]
pub struct Verifier {
    team: TeamId,
    node: PublicKey,
    tips: HashMap<Chain, Tip>,
}

impl Verifier {
    /// Starts on the chains of `node`.
    pub fn new(team: TeamId, node: PublicKey) -> Self {
        Self { team, node, tips: HashMap::new() }
    }

    /// Checks the next segment.
    pub fn check(&mut self, segment: &Segment) -> Result<(), Break> {
        let SegmentHeader { version, chain, at, count, entries } = segment.header()?;
        let genuine = version == VERSION
            && (chain.team, chain.node) == (self.team, self.node)
            && self.node.signed(Domain::Segment, &segment.header, &segment.signature)
            && entries == Hash::of(Domain::Entries, &segment.entries);
        let tip = self.tips.entry(chain).or_default();
        match at {
            _ if !genuine => return Err(Break::Altered(chain.id(), at.next)),
            Tip { next, .. } if next > tip.next => {
                return Err(Break::Gap(chain.id(), tip.next, next - 1));
            }
            at if at != *tip => return Err(Break::Fork(chain.id(), at.next)),
            _ => {}
        }
        let previous = Some(Hash::of(Domain::Segment, &segment.header));
        *tip = Tip { next: at.next.saturating_add(count), previous };
        Ok(())
    }

    /// How many chains and how many entries have been checked.
    pub fn totals(&self) -> (usize, u64) {
        (self.tips.len(), self.tips.values().map(|tip| tip.next).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_altered_removed_forged_or_forked_segment_is_found_and_a_whole_chain_passes() {
        let (key, team) = (SigningKey::from_seed(&[1; 32]), Hash([2; 32]));
        let chain = Chain { team, node: key.public(), boot: 3, subject: Hash([4; 32]) };
        let entry = |of| [Entry::Outcome(Outcome { of, ..Outcome::default() })];
        let mut tip = Tip::default();
        let first = Segment::sign(&key, chain, &mut tip, &entry(0));
        let rival = Segment::sign(&key, chain, &mut tip.clone(), &entry(9));
        let forged =
            Segment::sign(&SigningKey::from_seed(&[5; 32]), chain, &mut tip.clone(), &entry(1));
        let [second, third] = [1, 2].map(|of| Segment::sign(&key, chain, &mut tip, &entry(of)));
        let altered = Segment { entries: rival.entries.clone(), ..second.clone() };
        let verify = |segments: &[&Segment]| {
            let mut verifier = Verifier::new(team, key.public());
            segments
                .iter()
                .try_for_each(|segment| verifier.check(segment))
                .map(|()| verifier.totals())
        };

        assert_eq!(verify(&[&first, &second, &third]), Ok((1, 3)));
        assert_eq!(verify(&[&first, &altered]), Err(Break::Altered(chain.id(), 1)));
        assert_eq!(verify(&[&first, &forged]), Err(Break::Altered(chain.id(), 1)));
        assert_eq!(verify(&[&first, &third]), Err(Break::Gap(chain.id(), 1, 1)));
        assert_eq!(verify(&[&first, &rival, &third]), Err(Break::Fork(chain.id(), 2)));
    }
}
