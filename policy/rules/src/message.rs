//! Rules that look at WebSocket messages.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::assertion::{Pointer, scalar_text};
use crate::name::keywords;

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

/// What becomes of a message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MessageVerdict {
    /// It is delivered.
    Pass,
    /// It is dropped, and its sender gets `reply` if there is one.
    Drop {
        /// A JSON text.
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

/// Judges `message` by those of one rule's `assertions` that face `direction`.
pub(crate) fn judge(
    assertions: &[MessageAssertion],
    direction: Direction,
    message: &[u8],
) -> MessageVerdict {
    let facing = || assertions.iter().filter(|assertion| assertion.direction == direction);
    let selecting: Vec<_> = facing().filter(|assertion| assertion.selects(message)).collect();
    if facing().next().is_none()
        || selecting.iter().any(|assertion| assertion.holds(message))
        || (direction == Direction::Inbound && is_notice(message))
    {
        return MessageVerdict::Pass;
    }
    let reply =
        selecting.into_iter().chain(facing()).find_map(|assertion| assertion.reply(message));
    MessageVerdict::Drop { reply }
}

impl MessageAssertion {
    fn selects(&self, message: &[u8]) -> bool {
        self.when.iter().all(|(field, wanted)| {
            text_at(field, message).is_some_and(|text| Some(text) == scalar_text(wanted))
        })
    }

    fn holds(&self, message: &[u8]) -> bool {
        self.require.iter().all(|(field, allowed)| {
            text_at(field, message).is_some_and(|text| allowed.values.contains(&text))
        })
    }

    /// `on_drop_emit` with each `{/pointer}` filled in, if the message has all those fields.
    fn reply(&self, message: &[u8]) -> Option<String> {
        let mut reply = self.on_drop_emit.clone()?;
        for value in reply.values_mut() {
            let inner = value.as_str().and_then(|text| text.strip_prefix('{')?.strip_suffix('}'));
            if let Some(field) = inner.and_then(|inner| inner.parse::<Pointer>().ok()) {
                *value = field.find(message)?.filter(|found| scalar_text(found).is_some())?;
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

fn text_at(field: &Pointer, message: &[u8]) -> Option<String> {
    scalar_text(&field.find(message)??)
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
        let inbound = |message: &str| judge(&assertions, Direction::Inbound, message.as_bytes());
        let dropped = |reply: Option<&str>| MessageVerdict::Drop { reply: reply.map(Into::into) };

        assert_eq!(inbound(r#"{"type":"event","payload":{"channel":"C1"}}"#), MessageVerdict::Pass);
        assert_eq!(inbound(r#"{"type":"hello"}"#), MessageVerdict::Pass);
        assert_eq!(
            inbound(r#"{"type":"event","id":"7","payload":{"channel":"C2"}}"#),
            dropped(Some(r#"{"ack":"7"}"#))
        );
        assert_eq!(inbound(r#"{"type":"hello","payload":{}}"#), dropped(None));
        assert_eq!(inbound("not json"), dropped(None));
        assert_eq!(judge(&assertions, Direction::Outbound, b"anything"), MessageVerdict::Pass);
    }
}
