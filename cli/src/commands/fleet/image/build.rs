//! Building images, building them again to check them, and updating the lock of their packages.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::json;
use umbra_client::image::{build_sandbox, with_progress};
use umbra_images::{CvmBuild, CvmImage, Lock, SandboxImage};
use umbra_ledger::Measurements;
use umbra_ledger::act::SandboxRecipe;
use url::Url;

use super::trust;
use crate::context::Context;
use crate::output::{self, list};
use crate::{exit, input};

const MAX_LOCK: usize = 4 << 20;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Build {
    /// The root file system of local sandboxes
    Sandbox,
    /// The disks that gateways and dev CVMs boot, from this binary and a lock. Prints the image's id
    Cvm {
        /// Build from this lock, and not the built-in one
        #[arg(long, value_name = "FILE")]
        lock: Option<PathBuf>,
        #[command(flatten)]
        mirror: Mirror,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Mirror {
    /// Get Debian's packages here. It changes no byte of the image [default: this machine's apt source]
    #[arg(long, value_name = "URL")]
    mirror: Option<Url>,
}

/// Build a CVM image again from scratch, and compare. Exits 2 if it differs
#[derive(Debug, clap::Args)]
pub(crate) struct Verify {
    /// A built image's id, or a release's folder or measurements file
    #[arg(value_name = "ID|PATH")]
    image: String,
    #[command(flatten)]
    mirror: Mirror,
}

/// Print a lock for today's packages, with the team's sandbox packages among them
#[derive(Debug, clap::Args)]
pub(crate) struct Relock {
    #[command(flatten)]
    mirror: Mirror,
}

impl Mirror {
    fn for_lock(self, context: &Context, lock: Lock) -> CvmBuild<'_> {
        CvmBuild { cache: &context.config.cache, lock, mirror: self.mirror }
    }
}

impl Build {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let recipe = recipe(context).await;
        let Self::Cvm { lock, mirror } = self else {
            let image = SandboxImage::for_host(&context.config.cache, &recipe)?;
            let path = build_sandbox(&context.config, &image)?;
            context
                .result(json!({"id": image.id(), "path": path.to_string_lossy()}), path.display());
            return Ok(());
        };
        if lock.is_none() && recipe != SandboxRecipe::default() {
            output::warn(
                "a CVM image has the default sandbox, unless it is built from the team's own `umbra image lock`",
            );
        }
        let read = |path: PathBuf| {
            input::text(&path, MAX_LOCK)?
                .parse::<Lock>()
                .with_context(|| path.display().to_string())
        };
        let build = mirror.for_lock(context, lock.map(read).transpose()?.unwrap_or_default());
        let image = with_progress(&context.config, |report| build.cached(report))?;
        let file = trust::read(&image.measurements())?;
        output::note(format_args!(
            "Its disks, measurements, SBOM and provenance are in {}.",
            image.path().display()
        ));
        context.result(json!({"id": file.image, "path": image.path().to_string_lossy(), "expected": file.expected}), &file.image);
        Ok(())
    }
}

/// Builds the CVM image from the built-in lock, unless it is in the cache, and returns its id.
pub(crate) fn build_default(context: &Context) -> Result<umbra_rules::Name> {
    output::note(
        "The test boots the image that `umbra image build cvm` makes. Its first build takes minutes.",
    );
    let build = Mirror { mirror: None }.for_lock(context, Lock::default());
    let image = with_progress(&context.config, |report| build.cached(report))?;
    Ok(trust::read(&image.measurements())?.image)
}

impl Verify {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let image = match Path::new(&self.image) {
            path if path.is_dir() => CvmImage::at(path.to_owned()),
            path if path.is_file() => CvmImage::at(path.with_file_name("")),
            _ => CvmImage::find(
                &context.config.cache,
                &self.image.parse().context("it is neither a path nor an image's id")?,
            )?,
        };
        let file = trust::read(&image.measurements())?;
        let stated = image.binary_digest()?;
        let own = umbra_images::running_binary_digest()?;
        let differs =
            |why: String| exit::with(exit::REFUSED, format!("image {} {why}", file.image));
        if stated != own {
            return Err(differs(format!(
                "was built from the umbra binary with the SHA-256 {stated}, and this is {own}; verify it with that \
                 binary, which `scripts/build-release` makes from its source"
            )));
        }
        let build = self.mirror.for_lock(context, image.lock()?);
        let own = Lock::default().to_string();
        for pin in build.lock.to_string().lines().filter(|pin| !own.lines().any(|it| it == *pin)) {
            output::warn(format_args!("its lock pins what this binary's own does not: {pin}"));
        }
        let differing = with_progress(&context.config, |report| {
            build.rebuild(report, |again| image.differences(again))
        })??;
        if !differing.is_empty() {
            return Err(differs(format!(
                "is not what its inputs give: {} differ",
                list(differing)
            )));
        }
        let team = context.open().await.ok().map(|client| client.team());
        let trusted = team.as_ref().and_then(|team| team.trusted(&file.image));
        if trusted.is_some_and(|it| {
            *it != Measurements::Emulated && file.on(&it.platforms()).as_ref() != Some(it)
        }) {
            return Err(differs(
                "is what its inputs give, but the team trusts other measurements under its id"
                    .into(),
            ));
        }
        let text = format!("Image {} is bit for bit what its inputs give.", file.image);
        context.result(
            json!({"id": file.image, "reproduced": true, "trusted": trusted.is_some()}),
            text,
        );
        Ok(())
    }
}

impl Relock {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let SandboxRecipe::Packages(packages) = recipe(context).await else {
            anyhow::bail!(
                "the team's sandbox is an OCI image, and a CVM image can take only Debian's packages"
            );
        };
        let lock =
            self.mirror.for_lock(context, Lock::default()).relock(&Vec::from_iter(packages))?;
        context.result(json!({"lock": lock}), lock.trim_end());
        Ok(())
    }
}

async fn recipe(context: &Context) -> SandboxRecipe {
    context.open().await.map(|client| client.team().sandbox.clone()).unwrap_or_default()
}
