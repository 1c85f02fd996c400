//! The audit log's redb tables and indexes.

use std::collections::BTreeSet;

use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use umbra_ledger::audit::{Chain, ChainTip, Entry, Heading, Segment};
use umbra_ledger::{CvmId, Domain, Hash, Signature, TeamId, Time, cbor};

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

/// How many continuation chains are searched for an outcome's decision.
const MAX_CONTINUATIONS: usize = 64;
/// The size of a segment's entries when every path and attribute is at its limit.
pub(super) const MAX_ENTRIES_SIZE: usize = 8 << 20;

/// The state of the local copy of a chain.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct ChainState {
    pub(super) chain: Chain,
    pub(super) tip: ChainTip,
    /// The time of the newest segment, which is stored at `row`.
    pub(super) time: Time,
    row: Option<Row>,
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
);

impl Stored {
    pub(super) fn heading(&self) -> Heading {
        let Self(_, next, previous, count, time, entries, signature, _) = *self;
        Heading { at: ChainTip { next, previous }, count, time, entries, signature }
    }

    pub(super) fn has_entries(&self) -> bool {
        self.7.is_some()
    }

    /// Entries that fail to decompress come out empty, so a verifier reports them as altered.
    pub(super) fn segment(&self, chain: Chain) -> Segment {
        let unpack = |packed: &ByteBuf| {
            let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
            zstd::bulk::decompress(packed, MAX_ENTRIES_SIZE.min(size as usize)).ok()
        };
        let entries = self.7.as_ref().map(|packed| unpack(packed).unwrap_or_default());
        Segment { chain, heading: self.heading(), entries, age: None }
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
}

impl Tag<'_> {
    pub(super) fn key(&self) -> u32 {
        let (kind, bytes): (u8, &[u8]) = match self {
            Self::Kept => return 0,
            Self::Events => return 1,
            Self::Blocked => return 2,
            Self::Cvm(cvm) => (0, &cvm.0),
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

    fn all_of(chain: &Chain, entries: &[Entry]) -> BTreeSet<u32> {
        let decisions = || entries.iter().filter_map(Entry::decision);
        let hosts: BTreeSet<&str> = decisions().map(|decision| decision.host.as_str()).collect();
        let tags = hosts.into_iter().flat_map(|host| [Tag::Host(host), Tag::Domain(host)]);
        let tags =
            tags.chain(decisions().flat_map(|it| &it.actions.refs).map(|it| Tag::Commit(&it.new)));
        let tags = tags.chain([Tag::Kept, chain.subject.as_ref().map_or(Tag::Events, Tag::Cvm)]);
        tags.chain(decisions().any(|it| it.refused.is_some()).then_some(Tag::Blocked))
            .map(|tag| tag.key())
            .collect()
    }
}

/// Reads and decodes a value, if there is one.
pub(super) fn get<T: serde::de::DeserializeOwned>(
    table: &impl ReadableTable<u64, &'static [u8]>,
    key: u64,
) -> Fallible<Option<T>> {
    Ok(table.get(key)?.map(|bytes| cbor::decode(bytes.value())).transpose()?)
}

/// The state of `chain`, which is empty if the chain is unknown.
pub(super) fn chain_state(
    numbers: &impl ReadableTable<&'static [u8; 32], Number>,
    chains: &impl ReadableTable<Number, &'static [u8]>,
    chain: &Chain,
) -> Fallible<ChainState> {
    let stored = numbers.get(&chain.id().0)?.map_or(Ok(None), |it| get(chains, it.value()))?;
    Ok(stored.unwrap_or(ChainState { chain: *chain, tip: ChainTip::default(), time: 0, row: None }))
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

pub(super) fn prepare(transaction: &WriteTransaction) -> Fallible<()> {
    Tables::open(transaction, TeamId([0; 32]), 0).map(drop)
}

/// The tables, open for writing.
pub(super) struct Tables<'a> {
    team: TeamId,
    segments: Table<'a, Row, &'static [u8]>,
    numbers: Table<'a, &'static [u8; 32], Number>,
    chains: Table<'a, Number, &'static [u8]>,
    grown: Table<'a, Row, Number>,
    positions: Table<'a, (Number, u64), Row>,
    outcomes: Table<'a, (Number, u64), Row>,
    index: Table<'a, (u32, Time, Row), ()>,
    created: Table<'a, Row, i64>,
    continuations: Table<'a, (Number, u64), (Number, u64)>,
    uptime: i64,
}

impl<'a> Tables<'a> {
    pub(super) fn open(
        transaction: &'a WriteTransaction,
        team: TeamId,
        uptime: i64,
    ) -> Fallible<Self> {
        transaction.open_table(UPTIME)?.insert((), uptime)?;
        Ok(Self {
            team,
            segments: transaction.open_table(SEGMENTS)?,
            numbers: transaction.open_table(NUMBERS)?,
            chains: transaction.open_table(CHAINS)?,
            grown: transaction.open_table(GROWN)?,
            positions: transaction.open_table(POSITIONS)?,
            outcomes: transaction.open_table(OUTCOMES)?,
            index: transaction.open_table(INDEX)?,
            created: transaction.open_table(CREATED)?,
            continuations: transaction.open_table(CONTINUATIONS)?,
            uptime,
        })
    }

    pub(super) fn chain_state(&self, chain: &Chain) -> Fallible<ChainState> {
        chain_state(&self.numbers, &self.chains, chain)
    }

    /// Adds a verified segment that is `age` milliseconds old, and returns its chain's new tip.
    pub(super) fn add(
        &mut self,
        segment: &Segment,
        entries: &[Entry],
        age: u64,
    ) -> Fallible<ChainTip> {
        let Segment { chain, heading, .. } = segment;
        let Heading { at, count, time, entries: digest, signature } = *heading;
        let row = self.grown.last()?.map_or(0, |(row, _)| row.value() + 1);
        let known = self.numbers.get(&chain.id().0)?.map(|number| number.value());
        let number = known.unwrap_or(row);
        match self.chain_state(chain)?.row {
            Some(newest) => drop(self.grown.remove(newest)?),
            None => drop(self.numbers.insert(&chain.id().0, number)?),
        }
        let tip = heading.tip(&self.team, chain);
        let state = ChainState { chain: *chain, tip, time, row: Some(row) };
        self.chains.insert(number, cbor::encode(&state).as_slice())?;
        self.grown.insert(row, number)?;
        self.positions.insert((number, at.next), row)?;
        if let Some(salvage) = chain.salvage {
            let key = (family(chain), salvage.first);
            let (_, end) = chain.origin(tip.next);
            if self.continuations.get(key)?.is_none_or(|known| known.value().1 < end) {
                self.continuations.insert(key, (number, end))?;
            }
        }
        let packed = segment.entries.as_ref().map(|entries| zstd::bulk::compress(entries, 1));
        let packed = packed.transpose()?.map(ByteBuf::from);
        let stored = Stored(number, at.next, at.previous, count, time, digest, signature, packed);
        self.segments.insert(row, cbor::encode(&stored).as_slice())?;
        if segment.entries.is_none() {
            // A peer's checkpoint drops nothing here. Earlier segments expire by their local age.
            return Ok(tip);
        }
        self.created.insert(row, self.uptime.saturating_sub_unsigned(age))?;
        for tag in Tag::all_of(chain, entries) {
            self.index.insert((tag, time, row), ())?;
        }
        for outcome in entries.iter().filter_map(Entry::outcome) {
            if outcome.of < chain.origin(at.next).1 {
                self.outcomes.insert((family(chain), outcome.of), row)?;
            }
            if outcome.cut.is_some()
                && let Some(decided) =
                    row_of(&self.numbers, &self.positions, &self.continuations, chain, outcome.of)?
                && let Some(stored @ Stored(.., Some(_))) = get(&self.segments, decided)?
            {
                self.index.insert((Tag::Blocked.key(), stored.heading().time, decided), ())?;
            }
        }
        Ok(tip)
    }

    /// Turns a segment into its chain's checkpoint, and deletes the segments before it.
    pub(super) fn make_checkpoint(&mut self, row: Row) -> Fallible<()> {
        if let Some(mut stored) = get::<Stored>(&self.segments, row).unwrap_or_default()
            && let Some(ChainState { chain, .. }) = get(&self.chains, stored.0)?
        {
            self.unindex(row, &stored.segment(chain))?;
            stored.7 = None;
            self.segments.insert(row, cbor::encode(&stored).as_slice())?;
            self.delete_before(stored.0, &chain, stored.heading())?;
        }
        Ok(())
    }

    fn delete_before(&mut self, number: Number, chain: &Chain, heading: Heading) -> Fallible<()> {
        let mut earlier = Vec::new();
        self.positions.retain_in((number, 0)..(number, heading.at.next), |_, row| {
            earlier.push(row);
            false
        })?;
        for row in earlier {
            let stored =
                self.segments.remove(row)?.map(|bytes| cbor::decode::<Stored>(bytes.value()));
            if let Some(Ok(stored)) = stored {
                self.unindex(row, &stored.segment(*chain))?;
            }
        }
        // Delete only this chain's range: earlier chains of the family may have a longer period.
        let family = family(chain);
        let (_, first) = chain.origin(0);
        let (_, end) = chain.origin(heading.tip(&self.team, chain).next);
        Ok(self.outcomes.retain_in((family, first)..(family, end), |_, _| false)?)
    }

    fn unindex(&mut self, row: Row, segment: &Segment) -> Fallible<()> {
        self.created.remove(row)?;
        let tags = Tag::all_of(&segment.chain, &segment.entries().unwrap_or_default());
        for tag in tags.into_iter().chain([Tag::Blocked.key()]) {
            self.index.remove((tag, segment.heading.time, row))?;
        }
        Ok(())
    }
}
