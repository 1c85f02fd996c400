//! The outbox: records that no node is known to have. They are stored in this file as well as in
//! the database, because no peer could restore them if the database were damaged.

use umbra_ledger::RawRecord;

use crate::{AtPath, Machine, StoreError, frames};

pub(super) const NAME: &str = "outbox";
const HEADER: &[u8] = b"umbra-outbox-1\n";

/// Reads the records, parents first. A damaged outbox is set aside, and replaced by one with the
/// records that could still be read.
pub(super) fn read(
    machine: &(dyn Machine + 'static),
    on_damage: impl FnOnce(StoreError),
) -> Result<Vec<RawRecord>, StoreError> {
    if !machine.exists(NAME) {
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

/// Writes a new outbox to a temporary file, for [`install`].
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
