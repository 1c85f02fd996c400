//! Reading a profile from TOML or JSON, with errors that point at the line.
//!
//! Both syntaxes are parsed into one tree with line numbers, and normalized there, so that they
//! accept exactly the same profiles.

mod limits;
mod text;
mod tree;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
pub use text::decode_text;
use tree::{Kind, Node};

use crate::scan::{MemoryBudget, looks_like_a_key};
use crate::{Injection, Invalid, Item, Key, Profile, Rule, SecretSource, SecretValue, nearest};

/// The largest profile file, in bytes.
pub const MAX_FILE_SIZE: usize = 8 << 20;
const MAX_VARIABLE_VALUE: usize = 8 << 10;
const MAX_VARIABLES: usize = 200;
/// The limit on patterns, injections and private hosts. Only the file's size limits rules.
const MAX_ENTRIES: usize = 1000;
/// Limited because a body or a message is parsed once for each field that rules read.
const MAX_FIELDS: usize = 100;
/// How much of each end of a long error message is kept. The middle is a quoted value.
const MESSAGE_END: usize = 200;
/// The inline value for a secret that has not been set yet.
const UNMINTED: &str = "umbra-unminted";

/// The contents of a profile file, validated and in canonical form.
#[derive(Debug, Default)]
pub struct ProfileFile {
    /// The rules and settings.
    pub items: BTreeMap<Key, Item>,
    /// The secrets that injections gave inline. No item contains them, and the caller seals them.
    pub secrets: Vec<InlineSecret>,
}

/// An injection's inline value, converted to a profile secret named after the injection's id.
#[derive(Debug)]
pub struct InlineSecret {
    /// The injection.
    pub injection: Injection,
    /// The value.
    pub value: SecretValue,
}

/// An error in a profile file. It never quotes the line, which might contain a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct FileError {
    /// The line number, from 1.
    pub line: usize,
    /// What is wrong on that line.
    pub message: String,
}

impl FileError {
    fn at(line: usize, message: impl ToString) -> Self {
        let mut message = message.to_string();
        if message.len() > 3 * MESSAGE_END {
            let [start, end] = [MESSAGE_END, message.len() - MESSAGE_END]
                .map(|at| message.floor_char_boundary(at));
            message.replace_range(start..end, "...");
        }
        Self { line, message }
    }
}

impl ProfileFile {
    /// Parses a file. It is JSON if it starts with `{` or `/`, and TOML otherwise.
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        if bytes.len() > MAX_FILE_SIZE {
            return Err(FileError::at(1, "the file is larger than 8 MiB"));
        }
        let text = decode_text(bytes).map_err(|why| FileError::at(1, why))?;
        let mut root = Node::parse(&text)?;
        let inline = take_inline_values(&mut root)?;
        let profile: Profile =
            serde_path_to_error::deserialize(root.to_value()).map_err(|e| locate(&root, &e))?;
        if profile.version != 1 {
            let line = root.get("version").map_or(1, |node| node.line);
            return Err(FileError::at(line, "this umbra reads version 1 only; upgrade it"));
        }
        Self::check(profile, inline, &root)
    }

    fn check(profile: Profile, mut inline: Inline, root: &Node) -> Result<Self, FileError> {
        let mut file = Self::default();
        let mut secrets = Vec::new();
        let mut fields = BTreeSet::new();
        let mut budget = MemoryBudget::default();
        let allows = profile.allowed_destinations.into_iter().map(Rule::into_allow);
        let blocks = profile.blocked_destinations.into_iter().map(Rule::into_block);
        let injections =
            profile.secret_injections.into_iter().enumerate().map(|(at, injection)| {
                let mut injection = injection.checked()?;
                if let Some(value) = inline.remove(&at) {
                    injection.value_from = SecretSource::ProfileSecret(injection.id.clone());
                    secrets.extend(
                        value.map(|value| InlineSecret { injection: injection.clone(), value }),
                    );
                }
                Ok(Item::Injection(injection))
            });
        let patterns = profile.secret_patterns.into_iter().take(MAX_ENTRIES + 1);
        let private_hosts = profile.private_hosts.into_iter().map(|private| match private.host {
            crate::HostPattern::Any => Err(Invalid("a private host cannot be '*'".into())),
            _ => Ok(Item::PrivateHost(private)),
        });
        let patterns = patterns.map(|pattern| pattern.checked(&mut budget).map(Item::Pattern));
        let lists: [(&str, Vec<_>); 5] = [
            ("allowed_destinations", allows.map(|rule| rule.map(Item::Allow)).collect()),
            ("blocked_destinations", blocks.map(|rule| rule.map(Item::Block)).collect()),
            ("secret_injections", injections.collect()),
            ("secret_patterns", patterns.collect()),
            ("private_hosts", private_hosts.collect()),
        ];
        for (list, items) in lists {
            let nodes = root.get(list).map_or(&[][..], Node::elements);
            if let Some(node) = nodes.get(MAX_ENTRIES).filter(|_| !list.ends_with("destinations")) {
                return Err(FileError::at(node.line, format!("{list} takes at most 1000 entries")));
            }
            for (item, node) in items.into_iter().zip(nodes) {
                refuse_empty_lists(node.get("match").unwrap_or(node))?;
                if let Ok(Item::Allow(rule)) = &item {
                    fields.extend(rule.fields());
                }
                if fields.len() > MAX_FIELDS {
                    let why = "a profile's rules read at most 100 fields of bodies and messages";
                    return Err(FileError::at(node.line, why));
                }
                item.and_then(|item| file.add(item))
                    .map_err(|why| FileError::at(node.line, why))?;
            }
        }
        for (count, (name, value)) in profile.sandbox_env.into_iter().enumerate() {
            let node = root.get("sandbox_env").and_then(|table| table.get(name.as_str()));
            let line = node.map_or(1, |node| node.line);
            check_variable(&value, count)
                .and_then(|()| file.add(Item::Variable(name.clone(), value)))
                .map_err(|why| FileError::at(line, format!("{name}: {why}")))?;
        }
        let settings = [
            (!profile.builtin_secret_patterns).then_some(Item::NoBuiltinPatterns),
            profile.egress_boundary.then_some(Item::Boundary),
            profile.required.then_some(Item::Required),
        ];
        file.items.extend(settings.into_iter().flatten().map(|item| (item.key(), item)));
        file.secrets = secrets;
        Ok(file)
    }

    /// Adds an item. Fails if a different item has the same key.
    pub fn add(&mut self, item: Item) -> Result<(), Invalid> {
        let key = item.key();
        match *self.items.entry(key.clone()).or_insert_with(|| item.clone()) == item {
            true => Ok(()),
            false => Err(Invalid(format!("{key} is given twice, with different contents"))),
        }
    }
}

