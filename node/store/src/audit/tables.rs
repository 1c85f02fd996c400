//! The audit log's redb tables and indexes.

use std::collections::BTreeSet;

use redb::{ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};
use umbra_ledger::audit::{Chain, ChainTip, EndedCvm, Entry, Heading, Packed, Part, Segment};
use umbra_ledger::{CvmId, Domain, Hash, Signature, Time, cbor};

use crate::Fallible;

/// A segment's position in the order of arrival.
pub(super) type Row = u64;
/// A chain's local number: the row of its first segment to arrive.
pub(super) type Number = u64;

pub(super) const SEGMENTS: TableDefinition<Row, &[u8]> = TableDefinition::new("segments/1");
/// Chain id → chain number.
pub(super) const NUMBERS: TableDefinition<&[u8; 32], Number> = TableDefinition::new("numbers/1");
pub(super) const CHAINS: TableDefinition<Number, &[u8]> = TableDefinition::new("chains/1");
/// Row of a chain's newest segment → chain number. Recently grown chains sort last.
pub(super) const GROWN: TableDefinition<Row, Number> = TableDefinition::new("grown/1");
/// (Chain number, a segment's first entry number) → the segment's row.
pub(super) const POSITIONS: TableDefinition<(Number, u64), Row> = TableDefinition::new("places/1");
/// ([`family`], a decision's number) → row of its outcome, if that is in a later segment.
pub(super) const OUTCOMES: TableDefinition<(Number, u64), Row> = TableDefinition::new("outcomes/1");
/// ([`Tag`], a segment's time, its row), for each tag of each segment.
pub(super) const INDEX: TableDefinition<(u32, Time, Row), ()> = TableDefinition::new("index/1");
/// Row → the log's uptime when that segment's age was zero. Checkpoints are not listed.
pub(super) const CREATED: TableDefinition<Row, i64> = TableDefinition::new("born/1");
/// The log's uptime at the last commit.
pub(super) const UPTIME: TableDefinition<(), i64> = TableDefinition::new("uptime/1");
/// ([`family`], entry number) → the chain that continues from that entry, and where it ends.
pub(super) const CONTINUATIONS: TableDefinition<(Number, u64), (Number, u64)> =
    TableDefinition::new("sequels/1");

/// (A chain's subject, or else its writer's key; the chain's number).
pub(super) const SUBJECTS: TableDefinition<(&[u8; 32], Number), ()> =
    TableDefinition::new("subjects/1");
/// An ended CVM's id, and also its node's key → the row that describes it, and that description.
pub(super) const ENDED: TableDefinition<&[u8; 32], (Row, &[u8])> = TableDefinition::new("ended/1");
/// (An owner, one of their ended CVMs).
pub(super) const OWNED: TableDefinition<(&[u8; 32], &[u8; 32]), ()> =
    TableDefinition::new("owned/1");

/// How many continuation chains are searched for an outcome's decision.
const MAX_CONTINUATIONS: usize = 64;
/// The size of a segment's entries with the largest record, or with every path and attribute at its limit.
pub(super) const MAX_ENTRIES_SIZE: usize = 12 << 20;
/// A packed segment is written once and kept for months, so it is worth compressing harder.
const PACKED_LEVEL: i32 = 9;

/// The state of the local copy of a chain.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct ChainState {
    pub(super) chain: Chain,
    pub(super) tip: ChainTip,
    /// The time of the newest segment, which is stored at `row`.
    pub(super) time: Time,
    pub(super) row: Option<Row>,
    /// The entry from which segments may still be packed, and the entry up to which that was tried.
    #[serde(default)]
    pub(super) packed: (u64, u64),
}

/// A segment on disk: its chain's number, its heading's fields, and its compressed entries. It is a
/// CBOR list because field names would be most of a typical segment of one or two entries.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored(
    pub(super) Number,
    u64,
    Option<Hash>,
    u32,
    Time,
    Hash,
    Signature,
    Option<ByteBuf>,
    /// In a packed segment, where it starts. Its bytes are then its parts, and its own entries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    Option<(u64, Option<Hash>)>,
);

