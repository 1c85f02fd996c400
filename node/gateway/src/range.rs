//! Range requests for a response that is masked.
//!
//! A range could begin or end inside a secret, and the masker does not recognise part of a secret.
//! So the gateway requests a margin on each side, masks the result, and then trims the margins.
//! With a margin of 5, `bytes=20-29` is forwarded as `bytes=15-34`.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::response::Parts;
use http::{Method, StatusCode};

use crate::canonical::tokens;
use crate::failure::Failure;

/// The headers that ask for a range. Azure's clients use the second.
const RANGE_HEADERS: [HeaderName; 2] = [header::RANGE, HeaderName::from_static("x-ms-range")];
/// Checksums of the widened range, which would leak information about the margins.
const CHECKSUMS: [&str; 3] = ["content-digest", "content-md5", "x-ms-content-crc64"];

/// The range that the sandbox requested, and the margin by which it was widened.
#[derive(Debug, Clone, Copy)]
pub(crate) struct WidenedRange {
    requested: Option<ByteRange>,
    margin: u64,
    /// Whether any header requests a byte range, including one that could not be widened.
    asks_for_bytes: bool,
    /// Whether the request uploads a range, which the response's `Content-Range` may echo.
    sends_part: bool,
}

#[derive(Debug, Clone, Copy)]
enum ByteRange {
    /// `last` is `u64::MAX` for an open-ended range.
    Span {
        first: u64,
        last: u64,
    },
    Suffix {
        length: u64,
    },
}

/// The bytes that a partial response holds.
#[derive(Debug, Clone, Copy)]
struct ContentRange {
    first: u64,
    last: u64,
    total: Option<u64>,
}

/// Trims the margins from a body as it streams.
#[derive(Debug)]
pub(crate) struct Trim {
    to_skip: u64,
    to_pass: u64,
}

impl WidenedRange {
    /// Widens the range in a request's headers. Anything but a single byte range is removed, so the
    /// origin sends the whole resource, which HTTP always permits.
    pub(crate) fn request(method: &Method, headers: &mut HeaderMap, margin: u64) -> Self {
        // In an upload, a range header says where to write the body.
        let is_upload = [Method::PUT, Method::PATCH].contains(method);
        let mut requested = None;
        for name in RANGE_HEADERS.into_iter().filter(|_| !is_upload) {
            let values = Vec::from_iter(headers.get_all(&name));
            if !values.iter().copied().any(counts_bytes) {
                continue;
            }
            let range = match values[..] {
                [only] if requested.is_none() => only.to_str().ok().and_then(ByteRange::parse),
                _ => None,
            };
            headers.remove(&name);
            if let Some(range) = range {
                set(headers, name, range.widened(margin));
                requested = Some(range);
            }
        }
        let asks_for_bytes = headers.iter().any(|(name, value)| {
            name.as_str().ends_with("range") && name != header::CONTENT_RANGE && counts_bytes(value)
        });
        let sends_part = method != Method::GET && headers.contains_key(header::CONTENT_RANGE);
        Self { requested, margin, asks_for_bytes, sends_part }
    }

    /// Whether the response's body is a byte range, by whatever means it was requested.
    fn is_partial(self, head: &Parts) -> bool {
        let is_206 = head.status == StatusCode::PARTIAL_CONTENT;
        let Some(stated) = head.headers.get(header::CONTENT_RANGE) else {
            let is_multipart = tokens(&head.headers, &header::CONTENT_TYPE)
                .any(|kind| kind.contains("byteranges"));
            return is_206 && (self.asks_for_bytes || is_multipart);
        };
        // Some servers give a range with the status 200.
        let may_be_part = is_206 || head.status == StatusCode::OK;
        let names_bytes = counts_bytes(stated) && !stated.as_bytes().starts_with(b"bytes */");
        may_be_part && (self.asks_for_bytes || (names_bytes && (is_206 || !self.sends_part)))
    }

