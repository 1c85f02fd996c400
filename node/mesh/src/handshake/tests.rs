use std::collections::VecDeque;

use tempfile::TempDir;
use umbra_attest::{Emulator, Flaw, Quoter, Rejection, enrolment_report_data};
use umbra_ledger::act::*;
use umbra_ledger::{CvmId, SigningKey, cbor};

use super::*;

const NOW: Time = 1_800_000_000_000;

/// A team whose admin has signed for two dev CVMs and has made a profile.
struct World {
    records: Vec<RawRecord>,
    id: TeamId,
    cvms: [CvmId; 2],
}

struct Party {
    key: PublicKey,
    identity: Identity,
    _folder: TempDir,
}

fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&[seed; 32])
}

fn name(text: &str) -> umbra_rules::Name {
    text.parse().unwrap()
}

impl World {
    fn new(attestation: Attestation) -> Self {
        let images = [(name("umbra"), Measurements::Emulated)].into();
        let (founder, device, recovery) = (name("alice"), name("laptop"), key(9).public());
        let found = Found { name: name("team"), attestation, founder, device, recovery, images };
        let mut records = vec![Record::sign(&key(0), None, Vec::new(), 0, &found.into()).unwrap()];
        let launch = |cvm| Launch {
            name: name(cvm),
            role: CvmRole::Dev,
            image: name("umbra"),
            provider: name("manual"),
            size: Size::default(),
            profiles: [].into(),
            ticket: key(8).public(),
        };
        let profile = CreateProfile { name: name("confidential"), edits: Vec::new() };
        for act in [profile.into(), launch("a").into(), launch("b").into()] {
            let parents = vec![records[records.len() - 1].hash()];
            records.push(Record::sign(&key(0), Some(records[0].hash()), parents, 0, &act).unwrap());
        }
        let (id, cvms) = (records[0].hash(), [records[2].hash(), records[3].hash()]);
        Self { records: records.iter().map(|record| record.raw().clone()).collect(), id, cvms }
    }

    fn party(&self, key: &SigningKey, credential: Credential, records: &[RawRecord]) -> Party {
        let folder = TempDir::new().unwrap();
        let replica = Arc::new(Replica::open(folder.path(), self.id).unwrap());
        replica.absorb(records.to_vec()).unwrap();
        let identity = Identity {
            credential,
            replica,
            judge: Judge::new(self.id),
            dismissed: Default::default(),
        };
        Party { key: key.public(), identity, _folder: folder }
    }

    fn device(&self, seed: u8) -> Party {
        self.party(&key(seed), Credential::Device, &self.records)
    }

    fn machine(&self, cvm: usize) -> Emulator {
        Emulator::boot(&self.id, &self.cvms[cvm], CvmRole::Dev, &name("umbra"), None)
    }

    /// A node that has no ledger yet, and enrols for `cvm` with the key `ticket`.
    fn newcomer(&self, cvm: usize, machine: Emulator, ticket: u8) -> Party {
        self.node(cvm, machine, ticket, &[])
    }

    fn node(&self, cvm: usize, machine: Emulator, ticket: u8, records: &[RawRecord]) -> Party {
        let (own, cvm) = (key(1 + cvm as u8), self.cvms[cvm]);
        let quote = machine.quote(&enrolment_report_data(&self.id, &own.public(), None)).unwrap();
        let enrol = Enrol {
            cvm,
            sealing: None,
            quote,
            proof: consent(&key(ticket), &self.id, &own.public()),
        };
        let enrolment =
            Record::sign(&own, Some(self.id), vec![cvm], 0, &enrol.into()).unwrap().raw().clone();
        self.party(&own, Credential::Node { enrolment, quoter: Arc::new(machine) }, records)
    }

    fn established(&self) -> Party {
        self.node(0, self.machine(0), 8, &self.records)
    }
}

/// How a connection went: the first error if there was one, and what each side had sent by then.
struct Transcript {
    error: Option<MeshError>,
    sent: [Vec<Message>; 2],
}

