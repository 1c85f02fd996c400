//! The Compute image of a boot disk, which all machines of one image and role share.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use umbra_ledger::Hash;

use super::Gcp;
use super::compute::SLOW;
use crate::Order;
use crate::api::{Cause, Patience};

const GIB: u64 = 1 << 30;
const BLOCK: u64 = 512;
const FEATURES: [&str; 3] = ["UEFI_COMPATIBLE", "GVNIC", "TDX_CAPABLE"];

#[derive(Deserialize)]
struct Image {
    status: String,
}

impl Gcp {
    /// The path of the order's image, once it is ready.
    pub(super) async fn image(&self, order: &Order<'_>) -> Result<String, Cause> {
        let name = name_of(order);
        let path = format!("global/images/{name}");
        let mut patience = Patience::of(SLOW);
        let mut is_imported = false;
        loop {
            let image: Option<Image> = self.project.compute.get(&path).await?;
            match image.as_ref().map(|image| image.status.as_str()) {
                Some("READY") => return Ok(path),
                Some("FAILED") | None if is_imported => {
                    return Err(format!("Google could not make the image {name}; try again"));
                }
                Some("FAILED") => {
                    self.project.compute.delete("global", &format!("images/{name}")).await?;
                }
                None => {
                    self.import(order, &name).await?;
                    is_imported = true;
                    continue;
                }
                Some(_) => {}
            }
            patience.wait(&format!("the image {name} is not ready")).await?;
        }
    }

    async fn import(&self, order: &Order<'_>, name: &str) -> Result<(), Cause> {
        let lacks = format!("the project has no {} image of {}", order.role, order.image);
        let Some(disk) = self.disk.clone() else {
            return Err(format!("{lacks}, nor is its boot disk here; build that, and try again"));
        };
        let Some(bucket) = &self.project.bucket else {
            return Err(format!("{lacks}; set `bucket` to one through which to upload it"));
        };
        let packing = tokio::task::spawn_blocking(move || {
            pack(&disk).map_err(|why| format!("{} cannot be packed: {why}", disk.display()))
        });
        let archive = packing.await.map_err(|why| why.to_string())??;
        let image = json!({
            "name": name,
            "description": format!("Umbra {}, {}", order.image, order.role),
            "rawDisk": {"source": bucket.upload(&self.name, archive).await?},
            "guestOsFeatures": FEATURES.map(|it| json!({"type": it})),
        });
        self.project.compute.insert("global", "images", &image).await
    }
}

/// Google's names are narrower than an image's id, so a digest keeps ids apart.
fn name_of(order: &Order<'_>) -> String {
    let digest = Hash(Sha256::digest(order.image.as_str()).into());
    let readable = order.image.as_str().replace(['.', '_'], "-");
    format!("umbra-{}-{readable:.30}-{}", order.role, digest.short())
}

/// The disk as Compute Engine takes it: `disk.raw`, a whole number of GiB long, in a gzipped GNU tar.
/// The padding is a hole, so that nothing has to compress it. The file has no name to clean up.
fn pack(disk: &Path) -> io::Result<File> {
    let disk = File::open(disk)?;
    let length = disk.metadata()?.len();
    if length == 0 || length % BLOCK != 0 {
        return Err(io::Error::other("it is not a whole number of sectors; build it again"));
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
