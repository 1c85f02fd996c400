//! The handshake with no socket: who is admitted, and what was sent to those who were not.

use std::collections::VecDeque;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::json;
use sha2::{Digest, Sha256};
use umbra_attest::{
    BOOT_MARK, Claims, Collateral, Document, Edition, Model, QuoteError, Rejection, ReportData,
    Root,
};

use super::*;
use crate::handshake::{Channel, Handshake, Identity, Message, Proof, Side, Step};
use crate::{Admitted, MeshError, Refusal};

const DAY: Time = 86_400_000;

/// How a connection went: the first error if there was one, and what each side had sent by then.
struct Transcript {
    error: Option<MeshError>,
    sent: [Vec<Message>; 2],
    /// Whom each side has admitted.
    admitted: [Option<Admitted>; 2],
}

/// Runs a handshake. `forge` may replace the evidence of the dialer (0) or the listener (1).
fn connect(
    parties: [&Party; 2],
    exporters: [u8; 2],
    forge: impl Fn(usize) -> Option<Evidence>,
) -> Transcript {
    connect_as(&parties.map(identity), parties, exporters, forge)
}

fn identity(party: &Party) -> Identity {
    Identity::new(party.credential.clone(), party.replica.clone())
}

fn connect_as(
    identities: &[Identity; 2],
    parties: [&Party; 2],
    exporters: [u8; 2],
    forge: impl Fn(usize) -> Option<Evidence>,
) -> Transcript {
    let mut handshakes = Vec::new();
    let mut steps = VecDeque::new();
    for (at, side) in [Side::Dialer, Side::Listener].into_iter().enumerate() {
        let local = parties[at].key.public();
        let remote = parties[1 - at].key.public();
        let channel = Channel { side, exporter: [exporters[at]; 32], local, remote };
        // The nonces repeat, so that only the exporter tells one connection from another.
        let (handshake, first) = Handshake::start(&identities[at], channel, [0; 32]);
        handshakes.push(handshake);
        steps.extend(first.into_iter().map(|step| (at, step)));
    }
    let mut sent = [Vec::new(), Vec::new()];
    let mut admitted = [None, None];
    let mut error = None;
    while let Some((from, step)) = steps.pop_front().filter(|_| error.is_none()) {
        let message = match step {
            Step::Send(message) => message,
            Step::Quote(data, collateral) => {
                let honest = || parties[from].machine.as_ref().unwrap().evidence(&data);
                Message::Proof(Proof { evidence: forge(from).unwrap_or_else(honest), collateral })
            }
            Step::Keep(collateral) => {
                parties[from].replica.collateral().keep(&collateral).unwrap();
                continue;
            }
            Step::Admit(peer, _) => {
                admitted[from] = Some(peer);
                continue;
            }
        };
        sent[from].push(message.clone());
        match handshakes[1 - from].receive(message, umbra_store::now()) {
            Ok(next) => steps.extend(next.into_iter().map(|step| (1 - from, step))),
            Err(refusal) => error = Some(refusal),
        }
    }
    assert_eq!(admitted.iter().flatten().count(), if error.is_none() { 2 } else { 0 });
    assert!(!reveals(&cbor::encode(&sent)), "no handshake carries a profile or a secret");
    Transcript { error, sent, admitted }
}

fn honestly(dialer: &Party, listener: &Party) -> Transcript {
    connect([dialer, listener], [1, 1], |_| None)
}

impl Transcript {
    fn refusal(&self) -> Option<Refusal> {
        self.error.as_ref().map(|error| match error {
            MeshError::NotAdmitted(refusal) => refusal.clone(),
            other => panic!("{other}"),
        })
    }

    #[track_caller]
    fn says(&self, words: &str) {
        let said = self.refusal().map_or("admitted".into(), |refusal| refusal.to_string());
        assert!(said.contains(words), "{words:?} is not in {said:?}");
    }

    fn evidence(&self, side: usize) -> Option<Evidence> {
        self.sent[side].iter().find_map(|message| match message {
            Message::Proof(proof) => Some(proof.evidence.clone()),
            _ => None,
        })
    }
}

