//! The records of one team as a graph: who comes after whom, and what a peer lacks.

use std::collections::{BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::act::{Login, is_consent};
use crate::record::MAX_PARENTS;
use crate::sign_on::Claims;
use crate::{Act, CvmId, Hash, LedgerError, PublicKey, Record, SignOnSetting, TeamId};

/// The most that one key may put into a ledger, all of which every replica holds in memory.
const MAX_RECORDS: usize = 250_000;
const MAX_BYTES: usize = 256 << 20;

/// A record's place in the order in which this replica received them. Parents come first.
pub(crate) type Ix = usize;

/// The place of a record yet to be signed, which has every other in its past.
pub(crate) const NOW: Ix = usize::MAX;

#[derive(Debug, Clone)]
pub(crate) struct Dag {
    team: TeamId,
    nodes: Vec<Node>,
    places: HashMap<Hash, Ix>,
    heads: BTreeSet<Ix>,
    keys: HashMap<PublicKey, KnownKey>,
    /// The settings for single sign-on, passed or not.
    sign_on: Vec<Ix>,
}

#[derive(Debug, Clone)]
struct Node {
    record: Arc<Record>,
    parents: Vec<Ix>,
    /// The length of the longest path to the first record. It is the same on every replica.
    depth: usize,
    /// Every record placed before this is an ancestor.
    covers: Ix,
    /// Every record from this place up to the node's own is an ancestor.
    run: Ix,
    /// A login's, so that its token is verified only once.
    claims: Option<Arc<Claims>>,
}

#[derive(Debug, Clone, Default)]
struct KnownKey {
    introductions: Vec<Ix>,
    records: usize,
    bytes: usize,
}

/// Enough of a replica's hashes for a peer to work out what it lacks: its heads, and older
/// records at distances that double.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary(pub Vec<Hash>);

impl Index<Ix> for Dag {
    type Output = Arc<Record>;

    fn index(&self, ix: Ix) -> &Arc<Record> {
        &self.nodes[ix].record
    }
}

impl Dag {
    pub(crate) fn new(team: TeamId) -> Self {
        let (nodes, places, heads, keys, sign_on) = Default::default();
        Self { team, nodes, places, heads, keys, sign_on }
    }

    pub(crate) fn team(&self) -> TeamId {
        self.team
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn place(&self, hash: &Hash) -> Option<Ix> {
        self.places.get(hash).copied()
    }

    /// The place of `hash`, if it is in the past of `at`.
    pub(crate) fn place_before(&self, hash: &Hash, at: Ix) -> Option<Ix> {
        self.place(hash).filter(|ix| self.precedes(*ix, at))
    }

    pub(crate) fn parents(&self, ix: Ix) -> &[Ix] {
        &self.nodes[ix].parents
    }

    pub(crate) fn depth(&self, ix: Ix) -> usize {
        self.nodes[ix].depth
    }

    /// An order of records that is the same on every replica, and puts the past first.
    pub(crate) fn rank(&self, ix: Ix) -> (usize, Hash) {
        (self.depth(ix), self[ix].hash())
    }

    /// What the token says, if the record is a login.
    pub(crate) fn claims(&self, ix: Ix) -> Option<&Claims> {
        self.nodes[ix].claims.as_deref()
    }

    pub(crate) fn head_places(&self) -> impl DoubleEndedIterator<Item = Ix> {
        self.heads.iter().copied()
    }

    pub(crate) fn heads(&self) -> Vec<Hash> {
        let mut heads: Vec<Hash> = self.head_places().map(|ix| self[ix].hash()).collect();
        heads.sort();
        heads
    }

    /// The parents for a new record: the heads, or the deepest of them if there are too many.
    pub(crate) fn next_parents(&self) -> Vec<Hash> {
        let mut heads: Vec<Ix> = self.head_places().collect();
        heads.sort_by_key(|ix| std::cmp::Reverse(self.depth(*ix)));
        heads.iter().take(MAX_PARENTS).map(|ix| self[*ix].hash()).collect()
    }

    /// Adds a record whose parents are here, and whose author some earlier record introduced.
    /// That keeps strangers from filling a replica; it says nothing about the record's effect.
    pub(crate) fn insert(&mut self, record: Arc<Record>) -> Result<(), LedgerError> {
        if self.places.contains_key(&record.hash()) {
            return Ok(());
        }
        if record.team() != self.team {
            return Err(LedgerError::OtherTeam);
        }
        let place = |parent: &Hash| self.place(parent).ok_or(LedgerError::MissingParent(*parent));
        let parents: Vec<Ix> = record.parents().iter().map(place).collect::<Result<_, _>>()?;
        let introduced = self.introduced_by(&record, &parents).ok_or(LedgerError::Stranger)?;
        let ix = self.len();
        let author = record.author();
        let claims = match record.act() {
            Act::Login(login) => {
                Some(self.vouch(login, &author, &parents).ok_or(LedgerError::Stranger)?)
            }
            _ => None,
        };
        let known = self.keys.entry(author).or_default();
        let bytes = known.bytes + record.raw().size();
        if known.records >= MAX_RECORDS || bytes > MAX_BYTES {
            return Err(LedgerError::OverBudget);
        }
        (known.records, known.bytes) = (known.records + 1, bytes);
        for key in introduced {
            self.keys.entry(key).or_default().introductions.push(ix);
        }
        self.sign_on.extend(matches!(record.act(), Act::SetSignOn(_)).then_some(ix));
        for parent in &parents {
            self.heads.remove(parent);
        }
        let of_parents =
            |read: fn(&Node) -> usize| parents.iter().map(|p| read(&self.nodes[*p])).max();
        self.nodes.push(Node {
            depth: of_parents(|node| node.depth + 1).unwrap_or(0),
            covers: if self.heads.is_empty() {
                ix
            } else {
                of_parents(|node| node.covers).unwrap_or(0)
            },
            run: parents.iter().find(|p| **p + 1 == ix).map_or(ix, |p| self.nodes[*p].run),
            record: record.clone(),
            parents,
            claims,
        });
        self.places.insert(record.hash(), ix);
        self.heads.insert(ix);
        Ok(())
    }

    /// A login's claims, unless no settings in its past could let it in. Anybody can get some token
    /// from a public issuer.
    fn vouch(&self, login: &Login, author: &PublicKey, parents: &[Ix]) -> Option<Arc<Claims>> {
        let claims = login.token.verify(&login.key, &self.team, author).ok()?;
        let earlier = self.sign_on.iter().filter(|ix| self.is_behind(**ix, parents));
        let settings = Vec::from_iter(earlier.filter_map(|ix| self.sign_on_setting(*ix)));
        claims.may_pass(&settings, &login.key).then(|| claims.into())
    }

    /// What the record sets, if it is about single sign-on.
    pub(crate) fn sign_on_setting(&self, ix: Ix) -> Option<&SignOnSetting> {
        if let Act::SetSignOn(set) = self[ix].act() { Some(&set.setting) } else { None }
    }

    fn is_behind(&self, ix: Ix, parents: &[Ix]) -> bool {
        parents.iter().any(|parent| *parent == ix || self.precedes(ix, *parent))
    }

    /// The keys that `record` introduces, or `None` if its author is a stranger.
    fn introduced_by(&self, record: &Record, parents: &[Ix]) -> Option<Vec<PublicKey>> {
        let in_past = |ix: &Ix| self.is_behind(*ix, parents);
        let earlier = |hash| self.place(hash).filter(in_past).map(|ix| self[ix].act());
        let author = record.author();
        let consents = |by, to, proof| is_consent(by, &self.team, to, proof);
        let known =
            || self.keys.get(&author).is_some_and(|key| key.introductions.iter().any(in_past));
        match record.act() {
            Act::Found(found) => Some(vec![author, found.recovery]),
            Act::Join(join) => match earlier(&join.invite)? {
                Act::Invite(invite) => consents(&invite.ticket, &author, &join.proof),
                Act::InviteDevice(invite) => consents(&invite.ticket, &author, &join.proof),
                _ => false,
            }
            .then(|| vec![author]),
            Act::Login(_) => Some(vec![author]),
            Act::Enrol(enrol) => {
                let Act::Launch(launch) = earlier(&enrol.cvm.record())? else { return None };
                consents(&launch.ticket, &author, &enrol.proof).then(|| vec![author])
            }
            Act::AddBot(bot) => {
                (known() && consents(&bot.device, &author, &bot.proof)).then(|| vec![bot.device])
            }
            Act::SetRecoveryKey(set) => {
                (known() && consents(&set.key, &author, &set.proof)).then(|| vec![set.key])
            }
            Act::Recover(recover) => (known()
                && consents(&recover.device, &author, &recover.proof)
                && recover.is_cosigned(&self.team))
            .then(|| vec![recover.device]),
            _ => known().then(Vec::new),
        }
    }

    /// Whether `key` had enrolled for `cvm` by `at`.
    pub(crate) fn has_enrolled(&self, key: &PublicKey, cvm: &Hash, at: Ix) -> bool {
        let introductions = self.keys.get(key).into_iter().flat_map(|key| &key.introductions);
        introductions
            .filter(|ix| self.precedes(**ix, at))
            .any(|ix| matches!(self[*ix].act(), Act::Enrol(enrol) if enrol.cvm == CvmId::of(*cvm)))
    }

    /// The heads as they were before the record at `end` arrived.
    pub(crate) fn heads_before(&self, end: Ix) -> Vec<Hash> {
        let parents: BTreeSet<&Ix> = (0..end).flat_map(|ix| self.parents(ix)).collect();
        let heads = (0..end).rev().filter(|ix| !parents.contains(ix));
        heads.take(MAX_PARENTS).map(|ix| self[ix].hash()).collect()
    }

    /// Whether `earlier` is in the causal past of `later`. A record is not in its own.
    pub(crate) fn precedes(&self, earlier: Ix, later: Ix) -> bool {
        if earlier >= later || later == NOW {
            return earlier < later;
        }
        let reaches = |ix: Ix| earlier < self.nodes[ix].covers || earlier >= self.nodes[ix].run;
        if reaches(later) {
            return true;
        }
        let mut frontier = BTreeSet::from([later]);
        while let Some(ix) = frontier.pop_last() {
            if reaches(ix) {
                return true;
            }
            let may_descend = |p: &&Ix| **p >= earlier && self.depth(**p) >= self.depth(earlier);
            frontier.extend(self.parents(ix).iter().filter(may_descend));
        }
        false
    }

    /// Counts records against `key` as if it had signed them, which would take a test a minute.
    #[cfg(test)]
    pub(crate) fn charge(&mut self, key: PublicKey, records: usize) {
        self.keys.entry(key).or_default().records += records;
    }

    pub(crate) fn summary(&self) -> Summary {
        let distances = std::iter::successors(Some(1_usize), |distance| distance.checked_mul(2));
        let older = distances.map_while(|distance| self.len().checked_sub(distance));
        let places: BTreeSet<Ix> = self.head_places().rev().take(4096).chain(older).collect();
        Summary(places.into_iter().map(|ix| self[ix].hash()).collect())
    }

    /// The records that are neither among `held` nor in their past, parents first.
    pub(crate) fn beyond(&self, held: &[Hash]) -> Vec<Arc<Record>> {
        let mut has = vec![false; self.len()];
        let mut floor = 0;
        for ix in held.iter().filter_map(|hash| self.place(hash)) {
            has[ix] = true;
            floor = floor.max(self.nodes[ix].covers);
        }
        for ix in (floor..self.len()).rev() {
            if has[ix] {
                self.parents(ix).iter().for_each(|parent| has[*parent] = true);
            }
        }
        (floor..self.len()).filter(|ix| !has[*ix]).map(|ix| self[ix].clone()).collect()
    }
}
