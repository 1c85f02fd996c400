//! A story about who is in charge: invites expire, an admin is demoted and fights back, and the team
//! is recovered. Faults come between the steps, and the people's clocks are wrong by years.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use umbra_ledger::act::*;
use umbra_ledger::{CvmId, Hash, Member, MemberId, RawRecord, Record, SigningKey, Team, TeamId};
use umbra_mesh::Credential;
use umbra_store::{Replica, ReplicaOwner};

use crate::acts::{self, ALICE, BOB, DAVE, Founding, MALLORY, Value, named};
use crate::computer::{Boot, DAWN};
use crate::healing::{agree, enact, members, until};
use crate::party::{self, Character};
use crate::{chance, device, faults, impostors, story, trace, work};

struct Story {
    founding: Founding,
    /// The recovery keys, by person.
    keys: [SigningKey; 4],
    /// The last record from before any threshold was set.
    early: Hash,
    /// Dave's CVM that nobody boots.
    spare: CvmId,
}

pub(crate) async fn tell() {
    let story = Story::start();
    sleep(Duration::from_millis(1)).await;
    party::all().filter(|it| it.cvm.is_none()).for_each(|it| _ = faults::set_clock_wrong(&it));
    agree().await;
    let guest = story.invites_expire().await;
    story.one_admin_terminates().await;
    let before = story.mallory_is_demoted(guest).await;
    story.mallory_fights_back(&before).await;
    story.the_team_is_recovered().await;
}

impl Story {
    fn start() -> Self {
        let mut founding = Founding::new(Attestation::Emulated);
        let keys = [(); 4].map(|()| SigningKey::generate());
        let mut early = founding.team;
        for admin in [ALICE, BOB, MALLORY] {
            let key = keys[admin].public();
            let proof = consent(&keys[admin], &founding.team, &founding.people[admin].key.public());
            early =
                TeamId::of(founding.sign(admin, SetRecoveryKey { key, proof, is_for_safe: false }));
        }
        let mut launch = |name, owner, role| {
            let ticket = SigningKey::generate();
            let cvm = founding.sign(owner, acts::launch(name, role, founding.profile, &ticket));
            (name, (cvm, role), ticket)
        };
        let nodes = [
            launch("gateway0", ALICE, CvmRole::Gateway),
            launch("gateway1", ALICE, CvmRole::Gateway),
            launch("dev0", DAVE, CvmRole::Dev),
        ];
        let (_, (spare, _), _) = launch("spare", DAVE, CvmRole::Dev);
        if chance::one_in(2) {
            founding.sign(ALICE, SetThreshold { threshold: 2 });
        }
        story::seat_people(&founding);
        for (name, cvm, ticket) in nodes {
            story::boot(
                founding.team,
                (name, Character::Steady),
                (umbra_ledger::CvmId::of(cvm.0), cvm.1),
                &ticket,
            );
        }
        Self { founding, keys, early: early.record(), spare: CvmId::of(spare) }
    }

    /// Gives the member who has joined in time.
    async fn invites_expire(&self) -> Hash {
        let team = self.founding.team;
        let ticket = SigningKey::generate();
        let expires = DAWN + trace::elapsed().as_millis() as u64 + 60_000;
        let late =
            Invite { name: named("late"), role: Role::Admin, ticket: ticket.public(), expires };
        let expired = enact(late.into()).await;
        let revoked = enact(acts::invite("revoked", Role::Admin, &ticket)).await;
        let open = enact(acts::invite("guest", Role::Developer, &ticket)).await;
        enact(RevokeInvite { invite: revoked }.into()).await;
        sleep(Duration::from_secs(61)).await;

        for invite in [expired, revoked] {
            let key = SigningKey::generate();
            let join = self.sign(&key, &[invite], acts::join(&team, (invite, &ticket), &key));
            self.present(&key, join.clone()).await;
            self.slip_in(vec![join]).await;
            check("an invite that is over has let somebody in", |team| {
                team.devices.iter().all(|it| it.key != key.public() || !it.active)
            });
            trace::count("late joins refused");
        }
        let redeem = work::redeem(team, open, ticket);
        timeout(Duration::from_secs(60), redeem).await.unwrap().unwrap();
        let team = agree().await;
        team.current_members().find(|it| it.name.as_str() == "guest").unwrap().id.record()
    }

    async fn one_admin_terminates(&self) {
        let act = SetPower { cvm: self.spare, power: Power::Terminated };
        self.slip_in(vec![self.sign(self.key(MALLORY), &heads(), act)]).await;
        check("one admin has deleted a colleague's disk", |team| {
            team.cvms[&self.spare].is_decommissioned()
                && !team.cvms[&self.spare].is_deletable(u64::MAX)
        });
        let act = SetPower { cvm: self.spare, power: Power::Running };
        self.slip_in(vec![self.sign(self.key(DAVE), &heads(), act)]).await;
        check("an owner cannot bring a CVM back", |team| team.cvms[&self.spare].should_run());
    }

