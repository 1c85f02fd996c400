//! The bucket through which a boot disk reaches Compute Engine.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Method;
use serde::Deserialize;
use url::Url;

use super::compute::{items, pages};
use super::refusal::{accepted, will_pass};
use super::settings::Word;
use super::token::Tokens;
use crate::MachineName;
use crate::api::{ATTEMPTS, Api, Cause};

/// Every chunk but the last must be a multiple of 256 KiB.
const CHUNK: u64 = if cfg!(test) { 256 << 10 } else { 8 << 20 };
const CHUNK_TIMEOUT: Duration = Duration::from_secs(300);
const SUFFIX: &str = ".tar.gz";

/// Each archive in it is named for the machine whose launch put it there, so one that an
/// interrupted launch leaves is listed and deleted with that machine.
pub(super) struct Bucket {
    pub(super) api: Api,
    pub(super) tokens: Arc<Tokens>,
    pub(super) name: Word,
}

impl Bucket {
    /// Uploads an archive, and gives the URL by which Compute Engine knows it. Until the last byte
    /// has arrived there is no object, and nothing to pay for.
    pub(super) async fn upload(&self, owner: &MachineName, file: File) -> Result<String, Cause> {
        let path = format!("upload/storage/v1/b/{}/o", self.name);
        let object = format!("{owner}{SUFFIX}");
        let id = self.begin(&path, &object).await?;
        let unreadable = |why| format!("the packed boot disk cannot be read: {why}");
        let total = file.metadata().map_err(unreadable)?.len();
        let mut kept = 0;
        let mut setbacks = 0;
        while kept < total && setbacks < ATTEMPTS {
            let end = total.min(kept + CHUNK);
            let mut chunk = vec![0; (end - kept) as usize];
            file.read_exact_at(&mut chunk, kept).map_err(unreadable)?;
            let request = self
                .api
                .request(Method::PUT, &path, &[("uploadType", "resumable"), ("upload_id", &id)])
                .header("content-range", format!("bytes {kept}-{}/{total}", end - 1))
                .timeout(CHUNK_TIMEOUT);
            let answer = self.tokens.send(request.body(chunk), will_pass).await?;
            if answer.status != 308 {
                accepted(answer)?;
                return Ok(format!("https://storage.googleapis.com/{}/{object}", self.name));
            }
            // It may keep less than it was sent, and names no range if it has nothing.
            let last = answer.header("range").and_then(|it| it.strip_prefix("bytes=0-"));
            let now = last.and_then(|it| it.parse::<u64>().ok()?.checked_add(1)).unwrap_or(0);
            setbacks += u32::from(now <= kept);
            kept = now;
        }
        Err("the upload makes no progress; try again later".into())
    }

    async fn begin(&self, path: &str, object: &str) -> Result<String, Cause> {
        let query = [("uploadType", "resumable"), ("name", object)];
        let request = self.api.request(Method::POST, path, &query).header("content-length", 0);
        let answer = accepted(self.tokens.send(request, will_pass).await?)?;
        // Only the id is taken, so that the token goes to the endpoint and nowhere else.
        let session = answer.header("location").and_then(|it| Url::parse(it).ok());
        session
            .and_then(|it| Some(it.query_pairs().find(|(key, _)| key == "upload_id")?.1.into()))
            .ok_or_else(|| "the upload was given no id; check `storage-endpoint`".into())
    }

    /// Deletes a machine's archive, which need not exist.
    pub(super) async fn delete(&self, owner: &MachineName) -> Result<(), Cause> {
        let path = format!("storage/v1/b/{}/o/{owner}{SUFFIX}", self.name);
        match self.tokens.send(self.api.request(Method::DELETE, &path, &[]), will_pass).await? {
            answer if answer.status == 404 => Ok(()),
            answer => accepted(answer).map(drop),
        }
    }

    /// The names, starting with `prefix`, of the machines that have an archive here.
    pub(super) async fn owners(&self, prefix: &str) -> Result<Vec<String>, Cause> {
        #[derive(Deserialize)]
        struct Object {
            name: String,
        }
        let path = format!("storage/v1/b/{}/o", self.name);
        let request = |page: &[(&str, &str)]| {
            self.api.request(Method::GET, &path, &[&[("prefix", prefix)], page].concat())
        };
        let objects: Vec<Object> = items(pages(&self.tokens, request).await?.iter())?;
        Ok(objects.iter().filter_map(|it| Some(it.name.strip_suffix(SUFFIX)?.into())).collect())
    }
}
