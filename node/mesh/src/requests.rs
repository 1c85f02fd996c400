//! Ties each request to the type of its response, for both sides.
//!
//! The table below generates the requester's `Link::request_*` methods and the node's [`Call`]
//! enum, so the two sides cannot disagree about a type.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use umbra_ledger::audit::{Chain, Segment};
use umbra_ledger::{CvmId, EscrowKey, Evidence, Hash, RawRecord, Summary, Verdict};
use umbra_rules::{Endpoint, Name};
use umbra_store::{ChainCursor, Listing, Page, Query};

use crate::link::with_timeout;
use crate::wire::{
    self, Declined, Health, HistoryPage, HistoryQuery, Inbox, Metric, Offer, Request, Search,
    SearchResult, Snapshot, SnapshotAction, SyncMessage,
};
use crate::{Link, MeshError, Stream};

/// The pause before requesting a node's health again, once the node has stopped sending updates.
const HEALTH_RETRY: Duration = Duration::from_millis(200);

/// Each row is `method: Variant(arguments) -> Response;`. If the requester sends more frames after
/// the request, `, then Upload` gives their type.
macro_rules! requests {
    ($(
        $method:ident: $name:ident $(($argument:ident: $type:ty))? $({ $($field:ident: $of:ty),+ })?
            -> $response:ty $(, then $upload:ty)?;
    )+) => {
        /// A received [`Request`]: its arguments, and a responder for its type of response.
        pub enum Call {$(
            #[doc = concat!("See [`Request::", stringify!($name), "`].")]
            $name($($type,)? $($($of,)+)? Responder<$response $(, $upload)?>),
        )+}

        impl Call {
            pub(crate) fn new(request: Request, stream: Stream) -> Self {
                match request {$(
                    Request::$name $(($argument))? $({ $($field),+ })? => {
                        Self::$name($($argument,)? $($($field,)+)? TypedStream::new(stream))
                    }
                )+}
            }

            pub(crate) fn name(&self) -> &'static str {
                match self { $(Self::$name(..) => stringify!($name),)+ }
            }

            /// Responds that the peer may not make this request.
            pub async fn forbid(self, why: impl ToString) -> Result<(), MeshError> {
                let mut stream = match self { $(Self::$name(.., responder) => responder.stream,)+ };
                wire::respond::<()>(&mut stream, Err(Declined::Forbidden(why.to_string()))).await
            }
        }

        impl Link {$(
            pub(crate) async fn $method(
                &self, $($argument: $type)? $($($field: $of),+)?
            ) -> Result<Requester<$response $(, $upload)?>, MeshError> {
                let request = Request::$name $(($argument))? $({ $($field),+ })?;
                self.open(&request).await.map(TypedStream::new)
            }
        )+}
    };
}

requests! {
    request_sync: Sync(summary: Summary) -> SyncMessage, then SyncMessage;
    request_redeem: Redeem(record: RawRecord) -> ();
    request_change: WaitForChange(heads: Vec<Hash>) -> ();
    request_quote: Attest(nonce: [u8; 32]) -> Evidence;
    request_health: Health -> Health;
    request_metrics: Metrics -> Vec<Metric>;
    request_sessions: Sessions -> String;
    request_session_names: SessionNames -> Vec<String>;
    request_session: Session -> ();
    request_egress: Egress(endpoint: Option<Endpoint>) -> Infallible;
    request_drain: Drain -> ();
    request_relay: Relay(search: Search) -> SearchResult;
    request_propagate: Propagate(cvms: Vec<CvmId>) -> Vec<CvmId>;
    request_escrow: Escrow -> Vec<EscrowKey>, then Vec<EscrowKey>;
    request_query: Query(query: Query) -> Page;
    request_chains: Chains { cursor: ChainCursor, wait: bool } -> Listing;
    request_segments: Segments(wanted: Vec<(Chain, u64)>) -> Vec<Segment>;
    request_handover: HandOver(own: Vec<(Chain, u64)>) -> Vec<(Chain, u64)>, then Vec<Segment>;
    request_inbox: Inbox -> Inbox;
    request_answer: AnswerHeld { cvm: CvmId, verdict: Verdict } -> ();
    request_denial: DenyFiled { cvm: CvmId, verdict: Verdict } -> ();
    request_receipt: Receipt(commit: String) -> String;
    request_personalize: Personalize(variables: BTreeMap<String, String>) -> ();
    request_rescue: Rescue -> ();
    request_tasks: Tasks { with_counts: bool } -> String;
    request_snapshots: Snapshots(action: SnapshotAction) -> Vec<Snapshot>;
    request_export: ExportSnapshot(name: Option<Name>) -> Offer;
    request_import: ImportSnapshot(offer: Offer) -> bool;
    request_history: History(query: HistoryQuery) -> HistoryPage;
}

