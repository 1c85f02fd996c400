//! Changes that take more than one signature.

use crate::harness::*;

fn allows(home: &Home, host: &str) -> bool {
    home.ok("sync");
    home.run(&format!("profile check --profile work GET https://{host}/")).code == Some(0)
}

fn only_proposal(home: &Home) -> String {
    let ids = column(&home.json("proposal list"), "id");
    assert_eq!(ids.len(), 1);
    ids[0][..12].to_owned()
}

#[test]
fn a_developers_edit_is_a_proposal_with_a_readable_diff() {
    let alice = Home::founded();
    alice.ok("profile create work");
    alice.ok("profile allow work a.test --id a --method GET");
    let bob = alice.invite("bob");
    assert_eq!(bob.json("profile allow work a.test --id a")["state"], "proposed");
    let id = only_proposal(&alice);
    alice
        .ok(&format!("proposal show {id}"))
        .has("bob")
        .has("- allow GET https://a.test [a]\n+ allow https://a.test [a]");
    bob.run(&format!("proposal approve {id}")).fails(2, "only an admin");
    assert_eq!(alice.json(&format!("proposal approve {id}"))["state"], "applied");
    alice.ok("profile check --profile work PUT https://a.test/");

    bob.run("profile allow work b.test --wait --timeout 0.2").fails(3, "still proposed");
    alice.ok(&format!("proposal reject {}", only_proposal(&alice)));
    assert!(column(&bob.json("proposal list"), "id").is_empty() && !allows(&bob, "b.test"));
}

#[test]
fn under_a_threshold_of_two_one_admin_can_narrow_and_cannot_widen() {
    let alice = Home::founded();
    alice.ok("profile create work");
    let bob = alice.invite("bob --role admin");
    let laptop = alice.invite("--device");
    alice.ok("team threshold 2");

    // The laptop has not received the new threshold, so its edit dates from when one signature was
    // enough.
    laptop.ok("--offline profile allow work backdated.test");
    assert!(!allows(&laptop, "backdated.test"));
    bob.ok(&format!("proposal reject {}", only_proposal(&bob)));

    assert_eq!(alice.json("profile allow work a.test --id a")["state"], "proposed");
    let id = only_proposal(&laptop);
    assert_eq!(laptop.json(&format!("proposal approve {id}"))["state"], "proposed");
    assert!(!allows(&bob, "a.test"));
    bob.ok(&format!("proposal approve {id}"));
    assert!(allows(&alice, "a.test"));

    assert_eq!(alice.json("profile deny work b.test --id b")["state"], "applied");
    assert_eq!(alice.json("profile remove-rule work a")["state"], "applied");
    for widening in
        ["profile remove-rule work b", "team threshold 1", "image trust other", "member add-bot ci"]
    {
        assert_eq!(alice.json(widening)["state"], "proposed", "{widening}");
    }

    // A stolen laptop's backdated records are void once the other admin has received its removal.
    let device = alice.json("device list")[2]["id"].clone();
    alice.ok(&format!("device remove {} --yes", device.as_str().unwrap()));
    bob.ok("sync");
    laptop.feed("--offline secret set planted --host a.test", "the thief's").ok();
    laptop.sync_by_file_to(&alice);
    assert!(column(&alice.json("secret list"), "name").is_empty());
}

#[test]
fn whoever_issues_an_admins_ticket_gets_no_second_vote_by_using_it() {
    let alice = Home::founded();
    let bob = alice.invite("bob --role admin");
    alice.ok("team threshold 2");
    let ticket = alice.ok("invite carol --role admin");
    let carol = Home::new();
    carol.feed("join -", &ticket).fails(2, "lacks the admins' signatures");
    bob.ok(&format!("proposal approve {}", only_proposal(&bob)));
    assert_eq!(carol.json(&format!("join {ticket}"))["role"], "developer");

    let id = only_proposal(&alice);
    for (admin, role) in [(&alice, "developer"), (&bob, "admin")] {
        admin.ok(&format!("proposal approve {id}"));
        assert_eq!(carol.json("status")["role"], role);
    }
}
