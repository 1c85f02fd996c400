//! Collateral: Intel's signed and dated word on which platforms are revoked or out of date.
//!
//! Each document stands alone under the root, so it may come from anywhere. A set keeps the newest
//! on each subject, and so two sets merge to the same in either order.

mod document;
mod fetch;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use dcap_qvl::QuoteCollateralV3;
pub use document::Document;
use document::Signed;
pub use fetch::{INTEL_PCS, fetch};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use umbra_ledger::{Fmspc, Team, Time};

use crate::{Rejection, Root};

/// Intel has some twenty models of TDX platform.
const MAX_DOCUMENTS: usize = 128;
const WEEK: Time = 7 * 86_400_000;
const LIFE: Time = 30 * 86_400_000;

/// Why collateral cannot be had or used.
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

/// Documents whose signatures have been checked.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collateral(BTreeMap<Subject, Signed>);

/// What a document is about. The root's revocations come first, since they bear on the others.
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

/// Which edition of a document someone holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// What it is about.
    pub subject: Subject,
    /// Its TCB evaluation number, or for a revocation list 0.
    pub evaluation: u32,
    /// When it was signed.
    pub issued: Time,
    /// When it lapses.
    pub expires: Time,
}

impl Stamp {
    /// Of two editions on one subject, the one with the greater rank is the newer.
    ///
    /// Intel signs old evaluations anew on request, so the date alone would let one undo a later
    /// one. The number alone would let an early evaluation that someone imported lapse with nothing
    /// to replace it. So each evaluation counts for all of a document's life but its last week.
    fn rank(&self) -> (Time, u32, Time) {
        let ahead = Time::from(self.evaluation) * (LIFE - WEEK);
        (self.issued.saturating_add(ahead), self.evaluation, self.expires)
    }
}

/// What collateral must cover for one machine's quotes to be judged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Model {
    /// Its model.
    pub fmspc: Fmspc,
    revocations: Subject,
}

impl Collateral {
    /// Checks each document's signature up to `root`.
    pub fn authenticate(root: &Root, documents: Vec<Document>) -> Result<Self, CollateralError> {
        if documents.len() > MAX_DOCUMENTS {
            return Err(CollateralError::Malformed("it has more than 128 documents".into()));
        }
        let mut collateral = Self::default();
        for document in documents {
            document.check(root)?;
            collateral.keep(document.read()?);
        }
        Ok(collateral)
    }

    pub(crate) fn of_own_making(documents: Vec<Document>) -> Self {
        let read = documents.into_iter().filter_map(|document| document.read().ok());
        Self(read.map(|signed| (signed.stamp.subject, signed)).collect())
    }

    /// Takes each document of `other` that is newer, and says how many that was. One that is not
    /// valid yet is left, since it would put a usable one out of use.
    pub fn merge(&mut self, other: &Self, now: Time) -> usize {
        let valid = other.0.values().filter(|signed| signed.stamp.issued <= now);
        valid.filter(|signed| self.keep((*signed).clone())).count()
    }

    fn keep(&mut self, new: Signed) -> bool {
        let subject = new.stamp.subject;
        let is_newer = match self.0.get(&subject) {
            Some(old) => old.stamp.rank() < new.stamp.rank(),
            None => self.0.len() < MAX_DOCUMENTS,
        };
        if !is_newer || self.0.get(&Subject::RootCrl).is_some_and(|list| list.revokes(&new)) {
            return false;
        }
        // A stolen key could otherwise sign an edition that no honest one is newer than.
        self.0.retain(|_, held| !new.revokes(held));
        self.0.insert(subject, new);
        true
    }

    /// The edition of each document.
    pub fn stamps(&self) -> Vec<Stamp> {
        self.0.values().map(|signed| signed.stamp).collect()
    }

    /// The documents that the holder of `stamps` lacks.
    pub fn beyond(&self, stamps: &[Stamp]) -> Vec<Document> {
        let lacks = |ours: &Stamp| {
            !stamps.iter().any(|it| it.subject == ours.subject && it.rank() >= ours.rank())
        };
        self.0.values().filter(|it| lacks(&it.stamp)).map(|it| it.document.clone()).collect()
    }

    /// When the first of the documents for a model lapses, or `None` if one is missing.
    pub fn expires(&self, model: Model) -> Option<Time> {
        model.subjects().iter().map(|subject| Some(self.0.get(subject)?.stamp.expires)).min()?
    }

    /// Whether a document for a model is missing, or lapses within a week.
    pub fn is_running_out(&self, model: Model, now: Time) -> bool {
        self.expires(model).is_none_or(|expires| expires < now + WEEK)
    }

    /// The evaluation to fetch: the charter's least, or the one held if nothing has replaced that.
    pub fn wanted_evaluation(&self, model: Model, least: u32, now: Time) -> u32 {
        if self.is_running_out(model, now.saturating_sub(WEEK / 2)) {
            least.max(self.evaluation(model))
        } else {
            least
        }
    }

    fn evaluation(&self, model: Model) -> u32 {
        let number = |subject| self.0.get(&subject).map_or(0, |it| it.stamp.evaluation);
        number(Subject::TcbInfo(model.fmspc)).min(number(Subject::QeIdentity))
    }

    /// The documents for one machine, as dcap-qvl takes them.
    pub(crate) fn bundle(
        &self,
        root: &Root,
        model: Model,
        now: Time,
    ) -> Result<QuoteCollateralV3, Rejection> {
        let current = |subject| {
            let sets = [Some(self), root.first_collateral()].into_iter().flatten();
            let newest =
                sets.filter_map(|set| set.0.get(&subject)).max_by_key(|it| it.stamp.rank());
            let Signed { stamp, document, .. } = newest.ok_or(Rejection::NoCollateral(model))?;
            let lapsed = Timestamp::from_millisecond(stamp.expires as i64).unwrap_or_default();
            (now < stamp.expires).then_some(document).ok_or(Rejection::Expired(subject, lapsed))
        };
        let [tcb, enclave, machines, signers] = model.subjects().map(current);
        Ok(document::bundle([tcb?, enclave?, machines?, signers?]))
    }
}

impl Model {
    /// The model of a server. All that have TDX are certified by the platform CA.
    pub fn server(fmspc: Fmspc) -> Self {
        Self { fmspc, revocations: Subject::PlatformCrl }
    }

    /// The models that a team's nodes have enrolled on.
    pub fn in_use(team: &Team) -> BTreeSet<Self> {
        let quotes = team.live_cvms().filter_map(|cvm| Some(&cvm.node()?.evidence.quote));
        quotes.filter_map(|quote| Self::of_quote(quote).ok()).collect()
    }

    pub(crate) fn of_certificate(pck: &[u8]) -> Result<Self, Rejection> {
        let unreadable = || Rejection::Malformed("its PCK certificate does not read".into());
        let extension = dcap_qvl::intel::parse_pck_extension(pck).map_err(|_| unreadable())?;
        let (_, certificate) =
            x509_parser::parse_x509_certificate(pck).map_err(|_| unreadable())?;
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
