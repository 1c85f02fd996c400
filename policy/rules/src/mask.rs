//! Hiding secrets that come back in a response.

use std::ops::Range;
use std::sync::Arc;

use data_encoding::BASE64_NOPAD;
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use zeroize::Zeroizing;

use crate::{Injection, SecretValue};

const URL_ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The strings to hide: each secret as it was sent, and as JSON, URLs or base64 would echo it.
/// Every byte of a match becomes `*`, so lengths and offsets are preserved.
pub struct Mask {
    texts: Vec<Zeroizing<String>>,
    finders: Vec<Finder<'static>>,
}

impl Mask {
    /// The mask for these secrets, each with the injections that might have sent it.
    pub fn new<'a>(
        secrets: impl IntoIterator<Item = (&'a SecretValue, Vec<&'a Injection>)>,
    ) -> Self {
        let mut texts = Vec::new();
        for (secret, injections) in secrets {
            let plain = secret.expose().trim();
            texts.extend(spellings(plain));
            for offset in 0..3 {
                texts.extend(within_base64(plain, offset).iter().flat_map(|it| spellings(it)));
            }
            for header in injections.into_iter().map(|injection| injection.fill(secret)) {
                let basic = header.strip_prefix("Basic ").map(|text| text.trim_end_matches('='));
                texts.extend(basic.into_iter().flat_map(spellings));
            }
        }
        Self::of(texts)
    }

    fn of(mut texts: Vec<Zeroizing<String>>) -> Self {
        texts.retain(|text| !text.is_empty());
        texts.sort_unstable_by(|a, b| a.cmp(b));
        texts.dedup();
        let finders = texts.iter().map(|text| Finder::new(text.as_bytes()).into_owned()).collect();
        Self { texts, finders }
    }

    /// The union of both masks, or `None` if this mask already covers `other`.
    pub fn widened_by(&self, other: &Self) -> Option<Self> {
        let is_known =
            |text: &Zeroizing<String>| self.texts.binary_search_by(|it| it.cmp(text)).is_ok();
        let is_wider = !other.texts.iter().all(is_known);
        is_wider.then(|| Self::of([&self.texts[..], &other.texts].concat()))
    }

    /// The furthest that a match can extend beyond one of its bytes: the longest length minus one.
    pub fn reach(&self) -> usize {
        self.texts.iter().map(|text| text.len() - 1).max().unwrap_or(0)
    }

    /// Every match in `bytes`, including overlapping ones.
    fn find(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let matches = self.finders.iter().flat_map(|finder| {
            let from = move |start: usize| Some(start + finder.find(&bytes[start..])?);
            std::iter::successors(from(0), move |at| from(at + 1))
                .map(|at| at..at + finder.needle().len())
        });
        matches.collect()
    }

    /// `bytes` with every match hidden, or `None` if there is no match.
    pub fn apply(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut masked: Option<Vec<u8>> = None;
        for found in self.find(bytes) {
            masked.get_or_insert_with(|| bytes.to_vec())[found].fill(b'*');
        }
        masked
    }

    /// Whether a header's name contains a secret. Case is ignored, because names arrive lowercased.
    pub fn is_in_name(&self, name: &str) -> bool {
        self.texts.iter().any(|text| {
            let mut windows = name.as_bytes().windows(text.len());
            windows.any(|window| window.eq_ignore_ascii_case(text.as_bytes()))
        })
    }

    /// The length of the run of non-control bytes that ends `bytes`, capped at [`Self::reach`].
    fn trailing_text(&self, bytes: &[u8]) -> usize {
        bytes.iter().rev().take(self.reach()).take_while(|byte| !byte.is_ascii_control()).count()
    }

    /// The length of the longest suffix of `bytes` that is the start of a secret.
    fn partial_match(&self, bytes: &[u8]) -> usize {
        let longest = |text: &[u8]| {
            let starts = bytes.len().saturating_sub(text.len() - 1)..bytes.len();
            let mut tails = starts.filter(|at| bytes[*at] == text[0]).map(|at| &bytes[at..]);
            tails.find(|tail| text.starts_with(tail)).map_or(0, <[u8]>::len)
        };
        self.texts.iter().map(|text| longest(text.as_bytes())).max().unwrap_or(0)
    }
}

/// `text` itself, and as JSON and URLs would echo it.
fn spellings(text: &str) -> [Zeroizing<String>; 4] {
    let json = text.replace('\\', "\\\\").replace('"', "\\\"");
    let url = utf8_percent_encode(text, URL_ESCAPED).to_string();
    [text.to_owned(), json.replace('/', "\\/"), json, url].map(Zeroizing::new)
}

/// The base64 characters that depend only on `text`, when `offset` bytes precede it. Returns `None`
/// if they are so few that other text would match by chance.
fn within_base64(text: &str, offset: usize) -> Option<Zeroizing<String>> {
    let shifted = Zeroizing::new([&[0; 2][..offset], text.as_bytes()].concat());
    let encoded = Zeroizing::new(BASE64_NOPAD.encode(&shifted));
    let own = encoded.get((offset * 4).div_ceil(3)..shifted.len() * 4 / 3)?;
    (own.len() >= 8).then(|| own.to_owned().into())
}

