//! Where a link from a sandbox leads.

use std::collections::VecDeque;

use bstr::{BStr, BString, ByteSlice};

use crate::paths::{is_dot_git, join, parent};

/// How many links may lead through each other.
const MAX_LINKS: usize = 8;

/// Whether a link at `link` leads to somewhere in the copy's folder, and not into git's. `link_at` gives
/// the target of each link on the way.
pub(super) fn stays_inside(
    link: &BStr,
    target: &[u8],
    link_at: impl Fn(&BStr) -> Option<BString>,
) -> bool {
    let mut at = BString::from(link);
    let mut target = BString::from(target);
    let mut rest = VecDeque::new();
    for _ in 0..MAX_LINKS {
        at = parent(&at).into();
        let mut names =
            target.split_str("/").filter(|name| !matches!(*name, b"" | b".")).peekable();
        // A target may go up only at its start, where the folders are known to be real ones.
        while !at.is_empty() && names.next_if(|name| *name == b"..").is_some() {
            at = parent(&at).into();
        }
        rest = names.map(BString::from).chain(rest).collect();
        if target.starts_with(b"/") || rest.iter().any(|name| name == ".." || is_dot_git(name)) {
            return false;
        }
        let next = std::iter::from_fn(|| rest.pop_front()).find_map(|name| {
            at = join(&at, &name);
            link_at(at.as_ref())
        });
        let Some(next) = next else { return true };
        target = next;
    }
    false
}
