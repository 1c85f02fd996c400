//! Collateral: Intel's signed and dated statements of which platforms are revoked or out of date.
//!
//! Each document verifies on its own against the root, so it may come from any source. A set keeps
//! the newest document on each subject, so merging two sets gives the same result in either order.

mod document;
mod fetch;
mod own_ca;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use dcap_qvl::QuoteCollateralV3;
pub use document::Document;
use document::Signed;
pub use fetch::{INTEL_PCS, fetch, source};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use umbra_ledger::{Fmspc, Team, Time};

use crate::{Rejection, Root};

/// Intel has about twenty TDX platform models.
const MAX_DOCUMENTS: usize = 128;
const WEEK: Time = 7 * 86_400_000;
const LIFETIME: Time = 30 * 86_400_000;

/// Why collateral could not be fetched or used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum CollateralError {
    #[error("this is not TDX collateral: {0}")]
    Malformed(String),
    #[error("the collateral is altered, or is not for quotes from {0}")]
    Forged(&'static str),
    #[error("cannot fetch collateral from {0}: {1}")]
    Fetch(String, String),
}

/// Documents with verified signatures, one for each subject.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collateral(BTreeMap<Subject, Signed>);

/// What a document is about. `RootCrl` sorts first, because it can revoke the others' signers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    /// Which of the root's signers are revoked.
    RootCrl,
    /// Which machines are revoked, of those that the platform CA certifies.
    PlatformCrl,
    /// Which machines are revoked, of those that the processor CA certifies.
    ProcessorCrl,
    /// Which quoting enclaves are up to date.
    QeIdentity,
    /// Which machines of one model are up to date.
    TcbInfo(Fmspc),
}

/// Identifies one edition of a document.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// What the document is about.
    pub subject: Subject,
    /// The TCB evaluation number, or 0 for a revocation list.
    pub evaluation: u32,
    /// When the document was signed.
    pub issued: Time,
    /// When the document expires.
    pub expires: Time,
}

impl Stamp {
    /// Orders the editions on one subject. The greater rank is the newer edition.
    ///
    /// Intel re-signs old evaluations on request, so ranking by date alone would allow a rollback.
    /// Ranking by number alone would let an imported early evaluation expire with no replacement.
    /// So each evaluation number is worth 23 days: a document's lifetime less its last week.
    fn rank(&self) -> (Time, u32, Time) {
        let ahead = Time::from(self.evaluation) * (LIFETIME - WEEK);
        (self.issued.saturating_add(ahead), self.evaluation, self.expires)
    }
}

/// A platform model. It determines which documents are needed to verify a machine's quotes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Model {
    /// Intel's code for the model.
    pub fmspc: Fmspc,
    revocations: Subject,
}

impl Collateral {
    /// Verifies each document's signature chain up to `root`.
    pub fn authenticate(root: &Root, documents: Vec<Document>) -> Result<Self, CollateralError> {
        if documents.len() > MAX_DOCUMENTS {
            return Err(CollateralError::Malformed("it has more than 128 documents".into()));
        }
        let mut collateral = Self::default();
        for document in documents {
            document.check(root)?;
            collateral.insert_if_newer(document.read()?);
        }
        Ok(collateral)
    }

    pub(crate) fn unverified(documents: Vec<Document>) -> Self {
        let read = documents.into_iter().filter_map(|document| document.read().ok());
        Self(read.map(|signed| (signed.stamp.subject, signed)).collect())
    }

    /// Adopts the newer documents of `other`, and counts them. A document that is not valid yet is
    /// skipped, because it would replace a usable one.
    pub fn merge(&mut self, other: &Self, now: Time) -> usize {
        let valid = other.0.values().filter(|signed| signed.stamp.issued <= now);
        valid.filter(|signed| self.insert_if_newer((*signed).clone())).count()
    }

    fn insert_if_newer(&mut self, new: Signed) -> bool {
        let subject = new.stamp.subject;
        let is_newer = match self.0.get(&subject) {
            Some(old) => old.stamp.rank() < new.stamp.rank(),
            None => self.0.len() < MAX_DOCUMENTS,
        };
        if !is_newer || self.0.get(&Subject::RootCrl).is_some_and(|list| list.revokes(&new)) {
            return false;
        }
        // Drop what a revoked key signed, or a thief's edition could outrank all honest ones.
        self.0.retain(|_, stored| !new.revokes(stored));
        self.0.insert(subject, new);
        true
    }

