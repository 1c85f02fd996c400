//! A streaming JSON parser that uses bounded memory.

use compact_str::CompactString;

/// How deep objects and arrays may nest.
const MAX_DEPTH: usize = 1000;
/// How much of a field's name is kept.
const MAX_NAME: usize = 128;

/// Why a stream is not a JSON object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum JsonError {
    #[error("it is not one JSON object")]
    Malformed,
    #[error("its JSON nests more than 1,000 deep")]
    TooDeep,
}

/// A parser event. Arrays have no events: each element is reported as a value of the field.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JsonEvent<'a> {
    /// An object begins.
    Open,
    /// An object ends.
    Close,
    /// An unescaped string, truncated if it is long.
    Text(&'a [u8]),
    /// A number, `true`, `false` or `null`.
    Literal(&'a [u8]),
}

/// The position of an event in the document.
#[derive(Debug, Clone, Copy)]
pub struct JsonPosition<'a> {
    /// The enclosing fields, the outermost first.
    pub fields: &'a [FieldName],
    /// Whether the event is inside an array, at any depth.
    pub in_array: bool,
}

impl JsonPosition<'_> {
    /// The normalized name of the field `levels` above the innermost, or `""` if there is none.
    pub fn above(&self, levels: usize) -> &str {
        self.fields.iter().rev().nth(levels).map_or("", |name| &name.normalized)
    }
}

/// An unescaped field name.
#[derive(Debug, Clone, Default)]
pub struct FieldName {
    /// The name as it was written.
    pub exact: CompactString,
    /// Only its letters and digits, in lower case. Some parsers read `mcpServers` as `mcp_servers`.
    normalized: CompactString,
}

impl FieldName {
    fn new(bytes: &[u8]) -> Self {
        let exact = CompactString::from_utf8_lossy(bytes);
        if bytes.iter().all(u8::is_ascii_lowercase) {
            return Self { normalized: exact.clone(), exact };
        }
        let folded = exact.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
        Self { normalized: folded.filter(char::is_ascii_alphanumeric).collect(), exact }
    }
}

/// Receives the events of a [`JsonStream`].
pub trait JsonVisitor {
    /// The error that stops the stream.
    type Error: From<JsonError>;

    /// Whether to skip the object that begins here, so that it causes no events.
    fn skips(&self, _position: JsonPosition<'_>) -> bool {
        false
    }

    /// Handles one event. A duplicate field is visited each time.
    fn visit(&mut self, at: JsonPosition<'_>, event: JsonEvent<'_>) -> Result<(), Self::Error>;
}

