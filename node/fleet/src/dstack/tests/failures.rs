//! What goes wrong, and what the operator is told.

use serde_json::json;
use umbra_ledger::Measurements;

use super::{Host, launch};
use crate::DstackSettings;
use crate::stand_in::{Launch, fails};

#[tokio::test]
async fn busy_answers_and_lost_ones_make_nothing_twice() {
    let host = Host::new().await;
    let launch = launch(1);
    host.server.be_rough();
    host.start(&launch).await.unwrap();
    host.start(&launch.grown()).await.unwrap();
    assert_eq!(host.only().status(), "running");
    assert_eq!(host.server.state().calls.iter().filter(|it| *it == "CreateVm").count(), 1);
    host.machine(&launch).delete().await.unwrap();
    assert!(host.server.state().vms.is_empty());
}

#[tokio::test]
async fn a_twin_is_removed_unless_it_has_a_disk_that_was_used() {
    let host = Host::new().await;
    let launch = launch(1);
    host.start(&launch).await.unwrap();
    let id = host.only().id;
    host.server.state().add(&launch.name.to_string(), 1);
    host.start(&launch).await.unwrap();
    assert_eq!(host.only().id, id);

    host.server.state().add(&launch.name.to_string(), 2).boots = 1;
    fails(host.start(&launch).await, &["a second machine, other-2"]);
    assert_eq!((host.listed().await, host.server.state().vms.len()), (vec![true], 2));
    host.machine(&launch).delete().await.unwrap();
    assert!(host.server.state().vms.is_empty());
}

#[tokio::test]
async fn a_guest_that_is_deaf_or_broken_or_has_exited_is_stopped_all_the_same() {
    let host = Host::new().await;
    let launch = launch(1);
    let machine = host.machine(&launch);
    for (is_on, boot_error, fault) in [
        (true, "", None),
        (false, "", Some("its machine is exited; see its log in dstack")),
        (true, "App not\nallowed", Some("its boot failed: App not allowed")),
    ] {
        host.start(&launch).await.unwrap();
        let mut vm = host.only();
        (vm.ignores_shutdown, vm.is_on, vm.boot_error) = (true, is_on, boot_error.into());
        host.server.state().vms = vec![vm];
        assert_eq!((machine.fault().await.as_deref(), host.listed().await), (fault, vec![true]));
        machine.stop().await.unwrap();
        assert_eq!(host.only().status(), "stopped");
    }
}

#[tokio::test]
async fn a_server_that_rewrites_the_compose_file_is_never_told_to_boot_it() {
    let host = Host::new().await;
    host.server.state().reformats = true;
    fails(host.start(&launch(1)).await, &["does not keep the compose file"]);
    assert_eq!((host.only().boots, host.listed().await), (0, vec![false]));
}

#[tokio::test]
async fn each_refusal_says_what_to_change_and_makes_nothing() {
    let mut host = Host::new().await;
    let launch = launch(1);
    fails(host.start(&Launch::of(1, Measurements::Emulated)).await, &["not an image for dstack"]);
    let mut lacking = launch.clone();
    let Measurements::Dstack { compose, .. } = &mut lacking.measurements else { panic!() };
    compose.clear();
    fails(host.start(&lacking).await, &["no compose file for a dev CVM"]);
    assert!(host.server.state().calls.is_empty());

    host.settings["os-image"] = "another".into();
    fails(host.start(&launch).await, &["dstack cannot start umbra-", "set `os-image`"]);
    host.server.state().forbids_ports = true;
    fails(host.start(&launch).await, &["cvm.port_mapping"]);
    host.server.state().add("someone-elses", 9);
    host.settings["ports"] = "9".into();
    fails(host.start(&launch).await, &["all of `ports` are taken"]);
    host.settings["token"] = "wrong-token".into();
    let message = fails(host.start(&launch).await, &["401", "set `token`"]);
    assert!(!format!("{message} {:?}", host.settings()).contains("wrong-token"));
    assert_eq!(host.only().id, "other-9");
}

#[test]
fn settings_take_every_listed_key_and_refuse_what_could_not_work() {
    let all = json!({
        "endpoint": "https://vmm.test", "token": "t", "os-image": "dstack-os",
        "address": "2001:db8::1", "ports": "1-2", "bind": "192.0.2.1",
    });
    assert!(all.as_object().unwrap().keys().eq(DstackSettings::KEYS.iter().map(|it| it.0)));
    let settings: DstackSettings = serde_json::from_value(all.clone()).unwrap();
    assert_eq!(settings.address.0, "/ip6/2001:db8::1");
    for (key, value) in [
        ("endpoint", "http://vmm.test"),
        ("address", "tdx.test:4001"),
        ("address", "tdx.test\n# more"),
        ("ports", "2-1"),
        ("ports", "0-9"),
        ("token", " "),
        ("colour", "red"),
    ] {
        let mut settings = all.clone();
        settings[key] = value.into();
        assert!(serde_json::from_value::<DstackSettings>(settings).is_err(), "{key}={value}");
    }
}