impl Stored {
    pub(super) fn new(number: Number, segment: &Segment) -> Fallible<Self> {
        let Heading { at, count, time, entries: digest, signature } = segment.heading;
        let compressed = segment.entries.as_deref().map(|entries| match &segment.packed {
            Some(packed) => {
                let both = cbor::encode(&(&packed.parts, Bytes::new(entries)));
                zstd::bulk::compress(&both, PACKED_LEVEL)
            }
            None => zstd::bulk::compress(entries, 1),
        });
        let bytes = compressed.transpose()?.map(ByteBuf::from);
        let start = segment.packed.as_ref().map(|it| (it.start.next, it.start.previous));
        Ok(Self(number, at.next, at.previous, count, time, digest, signature, bytes, start))
    }

    pub(super) fn heading(&self) -> Heading {
        let Self(_, next, previous, count, time, entries, signature, ..) = *self;
        Heading { at: ChainTip { next, previous }, count, time, entries, signature }
    }

    pub(super) fn has_entries(&self) -> bool {
        self.7.is_some()
    }

    /// Entries that fail to decompress come out empty, so a verifier reports them as altered.
    pub(super) fn segment(&self, chain: Chain) -> Segment {
        let decompress = |bytes: &ByteBuf| {
            let size = zstd::zstd_safe::get_frame_content_size(bytes).ok()??;
            zstd::bulk::decompress(bytes, (2 * MAX_ENTRIES_SIZE).min(size as usize)).ok()
        };
        let entries = self.7.as_ref().map(|bytes| decompress(bytes).unwrap_or_default());
        let segment = Segment { chain, heading: self.heading(), entries, age: None, packed: None };
        let Some(((next, previous), both)) = self.8.zip(segment.entries.as_deref()) else {
            return segment;
        };
        let (parts, own): (Vec<Part>, ByteBuf) = cbor::decode(both).unwrap_or_default();
        let packed = Some(Packed { start: ChainTip { next, previous }, parts });
        Segment { entries: Some(own.into_vec()), packed, ..segment }
    }
}

