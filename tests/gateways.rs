//! Several gateways: failing over, and which of them gets a secret.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::harness::origin::Origin;
use crate::harness::terminal::Terminal;
use crate::harness::*;

const URL: &str = "https://api.example.test/";

#[test]
fn a_second_gateway_gets_the_secret_and_takes_over_from_one_that_is_killed_or_silent() {
    let origin = Origin::start();
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    home.ok("cvm launch second --role gateway");
    for (lost, left) in [("gateway", "second"), ("second", "gateway")] {
        home.kill(lost);
        eventually("the other gateway serves", || home.curl(URL).contains(" 200 "));
        assert_eq!(home.last_request()["gateway"], left);
        assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
        home.ok(&format!("cvm start {lost}"));
    }

    for _ in 0..2 {
        home.curl(URL).has(" 200 ");
        let used = home.last_request()["gateway"].as_str().unwrap().to_owned();
        let process = Pid::from_raw(home.pid(&used)).unwrap();
        kill_process(process, Signal::STOP).unwrap();
        eventually("the other gateway serves", || {
            home.sh(&format!("curl -fsm 2 {URL}")).code == Some(0)
        });
        assert_ne!(home.last_request()["gateway"], used);
        kill_process(process, Signal::CONT).unwrap();
    }
    home.ok("audit verify");
}

#[test]
fn a_gateway_with_a_new_image_gets_a_secret_only_once_its_setter_accepts_that_image() {
    let origin = Origin::start();
    let alice = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    alice.set_token(&origin, TOKEN);
    let bob = alice.invite("bob --role admin");
    bob.feed("secret set bobs --host other.example.test", "bob's own value").ok();
    let missing = || column(&alice.json("secret list"), "missing_on");

    bob.ok("image trust next");
    bob.run("cvm launch new --role gateway --image next")
        .warns("`umbra secret reseal` carries it over to new");
    bob.ok("secret reseal");
    eventually("bob's secret alone has been passed on", || missing() == ["[]", r#"["new"]"#]);
    alice.run("status").warns("a gateway lacks the secret token");
    // While it can, the dev node uses the gateway that has the secret.
    alice.curl(URL).has(" 200 ");
    alice.run("cvm terminate gateway").fails(4, "the secrets that only it holds (token)");
    alice.kill("gateway");
    eventually("the new gateway refuses", || {
        alice.curl(URL).contains("secret_injection_unfulfilled")
    });

    alice.ok("cvm start gateway");
    alice.ok("secret reseal --wait");
    eventually("it has been passed on", || missing() == ["[]", "[]"]);
    alice.ok("cvm terminate gateway --yes");
    eventually("the new gateway injects it", || alice.curl(URL).contains(" 200 "));
    assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
    assert!(bob.files_with(TOKEN).is_empty());
    assert_eq!(column(&alice.json("traffic-logs"), "gateway")[0], "gateway");

    alice.ok("image trust third");
    bob.ok("image trust unseen");
    let pending = bob.ok("cvm launch spare --role gateway --image unseen --provider manual");
    let terminal = Terminal::open(&alice, 200, 20);
    terminal
        .enter("umbra cvm launch newer --role gateway --image third")
        .shows("carry your secrets (token) over to the image third of newer.");
    terminal.enter("y").shows("applied");
    assert_eq!(alice.json("secret list")[1]["missing_on"], json!([]));
    alice.ok("secret reseal").has("applied already");
    let spare = Home::new();
    let _node = spare.node(pending, "");
    eventually("it has enrolled", || {
        alice.run("status").stderr.contains("over to spare (image unseen)")
    });
}

#[test]
fn a_lone_gateway_that_has_lost_its_key_gets_a_secret_back_when_its_setter_next_syncs() {
    let origin = Origin::start();
    let alice = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    alice.set_token(&origin, TOKEN);
    let bob = alice.invite("bob");
    bob.feed("secret set bobs --host other.example.test --wait", "bob's own value").ok();
    let files = |part: &str| {
        let mut files = files_in(&alice.path());
        files.retain(|it| it.is_file() && it.to_string_lossy().contains(part));
        files
    };
    eventually("both are on its disk", || files("/escrow/").len() == 2);
    let missing = || column(&alice.json("secret list"), "missing_on");

    // On hardware, this key is in memory alone.
    alice.ok("cvm stop gateway");
    std::fs::remove_file(&files("/opening-")[0]).unwrap();
    alice.ok("cvm start gateway");
    eventually("hers alone is back", || missing() == [r#"["gateway"]"#, "[]"]);
    eventually("it is injected", || alice.curl(URL).contains(" 200 "));
    assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
    bob.ok("sync");
    assert_eq!(missing(), ["[]", "[]"]);
    assert!(alice.files_with(TOKEN).is_empty() && alice.files_with("bob's own value").is_empty());

    bob.ok("secret remove bobs");
    eventually("its file is gone", || files("/escrow/").len() == 1);

    // An admin who replaces the gateway with her own gets no secret without its setter's consent.
    let eve = alice.invite("eve --role admin");
    eve.ok("cvm launch own --role gateway");
    bob.ok("sync");
    eve.ok("cvm terminate gateway --yes");
    eventually("bob has heard", || {
        bob.run("sync");
        !column(&bob.json("cvm list"), "name").contains(&"gateway".to_owned())
    });
    let set = || bob.feed("secret set bobs --host other.example.test", "bob's own value");
    set().fails(2, "`umbra secret reseal` names");
    bob.ok("secret reseal").has("own on a device of the member eve");
    set().ok();
}

#[test]
fn a_sandbox_past_its_log_budget_is_slowed_and_another_is_not() {
    let home = Home::up();
    home.ok("cvm launch quiet");
    home.ok("team set log-budget 20 --wait");
    // At 20 an hour, a request that is slowed waits three minutes, which outlasts either timeout.
    let curl = |cvm: &str, urls: &str, timeout: u32| {
        home.run(&format!("ssh --cvm {cvm} -- curl -sm {timeout} -o /dev/null '{URL}{urls}'")).code
    };
    assert_eq!(curl("dev", "[1-20]", 30), Some(0));
    assert_eq!(curl("dev", "over", 5), Some(28));
    assert_eq!(curl("quiet", "", 30), Some(0));
    assert_eq!(column(&home.json("audit events --action log.slow"), "target"), ["dev"]);
    home.ok("team set log-budget 5000000 --wait");
    assert_eq!(curl("dev", "again", 30), Some(0));
}
