//! Building images, measuring a kind of machine with one, and moving a team to a new one.

mod probe;
mod roll;

use std::path::PathBuf;

pub use probe::{Probe, probe};
pub use roll::{Blocker, Roll, Step};
use umbra_images::{Progress, SandboxImage};
use umbra_ledger::act::SandboxRecipe;

use crate::{Config, Event, Result};

/// Checks that this machine can run a sandbox, and builds the sandbox image if it is missing.
pub fn prepare_sandbox(config: &Config, recipe: &SandboxRecipe) -> Result<()> {
    umbra_sandbox::check_host()?;
    build_sandbox(config, &SandboxImage::for_host(&config.cache, recipe)?).map(drop)
}

/// Builds a sandbox image, unless it is in the cache, and returns its folder.
pub fn build_sandbox(config: &Config, image: &SandboxImage) -> Result<PathBuf> {
    if image.path().is_dir() {
        return Ok(image.path());
    }
    image.check()?;
    config.home.report(Event::BuildingSandboxImage);
    Ok(with_progress(config, |report| image.build(report))?)
}

/// Runs the build of an image, and reports its progress to the sink.
pub fn with_progress<T>(config: &Config, build: impl FnOnce(&mut dyn FnMut(&Progress)) -> T) -> T {
    let built = build(&mut |progress| config.home.report(Event::Building(progress)));
    config.home.report(Event::Finished);
    built
}
