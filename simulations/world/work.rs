//! What honest people and sandboxes do.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use umbra_ledger::act::*;
use umbra_ledger::{CvmId, Hash, Record, SigningKey, Team, TeamId};
use umbra_mesh::wire::{self, Request};
use umbra_mesh::{Credential, MeshError};
use umbra_rules::SecretValue;
use umbra_store::{Replica, ReplicaOwner};

use crate::acts::{self, ALICE, BOB, DAVE, Founding, MALLORY, RULES, SECRET, Value, named};
use crate::computer::{Boot, DAWN};
use crate::party::{self, Character, Party};
use crate::{chance, device, retention, story, trace};

/// Guests' places start here.
const GUESTS: usize = 1000;
const MAX_NODES: usize = 7;

pub(crate) fn step(founding: &Founding) {
    let admin = party::at(chance::pick([ALICE, BOB]).unwrap()).unwrap();
    let dave = party::at(DAVE).unwrap();
    let mut actor = &admin;
    match chance::below(22) {
        0..5 => {
            let value =
                [Value::Allow, Value::Allow, Value::Block, Value::Removed][chance::below(4)];
            admin.sign(|_| Some(acts::edit(founding.profile, chance::below(RULES), value)));
        }
        5..8 => approve_all(founding, &admin),
        8..14 => {
            let dev = chance::pick(party::nodes().filter(|it| it.role() == Some(CvmRole::Dev)));
            let dev = dev.unwrap();
            let rules = 0..=chance::below(RULES);
            return rules.for_each(|rule| _ = tokio::spawn(ask(dev.clone(), rule)));
        }
        14 => {
            actor = &dave;
            dave.sign(|team| set_secret(founding, team));
        }
        15 => launch(founding, &admin),
        16 => {
            let passing =
                chance::pick(party::nodes().filter(|it| it.character == Character::Passing));
            admin.sign(|_| {
                Some(SetPower { cvm: passing?.cvm.as_ref()?.id, power: Power::Terminated }.into())
            });
        }
        17 => _ = admin.sign(|_| Some(RemoveMember { member: founding.people[MALLORY].id }.into())),
        20 | 21 if story::plot().changes_retention => retention::change(&admin),
        18 => invite(founding, &admin),
        _ => {
            let name = named(format!("p{}", chance::below(2)));
            admin.sign(|_| Some(CreateProfile { name, edits: Vec::new() }.into()));
        }
    }
    // Now and then the person is offline, or reaches another node.
    if !chance::one_in(4) {
        actor.sync_with(
            chance::pick(party::nodes()).map(|it| it.place).filter(|_| chance::one_in(5)),
        );
    }
}

/// Approves what the other honest admin has proposed.
fn approve_all(founding: &Founding, admin: &Party) {
    let other = founding.people[ALICE + BOB - admin.place].id;
    for proposal in admin.team().iter().flat_map(|it| &it.proposals).filter(|it| it.author == other)
    {
        admin.sign(|_| Some(Approve { proposal: proposal.id }.into()));
    }
}

/// A sandbox's request for the host of a rule. Says whether a gateway has forwarded it.
pub(crate) async fn ask(dev: Arc<Party>, rule: usize) -> Option<bool> {
    let links = dev.running()?.links.borrow().clone();
    let gateways =
        links.into_iter().filter(|it| matches!(it.peer().node(), Some((_, CvmRole::Gateway))));
    let mut stream = chance::pick(gateways)?.open(&Request::Egress(None)).await.ok()?;
    trace::count("requests made");
    let path = format!("/{}", trace::counted("requests made"));
    wire::answer(&mut stream, Ok((rule, path))).await.ok()?;
    stream.answer().await.ok()
}

fn set_secret(founding: &Founding, team: &Team) -> Option<Act> {
    let binding = acts::binding(0);
    let value = SecretValue::new(SECRET.into()).unwrap();
    let nodes = team.gateways().filter_map(|it| it.node());
    let seals =
        nodes.map(|it| it.seal(&team.id, &founding.people[DAVE].id, &binding, &value).unwrap());
    Some(SetSecret { seals: seals.collect(), binding, images: [].into() }.into())
}

fn launch(founding: &Founding, admin: &Party) {
    let ticket = SigningKey::generate();
    let count = party::nodes().count();
    let name = format!("new{count}");
    let role = chance::pick([CvmRole::Dev, CvmRole::Gateway]).unwrap();
    let act = (count < MAX_NODES).then(|| acts::launch(&name, role, founding.profile, &ticket));
    if let Some(id) = admin.sign(|_| act) {
        trace::count("nodes launched");
        story::boot(founding.team, (&name, Character::Passing), (CvmId::of(id), role), &ticket);
    }
}

/// The ticket falls into two hands.
fn invite(founding: &Founding, admin: &Party) {
    let ticket = SigningKey::generate();
    let name = format!("guest{}", chance::below(2));
    if let Some(invite) = admin.sign(|_| Some(acts::invite(&name, Role::Developer, &ticket))) {
        for _ in 0..2 {
            let redeem = redeem(founding.team, invite, ticket.clone());
            tokio::spawn(timeout(Duration::from_secs(15), redeem));
        }
    }
}

pub(crate) async fn redeem(
    team: TeamId,
    invite: Hash,
    ticket: SigningKey,
) -> Result<(), MeshError> {
    sleep(chance::milliseconds(2_000..5_000)).await;
    let boot = Boot::default();
    let key = SigningKey::generate();
    let _leaves = boot.over.clone().drop_guard();
    let replica = Arc::new(Replica::open_on(Arc::new(boot.clone()), team, ReplicaOwner::Device)?);
    let guest = Credential::Guest(Some(invite), Box::new(ticket.clone()));
    let station =
        device::client((GUESTS + chance::below(100), key.public()), guest, (&boot, replica));
    let (link, shown) = station.connect(chance::pick(party::nodes()).unwrap().place, None).await?;
    let act = acts::join(&team, (invite, &ticket), &key);
    let record = Record::sign(&key, Some(team), shown.heads.clone(), DAWN, &act).unwrap();
    link.redeem(record.raw().clone()).await?;
    trace::count("tickets redeemed");
    Ok(())
}
