//! The records that no node is known to have. They are kept beside the database as well as in it,
//! since no peer could give them back.

use std::path::PathBuf;

use umbra_ledger::RawRecord;

use crate::{AtPath, Machine, StoreError, frames};

const NAME: &str = "outbox";
const HEADER: &[u8] = b"umbra-outbox-1\n";

pub(super) fn exists(machine: &dyn Machine) -> bool {
    machine.exists(NAME)
}

/// The first of the damaged ones, for as long as nobody has deleted it.
pub(super) fn set_aside(machine: &(dyn Machine + 'static)) -> Option<PathBuf> {
    machine.first_set_aside(NAME)
}

/// Its records, parents first. A damaged one is set aside, and what can be read of it is kept.
pub(super) fn read(
    machine: &(dyn Machine + 'static),
    on_damage: impl FnOnce(StoreError),
) -> Result<Vec<RawRecord>, StoreError> {
    if !exists(machine) {
        return Ok(Vec::new());
    }
    let path = machine.path(NAME);
    let bytes = machine.read(NAME).at(&path)?;
    let mut rest = bytes.get(HEADER.len()..).unwrap_or_default();
    let count = frames::take::<usize>(&mut rest);
    let records: Vec<RawRecord> = std::iter::from_fn(|| frames::take(&mut rest)).collect();
    if count != Some(records.len()) {
        let draft = draft(machine, &records)?;
        let aside = machine.set_aside(NAME).at(&path)?;
        install(machine, &draft)?;
        let cause =
            format!("only {} of the changes that it held for a node can be read", records.len());
        on_damage(StoreError::Damaged { aside, cause });
    }
    Ok(records)
}

/// Writes what is to replace it, for [`install`].
pub(super) fn draft(
    machine: &(dyn Machine + 'static),
    records: &[RawRecord],
) -> Result<String, StoreError> {
    let mut bytes = [HEADER, &frames::encode(&records.len())].concat();
    bytes.extend(records.iter().flat_map(frames::encode));
    machine.draft(NAME, &bytes).at(&machine.path(NAME))
}

pub(super) fn install(machine: &dyn Machine, draft: &str) -> Result<(), StoreError> {
    machine.rename(draft, NAME).at(&machine.path(NAME))
}
