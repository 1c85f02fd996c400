use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;
use umbra_ledger::act::SetLogBudget;

use redb::Database;

use super::*;
use crate::testing::{first_record, key};

/// A device's folder, with some delivered records and two in the outbox.
struct Home {
    folder: TempDir,
    id: TeamId,
    delivered: Vec<RawRecord>,
    unsent: Vec<Hash>,
}

fn sign(replica: &Replica, hourly: u32) -> Hash {
    replica.sign(&key(1), |_| Ok::<_, StoreError>(SetLogBudget { hourly }.into())).unwrap()
}

impl Home {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let first = first_record(0);
        let id = TeamId::of(first.hash());
        let replica = Replica::open(folder.path(), id, Clock::system()).unwrap();
        replica.import(vec![first.raw().clone()]).unwrap();
        sign(&replica, 1);
        replica.delivered(&replica.deliverable().unwrap()).unwrap();
        let delivered = replica.beyond(&[]).unwrap().iter().map(|it| it.raw().clone()).collect();
        Self { folder, id, delivered, unsent: vec![sign(&replica, 2), sign(&replica, 3)] }
    }

    fn open(&self) -> Replica {
        Replica::open(self.folder.path(), self.id, Clock::system()).unwrap()
    }

    fn alter(&self, file: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let path = self.folder.path().join(file);
        let mut bytes = std::fs::read(&path).unwrap();
        change(&mut bytes);
        std::fs::write(path, bytes).unwrap();
    }
}

fn budget(replica: &Replica) -> Option<u32> {
    replica.team().map(|team| team.log_budget)
}

#[test]
fn a_node_ignores_the_cached_snapshot() {
    let home = Home::new();
    let open_as_node =
        || Replica::open_checked(home.folder.path(), home.id, Clock::system()).unwrap();
    home.open().delivered(&home.unsent).unwrap();
    assert_eq!(budget(&open_as_node()), Some(3));

    let database = Database::open(home.folder.path().join(DATABASE)).unwrap();
    let transaction = database.begin_write().unwrap();
    let records = redb::TableDefinition::<u64, &[u8]>::new("records/1");
    transaction.open_table(records).unwrap().retain(|_, _| false).unwrap();
    transaction.commit().map(|()| drop(database)).unwrap();
    assert_eq!(budget(&home.open()), Some(3));
    assert_eq!(budget(&open_as_node()), None);
}

#[test]
fn a_damaged_database_is_discarded_and_unsent_records_return_with_their_parents() {
    let mut random = StdRng::seed_from_u64(1);
    let mut noticed = 0;
    for round in 0..24 {
        let home = Home::new();
        home.alter(DATABASE, |bytes| match round % 4 {
            0 => bytes.truncate(random.random_range(0..bytes.len()) * round / 24),
            1 => bytes[random.random_range(0..2) * 4096..][..4096].fill(0xa5),
            _ => {
                let used: Vec<usize> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
                (0..4).for_each(|_| bytes[used[random.random_range(0..used.len())]] ^= 1);
            }
        });
        let replica = home.open();
        if !replica.take_damage().is_empty() {
            noticed += 1;
            assert!(replica.was_set_aside() && replica.deliverable().unwrap().is_empty());
            replica.ingest(home.delivered.clone()).unwrap();
        }
        let again = home.open();
        assert_eq!(budget(&again), Some(3), "round {round}");
        assert_eq!(again.deliverable().unwrap(), home.unsent, "round {round}");
    }
    assert!(noticed >= 12, "{noticed}");
}

#[test]
fn a_damaged_outbox_is_reported_and_its_records_are_still_in_the_ledger() {
    let home = Home::new();
    assert!(home.open().take_damage().is_empty());
    home.alter("outbox", |bytes| *bytes.last_mut().unwrap() ^= 1);
    let replica = home.open();
    assert!(replica.take_damage()[0].to_string().contains("only 1 of the changes"));
    assert_eq!((budget(&replica), replica.queued()), (Some(3), home.unsent[..1].to_vec()));
}

#[test]
fn a_running_process_rewrites_a_damaged_or_rolled_back_database() {
    for is_damaged in [true, false] {
        let home = Home::new();
        let running = home.open();
        let backup = std::fs::read(home.folder.path().join(DATABASE)).unwrap();
        sign(&running, 4);
        running.delivered(&running.queued()).unwrap();
        home.alter(DATABASE, |bytes| *bytes = if is_damaged { vec![7; 9000] } else { backup });
        sign(&running, 5);
        assert_eq!(running.take_damage().len(), usize::from(is_damaged));
        assert_eq!(home.open().ledger().unwrap().records().len(), 6);
    }
}
