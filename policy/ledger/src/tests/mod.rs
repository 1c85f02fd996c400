//! Tests of the ledger as a whole.

mod cases;
mod checkpoints;
mod disks;
mod example;
mod formats;
mod invites;
mod leases;
mod limits;
mod logins;
mod model;
mod narrowing;
mod properties;
mod recovery;
mod replicas;
mod secrets;
mod terminations;

use std::collections::BTreeSet;
use std::sync::Arc;

use rand::RngExt;
use rand::rngs::StdRng;
use umbra_rules::{Item, Key, Policy, Rule, Target};

use crate::act::*;
use crate::*;

/// People 0 to 3 are admins, and person 4 is a developer. Each has two devices.
const ADMINS: usize = 4;
const DEVELOPER: usize = 4;
const PEOPLE: usize = 5;
/// The profile's rule `n` is about the host `n.test`.
const RULES: usize = 3;

/// A team, and every record that anyone has signed in it.
#[derive(Clone)]
struct History {
    records: Vec<Arc<Record>>,
    /// For each person, the records that added their two devices. The first gives their member id.
    devices: Vec<[Hash; 2]>,
    profile: ProfileId,
    /// How many records it took to add everyone, before any threshold was set.
    founding: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Value {
    Allow,
    Block,
    Removed,
}

fn key(person: usize, device: usize) -> SigningKey {
    SigningKey::from_seed(&[(2 * person + device) as u8; 32])
}

fn named<T: std::str::FromStr<Err: std::fmt::Debug>>(text: impl ToString) -> T {
    text.to_string().parse().unwrap()
}

impl History {
    /// A team that has only its first record, signed by `key(0, 0)`.
    fn founded_by(founder: &str) -> Self {
        let create = CreateTeam {
            name: named("team"),
            attestation: Attestation::Emulated,
            founder: named(founder),
            device: named("d"),
            recovery: key(9, 9).public(),
            images: Default::default(),
        };
        let first =
            Arc::new(Record::sign(&key(0, 0), None, Vec::new(), 0, &create.into()).unwrap());
        Self { records: vec![first], devices: Vec::new(), profile: ProfileId([0; 32]), founding: 0 }
    }

    /// A team with all the people and one empty profile.
    fn new(threshold: usize) -> Self {
        let mut history = Self::founded_by("p0");
        for person in 0..PEOPLE {
            let role = if person < ADMINS { Role::Admin } else { Role::Developer };
            let first = match person {
                0 => history.records[0].hash(),
                _ => history.admit(
                    &key(0, 0),
                    member_invite(format!("p{person}"), role),
                    &key(person, 0),
                ),
            };
            let second = history.admit(&key(person, 0), device_invite(), &key(person, 1));
            history.devices.push([first, second]);
        }
        let create = CreateProfile { name: named("work"), edits: Vec::new() };
        history.profile = ProfileId::of(history.sign(&key(0, 0), create));
        history.founding = history.records.len();
        if threshold > 1 {
            history.sign(&key(0, 0), SetThreshold { threshold: threshold as u16 });
        }
        history
    }

    fn id(&self) -> TeamId {
        TeamId::of(self.records[0].hash())
    }

    fn admit(&mut self, by: &SigningKey, invite: impl Into<Act>, newcomer: &SigningKey) -> Hash {
        let invite = self.sign(by, invite);
        self.sign(newcomer, self.join(invite, newcomer))
    }

    fn join(&self, invite: Hash, newcomer: &SigningKey) -> Join {
        let proof = consent(&ticket(), &self.id(), &newcomer.public());
        Join { invite, device: named("d"), proof }
    }

    fn heads(&self) -> Vec<Hash> {
        let parents = BTreeSet::from_iter(self.records.iter().flat_map(|record| record.parents()));
        self.records.iter().map(|it| it.hash()).filter(|hash| !parents.contains(hash)).collect()
    }

    /// Signs on top of every record, as an honest author who has just synced does.
    fn sign(&mut self, by: &SigningKey, act: impl Into<Act>) -> Hash {
        self.sign_at(self.heads(), by, act)
    }

    fn sign_at(&mut self, parents: Vec<Hash>, by: &SigningKey, act: impl Into<Act>) -> Hash {
        let time = self.records.len() as Time;
        self.records
            .push(Arc::new(Record::sign(by, Some(self.id()), parents, time, &act.into()).unwrap()));
        self.records[time as usize].hash()
    }

    /// Parents as an honest, an offline or a backdating author might choose them.
    fn any_parents(&self, rng: &mut StdRng) -> Vec<Hash> {
        match rng.random_range(0..5) {
            0 => self.heads(),
            // Back to when one admin was enough.
            4 => vec![self.profile.record()],
            count => (0..count).map(|_| self.any_record(rng)).collect(),
        }
    }

    fn any_record(&self, rng: &mut StdRng) -> Hash {
        let recent = if rng.random_bool(0.6) { self.records.len().saturating_sub(4) } else { 0 };
        self.records[rng.random_range(recent.max(self.founding - 1)..self.records.len())].hash()
    }

