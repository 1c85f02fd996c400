//! Running teams of the last release, which this version takes over. `scripts/upgrade` runs these.

use serde_json::json;

use crate::harness::history::History;
use crate::harness::network::Machine;
use crate::harness::origin::Origin;
use crate::harness::*;

const URL: &str = "https://api.example.test/";
const NEW: &str = env!("CARGO_BIN_EXE_umbra");

fn released(mut home: Home) -> Home {
    home.install(std::env::var_os("UMBRA_RELEASED").unwrap());
    home
}

/// What a member has in their sandbox before the upgrade.
struct Work {
    /// The process of the detached session.
    pid: String,
}

impl Work {
    fn start(home: &Home, origin: &Origin) -> Self {
        home.set_token(origin, TOKEN);
        home.curl(&format!("{URL}before")).has(" 200 ");
        home.sh("echo kept >file").ok();
        let mut session =
            home.spawn("ssh --name job -- sh -c 'echo $$ >pid; echo started; exec sleep 9999'");
        session.expect("started");
        drop(session);
        Self { pid: home.sh("cat pid").ok() }
    }

    fn check(&self, home: &Home, origin: &Origin) {
        home.ok("doctor").lacks("first release");
        assert_eq!(home.sh("cat file").ok(), "kept\n");
        assert_eq!(home.sh(&format!("cat /proc/{}/comm", self.pid.trim())).ok(), "sleep\n");
        assert_eq!(column(&home.json("ps"), "name"), ["job"]);
        eventually("a request goes through", || {
            home.curl(&format!("{URL}after")).contains(" 200 ")
        });
        assert_eq!(origin.last().header("authorization"), Some(&*format!("Bearer {TOKEN}")));
        let paths = column(&home.json("traffic-logs"), "path");
        assert!(paths[0] == "/before" && paths.last().unwrap() == "/after", "{paths:?}");
        home.ok("audit verify").has("holds");
    }
}

fn rules(origin: &Origin) -> String {
    format!("{ALLOW}{INJECT}\n{}", origin.listed_as(HOST))
}

#[test]
#[ignore = "needs a build of the last release"]
fn on_one_laptop_up_takes_over_and_loses_nothing() {
    let origin = Origin::start();
    let mut home = released(Home::new());
    home.ok("up --name alice");
    home.attach("work", &rules(&origin));
    home.feed("claude connect", "sk-ant-api03-made-up").ok();
    let work = Work::start(&home, &origin);
    let founding_key = home.recovery_key();

    home.install(NEW);
    home.ok("doctor").has("first release");
    home.run("team recovery-key key.txt").fails(4, "close gateway until upgraded");
    home.ok("up");
    work.check(&home, &origin);

    home.run("status").warns("claude connect");
    home.run("status").warns("alice must make a recovery key");
    home.feed("claude connect", "sk-ant-api03-made-up").ok();
    home.ok("team recovery-key key.txt");
    assert_eq!(home.json("status")["warnings"], json!([]));
    home.feed("team recover", founding_key).fails(2, "retired");
    home.ok("team recover key.txt");
    work.check(&home, &origin);
}

#[test]
#[ignore = "needs a build of the last release"]
fn on_a_shared_server_the_guide_takes_over_and_loses_nothing() {
    let machine = Machine::new();
    let origin = machine.inside(Origin::start);
    let [mut alice, mut bob, mut server] = [(); 3].map(|()| released(machine.home()));
    let host = alice.found_with_host(&server, "/ip4/127.0.0.1/tcp/4000");
    alice.ok("team set default-host build");
    alice.ok("cvm launch --role gateway");
    alice.write("work.toml", rules(&origin));
    alice.ok("profile create work --policy-file work.toml");
    alice.ok("profile members add work --everyone");
    bob.feed("join -", alice.ok("invite bob")).ok();
    alice.ok("invite late --expires 0s");
    bob.ok("cvm launch --profile work");
    let work = Work::start(&bob, &origin);

    drop(host);
    server.install(NEW);
    let _host = server.daemon("host run --ticket-file ticket");
    alice.install(NEW);
    eventually("the gateway is restarted", || {
        let said = alice.run("doctor").stdout;
        said.contains("it answers, attests") && !said.contains("first release")
    });
    // Bob has yet to upgrade his laptop.
    eventually("his request goes through", || bob.sh(&format!("curl -f {URL}")).code == Some(0));
    bob.install(NEW);
    bob.ok("up");
    work.check(&bob, &origin);

    alice.ok("team recovery-key key.txt");
    assert_eq!(column(&alice.json("invite list --all"), "state"), ["revoked", "used"]);
    alice.ok("cvm launch second --role gateway");
    eventually("it has the secret", || bob.json("secret list")[0]["missing_on"] == json!([]));
    work.check(&bob, &origin);
}

