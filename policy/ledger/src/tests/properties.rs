//! Random histories, by honest and dishonest authors, delivered in random orders.

use rand::SeedableRng;
use rand::seq::IndexedRandom;

use super::model::{Action, Event, Model};
use super::*;

/// The seeds to test. Set `UMBRA_SEEDS=100000` for a long run.
pub(super) fn seeds() -> impl Iterator<Item = (u64, StdRng)> {
    let count = std::env::var("UMBRA_SEEDS").map_or(150, |count| count.parse().unwrap());
    (0..count).map(|seed| (seed, StdRng::seed_from_u64(seed)))
}

pub(super) fn any_value(rng: &mut StdRng) -> Value {
    *[Value::Allow, Value::Allow, Value::Block, Value::Removed].choose(rng).unwrap()
}

/// Signs a random act on random parents, with a device of `person` or one that they have invited.
pub(super) fn do_anything(history: &mut History, person: usize, rng: &mut StdRng) {
    let mut parents = history.any_parents(rng);
    let subject = history.any_record(rng);
    let someone = rng.random_range(0..PEOPLE);
    let puppet = key(10 + person, rng.random_range(0..2));
    let role = *[Role::Admin, Role::Developer].choose(rng).unwrap();
    let act: Act = match rng.random_range(0..16) {
        0..4 => history.edit(rng.random_range(0..RULES), any_value(rng)).into(),
        4..7 => Approve { proposal: subject }.into(),
        7 => Reject { proposal: subject }.into(),
        8 => SetThreshold { threshold: rng.random_range(1..4) }.into(),
        9 => history.removal(someone).into(),
        10 => RemoveDevice { device: history.devices[person][rng.random_range(0..2)] }.into(),
        11 => history.set_role(someone, role).into(),
        14 => RevokeInvite { invite: subject }.into(),
        15 => SetStalenessLimit { limit: Some(rng.random_range(1..9)) }.into(),
        choice => {
            let invite: Act = match choice {
                12 => member_invite("puppet", role).into(),
                _ => device_invite().into(),
            };
            let invite = history.sign_at(parents, &key(person, rng.random_range(0..2)), invite);
            let join = history.sign_at(vec![invite], &puppet, history.join(invite, &puppet));
            let allow = history.edit(rng.random_range(0..RULES), Value::Allow);
            history.sign_at(vec![join, subject], &puppet, Approve { proposal: subject });
            history.sign_at(vec![join], &puppet, allow);
            return;
        }
    };
    parents.extend(
        matches!(act, Act::Approve(_) | Act::Reject(_) | Act::RevokeInvite(_)).then_some(subject),
    );
    history.sign_at(parents, &key(person, rng.random_range(0..2)), act);
}

#[test]
fn the_fold_agrees_with_a_plain_model_in_every_order() {
    let mut outcomes = BTreeSet::new();
    for (seed, mut rng) in seeds() {
        let threshold = rng.random_range(1..4);
        let mut history = History::new(threshold);
        let founding = (0..history.records.len()).map(|at| Event {
            person: 0,
            action: Action::Other,
            past: (0..at).collect(),
        });
        let mut model = Model { threshold, events: founding.collect() };
        for _ in 0..24 {
            let index = |hash: &Hash| {
                history.records.iter().position(|record| record.hash() == *hash).unwrap()
            };
            let person = rng.random_range(0..PEOPLE);
            let subject = history.any_record(&mut rng);
            let mut parents = history.any_parents(&mut rng);
            let rule = rng.random_range(0..RULES);
            let value = any_value(&mut rng);
            let (action, act): (Action, Act) = match rng.random_range(0..10) {
                0..4 => (Action::Edit(rule, value), history.edit(rule, value).into()),
                4..9 => (Action::Approve(index(&subject)), Approve { proposal: subject }.into()),
                _ => (Action::Reject(index(&subject)), Reject { proposal: subject }.into()),
            };
            parents.extend(rng.random_bool(0.8).then_some(subject));
            let with_past = |at: usize| model.events[at].past.iter().copied().chain([at]);
            let past = parents.iter().map(index).flat_map(with_past);
            model.events.push(Event { person, action, past: past.collect() });
            history.sign_at(parents, &key(person, rng.random_range(0..2)), act);
        }
        let team = history.team_in_any_order(&mut rng);
        assert_eq!(verdicts(&team), model.verdicts(), "seed {seed}");
        assert_eq!(team, history.team(), "seed {seed}");
        outcomes.extend(verdicts(&team).map(|verdict| (threshold, verdict as u8)));
    }
    assert_eq!(outcomes.len(), 9, "every verdict comes up under every threshold");
}

#[test]
fn replicas_with_the_same_records_have_the_same_team_unless_they_report_a_dispute() {
    let mut undisputed = 0;
    for (seed, mut rng) in seeds() {
        let mut history = History::new(rng.random_range(1..4));
        for _ in 0..16 {
            do_anything(&mut history, rng.random_range(0..PEOPLE), &mut rng);
        }
        let one = history.team();
        let other = history.team_in_any_order(&mut rng);
        assert_eq!(one.dispute.is_some(), other.dispute.is_some(), "seed {seed}");
        if one.dispute.is_none() {
            assert_eq!(one, other, "seed {seed}");
            undisputed += 1;
        }
    }
    assert!(undisputed > seeds().count() / 2);
}

#[test]
fn fewer_admins_than_the_threshold_can_widen_nothing() {
    for (seed, mut rng) in seeds() {
        let threshold = rng.random_range(2..4);
        let mut history = History::new(threshold);
        // The attackers are the developer and `threshold - 1` admins, who first sign honestly.
        let dishonest: Vec<usize> = (0..threshold - 1).chain([DEVELOPER]).collect();
        for step in 0..6 {
            let act: Act = match step {
                3 if rng.random_bool(0.5) => history.removal(DEVELOPER).into(),
                _ => history.edit(rng.random_range(0..RULES), any_value(&mut rng)).into(),
            };
            let proposal = history.sign(&key(0, 0), act);
            for admin in (1..threshold).rev() {
                if history.team().proposals.iter().any(|open| open.id == proposal) {
                    history.sign(&key(admin, 0), Approve { proposal });
                }
            }
        }
        let before = history.team();
        for _ in 0..14 {
            do_anything(&mut history, *dishonest.choose(&mut rng).unwrap(), &mut rng);
        }
        // An honest admin goes on working, and signs on top of whatever has arrived.
        history.sign(&key(ADMINS - 1, 0), DistrustImage { image: named("other") });
        let after = history.team();
        for (old, new) in verdicts(&before).into_iter().zip(verdicts(&after)) {
            let is_no_wider = new == old || (old != Value::Block && new != Value::Allow);
            assert!(is_no_wider, "seed {seed}: {old:?} to {new:?}");
        }
        assert!(after.threshold >= threshold, "seed {seed}");
        for member in after.current_members() {
            let old = before.members.get(&member.id);
            assert!(old.is_some_and(|old| old.role >= member.role), "seed {seed}");
        }
    }
}
