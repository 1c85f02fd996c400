//! Tests with quotes, collateral and logs from Intel hardware. We may not redistribute them, so
//! they are read from `$UMBRA_TEST_DATA/tdx/`.
#![cfg(test)]

use std::io::Write;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde_json::Value;
use umbra_attest::*;
use umbra_ledger::{Evidence, Fmspc, Platform, TcbPolicy, TcbStatus, Time};

const DAY: Time = 86_400_000;

struct Sample {
    folder: PathBuf,
    expected: Value,
    quote: Vec<u8>,
    collateral: Collateral,
}

fn samples() -> Vec<Sample> {
    let Some(data) = std::env::var_os("UMBRA_TEST_DATA") else {
        // The test harness would swallow `eprintln!`.
        writeln!(std::io::stderr(), "skipped: UMBRA_TEST_DATA is not set").unwrap();
        return Vec::new();
    };
    let all = Path::new(&data).join("tdx");
    let expected: Value =
        serde_json::from_slice(&std::fs::read(all.join("expected.json")).unwrap()).unwrap();
    let samples = expected.as_object().unwrap().iter().map(|(name, expected)| {
        let folder = all.join(name);
        let collateral =
            authenticate(&std::fs::read_to_string(folder.join("collateral.json")).unwrap());
        let quote = std::fs::read(folder.join("quote.bin")).unwrap();
        Sample { folder, expected: expected.clone(), quote, collateral: collateral.unwrap() }
    });
    Some(samples.collect::<Vec<_>>()).filter(|all| all.len() >= 10).unwrap()
}

fn sample(name: &str) -> Option<Sample> {
    let all = Some(samples()).filter(|all| !all.is_empty())?;
    Some(all.into_iter().find(|sample| sample.folder.ends_with(name)).unwrap())
}

fn authenticate(json: &str) -> Result<Collateral, CollateralError> {
    Collateral::authenticate(&Root::INTEL, Document::from_json(json)?)
}

impl Sample {
    fn time(&self, field: &str) -> Time {
        self.expected[field].as_str().unwrap().parse::<Timestamp>().unwrap().as_millisecond()
            as Time
    }

    fn verify(&self, quote: &[u8]) -> Result<Report, Rejection> {
        Root::INTEL.verify(quote, &self.collateral, self.time("at"))
    }

    /// The byte range of the signature data. Any padding follows it.
    fn signature_data(&self) -> std::ops::Range<usize> {
        let number =
            |at: usize| u32::from_le_bytes(self.quote[at..at + 4].try_into().unwrap()) as usize;
        let signed = if self.quote[0] == 4 { 632 } else { 54 + number(50) };
        signed..signed + 4 + number(signed)
    }

    fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.folder.join(file)).unwrap()
    }

    fn replay(&self, log: &[u8]) -> Result<Replayed, Rejection> {
        EventLog::read(log)?.replay(&Claims::read(&self.quote)?)
    }
}

#[test]
fn each_gets_its_recorded_verdict_until_its_collateral_expires() {
    for sample in samples() {
        let verified = sample.verify(&sample.quote);
        let expected = &sample.expected;
        match (&verified, expected["error"].as_str()) {
            (Err(Rejection::Quote { cause, advice }), Some(error)) => {
                assert!(cause == error && !advice.contains("forged"), "{cause}: {advice}");
            }
            (Ok(Report { tcb, .. }), None) => {
                assert_eq!(expected["tcb_status"], tcb.status.to_string());
                let passes = tcb.meets(&TcbPolicy::default(), sample.time("at")).is_ok();
                assert_eq!(passes, expected["verdict"] == "up-to-date");
            }
            _ => panic!("{}: {verified:?}", sample.folder.display()),
        }
        let at = |time| Root::INTEL.verify(&sample.quote, &sample.collateral, time);
        assert!(matches!(at(sample.time("valid_until") + 1000), Err(Rejection::Expired(..))));
        assert_eq!(at(sample.time("valid_until") - 1000).is_ok(), verified.is_ok());
    }
}

/// A quote that is refused anyway must be refused for a different reason once it is altered.
#[test]
fn each_is_refused_when_any_signed_byte_is_changed() {
    for sample in samples() {
        let genuine = sample.verify(&sample.quote);
        let signed = sample.signature_data().start;
        // The signature and its key, then the enclave's report, signature and authentication data.
        let parts = [0..signed, signed + 4..signed + 132, signed + 138..signed + 620];
        let is_sampled = genuine.is_err();
        for at in parts.into_iter().flatten().filter(|at| !is_sampled || at % 16 == 0) {
            let mut altered = sample.quote.clone();
            altered[at] ^= 1 << (at % 8);
            let outcome = sample.verify(&altered);
            let stops_earlier =
                sample.expected["error"].as_str().is_some_and(|it| it.contains("CertNot"));
            assert!(outcome.is_err() && (outcome != genuine || stops_earlier), "byte {at}");
        }
    }
}

