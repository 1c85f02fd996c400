//! GitHub's LFS service, which hands out signed requests to S3.

use std::collections::HashMap;
use std::sync::Mutex;

use http::Response;
use serde_json::{Value, json};

use crate::harness::origin::{Body, Seen, status, whole};

pub(super) const UPLOAD_HOST: &str = "github-cloud.s3.amazonaws.com";
pub(super) const DOWNLOAD_HOST: &str = "github-cloud.githubusercontent.com";

/// The stored objects, by path.
#[derive(Default)]
pub(super) struct Bucket(Mutex<HashMap<String, Vec<u8>>>);

fn credential() -> String {
    format!("AKIA{}/20260101/us-east-1/s3/aws4_request", "Q7".repeat(8))
}

/// Answers the batch API: an upload is signed in its header, and a download in its URL.
pub(super) fn batch(seen: &Seen) -> Response<Body> {
    let mut batch: Value = serde_json::from_slice(&seen.body).unwrap();
    let is_upload = batch["operation"] == "upload";
    let credential = credential();
    let signature = "5e".repeat(32);
    for object in batch["objects"].as_array_mut().unwrap() {
        let path = format!("/alambic/media/7/{}", object["oid"].as_str().unwrap());
        object["authenticated"] = true.into();
        object["actions"] = match is_upload {
            true => json!({"upload": {
                "href": format!("https://{UPLOAD_HOST}{path}"),
                "header": {"Authorization": format!("AWS4-HMAC-SHA256 Credential={credential},SignedHeaders=host,Signature={signature}")},
            }}),
            false => json!({"download": {
                "href": format!("https://{DOWNLOAD_HOST}{path}?X-Amz-Credential={}&X-Amz-Signature={signature}", credential.replace('/', "%2F")),
            }}),
        };
    }
    json_response(&json!({"objects": batch["objects"]}))
}

pub(super) fn json_response(body: &Value) -> Response<Body> {
    let response = Response::builder().header("content-type", "application/vnd.git-lfs+json");
    response.body(whole(body.to_string())).unwrap()
}

impl Bucket {
    pub(super) fn answer(&self, seen: &Seen) -> Response<Body> {
        let (method, resource) = seen.line.split_once(' ').unwrap();
        let (path, query) = resource.split_once('?').unwrap_or((resource, ""));
        let signed = seen.header("authorization").map_or(query.replace("%2F", "/"), str::to_owned);
        let mut objects = self.0.lock().unwrap();
        if !signed.contains(&credential()) {
            status(403)
        } else if method == "PUT" {
            objects.insert(path.into(), seen.body.clone());
            status(200)
        } else {
            objects.get(path).map_or(status(404), |object| Response::new(whole(object.clone())))
        }
    }
}
