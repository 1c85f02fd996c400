//! Tests the commands in the guides. A shell block that follows `<!-- NAME -->` runs on that person's
//! device. The other blocks need an account, a cloud or a person at a terminal, so the tests only
//! check that their commands and flags exist.

use std::collections::HashMap;
use std::path::Path;

use crate::harness::network::Machine;
use crate::harness::*;

/// Replaces the argument `ID` with the id that the reader has just seen in the command's `list`.
const PRELUDE: &str = r#"
umbra() {
    local id=
    [ "${3:-}" != ID ] || id=$("$UMBRA" --json "$1" list | cut -d '"' -f 4)
    "$UMBRA" "${@/#ID/$id}"
}
"#;

/// A shell block of a guide.
struct Block {
    /// The person whose device runs the block, if the tests run it.
    person: Option<String>,
    script: String,
}

fn blocks(page: &str) -> Vec<Block> {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page);
    let page = std::fs::read_to_string(page).unwrap();
    let parts = Vec::from_iter(page.split("```sh\n"));
    let block = |pair: &[&str]| {
        let person = pair[0].strip_suffix(" -->\n").and_then(|it| it.rsplit(' ').next());
        let script = pair[1].split("```").next().unwrap();
        Block { person: person.map(str::to_owned), script: script.to_owned() }
    };
    parts.windows(2).map(block).collect()
}

/// Runs a guide's blocks in their own network namespace, and returns all their output.
fn follow(page: &str) -> String {
    let workdir = Home::new().in_checkout();
    let machine = Machine::new();
    workdir.write("key.txt", "sk-ant-api03-made-up");
    workdir.write("token.txt", "made-up-token");
    workdir.write("default.json", r#"{"allowed_destinations": [{"host": "api.github.com"}]}"#);
    let mut homes = HashMap::new();
    let server = machine.home();
    let mut host = None;
    let mut printed = String::new();
    for Block { person, script } in blocks(page) {
        let Some(who) = person else { continue };
        let script =
            PRELUDE.to_owned() + &script.replace("/dns/build.example.com", "/ip4/127.0.0.1");
        let mut bash = homes.entry(who.clone()).or_insert_with(|| machine.home()).program("bash");
        bash.args(["-euc", &script]).current_dir(workdir.file(""));
        bash.env("UMBRA", env!("CARGO_BIN_EXE_umbra")).env("SUDO_USER", who);
        printed += &machine.inside(|| Running::start(&mut bash)).finish(b"").ok();
        if let (None, Ok(ticket)) = (&host, std::fs::read(workdir.file("host-ticket"))) {
            server.write("ticket", ticket);
            host = Some(server.daemon("host run --ticket-file ticket"));
        }
    }
    printed
}

#[test]
fn the_developers_guide_works() {
    follow("docs/developers.md")
        .has("+two")
        .has("Uncommitted work")
        .has("Dropped task other")
        .has("has the files of snapshot installed")
        .has("uid=0(root)")
        .has("umbra cvm allow dev docs.example.com")
        .has("allowed by rule docs.example.com")
        .has("Would newly break")
        .has("queued: ");
}

#[test]
fn the_operators_guide_works() {
    follow("docs/operators.md")
        .has("proposed: ")
        .has("Enforced by")
        .has("GNU/Linux")
        .has("remove member bob");
}

#[test]
fn the_migration_guide_works() {
    follow("docs/migrating.md").has("allowed by rule");
}

#[test]
fn every_other_command_in_the_guides_exists_with_its_flags() {
    let home = Home::new();
    let mut count = 0;
    let pages = ["README.md", "docs/developers.md", "docs/operators.md"];
    for block in pages.into_iter().flat_map(blocks).filter(|block| block.person.is_none()) {
        for command in block.script.lines().flat_map(|line| line.split("umbra ").skip(1)) {
            let command = command.split(" -- ").next().unwrap();
            let command = command.split(['#', '<', '>', ')', '\\']).next().unwrap();
            // Variables and the values of flags are placeholders, so they are left out.
            let path = command.split_whitespace().take_while(|word| !word.starts_with(['-', '"']));
            let help = home.ok(&format!("{} --help", Vec::from_iter(path).join(" ")));
            for flag in command.split(' ').filter(|word| word.starts_with("--")) {
                help.has(flag);
            }
            count += 1;
        }
    }
    assert!(count > 30, "{count}");
}
