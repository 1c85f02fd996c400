//! A scenario about authority: invites expire, an admin is demoted and fights back, and the team is
//! recovered. Faults are injected between the steps, and the people's clocks are wrong by years.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use umbra_ledger::act::*;
use umbra_ledger::{CvmId, Hash, Member, MemberId, RawRecord, Record, SigningKey};
use umbra_mesh::Credential;
use umbra_store::ReplicaOwner;

use crate::actor::{self, Behaviour};
use crate::acts::{self, ALICE, BOB, DAVE, Genesis, MALLORY, Value, named};
use crate::computer::{Boot, START};
use crate::healing::{alices_team, apply_everywhere, check_everywhere, converge, until};
use crate::{device, faults, impostors, rng, scenario, trace, workload};

struct Scenario {
    genesis: Genesis,
    /// The recovery keys, by person.
    keys: [SigningKey; 4],
    /// The last record from before any threshold was set.
    early: Hash,
    /// Dave's CVM that nobody boots.
    spare: CvmId,
}

pub(crate) async fn run() {
    let scenario = Scenario::start();
    sleep(Duration::from_millis(1)).await;
    actor::all().filter(|it| it.cvm.is_none()).for_each(|it| _ = faults::set_clock_wrong(&it));
    converge().await;
    let guest = scenario.invites_expire().await;
    scenario.one_admin_terminates().await;
    let before = scenario.mallory_is_demoted(guest).await;
    scenario.mallory_fights_back(&before).await;
    scenario.the_team_is_recovered().await;
}

impl Scenario {
    fn start() -> Self {
        let mut genesis = Genesis::new(Attestation::Emulated);
        let keys = [(); 4].map(|()| SigningKey::generate());
        let mut early = genesis.team.record();
        for admin in [ALICE, BOB, MALLORY] {
            let key = keys[admin].public();
            let proof = consent(&keys[admin], &genesis.team, &genesis.people[admin].key.public());
            early = genesis.sign(admin, SetRecoveryKey { key, proof, is_for_safe: false });
        }
        let nodes = [
            genesis.launch("gateway0", ALICE, CvmRole::Gateway),
            genesis.launch("gateway1", ALICE, CvmRole::Gateway),
            genesis.launch("dev0", DAVE, CvmRole::Dev),
        ];
        let spare = genesis.launch("spare", DAVE, CvmRole::Dev).id;
        if rng::one_in(2) {
            genesis.sign(ALICE, SetThreshold { threshold: 2 });
        }
        scenario::start_devices(&genesis);
        nodes.iter().for_each(|cvm| scenario::boot(genesis.team, cvm, Behaviour::Stable));
        Self { genesis, keys, early, spare }
    }

    /// Returns the one member who joined in time.
    async fn invites_expire(&self) -> MemberId {
        let team = self.genesis.team;
        let ticket = SigningKey::generate();
        let expires = START + trace::elapsed().as_millis() as u64 + 60_000;
        let late =
            Invite { name: named("late"), role: Role::Admin, ticket: ticket.public(), expires };
        let expired = apply_everywhere(late.into()).await;
        let revoked = apply_everywhere(acts::invite("revoked", Role::Admin, &ticket)).await;
        let open = apply_everywhere(acts::invite("guest", Role::Developer, &ticket)).await;
        apply_everywhere(RevokeInvite { invite: revoked }.into()).await;
        sleep(Duration::from_secs(61)).await;

        for invite in [expired, revoked] {
            let key = SigningKey::generate();
            let join = self.sign(&key, &[invite], acts::join(&team, invite, &ticket, &key));
            self.dial_with(&key, join.clone()).await;
            self.submit(vec![join]).await;
            check_everywhere("an expired or revoked invite has let somebody in", |team| {
                team.devices.iter().all(|it| it.key != key.public() || !it.active)
            });
            trace::count("late joins refused");
        }
        let redeem = workload::redeem(team, open, ticket);
        timeout(Duration::from_secs(60), redeem).await.unwrap().unwrap();
        let team = converge().await;
        team.current_members().find(|it| it.name.as_str() == "guest").unwrap().id
    }

    async fn one_admin_terminates(&self) {
        let act = SetPower { cvm: self.spare, power: Power::Terminated };
        self.submit(vec![self.sign(self.key(MALLORY), &heads(), act)]).await;
        check_everywhere("one admin has deleted a colleague's disk", |team| {
            team.cvms[&self.spare].is_decommissioned()
                && !team.cvms[&self.spare].is_deletable(u64::MAX)
        });
        let act = SetPower { cvm: self.spare, power: Power::Running };
        self.submit(vec![self.sign(self.key(DAVE), &heads(), act)]).await;
        check_everywhere("an owner cannot bring a CVM back", |team| {
            team.cvms[&self.spare].should_run()
        });
    }

