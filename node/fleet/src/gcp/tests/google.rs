//! A mock of Google's APIs, with tokens, pages and operations. Time is counted in requests.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::responses::{Error, error, missing, page, require};
use super::storage::Storage;
use crate::mock::{Reply, Request, Service, reply};

#[derive(Clone, Default)]
pub(super) struct Google {
    /// The resources, by their paths below the project.
    pub(super) resources: BTreeMap<String, Value>,
    pub(super) storage: Storage,
    pub(super) operations: Vec<Operation>,
    pub(super) now: usize,
    /// How long an operation takes. Its effect is not visible before it ends.
    pub(super) delay: usize,
    pub(super) token: String,
    /// The next change to a path that contains this text is refused, or its operation fails.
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
    fn respond(&mut self, request: &Request) -> Reply {
        self.advance(1);
        let response = if request.header("authorization") != format!("Bearer {}", self.token) {
            Err(error(401, "authError", format!("Invalid: {}", request.header("authorization"))))
        } else if request.method == "POST" && request.header("content-length").is_empty() {
            Err(error(411, "lengthRequired", "POST requests require a length"))
        } else if let Some(path) = request.path.strip_prefix("/compute/v1/projects/acme/") {
            self.compute(path, request).map(|body| reply(200, &body))
        } else {
            self.storage.respond(request)
        };
        response.unwrap_or_else(|Error { status: code, reason, message }| {
            let errors = [json!({"reason": reason, "message": message})];
            reply(code, &json!({"error": {"code": code, "message": message, "errors": errors}}))
        })
    }
}

impl Google {
    pub(super) fn advance(&mut self, time: usize) {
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
        if let Some((_, error)) = self.refuse.take_if(|(part, _)| path.contains(*part)) {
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
            return Err(error(400, "resourceNotReady", format!("'{target}' is not ready")));
        }
        let verb = verb.into();
        let due = Some(self.now + self.delay);
        let mut operation = Operation { request_id, verb, target, body, due, error: None };
        self.check(&operation)?;
        operation.error = self.fail.take_if(|(part, _)| path.contains(*part)).map(|it| it.1);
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
        if let (None, Some(Error { status, reason, message })) = (operation.due, &operation.error) {
            shown["httpErrorStatusCode"] = json!(status);
            shown["error"] = json!({"errors": [{"code": reason, "message": message}]});
        }
        Some(shown)
    }
}

/// Supports the filters `FIELD eq "START.*"` and `FIELD eq ".*PART.*"`.
fn filtered(mut items: Vec<Value>, request: &Request) -> Result<Vec<Value>, Error> {
    let Some(filter) = request.query.get("filter") else { return Ok(items) };
    let parts = filter.strip_suffix(".*\"").and_then(|it| it.split_once(" eq \""));
    let (field, text) = parts.ok_or(error(400, "invalid", "Invalid list filter"))?;
    items.retain(|item| match (item[field].as_str().unwrap(), text.strip_prefix(".*")) {
        (value, Some(part)) => value.contains(part),
        (value, None) => value.starts_with(text),
    });
    Ok(items)
}
