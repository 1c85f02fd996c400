//! A common tree for TOML and JSON, with the line number of each value.

use std::collections::HashSet;

use jsonc_parser::ast;
use jsonc_parser::common::Ranged;
use serde_json::Value;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{FileError, limits};
use crate::assertion::scalar_text;

/// Tables with user-chosen keys, which are case-sensitive.
const USER_KEYED: [&str; 4] = ["sandbox_env", "when", "require", "on_drop_emit"];
/// Fields of strings, in which a bare number or boolean is converted to its text.
const TEXTUAL: [&str; 3] = ["sandbox_env", "allow_values", "in"];

pub(super) struct Node {
    pub(super) line: usize,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Scalar(Value),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

impl Node {
    pub(super) fn parse(text: &str) -> Result<Self, FileError> {
        let lines = Lines(text.match_indices('\n').map(|(at, _)| at).collect());
        let is_json = text.trim_start().starts_with(['{', '/']);
        let checked = if is_json { limits::check_json(text) } else { limits::check_toml(text) };
        checked.map_err(|limit| FileError::at(lines.of(limit.offset), limit.message))?;
        let mut root = if is_json { lines.json(text)? } else { lines.toml(text)? };
        if !matches!(root.kind, Kind::Table(_)) {
            return Err(FileError::at(root.line, "a profile must be an object"));
        }
        root.normalize("", 0)?;
        Ok(root)
    }

    /// Normalizes keys, refuses duplicate keys, and drops fields that are `null`.
    fn normalize(&mut self, field: &str, depth: usize) -> Result<(), FileError> {
        if depth > limits::MAX_DEPTH {
            return Err(FileError::at(self.line, limits::TOO_DEEP));
        }
        let stringify = |node: &mut Node| match &mut node.kind {
            Kind::Scalar(value) if TEXTUAL.contains(&field) => {
                *value = scalar_text(value).map_or(Value::Null, Value::String);
            }
            _ => {}
        };
        match &mut self.kind {
            Kind::Scalar(_) => {}
            Kind::List(nodes) => {
                for node in nodes {
                    stringify(node);
                    node.normalize(field, depth + 1)?;
                }
            }
            Kind::Table(entries) => {
                let user_keyed = USER_KEYED.contains(&field);
                let mut seen = HashSet::new();
                for (key, node) in entries.iter_mut() {
                    *key = if user_keyed { key.trim().into() } else { key.trim().to_lowercase() };
                    if !seen.insert(key.clone()) {
                        return Err(FileError::at(node.line, format!("{key:?} is given twice")));
                    }
                    stringify(node);
                    let inner = match field {
                        "on_drop_emit" => field,
                        _ if user_keyed => "",
                        _ => key,
                    };
                    node.normalize(inner, depth + 1)?;
                }
                entries.retain(|(_, node)| {
                    user_keyed || !matches!(node.kind, Kind::Scalar(Value::Null))
                });
            }
        }
        Ok(())
    }

    pub(super) fn to_value(&self) -> Value {
        match &self.kind {
            Kind::Scalar(value) => value.clone(),
            Kind::List(nodes) => nodes.iter().map(Self::to_value).collect(),
            Kind::Table(entries) => {
                entries.iter().map(|(key, node)| (key.clone(), node.to_value())).collect()
            }
        }
    }

    pub(super) fn elements(&self) -> &[Node] {
        if let Kind::List(nodes) = &self.kind { nodes } else { &[] }
    }

    pub(super) fn elements_mut(&mut self) -> &mut [Node] {
        if let Kind::List(nodes) = &mut self.kind { nodes } else { &mut [] }
    }

