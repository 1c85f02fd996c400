//! What attestation reads: event logs, quotes, endorsements, compose files, collateral, and an image's measurements and lock.

use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::json;
use umbra_attest::{
    Claims, Collateral, Document, Edition, Emulator, EventLog, Firmware, MeasurementsFile, Model,
    ReportData, Root, check_compose,
};
use umbra_images::Lock;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{Evidence, Platform, Register48, Time, cbor};

use crate::input::canonical;
use crate::samples::{CVM, TEAM, parsed};

const NOW: Time = 1_800_000_000_000;
const REGISTER: Register48 = Register48([1; 48]);
const CCEL_SIGNATURE: &[u8] = b"Spec ID Event03\0";
const COMPOSE: &str = r#"{"docker_compose_file": "trusted", "kms_enabled": true}"#;
/// A larger seed would slow every run.
const MAX_SEED: usize = 32 << 10;

/// An emulated machine that booted as [`dstack_log`] says.
struct Genuine {
    root: Root,
    quote: Vec<u8>,
    claims: Claims,
    /// Collateral that is newer than the root's own, so that quotes are verified against it.
    documents: Vec<Document>,
    collateral: Collateral,
}

static GENUINE: LazyLock<Genuine> = LazyLock::new(|| {
    let machine = Emulator::boot(&TEAM, &CVM, CvmRole::Dev, &parsed("image"), None);
    let quote = machine.measuring(&dstack_log()).unwrap().evidence(&ReportData([2; 64])).quote;
    let issue = Edition { issued: NOW - 1000, evaluation: 2, ..Edition::default() };
    let documents = Document::from_json(&Emulator::collateral(&TEAM, &issue)).unwrap();
    let root = Root::emulated(&TEAM);
    let claims = Claims::read(&quote).unwrap();
    let collateral = Collateral::authenticate(&root, documents.clone()).unwrap();
    Genuine { root, quote, claims, documents, collateral }
});

/// Passes the input to each parser. None may accept anything that was not measured or signed.
pub fn check(input: &[u8]) -> bool {
    let text = str::from_utf8(input).unwrap_or_default();
    firmware(input);
    event_log(input) | quote(input) | compose(text) | collateral(input, text) | image(text)
}

fn firmware(bytes: &[u8]) {
    let evidence =
        Evidence { firmware_log: bytes.into(), endorsement: bytes.into(), ..Evidence::default() };
    let platform = Firmware::of(&GENUINE.claims.boot, &evidence, NOW).platform();
    assert!(matches!(platform, Platform::Exact { .. }), "an endorsement was forged");
}

/// A compose file that passes runs the trusted containers, and nothing else.
fn compose(text: &str) -> bool {
    if check_compose(COMPOSE, text).is_err() {
        return false;
    }
    let fields: serde_json::Value = serde_json::from_str(text).unwrap();
    assert_eq!(fields["docker_compose_file"], "trusted");
    assert!(fields.get("pre_launch_script").is_none_or(|it| it == ""));
    true
}

fn event_log(bytes: &[u8]) -> bool {
    let Ok(log) = EventLog::read(bytes) else { return false };
    let respelled = match str::from_utf8(bytes) {
        _ if bytes.get(32..).is_some_and(|rest| rest.starts_with(CCEL_SIGNATURE)) => {
            [bytes, &[0xff; 8]].concat()
        }
        Ok(text) => {
            let marked = format!("\u{feff}{}", text.strip_prefix('\u{feff}').unwrap_or(text));
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect()
        }
        _ => bytes.to_vec(),
    };
    assert_eq!(format!("{:?}", EventLog::read(&respelled).unwrap()), format!("{log:?}"));
    if let Ok(replayed) = log.replay(&GENUINE.claims) {
        assert_eq!(replayed.at_boot("compose-hash"), Some(&[0xab][..]));
        assert_eq!(replayed.at_boot("key-provider"), None, "the app has spoken for the boot");
    }
    true
}

