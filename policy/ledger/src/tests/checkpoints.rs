//! Checkpoints: what they drop, who can make one, and records that arrive after one.

use std::collections::HashMap;

use rand::SeedableRng;
use rand::seq::IndexedRandom;

use super::properties::{any_value, do_anything, seeds};
use super::replicas::*;
use super::*;
use crate::audit::Entry;

use Value::{Allow, Block, Removed};

/// A checkpoint by `person` with the body that `ledger` would give it, changed by `forge`.
fn forged(ledger: &Ledger, person: usize, forge: impl FnOnce(&mut Checkpoint)) -> Arc<Record> {
    let honest = ledger.sign(&key(person, 0), 2 * START, &Ledger::checkpoint()).unwrap();
    let Act::Checkpoint(mut body) = honest.act().clone() else { unreachable!() };
    forge(&mut body);
    let parents = honest.parents().to_vec();
    Record::sign(&key(person, 0), Some(honest.team()), parents, honest.time(), &body.into())
        .unwrap()
        .into()
}

/// Takes `record` out of the list, and gives its children its parents.
fn omit(checkpoint: &mut Checkpoint, record: Hash) {
    let at = checkpoint.kept.iter().position(|it| it.record == record).unwrap() as u32;
    let omitted = checkpoint.kept.remove(at as usize);
    for kept in &mut checkpoint.kept {
        if kept.parents.remove(&at) {
            kept.parents.extend(&omitted.parents);
        }
        kept.parents = kept.parents.iter().map(|it| it - u32::from(*it > at)).collect();
    }
}

/// What a dishonest peer sends to offer `checkpoint` as a base.
fn offer(checkpoint: &Arc<Record>, pool: &Ledger) -> Vec<Arc<Record>> {
    let Act::Checkpoint(body) = checkpoint.act() else { unreachable!() };
    let kept = body.kept.iter().map(|it| pool.get(&it.record).unwrap().clone());
    [checkpoint.clone()].into_iter().chain(kept).collect()
}

#[test]
fn a_thousand_edits_leave_a_ledger_of_constant_size_and_every_state_can_be_looked_up() {
    let history = History::new(1);
    let mut ledger = history.ledger();
    ledger.start_archiving();
    let mut rng = StdRng::seed_from_u64(0);
    let mut states = Vec::new();
    for _ in 0..1000 {
        sign(&mut ledger, 0, history.edit(rng.random_range(0..RULES), any_value(&mut rng)));
        states.push((team(&ledger).heads.clone(), verdicts(team(&ledger))));
        if team(&ledger).checkpoints.is_due {
            checkpoint(&mut ledger, &[1]);
        }
        assert!(ledger.records().len() <= history.records.len() + RULES + 65);
    }
    assert_eq!(shared_state(&newcomer(&ledger)), shared_state(&ledger));
    let log = HashMap::<_, _>::from_iter(ledger.take_retired().into_iter().map(|entry| {
        let Entry::Record(it) = entry else { unreachable!() };
        (it.raw.hash(), Arc::new(Record::verify(it.raw).unwrap()))
    }));
    for (heads, expected) in states.iter().step_by(37) {
        let past = ledger.as_of(heads, |hash| log.get(hash).cloned()).unwrap();
        assert_eq!(verdicts(team(&past)), *expected);
    }
    assert!(ledger.as_of(&states[500].0, |_| None).is_none());
}

#[test]
fn a_checkpoint_leaves_any_team_as_it_is_and_is_the_same_on_every_replica() {
    let mut count = 0;
    for (seed, mut rng) in seeds() {
        let mut history = History::new(rng.random_range(1..4));
        for _ in 0..24 {
            do_anything(&mut history, rng.random_range(0..PEOPLE), &mut rng);
        }
        let mut ledger = history.ledger();
        let before = team(&ledger).clone();
        let is_admin =
            |it: &usize| before.member_with(&key(*it, 0).public()).is_some_and(Member::is_admin);
        let admins = Vec::from_iter((0..PEOPLE).filter(is_admin).take(before.threshold));
        if before.dispute.is_some()
            || admins.len() < before.threshold
            || !before.unratified.is_empty()
        {
            continue;
        }
        let mut other = history.in_any_order(&mut rng);
        let proposal = ledger.sign(&key(admins[0], 0), START, &Ledger::checkpoint());
        let proposal = proposal.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        checkpoint(&mut ledger, &admins);
        assert!(team(&ledger).checkpoints.time.is_some(), "seed {seed}");
        assert_eq!(verdicts(team(&ledger)), verdicts(&before), "seed {seed}");
        assert_eq!(shared_state(&newcomer(&ledger)), shared_state(&ledger), "seed {seed}");
        assert_eq!(
            other.sign(&key(admins[0], 0), START, &Ledger::checkpoint()).unwrap().act(),
            proposal.act()
        );
        sync(&mut ledger, &mut other);
        assert_eq!(shared_state(&other), shared_state(&ledger), "seed {seed}");
        count += 1;
    }
    assert!(count > seeds().count() / 3);
}

