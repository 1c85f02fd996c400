//! Copies with real git, tar and bash. The sandbox is a folder on this machine.

mod checkouts;
mod history;
mod hostile;
mod property;
mod receive;
mod send;
mod task;
mod undo;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use bstr::BString;
use tempfile::TempDir;
use umbra_rules::Policy;
use walkdir::WalkDir;

use crate::paths::from_path;
use crate::{
    Baseline, Direction, Include, Received, ReplayOutcome, Result, Sandbox, Sent, Store, Transfer,
};

const GIT_CONFIG: &str = "[user]\nname = a\nemail = a@example.test\n[init]\ndefaultBranch = main
[protocol \"file\"]\nallow = always\n[uploadpack]\nallowFilter = true\n[advice]\ndetachedHead = false
[filter \"lfs\"]\nprocess = git-lfs filter-process\nrequired = true\n";

/// A checkout at `shop` with two commits.
const SHOP: &str =
    "git init -q shop; cd shop; mkdir src; echo one >src/a; echo one >src/b; echo one >README
    printf '.env\\nnode_modules/\\n.venv/\\n*.log\\n' >.gitignore; git add .; git commit -qm first
    echo two >README; git commit -qam second";

/// A key that the built-in patterns match. It is assembled so that this file does not look like a leak.
fn key() -> String {
    format!("ghp_{}", "Zq7Xw3Lk9".repeat(4))
}

/// A laptop, a sandbox and a store, side by side.
struct World {
    folder: TempDir,
    store: Store,
    include: Include,
}

impl World {
    /// `script` sets the laptop up.
    fn new(script: &str) -> Self {
        let folder = TempDir::with_prefix("umbra 'test', ").unwrap();
        for side in ["laptop", "sandbox", "bin"] {
            fs::create_dir(folder.path().join(side)).unwrap();
        }
        fs::write(folder.path().join("gitconfig"), GIT_CONFIG).unwrap();
        let store =
            Store::at(folder.path().join("store"), &[&folder.path().join("laptop/shop/ci/home")]);
        let world = Self { folder, store, include: Include::default() };
        world.laptop(script);
        world
    }

    /// A world whose laptop has [`SHOP`], in which `script` has run.
    fn shop(script: &str) -> Self {
        Self::new(&format!("{SHOP}\n{script}"))
    }

    fn including(self, patterns: &[&str]) -> Self {
        let patterns = Vec::from_iter(patterns.iter().map(ToString::to_string));
        Self { include: Include::new(&patterns).unwrap(), ..self }
    }

    fn path(&self, below: &str) -> PathBuf {
        self.folder.path().join(below)
    }

    fn program(&self, program: &OsStr, side: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path(side)).env("HOME", self.path(side)).env("KEY", key());
        command.env("GIT_CONFIG_GLOBAL", self.path("gitconfig"));
        command
    }

    #[track_caller]
    fn shell(&self, side: &str, script: &str) -> String {
        stdout_of(self.program("bash".as_ref(), side).args(["-euo", "pipefail", "-c", script]))
    }

    #[track_caller]
    fn laptop(&self, script: &str) -> String {
        self.shell("laptop", script)
    }

    /// Runs a script in the laptop's checkout.
    #[track_caller]
    fn user(&self, script: &str) -> String {
        self.shell("laptop/shop", script)
    }

    /// Runs a script in the sandbox's copy.
    #[track_caller]
    fn agent(&self, script: &str) -> String {
        self.shell("sandbox/work", script)
    }

    /// Asserts that a script prints the same in the sandbox's copy as in the laptop's checkout.
    #[track_caller]
    fn assert_same(&self, script: &str) {
        assert_eq!(self.agent(script), self.user(script), "{script}");
    }

    /// Replaces one of the sandbox's programs with a script.
    fn replace_program(&self, name: &str, script: &str) {
        // Another process writes the file. If this one had it open during a fork, running it could fail.
        let write = r#"printf %s "$1" >"$0" && chmod 755 "$0""#;
        stdout_of(self.program("bash".as_ref(), "bin").args(["-c", write, name, script]));
    }

    fn transfer(&self) -> Transfer<'_> {
        let Self { store, include, .. } = self;
        Transfer { sandbox: self, store, include, progress: &(), now: SystemTime::now() }
    }

    fn try_send(&self, from: &str, to: &str) -> Result<Option<Sent>> {
        let scanner = Policy::default().file_scanner();
        self.transfer().send(&self.path("laptop").join(from), to.as_ref(), &scanner)
    }

    /// Copies a folder to the sandbox's `work`, as `cp` does.
    #[track_caller]
    fn send(&self, from: &str) -> Sent {
        let sent = self.try_send(&format!("{from}/."), "work").unwrap().unwrap();
        self.store.save_baseline(&self.id(), &sent.baseline).unwrap();
        sent
    }

    fn try_receive(&self, from: &str, to: &str) -> Result<Received> {
        self.transfer().receive(from.as_ref(), &self.path("laptop").join(to))
    }

    #[track_caller]
    fn receive(&self, from: &str, to: &str) -> Received {
        self.try_receive(from, to).unwrap()
    }

    #[track_caller]
    fn copy_back(&self, baseline: Baseline) -> Received {
        self.transfer().copy_back(baseline).unwrap()
    }

    /// Does `run --copy shop --copy-back -- agent`, while the user runs `meanwhile` on the laptop.
    #[track_caller]
    fn run_while(&self, agent: &str, meanwhile: &str) -> Received {
        self.shell("sandbox", "rm -rf work");
        let sent = self.send("shop");
        self.agent(agent);
        self.user(meanwhile);
        self.copy_back(sent.baseline)
    }

    #[track_caller]
    fn run(&self, agent: &str) -> Received {
        self.run_while(agent, "")
    }

    #[track_caller]
    fn replay(&self, direction: Direction) -> ReplayOutcome {
        self.store.replay(&self.path("laptop/shop"), direction).unwrap().unwrap()
    }

    #[track_caller]
    fn undo(&self) -> ReplayOutcome {
        self.replay(Direction::Undo)
    }

    /// Everything that `undo` must restore: the files with their modes, and the refs, `HEAD` and index.
    fn state(&self) -> (Tree, String) {
        let git =
            "git for-each-ref; git symbolic-ref -q HEAD || git rev-parse HEAD; git ls-files -st
            git submodule foreach -q git rev-parse HEAD 2>/dev/null || true";
        (tree(&self.path("laptop")), self.user(git))
    }
}

