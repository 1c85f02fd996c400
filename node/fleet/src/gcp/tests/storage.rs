//! The mock's only bucket.

use std::collections::BTreeMap;
use std::io::Read;

use flate2::read::GzDecoder;
use serde_json::json;

use super::responses::{Error, missing, page, require};
use crate::mock::{Reply, Request, reply};

const QUANTUM: usize = 256 << 10;

#[derive(Clone, Default)]
pub(super) struct Storage {
    pub(super) objects: BTreeMap<String, Vec<u8>>,
    /// Each upload's object, and the bytes so far.
    pub(super) uploads: Vec<(String, Vec<u8>)>,
    /// How many of the next chunks get a response but are not stored.
    pub(super) chunks_to_lose: usize,
}

impl Storage {
    pub(super) fn respond(&mut self, request: &Request) -> Result<Reply, Error> {
        let Request { method, path, query, .. } = request;
        match (method.as_str(), path.as_str()) {
            ("POST", "/upload/storage/v1/b/disks/o") => {
                require(query["uploadType"] == "resumable", "uploadType")?;
                let session =
                    format!("https://storage.test{path}?upload_id={}", self.uploads.len());
                self.uploads.push((query["name"].clone(), Vec::new()));
                Ok(with(reply(200, &json!({})), "location", &session))
            }
            ("PUT", "/upload/storage/v1/b/disks/o") => self.take_chunk(request),
            ("GET", "/storage/v1/b/disks/o") => {
                let names = self.objects.keys().filter(|name| name.starts_with(&query["prefix"]));
                Ok(reply(200, &page(names.map(|name| json!({"name": name})).collect(), request)))
            }
            ("DELETE", _) => {
                let name = path.strip_prefix("/storage/v1/b/disks/o/");
                let gone = name.and_then(|name| self.objects.remove(name));
                gone.map(|_| reply(204, &json!({}))).ok_or_else(|| missing(path))
            }
            _ => Err(missing(path)),
        }
    }

    fn take_chunk(&mut self, request: &Request) -> Result<Reply, Error> {
        let (name, kept) = &mut self.uploads[request.query["upload_id"].parse::<usize>().unwrap()];
        let range = request.header("content-range").strip_prefix("bytes ").unwrap();
        let range: Vec<usize> = range.split(['-', '/']).map(|it| it.parse().unwrap()).collect();
        let first = range[0];
        let end = range[1] + 1;
        let total = range[2];
        require(first <= kept.len() && end - first == request.body.len(), "Content-Range")?;
        require(end == total || request.body.len().is_multiple_of(QUANTUM), "the chunk's size")?;
        match self.chunks_to_lose.checked_sub(1) {
            Some(left) => self.chunks_to_lose = left,
            None => kept.extend(request.body.get(kept.len() - first..).unwrap_or_default()),
        }
        if kept.len() == total {
            self.objects.insert(name.clone(), kept.clone());
            return Ok(reply(200, &json!({"name": name})));
        }
        let incomplete = reply(308, &json!({}));
        Ok(match kept.len() {
            0 => incomplete,
            length => with(incomplete, "range", &format!("bytes=0-{}", length - 1)),
        })
    }

    /// The object at `url`, if Compute Engine would make an image of it.
    pub(super) fn raw_disk(&self, url: &str) -> Result<&[u8], Error> {
        let name = url.strip_prefix("https://storage.googleapis.com/disks/");
        let object = name.and_then(|name| self.objects.get(name)).ok_or_else(|| missing(url))?;
        unpack(object, 0).map(|_| object.as_slice())
    }
}

/// The first bytes of the disk in an archive.
pub(super) fn unpack(archive: &[u8], length: u64) -> Result<Vec<u8>, Error> {
    let mut archive = tar::Archive::new(GzDecoder::new(archive));
    let disk = archive.entries().unwrap().next().unwrap().unwrap();
    require(disk.header().as_gnu().is_some() && *disk.path_bytes() == *b"disk.raw", "rawDisk")?;
    require(disk.size().is_multiple_of(1 << 30), "the disk's size")?;
    let mut bytes = Vec::new();
    disk.take(length).read_to_end(&mut bytes).unwrap();
    Ok(bytes)
}

fn with(mut reply: Reply, header: &'static str, value: &str) -> Reply {
    reply.headers_mut().insert(header, value.parse().unwrap());
    reply
}
