//! Tests both interfaces against mocks that follow the kernel's ABI and dstack's API documentation.

mod configfs;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use configfs::{Fault, Kernel};
use data_encoding::HEXLOWER as HEX;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, TeamId};

use super::*;
use crate::Emulator;

const BOOT: Boot = Boot { team: TeamId([1; 32]), cvm: CvmId([2; 32]) };
const DATA: ReportData = ReportData([7; 64]);

fn machine() -> Emulator {
    Emulator::boot(&BOOT.team, &BOOT.cvm, CvmRole::Dev, &"umbra".parse().unwrap(), None)
}

async fn failure(hardware: &Hardware) -> String {
    hardware.quote(DATA).await.unwrap_err().to_string()
}

#[test]
fn a_machine_with_neither_interface_is_told_what_it_lacks() {
    let found = Hardware::find_under(TempDir::new().unwrap().path());
    assert!(matches!(found, Err(QuoteError::NoHardware)));
}

#[tokio::test]
async fn configfs_gives_a_quote_despite_a_race_or_a_busy_driver_and_keeps_no_entry() {
    let (kernel, hardware) = Kernel::mount(|_| {});
    assert_eq!(hardware.name(), "configfs-tsm");
    for faults in [vec![], vec![Fault::Race], vec![Fault::Errno(libc::EBUSY), Fault::Race]] {
        kernel.inject(faults);
        assert!(carries(&hardware.quote(DATA).await.unwrap().quote, &DATA));
        assert!(kernel.is_idle());
    }
    assert_eq!(hardware.key("opening").await.unwrap(), None);
}

#[tokio::test]
async fn each_failure_of_configfs_is_named() {
    let (kernel, hardware) = Kernel::mount(|_| {});
    for (faults, message) in [
        (vec![Fault::Race; 3], "another process"),
        (vec![Fault::Errno(libc::EBUSY); 3], "busy"),
        (vec![Fault::Errno(libc::ETIMEDOUT)], "quote generation service"),
        (vec![Fault::Errno(libc::EIO)], "quote generation service"),
        (vec![Fault::Empty], "the host gave no quote"),
    ] {
        kernel.inject(faults);
        let failure = failure(&hardware).await;
        assert!(failure.contains(message) && kernel.is_idle(), "{failure}");
    }
    let (_kernel, hardware) = Kernel::mount(|state| state.provider = Some("sev_guest"));
    assert!(failure(&hardware).await.contains("not TDX"));
    let (_kernel, hardware) = Kernel::mount(|state| state.provider = None);
    assert!(failure(&hardware).await.contains("load the tdx_guest module"));
}

#[tokio::test]
async fn a_boot_is_bound_to_one_cvm_by_rtmr3_or_on_an_older_kernel_by_its_host() {
    let bind = async |hardware: &Hardware, cvm| hardware.bind(BOOT.team, cvm, None).await.is_ok();
    let other = CvmId([3; 32]);
    let (_kernel, hardware) = Kernel::mount(|state| state.config_id = BOOT.digest());
    assert!(hardware.can_bind());
    assert!(bind(&hardware, other).await, "the first ticket decides");
    assert!(!hardware.can_bind());
    assert!(bind(&hardware, other).await, "the node may restart");
    assert!(!bind(&hardware, BOOT.cvm).await, "MRCONFIGID no longer counts");

    let (_kernel, hardware) = Kernel::mount(|state| {
        state.can_extend = false;
        state.config_id = BOOT.digest();
    });
    assert!(bind(&hardware, BOOT.cvm).await && !bind(&hardware, other).await);
}

