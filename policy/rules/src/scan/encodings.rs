//! Decodes percent, JSON, base64 and hex encodings, including nested ones, for the scanner.

use std::ops::{ControlFlow, Range};

/// How many nested encodings are decoded.
const MAX_DEPTH: usize = 3;
/// Runs that decode to fewer bytes are skipped, however short a pattern is.
const MIN_DECODED: usize = 6;

/// Bytes to scan, and whether the stream continues before or after them.
#[derive(Debug, Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) cut_start: bool,
    pub(super) cut_end: bool,
}

impl<'a> View<'a> {
    pub(super) fn whole(bytes: &'a [u8]) -> Self {
        Self { bytes, cut_start: false, cut_end: false }
    }
}

/// Calls `search` on the view, and on each decoding of it with at least `shortest` bytes.
pub(super) fn visit<B>(
    view: View<'_>,
    shortest: usize,
    search: &mut impl FnMut(View<'_>) -> ControlFlow<B>,
) -> ControlFlow<B> {
    descend(view, None, shortest, MAX_DEPTH, search)
}

/// If `view` came from unescaping, `escapes` are the changed ranges. Only the runs that touch them
/// need decoding, because the caller has decoded the rest.
fn descend<B>(
    view: View<'_>,
    escapes: Option<&[Range<usize>]>,
    shortest: usize,
    depth: usize,
    search: &mut impl FnMut(View<'_>) -> ControlFlow<B>,
) -> ControlFlow<B> {
    if view.bytes.len() < shortest {
        return ControlFlow::Continue(());
    }
    search(view)?;
    let Some(depth) = depth.checked_sub(1) else { return ControlFlow::Continue(()) };
    let min_len =
        |alphabet: &Alphabet| (shortest.max(MIN_DECODED).saturating_mul(8)).div_ceil(alphabet.bits);
    let whole = 0..view.bytes.len();
    let spans = escapes.map_or(vec![whole], |escapes| BASE64.around(view.bytes, escapes));
    for outer in spans.into_iter().flat_map(|it| BASE64.runs(view.bytes, it, min_len(&BASE64))) {
        // Every run of hex lies within one of base64.
        let hex = HEX.runs(view.bytes, outer.clone(), min_len(&HEX)).map(|run| (&HEX, run));
        for (alphabet, run) in [(&BASE64, outer.clone())].into_iter().chain(hex) {
            let cut_start = view.cut_start && run.start == 0;
            let cut_end = view.cut_end && run.end == view.bytes.len();
            // The encoded text may start anywhere in the run, so each alignment is tried.
            for skip in 0..alphabet.alignments {
                let bytes = &alphabet.decode(&view.bytes[run.clone()], skip);
                descend(View { bytes, cut_start, cut_end }, None, shortest, depth, search)?;
            }
        }
    }
    // In a form or a query, `+` encodes a space. Such text has no literal spaces.
    if memchr::memchr(b' ', view.bytes).is_none() && memchr::memchr(b'+', view.bytes).is_some() {
        let spaced: Vec<u8> =
            view.bytes.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
        let bytes = &unescape(&spaced, view.cut_end).map_or(spaced, |(bytes, _)| bytes);
        search(View { bytes, ..view })?;
    }
    match unescape(view.bytes, view.cut_end) {
        Some((bytes, escapes)) => {
            descend(View { bytes: &bytes, ..view }, Some(&escapes), shortest, depth, search)
        }
        None => ControlFlow::Continue(()),
    }
}

/// Decodes one level of percent and JSON escapes. Returns the text and the range of each decoded
/// escape in it, or `None` if there are no escapes.
fn unescape(text: &[u8], cut_end: bool) -> Option<(Vec<u8>, Vec<Range<usize>>)> {
    let mut out = Vec::new();
    let mut escapes = Vec::new();
    let mut copied = 0;
    for at in memchr::memchr2_iter(b'%', b'\\', text) {
        if at < copied {
            continue;
        }
        let mut utf8 = [0; 4];
        let (decoded, length): (&[u8], usize) = match text[at..] {
            [b'%', high, low, ..] if let Some(byte) = hex(&[high, low]) => (&[byte as u8], 3),
            [b'\\', b'u', a, b, c, d, ..] if let Some(unit) = hex(&[a, b, c, d]) => {
                let character = char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER);
                (character.encode_utf8(&mut utf8).as_bytes(), 6)
            }
            [b'\\', b'n', ..] => (b"\n", 2),
            [b'\\', b'r', ..] => (b"\r", 2),
            [b'\\', b't', ..] => (b"\t", 2),
            [b'\\', quoted @ (b'"' | b'\\' | b'/'), ..] => (&[quoted], 2),
            // Drop an escape that the chunk's end cuts off, so that it is not a word boundary.
            [b'%' | b'\\'] | [b'%', _] if cut_end => (b"", text.len() - at),
            [b'\\', b'u', ..] if cut_end && text.len() - at < 6 => (b"", text.len() - at),
            _ => continue,
        };
        out.reserve(text.len() - copied);
        out.extend_from_slice(&text[copied..at]);
        escapes.push(out.len()..out.len() + decoded.len());
        out.extend_from_slice(decoded);
        copied = at + length;
    }
    (copied > 0).then(|| {
        out.extend_from_slice(&text[copied..]);
        (out, escapes)
    })
}

fn hex(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |sum, digit| Some(sum << 4 | char::from(*digit).to_digit(16)?))
}

