//! Fetching the receipt for a commit that a sandbox has pushed.

use umbra_receipt::{MAX_RECEIPT, Verified};

use super::Reader;
use crate::{Client, Error, Result};

/// A receipt's text, and what it says. It has been verified as a stranger would verify it.
pub async fn fetch(client: &Client, commit: &str) -> Result<(String, Verified)> {
    let reader = Reader::connect(client, |_| false).await;
    reader.require_a_source()?;
    let mut failure = None;
    for (name, link) in reader.links() {
        let error = match link.receipt(commit, MAX_RECEIPT).await {
            Ok(None) => continue,
            Ok(Some(text)) => match umbra_receipt::verify(&text, client.team().id) {
                Ok(verified) => return Ok((text, verified)),
                Err(why) => Error::BadReceipt(name.into(), Box::new(why)),
            },
            Err(error) => Error::ReadLog(name.into(), error),
        };
        failure.get_or_insert(error);
    }
    Err(failure.unwrap_or(Error::NotPushed(commit.into())))
}
