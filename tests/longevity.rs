//! Years of use: the ledger keeps what is alive, and the audit log keeps the rest.

use crate::harness::history::History;
use crate::harness::*;
use crate::pushes::home_with_git_server;

fn records(home: &Home) -> usize {
    home.client().ledger().unwrap().records().len()
}

fn has_checkpoint(home: &Home) -> bool {
    home.client().team().checkpoints.time.is_some()
}

fn allows(home: &Home, host: &str) -> bool {
    home.run(&format!("profile check --profile work GET https://{host}/")).code == Some(0)
}

/// Gives the device enough runs and edits for a checkpoint to be due.
fn age(home: &Home) {
    let mut history = History::of(home);
    history.add_as_version_1(40);
    history.import_into(home);
}

/// Returns the admin's home, and the boot ticket of a gateway that the test starts itself.
fn team_with_a_manual_gateway() -> (Home, String) {
    let home = Home::new();
    home.ok("init acme --name alice --attestation emulated");
    let ticket = home.ok("cvm launch --role gateway --provider manual");
    (home, ticket)
}

#[test]
fn a_ledger_of_version_1_shrinks_at_the_next_sync_and_its_history_is_still_there() {
    let (home, _origin) = home_with_git_server();
    let push = "git init -q shop && cd shop && git -c user.name=a -c user.email=a@example.test commit -q --allow-empty -m a
        git push -q https://api.example.test/shop.git HEAD:refs/heads/umbra/alice/fix && git rev-parse HEAD";
    let commit = home.ok(&format!(
        "run --name pusher --profile work -- sh -ec {}",
        shlex::try_quote(push).unwrap()
    ));
    home.ok("profile allow work first.test --id busy");
    let first = column(&home.json("profile log work"), "record").pop().unwrap();
    let before = records(&home);
    age(&home);
    assert_eq!(records(&home), before + 200);
    home.ok("sync");
    assert!(has_checkpoint(&home) && records(&home) <= before + 2, "{}", records(&home));
    assert!(allows(&home, "h80.test") && !allows(&home, "h78.test"));

    assert_eq!(column(&home.json("profile log work"), "record").len(), 42);
    home.ok(&format!("profile revert work --to {first}"));
    assert!(allows(&home, "first.test") && !allows(&home, "h80.test"));
    home.ok("cvm list --all").has("pusher").has("run-79");
    home.ok("traffic-logs --cvm pusher").has("git-receive-pack");
    home.ok("audit events --action cvm.launch").has("pusher");
    home.ok("audit verify");
    home.write("export", home.ok("audit export"));
    home.ok("--offline audit verify export");
    home.write("receipt.json", home.ok(&format!("audit receipt {commit}")));
    home.ok("audit verify receipt.json").has("pusher");

    let bot = Home::new().with("UMBRA_TOKEN", home.ok("member add-bot ci").trim());
    assert_eq!(bot.ok("run -- echo new"), "new\n");
    assert!(records(&home.invite("bob")) < before + 20);
    home.ok("doctor").has("Bytes that a newcomer is shown");
    home.ok("metrics").has("umbra_ledger_handshake_bytes_limit");
}

#[test]
fn a_checkpoint_waits_for_the_threshold_and_a_laptop_that_was_away_loses_no_edit() {
    let alice = Home::founded();
    alice.ok("profile create work");
    alice.ok("profile allow work old.test");
    let bob = alice.invite("bob --role admin");
    let carol = alice.invite("carol --role admin");
    carol.ok("--offline profile deny work old.test");
    carol.ok("--offline profile allow work new.test");
    alice.ok("sync");
    age(&alice);
    alice.ok("--offline team threshold 2");
    alice.ok("sync");
    assert!(!has_checkpoint(&alice));
    assert_eq!(alice.json("proposal list"), serde_json::json!([]));
    bob.ok("sync");
    alice.ok("sync");
    assert!(has_checkpoint(&alice) && records(&alice) < 30);

    carol.run("sync").warns("you must approve 1 change again");
    alice.ok("sync");
    assert!(has_checkpoint(&carol) && !allows(&alice, "old.test") && !allows(&alice, "new.test"));
    let proposal = column(&alice.json("proposal list"), "id").remove(0);
    alice.ok(&format!("proposal show {proposal}")).has("their signature does not count");
    alice.ok(&format!("proposal approve {proposal}"));
    bob.ok(&format!("proposal approve {proposal}"));
    assert!(allows(&bob, "new.test"));
}

#[test]
fn ten_commands_cost_a_slow_node_no_further_quote_and_cvm_verify_costs_one() {
    let server = Home::new();
    let (home, ticket) = team_with_a_manual_gateway();
    let _node = server.node(ticket, "--emulate-quote-time 1s");
    home.ok(&format!("sync --peer {}", server.logged("listening on ")));
    let quotes = || home.metric("quotes_total");
    let before = quotes();
    (0..10).for_each(|number| drop(home.ok(&format!("profile create p{number}"))));
    assert_eq!(quotes(), before);
    home.ok("cvm verify gateway");
    assert!(quotes() > before);
}

#[test]
fn a_run_that_ends_while_no_gateway_answers_is_in_the_log_once_one_does() {
    let server = Home::new();
    let (home, ticket) = team_with_a_manual_gateway();
    let gateway = server.node(&ticket, "");
    home.ok(&format!("sync --peer {}", server.logged("listening on ")));
    home.ok("cvm launch");
    drop(gateway);
    home.run("run --name lonely -- true").warns("lonely has no gateway");
    home.ok("sync");

    let _gateway = server.node(&ticket, "");
    home.ok(&format!("sync --peer {}", server.logged("listening on ")));
    home.invite("bob --role admin").ok("cvm list --all").has("lonely");
}
