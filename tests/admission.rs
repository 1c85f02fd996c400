//! Which nodes the mesh and the command line accept.

use crate::harness::*;

#[test]
fn a_node_with_an_untrusted_image_is_refused_and_its_honest_twin_is_admitted() {
    let admin = Home::founded();
    admin.ok("profile create confidential-name");
    let ticket = admin.ok("cvm launch edge --role gateway --provider manual");
    let holds_profile = |home: &Home| !home.files_with("confidential-name").is_empty();

    let rogue_home = Home::new();
    let home = Home::new();
    let second = Home::new();
    let rogue = rogue_home.node(&ticket, "--emulate-image tampered");
    rogue_home.logged("not running the trusted image");
    let address = rogue_home.logged("listening on ");
    admin.run(&format!("sync --peer {address}")).fails(2, "not running the trusted image");
    assert_eq!(admin.cvm("edge")["state"], "pending");
    assert!(!holds_profile(&rogue_home));
    drop(rogue);

    let _node = home.node(&ticket, "");
    eventually("the node is admitted", || admin.cvm("edge")["state"] == "running");
    assert!(holds_profile(&home));

    let _second = second.node(&ticket, "");
    second.logged("boot ticket has been used");
}

#[test]
fn distrusting_an_image_cuts_its_nodes_off_until_it_is_trusted_again() {
    let home = Home::founded();
    home.run("cvm launch --image next").fails(2, "does not trust the image");
    home.ok("image trust next");
    home.ok("cvm launch --image next");
    home.curl("https://api.example.test/").has(" 403 ");
    home.ok("image distrust next");
    home.run("ssh -- true").fails(255, "does not trust its image");
    home.ok("image trust next");
    eventually("it has a gateway again", || {
        home.curl("https://api.example.test/").contains(" 403 ")
    });
}

#[test]
fn a_tdx_team_starts_no_emulated_node() {
    let home = Home::new();
    home.ok("init bank");
    assert_eq!(home.json("status")["attestation"], "tdx");
    home.run("cvm launch --role gateway").fails(1, "never accepts");
    home.run("image trust umbra").fails(1, "measurements");
}

#[test]
fn a_terminated_node_ends_by_itself() {
    let admin = Home::founded();
    let home = Home::new();
    let mut node = home.node(admin.ok("cvm launch edge --role gateway --provider manual"), "");
    eventually("the node is admitted", || admin.cvm("edge")["state"] == "running");
    admin.ok("cvm terminate edge --yes");
    eventually("the node has ended", || node.has_ended());
}
