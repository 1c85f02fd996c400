//! A team's records as a directed acyclic graph, in which each record points to its parents.
//!
//! A record's *causal past* is its ancestors: the records that its author had seen. Two records are
//! *concurrent* if neither is in the other's past.
//!
//! The graph does not grow for ever. A *lease* is a side branch that is dropped once it has
//! ended, and a checkpoint becomes a *base* behind which only some records remain.

mod base;
mod graph;
mod heads;
mod insert;
mod keys;
mod leases;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Index;
use std::sync::Arc;

use graph::Graph;
pub use heads::Summary;
pub(crate) use insert::Obsolete;
use keys::Keys;
pub(crate) use keys::{MAX_BYTES_PER_KEY, MAX_RECORDS_PER_KEY};
pub(crate) use leases::Lease;

use crate::act::{CreateTeam, Launch};
use crate::sign_on::Claims;
use crate::{Act, CvmId, Effect, Hash, Record, SignOnSetting, TeamId};

/// A record's index in this replica's order of arrival. Parents always come before their children,
/// but concurrent records can have another order on another replica.
pub(crate) type Ix = usize;

/// The index of a record that is about to be signed. Every other record is in its past.
pub(crate) const NOW: Ix = usize::MAX;

#[derive(Debug, Clone)]
pub(crate) struct Dag {
    team: TeamId,
    nodes: Vec<Node>,
    graph: Graph,
    indexes: HashMap<Hash, Ix>,
    /// The charter's records, and their order, which does not depend on any other record.
    charter: Vec<Ix>,
    charter_graph: Graph,
    keys: Keys,
    /// Every `team.sign-on` record, passed or not.
    sign_on: Vec<Ix>,
    /// The records outside leases that no such record names as a parent.
    tips: BTreeSet<Ix>,
    leases: BTreeMap<CvmId, Lease>,
    /// The checkpoints that the graph starts from.
    bases: Vec<Ix>,
    /// The latest of the records that they keep, which become the parents of a late record.
    cut: Vec<Ix>,
    /// The parents of late records that are not here.
    missing: HashSet<Hash>,
    /// Whether anybody may be the author of a record without a body, which has no effect.
    pub(crate) admits_strangers: bool,
}

#[derive(Debug, Clone)]
struct Node {
    record: Arc<Record>,
    standing: Standing,
    lease: Option<CvmId>,
    /// Its index in `charter`, if it is in the charter.
    in_charter: Option<Ix>,
    /// The latest charter records at or before it, as indexes in `charter`.
    charter_heads: Arc<[Ix]>,
    /// For a login, the token's claims, cached so that the token is verified only once.
    claims: Option<Arc<Claims>>,
}

/// How a record stands to the graph's bases.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Standing {
    /// It names a base as a parent, or there is no base. All its parents are here.
    Current,
    /// Its author had not seen a base, so its parents may be gone. It follows the kept records.
    Late,
    /// A base has dropped it. It has no effect, and is here only as a current record's parent.
    Obsolete,
    /// A base keeps it.
    Kept(Effect),
    /// It is a base.
    Base,
}

impl Index<Ix> for Dag {
    type Output = Arc<Record>;

    fn index(&self, ix: Ix) -> &Arc<Record> {
        &self.nodes[ix].record
    }
}

impl Dag {
    pub(crate) fn new(team: TeamId) -> Self {
        Self {
            team,
            nodes: Vec::new(),
            graph: Graph::default(),
            indexes: HashMap::new(),
            charter: Vec::new(),
            charter_graph: Graph::default(),
            keys: Keys::default(),
            sign_on: Vec::new(),
            tips: BTreeSet::new(),
            leases: BTreeMap::new(),
            bases: Vec::new(),
            cut: Vec::new(),
            missing: HashSet::new(),
            admits_strangers: false,
        }
    }

    /// An empty graph that takes the same records as this one.
    pub(crate) fn emptied(&self) -> Self {
        Self { admits_strangers: self.admits_strangers, ..Self::new(self.team) }
    }

