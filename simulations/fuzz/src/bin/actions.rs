#![no_main]

use umbra_fuzz::actions::{check, seeds};

libfuzzer_sys::fuzz_target!(init: umbra_fuzz::write_seeds(seeds, check), |input: &[u8]| {
    check(input);
});
