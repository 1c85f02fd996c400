//! A machine's life cycle, with and without interruptions.

use umbra_ledger::act::CvmRole;
use umbra_ledger::{CvmId, Measurements, TeamId, Ticket};

use super::{Host, LAUNCH, launch};
use crate::MachineName;

#[tokio::test]
async fn the_compose_file_arrives_byte_for_byte_and_the_ticket_beside_it() {
    let host = Host::new().await;
    let mut launch = launch(1);
    let Measurements::Dstack { compose, .. } = &mut launch.measurements else { panic!() };
    let odd = |ids: &str| format!("{{ \"z\":\"\\u00e9é {ids}\",\r\n\t\"runner\" : \"{ids}\"}}\n");
    compose.insert(CvmRole::Dev, odd("@UMBRA_BOOT@"));
    let addresses = host.start(&launch).await.unwrap();
    assert_eq!(addresses, ["/dns/tdx.example.test/tcp/14000".parse().unwrap()]);

    let current = host.only().configuration;
    assert_eq!(current["compose_file"], odd(&format!("{}.{}", "aa".repeat(32), "01".repeat(32))));
    let file = current["user_config"].as_str().unwrap();
    assert_eq!(file.parse::<Ticket>().unwrap().encode(), launch.ticket.encode());
    assert!(file.contains(&format!("\n# announce {}\n", addresses[0])));
    assert_eq!([&current["vcpu"], &current["memory"], &current["disk_size"]], [2, 4096, 40]);
}

#[tokio::test]
async fn a_machine_outlasts_a_stop_and_an_update_and_a_new_ticket_does_not_restart_it() {
    let host = Host::new().await;
    let mut launch = launch(1);
    let machine = host.machine(&launch);
    let addresses = host.start(&launch).await.unwrap();
    let id = host.only().id;
    launch.ticket.peers.push("/ip4/192.0.2.1/tcp/4001".into());
    host.start(&launch).await.unwrap();
    let vm = host.only();
    assert!(vm.configuration["user_config"].as_str().unwrap().contains(&*launch.ticket.encode()));
    assert_eq!((vm.boots, machine.fault().await), (1, None));

    machine.stop().await.unwrap();
    assert_eq!(host.listed().await, [false]);
    assert!(machine.fault().await.unwrap().contains("stopped"));
    for (revision, cpus, disk) in [(&launch, 2, 40), (&launch.grown(), 6, 112), (&launch, 2, 112)] {
        assert_eq!(host.start(revision).await.unwrap(), addresses);
        let vm = host.only();
        assert_eq!((&vm.id, vm.status(), vm.power_cuts), (&id, "running", 0));
        assert_eq!([&vm.configuration["vcpu"], &vm.configuration["disk_size"]], [cpus, disk]);
    }

    for _ in 0..2 {
        machine.delete().await.unwrap();
        machine.stop().await.unwrap();
        assert!(host.server.state().vms.is_empty());
    }
    assert!(machine.fault().await.unwrap().contains("removed"));
}

#[tokio::test]
async fn every_page_is_read_for_ports_and_for_machines_though_one_goes_meanwhile() {
    let host = Host::new().await;
    host.server.state().add("someone-elses", 14000);
    host.server.state().add(&MachineName::of(&TeamId([2; 32]), &CvmId([3; 32])).to_string(), 14001);
    host.server.state().add(&format!("{}-copy", launch(1).name), 14002);
    for cvm in 1..=3 {
        let address = host.start(&launch(cvm)).await.unwrap()[0].to_string();
        assert!(address.ends_with(&format!("/{}", 14002 + u16::from(cvm))), "{address}");
    }
    assert_eq!(host.listed().await, [true; 3]);

    host.server.state().vms.drain(..2);
    host.server.state().shifts = true;
    assert_eq!(host.listed().await, [true; 3]);
}

#[tokio::test]
async fn two_launches_at_once_get_a_port_each_and_two_of_one_cvm_get_one_machine() {
    let host = Host::new().await;
    let first = launch(1);
    let second = launch(2);
    let (one, again, other) =
        tokio::join!(host.start(&first), host.start(&first), host.start(&second));
    assert_eq!(one.as_ref().unwrap(), &again.unwrap());
    assert_ne!(one.unwrap(), other.unwrap());
    assert_eq!((host.listed().await, host.server.state().vms.len()), (vec![true; 2], 2));
}

#[tokio::test]
async fn a_launch_cut_off_at_any_request_is_listed_and_can_be_resumed_or_deleted() {
    let host = Host::new().await;
    let mut moment = 0;
    while host.server.interrupt(moment, host.start(&LAUNCH)).await {
        let left = host.server.state().clone();
        assert_eq!(host.listed().await.len(), left.vms.len(), "at {moment}");
        host.start(&LAUNCH).await.unwrap();
        assert_eq!((host.only().status(), host.only().boots), ("running", 1), "at {moment}");

        *host.server.state() = left;
        host.machine(&LAUNCH).delete().await.unwrap();
        assert!(host.server.state().vms.is_empty(), "at {moment}");
        moment += 1;
    }
    assert!(moment >= 10, "{moment}");
}

#[tokio::test]
async fn an_update_or_a_delete_cut_off_at_any_request_is_finished_by_the_next() {
    let host = Host::new().await;
    let machine = host.machine(&LAUNCH);
    let grown = LAUNCH.grown();
    host.start(&LAUNCH).await.unwrap();
    let before = host.server.state().clone();
    let mut moment = 0;
    while host.server.interrupt(moment, machine.start(&grown.spec())).await {
        machine.start(&grown.spec()).await.unwrap();
        let vm = host.only();
        assert_eq!((&vm.id, vm.status()), (&before.vms[0].id, "running"), "at {moment}");
        assert_eq!(vm.configuration["vcpu"], 6, "at {moment}");

        *host.server.state() = before.clone();
        host.server.interrupt(moment, machine.delete()).await;
        machine.delete().await.unwrap();
        assert!(host.server.state().vms.is_empty(), "at {moment}");
        *host.server.state() = before.clone();
        moment += 1;
    }
    assert!(moment >= 14, "{moment}");
}
