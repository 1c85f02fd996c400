//! The real clients and servers that `scripts/test` installs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The folder in which one set of npm packages is installed.
pub(crate) fn npm_folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    assert!(folder.exists(), "scripts/test installs {}", folder.display());
    folder
}

/// A command that runs the module `script` with the packages in that folder.
pub(crate) fn node(folder: &str, script: &str) -> Command {
    let mut node = Command::new("node");
    node.args(["--input-type=module", "--eval", script]).current_dir(npm_folder(folder));
    node.stdin(Stdio::piped()).stdout(Stdio::piped());
    node
}

/// A program from conda-forge, or `None` on a machine without conda.
pub(crate) fn from_conda_forge(program: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("forge/bin").join(program);
    let found = path.exists().then_some(path);
    if found.is_none() {
        // The test harness hides what `eprintln!` prints.
        let note =
            format!("skipped: the current {program}, which needs micromamba, mamba or conda\n");
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    found
}
