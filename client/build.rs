//! Makes a new file in `catalog/` rebuild the crate, which embeds that folder.

fn main() {
    println!("cargo::rerun-if-changed=catalog");
}
