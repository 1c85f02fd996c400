//! Assertions and log attributes, which read a field of a request's body.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::keywords::keywords;
use crate::{Id, Invalid, text_type};

/// The largest body that is buffered, so that it can be checked and its fields read before sending.
pub const MAX_BUFFERED_BODY: usize = 1 << 20;
/// The longest value of an attribute in the traffic log.
pub const MAX_ATTRIBUTE_CHARS: usize = 256;

/// A whole request body, decompressed.
#[derive(Debug, Clone, Copy)]
pub struct Content<'a> {
    /// The `Content-Type` header.
    pub content_type: &'a str,
    /// The body.
    pub bytes: &'a [u8],
    /// The URL's query string. Many servers let it override a form's fields.
    pub query: &'a str,
}

/// A cache of one body's fields, so that each is parsed once however many rules read it.
pub(crate) struct Fields<'a> {
    /// `None` if the body is too large to buffer.
    content: Option<Content<'a>>,
    read: HashMap<(BodyKind, &'a Pointer), Option<String>>,
}

impl<'a> Fields<'a> {
    pub(crate) fn of(content: Option<Content<'a>>) -> Self {
        Self { content, read: HashMap::new() }
    }

    fn get(&mut self, kind: BodyKind, field: &'a Pointer) -> Option<&String> {
        self.read.entry((kind, field)).or_insert_with(|| kind.read(field, self.content?)).as_ref()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BodyAssertion {
    kind: BodyKind,
    pub(crate) field: Pointer,
    allow_values: Vec<String>,
}

impl BodyAssertion {
    pub(crate) fn holds<'a>(&'a self, body: &mut Fields<'a>) -> bool {
        body.get(self.kind, &self.field).is_some_and(|text| self.allow_values.contains(text))
    }
}

impl fmt::Display for BodyAssertion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} field {} is one of {:?}", self.kind, self.field, self.allow_values)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LogAttribute {
    name: Id,
    kind: BodyKind,
    pub(crate) field: Pointer,
}

impl LogAttribute {
    pub(crate) fn read<'a>(&'a self, body: &mut Fields<'a>) -> Option<(Id, String)> {
        let text = body.get(self.kind, &self.field)?;
        Some((self.name.clone(), text.chars().take(MAX_ATTRIBUTE_CHARS).collect()))
    }
}

impl fmt::Display for LogAttribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} field {} as {}", self.kind, self.field, self.name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum BodyKind {
    Json,
    Form,
}
keywords!(BodyKind, "a kind of body", { Json => "json", Form => "form" });

impl BodyKind {
    /// The field's text, if the body is of this kind and the field is a scalar that occurs once.
    fn read(self, field: &Pointer, content: Content<'_>) -> Option<String> {
        let media_type = content.content_type.split(';').next()?.trim().to_ascii_lowercase();
        let name = field.tokens().next()?;
        let same_name = |form| {
            form_urlencoded::parse(form).filter(|(key, _)| {
                key.split('[').next().is_some_and(|key| key.trim().eq_ignore_ascii_case(&name))
            })
        };
        if same_name(content.query.as_bytes()).next().is_some() {
            return None;
        }
        match self {
            Self::Json if media_type == "application/json" || media_type.ends_with("+json") => {
                scalar_text(&field.find(content.bytes)??)
            }
            Self::Form if media_type == "application/x-www-form-urlencoded" => {
                let mut found = same_name(content.bytes);
                let (key, value) = found.next()?;
                let plain = key == name && field.tokens().count() == 1;
                (plain && found.next().is_none()).then(|| value.into_owned())
            }
            _ => None,
        }
    }
}

/// The text of a string, number or boolean.
pub(crate) fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// A JSON pointer, such as `/event/channel`.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr,
)]
pub(crate) struct Pointer(String);
text_type!(Pointer);

impl Pointer {
    fn tokens(&self) -> impl Iterator<Item = String> {
        self.as_str().split('/').skip(1).map(|token| token.replace("~1", "/").replace("~0", "~"))
    }