/// Inline values by the index of their injection. `None` is a value that is not set yet.
type Inline = BTreeMap<usize, Option<SecretValue>>;

/// Removes each inline `value` from the tree, so that no later error or item can leak it.
fn take_inline_values(root: &mut Node) -> Result<Inline, FileError> {
    let mut inline = Inline::new();
    let injections = root.get_mut("secret_injections").map_or(&mut [][..], Node::elements_mut);
    for (at, injection) in injections.iter_mut().enumerate() {
        let Some(Node { line, kind }) = injection.remove("value") else { continue };
        if injection.get("value_from").is_some() {
            return Err(FileError::at(line, "give value or value_from, not both"));
        }
        let value = match kind {
            Kind::Scalar(Value::String(text)) if text.trim() == UNMINTED => None,
            Kind::Scalar(Value::String(text)) => {
                Some(SecretValue::new(text).map_err(|why| FileError::at(line, why))?)
            }
            _ => return Err(FileError::at(line, "value must be a string")),
        };
        inline.insert(at, value);
        let placeholder = Kind::Scalar(json!({"profile_secret": "inline"}));
        injection.insert("value_from", Node { line, kind: placeholder });
    }
    Ok(inline)
}

/// An empty list could mean "none" or "all", and a wrong guess would make the rule too wide.
fn refuse_empty_lists(rule: &Node) -> Result<(), FileError> {
    let filled = |field| rule.get(field).is_some_and(|list| !list.elements().is_empty());
    let path_lists = ["paths", "exact_paths", "path_prefixes"];
    let some_path = path_lists.into_iter().any(filled);
    let other_lists = ["ports", "methods", "path_endings", "push_branches", "mcp_tools"];
    for field in other_lists.into_iter().chain(path_lists) {
        if let Some(list) = rule.get(field)
            && !filled(field)
            && !(path_lists.contains(&field) && some_path)
        {
            let message = format!("{field} is empty: list some, or leave it out for the default");
            return Err(FileError::at(list.line, message));
        }
    }
    Ok(())
}

fn check_variable(value: &str, count: usize) -> Result<(), Invalid> {
    let problem = if count >= MAX_VARIABLES {
        "sandbox_env takes at most 200 entries"
    } else if value.len() > MAX_VARIABLE_VALUE || value.contains(char::is_control) {
        "a value must be one line of at most 8 KiB"
    } else if looks_like_a_key(value) {
        "the value looks like a real key. Put a placeholder here, and the key in `umbra secret set`"
    } else {
        return Ok(());
    };
    Err(Invalid(problem.into()))
}

/// Adds the line to a serde error, and suggests the nearest valid name for an unknown field.
fn locate(root: &Node, error: &serde_path_to_error::Error<serde_json::Error>) -> FileError {
    use serde_path_to_error::Segment;
    let mut node = root;
    for segment in error.path() {
        let child = match segment {
            Segment::Seq { index } => node.elements().get(*index),
            Segment::Map { key } | Segment::Enum { variant: key } => node.get(key),
            Segment::Unknown => None,
        };
        node = child.unwrap_or(node);
    }
    let message = error.inner().to_string();
    let mut quoted = message.split('`').skip(1).step_by(2);
    let message = match (message.starts_with("unknown "), quoted.next()) {
        (true, Some(unknown)) => match nearest(unknown, quoted) {
            Some(valid) => {
                format!("unknown field {unknown:?}; the nearest valid name is {valid:?}")
            }
            None => format!("unknown field {unknown:?}"),
        },
        _ if error.path().iter().next().is_none() => message,
        _ => {
            let message = message.replace("a nonzero u16", "a port from 1 to 65535");
            format!("{}: {}", error.path(), message.replace("a sequence", "a list"))
        }
    };
    FileError::at(node.line, message)
}

#[cfg(test)]
mod tests;
