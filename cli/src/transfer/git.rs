//! Running git on this machine, in a folder whose files a sandbox may have written.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context as _, Result, ensure};

/// git in one folder. It runs no hook and no monitor, since those may run the folder's files.
pub(super) struct Git<'a>(pub(super) &'a Path);

impl Git<'_> {
    /// What a command prints, less the last line end.
    pub(super) fn run(&self, words: &[impl AsRef<OsStr>]) -> Result<OsString> {
        let quiet =
            ["core.hooksPath=/dev/null", "core.fsmonitor=false", "transfer.fsckObjects=true"];
        self.checked(self.output(&quiet, words)?)
    }

    /// Whether a command succeeds.
    pub(super) fn holds(&self, words: &[&str]) -> bool {
        self.run(words).is_ok()
    }

    /// The fields, ended by NUL, that a command about the configuration prints. It answers whoever
    /// owns the repository, and may find nothing.
    pub(super) fn ask(&self, words: &[impl AsRef<OsStr>]) -> Result<Vec<OsString>> {
        let output = self.output(&["safe.directory=*"], words)?;
        if output.status.code() == Some(1) && output.stderr.is_empty() {
            return Ok(Vec::new());
        }
        let said = self.checked(output)?;
        let fields = said.as_bytes().split(|byte| *byte == 0).filter(|field| !field.is_empty());
        Ok(fields.map(|field| OsStr::from_bytes(field).to_owned()).collect())
    }

    fn output(&self, settings: &[&str], words: &[impl AsRef<OsStr>]) -> Result<Output> {
        let mut git = Command::new("git");
        for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
            git.env_remove(variable);
        }
        git.arg("-C").arg(self.0).args(settings.iter().flat_map(|setting| ["-c", setting]));
        git.args(words).output().context("cannot run git")
    }

    fn checked(&self, output: Output) -> Result<OsString> {
        let why = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "git failed in {}: {}", self.0.display(), why.trim());
        Ok(OsStr::from_bytes(output.stdout.strip_suffix(b"\n").unwrap_or(&output.stdout))
            .to_owned())
    }
}
