//! A second opinion on the signatures of Intel's version 4 quotes, from code that shares nothing
//! with dcap-qvl. It can only refuse.

use crate::{Claims, Rejection};

/// Checks that tdx-quote finds the same signed claims under Intel's root.
pub(crate) fn agrees(raw: &[u8], claims: &Claims) -> Result<(), Rejection> {
    let check = || {
        let quote = tdx_quote::Quote::from_bytes(raw).map_err(|why| format!("says: {why}"))?;
        quote.verify().map_err(|why| format!("says: {why}"))?;
        let theirs = [quote.rtmr0(), quote.rtmr1(), quote.rtmr2(), quote.rtmr3()];
        let same = theirs == claims.rtmrs().map(|register| register.0)
            && quote.mrtd() == claims.boot.mrtd.0
            && quote.body.mrconfigid == claims.config_id.0
            && quote.report_input_data() == claims.report_data.0;
        if same { Ok(()) } else { Err("reads other values in it".to_owned()) }
    };
    // It indexes without checking lengths. dcap-qvl has checked them, but it is not relied on.
    let outcome = std::panic::catch_unwind(check).unwrap_or(Err("cannot read it".into()));
    outcome.map_err(Rejection::Disagreement)
}
