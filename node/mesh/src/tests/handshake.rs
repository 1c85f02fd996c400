//! The handshake without sockets: which peers are admitted, and what a refused peer was sent.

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
use crate::attested::handshake::{Channel, Handshake, Side, Step};
use crate::attested::identity::Identity;
use crate::attested::messages::{Message, Proof};
use crate::{Admitted, Refusal};

const DAY: Time = 86_400_000;

/// The outcome of a handshake: the first error, if any, and what each side had sent by then.
struct Transcript {
    error: Option<MeshError>,
    sent: [Vec<Message>; 2],
    /// The peer that each side admitted.
    admitted: [Option<Admitted>; 2],
}

/// Runs a handshake. `forge` may replace the evidence of the dialer (0) or the listener (1).
fn connect_with(
    peers: [&TestPeer; 2],
    exporters: [u8; 2],
    forge: impl Fn(usize) -> Option<Evidence>,
) -> Transcript {
    connect_as(&peers.map(identity), peers, exporters, forge)
}

fn identity(peer: &TestPeer) -> Identity {
    Identity::new(peer.credential.clone(), peer.replica.clone())
}

fn connect_as(
    identities: &[Identity; 2],
    peers: [&TestPeer; 2],
    exporters: [u8; 2],
    forge: impl Fn(usize) -> Option<Evidence>,
) -> Transcript {
    let mut handshakes = Vec::new();
    let mut steps = VecDeque::new();
    for (at, side) in [Side::Dialer, Side::Listener].into_iter().enumerate() {
        let local = peers[at].key.public();
        let remote = peers[1 - at].key.public();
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
            Step::Quote(data, proof) => {
                let honest = || peers[from].machine.as_ref().unwrap().evidence(&data);
                Message::Proof(Proof { evidence: forge(from).unwrap_or_else(honest), ..proof })
            }
            Step::Keep(collateral) => {
                peers[from].replica.collateral().keep(&collateral).unwrap();
                continue;
            }
            Step::Admit(peer, _) => {
                admitted[from] = Some(peer);
                continue;
            }
        };
        sent[from].push(message.clone());
        match handshakes[1 - from].receive(message, peers[1 - from].replica.now()) {
            Ok(next) => steps.extend(next.into_iter().map(|step| (1 - from, step))),
            Err(refusal) => error = Some(refusal),
        }
    }
    assert_eq!(admitted.iter().flatten().count(), if error.is_none() { 2 } else { 0 });
    assert!(!reveals(&cbor::encode(&sent)), "no handshake carries a profile or a secret");
    Transcript { error, sent, admitted }
}

fn listen<'a>(identity: &'a Identity, node: &TestPeer, dialer: &TestPeer) -> Handshake<'a> {
    let local = node.key.public();
    let remote = dialer.key.public();
    let channel = Channel { side: Side::Listener, exporter: [1; 32], local, remote };
    Handshake::start(identity, channel, [0; 32]).0
}

fn connect(dialer: &TestPeer, listener: &TestPeer) -> Transcript {
    connect_with([dialer, listener], [1, 1], |_| None)
}

impl Transcript {
    fn refusal(&self) -> Option<Refusal> {
        self.error.as_ref().map(|error| match error {
            MeshError::NotAdmitted(refusal) => refusal.clone(),
            other => panic!("{other}"),
        })
    }

