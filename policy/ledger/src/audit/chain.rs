//! Hash chains of signed segments, and verifying them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{Entry, Packed};
use crate::act::CvmRole;
use crate::cbor::{self, Malformed};
use crate::{CvmId, Domain, Hash, PublicKey, Signature, SigningKey, Team, TeamId, Time};

/// Identifies a chain: one node's entries on one subject, during one boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Chain {
    /// The node that writes it.
    pub node: PublicKey,
    /// Random, and new for each boot.
    pub boot: u32,
    /// The CVM whose traffic it holds, or `None` for the node's events.
    pub subject: Option<CvmId>,
    /// Set if this chain continues another chain of the same boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub salvage: Option<ChainContinuation>,
}

/// Marks a chain that continues an earlier one.
///
/// After a crash, the next boot signs the entries left in the journal as a new chain. Extending the
/// old chain could fork it: the disk may have been restored from a backup, and other nodes may hold
/// more of that chain. A running node also continues in a new chain when its database is damaged,
/// or when the retention period changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChainContinuation {
    /// The boot that signs the new chain, or the [`RetentionTag`] of its entries.
    pub boot: u32,
    /// The number that its first entry had in the old chain.
    pub first: u64,
}

/// Identifies a setting of the retention period: the first four bytes of its record's hash.
pub type RetentionTag = u32;

impl Chain {
    /// Maps entry `number` to the original chain that this one continues, and its number there.
    pub fn origin(&self, number: u64) -> (Self, u64) {
        let offset = self.salvage.map_or(0, |it| it.first);
        (Self { salvage: None, ..*self }, number.saturating_add(offset))
    }

    /// The retention setting of its entries. A chain that continues after a crash has a random value
    /// here, which names no setting.
    pub(crate) fn retention_tag(&self) -> Option<RetentionTag> {
        Some(self.salvage?.boot)
    }

    /// The hash that identifies the chain.
    pub fn id(&self) -> Hash {
        let subject = self.subject.map_or([0; 32], |cvm| cvm.0);
        let salvage =
            self.salvage.map(|it| [&it.boot.to_be_bytes()[..], &it.first.to_be_bytes()].concat());
        let salvage = salvage.unwrap_or_default();
        let parts = [&self.node.0[..], &self.boot.to_be_bytes(), &subject, &salvage];
        Hash::of(Domain::Chain, &parts.concat())
    }
}

/// The end of a chain, where its next segment must attach.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChainTip {
    /// The number of the next entry.
    pub next: u64,
    /// The hash of the last segment, or `None` for an empty chain.
    pub previous: Option<Hash>,
}

/// The signed header of a segment. After the retention period the entries are dropped and only the
/// heading remains, as a *checkpoint* from which the rest of the chain is verified.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heading {
    /// The tip that the segment extends.
    pub at: ChainTip,
    /// How many entries the segment has.
    pub count: u32,
    /// When the segment was signed. No entry or segment before it has a later time.
    pub time: Time,
    /// The hash of its entries.
    pub entries: Hash,
    /// The node's signature over the team, the chain and the other fields here.
    pub signature: Signature,
}

impl Heading {
    fn signed_bytes(&self, team: &TeamId, chain: &Chain) -> Vec<u8> {
        let Self { at: ChainTip { next, previous }, count, time, entries, .. } = self;
        let numbers = [*next, u64::from(*count), *time].map(u64::to_be_bytes).concat();
        [&team.0[..], &chain.id().0, &numbers, &previous.map_or([0; 32], |hash| hash.0), &entries.0]
            .concat()
    }

    /// The chain's tip after this segment.
    pub fn tip(&self, team: &TeamId, chain: &Chain) -> ChainTip {
        let previous = Some(Hash::of(Domain::Segment, &self.signed_bytes(team, chain)));
        ChainTip { next: self.at.next.saturating_add(self.count.into()), previous }
    }
}