/// How many bytes are tested at once for whether a run could include them.
const PROBE: usize = 16;

/// Whether every byte is of [`BASE64`], which includes [`HEX`]. With no table and no branch, this
/// compiles to a few vector instructions.
fn is_base64(bytes: &[u8; PROBE]) -> bool {
    let is_symbol = |byte: u8| {
        ((byte | 0x20).wrapping_sub(b'a') < 26)
            | (byte.wrapping_sub(b'/') < 11)
            | (byte == b'+')
            | (byte == b'-')
            | (byte == b'_')
            | (byte == b'\r')
            | (byte == b'\n')
    };
    bytes.iter().fold(true, |all, byte| all & is_symbol(*byte))
}

const OUTSIDE: u8 = 0xff;
const LINE_BREAK: u8 = 0xfe;

struct Alphabet {
    values: [u8; 256],
    bits: usize,
    alignments: usize,
}

/// The standard and the URL-safe alphabets together.
static BASE64: Alphabet = Alphabet::new(6, 4)
    .with(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/", 0)
    .with(b"-_", 62);
static HEX: Alphabet = Alphabet::new(4, 2).with(b"0123456789abcdef", 0).with(b"ABCDEF", 10);

impl Alphabet {
    const fn new(bits: usize, alignments: usize) -> Self {
        let mut values = [OUTSIDE; 256];
        values[b'\r' as usize] = LINE_BREAK;
        values[b'\n' as usize] = LINE_BREAK;
        Self { values, bits, alignments }
    }

    const fn with(mut self, symbols: &[u8], first: u8) -> Self {
        let mut at = 0;
        while at < symbols.len() {
            self.values[symbols[at] as usize] = first + at as u8;
            at += 1;
        }
        self
    }

    fn is_outside(&self, byte: &u8) -> bool {
        self.values[usize::from(*byte)] == OUTSIDE
    }

    /// Extends each of the sorted `ranges` over the symbols on both sides of it.
    fn around(&self, text: &[u8], ranges: &[Range<usize>]) -> Vec<Range<usize>> {
        let outside = |byte| self.is_outside(byte);
        let mut spans = Vec::<Range<usize>>::new();
        for range in ranges {
            let done = spans.last().map_or(0, |last| last.end);
            if range.end > done || spans.is_empty() {
                let before =
                    text.get(done..range.start).and_then(|it| it.iter().rposition(outside));
                let after = text[range.end..].iter().position(outside);
                let start = before.map_or(done, |at| done + at + 1);
                spans.push(start..after.map_or(text.len(), |at| range.end + at));
            }
        }
        spans
    }

    /// The runs of at least `min_len` bytes that contain only symbols and line breaks. Each
    /// candidate is tested from its far end, which skips most bytes of ordinary text.
    fn runs<'a>(
        &'a self,
        text: &'a [u8],
        within: Range<usize>,
        min_len: usize,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let outside = |byte: &u8| self.is_outside(byte);
        let text = &text[..within.end];
        let mut start = within.start;
        std::iter::from_fn(move || {
            loop {
                let candidate = text.get(start..start.checked_add(min_len)?)?;
                start += match candidate.last_chunk() {
                    Some(end) if min_len >= PROBE + PROBE / 2 && !is_base64(end) => {
                        min_len - PROBE + 1
                    }
                    _ => match candidate.iter().rposition(outside) {
                        Some(at) => at + 1,
                        None => break,
                    },
                };
            }
            let length = text[start..].iter().position(outside).unwrap_or(text.len() - start);
            start += length;
            Some(start - length..start)
        })
    }

    /// Decodes the run without its first `skip` symbols. A trailing partial byte is dropped.
    fn decode(&self, run: &[u8], skip: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(run.len() * self.bits / 8);
        let mut pending = 0_u32;
        let mut count = 0;
        let values = run.iter().map(|byte| self.values[usize::from(*byte)]);
        for value in values.filter(|value| *value != LINE_BREAK).skip(skip) {
            pending = pending << self.bits | u32::from(value);
            count += self.bits;
            if count >= 8 {
                count -= 8;
                out.push((pending >> count) as u8);
            }
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_found_at_any_offset_once_it_is_long_enough() {
        for byte in 0..=u8::MAX {
            assert_eq!(is_base64(&[byte; PROBE]), !BASE64.is_outside(&byte), "{byte}");
        }
        for min_len in [8, 24, 27, 40] {
            for (offset, length) in (0..64).flat_map(|it| [(it, min_len - 1), (it, min_len)]) {
                let text = format!("{:offset$}{} ", "", "a".repeat(length));
                let runs = Vec::from_iter(BASE64.runs(text.as_bytes(), 0..text.len(), min_len));
                assert_eq!(
                    runs,
                    Vec::from_iter((length == min_len).then_some(offset..offset + length))
                );
            }
        }
    }
}