    /// Returns the heads from before the demotion.
    async fn mallory_is_demoted(&self, guest: MemberId) -> Vec<Hash> {
        let before = heads();
        let Genesis { profile, people, .. } = &self.genesis;
        apply_everywhere(SetRole { member: people[MALLORY].id, role: Role::Developer }.into())
            .await;
        let acts = [
            RemoveMember { member: guest }.into(),
            acts::edit(*profile, 0, Value::Removed),
            acts::edit(*profile, 1, Value::Allow),
        ];
        self.submit(acts.map(|act| self.sign(self.key(MALLORY), &before, act)).into()).await;
        check_everywhere("a demotion has brought a removed member back", |team| {
            team.members[&guest].role.is_none()
        });
        check_everywhere("a demotion has widened a policy", |team| {
            let policy = team.policy_for(&self.spare, START).unwrap();
            [0, 1].iter().all(|rule| policy.decide(&acts::target(*rule)).is_err())
        });
        before
    }

    async fn mallory_fights_back(&self, before: &[Hash]) {
        let removal = RemoveMember { member: self.genesis.people[ALICE].id };
        let mut records = vec![
            self.sign(self.key(MALLORY), before, removal),
            self.recovery(MALLORY, &[MALLORY], &[self.early]),
            self.recovery(MALLORY, &[MALLORY], &heads()),
        ];
        if alices_team().threshold > 1 {
            records.push(self.recovery(BOB, &[BOB], &[self.early]));
        }
        self.submit(records).await;
        self.check_admins("too few keys or a retired one have recovered the team");
        check_everywhere("a dispute is not reported", |team| team.dispute.is_some());
        trace::count("disputes reported");
    }

    /// Meanwhile a thief uses Bob's laptop.
    async fn the_team_is_recovered(&self) {
        let before = heads();
        let keys = &[ALICE, BOB][..alices_team().threshold];
        self.submit(vec![self.recovery(ALICE, keys, &before)]).await;
        let dave = self.genesis.people[DAVE].id;
        self.submit(vec![self.sign(self.key(BOB), &before, RemoveMember { member: dave })]).await;
        self.check_admins("enough keys have not recovered the team");
        check_everywhere("a recovery has left a dispute", |team| {
            team.dispute.is_none() && team.threshold == 1
        });
        check_everywhere("a recovery has left a thief's removal", |team| {
            team.members[&dave].role.is_some()
        });
        trace::count("teams recovered");
    }

    fn check_admins(&self, violation: &str) {
        check_everywhere(violation, |team| {
            let is_admin =
                |person: usize| Member::is_admin(&team.members[&self.genesis.people[person].id]);
            [ALICE, BOB, MALLORY].map(is_admin) == [true, true, false]
        });
    }

    fn key(&self, person: usize) -> &SigningKey {
        &self.genesis.people[person].key
    }

    /// Signs a record with a random, false date.
    fn sign(&self, key: &SigningKey, parents: &[Hash], act: impl Into<Act>) -> RawRecord {
        let time = rng::within(0..2 * START);
        let record =
            Record::sign(key, Some(self.genesis.team), parents.to_vec(), time, &act.into());
        record.unwrap().raw().clone()
    }

    /// A recovery by `person`, with the keys of `holders`. Only Alice's recovery keeps Bob as an
    /// admin.
    fn recovery(&self, person: usize, holders: &[usize], parents: &[Hash]) -> RawRecord {
        let Genesis { team, people, .. } = &self.genesis;
        let author = &self.keys[holders[0]];
        let mut recover = Recover {
            device: self.key(person).public(),
            proof: consent(self.key(person), team, &author.public()),
            device_name: named("laptop"),
            name: named("rescuer"),
            keep: (person == ALICE).then_some(people[BOB].id).into_iter().collect(),
            remove: [].into(),
            uphold: alices_team().dispute.iter().flat_map(|it| it.kept.clone()).collect(),
            cosignatures: Vec::new(),
        };
        holders[1..].iter().for_each(|holder| recover.cosign(team, &self.keys[*holder]));
        self.sign(author, parents, recover)
    }

    /// Dials a node as the device that `join` would create, and shows `join` in the handshake.
    async fn dial_with(&self, key: &SigningKey, join: RawRecord) {
        let boot = Boot::default();
        let _shutdown = boot.ended.clone().drop_guard();
        let replica = boot.replica(self.genesis.team, ReplicaOwner::Node).unwrap();
        let known = actor::at(ALICE).unwrap().running().unwrap().replica.beyond(&[]).unwrap();
        replica.ingest(known.iter().map(|it| it.raw().clone()).chain([join]).collect()).unwrap();
        let addr = impostors::random_addr();
        let endpoint = device::client(addr, key.public(), Credential::Device, &boot, replica);
        let outcome = endpoint.connect(rng::pick(actor::nodes()).unwrap().addr, None).await;
        trace::add("impostors refused", outcome.is_err_and(|it| it.is_refusal()).into());
    }

    /// Gives a node `records`, as any member could, and lets them spread under faults.
    async fn submit(&self, records: Vec<RawRecord>) {
        let running = || rng::pick(actor::nodes().filter_map(|it| it.running()));
        until("a node has the records", || {
            running().is_some_and(|it| it.replica.ingest(records.clone()).is_ok())
        })
        .await;
        for _ in 0..rng::within(0..4) {
            faults::transient_step();
            sleep(rng::milliseconds(0..2_000)).await;
        }
        faults::wait_until_over().await;
        converge().await;
    }
}

fn heads() -> Vec<Hash> {
    alices_team().heads.clone()
}