/// A request's stream, on which this side can send only `Out` and receive only `In`.
pub struct TypedStream<Out, In> {
    stream: Stream,
    types: PhantomData<fn(Out) -> In>,
}

/// The node's end of a request.
pub type Responder<Response, Upload = Infallible> = TypedStream<Response, Upload>;
type Requester<Response, Upload = Infallible> = TypedStream<Upload, Response>;

impl<Out, In> TypedStream<Out, In> {
    fn new(stream: Stream) -> Self {
        Self { stream, types: PhantomData }
    }

    /// The raw stream, for bytes that come between two frames.
    pub fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    /// The raw stream, for a request that continues in another protocol, such as SSH.
    pub fn into_stream(self) -> Stream {
        self.stream
    }
}

impl<Out: Serialize, In> TypedStream<Out, In> {
    /// Sends one frame.
    pub async fn send(&mut self, message: Result<Out, Declined>) -> Result<(), MeshError> {
        wire::respond(&mut self.stream, message).await
    }
}

impl<Out, In: DeserializeOwned> TypedStream<Out, In> {
    /// Waits up to 30 s for the next frame.
    pub async fn receive(&mut self) -> Result<In, MeshError> {
        with_timeout(wire::read_response(&mut self.stream)).await
    }

    /// Waits for the result of work that may take any time. The wait ends if the connection is lost.
    pub(crate) async fn receive_eventually(&mut self) -> Result<In, MeshError> {
        wire::read_response(&mut self.stream).await
    }

    async fn upgrade(mut self) -> Result<(In, Stream), MeshError> {
        Ok((self.receive().await?, self.stream))
    }
}

/// `Escrow` and `HandOver` exchange lists in both directions, and end with an acknowledgement.
impl<A, B> TypedStream<Vec<A>, Vec<B>> {
    /// Tells the requester whether its upload has been stored.
    pub async fn acknowledge(mut self, outcome: Result<(), Declined>) -> Result<(), MeshError> {
        wire::respond(&mut self.stream, outcome).await
    }

    pub(crate) async fn acknowledged(mut self) -> Result<(), MeshError> {
        with_timeout(wire::read_response(&mut self.stream)).await
    }
}

impl Responder<Health> {
    /// Sends the node's health. For the next 20 s, or until the requester closes the stream, sends
    /// it again whenever `changes` fires and a field that [`Link::wait_for_health`] names differs.
    pub async fn send_updates(
        mut self,
        read_health: impl Fn() -> Health,
        mut changes: watch::Receiver<()>,
    ) -> Result<(), MeshError> {
        let deadline = Instant::now() + wire::LONG_POLL;
        let mut sent = None;
        loop {
            let health = read_health();
            let state =
                Some((health.ready, health.fault.clone(), health.gateways, health.open > 0));
            if sent != state {
                sent = state;
                self.send(Ok(health)).await?;
            }
            tokio::select! {
                biased;
                _ = self.stream.read_u8() => return Ok(()),
                () = sleep_until(deadline) => return Ok(()),
                Ok(()) = changes.changed() => {}
            }
        }
    }
}

impl Link {
    /// The node's current health.
    pub async fn health(&self) -> Result<Health, MeshError> {
        self.request_health().await?.receive().await
    }

