//! The loads that every route gets. Each checks that all of it was answered.

use crate::mirror::PACKAGES;
use crate::routes::Route;
use crate::servers::LARGE;

pub(crate) struct Load {
    pub(crate) name: &'static str,
    pub(crate) run: fn(&dyn Route) -> Figure,
}

#[derive(Clone, Copy)]
pub(crate) struct Figure {
    /// More is better.
    pub(crate) rate: f64,
    /// The 99th percentile of latency, in milliseconds.
    pub(crate) tail: Option<f64>,
}

pub(crate) const LOADS: [Load; 9] = [
    Load { name: "requests/s, 32 connections", run: |route| hey(route, "-c 32") },
    Load { name: "requests/s, one connection", run: |route| hey(route, "-c 1") },
    Load { name: "new TLS connections/s", run: |route| hey(route, "-c 32 -disable-keepalive") },
    Load { name: "download MB/s", run: |route| curl(route, "download", "--http1.1 $URL/large") },
    Load {
        name: "scanned upload MB/s",
        run: |route| curl(route, "upload", "--http1.1 -T large $URL/up/large"),
    },
    Load {
        name: "download MB/s, HTTP/2 if offered",
        run: |route| curl(route, "download", "$URL/large"),
    },
    Load { name: "`npm install`/s", run: |route| install(route, NPM_INSTALL) },
    Load { name: "`uv pip install`/s", run: |route| install(route, UV_INSTALL) },
    Load {
        name: "large `git clone`/s",
        run: |route| job(route, "git clone -q $URL/repository.git .; test -s file-aaaa"),
    },
];

/// Each prints the packages that it has installed.
const NPM_INSTALL: &str = "curl -fsS --cacert $CA $URL/npm/package.json >package.json
    npm install --loglevel error >&2 --no-audit --no-update-notifier --cache cache --registry $URL/npm/${URL#https://}/
    ls node_modules";
const UV_INSTALL: &str = "uv pip install -q --cache-dir cache --target . --index-url $URL/pypi $(seq -f part%g $PACKAGES)
    ls *.py";

fn install(route: &dyn Route, script: &str) -> Figure {
    job(route, &format!("PACKAGES={PACKAGES}; test $({{ {script}; }} | wc -l) = $PACKAGES"))
}

fn hey(route: &dyn Route, options: &str) -> Figure {
    let report =
        route.sh(&format!("./hey -z 3s {options} ${{https_proxy:+-x $https_proxy}} $URL/small"));
    let after = |label: &str| {
        Some(report.split_once(label)?.1.split_whitespace().next()?.parse::<f64>().unwrap())
    };
    let statuses = report.split_once("Status code distribution:").unwrap().1;
    assert!(statuses.matches('[').count() == 1 && statuses.contains("[200]"), "{report}");
    Figure {
        rate: after("Requests/sec:").unwrap(),
        tail: after("99% in").map(|seconds| seconds * 1e3),
    }
}

fn curl(route: &dyn Route, direction: &str, arguments: &str) -> Figure {
    let report = route.sh(&format!(
        "curl -fsS --cacert $CA -o /dev/null -w '%{{size_{direction}}} %{{time_total}}' {arguments}"
    ));
    let (size, seconds) = report.split_once(' ').unwrap();
    assert_eq!(size, LARGE.to_string());
    Figure { rate: LARGE as f64 / 1e6 / seconds.parse::<f64>().unwrap(), tail: None }
}

/// Times `script` in an empty folder in memory.
fn job(route: &dyn Route, script: &str) -> Figure {
    let nanoseconds = route.sh(&format!(
        "folder=$(mktemp -dp /dev/shm); cd $folder; start=$(date +%s%N); {script}; echo $(($(date +%s%N) - start)); rm -rf $folder"
    ));
    Figure { rate: 1e9 / nanoseconds.trim().parse::<f64>().unwrap(), tail: None }
}
