//! Whether a quote is genuine.

use dcap_qvl::QuotePolicy;
use dcap_qvl::quote::Quote;
use umbra_ledger::{BootRegisters, Register48, Time};

use crate::{Collateral, Model, Rejection, ReportData, Root, Tcb, root};

/// Real quotes take about 5 KiB, and Linux gives none that is larger than 8 KiB.
const MAX_QUOTE: usize = 64 << 10;

/// What a quote says of its trust domain. Until it is verified, anyone may have written it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claims {
    /// The version of the quote's format.
    pub version: u16,
    /// What was measured until the kernel started.
    pub boot: BootRegisters,
    /// What was measured after that.
    pub rtmr3: Register48,
    /// What the host fixed when it made the trust domain.
    pub config_id: Register48,
    /// What the quote was asked to carry.
    pub report_data: ReportData,
}

impl Claims {
    /// Reads a quote, and checks nothing.
    pub fn read(quote: &[u8]) -> Result<Self, Rejection> {
        Self::of(&parse(quote)?)
    }

    fn of(quote: &Quote) -> Result<Self, Rejection> {
        let td = quote.report.as_td10().ok_or(Rejection::Malformed("it is of SGX".into()))?;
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

/// What a genuine quote says. Only [`Root::verify`] makes one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Its trust domain.
    pub claims: Claims,
    /// Its platform, which is yet to be held against a policy.
    pub tcb: Tcb,
}

impl Root {
    /// Checks a quote's signatures, revocation and expiry, and that its host cannot see inside.
    pub fn verify(
        &self,
        raw: &[u8],
        collateral: &Collateral,
        now: Time,
    ) -> Result<Report, Rejection> {
        let quote = parse(raw)?;
        let claims = Claims::of(&quote)?;
        let chain = chain(&quote)?;
        if !self.ends(&chain) {
            return Err(Rejection::OtherRoot(self.name()));
        }
        let bundle = collateral.bundle(self, Model::of_certificate(&chain[0])?, now)?;
        // This leaves out only the verdict on the TCB status, which `Tcb::meets` gives.
        let policy = QuotePolicy::claims_only(now / 1000);
        let verified = self.verifier().verify_with_policy(raw, bundle, now / 1000, &policy);
        let tcb = Tcb::of(&verified.map_err(|error| Rejection::explaining(&error))?)?;
        #[cfg(feature = "second-check")]
        if self.first_collateral().is_none() && claims.version == 4 {
            crate::second_check::agrees(raw, &claims)?;
        }
        Ok(Report { claims, tcb })
    }
}

impl Model {
    /// The model that a quote says that it is from.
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
    root::certificates(chain).ok_or(Rejection::Malformed("its certificates do not read".into()))
}
