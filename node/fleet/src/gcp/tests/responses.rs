//! The errors and pages that both mock services return.

use serde_json::{Value, json};

use crate::mock::Request;

#[derive(Debug, Clone)]
pub(super) struct Error {
    pub(super) status: u16,
    pub(super) reason: &'static str,
    pub(super) message: String,
}

pub(super) fn error(status: u16, reason: &'static str, message: impl Into<String>) -> Error {
    Error { status, reason, message: message.into() }
}

/// Puts one item, or three operations, on each page. An empty page has no `items`.
pub(super) fn page(items: Vec<Value>, request: &Request) -> Value {
    let size = if request.path.ends_with("operations") { 3 } else { 1 };
    let start = request.query.get("pageToken").map_or(0, |it| it["+/".len()..].parse().unwrap());
    let mut page = json!({});
    if start < items.len() {
        page["items"] = items[start..items.len().min(start + size)].into();
    }
    if start + size < items.len() {
        page["nextPageToken"] = format!("+/{}", start + size).into();
    }
    page
}

pub(super) fn require(holds: bool, field: &str) -> Result<(), Error> {
    holds.then_some(()).ok_or_else(|| error(400, "invalid", format!("Invalid value for '{field}'")))
}

pub(super) fn missing(path: &str) -> Error {
    error(404, "notFound", format!("The resource '{path}' was not found"))
}