#[test]
fn replicas_that_edit_run_and_sign_checkpoints_apart_agree_once_they_have_synced() {
    for (seed, mut rng) in seeds().step_by(3) {
        let threshold = rng.random_range(1..3);
        let history = History::new(threshold);
        let mut replicas = [0; 3].map(|_| history.ledger());
        for step in 0..50 {
            let person = rng.random_range(0..3);
            let [ledger, other] =
                replicas.get_disjoint_mut([person, (person + rng.random_range(1..3)) % 3]).unwrap();
            let team = team(ledger).clone();
            let me = history.member(person);
            let unsigned = |all: &[Proposal]| {
                all.iter().find(|it| !it.approvals.contains(&me)).map(|it| it.id)
            };
            let own =
                Vec::from_iter(team.live_cvms().filter(|cvm| cvm.owner == me).map(|cvm| cvm.id));
            match rng.random_range(0..12) {
                0..3 => drop(sign(
                    ledger,
                    person,
                    history.edit(rng.random_range(0..RULES), any_value(&mut rng)),
                )),
                3 => unsigned(&team.proposals)
                    .iter()
                    .for_each(|it| _ = sign(ledger, person, Approve { proposal: *it })),
                4 | 5 => match unsigned(&team.checkpoints.open)
                    .filter(|it| ledger.would_make(it, Time::MAX))
                {
                    Some(proposal) => drop(sign(ledger, person, Approve { proposal })),
                    None => drop(sign(ledger, person, Ledger::checkpoint())),
                },
                6 => drop(lease(ledger, person, Time::MAX / 2)),
                7 => own.choose(&mut rng).iter().for_each(|cvm| terminate(ledger, person, **cvm)),
                8 => drop(sign(
                    ledger,
                    person,
                    InviteDevice { ticket: ticket().public(), expires: step },
                )),
                _ => sync(ledger, other),
            }
        }
        for pair in [[0, 1], [1, 2], [0, 1], [1, 2], [0, 1]] {
            let [one, other] = replicas.get_disjoint_mut(pair).unwrap();
            sync(one, other);
        }
        let mut restored = Ledger::with_tombstones(history.id(), replicas[1].tombstones().clone());
        restored.restore(replicas[1].stored_form()).unwrap();
        for other in [&replicas[1], &replicas[2], &restored, &newcomer(&replicas[2])] {
            assert_eq!(shared_state(other), shared_state(&replicas[0]), "seed {seed}");
        }
    }
}

#[test]
fn fewer_admins_than_the_threshold_cannot_make_a_base() {
    let mut history = History::new(1);
    let mut ledger = history.ledger();
    let before_raise = newcomer(&ledger);
    let raise = sign(&mut ledger, 0, SetThreshold { threshold: 2 });
    let promotion = sign(&mut ledger, 0, history.set_role(DEVELOPER, Role::Admin));
    sign(&mut ledger, 1, Approve { proposal: promotion });
    history.records = ledger.stored_form();

    let alone = forged(&ledger, 1, |_| {});
    let without_raise = forged(&ledger, DEVELOPER, |it| omit(it, raise));
    let backdated = forged(&before_raise, 1, |_| {});
    for (checkpoint, fools_newcomer) in [(alone, false), (without_raise, false), (backdated, true)]
    {
        let mut replica = history.ledger();
        assert!(replica.extend(offer(&checkpoint, &ledger)).is_err());
        replica.extend([checkpoint.clone()]).unwrap();
        assert_eq!(team(&replica).checkpoints.time, None);

        // A newcomer cannot know what was withheld, but closes as soon as it does.
        let mut fresh = Ledger::new(history.id());
        assert_eq!(fresh.extend(offer(&checkpoint, &ledger)).is_ok(), fools_newcomer);
        if fools_newcomer {
            fresh.extend(ledger.beyond(&fresh.summary().0)).unwrap();
            assert_eq!(team(&fresh).checkpoints.void, Some(checkpoint.hash()));
            assert_eq!(
                team(&fresh).policy_for(&CvmId([0; 32]), 0).err(),
                Some(PolicyError::VoidCheckpoint)
            );
            assert!(!fresh.may_build_on_bases(&key(2, 0).public()));
            checkpoint_and_heal(history.ledger(), fresh);
        }
    }

    fn checkpoint_and_heal(mut honest: Ledger, mut fooled: Ledger) {
        checkpoint(&mut honest, &[2, 3]);
        sync(&mut honest, &mut fooled);
        assert_eq!((team(&fooled).checkpoints.void, team(&fooled).threshold), (None, 2));
    }
}

