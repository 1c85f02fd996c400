//! What members sign who have no right to, or who lie about what they know.

use umbra_ledger::act::*;
use umbra_ledger::{Hash, RawRecord, Record, SigningKey};

use crate::acts::{self, DAVE, Founding, MALLORY, RULES, Value};
use crate::computer::DAWN;
use crate::party::{self, Running};
use crate::{chance, liar, trace};

const FLOOD: usize = 20;

pub(crate) fn step(founding: &Founding) {
    let mallory = party::at(MALLORY).unwrap();
    let (Some(running), Some(team)) = (mallory.running(), mallory.team()) else { return };
    let edit = |value| acts::edit(founding.profile, chance::below(RULES), value);
    let sign = |key: &SigningKey, parents: &[Hash], act: Act| {
        let time = chance::within(0..2 * DAWN);
        Record::sign(key, Some(team.id), parents.to_vec(), time, &act).unwrap().raw().clone()
    };
    let own = &mallory.key;
    let heads = &team.heads[..];
    let (cheat, records): (_, Vec<RawRecord>) = match chance::below(7) {
        0 | 1 => (
            "backdated allows",
            vec![sign(own, &[long_ago(founding, &running)], edit(Value::Allow))],
        ),
        2 => {
            // One node gets the one record, and another the other.
            let sides = [Value::Allow, Value::Block]
                .map(|it| sign(own, heads, acts::edit(founding.profile, 0, it)));
            let [shown, other] = sides;
            chance::pick(party::nodes())
                .and_then(|it| it.running()?.replica.ingest(vec![other]).ok());
            ("equivocations", vec![shown])
        }
        3 => {
            // A developer or a node signs for more than it may, and the developer approves.
            let key = chance::pick(
                party::nodes().map(|it| it.key.clone()).chain([founding.people[DAVE].key.clone()]),
            );
            let proposed = sign(&key.unwrap(), heads, edit(Value::Allow));
            let approve = |it: &RawRecord| {
                sign(
                    &founding.people[DAVE].key,
                    &[it.hash()],
                    Approve { proposal: it.hash() }.into(),
                )
            };
            ("edits without authority", vec![proposed.clone(), approve(&proposed)])
        }
        4 => {
            let proposed = sign(own, heads, edit(Value::Allow));
            let approve =
                || sign(own, &[proposed.hash()], Approve { proposal: proposed.hash() }.into());
            ("approvals of one's own proposal", vec![proposed.clone(), approve(), approve()])
        }
        5 => {
            let Some(secret) = chance::pick(&team.secrets) else { return mallory.sync_with(None) };
            let binding = acts::binding(chance::below(2));
            let seals = secret.seals.clone();
            (
                "copied seals",
                vec![sign(own, heads, SetSecret { binding, seals, images: [].into() }.into())],
            )
        }
        _ if chance::one_in(2) => return liar::flood(),
        _ => (
            "floods of records",
            (0..FLOOD).map(|_| sign(own, heads, edit(Value::Removed))).collect(),
        ),
    };
    trace::say(format_args!("{cheat}: {:?}", Vec::from_iter(records.iter().map(RawRecord::hash))));
    trace::count(cheat);
    let _ = running.replica.import(records);
    mallory.sync_with(None);
}

/// Any record since the profile was made, which may be before the threshold rose or she was removed.
fn long_ago(founding: &Founding, running: &Running) -> Hash {
    let ledger = running.replica.ledger().unwrap();
    let since =
        ledger.records().map(|it| it.hash()).skip_while(|it| *it != founding.profile.record());
    chance::pick(since).unwrap_or(founding.team.record())
}