fn quote(bytes: &[u8]) -> bool {
    let Ok(claims) = Claims::read(bytes) else { return false };
    if let Ok(report) = GENUINE.root.verify(bytes, &GENUINE.collateral, NOW) {
        assert_eq!((&report.claims, &claims), (&GENUINE.claims, &GENUINE.claims));
    }
    Model::of_quote(bytes).is_ok()
}

/// Any peer may relay collateral, so a corrupted copy must never be stored.
fn collateral(bytes: &[u8], text: &str) -> bool {
    let documents = cbor::decode(bytes).map(|one| vec![one]).or_else(|_| Document::from_json(text));
    let Ok(Ok(kept)) = documents.map(|it| Collateral::authenticate(&GENUINE.root, it)) else {
        return false;
    };
    assert!(kept.stamps().iter().all(|stamp| GENUINE.collateral.stamps().contains(stamp)));
    if kept.beyond(&[]).iter().any(|it| !GENUINE.collateral.beyond(&[]).contains(it)) {
        GENUINE.root.verify(&GENUINE.quote, &kept, NOW).unwrap();
    }
    true
}

fn image(text: &str) -> bool {
    let file = text.parse::<MeasurementsFile>().inspect(|file| {
        assert_eq!(&parsed::<MeasurementsFile>(&json!(file).to_string()), file);
        assert!(file.on(&[Platform::Exact { mrtd: REGISTER, rtmr0: REGISTER }].into()).is_some());
    });
    let lock = text.parse::<Lock>().map(|lock| lock.to_string());
    let lock = lock.inspect(|shown| assert_eq!(&parsed::<Lock>(shown).to_string(), shown));
    file.is_ok() | lock.is_ok() | canonical::<Platform>(text).is_some()
}

/// One of each, and the quotes and logs of real hardware if `UMBRA_TEST_DATA` has them.
pub fn seeds() -> Vec<Vec<u8>> {
    let registers = json!([{"rtmr1": REGISTER, "rtmr2": REGISTER}]);
    let expected = json!({"firmware": REGISTER, "roles": {"dev": registers}});
    let built = json!({"version": 1, "image": "image", "expected": expected}).to_string();
    let lock = Lock::default().to_string().split_inclusive('\n').take(2).collect();
    let texts =
        [built, lock, COMPOSE.into(), format!("{REGISTER}:{REGISTER}")].map(String::into_bytes);
    let dstack = include_bytes!("../../../packaging/dstack/measurements.json").to_vec();
    let documents = GENUINE.documents.iter().map(cbor::encode);
    let own = [ccel(), dstack_log(), GENUINE.quote.clone(), dstack];
    own.into_iter().chain(texts).chain(documents).chain(of_hardware()).collect()
}

fn of_hardware() -> impl Iterator<Item = Vec<u8>> {
    let data = std::env::var_os("UMBRA_TEST_DATA").map(|data| PathBuf::from(data).join("tdx"));
    let machines = data.into_iter().flat_map(|data| data.read_dir().unwrap().flatten());
    let files = machines.flat_map(|it| {
        ["quote.bin", "ccel.bin", "event-log.json"].map(|name| it.path().join(name))
    });
    let unpadded = files.flat_map(std::fs::read).map(|mut bytes| {
        while bytes.pop_if(|last| *last == 0xff).is_some() {}
        bytes
    });
    unpadded.filter(|bytes| bytes.len() <= MAX_SEED)
}

fn dstack_log() -> Vec<u8> {
    let named =
        |name| json!({"imr": 3, "event_type": 0x0800_0001, "event": name, "event_payload": "ab"});
    let firmware = json!({"imr": 0, "event_type": 1, "digest": REGISTER});
    let log = [firmware, named("compose-hash"), named("system-ready"), named("key-provider")];
    json!(log).to_string().into()
}

fn ccel() -> Vec<u8> {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let sha384 = [0x0c, 0];
    let header = [CCEL_SIGNATURE, &words(&[0, 0, 1]), &sha384, &[48, 0]].concat();
    let first = [words(&[1, 3, 0, 0, 0, 0, 0, header.len() as u32]), header].concat();
    let event =
        |index| [&words(&[index, 1, 1]), &sha384[..], &REGISTER.0, &words(&[4, 0])].concat();
    [first, event(1), event(4)].concat()
}