#[test]
fn a_removed_admin_cannot_undo_the_removal_with_a_checkpoint() {
    let history = History::new(1);
    let mut ledger = history.ledger();
    let mut thief = history.ledger();
    sign(&mut ledger, 0, history.removal(1));
    sign(&mut thief, 1, history.set_role(DEVELOPER, Role::Admin));
    let forgery = checkpoint(&mut thief, &[DEVELOPER]);
    for _ in 0..2 {
        assert_eq!(ledger.extend(thief.beyond(&[])), Err(LedgerError::VoidCheckpoint(forgery)));
        assert_eq!(team(&ledger).members[&history.member(1)].role, None);
        checkpoint(&mut ledger, &[0]);
    }
}

#[test]
fn a_co_signer_refuses_a_checkpoint_that_omits_a_block_and_signs_the_honest_one() {
    let history = History::new(2);
    let mut ledger = history.ledger();
    let block = sign(&mut ledger, 0, history.edit(0, Block));
    for (checkpoint, is_honest) in
        [(forged(&ledger, 1, |it| omit(it, block)), false), (forged(&ledger, 1, |_| {}), true)]
    {
        ledger.extend([checkpoint.clone()]).unwrap();
        assert_eq!(ledger.would_make(&checkpoint.hash(), checkpoint.time()), is_honest);
        assert!(!ledger.would_make(&checkpoint.hash(), START), "it is dated far ahead");
    }
}

#[test]
fn not_even_the_threshold_can_bring_back_a_withdrawn_share() {
    let history = History::new(1);
    let mut ledger = history.ledger();
    let cvm = CvmId::of(sign(&mut ledger, DEVELOPER, local(CvmRole::Dev)));
    let share = |shared| Share { cvm, member: history.member(0), shared };
    sign(&mut ledger, DEVELOPER, share(true));
    let shared = newcomer(&ledger);
    let withdrawal = sign(&mut ledger, DEVELOPER, share(false));
    let time = ledger.get(&withdrawal).unwrap().time();
    let forgery = forged(&shared, 0, |it| _ = it.covered.insert(key(DEVELOPER, 0).public(), time));
    for is_refused in [true, false] {
        // Beside an honest checkpoint it is merged, and that one has dropped the share.
        assert_eq!(ledger.extend(offer(&forgery, &shared)).is_err(), is_refused);
        assert!(team(&ledger).cvms[&cvm].shared_with.is_empty());
        checkpoint(&mut ledger, &[1]);
    }
}

#[test]
fn a_dropped_record_cannot_be_replayed() {
    let history = History::new(1);
    let mut ledger = history.ledger();
    let cvm = CvmId::of(sign(&mut ledger, DEVELOPER, local(CvmRole::Dev)));
    for (rule, value) in [(0, Allow), (0, Removed), (1, Block), (1, Allow)] {
        sign(&mut ledger, 0, history.edit(rule, value));
    }
    let old = ledger.stored_form();
    terminate(&mut ledger, DEVELOPER, cvm);
    checkpoint(&mut ledger, &[1]);
    let before = team(&ledger).clone();
    ledger.extend(old).unwrap();
    assert_eq!((team(&ledger), verdicts(&before)), (&before, [Removed, Allow, Removed]));
    assert!(before.cvms.is_empty());
}