    fn edit(&self, rule: usize, value: Value) -> EditProfile {
        let mut about = Rule::for_host(named(format!("{rule}.test")));
        about.id = named(rule);
        let edit = match value {
            Value::Allow => Edit::put(Item::Allow(about.into_allow().unwrap())),
            Value::Block => Edit::put(Item::Block(about.into_block().unwrap())),
            Value::Removed => Edit::Remove(Key::Rule(about.id)),
        };
        EditProfile { profile: self.profile, edits: vec![edit] }
    }

    fn member(&self, person: usize) -> MemberId {
        MemberId::of(self.devices[person][0])
    }

    fn removal(&self, person: usize) -> RemoveMember {
        RemoveMember { member: self.member(person) }
    }

    fn set_role(&self, person: usize, role: Role) -> SetRole {
        SetRole { member: self.member(person), role }
    }

    fn role(&self, person: usize) -> Option<Role> {
        self.team().members[&self.member(person)].role
    }

    /// Signs as the first of `admins`, and has the others approve.
    fn pass(&mut self, admins: &[usize], act: impl Into<Act>) -> Hash {
        let proposal = self.sign(&key(admins[0], 0), act);
        admins[1..].iter().for_each(|it| _ = self.sign(&key(*it, 0), Approve { proposal }));
        proposal
    }

    fn key_act(&self, person: usize, key: &SigningKey, is_for_safe: bool) -> SetRecoveryKey {
        let proof = consent(key, &self.id(), &self::key(person, 0).public());
        SetRecoveryKey { key: key.public(), proof, is_for_safe }
    }

    /// Launches a CVM, and enrols `node` for it.
    fn boot(&mut self, person: usize, launch: Launch, node: &SigningKey) -> CvmId {
        let cvm = CvmId::of(self.sign(&key(person, 0), launch));
        let proof = consent(&ticket(), &self.id(), &node.public());
        let sealing = Some(OpeningKey::from_seed(&node.seed()).public());
        self.sign(node, Enrol { cvm, sealing, evidence: Default::default(), proof });
        cvm
    }

    /// A replica that got the records in the order of their signing.
    fn ledger(&self) -> Ledger {
        let mut ledger = Ledger::new(self.id());
        ledger.extend(self.records.clone()).unwrap();
        ledger
    }

    fn team(&self) -> Arc<Team> {
        self.ledger().team().unwrap().clone()
    }

    fn team_in_any_order(&self, rng: &mut StdRng) -> Arc<Team> {
        self.in_any_order(rng).team().unwrap().clone()
    }

    /// A replica that received the records in a random order and in random batches.
    fn in_any_order(&self, rng: &mut StdRng) -> Ledger {
        let mut ledger = Ledger::new(self.id());
        let mut waiting = self.records.clone();
        let mut sent = BTreeSet::new();
        let mut batch = Vec::new();
        while !waiting.is_empty() {
            let next = rng.random_range(0..waiting.len());
            if waiting[next].parents().iter().all(|parent| sent.contains(parent)) {
                sent.insert(waiting[next].hash());
                batch.push(waiting.swap_remove(next));
                if waiting.is_empty() || (sent.len() > self.founding && rng.random_bool(0.7)) {
                    ledger.extend(batch.drain(..)).unwrap();
                }
            }
        }
        ledger
    }
}

/// A recovery that makes `device` the only admin device.
fn recovery(team: &TeamId, device: &SigningKey, recovery_key: &SigningKey) -> Recover {
    Recover {
        device: device.public(),
        proof: consent(device, team, &recovery_key.public()),
        device_name: named("laptop"),
        name: named("name"),
        keep: [].into(),
        remove: [].into(),
        uphold: [].into(),
        cosignatures: Vec::new(),
    }
}

fn local(role: CvmRole) -> Launch {
    Launch {
        name: named(role),
        role,
        image: named("umbra"),
        provider: named("local"),
        size: Size::default(),
        profiles: BTreeSet::new(),
        ticket: ticket().public(),
        expires: None,
        placement: None,
        disk_keys: Vec::new(),
    }
}

fn member_invite(name: impl ToString, role: Role) -> Invite {
    Invite { name: named(name), role, ticket: ticket().public(), expires: 0 }
}

fn device_invite() -> InviteDevice {
    InviteDevice { ticket: ticket().public(), expires: 0 }
}

fn ticket() -> SigningKey {
    key(8, 8)
}

/// What the team's policy does with a request for each rule's host.
fn verdicts(team: &Team) -> [Value; RULES] {
    let policy = Policy::compose(&team.layers(|_| Some(true)));
    std::array::from_fn(|rule| {
        let target =
            Target::from_url(named("GET"), &format!("https://{rule}.test/")).unwrap().0.unwrap();
        match policy.decide(&target) {
            Ok(_) => Value::Allow,
            Err(refusal) if refusal.rule.is_some() => Value::Block,
            Err(_) => Value::Removed,
        }
    })
}