    #[track_caller]
    fn assert_outcome(&self, expected: &str) {
        let message = self.refusal().map_or("admitted".into(), |refusal| refusal.to_string());
        assert!(message.contains(expected), "{expected:?} is not in {message:?}");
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
    let team = TestTeam::emulated();
    let node = team.established();
    let not_bound = Some(Refusal::from(Rejection::NotBound));
    let peer = team.newcomer(team.machine(1));
    for dialer in [&peer, &team.device()] {
        let first = connect(dialer, &node);
        assert_eq!(first.refusal(), None);
        let replay = |side| first.evidence(side).filter(|_| side == 1);
        assert_eq!(connect_with([dialer, &node], [2, 2], replay).refusal(), not_bound);
        assert_eq!(connect_with([dialer, &node], [1, 1], replay).refusal(), None);
        // A machine in the middle has one TLS session with each end.
        assert_eq!(connect_with([dialer, &node], [1, 2], |_| None).refusal(), not_bound);
    }
    let first = connect(&peer, &node);
    assert_eq!(
        connect_with([&peer, &node], [2, 2], |side| first.evidence(side)).refusal(),
        not_bound
    );
    assert_eq!(connect_with([&peer, &node], [1, 1], |_| first.evidence(0)).refusal(), not_bound);
}

#[test]
fn a_device_resumes_only_with_the_same_boot_and_while_its_quote_would_pass() {
    let mut team = TestTeam::emulated();
    let device = team.device();
    let node = team.established();
    let peers = [&device, &node];
    let mut identities = peers.map(identity);
    let cache = umbra_store::QuoteCache(device.folder.path().join("quotes"));
    identities[0].quotes.set(cache.clone()).unwrap();
    let is_quoted = |identities: &[Identity; 2], exporter| {
        let transcript = connect_as(identities, peers, [exporter; 2], |_| None);
        transcript.assert_outcome("admitted");
        !transcript.evidence(1).unwrap().quote.is_empty()
    };
    assert_eq!([1, 2, 3].map(|it| is_quoted(&identities, it)), [true, false, false]);

    // A machine in the middle has one TLS session with each end.
    assert!(connect_as(&identities, peers, [4, 5], |_| None).refusal().is_some());
    assert_eq!([6, 7].map(|it| is_quoted(&identities, it)), [true, false]);

    identities[1] = identity(&node);
    assert_eq!([8, 9].map(|it| is_quoted(&identities, it)), [true, false], "it has rebooted");

    let stored = cache.get(&node.key.public()).unwrap();
    cache
        .set(&node.key.public(), &umbra_store::VerifiedQuote { time: stored.time - DAY, ..stored });
    assert_eq!([10, 11].map(|it| is_quoted(&identities, it)), [true, false], "it was too old");

    team.sign(DistrustImage { image: name("umbra") });
    device.replica.ingest(team.records.clone()).unwrap();
    assert!(connect_as(&identities, peers, [12; 2], |_| None).refusal().is_some());
}

#[test]
fn a_node_that_is_not_what_the_ledger_says_is_refused_in_either_direction_and_costs_no_quote() {
    let team = TestTeam::emulated();
    let other = TestTeam::new(Attestation::Emulated, Measurements::Registers([].into()));
    let node = team.established();
    let dev = CvmRole::Dev;
    let flawed = |flaw| team.newcomer(team.boot(1, dev, "umbra", Some(flaw)));
    let enrolled = |tamper: &dyn Fn(&mut Enrol)| team.node(1, team.machine(1), &[], tamper);
    let own_consent = consent(&key(7), &team.id, &key(2).public());
    for (peer, expected) in [
        (team.newcomer(team.machine(1)), "admitted"),
        (flawed(Defect::Debug), "it is a debug TD"),
        (flawed(Defect::Revoked), "is revoked"),
        (flawed(Defect::OutOfDate), "its TCB status is OutOfDate"),
        (team.newcomer(team.boot(1, dev, "tampered", None)), "not running the trusted image"),
        (
            team.newcomer(team.boot(1, CvmRole::Gateway, "umbra", None)),
            "in the role that its record names",
        ),
        (team.newcomer(team.machine(0)), "another CVM"),
        (team.newcomer(other.machine(1)), "not from this team's emulator"),
        (other.established(), "another team"),
        (enrolled(&|enrol| enrol.proof = own_consent), "not one that the team knows"),
        (enrolled(&|enrol| enrol.evidence = Arc::default()), "is not a TDX quote"),
        (enrolled(&|enrol| enrol.sealing = Some(SealingKey([1; 32]))), "other keys"),
    ] {
        let transcript = connect(&peer, &node);
        transcript.assert_outcome(expected);
        assert_eq!(transcript.evidence(1).is_some(), expected == "admitted");
        connect(&node, &peer).assert_outcome(expected);
    }
}

#[test]
fn a_host_that_has_the_boot_ticket_and_no_quote_gains_nothing_from_an_enrolment_in_the_ledger() {
    let mut team = TestTeam::emulated();
    let host = team.node(1, team.machine(1), &[], |enrol| enrol.evidence = Arc::default());
    let Credential::Node { enrolment, .. } = &host.credential else { unreachable!() };
    team.records.push(enrolment.clone());
    let without_quote = |side| (side == 0).then(Evidence::default);
    connect_with([&host, &team.established()], [1, 1], without_quote)
        .assert_outcome("is not a TDX quote");
}

#[test]
fn a_stranger_is_shown_no_record_and_a_device_cannot_pose_as_a_node() {
    let team = TestTeam::emulated();
    let stranger = team.peer(key(5), Credential::Device, &team.records[..1]);
    let stranger = connect(&stranger, &team.established());
    assert_eq!(stranger.refusal(), Some(Refusal::CvmUnknown));
    assert!(!stranger.sent[1].iter().any(|message| matches!(message, Message::Redacted(_))));
    assert_eq!(connect(&team.device(), &team.device()).refusal(), Some(Refusal::NotANode));
}

fn boot_of(machine: &Emulator) -> BootRegisters {
    Claims::read(&machine.evidence(&ReportData([0; 64])).quote).unwrap().boot
}

#[test]
fn a_tdx_team_never_accepts_an_emulated_quote() {
    // This holds even if an admin trusts the exact registers that the emulator reports.
    let registers = Measurements::Registers(
        [(CvmRole::Dev, vec![boot_of(&TestTeam::emulated().machine(0))])].into(),
    );
    for (attestation, expected) in
        [(Attestation::Emulated, "admitted"), (Attestation::Tdx, "not from Intel's hardware")]
    {
        let team = TestTeam::new(attestation, registers.clone());
        connect(&team.device(), &team.established()).assert_outcome(expected);
        connect(&team.newcomer(team.machine(1)), &team.established()).assert_outcome(expected);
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
        vec![boot_of(&TestTeam::emulated().machine(0).measuring(log(1, &[]).as_bytes()).unwrap())];
    let compose = [(CvmRole::Dev, template.clone())].into();
    let team = TestTeam::new(
        Attestation::Emulated,
        Measurements::Dstack { os, compose, key_provider: "kms".into() },
    );
    let [own, others] = team
        .cvms
        .map(|cvm| Sha256::digest(template.replace(BOOT_MARK, &format!("{}.{cvm}", team.id))));
    let ready = ("system-ready", &b""[..]);
    let kms = ("key-provider", &b"kms"[..]);
    for (log, expected) in [
        (log(1, &[("compose-hash", &own), kms, ready, ("later", b"")]), "admitted"),
        (log(2, &[("compose-hash", &own), kms, ready]), "the registers of its OS are"),
        (log(1, &[("compose-hash", &others), kms, ready]), "not running the trusted image"),
        (
            log(1, &[("compose-hash", b"other"), kms, ready, ("compose-hash", &own)]),
            "not running the trusted image",
        ),
        (log(1, &[("compose-hash", &own), ("key-provider", b"own"), ready, kms]), "key service"),
    ] {
        let machine = team.machine(0).measuring(log.as_bytes()).unwrap();
        connect(&team.device(), &team.node(0, machine, &team.records, |_| {}))
            .assert_outcome(expected);
    }
}

/// Gives `peer` collateral that was signed `age` days ago and lasts for thirty.
fn give(peer: &TestPeer, age: Time, evaluation: u32, finding: Option<Defect>) -> usize {
    let team = peer.replica.id();
    let issued = peer.replica.now() - age * DAY;
    let json = Emulator::collateral(
        &team,
        &Edition { issued, expires: issued + 30 * DAY, evaluation, finding },
    );
    let collateral =
        Collateral::authenticate(&Root::emulated(&team), Document::from_json(&json).unwrap());
    peer.replica.collateral().keep(&collateral.unwrap()).unwrap()
}

#[test]
fn models_whose_collateral_is_missing_are_noted_up_to_the_limit() {
    let team = TestTeam::emulated();
    let device = team.device();
    let node = team.established();
    assert_eq!((give(&device, 90, 2, None), give(&node, 90, 2, None)), (4, 4));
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
        identities[0].missed_models.send_replace((0..others).map(other).collect());
        connect_as(&identities, [&device, &node], [1, 1], |_| None).assert_outcome("has expired");
        assert_eq!(identities[0].missed_models.borrow().contains(&model), is_noted);
    }
}

#[test]
fn whoever_was_away_gets_fresh_collateral_in_the_handshake_and_old_collateral_undoes_nothing() {
    let team = TestTeam::emulated();
    let away = team.device();
    let node = team.established();
    assert_eq!((give(&away, 90, 2, None), give(&node, 40, 2, None)), (4, 4));
    connect(&away, &node).assert_outcome("the collateral has expired");
    give(&node, 2, 2, None);
    connect(&away, &node).assert_outcome("admitted");
    assert_eq!(away.replica.collateral().get(), node.replica.collateral().get());

    give(&away, 1, 3, Some(Defect::OutOfDate));
    connect(&away, &node).assert_outcome("OutOfDate");
    // An old evaluation with a new date updates only the revocation lists.
    assert_eq!(give(&away, 0, 2, None), 2);
    connect(&away, &node).assert_outcome("OutOfDate");
}

#[test]
fn an_early_evaluation_that_is_not_renewed_is_replaced_in_its_last_week() {
    let device = TestTeam::emulated().device();
    give(&device, 24, 3, None);
    assert_eq!((give(&device, 2, 2, None), give(&device, 0, 2, None)), (2, 4));
}

#[test]
fn concurrent_tcb_policies_accept_only_what_both_do() {
    let mut team = TestTeam::emulated();
    let fork = team.records.clone();
    let lenient = [TcbStatus::UpToDate, TcbStatus::OutOfDate];
    let judge = |team: &TestTeam| {
        connect(
            &team.newcomer(team.boot(1, CvmRole::Dev, "umbra", Some(Defect::OutOfDate))),
            &team.established(),
        )
    };
    team.sign(SetTcbPolicy {
        policy: TcbPolicy { statuses: lenient.into(), ..TcbPolicy::default() },
    });
    judge(&team).assert_outcome("admitted");
    let one_side = std::mem::replace(&mut team.records, fork);
    team.sign(SetTcbPolicy { policy: TcbPolicy { interval: 60, ..TcbPolicy::default() } });
    team.records.extend(one_side.last().cloned());
    judge(&team).assert_outcome("OutOfDate");
}

#[test]
fn a_new_node_that_gets_the_ledger_from_another_in_mid_handshake_knows_the_device() {
    let team = TestTeam::emulated();
    let device = team.device();
    let node = team.newcomer(team.machine(1));
    let identity = identity(&node);
    let mut early = listen(&identity, &node, &device);
    node.replica.ingest(team.records.clone()).unwrap();

    let [message, _] = connect_with([&device, &node], [1, 1], |_| None).sent;
    let steps = message.into_iter().flat_map(|it| early.receive(it, node.replica.now()).unwrap());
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
    let team = TestTeam::emulated();
    let mut node = team.established();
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
        let Transcript { error, sent, .. } = connect(&team.newcomer(team.machine(1)), &node);
        assert_eq!(error.map(|it| it.is_busy()), is_busy.then_some(true), "{length}");
        assert_eq!(sent[0].len() == 1, is_busy, "a peer that is turned away makes no quote");
        connect(&team.device(), &node).assert_outcome("admitted");
    }
}

