//! What the built-in patterns find in ordinary text: the sources of this project's dependencies.
#![allow(clippy::unwrap_used, reason = "a benchmark stops at the first thing that goes wrong")]

#[allow(dead_code, reason = "the tests' harness, of which a part is needed")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use umbra_rules::Policy;

fn main() {
    let metadata = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--locked"])
        .output()
        .unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let packages = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|package| !package["source"].is_null());
    let folders: Vec<&Path> = packages
        .map(|it| Path::new(it["manifest_path"].as_str().unwrap()).parent().unwrap())
        .collect();

    let scanner = Policy::compose(&[]).scanner(&"example.test".parse().unwrap());
    let mut files = 0;
    let mut bytes = 0;
    let mut found = BTreeMap::<String, Vec<PathBuf>>::new();
    for folder in &folders {
        for path in harness::files_in(folder).into_iter().filter(|path| path.is_file()) {
            let text = std::fs::read(&path).unwrap();
            let mut scan = scanner.stream();
            (files, bytes) = (files + 1, bytes + text.len());
            if let Err(refusal) = scan.push(&text).and_then(|_| scan.finish()) {
                let shown = path.strip_prefix(folder.parent().unwrap()).unwrap().to_owned();
                found.entry(refusal.rule.unwrap().id.to_string()).or_default().push(shown);
            }
        }
    }
    println!("{} packages, {files} files, {} MB", folders.len(), bytes / 1_000_000);
    for (pattern, paths) in found {
        println!("\n{pattern} matches in {} files:", paths.len());
        paths.iter().for_each(|path| println!("  {}", path.display()));
    }
}
