//! Request paths, and the patterns that match them.

use std::borrow::Cow;
use std::str::FromStr;

use compact_str::CompactString;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::readings::{self, MAX_READINGS, find_hazard, find_oddity, segments};
use crate::{Invalid, Reason, Refusal, text_type};

/// The characters that a client escapes in a path. Patterns are escaped the same way.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ');

/// A request's path without its query.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestPath {
    raw: String,
    /// What servers may take it for, including `raw` itself.
    readings: Vec<Vec<u8>>,
    /// What makes it *odd*, such as `/./`. A rule grants an odd path something only if it matches every reading.
    oddity: Option<&'static str>,
    /// Whether a reading has a `..` segment. Servers differ so much on those that it counts as any path at all.
    climbs: bool,
}

impl RequestPath {
    fn read(raw: &str) -> Self {
        let readings = readings::all(raw.as_bytes());
        let climbs = readings.iter().flat_map(|it| segments(it)).any(|name| name == b"..");
        let oddity = climbs.then_some("a '..' segment").or_else(|| find_oddity(raw.as_bytes()));
        Self { raw: raw.to_owned(), readings, oddity, climbs }
    }

    /// What servers may take it for, or `None` if that may be any path.
    pub(crate) fn readings(&self) -> Option<impl Iterator<Item = &[u8]>> {
        (!self.climbs).then(|| self.readings.iter().map(Vec::as_slice))
    }

    pub(crate) fn is_odd(&self) -> bool {
        self.oddity.is_some()
    }

    /// The refusal of an odd path whose readings `judge` treats differently.
    pub fn ambiguous(&self, judge: impl std::fmt::Display) -> Refusal {
        let oddity = self.oddity.unwrap_or("an escape");
        let detail = format!(
            "its path has {oddity}, which servers read in different ways, and {judge} covers only some of those"
        );
        Refusal::new(Reason::AmbiguousRequest, detail)
    }

    fn map(&self, change: impl Fn(&[u8]) -> Vec<u8>) -> Self {
        Self {
            raw: String::from_utf8_lossy(&change(self.raw.as_bytes())).into_owned(),
            readings: self.readings.iter().map(|it| change(it)).collect(),
            ..*self
        }
    }

    /// Every reading of the path in lower case.
    pub(crate) fn to_lowercase(&self) -> Self {
        self.map(<[u8]>::to_ascii_lowercase)
    }

    /// The path with `/shop/` in place of `/shop.git/`.
    pub(crate) fn without_git_suffix(&self) -> Self {
        self.map(|path| String::from_utf8_lossy(path).replace(".git/", "/").into())
    }

    /// The segments before the path becomes odd. With `..` no such start covers it, and it is returned whole.
    pub(crate) fn plain_start(&self, max_depth: usize) -> &str {
        if !self.is_odd() || self.climbs {
            return &self.raw;
        }
        let starts = self.raw.match_indices('/').take(max_depth).map(|(at, _)| &self.raw[..=at]);
        let plain = starts.take_while(|it| find_oddity(it.as_bytes()).is_none());
        plain.last().unwrap_or("/")
    }

    /// Whether the path matches `pattern`, given whether `raw` does, and a `test` of one reading.
    fn matches(
        &self,
        pattern: &str,
        reading: Reading,
        is_literal: bool,
        test: impl Fn(&[u8], &[u8]) -> bool,
    ) -> bool {
        let fits = |path: &[u8]| {
            test(path, pattern.as_bytes()) || test(path, &Cow::from(percent_decode_str(pattern)))
        };
        match reading {
            Reading::Any => is_literal || self.readings().is_none_or(|mut all| all.any(fits)),
            Reading::Literal if !self.is_odd() => is_literal,
            Reading::Literal => is_literal && self.readings().is_some_and(|mut all| all.all(fits)),
        }
    }

    fn has_segment(&self, name: &str) -> bool {
        let mut all = self.readings.iter().flat_map(|it| segments(it));
        all.any(|segment| segment.eq_ignore_ascii_case(name.as_bytes()))
    }

    /// Whether any server might take this for the path of a git push.
    pub fn names_receive_pack(&self) -> bool {
        self.has_segment("git-receive-pack")
    }

    /// Whether this could be one of the files in which a git repository keeps its refs.
    pub(crate) fn names_a_ref_file(&self) -> bool {
        ["refs", "packed-refs", "HEAD"].iter().any(|name| self.has_segment(name))
    }

    /// The path as it was received, which is also how it is forwarded.
    pub fn as_str(&self) -> &str {
        &self.raw
    }
}

impl FromStr for RequestPath {
    type Err = Invalid;

    fn from_str(raw: &str) -> Result<Self, Invalid> {
        let invalid = |problem| Err(Invalid(format!("the path has {problem}")));
        if !raw.starts_with('/') {
            return invalid("no leading slash");
        }
        let path = Self::read(raw);
        match find_hazard(raw.as_bytes()) {
            Some(hazard) => invalid(hazard),
            None if path.readings.len() > MAX_READINGS => invalid("too many levels of escapes"),
            None => Ok(path),
        }
    }
}

/// How a rule reads a request's path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// As it was received and, if it is odd, in every other way too. A rule that grants something must match so.
    Literal,
    /// As any server might decode it, so that `/%61dmin` cannot evade a block on `/admin`.
    Any,
}

/// An entry of a rule's `paths`, `exact_paths` or `path_prefixes`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct PathPattern(CompactString);
text_type!(PathPattern);

