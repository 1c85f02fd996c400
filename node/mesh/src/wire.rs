//! The frames and messages on a stream. Every stream starts with one [`Request`].
//!
//! A frame is a four-byte big-endian length, followed by that many bytes of CBOR. Unknown fields
//! are ignored. Each frame after the request holds a `Result<T, Declined>`, and the table in
//! `requests.rs` gives the `T` for each request.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use umbra_attest::{Document, Stamp};
use umbra_ledger::audit::Chain;
use umbra_ledger::{CvmId, Hash, HeldRequest, PublicKey, RawRecord, Summary, Time, Verdict, cbor};
use umbra_rules::{Endpoint, Name};
use umbra_store::{ChainCursor, Query};

use crate::MeshError;
pub use crate::protocols::history::{HistoryPage, HistoryQuery};

/// The largest frame. It fits a page plus one record of the largest size.
const MAX_FRAME: usize = 16 << 20;
/// The largest request frame.
pub(crate) const MAX_REQUEST: usize = 512 << 10;
/// Fits a page of a redacted ledger, or the largest record that one can hold: a checkpoint.
pub(crate) const MAX_REDACTED_PAGE: usize = 9 << 20;
/// How long a node holds a request open while it waits for something to report.
pub(crate) const LONG_POLL: std::time::Duration = std::time::Duration::from_secs(20);
pub(crate) const PAGE: usize = 1 << 20;

/// The first frame of every stream.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Exchanges records, starting from a summary of the sender's ledger.
    Sync(Summary),
    /// From a joiner: the record that makes the joiner a device.
    Redeem(RawRecord),
    /// Waits up to 20 s for the node to have other heads than these, or new collateral.
    #[serde(rename = "news")]
    WaitForChange(Vec<Hash>),
    /// Requests a new quote that is bound to this nonce.
    Attest(#[serde(with = "serde_bytes")] [u8; 32]),
    /// Requests the node's health. Updates follow while the stream stays open, for up to 20 s.
    Health,
    /// Requests the node's metrics.
    Metrics,
    /// Requests the sandbox's own list of its persistent sessions.
    Sessions,
    /// From a device that may stop the CVM: requests the names of the running sessions.
    SessionNames,
    /// After the response, the stream is an SSH connection to the sandbox.
    Session,
    /// From a dev node: the rest of the stream is a sandbox's connection, with its TLS removed.
    /// Without an endpoint, the connection is plain HTTP and each request names its own host.
    Egress(Option<Endpoint>),
    /// From an admin to a gateway. Until the stream ends, the gateway reports that it is not ready,
    /// so that dev nodes use other gateways, and closes each connection between two requests.
    #[serde(rename = "leave")]
    Drain,
    /// Searches for a node. If it is found, the rest of the stream leads to it.
    Relay(Search),
    /// Makes the node sync with these CVMs' nodes. The response lists the CVMs that did sync.
    #[serde(rename = "spread")]
    Propagate(Vec<CvmId>),
    /// From a device to a gateway that has lost its member's secrets. The gateway sends their
    /// escrow keys, the device returns those that it releases, and the gateway acknowledges.
    Escrow,
    /// Queries the audit log. The responses are pages of rows, ending with an empty page.
    Query(Query),
    /// Lists the audit chains that have grown.
    Chains {
        /// The cursor of the previous listing.
        cursor: ChainCursor,
        /// Whether to wait up to 20 s for a chain to grow.
        wait: bool,
    },
    /// Fetches each chain from the given entry on, in pages that end with an empty page.
    Segments(Vec<(Chain, u64)>),
    /// From a node that is shutting down: its own chains and their lengths. The peer lists those
    /// that it is behind on, receives pages of segments up to an empty one, and acknowledges.
    HandOver(Vec<(Chain, u64)>),
    /// From a device to a gateway: requests what waits for its member. The gateway sends it again at
    /// each change, and at least every 20 s, for as long as the stream stays open.
    Inbox,
    /// From a device to a gateway: the owner's answer to a held request of this CVM.
    AnswerHeld {
        /// The sandbox's CVM.
        cvm: CvmId,
        /// The answer.
        verdict: Verdict,
    },
    /// From a device to a gateway: the owner's denial of an access request of this CVM.
    DenyFiled {
        /// The sandbox's CVM.
        cvm: CvmId,
        /// The denial.
        verdict: Verdict,
    },
    /// From a device to a gateway: requests the receipt for `COMMIT` or `COMMIT:REF`. The responses are pages of
    /// its text, ending with an empty page. If that is the only one, no such push is in the log.
    Receipt(String),
    /// From a device: its time zone, locale and git identity, as variables for its later sessions.
    Personalize(BTreeMap<String, String>),
    /// Like `Session`, but to the sandbox's rescue container.
    Rescue,
    /// Requests the sandbox's own list of its tasks.
    Tasks {
        /// Whether to count each task's commits and changed files, which takes longer.
        with_counts: bool,
    },
    /// From the owner: acts on the sandbox's snapshots. The response lists them afterwards.
    Snapshots(SnapshotAction),
    /// From the owner: offers this snapshot, or else a new one. The node sends it to whoever takes
    /// the offer, or on this stream if the device first sends a byte.
    ExportSnapshot(Option<Name>),
    /// From the owner: replaces the sandbox's files with an offered snapshot. The first response says
    /// whether the node could take the offer itself. If not, the device sends the snapshot on this
    /// stream. The second response comes when the sandbox runs again.
    ImportSnapshot(Offer),
    /// From a device to a gateway: requests what the ledger has dropped.
    History(HistoryQuery),
}

