//! A platform's TCB status (its level of security updates), and whether a team's policy accepts it.

use dcap_qvl::QuoteClaims;
use jiff::Timestamp;
use umbra_ledger::{Fmspc, TcbPolicy, TcbStatus, Time};

use crate::Rejection;

/// Intel's assessment of a platform.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tcb {
    /// The platform's model.
    pub platform: Fmspc,
    /// Whether the platform is up to date.
    pub status: TcbStatus,
    /// The security advisories that apply. Even an up-to-date platform may have some.
    pub advisories: Vec<String>,
    /// The number of the TCB evaluation that this assessment comes from.
    pub evaluation: u32,
    /// The earliest date among the out-of-date TCB levels of the platform and its quoting enclave.
    outdated_since: Option<Time>,
}

impl Tcb {
    pub(crate) fn of(claims: &QuoteClaims) -> Result<Self, Rejection> {
        use dcap_qvl::TcbStatus::{OutOfDate, OutOfDateConfigurationNeeded};
        let platform = &claims.platform.tcb_level;
        let enclave = &claims.qe.tcb_level;
        let parts =
            [(platform.tcb_status, &platform.tcb_date), (enclave.tcb_status, &enclave.tcb_date)];
        let outdated = parts
            .into_iter()
            .filter(|(status, _)| matches!(status, OutOfDate | OutOfDateConfigurationNeeded))
            .map(|(_, date)| date.parse().map_or(0, |at: Timestamp| at.as_millisecond() as Time));
        let status = claims.tcb.status.to_string();
        Ok(Self {
            platform: Fmspc(claims.platform.pck.fmspc),
            status: status.parse().map_err(|_| Rejection::from_qvl(&anyhow::anyhow!(status)))?,
            advisories: claims.tcb.advisory_ids.clone(),
            evaluation: claims.tcb.eval_data_number,
            outdated_since: outdated.min(),
        })
    }

    /// Checks the assessment against a team's policy.
    pub fn meets(&self, policy: &TcbPolicy, now: Time) -> Result<(), Rejection> {
        let grace = policy.grace.saturating_mul(1000);
        let in_grace = self.outdated_since.is_some_and(|since| now < since.saturating_add(grace));
        let with_grace = match self.status {
            TcbStatus::OutOfDate if in_grace => TcbStatus::UpToDate,
            TcbStatus::OutOfDateConfigurationNeeded if in_grace => TcbStatus::ConfigurationNeeded,
            status => status,
        };
        if ![self.status, with_grace].iter().any(|status| policy.statuses.contains(status)) {
            Err(Rejection::Status { status: self.status, advisories: self.advisories.clone() })
        } else if self.evaluation < policy.least_evaluation {
            Err(Rejection::Evaluation(self.evaluation, policy.least_evaluation))
        } else if policy.platforms.as_ref().is_some_and(|only| !only.contains(&self.platform)) {
            Err(Rejection::Platform(self.platform))
        } else {
            Ok(())
        }
    }
}
