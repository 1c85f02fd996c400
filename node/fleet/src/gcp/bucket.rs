//! The Cloud Storage bucket through which a boot disk is uploaded to Compute Engine.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use reqwest::Method;
use serde::Deserialize;
use url::Url;

use super::client::{Client, items};
use super::error::accepted;
use super::settings::ResourceName;
use crate::MachineName;
use crate::api::{ATTEMPTS, Cause};

/// Every chunk but the last must be a multiple of 256 KiB.
const CHUNK: u64 = if cfg!(test) { 256 << 10 } else { 8 << 20 };
const CHUNK_TIMEOUT: Duration = Duration::from_secs(300);
const SUFFIX: &str = ".tar.gz";

/// Each archive is named after the machine whose launch uploaded it. So an archive that an
/// interrupted launch leaves behind is listed, and deleted, with that machine.
pub(super) struct Bucket {
    pub(super) client: Client,
    pub(super) name: ResourceName,
}

impl Bucket {
    /// Uploads an archive, and returns the URL that Compute Engine needs. The object exists, and is
    /// billed, only once its last byte has arrived.
    pub(super) async fn upload(&self, owner: &MachineName, file: File) -> Result<String, Cause> {
        let path = format!("upload/storage/v1/b/{}/o", self.name);
        let object = format!("{owner}{SUFFIX}");
        let id = self.begin(&path, &object).await?;
        let query = [("uploadType", "resumable"), ("upload_id", &id)];
        let unreadable = |why| format!("the packed boot disk cannot be read: {why}");
        let total = file.metadata().map_err(unreadable)?.len();
        let mut uploaded = 0;
        let mut stalls = 0;
        while uploaded < total && stalls < ATTEMPTS {
            let end = total.min(uploaded + CHUNK);
            let mut chunk = vec![0; (end - uploaded) as usize];
            file.read_exact_at(&mut chunk, uploaded).map_err(unreadable)?;
            let request = (self.client.api.request(Method::PUT, &path, &query))
                .header("content-range", format!("bytes {uploaded}-{}/{total}", end - 1))
                .timeout(CHUNK_TIMEOUT);
            let response = self.client.send(request.body(chunk)).await?;
            if response.status != 308 {
                accepted(response)?;
                return Ok(format!("https://storage.googleapis.com/{}/{object}", self.name));
            }
            // Google may store less than it was sent. Without a range, it has stored nothing.
            let last = response.header("range").and_then(|it| it.strip_prefix("bytes=0-"));
            let confirmed = last.and_then(|it| it.parse::<u64>().ok()?.checked_add(1)).unwrap_or(0);
            stalls += u32::from(confirmed <= uploaded);
            uploaded = confirmed;
        }
        Err("the upload makes no progress; try again later".into())
    }

    async fn begin(&self, path: &str, object: &str) -> Result<String, Cause> {
        let query = [("uploadType", "resumable"), ("name", object)];
        let request = self.client.api.request(Method::POST, path, &query);
        let response = accepted(self.client.send(request.header("content-length", 0)).await?)?;
        // Take only the id from the returned URL, so that the token is sent to no other endpoint.
        let session = response.header("location").and_then(|it| Url::parse(it).ok());
        session
            .and_then(|it| Some(it.query_pairs().find(|(key, _)| key == "upload_id")?.1.into()))
            .ok_or_else(|| "the upload was given no id; check `storage-endpoint`".into())
    }

    /// Deletes a machine's archive, which need not exist.
    pub(super) async fn delete(&self, owner: &MachineName) -> Result<(), Cause> {
        let path = format!("storage/v1/b/{}/o/{owner}{SUFFIX}", self.name);
        match self.client.send(self.client.api.request(Method::DELETE, &path, &[])).await? {
            response if response.status == 404 => Ok(()),
            response => accepted(response).map(drop),
        }
    }

    /// The names, starting with `prefix`, of the machines that have an archive here.
    pub(super) async fn owners(&self, prefix: &str) -> Result<Vec<String>, Cause> {
        #[derive(Deserialize)]
        struct Object {
            name: String,
        }
        let path = format!("storage/v1/b/{}/o", self.name);
        let objects: Vec<Object> =
            items(self.client.pages(&path, &[("prefix", prefix)]).await?.iter())?;
        Ok(objects.iter().filter_map(|it| Some(it.name.strip_suffix(SUFFIX)?.into())).collect())
    }
}
