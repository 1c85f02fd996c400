//! How segments are laid out in redb, and found again.

use std::collections::BTreeSet;

use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use umbra_ledger::audit::{Chain, Entry, Heading, Segment, Tip};
use umbra_ledger::{CvmId, Domain, Hash, Signature, TeamId, Time, cbor};

use crate::Fallible;

/// A segment's place in the order of arrival.
pub(super) type Row = u64;
/// A chain, by the row of the first segment that arrived.
pub(super) type Number = u64;

pub(super) const SEGMENTS: TableDefinition<Row, &[u8]> = TableDefinition::new("segments/1");
/// By a chain's id, its number.
pub(super) const NUMBERS: TableDefinition<&[u8; 32], Number> = TableDefinition::new("numbers/1");
pub(super) const CHAINS: TableDefinition<Number, &[u8]> = TableDefinition::new("chains/1");
/// By the row of a chain's newest segment, the chain. So the chains that have grown come last.
pub(super) const GROWN: TableDefinition<Row, Number> = TableDefinition::new("grown/1");
/// By a chain and the number of a segment's first entry.
pub(super) const PLACES: TableDefinition<(Number, u64), Row> = TableDefinition::new("places/1");
/// By a chain's [`family`] and the number of a decision, the later segment that has its outcome.
pub(super) const OUTCOMES: TableDefinition<(Number, u64), Row> = TableDefinition::new("outcomes/1");
/// The segments that have each [`Tag`], by their time.
pub(super) const INDEX: TableDefinition<(u32, Time, Row), ()> = TableDefinition::new("index/1");
/// By a segment that has its entries, the log's uptime at which its age was zero.
pub(super) const BORN: TableDefinition<Row, i64> = TableDefinition::new("born/1");
/// The log's uptime at the last commit.
pub(super) const UPTIME: TableDefinition<(), i64> = TableDefinition::new("uptime/1");
/// By a [`family`] and an entry's number there, the chain that takes up at it, and where that ends.
pub(super) const SEQUELS: TableDefinition<(Number, u64), (Number, u64)> =
    TableDefinition::new("sequels/1");

/// How many chains back the decision of an outcome is looked for.
const MAX_SEQUELS_SEARCHED: usize = 64;
/// The most that a segment's entries take, with every path and attribute at its longest.
pub(super) const MAX_ENTRIES_SIZE: usize = 8 << 20;

/// What a node holds of one chain.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Held {
    pub(super) chain: Chain,
    pub(super) tip: Tip,
    /// Those of its newest segment.
    pub(super) time: Time,
    row: Option<Row>,
}

/// A segment on disk. It is a list, not a map, since most have one or two entries.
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
        Heading { at: Tip { next, previous }, count, time, entries, signature }
    }

    pub(super) fn has_entries(&self) -> bool {
        self.7.is_some()
    }

    /// Entries that do not decompress come out empty, so that a verifier finds them altered.
    pub(super) fn segment(&self, chain: Chain) -> Segment {
        let unpack = |packed: &ByteBuf| {
            let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
            zstd::bulk::decompress(packed, MAX_ENTRIES_SIZE.min(size as usize)).ok()
        };
        let entries = self.7.as_ref().map(|packed| unpack(packed).unwrap_or_default());
        Segment { chain, heading: self.heading(), entries, age: None }
    }
}

