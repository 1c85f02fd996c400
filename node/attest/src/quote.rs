//! Parsing a quote, and verifying that it is genuine.

use dcap_qvl::QuotePolicy;
use dcap_qvl::quote::Quote;
use umbra_ledger::{BootRegisters, Register48, Time};

use crate::{Collateral, Model, Rejection, ReportData, Root, Tcb, root};

/// Real quotes are about 5 KiB, and Linux returns at most 8 KiB.
const MAX_QUOTE: usize = 64 << 10;

/// What a quote claims about its trust domain (TD). Only the claims in a [`Report`] are verified.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claims {
    /// The version of the quote's format.
    pub version: u16,
    /// The measurements up to the start of the kernel.
    pub boot: BootRegisters,
    /// The measurements after the start of the kernel.
    pub rtmr3: Register48,
    /// MRCONFIGID, which the host sets when it creates the TD.
    pub config_id: Register48,
    /// The data that the quote was requested with.
    pub report_data: ReportData,
}

impl Claims {
    /// Parses a quote without verifying it.
    pub fn read(quote: &[u8]) -> Result<Self, Rejection> {
        Self::of(&parse(quote)?)
    }

    fn of(quote: &Quote) -> Result<Self, Rejection> {
        let td = quote.report.as_td10().ok_or(Rejection::Malformed("it is an SGX quote".into()))?;
        let [mrtd, rtmr0, rtmr1, rtmr2, rtmr3, config_id] =
            [td.mr_td, td.rt_mr0, td.rt_mr1, td.rt_mr2, td.rt_mr3, td.mr_config_id].map(Register48);
        Ok(Self {
            version: quote.header.version,
            boot: BootRegisters { mrtd, rtmr0, rtmr1, rtmr2 },
            rtmr3,
            config_id,
            report_data: ReportData(td.report_data),
        })
    }

    /// RTMR0 to RTMR3.
    pub fn rtmrs(&self) -> [Register48; 4] {
        [self.boot.rtmr0, self.boot.rtmr1, self.boot.rtmr2, self.rtmr3]
    }
}

/// The contents of a verified quote. Only [`Root::verify`] constructs one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The claims about the trust domain.
    pub claims: Claims,
    /// The platform's status, which has not been checked against a policy yet.
    pub tcb: Tcb,
}

impl Root {
    /// Checks a quote's signatures, revocation and expiry, and that the host cannot inspect the TD.
    pub fn verify(
        &self,
        raw: &[u8],
        collateral: &Collateral,
        now: Time,
    ) -> Result<Report, Rejection> {
        let quote = parse(raw)?;
        let claims = Claims::of(&quote)?;
        let chain = chain(&quote)?;
        if !self.anchors(&chain) {
            return Err(Rejection::OtherRoot(self.name()));
        }
        let bundle = collateral.bundle(self, Model::of_certificate(&chain[0])?, now)?;
        // `claims_only` skips only the check of the TCB status, which `Tcb::meets` makes.
        let policy = QuotePolicy::claims_only(now / 1000);
        let verified = self.verifier().verify_with_policy(raw, bundle, now / 1000, &policy);
        let tcb = Tcb::of(&verified.map_err(|error| Rejection::from_qvl(&error))?)?;
        #[cfg(feature = "second-check")]
        if self.builtin_collateral().is_none() && claims.version == 4 {
            crate::second_check::agrees(raw, &claims)?;
        }
        Ok(Report { claims, tcb })
    }
}

impl Model {
    /// The model that a quote claims to come from.
    pub fn of_quote(quote: &[u8]) -> Result<Self, Rejection> {
        Self::of_certificate(&chain(&parse(quote)?)?[0])
    }
}

fn parse(quote: &[u8]) -> Result<Quote, Rejection> {
    if quote.len() > MAX_QUOTE {
        return Err(Rejection::Malformed("it is larger than 64 KiB".into()));
    }
    Quote::parse(quote).map_err(|error| {
        let cause = error.root_cause().to_string();
        Rejection::Malformed(cause.lines().last().unwrap_or_default().trim().to_owned())
    })
}

fn chain(quote: &Quote) -> Result<Vec<Vec<u8>>, Rejection> {
    let chain = quote.raw_cert_chain().map_err(|_| Rejection::NoCertificate)?;
    root::certificates(chain)
        .ok_or(Rejection::Malformed("its certificates cannot be parsed".into()))
}
