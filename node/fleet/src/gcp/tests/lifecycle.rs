//! A machine's life cycle, with and without interruptions.

use serde_json::json;
use sha2::{Digest, Sha256};
use umbra_ledger::{CvmId, TeamId};

use super::storage::unpack;
use super::{Cloud, LAUNCH, launch};
use crate::MachineName;

#[tokio::test]
async fn a_launch_makes_a_tdx_instance_that_has_its_ticket_and_no_service_account() {
    let cloud = Cloud::new().await;
    let addresses = cloud.start(&LAUNCH).await.unwrap();

    let instance = cloud.only("instances");
    let rule = cloud.only("firewalls");
    let ip = instance["networkInterfaces"][0]["accessConfigs"][0]["natIP"].as_str().unwrap();
    assert_eq!(addresses, [format!("/ip4/{ip}/tcp/4001").parse().unwrap()]);
    assert_eq!(instance["confidentialInstanceConfig"]["confidentialInstanceType"], "TDX");
    assert_eq!(instance["shieldedInstanceConfig"]["enableSecureBoot"], false);
    assert_eq!(instance["machineType"], "zones/us-central1-a/machineTypes/c3-standard-4");
    assert!(instance.get("serviceAccounts").is_none());
    assert_eq!(cloud.attribute("umbra-ticket"), *LAUNCH.ticket.encode());
    assert_eq!(rule["targetTags"], instance["tags"]["items"]);
    assert_eq!(rule["allowed"], json!([{"IPProtocol": "tcp", "ports": ["4001"]}]));
    assert_eq!((cloud.billed(), &cloud.state_disk(&LAUNCH)["sizeGb"]), ([1, 2, 0], &json!("40")));

    let changes = cloud.google.state().operations.len();
    assert_eq!(cloud.start(&LAUNCH).await.unwrap(), addresses);
    assert_eq!(cloud.google.state().operations.len(), changes);
}

#[tokio::test]
async fn a_disk_arrives_whole_though_chunks_are_lost_and_the_next_machine_needs_none() {
    let cloud = Cloud::new().await;
    let path = cloud.folder.path().join("disk");
    let disk: Vec<u8> = (0..9600u32).flat_map(|it| Sha256::digest(it.to_be_bytes())).collect();
    std::fs::write(&path, &disk).unwrap();
    cloud.google.state().storage.chunks_to_lose = 2;
    cloud.start(&LAUNCH).await.unwrap();
    std::fs::remove_file(&path).unwrap();
    cloud.start(&launch(2)).await.unwrap();

    let [(_, archive)] = cloud.google.state().storage.uploads.clone().try_into().unwrap();
    assert!(archive.len() > 256 << 10);
    assert!(unpack(&archive, disk.len() as u64 + 9).unwrap() == [disk, vec![0; 9]].concat());
    assert_eq!(cloud.billed(), [2, 4, 0]);
}

#[tokio::test]
async fn the_state_disk_outlasts_a_stop_and_an_update_and_never_shrinks() {
    let cloud = Cloud::new().await;
    let mut launch = launch(1);
    let machine = cloud.machine(&launch);
    cloud.start(&launch).await.unwrap();
    let disk = cloud.state_disk(&launch);
    let instance = cloud.only("instances");
    assert_eq!(machine.fault().await, None);

    machine.stop().await.unwrap();
    assert_eq!(cloud.listed().await, [false]);
    assert!(machine.fault().await.unwrap().contains("TERMINATED"));
    launch.ticket.peers.push("/ip4/192.0.2.1/tcp/4001".into());
    cloud.start(&launch).await.unwrap();
    assert_eq!(cloud.only("instances")["id"], instance["id"]);
    assert_eq!(cloud.attribute("umbra-ticket"), *launch.ticket.encode());

    for (revision, cpus) in [(launch.grown(), "-8"), (launch.clone(), "-4")] {
        cloud.start(&revision).await.unwrap();
        assert!(cloud.only("instances")["machineType"].as_str().unwrap().ends_with(cpus));
        let now = cloud.state_disk(&launch);
        assert_eq!((&now["id"], &now["sizeGb"]), (&disk["id"], &json!("112")));
    }

    for _ in 0..2 {
        machine.delete().await.unwrap();
        machine.stop().await.unwrap();
        assert_eq!(cloud.billed(), [0; 3]);
    }
    assert!(machine.fault().await.unwrap().contains("deleted"));
}