#[test]
fn each_is_refused_when_a_certificate_is_changed_or_it_is_cut_short() {
    for sample in samples() {
        let std::ops::Range { start: signed, end } = sample.signature_data();
        for length in 0..end {
            assert!(matches!(sample.verify(&sample.quote[..length]), Err(Rejection::Malformed(_))));
        }
        // The middle of each line of base64.
        let middles = (signed + 626..end - 64).filter(|at| {
            sample.quote[*at] == b'\n'
                && !sample.quote[at + 1..at + 64].iter().any(|it| b"\n-".contains(it))
        });
        for at in middles.map(|at| at + 32) {
            let mut altered = sample.quote.clone();
            altered[at] = if altered[at] == b'A' { b'B' } else { b'A' };
            assert!(sample.verify(&altered).is_err(), "byte {at}");
        }
    }
}

/// dcap-qvl ignores the type of the outer certification data, which no signature covers.
#[test]
fn where_the_second_check_disagrees_the_quote_is_refused() {
    let Some(sample) = sample("phala-v4") else { return };
    let mut odd = sample.quote.clone();
    odd[sample.signature_data().start + 132] = 7;
    assert!(sample.verify(&sample.quote).is_ok());
    match sample.verify(&odd) {
        Err(Rejection::Disagreement(_)) if SECOND_CHECK => {}
        Ok(_) if !SECOND_CHECK => {}
        other => panic!("{other:?}"),
    }
}

#[test]
fn an_out_of_date_platform_passes_only_by_its_status_or_within_the_grace_period() {
    let Some(sample) = sample("google-cos113-ccel") else { return };
    let tcb = sample.verify(&sample.quote).unwrap().tcb;
    let now = sample.time("at");
    let check = |change: &dyn Fn(&mut TcbPolicy)| {
        let mut policy = TcbPolicy { grace: 3650 * DAY / 1000, ..TcbPolicy::default() };
        change(&mut policy);
        tcb.meets(&policy, now)
    };
    assert_eq!(check(&|_| {}), Ok(()));
    let refusal = check(&|policy| policy.grace = 30 * DAY / 1000).unwrap_err().to_string();
    assert!(refusal.contains("OutOfDate (INTEL-SA-01010, "), "{refusal}");
    assert_eq!(check(&|it| (it.grace, it.statuses) = (0, [TcbStatus::OutOfDate].into())), Ok(()));
    assert_eq!(check(&|it| it.least_evaluation = tcb.evaluation), Ok(()));
    let too_old = check(&|it| it.least_evaluation = tcb.evaluation + 1);
    assert!(matches!(too_old, Err(Rejection::Evaluation(..))));
    assert_eq!(check(&|it| it.platforms = Some([tcb.platform].into())), Ok(()));
    let unlisted = check(&|it| it.platforms = Some([Fmspc([1; 6])].into()));
    assert!(matches!(unlisted, Err(Rejection::Platform(_))));
}

#[test]
fn intels_collateral_merges_to_the_newest_in_any_order_and_altered_collateral_is_refused() {
    let samples = samples();
    let now = 4_000_000_000_000;
    let merged = |order: &mut dyn Iterator<Item = &Sample>| {
        let mut all = Collateral::default();
        for sample in order {
            all.merge(&sample.collateral, now);
        }
        all
    };
    let mut all = merged(&mut samples.iter());
    assert_eq!(all.stamps(), merged(&mut samples.iter().rev()).stamps());
    for sample in &samples {
        assert_eq!(all.merge(&sample.collateral, now), 0);
        assert!(sample.collateral.beyond(&all.stamps()).is_empty());
        assert_eq!(Collateral::default().merge(&sample.collateral, 0), 0, "it is not valid yet");
        let genuine: Value = serde_json::from_slice(&sample.read("collateral.json")).unwrap();
        for field in [
            "root_ca_crl",
            "pck_crl",
            "tcb_info",
            "tcb_info_signature",
            "qe_identity",
            "qe_identity_issuer_chain",
        ] {
            let mut altered = genuine.clone();
            let text = genuine[field].as_str().unwrap();
            let at =
                text.len() / 3 + text[text.len() / 3..].find(|c| "0123456789".contains(c)).unwrap();
            let digit = if &text[at..=at] == "1" { "2" } else { "1" };
            altered[field] = [&text[..at], digit, &text[at + 1..]].concat().into();
            assert!(authenticate(&altered.to_string()).is_err(), "{field}");
        }
    }
}

