//! Google's machines, with a root of the tests' own, and a log of the shape that Google's firmware writes.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{KeyPair, RSA_PSS_SHA256, RsaKeyPair};
use data_encoding::HEXLOWER;
use prost::Message;
use rcgen::{
    CertificateParams, Issuer, PublicKeyData, SignatureAlgorithm, SigningKey, date_time_ymd,
};
use sha2::{Digest, Sha256, Sha384};
use x509_parser::parse_x509_certificate;

use super::endorsement::*;
use super::*;

/// A day in 2027.
const NOW: Time = 1_800_000_000_000;
const OLD: Register48 = Register48([1; 48]);
const NEW: Register48 = Register48([2; 48]);
const GLOBAL: &str = "61dfe48bca93d211aa0d00e098032b8c";
const DATABASE: &str = "cbb219d73a3d9645a3bcdad00e67656f";

/// Signs with RSA-PSS, as Google does.
struct Key(RsaKeyPair);

impl PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_RSA_SHA256
    }
}

impl SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        let mut signature = vec![0; self.0.public_modulus_len()];
        self.0.sign(&RSA_PSS_SHA256, &SystemRandom::new(), message, &mut signature).unwrap();
        Ok(signature)
    }
}

struct Google {
    root: Vec<u8>,
    signer: Key,
    certificate: Vec<u8>,
}

impl Google {
    fn new() -> Self {
        let [root, signer] = [(); 2].map(|()| Key(RsaKeyPair::generate(KeySize::Rsa2048).unwrap()));
        let mut params = CertificateParams::default();
        params.not_after = date_time_ymd(2030, 1, 1);
        let certificate = params.signed_by(&signer, &Issuer::from_params(&params, &root)).unwrap();
        let root = params.self_signed(&root).unwrap().der().to_vec();
        Self { root, signer, certificate: certificate.der().to_vec() }
    }

    fn endorse(&self, mrtd: Register48, svn: u32) -> Vec<u8> {
        let measurements = [[9; 48], mrtd.0].map(|it| Measurement { mrtd: it.into() }).into();
        let tdx = Some(Tdx { svn, measurements });
        let golden = Golden { certificate: self.certificate.clone(), tdx }.encode_to_vec();
        Endorsement { signature: self.signer.sign(&golden).unwrap(), golden }.encode_to_vec()
    }

    fn boot(&self, mrtd: Register48, events: &[Vec<u8>], endorsement: Vec<u8>) -> Firmware {
        let firmware_log = log(events);
        let [rtmr0, rtmr1, rtmr2, _] = EventLog::read(&firmware_log).unwrap().rtmrs();
        let evidence = Evidence { firmware_log, endorsement, ..Evidence::default() };
        Firmware::under(&self.root, &BootRegisters { mrtd, rtmr0, rtmr1, rtmr2 }, &evidence, NOW)
    }
}

fn variable(vendor: &str, name: &str, value: &str) -> Vec<u8> {
    let mut bytes = HEXLOWER.decode(vendor.as_bytes()).unwrap();
    bytes.extend([name.len(), value.len()].iter().flat_map(|it| (*it as u64).to_le_bytes()));
    bytes.extend(name.encode_utf16().flat_map(u16::to_le_bytes));
    [&bytes, value.as_bytes()].concat()
}

/// What the firmware measures into RTMR0, in order.
fn events(keys: &str) -> Vec<Vec<u8>> {
    let mut events = vec!["memory map".into(), "variable store".into()];
    events.push(variable(GLOBAL, "SecureBoot", "\0"));
    events.extend(["PK", "KEK"].map(|name| variable(GLOBAL, name, keys)));
    events.extend(["db", "dbx"].map(|name| variable(DATABASE, name, keys)));
    events.extend(
        ["\0\0\0\0", "loader", "RSDP", "ACPI tables", "BootOrder", "Boot0001"].map(Vec::from),
    );
    events
}