    pub(crate) fn team(&self) -> TeamId {
        self.team
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn index_of(&self, hash: &Hash) -> Option<Ix> {
        self.indexes.get(hash).copied()
    }

    /// The index of `hash`, if that record is in the past of `at`.
    pub(crate) fn index_before(&self, hash: &Hash, at: Ix) -> Option<Ix> {
        self.index_of(hash).filter(|ix| self.precedes(*ix, at))
    }

    /// What the record with this hash says.
    pub(crate) fn act(&self, hash: &Hash) -> Option<&Act> {
        self.index_of(hash).map(|ix| self[ix].act())
    }

    /// The body of the team's first record, or `None` while the DAG is empty.
    pub(crate) fn create_team(&self) -> Option<&CreateTeam> {
        if let Act::CreateTeam(create) = self.act(&self.team.record())? {
            Some(create)
        } else {
            None
        }
    }

    pub(crate) fn launch(&self, cvm: &CvmId) -> Option<&Launch> {
        if let Act::Launch(launch) = self.act(&cvm.record())? { Some(launch) } else { None }
    }

    /// Every record, in order of arrival.
    pub(crate) fn records(
        &self,
    ) -> impl ExactSizeIterator<Item = &Arc<Record>> + DoubleEndedIterator {
        self.nodes.iter().map(|node| &node.record)
    }

    /// The records that affect who may sign, in order of arrival.
    pub(crate) fn charter(&self) -> impl Iterator<Item = Ix> {
        self.charter.iter().copied().filter(|ix| self.effect(*ix).counts())
    }

    pub(crate) fn is_in_charter(&self, ix: Ix) -> bool {
        self.nodes[ix].in_charter.is_some()
    }

    pub(crate) fn standing(&self, ix: Ix) -> &Standing {
        &self.nodes[ix].standing
    }

    /// How much of the record counts.
    pub(crate) fn effect(&self, ix: Ix) -> &Effect {
        match self.standing(ix) {
            Standing::Kept(effect) => effect,
            Standing::Late => const { &Effect::LATE },
            Standing::Obsolete => const { &Effect::OBSOLETE },
            Standing::Current | Standing::Base => const { &Effect::WHOLE },
        }
    }

    /// The records that directly precede the record at `ix`.
    pub(crate) fn parents(&self, ix: Ix) -> &[Ix] {
        self.graph.parents(ix)
    }

    /// The length of the longest path to the first record, with the dropped records on it.
    pub(crate) fn depth(&self, ix: Ix) -> usize {
        self.graph.depth(ix)
    }

    /// A sort key that is the same on every replica, and puts ancestors before descendants.
    pub(crate) fn rank(&self, ix: Ix) -> (usize, Hash) {
        (self.depth(ix), self[ix].hash())
    }

    /// The token's claims, if the record is a login.
    pub(crate) fn claims(&self, ix: Ix) -> Option<&Claims> {
        self.nodes[ix].claims.as_deref()
    }

    /// The sign-on setting that the record changes, if any.
    pub(crate) fn sign_on_setting(&self, ix: Ix) -> Option<&SignOnSetting> {
        if let Act::SetSignOn(set) = self[ix].act() { Some(&set.setting) } else { None }
    }

    /// Whether `earlier` is in the causal past of `later`. A record does not precede itself.
    pub(crate) fn precedes(&self, earlier: Ix, later: Ix) -> bool {
        if earlier >= later || later == NOW {
            return earlier < later;
        }
        let Some(earlier) = self.nodes[earlier].in_charter else {
            return self.graph.precedes(earlier, later);
        };
        let mut heads = self.nodes[later].charter_heads.iter();
        heads.any(|head| *head == earlier || self.charter_graph.precedes(earlier, *head))
    }

    fn is_at_or_before(&self, ix: Ix, parents: &[Ix]) -> bool {
        parents.iter().any(|parent| *parent == ix || self.precedes(ix, *parent))
    }

    /// The latest charter records among `records` and their past, as indexes in `charter`.
    fn charter_heads(&self, records: &[Ix]) -> Vec<Ix> {
        let each = records.iter().flat_map(|ix| self.nodes[*ix].charter_heads.iter().copied());
        self.charter_graph.latest(each)
    }

    /// For each record, whether it is among `records` or in their past.
    pub(crate) fn past_of(&self, records: impl IntoIterator<Item = Ix>) -> Vec<bool> {
        let mut is_in_past = vec![false; self.len()];
        records.into_iter().for_each(|ix| is_in_past[ix] = true);
        for ix in (0..self.len()).rev() {
            if is_in_past[ix] {
                self.parents(ix).iter().for_each(|parent| is_in_past[*parent] = true);
            }
        }
        is_in_past
    }
}
