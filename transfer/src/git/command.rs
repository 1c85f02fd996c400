//! Running the local git safely in a folder whose files a sandbox may have written.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use bstr::{BStr, ByteSlice};

use crate::error::IoContext;
use crate::process::{IDLE_TIMEOUT, Process};
use crate::{Error, Result};

/// Bounds a command's output, since a few malicious tree objects can expand to billions of paths.
const MAX_OUTPUT: u64 = 1 << 30;

/// Disables hooks and the file monitor, which could run the folder's files, bounds git's memory, and keeps
/// paths unquoted.
const CONFIG: [&str; 6] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.bigFileThreshold=8m",
    "core.packedGitWindowSize=16m",
    "core.packedGitLimit=128m",
    "core.quotePath=false",
];

/// Variables to clear. A parent git process sets them if, for example, Umbra runs from a hook.
const INHERITED: [&str; 12] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_NAMESPACE",
    "GIT_CONFIG",
    "GIT_LITERAL_PATHSPECS",
    "GIT_GLOB_PATHSPECS",
    "GIT_NOGLOB_PATHSPECS",
    "GIT_ICASE_PATHSPECS",
];

/// Runs git in one repository, with no network and without any program that the configuration names.
#[derive(Debug, Clone, Default)]
pub(crate) struct Git {
    folder: PathBuf,
    options: Vec<OsString>,
    variables: Vec<(&'static str, OsString)>,
    is_uninterruptible: bool,
}

impl Git {
    pub(crate) fn at(folder: &Path) -> Self {
        Self::default().current_dir(folder)
    }

    /// Creates an empty repository at `git_dir`, with no template and in a format that every git reads.
    pub(crate) fn create(git_dir: &Path, config: &[u8]) -> Result<Self> {
        for folder in ["objects/info", "objects/pack", "refs/heads", "refs/tags", "info"] {
            fs::create_dir_all(git_dir.join(folder)).writing(git_dir)?;
        }
        fs::write(git_dir.join("HEAD"), "ref: refs/heads/main\n").writing(git_dir)?;
        fs::write(git_dir.join("config"), config).writing(git_dir)?;
        Ok(Self::at(git_dir).env("GIT_DIR", git_dir).config("core.fsync=none"))
    }

    pub(crate) fn current_dir(self, folder: &Path) -> Self {
        Self { folder: folder.to_owned(), ..self }
    }

    /// Gives git its own process group, so that Ctrl-C cannot kill it while it holds a lock file.
    pub(crate) fn uninterruptible(self) -> Self {
        Self { is_uninterruptible: true, ..self }
    }

    pub(crate) fn env(mut self, variable: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((variable, value.as_ref().to_owned()));
        self
    }

    pub(crate) fn config(mut self, setting: impl AsRef<OsStr>) -> Self {
        self.options.extend(["-c".into(), setting.as_ref().to_owned()]);
        self
    }

    /// Sets `key` to the empty string. Unlike `-c`, this works for a key that contains `=`.
    pub(crate) fn clear_config(mut self, key: &OsStr) -> Self {
        let option = ["--config-env=".as_ref(), key, "=UMBRA_BLANK".as_ref()];
        self.options.push(OsString::from_iter(option));
        self
    }

    pub(crate) fn run(&self, args: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        self.run_with_input(args, b"")
    }

    pub(crate) fn run_with_input(
        &self,
        args: &[impl AsRef<OsStr>],
        input: &[u8],
    ) -> Result<Vec<u8>> {
        self.query(args, input)?.ok_or_else(|| self.failure("git found no result".into()))
    }

    /// Runs a command for which exit code 1 means "no" or "not found", and returns `None` in that case.
    pub(crate) fn query(
        &self,
        args: &[impl AsRef<OsStr>],
        input: &[u8],
    ) -> Result<Option<Vec<u8>>> {
        let process = Process::spawn(self.command().args(args), IDLE_TIMEOUT);
        let Process { mut stdin, stdout, watchdog } = process.map_err(Error::NoGit)?;
        std::thread::scope(|scope| {
            // A failed write is ignored: if git stops reading, its exit code says why.
            scope.spawn(move || stdin.write_all(input).is_ok());
            let mut output = Vec::new();
            let read = stdout.take(MAX_OUTPUT).read_to_end(&mut output);
            let (status, stderr) =
                watchdog.wait().map_err(|error| self.failure(error.to_string()))?;
            if read.map_err(Error::NoGit)? as u64 == MAX_OUTPUT {
                return Err(self.failure("its output exceeded 1 GiB".into()));
            }
            match status.code() {
                Some(0) => Ok(Some(output)),
                Some(1) if !stderr.contains("error: ") && !stderr.contains("fatal: ") => Ok(None),
                _ => Err(self.failure(stderr)),
            }
        })
    }

    pub(crate) fn is_ancestor(&self, old: &str, new: &str) -> Result<bool> {
        Ok(self.query(&["merge-base", "--is-ancestor", old, new], b"")?.is_some())
    }

    /// Filters `oids` to the objects that the repository has.
    pub(crate) fn existing(&self, oids: &BTreeSet<String>) -> Result<Vec<String>> {
        let found =
            self.run_with_input(&["cat-file", "--batch-check=%(objectname)"], &lines(oids))?;
        let found = found.lines().filter(|line| !line.ends_with(b" missing"));
        Ok(found.map(|oid| oid.to_str_lossy().into_owned()).collect())
    }

    fn command(&self) -> Command {
        let mut git = Command::new("git");
        for variable in INHERITED {
            git.env_remove(variable);
        }
        git.envs([("GIT_NO_LAZY_FETCH", "1"), ("GIT_ALLOW_PROTOCOL", ""), ("UMBRA_BLANK", "")]);
        git.envs([("GIT_NO_REPLACE_OBJECTS", "1"), ("GIT_FLUSH", "0"), ("LC_ALL", "C")]);
        git.envs(self.variables.iter().cloned());
        git.arg("-C").arg(&self.folder);
        git.args(CONFIG.iter().flat_map(|setting| ["-c", setting])).args(&self.options);
        if self.is_uninterruptible {
            git.process_group(0);
        }
        git
    }

    pub(crate) fn failure(&self, message: String) -> Error {
        Error::Git { folder: self.folder.clone(), message }
    }
}

/// Splits the output of a command that was run with `-z`.
pub(crate) fn fields(output: &[u8]) -> impl Iterator<Item = &BStr> {
    output.split_str("\0").filter(|field| !field.is_empty()).map(BStr::new)
}

/// Ends each item with a newline.
pub(crate) fn lines(items: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut text = Vec::new();
    for item in items {
        text.extend(item.as_ref());
        text.push(b'\n');
    }
    text
}
