//! A team's records as a directed acyclic graph, in which each record points to its parents.
//!
//! A record's *causal past* is its ancestors: the records that its author had seen. Two records are
//! *concurrent* if neither is in the other's past. The *heads* are the records with no children.

use std::collections::{BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::act::{CreateTeam, Launch, Login, is_consent};
use crate::record::MAX_PARENTS;
use crate::sign_on::Claims;
use crate::{Act, CvmId, Hash, LedgerError, PublicKey, Record, SignOnSetting, TeamId};

/// How much one key may add to a ledger. Every replica holds the whole ledger in memory.
const MAX_RECORDS: usize = 250_000;
const MAX_BYTES: usize = 256 << 20;

/// A record's index in this replica's order of arrival. Parents always come before their children,
/// but concurrent records can have another order on another replica.
pub(crate) type Ix = usize;

/// The index of a record that is about to be signed. Every other record is in its past.
pub(crate) const NOW: Ix = usize::MAX;

#[derive(Debug, Clone)]
pub(crate) struct Dag {
    team: TeamId,
    nodes: Vec<Node>,
    indexes: HashMap<Hash, Ix>,
    heads: BTreeSet<Ix>,
    keys: HashMap<PublicKey, KnownKey>,
    /// Every `team.sign-on` record, passed or not.
    sign_on: Vec<Ix>,
}

#[derive(Debug, Clone)]
struct Node {
    record: Arc<Record>,
    parents: Vec<Ix>,
    /// The length of the longest path to the first record. It is the same on every replica.
    depth: usize,
    /// Every record below this index is an ancestor. A shortcut for [`Dag::precedes`].
    prefix_end: Ix,
    /// Every record from this index up to the node's own is an ancestor. Another such shortcut.
    run_start: Ix,
    /// For a login, the token's claims, cached so that the token is verified only once.
    claims: Option<Arc<Claims>>,
}

#[derive(Debug, Clone, Default)]
struct KnownKey {
    /// The records that made the key known to the team, such as a join or an enrolment.
    introductions: Vec<Ix>,
    records: usize,
    bytes: usize,
}

/// A sample of a replica's hashes, from which a peer works out which records the replica lacks: its
/// heads, and older records at doubling distances.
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
        let (nodes, indexes, heads, keys, sign_on) = Default::default();
        Self { team, nodes, indexes, heads, keys, sign_on }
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

    pub(crate) fn parents(&self, ix: Ix) -> &[Ix] {
        &self.nodes[ix].parents
    }

    pub(crate) fn depth(&self, ix: Ix) -> usize {
        self.nodes[ix].depth
    }

    /// A sort key that is the same on every replica, and puts ancestors before descendants.
    pub(crate) fn rank(&self, ix: Ix) -> (usize, Hash) {
        (self.depth(ix), self[ix].hash())
    }

    /// The token's claims, if the record is a login.
    pub(crate) fn claims(&self, ix: Ix) -> Option<&Claims> {
        self.nodes[ix].claims.as_deref()
    }

    pub(crate) fn heads(&self) -> Vec<Hash> {
        let mut heads: Vec<Hash> = self.heads.iter().copied().map(|ix| self[ix].hash()).collect();
        heads.sort();
        heads
    }

    /// The parents for a new record: the heads, or the deepest of them if there are too many.
    pub(crate) fn next_parents(&self) -> Vec<Hash> {
        let mut heads: Vec<Ix> = self.heads.iter().copied().collect();
        heads.sort_by_key(|ix| std::cmp::Reverse(self.depth(*ix)));
        heads.iter().take(MAX_PARENTS).map(|ix| self[*ix].hash()).collect()
    }

    /// Adds a record. Its parents must be present, and a record in its past must have introduced
    /// its author's key. That only keeps strangers from filling a replica: an accepted record can
    /// still have no effect.
    pub(crate) fn insert(&mut self, record: Arc<Record>) -> Result<(), LedgerError> {
        self.insert_unless_stranger(record, false)
    }

    /// Like [`Self::insert`], but anybody may be the author of a record without a body. Such a record
    /// has no effect, and the one that introduced its author may lack its body too.
    pub(crate) fn insert_from_excerpt(&mut self, record: Arc<Record>) -> Result<(), LedgerError> {
        let admits_stranger = !record.has_body();
        self.insert_unless_stranger(record, admits_stranger)
    }

    fn insert_unless_stranger(
        &mut self,
        record: Arc<Record>,
        admits_stranger: bool,
    ) -> Result<(), LedgerError> {
        if self.indexes.contains_key(&record.hash()) {
            return Ok(());
        }
        if record.team() != self.team {
            return Err(LedgerError::OtherTeam);
        }
        let index =
            |parent: &Hash| self.index_of(parent).ok_or(LedgerError::MissingParent(*parent));
        let parents: Vec<Ix> = record.parents().iter().map(index).collect::<Result<_, _>>()?;
        let introduced = self.introduced_by(&record, &parents).or(admits_stranger.then(Vec::new));
        let introduced = introduced.ok_or(LedgerError::Stranger)?;
        let ix = self.len();
        let author = record.author();
        let claims = match record.act() {
            Act::Login(login) => {
                Some(self.verify_login(login, &author, &parents).ok_or(LedgerError::Stranger)?)
            }
            _ => None,
        };
        let known = self.keys.entry(author).or_default();
        let bytes = known.bytes + record.raw().size();
        if known.records >= MAX_RECORDS || bytes > MAX_BYTES {
            return Err(LedgerError::OverBudget);
        }
        known.records += 1;
        known.bytes = bytes;
        for key in introduced {
            self.keys.entry(key).or_default().introductions.push(ix);
        }
        self.sign_on.extend(matches!(record.act(), Act::SetSignOn(_)).then_some(ix));
        for parent in &parents {
            self.heads.remove(parent);
        }
        let of_parents =
            |read: fn(&Node) -> usize| parents.iter().map(|p| read(&self.nodes[*p])).max();
        let inherited_prefix = of_parents(|node| node.prefix_end).unwrap_or(0);
        self.nodes.push(Node {
            depth: of_parents(|node| node.depth + 1).unwrap_or(0),
            prefix_end: if self.heads.is_empty() { ix } else { inherited_prefix },
            run_start: parents
                .iter()
                .find(|p| **p + 1 == ix)
                .map_or(ix, |p| self.nodes[*p].run_start),
            record: record.clone(),
            parents,
            claims,
        });
        self.indexes.insert(record.hash(), ix);
        self.heads.insert(ix);
        Ok(())
    }

    /// Verifies a login's token, and returns its claims if any combination of sign-on settings in
    /// its past would admit it. A valid token is not enough, since anybody can get one from a
    /// public issuer.
    fn verify_login(
        &self,
        login: &Login,
        author: &PublicKey,
        parents: &[Ix],
    ) -> Option<Arc<Claims>> {
        let claims = login.token.verify(&login.key, &self.team, author).ok()?;
        let earlier = self.sign_on.iter().filter(|ix| self.is_at_or_before(**ix, parents));
        let settings = Vec::from_iter(earlier.filter_map(|ix| self.sign_on_setting(*ix)));
        claims.may_pass(&settings, &login.key).then(|| claims.into())
    }

    /// The sign-on setting that the record changes, if any.
    pub(crate) fn sign_on_setting(&self, ix: Ix) -> Option<&SignOnSetting> {
        if let Act::SetSignOn(set) = self[ix].act() { Some(&set.setting) } else { None }
    }

    fn is_at_or_before(&self, ix: Ix, parents: &[Ix]) -> bool {
        parents.iter().any(|parent| *parent == ix || self.precedes(ix, *parent))
    }

    /// The keys that `record` introduces. `None` if its author is unknown or a proof is invalid.
    fn introduced_by(&self, record: &Record, parents: &[Ix]) -> Option<Vec<PublicKey>> {
        let in_past = |ix: &Ix| self.is_at_or_before(*ix, parents);
        let earlier = |hash| self.index_of(hash).filter(in_past).map(|ix| self[ix].act());
        let author = record.author();
        let consents = |by, to, proof| is_consent(by, &self.team, to, proof);
        let known =
            || self.keys.get(&author).is_some_and(|key| key.introductions.iter().any(in_past));
        match record.act() {
            Act::CreateTeam(create) => Some(vec![author, create.recovery]),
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

    /// Whether `key` has enrolled for `cvm` in the past of `at`.
    pub(crate) fn has_enrolled(&self, key: &PublicKey, cvm: CvmId, at: Ix) -> bool {
        let introductions = self.keys.get(key).into_iter().flat_map(|key| &key.introductions);
        introductions
            .filter(|ix| self.precedes(**ix, at))
            .any(|ix| matches!(self[*ix].act(), Act::Enrol(enrol) if enrol.cvm == cvm))
    }

    /// The heads as they were before the record at `end` arrived.
    pub(crate) fn heads_before(&self, end: Ix) -> Vec<Hash> {
        let parents: BTreeSet<&Ix> = (0..end).flat_map(|ix| self.parents(ix)).collect();
        let heads = (0..end).rev().filter(|ix| !parents.contains(ix));
        heads.take(MAX_PARENTS).map(|ix| self[ix].hash()).collect()
    }

    /// Whether `earlier` is in the causal past of `later`. A record does not precede itself.
    pub(crate) fn precedes(&self, earlier: Ix, later: Ix) -> bool {
        if earlier >= later || later == NOW {
            return earlier < later;
        }
        let reaches =
            |ix: Ix| earlier < self.nodes[ix].prefix_end || earlier >= self.nodes[ix].run_start;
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

    /// Charges `records` to the budget of `key`. Really signing that many would take a minute.
    #[cfg(test)]
    pub(crate) fn charge(&mut self, key: PublicKey, records: usize) {
        self.keys.entry(key).or_default().records += records;
    }

    pub(crate) fn summary(&self) -> Summary {
        let distances = std::iter::successors(Some(1_usize), |distance| distance.checked_mul(2));
        let older = distances.map_while(|distance| self.len().checked_sub(distance));
        let indexes: BTreeSet<Ix> =
            self.heads.iter().copied().rev().take(4096).chain(older).collect();
        Summary(indexes.into_iter().map(|ix| self[ix].hash()).collect())
    }

    /// The records that are neither among `held` nor in their past, parents first.
    pub(crate) fn beyond(&self, held: &[Hash]) -> Vec<Arc<Record>> {
        let mut has = vec![false; self.len()];
        let mut floor = 0;
        for ix in held.iter().filter_map(|hash| self.index_of(hash)) {
            has[ix] = true;
            floor = floor.max(self.nodes[ix].prefix_end);
        }
        for ix in (floor..self.len()).rev() {
            if has[ix] {
                self.parents(ix).iter().for_each(|parent| has[*parent] = true);
            }
        }
        (floor..self.len()).filter(|ix| !has[*ix]).map(|ix| self[ix].clone()).collect()
    }
}