    /// The edition of each document.
    pub fn stamps(&self) -> Vec<Stamp> {
        self.0.values().map(|signed| signed.stamp).collect()
    }

    /// The documents that are missing from `stamps`, or newer than them.
    pub fn beyond(&self, stamps: &[Stamp]) -> Vec<Document> {
        let lacks = |ours: &Stamp| {
            !stamps.iter().any(|it| it.subject == ours.subject && it.rank() >= ours.rank())
        };
        self.0.values().filter(|it| lacks(&it.stamp)).map(|it| it.document.clone()).collect()
    }

    /// When the first of a model's documents expires, or `None` if one is missing.
    pub fn expires(&self, model: Model) -> Option<Time> {
        model.subjects().iter().map(|subject| Some(self.0.get(subject)?.stamp.expires)).min()?
    }

    /// Whether one of a model's documents is missing or expires within a week.
    pub fn expires_soon(&self, model: Model, now: Time) -> bool {
        self.expires(model).is_none_or(|expires| expires < now + WEEK)
    }

    /// The evaluation number to fetch. It is the charter's minimum, `least`, until the stored
    /// documents are within half a week of expiry. Then it is at least the stored number.
    pub fn wanted_evaluation(&self, model: Model, least: u32, now: Time) -> u32 {
        let is_unrenewed = self.expires_soon(model, now.saturating_sub(WEEK / 2));
        if is_unrenewed { least.max(self.evaluation(model)) } else { least }
    }

    fn evaluation(&self, model: Model) -> u32 {
        let number = |subject| self.0.get(&subject).map_or(0, |it| it.stamp.evaluation);
        number(Subject::TcbInfo(model.fmspc)).min(number(Subject::QeIdentity))
    }

    /// The documents for one model, in dcap-qvl's form.
    pub(crate) fn bundle(
        &self,
        root: &Root,
        model: Model,
        now: Time,
    ) -> Result<QuoteCollateralV3, Rejection> {
        let current = |subject| {
            let sets = [Some(self), root.builtin_collateral()].into_iter().flatten();
            let newest =
                sets.filter_map(|set| set.0.get(&subject)).max_by_key(|it| it.stamp.rank());
            let Signed { stamp, document, .. } = newest.ok_or(Rejection::NoCollateral(model))?;
            let expired = Timestamp::from_millisecond(stamp.expires as i64).unwrap_or_default();
            (now < stamp.expires).then_some(document).ok_or(Rejection::Expired(subject, expired))
        };
        let [tcb, qe, pck_crl, root_crl] = model.subjects().map(current);
        Ok(document::bundle([tcb?, qe?, pck_crl?, root_crl?]))
    }
}

impl Model {
    /// The model of a server. The platform CA certifies every server that has TDX.
    pub fn server(fmspc: Fmspc) -> Self {
        Self { fmspc, revocations: Subject::PlatformCrl }
    }

    /// The models that a team's nodes have enrolled on.
    pub fn in_use(team: &Team) -> BTreeSet<Self> {
        let quotes = team.live_cvms().filter_map(|cvm| Some(&cvm.node()?.evidence.quote));
        quotes.filter_map(|quote| Self::of_quote(quote).ok()).collect()
    }

    pub(crate) fn of_certificate(pck: &[u8]) -> Result<Self, Rejection> {
        let unreadable = || Rejection::Malformed("its PCK certificate cannot be parsed".into());
        let extension = dcap_qvl::intel::parse_pck_extension(pck).map_err(|_| unreadable())?;
        let certificate = document::certificate(pck).map_err(|_| unreadable())?;
        let revocations = Subject::revocations_by(certificate.issuer());
        Ok(Self { fmspc: Fmspc(extension.fmspc), revocations })
    }

    fn subjects(&self) -> [Subject; 4] {
        [Subject::TcbInfo(self.fmspc), Subject::QeIdentity, self.revocations, Subject::RootCrl]
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmspc.fmt(f)
    }
}

impl Subject {
    fn revocations_by(issuer: &x509_parser::x509::X509Name<'_>) -> Self {
        match issuer.to_string().contains("Processor CA") {
            true => Self::ProcessorCrl,
            false => Self::PlatformCrl,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RootCrl => f.write_str("the root's revocation list"),
            Self::PlatformCrl => f.write_str("the platform CA's revocation list"),
            Self::ProcessorCrl => f.write_str("the processor CA's revocation list"),
            Self::QeIdentity => f.write_str("the quoting enclave's identity"),
            Self::TcbInfo(platform) => write!(f, "the TCB levels of platform {platform}"),
        }
    }
}
