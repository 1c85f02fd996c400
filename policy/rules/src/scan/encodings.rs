//! The readings of a text under percent, JSON, base64 and hex encodings, and under nestings of them.

use std::ops::{ControlFlow, Range};

/// How many encodings deep a secret is followed.
const MAX_DEPTH: usize = 3;
/// The fewest decoded bytes that are worth a look, however short a pattern is.
const MIN_DECODED: usize = 6;

/// Some bytes, and whether they were cut from something longer.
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

/// Shows `look` the view and each decoding of it that could hold `shortest` bytes.
pub(super) fn visit<B>(
    view: View<'_>,
    shortest: usize,
    look: &mut impl FnMut(View<'_>) -> ControlFlow<B>,
) -> ControlFlow<B> {
    descend(view, None, shortest, MAX_DEPTH, look)
}

/// `escapes` are where the view differs from one whose runs have been decoded already.
fn descend<B>(
    view: View<'_>,
    escapes: Option<&[Range<usize>]>,
    shortest: usize,
    depth: usize,
    look: &mut impl FnMut(View<'_>) -> ControlFlow<B>,
) -> ControlFlow<B> {
    if view.bytes.len() < shortest {
        return ControlFlow::Continue(());
    }
    look(view)?;
    let Some(depth) = depth.checked_sub(1) else { return ControlFlow::Continue(()) };
    let least =
        |alphabet: &Alphabet| (shortest.max(MIN_DECODED).saturating_mul(8)).div_ceil(alphabet.bits);
    let whole = 0..view.bytes.len();
    let stretches = escapes.map_or(vec![whole], |escapes| BASE64.around(view.bytes, escapes));
    for outer in stretches.into_iter().flat_map(|it| BASE64.runs(view.bytes, it, least(&BASE64))) {
        // Every run of hex lies within one of base64.
        let hex = HEX.runs(view.bytes, outer.clone(), least(&HEX)).map(|run| (&HEX, run));
        for (alphabet, run) in [(&BASE64, outer.clone())].into_iter().chain(hex) {
            let cut_start = view.cut_start && run.start == 0;
            let cut_end = view.cut_end && run.end == view.bytes.len();
            // The encoded text may start anywhere in the run, so each alignment is tried.
            for skip in 0..alphabet.alignments {
                let bytes = &alphabet.decode(&view.bytes[run.clone()], skip);
                descend(View { bytes, cut_start, cut_end }, None, shortest, depth, look)?;
            }
        }
    }
    // In a form or a query, which have no spaces of their own, `+` stands for one.
    if memchr::memchr(b' ', view.bytes).is_none() && memchr::memchr(b'+', view.bytes).is_some() {
        let spaced: Vec<u8> =
            view.bytes.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
        look(View {
            bytes: &unescape(&spaced, view.cut_end).map_or(spaced, |(bytes, _)| bytes),
            ..view
        })?;
    }
    match unescape(view.bytes, view.cut_end) {
        Some((bytes, escapes)) => {
            descend(View { bytes: &bytes, ..view }, Some(&escapes), shortest, depth, look)
        }
        None => ControlFlow::Continue(()),
    }
}

/// Undoes one level of percent and JSON escapes, and says where each stood. `None` if there are none.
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
            // Half an escape at a cut is not yet a byte, so it cannot end a word.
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

    /// `places`, which are in order, each with the symbols on both sides of it.
    fn around(&self, text: &[u8], places: &[Range<usize>]) -> Vec<Range<usize>> {
        let outside = |byte| self.is_outside(byte);
        let mut stretches = Vec::<Range<usize>>::new();
        for place in places {
            let done = stretches.last().map_or(0, |last| last.end);
            if place.end > done || stretches.is_empty() {
                let before =
                    text.get(done..place.start).and_then(|it| it.iter().rposition(outside));
                let after = text[place.end..].iter().position(outside);
                stretches.push(
                    before.map_or(done, |at| done + at + 1)
                        ..after.map_or(text.len(), |at| place.end + at),
                );
            }
        }
        stretches
    }

    /// The stretches of at least `least` bytes that hold only symbols and line breaks. It probes
    /// from the far end of each candidate, and so skips most of ordinary text.
    fn runs<'a>(
        &'a self,
        text: &'a [u8],
        within: Range<usize>,
        least: usize,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let outside = |byte: &u8| self.is_outside(byte);
        let text = &text[..within.end];
        let mut start = within.start;
        std::iter::from_fn(move || {
            while let Some(at) =
                text.get(start..start.checked_add(least)?)?.iter().rposition(outside)
            {
                start += at + 1;
            }
            let length = text[start..].iter().position(outside).unwrap_or(text.len() - start);
            start += length;
            Some(start - length..start)
        })
    }

    /// Every whole byte that the run encodes, from its symbol number `skip` on.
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