#[test]
fn a_laptop_that_was_away_loses_nothing_and_its_widening_becomes_a_proposal() {
    let history = History::new(1);
    let mut office = history.ledger();
    sign(&mut office, 1, history.edit(0, Allow));
    sign(&mut office, 1, history.edit(1, Block));
    let mut laptop = newcomer(&office);
    let queued = [
        sign(&mut laptop, 0, history.edit(0, Removed)),
        sign(&mut laptop, 0, history.edit(2, Allow)),
        sign(&mut laptop, 0, local(CvmRole::Dev)),
        sign(&mut laptop, 0, history.removal(DEVELOPER)),
    ];
    for value in [Removed, Allow, Removed] {
        sign(&mut office, 1, history.edit(1, value));
        checkpoint(&mut office, &[1]);
    }
    sync(&mut office, &mut laptop);
    use RecordStatus::{Passed, Proposed};
    assert_eq!(queued.map(|it| office.status(&it)), [Passed, Proposed, Passed, Passed]);
    assert_eq!(verdicts(team(&office)), [Removed; 3]);
    assert_eq!(shared_state(&laptop), shared_state(&office));
    checkpoint(&mut office, &[1]);
    assert_eq!(office.status(&queued[1]), Proposed);
    sign(&mut office, 0, Approve { proposal: queued[1] });
    assert_eq!(verdicts(team(&office))[2], Allow);
}

#[test]
fn a_late_record_that_needs_only_its_author_undoes_no_restriction_by_another_key() {
    for is_late in [false, true] {
        let history = History::new(1);
        let mut office = history.ledger();
        let cvms = ["stopped", "terminated", "own"].map(|name| {
            let launch = Launch { name: named(name), ..local(CvmRole::Dev) };
            CvmId::of(sign(&mut office, DEVELOPER, launch))
        });
        let power = |at: usize, power| SetPower { cvm: cvms[at], power };
        sign(&mut office, DEVELOPER, power(2, Power::Stopped));
        let mut laptop = newcomer(&office);
        (0..3).for_each(|at| _ = sign(&mut laptop, DEVELOPER, power(at, Power::Running)));
        sign(&mut office, 0, power(0, Power::Stopped));
        sign(&mut office, 0, power(1, Power::Terminated));
        for _ in 0..2 {
            if is_late {
                checkpoint(&mut office, &[0]);
            }
            sync(&mut office, &mut laptop);
            let powers = cvms.map(|cvm| team(&office).cvms[&cvm].power);
            assert_eq!(powers, [Power::Stopped, Power::Terminated, Power::Running]);
            assert_eq!(shared_state(&laptop), shared_state(&office));
        }
    }
}

#[test]
fn a_queued_removal_of_a_checkpoints_signer_applies_and_its_author_replaces_the_checkpoint() {
    let history = History::new(1);
    let mut office = history.ledger();
    let mut laptop = history.ledger();
    sign(&mut office, 1, history.edit(0, Block));
    let base = checkpoint(&mut office, &[1]);
    let removal = sign(&mut laptop, 0, history.removal(1));
    laptop.set_unsent([removal].into());
    sync(&mut office, &mut laptop);
    assert_eq!(team(&office).checkpoints.void, Some(base));
    assert_eq!([0, 2].map(|it| laptop.may_build_on_bases(&key(it, 0).public())), [true, false]);
    checkpoint(&mut laptop, &[0]);
    sync(&mut laptop, &mut office);
    let team = team(&office);
    assert_eq!((team.checkpoints.void, team.members[&history.member(1)].role), (None, None));
    assert_eq!(verdicts(team)[0], Block);
}

#[test]
fn concurrent_checkpoints_undo_neither_sides_removal() {
    let history = History::new(1);
    let mut one = history.ledger();
    (0..3).for_each(|rule| _ = sign(&mut one, 0, history.edit(rule, Allow)));
    let mut other = newcomer(&one);
    for (person, ledger) in [&mut one, &mut other].into_iter().enumerate() {
        sign(ledger, person, history.edit(person, Removed));
        sign(ledger, person, history.edit(1 - person, Allow));
        (0..2).for_each(|_| _ = checkpoint(ledger, &[person]));
    }
    sync(&mut one, &mut other);
    for ledger in [&one, &other, &newcomer(&one)] {
        assert_eq!(verdicts(team(ledger)), [Removed, Removed, Allow]);
    }
}

#[test]
fn a_record_is_not_lost_when_its_authors_clock_has_gone_back() {
    let history = History::new(1);
    let mut office = history.ledger();
    sign(&mut office, 0, history.edit(0, Allow));
    sign(&mut office, 1, history.edit(1, Allow));
    let laptop = newcomer(&office);
    checkpoint(&mut office, &[1]);
    office.extend([laptop.sign(&key(0, 0), 0, &history.edit(0, Block).into()).unwrap()]).unwrap();
    assert_eq!(verdicts(team(&office))[0], Block);
}
