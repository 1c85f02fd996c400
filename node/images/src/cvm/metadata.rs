//! An image's CycloneDX bill of materials and SLSA provenance. Neither holds a time or a path, so
//! both are reproducible, like the image.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::lock::{Lock, Pin};

const CRATES: &str = include_str!("../../../../Cargo.lock");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Build tools are marked as excluded. Every crate in `Cargo.lock` is listed, even test-only ones.
pub(super) fn bill_of_materials(id: &str, lock: &Lock, binary: &str) -> Value {
    let packages = lock.pins().iter().map(|pin| {
        json!({
            "type": "library",
            "name": pin.name,
            "version": pin.version,
            "purl": purl(pin),
            "scope": if pin.sets == "tools" { "excluded" } else { "required" },
            "hashes": [{"alg": pin.algorithm.replace("sha", "SHA-"), "content": pin.digest}],
            "properties": [{"name": "umbra:sets", "value": pin.sets}],
        })
    });
    let locked: toml::Table = CRATES.parse().unwrap_or_default();
    let crates = locked.get("package").and_then(|it| it.as_array()).into_iter().flatten().filter_map(|it| {
        let [name, version, checksum] = ["name", "version", "checksum"].map(|key| it.get(key)?.as_str());
        let purl = format!("pkg:cargo/{}@{}", name?, encoded(version?));
        let hashes = json!([{"alg": "SHA-256", "content": checksum?}]);
        Some(json!({"type": "library", "name": name, "version": version, "purl": purl, "hashes": hashes}))
    });
    let umbra = json!({
        "type": "application",
        "name": "umbra",
        "version": VERSION,
        "hashes": [{"alg": "SHA-256", "content": binary}],
        "components": crates.collect::<Vec<_>>(),
    });
    json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": {"type": "operating-system", "name": id, "version": VERSION}},
        "components": packages.chain([umbra]).collect::<Vec<_>>(),
    })
}

/// An unsigned in-toto statement about `files`, which maps each name to its SHA-256.
pub(super) fn provenance(files: &BTreeMap<&str, String>, lock: &Lock, binary: &str) -> Value {
    let subjects =
        files.iter().map(|(name, digest)| json!({"name": name, "digest": {"sha256": digest}}));
    let packages = lock
        .pins()
        .iter()
        .map(|pin| json!({"uri": purl(pin), "digest": {&pin.algorithm: pin.digest}}));
    json!({
        "_type": "https://in-toto.io/Statement/v1",
        "subject": subjects.collect::<Vec<_>>(),
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "urn:umbra:image-build-cvm:1",
                "externalParameters": {
                    "umbra": {"version": VERSION, "digest": {"sha256": binary}},
                    "lock": {"digest": {"sha256": files.get(super::image::LOCK)}},
                },
                "resolvedDependencies": packages.collect::<Vec<_>>(),
            },
            "runDetails": {"builder": {"id": "urn:umbra:image-build-cvm"}},
        },
    })
}

fn purl(Pin { kind, name, version, .. }: &Pin) -> String {
    let space = if kind == "deb" { "deb/debian" } else { kind };
    format!("pkg:{space}/{}@{}", encoded(name), encoded(version))
}

fn encoded(part: &str) -> String {
    part.replace('@', "%40").replace('+', "%2B")
}
