//! Adding segments to the tables, packing them, and dropping them.

use redb::{ReadableTable, ReadableTableMetadata, Table, WriteTransaction};
use umbra_ledger::audit::{Chain, ChainTip, EndedCvm, Entry, Segment};
use umbra_ledger::{TeamId, Time, cbor};

use super::tables::{
    CHAINS, CONTINUATIONS, CREATED, ChainState, ENDED, GROWN, INDEX, NUMBERS, Number, OUTCOMES,
    OWNED, POSITIONS, Row, SEGMENTS, SUBJECTS, Stored, Tag, UPTIME, chain_state, ended_cvm, family,
    get, row_of, subject_of,
};
use crate::Fallible;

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
    subjects: Table<'a, (&'static [u8; 32], Number), ()>,
    ended: Table<'a, &'static [u8; 32], (Row, &'static [u8])>,
    owned: Table<'a, (&'static [u8; 32], &'static [u8; 32]), ()>,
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
            subjects: transaction.open_table(SUBJECTS)?,
            ended: transaction.open_table(ENDED)?,
            owned: transaction.open_table(OWNED)?,
            uptime,
        })
    }

    pub(super) fn chain_state(&self, chain: &Chain) -> Fallible<ChainState> {
        chain_state(&self.numbers, &self.chains, chain)
    }

    pub(super) fn ended_cvm(&self, key: &[u8; 32]) -> Fallible<Option<EndedCvm>> {
        ended_cvm(&self.ended, key)
    }

    /// Indexes the chains that version 1 stored by their subjects.
    pub(super) fn migrate(&mut self) -> Fallible<()> {
        if self.subjects.is_empty()? {
            for row in self.chains.iter()? {
                let (number, state) = row?;
                let state: ChainState = cbor::decode(state.value())?;
                self.subjects.insert((&subject_of(&state.chain), number.value()), ())?;
            }
        }
        Ok(())
    }

    /// Adds a verified segment that is `age` milliseconds old, and returns its chain's new tip.
    pub(super) fn add(
        &mut self,
        segment: &Segment,
        entries: &[Entry],
        age: u64,
    ) -> Fallible<ChainTip> {
        let Segment { chain, heading, .. } = segment;
        let row = self.grown.last()?.map_or(0, |(row, _)| row.value() + 1);
        let known = self.numbers.get(&chain.id().0)?.map(|number| number.value());
        let number = known.unwrap_or(row);
        let state = self.chain_state(chain)?;
        if let Some(newest) = state.row {
            self.grown.remove(newest)?;
        } else {
            self.numbers.insert(&chain.id().0, number)?;
            self.subjects.insert((&subject_of(chain), number), ())?;
        }
        let tip = heading.tip(&self.team, chain);
        let state = ChainState { tip, time: heading.time, row: Some(row), ..state };
        self.chains.insert(number, cbor::encode(&state).as_slice())?;
        self.grown.insert(row, number)?;
        if let Some(salvage) = chain.salvage {
            let key = (family(chain), salvage.first);
            let (_, end) = chain.origin(tip.next);
            if self.continuations.get(key)?.is_none_or(|known| known.value().1 < end) {
                self.continuations.insert(key, (number, end))?;
            }
        }
        self.put(number, row, segment)?;
        // A peer's checkpoint drops nothing here. Earlier segments expire by their local age.
        if segment.entries.is_some() {
            self.created.insert(row, self.uptime.saturating_sub_unsigned(age))?;
            self.index(row, segment, entries)?;
        }
        Ok(tip)
    }

    fn put(&mut self, number: Number, row: Row, segment: &Segment) -> Fallible<()> {
        self.positions.insert((number, segment.start().next), row)?;
        self.segments.insert(row, cbor::encode(&Stored::new(number, segment)?).as_slice())?;
        Ok(())
    }

    fn index(&mut self, row: Row, segment: &Segment, entries: &[Entry]) -> Fallible<()> {
        let chain = &segment.chain;
        for tag in Tag::all_of(chain, entries) {
            self.index.insert((tag, segment.heading.time, row), ())?;
        }
        for outcome in entries.iter().filter_map(Entry::outcome) {
            if outcome.of < chain.origin(segment.start().next).1 {
                self.outcomes.insert((family(chain), outcome.of), row)?;
            } else if segment.packed.is_some() {
                self.outcomes.remove((family(chain), outcome.of))?;
            }
            if outcome.cut.is_some()
                && let Some(decided) =
                    row_of(&self.numbers, &self.positions, &self.continuations, chain, outcome.of)?
                && let Some(stored) = get(&self.segments, decided)?.filter(Stored::has_entries)
            {
                self.index.insert((Tag::Blocked.key(), stored.heading().time, decided), ())?;
            }
        }
        for cvm in entries.iter().filter_map(Entry::ended_cvm) {
            // Another gateway may have logged the CVM before it had seen its enrolment.
            let node = cvm.node.or(self.ended_cvm(&cvm.id.0)?.and_then(|known| known.node));
            let cvm = EndedCvm { node, ..cvm.clone() };
            let value = cbor::encode(&cvm);
            for key in cvm.keys() {
                self.ended.insert(&key, (row, value.as_slice()))?;
            }
            self.owned.insert((&cvm.owner.0, &cvm.id.0), ())?;
        }
        Ok(())
    }

    /// Removes a segment from the tables. Returns it with its chain's number, and whether one of its
    /// requests was blocked.
    fn remove(&mut self, row: Row) -> Fallible<Option<(Number, Segment, bool)>> {
        let stored = self.segments.remove(row)?.map(|bytes| cbor::decode::<Stored>(bytes.value()));
        let Some(Ok(stored)) = stored else { return Ok(None) };
        let Some(ChainState { chain, .. }) = get(&self.chains, stored.0)? else { return Ok(None) };
        let segment = stored.segment(chain);
        let entries = segment.entries().unwrap_or_default();
        let time: Time = segment.heading.time;
        self.positions.remove((stored.0, segment.start().next))?;
        self.created.remove(row)?;
        let has_blocked = self.index.remove((Tag::Blocked.key(), time, row))?.is_some();
        for tag in Tag::all_of(&chain, &entries) {
            self.index.remove((tag, time, row))?;
        }
        Ok(Some((stored.0, segment, has_blocked)))
    }

    /// Packs the consecutive segments at `rows` into the last of them.
    pub(super) fn pack(&mut self, rows: &[Row]) -> Fallible<()> {
        let Some(row) = rows.last().copied() else { return Ok(()) };
        let created = self.created.get(row)?.map_or(0, |created| created.value());
        let mut parts = Vec::new();
        let mut number = 0;
        let mut has_blocked = false;
        for row in rows {
            let (chain, segment, is_blocked) = self.remove(*row)?.ok_or("a segment is missing")?;
            parts.extend(segment.unpack(&self.team));
            number = chain;
            has_blocked |= is_blocked;
        }
        let Some(packed) = Segment::pack(parts) else { return Ok(()) };
        self.put(number, row, &packed)?;
        self.created.insert(row, created)?;
        if has_blocked {
            self.index.insert((Tag::Blocked.key(), packed.heading.time, row), ())?;
        }
        self.index(row, &packed, &packed.entries().unwrap_or_default())
    }

    pub(super) fn set_packed(&mut self, number: Number, packed: (u64, u64)) -> Fallible<()> {
        if let Some(state) = get::<ChainState>(&self.chains, number)? {
            self.chains.insert(number, cbor::encode(&ChainState { packed, ..state }).as_slice())?;
        }
        Ok(())
    }

    /// Turns a segment into its chain's checkpoint, and deletes the segments before it.
    pub(super) fn make_checkpoint(&mut self, row: Row) -> Fallible<()> {
        if let Some((number, segment, _)) = self.remove(row)? {
            self.delete_before(number, &segment.chain, segment.end())?;
            self.put(number, row, &Segment { entries: None, packed: None, ..segment })?;
        }
        Ok(())
    }

    fn delete_before(&mut self, number: Number, chain: &Chain, end: u64) -> Fallible<()> {
        let mut earlier = Vec::new();
        self.positions.retain_in((number, 0)..(number, end), |_, row| {
            earlier.push(row);
            false
        })?;
        earlier.into_iter().try_for_each(|row| self.remove(row).map(drop))?;
        // Delete only this chain's range: earlier chains of the family may have a longer period.
        let family = family(chain);
        let (_, first) = chain.origin(0);
        let (_, end) = chain.origin(end);
        Ok(self.outcomes.retain_in((family, first)..(family, end), |_, _| false)?)
    }

    pub(super) fn delete_ended(&mut self, cvm: &EndedCvm) -> Fallible<()> {
        for key in cvm.keys() {
            self.ended.remove(&key)?;
        }
        self.owned.remove((&cvm.owner.0, &cvm.id.0))?;
        Ok(())
    }

    /// Deletes a chain of which only checkpoints are left. The one with the newest row stays, because
    /// the next row is counted from there.
    pub(super) fn delete_chain(&mut self, number: Number) -> Fallible<()> {
        let Some(state @ ChainState { chain, row: Some(row), .. }) = get(&self.chains, number)?
        else {
            return Ok(());
        };
        if self.grown.last()?.is_some_and(|(last, _)| last.value() != row) {
            self.delete_before(number, &chain, state.tip.next)?;
            self.grown.remove(row)?;
            self.chains.remove(number)?;
            self.numbers.remove(&chain.id().0)?;
            self.subjects.remove((&subject_of(&chain), number))?;
            self.continuations.remove((family(&chain), chain.origin(0).1))?;
        }
        Ok(())
    }
}
