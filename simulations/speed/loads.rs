//! The loads that every route gets. Each checks that all of it was answered.

use crate::harness::HOST;
use crate::routes::Route;
use crate::servers::{LARGE, Site};

pub(crate) struct Load {
    pub(crate) name: &'static str,
    /// The least ratio to Squid that will do, and the goal.
    pub(crate) target: Option<[f64; 2]>,
    pub(crate) run: fn(&dyn Route) -> Figure,
}

#[derive(Clone, Copy)]
pub(crate) struct Figure {
    /// More is better.
    pub(crate) rate: f64,
    /// The 99th percentile of latency, in milliseconds.
    pub(crate) tail: Option<f64>,
}

pub(crate) const LOADS: [Load; 8] = [
    Load {
        name: "requests/s, 32 connections",
        target: Some([1.0, 1.5]),
        run: |route| hey(route, "-c 32"),
    },
    Load {
        name: "requests/s, one connection",
        target: Some([0.7, 1.0]),
        run: |route| hey(route, "-c 1"),
    },
    Load {
        name: "new TLS connections/s",
        target: Some([1.0, 1.5]),
        run: |route| hey(route, "-c 32 -disable-keepalive"),
    },
    Load {
        name: "download MB/s",
        target: Some([1.0, 1.5]),
        run: |route| curl(route, "download", "--http1.1 $URL/large"),
    },
    Load {
        name: "scanned upload MB/s",
        target: Some([0.5, 1.0]),
        run: |route| curl(route, "upload", "--http1.1 -T $LARGE $URL/up/large"),
    },
    Load {
        name: "download MB/s, HTTP/2 if offered",
        target: None,
        run: |route| curl(route, "download", "$URL/large"),
    },
    Load {
        name: "git clones/s",
        target: None,
        run: |route| {
            job(
                route,
                "/usr/bin/git -c http.sslCAInfo=$CA -c http.proxy=${PROXY#-x } clone -q $URL/repository.git .; test -s README.md",
            )
        },
    },
    Load { name: "npm installs/s", target: None, run: |route| job(route, NPM_INSTALL) },
];

const PACKAGES: usize = 100;
const NPM_INSTALL: &str = r#"curl -fsS --cacert $CA $PROXY $URL/npm/package.json >package.json
    npm_config_https_proxy=${PROXY#-x } npm install --loglevel error >&2 --no-audit --no-update-notifier --cafile $CA --noproxy none.test \
        --cache cache --registry $URL/npm/${URL#https://}/
    test "$(ls node_modules | wc -l)" = 100"#;

/// Gives nginx a repository of this project's files and a registry of packages of 64 KiB.
pub(crate) fn mirror(site: &Site, port: u16) {
    site.sh(&format!(
        r#"git clone -q --bare --no-local {} www/repository.git; git -C www/repository.git update-server-info
        mkdir www/npm package; cd www/npm; hosts="localhost:{port} {HOST}"; mkdir $hosts; needs=
        for n in $(seq {PACKAGES}); do
            about="\"name\": \"part-$n\", \"version\": \"1.0.0\""; needs="$needs${{needs:+,}} \"part-$n\": \"1.0.0\""
            echo "{{$about}}" >../../package/package.json
            dd if=../large of=../../package/index.js bs=64K skip=$n count=1 status=none; tar -czf part-$n.tgz -C ../.. package
            for host in $hosts; do
                echo "{{$about, \"versions\": {{\"1.0.0\": {{$about, \"dist\": {{\"tarball\": \"https://$host/npm/part-$n.tgz\"}}}}}}}}" >$host/part-$n
            done
        done
        echo "{{\"dependencies\": {{$needs}}}}" >package.json"#,
        crate::servers::workspace().display()
    ));
}

fn hey(route: &dyn Route, options: &str) -> Figure {
    let report = route.sh(&format!("hey -z 3s {options} $PROXY $URL/small"));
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
    let report = route.sh(&format!("curl -fsS --cacert $CA $PROXY -o /dev/null -w '%{{size_{direction}}} %{{time_total}}' {arguments}"));
    let (size, seconds) = report.split_once(' ').unwrap();
    assert_eq!(size, LARGE.to_string());
    Figure { rate: LARGE as f64 / 1e6 / seconds.parse::<f64>().unwrap(), tail: None }
}

/// Times `script` in an empty folder in memory.
fn job(route: &dyn Route, script: &str) -> Figure {
    let nanoseconds = route.sh(&format!(
        "folder=$(mktemp -dp /dev/shm); cd $folder; unset GIT_SSL_CAINFO; start=$(date +%s%N); {script}; echo $(($(date +%s%N) - start)); rm -rf $folder"
    ));
    Figure { rate: 1e9 / nanoseconds.trim().parse::<f64>().unwrap(), tail: None }
}
