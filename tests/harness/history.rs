//! A made-up past for a team: ended runs and replaced edits, signed with its admin's key.

use std::sync::Arc;

use umbra_ledger::act::*;
use umbra_ledger::{CvmId, Evidence, Hash, Ledger, Record, SigningKey, Sweep, Team, cbor};
use umbra_rules::{Item, Rule};

use super::{Home, now};

pub(crate) struct History {
    key: SigningKey,
    ledger: Ledger,
    /// A real enrolment's evidence, which gives the made-up ones their size.
    evidence: Evidence,
    count: u64,
}

impl History {
    /// Continues the ledger of `home`, which has a gateway and the profile `work`.
    pub(crate) fn of(home: &Home) -> Self {
        let seed = umbra_store::files::seed(&home.path().join("device.key")).unwrap();
        let client = home.client();
        let mut ledger = Ledger::new(client.team().id);
        ledger.extend(client.replica().beyond(&[]).unwrap()).unwrap();
        let evidence = ledger.records().find_map(|record| match record.act() {
            Act::Enrol(enrol) => Some(Evidence::clone(&enrol.evidence)),
            _ => None,
        });
        Self { key: SigningKey::from_seed(&seed), evidence: evidence.unwrap(), ledger, count: 0 }
    }

    /// Adds runs and edits in one chain, as version 1 signed them.
    pub(crate) fn add_as_version_1(&mut self, runs: usize) {
        let mut parents = self.team().heads.clone();
        let mut records = Vec::new();
        for _ in 0..runs {
            records.extend(self.run(parents));
            let edit = self.edit();
            records.push(self.sign(&self.key, vec![records[records.len() - 1].hash()], edit));
            parents = vec![records[records.len() - 1].hash()];
        }
        self.ledger.extend(records).unwrap();
    }

    /// Adds runs, and an edit for every ten. Signs each checkpoint that falls due.
    #[allow(dead_code, reason = "only a benchmark needs so long a history")]
    pub(crate) fn add(&mut self, runs: usize) {
        for _ in 0..runs / 10 {
            let parents = self.team().parents.clone();
            let records = Vec::from_iter((0..10).flat_map(|_| self.run(parents.clone())));
            self.ledger.extend(records).unwrap();
            self.ledger.sweep(Sweep { now: now() + 1, linger: 0, device: None });
            let edit = self.edit();
            for act in
                [edit].into_iter().chain(self.team().checkpoints.is_due.then(Ledger::checkpoint))
            {
                let record = self.ledger.sign(&self.key, now(), &act).unwrap();
                self.ledger.extend([record]).unwrap();
            }
        }
    }

    pub(crate) fn import_into(self, home: &Home) {
        import(home, &self.ledger.stored_form());
    }

    fn team(&self) -> &Team {
        self.ledger.team().unwrap()
    }

    fn sign(&self, key: &SigningKey, parents: Vec<Hash>, act: impl Into<Act>) -> Arc<Record> {
        Arc::new(Record::sign(key, Some(self.team().id), parents, now(), &act.into()).unwrap())
    }

    /// Points the rule `busy` at another host.
    fn edit(&mut self) -> Act {
        self.count += 1;
        let mut rule = Rule::for_host(format!("h{}.test", self.count).parse().unwrap());
        rule.id = "busy".parse().unwrap();
        let profile = self.team().profiles.values().find(|it| it.name.as_str() == "work");
        let edits = vec![Edit::put(Item::Allow(rule.into_allow().unwrap()))];
        EditProfile { profile: profile.unwrap().id, edits }.into()
    }

    fn run(&mut self, parents: Vec<Hash>) -> [Arc<Record>; 4] {
        self.count += 1;
        let node = SigningKey::generate();
        let launch = Launch {
            name: format!("run-{}", self.count).parse().unwrap(),
            role: CvmRole::Dev,
            image: self.team().gateways().next().unwrap().image.clone(),
            provider: "manual".parse().unwrap(),
            size: Size::default(),
            profiles: Default::default(),
            ticket: node.public(),
            expires: Some(now() + 1),
            placement: None,
            disk_keys: Vec::new(),
        };
        let launch = self.sign(&self.key, parents, launch);
        let cvm = CvmId::of(launch.hash());
        let proof = consent(&node, &self.team().id, &node.public());
        let enrol = Enrol { cvm, sealing: None, evidence: self.evidence.clone().into(), proof };
        let enrolment = self.sign(&node, vec![launch.hash()], enrol);
        let addresses = vec!["/ip4/127.0.0.1/tcp/1".into()];
        let announcement = self.sign(&node, vec![enrolment.hash()], Announce { cvm, addresses });
        let end = SetPower { cvm, power: Power::Terminated };
        let termination = self.sign(&self.key, vec![announcement.hash()], end);
        [launch, enrolment, announcement, termination]
    }
}

pub(crate) fn import(home: &Home, records: &[Arc<Record>]) {
    let raw = Vec::from_iter(records.iter().map(|record| record.raw()));
    home.write("records", [b"umbra-records-1\n", &cbor::encode(&raw)[..]].concat());
    home.ok("--offline sync --import records");
}