    /// Returns the first health report that satisfies `is_done`. The caller sets the timeout.
    ///
    /// A node reports at once when `ready`, `fault` or `gateways` changes, or `open` falls to zero.
    /// Other fields can be 20 s late. A version 1 node sends no updates, and is polled instead.
    pub async fn wait_for_health(
        &self,
        is_done: impl Fn(&Health) -> bool,
    ) -> Result<Health, MeshError> {
        loop {
            let mut updates = self.request_health().await?;
            let mut next = Some(updates.receive().await?);
            while let Some(health) = next {
                if is_done(&health) {
                    return Ok(health);
                }
                next = updates.receive().await.ok();
            }
            sleep(HEALTH_RETRY).await;
        }
    }

    /// Waits until a gateway has no open connections. The caller sets the timeout.
    pub async fn wait_until_drained(&self) -> Result<(), MeshError> {
        self.wait_for_health(|health| health.open == 0).await.map(drop)
    }

    /// The node's metrics.
    pub async fn metrics(&self) -> Result<Vec<Metric>, MeshError> {
        self.request_metrics().await?.receive().await
    }

    /// The list of persistent sessions. The sandbox wrote it, so it is not trusted.
    pub async fn sessions(&self) -> Result<String, MeshError> {
        self.request_sessions().await?.receive().await
    }

    /// The names of the sessions that are running.
    pub async fn session_names(&self) -> Result<Vec<String>, MeshError> {
        self.request_session_names().await?.receive().await
    }

    /// Opens an SSH connection to the node's sandbox.
    pub async fn open_ssh(&self) -> Result<Stream, MeshError> {
        Ok(self.request_session().await?.upgrade().await?.1)
    }

    /// Opens an SSH connection to the rescue container of the node's sandbox.
    pub async fn open_rescue(&self) -> Result<Stream, MeshError> {
        Ok(self.request_rescue().await?.upgrade().await?.1)
    }

    /// Sets the variables of this device's later sessions.
    pub async fn personalize(&self, variables: BTreeMap<String, String>) -> Result<(), MeshError> {
        self.request_personalize(variables).await?.receive().await
    }

    /// The list of tasks. The sandbox wrote it, so it is not trusted.
    pub async fn tasks(&self, with_counts: bool) -> Result<String, MeshError> {
        self.request_tasks(with_counts).await?.receive().await
    }

    /// Opens a stream to a gateway for one connection of a sandbox, without waiting for a response.
    pub async fn open_egress(&self, endpoint: Option<Endpoint>) -> Result<Stream, MeshError> {
        Ok(self.request_egress(endpoint).await?.into_stream())
    }

    /// Makes a gateway drain its connections, until the returned stream is dropped.
    pub async fn drain(&self) -> Result<Stream, MeshError> {
        Ok(self.request_drain().await?.upgrade().await?.1)
    }

    pub(crate) async fn relay(&self, search: Search) -> Result<(SearchResult, Stream), MeshError> {
        self.request_relay(search).await?.upgrade().await
    }

    /// Makes the node sync with these CVMs, and returns those that then have all its records.
    pub async fn propagate(&self, cvms: Vec<CvmId>) -> Result<Vec<CvmId>, MeshError> {
        self.request_propagate(cvms).await?.receive().await
    }

    /// Returns once the node has other heads than `heads` or new collateral, or after 20 s.
    pub async fn wait_for_change(&self, heads: Vec<Hash>) -> Result<(), MeshError> {
        self.request_change(heads).await?.receive().await
    }

    /// Sends the record with which a joiner joins the team.
    pub async fn redeem(&self, record: RawRecord) -> Result<(), MeshError> {
        self.request_redeem(record).await?.receive().await
    }

    /// Fetches a gateway's escrow keys, and sends back those that `release` releases.
    pub async fn release_escrow(
        &self,
        release: impl FnMut(&EscrowKey) -> Option<EscrowKey>,
    ) -> Result<(), MeshError> {
        let mut stream = self.request_escrow().await?;
        let released = stream.receive().await?.iter().filter_map(release).collect();
        stream.send(Ok(released)).await?;
        stream.acknowledged().await
    }
}