#[tokio::test]
async fn a_machine_stays_in_its_zone_when_the_setting_changes() {
    let mut cloud = Cloud::new().await;
    let first = launch(1);
    let addresses = cloud.start(&first).await.unwrap();
    cloud.settings["zone"] = "europe-west4-a".into();
    cloud.settings["subnetwork"] = "agents".into();
    assert_eq!(cloud.start(&first).await.unwrap(), addresses);
    cloud.start(&launch(2)).await.unwrap();
    assert_eq!(cloud.listed().await, [true, true]);

    cloud.machine(&first).delete().await.unwrap();
    let subnetwork = &cloud.only("instances")["networkInterfaces"][0]["subnetwork"];
    assert_eq!(subnetwork, "regions/europe-west4/subnetworks/agents");
    assert_eq!(cloud.billed(), [1, 2, 0]);
}

#[tokio::test]
async fn a_boot_disk_that_was_left_is_listed_and_never_booted_and_other_teams_are_not_listed() {
    let cloud = Cloud::new().await;
    for name in [LAUNCH.name.clone(), MachineName::of(&TeamId([2; 32]), &CvmId([3; 32]))] {
        let disk = json!({"name": name.to_string(), "zone": "zones/us-central1-a"});
        cloud.google.state().resources.insert(format!("zones/us-central1-a/disks/{name}"), disk);
    }
    assert_eq!(cloud.listed().await, [false]);
    cloud.start(&LAUNCH).await.unwrap();
    let boot = format!("zones/us-central1-a/disks/{}", LAUNCH.name);
    assert!(cloud.google.state().resources[&boot]["sourceImage"].is_string());
}

#[tokio::test]
async fn two_devices_that_launch_at_once_make_one_machine() {
    let cloud = Cloud::new().await;
    cloud.start(&LAUNCH).await.unwrap();
    cloud.machine(&LAUNCH).delete().await.unwrap();
    let (one, other) = tokio::join!(cloud.start(&LAUNCH), cloud.start(&LAUNCH));
    assert!(one.is_ok() || other.is_ok(), "{one:?} {other:?}");
    assert_eq!(cloud.billed(), [1, 2, 0]);
}

#[tokio::test]
async fn a_launch_cut_off_at_any_request_is_listed_and_can_be_resumed_or_deleted() {
    let cloud = Cloud::new().await;
    let empty = cloud.google.state().clone();
    let mut moment = 0;
    while cloud.google.interrupt(moment, cloud.start(&LAUNCH)).await {
        let bills = cloud.billed() != [0; 3];
        let left = cloud.google.state().clone();
        cloud.google.state().advance(left.delay);
        assert_eq!(cloud.listed().await.len(), usize::from(bills), "at {moment}");

        *cloud.google.state() = left.clone();
        let machine = cloud.machine(&LAUNCH);
        machine.start(&LAUNCH.spec()).await.unwrap();
        assert_eq!(cloud.billed(), [1, 2, 0], "at {moment}");
        assert_eq!(cloud.only("instances")["status"], "RUNNING");

        *cloud.google.state() = left;
        machine.delete().await.unwrap();
        assert_eq!(cloud.billed(), [0; 3], "at {moment}");
        *cloud.google.state() = empty.clone();
        moment += 1;
    }
    assert!(moment > 40, "{moment}");
}

#[tokio::test]
async fn a_delete_waits_for_an_instance_that_an_interrupted_launch_asked_for() {
    let cloud = Cloud::new().await;
    cloud.google.state().delay = 12;
    let is_asked = || cloud.google.state().operations.iter().any(|it| it.body["disks"].is_array());
    tokio::select! {
        biased;
        () = async { while !is_asked() { tokio::task::yield_now().await } } => {}
        ended = cloud.start(&LAUNCH) => panic!("{ended:?}"),
    }
    assert!(cloud.google.state().all("instances").is_empty());
    cloud.machine(&LAUNCH).delete().await.unwrap();
    assert_eq!(cloud.billed(), [0; 3]);
}

#[tokio::test]
async fn an_update_cut_off_at_any_request_resumes_with_the_same_state_disk() {
    let cloud = Cloud::new().await;
    cloud.google.state().delay = 1;
    let machine = cloud.machine(&LAUNCH);
    let grown = LAUNCH.grown();
    cloud.start(&LAUNCH).await.unwrap();
    let disk = cloud.state_disk(&LAUNCH);
    let before = cloud.google.state().clone();
    let mut moment = 1;
    while cloud.google.interrupt(moment, machine.start(&grown.spec())).await {
        machine.start(&grown.spec()).await.unwrap();
        assert_eq!(cloud.attribute("umbra-revision"), grown.revision.to_string(), "at {moment}");
        assert_eq!((cloud.billed(), &cloud.state_disk(&LAUNCH)["id"]), ([1, 2, 0], &disk["id"]));
        *cloud.google.state() = before.clone();
        moment += 2;
    }
    assert!(moment > 20, "{moment}");
}
