//! Attacks by members: records that are unauthorised, backdated or contradictory.

use umbra_ledger::act::*;
use umbra_ledger::{Hash, RawRecord, Record, SigningKey};

use crate::actor::{self, Running};
use crate::acts::{self, DAVE, Genesis, MALLORY, RULES, Value};
use crate::computer::START;
use crate::{byzantine, rng, trace};

const FLOOD: usize = 20;

pub(crate) fn step(genesis: &Genesis) {
    let mallory = actor::at(MALLORY).unwrap();
    let (Some(running), Some(team)) = (mallory.running(), mallory.team()) else { return };
    let edit = |value| acts::edit(genesis.profile, rng::below(RULES), value);
    let sign = |key: &SigningKey, parents: &[Hash], act: Act| {
        let time = rng::within(0..2 * START);
        Record::sign(key, Some(team.id), parents.to_vec(), time, &act).unwrap().raw().clone()
    };
    let approve = |key, proposal| sign(key, &[proposal], Approve { proposal }.into());
    let own = &mallory.key;
    let heads = &team.heads[..];
    let (attack, records): (_, Vec<RawRecord>) = match rng::below(7) {
        0 | 1 => {
            let parent = old_record(genesis, &running);
            ("backdated allows", vec![sign(own, &[parent], edit(Value::Allow))])
        }
        2 => {
            // Give two conflicting records to two different nodes.
            let [shown, other] = [Value::Allow, Value::Block]
                .map(|it| sign(own, heads, acts::edit(genesis.profile, 0, it)));
            rng::pick(actor::nodes()).and_then(|it| it.running()?.replica.ingest(vec![other]).ok());
            ("equivocations", vec![shown])
        }
        3 => {
            // A developer or a node signs an edit that needs an admin, and the developer approves
            // it.
            let dave = &genesis.people[DAVE].key;
            let key = rng::pick(actor::nodes().map(|it| it.key.clone()).chain([dave.clone()]));
            let proposed = sign(&key.unwrap(), heads, edit(Value::Allow));
            let approval = approve(dave, proposed.hash());
            ("edits without authority", vec![proposed, approval])
        }
        4 => {
            let proposed = sign(own, heads, edit(Value::Allow));
            let [first, second] = [proposed.hash(); 2].map(|it| approve(own, it));
            ("approvals of one's own proposal", vec![proposed, first, second])
        }
        5 => {
            let Some(secret) = rng::pick(&team.secrets) else { return mallory.sync_with(None) };
            let binding = acts::binding(rng::below(2));
            let act = SetSecret { binding, seals: secret.seals.clone(), images: [].into() };
            ("copied seals", vec![sign(own, heads, act.into())])
        }
        _ if rng::one_in(2) => return byzantine::flood(),
        _ => (
            "floods of records",
            (0..FLOOD).map(|_| sign(own, heads, edit(Value::Removed))).collect(),
        ),
    };
    trace::log(format_args!("{attack}: {:?}", Vec::from_iter(records.iter().map(RawRecord::hash))));
    trace::count(attack);
    let _ = running.replica.import(records);
    mallory.sync_with(None);
}

/// A random record since the profile was created. It may precede the rise of the threshold or
/// Mallory's removal.
fn old_record(genesis: &Genesis, running: &Running) -> Hash {
    let ledger = running.replica.ledger().unwrap();
    let since =
        ledger.records().map(|it| it.hash()).skip_while(|it| *it != genesis.profile.record());
    rng::pick(since).unwrap_or(genesis.team.record())
}
