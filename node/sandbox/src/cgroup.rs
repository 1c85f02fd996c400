//! Delegating a sandbox's cgroups to it, so that it can subdivide them among Docker containers.

use std::io::{self, ErrorKind};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use crate::ids::IdRange;

/// The paths that the sandbox's root gets to own, under cgroup v1 and v2; `""` is the cgroup's
/// folder. The limit files are left out, so the sandbox and its child cgroups stay bound by them.
const DELEGATED: [&str; 5] =
    ["", "cgroup.procs", "tasks", "cgroup.threads", "cgroup.subtree_control"];

/// The cgroups of one container: one for each hierarchy.
pub(crate) struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    /// Reads the cgroups' paths from runc's state file.
    pub(crate) fn of(state: &Path) -> Self {
        let state = std::fs::read(state).unwrap_or_default();
        let state: serde_json::Value = serde_json::from_slice(&state).unwrap_or_default();
        let paths = state["cgroup_paths"].as_object().into_iter().flat_map(|paths| paths.values());
        Self(paths.filter_map(|path| Some(path.as_str()?.into())).collect())
    }

    pub(crate) fn delegate(&self, ids: IdRange) -> io::Result<()> {
        for path in self.0.iter().flat_map(|group| DELEGATED.map(|file| group.join(file))) {
            match chown(path, Some(ids.first), Some(ids.first)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                changed => changed?,
            }
        }
        Ok(())
    }

    /// The sandbox can freeze its cgroups, and under cgroup v1 a frozen process cannot be killed.
    pub(crate) fn thaw(&self) {
        let freezers = self.0.iter().filter(|group| group.join("freezer.state").exists());
        let files = freezers.flat_map(walkdir::WalkDir::new).flatten();
        for state in files.filter(|file| file.file_name() == "freezer.state") {
            let _ = std::fs::write(state.path(), "THAWED");
        }
    }
}