#[test]
#[ignore = "needs a build of the last release"]
fn a_long_ledger_that_the_last_release_has_stored_shrinks() {
    let origin = Origin::start();
    let mut home = released(Home::new());
    home.ok("up --name alice");
    home.attach("work", &rules(&origin));
    let work = Work::start(&home, &origin);
    let mut history = History::of(&home);
    history.add_as_version_1(200);
    history.import_into(&home);
    home.ok("sync");

    home.install(NEW);
    home.ok("up");
    home.ok("sync");
    assert!(home.invite("bob").client().ledger().unwrap().records().len() < 50);
    home.ok("cvm list --all").has("run-399");
    work.check(&home, &origin);
}

/// A team of two admins at threshold 2, whose devices are upgraded and whose nodes are not.
fn mixed(origin: &Origin) -> [Home; 2] {
    let mut homes = [(); 2].map(|()| released(Home::new()));
    let [alice, bob] = &homes;
    alice.ok("up --name alice");
    alice.attach("work", &rules(origin));
    alice.set_token(origin, TOKEN);
    bob.feed("join -", alice.ok("invite bob --role admin")).ok();
    alice.ok("team threshold 2");
    homes.iter_mut().for_each(|home| home.install(NEW));
    homes[0].curl(URL).has(" 200 ");
    homes
}

#[test]
#[ignore = "needs a build of the last release"]
fn an_older_gateway_closes_for_a_restriction_that_it_cannot_read() {
    let origin = Origin::start();
    let [alice, bob] = mixed(&origin);
    alice
        .feed(&format!("secret set token --host {HOST} --path /only --ca ca.pem --wait"), TOKEN)
        .ok();
    alice.curl(URL).refused("secret_injection_unfulfilled");
    alice.set_token(&origin, TOKEN);
    alice.curl(URL).has(" 200 ");

    let proposal = alice.json("profile create narrow --template claude")["record"].clone();
    bob.ok(&format!("proposal approve {} --wait", proposal.as_str().unwrap()));
    alice.curl(URL).refused("policy_stale");
    alice.ok("up");
    eventually("the new gateway forwards", || alice.curl(URL).contains(" 200 "));
}

#[test]
#[ignore = "needs a build of the last release"]
fn an_older_gateway_closes_once_the_founding_key_is_retired_and_still_syncs_newer_devices() {
    let origin = Origin::start();
    let [alice, bob] = mixed(&origin);
    alice.ok("team recovery-key key.txt --yes --wait");
    alice.curl(URL).has(" 200 ");
    alice.run("invite --device").fails(1, "could not witness");
    // The gateway's redacted ledger for Bob now has a record without its body, followed by one with its
    // body.
    alice.ok("team threshold 1");
    bob.ok("team recovery-key key.txt --yes --wait");
    alice.curl(URL).refused("policy_stale");
    assert_eq!(alice.json("team show")["recovery_keys"], json!(["alice", "bob"]));
    assert!(alice.files_with("recovery key").is_empty());
}

#[test]
#[ignore = "needs a build of the last release"]
fn an_older_gateway_is_stopped_for_a_revocation_that_would_not_close_it() {
    let origin = Origin::start();
    let [alice, bob] = mixed(&origin);
    bob.ok("invite --device");
    let invite = alice.json("invite list")[0]["id"].clone();
    let revoke = format!("invite revoke {}", invite.as_str().unwrap());
    alice.run(&revoke).fails(4, "close gateway until upgraded");
    alice.ok(&format!("{revoke} --yes --wait"));
    eventually("it is closed", || !alice.curl(URL).contains(" 200 "));
}
