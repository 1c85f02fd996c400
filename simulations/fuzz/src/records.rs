//! Records and audit segments as they arrive, and whole histories whose bodies are the fuzzer's.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use ciborium::{Value, cbor};
use umbra_ledger::act::consent;
use umbra_ledger::audit::{ChainTip, Segment};
use umbra_ledger::{
    Hash, Ledger, PublicKey, Record, Signature, SigningKey, Time, cbor as wire, fuzz,
};
use umbra_rules::{Item, ProfileFile};

use crate::input::survives_cbor;
use crate::samples::{HASH, PROFILE, TEAM, founding, key, segment};

/// Starts each record of a history. Four bytes follow: its author, how far back each of two parents
/// is, and whether it is critical. Then come its kind, a space and its body.
pub(crate) const RECORD: u8 = 0xfc;
pub(crate) const HEAD: usize = 4;
const MAX_RECORDS: usize = 24;

/// A fuzzer cannot guess a hash, a key or a signature, so a body uses placeholders. 31 `#` or `@` bytes
/// and a number stand for that record's hash or that key. 62 `!` bytes and two numbers stand for one
/// key's consent to another.
const HASH_OF: u8 = b'#';
const KEY_OF: u8 = b'@';
const CONSENT_OF: u8 = b'!';

static KEYS: LazyLock<[SigningKey; 8]> = LazyLock::new(|| std::array::from_fn(|n| key(n as u8)));
static FIRST: LazyLock<Arc<Record>> = LazyLock::new(|| founding().into());
static SEGMENT: LazyLock<Segment> = LazyLock::new(segment);

/// Only signed bytes verify, and replicas fold any signed history to the same state.
pub fn check(input: &[u8]) -> bool {
    match input {
        [RECORD, script @ ..] => history(script),
        _ => forged_record(input) | forged_segment(input),
    }
}

fn forged_record(bytes: &[u8]) -> bool {
    let Ok(Ok(record)) = wire::decode(bytes).map(Record::verify) else { return false };
    assert_eq!(record.raw(), FIRST.raw());
    true
}

fn forged_segment(bytes: &[u8]) -> bool {
    let Ok(segment) = wire::decode::<Segment>(bytes) else { return false };
    segment.entries().iter().for_each(survives_cbor);
    if segment.extends(&TEAM, ChainTip::default(), 0).is_ok() {
        assert_eq!(Segment { age: None, ..segment }, *SEGMENT);
    }
    true
}

fn history(script: &[u8]) -> bool {
    let mut ledger = Ledger::new(FIRST.team());
    let mut records = vec![FIRST.clone()];
    ledger.extend([FIRST.clone()]).unwrap();
    let steps: Vec<&[u8]> = script.splitn(MAX_RECORDS, |byte| *byte == RECORD).collect();
    for step in &steps {
        let record = sign(step, &records).map(Arc::new);
        records.extend(record.filter(|record| ledger.extend([record.clone()]).is_ok()));
    }
    let team = ledger.team().unwrap();
    survives_cbor(&**team);
    for cvm in team.cvms.values() {
        team.environment(cvm, &team.compose(cvm, 0)).for_each(drop);
    }
    let expired = |now| team.retention.expired(&SEGMENT.chain, now);
    assert!(expired(Time::MAX) >= expired(0));

    let mut other = Ledger::new(FIRST.team());
    other.extend(latest_first(records.clone())).unwrap();
    let other = other.team().unwrap();
    assert_eq!(team.dispute.is_some(), other.dispute.is_some());
    if team.dispute.is_none() {
        assert_eq!(team, other);
    }
    records.len() > steps.len()
}

fn sign(step: &[u8], before: &[Arc<Record>]) -> Option<Record> {
    let ([author, mother, father, critical], rest) = step.split_first_chunk::<HEAD>()?;
    let (kind, body) = rest.split_at(rest.iter().position(|byte| *byte == b' ')?);
    let parent = |back: &u8| before[before.len() - 1 - usize::from(*back) % before.len()].hash();
    let sign = |kind, body| {
        let parents = vec![parent(mother), parent(father)];
        fuzz::sign(signer(*author), Some(FIRST.team()), parents, kind, critical % 2 == 1, body)
    };
    let record = sign(str::from_utf8(kind).ok()?, fill(&body[1..], before)).ok()?;
    let (kind, body) = fuzz::encode(record.act());
    assert_eq!(sign(kind, body).unwrap().act(), record.act());
    Some(record)
}

