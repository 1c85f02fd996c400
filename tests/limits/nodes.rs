//! What a node writes of its own accord.

use super::*;

#[test]
fn a_local_nodes_log_is_kept_up_to_the_limit_and_set_aside_past_it() {
    let home = Home::up();
    let is_log = |path: &&std::path::PathBuf| path.ends_with("node.log");
    let logs = Vec::from_iter(files_in(&home.path()).iter().filter(is_log).cloned());
    assert_eq!(logs.len(), 2);
    for (size, is_set_aside) in around(8 * MIB, 1000).into_iter().zip([false, true, true]) {
        home.ok("down");
        for log in &logs {
            File::options().write(true).open(log).unwrap().set_len(size as u64).unwrap();
        }
        home.capped("up", "").unwrap();
        for log in &logs {
            let old = log.with_extension("log.old").metadata().ok().map(|it| it.len());
            assert_eq!(old, is_set_aside.then_some(size as u64));
            assert_eq!(log.metadata().unwrap().len() < MIB as u64, is_set_aside);
        }
    }
}

#[test]
fn a_new_gateway_gets_every_secret_in_records_of_up_to_a_hundred_seals() {
    let home = Home::up();
    for (gateway, secrets, records) in [("second", 0..100, 1), ("third", 100..101, 1 + 2)] {
        for number in secrets.clone() {
            home.feed(&format!("--offline secret set s{number} --host {HOST}"), TOKEN).ok();
        }
        home.ok("sync");
        home.ok(&format!("cvm launch {gateway} --role gateway"));
        eventually("no gateway lacks a secret", || {
            column(&home.json("secret list"), "missing_on") == vec!["[]"; secrets.end]
        });
        let reseals = home.json("audit events --action secret.reseal");
        assert_eq!(column(&reseals, "action").len(), records);
        home.ok(&format!("cvm terminate {gateway} --yes"));
    }
    home.nodes_kept_within_the_cap();
}
