//! The signed segments that chain entries, and checking them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::act::CvmRole;
use crate::cbor::{self, Malformed};
use crate::{Cvm, CvmId, Domain, Hash, PublicKey, Signature, SigningKey, Team, TeamId, Time};

/// One node's entries of one boot, on one subject.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Chain {
    /// The node that writes it.
    pub node: PublicKey,
    /// Random, and new for each boot.
    pub boot: u32,
    /// The CVM whose traffic it holds, or `None` for the node's events.
    pub subject: Option<CvmId>,
    /// Set if it takes up the entries where another chain of that boot has left off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub salvage: Option<ChainRecovery>,
}

/// A later boot signs what it finds in the journal as a chain of its own. It cannot go on with the
/// old one: its disk may have been restored, and that chain have gone further on other nodes.
/// A boot goes on in such a chain too when its database is damaged, or the retention period changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChainRecovery {
    /// The boot that signs it, or the [`RetentionTag`] under which its entries were written.
    pub boot: u32,
    /// The number that its first entry had in the old chain.
    pub first: u64,
}

/// Names a setting of the retention period: the first four bytes of its record's hash.
pub type RetentionTag = u32;

impl Chain {
    /// The chain for which its entries were written, and the number there of its entry `number`.
    pub fn origin(&self, number: u64) -> (Self, u64) {
        (
            Self { salvage: None, ..*self },
            number.saturating_add(self.salvage.map_or(0, |it| it.first)),
        )
    }

    /// Its name.
    pub fn id(&self) -> Hash {
        let subject = self.subject.map_or([0; 32], |cvm| cvm.0);
        let salvage =
            self.salvage.map(|it| [&it.boot.to_be_bytes()[..], &it.first.to_be_bytes()].concat());
        Hash::of(
            Domain::Chain,
            &[&self.node.0[..], &self.boot.to_be_bytes(), &subject, &salvage.unwrap_or_default()]
                .concat(),
        )
    }

    /// The CVM whose node writes it, if that is one which may: only gateways log traffic.
    pub fn writer<'a>(&self, team: &'a Team) -> Option<&'a Cvm> {
        team.cvm_with(&self.node)
            .filter(|cvm| self.subject.is_none() || cvm.role == CvmRole::Gateway)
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

/// A segment without its entries. Where the entries have passed the retention time, it is all that
/// is left: the checkpoint from which the rest of the chain is verified.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heading {
    /// Its place in its chain.
    pub at: Tip,
    /// How many entries it has.
    pub count: u32,
    /// When it was signed, which is no earlier than any entry or segment before it.
    pub time: Time,
    /// The hash of its entries.
    pub entries: Hash,
    /// The node's signature over the team, the chain and the rest of this.
    pub signature: Signature,
}

impl Heading {
    fn signed_bytes(&self, team: &TeamId, chain: &Chain) -> Vec<u8> {
        let Self { at: Tip { next, previous }, count, time, entries, .. } = self;
        let numbers = [*next, u64::from(*count), *time].map(u64::to_be_bytes).concat();
        [&team.0[..], &chain.id().0, &numbers, &previous.map_or([0; 32], |hash| hash.0), &entries.0]
            .concat()
    }

    /// Where the segment after this one goes.
    pub fn tip(&self, team: &TeamId, chain: &Chain) -> Tip {
        let previous = Some(Hash::of(Domain::Segment, &self.signed_bytes(team, chain)));
        Tip { next: self.at.next.saturating_add(self.count.into()), previous }
    }
}

/// Consecutive entries of one chain, signed together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// Its chain.
    pub chain: Chain,
    /// Its place, and its signature.
    pub heading: Heading,
    /// Its entries in CBOR, or `None` in a checkpoint.
    #[serde(with = "serde_bytes")]
    pub entries: Option<Vec<u8>>,
    /// For how many milliseconds nodes have held it, by the sender's count. It is not signed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub age: Option<u64>,
}

impl Segment {
    /// Signs `entries` as the segment of `chain` that goes at `at`.
    pub fn sign(
        key: &SigningKey,
        team: &TeamId,
        chain: Chain,
        at: Tip,
        time: Time,
        entries: &[Entry],
    ) -> Self {
        let count = entries.len() as u32;
        let entries = cbor::encode(&entries);
        let digest = Hash::of(Domain::Entries, &entries);
        let mut heading =
            Heading { at, count, time, entries: digest, signature: Signature([0; 64]) };
        heading.signature = key.sign(Domain::Segment, &heading.signed_bytes(team, &chain));
        Self { chain, heading, entries: Some(entries), age: None }
    }

    /// Its entries, unchecked. A checkpoint has none.
    pub fn entries(&self) -> Result<Vec<Entry>, Malformed> {
        self.entries.as_deref().map_or(Ok(Vec::new()), cbor::decode)
    }

    /// Checks that it is genuine and may follow `tip`, and gives the tip after it. A checkpoint may
    /// stand for any entries up to `expired`, which is [`crate::Retention::expired`].
    pub fn extends(&self, team: &TeamId, tip: Tip, expired: Time) -> Result<Tip, Break> {
        let Self { chain, heading: heading @ Heading { at, .. }, entries, .. } = self;
        let after = heading.tip(team, chain);
        let is_genuine = heading.count > 0
            && entries
                .as_ref()
                .is_none_or(|entries| Hash::of(Domain::Entries, entries) == heading.entries)
            && chain.node.signed(
                Domain::Segment,
                &heading.signed_bytes(team, chain),
                &heading.signature,
            );
        match entries {
            _ if !is_genuine => Err(Break::Altered(at.next, after.next.saturating_sub(1))),
            _ if at.next < tip.next => Err(Break::OutOfOrder(at.next)),
            None if heading.time > expired => Err(Break::DroppedEarly(after.next - 1)),
            Some(_) if at.next > tip.next => Err(Break::Gap(tip.next, at.next - 1)),
            _ if at.next == tip.next && *at != tip => Err(Break::Fork(at.next)),
            _ => Ok(after),
        }
    }
}

