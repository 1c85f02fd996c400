//! Fuzzers for Umbra's own parsers. `scripts/fuzz` runs them.
//!
//! Each module has `seeds`, which makes some valid inputs, and `check`, which panics if an input
//! violates a property, and otherwise returns whether the parser accepted the input.

#![cfg(fuzzing)]
#![allow(clippy::unwrap_used, reason = "a panic is how a fuzzer reports")]

pub mod actions;
pub mod dns;
pub mod evidence;
pub mod hosts;
mod input;
pub mod masker;
pub mod messages;
pub mod mutator;
pub mod profiles;
pub mod records;
mod samples;
pub mod scanner;
pub mod stores;
pub mod streams;
pub mod tickets;

/// Writes the seeds into the folder `UMBRA_CORPUS`, if that is set.
pub fn write_seeds(seeds: fn() -> Vec<Vec<u8>>, check: fn(&[u8]) -> bool) {
    let Some(corpus) = std::env::var_os("UMBRA_CORPUS") else { return };
    for (number, seed) in seeds().iter().enumerate() {
        // If the format has changed and the parser rejects a seed, the fuzzer would explore only the
        // error paths.
        assert!(check(seed), "seed {number} is refused: {}", seed.escape_ascii());
        std::fs::write(std::path::Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}
