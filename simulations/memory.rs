//! The nodes' peak memory while 4 GiB pass in each direction, with scanning and masking on.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::time::Instant;

use bytes::Bytes;
use harness::origin::{Origin, whole};
use harness::{ALLOW, Home, INJECT, Running, TOKEN, kibibytes};
use http::{Method, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;

const SIZE: usize = 4 << 30;
const LINE: &str = "    let total = rows.iter().map(|row| row.amount).sum::<u64>();";

fn main() {
    let origin = Origin::serving(true, async |request, _| {
        if request.method() == Method::GET {
            let block = Bytes::from(format!("{LINE}\n").repeat(1024));
            let blocks = std::iter::repeat_n(block.clone(), SIZE / block.len())
                .map(|block| Ok(Frame::data(block)));
            return Response::new(StreamBody::new(futures::stream::iter(blocks)).boxed());
        }
        let mut body = request.into_body();
        let mut size = 0;
        while let Some(frame) = body.frame().await {
            size += frame.unwrap().data_ref().map_or(0, Bytes::len);
        }
        Response::new(whole(size.to_string()))
    });
    let home = Home::reaching(&origin, &[ALLOW, INJECT].concat());
    home.set_token(&origin, TOKEN);
    let direct = format!("--cacert ca.pem --connect-to ::{}", origin.address);
    println!(
        "| Direction | Through Umbra | Direct | Gateway's peak | Dev node's peak |\n|---|---|---|---|---|"
    );
    for (direction, script) in [
        ("download", "curl -fsS OPTIONS https://api.example.test/ | wc -c".to_owned()),
        (
            "upload",
            format!(
                "(yes '{LINE}' || true) | head -c {SIZE} | curl -fsS OPTIONS -T - https://api.example.test/"
            ),
        ),
    ] {
        let ours = rate(|| home.sh(&script.replace("OPTIONS", "")).ok());
        let peer = rate(|| {
            Running::start(home.program("sh").args(["-c", &script.replace("OPTIONS", &direct)]))
                .finish(b"")
                .ok()
        });
        println!(
            "| {direction} | {ours} | {peer} | {} | {} |",
            peak(home.pid("gateway")),
            peak(home.pid("dev"))
        );
    }
}

/// Times a transfer that prints how many bytes arrived, and checks that they all did.
fn rate(transfer: impl FnOnce() -> String) -> String {
    let start = Instant::now();
    assert_eq!(transfer().trim(), SIZE.to_string());
    format!("{:.0} MB/s", SIZE as f64 / 1e6 / start.elapsed().as_secs_f64())
}

fn peak(pid: i32) -> String {
    format!("{} MiB", kibibytes(pid, "VmHWM") >> 10)
}
