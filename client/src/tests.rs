//! Tests of a client that has no node, with a clock that the test sets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tempfile::TempDir;
use umbra_ledger::act::{Attestation, CvmRole, SetQuota};
use umbra_ledger::{Purpose, Time};
use umbra_rules::ProfileFile;
use umbra_store::Clock;

use crate::cvm::{self, Location, Spec, Status};
use crate::policy::profile;
use crate::team::{self, Identity};
use crate::{Client, Config, Error, ErrorKind, Home, State};

struct Laptop {
    client: Client,
    time: Arc<AtomicU64>,
    _folder: TempDir,
}

fn laptop(attestation: Attestation) -> Laptop {
    let folder = TempDir::new().unwrap();
    let time = Arc::new(AtomicU64::new(1_800_000_000_000));
    let shared = time.clone();
    let clock = Clock::new(move || shared.load(Ordering::Relaxed));
    let home = Home::new(folder.path().join("home"), clock, Arc::new(()));
    let config =
        Config { offline: true, ..Config::new(home, folder.path().into(), "umbra".into()) };
    let founder = Identity { member: "alice".parse().unwrap(), device: "laptop".parse().unwrap() };
    let client = team::found(&config, "acme".parse().unwrap(), founder, attestation, None).unwrap();
    Laptop { client, time, _folder: folder }
}

fn manual(name: &str, expires: Option<Time>) -> Spec {
    Spec { expires, ..Spec::new(name.parse().unwrap(), CvmRole::Dev, Location::Manual) }
}

#[tokio::test]
async fn without_a_node_a_change_is_queued_and_a_repeat_signs_nothing() {
    let Laptop { client, .. } = &laptop(Attestation::Emulated);
    let name = "work".parse().unwrap();
    let file = || ProfileFile::parse(br#"allowed_destinations = [{ host = "a.test" }]"#).unwrap();
    assert_eq!(profile::create(client, &name, file()).await.unwrap().state, State::Queued);
    assert!(matches!(profile::create(client, &name, file()).await, Err(Error::ProfileExists(_))));
    let same = |it: &_| Ok::<_, Error>(profile::edits_toward(it, &file().items));
    assert_eq!(profile::edit(client, &name, &[], same).await.unwrap().record, None);
}

#[tokio::test]
async fn a_launch_that_cannot_work_is_refused_before_anything_is_signed() {
    let Laptop { client, .. } = &laptop(Attestation::Emulated);
    client.submit(SetQuota { member: None, cvms: 1 }).await.unwrap();
    let ticket = cvm::launch(client, manual("first", None)).await.unwrap().ticket.unwrap();
    let id = client.dev_cvm(None).unwrap().id;
    assert!(matches!(ticket.purpose, Purpose::Boot { cvm, .. } if cvm == id));

    let heads = client.team().heads.clone();
    let refusal = async |spec| cvm::launch(client, spec).await.err().unwrap();
    assert!(matches!(refusal(manual("first", None)).await, Error::Exists("CVM", _)));
    assert_eq!(refusal(manual("second", None)).await.kind(), ErrorKind::Refused);
    let in_cloud = Spec::new("edge".parse().unwrap(), CvmRole::Gateway, Location::Gcp);
    assert!(matches!(refusal(in_cloud).await, Error::CloudOffline("gcp")));
    assert_eq!(client.team().heads, heads);

    let Laptop { client, .. } = &laptop(Attestation::Tdx);
    let local = Spec { location: Location::Local, ..manual("dev", None) };
    assert!(matches!(cvm::launch(client, local).await, Err(Error::LocalInTdxTeam)));
}

#[tokio::test]
async fn a_cvm_ends_when_the_clock_passes_its_time_to_live() {
    let Laptop { client, time, .. } = &laptop(Attestation::Emulated);
    let expires = client.time_in(Duration::from_secs(3600));
    cvm::launch(client, manual("short", Some(expires))).await.unwrap();
    let cvm = client.dev_cvm(None).unwrap();
    assert_eq!(cvm::status(client, &cvm).await, Status::Pending);
    time.store(expires + 1, Ordering::Relaxed);
    assert_eq!(cvm::status(client, &cvm).await, Status::Terminated);
    assert!(matches!(client.dev_cvm(None), Err(Error::NoDevCvm)));
}