/// What is wrong with a copy of a chain, and at which entries.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Break {
    #[error("is altered in entries {0} to {1}")]
    Altered(u64, u64),
    #[error("has a gap: entries {0} to {1} are missing or moved")]
    Gap(u64, u64),
    #[error("is reordered at entry {0}")]
    OutOfOrder(u64),
    #[error("forks at entry {0}")]
    Fork(u64),
    #[error("is truncated: it lacks entries {0} to {1}")]
    Truncated(u64, u64),
    #[error("has dropped the entries up to {0} before the retention time")]
    DroppedEarly(u64),
    #[error("is not signed by a node that may write it")]
    Stranger,
}

/// Checks replicas' copies of a team's chains, each by itself and against the others.
#[derive(Debug)]
pub struct Verifier<'a> {
    team: &'a Team,
    now: Time,
    /// By replica and chain, how far the copy is sound, and whether it has broken there.
    tips: HashMap<(usize, Chain), (Tip, bool)>,
    /// By chain and first entry, the hash of the segment that was seen first.
    seen: HashMap<Chain, HashMap<u64, Option<Hash>>>,
}

impl<'a> Verifier<'a> {
    /// Starts on the chains of `team`.
    pub fn new(team: &'a Team, now: Time) -> Self {
        Self { team, now, tips: HashMap::new(), seen: HashMap::new() }
    }

    /// Checks the next segment of one replica's copy. Only a copy's first break is reported.
    pub fn check(&mut self, replica: usize, segment: &Segment) -> Result<(), Break> {
        let is_new = !self.tips.contains_key(&(replica, segment.chain));
        let (tip, is_broken) = self.tips.entry((replica, segment.chain)).or_default();
        if std::mem::replace(is_broken, true) {
            return Ok(());
        } else if is_new && segment.chain.writer(self.team).is_none() {
            return Err(Break::Stranger);
        }
        let expired = self.team.retention.expired(&segment.chain, self.now);
        let after = segment.extends(&self.team.id, *tip, expired)?;
        let first = segment.heading.at.next;
        if *self.seen.entry(segment.chain).or_default().entry(first).or_insert(after.previous)
            != after.previous
        {
            return Err(Break::Fork(first));
        }
        (*tip, *is_broken) = (after, false);
        Ok(())
    }

    /// How many entries of a replica's copy have been found sound, or `None` if it is broken.
    pub fn length(&self, replica: usize, chain: &Chain) -> Option<u64> {
        let (tip, is_broken) = self.tips.get(&(replica, *chain)).copied().unwrap_or_default();
        (!is_broken).then_some(tip.next)
    }

    /// For each chain, the number of entries in its longest sound copy.
    pub fn longest(&self) -> HashMap<Chain, u64> {
        let mut longest = HashMap::new();
        for ((_, chain), (tip, _)) in &self.tips {
            let known: &mut u64 = longest.entry(*chain).or_default();
            *known = tip.next.max(*known);
        }
        longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::Outcome;

    #[test]
    fn an_altered_removed_reordered_forged_or_forked_segment_is_found_and_a_whole_chain_passes() {
        let key = SigningKey::from_seed(&[1; 32]);
        let team = Hash([2; 32]);
        let chain =
            Chain { node: key.public(), boot: 3, subject: Some(CvmId([4; 32])), salvage: None };
        let sign = |key: &SigningKey, after: Option<&Segment>, of| {
            let at = after.map_or(Tip::default(), |it| it.heading.tip(&TeamId::of(team), &chain));
            Segment::sign(
                key,
                &TeamId::of(team),
                chain,
                at,
                50,
                &[Entry::Outcome(Outcome { of, ..Outcome::default() })],
            )
        };
        let first = sign(&key, None, 0);
        let second = sign(&key, Some(&first), 1);
        let rival = sign(&key, Some(&first), 9);
        let third = sign(&key, Some(&second), 2);
        let forged = sign(&SigningKey::from_seed(&[5; 32]), Some(&first), 1);
        let altered = Segment { entries: rival.entries.clone(), ..second.clone() };
        let checkpoint = Segment { entries: None, ..second.clone() };
        let verify = |segments: &[&Segment], expired| {
            segments
                .iter()
                .try_fold(Tip::default(), |tip, it| it.extends(&TeamId::of(team), tip, expired))
                .map(|tip| tip.next)
        };

        assert_eq!(verify(&[&first, &second, &third], 0), Ok(3));
        assert_eq!(verify(&[&first, &altered], 0), Err(Break::Altered(1, 1)));
        assert_eq!(verify(&[&first, &forged], 0), Err(Break::Altered(1, 1)));
        assert_eq!(verify(&[&first, &third], 0), Err(Break::Gap(1, 1)));
        assert_eq!(verify(&[&first, &second, &first], 0), Err(Break::OutOfOrder(0)));
        assert_eq!(verify(&[&first, &rival, &third], 0), Err(Break::Fork(2)));
        assert_eq!(verify(&[&checkpoint, &third], 50), Ok(3));
        assert_eq!(verify(&[&checkpoint, &third], 49), Err(Break::DroppedEarly(1)));
    }
}