    /// Rewrites the head of a partial response to describe the range that the sandbox requested.
    pub(crate) fn response(self, head: &mut Parts) -> Result<Option<Trim>, Failure> {
        if !self.is_partial(head) {
            return Ok(None);
        }
        let stated = head.headers.get(header::CONTENT_RANGE).and_then(|value| value.to_str().ok());
        let sent = stated.and_then(ContentRange::parse).ok_or_else(unmaskable)?;
        if self.requested.is_none() && sent.first == 0 && sent.total == Some(sent.last + 1) {
            return Ok(None);
        }
        let (first, last) = match self.requested {
            None => (sent.first, sent.last),
            Some(ByteRange::Span { first, last }) => (first, last),
            Some(ByteRange::Suffix { length }) => {
                (sent.total.ok_or_else(unmaskable)?.saturating_sub(length), u64::MAX)
            }
        };
        for name in CHECKSUMS {
            head.headers.remove(name);
        }
        if let Some(total) = sent.total.filter(|total| first >= *total) {
            head.status = StatusCode::RANGE_NOT_SATISFIABLE;
            set(&mut head.headers, header::CONTENT_RANGE, format!("bytes */{total}"));
            head.headers.insert(header::CONTENT_LENGTH, 0.into());
            return Ok(Some(Trim { to_skip: 0, to_pass: 0 }));
        }
        // An origin may send less than it was asked for, and the sandbox then gets less too.
        let (safe_first, safe_last) = sent.safe_span(self.margin).ok_or_else(unmaskable)?;
        let last = last.min(safe_last);
        if first < safe_first || first > last {
            return Err(unmaskable());
        }
        head.status = StatusCode::PARTIAL_CONTENT;
        let total = sent.total.map_or("*".into(), |total| total.to_string());
        set(&mut head.headers, header::CONTENT_RANGE, format!("bytes {first}-{last}/{total}"));
        let to_pass = last - first + 1;
        head.headers.insert(header::CONTENT_LENGTH, to_pass.into());
        Ok(Some(Trim { to_skip: first - sent.first, to_pass }))
    }
}

impl ByteRange {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('=')?.1.split_once('-')?;
        if first.trim().is_empty() {
            return Some(Self::Suffix { length: number(last)? });
        }
        let first = number(first)?;
        let last = if last.trim().is_empty() { u64::MAX } else { number(last)? };
        (first <= last).then_some(Self::Span { first, last })
    }

    fn widened(self, margin: u64) -> String {
        match self {
            Self::Suffix { length } => format!("bytes=-{}", length.saturating_add(margin)),
            Self::Span { first, last } => {
                // Many servers read the numbers as signed.
                let last =
                    last.cast_signed().checked_add_unsigned(margin).filter(|_| last >> 63 == 0);
                let last = last.map_or_else(String::new, |last| last.to_string());
                format!("bytes={}-{last}", first.saturating_sub(margin))
            }
        }
    }
}

impl ContentRange {
    fn parse(text: &str) -> Option<Self> {
        let (range, total) = text.trim_start_matches(is_not_digit).split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let first = number(first)?;
        let last = number(last)?;
        let total = if total.trim() == "*" { None } else { Some(number(total)?) };
        (first <= last && last < total.unwrap_or(u64::MAX)).then_some(Self { first, last, total })
    }

    /// The first and last byte that cannot belong to a secret which extends beyond this range.
    fn safe_span(self, margin: u64) -> Option<(u64, u64)> {
        let first = if self.first == 0 { 0 } else { self.first.checked_add(margin)? };
        let is_the_end = self.total == Some(self.last + 1);
        let last = if is_the_end { self.last } else { self.last.checked_sub(margin)? };
        Some((first, last))
    }
}

impl Trim {
    /// Returns the part of the next chunk that is inside the requested range.
    pub(crate) fn apply(&mut self, chunk: Bytes) -> Bytes {
        let length = chunk.len() as u64;
        let skipped = self.to_skip.min(length);
        let passed = self.to_pass.min(length - skipped);
        self.to_skip -= skipped;
        self.to_pass -= passed;
        chunk.slice(skipped as usize..(skipped + passed) as usize)
    }
}

/// Whether a range is in bytes. Some APIs page through other units, such as `items`.
fn counts_bytes(range: &HeaderValue) -> bool {
    range.as_bytes().windows(5).any(|word| word.eq_ignore_ascii_case(b"bytes"))
}

fn is_not_digit(character: char) -> bool {
    !character.is_ascii_digit()
}

fn number(text: &str) -> Option<u64> {
    Some(text.trim()).filter(|text| !text.contains(is_not_digit))?.parse().ok()
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: String) {
    if let Ok(value) = HeaderValue::try_from(value) {
        headers.insert(name, value);
    }
}

pub(crate) fn unmaskable() -> Failure {
    Failure::origin("the origin sent a part of a response that cannot be checked for secrets")
}

#[cfg(test)]
mod tests {
    use http::Response;

    use super::*;

    const MARGIN: u64 = 5;

    /// What the origin is asked for in place of `range`.
    fn widen(range: &str) -> (WidenedRange, Option<String>) {
        let mut headers = HeaderMap::from_iter([(header::RANGE, range.parse().unwrap())]);
        let widened = WidenedRange::request(&Method::GET, &mut headers, MARGIN);
        (widened, headers.get(header::RANGE).map(|value| value.to_str().unwrap().to_owned()))
    }

    /// The status, range and body that the sandbox gets when the origin responds with `sent`, of a
    /// resource in which each byte is its own offset.
    fn respond(range: &str, sent: &str) -> Option<(u16, String, Vec<u8>)> {
        let response = Response::builder().status(206).header("content-range", sent).body(());
        let (mut head, ()) = response.unwrap().into_parts();
        let mut trim = widen(range).0.response(&mut head).ok()?.unwrap();
        let ContentRange { first, last, .. } = ContentRange::parse(sent).unwrap();
        let body: Vec<u8> =
            (first..=last).flat_map(|offset| trim.apply(vec![offset as u8].into())).collect();
        assert_eq!(head.headers["content-length"], body.len().to_string());
        Some((head.status.as_u16(), head.headers["content-range"].to_str().unwrap().into(), body))
    }

