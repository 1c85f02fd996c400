//! The messages of the handshake.

use serde::{Deserialize, Serialize};
use umbra_attest::{Document, Stamp};
use umbra_ledger::{Evidence, PublicKey, RawRecord, Signature, Summary, TeamId};

use crate::attested::admission::Claim;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    Hello(Hello),
    /// Records that the peer lacks. Only the charter's records have their bodies.
    #[serde(rename = "outline")]
    Redacted(Vec<RawRecord>),
    #[serde(rename = "outline_end")]
    RedactedEnd,
    Proof(Proof),
    Accepted,
    Refused(String),
    /// The sender has had an error, and has neither admitted nor refused the peer.
    Failed(String),
    /// The sender has too many quotes to make.
    Busy,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(super) version: u32,
    pub(super) team: TeamId,
    #[serde(with = "serde_bytes")]
    pub(super) nonce: [u8; 32],
    pub(super) claim: Claim,
    pub(super) summary: Summary,
    pub(super) collateral: Vec<Stamp>,
    /// From a device that can resume: the node's session key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) resume: Option<PublicKey>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Proof {
    /// A node's quote and event log. A device sends empty evidence.
    pub(crate) evidence: Evidence,
    /// Collateral that the peer lacks and may need to verify the evidence.
    pub(crate) collateral: Vec<Document>,
    /// From a node to a device, beside a quote: a key that exists only in the node's memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) session_key: Option<PublicKey>,
    /// In place of a quote: that key's signature over the report data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resumed: Option<Signature>,
}
