//! The team's first records, and builders for the acts that its people sign.

use std::sync::Arc;

use umbra_ledger::act::*;
use umbra_ledger::{
    CvmId, Hash, Measurements, MemberId, ProfileId, RawRecord, Record, SigningKey, TeamId,
};
use umbra_rules::{Item, Key, Rule, Target};

use crate::computer::START;

/// A marker for private data. It is in the profile's name and in every rule's host, and so in the
/// traffic log too.
pub(crate) const PRIVATE: &str = "confidential";
pub(crate) const SECRET: &str = "the value of dave's token";
pub(crate) const IMAGE: &str = "umbra";
/// How many rules can be edited. Each has its own host.
pub(crate) const RULES: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Value {
    Allow,
    Block,
    Removed,
}

pub(crate) struct Person {
    pub(crate) id: MemberId,
    pub(crate) key: SigningKey,
}

/// A CVM that has been launched, with its boot ticket.
#[derive(Clone)]
pub(crate) struct Launched {
    pub(crate) name: String,
    pub(crate) id: CvmId,
    pub(crate) role: CvmRole,
    pub(crate) ticket: SigningKey,
}

/// A new team. Alice and Bob are honest admins, Mallory is a dishonest one, Dave is a developer.
pub(crate) struct Genesis {
    pub(crate) team: TeamId,
    pub(crate) profile: ProfileId,
    pub(crate) people: Vec<Person>,
    pub(crate) records: Vec<Arc<Record>>,
}

pub(crate) const PEOPLE: [&str; 4] = ["alice", "bob", "dave", "mallory"];
pub(crate) const ALICE: usize = 0;
pub(crate) const BOB: usize = 1;
pub(crate) const DAVE: usize = 2;
pub(crate) const MALLORY: usize = 3;

pub(crate) fn named<T: std::str::FromStr<Err: std::fmt::Debug>>(text: impl ToString) -> T {
    text.to_string().parse().unwrap()
}

pub(crate) fn host(rule: usize) -> String {
    format!("{rule}.{PRIVATE}.test")
}

pub(crate) fn target(rule: usize) -> Target {
    Target::from_url(named("GET"), &format!("https://{}/", host(rule))).unwrap().0.unwrap()
}

pub(crate) fn edit(profile: ProfileId, rule: usize, value: Value) -> Act {
    let mut rule_for_host = Rule::for_host(named(host(rule)));
    rule_for_host.id = named(rule);
    let edit = match value {
        Value::Allow => Edit::put(Item::Allow(rule_for_host.into_allow().unwrap())),
        Value::Block => Edit::put(Item::Block(rule_for_host.into_block().unwrap())),
        Value::Removed => Edit::Remove(Key::Rule(rule_for_host.id)),
    };
    EditProfile { profile, edits: vec![edit] }.into()
}

/// The reverse of [`edit`].
pub(crate) fn edit_in(act: &Act) -> Option<(usize, Value)> {
    let Act::EditProfile(EditProfile { edits, .. }) = act else { return None };
    let rule = (0..RULES).find(|rule| edits[0].key() == Key::Rule(named(rule)))?;
    Some(match edits[0].item() {
        Some(Item::Allow(_)) => (rule, Value::Allow),
        Some(_) => (rule, Value::Block),
        None => (rule, Value::Removed),
    })
}

pub(crate) fn launch(name: &str, role: CvmRole, profile: ProfileId, ticket: &SigningKey) -> Act {
    Act::from(Launch {
        name: named(name),
        role,
        image: named(IMAGE),
        provider: named("manual"),
        size: Size::default(),
        profiles: (role == CvmRole::Dev).then_some(profile).into_iter().collect(),
        ticket: ticket.public(),
        expires: None,
        placement: None,
        disk_keys: Vec::new(),
    })
}

pub(crate) fn invite(name: &str, role: Role, ticket: &SigningKey) -> Act {
    Invite { name: named(name), role, ticket: ticket.public(), expires: 2 * START }.into()
}

pub(crate) fn join(team: &TeamId, invite: Hash, ticket: &SigningKey, key: &SigningKey) -> Act {
    Join { invite, device: named("laptop"), proof: consent(ticket, team, &key.public()) }.into()
}

/// Binds Dave's token to the host of one rule.
pub(crate) fn binding(rule: usize) -> Binding {
    let hosts = [named(host(rule))].into();
    let headers = [named("authorization")].into();
    Binding {
        github: None,
        tokens: None,
        name: named("token"),
        profile: None,
        hosts,
        headers,
        ca: None,
        environment: [].into(),
        paths: [].into(),
    }
}

impl Genesis {
    pub(crate) fn new(attestation: Attestation) -> Self {
        let key = SigningKey::generate();
        let found = CreateTeam {
            name: named("acme"),
            attestation,
            founder: named(PEOPLE[ALICE]),
            device: named("laptop"),
            recovery: SigningKey::generate().public(),
            images: [(named(IMAGE), Measurements::Emulated)].into(),
        };
        let first = Arc::new(Record::sign(&key, None, Vec::new(), START, &found.into()).unwrap());
        let id = first.hash();
        let mut this = Self {
            team: TeamId::of(id),
            // Replaced below, once the profile exists.
            profile: ProfileId::of(id),
            people: vec![Person { id: MemberId::of(id), key }],
            records: vec![first],
        };
        for (person, role) in [(BOB, Role::Admin), (DAVE, Role::Developer), (MALLORY, Role::Admin)]
        {
            let ticket = SigningKey::generate();
            let key = SigningKey::generate();
            let invite = this.sign(ALICE, invite(PEOPLE[person], role, &ticket));
            let id = this.sign_with(&key, None, join(&this.team, invite, &ticket, &key));
            this.people.push(Person { id: MemberId::of(id), key });
        }
        let profile = this.sign(ALICE, CreateProfile { name: named(PRIVATE), edits: Vec::new() });
        this.profile = ProfileId::of(profile);
        this.sign(ALICE, SetAccess { profile: this.profile, member: None, allowed: true });
        this.sign(ALICE, edit(this.profile, 0, Value::Allow));
        this
    }

    pub(crate) fn launch(&mut self, name: &str, owner: usize, role: CvmRole) -> Launched {
        let ticket = SigningKey::generate();
        let id = CvmId::of(self.sign(owner, launch(name, role, self.profile, &ticket)));
        Launched { name: name.into(), id, role, ticket }
    }

    pub(crate) fn sign(&mut self, person: usize, act: impl Into<Act>) -> Hash {
        self.sign_with(&self.people[person].key.clone(), None, act.into())
    }

    /// Signs a record whose parents are the last record and, if given, `beside`.
    pub(crate) fn sign_with(
        &mut self,
        key: &SigningKey,
        beside: Option<&RawRecord>,
        act: Act,
    ) -> Hash {
        let last = self.records.last().map(|it| it.hash());
        let parents = last.into_iter().chain(beside.map(RawRecord::hash)).collect();
        let record = Arc::new(Record::sign(key, Some(self.team), parents, START, &act).unwrap());
        self.records.extend(beside.map(|it| Arc::new(Record::verify(it.clone()).unwrap())));
        self.records.push(record.clone());
        record.hash()
    }

    pub(crate) fn raw(&self) -> Vec<RawRecord> {
        self.records.iter().map(|record| record.raw().clone()).collect()
    }
}
