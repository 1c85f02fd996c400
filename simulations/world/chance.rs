//! The one source of randomness: the story's, and in place of the kernel's that of keys, nonces
//! and hash maps.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

thread_local!(static DICE: RefCell<Option<StdRng>> = const { RefCell::new(None) });

pub(crate) fn seed(seed: u64) {
    DICE.set(Some(StdRng::seed_from_u64(seed)));
}

pub(crate) fn within(range: Range<u64>) -> u64 {
    DICE.with_borrow_mut(|dice| dice.as_mut().unwrap().random_range(range))
}

pub(crate) fn below(end: usize) -> usize {
    within(0..end as u64) as usize
}

pub(crate) fn one_in(odds: usize) -> bool {
    below(odds) == 0
}

pub(crate) fn milliseconds(range: Range<u64>) -> Duration {
    Duration::from_millis(within(range))
}

pub(crate) fn pick<T>(among: impl IntoIterator<Item = T>) -> Option<T> {
    let mut among = Vec::from_iter(among);
    (!among.is_empty()).then(|| among.swap_remove(below(among.len())))
}

/// Takes the place of the C library's function, which std and the `getrandom` crate both call.
#[expect(unsafe_code, reason = "nothing else reaches the keys of std's hash maps")]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, flags: u32) -> isize {
    DICE.with_borrow_mut(|dice| match dice {
        Some(dice) if length > 0 => {
            // SAFETY: the caller lends `length` bytes at `buffer`, which are zeroed before use.
            dice.fill_bytes(unsafe {
                buffer.write_bytes(0, length);
                std::slice::from_raw_parts_mut(buffer, length)
            });
            length as isize
        }
        // SAFETY: the arguments go on as they came.
        _ => unsafe { libc::syscall(libc::SYS_getrandom, buffer, length, flags) as isize },
    })
}