/// What a segment can be looked up by. Tags are hashed, and so may collide; readers filter anyway.
pub(super) enum Tag<'a> {
    /// Every segment that has its entries.
    Kept,
    Events,
    Cvm(&'a CvmId),
    Blocked,
    Host(&'a str),
    /// The hosts that end in the same two labels as this one.
    Domain(&'a str),
}

impl Tag<'_> {
    pub(super) fn key(&self) -> u32 {
        let (kind, bytes): (u8, &[u8]) = match self {
            Self::Kept => return 0,
            Self::Events => return 1,
            Self::Blocked => return 2,
            Self::Cvm(cvm) => (0, &cvm.0),
            Self::Host(host) => (1, host.as_bytes()),
            Self::Domain(host) => (
                2,
                host.rmatch_indices('.').nth(1).map_or(*host, |(at, _)| &host[at + 1..]).as_bytes(),
            ),
        };
        let [a, b, c, d, ..] = Hash::of(Domain::Entries, &[&[kind], bytes].concat()).0;
        u32::from_be_bytes([a, b, c, d]).max(3)
    }

    fn all_of(chain: &Chain, entries: &[Entry]) -> BTreeSet<u32> {
        let decisions = || entries.iter().filter_map(Entry::decision);
        let hosts: BTreeSet<&str> = decisions().map(|decision| decision.host.as_str()).collect();
        let tags = hosts.into_iter().flat_map(|host| [Tag::Host(host), Tag::Domain(host)]);
        let tags = tags.chain([Tag::Kept, chain.subject.as_ref().map_or(Tag::Events, Tag::Cvm)]);
        tags.chain(decisions().any(|it| it.refused.is_some()).then_some(Tag::Blocked))
            .map(|tag| tag.key())
            .collect()
    }
}

/// Reads a value that may be missing.
pub(super) fn get<T: serde::de::DeserializeOwned>(
    table: &impl ReadableTable<u64, &'static [u8]>,
    key: u64,
) -> Fallible<Option<T>> {
    Ok(table.get(key)?.map(|bytes| cbor::decode(bytes.value())).transpose()?)
}

/// What a chain has in common with those that are salvaged from it.
pub(super) fn family(chain: &Chain) -> u64 {
    chain.origin(0).0.id().0[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

/// For how many milliseconds a segment has been held. What version 1 stored counts from the upgrade.
pub(super) fn age_of(born: &impl ReadableTable<Row, i64>, row: Row, uptime: i64) -> Fallible<u64> {
    let born = born.get(row)?.map_or(0, |born| born.value());
    Ok(uptime.saturating_sub(born).try_into().unwrap_or(0))
}

/// The row of the segment that has the decision which an outcome in `chain` is `of`.
pub(super) fn row_of(
    numbers: &impl ReadableTable<&'static [u8; 32], Number>,
    places: &impl ReadableTable<(Number, u64), Row>,
    sequels: &impl ReadableTable<(Number, u64), (Number, u64)>,
    chain: &Chain,
    of: u64,
) -> Fallible<Option<Row>> {
    let row_in = |number: Number, at: u64| -> Fallible<Option<Row>> {
        let place = places.range((number, 0)..=(number, at))?.next_back().transpose()?;
        Ok(place.map(|(_, row)| row.value()))
    };
    let (origin, first) = chain.origin(0);
    if of < first {
        let family = family(chain);
        for sequel in sequels.range((family, 0)..=(family, of))?.rev().take(MAX_SEQUELS_SEARCHED) {
            let (key, sequel) = sequel?;
            let (number, end) = sequel.value();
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
    places: Table<'a, (Number, u64), Row>,
    outcomes: Table<'a, (Number, u64), Row>,
    index: Table<'a, (u32, Time, Row), ()>,
    born: Table<'a, Row, i64>,
    sequels: Table<'a, (Number, u64), (Number, u64)>,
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
            places: transaction.open_table(PLACES)?,
            outcomes: transaction.open_table(OUTCOMES)?,
            index: transaction.open_table(INDEX)?,
            born: transaction.open_table(BORN)?,
            sequels: transaction.open_table(SEQUELS)?,
            uptime,
        })
    }

    pub(super) fn held(&self, chain: &Chain) -> Fallible<Held> {
        let held = self.numbers.get(&chain.id().0)?.map(|number| get(&self.chains, number.value()));
        Ok(held.transpose()?.flatten().unwrap_or(Held {
            chain: *chain,
            tip: Tip::default(),
            time: 0,
            row: None,
        }))
    }

    /// Adds a checked segment that is `age` milliseconds old, and gives its chain's new tip.
    pub(super) fn add(&mut self, segment: &Segment, entries: &[Entry], age: u64) -> Fallible<Tip> {
        let Segment { chain, heading: heading @ Heading { at, time, .. }, .. } = segment;
        let row = self.grown.last()?.map_or(0, |(row, _)| row.value() + 1);
        let known = self.numbers.get(&chain.id().0)?.map(|number| number.value());
        let number = known.unwrap_or(row);
        match self.held(chain)?.row {
            Some(newest) => drop(self.grown.remove(newest)?),
            None => drop(self.numbers.insert(&chain.id().0, number)?),
        }
        let held = Held {
            chain: *chain,
            tip: heading.tip(&self.team, chain),
            time: *time,
            row: Some(row),
        };
        self.chains.insert(number, cbor::encode(&held).as_slice())?;
        self.grown.insert(row, number)?;
        self.places.insert((number, at.next), row)?;
        if let Some(salvage) = chain.salvage {
            let key = (family(chain), salvage.first);
            let (_, end) = chain.origin(held.tip.next);
            if self.sequels.get(key)?.is_none_or(|known| known.value().1 < end) {
                self.sequels.insert(key, (number, end))?;
            }
        }
        let packed =
            segment.entries.as_ref().map(|entries| zstd::bulk::compress(entries, 1)).transpose()?;
        let Heading { count, entries: digest, signature, .. } = *heading;
        let stored = Stored(
            number,
            at.next,
            at.previous,
            count,
            *time,
            digest,
            signature,
            packed.map(Into::into),
        );
        self.segments.insert(row, cbor::encode(&stored).as_slice())?;
        if segment.entries.is_none() {
            // What is held before it goes by this node's own count, and not on a peer's word.
            return Ok(held.tip);
        }
        self.born.insert(row, self.uptime.saturating_sub_unsigned(age))?;
        for tag in Tag::all_of(chain, entries) {
            self.index.insert((tag, *time, row), ())?;
        }
        for outcome in entries.iter().filter_map(Entry::outcome) {
            if outcome.of < chain.origin(at.next).1 {
                self.outcomes.insert((family(chain), outcome.of), row)?;
            }
            if outcome.cut.is_some()
                && let Some(decided) =
                    row_of(&self.numbers, &self.places, &self.sequels, chain, outcome.of)?
                && let Some(stored @ Stored(.., Some(_))) = get(&self.segments, decided)?
            {
                self.index.insert((Tag::Blocked.key(), stored.heading().time, decided), ())?;
            }
        }
        Ok(held.tip)
    }

    /// Makes a segment into its chain's checkpoint, and forgets those before it.
    pub(super) fn make_checkpoint(&mut self, row: Row) -> Fallible<()> {
        if let Some(mut stored) = get::<Stored>(&self.segments, row).unwrap_or_default()
            && let Some(Held { chain, .. }) = get(&self.chains, stored.0)?
        {
            self.unindex(row, &stored.segment(chain))?;
            stored.7 = None;
            self.segments.insert(row, cbor::encode(&stored).as_slice())?;
            self.forget_before(stored.0, &chain, &stored.heading())?;
        }
        Ok(())
    }

    fn forget_before(
        &mut self,
        number: Number,
        chain: &Chain,
        checkpoint: &Heading,
    ) -> Fallible<()> {
        let mut earlier = Vec::new();
        self.places.retain_in((number, 0)..(number, checkpoint.at.next), |_, row| {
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
        // Earlier chains of the family may be kept for longer.
        let family = family(chain);
        let (_, first) = chain.origin(0);
        let (_, end) = chain.origin(checkpoint.tip(&self.team, chain).next);
        Ok(self.outcomes.retain_in((family, first)..(family, end), |_, _| false)?)
    }

    fn unindex(&mut self, row: Row, segment: &Segment) -> Fallible<()> {
        self.born.remove(row)?;
        for tag in Tag::all_of(&segment.chain, &segment.entries().unwrap_or_default())
            .into_iter()
            .chain([Tag::Blocked.key()])
        {
            self.index.remove((tag, segment.heading.time, row))?;
        }
        Ok(())
    }
}
