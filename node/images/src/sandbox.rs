//! The root file system that sandboxes share: the default one, or a team's own.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use umbra_ledger::act::SandboxRecipe;
use umbra_sandbox::{as_owner_of_files, is_rootless, program};
use umbra_store::{AtPath, files};

use crate::build::{Progress, alone, apart, follow};
use crate::{AptSource, ImageError, host_sources};

pub(crate) const PACKAGES: &str = include_str!("../sandbox/packages");
pub(crate) const CUSTOMIZE: &str = include_str!("../sandbox/customize.sh");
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

/// A sandbox image for this machine, built or not.
#[derive(Debug, Clone)]
pub struct SandboxImage {
    source: Source,
    id: String,
    folder: PathBuf,
}

#[derive(Debug, Clone)]
enum Source {
    Apt(Vec<AptSource>),
    Extended(Box<SandboxImage>, Vec<String>),
    Oci(String),
}

impl SandboxImage {
    /// The image that `recipe` and this machine's sources give, in the cache at `cache`.
    pub fn for_host(cache: &Path, recipe: &SandboxRecipe) -> Result<Self, ImageError> {
        let (source, inputs) = match recipe {
            SandboxRecipe::Oci(image) => (Source::Oci(image.clone()), format!("{image}\n{UNPACK}")),
            SandboxRecipe::Packages(packages) if packages.is_empty() => {
                let sources = host_sources(Some(cache))?;
                let inputs = format!("{sources:?}\n{PACKAGES}\n{CUSTOMIZE}");
                (Source::Apt(sources), inputs)
            }
            SandboxRecipe::Packages(packages) => {
                // apt would take a path for a file to install, and run its scripts as root here.
                if let Some(odd) = packages.iter().find(|name| !is_package(name)) {
                    return Err(ImageError::NotAPackage(odd.clone()));
                }
                let base = Self::for_host(cache, &SandboxRecipe::default())?;
                let inputs = format!("{}\n{packages:?}\n{EXTEND}", base.id);
                (Source::Extended(Box::new(base), packages.iter().cloned().collect()), inputs)
            }
        };
        // Without root, the files are owned by other ids.
        let digest =
            Sha256::digest(format!("{}\n{}\n{inputs}", std::env::consts::ARCH, is_rootless()));
        let id = format!("sandbox-{}", data_encoding::HEXLOWER.encode(&digest[..8]));
        Ok(Self { source, id, folder: cache.join("images") })
    }

    /// Where the image with this id is in the cache, if it is there.
    pub fn find(cache: &Path, id: &str) -> Option<PathBuf> {
        Some(cache.join("images").join(id))
            .filter(|path| id.starts_with("sandbox-") && path.is_dir())
    }

    /// A digest of all that goes into it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its root, which exists only once it is whole.
    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.id)
    }

    /// Checks that it is built, or could be.
    pub fn check(&self) -> Result<(), ImageError> {
        let tools: &[_] = match &self.source {
            _ if self.path().is_dir() => &[],
            Source::Apt(_) => &["mmdebstrap"],
            Source::Extended(base, _) => return base.check(),
            Source::Oci(_) => &["skopeo", "umoci"],
        };
        Ok(tools.iter().try_for_each(|tool| program(tool, tool).map(drop))?)
    }

    /// Builds it, unless it is there already. A second builder waits for the first.
    pub fn build(&self, report: &mut dyn FnMut(&Progress)) -> Result<PathBuf, ImageError> {
        self.check()?;
        let path = self.path();
        let draft = self.path().with_extension("draft");
        // The image holds setuid programs, which the machine's other users must not reach.
        files::create_folder(&self.folder)?;
        let _alone = alone(&path.with_extension("lock"), report)?;
        if path.is_dir() {
            return Ok(path);
        }
        let discard =
            || as_owner_of_files("rm", |mut rm| rm.arg("-rf").arg(&draft).output()).map(drop);
        discard()?;
        let words = self.command(&draft, report)?;
        let built = as_owner_of_files("unshare", |mut unshare| {
            apart(&mut unshare).args(words).env("UMBRA_CUSTOMIZE", CUSTOMIZE);
            follow(unshare, report)
        });
        (built?.at(&self.folder)?.map_err(ImageError::Build))
            .and_then(|()| has_needed_programs(&draft))
            .and_then(|()| Ok(fs::rename(&draft, &path).at(&path)?))
            .inspect_err(|_| drop(discard()))?;
        Ok(path)
    }

    /// The command that makes the root `draft`.
    fn command(
        &self,
        draft: &Path,
        report: &mut dyn FnMut(&Progress),
    ) -> Result<Vec<OsString>, ImageError> {
        let script = |text: &str| ["sh", "-c", text, "sh"].map(OsString::from).to_vec();
        Ok(match &self.source {
            Source::Oci(image) => [script(UNPACK), vec![image.into(), draft.into()]].concat(),
            Source::Extended(base, packages) => {
                let roots = vec![base.build(report)?.into(), draft.into()];
                [script(EXTEND), roots, packages.iter().map(Into::into).collect()].concat()
            }
            Source::Apt(sources) => {
                let options = [
                    "mmdebstrap",
                    "--verbose",
                    if is_rootless() { "--mode=unshare" } else { "--mode=root" },
                    "--format=directory",
                    "--variant=apt",
                    // With the package lists kept, `apt-get install` works before any `apt-get update`.
                    "--skip=cleanup/apt/lists",
                    "--dpkgopt=force-unsafe-io",
                    r#"--customize-hook=cp "${NODE_EXTRA_CA_CERTS:-/etc/ssl/certs/ca-certificates.crt}" "$1/tmp/host-ca.crt""#,
                    r#"--customize-hook=echo 'I: installing the agents...'; chroot "$1" /bin/sh -c "$UMBRA_CUSTOMIZE""#,
                ];
                let packages =
                    PACKAGES.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
                (options.into_iter().map(OsString::from))
                    .chain(packages.map(|package| format!("--include={package}").into()))
                    .chain(sources.first().map(|base| base.suite.clone().into()))
                    .chain([draft.into()])
                    .chain(sources.iter().map(|source| source.to_string().into()))
                    .collect()
            }
        })
    }
}

/// Whether `name` is a Debian package's name, and nothing that apt would read as something else.
pub fn is_package(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c))
        && !name.ends_with('-')
        && !name.ends_with(".deb")
}

fn has_needed_programs(root: &Path) -> Result<(), ImageError> {
    let has = |program| {
        let folders = ["usr/bin", "usr/sbin", "bin", "sbin"];
        folders.iter().any(|folder| root.join(folder).join(program).symlink_metadata().is_ok())
    };
    let missing: Vec<&str> = NEEDED.iter().filter(|it| !has(it.0)).map(|it| it.1).collect();
    missing.is_empty().then_some(()).ok_or_else(|| ImageError::Lacks(missing.join(" ")))
}
