//! The read-only root file system that sandboxes share: the default image, or a team's own.
//!
//! An image's id is a digest of its recipe, so any edit in `sandbox/`, even of a comment, makes
//! every user rebuild the image.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use umbra_ledger::act::SandboxRecipe;
use umbra_sandbox::{as_owner_of_files, is_rootless, program};
use umbra_store::{AtPath, files};
use url::Url;

use crate::build::{Progress, isolate, lock, run_with_progress};
use crate::{AptSource, ImageError, Lock, apt};

/// The recipe of the default image, which a CVM's sandbox shares.
pub(crate) const RECIPE: [(&str, &str); 5] = [
    ("conda.py", include_str!("../sandbox/conda.py")),
    ("customize.sh", include_str!("../sandbox/customize.sh")),
    ("debian.asc", include_str!("../sandbox/debian.asc")),
    ("packages", include_str!("../sandbox/packages")),
    ("pin.sh", include_str!("../sandbox/pin.sh")),
];
const BOOTSTRAP: &str = include_str!("../sandbox/bootstrap.sh");
const EXTEND: &str = include_str!("../sandbox/extend.sh");
const UNPACK: &str = include_str!("../sandbox/unpack.sh");
/// The programs that the node runs in a sandbox, and Debian's packages for them.
const NEEDED: [(&str, &str); 14] = [
    ("bash", "bash"),
    ("catatonit", "catatonit"),
    ("dtach", "dtach"),
    ("ip", "iproute2"),
    ("jq", "jq"),
    ("nft", "nftables"),
    ("openssl", "openssl"),
    ("pkill", "procps"),
    ("script", "bsdutils"),
    ("setpriv", "util-linux"),
    ("sshd", "openssh-server"),
    ("sudo", "sudo"),
    ("update-ca-certificates", "ca-certificates"),
    ("useradd", "passwd"),
];

/// A sandbox image for this machine, which may not be built yet.
#[derive(Debug, Clone)]
pub struct SandboxImage {
    source: Source,
    id: String,
    folder: PathBuf,
}

#[derive(Debug, Clone)]
enum Source {
    /// With no sources, Debian's own archive is used.
    Debian(Vec<AptSource>),
    Extended(Box<SandboxImage>, Vec<String>),
    Oci(String),
}

impl SandboxImage {
    /// The image that `recipe` gives on this machine, located in `cache`.
    pub fn for_host(cache: &Path, recipe: &SandboxRecipe) -> Result<Self, ImageError> {
        let (source, inputs) = match recipe {
            SandboxRecipe::Oci(image) => (Source::Oci(image.clone()), format!("{image}\n{UNPACK}")),
            SandboxRecipe::Packages(packages) if packages.is_empty() => {
                let sources = apt::sandbox_sources(cache);
                let inputs = format!("{sources:?}\n{RECIPE:?}\n{BOOTSTRAP}\n{}", pins());
                (Source::Debian(sources), inputs)
            }
            SandboxRecipe::Packages(packages) => {
                check_packages(packages)?;
                let base = Self::for_host(cache, &SandboxRecipe::default())?;
                let inputs = format!("{}\n{packages:?}\n{EXTEND}", base.id);
                (Source::Extended(Box::new(base), packages.iter().cloned().collect()), inputs)
            }
        };
        // A rootless build's files have different owners, so it gets a different id.
        let digest =
            Sha256::digest(format!("{}\n{}\n{inputs}", std::env::consts::ARCH, is_rootless()));
        let id = format!("sandbox-{}", data_encoding::HEXLOWER.encode(&digest[..8]));
        Ok(Self { source, id, folder: cache.join("images") })
    }

    /// The root of the image `id`, if it is in the cache.
    pub fn find(cache: &Path, id: &str) -> Option<PathBuf> {
        Some(cache.join("images").join(id))
            .filter(|path| id.starts_with("sandbox-") && path.is_dir())
    }