    pub(super) fn get(&self, key: &str) -> Option<&Node> {
        let Kind::Table(entries) = &self.kind else { return None };
        entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    pub(super) fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Kind::Table(entries) = &mut self.kind else { return None };
        entries.iter_mut().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    pub(super) fn remove(&mut self, key: &str) -> Option<Node> {
        let Kind::Table(entries) = &mut self.kind else { return None };
        Some(entries.remove(entries.iter().position(|(name, _)| name == key)?).1)
    }

    pub(super) fn insert(&mut self, key: &str, node: Node) {
        if let Kind::Table(entries) = &mut self.kind {
            entries.push((key.to_owned(), node));
        }
    }
}

/// The offsets of a text's line ends.
struct Lines(Vec<usize>);

impl Lines {
    fn of(&self, offset: usize) -> usize {
        self.0.partition_point(|end| *end < offset) + 1
    }

    fn toml(&self, text: &str) -> Result<Node, FileError> {
        let table = DeTable::parse(text).map_err(|error| {
            let line = error.span().map_or(1, |span| self.of(span.start));
            FileError::at(line, format!("not valid TOML: {}", error.message()))
        })?;
        self.toml_node(Spanned::new(table.span(), DeValue::Table(table.into_inner())))
    }

    fn toml_node(&self, value: Spanned<DeValue<'_>>) -> Result<Node, FileError> {
        let line = self.of(value.span().start);
        let kind = match value.into_inner() {
            DeValue::String(text) => Kind::Scalar(text.into_owned().into()),
            DeValue::Boolean(flag) => Kind::Scalar(flag.into()),
            DeValue::Datetime(time) => Kind::Scalar(time.to_string().into()),
            DeValue::Float(number) => number_at(line, number.as_str())?,
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map(|number| Kind::Scalar(number.into()))
                .map_err(|_| FileError::at(line, "the number is out of range"))?,
            DeValue::Array(values) => {
                Kind::List(values.into_iter().map(|v| self.toml_node(v)).collect::<Result<_, _>>()?)
            }
            DeValue::Table(table) => {
                let entries = table.into_iter().map(|(key, value)| {
                    Ok((key.into_inner().into_owned(), self.toml_node(value)?))
                });
                let mut entries: Vec<(String, Node)> = entries.collect::<Result<_, FileError>>()?;
                entries.sort_by_key(|(_, node)| node.line);
                Kind::Table(entries)
            }
        };
        Ok(Node { line, kind })
    }

    fn json(&self, text: &str) -> Result<Node, FileError> {
        // Comments and trailing commas are unambiguous, so they are allowed.
        let options = jsonc_parser::ParseOptions {
            allow_comments: true,
            allow_trailing_commas: true,
            allow_loose_object_property_names: false,
            allow_missing_commas: false,
            allow_single_quoted_strings: false,
            allow_hexadecimal_numbers: false,
            allow_unary_plus_numbers: false,
        };
        let parsed =
            jsonc_parser::parse_to_ast(text, &Default::default(), &options).map_err(|e| {
                FileError::at(self.of(e.range().start), format!("not valid JSON: {}", e.kind()))
            })?;
        self.json_node(parsed.value.ok_or_else(|| FileError::at(1, "the file holds no object"))?)
    }

    fn json_node(&self, value: ast::Value<'_>) -> Result<Node, FileError> {
        let line = self.of(value.start());
        let kind = match value {
            ast::Value::StringLit(text) => Kind::Scalar(text.value.into_owned().into()),
            ast::Value::BooleanLit(flag) => Kind::Scalar(flag.value.into()),
            ast::Value::NullKeyword(_) => Kind::Scalar(Value::Null),
            ast::Value::NumberLit(number) => number_at(line, number.value)?,
            ast::Value::Array(array) => {
                let nodes = array.elements.into_iter().map(|value| self.json_node(value));
                Kind::List(nodes.collect::<Result<_, _>>()?)
            }
            ast::Value::Object(object) => {
                let entries = object.properties.into_iter().map(|property| {
                    Ok((property.name.into_string(), self.json_node(property.value)?))
                });
                Kind::Table(entries.collect::<Result<_, FileError>>()?)
            }
        };
        Ok(Node { line, kind })
    }
}

fn number_at(line: usize, text: &str) -> Result<Kind, FileError> {
    let number = text.trim_start_matches('+').parse().map(Value::Number);
    number.map(Kind::Scalar).map_err(|_| FileError::at(line, "the number is out of range"))
}