    #[test]
    fn a_range_is_widened_for_the_origin_and_cut_back_for_the_sandbox() {
        for (range, asked, sent, first, last) in [
            ("bytes=20-29", "bytes=15-34", "bytes 15-34/100", 20, 29),
            ("Bytes= 2-3", "bytes=0-8", "bytes 0-8/100", 2, 3),
            ("bytes=90-", "bytes=85-", "bytes 85-99/100", 90, 99),
            ("bytes=90-97", "bytes=85-102", "bytes 85-99/100", 90, 97),
            ("bytes=-3", "bytes=-8", "bytes 92-99/100", 97, 99),
            ("bytes=-500", "bytes=-505", "bytes 0-99/100", 0, 99),
            ("bytes=0-9223372036854775807", "bytes=0-", "bytes 0-99/100", 0, 99),
            ("bytes=20-", "bytes=15-", "bytes 15-49/100", 20, 44),
        ] {
            assert_eq!(widen(range).1.unwrap(), asked);
            let expected = (206, format!("bytes {first}-{last}/100"), (first..=last).collect());
            assert_eq!(respond(range, sent).unwrap(), expected, "{range}");
        }
    }

    #[test]
    fn a_download_that_is_complete_is_told_so() {
        assert_eq!(
            respond("bytes=100-", "bytes 95-99/100"),
            Some((416, "bytes */100".into(), vec![]))
        );
    }

    #[test]
    fn what_is_not_one_range_of_bytes_asks_for_the_whole_and_other_units_are_left_alone() {
        for range in ["bytes=0-9,20-29", "bytes=9-0", "bytes=+1-2", "bytes 0-9", "bytes=-"] {
            assert_eq!(widen(range).1, None, "{range}");
        }
        assert_eq!(widen("items=0-9").1.unwrap(), "items=0-9");
    }

    #[test]
    fn a_part_that_lacks_its_margins_is_not_passed_on() {
        for (range, sent) in [
            ("bytes=20-29", "bytes 20-29/100"),
            ("bytes=20-29", "bytes 15-22/100"),
            ("bytes=-3", "bytes 92-99/*"),
            ("items=20-29", "bytes 20-29/100"),
            ("items=0-3", "bytes 0-3/100"),
            ("bytes=0-", "bytes 0-18446744073709551615/*"),
            ("bytes=0-", "bytes"),
        ] {
            assert_eq!(respond(range, sent), None, "{sent}");
        }
    }

    /// The status that the sandbox gets, or `None` for a 502.
    fn status(asked: &[&str], status: u16, sent: &[&str]) -> Option<u16> {
        let headers = |lines: &[&str]| -> HeaderMap {
            let fields = lines.iter().map(|line| line.split_once(": ").unwrap());
            let value = |text: &str| HeaderValue::from_bytes(text.as_bytes()).unwrap();
            fields.map(|(name, text)| (name.parse().unwrap(), value(text))).collect()
        };
        let widened = WidenedRange::request(&Method::GET, &mut headers(asked), MARGIN);
        let (mut head, ()) = Response::builder().status(status).body(()).unwrap().into_parts();
        head.headers = headers(sent);
        widened.response(&mut head).ok().map(|_| head.status.as_u16())
    }

    #[test]
    fn a_range_with_the_status_200_needs_its_margins_however_it_was_asked_for() {
        for asked in [
            &["range: bytes=20-29"][..],
            &["request-range: bytes=20-29"],
            &["range: bytes=20-29,\u{e9}"],
            &["range: items=0-0", "range: bytes=20-29"],
            &[],
        ] {
            assert_eq!(status(asked, 200, &["content-range: bytes 20-29/100"]), None, "{asked:?}");
        }
        let asked = ["range: bytes=20-29"];
        assert_eq!(status(&asked, 200, &["content-range: bytes 15-34/100"]), Some(206));
        assert_eq!(status(&asked, 206, &["content-range: 20-29/100"]), None);
        for whole in ["content-range: bytes 0-99/100", "content-range: 0-24/*"] {
            assert_eq!(status(&[], 200, &[whole]), Some(200));
        }
    }

    #[test]
    fn a_206_that_names_no_range_passes_only_if_no_bytes_were_asked_for() {
        assert_eq!(status(&[], 206, &[]), Some(206));
        assert_eq!(status(&["range: items=0-9"], 206, &[]), Some(206));
        assert_eq!(status(&["request-range: bytes=0-9"], 206, &[]), None);
        assert_eq!(status(&[], 206, &["content-type: multipart/byteranges; boundary=a"]), None);
    }
}
