//! Fuzzers for the parsers that Umbra has of its own. `scripts/fuzz` runs them.
//!
//! Each module has `seeds`, which makes some good inputs, and `check`, which panics if an input
//! breaks a property and otherwise says whether the parser took it.

#![cfg(fuzzing)]
#![allow(clippy::unwrap_used, reason = "a panic is how a fuzzer reports")]

pub mod dns;
pub mod evidence;
pub mod hosts;
mod input;
pub mod masker;
pub mod messages;
pub mod profiles;
pub mod records;
pub mod reshape;
mod samples;
pub mod scanner;
pub mod stores;
pub mod streams;
pub mod tickets;

/// Writes the seeds into the folder `UMBRA_CORPUS`, if that is set.
pub fn sow(seeds: fn() -> Vec<Vec<u8>>, check: fn(&[u8]) -> bool) {
    let Some(corpus) = std::env::var_os("UMBRA_CORPUS") else { return };
    for (number, seed) in seeds().iter().enumerate() {
        // A seed that has fallen behind its format would leave the fuzzer at the parser's door.
        assert!(check(seed), "seed {number} is refused: {}", seed.escape_ascii());
        std::fs::write(std::path::Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}
