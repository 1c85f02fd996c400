//! What travels on a stream: a request, and then whatever that request calls for.
//!
//! A frame is a length in four big-endian bytes, and that much CBOR. Unknown fields are ignored.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use umbra_ledger::audit::Chain;
use umbra_ledger::{CvmId, Hash, RawRecord, Summary, Time, cbor};
use umbra_rules::Endpoint;
use umbra_store::Query;

use crate::MeshError;
pub use crate::relay::Search;

/// The largest frame: a page, and one record of the largest size.
const MAX_FRAME: usize = 16 << 20;
/// The largest frame that opens a stream or a connection.
pub(crate) const MAX_OPENING: usize = 512 << 10;
/// A page of an outline, and one record of the largest size that an outline holds.
pub(crate) const MAX_OUTLINE_PAGE: usize = 2 << 20;
/// How long a question about news is held open.
pub(crate) const NO_NEWS: std::time::Duration = std::time::Duration::from_secs(20);
const PAGE: usize = 1 << 20;

/// The first frame of every stream.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Exchanges records.
    Sync(Summary),
    /// From a guest: the record that makes it a device. The answer is `()`.
    Redeem(RawRecord),
    /// The answer is `()`, once the node has other heads than these or new collateral, or in 20 s.
    #[serde(rename = "news")]
    WaitForChange(Vec<Hash>),
    /// The answer is evidence that carries this nonce.
    Attest(#[serde(with = "serde_bytes")] [u8; 32]),
    /// The answer is a [`Health`].
    Health,
    /// The answer is a list of [`Metric`]s.
    Metrics,
    /// The answer is text: the sandbox's own list of its lasting sessions.
    Sessions,
    /// The answer is a list of the names of those that are running, for whoever may stop the CVM.
    SessionNames,
    /// The answer is `()`, and after it the stream is an SSH connection to the sandbox.
    Session,
    /// From a dev node: the rest of the stream is a sandbox's connection, with its TLS removed.
    /// Without an endpoint it is plain HTTP whose requests each name their own.
    Egress(Option<Endpoint>),
    /// From an admin, to a gateway: until the stream ends, it sends dev nodes to other gateways and
    /// closes connections between their requests. The answer is `()`.
    #[serde(rename = "leave")]
    Drain,
    /// The answer says whether the rest of the stream leads to the node that is sought.
    Relay(Search),
    /// Has the node sync with these CVMs' nodes. The answer is those that then enforce all that it does.
    #[serde(rename = "spread")]
    Propagate(Vec<CvmId>),
    /// From a device, to a gateway that has lost secrets of its member's. The answer is a list of
    /// their escrow keys. The device sends back those that it releases, and the last answer is `()`.
    Escrow,
    /// The answers are pages of requests or events, up to an empty one.
    Query(Query),
    /// The answer is a listing of the audit chains that have grown.
    Chains {
        /// That of the last listing.
        cursor: umbra_store::ChainCursor,
        /// Whether to wait up to 20 s for one to grow.
        wait: bool,
    },
    /// The answers are lists of these chains' segments, each from an entry on, up to an empty list.
    Segments(Vec<(Chain, u64)>),
    /// From a node that is ending: its own chains, with their lengths. The answer is those of which
    /// less is held, each with what is. Their segments follow in lists up to an empty one, and the
    /// last answer is `()`.
    HandOver(Vec<(Chain, u64)>),
}

/// How a node is doing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// Whether it can do its job: a gateway while it can log, and a dev node once its sandbox runs.
    pub ready: bool,
    /// What keeps it from being ready, if waiting will not help.
    pub fault: Option<String>,
    /// Whether it is a gateway that is past the staleness limit.
    pub stale: bool,
    /// How many gateways it is connected to.
    pub gateways: usize,
    /// How many of sandboxes' connections it carries, if it is a gateway.
    pub open: usize,
    /// Its clock.
    pub time: Time,
    /// Some of its ledger's newest records: all of them, unless there are very many.
    pub heads: Vec<Hash>,
    /// The version of its program. The first release does not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

/// One figure of a node's. As in Prometheus, a counter's name ends in `_total`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metric {
    /// Its name.
    pub name: String,
    /// What it counts.
    pub help: String,
    /// The figure.
    pub value: u64,
}

/// A request that was not served.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Declined {
    /// The peer may not ask for that.
    Forbidden(String),
    /// Something went wrong.
    Failed(String),
}

impl From<Declined> for MeshError {
    fn from(declined: Declined) -> Self {
        // A peer's words end up in terminals and logs.
        let tame = |text: String| text.chars().filter(|c| !c.is_control()).take(2000).collect();
        match declined {
            Declined::Forbidden(why) => Self::Forbidden(tame(why)),
            Declined::Failed(why) => Self::Failed(tame(why)),
        }
    }
}

/// Sends an answer.
pub async fn answer<T: Serialize>(
    stream: &mut (impl AsyncWrite + Unpin),
    answer: Result<T, Declined>,
) -> Result<(), MeshError> {
    send(stream, &answer).await
}

/// Waits for an answer.
pub async fn answered<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<T, MeshError> {
    Ok(receive::<Result<T, Declined>>(stream, MAX_FRAME).await??)
}

pub(crate) async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> Result<(), MeshError> {
    let body = cbor::encode(message);
    stream.write_all(&[&(body.len() as u32).to_be_bytes(), body.as_slice()].concat()).await?;
    Ok(stream.flush().await?)
}

pub(crate) async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> Result<T, MeshError> {
    let length = stream.read_u32().await?;
    if length as usize > limit {
        return Err(MeshError::Protocol(format!(
            "a frame of {length} bytes is over the limit of {limit}"
        )));
    }
    // The buffer grows with the bytes that really come, not with the length that is claimed.
    let mut body = Vec::new();
    if stream.take(length.into()).read_to_end(&mut body).await? < length as usize {
        return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
    }
    cbor::decode(&body).map_err(|error| MeshError::Protocol(error.to_string()))
}

/// Groups records into pages of about a mebibyte.
pub(crate) fn pages(
    records: impl Iterator<Item = RawRecord>,
) -> impl Iterator<Item = Vec<RawRecord>> {
    let mut records = records.peekable();
    std::iter::from_fn(move || {
        let mut size = 0;
        let page = std::iter::from_fn(|| {
            let record = records.next_if(|record| size == 0 || size + record.size() <= PAGE)?;
            size += record.size();
            Some(record)
        });
        Some(page.collect::<Vec<_>>()).filter(|page| !page.is_empty())
    })
}