/// Masks a stream, wherever its chunks are split.
///
/// It holds back the trailing text of each chunk, whether or not that text starts a secret. If it
/// held back only real prefixes, a sandbox could guess a secret byte by byte from the chunk sizes.
pub struct Masker {
    mask: Arc<Mask>,
    held: Vec<u8>,
    /// How many of the held bytes are the rest of a match that has already been found.
    hidden: usize,
}

impl Masker {
    /// Starts a stream.
    pub fn new(mask: Arc<Mask>) -> Self {
        Self { mask, held: Vec::new(), hidden: 0 }
    }

    /// Switches to a mask that hides more.
    pub fn widen(&mut self, mask: Arc<Mask>) {
        self.mask = mask;
    }

    /// Adds `chunk`, and returns the bytes that may be forwarded. `None` means `chunk`, unchanged.
    pub fn push(&mut self, chunk: &[u8]) -> Option<Vec<u8>> {
        if self.held.is_empty() && self.mask.trailing_text(chunk) == 0 {
            return self.mask.apply(chunk);
        }
        self.held.extend_from_slice(chunk);
        Some(self.release(self.held.len() - self.mask.trailing_text(&self.held)))
    }

    /// Whether any bytes are held back, which [`Masker::flush_on_pause`] might release.
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Releases the held bytes, except a real prefix of a secret. Call it when the stream pauses.
    pub fn flush_on_pause(&mut self) -> Vec<u8> {
        self.release(self.held.len() - self.mask.partial_match(&self.held))
    }

    /// Releases all held bytes, at the end of the stream or of a message.
    pub fn finish(&mut self) -> Vec<u8> {
        self.release(self.held.len())
    }

    fn release(&mut self, ready: usize) -> Vec<u8> {
        let found = self.mask.find(&self.held);
        let rest = self.held[ready..].to_vec();
        let mut out = std::mem::replace(&mut self.held, rest);
        out.truncate(ready);
        out[..self.hidden.min(ready)].fill(b'*');
        for Range { start, end } in found.into_iter().filter(|it| it.start < ready) {
            out[start..end.min(ready)].fill(b'*');
            self.hidden = self.hidden.max(end);
        }
        self.hidden = self.hidden.saturating_sub(ready);
        out
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn mask(secret: &str, extra: &str) -> Arc<Mask> {
        let injection: Injection = serde_json::from_str(&format!(
            r#"{{"match": {{"host": "a"}}, "header": "x", "value_from": {{"user_secret": "s"}}{extra}}}"#
        ))
        .unwrap();
        Arc::new(Mask::new([(&SecretValue::new(secret.into()).unwrap(), vec![&injection])]))
    }

    #[test]
    fn the_result_does_not_depend_on_how_the_stream_is_cut() {
        let mask = mask("abab", "");
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let text: Vec<u8> = (0..30).map(|_| b"aabbc"[rng.random_range(0..5)]).collect();
            let mut masker = Masker::new(mask.clone());
            let mut out = Vec::new();
            for chunk in text.chunks(rng.random_range(1..8)) {
                out.extend(masker.push(chunk).unwrap_or_else(|| chunk.to_vec()));
                if rng.random_bool(0.3) {
                    out.extend(masker.flush_on_pause());
                }
            }
            out.extend(masker.finish());
            assert_eq!(out, mask.apply(&text).unwrap_or(text));
            assert!(!out.windows(4).any(|window| window == b"abab"));
        }
    }

    #[test]
    fn chunk_sizes_reveal_nothing_and_a_whole_line_is_not_held_back() {
        let passed =
            |chunk: &[u8]| Masker::new(mask("s3cret", "")).push(chunk).map(|out| out.len());
        assert_eq!(passed(b"data: hello\n\n"), None);
        assert_eq!(passed(b"a right guess: s3c"), passed(b"a wrong guess: s3x"));
    }

    #[test]
    fn a_value_is_hidden_in_the_forms_in_which_servers_echo_it() {
        let mask = mask("pa/ss", r#", "encoding": "basic", "value_template": "u:${secret}""#);
        let masked = mask.apply(br"pa/ss pa\/ss pa%2Fss Basic dTpwYS9zcw==").unwrap();
        assert_eq!(masked, b"***** ****** ******* Basic **********==");
    }

    #[test]
    fn a_value_is_hidden_within_base64_whatever_comes_before_it() {
        let mask = mask("a-long-secret", "");
        for user in ["", "a:", "ab:", "abc:"] {
            let encoded = BASE64_NOPAD.encode(format!("{user}a-long-secret!").as_bytes());
            let masked = mask.apply(encoded.as_bytes()).unwrap();
            assert!(masked.iter().filter(|byte| **byte == b'*').count() >= 16, "{user}");
        }
    }

    #[test]
    fn a_widened_mask_hides_the_old_value_and_the_new() {
        let both = mask("first", "").widened_by(&mask("second", "")).unwrap();
        assert_eq!(both.apply(b"first second third").unwrap(), b"***** ****** third");
        assert!(both.widened_by(&mask("second", "")).is_none());
    }
}
