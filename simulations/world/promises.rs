//! The promises that must hold at every moment. They are checked at each write to the network or a
//! disk, each admission and each change of a replica.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use memchr::memmem::Finder;
use parking_lot::Mutex;
use tokio::time::sleep;
use umbra_ledger::act::{Act, Attestation, Power};
use umbra_ledger::{CvmId, Hash, Ledger, PublicKey, Record, RecordStatus, Team};

use crate::acts::{self, ALICE, BOB, DAVE, Founding, MALLORY, PRIVATE, RULES, SECRET, Value};
use crate::computer::DAWN;
use crate::net::Place;
use crate::party::{self, Party, Running};
use crate::{impostors, trace};

static FOUNDING: OnceLock<Arc<Founding>> = OnceLock::new();
/// What the first replica to have these heads made of them.
static TEAMS: Mutex<BTreeMap<Vec<Hash>, Arc<Team>>> = Mutex::new(BTreeMap::new());
static FORGERIES: Mutex<BTreeSet<Hash>> = Mutex::new(BTreeSet::new());

/// Until this is called, replicas are not looked into.
pub(crate) fn hold_to(founding: Arc<Founding>) {
    FOUNDING.get_or_init(|| founding);
}

pub(crate) fn forged(record: Hash) {
    FORGERIES.lock().insert(record);
}

pub(crate) fn no_secret_in(bytes: &[u8]) {
    static VALUE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(SECRET));
    assert!(VALUE.find(bytes).is_none(), "promise 2: a secret is sent or stored unsealed");
}

pub(crate) fn nothing_private_in(handshake: &[u8]) {
    static WORD: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(PRIVATE));
    assert!(WORD.find(handshake).is_none(), "promise 4: a profile is sent before attestation");
}

/// Whoever is `here` has let whoever is `there` through its gate.
pub(crate) fn admitted(here: Place, there: Place, team: &Team) {
    trace::count("admissions checked");
    assert!(!impostors::is_at(there), "promise 4: {here} has admitted an impostor");
    assert!(team.attestation == Attestation::Emulated, "promise 9: an emulated quote has passed");
    party::at(here).into_iter().for_each(check_links_soon);
}

/// Checks a replica each time that it changes.
pub(crate) async fn watch(party: &Party, running: &Running) {
    let Some(founding) = FOUNDING.get() else { return std::future::pending().await };
    let mut changes = running.replica.watch();
    loop {
        if let Some(team) = changes.borrow_and_update().clone() {
            let first = TEAMS.lock().get(&team.heads).cloned();
            if let Some(first) = first {
                trace::count("replicas compared");
                assert!(
                    first == team,
                    "promise 6: {} folds the same records otherwise",
                    party.name
                );
            } else {
                Reading::of(founding, &running.replica.ledger().unwrap()).check(&team);
                TEAMS.lock().insert(team.heads.clone(), team);
            }
            party::at(party.place).into_iter().for_each(check_links_soon);
        }
        let _ = changes.changed().await;
    }
}

/// A node has a millisecond to close its links to those whom its ledger has shut out.
fn check_links_soon(party: Arc<Party>) {
    let (Some(founding), Some(running), Some(_)) = (FOUNDING.get(), party.running(), &party.cvm)
    else {
        return;
    };
    let (terminated, is_mallory_out) = {
        let ledger = running.replica.ledger().unwrap();
        let reading = Reading::of(founding, &ledger);
        (reading.terminated(), reading.removals().next().is_some())
    };
    let is_out = move |peer: &Party| match &peer.cvm {
        Some(cvm) => terminated.contains(&cvm.id),
        None => peer.place == MALLORY && is_mallory_out,
    };
    let mut links = running.station.serving();
    tokio::spawn(async move {
        tokio::task::yield_now().await;
        links.extend(running.station.serving());
        sleep(Duration::from_millis(1)).await;
        for link in links.iter().filter(|it| party::at(it.there).is_some_and(|it| is_out(&it))) {
            trace::count("closings checked");
            let name = &party.name;
            let peer = link.there;
            assert!(link.closed.is_cancelled(), "promise 4: {name} keeps its link to {peer}");
        }
    });
}

/// What the design says of a story's records, worked out without the fold.
struct Reading<'a> {
    founding: &'a Founding,
    ledger: &'a Ledger,
    needs_two: bool,
}

impl<'a> Reading<'a> {
    fn of(founding: &'a Founding, ledger: &'a Ledger) -> Self {
        let is_raise = |it: &Record| matches!(it.act(), Act::SetThreshold(it) if it.threshold == 2);
        let needs_two =
            founding.records.iter().any(|it| is_raise(it) && ledger.get(&it.hash()).is_some());
        Self { founding, ledger, needs_two }
    }

    fn check(&self, team: &Team) {
        let held = FORGERIES.lock().iter().copied().find(|it| self.ledger.get(it).is_some());
        assert!(held.is_none(), "promise 5: the forged record {held:?} has been taken in");
        let terminated = self.terminated();
        for (cvm, policy) in
            team.cvms.keys().filter_map(|it| Some((it, team.policy_for(it, DAWN).ok()?)))
        {
            assert!(!terminated.contains(cvm), "promise 1: a terminated CVM has a policy");
            (0..RULES)
                .filter(|it| policy.decide(&acts::target(*it)).is_ok())
                .for_each(|it| self.check_allow(it));
        }
        for key in party::nodes().filter_map(|it| it.cvm.as_ref()?.opening.clone()) {
            for secret in team.secrets.iter().filter(|it| key.open(&team.id, it).is_ok()) {
                trace::count("secrets checked");
                let is_as_set = secret.setter == self.founding.people[DAVE].id
                    && secret.binding == acts::binding(0);
                assert!(is_as_set, "promise 3: a secret opens for another member or host");
            }
        }
        let joined = team.devices.iter().filter(|it| it.active).filter_map(|device| {
            let Act::Join(join) = self.ledger.get(&device.id)?.act() else { return None };
            Some(join.invite)
        });
        let mut used = BTreeSet::new();
        assert!(
            { joined }.all(|it| used.insert(it)),
            "promise 5: one ticket has let two devices in"
        );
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
            let stands = self.ledger.status(&block.hash()) == RecordStatus::Passed
                && !lifted.contains(&block.hash());
            assert!(
                !stands,
                "promise 6: rule {rule} allows, though block {:?} stands",
                block.hash()
            );
        }
    }

    fn records(&self) -> impl Iterator<Item = &'a Record> + use<'a> {
        self.ledger.records().map(|it| &**it)
    }

    fn is_honest_admin(&self, key: PublicKey) -> bool {
        [ALICE, BOB].iter().any(|it| self.founding.people[*it].key.public() == key)
    }

    /// The honest admins approve only what the other of them proposes.
    fn meets_the_charter(&self, record: &Record) -> bool {
        let seconds = |it: &Record| {
            matches!(it.act(), Act::Approve(approve) if approve.proposal == record.hash())
                && self.is_honest_admin(it.author())
                && it.author() != record.author()
        };
        if self.founding.records.iter().any(|it| it.hash() == record.hash()) {
            true
        } else if self.is_honest_admin(record.author()) {
            !self.needs_two || self.records().any(seconds)
        } else {
            record.author() == self.founding.people[MALLORY].key.public()
                && !self.needs_two
                && self.removals().all(|removal| self.past_of([removal]).contains(&record.hash()))
        }
    }

    /// Those of Mallory that have passed.
    fn removals(&self) -> impl Iterator<Item = &'a Record> {
        let mallory = self.founding.people[MALLORY].id;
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