fn signer(number: u8) -> &'static SigningKey {
    &KEYS[usize::from(number) % KEYS.len()]
}

/// `body`, with each placeholder replaced by its value.
fn fill(body: &[u8], before: &[Arc<Record>]) -> Vec<u8> {
    let mut body = body.to_vec();
    for at in 0..body.len() {
        let after = |mark, count| body[at..].strip_prefix(&[mark; 62][..count]);
        let value = match (after(HASH_OF, 31), after(KEY_OF, 31), after(CONSENT_OF, 62)) {
            (Some([n, ..]), _, _) => before[usize::from(*n) % before.len()].hash().0.to_vec(),
            (_, Some([n, ..]), _) => signer(*n).public().0.to_vec(),
            (_, _, Some([by, to, ..])) => {
                consent(signer(*by), &FIRST.team(), &signer(*to).public()).0.to_vec()
            }
            _ => continue,
        };
        body[at..][..value.len()].copy_from_slice(&value);
    }
    body
}

/// Another order that puts parents first.
fn latest_first(mut waiting: Vec<Arc<Record>>) -> impl Iterator<Item = Arc<Record>> {
    let mut given = HashSet::new();
    std::iter::from_fn(move || {
        let is_ready = |it: &Arc<Record>| it.parents().iter().all(|parent| given.contains(parent));
        let record = waiting.remove(waiting.iter().rposition(is_ready)?);
        given.insert(record.hash());
        Some(record)
    })
}

/// A record, a segment, and short histories that cover every kind of record except a login, which needs
/// an issuer's signature. The `tickets` fuzzer covers a login's token.
pub fn seeds() -> Vec<Vec<u8>> {
    let step = |(author, kind, body): Step| {
        let head = [RECORD, author, 0, 0, 0];
        [&head, kind.as_bytes(), b" ", &wire::encode(&body.unwrap())].concat()
    };
    let histories = [charter(), settings(), profiles(), cvms()];
    let histories = histories.map(|steps| steps.into_iter().flat_map(step).collect());
    [wire::encode(FIRST.raw()), wire::encode(&*SEGMENT)].into_iter().chain(histories).collect()
}

