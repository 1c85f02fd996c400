//! Assertions on WebSocket messages.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::assertion::{Pointer, scalar_text};
use crate::keywords::keywords;

/// The largest `hello` or `disconnect` notice that passes without an assertion.
const MAX_NOTICE: usize = 4096;

/// Which way a message travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the origin to the sandbox.
    Inbound,
    /// From the sandbox to the origin.
    Outbound,
}
keywords!(Direction, "a direction", { Inbound => "inbound", Outbound => "outbound" });

/// The result of checking a message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MessageVerdict {
    /// Deliver the message.
    Pass,
    /// Drop the message.
    Drop {
        /// JSON to send back to the message's sender, if any.
        reply: Option<String>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MessageAssertion {
    pub(crate) direction: Direction,
    #[serde(default)]
    when: BTreeMap<Pointer, Value>,
    #[serde(default)]
    require: BTreeMap<Pointer, OneOf>,
    #[serde(default)]
    on_violation: Violation,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    on_drop_emit: Option<Map<String, Value>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct OneOf {
    #[serde(rename = "in")]
    values: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Violation {
    #[default]
    Drop,
}
keywords!(Violation, "an action", { Drop => "drop" });

/// One message, with a cache so that each field is parsed once however many rules read it.
pub(crate) struct Message<'a> {
    bytes: &'a [u8],
    /// The text and the value of each field that has been read, if it is a scalar.
    read: BTreeMap<Pointer, Option<(String, Value)>>,
}

impl<'a> Message<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, read: BTreeMap::new() }
    }

    fn scalar(&mut self, field: &Pointer) -> Option<&(String, Value)> {
        let read = || field.find(self.bytes)?.and_then(|it| Some((scalar_text(&it)?, it)));
        self.read.entry(field.clone()).or_insert_with(read).as_ref()
    }
}

/// Checks `message` against those of one rule's `assertions` that apply to `direction`.
pub(crate) fn check(
    assertions: &[MessageAssertion],
    direction: Direction,
    message: &mut Message<'_>,
) -> MessageVerdict {
    let relevant = || assertions.iter().filter(|assertion| assertion.direction == direction);
    let selecting: Vec<_> = relevant().filter(|assertion| assertion.selects(message)).collect();
    if relevant().next().is_none()
        || selecting.iter().any(|assertion| assertion.holds(message))
        || (direction == Direction::Inbound && is_notice(message.bytes))
    {
        return MessageVerdict::Pass;
    }
    let reply =
        selecting.into_iter().chain(relevant()).find_map(|assertion| assertion.reply(message));
    MessageVerdict::Drop { reply }
}

impl MessageAssertion {
    /// The fields that the assertion reads.
    pub(crate) fn fields(&self) -> impl Iterator<Item = Pointer> {
        let emitted = self.on_drop_emit.iter().flat_map(Map::values).filter_map(slot);
        self.when.keys().chain(self.require.keys()).cloned().chain(emitted)
    }

    fn selects(&self, message: &mut Message<'_>) -> bool {
        self.when.iter().all(|(field, wanted)| {
            let text = message.scalar(field).map(|(text, _)| text);
            text.is_some() && text == scalar_text(wanted).as_ref()
        })
    }

    fn holds(&self, message: &mut Message<'_>) -> bool {
        self.require.iter().all(|(field, allowed)| {
            message.scalar(field).is_some_and(|(text, _)| allowed.values.contains(text))
        })
    }

    /// `on_drop_emit` with each `{/pointer}` filled in, if the message has all those fields.
    fn reply(&self, message: &mut Message<'_>) -> Option<String> {
        let mut reply = self.on_drop_emit.clone()?;
        for value in reply.values_mut() {
            if let Some(field) = slot(value) {
                *value = message.scalar(&field)?.1.clone();
            }
        }
        Some(Value::Object(reply).to_string())
    }
}

impl fmt::Display for MessageAssertion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} messages", self.direction)?;
        self.when.iter().try_for_each(|(field, value)| write!(f, " with {field}={value}"))?;
        self.require
            .iter()
            .try_for_each(|(field, one)| write!(f, " have {field} in {:?}", one.values))
    }
}

/// The pointer in a value of `on_drop_emit`, if the value has the form `{/pointer}`.
fn slot(value: &Value) -> Option<Pointer> {
    value.as_str()?.strip_prefix('{')?.strip_suffix('}')?.parse().ok()
}

fn is_notice(message: &[u8]) -> bool {
    let at = |field: &str| field.parse::<Pointer>().ok()?.find(message);
    message.len() <= MAX_NOTICE
        && at("/type").flatten().is_some_and(|kind| kind == "hello" || kind == "disconnect")
        && at("/payload") == Some(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_passes_only_if_an_assertion_selects_it_and_holds() {
        let assertions: Vec<MessageAssertion> = serde_json::from_str(
            r#"[{"direction": "inbound", "when": {"/type": "event"},
                 "require": {"/payload/channel": {"in": ["C1"]}},
                 "on_drop_emit": {"ack": "{/id}"}}]"#,
        )
        .unwrap();
        let inbound = |message: &str| {
            check(&assertions, Direction::Inbound, &mut Message::new(message.as_bytes()))
        };
        let dropped = |reply: Option<&str>| MessageVerdict::Drop { reply: reply.map(Into::into) };

        assert_eq!(inbound(r#"{"type":"event","payload":{"channel":"C1"}}"#), MessageVerdict::Pass);
        assert_eq!(inbound(r#"{"type":"hello"}"#), MessageVerdict::Pass);
        let other_channel = r#"{"type":"event","id":"7","payload":{"channel":"C2"}}"#;
        assert_eq!(inbound(other_channel), dropped(Some(r#"{"ack":"7"}"#)));
        assert_eq!(inbound(r#"{"type":"hello","payload":{}}"#), dropped(None));
        assert_eq!(inbound("not json"), dropped(None));
        let outbound = check(&assertions, Direction::Outbound, &mut Message::new(b"anything"));
        assert_eq!(outbound, MessageVerdict::Pass);
    }
}