#[test]
fn a_quote_that_is_replayed_relayed_or_reflected_is_refused_by_nodes_and_devices_alike() {
    let world = World::emulated();
    let node = world.established();
    let not_bound = Some(Refusal::from(Rejection::NotBound));
    let peer = world.newcomer(world.machine(1));
    for dialer in [&peer, &world.device()] {
        let first = honestly(dialer, &node);
        assert_eq!(first.refusal(), None);
        let replay = |side| first.evidence(side).filter(|_| side == 1);
        assert_eq!(connect([dialer, &node], [2, 2], replay).refusal(), not_bound);
        assert_eq!(connect([dialer, &node], [1, 1], replay).refusal(), None);
        // A machine in the middle has one TLS session with each end.
        assert_eq!(connect([dialer, &node], [1, 2], |_| None).refusal(), not_bound);
    }
    let first = honestly(&peer, &node);
    assert_eq!(connect([&peer, &node], [2, 2], |side| first.evidence(side)).refusal(), not_bound);
    assert_eq!(connect([&peer, &node], [1, 1], |_| first.evidence(0)).refusal(), not_bound);
}

#[test]
fn a_node_that_is_not_what_the_ledger_says_is_refused_in_either_direction_and_costs_no_quote() {
    let world = World::emulated();
    let other = World::new(Attestation::Emulated, Measurements::Registers([].into()));
    let node = world.established();
    let dev = CvmRole::Dev;
    let flawed = |flaw| world.newcomer(world.boot(1, dev, "umbra", Some(flaw)));
    let enrolled = |tamper: &dyn Fn(&mut Enrol)| world.node(1, world.machine(1), &[], tamper);
    let own_consent = consent(&key(7), &world.id, &key(2).public());
    for (peer, words) in [
        (world.newcomer(world.machine(1)), "admitted"),
        (flawed(Defect::Debug), "it is a debug TD"),
        (flawed(Defect::Revoked), "is revoked"),
        (flawed(Defect::OutOfDate), "its TCB status is OutOfDate"),
        (world.newcomer(world.boot(1, dev, "tampered", None)), "not running the trusted image"),
        (
            world.newcomer(world.boot(1, CvmRole::Gateway, "umbra", None)),
            "in the role that its record names",
        ),
        (world.newcomer(world.machine(0)), "another CVM"),
        (world.newcomer(other.machine(1)), "not from this team's emulator"),
        (other.established(), "another team"),
        (enrolled(&|enrol| enrol.proof = own_consent), "not one that the team knows"),
        (enrolled(&|enrol| enrol.evidence = Arc::default()), "is not a TDX quote"),
        (enrolled(&|enrol| enrol.sealing = Some(SealingKey([1; 32]))), "other keys"),
    ] {
        let transcript = honestly(&peer, &node);
        transcript.says(words);
        assert_eq!(transcript.evidence(1).is_some(), words == "admitted");
        honestly(&node, &peer).says(words);
    }
}

#[test]
fn a_host_that_has_the_boot_ticket_and_no_quote_gains_nothing_from_an_enrolment_in_the_ledger() {
    let mut world = World::emulated();
    let host = world.node(1, world.machine(1), &[], |enrol| enrol.evidence = Arc::default());
    let Credential::Node { enrolment, .. } = &host.credential else { unreachable!() };
    world.records.push(enrolment.clone());
    let without_quote = |side| (side == 0).then(Evidence::default);
    connect([&host, &world.established()], [1, 1], without_quote).says("is not a TDX quote");
}

#[test]
fn a_stranger_is_shown_no_record_and_a_device_cannot_pose_as_a_node() {
    let world = World::emulated();
    let stranger = world.party(key(5), Credential::Device, &world.records[..1]);
    let stranger = honestly(&stranger, &world.established());
    assert_eq!(stranger.refusal(), Some(Refusal::Unknown));
    assert!(!stranger.sent[1].iter().any(|message| matches!(message, Message::Outline(_))));
    assert_eq!(honestly(&world.device(), &world.device()).refusal(), Some(Refusal::NotANode));
}

fn boot_of(machine: &Emulator) -> BootRegisters {
    Claims::read(&machine.evidence(&ReportData([0; 64])).quote).unwrap().boot
}

