//! The workload: what honest people and sandboxes do.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use umbra_ledger::act::*;
use umbra_ledger::{CvmId, Hash, Record, SigningKey, Team, TeamId};
use umbra_mesh::wire;
use umbra_mesh::{Credential, MeshError};
use umbra_rules::SecretValue;
use umbra_store::ReplicaOwner;

use crate::actor::{self, Actor, Behaviour};
use crate::acts::{
    self, ALICE, BOB, DAVE, Genesis, Launched, MALLORY, RULES, SECRET, Value, named,
};
use crate::computer::{Boot, START};
use crate::{device, retention, rng, scenario, trace};

/// The first address of guests.
const GUESTS: usize = 1000;
const MAX_NODES: usize = 7;

pub(crate) fn step(genesis: &Genesis) {
    let admin = actor::at(rng::pick([ALICE, BOB]).unwrap()).unwrap();
    let dave = actor::at(DAVE).unwrap();
    let mut signer = &admin;
    match rng::below(22) {
        0..5 => {
            let value = [Value::Allow, Value::Allow, Value::Block, Value::Removed][rng::below(4)];
            admin.sign(|_| Some(acts::edit(genesis.profile, rng::below(RULES), value)));
        }
        5..8 => approve_all(genesis, &admin),
        8..14 => {
            let dev = rng::pick(actor::nodes().filter(|it| it.role() == Some(CvmRole::Dev)));
            let dev = dev.unwrap();
            let rules = 0..=rng::below(RULES);
            return rules.for_each(|rule| _ = tokio::spawn(send_request(dev.clone(), rule)));
        }
        14 => {
            signer = &dave;
            dave.sign(|team| set_secret(genesis, team));
        }
        15 => launch(genesis, &admin),
        16 => {
            let transient =
                rng::pick(actor::nodes().filter(|it| it.behaviour == Behaviour::Transient));
            admin.sign(|_| {
                Some(SetPower { cvm: transient?.cvm.as_ref()?.id, power: Power::Terminated }.into())
            });
        }
        17 => _ = admin.sign(|_| Some(RemoveMember { member: genesis.people[MALLORY].id }.into())),
        20 | 21 if scenario::options().changes_retention => retention::change(&admin),
        18 => invite(genesis, &admin),
        _ => {
            let name = named(format!("p{}", rng::below(2)));
            admin.sign(|_| Some(CreateProfile { name, edits: Vec::new() }.into()));
        }
    }
    // Sometimes the person is offline, or syncs with a different node.
    if !rng::one_in(4) {
        signer.sync_with(rng::pick(actor::nodes()).map(|it| it.addr).filter(|_| rng::one_in(5)));
    }
}

/// Approves what the other honest admin has proposed.
fn approve_all(genesis: &Genesis, admin: &Actor) {
    let other = genesis.people[ALICE + BOB - admin.addr].id;
    for proposal in admin.team().iter().flat_map(|it| &it.proposals).filter(|it| it.author == other)
    {
        admin.sign(|_| Some(Approve { proposal: proposal.id }.into()));
    }
}

/// Sends a sandbox's request for the host of a rule. Returns whether a gateway allowed it.
pub(crate) async fn send_request(dev: Arc<Actor>, rule: usize) -> Option<bool> {
    let links = dev.running()?.links.borrow().clone();
    let gateway = rng::pick(links.into_iter().filter(|it| it.peer().is_gateway()))?;
    let mut stream = gateway.open_egress(None).await.ok()?;
    trace::count("requests made");
    let path = format!("/{}", trace::counted("requests made"));
    wire::respond(&mut stream, Ok((rule, path))).await.ok()?;
    timeout(Duration::from_secs(30), wire::read_response(&mut stream)).await.ok()?.ok()
}

fn set_secret(genesis: &Genesis, team: &Team) -> Option<Act> {
    let binding = acts::binding(0);
    let value = SecretValue::new(SECRET.into()).unwrap();
    let nodes = team.gateways().filter_map(|it| it.node());
    let seals =
        nodes.map(|it| it.seal(&team.id, &genesis.people[DAVE].id, &binding, &value).unwrap());
    Some(SetSecret { seals: seals.collect(), binding, images: [].into() }.into())
}

fn launch(genesis: &Genesis, admin: &Actor) {
    let ticket = SigningKey::generate();
    let count = actor::nodes().count();
    let name = format!("new{count}");
    let role = rng::pick([CvmRole::Dev, CvmRole::Gateway]).unwrap();
    let act = (count < MAX_NODES).then(|| acts::launch(&name, role, genesis.profile, &ticket));
    if let Some(id) = admin.sign(|_| act) {
        trace::count("nodes launched");
        let cvm = Launched { name, id: CvmId::of(id), role, ticket };
        scenario::boot(genesis.team, &cvm, Behaviour::Transient);
    }
}

/// Creates an invite, which two different guests then try to redeem.
fn invite(genesis: &Genesis, admin: &Actor) {
    let ticket = SigningKey::generate();
    let name = format!("guest{}", rng::below(2));
    if let Some(invite) = admin.sign(|_| Some(acts::invite(&name, Role::Developer, &ticket))) {
        for _ in 0..2 {
            let redeem = redeem(genesis.team, invite, ticket.clone());
            tokio::spawn(timeout(Duration::from_secs(15), redeem));
        }
    }
}

pub(crate) async fn redeem(
    team: TeamId,
    invite: Hash,
    ticket: SigningKey,
) -> Result<(), MeshError> {
    sleep(rng::milliseconds(2_000..5_000)).await;
    let boot = Boot::default();
    let key = SigningKey::generate();
    let _shutdown = boot.ended.clone().drop_guard();
    let replica = boot.replica(team, ReplicaOwner::Device)?;
    let guest = Credential::Joiner(Some(invite), Box::new(ticket.clone()));
    let endpoint = device::client(GUESTS + rng::below(100), key.public(), guest, &boot, replica);
    let (link, shown) = endpoint.connect(rng::pick(actor::nodes()).unwrap().addr, None).await?;
    let act = acts::join(&team, invite, &ticket, &key);
    let record = Record::sign(&key, Some(team), shown.parents.clone(), START, &act).unwrap();
    link.redeem(record.raw().clone()).await?;
    trace::count("tickets redeemed");
    Ok(())
}
