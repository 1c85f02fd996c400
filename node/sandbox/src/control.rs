//! The control folder: files that the node writes, and the sandbox reads under `/run/umbra`.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use umbra_store::{AtPath, files};

use crate::SandboxError;

/// These variables make tools that bundle their own root certificates use the system's instead.
pub(crate) const TRUST_VARIABLES: &str = include_str!("../inside/trust-variables");
const FIXED: [(&str, &str); 16] = [
    ("agent.sh", include_str!("../inside/agent.sh")),
    ("boot.sh", include_str!("../inside/boot.sh")),
    ("devcontainer.sh", include_str!("../inside/devcontainer.sh")),
    ("docker.sh", include_str!("../inside/docker.sh")),
    ("docker/runc", include_str!("../inside/runc.sh")),
    ("editor.sh", include_str!("../inside/editor.sh")),
    ("enter.sh", include_str!("../inside/enter.sh")),
    ("literals.sh", include_str!("../inside/literals.sh")),
    ("maven.xml", include_str!("../inside/maven.xml")),
    ("sessions.sh", include_str!("../inside/sessions.sh")),
    ("settings.sh", include_str!("../inside/settings.sh")),
    ("sudoers", include_str!("../inside/sudoers")),
    ("task.sh", include_str!("../inside/task.sh")),
    ("trust.sh", include_str!("../inside/trust.sh")),
    ("trust-variables", TRUST_VARIABLES),
    ("umbra.sh", include_str!("../inside/umbra.sh")),
];

pub(crate) fn folder(sandbox: &Path) -> PathBuf {
    sandbox.join("control")
}

/// Writes the files that are the same for every sandbox.
pub(crate) fn write_fixed(sandbox: &Path) -> Result<(), SandboxError> {
    FIXED.into_iter().try_for_each(|(name, text)| write(sandbox, name, text))
}

/// Replaces a file atomically, unless it already holds `text`. Scripts are made executable.
pub(crate) fn write(sandbox: &Path, name: &str, text: &str) -> Result<(), SandboxError> {
    let path = folder(sandbox).join(name);
    if let Some(folder) = path.parent()
        && files::read(&path)?.is_none_or(|old| old != text.as_bytes())
    {
        files::create_folder(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755)).at(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder).at(folder)?;
        draft.write_all(text.as_bytes()).at(&path)?;
        let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
        draft.as_file().set_permissions(Permissions::from_mode(mode)).at(&path)?;
        draft.persist(&path).at(&path)?;
    }
    Ok(())
}