/// An index key for segments. Tags are hashed and can collide, so readers must still filter.
pub(super) enum Tag<'a> {
    /// Every segment that is not a checkpoint.
    Kept,
    Events,
    Cvm(&'a CvmId),
    Blocked,
    Host(&'a str),
    /// All hosts with the same last two labels as this host.
    Domain(&'a str),
    /// Pushes of all commits with the same first seven digits as this one.
    Commit(&'a str),
    /// Records that the ledger has dropped.
    Records,
    /// Such a record by its hash, or the records that edit a profile by its id.
    About(&'a Hash),
}

impl Tag<'_> {
    pub(super) fn key(&self) -> u32 {
        let (kind, bytes): (u8, &[u8]) = match self {
            Self::Kept => return 0,
            Self::Events => return 1,
            Self::Blocked => return 2,
            Self::Cvm(cvm) => (0, &cvm.0),
            Self::Records => (4, &[]),
            Self::About(hash) => (5, &hash.0),
            Self::Host(host) => (1, host.as_bytes()),
            Self::Commit(id) => (3, id.get(..7).unwrap_or(id).as_bytes()),
            Self::Domain(host) => {
                let start = host.rmatch_indices('.').nth(1).map_or(0, |(dot, _)| dot + 1);
                (2, &host.as_bytes()[start..])
            }
        };
        let [a, b, c, d, ..] = Hash::of(Domain::Entries, &[&[kind], bytes].concat()).0;
        u32::from_be_bytes([a, b, c, d]).max(3)
    }

    pub(super) fn all_of(chain: &Chain, entries: &[Entry]) -> BTreeSet<u32> {
        let decisions = || entries.iter().filter_map(Entry::decision);
        let hosts: BTreeSet<&str> = decisions().map(|decision| decision.host.as_str()).collect();
        let tags = hosts.into_iter().flat_map(|host| [Tag::Host(host), Tag::Domain(host)]);
        let tags =
            tags.chain(decisions().flat_map(|it| &it.actions.refs).map(|it| Tag::Commit(&it.new)));
        let is_read = entries.is_empty() || !entries.iter().all(Entry::is_history);
        let subject = [Tag::Kept, chain.subject.as_ref().map_or(Tag::Events, Tag::Cvm)];
        let tags = tags.chain(subject.into_iter().filter(|_| is_read));
        let tags = tags.chain(decisions().any(|it| it.refused.is_some()).then_some(Tag::Blocked));
        let mut keys = BTreeSet::from_iter(tags.map(|tag| tag.key()));
        for entry in entries {
            if let Entry::Record(retired) = entry {
                keys.extend([Tag::Records.key(), Tag::About(&retired.raw.hash()).key()]);
                keys.extend(retired.profile.map(|profile| Tag::About(&profile.record()).key()));
            }
        }
        keys
    }
}

/// Reads and decodes a value, if there is one.
pub(super) fn get<T: serde::de::DeserializeOwned>(
    table: &impl ReadableTable<u64, &'static [u8]>,
    key: u64,
) -> Fallible<Option<T>> {
    Ok(table.get(key)?.map(|bytes| cbor::decode(bytes.value())).transpose()?)
}

/// The ended CVM with this id, or with this node's key.
pub(super) fn ended_cvm(
    ended: &impl ReadableTable<&'static [u8; 32], (Row, &'static [u8])>,
    key: &[u8; 32],
) -> Fallible<Option<EndedCvm>> {
    Ok(ended.get(key)?.map(|it| cbor::decode(it.value().1)).transpose()?)
}

/// A chain's key in [`SUBJECTS`].
pub(super) fn subject_of(chain: &Chain) -> [u8; 32] {
    chain.subject.map_or(chain.node.0, |cvm| cvm.0)
}

/// The state of `chain`, which is empty if the chain is unknown.
pub(super) fn chain_state(
    numbers: &impl ReadableTable<&'static [u8; 32], Number>,
    chains: &impl ReadableTable<Number, &'static [u8]>,
    chain: &Chain,
) -> Fallible<ChainState> {
    let stored = numbers.get(&chain.id().0)?.map_or(Ok(None), |it| get(chains, it.value()))?;
    Ok(stored.unwrap_or(ChainState {
        chain: *chain,
        tip: ChainTip::default(),
        time: 0,
        row: None,
        packed: (0, 0),
    }))
}

/// An id that a chain shares with all the chains that continue it.
pub(super) fn family(chain: &Chain) -> u64 {
    chain.origin(0).0.id().0[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

/// A segment's age in milliseconds. A segment that version 1 stored counts from the upgrade.
pub(super) fn age_of(
    created: &impl ReadableTable<Row, i64>,
    row: Row,
    uptime: i64,
) -> Fallible<u64> {
    let created = created.get(row)?.map_or(0, |created| created.value());
    Ok(uptime.saturating_sub(created).try_into().unwrap_or(0))
}

/// The row of the segment with decision number `of`, for an outcome in `chain`.
pub(super) fn row_of(
    numbers: &impl ReadableTable<&'static [u8; 32], Number>,
    positions: &impl ReadableTable<(Number, u64), Row>,
    continuations: &impl ReadableTable<(Number, u64), (Number, u64)>,
    chain: &Chain,
    of: u64,
) -> Fallible<Option<Row>> {
    let row_in = |number: Number, at: u64| -> Fallible<Option<Row>> {
        let position = positions.range((number, 0)..=(number, at))?.next_back().transpose()?;
        Ok(position.map(|(_, row)| row.value()))
    };
    let (origin, first) = chain.origin(0);
    if of < first {
        let family = family(chain);
        let earlier = continuations.range((family, 0)..=(family, of))?.rev();
        for continuation in earlier.take(MAX_CONTINUATIONS) {
            let (key, continuation) = continuation?;
            let (number, end) = continuation.value();
            if of < end {
                return row_in(number, of - key.value().1);
            }
        }
    }
    let (chain, at) = of.checked_sub(first).map_or((origin, of), |at| (*chain, at));
    numbers.get(&chain.id().0)?.map_or(Ok(None), |number| row_in(number.value(), at))
}
