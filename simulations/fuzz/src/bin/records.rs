#![no_main]

use umbra_fuzz::records::{check, seeds};

libfuzzer_sys::fuzz_target!(init: umbra_fuzz::write_seeds(seeds, check), |input: &[u8]| {
    check(input);
});

libfuzzer_sys::fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
    match umbra_fuzz::mutator::history(&input[..size], seed) {
        Some(history) if history.len() <= max_size => {
            input[..history.len()].copy_from_slice(&history);
            history.len()
        }
        _ => libfuzzer_sys::fuzzer_mutate(input, size, max_size),
    }
});
