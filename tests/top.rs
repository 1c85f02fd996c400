//! `umbra top`, in a real terminal.

use crate::harness::origin::Origin;
use crate::harness::terminal::Terminal;
use crate::harness::*;

#[test]
fn top_shows_the_team_live_and_one_key_proposes_and_another_approves() {
    let origin = Origin::start();
    let alice = Home::founded();
    alice.write("way.toml", format!("required = true\n{}", origin.listed_as(HOST)));
    alice.ok("profile create way --policy-file way.toml");
    alice.run("top").fails(4, "needs a terminal");
    let admins = Terminal::open(&alice, 120, 36);
    let bob = alice.invite("bob");
    admins.enter("umbra top").shows("emulated: no hardware proof").shows("in step");
    bob.ok("cvm launch");
    admins.shows("Mesh: 2 nodes").shows("bob/dev");

    let own = Terminal::open(&bob, 80, 24);
    let shell = Terminal::open(&bob, 80, 24);
    shell.enter("umbra ssh --name job").shows("dev@dev");
    bob.curl(&format!("https://{HOST}/docs"));
    own.enter("umbra top")
        .shows("dev:job")
        .shows("Key p allows dev, for 24 h: GET https://api.example.test /docs");
    admins.shows("blocked  403");
    assert!(!admins.screen().contains("dev:job"));
    // The sandbox's access request goes to the top of the list, and the selection stays where it was.
    bob.sh(r"umbra request GET https://evil.test/ $'\e[2J\e]0;owned\a'").ok();
    own.shows("evil.test")
        .press("p")
        .shows("proposed: allow dev to reach GET https://api.example.test /docs");
    own.press("p")
        .shows("choose something")
        .press("Down")
        .shows("0 of 1 signatures")
        .press("a")
        .shows("only an admin");
    own.press("Down").shows(r"The sandbox says: \u{1b}[2J");

    admins
        .shows("proposal bob")
        .press("Up")
        .shows("0 of 1 signatures")
        .press("a")
        .shows("signed: ");
    eventually("it passes", || bob.curl(&format!("https://{HOST}/docs")).contains(" 200 "));
    bob.curl("https://evil.test/").refused("destination_not_allowed");
    admins.shows("allowed  200");
    bob.kill("dev");
    admins.shows("unreachable").press("q").shows("laptop>");
    assert_eq!(admins.modes(), "001");
}

#[test]
fn top_approves_nothing_that_it_cannot_show_whole() {
    let alice = Home::founded();
    let bob = alice.invite("bob");
    let rules = (0..30).map(|n| format!("[[allowed_destinations]]\nhost = 'h{n}.test'\n"));
    bob.write("many.toml", rules.collect::<String>());
    bob.ok("profile create many --policy-file many.toml");
    let small = Terminal::open(&alice, 100, 30);
    let large = Terminal::open(&alice, 100, 100);
    small.enter("umbra top").shows("0 of 1 signatures").press("a").shows("does not fit");
    assert_eq!(alice.json("status")["proposals"], 1);
    large.enter("umbra top").shows("h9.test").press("a").shows("signed: ");
    eventually("bob has it", || bob.json("status")["proposals"] == 0);
}