impl PathPattern {
    /// Whether `path` is this path or lies below it, by whole segments.
    pub(crate) fn contains(&self, path: &RequestPath, reading: Reading) -> bool {
        let test =
            |path: &[u8], stem: &[u8]| matches!(path.strip_prefix(stem), Some([] | [b'/', ..]));
        let stem = self.0.trim_end_matches('/');
        stem.is_empty()
            || path.matches(stem, reading, test(path.raw.as_bytes(), stem.as_bytes()), test)
    }

    /// Whether the literal `path` is this path or lies below it.
    pub fn covers(&self, path: &RequestPath) -> bool {
        self.contains(path, Reading::Literal)
    }

    /// Whether `path` is odd, and some server might take it for one that this covers.
    pub fn might_cover_odd(&self, path: &RequestPath) -> bool {
        path.is_odd() && self.contains(path, Reading::Any)
    }

    /// Whether `path` is exactly this path.
    pub(crate) fn equals(&self, path: &RequestPath, reading: Reading) -> bool {
        let test = |path: &[u8], stem: &[u8]| matches!(path.strip_prefix(stem), Some([] | [b'/']));
        path.matches(self.0.trim_end_matches('/'), reading, path.raw == self.0, test)
    }

    /// Whether `path` starts with this text.
    pub(crate) fn starts(&self, path: &RequestPath, reading: Reading) -> bool {
        let is_literal = path.raw.starts_with(self.as_str());
        self.0 == "/" || path.matches(&self.0, reading, is_literal, <[u8]>::starts_with)
    }

    /// Whether `path` ends with this text.
    pub(crate) fn ends(&self, path: &RequestPath, reading: Reading) -> bool {
        let test = |path: &[u8], end: &[u8]| path.strip_suffix(b"/").unwrap_or(path).ends_with(end);
        path.matches(self.0.trim_end_matches('/'), reading, path.raw.ends_with(self.as_str()), test)
    }

    pub(crate) fn to_lowercase(&self) -> Self {
        Self(self.0.to_ascii_lowercase())
    }

    /// The pattern with `/shop` in place of `/shop.git`.
    pub(crate) fn without_git_suffix(&self) -> Self {
        Self(self.0.strip_suffix(".git").unwrap_or(&self.0).replace(".git/", "/").into())
    }

    /// The prefix that one of a path's readings must have for this pattern to match at all.
    pub(crate) fn required_prefix(&self) -> Vec<u8> {
        percent_decode_str(self.0.trim_end_matches('/')).collect()
    }

    /// The shortest request path that the pattern matches.
    pub(crate) fn as_path(&self) -> RequestPath {
        RequestPath::read(&self.0)
    }
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let invalid = |why: &str| Invalid(format!("{text:?} cannot be a rule's path: {why}"));
        if text.contains(['?', '#']) {
            return Err(invalid("rules do not see the query or fragment"));
        }
        if text.contains('*') {
            return Err(invalid("paths have no wildcards, and /a covers all that is below /a"));
        }
        let escaped = utf8_percent_encode(text, ESCAPED).to_string();
        // A prefix may stop anywhere in a segment, as `/.` does for dotfiles.
        let completed =
            if escaped.ends_with("/.") { format!("{escaped}x") } else { escaped.clone() };
        let problem = (!text.starts_with('/'))
            .then_some("no leading slash")
            .or_else(|| find_oddity(completed.as_bytes()))
            .or_else(|| find_hazard(completed.as_bytes()));
        match problem {
            Some(problem) => Err(invalid(&format!("the path has {problem}"))),
            None => Ok(Self(escaped.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_whose_readings_cannot_be_listed_is_refused() {
        let nested = |levels| format!("/%{}41", "25".repeat(levels));
        for path in ["a", "/a%00", "/a%0d%0a", "/%u002e", "/%25u002e", &nested(63)] {
            assert!(path.parse::<RequestPath>().is_err(), "{path}");
        }
        nested(62).parse::<RequestPath>().unwrap();
    }

    #[test]
    fn an_odd_path_may_be_requested_but_is_no_pattern() {
        let paths = r"/a/../b /a/./b /a//b /a\b /a%5cb /a%zz /a% /%2e /a%2Eb /%252e /a%2f..%2fb /a/..;x/b /a%2f/b";
        for path in paths.split_whitespace() {
            assert!(path.parse::<RequestPath>().unwrap().is_odd(), "{path}");
            assert!(path.parse::<PathPattern>().is_err(), "{path}");
        }
    }

    #[test]
    fn ordinary_paths_are_kept_as_they_came() {
        for path in ["/", "/@scope%2fname", "/a.b/..c/.d", "/libstdc%2b%2b_1%7e2.deb", "/%C3%A9/"] {
            assert_eq!(path.parse::<RequestPath>().unwrap().as_str(), path);
        }
    }

    #[test]
    fn a_path_covers_whole_segments_and_only_a_block_sees_through_escapes() {
        let deep: PathPattern = "/a/b".parse().unwrap();
        assert!(deep.contains(&"/a;x/b".parse().unwrap(), Reading::Any));
        let pattern: PathPattern = "/app/".parse().unwrap();
        let contains = |path: &str, reading| pattern.contains(&path.parse().unwrap(), reading);
        assert!(contains("/app", Reading::Literal) && contains("/app/x", Reading::Literal));
        assert!(!contains("/app-secrets", Reading::Any));
        for disguised in ["/%61pp", "/app%2fx", "/app;v=1"] {
            assert!(contains(disguised, Reading::Any) && !contains(disguised, Reading::Literal));
        }
    }
}
