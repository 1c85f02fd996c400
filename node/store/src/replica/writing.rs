//! Adding records to a replica, and storing them with its outbox.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use redb::{Database, WriteTransaction};
use umbra_ledger::{Act, Hash, Ledger, LedgerError, RawRecord, Record, SigningKey};

use super::loaded::{Loaded, Snapshot};
use super::{Replica, ReplicaOwner, outbox};
use crate::StoreError;

impl Replica {
    /// Verifies and stores records that a node already has, and returns how many were new. If a
    /// record is invalid, the ones before it are still stored.
    pub fn ingest(&self, records: Vec<RawRecord>) -> Result<usize, StoreError> {
        self.add(records, false)
    }

    /// Like [`Replica::ingest`], but also queues the records, because no node may have them yet.
    pub fn import(&self, records: Vec<RawRecord>) -> Result<usize, StoreError> {
        self.add(records, true)
    }

    fn add(&self, mut records: Vec<RawRecord>, queue: bool) -> Result<usize, StoreError> {
        let mut new = HashSet::new();
        if !records.is_empty() {
            let ledger = self.ledger()?;
            new.extend(records.iter().map(RawRecord::hash).filter(|it| ledger.get(it).is_none()));
        }
        if !RawRecord::offers_base(&records) {
            records.retain(|raw| new.contains(&raw.hash()));
        }
        let mut fault = None;
        let verify = |raw| Record::verify(raw).map(Arc::new).map_err(|it| fault = Some(it)).ok();
        let verified: Vec<_> = records.into_iter().map_while(verify).collect();
        if !verified.is_empty() || self.loaded.lock().as_ref().is_some_and(|it| !it.is_stored()) {
            self.write(|ledger, unsent| {
                let outcome = ledger.extend(verified.clone());
                new.retain(|record| ledger.get(record).is_some());
                let added = verified.iter().filter(|it| queue && new.contains(&it.hash()));
                unsent.extend(added.map(|record| record.raw().clone()));
                outcome
            })?;
        }
        fault.map_or(Ok(new.len()), |fault| Err(LedgerError::from(fault).into()))
    }

    /// Signs an act on top of the current heads, and stores the record. `act` sees the latest
    /// ledger, and no other process can write until the record is stored.
    pub fn sign<E: From<StoreError>>(
        &self,
        key: &SigningKey,
        act: impl FnOnce(&Ledger) -> Result<Act, E>,
    ) -> Result<Hash, E> {
        self.write(|ledger, unsent| {
            let act = match act(ledger) {
                Ok(act) => act,
                Err(refused) => return Ok(Err(refused)),
            };
            let record = ledger.sign(key, self.now(), &act)?;
            ledger.extend([record.clone()])?;
            unsent.extend((self.owner == ReplicaOwner::Device).then(|| record.raw().clone()));
            Ok(Ok(record.hash()))
        })?
    }

    /// Takes the side of `chosen` in a dispute, as if those records had arrived first.
    pub fn choose_side(&self, chosen: &BTreeSet<Hash>) -> Result<(), StoreError> {
        let mut loaded = self.loaded()?;
        let _lock = self.lock()?;
        let (database, transaction) = self.retry_after_damage(|| self.begin(&mut loaded))?;
        let stored = self.database.attempt(|| {
            loaded.reorder(chosen)?;
            loaded.store(database, transaction)
        });
        stored.map_err(|fault| self.database.handle_fault(fault))?;
        self.publish(Snapshot::of(&loaded.ledger));
        Ok(())
    }

    /// Removes records from the outbox, because a node has them.
    pub fn delivered(&self, records: &[Hash]) -> Result<(), StoreError> {
        if records.is_empty() {
            return Ok(());
        }
        let mut loaded = self.loaded.lock();
        let _lock = self.lock()?;
        let records = HashSet::<&Hash>::from_iter(records);
        let mut unsent = self.outbox()?;
        unsent.retain(|raw| !records.contains(&raw.hash()));
        outbox::install(&*self.machine, &outbox::draft(&*self.machine, &unsent)?)?;
        self.set_queued(&unsent);
        loaded.iter_mut().for_each(|it| it.ledger.set_unsent(self.queued().into_iter().collect()));
        Ok(())
    }

    /// Applies `change` to the ledger and to the outbox, and stores both.
    fn write<T>(
        &self,
        change: impl FnOnce(&mut Ledger, &mut Vec<RawRecord>) -> Result<T, LedgerError>,
    ) -> Result<T, StoreError> {
        let mut loaded = self.loaded()?;
        let _lock = self.lock()?;
        // A disk error is returned only after `settle`, so that a node still enforces the change.
        let begun = self.retry_after_damage(|| self.begin(&mut loaded));
        let mut unsent = self.outbox()?;
        let before = self.queued();
        self.configure(&mut loaded.ledger);
        loaded.ledger.set_unsent(before.iter().copied().collect());
        let outcome = change(&mut loaded.ledger, &mut unsent);
        loaded.reconcile(&mut unsent);
        self.settle(&mut loaded);
        let (database, transaction) = begun?;
        let has_changed = unsent.iter().map(RawRecord::hash).ne(before);
        let draft = has_changed.then(|| outbox::draft(&*self.machine, &unsent)).transpose()?;
        let stored = self.database.attempt(|| loaded.store(database, transaction));
        stored.map_err(|fault| self.database.handle_fault(fault))?;
        draft.iter().try_for_each(|draft| outbox::install(&*self.machine, draft))?;
        self.set_queued(&unsent);
        Ok(outcome?)
    }

    fn begin(&self, loaded: &mut Loaded) -> Result<(Database, WriteTransaction), StoreError> {
        let begun = self.database.attempt(|| {
            let database = self.database.open()?;
            let transaction = database.begin_write()?;
            loaded.catch_up(&transaction).map(|()| (database, transaction))
        });
        begun.map_err(|fault| self.database.handle_fault(fault))
    }
}
