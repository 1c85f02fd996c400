//! Why evidence is rejected, in messages that an operator can act on.

use jiff::Timestamp;
use umbra_ledger::{BootRegisters, Fmspc, Platform, TcbStatus};
use umbra_rules::Name;

use crate::{Model, Subject};

/// Why evidence is rejected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Rejection {
    #[error("its quote is cut short, or is not a TDX quote of version 4 or 5 ({0})")]
    Malformed(String),
    #[error(
        "its quote has no PCK certificate; register the host with Intel, and give its quote \
         generation service a PCCS"
    )]
    NoCertificate,
    #[error("its quote is not from {0}")]
    OtherRoot(&'static str),
    #[error("its quote does not verify: {advice} ({cause})")]
    Quote { advice: &'static str, cause: String },
    #[error("the two signature checks disagree: dcap-qvl accepts its quote, and tdx-quote {0}")]
    Disagreement(String),
    #[error(
        "there is no collateral for its platform, {0}; get it with `umbra collateral refresh \
         --platform {0}`"
    )]
    NoCollateral(Model),
    #[error(
        "the collateral has expired: {0} was valid until {1}; in a team, run `umbra collateral refresh`"
    )]
    Expired(Subject, Timestamp),
    #[error(
        "its TCB status is {status}{}, which the policy does not accept; its host needs Intel's \
         updates or settings, unless an admin accepts it with `umbra team set tcb-statuses` or `tcb-grace`",
        listed(advisories)
    )]
    Status { status: TcbStatus, advisories: Vec<String> },
    #[error(
        "the collateral has TCB evaluation number {0}, and the team's `tcb-evaluation` is {1}; get newer \
         with `umbra collateral refresh`"
    )]
    Evaluation(u32, u32),
    #[error("its platform, {0}, is not among the team's `tcb-platforms`")]
    Platform(Fmspc),
    #[error("its event log {0}")]
    EventLog(String),
    #[error("its quote was made for another connection or other keys")]
    NotBound,
    #[error("it was booted for another team or another CVM")]
    OtherCvm,
    #[error("the team does not trust its image, {0}; see `umbra image trust --help`")]
    UntrustedImage(Name),
    #[error("it is not running the trusted image {0} in the role that its record names")]
    OtherImage(Name),
    #[error(
        "it runs the image {0} on a platform that the team has not accepted, as after an update of its \
         firmware or a change of size. A platform can run code in a CVM, so check that `umbra image probe` \
         finds the same one. An admin then accepts it, even with no node running: \
         `umbra image trust {0} --platform {1}`"
    )]
    UnknownPlatform(Name, Box<Platform>),
    #[error("it is not running the trusted image {0}: the registers of its OS are {found}", found = serde_json::json!(.1))]
    OtherOs(Name, Box<BootRegisters>),
    #[error("its compose file is not that of the trusted image {0}: it {1}")]
    OtherCompose(Name, String),
    #[error("its keys come from a key service that the image {0} does not name, {1:?}")]
    OtherKeyService(Name, String),
}

fn listed(advisories: &[String]) -> String {
    if advisories.is_empty() { String::new() } else { format!(" ({})", advisories.join(", ")) }
}

/// Advice for each of dcap-qvl's errors. They are untyped, so they are matched by their text.
const ADVICE: [(&str, &str); 12] = [
    ("Debug mode", "it is a debug TD, whose host can read its memory; start it without debugging"),
    ("profiling", "its host can profile it; start it without profiling"),
    ("migration", "its host can migrate it; start it without migration"),
    ("SEPT_VE_DISABLE", "its host can inject exceptions; start it with sept-ve-disable=on"),
    ("service TD", "it is bound to a service TD, which can read its state; start it without one"),
    ("SERVTD_EXT", "it is bound to a service TD, which can read its state; start it without one"),
    ("Revoked", "its platform's certificate or TCB level is revoked; move it to another host"),
    (
        "No matching TCB level",
        "its platform is older than any TCB level that Intel lists; update the host",
    ),
    ("below minimum", "its TDX module or quoting enclave is too old; update the host"),
    (
        "CertNotValidYet",
        "its certificate is newer than the time given; check the clock, and refresh the collateral",
    ),
    ("in the future", "the collateral is newer than the time given; check the clock"),
    ("Expired", "a certificate has expired; check the clock, and register the host again"),
];

impl Rejection {
    pub(crate) fn from_qvl(error: &anyhow::Error) -> Self {
        let cause: String = format!("{error:#}").chars().take(300).collect();
        let advice = ADVICE.iter().find(|(fragment, _)| cause.contains(fragment));
        let advice = advice.map_or("it has been altered or forged; get a new one", |it| it.1);
        Self::Quote { advice, cause }
    }
}
