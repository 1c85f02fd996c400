//! A stand-in for Google's APIs: tokens, pages and operations. Time is counted in requests.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::storage::Storage;
use crate::stand_in::{Reply, Request, Service, reply};

/// A status, a reason and a message.
pub(super) type Error = (u16, &'static str, String);

#[derive(Clone, Default)]
pub(super) struct Google {
    /// By their paths below the project.
    pub(super) resources: BTreeMap<String, Value>,
    pub(super) storage: Storage,
    pub(super) operations: Vec<Operation>,
    pub(super) now: usize,
    /// How long an operation takes. Until then nothing shows but the operation.
    pub(super) slowness: usize,
    pub(super) token: String,
    /// The next change to a path that has this word is refused, or its operation fails.
    pub(super) refuse: Option<(&'static str, Error)>,
    pub(super) fail: Option<(&'static str, Error)>,
}

#[derive(Clone)]
pub(super) struct Operation {
    request_id: String,
    /// `insert`, `delete`, or the name of a method.
    pub(super) verb: String,
    pub(super) target: String,
    pub(super) body: Value,
    due: Option<usize>,
    error: Option<Error>,
}

impl Service for Google {
    fn answer(&mut self, request: &Request) -> Reply {
        self.pass(1);
        let answer = if request.header("authorization") != format!("Bearer {}", self.token) {
            Err((401, "authError", format!("Invalid: {}", request.header("authorization"))))
        } else if request.method == "POST" && request.header("content-length").is_empty() {
            Err((411, "lengthRequired", "POST requests require a length".into()))
        } else if let Some(path) = request.path.strip_prefix("/compute/v1/projects/acme/") {
            self.compute(path, request).map(|body| reply(200, &body))
        } else {
            self.storage.answer(request)
        };
        answer.unwrap_or_else(|(code, reason, message)| {
            let errors = [json!({"reason": reason, "message": message})];
            reply(code, &json!({"error": {"code": code, "message": message, "errors": errors}}))
        })
    }
}

impl Google {
    pub(super) fn pass(&mut self, time: usize) {
        self.now += time;
        for at in 0..self.operations.len() {
            if self.operations[at].due.take_if(|due| *due <= self.now).is_some() {
                let operation = self.operations[at].clone();
                let error = operation.error.clone().or_else(|| self.check(&operation).err());
                if error.is_none() {
                    self.apply(&operation);
                }
                self.operations[at].error = error;
            }
        }
    }

    /// The resources of one kind, in any scope.
    pub(super) fn all(&self, kind: &str) -> Vec<Value> {
        let of_kind =
            self.resources.iter().filter(|(path, _)| path.rsplit('/').nth(1) == Some(kind));
        of_kind.map(|(_, resource)| resource.clone()).collect()
    }

    fn compute(&mut self, path: &str, request: &Request) -> Result<Value, Error> {
        if request.method != "GET" {
            self.change(path, request)
        } else if let Some(kind) = path.strip_prefix("aggregated/") {
            let mut page = page(filtered(self.all(kind), request)?, request);
            let mut zones = json!({"zones/empty-a": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}});
            for item in page["items"].as_array().into_iter().flatten() {
                let zone = item["zone"].as_str().unwrap().rsplit('/').next().unwrap();
                zones[format!("zones/{zone}")][kind] = json!([item]);
            }
            page["items"] = zones;
            Ok(page)
        } else if let Some(scope) = path.strip_suffix("/operations") {
            let own = (0..self.operations.len()).filter_map(|at| self.operation(scope, at));
            Ok(page(filtered(own.collect(), request)?, request))
        } else if let Some((scope, at)) = path.split_once("/operations/operation-") {
            self.operation(scope, at.parse().unwrap()).ok_or_else(|| missing(path))
        } else {
            self.resources.get(path).cloned().ok_or_else(|| missing(path))
        }
    }

    fn change(&mut self, path: &str, request: &Request) -> Result<Value, Error> {
        let request_id = request.query.get("requestId").cloned().unwrap_or_default();
        let is_uuid = request_id.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        require(is_uuid, "requestId")?;
        if let Some(at) = self.operations.iter().position(|it| it.request_id == request_id) {
            return Ok(self.operation("", at).unwrap());
        }
        if let Some((_, error)) = self.refuse.take_if(|(word, _)| path.contains(*word)) {
            return Err(error);
        }
        let body = request.json();
        let (parent, last) = path.rsplit_once('/').unwrap();
        let (verb, target) = match body["name"].as_str() {
            Some(name) => ("insert", format!("{path}/{name}")),
            None if request.method == "DELETE" => ("delete", path.into()),
            None => (last, parent.into()),
        };
        if self.operations.iter().any(|it| it.due.is_some() && it.target == target) {
            return Err((400, "resourceNotReady", format!("'{target}' is not ready")));
        }
        let verb = verb.into();
        let due = Some(self.now + self.slowness);
        let mut operation = Operation { request_id, verb, target, body, due, error: None };
        self.check(&operation)?;
        operation.error = self.fail.take_if(|(word, _)| path.contains(*word)).map(|it| it.1);
        self.operations.push(operation);
        Ok(self.operation("", self.operations.len() - 1).unwrap())
    }

    fn operation(&self, scope: &str, at: usize) -> Option<Value> {
        let operation = self.operations.get(at).filter(|it| it.target.starts_with(scope))?;
        let mut shown = json!({
            "name": format!("operation-{at}"),
            "targetLink": format!("https://compute.test/projects/acme/{}", operation.target),
            "status": if operation.due.is_some() { "RUNNING" } else { "DONE" },
        });
        if let (None, Some((status, code, message))) = (operation.due, &operation.error) {
            shown["httpErrorStatusCode"] = json!(status);
            shown["error"] = json!({"errors": [{"code": code, "message": message}]});
        }
        Some(shown)
    }
}

/// It knows the expressions `FIELD eq "START.*"` and `FIELD eq ".*PART.*"`.
fn filtered(mut items: Vec<Value>, request: &Request) -> Result<Vec<Value>, Error> {
    let Some(filter) = request.query.get("filter") else { return Ok(items) };
    let parts = filter.strip_suffix(".*\"").and_then(|it| it.split_once(" eq \""));
    let (field, text) = parts.ok_or((400, "invalid", "Invalid list filter".into()))?;
    items.retain(|item| match (item[field].as_str().unwrap(), text.strip_prefix(".*")) {
        (value, Some(part)) => value.contains(part),
        (value, None) => value.starts_with(text),
    });
    Ok(items)
}

/// One item to a page, or several operations. An empty page has no `items`.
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
    holds.then_some(()).ok_or_else(|| (400, "invalid", format!("Invalid value for '{field}'")))
}

pub(super) fn missing(path: &str) -> Error {
    (404, "notFound", format!("The resource '{path}' was not found"))
}
