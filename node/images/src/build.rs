//! Running a build, and telling from what it prints how far it has come.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use umbra_store::{AtPath, files};

use crate::ImageError;

/// How many of a build's last lines an error repeats.
const TAIL: usize = 12;

/// How far a build has come.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Progress {
    /// What it is doing.
    pub stage: String,
    /// How many times a package has been fetched, unpacked or set up.
    pub done: u64,
    /// How many times that will be, once it is known.
    pub total: u64,
}

/// Waits for any other build that holds the lock at `path`.
pub(crate) fn alone(path: &Path, report: &mut dyn FnMut(&Progress)) -> Result<File, ImageError> {
    let lock = files::open(path)?;
    if lock.try_lock().is_err() {
        report(&Progress { stage: "waiting for another build".into(), ..Progress::default() });
        lock.lock().at(path)?;
    }
    Ok(lock)
}

/// Has `unshare` run a build in namespaces of its own, so that one that is killed leaves no mount and
/// no process.
pub(crate) fn apart(unshare: &mut Command) -> &mut Command {
    (unshare.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]))
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        .envs(npm_registry())
        .current_dir("/")
}

/// The registry that this machine's npm uses, so that a company's mirror serves the agents too.
fn npm_registry() -> Option<(&'static str, String)> {
    let output = Command::new("npm").args(["config", "get", "registry"]).output().ok()?;
    let registry = String::from_utf8(output.stdout).ok()?.trim().to_owned();
    registry.starts_with("http").then_some(("npm_config_registry", registry))
}

/// Runs `command`. The inner error is the end of what it said.
pub(crate) fn follow(
    mut command: Command,
    report: &mut dyn FnMut(&Progress),
) -> io::Result<Result<(), String>> {
    let (output, input) = io::pipe()?;
    command.env("LC_ALL", "C");
    let mut child =
        command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input).spawn()?;
    drop(command);
    let mut progress = Progress::default();
    let mut tail = VecDeque::new();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).replace(char::is_control, " ");
        progress.read(&line);
        report(&progress);
        tail.push_back(line);
        tail.drain(..tail.len().saturating_sub(TAIL));
    }
    Ok(child.wait()?.success().then_some(()).ok_or_else(|| Vec::from(tail).join("\n")))
}

impl Progress {
    fn read(&mut self, line: &str) {
        let to_install = line
            .split(", ")
            .find_map(|part| part.strip_suffix(" newly installed")?.parse::<u64>().ok());
        if let Some(stage) = line.strip_prefix("I: ").and_then(|stage| stage.strip_suffix("...")) {
            self.stage = stage.to_owned();
        } else if let Some(packages) = to_install {
            self.total += 3 * packages;
        } else if self.total > 0
            && ["Get:", "Unpacking ", "Setting up "].iter().any(|step| line.starts_with(step))
        {
            self.done = self.total.min(self.done + 1);
        }
    }
}
