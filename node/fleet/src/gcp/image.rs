//! Importing a boot disk as a Compute Engine image, which all machines of an image and role share.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use umbra_ledger::Hash;
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;

use super::compute::OPERATION_TIMEOUT;
use super::project::Project;
use crate::api::{Cause, Poller};
use crate::provider::{MachineName, MachineSpec};

const GIB: u64 = 1 << 30;
const BLOCK: u64 = 512;
const FEATURES: [&str; 3] = ["UEFI_COMPATIBLE", "GVNIC", "TDX_CAPABLE"];

#[derive(Deserialize)]
struct Image {
    status: String,
}

/// Returns the path of the spec's image once it is ready. If the project lacks the image, `disk`
/// is uploaded under the name of `owner` and imported.
pub(super) async fn ensure(
    project: &Project,
    owner: &MachineName,
    disk: Option<&Path>,
    spec: &MachineSpec<'_>,
) -> Result<String, Cause> {
    let name = name_of(spec.image, spec.role);
    let path = format!("global/images/{name}");
    let mut poller = Poller::with_timeout(OPERATION_TIMEOUT);
    let mut is_imported = false;
    loop {
        let image: Option<Image> = project.compute.get(&path).await?;
        match image.as_ref().map(|image| image.status.as_str()) {
            Some("READY") => return Ok(path),
            Some("FAILED") | None if is_imported => {
                return Err(format!("Google could not create the image {name}; try again"));
            }
            Some("FAILED") => {
                project.compute.delete("global", &format!("images/{name}")).await?;
            }
            None => {
                import(project, owner, disk, spec).await?;
                is_imported = true;
                continue;
            }
            Some(_) => {}
        }
        poller.wait(&format!("the image {name} is not ready")).await?;
    }
}

async fn import(
    project: &Project,
    owner: &MachineName,
    disk: Option<&Path>,
    spec: &MachineSpec<'_>,
) -> Result<(), Cause> {
    let missing = format!("the project has no {} image of {}", spec.role, spec.image);
    let Some(disk) = disk.map(Path::to_owned) else {
        return Err(format!(
            "{missing}, nor is its boot disk here; build the image, and try again"
        ));
    };
    let Some(bucket) = &project.bucket else {
        return Err(format!("{missing}; set `bucket` to one through which to upload it"));
    };
    let packing = tokio::task::spawn_blocking(move || {
        pack(&disk).map_err(|why| format!("{} cannot be packed: {why}", disk.display()))
    });
    let archive = packing.await.map_err(|why| why.to_string())??;
    let image = json!({
        "name": name_of(spec.image, spec.role),
        "description": format!("Umbra {}, {}", spec.image, spec.role),
        "rawDisk": {"source": bucket.upload(owner, archive).await?},
        "guestOsFeatures": FEATURES.map(|it| json!({"type": it})),
    });
    project.compute.insert("global", "images", &image).await
}

/// Google allows fewer characters than image ids do, so a digest keeps similar ids distinct.
pub(super) fn name_of(image: &Name, role: CvmRole) -> String {
    let digest = Hash(Sha256::digest(image.as_str()).into());
    let readable = image.as_str().replace(['.', '_'], "-");
    format!("umbra-{role}-{readable:.30}-{}", digest.short())
}

/// Packs the disk as Compute Engine requires: `disk.raw`, padded to a whole GiB, in a gzipped GNU
/// tar. The padding is a sparse hole, so it costs no time. The result is an unnamed temporary file.
fn pack(disk: &Path) -> io::Result<File> {
    let disk = File::open(disk)?;
    let length = disk.metadata()?.len();
    if length == 0 || length % BLOCK != 0 {
        return Err(io::Error::other("the disk is not a whole number of sectors; build it again"));
    }
    let mut header = tar::Header::new_gnu();
    header.set_path("disk.raw")?;
    header.set_entry_type(tar::EntryType::GNUSparse);
    header.set_size(length);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    let padded = length.next_multiple_of(GIB);
    let gnu = header.as_gnu_mut().ok_or(io::ErrorKind::InvalidData)?;
    gnu.set_real_size(padded);
    for (region, (offset, length)) in gnu.sparse.iter_mut().zip([(0, length), (padded, 0)]) {
        region.set_offset(offset);
        region.set_length(length);
    }
    header.set_cksum();
    let mut archive = tar::Builder::new(GzEncoder::new(tempfile::tempfile()?, Compression::fast()));
    archive.append(&header, disk.take(length))?;
    archive.into_inner()?.finish()
}