    /// The value at this pointer in `json`, or `Some(None)` if it is absent. Returns `None` if the
    /// JSON is invalid or ambiguous. For `/a`, both `{"a":1,"a":2}` and `{"a":1,"A":2}` are
    /// ambiguous, because parsers disagree on them.
    pub(crate) fn find(&self, json: &[u8]) -> Option<Option<Value>> {
        let tokens: Vec<String> = self.tokens().collect();
        let mut reader = serde_json::Deserializer::from_slice(json);
        let found = Seek(&tokens).deserialize(&mut reader).ok()?;
        reader.end().ok().map(|()| found)
    }
}

impl FromStr for Pointer {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim() {
            text if text.starts_with('/') && !text.contains(char::is_control) => {
                Ok(Self(text.to_owned()))
            }
            _ => Err(Invalid(format!("{text:?} is not a pointer: write it as /field/subfield"))),
        }
    }
}

/// Deserializes only the value at the end of these pointer tokens, and skips the rest.
struct Seek<'a>(&'a [String]);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = Option<Value>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        match self.0 {
            [] => Value::deserialize(from).map(Some),
            [token, rest @ ..] => from.deserialize_any(Step { token, rest }),
        }
    }
}

struct Step<'a> {
    token: &'a str,
    rest: &'a [String],
}

/// Implements the visitor methods for scalars, which have no fields to descend into.
macro_rules! scalars {
    ($($method:ident($($value:ty)?)),+) => {
        $(fn $method<E>(self $(, _: $value)?) -> Result<Self::Value, E> { Ok(None) })+
    };
}

impl<'de> Visitor<'de> for Step<'_> {
    type Value = Option<Value>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let fold = |key: &str| key.to_uppercase().to_lowercase();
        let wanted = fold(self.token);
        let mut found = None;
        while let Some(key) = map.next_key::<String>()? {
            if fold(&key) != wanted {
                map.next_value::<IgnoredAny>()?;
            } else if key == self.token && found.is_none() {
                found = Some(map.next_value_seed(Seek(self.rest))?);
            } else {
                return Err(serde::de::Error::custom("ambiguous key"));
            }
        }
        Ok(found.flatten())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        if let Ok(index) = self.token.parse::<usize>() {
            for _ in 0..index {
                if seq.next_element::<IgnoredAny>()?.is_none() {
                    return Ok(None);
                }
            }
            match seq.next_element_seed(Seek(self.rest))? {
                Some(element) => found = element,
                None => return Ok(None),
            }
        }
        while seq.next_element::<IgnoredAny>()?.is_some() {}
        Ok(found)
    }

    scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(kind: BodyKind, field: &str, content_type: &str, body: &str) -> Option<String> {
        let content = Content { content_type, bytes: body.as_bytes(), query: "page=1" };
        kind.read(&field.parse().unwrap(), content)
    }

    #[test]
    fn a_json_field_is_read_only_where_all_parsers_agree() {
        let json =
            |field, body| read(BodyKind::Json, field, "Application/JSON; charset=utf-8", body);
        assert_eq!(json("/a/1/b", r#"{"a": [0, {"b": 7}, 2]}"#).unwrap(), "7");
        assert_eq!(json("/a", r#"{"\u0061": "x", "b": 1, "b": 2}"#).unwrap(), "x");
        for body in [
            r#"{"a": "x", "a": "y"}"#,
            r#"{"a": "x", "A": "y"}"#,
            r#"{"a": ["x"]}"#,
            r#"{"a": null}"#,
            r#"{"a": "x"} {"a": "y"}"#,
            "{}",
        ] {
            assert_eq!(json("/a", body), None, "{body}");
        }
        assert_eq!(read(BodyKind::Json, "/a", "text/plain", r#"{"a": "x"}"#), None);
    }

    #[test]
    fn a_form_field_is_read_only_if_nothing_else_could_override_it() {
        let form =
            |field, body| read(BodyKind::Form, field, "application/x-www-form-urlencoded", body);
        assert_eq!(form("/a", "a=x%20y&b=1").unwrap(), "x y");
        assert_eq!(form("/a", "a=x&%61=y"), None);
        assert_eq!(form("/a", "a=x&a[]=y"), None);
        assert_eq!(form("/page", "page=2"), None);
    }
}
