//! Quotes, collateral and the TCB policy, from an operator's point of view.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use http::Response;
use serde_json::{Value, json};
use umbra_attest::{Defect, Edition, Emulator};

use crate::harness::network::in_private_network;
use crate::harness::origin::{Origin, whole};
use crate::harness::*;

const DAY: u64 = 86_400_000;

/// The folder of real quotes, which are not ours to ship.
fn real_quotes() -> Option<PathBuf> {
    let data = std::env::var_os("UMBRA_TEST_DATA");
    if data.is_none() {
        // The test harness would swallow `eprintln!`.
        writeln!(std::io::stderr(), "skipped: UMBRA_TEST_DATA is not set").unwrap();
    }
    Some(Path::new(&data?).join("tdx"))
}

/// A mock PCCS on loopback, which serves the given collateral by version 4 of Intel's API.
struct Pccs {
    origin: Origin,
    held: Arc<Mutex<Value>>,
}

impl Pccs {
    fn start(collateral: &str) -> Self {
        let held = Arc::new(Mutex::new(serde_json::from_str::<Value>(collateral).unwrap()));
        let served = held.clone();
        let origin = Origin::answering(false, move |seen| {
            let held = served.lock().unwrap();
            let text = |field: &str| held[field].as_str().unwrap();
            let signed = |name, field| {
                format!(
                    r#"{{"{name}":{},"signature":"{}"}}"#,
                    text(field),
                    text(&format!("{field}_signature"))
                )
            };
            let (header, field, body): (_, _, Vec<u8>) = match seen.line.split('?').next().unwrap()
            {
                "GET /sgx/certification/v4/pckcrl" => {
                    let der = data_encoding::HEXLOWER.decode(text("pck_crl").as_bytes()).unwrap();
                    ("SGX-PCK-CRL-Issuer-Chain", "pck_crl", der)
                }
                "GET /tdx/certification/v4/tcb" => {
                    ("TCB-Info-Issuer-Chain", "tcb_info", signed("tcbInfo", "tcb_info").into())
                }
                "GET /tdx/certification/v4/qe/identity" => (
                    "SGX-Enclave-Identity-Issuer-Chain",
                    "qe_identity",
                    signed("enclaveIdentity", "qe_identity").into(),
                ),
                "GET /sgx/certification/v4/rootcacrl" => {
                    return Response::new(whole(text("root_ca_crl").to_owned()));
                }
                _ => return Response::builder().status(404).body(whole("")).unwrap(),
            };
            let chain: String = text(&format!("{field}_issuer_chain"))
                .bytes()
                .map(|it| format!("%{it:02X}"))
                .collect();
            Response::builder().header(header, chain).body(whole(body)).unwrap()
        });
        Self { origin, held }
    }

    fn serve(&self, collateral: &str) {
        *self.held.lock().unwrap() = serde_json::from_str(collateral).unwrap();
    }

    fn url(&self) -> String {
        format!("http://{}", self.origin.address)
    }
}

/// Collateral for an emulated team that was signed `age` days ago and lasts for thirty.
fn emulated_collateral(home: &Home, age: u64, finding: Option<Defect>) -> String {
    let team = home.json("--offline status")["team_id"].as_str().unwrap().parse().unwrap();
    let issued = now() - age * DAY;
    Emulator::collateral(
        &team,
        &Edition { issued, expires: issued + 30 * DAY, evaluation: 2, finding },
    )
}

#[test]
fn attest_verify_gives_each_real_quote_its_verdict_and_needs_no_team() {
    let Some(all) = real_quotes() else { return };
    let home = Home::new();
    std::os::unix::fs::symlink(&all, home.file("tdx")).unwrap();
    let expected: Value =
        serde_json::from_slice(&std::fs::read(all.join("expected.json")).unwrap()).unwrap();
    let verify = |name: &str, rest: &str| {
        let at = expected[name]["at"].as_str().unwrap();
        home.run(&format!("attest verify tdx/{name}/quote.bin --collateral tdx/{name}/collateral.json --at {at} {rest}"))
    };
    for (name, expected) in expected.as_object().unwrap() {
        let outcome = verify(name, "--json");
        let passes = expected["verdict"] == "up-to-date";
        let got: Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!(
            (outcome.code, got["reason"].is_null()),
            (Some(if passes { 0 } else { 2 }), passes)
        );
        assert_eq!(got["verdict"], if passes { "accepted" } else { "rejected" });
        for field in ["tcb_status", "mrtd", "rtmr0", "rtmr1", "rtmr2", "rtmr3", "report_data"] {
            assert_eq!(got[field], expected[field], "{name}: {field}");
        }
    }
    verify("dstack-eventlog", "--event-log tdx/dstack-eventlog/event-log.json")
        .ok()
        .has("Compose hash  3763bc34");
    verify("phala-v4", "--event-log tdx/dstack-eventlog/event-log.json")
        .fails(2, "does not replay");
    verify("google-cos113-ccel", "--event-log tdx/google-cos113-ccel/ccel.bin")
        .fails(2, "OutOfDate")
        .stdout
        .has("43 events");
    home.run("attest verify tdx/phala-v4/quote.bin --collateral tdx/phala-v4/collateral.json")
        .fails(2, "has expired");
    home.run("attest verify tdx/phala-v4/quote.bin --collateral tdx/expected.json")
        .fails(1, "not TDX collateral");
    assert!(!home.path().exists());
}

