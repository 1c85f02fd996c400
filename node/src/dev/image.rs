//! Choosing the image on which a sandbox's disk is overlaid.

use std::path::PathBuf;

use umbra_images::SandboxImage;
use umbra_ledger::Hash;
use umbra_ledger::act::SandboxRecipe;
use umbra_sandbox::Spec;
use umbra_store::files;

use crate::NodeError;

/// A disk keeps the image that it was created on, because its package database describes that
/// image. It gets a new one only when the CVM is updated or the old image is no longer in the cache.
pub(super) struct Choice {
    /// The sandbox, whose `image` is not known yet.
    pub(super) spec: Spec,
    pub(super) revision: Hash,
    pub(super) cache: PathBuf,
    pub(super) recipe: SandboxRecipe,
}

impl Choice {
    /// Returns the image's root, which this may have to build.
    pub(super) fn make(self) -> Result<PathBuf, NodeError> {
        let Self { spec, revision, cache, recipe } = self;
        let note = spec.folder.join("image");
        let noted = String::from_utf8(files::read(&note)?.unwrap_or_default()).unwrap_or_default();
        let (noted_revision, old_id) = noted.split_once(' ').unwrap_or_default();
        let old = SandboxImage::find(&cache, old_id);
        if let Some(old) = old.clone().filter(|_| noted_revision == revision.to_string()) {
            return Ok(old);
        }
        let image = SandboxImage::for_host(&cache, &recipe)?;
        let new = image.build(&mut |_| {})?;
        // A sandbox that an earlier node left running would still use the old image.
        umbra_sandbox::remove(&spec.folder)?;
        files::create_folder(&spec.folder)?;
        let (id, path) = match old {
            Some(old)
                if !umbra_sandbox::can_move_to(&Spec { image: old.clone(), ..spec }, &new)? =>
            {
                tracing::warn!("the sandbox keeps its image, for which it has installed packages");
                (old_id, old)
            }
            _ => (image.id(), new),
        };
        files::write(&note, format!("{revision} {id}").as_bytes())?;
        Ok(path)
    }
}