#[test]
fn the_firmwares_log_replays_and_an_altered_or_short_one_does_not() {
    let Some(sample) = sample("google-cos113-ccel") else { return };
    let log = sample.read("ccel.bin");
    assert_eq!(sample.replay(&log).unwrap().events(), 43);
    let end = log.iter().rposition(|byte| *byte != 0xff).unwrap();
    assert!((0..end).all(|length| sample.replay(&log[..length]).is_err()));
    // The first event's register, and its digest.
    for at in [65, 79, 126] {
        let mut altered = log.clone();
        altered[at] ^= 2;
        assert!(matches!(sample.replay(&altered), Err(Rejection::EventLog(_))), "byte {at}");
    }
}

#[test]
fn googles_log_gives_a_platform_that_fixes_every_input_but_the_secure_boot_keys() {
    let Some(sample) = sample("google-cos113-ccel") else { return };
    let boot = Claims::read(&sample.quote).unwrap().boot;
    let log = sample.read("ccel.bin");
    let evidence = Evidence { firmware_log: log[..18101].to_vec(), ..Evidence::default() };
    let firmware = Firmware::of(&boot, &evidence, sample.time("at"));
    // This was computed separately, with zeros for the fourth to seventh digests.
    let inputs = "c6fe3c257f2a6fb472a0a6c501c4d78b00cceb8df808ac6e4c5a0b40614617d8672d63162b0c24b810659ffd9d42c7cc".parse().unwrap();
    assert!(firmware.is_of(&Platform::Google { mrtd: boot.mrtd, svn: 2, inputs }));
    assert!(!firmware.is_of(&Platform::Google { mrtd: boot.mrtd, svn: 2, inputs: boot.rtmr0 }));
    assert!(!firmware.is_of(&Platform::Google { mrtd: boot.rtmr1, svn: 2, inputs }));
}

#[test]
fn dstacks_logs_replay_and_an_altered_one_does_not() {
    for sample in ["dstack-eventlog", "dstack-lite-eventlog"].into_iter().filter_map(sample) {
        let genuine: Vec<Value> = serde_json::from_slice(&sample.read("event-log.json")).unwrap();
        let at = genuine.iter().position(|event| event["event"] == "compose-hash").unwrap();
        let replay = |change: &dyn Fn(&mut Vec<Value>)| {
            let mut log = genuine.clone();
            change(&mut log);
            sample.replay(&serde_json::to_vec(&log).unwrap())
        };
        let replayed = replay(&|_| {}).unwrap();
        let hash = data_encoding::HEXLOWER.encode(replayed.at_boot("compose-hash").unwrap());
        assert_eq!(genuine[at]["event_payload"], hash);
        assert_eq!(replayed.at_boot("LIUM_MINER_HOTKEY"), None, "the app added that one");
        assert!(replay(&|log| log[at]["event_payload"] = "00".repeat(32).into()).is_err());
        assert!(replay(&|log| log[at]["event"] = "renamed".into()).is_err());
        assert!(replay(&|log| log[at]["event_type"] = 1.into()).is_err());
        assert!(replay(&|log| log[0]["digest"] = "00".repeat(48).into()).is_err());
        assert!(replay(&|log| log[0]["imr"] = 4.into()).is_err());
        assert!(replay(&|log| log.swap(at, at + 1)).is_err());
        assert!(replay(&|log| drop(log.pop())).is_err());
    }
}

#[test]
fn a_genuine_document_under_a_chain_that_would_admit_nobody_is_refused() {
    let Some(old) = sample("google-spr-v4") else { return };
    let Some(new) = sample("phala-v5-td15ex") else { return };
    let [old, genuine]: [Value; 2] =
        [&old, &new].map(|it| serde_json::from_slice(&it.read("collateral.json")).unwrap());
    let with = |chain: String| {
        let mut altered = genuine.clone();
        altered["qe_identity_issuer_chain"] = chain.into();
        authenticate(&altered.to_string())
    };
    let chain = |of: &Value| of["qe_identity_issuer_chain"].as_str().unwrap().to_owned();
    assert!(with(chain(&old)).unwrap_err().to_string().contains("newer than its signer"));
    let base64 = data_encoding::BASE64_MIME;
    let signer = chain(&genuine).split("-----").nth(2).unwrap().to_owned();
    let padded = base64.encode(&[base64.decode(signer.as_bytes()).unwrap(), vec![0; 3]].concat());
    assert!(with(chain(&genuine).replace(&signer, &format!("\n{padded}"))).is_err());
    assert_eq!(with(chain(&genuine).replace('\n', "\r\n")).unwrap(), new.collateral);
}
