//! Credentials as the CLI and real clients meet them. `node/gateway/src/tests` has the details.

use http::Response;
use serde_json::{Value, json};

use crate::harness::origin::{Origin, whole};
use crate::harness::*;

const SIGNATURE: &str = "0123456789abcdef0123456789abcdef";

#[test]
fn git_lfs_uploads_with_what_the_origin_issued_and_curl_resumes_a_masked_download() {
    let text = format!("{}{TOKEN}{}", "<".repeat(60), ">".repeat(60));
    let masked = text.replace(TOKEN, &"*".repeat(TOKEN.len()));
    // Answers an LFS batch with a signed URL and a token, and any other request with all of `text`.
    let origin = Origin::answering(true, move |seen| {
        if seen.line != "POST /api/a.git/info/lfs/objects/batch" {
            let range = format!("bytes 0-{}/{}", text.len() - 1, text.len());
            let partial = Response::builder().status(206).header("content-range", range);
            let head = if seen.header("range").is_some() { partial } else { Response::builder() };
            return head.body(whole(text.clone())).unwrap();
        }
        let mut batch: Value = serde_json::from_slice(&seen.body).unwrap();
        batch["objects"][0]["actions"] = json!({"upload": {
            "href": format!("https://{HOST}/api/objects/2?token={SIGNATURE}"),
            "header": {"Authorization": "RemoteAuth lfs-2"},
        }});
        let lfs = Response::builder().header("content-type", "application/vnd.git-lfs+json");
        lfs.body(whole(batch.to_string())).unwrap()
    });
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.write("ca.pem", &origin.ca);
    home.feed(&format!("secret set token --host {HOST} --path /api --ca ca.pem --wait"), TOKEN)
        .ok();
    home.ok("secret list").has("api.example.test/api");
    home.ok(&format!("profile check -H 'Cookie: a=b' GET https://{HOST}/api"))
        .has("gets the secret token")
        .has("loses its own cookie");

    let push = format!(
        "git init -q a; cd a; echo large | git lfs clean >/dev/null; git remote add origin https://{HOST}/api/a.git
        git -c lfs.locksverify=false lfs push --object-id origin $(echo large | sha256sum | cut -c-64)"
    );
    home.sh(&push).ok();
    assert_eq!(origin.last().line, format!("PUT /api/objects/2?token={SIGNATURE}"));
    assert_eq!(origin.last().header("authorization"), Some("RemoteAuth lfs-2"));

    let resume = "curl -fsS -r 0-74 -o part $url; curl -fsS -C - -o part $url; cat part";
    assert_eq!(home.sh(&format!("url=https://{HOST}/file; {resume}")).ok(), masked);
    assert_eq!(origin.last().header("authorization"), None);
}