/// A mock guest agent, which returns `responses` first and then behaves normally.
fn agent(responses: Vec<(u16, Value)>) -> (TempDir, Hardware) {
    let root = TempDir::new().unwrap();
    let responses = Arc::new(Mutex::new(VecDeque::from(responses)));
    std::fs::create_dir_all(root.path().join("var/run")).unwrap();
    std::fs::create_dir_all(root.path().join("sys/kernel/config/tsm/report")).unwrap();
    let listener = tokio::net::UnixListener::bind(root.path().join("var/run/dstack.sock")).unwrap();
    let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
        let canned = responses.lock().pop_front();
        async move {
            let (head, body) = request.into_parts();
            assert_eq!(head.headers["content-type"], "application/json");
            let body: Value =
                serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
            let text = |field: &str| body[field].as_str().unwrap().as_bytes();
            let (status, response) = canned.unwrap_or_else(|| match head.uri.path() {
                "/GetQuote" => {
                    let data = HEX.decode(text("report_data")).unwrap().try_into().unwrap();
                    (200, quoted(ReportData(data), 1))
                }
                "/Info" => (200, json!({"tcb_info": json!({"app_compose": "{ }"}).to_string()})),
                "/GetKey" => (200, json!({"key": HEX.encode(&Sha256::digest(text("path"))), "signature_chain": []})),
                _ => (400, json!({"error": "Service not found"})),
            });
            let body = Full::new(Bytes::from(response.to_string()));
            Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let io = hyper_util::rt::TokioIo::new(stream);
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(io, service.clone()));
        }
    });
    let hardware = Hardware::find_under(root.path()).unwrap();
    (root, hardware)
}

/// The response of a machine that has measured one event, with a log of `logged` events.
fn quoted(data: ReportData, logged: usize) -> Value {
    let event = json!({"imr": 3, "event_type": 0x0800_0001, "digest": "", "event": "app-id", "event_payload": "ab"});
    let log = |events| json!(vec![&event; events]).to_string();
    let quote = machine().measuring(log(1).as_bytes()).unwrap().evidence(&data).quote;
    json!({"quote": HEX.encode(&quote), "event_log": log(logged), "report_data": HEX.encode(&data.0), "vm_config": "{}"})
}

#[tokio::test]
async fn dstack_gives_a_quote_with_its_log_despite_a_race_and_a_key_for_each_purpose() {
    let (_root, hardware) = agent(vec![(200, quoted(DATA, 2))]);
    assert_eq!(hardware.name(), "dstack");
    let Evidence { quote, event_log, .. } = hardware.quote(DATA).await.unwrap();
    let claims = Claims::read(&quote).unwrap();
    assert_eq!(crate::EventLog::read(&event_log).unwrap().replay(&claims).unwrap().events(), 1);
    let key = async |purpose| hardware.key(purpose).await.unwrap().unwrap();
    assert!(key("a").await == key("a").await && key("a").await != key("b").await);

    assert!(hardware.bind(BOOT.team, BOOT.cvm, Some(&BOOT.text())).await.is_ok());
    assert_eq!(hardware.quote(DATA).await.unwrap().compose, "{ }");
    assert!(hardware.bind(BOOT.team, CvmId(BOOT.team.0), Some(&BOOT.text())).await.is_err());
    assert!(hardware.bind(BOOT.team, BOOT.cvm, None).await.is_err());
}

#[tokio::test]
async fn each_failure_of_dstack_is_named() {
    for (responses, message) in [
        (vec![(500, json!({"error": "Failed to get quote"}))], "Failed to get quote"),
        (vec![(200, json!({}))], "invalid JSON"),
        (vec![(200, quoted(ReportData([8; 64]), 1))], "not return the requested quote"),
        (vec![(200, quoted(DATA, 2)); 3], "does not replay"),
        (vec![(200, json!("x".repeat(5 << 20)))], "larger than 4096 KiB"),
    ] {
        let (_root, hardware) = agent(responses);
        let failure = failure(&hardware).await;
        assert!(failure.contains(message), "{failure}");
    }
    let (_root, hardware) = agent(vec![(200, json!({"key": "abcd"}))]);
    assert!(hardware.key("a").await.unwrap_err().to_string().contains("32 bytes"));
}
