//! dstack's guest agent: JSON over HTTP on a Unix socket, with bytes in hex.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use data_encoding::HEXLOWER_PERMISSIVE as HEX;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use umbra_ledger::Evidence;
use zeroize::Zeroizing;

use super::{QuoteError, carries};
use crate::{Claims, EventLog, ReportData};

/// Where the agent listens: in the guest's own `/run`, or mapped into a container.
const SOCKETS: [&str; 2] = ["var/run/dstack.sock", "var/run/dstack/dstack.sock"];
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE: usize = 4 << 20;
const ATTEMPTS: u32 = 3;

#[derive(Debug)]
pub(super) struct Dstack {
    socket: PathBuf,
    client: reqwest::Client,
    compose: OnceLock<String>,
}

impl Dstack {
    pub(super) fn find(root: &Path) -> Result<Option<Self>, QuoteError> {
        let mut sockets = SOCKETS.iter().map(|socket| root.join(socket));
        let Some(socket) = sockets.find(|socket| socket.exists()) else { return Ok(None) };
        // The agent does not use TLS, so skip loading root certificates, which a guest may lack.
        let client = reqwest::Client::builder().unix_socket(socket.clone()).tls_certs_only([]);
        let failed =
            |error: reqwest::Error| QuoteError::Platform(socket.clone(), error.to_string());
        let client = client.timeout(TIMEOUT).build().map_err(failed)?;
        Ok(Some(Self { client, socket, compose: OnceLock::new() }))
    }

    /// Has each later quote come with the app's compose file.
    pub(super) async fn attach_compose(&self) -> Result<(), QuoteError> {
        #[derive(Deserialize)]
        struct Info {
            tcb_info: String,
        }
        #[derive(Deserialize)]
        struct TcbInfo {
            app_compose: String,
        }
        let Info { tcb_info } = self.call("Info", json!({})).await?;
        let tcb_info = serde_json::from_str(&tcb_info);
        let TcbInfo { app_compose } =
            tcb_info.map_err(|_| self.failed("Info has no compose file"))?;
        self.compose.get_or_init(|| app_compose);
        Ok(())
    }

    pub(super) async fn quote(&self, report_data: ReportData) -> Result<Evidence, QuoteError> {
        #[derive(Deserialize)]
        struct Response {
            quote: String,
            event_log: String,
        }
        let mut attempt = 1;
        loop {
            let response: Response =
                self.call("GetQuote", json!({"report_data": HEX.encode(&report_data.0)})).await?;
            let quote = HEX.decode(response.quote.as_bytes()).ok();
            let quote = quote.filter(|quote| carries(quote, &report_data));
            let quote =
                quote.ok_or_else(|| self.failed("it did not return the requested quote"))?;
            let event_log = response.event_log.into_bytes();
            // The agent reads its log after the quote, so an event in between breaks the replay.
            match Claims::read(&quote).and_then(|it| EventLog::read(&event_log)?.replay(&it)) {
                Ok(_) => {
                    let compose = self.compose.get().cloned().unwrap_or_default();
                    return Ok(Evidence { quote, event_log, compose, ..Evidence::default() });
                }
                Err(why) if attempt == ATTEMPTS => return Err(self.failed(why)),
                Err(_) => attempt += 1,
            }
        }
    }

    /// Gets a key. The purpose is sent as `path`, the only field that dstack derives the key from.
    pub(super) async fn key(&self, purpose: &str) -> Result<Zeroizing<[u8; 32]>, QuoteError> {
        #[derive(Deserialize)]
        struct Response {
            key: String,
        }
        let Response { key } =
            self.call("GetKey", json!({"path": purpose, "purpose": "umbra"})).await?;
        let key = Zeroizing::new(HEX.decode(Zeroizing::new(key).as_bytes()).unwrap_or_default());
        let key = key.as_slice().try_into().map(Zeroizing::new);
        key.map_err(|_| self.failed("its key service did not return a key of 32 bytes"))
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        arguments: serde_json::Value,
    ) -> Result<T, QuoteError> {
        #[derive(Deserialize)]
        struct Failure {
            error: String,
        }
        let request = self.client.post(format!("http://dstack/{method}")).json(&arguments);
        let response = crate::http::send_bounded(request, MAX_RESPONSE).await;
        let (head, body) = response.map_err(|error| self.failed(format_args!("{error:#}")))?;
        let body = Zeroizing::new(body);
        if !head.status().is_success() {
            let why = serde_json::from_slice(&body).map_or(String::new(), |it: Failure| it.error);
            return Err(self.failed(format_args!("{method} returned {}: {why:?}", head.status())));
        }
        // Discard the parser's message, which could quote a key.
        serde_json::from_slice(&body)
            .map_err(|_| self.failed(format_args!("{method} returned invalid JSON")))
    }

    fn failed(&self, why: impl ToString) -> QuoteError {
        QuoteError::Platform(self.socket.clone(), why.to_string())
    }
}
