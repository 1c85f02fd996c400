//! Finding a record's place in the graph.

use std::collections::HashMap;
use std::sync::Arc;

use super::keys::Introduction;
use super::{Dag, Ix, Node, Standing};
use crate::act::Flag;
use crate::{Act, Hash, LedgerError, Record};

/// Where a record goes.
pub(super) struct Place {
    pub(super) parents: Vec<Ix>,
    pub(super) least_depth: usize,
    pub(super) standing: Standing,
}

/// The obsolete records of one batch. One is inserted only if a current record needs it as a parent.
pub(crate) type Obsolete = HashMap<Hash, Arc<Record>>;

impl Dag {
    /// Adds a record, or sets it aside if a base has made it obsolete. A record in its past must have
    /// introduced its author's key, and unless it is late its parents must be present.
    pub(crate) fn insert(
        &mut self,
        record: Arc<Record>,
        obsolete: &mut Obsolete,
    ) -> Result<(), LedgerError> {
        if self.indexes.contains_key(&record.hash()) {
            return Ok(());
        } else if record.team() != self.team {
            return Err(LedgerError::OtherTeam);
        }
        let is_late = self.is_late(&record);
        if self.keys.knows(&record.author()) {
            let needed = if is_late { record.charter_parents() } else { Some(record.parents()) };
            for parent in needed.into_iter().flatten().filter_map(|it| obsolete.remove(it)) {
                let place = self.late_place(&parent, Standing::Obsolete);
                self.push(parent, place, Introduction::default())?;
            }
        }
        let place = match is_late {
            true => self.late_place(&record, Standing::Late),
            false => self.current_place(&record)?,
        };
        // In an excerpt, the record that introduced an author may lack its body too.
        let introduction = (self.introduction(&record, &place.parents))
            .or_else(|| (self.admits_strangers && !record.has_body()).then(Introduction::default));
        match introduction {
            Some(introduction) if !is_late || !self.is_dropped(&record, &place.parents) => {
                self.push(record, place, introduction)
            }
            None if !is_late => Err(LedgerError::Stranger),
            _ => {
                obsolete.insert(record.hash(), record);
                Ok(())
            }
        }
    }

    pub(crate) fn is_late(&self, record: &Record) -> bool {
        let is_parent = |base: &Ix| record.parents().contains(&self[*base].hash());
        !self.bases.is_empty() && !self.bases.iter().any(is_parent)
    }

    /// Whether a base has dropped this late record, or the CVM that it is about.
    fn is_dropped(&self, record: &Record, parents: &[Ix]) -> bool {
        match self.cvm_of(record.act()) {
            Some(cvm) if self.launch(&cvm).is_none() => true,
            _ => !self.belongs_to_charter(record, parents) && self.is_covered(record),
        }
    }

    fn current_place(&self, record: &Record) -> Result<Place, LedgerError> {
        let index = |it: &Hash| self.index_of(it).ok_or(LedgerError::MissingParent(*it));
        let parents = record.parents().iter().map(index).collect::<Result<_, _>>()?;
        Ok(Place { parents, least_depth: 0, standing: Standing::Current })
    }

    /// A late record follows the records that the bases keep, but not the bases themselves. So a late
    /// revocation still voids a checkpoint that its target has signed.
    fn late_place(&self, record: &Record, standing: Standing) -> Place {
        let known = record.parents().iter().filter_map(|parent| self.index_of(parent));
        // Whether an obsolete parent is here yet depends on the order of arrival.
        let known =
            known.filter(|ix| *self.standing(*ix) != Standing::Obsolete || self.is_in_charter(*ix));
        Place { parents: known.chain(self.cut.iter().copied()).collect(), least_depth: 0, standing }
    }

    /// An approval or a rejection belongs to the charter if its proposal does.
    pub(super) fn belongs_to_charter(&self, record: &Record, parents: &[Ix]) -> bool {
        match record.act().proposal().map(|proposal| self.index_of(proposal)) {
            None => Act::kind_has(record.kind(), Flag::Charter),
            Some(proposal) => proposal.is_some_and(|ix| {
                Act::kind_has(self[ix].kind(), Flag::Charter) && self.is_at_or_before(ix, parents)
            }),
        }
    }

    /// The parents of a charter record in the charter's own graph. Those that it declares must be
    /// present, so whoever is shown the record cannot be denied a revocation that its author knew.
    fn charter_parents(&self, record: &Record, parents: &[Ix]) -> Result<Vec<Ix>, LedgerError> {
        let Some(declared) = record.charter_parents() else {
            return Ok(self.charter_heads(parents));
        };
        let first = self.team.record();
        let each = declared.iter().chain([&first]).map(|parent| {
            let in_charter = self.index_of(parent).and_then(|ix| self.nodes[ix].in_charter);
            in_charter.ok_or(LedgerError::MissingParent(*parent))
        });
        Ok(self.charter_graph.latest(each.collect::<Result<Vec<Ix>, _>>()?))
    }