#[test]
fn a_tdx_team_takes_intels_collateral_from_its_pccs_or_a_file_and_never_older_or_emulated() {
    let Some(all) = real_quotes() else { return };
    let read =
        |name: &str| std::fs::read_to_string(all.join(name).join("collateral.json")).unwrap();
    let home = Home::new();
    let pccs = Pccs::start(&read("phala-v4"));
    home.ok("init bank");
    home.ok(&format!("team set pccs {}", pccs.url()));
    assert_eq!(home.json("collateral refresh --platform B0C06F000000")["newer"], 4);
    assert!(pccs.origin.seen().iter().any(|seen| seen.line.contains("tcb?fmspc=B0C06F000000")));
    home.run("collateral refresh --platform 00806f050000").fails(1, "another platform");

    home.write("newer.json", format!("\u{feff}{}", read("phala-v5-td15ex").replace('\n', "\r\n")));
    assert_eq!(home.json("collateral import newer.json")["newer"], 4);
    let held = home.json("collateral list");
    assert_eq!(home.json("collateral refresh --platform b0c06f000000")["newer"], 0);
    home.write("emulated.json", emulated_collateral(&home, 0, None));
    home.run("collateral import emulated.json").fails(2, "not for quotes from Intel's hardware");
    assert_eq!(home.json("collateral list"), held);
}

#[test]
fn a_pccs_is_reached_under_the_ca_that_the_team_names_and_under_no_other() {
    let admin = Home::new();
    admin.ok("init acme --name alice --attestation emulated");
    let pccs = Pccs::start(&emulated_collateral(&admin, 1, None));
    admin.write("right.pem", &pccs.origin.ca);
    admin.write("wrong.pem", &Origin::start().ca);
    let refresh_with = |options: &str| {
        admin.ok(&format!(
            "team set pccs https://localhost:{} {options}",
            pccs.origin.address.port()
        ));
        admin.run("collateral refresh --platform 000000000000")
    };
    refresh_with("").fails(1, "certificate");
    refresh_with("--ca wrong.pem").fails(1, "certificate");
    assert_eq!(pccs.origin.seen().len(), 0);
    refresh_with("--ca right.pem").ok();
    assert_ne!(admin.json("collateral list"), json!([]));
}

#[test]
fn a_pccs_with_the_self_signed_certificate_that_intels_installer_makes_is_reached_once_it_is_named()
{
    in_private_network(|| {
        let home = Home::new();
        let make = |name: &str| {
            format!(
            "openssl genrsa -out {name}.key 2048; openssl req -new -key {name}.key -subj /CN=pccs -out csr
            openssl x509 -req -days 365 -in csr -signkey {name}.key -out {name}.pem"
        )
        };
        home.laptop(&[make("own"), make("other")].join("\n")).ok();
        let arguments =
            "s_server -accept 127.0.0.1:8081 -cert own.pem -key own.key -www".split(' ');
        let mut server = Running::start(home.program("openssl").args(arguments));
        server.expect("ACCEPT");
        home.ok("init acme --name alice --attestation emulated");
        let refresh_with = |name: &str| {
            home.ok(&format!("team set pccs https://127.0.0.1:8081 --ca {name}.pem"));
            home.run("collateral refresh --platform 000000000000").stderr
        };
        refresh_with("other").has("certificate");
        // The server is no PCCS, so the refresh gets as far as its answer.
        refresh_with("own").lacks("certificate").has("Issuer-Chain");
    });
}

#[test]
fn a_gateway_fetches_collateral_that_spreads_and_is_warned_of_a_week_before_it_expires() {
    let admin = Home::founded();
    let bob = admin.invite("bob");
    let pccs = Pccs::start(&emulated_collateral(&admin, 24, None));
    admin.ok("cvm launch second --role gateway");
    assert_eq!(bob.run("status").stderr, "");
    admin.ok(&format!("team set pccs {}", pccs.url()));
    eventually("a device has it from the mesh", || bob.run("status").stderr.contains("expires at"));
    bob.ok("doctor").has("expires at").has("umbra collateral refresh");

    admin.ok("team set pccs none --wait");
    admin.write("fresh.json", emulated_collateral(&admin, 22, None));
    let first = admin.address("gateway");
    let second = admin.address("second");
    admin.ok("--offline collateral import fresh.json");
    admin.ok(&format!("sync --peer {first}"));
    eventually("it has gone from node to node", || {
        bob.ok(&format!("sync --peer {second}"));
        bob.json("--offline status")["warnings"] == json!([])
    });
    bob.ok("doctor").lacks("expires at");
}

