//! For any edits on both sides, no content that only the laptop had is lost, and `undo` restores the
//! checkout exactly. `UMBRA_SEEDS=0..1000` tries more seeds.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

/// Chosen to collide: some are folders of others, some are ignored, and one is a conflict's name.
const PATHS: [&str; 12] = [
    "README",
    "README.sandbox",
    "src",
    "src/a",
    "src/b",
    "src/a/deep",
    "notes",
    "notes/x",
    ".env",
    "node_modules/m",
    "src/c.log",
    "d/.gitignore",
];

/// A script of random edits. Each file gets the content `PREFIX-N`, so every text is unique.
fn edits(random: &mut StdRng, prefix: &str) -> String {
    let mut script = String::from("set +e; exec 2>/dev/null\n");
    for number in 0..random.random_range(0..10) {
        let path = PATHS.choose(random).unwrap();
        let other = PATHS.choose(random).unwrap();
        let write = format!(
            "[ -L {path} ] && rm {path}; mkdir -p $(dirname {path}); echo {prefix}-{number} >{path}"
        );
        script += &match random.random_range(0..22) {
            0..7 => write,
            7..9 => format!("rm -rf {path}; {write}"),
            9 => format!("rm -rf {path}"),
            10 => format!("mv -T {path} {other}"),
            11 => format!("[ -L {path} ] || chmod +x {path}"),
            12 => format!("rm -rf {path}; ln -s {other} {path}"),
            13 => format!("rm -rf {path}; mkdir -p {path}"),
            14 => "git add -A".into(),
            15 | 16 => format!("git add -A; git commit -qm {prefix}-{number}"),
            17 => format!("git add -f {path}; git commit -qm {prefix}-{number}"),
            18 => format!(
                "git checkout -q {}",
                ["-b side", "--detach", "main"].choose(random).unwrap()
            ),
            19 => ["git stash -uq", "git clean -qfdx", "git reset -q --hard HEAD~"]
                .choose(random)
                .unwrap()
                .to_string(),
            20 => format!("echo {path} >>.gitignore"),
            _ => ": >.gitignore".into(),
        };
        script += "\n";
    }
    script + "true"
}

fn contents(tree: &Tree) -> BTreeSet<&BString> {
    tree.values().map(|(_, content)| content).collect()
}

fn check(seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let scripts = ["before", "agent", "meanwhile"].map(|prefix| edits(random, prefix));
    let context = format!("seed {seed}\n{}", scripts.join("\n--\n"));
    let world = World::shop(&scripts[0]);
    let sent = world.send("shop");
    let copied = tree(&world.path("sandbox/work"));
    world.agent(&scripts[1]);
    world.user(&scripts[2]);
    let before = world.state();
    let ignored = world.user("git ls-files -oi --exclude-standard");
    let commits = world.user("git rev-list --all");
    let is_copy_back = random.random_ratio(3, 4);
    let received = if is_copy_back {
        world.transfer().copy_back(sent.baseline)
    } else {
        world.try_receive("work/.", "shop")
    };
    let received = received.unwrap_or_else(|error| panic!("{error}\n{context}"));
    let context = format!("{context}\n{received:?}");
    let after = world.state();

    // Local content that was never sent is still in place, unless `cp` replaced it and reported that.
    let was_seen = |content: &BString| content.is_empty() || contents(&copied).contains(content);
    for (path, file) in before.0.iter().filter(|(_, (_, content))| !was_seen(content)) {
        let is_named = !is_copy_back && received.replaced.iter().any(|it| path[5..] == **it);
        assert!(after.0.get(path) == Some(file) || is_named, "{path} is lost\n{context}");
    }
    for path in ignored.lines().filter(|path| !copied.contains_key(path.as_bytes())) {
        let path = BString::from(format!("shop/{path}"));
        assert_eq!(after.0.get(&path), before.0.get(&path), "{path} is ignored\n{context}");
    }
    let now = world.user("git rev-list --all");
    assert!(commits.lines().all(|it| now.contains(it)), "a commit is lost\n{context}");

    // The agent's work is not lost either.
    assert!(!received.has_uncopied_work, "{context}");
    let theirs = world.agent(
        "git log --all --format='%H %s' | grep -e agent- -e ' WIP on' | cut -d ' ' -f 1 || true",
    );
    assert!(theirs.lines().all(|it| now.contains(it)), "a commit has not come\n{context}");
    if is_copy_back {
        let kept = received.kept_in.as_deref().map(tree).unwrap_or_default();
        let written = tree(&world.path("sandbox/work"));
        for content in contents(&written).into_iter().filter(|it| it.starts_with(b"agent-")) {
            let is_here = contents(&after.0).contains(content) || contents(&kept).contains(content);
            assert!(is_here, "{content} has not come\n{context}");
        }
    }

    if received.is_undoable {
        world.undo();
        assert_eq!(world.state(), before, "{context}");
        world.replay(Direction::Redo);
        assert_eq!(world.state(), after, "{context}");
    } else {
        assert_eq!(after, before, "{context}");
    }
}

#[test]
fn nothing_is_lost_and_undo_restores_the_checkout_exactly() {
    let seeds = std::env::var("UMBRA_SEEDS").unwrap_or("0..40".into());
    let (first, end) = seeds.split_once("..").unwrap();
    (first.parse().unwrap()..end.parse().unwrap()).for_each(check);
}
