//! Failures, and the messages that the operator gets.

use serde_json::json;
use umbra_ledger::Measurements;

use super::{Host, LAUNCH};
use crate::DstackSettings;
use crate::mock::{Launch, fails};

#[tokio::test]
async fn retries_create_nothing_twice() {
    let host = Host::new().await;
    host.server.become_flaky();
    host.start(&LAUNCH).await.unwrap();
    host.start(&LAUNCH.grown()).await.unwrap();
    assert_eq!(host.only().status(), "running");
    assert_eq!(host.server.state().calls.iter().filter(|it| *it == "CreateVm").count(), 1);
    host.machine(&LAUNCH).delete().await.unwrap();
    assert!(host.server.state().vms.is_empty());
}

#[tokio::test]
async fn a_duplicate_is_removed_unless_it_has_booted() {
    let host = Host::new().await;
    host.start(&LAUNCH).await.unwrap();
    let id = host.only().id;
    host.server.state().add(&LAUNCH.name.to_string(), 1);
    host.start(&LAUNCH).await.unwrap();
    assert_eq!(host.only().id, id);

    host.server.state().add(&LAUNCH.name.to_string(), 2).boots = 1;
    fails(host.start(&LAUNCH).await, &["a second machine, other-2"]);
    assert_eq!((host.listed().await, host.server.state().vms.len()), (vec![true], 2));
    host.machine(&LAUNCH).delete().await.unwrap();
    assert!(host.server.state().vms.is_empty());
}

#[tokio::test]
async fn an_unresponsive_broken_or_exited_guest_is_still_stopped() {
    let host = Host::new().await;
    let machine = host.machine(&LAUNCH);
    for (is_on, boot_error, fault) in [
        (true, "", None),
        (false, "", Some("its machine is exited; see its log in dstack")),
        (true, "Failed to\nsync", Some("its boot failed: Failed to sync")),
    ] {
        host.start(&LAUNCH).await.unwrap();
        let mut vm = host.only();
        vm.ignores_shutdown = true;
        vm.is_on = is_on;
        vm.boot_error = boot_error.into();
        host.server.state().vms = vec![vm];
        assert_eq!((machine.fault().await.as_deref(), host.listed().await), (fault, vec![true]));
        machine.stop().await.unwrap();
        assert_eq!(host.only().status(), "stopped");
    }
}

#[tokio::test]
async fn the_command_that_registers_the_app_is_given_until_the_key_service_accepts_the_guest() {
    let host = Host::new().await;
    let machine = host.machine(&LAUNCH);
    let mut updated = LAUNCH.grown();
    let Measurements::Dstack { compose, .. } = &mut updated.measurements else { panic!() };
    compose.values_mut().for_each(|text| text.push(' '));
    for launch in [&*LAUNCH, &updated] {
        let advice = machine.prerequisite(&launch.spec()).await.unwrap();
        host.start(launch).await.unwrap();
        let vm = host.only();
        assert!(vm.refusal(&host.server.state().allowlist).is_some());
        assert_eq!(machine.fault().await, None, "the guest reboots until it is registered");
        assert_eq!(machine.prerequisite(&launch.spec()).await.as_ref(), Some(&advice));

        let quoted = Vec::from_iter(advice.split('"'));
        host.server.state().allowlist =
            json!({"apps": {quoted[1]: {"composeHashes": [quoted[3]]}}});
        assert_eq!(machine.prerequisite(&launch.spec()).await, None);
    }
}

#[tokio::test]
async fn a_server_that_rewrites_the_compose_file_is_never_told_to_boot_it() {
    let host = Host::new().await;
    host.server.state().reformats = true;
    fails(host.start(&LAUNCH).await, &["does not keep the compose file"]);
    assert_eq!((host.only().boots, host.listed().await), (0, vec![false]));
}

#[tokio::test]
async fn each_refusal_says_what_to_change_and_makes_nothing() {
    let mut host = Host::new().await;
    fails(host.start(&Launch::of(1, Measurements::Emulated)).await, &["not an image for dstack"]);
    let mut lacking = LAUNCH.clone();
    let Measurements::Dstack { compose, .. } = &mut lacking.measurements else { panic!() };
    compose.clear();
    fails(host.start(&lacking).await, &["no compose file for a dev CVM"]);
    assert!(host.server.state().calls.is_empty());

    host.settings["os-image"] = "another".into();
    fails(host.start(&LAUNCH).await, &["dstack cannot start umbra-", "set `os-image`"]);
    host.server.state().forbids_ports = true;
    fails(host.start(&LAUNCH).await, &["cvm.port_mapping"]);
    host.server.state().add("someone-elses", 9);
    host.settings["ports"] = "9".into();
    fails(host.start(&LAUNCH).await, &["all of `ports` are taken"]);
    host.settings["token"] = "wrong-token".into();
    let message = fails(host.start(&LAUNCH).await, &["401", "set `token`"]);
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
