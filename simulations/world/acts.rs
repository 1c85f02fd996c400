//! The team's founding, and the acts that its people sign.

use std::sync::Arc;

use umbra_ledger::act::*;
use umbra_ledger::{
    Hash, Measurements, MemberId, ProfileId, RawRecord, Record, SigningKey, TeamId,
};
use umbra_rules::{Item, Key, Rule, Target};

use crate::computer::DAWN;

/// In the profile's name, and in each host of its rules and so of the traffic log.
pub(crate) const PRIVATE: &str = "confidential";
pub(crate) const SECRET: &str = "the value of dave's token";
pub(crate) const IMAGE: &str = "umbra";
/// How many rules there are to edit, each about a host of its own.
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

/// A new team. Alice and Bob are honest admins, Mallory is a dishonest one, and Dave is a developer.
pub(crate) struct Founding {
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
    let mut about = Rule::for_host(named(host(rule)));
    about.id = named(rule);
    let edit = match value {
        Value::Allow => Edit::put(Item::Allow(about.into_allow().unwrap())),
        Value::Block => Edit::put(Item::Block(about.into_block().unwrap())),
        Value::Removed => Edit::Remove(Key::Rule(about.id)),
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
    Invite { name: named(name), role, ticket: ticket.public(), expires: 2 * DAWN }.into()
}

pub(crate) fn join(team: &TeamId, (invite, ticket): (Hash, &SigningKey), key: &SigningKey) -> Act {
    Join { invite, device: named("laptop"), proof: consent(ticket, team, &key.public()) }.into()
}

/// That Dave's token may go to the host of one rule.
pub(crate) fn binding(rule: usize) -> Binding {
    let hosts = [named(host(rule))].into();
    let headers = [named("authorization")].into();
    Binding {
        name: named("token"),
        profile: None,
        hosts,
        headers,
        ca: None,
        environment: [].into(),
        paths: [].into(),
    }
}

impl Founding {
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
        let first = Arc::new(Record::sign(&key, None, Vec::new(), DAWN, &found.into()).unwrap());
        let team = first.hash();
        let records = vec![first];
        let mut this = Self {
            team: TeamId::of(team),
            profile: ProfileId::of(team),
            people: vec![Person { id: MemberId::of(team), key }],
            records,
        };
        for (person, role) in [(BOB, Role::Admin), (DAVE, Role::Developer), (MALLORY, Role::Admin)]
        {
            let ticket = SigningKey::generate();
            let key = SigningKey::generate();
            let invite = this.sign(ALICE, invite(PEOPLE[person], role, &ticket));
            let id = this.sign_with(&key, None, join(&TeamId::of(team), (invite, &ticket), &key));
            this.people.push(Person { id: MemberId::of(id), key });
        }
        this.profile = ProfileId::of(
            this.sign(ALICE, CreateProfile { name: named(PRIVATE), edits: Vec::new() }),
        );
        this.sign(ALICE, SetAccess { profile: this.profile, member: None, allowed: true });
        this.sign(ALICE, edit(this.profile, 0, Value::Allow));
        this
    }

    pub(crate) fn sign(&mut self, person: usize, act: impl Into<Act>) -> Hash {
        self.sign_with(&self.people[person].key.clone(), None, act.into())
    }

    /// Signs on top of the last record, and of one `beside` it.
    pub(crate) fn sign_with(
        &mut self,
        key: &SigningKey,
        beside: Option<&RawRecord>,
        act: Act,
    ) -> Hash {
        let last = self.records.last().map(|it| it.hash());
        let parents = last.into_iter().chain(beside.map(RawRecord::hash)).collect();
        let record = Arc::new(Record::sign(key, Some(self.team), parents, DAWN, &act).unwrap());
        self.records.extend(beside.map(|it| Arc::new(Record::verify(it.clone()).unwrap())));
        self.records.push(record.clone());
        record.hash()
    }

    pub(crate) fn raw(&self) -> Vec<RawRecord> {
        self.records.iter().map(|record| record.raw().clone()).collect()
    }
}