#[test]
fn a_revocation_or_a_stricter_policy_closes_live_sessions() {
    let home = Home::up();
    let session = || {
        let mut session = home.spawn("ssh -- sh -c 'echo in; cat'");
        session.expect("in\n");
        session
    };
    home.ok("team set tcb-platforms 000000000000,00806f050000 --wait");

    let pccs = Pccs::start(&emulated_collateral(&home, 2, None));
    let mut open = session();
    home.ok(&format!("team set pccs {}", pccs.url()));
    eventually("the collateral is there", || home.json("collateral list") != json!([]));
    assert!(!open.has_ended());

    pccs.serve(&emulated_collateral(&home, 1, Some(Defect::OutOfDate)));
    home.ok("collateral refresh");
    eventually("the session is closed", || open.has_ended());
    home.run("cvm verify dev").fails(2, "its TCB status is OutOfDate");
    home.ok("team set tcb-grace 7d");
    assert_eq!(home.json("cvm verify dev")["tcb_status"], "OutOfDate");

    home.ok("team set attest-interval 1s");
    let mut open = session();
    home.run("team set tcb-evaluation 3").fails(0, "under this policy dev is refused");
    eventually("the session is closed", || open.has_ended());
    home.run("cvm verify dev").fails(2, "the team's `tcb-evaluation` is 3");
    home.ok("team set tcb-evaluation 2");
    home.ok("cvm verify dev");
    pccs.serve(&emulated_collateral(&home, 0, Some(Defect::Revoked)));
    home.ok("collateral refresh");
    home.run("cvm verify dev").fails(2, "is revoked");
    home.run("doctor").fails(1, "failed").stdout.has("revoked");
}

#[test]
fn cvm_verify_shows_what_was_proved_and_an_image_is_trusted_by_those_registers_beside_another() {
    let admin = Home::founded();
    admin
        .ok("cvm verify gateway")
        .has("no hardware proof")
        .has("UpToDate")
        .has("umbra, trusted by alice");
    let proved = admin.json("cvm verify gateway");
    let again = admin.json("cvm verify gateway");
    assert_ne!(proved["tls_exporter"], again["tls_exporter"]);
    assert_ne!(proved["report_data"], again["report_data"]);
    assert_eq!(proved["peer_id"], admin.cvm("gateway")["peer_id"]);

    let boot: Value = ["mrtd", "rtmr0", "rtmr1", "rtmr2"]
        .into_iter()
        .map(|it| (it, proved[it].clone()))
        .collect();
    let file = |boots| json!({"version": 1, "image": "v2", "measurements": {"registers": {"gateway": boots}}});
    admin.write("v2.json", file(json!([])).to_string());
    admin.run("image trust v2.json").fails(1, "registers of no role");
    admin.write("v2.json", file(json!([boot])).to_string());
    admin.ok("image trust v2.json").has("by the measurements");
    let ticket = admin.ok("cvm launch next --role gateway --image v2 --provider manual");
    let rogue = Home::new();
    let home = Home::new();
    let _refused = rogue.node(&ticket, "");
    rogue.logged("not running the trusted image v2");
    let _node = home.node(&ticket, "--emulate-image umbra");
    eventually("the node is admitted", || admin.cvm("next")["state"] == "running");
    assert_eq!(admin.json("cvm verify next")["image"], "v2");
    assert_eq!(admin.json("cvm verify gateway")["image"], "umbra");
}

#[test]
fn a_tdx_teams_node_does_not_fall_back_to_the_emulator() {
    let admin = Home::new();
    let home = Home::new();
    admin.ok("init bank");
    let boot: Value =
        ["mrtd", "rtmr0", "rtmr1", "rtmr2"].into_iter().map(|it| (it, "00".repeat(48))).collect();
    admin.write(
        "v1.json",
        json!({"version": 1, "image": "v1", "measurements": {"registers": {"gateway": [boot]}}})
            .to_string(),
    );
    admin.ok("image trust v1.json");
    home.write("ticket", admin.ok("cvm launch --role gateway --image v1 --provider manual"));
    home.run("node run --ticket-file ticket --emulate-image v1")
        .fails(1, "never accepts an emulated quote");
    if umbra_attest::Hardware::find().is_err() {
        home.run("node run --ticket-file ticket").fails(1, "not a TDX guest");
        home.run("attest check").fails(1, "not a TDX guest");
    }
}