/// Consecutive entries of one chain, signed together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// The chain that the segment belongs to.
    pub chain: Chain,
    /// The segment's position and signature.
    pub heading: Heading,
    /// Its entries in CBOR, or `None` in a checkpoint.
    #[serde(with = "serde_bytes")]
    pub entries: Option<Vec<u8>>,
    /// How many milliseconds nodes have held the segment, as the sender counts. This is not signed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub age: Option<u64>,
    /// The segments that have been packed in front of this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packed: Option<Packed>,
}

impl Segment {
    /// Signs `entries` as the segment of `chain` that extends the tip `at`.
    pub fn sign(
        key: &SigningKey,
        team: &TeamId,
        chain: Chain,
        at: ChainTip,
        time: Time,
        entries: &[Entry],
    ) -> Self {
        let count = entries.len() as u32;
        let entries = cbor::encode(&entries);
        let digest = Hash::of(Domain::Entries, &entries);
        let mut heading =
            Heading { at, count, time, entries: digest, signature: Signature([0; 64]) };
        heading.signature = key.sign(Domain::Segment, &heading.signed_bytes(team, &chain));
        Self { chain, heading, entries: Some(entries), age: None, packed: None }
    }

    /// Decodes the entries without verifying them. A checkpoint has none.
    pub fn entries(&self) -> Result<Vec<Entry>, Malformed> {
        let earlier = self.packed.iter().flat_map(|it| &it.parts).map(|part| &part.2[..]);
        let each = earlier.chain(self.entries.as_deref()).map(cbor::decode::<Vec<Entry>>);
        Ok(each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    /// Verifies that the segment is genuine and may follow `tip`, and returns the new tip. A
    /// checkpoint may skip earlier entries, but must be dated no later than `expired`, which comes
    /// from [`crate::Retention::expired`].
    pub fn extends(
        &self,
        team: &TeamId,
        tip: ChainTip,
        expired: Time,
    ) -> Result<ChainTip, ChainError> {
        let Self { chain, heading, entries, .. } = self;
        let at = &self.start();
        let after = heading.tip(team, chain);
        let is_signed = || {
            chain.node.signed(
                Domain::Segment,
                &heading.signed_bytes(team, chain),
                &heading.signature,
            )
        };
        let is_genuine = heading.count > 0
            && entries.as_ref().is_none_or(|it| Hash::of(Domain::Entries, it) == heading.entries)
            && self.is_linked(team)
            && is_signed();
        match entries {
            _ if !is_genuine => Err(ChainError::Altered(at.next, after.next.saturating_sub(1))),
            _ if at.next < tip.next => Err(ChainError::OutOfOrder(at.next)),
            None if heading.time > expired => Err(ChainError::DroppedEarly(after.next - 1)),
            Some(_) if at.next > tip.next => Err(ChainError::Gap(tip.next, at.next - 1)),
            _ if at.next == tip.next && *at != tip => Err(ChainError::Fork(at.next)),
            _ => Ok(after),
        }
    }
}

/// What is wrong with a copy of a chain, and at which entries. Callers put the chain's name before
/// the message.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ChainError {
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

/// Verifies replicas' copies of a team's chains, and compares the copies to find forks.
#[derive(Debug)]
pub struct Verifier<'a> {
    team: &'a Team,
    now: Time,
    roles: HashMap<PublicKey, CvmRole>,
    /// For each replica and chain, the verified tip, and whether verification failed there.
    tips: HashMap<(usize, Chain), (ChainTip, bool)>,
    /// For each chain and entry number, the hash of the first segment seen to start there.
    seen: HashMap<Chain, HashMap<u64, Option<Hash>>>,
}

impl<'a> Verifier<'a> {
    /// A verifier for the chains of `team`.
    pub fn new(team: &'a Team, now: Time) -> Self {
        let nodes =
            team.cvms.values().flat_map(|cvm| cvm.nodes.iter().map(|it| (it.key, cvm.role)));
        Self { team, now, roles: nodes.collect(), tips: HashMap::new(), seen: HashMap::new() }
    }