/// Runs a handshake. `quote` may replace the quote of the dialer (0) or the listener (1).
fn connect(
    parties: [&Party; 2],
    exporters: [u8; 2],
    quote: impl Fn(usize) -> Option<Vec<u8>>,
) -> Transcript {
    let (mut handshakes, mut steps) = (Vec::new(), VecDeque::new());
    for (at, side) in [Side::Dialer, Side::Listener].into_iter().enumerate() {
        let channel = Channel {
            side,
            exporter: [exporters[at]; 32],
            local: parties[at].key,
            remote: parties[1 - at].key,
        };
        // The nonces repeat, so that only the exporter tells one connection from another.
        let (handshake, first) = Handshake::start(&parties[at].identity, channel, [0; 32]);
        handshakes.push(handshake);
        steps.extend(first.into_iter().map(|step| (at, step)));
    }
    let (mut sent, mut admitted) = ([Vec::new(), Vec::new()], 0);
    while let Some((from, step)) = steps.pop_front() {
        let message = match (step, &parties[from].identity.credential) {
            (Step::Send(message), _) => message,
            (Step::Quote(data), Credential::Node { quoter, .. }) => {
                Message::Proof(quote(from).unwrap_or_else(|| quoter.quote(&data).unwrap()))
            }
            _ => {
                admitted += 1;
                continue;
            }
        };
        sent[from].push(message.clone());
        match handshakes[1 - from].receive(message, NOW) {
            Ok(next) => steps.extend(next.into_iter().map(|step| (1 - from, step))),
            Err(error) => return Transcript { error: Some(error), sent },
        }
    }
    assert_eq!(admitted, 2);
    Transcript { error: None, sent }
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

    fn quote(&self, side: usize) -> Option<Vec<u8>> {
        self.sent[side]
            .iter()
            .find_map(|it| if let Message::Proof(quote) = it { Some(quote.clone()) } else { None })
    }
}

#[test]
fn a_quote_that_is_replayed_relayed_or_reflected_is_refused_by_nodes_and_devices_alike() {
    let world = World::new(Attestation::Emulated);
    let (node, not_bound) = (world.established(), Some(Refusal::from(Rejection::NotBound)));
    let peer = world.newcomer(1, world.machine(1), 8);
    for dialer in [&peer, &world.device(0)] {
        let first = honestly(dialer, &node);
        assert_eq!(first.refusal(), None);
        let replay = |side| first.quote(side).filter(|_| side == 1);
        assert_eq!(connect([dialer, &node], [2, 2], replay).refusal(), not_bound);
        assert_eq!(connect([dialer, &node], [1, 1], replay).refusal(), None);
        // A machine in the middle has one TLS session with each end.
        assert_eq!(connect([dialer, &node], [1, 2], |_| None).refusal(), not_bound);
    }
    let first = honestly(&peer, &node);
    assert_eq!(connect([&peer, &node], [2, 2], |side| first.quote(side)).refusal(), not_bound);
    assert_eq!(connect([&peer, &node], [1, 1], |_| first.quote(0)).refusal(), not_bound);
}

#[test]
fn a_node_that_is_not_what_the_ledger_says_is_refused_and_shown_no_profile() {
    let world = World::new(Attestation::Emulated);
    let (node, cvm, image) = (world.established(), world.cvms[1], name("umbra"));
    let boot = |role, image: &str, flaw| Emulator::boot(&world.id, &cvm, role, &name(image), flaw);
    let other_image = Refusal::from(Rejection::OtherImage(image));
    for (machine, ticket, refusal) in [
        (world.machine(1), 8, None),
        (boot(CvmRole::Dev, "tampered", None), 8, Some(other_image.clone())),
        (boot(CvmRole::Gateway, "umbra", None), 8, Some(other_image)),
        (world.machine(0), 8, Some(Rejection::OtherCvm.into())),
        (world.machine(1), 7, Some(Refusal::Unknown)),
    ] {
        let transcript = honestly(&world.newcomer(1, machine, ticket), &node);
        assert_eq!(transcript.refusal(), refusal);
        assert_eq!(
            transcript.quote(1).is_some(),
            refusal.is_none(),
            "a refused peer costs no quote"
        );
        assert!(!String::from_utf8_lossy(&cbor::encode(&transcript.sent)).contains("confidential"));
    }
    let debuggable =
        honestly(&world.newcomer(1, boot(CvmRole::Dev, "umbra", Some(Flaw::Debug)), 8), &node);
    assert!(matches!(debuggable.refusal(), Some(Refusal::Attestation(Rejection::Quote(_)))));
}

#[test]
fn a_stranger_is_shown_no_record_and_a_device_cannot_pose_as_a_node() {
    let world = World::new(Attestation::Emulated);
    let stranger = honestly(
        &world.party(&key(5), Credential::Device, &world.records[..1]),
        &world.established(),
    );
    assert_eq!(stranger.refusal(), Some(Refusal::Unknown));
    assert!(!stranger.sent[1].iter().any(|message| matches!(message, Message::Outline(_))));
    assert_eq!(honestly(&world.device(0), &world.device(0)).refusal(), Some(Refusal::NotANode));
}

#[test]
fn a_tdx_team_never_accepts_an_emulated_quote() {
    for (attestation, admitted) in [(Attestation::Emulated, true), (Attestation::Tdx, false)] {
        let world = World::new(attestation);
        assert_eq!(honestly(&world.device(0), &world.established()).refusal().is_none(), admitted);
    }
}
