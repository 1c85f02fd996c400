//! Unambiguous request paths, and the patterns that match them.

use std::str::FromStr;

use compact_str::CompactString;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{Invalid, text_type};

/// The characters that a client escapes in a path. Patterns are escaped the same way.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ');

/// A request's path without its query. Parsing refuses paths that servers could resolve
/// differently, such as `/a/../b`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestPath {
    raw: String,
    decoded: Vec<u8>,
    /// Decoded, and without the `;parameters` that some servers drop from each segment.
    without_parameters: Vec<u8>,
}

impl RequestPath {
    fn read(raw: &str) -> Self {
        let decoded: Vec<u8> = percent_decode_str(raw).collect();
        let names: Vec<&[u8]> = segment_names(&decoded).collect();
        Self { raw: raw.to_owned(), without_parameters: names.join(&b'/'), decoded }
    }

    /// The decoded path, with and without `;parameters`.
    pub(crate) fn decodings(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&*self.decoded)
            .chain((self.without_parameters != self.decoded).then_some(&*self.without_parameters))
    }

    /// Every reading of the path in lower case.
    pub(crate) fn to_lowercase(&self) -> Self {
        Self {
            raw: self.raw.to_ascii_lowercase(),
            decoded: self.decoded.to_ascii_lowercase(),
            without_parameters: self.without_parameters.to_ascii_lowercase(),
        }
    }

    /// The decoded path, with `/shop/` in place of `/shop.git/`.
    pub(crate) fn without_git_suffix(&self) -> Self {
        let bare = String::from_utf8_lossy(&self.without_parameters).replace(".git/", "/");
        Self { decoded: bare.clone().into(), without_parameters: bare.clone().into(), raw: bare }
    }

    fn has_segment(&self, name: &str) -> bool {
        segment_names(&self.decoded).any(|segment| segment.eq_ignore_ascii_case(name.as_bytes()))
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
        let path = Self::read(raw);
        let problem = match raw.starts_with('/') {
            true => [raw.as_bytes(), &path.decoded, &path.without_parameters]
                .into_iter()
                .find_map(ambiguity),
            false => Some("no leading slash"),
        };
        match problem {
            Some(problem) => Err(Invalid(format!("the path has {problem}"))),
            None => Ok(path),
        }
    }
}

fn segment_names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|b| *b == b'/').filter_map(|segment| segment.split(|b| *b == b';').next())
}

fn ambiguity(path: &[u8]) -> Option<&'static str> {
    if segment_names(path).any(|name| name == b"." || name == b"..") {
        return Some("a '.' or '..' segment");
    }
    (0..path.len()).find_map(|at| match &path[at..] {
        [b'/', b'/', ..] => Some("a doubled slash"),
        [b'\\', ..] => Some("a backslash"),
        [byte, ..] if byte.is_ascii_control() => Some("a control character"),
        [b'%', b'2', b'e' | b'E', ..] => Some("an escaped dot"),
        [b'%', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => None,
        [b'%', ..] => Some("a bad escape"),
        _ => None,
    })
}

/// How a rule reads a request's path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// As it was received. A rule that grants something must match this reading.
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
        let stem = self.0.trim_end_matches('/');
        let rest = path.raw.strip_prefix(stem);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            || (reading == Reading::Any
                && decoded_suffixes(stem, path).any(|rest| matches!(rest, [] | [b'/', ..])))
    }

    /// Whether the literal `path` is this path or lies below it.
    pub fn covers(&self, path: &RequestPath) -> bool {
        self.contains(path, Reading::Literal)
    }

    /// Whether `path` is exactly this path.
    pub(crate) fn equals(&self, path: &RequestPath, reading: Reading) -> bool {
        let stem = self.0.trim_end_matches('/');
        path.raw == self.0
            || (reading == Reading::Any
                && decoded_suffixes(stem, path).any(|rest| matches!(rest, [] | [b'/'])))
    }

    /// Whether `path` starts with this text.
    pub(crate) fn starts(&self, path: &RequestPath, reading: Reading) -> bool {
        path.raw.starts_with(self.as_str())
            || (reading == Reading::Any && decoded_suffixes(&self.0, path).next().is_some())
    }

    /// Whether `path` ends with this text.
    pub(crate) fn ends(&self, path: &RequestPath, reading: Reading) -> bool {
        let ends_decoded = |decoded: &[u8]| {
            decoded.strip_suffix(b"/").unwrap_or(decoded).ends_with(&self.required_prefix())
        };
        path.raw.ends_with(self.as_str())
            || (reading == Reading::Any && path.decodings().any(ends_decoded))
    }

    pub(crate) fn to_lowercase(&self) -> Self {
        Self(self.0.to_ascii_lowercase())
    }

    /// The pattern with `/shop` in place of `/shop.git`.
    pub(crate) fn without_git_suffix(&self) -> Self {
        Self(self.0.strip_suffix(".git").unwrap_or(&self.0).replace(".git/", "/").into())
    }

    /// The prefix that one of a path's decodings must have for this pattern to match at all.
    pub(crate) fn required_prefix(&self) -> Vec<u8> {
        percent_decode_str(self.0.trim_end_matches('/')).collect()
    }

    /// The shortest request path that the pattern matches.
    pub(crate) fn as_path(&self) -> RequestPath {
        RequestPath::read(&self.0)
    }
}

/// What follows `stem` in each decoded reading of `path` that starts with it.
fn decoded_suffixes<'a>(stem: &'a str, path: &'a RequestPath) -> impl Iterator<Item = &'a [u8]> {
    let stem = std::borrow::Cow::from(percent_decode_str(stem));
    path.decodings().filter_map(move |reading| reading.strip_prefix(&*stem))
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let invalid = |why: &str| Invalid(format!("{text:?} can match no request: {why}"));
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
        completed.parse::<RequestPath>().map_err(|why| invalid(&why.0))?;
        Ok(Self(escaped.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ambiguous_paths_are_refused() {
        let paths = r"a /a/../b /a/. /a//b /a\b /a%5cb /a%00 /a%0d%0a /a%zz /a% /%2e /a%2Eb /%252e
            /a%2f..%2fb /a/..;x/b /a%2f/b";
        for path in paths.split_whitespace() {
            assert!(path.parse::<RequestPath>().is_err(), "{path}");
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