/// Parses one JSON object in chunks. The chunk boundaries do not affect the result.
#[derive(Debug)]
pub struct JsonStream {
    expected: Expected,
    /// The bracket that closes each open object and array.
    closers: Vec<u8>,
    /// The current field of each open object.
    fields: Vec<FieldName>,
    /// The start of the current string or literal.
    token: Vec<u8>,
    max_text: usize,
    /// The depth of the object that is being skipped.
    skipped: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Expected {
    Document,
    FirstName,
    Name,
    Colon,
    FirstElement,
    Value,
    CommaOrCloser,
    RestOfString { is_name: bool, escape: Escape },
    RestOfLiteral,
    Nothing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Escape {
    None,
    Begun,
    Unicode { digits: u8, code: u32 },
}

impl JsonStream {
    /// Starts a stream. The visitor gets only the first `max_text` bytes of each string.
    pub fn new(max_text: usize) -> Self {
        Self {
            expected: Expected::Document,
            closers: Vec::new(),
            fields: Vec::new(),
            token: Vec::new(),
            max_text: max_text.max(MAX_NAME),
            skipped: None,
        }
    }

    /// Reads a chunk. After an error the stream must not be used again.
    pub fn push<V: JsonVisitor>(
        &mut self,
        mut chunk: &[u8],
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        loop {
            if let Expected::RestOfString { escape: Escape::None, .. } = self.expected {
                let plain = memchr::memchr2(b'"', b'\\', chunk).unwrap_or(chunk.len());
                self.append(&chunk[..plain]);
                chunk = &chunk[plain..];
                // Source code has an escape on every line, long after the token is full.
                if let [b'\\', b'n' | b'"', rest @ ..] = chunk
                    && self.token.len() == self.max_text
                {
                    chunk = rest;
                    continue;
                }
            }
            let Some(byte) = chunk.split_off_first() else { return Ok(()) };
            self.step(*byte, visitor)?;
        }
    }

    /// Checks that the object has ended, if one has begun.
    pub fn finish(&self) -> Result<(), JsonError> {
        match self.expected {
            Expected::Document | Expected::Nothing => Ok(()),
            _ => Err(JsonError::Malformed),
        }
    }

    fn step<V: JsonVisitor>(&mut self, byte: u8, visitor: &mut V) -> Result<(), V::Error> {
        use Expected::*;
        let is_literal = byte.is_ascii_alphanumeric() || b"+-.".contains(&byte);
        match (self.expected, byte) {
            (RestOfString { is_name, escape: Escape::None }, b'"') => {
                self.end_string(is_name, visitor)?;
            }
            (RestOfString { is_name, escape }, _) => {
                self.expected = RestOfString { is_name, escape: self.unescape(escape, byte)? };
            }
            (RestOfLiteral, _) if is_literal => self.append(&[byte]),
            (RestOfLiteral, _) => {
                self.end_literal(visitor)?;
                self.step(byte, visitor)?;
            }
            (_, b' ' | b'\t' | b'\r' | b'\n') => {}
            (Document | FirstElement | Value, b'{') => self.open(b'}', visitor)?,
            (FirstElement | Value, b'[') => self.open(b']', visitor)?,
            (FirstName | Name | FirstElement | Value, b'"') => {
                let is_name = matches!(self.expected, FirstName | Name);
                self.token.clear();
                self.expected = RestOfString { is_name, escape: Escape::None };
            }
            (FirstElement | Value, _) if is_literal => {
                self.token.clear();
                self.append(&[byte]);
                self.expected = RestOfLiteral;
            }
            (Colon, b':') => self.expected = Value,
            (CommaOrCloser, b',') if self.closers.last() == Some(&b'}') => self.expected = Name,
            (CommaOrCloser, b',') => self.expected = Value,
            (FirstName | FirstElement | CommaOrCloser, _) if self.closers.last() == Some(&byte) => {
                self.close(visitor)?;
            }
            _ => return Err(JsonError::Malformed.into()),
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) {
        let room = self.max_text - self.token.len();
        self.token.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    /// Consumes one byte of an escape sequence, and returns the next state.
    fn unescape(&mut self, escape: Escape, byte: u8) -> Result<Escape, JsonError> {
        let character = match (escape, byte) {
            (Escape::None, _) => return Ok(Escape::Begun),
            (Escape::Begun, b'u') => return Ok(Escape::Unicode { digits: 0, code: 0 }),
            (Escape::Begun, b'"' | b'\\' | b'/') => char::from(byte),
            (Escape::Begun, b'b') => '\u{8}',
            (Escape::Begun, b'f') => '\u{c}',
            (Escape::Begun, b'n') => '\n',
            (Escape::Begun, b'r') => '\r',
            (Escape::Begun, b't') => '\t',
            (Escape::Begun, _) => return Err(JsonError::Malformed),
            (Escape::Unicode { digits, code }, _) => {
                let code = code * 16 + char::from(byte).to_digit(16).ok_or(JsonError::Malformed)?;
                if digits < 3 {
                    return Ok(Escape::Unicode { digits: digits + 1, code });
                }
                // No visitor looks for a character that takes a surrogate pair.
                char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
            }
        };
        self.append(character.encode_utf8(&mut [0; 4]).as_bytes());
        Ok(Escape::None)
    }

    fn end_string<V: JsonVisitor>(&mut self, is_name: bool, to: &mut V) -> Result<(), V::Error> {
        if !is_name {
            self.expected = Expected::CommaOrCloser;
            return self.emit(JsonEvent::Text(&self.token), to);
        }
        self.expected = Expected::Colon;
        if let Some(field) = self.fields.last_mut().filter(|_| self.skipped.is_none()) {
            *field = FieldName::new(&self.token[..self.token.len().min(MAX_NAME)]);
        }
        Ok(())
    }

    fn end_literal<V: JsonVisitor>(&mut self, visitor: &mut V) -> Result<(), V::Error> {
        // The origin validates numbers. Their syntax cannot change the document's structure.
        if !matches!(&self.token[..], b"true" | b"false" | b"null" | [b'-' | b'0'..=b'9', ..]) {
            return Err(JsonError::Malformed.into());
        }
        self.expected = Expected::CommaOrCloser;
        self.emit(JsonEvent::Literal(&self.token), visitor)
    }

    fn open<V: JsonVisitor>(&mut self, closer: u8, visitor: &mut V) -> Result<(), V::Error> {
        if self.closers.len() == MAX_DEPTH {
            return Err(JsonError::TooDeep.into());
        }
        self.expected = Expected::FirstElement;
        if closer == b'}' {
            if self.skipped.is_none() && visitor.skips(self.position()) {
                self.skipped = Some(self.closers.len());
            }
            self.emit(JsonEvent::Open, visitor)?;
            self.fields.push(FieldName::default());
            self.expected = Expected::FirstName;
        }
        self.closers.push(closer);
        Ok(())
    }

    fn close<V: JsonVisitor>(&mut self, visitor: &mut V) -> Result<(), V::Error> {
        if self.closers.pop() == Some(b'}') {
            self.fields.pop();
            self.emit(JsonEvent::Close, visitor)?;
            self.skipped.take_if(|depth| *depth == self.closers.len());
        }
        self.expected =
            if self.closers.is_empty() { Expected::Nothing } else { Expected::CommaOrCloser };
        Ok(())
    }

    fn position(&self) -> JsonPosition<'_> {
        JsonPosition { fields: &self.fields, in_array: self.closers.len() > self.fields.len() }
    }

    fn emit<V: JsonVisitor>(&self, event: JsonEvent<'_>, visitor: &mut V) -> Result<(), V::Error> {
        match self.skipped {
            Some(_) => Ok(()),
            None => visitor.visit(self.position(), event),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Collects each scalar as `field=value`, except inside objects under `skip`.
    struct Scalars(Vec<String>);

    impl JsonVisitor for Scalars {
        type Error = JsonError;

        fn skips(&self, position: JsonPosition<'_>) -> bool {
            position.above(0) == "skip"
        }

        fn visit(&mut self, at: JsonPosition<'_>, event: JsonEvent<'_>) -> Result<(), JsonError> {
            if let JsonEvent::Text(value) | JsonEvent::Literal(value) = event {
                self.0.push(format!("{}={}", at.above(0), String::from_utf8_lossy(value)));
            }
            Ok(())
        }
    }

    fn read(text: &str, chunk_size: usize) -> Result<Vec<String>, JsonError> {
        let mut stream = JsonStream::new(MAX_NAME);
        let mut scalars = Scalars(Vec::new());
        for chunk in text.as_bytes().chunks(chunk_size) {
            stream.push(chunk, &mut scalars)?;
        }
        stream.finish().map(|()| scalars.0)
    }

    #[test]
    fn an_object_reads_the_same_wherever_it_is_cut() {
        let text = r#" {"a": [1, [-2.5e3, "x\"\u0079"], {}], "skip": [{"b": {"c": 1}}], "d": [],
            "\u004dcp_Servers": {"e": null}, "\u017f": true, "a": "}"} "#;
        for size in 1..=text.len() {
            let expected = ["a=1", "a=-2.5e3", "a=x\"y", "e=null", "s=true", "a=}"];
            assert_eq!(read(text, size).unwrap(), expected);
        }
    }

    #[test]
    fn a_long_string_ends_only_at_a_quote_that_is_not_escaped() {
        let kept = "x".repeat(MAX_NAME);
        let text = format!(r#"{{"a": "{kept}\n\", \"hidden\": \"\\n\\", "b": "y"}}"#);
        for size in 1..=text.len() {
            assert_eq!(read(&text, size).unwrap(), [format!("a={kept}"), "b=y".into()]);
        }
    }

    #[test]
    fn what_a_lenient_parser_might_read_in_its_own_way_is_refused() {
        let texts = r#"[] "a" {}{} {}x { {"a"} {"a":} {"a":1,} {"a":[1,]} {"a":[1} {a:1} {'a':1}
            {"a":NaN} {"a":1/**/} {"a":"\x"} {"a":"\u12"} {"a":1"b":2} {,}"#;
        for text in texts.split_whitespace().chain(["\u{feff}{}", "{\0}\0"]) {
            assert_eq!(read(text, 1), Err(JsonError::Malformed), "{text}");
        }
    }

    #[test]
    fn json_streams_up_to_the_limit_on_its_depth_and_only_the_start_of_a_string_is_kept() {
        let nested = |depth| format!(r#"{{"a":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(read(&nested(MAX_DEPTH - 1), 4096).is_ok());
        assert_eq!(read(&nested(MAX_DEPTH), 4096), Err(JsonError::TooDeep));
        assert_eq!(read(&nested(10_000_000), 4096), Err(JsonError::TooDeep));
        let long = "x".repeat(10 << 20);
        let kept = &long[..MAX_NAME];
        let scalars = read(&format!(r#"{{"{long}": "{long}"}}"#), 4096).unwrap();
        assert_eq!(scalars, [format!("{kept}={kept}")]);
    }
}
