//! What a receipt says. `docs/specs/receipts.md` describes each field.

use std::collections::{BTreeMap, BTreeSet};

use data_encoding::BASE64;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use umbra_ledger::act::Attestation;
use umbra_ledger::audit::Decision;
use umbra_ledger::{Cvm, CvmId, PublicKey, TeamId, Time, Verdict, cbor};
use umbra_rules::{Id, Name, RefUpdate};

use crate::ReceiptError;

pub(crate) const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";
pub(crate) const PREDICATE_TYPE: &str = "urn:umbra:push-receipt:1";

/// An in-toto statement about one commit.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Statement {
    #[serde(rename = "_type")]
    pub(crate) kind: String,
    pub(crate) subject: [Subject; 1],
    pub(crate) predicate_type: String,
    /// What it says of the commit.
    pub predicate: Predicate,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Subject {
    name: String,
    digest: BTreeMap<String, String>,
}

impl Subject {
    pub(crate) fn of(update: &RefUpdate) -> Self {
        Self {
            name: update.name.clone(),
            digest: [("gitCommit".into(), update.new.clone())].into(),
        }
    }
}

/// The facts of one push.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Predicate {
    /// The team's id.
    pub team: TeamId,
    /// Whether the quotes come from hardware.
    pub hardware_proof: bool,
    /// What the receipt does not show, for whoever reads it without `umbra`.
    pub not_shown: Vec<String>,
    /// The URL of the repository.
    pub repository: String,
    /// The ref, with its old and new commit.
    pub update: RefUpdate,
    /// When the gateway allowed the push.
    pub time: Timestamp,
    /// The sandbox's owner.
    pub member: String,
    /// The owner's approval, if the push was held.
    pub approval: Option<Verdict>,
    /// The CVM of the sandbox.
    pub cvm: Machine,
    /// The gateway that forwarded the push.
    pub gateway: Machine,
    /// The rules of each profile that applied to the sandbox.
    pub policy: BTreeMap<Name, Vec<String>>,
    /// The hosts that the sandbox had been allowed to reach, up to and including the push.
    pub hosts: BTreeSet<String>,
    /// Whether there were more hosts than the 10,000 listed.
    pub has_more_hosts: bool,
    /// The names of the secrets that had been injected for it.
    pub secrets: BTreeSet<Id>,
    /// The time of the earliest request that `hosts` and `secrets` take into account.
    pub since: Timestamp,
    /// The gateway that signed this statement.
    pub issuer: Machine,
    /// When it did.
    pub issued: Timestamp,
    /// The gateway's signed segment of the audit log, whose only entry is the push.
    pub(crate) entry: Packed,
    /// An excerpt of the ledger as it was at the push.
    pub(crate) records: Packed,
    /// An excerpt of the ledger as the issuer has it.
    pub(crate) issuer_records: Packed,
    /// Intel's documents, by which the quotes are verified.
    pub(crate) collateral: Packed,
}

/// A CVM and its node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    /// The CVM's id.
    pub id: CvmId,
    /// Its name.
    pub name: Name,
    /// The image that it ran.
    pub image: Name,
    /// Its node's key.
    pub key: PublicKey,
    /// The quote with which the node enrolled, in base64.
    pub quote: String,
}

impl Machine {
    pub(crate) fn of(cvm: &Cvm) -> Option<Self> {
        let node = cvm.node()?;
        let quote = BASE64.encode(&node.evidence.quote);
        Some(Self {
            id: cvm.id,
            name: cvm.name.clone(),
            image: cvm.image.clone(),
            key: node.key,
            quote,
        })
    }
}

/// Signed bytes in their own format, which is CBOR, in base64.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Packed(String);

impl Packed {
    pub(crate) fn new(value: &impl Serialize) -> Self {
        Self(BASE64.encode(&cbor::encode(value)))
    }

    pub(crate) fn unpack<T: DeserializeOwned>(&self) -> Result<T, ReceiptError> {
        let bytes = BASE64.decode(self.0.as_bytes()).map_err(ReceiptError::malformed)?;
        cbor::decode(&bytes).map_err(ReceiptError::malformed)
    }
}

pub(crate) fn not_shown(attestation: Attestation) -> Vec<String> {
    let emulated = "There is no hardware proof. The team's attestation is emulated, so whoever controls \
        its machines could have made this receipt.";
    let always = [
        "It does not show that the commit is correct, safe or reviewed.",
        "It does not show who or what wrote the commit, only that this sandbox pushed it.",
        "It does not show that the server accepted the push, or that the ref still has the commit.",
        "It does not show what was copied into the sandbox or typed there.",
        "It does not show what the team has signed since, such as a removal.",
    ];
    let emulated = (attestation == Attestation::Emulated).then_some(emulated);
    emulated.into_iter().chain(always).map(String::from).collect()
}

/// The URL of the repository that `push` went to.
pub(crate) fn repository(push: &Decision) -> String {
    let path = push.path.strip_suffix("/git-receive-pack").unwrap_or(&push.path);
    let is_default = push.scheme.default_port() == Some(push.port);
    let port = if is_default { String::new() } else { format!(":{}", push.port) };
    format!("{}://{}{port}{path}", push.scheme, push.host)
}

pub(crate) fn timestamp(time: Time) -> Timestamp {
    Timestamp::from_millisecond(time.try_into().unwrap_or(i64::MAX)).unwrap_or(Timestamp::MAX)
}
