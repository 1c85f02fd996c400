//! Git LFS, which stores large files outside git's objects and commits a small pointer to each.

use std::collections::BTreeSet;

use bstr::ByteSlice;

use super::{Git, is_oid, lines};
use crate::Result;

/// The LFS specification requires a pointer to be smaller than this.
const MAX_POINTER: u64 = 1024;
/// How many possible pointers are read into memory at once.
const BATCH: usize = 20_000;

/// Finds the LFS pointers among `objects`, the output of `rev-list --objects`, and returns their LFS ids.
pub(crate) fn reachable_lfs_objects(git: &Git, objects: &[u8]) -> Result<BTreeSet<String>> {
    let oids = objects.lines().filter_map(|line| line.split_str(" ").next());
    let described = git.run_with_input(&["cat-file", "--batch-check"], &lines(oids))?;
    let small_blobs = Vec::from_iter(described.lines().filter_map(|line| {
        let (oid, size) = line.split_once_str(" blob ")?;
        (size.to_str().ok()?.parse::<u64>().ok()? < MAX_POINTER).then_some(oid)
    }));
    let mut found = BTreeSet::new();
    for batch in small_blobs.chunks(BATCH) {
        let contents = git.run_with_input(&["cat-file", "--batch"], &lines(batch))?;
        let named = contents.lines().filter_map(|line| line.strip_prefix(b"oid sha256:"));
        found.extend(named.filter(|oid| is_oid(oid)).map(|oid| oid.to_str_lossy().into_owned()));
    }
    Ok(found)
}

/// An object's path below `lfs/objects`. `oid` must have passed `is_oid`.
pub(crate) fn lfs_object_path(oid: &str) -> String {
    format!("{}/{}/{oid}", &oid[..2], &oid[2..4])
}