impl Sandbox for World {
    fn id(&self) -> String {
        "id".into()
    }

    fn name(&self) -> String {
        "box".into()
    }

    fn command(&self, args: &[&OsStr]) -> Command {
        let mut command = self.program(args[0], "sandbox");
        // The system's git comes before any other, as in a sandbox.
        command.env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()));
        command.args(&args[1..]);
        command
    }
}

/// Runs a command that must succeed.
#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}\n{output:#?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

type Tree = BTreeMap<BString, (u32, BString)>;

/// Each path's mode and content, outside `.git`.
fn tree(root: &Path) -> Tree {
    let entries =
        WalkDir::new(root).min_depth(1).into_iter().filter_entry(|it| it.file_name() != ".git");
    let describe = |entry: walkdir::DirEntry| {
        let path = entry.path();
        let content =
            fs::read_link(path).map(from_path).or_else(|_| fs::read(path).map(Into::into));
        let mode = entry.metadata().unwrap().permissions().mode();
        (from_path(path.strip_prefix(root).unwrap()), (mode, content.unwrap_or_default()))
    };
    entries.map(Result::unwrap).map(describe).collect()
}

fn names(paths: &[BString]) -> String {
    Vec::from_iter(paths.iter().map(ToString::to_string)).join(" ")
}