    /// Drops the parents that are plainly another's ancestors: those that every record names.
    fn direct_parents(&self, parents: &[Ix]) -> Vec<Ix> {
        let is_implied = |ix: Ix| {
            let mut later = parents.iter().filter(|other| **other > ix);
            match self.is_in_charter(ix) {
                true => later.any(|other| self.precedes(ix, *other)),
                false => later.any(|other| self[*other].parents().contains(&self[ix].hash())),
            }
        };
        let mut direct = Vec::from_iter(parents.iter().copied().filter(|ix| !is_implied(*ix)));
        direct.sort_unstable();
        direct.dedup();
        direct
    }

    pub(super) fn push(
        &mut self,
        record: Arc<Record>,
        Place { parents, least_depth, standing }: Place,
        introduction: Introduction,
    ) -> Result<(), LedgerError> {
        let ix = self.len();
        let charter_parents = (self.belongs_to_charter(&record, &parents))
            .then(|| self.charter_parents(&record, &parents))
            .transpose()?;
        self.keys.add(&record, ix, &standing, &introduction)?;
        let in_charter = charter_parents.map(|parents| self.charter_graph.push(parents, 0));
        self.charter.extend(in_charter.map(|_| ix));
        let charter_heads = in_charter.map_or_else(|| self.charter_heads(&parents), |it| vec![it]);
        self.sign_on.extend(matches!(record.act(), Act::SetSignOn(_)).then_some(ix));
        if standing == Standing::Late {
            let absent = record.parents().iter().filter(|it| !self.indexes.contains_key(it));
            self.missing.extend(absent);
        }
        self.graph.push(self.direct_parents(&parents), least_depth);
        self.indexes.insert(record.hash(), ix);
        self.nodes.push(Node {
            lease: self.lease_of(&record).filter(|_| standing != Standing::Obsolete),
            record,
            standing,
            in_charter,
            charter_heads: charter_heads.into(),
            claims: introduction.claims,
        });
        self.update_tips(ix, &parents);
        Ok(())
    }

    /// Whether a late record has been placed without this parent of its own.
    pub(crate) fn is_awaited(&self, record: &Record) -> bool {
        self.missing.contains(&record.hash())
            && (Act::kind_has(record.kind(), Flag::Charter) || !self.is_covered(record))
    }

    /// The graph of only the records that satisfy `is_wanted`, which must include their parents.
    pub(crate) fn filtered(&self, is_wanted: impl Fn(Ix) -> bool) -> Self {
        let mut part = self.emptied();
        for ix in (0..self.len()).filter(|ix| is_wanted(*ix)) {
            let Node { record, standing, .. } = &self.nodes[ix];
            let is_grafted = matches!(standing, Standing::Kept(_) | Standing::Base);
            let is_obsolete = |it: &Hash| {
                self.index_of(it).is_some_and(|ix| *self.standing(ix) == Standing::Obsolete)
            };
            let counts =
                |it: &Hash| !is_grafted && (*standing == Standing::Current || !is_obsolete(it));
            let named = record.parents().iter().copied().filter(counts);
            let placed = self.placed_parents(ix).map(|parent| self[parent].hash());
            let parents = Vec::from_iter(named.chain(placed).filter_map(|it| part.index_of(&it)));
            let introduction = (*standing != Standing::Obsolete)
                .then(|| part.introduction(record, &parents))
                .flatten();
            let place = Place { parents, least_depth: self.depth(ix), standing: standing.clone() };
            // The record has passed the same checks in this graph.
            let _ = part.push(record.clone(), place, introduction.unwrap_or_default());
        }
        part.bases =
            Vec::from_iter((0..part.len()).filter(|ix| *part.standing(*ix) == Standing::Base));
        part.cut = self.cut.iter().filter_map(|ix| part.index_of(&self[*ix].hash())).collect();
        part
    }

    /// The graph without `records`, and without the records that follow them.
    pub(crate) fn without(&self, records: &[Hash]) -> Self {
        let mut is_left_out = Vec::new();
        for (ix, record) in self.records().enumerate() {
            let is_named =
                records.iter().any(|it| *it == record.hash() || record.parents().contains(it));
            is_left_out
                .push(is_named || self.parents(ix).iter().any(|parent| is_left_out[*parent]));
        }
        self.filtered(|ix| !is_left_out[ix])
    }

    /// The parents that give a record its place in both graphs.
    pub(super) fn placed_parents(&self, ix: Ix) -> impl Iterator<Item = Ix> {
        let Node { in_charter, charter_heads, .. } = &self.nodes[ix];
        let in_charter = in_charter.map_or(&**charter_heads, |it| self.charter_graph.parents(it));
        self.parents(ix).iter().copied().chain(in_charter.iter().map(|it| self.charter[*it]))
    }
}
