//! The root file system that every sandbox on a machine shares.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sha2::{Digest, Sha256};

use crate::{AptSource, ImageError, host_sources, program};

const PACKAGES: &str = include_str!("../sandbox/packages");
const CUSTOMIZE: &str = include_str!("../sandbox/customize.sh");
/// How many of mmdebstrap's last lines an error repeats.
const TAIL: usize = 12;

/// The sandbox image for this machine's apt sources, built or not.
#[derive(Debug, Clone)]
pub struct SandboxImage {
    sources: Vec<AptSource>,
    id: String,
    folder: PathBuf,
}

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

impl SandboxImage {
    /// The image that the recipe and this machine's sources give, in the cache at `cache`.
    pub fn for_host(cache: &Path) -> Result<Self, ImageError> {
        let sources = host_sources()?;
        let inputs = format!("{}\n{sources:?}\n{PACKAGES}\n{CUSTOMIZE}", std::env::consts::ARCH);
        let id =
            format!("sandbox-{}", data_encoding::HEXLOWER.encode(&Sha256::digest(inputs)[..8]));
        Ok(Self { sources, id, folder: cache.join("images") })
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
        if self.path().is_dir() {
            return Ok(());
        }
        program("mmdebstrap", "mmdebstrap")?;
        program("unshare", "util-linux")?;
        rustix::process::geteuid().is_root().then_some(()).ok_or(ImageError::NotRoot)
    }

    /// Builds it, unless it is there already. A second builder waits for the first.
    pub fn build(&self, mut report: impl FnMut(&Progress)) -> Result<PathBuf, ImageError> {
        self.check()?;
        let (path, draft) = (self.path(), self.path().with_extension("draft"));
        let at = |cause| ImageError::File { path: self.folder.clone(), cause };
        // The image holds setuid programs, which the machine's other users must not reach.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder).map_err(at)?;
        let lock = File::create(path.with_extension("lock")).map_err(at)?;
        if lock.try_lock().is_err() {
            report(&Progress { stage: "waiting for another build".into(), ..Progress::default() });
            lock.lock().map_err(at)?;
        }
        if !path.is_dir() {
            let _ = fs::remove_dir_all(&draft);
            let built = self
                .bootstrap(&draft, report)
                .map_err(at)
                .and_then(|said| said.map_err(ImageError::Build));
            built
                .and_then(|()| fs::rename(&draft, &path).map_err(at))
                .inspect_err(|_| drop(fs::remove_dir_all(&draft)))?;
        }
        Ok(path)
    }

    /// The inner error is the end of what mmdebstrap said.
    fn bootstrap(
        &self,
        root: &Path,
        mut report: impl FnMut(&Progress),
    ) -> io::Result<Result<(), String>> {
        let packages: Vec<&str> =
            PACKAGES.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
        let (output, input) = io::pipe()?;
        // In a mount namespace of its own, a build that is killed leaves nothing mounted.
        let mut command = Command::new("unshare");
        command
            .args([
                "--mount",
                "mmdebstrap",
                "--verbose",
                "--mode=root",
                "--format=directory",
                "--variant=apt",
            ])
            // With the package lists kept, `apt-get install` works before any `apt-get update`.
            .args(["--skip=cleanup/apt/lists", "--dpkgopt=force-unsafe-io"])
            .arg(format!("--include={}", packages.join(",")))
            .arg(r#"--customize-hook=chroot "$1" /bin/sh -c "$UMBRA_CUSTOMIZE""#)
            .args(self.sources.first().map(|base| &base.suite))
            .arg(root)
            .args(self.sources.iter().map(ToString::to_string))
            .envs([("UMBRA_CUSTOMIZE", CUSTOMIZE), ("LC_ALL", "C")])
            .stdin(Stdio::null())
            .stdout(input.try_clone()?)
            .stderr(input);
        let mut child = command.spawn()?;
        drop(command);
        let (mut progress, mut tail) = (Progress::default(), VecDeque::new());
        for line in BufReader::new(output).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).replace(char::is_control, " ");
            progress.read(&line);
            report(&progress);
            tail.push_back(line);
            tail.drain(..tail.len().saturating_sub(TAIL));
        }
        Ok(child.wait()?.success().then_some(()).ok_or_else(|| Vec::from(tail).join("\n")))
    }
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