#[test]
fn a_tdx_team_never_accepts_an_emulated_quote() {
    // Even if an admin were to trust the very registers that the emulator gives.
    let registers = Measurements::Registers(
        [(CvmRole::Dev, vec![boot_of(&World::emulated().machine(0))])].into(),
    );
    for (attestation, words) in
        [(Attestation::Emulated, "admitted"), (Attestation::Tdx, "not from Intel's hardware")]
    {
        let world = World::new(attestation, registers.clone());
        honestly(&world.device(), &world.established()).says(words);
        honestly(&world.newcomer(world.machine(1)), &world.established()).says(words);
    }
}

#[test]
fn a_dstack_app_is_its_os_its_compose_file_with_its_own_ids_and_its_key_service() {
    let log = |kernel: u8, events: &[(&str, &[u8])]| {
        let firmware = json!({"imr": 1, "event_type": 1, "digest": Register48([kernel; 48])});
        let events = events.iter().map(|(event, payload)| {
            let payload: String = payload.iter().map(|byte| format!("{byte:02x}")).collect();
            json!({"imr": 3, "event_type": 0x0800_0001, "event": event, "event_payload": payload})
        });
        json!([firmware].into_iter().chain(events).collect::<Vec<_>>()).to_string()
    };
    let template = format!(r#"{{"docker_compose_file":"UMBRA_BOOT={BOOT_MARK}"}}"#);
    let os =
        vec![boot_of(&World::emulated().machine(0).measuring(log(1, &[]).as_bytes()).unwrap())];
    let compose = [(CvmRole::Dev, template.clone())].into();
    let world = World::new(
        Attestation::Emulated,
        Measurements::Dstack { os, compose, key_provider: "kms".into() },
    );
    let [own, others] = world
        .cvms
        .map(|cvm| Sha256::digest(template.replace(BOOT_MARK, &format!("{}.{cvm}", world.id))));
    let ready = ("system-ready", &b""[..]);
    let kms = ("key-provider", &b"kms"[..]);
    for (log, words) in [
        (log(1, &[("compose-hash", &own), kms, ready, ("later", b"")]), "admitted"),
        (log(2, &[("compose-hash", &own), kms, ready]), "not running the trusted image"),
        (log(1, &[("compose-hash", &others), kms, ready]), "not running the trusted image"),
        (
            log(1, &[("compose-hash", b"other"), kms, ready, ("compose-hash", &own)]),
            "not running the trusted image",
        ),
        (log(1, &[("compose-hash", &own), ("key-provider", b"own"), ready, kms]), "key service"),
    ] {
        let machine = world.machine(0).measuring(log.as_bytes()).unwrap();
        honestly(&world.device(), &world.node(0, machine, &world.records, |_| {})).says(words);
    }
}

/// Gives `party` collateral that was signed `age` days ago and lasts for thirty.
fn hand(party: &Party, age: Time, evaluation: u32, finding: Option<Defect>) -> usize {
    let team = party.replica.id();
    let issued = umbra_store::now() - age * DAY;
    let json = Emulator::collateral(
        &team,
        &Edition { issued, expires: issued + 30 * DAY, evaluation, finding },
    );
    let collateral =
        Collateral::authenticate(&Root::emulated(&team), Document::from_json(&json).unwrap());
    party.replica.collateral().keep(&collateral.unwrap()).unwrap()
}

#[test]
fn models_whose_collateral_is_missing_are_noted_up_to_the_limit() {
    let world = World::emulated();
    let device = world.device();
    let node = world.established();
    assert_eq!((hand(&device, 90, 2, None), hand(&node, 90, 2, None)), (4, 4));
    let model =
        Model::of_quote(&node.machine.as_ref().unwrap().evidence(&ReportData([0; 64])).quote)
            .unwrap();
    for (others, is_noted) in [(31, true), (32, false)] {
        let identities = [&device, &node].map(identity);
        let other = |number| {
            let mut other = model;
            other.fmspc = Fmspc([0xff, 0xff, 0xff, 0xff, 0xff, number]);
            other
        };
        identities[0].missed.send_replace((0..others).map(other).collect());
        connect_as(&identities, [&device, &node], [1, 1], |_| None).says("has expired");
        assert_eq!(identities[0].missed.borrow().contains(&model), is_noted);
    }
}

#[test]
fn whoever_was_away_gets_fresh_collateral_in_the_handshake_and_old_collateral_undoes_nothing() {
    let world = World::emulated();
    let away = world.device();
    let node = world.established();
    assert_eq!((hand(&away, 90, 2, None), hand(&node, 40, 2, None)), (4, 4));
    honestly(&away, &node).says("the collateral has expired");
    hand(&node, 2, 2, None);
    honestly(&away, &node).says("admitted");
    assert_eq!(away.replica.collateral().get(), node.replica.collateral().get());

    hand(&away, 1, 3, Some(Defect::OutOfDate));
    honestly(&away, &node).says("OutOfDate");
    assert_eq!(
        hand(&away, 0, 2, None),
        2,
        "an old evaluation with a new date brings only its lists"
    );
    honestly(&away, &node).says("OutOfDate");
}

#[test]
fn an_early_evaluation_that_nothing_renews_gives_way_in_its_last_week() {
    let device = World::emulated().device();
    hand(&device, 24, 3, None);
    assert_eq!((hand(&device, 2, 2, None), hand(&device, 0, 2, None)), (2, 4));
}

#[test]
fn concurrent_tcb_policies_accept_only_what_both_do() {
    let mut world = World::emulated();
    let fork = world.records.clone();
    let lenient = [TcbStatus::UpToDate, TcbStatus::OutOfDate];
    let judge = |world: &World| {
        honestly(
            &world.newcomer(world.boot(1, CvmRole::Dev, "umbra", Some(Defect::OutOfDate))),
            &world.established(),
        )
    };
    world.sign(SetTcbPolicy {
        policy: TcbPolicy { statuses: lenient.into(), ..TcbPolicy::default() },
    });
    judge(&world).says("admitted");
    let one_side = std::mem::replace(&mut world.records, fork);
    world.sign(SetTcbPolicy { policy: TcbPolicy { interval: 60, ..TcbPolicy::default() } });
    world.records.extend(one_side.last().cloned());
    judge(&world).says("OutOfDate");
}

#[test]
fn a_new_node_that_gets_the_ledger_from_another_in_mid_handshake_knows_the_device() {
    let world = World::emulated();
    let device = world.device();
    let node = world.newcomer(world.machine(1));
    let identity = Identity::new(node.credential.clone(), node.replica.clone());
    let local = node.key.public();
    let remote = device.key.public();
    let channel = Channel { side: Side::Listener, exporter: [1; 32], local, remote };
    let (mut early, _) = Handshake::start(&identity, channel, [0; 32]);
    node.replica.ingest(world.records.clone()).unwrap();

    let [said, _] = connect([&device, &node], [1, 1], |_| None).sent;
    let steps = said.into_iter().flat_map(|it| early.receive(it, umbra_store::now()).unwrap());
    assert!(matches!(steps.last(), Some(Step::Admit(..))));
}

#[test]
fn a_node_with_a_queue_for_quotes_is_busy_for_a_dev_node_and_not_for_a_device() {
    struct Stuck;
    impl Quoter for Stuck {
        fn quote(&self, _: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
            Box::pin(std::future::pending())
        }
    }
    let world = World::emulated();
    let mut node = world.established();
    let queue = Arc::new(QuoteQueue::new(Arc::new(Stuck)));
    let Credential::Node { quotes, .. } = &mut node.credential else { unreachable!() };
    *quotes = queue.clone();
    let peers = Vec::from_iter((30..49).map(|it| key(it).public()));
    let data = ReportData([0; 64]);
    let mut waiting = Vec::new();
    for (length, is_busy) in [(7, false), (8, true), (19, true)] {
        for peer in &peers[waiting.len()..length] {
            let mut place = Box::pin(queue.get(peer, &data));
            assert!((&mut place).now_or_never().is_none());
            waiting.push(place);
        }
        let Transcript { error, sent, .. } = honestly(&world.newcomer(world.machine(1)), &node);
        assert_eq!(error.map(|it| it.is_busy()), is_busy.then_some(true), "{length}");
        assert_eq!(sent[0].len() == 1, is_busy, "one that is turned away spends no quote");
        honestly(&world.device(), &node).says("admitted");
    }
}

#[test]
fn an_outline_is_taken_up_to_the_limit() {
    let mut world = World::emulated();
    world.sign(Announce { cvm: world.cvms[0], addresses: vec!["x".repeat(250 << 10)] });
    let node = world.established();
    let device = world.device();
    let record = world.records.last().unwrap();
    let identity = Identity::new(node.credential.clone(), node.replica.clone());
    let local = node.key.public();
    let remote = device.key.public();
    let channel = Channel { side: Side::Listener, exporter: [1; 32], local, remote };
    let (mut handshake, _) = Handshake::start(&identity, channel, [0; 32]);
    handshake.receive(honestly(&device, &node).sent[0][0].clone(), 0).unwrap();
    let mut send = || handshake.receive(Message::Outline(vec![record.clone()]), 0);
    (0..(128 << 20) / record.size()).for_each(|_| drop(send().unwrap()));
    assert!(send().unwrap_err().to_string().contains("128 MiB"));
}

#[test]
fn a_peer_that_has_yet_to_bring_its_records_is_not_excused_from_a_change_of_trust() {
    let mut world = World::emulated();
    let behind = world.records[..4].to_vec();
    let bot = key(100);
    let proof = consent(&bot, &world.id, &key(0).public());
    world.sign(AddBot { name: name("bot"), device: bot.public(), proof });
    let concurrent = |act: Act| {
        let record = Record::sign(&key(0), Some(world.id), vec![world.cvms[0].record()], 0, &act);
        vec![record.unwrap().raw().clone()]
    };
    let edit = concurrent(CreateProfile { name: name("other"), edits: Vec::new() }.into());
    let stop = concurrent(SetPower { cvm: world.cvms[0], power: Power::Stopped }.into());
    let moved = concurrent(Announce { cvm: world.cvms[0], addresses: Vec::new() }.into());
    for peer in [
        world.node(1, world.machine(1), &world.records, |_| {}),
        world.party(bot, Credential::Device, &world.records),
    ] {
        let meet = || {
            let node = world.node(0, world.machine(0), &behind, |_| {});
            let [_, Some(admitted)] = honestly(&peer, &node).admitted else { panic!("refused") };
            (node, admitted)
        };
        let (node, admitted) = meet();
        for (records, refusal) in
            [(&edit, None), (&moved, None), (&stop, Some(Refusal::Unknown)), (&world.records, None)]
        {
            node.replica.ingest(records.clone()).unwrap();
            assert_eq!(admitted.withdrawn(&node.replica), refusal);
        }

        // Its own records change trust too, and it may be judged at the moment when they land.
        let (node, admitted) = meet();
        let replica = &node.replica;
        replica.ingest(edit.clone()).unwrap();
        std::thread::scope(|scope| {
            let landing = scope.spawn(|| replica.ingest(world.records.clone()).unwrap());
            while !landing.is_finished() {
                assert_eq!(admitted.withdrawn(replica), None);
            }
        });
    }
}

#[test]
fn a_join_that_its_holder_has_signed_for_an_expired_invite_admits_nobody() {
    // An invite of version 1 needs no witness, and only its expiry can keep such a join out.
    for (has_recovery_key, is_expired) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let mut world = World::emulated();
        if has_recovery_key {
            let proof = consent(&key(9), &world.id, &key(0).public());
            world.sign(SetRecoveryKey { key: key(9).public(), proof, is_for_safe: false });
        }
        let expires = if is_expired { 0 } else { Time::MAX };
        let ticket = key(TICKET);
        let invite = world.sign(Invite {
            name: name("bob"),
            role: Role::Admin,
            ticket: ticket.public(),
            expires,
        });
        let node = world.established();
        let proof = consent(&ticket, &world.id, &key(5).public());
        let join = Join { invite, device: name("laptop"), proof };
        let join = Record::sign(&key(5), Some(world.id), vec![invite], 0, &join.into()).unwrap();
        world.records.push(join.raw().clone());
        let holder = world.party(key(5), Credential::Device, &world.records);
        let refusal = (has_recovery_key || is_expired).then_some(Refusal::Unknown);
        assert_eq!(honestly(&holder, &node).refusal(), refusal);
    }
}
