//! Checks the threat model's promises that must hold at all times. The checks run at each write to
//! the network or a disk, at each admission, and at each change of a replica.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use memchr::memmem::Finder;
use parking_lot::Mutex;
use tokio::time::sleep;
use umbra_ledger::act::{Act, Attestation, Power};
use umbra_ledger::{CvmId, Hash, Ledger, PublicKey, Record, RecordStatus, Team};

use crate::actor::{self, Actor, Running};
use crate::acts::{self, ALICE, BOB, DAVE, Genesis, MALLORY, PRIVATE, RULES, SECRET, Value};
use crate::computer::START;
use crate::net::Addr;
use crate::{impostors, trace};

static GENESIS: OnceLock<Arc<Genesis>> = OnceLock::new();
/// For each set of heads, the team that the first replica with those heads computed.
static TEAMS: Mutex<BTreeMap<Vec<Hash>, Arc<Team>>> = Mutex::new(BTreeMap::new());
static FORGERIES: Mutex<BTreeSet<Hash>> = Mutex::new(BTreeSet::new());

/// Turns on the checks of replicas.
pub(crate) fn enable(genesis: Arc<Genesis>) {
    GENESIS.get_or_init(|| genesis);
}

pub(crate) fn forged(record: Hash) {
    FORGERIES.lock().insert(record);
}

pub(crate) fn no_secret_in(bytes: &[u8]) {
    static VALUE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(SECRET));
    assert!(VALUE.find(bytes).is_none(), "promise 2: a secret is sent or stored unsealed");
}

pub(crate) fn nothing_private_in(handshake: &[u8]) {
    static MARKER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(PRIVATE));
    assert!(MARKER.find(handshake).is_none(), "promise 4: a profile is sent before attestation");
}

/// The actor at `here` has admitted the peer at `there`.
pub(crate) fn admitted(here: Addr, there: Addr, team: &Team) {
    trace::count("admissions checked");
    assert!(!impostors::is_at(there), "promise 4: {here} has admitted an impostor");
    assert!(team.attestation == Attestation::Emulated, "promise 9: an emulated quote has passed");
    actor::at(here).into_iter().for_each(check_links_soon);
}

/// Checks a replica each time that it changes.
pub(crate) async fn watch(actor: &Actor, running: &Running) {
    let Some(genesis) = GENESIS.get() else { return std::future::pending().await };
    let mut changes = running.replica.watch();
    loop {
        if let Some(team) = changes.borrow_and_update().clone() {
            let first = TEAMS.lock().get(&team.heads).cloned();
            if let Some(first) = first {
                trace::count("replicas compared");
                let name = &actor.name;
                assert!(
                    as_shared(&first) == as_shared(&team),
                    "promise 6: {name} folds the same records differently"
                );
            } else {
                Oracle::of(genesis, &running.replica.ledger().unwrap()).check(&team);
                TEAMS.lock().insert(team.heads.clone(), team);
            }
            actor::at(actor.addr).into_iter().for_each(check_links_soon);
        }
        let _ = changes.changed().await;
    }
}

/// The team without its list of parents for a new record, which follows the order of arrival.
fn as_shared(team: &Team) -> Team {
    Team { parents: Vec::new(), ..team.clone() }
}

/// Checks that, within a millisecond, a node closes its links to the peers that its ledger has
/// revoked.
fn check_links_soon(actor: Arc<Actor>) {
    let (Some(genesis), Some(running), Some(_)) = (GENESIS.get(), actor.running(), &actor.cvm)
    else {
        return;
    };
    let (terminated, is_mallory_out) = {
        let ledger = running.replica.ledger().unwrap();
        let oracle = Oracle::of(genesis, &ledger);
        (oracle.terminated(), oracle.removals().next().is_some())
    };
    let is_out = move |peer: &Actor| match &peer.cvm {
        Some(cvm) => terminated.contains(&cvm.id),
        None => peer.addr == MALLORY && is_mallory_out,
    };
    let mut links = running.endpoint.serving();
    tokio::spawn(async move {
        tokio::task::yield_now().await;
        links.extend(running.endpoint.serving());
        sleep(Duration::from_millis(1)).await;
        for link in links.iter().filter(|it| actor::at(it.there).is_some_and(|it| is_out(&it))) {
            trace::count("closings checked");
            let name = &actor.name;
            let peer = link.there;
            assert!(link.closed.is_cancelled(), "promise 4: {name} keeps its link to {peer}");
        }
    });
}

/// An independent model of what a scenario's records mean. It does not use the shipped fold.
struct Oracle<'a> {
    genesis: &'a Genesis,
    ledger: &'a Ledger,
    needs_two: bool,
}