#[test]
fn a_redacted_ledger_is_accepted_up_to_the_limit() {
    let mut team = TestTeam::emulated();
    team.sign(Announce { cvm: team.cvms[0], addresses: vec!["x".repeat(250 << 10)] });
    let node = team.established();
    let device = team.device();
    let record = team.records.last().unwrap();
    let identity = identity(&node);
    let mut handshake = listen(&identity, &node, &device);
    handshake.receive(connect(&device, &node).sent[0][0].clone(), 0).unwrap();
    let mut send = || handshake.receive(Message::Redacted(vec![record.clone()]), 0);
    (0..(128 << 20) / record.size()).for_each(|_| drop(send().unwrap()));
    assert!(send().unwrap_err().to_string().contains("128 MiB"));
}

#[test]
fn a_change_of_trust_ends_the_grace_period_of_a_peer_whose_records_are_not_synced() {
    let mut team = TestTeam::emulated();
    let behind = team.records[..4].to_vec();
    let bot = key(100);
    let proof = consent(&bot, &team.id, &key(0).public());
    team.sign(AddBot { name: name("bot"), device: bot.public(), proof });
    let concurrent = |act: Act| {
        let record = Record::sign(&key(0), Some(team.id), vec![team.cvms[0].record()], 0, &act);
        vec![record.unwrap().raw().clone()]
    };
    let edit = concurrent(CreateProfile { name: name("other"), edits: Vec::new() }.into());
    let stop = concurrent(SetPower { cvm: team.cvms[0], power: Power::Stopped }.into());
    let moved = concurrent(Announce { cvm: team.cvms[0], addresses: Vec::new() }.into());
    for peer in [
        team.node(1, team.machine(1), &team.records, |_| {}),
        team.peer(bot, Credential::Device, &team.records),
    ] {
        let meet = || {
            let node = team.node(0, team.machine(0), &behind, |_| {});
            let [_, Some(admitted)] = connect(&peer, &node).admitted else { panic!("refused") };
            (node, admitted)
        };
        let (node, admitted) = meet();
        for (records, refusal) in
            [(&edit, None), (&moved, None), (&stop, Some(Refusal::Unknown)), (&team.records, None)]
        {
            node.replica.ingest(records.clone()).unwrap();
            assert_eq!(admitted.withdrawn(&node.replica), refusal);
        }

        // The peer's own records also change trust, and it may be checked just as they are stored.
        let (node, admitted) = meet();
        let replica = &node.replica;
        replica.ingest(edit.clone()).unwrap();
        std::thread::scope(|scope| {
            let storing = scope.spawn(|| replica.ingest(team.records.clone()).unwrap());
            while !storing.is_finished() {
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
        let mut team = TestTeam::emulated();
        if has_recovery_key {
            let proof = consent(&key(9), &team.id, &key(0).public());
            team.sign(SetRecoveryKey { key: key(9).public(), proof, is_for_safe: false });
        }
        let expires = if is_expired { 0 } else { Time::MAX };
        let ticket = key(TICKET);
        let invite = team.sign(Invite {
            name: name("bob"),
            role: Role::Admin,
            ticket: ticket.public(),
            expires,
        });
        let node = team.established();
        let proof = consent(&ticket, &team.id, &key(5).public());
        let join = Join { invite, device: name("laptop"), proof };
        let join = Record::sign(&key(5), Some(team.id), vec![invite], 0, &join.into()).unwrap();
        team.records.push(join.raw().clone());
        let holder = team.peer(key(5), Credential::Device, &team.records);
        let refusal = (has_recovery_key || is_expired).then_some(Refusal::Unknown);
        assert_eq!(connect(&holder, &node).refusal(), refusal);
    }
}