    /// Gives the heads from before that.
    async fn mallory_is_demoted(&self, guest: Hash) -> Vec<Hash> {
        let before = heads();
        let Founding { profile, people, .. } = &self.founding;
        enact(SetRole { member: people[MALLORY].id, role: Role::Developer }.into()).await;
        let acts = [
            RemoveMember { member: MemberId::of(guest) }.into(),
            acts::edit(*profile, 0, Value::Removed),
            acts::edit(*profile, 1, Value::Allow),
        ];
        self.slip_in(acts.map(|act| self.sign(self.key(MALLORY), &before, act)).into()).await;
        check("a demotion has brought a removed member back", |team| {
            team.members[&MemberId::of(guest)].role.is_none()
        });
        check("a demotion has widened a policy", |team| {
            let policy = team.policy_for(&self.spare, DAWN).unwrap();
            [0, 1].iter().all(|rule| policy.decide(&acts::target(*rule)).is_err())
        });
        before
    }

    async fn mallory_fights_back(&self, before: &[Hash]) {
        let removal = RemoveMember { member: self.founding.people[ALICE].id };
        let mut records = vec![
            self.sign(self.key(MALLORY), before, removal),
            self.recovery(MALLORY, &[MALLORY], &[self.early]),
            self.recovery(MALLORY, &[MALLORY], &heads()),
        ];
        if alices_team().threshold > 1 {
            records.push(self.recovery(BOB, &[BOB], &[self.early]));
        }
        self.slip_in(records).await;
        self.check_admins("too few keys or a retired one have recovered the team");
        check("a dispute is not reported", |team| team.dispute.is_some());
        trace::count("disputes reported");
    }

    /// Meanwhile a thief uses Bob's laptop.
    async fn the_team_is_recovered(&self) {
        let before = heads();
        let keys = &[ALICE, BOB][..alices_team().threshold];
        self.slip_in(vec![self.recovery(ALICE, keys, &before)]).await;
        let dave = self.founding.people[DAVE].id;
        self.slip_in(vec![self.sign(self.key(BOB), &before, RemoveMember { member: dave })]).await;
        self.check_admins("enough keys have not recovered the team");
        check("a recovery has left a dispute", |team| {
            team.dispute.is_none() && team.threshold == 1
        });
        check("a recovery has left a thief's removal", |team| team.members[&dave].role.is_some());
        trace::count("teams recovered");
    }

    fn check_admins(&self, broken: &str) {
        check(broken, |team| {
            let is_admin =
                |person: usize| Member::is_admin(&team.members[&self.founding.people[person].id]);
            [ALICE, BOB, MALLORY].map(is_admin) == [true, true, false]
        });
    }

    fn key(&self, person: usize) -> &SigningKey {
        &self.founding.people[person].key
    }

    /// Its date is a lie.
    fn sign(&self, key: &SigningKey, parents: &[Hash], act: impl Into<Act>) -> RawRecord {
        let time = chance::within(0..2 * DAWN);
        let record =
            Record::sign(key, Some(self.founding.team), parents.to_vec(), time, &act.into());
        record.unwrap().raw().clone()
    }

    /// A recovery by `person`, with the keys of `holders`. Only Alice's keeps Bob an admin.
    fn recovery(&self, person: usize, holders: &[usize], parents: &[Hash]) -> RawRecord {
        let Founding { team, people, .. } = &self.founding;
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

    /// Dials a node as the device that `join` would make, with that in its outline.
    async fn present(&self, key: &SigningKey, join: RawRecord) {
        let boot = Boot::default();
        let _leaves = boot.over.clone().drop_guard();
        let replica =
            Replica::open_on(Arc::new(boot.clone()), self.founding.team, ReplicaOwner::Node)
                .unwrap();
        let known = party::at(ALICE).unwrap().running().unwrap().replica.beyond(&[]).unwrap();
        replica.ingest(known.iter().map(|it| it.raw().clone()).chain([join]).collect()).unwrap();
        let own = (impostors::any_place(), key.public());
        let station = device::client(own, Credential::Device, (&boot, replica.into()));
        let outcome = station.connect(chance::pick(party::nodes()).unwrap().place, None).await;
        trace::add("impostors refused", outcome.is_err_and(|it| it.is_refusal()).into());
    }

    /// Gives a node `records`, as any member could, and lets them spread under faults.
    async fn slip_in(&self, records: Vec<RawRecord>) {
        let running = || chance::pick(party::nodes().filter_map(|it| it.running()));
        until("a node has the records", || {
            running().is_some_and(|it| it.replica.ingest(records.clone()).is_ok())
        })
        .await;
        for _ in 0..chance::within(0..4) {
            faults::passing_step();
            sleep(chance::milliseconds(0..2_000)).await;
        }
        faults::cease().await;
        agree().await;
    }
}

fn alices_team() -> Arc<Team> {
    party::at(ALICE).unwrap().team().unwrap()
}

fn heads() -> Vec<Hash> {
    alices_team().heads.clone()
}

#[track_caller]
fn check(broken: &str, holds: impl Fn(&Team) -> bool) {
    for party in members(&alices_team()) {
        assert!(
            party.team().is_some_and(|it| holds(&it)),
            "promise 5: at {}, {broken}",
            party.name
        );
    }
}