/// What to do with a sandbox's snapshots.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotAction {
    /// Nothing but listing them.
    List,
    /// Takes one.
    Take(Name),
    /// Takes one of the current files, and restarts the sandbox with the files of this one.
    Restore(Name),
    /// Deletes one.
    Delete(Name),
}

/// A snapshot of a sandbox's files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its name.
    pub name: Name,
    /// When it was taken.
    pub time: Time,
    /// The size of its files.
    pub bytes: u64,
    /// How many of those bytes no earlier snapshot had.
    pub copied: u64,
}

/// How a node on the same machine can fetch a snapshot, so that it need not pass through the device.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Offer {
    /// Names a Unix socket. Every user of the machine can list those.
    pub socket: Hash,
    /// The secret to send on that socket.
    pub token: Hash,
}

/// What waits for one member at one gateway.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inbox {
    /// The held requests of the member's own sandboxes, oldest first.
    pub held: Vec<HeldRequest>,
    /// When each CVM whose traffic the member may see last filed an access request.
    pub last_filed: BTreeMap<CvmId, Time>,
}

/// One message of a sync, in either direction.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncMessage {
    /// A page of records that the receiver lacks.
    Records(Vec<RawRecord>),
    /// The sender has no more records.
    End {
        /// The sender's summary. Version 1 sends only its heads.
        heads: Vec<Hash>,
        /// The milliseconds since the sender's last contact with an admin's device.
        #[serde(default)]
        age: Option<u64>,
        /// The versions of the sender's collateral.
        #[serde(default)]
        collateral: Vec<Stamp>,
    },
    /// Collateral that is newer than the receiver's.
    Collateral(Vec<Document>),
    /// The server has written the records to its disk, and enforces them.
    Stored,
}

/// The state of a search for a relayed path to a node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Search {
    pub(crate) to: PublicKey,
    pub(crate) visited: Vec<PublicKey>,
    pub(crate) hops: u8,
}

/// The outcome of a [`Search`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SearchResult {
    /// The rest of the stream leads to the node.
    Connected,
    /// The search has visited these nodes without success.
    NotFound(Vec<PublicKey>),
}

/// A node's report of its own state.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// A gateway is ready while it can log and is not draining. A dev node is ready once its
    /// sandbox runs.
    pub ready: bool,
    /// Why the node is not ready, if waiting will not help.
    pub fault: Option<String>,
    /// Whether the node is a gateway that is past the staleness limit.
    pub stale: bool,
    /// How many gateways a dev node is connected to.
    pub gateways: usize,
    /// How many connections from sandboxes a gateway has open.
    pub open: usize,
    /// The time by the node's clock.
    pub time: Time,
    /// The heads of the node's ledger, truncated if there are very many.
    pub heads: Vec<Hash>,
    /// The node's release. Version 1 does not report it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

/// One metric of a node. As in Prometheus, a counter's name ends in `_total`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metric {
    /// The metric's name.
    pub name: String,
    /// A description of what the metric measures.
    pub help: String,
    /// The current value.
    pub value: u64,
}

/// Why a request was not served.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Declined {
    /// The requester is not allowed to make this request.
    Forbidden(String),
    /// The node tried to serve the request and failed.
    Failed(String),
}

impl Declined {
    /// A [`Declined::Failed`] with the message of `error`.
    pub fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<Declined> for MeshError {
    fn from(declined: Declined) -> Self {
        // A peer's message is shown in terminals and logs.
        let sanitize = |text: String| text.chars().filter(|c| !c.is_control()).take(2000).collect();
        match declined {
            Declined::Forbidden(why) => Self::Forbidden(sanitize(why)),
            Declined::Failed(why) => Self::Failed(sanitize(why)),
        }
    }
}

/// Sends a response of any type. Only protocols that have no [`Request`], and the simulator's
/// dishonest node, call this directly. Everything else uses a [`crate::Responder`].
#[doc(hidden)]
pub async fn respond<T: Serialize>(
    stream: &mut (impl AsyncWrite + Unpin),
    response: Result<T, Declined>,
) -> Result<(), MeshError> {
    send(stream, &response).await
}

/// Reads a frame that [`respond`] sent.
#[doc(hidden)]
pub async fn read_response<T: DeserializeOwned>(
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
    // The buffer grows as bytes arrive, so a false length cannot make this side allocate memory.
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