    /// Verifies the next segment of one replica's copy. Only the first error in a copy is reported.
    pub fn check(&mut self, replica: usize, segment: &Segment) -> Result<(), ChainError> {
        let may_write = match self.roles.get(&segment.chain.node) {
            Some(role) => segment.chain.subject.is_none() || *role == CvmRole::Gateway,
            None => false,
        };
        let (tip, is_broken) = self.tips.entry((replica, segment.chain)).or_default();
        if std::mem::replace(is_broken, true) {
            return Ok(());
        }
        let expired = self.team.retention.expired(&segment.chain, self.now);
        // Once a chain has expired at the gateways, its writer is forgotten. A node that has had less
        // uptime may still hold it.
        let is_forgotten =
            !self.roles.contains_key(&segment.chain.node) && segment.heading.time <= expired;
        if !may_write && segment.entries.is_some() && !is_forgotten {
            return Err(ChainError::Stranger);
        }
        let after = segment.extends(&self.team.id, *tip, expired)?;
        let seen = self.seen.entry(segment.chain).or_default();
        for heading in segment.headings(&self.team.id) {
            let hash = heading.tip(&self.team.id, &segment.chain).previous;
            if *seen.entry(heading.at.next).or_insert(hash) != hash {
                return Err(ChainError::Fork(heading.at.next));
            }
        }
        *tip = after;
        *is_broken = false;
        Ok(())
    }

    /// How many entries of a replica's copy have been verified, or `None` if the copy has an error.
    pub fn length(&self, replica: usize, chain: &Chain) -> Option<u64> {
        let (tip, is_broken) = self.tips.get(&(replica, *chain)).copied().unwrap_or_default();
        (!is_broken).then_some(tip.next)
    }

    /// For each chain, the most entries that have been verified in any copy.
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
        let team = TeamId([2; 32]);
        let chain =
            Chain { node: key.public(), boot: 3, subject: Some(CvmId([4; 32])), salvage: None };
        let sign = |key: &SigningKey, after: Option<&Segment>, of| {
            let at = after.map_or(ChainTip::default(), |it| it.heading.tip(&team, &chain));
            let entry = Entry::Outcome(Outcome { of, ..Outcome::default() });
            Segment::sign(key, &team, chain, at, 50, &[entry])
        };
        let first = sign(&key, None, 0);
        let second = sign(&key, Some(&first), 1);
        let rival = sign(&key, Some(&first), 9);
        let third = sign(&key, Some(&second), 2);
        let forged = sign(&SigningKey::from_seed(&[5; 32]), Some(&first), 1);
        let altered = Segment { entries: rival.entries.clone(), ..second.clone() };
        let checkpoint = Segment { entries: None, ..second.clone() };
        let verify = |segments: &[&Segment], expired| {
            let extend = |tip, segment: &&Segment| segment.extends(&team, tip, expired);
            segments.iter().try_fold(ChainTip::default(), extend).map(|tip| tip.next)
        };

        assert_eq!(verify(&[&first, &second, &third], 0), Ok(3));
        assert_eq!(verify(&[&first, &altered], 0), Err(ChainError::Altered(1, 1)));
        assert_eq!(verify(&[&first, &forged], 0), Err(ChainError::Altered(1, 1)));
        assert_eq!(verify(&[&first, &third], 0), Err(ChainError::Gap(1, 1)));
        assert_eq!(verify(&[&first, &second, &first], 0), Err(ChainError::OutOfOrder(0)));
        assert_eq!(verify(&[&first, &rival, &third], 0), Err(ChainError::Fork(2)));
        assert_eq!(verify(&[&checkpoint, &third], 50), Ok(3));
        assert_eq!(verify(&[&checkpoint, &third], 49), Err(ChainError::DroppedEarly(1)));
    }
}
