//! Whether a quote is genuine and its platform up to date.

use dcap_qvl::verify::QuoteVerifier;
use dcap_qvl::{QuoteCollateralV3, QuotePolicy};
use umbra_ledger::{Register48, Time};
use umbra_rules::Name;

use crate::ReportData;

/// Real quotes take about 5 KiB.
const MAX_QUOTE: usize = 64 << 10;

/// Why a quote does not prove what it should.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Rejection {
    #[error("its quote does not verify: {0}")]
    Quote(String),
    #[error("the team has no collateral from Intel with which to judge its quote")]
    NoCollateral,
    #[error("its quote was made for another connection or other keys")]
    NotBound,
    #[error("it was booted for another team or another CVM")]
    OtherCvm,
    #[error("the team does not trust its image, {0}; an admin can with `umbra image trust {0}`")]
    UntrustedImage(Name),
    #[error("it is not running the trusted image {0} in the role that its record names")]
    OtherImage(Name),
}

/// What a genuine quote says. Only [`Verifier::verify`] makes one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// MRTD and RTMR0 to RTMR2: the firmware, its settings, the kernel and its command line.
    pub image: [Register48; 4],
    /// What was measured after the kernel started.
    pub rtmr3: Register48,
    /// What the quote was asked to carry.
    pub report_data: ReportData,
    /// Intel's word on the platform, such as `UpToDate`.
    pub tcb_status: String,
}

/// A root of trust, and the collateral under it.
pub struct Verifier {
    root: QuoteVerifier,
    collateral: QuoteCollateralV3,
}

impl Verifier {
    pub(crate) fn new(root: QuoteVerifier, collateral: QuoteCollateralV3) -> Self {
        Self { root, collateral }
    }

    /// Checks the signatures, revocation, expiry, the TCB status and that debugging is off.
    pub fn verify(&self, quote: &[u8], now: Time) -> Result<Report, Rejection> {
        if quote.len() > MAX_QUOTE {
            return Err(Rejection::Quote("it is larger than 64 KiB".into()));
        }
        let seconds = now / 1000;
        // Ordinary cloud machines have all three of these.
        let policy = QuotePolicy::strict(seconds)
            .allow_dynamic_platform(true)
            .allow_cached_keys(true)
            .allow_smt(true);
        let claims = (self.root.verify_with_policy(quote, &self.collateral, seconds, &policy))
            .map_err(|error| Rejection::Quote(format!("{error:#}")))?;
        let td = claims
            .report
            .as_td10()
            .ok_or_else(|| Rejection::Quote("it is not a TDX quote".into()))?;
        Ok(Report {
            image: [td.mr_td, td.rt_mr0, td.rt_mr1, td.rt_mr2].map(Register48),
            rtmr3: Register48(td.rt_mr3),
            report_data: ReportData(td.report_data),
            tcb_status: claims.tcb.status.to_string(),
        })
    }
}