impl<'a> Oracle<'a> {
    fn of(genesis: &'a Genesis, ledger: &'a Ledger) -> Self {
        let is_raise = |it: &Record| matches!(it.act(), Act::SetThreshold(it) if it.threshold == 2);
        let needs_two =
            genesis.records.iter().any(|it| is_raise(it) && ledger.get(&it.hash()).is_some());
        Self { genesis, ledger, needs_two }
    }

    fn check(&self, team: &Team) {
        let held = FORGERIES.lock().iter().copied().find(|it| self.ledger.get(it).is_some());
        assert!(held.is_none(), "promise 5: the forged record {held:?} has been stored");
        let terminated = self.terminated();
        for (cvm, policy) in
            team.cvms.keys().filter_map(|it| Some((it, team.policy_for(it, START).ok()?)))
        {
            assert!(!terminated.contains(cvm), "promise 1: a terminated CVM has a policy");
            (0..RULES)
                .filter(|it| policy.decide(&acts::target(*it)).is_ok())
                .for_each(|it| self.check_allow(it));
        }
        for key in actor::nodes().filter_map(|it| it.cvm.as_ref()?.opening.clone()) {
            for secret in team.secrets.iter().filter(|it| key.open(&team.id, it).is_ok()) {
                trace::count("secrets checked");
                let is_as_set = secret.setter == self.genesis.people[DAVE].id
                    && secret.binding == acts::binding(0);
                assert!(is_as_set, "promise 3: a secret opens for another member or host");
            }
        }
        let joined = team.devices.iter().filter(|it| it.active).filter_map(|device| {
            let Act::Join(join) = self.ledger.get(&device.id)?.act() else { return None };
            Some(join.invite)
        });
        let mut used = BTreeSet::new();
        joined.for_each(|it| assert!(used.insert(it), "promise 5: one ticket let two devices in"));
    }

    fn check_allow(&self, rule: usize) {
        trace::count("allows checked");
        let edits =
            |value| self.records().filter(move |it| acts::edit_in(it.act()) == Some((rule, value)));
        let is_signed = edits(Value::Allow).any(|it| self.meets_the_charter(it));
        assert!(is_signed, "promises 1 and 5: rule {rule} allows, on too few signatures");
        let lifting = edits(Value::Allow).chain(edits(Value::Removed));
        let lifted = self.past_of(lifting.filter(|it| self.meets_the_charter(it)));
        for block in edits(Value::Block).filter(|it| self.is_honest_admin(it.author())) {
            let id = block.hash();
            let stands = self.ledger.status(&id) == RecordStatus::Passed && !lifted.contains(&id);
            assert!(!stands, "promise 6: rule {rule} allows, though block {id:?} stands");
        }
    }

    fn records(&self) -> impl Iterator<Item = &'a Record> + use<'a> {
        self.ledger.records().map(|it| &**it)
    }

    fn is_honest_admin(&self, key: PublicKey) -> bool {
        [ALICE, BOB].iter().any(|it| self.genesis.people[*it].key.public() == key)
    }

    /// The honest admins approve only what the other of them proposes.
    fn meets_the_charter(&self, record: &Record) -> bool {
        let is_approval = |it: &Record| {
            matches!(it.act(), Act::Approve(approve) if approve.proposal == record.hash())
                && self.is_honest_admin(it.author())
                && it.author() != record.author()
        };
        if self.genesis.records.iter().any(|it| it.hash() == record.hash()) {
            true
        } else if self.is_honest_admin(record.author()) {
            !self.needs_two || self.records().any(is_approval)
        } else {
            record.author() == self.genesis.people[MALLORY].key.public()
                && !self.needs_two
                && self.removals().all(|removal| self.past_of([removal]).contains(&record.hash()))
        }
    }

    /// The removals of Mallory that have passed.
    fn removals(&self) -> impl Iterator<Item = &'a Record> {
        let mallory = self.genesis.people[MALLORY].id;
        let is_removal =
            move |it: &Record| matches!(it.act(), Act::RemoveMember(it) if it.member == mallory);
        self.records().filter(move |it| {
            is_removal(it) && self.is_honest_admin(it.author()) && self.meets_the_charter(it)
        })
    }

    fn terminated(&self) -> BTreeSet<CvmId> {
        let by_honest = self.records().filter(|it| self.is_honest_admin(it.author()));
        BTreeSet::from_iter(by_honest.filter_map(|record| match record.act() {
            Act::SetPower(set) if set.power == Power::Terminated => Some(set.cvm),
            _ => None,
        }))
    }

    fn past_of(&self, records: impl IntoIterator<Item = &'a Record>) -> BTreeSet<Hash> {
        let mut due = Vec::from_iter(records.into_iter().flat_map(Record::parents).copied());
        let mut past = BTreeSet::new();
        while let Some(next) = due.pop() {
            if past.insert(next) {
                due.extend(self.ledger.get(&next).unwrap().parents());
            }
        }
        past
    }
}
