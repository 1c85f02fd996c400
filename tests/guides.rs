//! The guides' commands. A block after `<!-- NAME -->` runs on that person's device. Any other needs
//! an account, a cloud or a person, so only its commands and flags are checked.

use std::collections::HashMap;
use std::path::Path;

use crate::harness::network::Machine;
use crate::harness::*;

/// `ID` in a guide is the id that the reader has just seen in a list.
const PRELUDE: &str = r#"
umbra() {
    local id=
    [ "${3:-}" != ID ] || id=$("$UMBRA" --json "$1" list | cut -d '"' -f 4)
    "$UMBRA" "${@/#ID/$id}"
}
"#;

/// Each block of shell, and who runs it.
fn blocks(page: &str) -> Vec<(Option<String>, String)> {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page);
    let page = std::fs::read_to_string(page).unwrap();
    let parts = Vec::from_iter(page.split("```sh\n"));
    let block = |pair: &[&str]| {
        let who = pair[0].strip_suffix(" -->\n").and_then(|it| it.rsplit(' ').next());
        (who.map(str::to_owned), pair[1].split("```").next().unwrap().to_owned())
    };
    parts.windows(2).map(block).collect()
}

/// Runs a guide in a network of its own, and gives all that it has printed.
fn follow(page: &str) -> String {
    let desk = Home::new();
    let machine = Machine::new();
    desk.ok("image build sandbox");
    desk.write("key.txt", "sk-ant-api03-made-up");
    desk.write("token.txt", "made-up-token");
    desk.write("default.json", r#"{"allowed_destinations": [{"host": "api.github.com"}]}"#);
    let mut homes = HashMap::new();
    let server = machine.home();
    let mut host = None;
    let mut printed = String::new();
    for (who, block) in blocks(page).into_iter().filter_map(|(who, block)| Some((who?, block))) {
        let script =
            PRELUDE.to_owned() + &block.replace("/dns/build.example.com", "/ip4/127.0.0.1");
        let mut bash = homes.entry(who.clone()).or_insert_with(|| machine.home()).program("bash");
        bash.args(["-euc", &script]).current_dir(desk.file(""));
        bash.env("UMBRA", env!("CARGO_BIN_EXE_umbra")).env("SUDO_USER", who);
        printed += &machine.inside(|| Running::start(&mut bash)).finish(b"").ok();
        if let (None, Ok(ticket)) = (&host, std::fs::read(desk.file("host-ticket"))) {
            server.write("ticket", ticket);
            host = Some(server.daemon("host run --ticket-file ticket"));
        }
    }
    printed
}

#[test]
fn the_developers_guide_works() {
    follow("docs/developers.md")
        .has("uid=0(root)")
        .has("umbra profile allow work docs.example.com")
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
fn the_guide_to_moving_works() {
    follow("docs/migrating.md").has("allowed by rule");
}

#[test]
fn every_other_command_in_the_guides_exists_with_its_flags() {
    let home = Home::new();
    let mut count = 0;
    let pages = ["README.md", "docs/developers.md", "docs/operators.md"];
    for (_, block) in pages.into_iter().flat_map(blocks).filter(|(who, _)| who.is_none()) {
        for command in block.lines().flat_map(|line| line.split("umbra ").skip(1)) {
            let command = command
                .split(" -- ")
                .next()
                .unwrap()
                .split(['#', '<', '>', ')', '\\'])
                .next()
                .unwrap();
            // Variables and flags' values only stand for something, so they are left out.
            let words = command.split_whitespace().take_while(|word| !word.starts_with(['-', '"']));
            let help = home.ok(&format!("{} --help", Vec::from_iter(words).join(" ")));
            command
                .split(' ')
                .filter(|word| word.starts_with("--"))
                .for_each(|flag| _ = help.has(flag));
            count += 1;
        }
    }
    assert!(count > 30, "{count}");
}