/// An author, a kind and a body. The first step of a history is record 1.
type Step = (u8, &'static str, Result<Value, ciborium::value::Error>);

fn stand_in<const N: usize>(mark: u8, numbers: &[u8]) -> [u8; N] {
    [&vec![mark; N - numbers.len()], numbers].concat().try_into().unwrap()
}

fn record(number: u8) -> Hash {
    Hash(stand_in(HASH_OF, &[number]))
}

fn public(number: u8) -> PublicKey {
    PublicKey(stand_in(KEY_OF, &[number]))
}

fn proof(by: u8, to: u8) -> Signature {
    Signature(stand_in(CONSENT_OF, &[by, to]))
}

#[rustfmt::skip]
fn charter() -> Vec<Step> {
    vec![
        (0, "member.invite", cbor!({"name" => "bob", "role" => "admin", "ticket" => public(7), "expires" => 1})),
        (2, "device.join", cbor!({"invite" => record(1), "device" => "d", "proof" => proof(7, 2)})),
        (2, "device.invite", cbor!({"ticket" => public(7), "expires" => 1})),
        (3, "device.join", cbor!({"invite" => record(3), "device" => "d", "proof" => proof(7, 3)})),
        (2, "device.choose", cbor!({"join" => record(4)})),
        (0, "member.add-bot", cbor!({"name" => "bot", "device" => public(4), "proof" => proof(4, 0)})),
        (0, "team.threshold", cbor!({"threshold" => 2})),
        (0, "member.role", cbor!({"member" => record(6), "role" => "admin"})),
        (2, "proposal.approve", cbor!({"proposal" => record(8)})),
        (2, "member.remove", cbor!({"member" => record(0)})),
        (0, "proposal.reject", cbor!({"proposal" => record(10)})),
        (2, "device.remove", cbor!({"device" => record(4)})),
        (1, "team.recover", cbor!({
            "device" => public(5), "proof" => proof(5, 1), "device_name" => "d", "name" => "eve",
            "keep" => [record(0)], "remove" => [record(2)], "uphold" => [record(8)],
        })),
    ]
}

#[rustfmt::skip]
fn settings() -> Vec<Step> {
    vec![
        (0, "team.staleness", cbor!({"limit" => 3600})),
        (0, "team.tcb", cbor!({"policy" => umbra_ledger::TcbPolicy::default()})),
        (0, "team.pccs", cbor!({"url" => "https://a.test"})),
        (0, "team.sandbox", cbor!({"recipe" => {"packages" => ["git"]}})),
        (0, "team.idle-stop", cbor!({"after" => 3600})),
        (0, "team.retention", cbor!({"seconds" => 86_400})),
        (0, "team.log-budget", cbor!({"hourly" => 1000})),
        (0, "quota.set", cbor!({"member" => record(0), "cvms" => 1})),
        (0, "image.trust", cbor!({"image" => "new", "measurements" => "emulated"})),
        (0, "image.distrust", cbor!({"image" => "image"})),
        (0, "host.add", cbor!({"name" => "h", "address" => "", "key" => public(2), "sealing" => HASH})),
        (0, "team.default-host", cbor!({"host" => record(11)})),
        (0, "host.remove", cbor!({"host" => record(11)})),
        (0, "team.sign-on", cbor!({"setting" => {"issuer" => {"url" => "a", "keys" => ["{}"]}}})),
        (0, "team.sign-on", cbor!({"setting" => {"allowed" => [{"domain" => "a.test"}]}})),
    ]
}

#[rustfmt::skip]
fn profiles() -> Vec<Step> {
    let items = ProfileFile::parse(PROFILE.as_bytes()).unwrap().items;
    let put = |item: &Item| umbra_ledger::act::Edit::put(item.clone());
    let edits: Vec<_> = items.values().map(put).collect();
    vec![
        (0, "profile.create", cbor!({"name" => "work", "edits" => edits})),
        (0, "profile.edit", cbor!({"profile" => record(1), "edits" => [{"remove" => {"rule" => "no"}}]})),
        (0, "profile.access", cbor!({"profile" => record(1), "member" => record(0), "allowed" => true})),
        (0, "cvm.launch", launch("dev")),
        (0, "cvm.attach", cbor!({"cvm" => record(4), "profiles" => [record(1)], "attached" => true})),
        (0, "cvm.allow", cbor!({"cvm" => record(4), "rule" => {"id" => "a", "scheme" => "https", "host" => "*"}, "until" => 1})),
        (0, "profile.delete", cbor!({"profile" => record(1)})),
    ]
}

#[rustfmt::skip]
fn cvms() -> Vec<Step> {
    let sealed = cbor!({"encapsulated" => HASH, "ciphertext" => HASH}).unwrap();
    let seal = cbor!({"to" => HASH, "node" => public(2), "sealed" => sealed}).unwrap();
    let binding = cbor!({"name" => "token", "hosts" => ["a.test"], "headers" => ["x"], "environment" => {"A" => "b"}});
    let evidence = umbra_ledger::Evidence::default();
    vec![
        (0, "cvm.launch", launch("gateway")),
        (2, "cvm.enrol", cbor!({"cvm" => record(1), "sealing" => HASH, "evidence" => evidence, "proof" => proof(7, 2)})),
        (2, "cvm.announce", cbor!({"cvm" => record(1), "addresses" => ["/ip4/127.0.0.1/tcp/1"]})),
        (2, "cvm.keep", cbor!({"cvm" => record(1), "kept" => [{"keeper" => public(0), "sealed" => sealed}]})),
        (0, "secret.set", cbor!({"binding" => binding.unwrap(), "seals" => [seal], "images" => [HASH]})),
        (0, "secret.accept", cbor!({"images" => [record(0)]})),
        (2, "secret.reseal", cbor!({"seals" => [[record(5), seal]]})),
        (0, "secret.remove", cbor!({"name" => "token"})),
        (0, "cvm.launch", launch("dev")),
        (0, "cvm.share", cbor!({"cvm" => record(9), "member" => record(0), "shared" => true})),
        (0, "cvm.update", cbor!({"cvm" => record(9), "image" => "image", "size" => {"cpus" => 2}})),
        (2, "cvm.idle", cbor!({"enrolment" => record(2)})),
        (0, "cvm.power", cbor!({"cvm" => record(1), "power" => "terminated"})),
    ]
}

fn launch(role: &str) -> Result<Value, ciborium::value::Error> {
    cbor!({
        "name" => role, "role" => role, "image" => "image", "provider" => "local", "size" => {},
        "profiles" => [], "ticket" => public(7), "kept" => [],
    })
}
