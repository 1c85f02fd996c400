//! The only source of randomness. It also replaces the kernel's, so that keys, nonces and hash maps
//! depend only on the seed.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

thread_local!(static RNG: RefCell<Option<StdRng>> = const { RefCell::new(None) });

pub(crate) fn seed(seed: u64) {
    RNG.set(Some(StdRng::seed_from_u64(seed)));
}

pub(crate) fn within(range: Range<u64>) -> u64 {
    RNG.with_borrow_mut(|rng| rng.as_mut().unwrap().random_range(range))
}

pub(crate) fn below(end: usize) -> usize {
    within(0..end as u64) as usize
}

pub(crate) fn one_in(n: usize) -> bool {
    below(n) == 0
}

pub(crate) fn milliseconds(range: Range<u64>) -> Duration {
    Duration::from_millis(within(range))
}

pub(crate) fn pick<T>(among: impl IntoIterator<Item = T>) -> Option<T> {
    let mut among = Vec::from_iter(among);
    (!among.is_empty()).then(|| among.swap_remove(below(among.len())))
}

/// Replaces the C library's function, which both std and the `getrandom` crate call.
#[expect(unsafe_code, reason = "nothing else reaches the keys of std's hash maps")]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, flags: u32) -> isize {
    RNG.with_borrow_mut(|rng| match rng {
        Some(rng) if length > 0 => {
            // SAFETY: the caller lends `length` bytes at `buffer`, which are zeroed before use.
            rng.fill_bytes(unsafe {
                buffer.write_bytes(0, length);
                std::slice::from_raw_parts_mut(buffer, length)
            });
            length as isize
        }
        // SAFETY: the caller's arguments are passed on unchanged.
        _ => unsafe { libc::syscall(libc::SYS_getrandom, buffer, length, flags) as isize },
    })
}
