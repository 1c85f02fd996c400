//! An independent check of the signatures of Intel's version 4 quotes, by a library that shares no
//! code with dcap-qvl. It can reject a quote, but never accept one that dcap-qvl rejects.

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
    // tdx-quote can panic on a short quote. Do not rely on dcap-qvl's length checks for that.
    let outcome = std::panic::catch_unwind(check).unwrap_or(Err("cannot read it".into()));
    outcome.map_err(Rejection::Disagreement)
}