    /// The image's id, which is a digest of all its inputs.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The image's root folder, which exists only once the build has finished.
    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.id)
    }

    /// Checks that the image is built, or that the programs that build it are installed.
    pub fn check(&self) -> Result<(), ImageError> {
        let tools: &[_] = match &self.source {
            _ if self.path().is_dir() => &[],
            Source::Debian(_) => &["mmdebstrap"],
            Source::Extended(base, _) => return base.check(),
            Source::Oci(_) => &["skopeo", "umoci"],
        };
        Ok(tools.iter().try_for_each(|tool| program(tool, tool).map(drop))?)
    }

    /// Builds the image unless it is cached. Concurrent builds of one image wait for the first.
    pub fn build(&self, report: &mut dyn FnMut(&Progress)) -> Result<PathBuf, ImageError> {
        self.check()?;
        let path = self.path();
        let draft = self.path().with_extension("draft");
        // The folder is private, because other users must not reach the image's setuid programs.
        files::create_folder(&self.folder)?;
        let _lock = lock(&path.with_extension("lock"), report)?;
        if path.is_dir() {
            return Ok(path);
        }
        let discard =
            || as_owner_of_files("rm", |mut rm| rm.arg("-rf").arg(&draft).output()).map(drop);
        discard()?;
        let recipe = tempfile::tempdir().at(&std::env::temp_dir())?;
        let arguments = self.command(&draft, recipe.path(), report)?;
        let mode = if is_rootless() { "unshare" } else { "root" };
        let built = as_owner_of_files("unshare", |mut unshare| {
            isolate(&mut unshare).args(arguments).env("MODE", mode);
            run_with_progress(unshare, report)
        });
        (built?.at(&self.folder)?.map_err(ImageError::Build))
            .and_then(|()| check_programs(&draft))
            .and_then(|()| Ok(fs::rename(&draft, &path).at(&path)?))
            .inspect_err(|_| drop(discard()))?;
        Ok(path)
    }

    /// The command line that builds the root in `draft`. It may use the empty folder `recipe`.
    fn command(
        &self,
        draft: &Path,
        recipe: &Path,
        report: &mut dyn FnMut(&Progress),
    ) -> Result<Vec<OsString>, ImageError> {
        let script = |text: &str| ["bash", "-c", text, "bash"].map(OsString::from).to_vec();
        Ok(match &self.source {
            Source::Oci(image) => [script(UNPACK), vec![image.into(), draft.into()]].concat(),
            Source::Extended(base, packages) => {
                let roots = vec![base.build(report)?.into(), draft.into()];
                [script(EXTEND), roots, packages.iter().map(Into::into).collect()].concat()
            }
            Source::Debian(sources) => {
                write_recipe(recipe, &pins())?;
                let folders = vec![recipe.into(), draft.into()];
                let sources = sources.iter().map(|source| source.to_string().into());
                [script(BOOTSTRAP), folders, sources.collect()].concat()
            }
        })
    }

    /// The Debian archives from which apt downloads in the built image.
    pub fn archives(&self) -> Vec<Url> {
        apt::archives_in(&self.path())
    }
}

/// The built-in lock's pins of the tools that are not Debian's. They are for x86-64 alone.
fn pins() -> String {
    let lock = Lock::default().to_string();
    let is_wanted = |line: &&str| cfg!(target_arch = "x86_64") && !line.starts_with("deb ");
    lock.split_inclusive('\n').filter(is_wanted).collect()
}

/// Fills `folder`. All may read it, because a rootless build runs under subordinate ids.
pub(crate) fn write_recipe(folder: &Path, lock: &str) -> Result<(), ImageError> {
    fs::set_permissions(folder, Permissions::from_mode(0o755)).at(folder)?;
    for (name, text) in RECIPE.into_iter().chain([("lock", lock)]) {
        let path = folder.join(name);
        fs::write(&path, text).at(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644)).at(&path)?;
    }
    Ok(())
}

/// Whether `name` is a Debian package's name, and not an option, a pattern or a file for apt.
pub fn is_package(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c))
        && !name.ends_with('-')
        && !name.ends_with(".deb")
}

/// apt would take a path as a file to install, and run its scripts as root on this machine.
pub(crate) fn check_packages<'a>(
    names: impl IntoIterator<Item = &'a String>,
) -> Result<(), ImageError> {
    let invalid = names.into_iter().find(|name| !is_package(name));
    invalid.map_or(Ok(()), |name| Err(ImageError::NotAPackage(name.clone())))
}

fn check_programs(root: &Path) -> Result<(), ImageError> {
    let has = |program| {
        let folders = ["usr/bin", "usr/sbin", "bin", "sbin"];
        folders.iter().any(|folder| root.join(folder).join(program).symlink_metadata().is_ok())
    };
    let missing: Vec<&str> = NEEDED.iter().filter(|it| !has(it.0)).map(|it| it.1).collect();
    missing.is_empty().then_some(()).ok_or_else(|| ImageError::MissingPrograms(missing.join(" ")))
}
