//! Finding things by the names and ids that people type.

use anyhow::{Result, anyhow, bail};
use umbra_client::Error;
pub(crate) use umbra_client::lookup::{host, member, profile};
use umbra_ledger::Hash;

/// The fewest digits of a hash that are accepted as an id.
const MIN_PREFIX: usize = 4;

/// The error for a name that is not among the `known` ones. `lister` is the command that lists them.
pub(crate) fn unknown(
    kind: &'static str,
    name: &str,
    known: impl IntoIterator<Item: ToString>,
    lister: &str,
) -> anyhow::Error {
    anyhow!("{}. `umbra {lister}` shows them all", Error::not_found(kind, name, known))
}

/// The only one of `hashes` that starts with `prefix`.
pub(crate) fn by_prefix(
    kind: &str,
    prefix: &str,
    hashes: impl IntoIterator<Item = Hash>,
    lister: &str,
) -> Result<Hash> {
    let prefix = prefix.trim().to_ascii_lowercase();
    let matches = |hash: &Hash| prefix.len() >= MIN_PREFIX && hash.to_string().starts_with(&prefix);
    match hashes.into_iter().filter(matches).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => bail!("there is no {kind} with the id {prefix}. `umbra {lister}` shows them all"),
        _ => bail!("more than one {kind} has an id that starts with {prefix}; give more of it"),
    }
}

/// The ids of every CVM that has or had the name given with `--cvm`.
pub(crate) async fn cvm_ids(
    client: &umbra_client::Client,
    name: Option<&str>,
) -> umbra_client::Result<Option<std::collections::BTreeSet<umbra_ledger::CvmId>>> {
    match name {
        Some(name) => client.cvm_ids(name).await.map(Some),
        None => Ok(None),
    }
}
