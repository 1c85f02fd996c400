//! A stand-in for dstack's guest agent, with the emulator in place of TDX.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use data_encoding::HEXLOWER as HEX;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use umbra_attest::{Claims, Emulator, ReportData};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, Register48, TeamId};

use crate::mock::{Reply, reply};

const KEY_PROVIDER: &str = r#"{"name":"kms","id":"3059"}"#;

pub(super) struct GuestAgent {
    compose: String,
    /// The value of `UMBRA_BOOT`.
    ids: String,
    machine: Emulator,
}

/// One of the examples in `packaging/dstack/`, completed for the stand-in's OS and key service.
pub(super) fn measurements(example: &str) -> String {
    let quote = boot(&TeamId([0; 32]), "").evidence(&ReportData([0; 64])).quote;
    let mut file: Value = serde_json::from_str(example).unwrap();
    file["measurements"]["dstack"]["os"] = json!([Claims::read(&quote).unwrap().boot]);
    file["measurements"]["dstack"]["key_provider"] = KEY_PROVIDER.into();
    file.to_string()
}

fn boot(team: &TeamId, compose: &str) -> Emulator {
    let firmware =
        (0..3).map(|imr| json!({"imr": imr, "event_type": 1, "digest": Register48([imr; 48])}));
    let events = [("compose-hash", &Sha256::digest(compose)[..]), ("key-provider", KEY_PROVIDER.as_bytes()), ("system-ready", b"")]
        .map(|(event, payload)| json!({"imr": 3, "event_type": 0x0800_0001, "event": event, "event_payload": HEX.encode(payload)}));
    let log = Value::from_iter(firmware.chain(events)).to_string();
    let os = "dstack".parse().unwrap();
    Emulator::boot(team, &CvmId([0; 32]), CvmRole::Dev, &os, None)
        .measuring(log.as_bytes())
        .unwrap()
}

impl GuestAgent {
    pub(super) fn of(compose: String) -> Self {
        let ids =
            compose.split_once("UMBRA_BOOT=").unwrap().1.split_once('\\').unwrap().0.to_owned();
        let team = ids.split_once('.').unwrap().0.parse().unwrap();
        Self { machine: boot(&team, &compose), compose, ids }
    }

    /// The variables that reach the container: dstack must allow each, and Docker's file must name it.
    pub(super) fn container_environment(
        &self,
        mut given: Vec<(String, String)>,
    ) -> Vec<(String, String)> {
        let compose: Value = serde_json::from_str(&self.compose).unwrap();
        let allowed = compose["allowed_envs"].as_array().unwrap();
        let services = compose["docker_compose_file"].as_str().unwrap();
        given.retain(|(name, _)| {
            allowed.contains(&json!(name)) && services.contains(&format!("- {name}\n"))
        });
        given.push(("UMBRA_BOOT".into(), self.ids.clone()));
        given
    }

    pub(super) fn serve(self, socket: &Path) -> impl Future<Output = ()> + use<> {
        let _ = std::fs::remove_file(socket);
        let listener = tokio::net::UnixListener::bind(socket).unwrap();
        let agent = Arc::new(self);
        let service = service_fn(move |request| agent.clone().respond(request));
        async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()),
                );
            }
        }
    }

    async fn respond(
        self: Arc<Self>,
        request: hyper::Request<Incoming>,
    ) -> Result<Reply, Infallible> {
        let (head, body) = request.into_parts();
        let body: Value =
            serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
        let text = |field: &str| body[field].as_str().unwrap();
        let response = match head.uri.path() {
            "/Info" => json!({"tcb_info": json!({"app_compose": self.compose}).to_string()}),
            "/GetKey" => {
                json!({"key": HEX.encode(&Sha256::digest([&self.ids, text("path")].concat()))})
            }
            "/GetQuote" => {
                let data = HEX.decode(text("report_data").as_bytes()).unwrap();
                let evidence = self.machine.evidence(&ReportData(data.try_into().unwrap()));
                json!({"quote": HEX.encode(&evidence.quote), "event_log": str::from_utf8(&evidence.event_log).unwrap()})
            }
            _ => return Ok(reply(400, &json!({"error": "Service not found"}))),
        };
        Ok(reply(200, &response))
    }
}