fn log(events: &[Vec<u8>]) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let header = [&b"Spec ID Event03\0"[..], &[0; 8], &[1, 0, 0, 0, 0x0c, 0, 48, 0, 0]].concat();
    let mut log = [&[0; 28], &sized(&header)[..]].concat();
    for event in events {
        // RTMR0, any type, and one digest, which is SHA-384.
        log.extend([1, 0, 0, 0, 1, 0, 0, 0x80, 1, 0, 0, 0, 0x0c, 0]);
        log.extend(Sha384::digest(event));
        log.extend(sized(event));
    }
    log
}

#[test]
fn googles_root_is_the_published_one_and_its_own_signature_verifies() {
    let published = "e876bc6978bf4f3da445f98a0a82363c8c0bae5a1fc033c6df65846a6cb0f18c";
    assert_eq!(HEXLOWER.encode(&Sha256::digest(GOOGLE_ROOT)), published);
    let (_, root) = parse_x509_certificate(GOOGLE_ROOT).unwrap();
    assert!(has_issued(&root, &root));
}

#[test]
fn new_firmware_passes_only_with_googles_endorsement_of_at_least_the_same_security_version() {
    let google = Google::new();
    let platform = google.boot(OLD, &events("keys"), google.endorse(OLD, 2)).platform();
    let passes =
        |mrtd, endorsement| google.boot(mrtd, &events("keys"), endorsement).is_of(&platform);
    assert!(passes(NEW, google.endorse(NEW, 2)));
    assert!(passes(NEW, google.endorse(NEW, 3)));
    assert!(passes(OLD, Vec::new()), "Google's bucket may be down");

    assert!(!passes(NEW, Vec::new()));
    assert!(!passes(NEW, google.endorse(NEW, 1)));
    assert!(!passes(NEW, google.endorse(OLD, 2)));
    assert!(!passes(NEW, Google::new().endorse(NEW, 2)));
    let mut altered = google.endorse(OLD, 2);
    let at = altered.windows(48).position(|it| it == OLD.0).unwrap();
    altered[at..at + 48].copy_from_slice(&NEW.0);
    assert!(!passes(NEW, altered));
    assert_eq!(verify(&google.root, &google.endorse(NEW, 2), &NEW, 2 * NOW), None, "expired");
}

#[test]
fn only_the_secure_boot_keys_may_differ_in_rtmr0() {
    let google = Google::new();
    let boot = |events: &[Vec<u8>]| google.boot(OLD, events, google.endorse(OLD, 2));
    let platform = boot(&events("keys")).platform();
    assert!(boot(&events("other keys")).is_of(&platform));
    for at in 0..events("keys").len() {
        let mut changed = events("keys");
        changed[at] = "the host's code".into();
        assert!(!boot(&changed).is_of(&platform), "event {at} was replaced");
        let mut added = events("keys");
        added.insert(at, variable(DATABASE, "db", "the host's code"));
        assert!(!boot(&added).is_of(&platform), "an event was added at {at}");
    }
}

#[test]
fn a_log_counts_only_if_it_replays_to_the_quotes_rtmr0() {
    let google = Google::new();
    let honest = google.boot(OLD, &events("keys"), google.endorse(OLD, 2));
    let firmware_log = log(&events("keys"));
    let evidence =
        Evidence { firmware_log, endorsement: google.endorse(OLD, 2), ..Evidence::default() };
    let boot = BootRegisters { mrtd: OLD, rtmr0: NEW, rtmr1: NEW, rtmr2: NEW };
    let lying = Firmware::under(&google.root, &boot, &evidence, NOW);
    assert!(!lying.is_of(&honest.platform()));
    assert_eq!(lying.platform(), Platform::Exact { mrtd: OLD, rtmr0: NEW });
}

#[test]
fn an_endorsement_is_read_up_to_the_limit() {
    let google = Google::new();
    for (size, expected) in [(MAX_ENDORSEMENT, Some(2)), (MAX_ENDORSEMENT + 1, None)] {
        let mut endorsement = google.endorse(NEW, 2);
        // An unknown field, with a tag of one byte and a length of three.
        let padding = vec![0; size - endorsement.len() - 4];
        prost::encoding::bytes::encode(9, &padding, &mut endorsement);
        assert_eq!(verify(&google.root, &endorsement, &NEW, NOW), expected);
    }
}
