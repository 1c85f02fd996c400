//! Running a build command, and parsing its output into progress reports.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use umbra_store::{AtPath, files};

use crate::ImageError;

/// How many of a failed build's last lines the error quotes.
const TAIL: usize = 12;

/// The progress of a build.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Progress {
    /// The current stage, such as "downloading packages".
    pub stage: String,
    /// The steps that are done. Each package has three: download, unpack and set up.
    pub done: u64,
    /// The total number of steps, or 0 until it is known.
    pub total: u64,
}

/// Takes the lock at `path`, and reports progress if it must wait for another build.
pub(crate) fn lock(path: &Path, report: &mut dyn FnMut(&Progress)) -> Result<File, ImageError> {
    let lock = files::open(path)?;
    if lock.try_lock().is_err() {
        report(&Progress { stage: "waiting for another build".into(), ..Progress::default() });
        lock.lock().at(path)?;
    }
    Ok(lock)
}

/// Makes `unshare` run a build in new mount and PID namespaces, so that a killed build leaves no
/// mount or process behind.
pub(crate) fn isolate(unshare: &mut Command) -> &mut Command {
    (unshare.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]))
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        .envs(mirrors())
        .current_dir("/")
}

/// The indexes that this machine's npm and pip are set to use, so that a build also uses a company's mirrors.
fn mirrors() -> impl Iterator<Item = (&'static str, String)> {
    let settings =
        [("npm_config_registry", "npm", "registry"), ("PIP_INDEX_URL", "pip3", "global.index-url")];
    settings.into_iter().filter_map(|(variable, program, key)| {
        let url = std::env::var(variable).ok().or_else(|| {
            let output = Command::new(program).args(["config", "get", key]).output().ok()?;
            String::from_utf8(output.stdout).ok()
        })?;
        url.starts_with("http").then(|| (variable, url.trim().to_owned()))
    })
}

/// Runs `command` and reports its progress. If it fails, the inner error is the end of its output.
pub(crate) fn run_with_progress(
    mut command: Command,
    report: &mut dyn FnMut(&Progress),
) -> io::Result<Result<(), String>> {
    let (output, input) = io::pipe()?;
    command.env("LC_ALL", "C");
    let mut child =
        command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input).spawn()?;
    // The command holds the pipe's write end, which would keep the loop below from ending.
    drop(command);
    let mut progress = Progress::default();
    let mut tail = VecDeque::new();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).replace(char::is_control, " ");
        progress.update(&line);
        report(&progress);
        tail.push_back(line);
        tail.drain(..tail.len().saturating_sub(TAIL));
    }
    Ok(child.wait()?.success().then_some(()).ok_or_else(|| Vec::from(tail).join("\n")))
}

impl Progress {
    fn update(&mut self, line: &str) {
        let to_install = line
            .split(", ")
            .find_map(|part| part.strip_suffix(" newly installed")?.parse::<u64>().ok());
        if let Some(stage) = line.strip_prefix("I: ").and_then(|stage| stage.strip_suffix("..."))
            && !stage.contains("received signal")
        {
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
