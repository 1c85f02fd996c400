//! Checking that a link from a sandbox does not escape the copied folder.

use std::collections::VecDeque;

use bstr::{BStr, BString, ByteSlice};

use crate::paths::{is_dot_git, join, parent};

/// The most links that are followed to resolve one target.
const MAX_LINKS: usize = 8;

/// Whether a link from `link` to `target` resolves inside the copy's root and outside any `.git`. `link_at`
/// returns the target of any other link on the way.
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
        // `..` is allowed only at the start of a target. After a name, as in `a/..`, `a` might be a link.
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
